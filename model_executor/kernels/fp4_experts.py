"""The MoE product over four-bit floats, where each expert meets few rows of bfloat16.

The tiled kernel passes small pieces through shared memory, and waits for each. Here a program reads whole weight rows
straight into the registers that the tensor cores take them from, and its warps share the inputs' axis. Its own
inputs stay in registers while it goes through its weight rows.

Lane 4g + t of a warp holds every fourth unit, from unit t, of the weight rows g and g + 8 and of visit g's input.
"""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.activation import Activation, activate, activation_constants
from model_executor.kernels.backend import cdiv, constant, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.bank import Bank
from model_executor.kernels.fp4 import UNIT, bfloat16_loss, bfloat16_scales, load_factors, pair_of, row_scales, scaled
from model_executor.kernels.fragments import multiply_fragments
from model_executor.kernels.int4_rows import quarters
from model_executor.kernels.launch import launch
from model_executor.kernels.packed import Packed
from model_executor.kernels.routing import Routes
from model_executor.kernels.tiles import expert_load, fp4_experts_tile, most_tiles

_UNIT = constant(UNIT)
_VISITS = constant(8)  # of a program
_MOST_LOAD = 4  # With more, so many experts need a second program that the tiled kernel is faster.
_MOST_INPUTS = 3072  # that four warps' registers hold. With eight, the tiled kernel is faster.


def suits_fp4_experts(x: Tensor, routes: Routes, bank: Bank) -> bool:
    tokens, slots = routes.weights.shape
    load = expert_load(tokens, slots, len(routes.counts))
    packed = [weight for weight in (bank.gate_up, bank.down) if isinstance(weight, Packed) and weight.is_fp4]
    fitting = [weight for weight in packed if weight.inputs % UNIT == 0 and weight.inputs <= _MOST_INPUTS]
    aligned = x.is_contiguous() and x.data_ptr() % 16 == 0
    return len(fitting) == 2 and x.dtype == torch.bfloat16 and aligned and load <= _MOST_LOAD


def fp4_experts(x: Tensor, routes: Routes, bank: Bank) -> Tensor:
    """Each visit's output: [visits, hidden]."""
    assert isinstance(bank.gate_up, Packed) and isinstance(bank.down, Packed)
    inner = x.new_empty(routes.weights.numel(), bank.down.inputs)
    outputs = x.new_empty(len(inner), x.shape[1])
    _multiply(x, inner, routes, bank.gate_up, bank.gate_up_bias, bank.activation)
    _multiply(inner, outputs, routes, bank.down, bank.down_bias, None)
    return outputs


def _multiply(
    x: Tensor, out: Tensor, routes: Routes, weight: Packed, bias: Tensor | None, gated: Activation | None
) -> None:
    tokens, slots = routes.weights.shape
    experts, rows, inputs = weight.shape
    groups = most_tiles(tokens * slots, experts, _VISITS.value)
    tile = fp4_experts_tile(inputs)
    columns = tile.n // 2 if gated else tile.n
    launch(
        _fp4_experts_kernel, (cdiv(rows, tile.n), groups), x, weight.data, weight.scales, bias, out,
        routes.counts, routes.visits, tokens, columns, EXPERTS=experts, EXPERTS_BLOCK=power_of_two(experts),
        OUTPUTS=out.shape[1], INPUTS=inputs, SLOTS=slots, WARPS=tile.warps,
        num_warps=tile.warps, num_stages=tile.stages, **activation_constants(gated),
    )  # fmt: skip


@triton.jit
def _words(pointers: tl.tensor, live: tl.tensor, EVICTION: tl.constexpr) -> tl.tuple:
    """The four words at each lane's pointer [lanes, 1]."""
    words = tl.load(pointers + tl.arange(0, 4)[None, :], live, 0, eviction_policy=EVICTION)
    return quarters(tl.reshape(words, (words.shape[0], 1, 4)))


@triton.jit
def _add_unit(sums: tl.tuple, inputs: tl.tuple, upper: tl.tuple, lower: tl.tuple) -> tl.tuple:
    """One unit from `_load_inputs`, and the two rows' from `_load_rows`."""
    upper_words, lower_words = upper[0], lower[0]
    upper_scales, lower_scales = bfloat16_scales(upper[1]), bfloat16_scales(lower[1])
    for index in tl.static_range(4):
        x = inputs[index]
        for word in tl.static_range(0, 4, 2):
            pairs = (
                scaled(pair_of(upper_words[word], index), upper_scales[index // 2]),
                scaled(pair_of(lower_words[word], index), lower_scales[index // 2]),
                scaled(pair_of(upper_words[word + 1], index), upper_scales[index // 2]),
                scaled(pair_of(lower_words[word + 1], index), lower_scales[index // 2]),
            )
            sums = multiply_fragments(pairs, x[word], x[word + 1], sums)
    return sums


@triton.jit
def _added_up(sums: tl.tuple, WARPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """All lanes' sums -> those of the upper rows and of the lower, each [8, visits]."""
    by_lane = tl.join(tl.join(sums[0], sums[1]), tl.join(sums[2], sums[3]))
    return tl.split(tl.sum(tl.reshape(by_lane, (WARPS, 8, _VISITS, 2)), 0))


@triton.jit
def _terms(
    scales_ptr: tl.tensor, bias_ptr: tl.tensor, row: tl.tensor, INPUTS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """What these rows' sums are multiplied by, and what is then added."""
    factor = load_factors(scales_ptr, row, INPUTS) * bfloat16_loss(scales_ptr.dtype.element_ty)
    if bias_ptr is None:
        return factor, 0.0
    else:
        return factor, tl.load(bias_ptr + row).to(tl.float32)


@triton.jit
def _rows_of(
    expert: tl.tensor, column: tl.tensor, OUTPUTS: tl.constexpr, GATED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The upper and the lower weight row for an output column: its gate and up rows, or its own and the eighth next."""
    upper = expert.to(tl.int64) * (2 if GATED else 1) * OUTPUTS + tl.minimum(column, OUTPUTS - 1)
    if GATED:
        return upper, upper + OUTPUTS
    else:
        return upper, expert.to(tl.int64) * OUTPUTS + tl.minimum(column + 8, OUTPUTS - 1)


@triton.jit
def _find_visits(
    counts_ptr: tl.tensor, EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The program's expert, or EXPERTS for none, and how many of its visits other programs have before it."""
    each = tl.arange(0, EXPERTS_BLOCK)
    groups = tl.cdiv(tl.load(counts_ptr + each, each < EXPERTS, 0), _VISITS)
    before = (tl.cumsum(groups, 0) <= tl.program_id(1)) & (each < EXPERTS)
    packed = tl.sum(tl.where(before, (groups << 12) + 1, 0))  # One reduction counts those experts and their groups.
    return packed & 0xFFF, (tl.program_id(1) - (packed >> 12)) * _VISITS


@triton.jit
def _load_rows(
    data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor, unit: tl.tensor, wanted: tl.tensor,
    UNITS: tl.constexpr, AT_ONCE: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """For each of a lane's units, its four words and its scales. Past the `wanted` units, both are zero."""
    words_ptrs = data_ptr.to(tl.pointer_type(tl.int32)) + (row * UNITS + unit) * 4
    scales_ptrs = scales_ptr + row * row_scales(scales_ptr.dtype.element_ty, UNITS) + unit
    units = ()  # type: tuple
    for start in tl.static_range(0, UNITS, AT_ONCE):
        inside = start + unit < wanted
        units = units + (
            (_words(words_ptrs + 4 * start, inside, "evict_first"), tl.load(scales_ptrs + start, inside, 0)),
        )
    return units


@triton.jit
def _load_inputs(
    x_ptrs: tl.tensor, unit: tl.tensor, live: tl.tensor, UNITS: tl.constexpr, AT_ONCE: tl.constexpr
) -> tl.tuple:
    """For each of a lane's units, four times four words."""
    units = ()  # type: tuple
    for start in tl.static_range(0, UNITS, AT_ONCE):
        words = ()  # type: tuple
        for index in tl.static_range(4):
            words = words + (_words(x_ptrs + (start + unit) * 16 + 4 * index, live & (start + unit < UNITS), ""),)
        units = units + (words,)
    return units


@triton.jit(do_not_specialize=["tokens", "columns"])
def _fp4_experts_kernel(
    x_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    counts_ptr: tl.tensor, visits_ptr: tl.tensor, tokens: tl.tensor, columns: tl.tensor,
    EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SLOTS: tl.constexpr, WARPS: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """So many output `columns` of one expert, for up to eight of its visits. A turn takes 16 weight rows."""
    GATED: tl.constexpr = FUNCTION is not None
    TURN: tl.constexpr = 8 if GATED else 16  # columns
    UNITS: tl.constexpr = INPUTS // _UNIT
    AT_ONCE: tl.constexpr = 4 * WARPS  # units
    wait(OVERLAP)
    let_next_start(OVERLAP)
    expert, done = _find_visits(counts_ptr, EXPERTS, EXPERTS_BLOCK)
    if expert == EXPERTS:
        return
    left = tl.load(counts_ptr + expert) - done
    visits_ptr += expert * tokens + done
    low = tl.program_id(0) * columns
    high = tl.minimum(low + columns, OUTPUTS)

    thread = tl.arange(0, 32 * WARPS)[:, None]
    place, unit = thread % 32 // 4, thread // 32 * 4 + thread % 4
    visit = tl.load(visits_ptr + place, place < left, 0)
    upper, lower = _rows_of(expert, low + place, OUTPUTS, GATED)
    uppers = _load_rows(data_ptr, scales_ptr, upper, unit, UNITS, UNITS, AT_ONCE)
    lowers = _load_rows(data_ptr, scales_ptr, lower, unit, UNITS, UNITS, AT_ONCE)
    x_ptrs = x_ptr.to(tl.pointer_type(tl.int32)) + (visit // SLOTS if GATED else visit) * (INPUTS // 2)
    inputs = _load_inputs(x_ptrs, unit, place < left, UNITS, AT_ONCE)
    member = tl.arange(0, _VISITS)[None, :]
    out_ptrs = out_ptr + tl.load(visits_ptr + member, member < left, 0) * OUTPUTS

    for first in range(low, high, TURN):
        zero = tl.zeros(thread.shape, tl.float32)
        sums, others = (zero, zero, zero, zero), (zero, zero, zero, zero)
        for index in tl.static_range(len(inputs)):  # A product must wait for its sums, so two sets take turns.
            sums, others = _add_unit(others, inputs[index], uppers[index], lowers[index]), sums
        sums = (sums[0] + others[0], sums[1] + others[1], sums[2] + others[2], sums[3] + others[3])

        column = first + tl.arange(0, 8)[:, None]
        upper_row, lower_row = _rows_of(expert, column, OUTPUTS, GATED)
        upper_terms = _terms(scales_ptr, bias_ptr, upper_row, INPUTS)
        lower_terms = _terms(scales_ptr, bias_ptr, lower_row, INPUTS)
        wanted = tl.where(first + TURN < high, UNITS, 0)
        upper, lower = _rows_of(expert, first + TURN + place, OUTPUTS, GATED)
        uppers = _load_rows(data_ptr, scales_ptr, upper, unit, wanted, UNITS, AT_ONCE)
        lowers = _load_rows(data_ptr, scales_ptr, lower, unit, wanted, UNITS, AT_ONCE)

        upper_sums, lower_sums = _added_up(sums, WARPS)
        product = upper_sums * upper_terms[0] + upper_terms[1]
        other = lower_sums * lower_terms[0] + lower_terms[1]
        if GATED:
            product = activate(product, other, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), tl.sigmoid)
        else:
            tl.store(out_ptrs + column + 8, other, (column + 8 < OUTPUTS) & (member < left))
        tl.store(out_ptrs + column, product, (column < OUTPUTS) & (member < left))
