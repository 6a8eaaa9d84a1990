"""Rows times the matrices that they are routed to, with the gather, the bias and the activation fused in."""

from __future__ import annotations

from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from model_executor.kernels.activation import Activation, activation_constants
from model_executor.kernels.backend import card_of, let_next_start, wait
from model_executor.kernels.hopper.product_parts import (
    K,
    N,
    activate_sums,
    load_tiles,
    new_rings,
    quick_sigmoid,
    row_blocks,
    weight_blocks,
)
from model_executor.kernels.hopper.rings import (
    REGISTERS,
    ROWS,
    field,
    next_order,
    product_layout,
    release,
    row_layout,
    take,
)
from model_executor.kernels.hopper.tickets import ticket_counter
from model_executor.kernels.launch import launch
from model_executor.kernels.routing import Routes

_STAGES = gl.constexpr(4)
_PIECE = gl.constexpr(32)  # columns that a worker stores at a time


def multiply(
    x: Tensor, out: Tensor, routes: Routes | None, weights: Sequence[Tensor], bias: Tensor | None,
    gated: Activation | None, invariant: bool = False,
) -> None:  # fmt: skip
    """As `experts.grouped_product`, where a `bias` needs a single bank.

    Without `routes`, every row meets the one matrix. If `invariant`, the sigmoid is that of the Triton kernels.
    """
    if x.data_ptr() % 16:
        x = x.clone()
    halves = 2 if gated else 1
    text = weight_blocks(weights[0], halves)
    image = weight_blocks(weights[1], halves) if len(weights) > 1 else None
    if routes is None:
        counts = visits = None
        tokens, slots = x.shape[0], 1
    else:
        counts, visits = routes.counts, routes.visits
        tokens, slots = routes.weights.shape
    gather = gated is not None and routes is not None
    rows = x if gather else row_blocks(x)
    launch(
        _product_kernel, (card_of(x.device).processors,), out, rows, text, image, bias,
        ticket_counter(x.device), counts, visits, tokens,
        GATHER=gather, X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), SLOTS=slots, INVARIANT=invariant,
        **activation_constants(gated),
    )  # fmt: skip


@gluon.jit(do_not_specialize=["tokens"])
def _product_kernel(
    out_ptr: gl.tensor, x: gl.tensor, text: gl.tensor, image: gl.tensor, bias_ptr: gl.tensor,
    tickets_ptr: gl.tensor, counts_ptr: gl.tensor, visits_ptr: gl.tensor, tokens: gl.tensor,
    FUNCTION: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, UP_OFFSET: gl.constexpr,
    GATHER: gl.constexpr, X_STRIDE: gl.constexpr, OUT_STRIDE: gl.constexpr, SLOTS: gl.constexpr,
    INVARIANT: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    rings = new_rings(text, text.dtype, _STAGES, GATHER)
    wait(OVERLAP)
    let_next_start(OVERLAP)
    gl.warp_specialize([
        (_work, (rings, out_ptr, bias_ptr, visits_ptr, tokens, 0, OUT_STRIDE, INVARIANT,
                 FUNCTION, ALPHA, LIMIT, UP_OFFSET)),
        (_work, (rings, out_ptr, bias_ptr, visits_ptr, tokens, 1, OUT_STRIDE, INVARIANT,
                 FUNCTION, ALPHA, LIMIT, UP_OFFSET)),
        (load_tiles, (rings, x, text, image, tickets_ptr, counts_ptr, visits_ptr, tokens, GATHER, X_STRIDE, SLOTS, 1)),
    ], [4, 4], REGISTERS)  # fmt: skip


@gluon.jit
def _halves(values: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    return gl.split(gl.permute(gl.reshape(values, [ROWS, 2, values.shape[1] // 2]), (0, 2, 1)))


@gluon.jit
def _pieces(values: gl.tensor) -> tuple:
    if values.shape[1] == _PIECE:
        return (values,)
    else:
        left, right = _halves(values)
        return _pieces(left) + _pieces(right)


@gluon.jit
def _tritons_sigmoid(x: gl.tensor) -> gl.tensor:
    return 1 / (1 + gl.exp(-x))


@gluon.jit
def _result(total: gl.tensor, blocks: gl.tensor, activation: gl.tuple, INVARIANT: gl.constexpr) -> gl.tensor:
    if blocks.shape[1] == 2:
        gate, up = _halves(total)
        if INVARIANT:
            total = activate_sums(gate, up, activation, _tritons_sigmoid)
        else:
            total = activate_sums(gate, up, activation, quick_sigmoid)
    return total.to(blocks.dtype)


@gluon.jit
def _load_bias(bias_ptr: gl.tensor, order: gl.tensor, HALVES: gl.constexpr, OUTPUTS: gl.constexpr) -> gl.tensor:
    """For each of the tile's N columns, to the threads that hold its sums."""
    WIDTH: gl.constexpr = N // HALVES
    column = gl.arange(0, N, gl.SliceLayout(0, product_layout(N)))
    first = field(order, 5) * WIDTH
    pointers = bias_ptr + (field(order, 1) * (HALVES * OUTPUTS) + first) + (column // WIDTH * OUTPUTS + column % WIDTH)
    return gl.load(pointers, column % WIDTH < OUTPUTS - first if OUTPUTS % WIDTH else None)


@gluon.jit
def _store(
    out_ptr: gl.tensor, first: gl.tensor, row: gl.tensor, values: gl.tensor, INDEX: gl.constexpr, STRIDE: gl.constexpr
) -> None:
    """One piece of the values, whose columns start at `first`, to those rows that are not negative."""
    layout: gl.constexpr = row.type.layout.parent
    column = INDEX * _PIECE + gl.arange(0, _PIECE, gl.SliceLayout(0, layout))[None, :]
    piece = gl.convert_layout(_pieces(values)[INDEX], layout)
    live = row >= 0
    if STRIDE % values.shape[1]:  # The last tile's last pieces lie past the row's end.
        live &= first + INDEX * _PIECE < STRIDE
    gl.store(out_ptr + first + row.to(gl.int64)[:, None] * STRIDE + column, piece, live[:, None])


@gluon.jit
def _work(
    rings: gl.tuple, out_ptr: gl.tensor, bias_ptr: gl.tensor, visits_ptr: gl.tensor, tokens: gl.tensor,
    WORKER: gl.constexpr, OUT_STRIDE: gl.constexpr, INVARIANT: gl.constexpr,
    FUNCTION: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, UP_OFFSET: gl.constexpr,
) -> None:  # fmt: skip
    """A tile's result stays in registers, and is stored piece by piece while the tensor cores start on the next."""
    orders, ring, x_blocks, blocks = rings
    HALVES: gl.constexpr = blocks.shape[1]
    PIECES: gl.constexpr = N // HALVES // _PIECE
    by_row: gl.constexpr = gl.SliceLayout(1, row_layout(1, _PIECE))
    nothing = gl.zeros([ROWS, N], gl.float32, product_layout(N))
    result = _result(nothing, blocks, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), INVARIANT)
    row, column_tile = gl.full([ROWS], -1, gl.int32, by_row), 0
    order, taken, turn = next_order(orders, 0), 0, 0
    while field(order, 0) > 0:
        steps, done, count = field(order, 0), field(order, 2) + WORKER * ROWS, field(order, 3)
        if done < count:
            adding, stage = warpgroup_mma_init(nothing), 0
            for step in range(steps):
                before, stage = stage, take(ring, turn + step)
                weight = blocks.index(stage).reshape([N, K]).permute((1, 0))
                adding = warpgroup_mma(x_blocks.index(stage).slice(WORKER * ROWS, ROWS), weight, adding, is_async=True)
                adding = warpgroup_mma_init(warpgroup_mma_wait(1, deps=[adding]))
                mbarrier.arrive(ring[1].index(before), pred=step > 0)
                if step < PIECES:
                    for INDEX in gl.static_range(PIECES):
                        if step == gl.minimum(INDEX, steps - 1):
                            _store(out_ptr, column_tile * (N // HALVES), row, result, INDEX, OUT_STRIDE)
                    if step == gl.minimum(PIECES, steps) - 1:
                        row = done + gl.arange(0, ROWS, by_row)
                        # The second product's rows go to visit order, the first one's to expert order.
                        if HALVES == 1 and visits_ptr is not None:
                            row = gl.load(visits_ptr + field(order, 1).to(gl.int64) * tokens + row, row < count, -1)
                        else:
                            row = gl.where(row < count, row + field(order, 4), -1)
            if bias_ptr is not None:  # The last result has been stored, so its registers are free for this.
                bias = _load_bias(bias_ptr, order, HALVES, OUT_STRIDE)
            total = warpgroup_mma_wait(0, deps=[adding])
            release(ring, stage)
            if bias_ptr is not None:
                total += bias.to(gl.float32)[None, :]
            result = _result(total, blocks, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), INVARIANT)
            column_tile = field(order, 5)
        else:  # An expert's last tile has no rows for this worker.
            for step in range(steps):
                release(ring, take(ring, turn + step))
        turn, taken = turn + steps, taken + 1
        order = next_order(orders, taken)
    for LAST in gl.static_range(PIECES):
        _store(out_ptr, column_tile * (N // HALVES), row, result, LAST, OUT_STRIDE)
