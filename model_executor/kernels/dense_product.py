"""One matrix against several rows: packed weights, and plain ones against few rows.

Such a product has too few tiles to keep the memory bus busy. So it is also split along its inputs, and a second kernel
adds the parts up, always in the same order.
"""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.activation import Activation, activate, activate_halves, activation_constants
from model_executor.kernels.backend import card_of, cdiv, let_next_start, power_of_two, prefetch_rows, tl, triton, wait
from model_executor.kernels.launch import launch
from model_executor.kernels.packed import Weight, packed_product
from model_executor.kernels.product import launch_format, operand, rows_to_fp8, tile_product
from model_executor.kernels.tiles import NATIVE_FP8, Tile, dense_tile
from model_executor.kernels.vector import weight_rows

_SUM_BLOCK = 512


def dense_product(
    x: Tensor, weight: Weight, bias: Tensor | None, gated: Activation | None, tile: Tile | None = None
) -> Tensor:
    """`linear` for contiguous x [rows, inputs]."""
    rows = x.shape[0]
    halves = 2 if gated else 1
    load = power_of_two(rows)
    kind = launch_format([weight], load)
    tile = tile or dense_tile(card_of(x.device), x.itemsize, kind, load, *weight.shape)
    native_fp8 = kind == NATIVE_FP8
    grid = (cdiv(len(weight), tile.n), cdiv(rows, tile.m), tile.splits)
    sizes = {"M": tile.m, "N": tile.n, "K": tile.k, "num_warps": tile.warps, "num_stages": tile.stages}
    if tile.splits == 1:
        out = x.new_empty(rows, len(weight) // halves)
        inputs, x_scales = rows_to_fp8(x) if native_fp8 else (x, None)
        launch(
            _dense_kernel, grid, inputs, x_scales, bias, out, rows, *operand(weight, halves, tile, native_fp8),
            HALVES=halves, SPLITS=1, **sizes, **activation_constants(gated),
        )  # fmt: skip
        return out
    parts = x.new_empty(tile.splits, rows, len(weight), dtype=torch.float32)
    launch(
        _dense_kernel, grid, x, None, None, parts, rows, *operand(weight, 1, tile, False),
        HALVES=1, SPLITS=tile.splits, **sizes, **activation_constants(None),
    )  # fmt: skip
    return add_parts(parts, bias, gated, x.dtype)


def add_parts(parts: Tensor, bias: Tensor | None, gated: Activation | None, dtype: torch.dtype) -> Tensor:
    """Finish a product from its parts [splits, rows, outputs]."""
    splits, rows, width = parts.shape
    halves = 2 if gated else 1
    outputs = width // halves
    out = parts.new_empty(rows, outputs, dtype=dtype)
    launch(
        _add_parts_kernel, (cdiv(outputs, _SUM_BLOCK), rows), parts, bias, out,
        OUTPUTS=outputs, HALVES=halves, SPLITS=splits, BLOCK=_SUM_BLOCK, **activation_constants(gated),
    )  # fmt: skip
    return out


@triton.jit
def _plain_product(
    x_ptrs: tl.tensor, live: tl.tensor, weight_ptrs: tl.tensor, split: tl.tensor,
    INPUTS: tl.constexpr, SPLITS: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As in `packed_product`, the weights are the left operand: only the right one may be narrower than 64."""
    DEPTH: tl.constexpr = (INPUTS + K * SPLITS - 1) // (K * SPLITS) * K
    product = tl.zeros((weight_ptrs.shape[0], x_ptrs.shape[0]), tl.float32)
    for depth in range(0, DEPTH, K):
        column = split * DEPTH + depth + tl.arange(0, K)[None, :]
        if DEPTH * SPLITS == INPUTS:
            weight = tl.load(weight_ptrs[:, None] + column)
            x = tl.load(x_ptrs[:, None] + column, live[:, None], 0.0)
        else:
            weight = tl.load(weight_ptrs[:, None] + column, column < INPUTS, 0.0)
            x = tl.load(x_ptrs[:, None] + column, live[:, None] & (column < INPUTS), 0.0)
        product = tl.dot(weight, x.T, product, input_precision="ieee")
    return product.T


@triton.jit(do_not_specialize=["rows"])
def _dense_kernel(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor,
    source: tl.tensor, scales_ptr: tl.tensor, MATRICES: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    HALVES: tl.constexpr, SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    first, split = tl.program_id(0) * (N // HALVES), tl.program_id(2)
    weight_row = weight_rows(first, OUTPUTS, HALVES, N).to(tl.int64)
    if FORMAT is None and OVERLAP:  # This hides the latency of the first reads. Asking for more is slower.
        prefetch_rows(source + weight_row * INPUTS, split * (INPUTS // SPLITS), 256, INPUTS)
    wait(OVERLAP)
    let_next_start(OVERLAP)
    row = tl.program_id(1).to(tl.int64) * M + tl.arange(0, M)
    live, x_ptrs = row < rows, x_ptr + row * INPUTS
    if FORMAT is None:
        product = _plain_product(x_ptrs, live, source + weight_row * INPUTS, split, INPUTS, SPLITS, K)
    elif x_scales_ptr is None:
        product = packed_product(x_ptrs, live, source, scales_ptr, weight_row, split, INPUTS, FORMAT, GROUP, SPLITS, K)
    else:  # It is never split, so `split` is the number of its one matrix.
        product = tile_product(
            x_ptr, x_scales_ptr, row, live, source, scales_ptr, split, first,
            OUTPUTS, INPUTS, FORMAT, GROUP, TMA, INPUTS, HALVES, N, K,
        )  # fmt: skip
    if bias_ptr is not None:
        product += tl.load(bias_ptr + weight_row).to(tl.float32)[None, :]
    if HALVES == 2:
        product = activate_halves(product, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), M, N)
    column = first + tl.arange(0, N // HALVES)[None, :]
    tl.store(out_ptr + (split * rows + row[:, None]) * OUTPUTS + column, product, live[:, None] & (column < OUTPUTS))


@triton.jit
def _add_parts(
    parts_ptr: tl.tensor, bias_ptr: tl.tensor, column: tl.tensor, inside: tl.tensor,
    WIDTH: tl.constexpr, SPLITS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    total = tl.zeros(column.shape, tl.float32)
    for split in tl.static_range(SPLITS):
        total += tl.load(parts_ptr + (split * tl.num_programs(1) + tl.program_id(1)) * WIDTH + column, inside, 0.0)
    if bias_ptr is not None:
        total += tl.load(bias_ptr + column, inside, 0.0).to(tl.float32)
    return total


@triton.jit
def _add_parts_kernel(
    parts_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    OUTPUTS: tl.constexpr, HALVES: tl.constexpr, SPLITS: tl.constexpr, BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    column = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = column < OUTPUTS
    total = _add_parts(parts_ptr, bias_ptr, column, inside, HALVES * OUTPUTS, SPLITS)
    if HALVES == 2:
        up = _add_parts(parts_ptr, bias_ptr, OUTPUTS + column, inside, HALVES * OUTPUTS, SPLITS)
        total = activate(total, up, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), tl.sigmoid)
    tl.store(out_ptr + tl.program_id(1) * OUTPUTS + column, total, inside)
