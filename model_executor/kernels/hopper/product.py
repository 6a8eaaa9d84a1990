"""Rows times the matrices that they are routed to, with the gather, the bias and the activation fused in."""

from __future__ import annotations

import math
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
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from model_executor.kernels.activation import Activation, activate, activation_constants
from model_executor.kernels.backend import card_of, let_next_start, wait
from model_executor.kernels.hopper.rings import (
    REGISTERS,
    ROWS,
    THREADS,
    WORKERS,
    claim,
    copy_block,
    copy_rows,
    field,
    full_once_copied,
    new_orders,
    new_ring,
    next_order,
    operand_layout,
    product_layout,
    release,
    row_layout,
    send_order,
    take,
)
from model_executor.kernels.hopper.tickets import hand_in, next_ticket, ticket_counter
from model_executor.kernels.launch import launch
from model_executor.kernels.routing import Routes

N, K, STAGES = gl.constexpr(256), gl.constexpr(64), gl.constexpr(4)
_BAND = gl.constexpr(8)  # row tiles
_PIECE = gl.constexpr(32)  # columns that a worker stores at a time
_LOG2_E = gl.constexpr(math.log2(math.e))
_ROWS_LAYOUT, _WEIGHTS_LAYOUT = operand_layout(2), operand_layout(3)
_activate = gluon.jit(activate.fn)


class _Blocks(TensorDescriptor):
    def __post_init__(self) -> None:
        """The checks take as long as a launch, and the driver makes them again."""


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
    text = _weight_blocks(weights[0], halves)
    image = _weight_blocks(weights[1], halves) if len(weights) > 1 else None
    if routes is None:
        counts = visits = None
        tokens, slots = x.shape[0], 1
    else:
        counts, visits = routes.counts, routes.visits
        tokens, slots = routes.weights.shape
    gather = gated is not None and routes is not None
    rows = x if gather else _Blocks(x, x.shape, x.stride(), [WORKERS.value * ROWS.value, K.value], _ROWS_LAYOUT)
    launch(
        _product_kernel, (card_of(x.device).processors,), out, rows, text, image, bias,
        ticket_counter(x.device), counts, visits, tokens,
        GATHER=gather, X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), SLOTS=slots, INVARIANT=invariant,
        **activation_constants(gated),
    )  # fmt: skip


def _weight_blocks(bank: Tensor, halves: int) -> _Blocks:
    """Each half of each expert is a matrix, and a block takes the same rows of both halves."""
    *_, rows, inputs = bank.shape
    outputs = rows // halves
    shape = [bank.numel() // (outputs * inputs), outputs, inputs]
    block = [halves, N.value // halves, K.value]
    return _Blocks(bank, shape, [outputs * inputs, inputs, 1], block, _WEIGHTS_LAYOUT)


@gluon.jit(do_not_specialize=["tokens"])
def _product_kernel(
    out_ptr: gl.tensor, x: gl.tensor, text: gl.tensor, image: gl.tensor, bias_ptr: gl.tensor,
    tickets_ptr: gl.tensor, counts_ptr: gl.tensor, visits_ptr: gl.tensor, tokens: gl.tensor,
    FUNCTION: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, UP_OFFSET: gl.constexpr,
    GATHER: gl.constexpr, X_STRIDE: gl.constexpr, OUT_STRIDE: gl.constexpr, SLOTS: gl.constexpr,
    INVARIANT: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    HALVES: gl.constexpr = text.block_shape[0]
    x_blocks = gl.allocate_shared_memory(text.dtype, [STAGES, WORKERS * ROWS, K], operand_layout(2))
    blocks = gl.allocate_shared_memory(text.dtype, [STAGES, HALVES, N // HALVES, K], text.layout)
    rings = new_orders(), new_ring(STAGES, 1 + THREADS if GATHER else 1), x_blocks, blocks
    wait(OVERLAP)
    let_next_start(OVERLAP)
    gl.warp_specialize([
        (_work, (rings, out_ptr, bias_ptr, visits_ptr, tokens, 0, OUT_STRIDE, INVARIANT,
                 FUNCTION, ALPHA, LIMIT, UP_OFFSET)),
        (_work, (rings, out_ptr, bias_ptr, visits_ptr, tokens, 1, OUT_STRIDE, INVARIANT,
                 FUNCTION, ALPHA, LIMIT, UP_OFFSET)),
        (_load, (rings, x, text, image, tickets_ptr, counts_ptr, visits_ptr, tokens, GATHER, X_STRIDE, SLOTS)),
    ], [4, 4], REGISTERS)  # fmt: skip


@gluon.jit
def _load(
    rings: gl.tuple, x: gl.tensor, text: gl.tensor, image: gl.tensor,
    tickets_ptr: gl.tensor, counts_ptr: gl.tensor, visits_ptr: gl.tensor, tokens: gl.tensor,
    GATHER: gl.constexpr, X_STRIDE: gl.constexpr, SLOTS: gl.constexpr,
) -> None:  # fmt: skip
    orders, ring, x_blocks, blocks = rings
    HALVES: gl.constexpr = blocks.shape[1]
    layout: gl.constexpr = row_layout(1, K)
    row, column = gl.arange(0, WORKERS * ROWS, gl.SliceLayout(1, layout)), gl.arange(0, K, gl.SliceLayout(0, layout))
    ticket, expert, sent, turn, tiles_before, rows_before = gl.program_id(0), gl.to_tensor(0), 0, 0, 0, 0
    for BANK in gl.static_range(1 if image is None else 2):
        bank = image if BANK else text
        column_tiles, steps = gl.cdiv(bank.shape[1], N // HALVES), bank.shape[2] // K
        for matrix in range(0, bank.shape[0], HALVES):
            count = tokens if counts_ptr is None else gl.load(counts_ptr + expert)
            row_tiles = gl.cdiv(count, WORKERS * ROWS)
            while ticket < tiles_before + row_tiles * column_tiles:
                # Tiles go column by column through bands of rows, so those that run together share both in L2.
                band = (ticket - tiles_before) // (_BAND * column_tiles) * _BAND
                within, height = ticket - tiles_before - band * column_tiles, gl.minimum(row_tiles - band, _BAND)
                done, column_tile = (band + within % height) * WORKERS * ROWS, within // height
                send_order(orders, sent, (steps, expert, done, count, rows_before, column_tile))
                if GATHER:
                    live = done + row < count
                    visit = gl.load(visits_ptr + expert.to(gl.int64) * tokens + done + row, live, 0)
                    pointers = x + (visit // SLOTS).to(gl.int64)[:, None] * X_STRIDE + column[None, :]
                for step in range(steps):
                    stage = claim(ring, turn + step)
                    full = ring[0].index(stage)
                    if GATHER:
                        copy_rows(x_blocks.index(stage), pointers + step * K, live[:, None])
                        full_once_copied(ring, stage)
                    mbarrier.expect(full, 2 * K * (N if GATHER else N + WORKERS * ROWS))
                    copy_block(bank, [matrix, column_tile * (N // HALVES), step * K], full, blocks.index(stage))
                    if not GATHER:
                        copy_block(x, [rows_before + done, step * K], full, x_blocks.index(stage))
                ticket, sent, turn = next_ticket(tickets_ptr), sent + 1, turn + steps
            expert, tiles_before, rows_before = expert + 1, tiles_before + row_tiles * column_tiles, rows_before + count
    send_order(orders, sent, (0,))  # no steps: the end
    hand_in(tickets_ptr, ticket, tiles_before)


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
def _sigmoid(x: gl.tensor) -> gl.tensor:
    divisor = 1 + gl.exp2(x * -_LOG2_E)  # At least 1, so it needs none of a full division's rescaling.
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], gl.float32, True, 1)


@gluon.jit
def _tritons_sigmoid(x: gl.tensor) -> gl.tensor:
    return 1 / (1 + gl.exp(-x))


@gluon.jit
def _result(total: gl.tensor, blocks: gl.tensor, activation: gl.tuple, INVARIANT: gl.constexpr) -> gl.tensor:
    if blocks.shape[1] == 2:
        gate, up = _halves(total)
        if INVARIANT:
            total = _activate(gate, up, activation, _tritons_sigmoid)
        else:
            total = _activate(gate, up, activation, _sigmoid)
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
