"""Products in which each head has a matrix of its own."""

from __future__ import annotations

from torch import Tensor

from model_executor.kernels.backend import cdiv, let_next_start, tl, triton, wait
from model_executor.kernels.latent.operands import head_tile, padded
from model_executor.kernels.latent.turning import turn_rows
from model_executor.kernels.launch import launch
from model_executor.kernels.rope import Rotation
from model_executor.kernels.tiles import Tile

_FEW_ROWS = 32


def multiply_heads(x: Tensor, weight: Tensor, rotation: Rotation | None = None, tile: Tile | None = None) -> Tensor:
    """The first columns of x [rows, heads, width] times weight [heads, inputs, outputs], which may have any strides.

    Given a `rotation`, the other columns are rotated, and follow the outputs.
    """
    rows, heads, width = x.shape
    _, inputs, outputs = weight.shape
    cos, sin, interleaved = rotation or (None, None, True)
    tile = tile or head_tile(x.itemsize, rows > _FEW_ROWS, inputs)
    out = x.new_empty(rows, heads, outputs + width - inputs)
    grid = cdiv(outputs, tile.n) + (rotation is not None), heads, cdiv(rows, tile.m)
    launch(
        _heads_kernel, grid, x, weight, cos, sin, out, rows, *weight.stride(),
        HEADS=heads, INPUTS=inputs, OUTPUTS=outputs, ROTARY=width - inputs, INTERLEAVED=interleaved,
        ROTARY_BLOCK=padded(width - inputs), M=tile.m, N=tile.n, K=tile.k, num_warps=tile.warps,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _heads_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, out_ptr: tl.tensor,
    rows: tl.tensor, HEAD_STRIDE: tl.constexpr, INPUT_STRIDE: tl.constexpr, OUTPUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr,
    ROTARY_BLOCK: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """As in `kernels.vector`, a program reads all its weights before it waits for its input."""
    let_next_start(OVERLAP)
    first, head = tl.program_id(0) * N, tl.program_id(1)
    row = (tl.program_id(2) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    x_ptrs = x_ptr + (row * HEADS + head) * (INPUTS + ROTARY)
    out_ptrs = out_ptr + (row * HEADS + head) * (OUTPUTS + ROTARY)
    if first < OUTPUTS:
        column, depth = first + tl.arange(0, N)[None, :], tl.arange(0, K)
        weight_ptrs = weight_ptr + head * HEAD_STRIDE + column * OUTPUT_STRIDE
        weights = ()  # type: tuple
        for start in tl.static_range(0, INPUTS, K):
            inside = (start + depth[:, None] < INPUTS) & (column < OUTPUTS)
            weights = weights + (tl.load(weight_ptrs + (start + depth[:, None]) * INPUT_STRIDE, inside, 0.0),)
        wait(OVERLAP)
        inputs = ()  # type: tuple
        for start in tl.static_range(0, INPUTS, K):  # All loads are under way before the first product needs one.
            live = (row < rows) & (start + depth[None, :] < INPUTS)
            inputs = inputs + (tl.load(x_ptrs + start + depth[None, :], live, 0.0),)
        product = tl.zeros((M, N), tl.float32)
        for index in tl.static_range(len(weights)):
            product = tl.dot(inputs[index], weights[index], product, input_precision="ieee")
        tl.store(out_ptrs + column, product, (row < rows) & (column < OUTPUTS))
    elif cos_ptr is not None:
        wait(OVERLAP)
        turn_rows(
            x_ptrs + INPUTS, out_ptrs + OUTPUTS, row, row < rows, cos_ptr, sin_ptr,
            ROTARY // 2, INTERLEAVED, ROTARY_BLOCK,
        )  # fmt: skip
