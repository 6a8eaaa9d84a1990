"""Unpacks a whole matrix, for products of so many rows that the plain kernels' speed is worth the copy."""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import cdiv, let_next_start, tl, triton, wait
from model_executor.kernels.fp4 import is_fp4, load_factors, load_fp4, unpack_fp4
from model_executor.kernels.launch import launch
from model_executor.kernels.packed import Packed, storage, unpack_bytes, unpack_pairs

_ROWS = 32


def unpacked(weight: Packed, dtype: torch.dtype) -> Tensor:
    """As `weight.unpack(dtype)`."""
    out = weight.data.new_empty(weight.shape, dtype=dtype)
    rows = out.numel() // weight.inputs
    size = 128 if weight.group is None or weight.is_fp4 else weight.group
    grid = (cdiv(rows, _ROWS) * cdiv(weight.inputs, size),)
    launch(_unpack_kernel, grid, out, *storage(weight), ROWS=rows, INPUTS=weight.inputs, SIZE=size, N=_ROWS)
    return out


@triton.jit
def _unpack_kernel(
    out_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, INPUTS: tl.constexpr, SIZE: tl.constexpr, N: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """SIZE inputs of N rows: one group, except in four-bit floats."""
    FP4: tl.constexpr = is_fp4(FORMAT)
    GROUPS: tl.constexpr = (INPUTS + SIZE - 1) // SIZE
    group = tl.program_id(0) % GROUPS
    rows = tl.minimum(tl.program_id(0) // GROUPS * N + tl.arange(0, N), ROWS - 1).to(tl.int64)
    row = rows[:, None]
    if not FP4:
        scale = tl.load(scales_ptr + (row if GROUP is None else row * GROUPS + group))
    out_ptrs = out_ptr + row * INPUTS
    if FP4:
        column = group * SIZE + tl.arange(0, SIZE)[None, :]
        words, scales = load_fp4(data_ptr, scales_ptr, rows, group, INPUTS, SIZE)
        weights = unpack_fp4(words, scales, load_factors(scales_ptr, rows, INPUTS)[:, None, None])
        wait(OVERLAP)
        tl.store(out_ptrs + column, weights, column < INPUTS)
    elif FORMAT == "int4":
        byte = tl.arange(0, SIZE // 2)[None, :]
        column = group * SIZE + byte
        low, high = unpack_pairs(tl.load(data_ptr + (row * GROUPS + group) * (SIZE // 2) + byte), scale, tl.float32)
        wait(OVERLAP)
        tl.store(out_ptrs + column, low, column < INPUTS)
        tl.store(out_ptrs + column + SIZE // 2, high, column + SIZE // 2 < INPUTS)
    else:
        column = group * SIZE + tl.arange(0, SIZE)[None, :]
        data = tl.load(data_ptr + row * INPUTS + column, column < INPUTS, 0)
        wait(OVERLAP)
        tl.store(out_ptrs + column, unpack_bytes(data, FORMAT, tl.float32) * scale, column < INPUTS)
    let_next_start(OVERLAP)
