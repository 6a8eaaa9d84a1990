"""Rings of shared-memory buffers between a loader and its workers. Both sides count the turns that they have taken."""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, tma

# Their names in Triton 3.6, where the present ones are missing.
copy_rows = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
copy_block = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared

WORKERS = gl.constexpr(2)
ROWS = gl.constexpr(64)  # of a worker
THREADS = gl.constexpr(128)  # of a worker or the loader
REGISTERS = gl.constexpr((224, 56))  # for a thread of each
_FIELDS = gl.constexpr(8)


@gluon.constexpr_function
def row_layout(rows_a_thread: int, columns: int) -> Any:
    """For global memory: 16 bytes a thread, along the rows."""
    return gl.BlockedLayout([rows_a_thread, 8], [256 // columns, columns // 8], [4, 1], [1, 0])


@gluon.constexpr_function
def product_layout(columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def operand_layout(rank: int) -> Any:
    return gl.NVMMASharedLayout(128, 16, rank)


@gluon.jit
def new_barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.tensor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), ARRIVALS)
    return barriers


@gluon.jit
def new_ring(STAGES: gl.constexpr, FILLERS: gl.constexpr) -> tuple:
    """The barriers (full, free) of each stage. A stage is full after FILLERS arrivals."""
    return new_barriers(STAGES, FILLERS), new_barriers(STAGES, WORKERS)


@gluon.jit
def _stage(ring: gl.tuple, turn: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    turn = gl.to_tensor(turn).to(gl.uint32)
    return (turn % ring[0].shape[0]).to(gl.int32), (turn // ring[0].shape[0] & 1).to(gl.int32)


@gluon.jit
def claim(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """The loader waits until this turn's stage is free."""
    stage, phase = _stage(ring, turn)
    mbarrier.wait(ring[1].index(stage), phase ^ 1)
    return stage


@gluon.jit
def full_once_copied(ring: gl.tuple, stage: gl.tensor) -> None:
    """THREADS arrivals, each when that thread's `copy_rows` have landed."""
    async_copy.mbarrier_arrive(ring[0].index(stage), increment_count=False)


@gluon.jit
def take(ring: gl.tuple, turn: gl.tensor) -> gl.tensor:
    """A worker waits until this turn's stage is full."""
    stage, phase = _stage(ring, turn)
    mbarrier.wait(ring[0].index(stage), phase)
    return stage


@gluon.jit
def release(ring: gl.tuple, stage: gl.tensor) -> None:
    mbarrier.arrive(ring[1].index(stage))


@gluon.jit
def new_orders() -> tuple:
    """A ring of a few integers, in which the loader describes each tile to the workers."""
    full, free = new_ring(2, 1)
    return full, free, gl.allocate_shared_memory(gl.int32, [2, _FIELDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def _field_index() -> gl.tensor:
    return gl.arange(0, _FIELDS, gl.BlockedLayout([_FIELDS], [32], [4], [0]))  # Every thread holds all of them.


@gluon.jit
def send_order(orders: gl.tuple, turn: gl.tensor, values: gl.tuple) -> None:
    order = _field_index() * 0
    for index in gl.static_range(len(values)):
        order = gl.where(_field_index() == index, values[index], order)
    stage = claim(orders, turn)
    orders[2].index(stage).store(order)
    mbarrier.arrive(orders[0].index(stage))


@gluon.jit
def next_order(orders: gl.tuple, turn: gl.tensor) -> gl.tensor:
    stage = take(orders, turn)
    order = orders[2].index(stage).load(_field_index().type.layout)
    release(orders, stage)
    return order


@gluon.jit
def field(order: gl.tensor, INDEX: gl.constexpr) -> gl.tensor:
    return gl.sum(gl.where(_field_index() == INDEX, order, 0), 0)
