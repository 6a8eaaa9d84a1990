"""The delta net for a step with drafts, which takes each sequence's few rows in turn.

A state cannot go back. So the step leaves the states alone, and copies its rows aside. Once it is known which drafts
are accepted, the same kernel takes those rows again, and this time writes the states.
"""

from __future__ import annotations

from torch import Tensor

from model_executor.kernels.backend import let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.delta_net.operands import L2_EPS, DeltaStates, DeltaWeights, Heads, load_gates
from model_executor.kernels.launch import launch


def try_rows_triton(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, aside: tuple[Tensor, Tensor]
) -> Tensor:
    heads = Heads.of(states)
    out = qkvz.new_empty(len(qkvz), heads.keys, heads.ratio, heads.value_dim)
    _launch(qkvz, ba, weights, states, None, out, aside)
    return out


def keep_rows_triton(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, accepted: Tensor) -> None:
    _launch(qkvz, ba, weights, states, accepted, None, (None, None))


def _launch(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates,
    accepted: Tensor | None, out: Tensor | None, aside: tuple[Tensor | None, Tensor | None],
) -> None:  # fmt: skip
    assert qkvz.is_contiguous() and ba.is_contiguous()
    heads, taps, count = Heads.of(states), len(weights.taps), len(states.input_slots)
    k, v = power_of_two(heads.key_dim), power_of_two(heads.value_dim)
    launch(
        _drafts_kernel, (count, heads.keys), qkvz, ba, weights.taps, weights.log_rate, weights.bias, weights.norm,
        *states, accepted, out, *aside, len(qkvz) // count, float(weights.eps),
        **heads.constants(), TAPS=taps, T=power_of_two(taps), K=k, V=v,
        C=power_of_two(heads.channels), B=power_of_two(2 * heads.ratio), num_warps=min(max(k * v // 2048, 1), 16),
    )  # fmt: skip


@triton.jit
def _load_window(
    x_ptr: tl.tensor, past_ptr: tl.tensor, row: tl.tensor, column: tl.tensor, inside: tl.tensor,
    X_STRIDE: tl.constexpr, STRIDE: tl.constexpr, TAPS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """These rows [T, 1] of a sequence's inputs. Those below 0 come from its state."""
    past = tl.load(past_ptr + (row + TAPS - 1) * STRIDE + column, inside & (row < 0), 0.0)
    return tl.where(row < 0, past, tl.load(x_ptr + row * X_STRIDE + column, inside & (row >= 0), 0.0))


@triton.jit
def _convolve_at(
    pointers: tl.tuple, first: tl.tensor, row: tl.tensor, X_STRIDE: tl.constexpr, STRIDE: tl.constexpr,
    SIZE: tl.constexpr, TAPS: tl.constexpr, T: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The convolution and silu of the channels from `first` on: [BLOCK], with zeros past SIZE."""
    x_ptr, past_ptr, taps_ptr = pointers
    tap, column = tl.arange(0, T)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (tap < TAPS) & (column < SIZE)
    window = _load_window(x_ptr, past_ptr, row + tap + 1 - TAPS, first + column, inside, X_STRIDE, STRIDE, TAPS)
    taps = tl.load(taps_ptr + tap * STRIDE + first + column, inside, 0.0)
    mixed = tl.sum(window.to(tl.float32) * taps.to(tl.float32), 0)
    return mixed * tl.sigmoid(mixed)


@triton.jit(do_not_specialize=["width"])
def _drafts_kernel(
    qkvz_ptr: tl.tensor, ba_ptr: tl.tensor, taps_ptr: tl.tensor, log_rate_ptr: tl.tensor, bias_ptr: tl.tensor,
    norm_ptr: tl.tensor, inputs_ptr: tl.tensor, input_slots_ptr: tl.tensor,
    memories_ptr: tl.tensor, memory_slots_ptr: tl.tensor, accepted_ptr: tl.tensor, out_ptr: tl.tensor,
    qkvz_aside_ptr: tl.tensor, ba_aside_ptr: tl.tensor, width: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, RATIO: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    T: tl.constexpr, K: tl.constexpr, V: tl.constexpr, C: tl.constexpr, B: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one key head of one sequence. It gives outputs, or else writes the states."""
    let_next_start(OVERLAP)
    wait(OVERLAP)
    CHANNELS: tl.constexpr = 2 * KEY_DIM + RATIO * VALUE_DIM
    ROW: tl.constexpr = CHANNELS + RATIO * VALUE_DIM
    X_STRIDE: tl.constexpr = HEADS * ROW
    STRIDE: tl.constexpr = HEADS * CHANNELS
    MEMORY: tl.constexpr = VALUE_DIM * KEY_DIM
    sequence, key_head = tl.program_id(0), tl.program_id(1)
    start, rows = sequence * width, width
    if accepted_ptr is not None:
        rows = tl.load(accepted_ptr + sequence) + 1
    memories_ptr += (tl.load(memory_slots_ptr + sequence).to(tl.int64) * HEADS + key_head) * RATIO * MEMORY
    inputs_ptr += tl.load(input_slots_ptr + sequence).to(tl.int64) * (TAPS - 1) * STRIDE + key_head * CHANNELS
    own = start * X_STRIDE + key_head * ROW
    pointers = qkvz_ptr + own, inputs_ptr, taps_ptr + key_head * CHANNELS

    value, key = tl.arange(0, V), tl.arange(0, K)[None, :]
    inside = (value < VALUE_DIM)[:, None] & (key < KEY_DIM)
    for member in range(RATIO):
        head, first = key_head * RATIO + member, 2 * KEY_DIM + member * VALUE_DIM
        memory_ptrs = memories_ptr + member * MEMORY + value[:, None] * KEY_DIM + key
        memory = tl.load(memory_ptrs, inside, 0.0)
        for row in range(rows):
            k = _convolve_at(pointers, KEY_DIM, row, X_STRIDE, STRIDE, KEY_DIM, TAPS, T, K)
            v = _convolve_at(pointers, first, row, X_STRIDE, STRIDE, VALUE_DIM, TAPS, T, V)
            k *= tl.rsqrt(tl.sum(k * k) + L2_EPS)
            strength, log_decay = load_gates(ba_ptr, log_rate_ptr, bias_ptr, start + row, head, HEADS, RATIO)
            memory *= tl.exp(log_decay)
            change = strength * (v - tl.sum(memory * k[None, :], 1))
            memory += change[:, None] * k[None, :]
            if out_ptr is not None:
                q = _convolve_at(pointers, 0, row, X_STRIDE, STRIDE, KEY_DIM, TAPS, T, K)
                q *= tl.rsqrt((tl.sum(q * q) + L2_EPS) * KEY_DIM)
                out = tl.sum(memory * q[None, :], 1)
                gate_ptrs = qkvz_ptr + own + row * X_STRIDE + first + RATIO * VALUE_DIM + value
                gate = tl.load(gate_ptrs, value < VALUE_DIM, 0.0).to(tl.float32)
                weight = tl.load(norm_ptr + value, value < VALUE_DIM, 0.0)
                out *= tl.rsqrt(tl.sum(out * out) / VALUE_DIM + eps) * weight * gate * tl.sigmoid(gate)
                tl.store(out_ptr + ((start + row) * HEADS * RATIO + head) * VALUE_DIM + value, out, value < VALUE_DIM)
        if out_ptr is None:
            tl.store(memory_ptrs, memory, inside)

    channel = tl.arange(0, C)
    if out_ptr is None:
        tap = tl.arange(0, T)[:, None]
        kept = (tap < TAPS - 1) & (channel < CHANNELS)[None, :]
        last = rows + tap + 1 - TAPS
        past = _load_window(qkvz_ptr + own, inputs_ptr, last, channel[None, :], kept, X_STRIDE, STRIDE, TAPS)
        tl.debug_barrier()  # Every warp must have read the state before another overwrites it.
        tl.store(inputs_ptr + tap * STRIDE + channel[None, :], past, kept)
    else:
        pair = tl.arange(0, B)
        for row in range(rows):
            inputs, pairs = own + row * X_STRIDE + channel, ((start + row) * HEADS + key_head) * 2 * RATIO + pair
            tl.store(qkvz_aside_ptr + inputs, tl.load(qkvz_ptr + inputs, channel < CHANNELS), channel < CHANNELS)
            tl.store(ba_aside_ptr + pairs, tl.load(ba_ptr + pairs, pair < 2 * RATIO), pair < 2 * RATIO)
