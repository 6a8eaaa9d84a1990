"""One tile of a matrix product, over weights in any format. The dense and the grouped kernel are built on it."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_executor.kernels.backend import TensorDescriptor, card_of, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.launch import launch
from model_executor.kernels.packed import Packed, Weight, packed_product, storage
from model_executor.kernels.tiles import NATIVE_FP8, Tile
from model_executor.kernels.vector import weight_rows

_NATIVE_LOAD = 32  # With fewer rows for each matrix, reading the weights takes all the time, and the inputs stay exact.


class Operand(NamedTuple):
    """Weights [count, halves * outputs, inputs], as a kernel's arguments."""

    source: Any = None  # a tensor, or a descriptor of it
    scales: Tensor | None = None
    matrices: int = 0
    outputs: int = 0
    inputs: int = 0
    format: str | None = None
    group: int | None = None
    tma: bool = False


def launch_format(weights: Sequence[Weight], load: float) -> str | None:
    """The format that decides a launch's tile, when each matrix meets `load` rows. None for plain weights."""
    packed = [weight for weight in weights if isinstance(weight, Packed)]
    if not packed:
        return None
    by_row = len(packed) == len(weights) and all(weight.format == "fp8" and not weight.group for weight in packed)
    if by_row and load >= _NATIVE_LOAD and card_of(packed[0].data.device).fp8:
        return NATIVE_FP8
    return packed[0].format


def operand(weight: Weight, halves: int, tile: Tile, native: bool) -> Operand:
    *stack, rows, inputs = weight.shape
    outputs = rows // halves
    data, scales, kind, group = storage(weight)
    if native:
        data = data.view(torch.float8_e4m3fn)
        kind = NATIVE_FP8
    source: Any = data
    tma = tile.tma and kind in (None, NATIVE_FP8) and inputs * data.itemsize % 16 == 0
    if tma:
        source = TensorDescriptor.from_tensor(data.view(-1, outputs, inputs), [halves, tile.n // halves, tile.k])
    return Operand(source, scales, math.prod(stack), outputs, inputs, kind, group, tma)


def rows_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """x as fp8, and the scale of each row."""
    rows, size = x.shape
    out = x.new_empty(rows, size, dtype=torch.float8_e4m3fn)
    scales = x.new_empty(rows, dtype=torch.float32)
    block = power_of_two(size)
    launch(_to_fp8_kernel, (rows,), x, out, scales, SIZE=size, BLOCK=block, num_warps=min(max(block // 1024, 1), 16))
    return out, scales


@triton.jit
def _to_fp8_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, scales_ptr: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    offsets, inside = tl.program_id(0).to(tl.int64) * SIZE + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < SIZE
    x = tl.load(x_ptr + offsets, inside, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(x)), 1e-30) / 448
    tl.store(out_ptr + offsets, (x * (1 / scale)).to(tl.float8e4nv), inside)
    tl.store(scales_ptr + tl.program_id(0), scale)


@triton.jit
def _load_depth(
    pointers: tl.tensor, depth: tl.tensor, live: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Columns [depth, depth + K) of the live rows; only a ragged last step pays for a mask on them."""
    if INPUTS % K == 0:
        return tl.load(pointers + depth, live[:, None], 0.0)
    else:
        return tl.load(pointers + depth, live[:, None] & (depth + tl.arange(0, K) < INPUTS)[None, :], 0.0)


@triton.jit
def tile_product(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, x_row: tl.tensor, live: tl.tensor,
    source: tl.tensor, scales_ptr: tl.tensor, matrix: tl.tensor, first: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
    X_STRIDE: tl.constexpr, HALVES: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The live ones of the rows x_row [M] times the `weight_rows` of one matrix from `first` -> [M, N]."""
    weight_row = matrix.to(tl.int64) * HALVES * OUTPUTS + weight_rows(first, OUTPUTS, HALVES, N)
    if scales_ptr is not None and x_scales_ptr is None:
        x_rows = x_ptr + x_row * X_STRIDE
        product = packed_product(x_rows, live, source, scales_ptr, weight_row, 0, INPUTS, FORMAT, GROUP, 1, K)
    else:
        x_ptrs = x_ptr + x_row[:, None] * X_STRIDE + tl.arange(0, K)[None, :]
        if not TMA:
            weight_ptrs = source + weight_row[:, None] * INPUTS + tl.arange(0, K)[None, :]
        product = tl.zeros((x_row.shape[0], N), tl.float32)
        for depth in range(0, INPUTS, K):
            x = _load_depth(x_ptrs, depth, live, INPUTS, K)
            if TMA:
                weight = tl.reshape(source.load([matrix * HALVES, first, depth]), (N, K))
            else:
                weight = _load_depth(weight_ptrs, depth, tl.full((N,), True, tl.int1), INPUTS, K)
            product = tl.dot(x, weight.T, product, input_precision="ieee")
        if x_scales_ptr is not None:
            product *= tl.load(x_scales_ptr + x_row, live, 0.0)[:, None]
            product *= tl.load(scales_ptr + weight_row)[None, :]
    return product
