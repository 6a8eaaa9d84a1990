"""What the products over plain and over packed weights share: the warps that load, and the activation."""

from __future__ import annotations

from functools import cache
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from model_executor.kernels.activation import activate
from model_executor.kernels.hopper.rings import (
    ROWS,
    THREADS,
    WORKERS,
    claim,
    copy_block,
    copy_rows,
    full_once_copied,
    new_orders,
    new_ring,
    operand_layout,
    row_layout,
    send_order,
)
from model_executor.kernels.hopper.tickets import hand_in, next_ticket
from model_executor.kernels.online_softmax import LOG2_E

N, K = gl.constexpr(256), gl.constexpr(64)  # A tile has N weight rows, and a step takes K inputs.
_BAND = gl.constexpr(8)  # row tiles
activate_sums = gluon.jit(activate.fn)


class _Blocks(TensorDescriptor):
    def __post_init__(self) -> None:
        """The checks take as long as a launch, and the driver makes them again."""


@cache
def _swizzled(elements: int, itemsize: int, rank: int) -> Any:
    return gl.NVMMASharedLayout(elements * itemsize, 8 * itemsize, rank)


def row_blocks(x: Tensor) -> _Blocks:
    """For rows that lie in expert order."""
    return _Blocks(x, x.shape, x.stride(), [WORKERS.value * ROWS.value, K.value], _swizzled(K.value, x.itemsize, 2))


def weight_blocks(bank: Tensor, halves: int, depth: int = K.value) -> _Blocks:
    """Each half of each expert is a matrix, and a block takes the same rows of both halves."""
    *_, rows, inputs = bank.shape
    outputs = rows // halves
    shape = [bank.numel() // (outputs * inputs), outputs, inputs]
    block = [halves, N.value // halves, depth]
    return _Blocks(bank, shape, [outputs * inputs, inputs, 1], block, _swizzled(depth, bank.itemsize, 3))


@gluon.jit
def new_rings(weights: gl.tensor, DTYPE: gl.constexpr, STAGES: gl.constexpr, GATHER: gl.constexpr) -> tuple:
    """The orders, the steps' ring, and its blocks of rows and of weights."""
    HALVES: gl.constexpr = weights.block_shape[0]
    x_blocks = gl.allocate_shared_memory(DTYPE, [STAGES, WORKERS * ROWS, K], operand_layout(2))
    shape: gl.constexpr = [STAGES, HALVES, N // HALVES, weights.block_shape[2]]
    blocks = gl.allocate_shared_memory(weights.dtype, shape, weights.layout)
    return new_orders(), new_ring(STAGES, 1 + THREADS if GATHER else 1), x_blocks, blocks


@gluon.jit
def load_tiles(
    rings: gl.tuple, x: gl.tensor, text: gl.tensor, image: gl.tensor,
    tickets_ptr: gl.tensor, counts_ptr: gl.tensor, visits_ptr: gl.tensor, tokens: gl.tensor,
    GATHER: gl.constexpr, X_STRIDE: gl.constexpr, SLOTS: gl.constexpr, REUSES: gl.constexpr,
) -> None:  # fmt: skip
    """Send an order for each tile, and then its steps' blocks. A block of weights serves REUSES steps.

    An order is the steps, the expert, its rows before the tile and in all, earlier experts' rows, and the column tile.
    """
    orders, ring, x_blocks, blocks = rings
    HALVES: gl.constexpr = blocks.shape[1]
    DEPTH: gl.constexpr = blocks.shape[3]
    WEIGHT_BYTES: gl.constexpr = N * DEPTH * blocks.dtype.primitive_bitwidth // 8
    ROW_BYTES: gl.constexpr = 0 if GATHER else 2 * K * WORKERS * ROWS
    layout: gl.constexpr = row_layout(1, K)
    row, column = gl.arange(0, WORKERS * ROWS, gl.SliceLayout(1, layout)), gl.arange(0, K, gl.SliceLayout(0, layout))
    ticket, expert, sent, turn, tiles_before, rows_before = gl.program_id(0), gl.to_tensor(0), 0, 0, 0, 0
    for BANK in gl.static_range(1 if image is None else 2):
        bank = image if BANK else text
        column_tiles, steps = gl.cdiv(bank.shape[1], N // HALVES), bank.shape[2] // DEPTH * REUSES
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
                    if REUSES == 1 or step % REUSES == 0:
                        mbarrier.expect(full, WEIGHT_BYTES + ROW_BYTES)
                        place = [matrix, column_tile * (N // HALVES), step // REUSES * DEPTH]
                        copy_block(bank, place, full, blocks.index(stage))
                    else:
                        mbarrier.expect(full, ROW_BYTES)
                    if not GATHER:
                        copy_block(x, [rows_before + done, step * K], full, x_blocks.index(stage))
                ticket, sent, turn = next_ticket(tickets_ptr), sent + 1, turn + steps
            expert, tiles_before, rows_before = expert + 1, tiles_before + row_tiles * column_tiles, rows_before + count
    send_order(orders, sent, (0,))  # no steps: the end
    hand_in(tickets_ptr, ticket, tiles_before)


@gluon.jit
def quick_sigmoid(x: gl.tensor) -> gl.tensor:
    divisor = 1 + gl.exp2(x * -LOG2_E)  # At least 1, so it needs none of a full division's rescaling.
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [divisor], gl.float32, True, 1)
