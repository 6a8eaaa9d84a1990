"""Many rows times quantised experts, whose weights are unpacked on their way from shared memory to the tensor cores.

Only the left operand may lie in registers, so the product is transposed. A worker takes all of a tile's rows, and two
sets of 64 weight rows: gate and up, in the first product. It unpacks while the other worker multiplies.
"""

from __future__ import annotations

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from model_executor.kernels import fp4
from model_executor.kernels.activation import Activation, activation_constants
from model_executor.kernels.backend import card_of, let_next_start, wait
from model_executor.kernels.hopper.lane_order import in_lane_order, reordered, reordering_layout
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
    WORKERS,
    field,
    next_order,
    operand_layout,
    product_layout,
    release,
    row_layout,
    take,
)
from model_executor.kernels.hopper.tickets import ticket_counter
from model_executor.kernels.hopper.unpacking import (
    SET,
    left_operand,
    load_words,
    steps_in_block,
    words_in_block,
)
from model_executor.kernels.launch import launch
from model_executor.kernels.packed import Packed
from model_executor.kernels.routing import Routes


def multiply_packed(
    x: Tensor, out: Tensor, routes: Routes, weight: Packed, bias: Tensor | None, gated: Activation | None,
    inner_in_lane_order: bool,
) -> None:  # fmt: skip
    """As `experts.grouped_product`, for one bank, in bfloat16.

    The inner rows are those that the first product writes and the second reads. In lane order, they need no copy.
    """
    if x.data_ptr() % 16:
        x = x.clone()
    is_reordered = inner_in_lane_order and gated is None
    if not weight.is_fp4 and not is_reordered:
        x = in_lane_order(x)
    blocks = weight_blocks(weight.data.view(torch.int32), 2 if gated else 1, words_in_block(weight))
    scales = weight.scales
    if weight.is_fp4:  # A step's two become one element.
        scales = scales.view(torch.int16 if weight.format == "mxfp4" else torch.int32)
    tokens, slots = routes.weights.shape
    launch(
        _packed_kernel, (card_of(x.device).processors,), out, x if gated else row_blocks(x), blocks, scales, bias,
        ticket_counter(x.device), routes.counts, routes.visits, tokens, FORMAT=weight.format, GROUP=weight.group,
        ROW_SCALES=scales.shape[-1], X_STRIDE=x.stride(0), OUTPUTS=out.shape[1], SLOTS=slots,
        REORDERS=inner_in_lane_order and gated is not None, **activation_constants(gated),
    )  # fmt: skip


@gluon.jit(do_not_specialize=["tokens"])
def _packed_kernel(
    out_ptr: gl.tensor, x: gl.tensor, weights: gl.tensor, scales_ptr: gl.tensor, bias_ptr: gl.tensor,
    tickets_ptr: gl.tensor, counts_ptr: gl.tensor, visits_ptr: gl.tensor, tokens: gl.tensor,
    FORMAT: gl.constexpr, GROUP: gl.constexpr, ROW_SCALES: gl.constexpr,
    X_STRIDE: gl.constexpr, OUTPUTS: gl.constexpr, SLOTS: gl.constexpr, REORDERS: gl.constexpr,
    FUNCTION: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, UP_OFFSET: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    GATHER: gl.constexpr = FUNCTION is not None
    REUSES: gl.constexpr = steps_in_block(FORMAT)
    STAGES: gl.constexpr = 5 if fp4.is_fp4(FORMAT) else 4  # What they leave of the L1 cache holds the scales.
    rings = new_rings(weights, gl.bfloat16, STAGES, GATHER)
    wait(OVERLAP)
    let_next_start(OVERLAP)
    gl.warp_specialize([
        (_work, (rings, out_ptr, scales_ptr, bias_ptr, visits_ptr, tokens, 0, FORMAT, GROUP, ROW_SCALES, OUTPUTS,
                 REORDERS, FUNCTION, ALPHA, LIMIT, UP_OFFSET)),
        (_work, (rings, out_ptr, scales_ptr, bias_ptr, visits_ptr, tokens, 1, FORMAT, GROUP, ROW_SCALES, OUTPUTS,
                 REORDERS, FUNCTION, ALPHA, LIMIT, UP_OFFSET)),
        (load_tiles, (rings, x, weights, None, tickets_ptr, counts_ptr, visits_ptr, tokens, GATHER, X_STRIDE, SLOTS,
                      REUSES)),
    ], [4, 4], REGISTERS)  # fmt: skip


@gluon.jit
def _step_scales(scales_ptrs: gl.tensor, step: gl.tensor, GROUP: gl.constexpr) -> gl.tensor:
    if GROUP is None:
        return step
    else:
        return gl.load(scales_ptrs + step // max(GROUP // K, 1))


@gluon.jit
def _factors(scales_ptrs: gl.tensor, FORMAT: gl.constexpr, GROUP: gl.constexpr, ROW_SCALES: gl.constexpr) -> gl.tensor:
    """What the rows' sums must be multiplied by."""
    ones = gl.full(scales_ptrs.shape, 1.0, gl.float32, scales_ptrs.type.layout)
    if FORMAT == "nvfp4":
        return gl.load(scales_ptrs + ROW_SCALES - 1).to(gl.float32, bitcast=True) * fp4.bfloat16_loss(gl.int16)
    elif FORMAT == "mxfp4":
        return ones * fp4.bfloat16_loss(gl.uint8)
    elif GROUP is None:
        return gl.load(scales_ptrs)
    else:
        return ones


@gluon.jit
def _set_of(blocks: gl.tensor, stage: gl.tensor, FIRST: gl.constexpr) -> gl.tensor:
    return blocks.index(stage).reshape([N, blocks.shape[3]]).slice(FIRST, SET)


@gluon.jit
def _multiply(
    rings: gl.tuple, turn: gl.tensor, steps: gl.tensor, scales_ptrs: gl.tuple,
    WORKER: gl.constexpr, FORMAT: gl.constexpr, GROUP: gl.constexpr, M: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Each set's sums [64, M], with the tile's first M rows.

    A step ends with no product under way, or the assembler would run them all one by one. The other worker fills in.
    """
    _, ring, x_blocks, blocks = rings
    REUSES: gl.constexpr = steps_in_block(FORMAT)
    UPPER: gl.constexpr = WORKER * SET
    LOWER: gl.constexpr = N // 2 + UPPER
    upper = gl.zeros([SET, M], gl.float32, product_layout(M))
    lower = upper
    upper_scales = _step_scales(scales_ptrs[0], 0, GROUP)
    lower_scales = _step_scales(scales_ptrs[1], 0, GROUP)
    for first in range(0, steps, REUSES):
        following = gl.minimum(first + REUSES, steps - 1)
        for REUSE in gl.static_range(REUSES):
            stage = take(ring, turn + first + REUSE)
            x = x_blocks.index(stage).slice(0, M).permute((1, 0))
            if REUSE == 0:
                upper_words = load_words(_set_of(blocks, stage, UPPER))
            weights = left_operand(upper_words, upper_scales, REUSE, FORMAT, GROUP, M)
            if REUSE == REUSES - 1:
                upper_scales = _step_scales(scales_ptrs[0], following, GROUP)
            adding_upper = warpgroup_mma(weights, x, upper, is_async=True)

            if REUSE == 0:
                lower_words = load_words(_set_of(blocks, stage, LOWER))
            weights = left_operand(lower_words, lower_scales, REUSE, FORMAT, GROUP, M)
            if REUSE == REUSES - 1:
                lower_scales = _step_scales(scales_ptrs[1], following, GROUP)
            adding_lower = warpgroup_mma(weights, x, lower, is_async=True)

            upper, lower = warpgroup_mma_wait(0, deps=[adding_upper, adding_lower])
            release(ring, stage)
    return upper, lower


@gluon.jit
def _store(
    out_ptr: gl.tensor, row: gl.tensor, first: gl.tensor, values: gl.tensor,
    OUTPUTS: gl.constexpr, REORDERS: gl.constexpr,
) -> None:  # fmt: skip
    """Values [64, rows] become the outputs from `first` of those rows that are not negative."""
    layout: gl.constexpr = row.type.layout.parent
    staged = gl.allocate_shared_memory(gl.bfloat16, [values.shape[1], SET], operand_layout(2))
    staged.permute((1, 0)).store(values.to(gl.bfloat16))  # `convert_layout` would take it in many small rounds.
    by_row = staged.load(layout)
    if REORDERS:
        by_row = reordered(by_row)
    column = first + gl.arange(0, SET, gl.SliceLayout(0, layout))[None, :]
    live = (row >= 0)[:, None] & (column < OUTPUTS)
    gl.store(out_ptr + row.to(gl.int64)[:, None] * OUTPUTS + column, by_row, live)


@gluon.jit
def _tile(
    rings: gl.tuple, order: gl.tensor, turn: gl.tensor, out_ptr: gl.tensor, scales_ptr: gl.tensor, bias_ptr: gl.tensor,
    visits_ptr: gl.tensor, tokens: gl.tensor, activation: gl.tuple,
    WORKER: gl.constexpr, FORMAT: gl.constexpr, GROUP: gl.constexpr, ROW_SCALES: gl.constexpr, OUTPUTS: gl.constexpr,
    REORDERS: gl.constexpr, M: gl.constexpr,
) -> None:  # fmt: skip
    HALVES: gl.constexpr = rings[3].shape[1]
    expert, count = field(order, 1), field(order, 3)
    first = field(order, 5) * (N // HALVES) + WORKER * SET
    output = first + gl.arange(0, SET, gl.SliceLayout(1, product_layout(M)))
    upper_row = gl.minimum(output, OUTPUTS - 1)
    lower_row = upper_row + OUTPUTS if HALVES == 2 else gl.minimum(output + N // 2, OUTPUTS - 1)
    scales_ptr += expert.to(gl.int64) * (HALVES * OUTPUTS * ROW_SCALES)
    scales_ptrs = scales_ptr + upper_row * ROW_SCALES, scales_ptr + lower_row * ROW_SCALES

    # All that the end needs is asked for now. The second product's rows go to visit order, the first's to expert order.
    upper_factors = _factors(scales_ptrs[0], FORMAT, GROUP, ROW_SCALES)
    lower_factors = _factors(scales_ptrs[1], FORMAT, GROUP, ROW_SCALES)
    if bias_ptr is not None:
        upper_bias = gl.load(bias_ptr + expert * (HALVES * OUTPUTS) + upper_row)
        lower_bias = gl.load(bias_ptr + expert * (HALVES * OUTPUTS) + lower_row)
    row = field(order, 2) + gl.arange(0, M, gl.SliceLayout(1, reordering_layout() if REORDERS else row_layout(1, SET)))
    if HALVES == 1:
        row = gl.load(visits_ptr + expert.to(gl.int64) * tokens + row, row < count, -1)
    else:
        row = gl.where(row < count, row + field(order, 4), -1)

    upper, lower = _multiply(rings, turn, field(order, 0), scales_ptrs, WORKER, FORMAT, GROUP, M)
    upper, lower = upper * upper_factors[:, None], lower * lower_factors[:, None]
    if bias_ptr is not None:
        upper += upper_bias.to(gl.float32)[:, None]
        lower += lower_bias.to(gl.float32)[:, None]
    if HALVES == 2:
        _store(out_ptr, row, first, activate_sums(upper, lower, activation, quick_sigmoid), OUTPUTS, REORDERS)
    else:
        _store(out_ptr, row, first, upper, OUTPUTS, REORDERS)
        _store(out_ptr, row, first + N // 2, lower, OUTPUTS, REORDERS)


@gluon.jit
def _work(
    rings: gl.tuple, out_ptr: gl.tensor, scales_ptr: gl.tensor, bias_ptr: gl.tensor, visits_ptr: gl.tensor,
    tokens: gl.tensor, WORKER: gl.constexpr, FORMAT: gl.constexpr, GROUP: gl.constexpr, ROW_SCALES: gl.constexpr,
    OUTPUTS: gl.constexpr, REORDERS: gl.constexpr,
    FUNCTION: gl.constexpr, ALPHA: gl.constexpr, LIMIT: gl.constexpr, UP_OFFSET: gl.constexpr,
) -> None:  # fmt: skip
    order, taken, turn = next_order(rings[0], 0), 0, 0
    while field(order, 0) > 0:
        if field(order, 3) - field(order, 2) > ROWS:
            _tile(
                rings, order, turn, out_ptr, scales_ptr, bias_ptr, visits_ptr, tokens,
                (FUNCTION, ALPHA, LIMIT, UP_OFFSET), WORKER, FORMAT, GROUP, ROW_SCALES, OUTPUTS, REORDERS,
                WORKERS * ROWS,
            )  # fmt: skip
        else:  # An expert's last tile is at most half full.
            _tile(
                rings, order, turn, out_ptr, scales_ptr, bias_ptr, visits_ptr, tokens,
                (FUNCTION, ALPHA, LIMIT, UP_OFFSET), WORKER, FORMAT, GROUP, ROW_SCALES, OUTPUTS, REORDERS, ROWS,
            )  # fmt: skip
        turn, taken = turn + field(order, 0), taken + 1
        order = next_order(rings[0], taken)
