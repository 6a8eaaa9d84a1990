"""One plain matrix against any number of rows. One program makes each sum, from its first input to its last."""

from __future__ import annotations

from torch import Tensor

from model_executor.kernels.activation import Activation, activate_halves, activation_constants
from model_executor.kernels.backend import cdiv, let_next_start, prefetch_rows, tl, triton, wait
from model_executor.kernels.launch import launch
from model_executor.kernels.product import tile_product
from model_executor.kernels.tiles import Tile
from model_executor.kernels.vector import weight_rows

_PREFETCHED_BYTES = 20 << 20  # A matrix up to this size stays in L2 until it is read.


def unsplit_product(
    x: Tensor, out: Tensor, weight: Tensor, bias: Tensor | None, gated: Activation | None, tile: Tile
) -> None:
    """`linear` into `out`, for contiguous tensors."""
    rows, outputs = out.shape
    halves = 2 if gated else 1
    launch(
        _unsplit_kernel, (cdiv(rows, tile.m), cdiv(outputs, tile.n // halves)), x, weight, bias, out, rows,
        OUTPUTS=outputs, INPUTS=x.shape[1], HALVES=halves, PREFETCH=weight.nbytes <= _PREFETCHED_BYTES,
        M=tile.m, N=tile.n, K=tile.k, num_warps=tile.warps, num_stages=tile.stages, **activation_constants(gated),
    )  # fmt: skip


@triton.jit(do_not_specialize=["rows"])
def _unsplit_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HALVES: tl.constexpr, PREFETCH: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(1) * (N // HALVES)
    weight_row = weight_rows(first, OUTPUTS, HALVES, N).to(tl.int64)
    if PREFETCH and OVERLAP:  # A small matrix has too few programs to keep the memory bus busy.
        if tl.num_programs(0) == 1:
            prefetch_rows(weight_ptr + weight_row * INPUTS, 0, INPUTS, INPUTS)
    wait(OVERLAP)
    let_next_start(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
    live = row < rows
    product = tile_product(
        x_ptr, None, row, live, weight_ptr, None, tl.zeros((), tl.int32), first,
        OUTPUTS, INPUTS, None, None, False, INPUTS, HALVES, N, K,
    )  # fmt: skip
    if bias_ptr is not None:
        product += tl.load(bias_ptr + weight_row).to(tl.float32)[None, :]
    if HALVES == 2:
        product = activate_halves(product, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), M, N)
    column = first + tl.arange(0, N // HALVES)[None, :]
    tl.store(out_ptr + row[:, None] * OUTPUTS + column, product, live[:, None] & (column < OUTPUTS))
