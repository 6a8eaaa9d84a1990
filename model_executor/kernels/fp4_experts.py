"""The MoE product over four-bit floats, where each expert meets few rows of bfloat16.

The tiled kernel passes small pieces through shared memory, and waits for each. Here a program reads whole weight rows
straight into the registers that the tensor cores take them from, and its warps share the inputs' axis.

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
from model_executor.kernels.tiles import expert_load, fp4_experts_tile

_UNIT = constant(UNIT)
_VISITS = constant(8)  # of a program
_MOST_LOAD = 4  # With more, so many experts need a second program that the tiled kernel is faster.
_MOST_INPUTS = 8192  # that a program's registers hold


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
    tile = fp4_experts_tile(inputs)
    visits, size = tokens * slots, _VISITS.value
    groups = min(visits, (visits + experts * (size - 1)) // size)  # at most
    launch(
        _fp4_experts_kernel, (cdiv(rows, tile.n), groups), x, weight.data, weight.scales, bias, out,
        routes.counts, routes.visits, tokens, EXPERTS=experts, EXPERTS_BLOCK=power_of_two(experts),
        OUTPUTS=out.shape[1], INPUTS=inputs, SLOTS=slots, WARPS=tile.warps,
        num_warps=tile.warps, **activation_constants(gated),
    )  # fmt: skip


@triton.jit
def _words(pointers: tl.tensor, live: tl.tensor, EVICTION: tl.constexpr) -> tl.tuple:
    """The four words at each lane's pointer [lanes, 1]."""
    words = tl.load(pointers + tl.arange(0, 4)[None, :], live, 0, eviction_policy=EVICTION)
    return quarters(tl.reshape(words, (words.shape[0], 1, 4)))


@triton.jit
def _load_unit(
    data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor, unit: tl.tensor, UNITS: tl.constexpr
) -> tuple[tl.tuple, tl.tensor]:
    """Its four words and its scales. Past a row's end, both are zero."""
    words = _words(data_ptr.to(tl.pointer_type(tl.int32)) + (row * UNITS + unit) * 4, unit < UNITS, "evict_first")
    return words, tl.load(scales_ptr + row * row_scales(scales_ptr.dtype.element_ty, UNITS) + unit, unit < UNITS, 0)


@triton.jit
def _add_unit(sums: tl.tuple, x_ptrs: tl.tensor, live: tl.tensor, upper: tl.tuple, lower: tl.tuple) -> tl.tuple:
    """The two rows' units are from `_load_unit`."""
    upper_words, lower_words = upper[0], lower[0]
    upper_scales, lower_scales = bfloat16_scales(upper[1]), bfloat16_scales(lower[1])
    for index in tl.static_range(4):
        x = _words(x_ptrs + 4 * index, live, "")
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
def _finished(
    sums: tl.tensor, scales_ptr: tl.tensor, bias_ptr: tl.tensor, row: tl.tensor, INPUTS: tl.constexpr
) -> tl.tensor:
    product = sums * (load_factors(scales_ptr, row, INPUTS) * bfloat16_loss(scales_ptr.dtype.element_ty))
    if bias_ptr is not None:
        product += tl.load(bias_ptr + row).to(tl.float32)
    return product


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


@triton.jit(do_not_specialize=["tokens"])
def _fp4_experts_kernel(
    x_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    counts_ptr: tl.tensor, visits_ptr: tl.tensor, tokens: tl.tensor, EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SLOTS: tl.constexpr, WARPS: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """16 weight rows of one expert, against up to eight of its visits."""
    GATED: tl.constexpr = FUNCTION is not None
    UNITS: tl.constexpr = INPUTS // _UNIT
    AT_ONCE: tl.constexpr = 4 * WARPS  # units
    wait(OVERLAP)
    let_next_start(OVERLAP)
    expert, done = _find_visits(counts_ptr, EXPERTS, EXPERTS_BLOCK)
    if expert == EXPERTS:
        return
    left = tl.load(counts_ptr + expert) - done
    visits_ptr += expert * tokens + done
    first = tl.program_id(0) * (8 if GATED else 16)

    thread = tl.arange(0, 32 * WARPS)[:, None]
    place, unit = thread % 32 // 4, thread // 32 * 4 + thread % 4
    visit = tl.load(visits_ptr + place, place < left, 0)
    upper, lower = _rows_of(expert, first + place, OUTPUTS, GATED)
    uppers, lowers = (), ()  # type: tuple, tuple
    for start in tl.static_range(0, UNITS, AT_ONCE):
        uppers = uppers + (_load_unit(data_ptr, scales_ptr, upper, start + unit, UNITS),)
        lowers = lowers + (_load_unit(data_ptr, scales_ptr, lower, start + unit, UNITS),)
    x_ptrs = x_ptr.to(tl.pointer_type(tl.int32)) + (visit // SLOTS if GATED else visit) * (INPUTS // 2) + unit * 16
    tl.debug_barrier()  # Without it, the compiler would put each load off until it is needed.

    zero = tl.zeros(thread.shape, tl.float32)
    sums = (zero, zero, zero, zero)
    for start in tl.static_range(0, UNITS, AT_ONCE):
        live = (place < left) & (start + unit < UNITS)
        sums = _add_unit(sums, x_ptrs + start * 16, live, uppers[start // AT_ONCE], lowers[start // AT_ONCE])

    column, member = first + tl.arange(0, 8)[:, None], tl.arange(0, _VISITS)[None, :]
    out_ptrs = out_ptr + tl.load(visits_ptr + member, member < left, 0) * OUTPUTS + column
    upper_sums, lower_sums = _added_up(sums, WARPS)
    upper_row, lower_row = _rows_of(expert, column, OUTPUTS, GATED)
    product = _finished(upper_sums, scales_ptr, bias_ptr, upper_row, INPUTS)
    other = _finished(lower_sums, scales_ptr, bias_ptr, lower_row, INPUTS)
    if GATED:
        product = activate(product, other, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), tl.sigmoid)
    else:
        tl.store(out_ptrs + 8, other, (column + 8 < OUTPUTS) & (member < left))
    tl.store(out_ptrs, product, (column < OUTPUTS) & (member < left))
