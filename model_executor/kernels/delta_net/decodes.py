"""The delta net for sequences of one row, in one launch that reads and writes each state once.

A program has one key head of one sequence. Nobody else reads that head's last inputs, so it moves them on in place.
"""

from __future__ import annotations

from torch import Tensor

from model_executor.core.batch import Sequences
from model_executor.kernels.backend import cdiv, let_next_start, power_of_two, prefetch, tl, triton, wait
from model_executor.kernels.delta_net.operands import L2_EPS, DeltaStates, DeltaWeights, Heads, load_gates
from model_executor.kernels.launch import launch


def advance_decodes(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, sequences: Sequences, out: Tensor,
    *, gated: bool,
) -> None:  # fmt: skip
    """Fill the rows of `out` that belong to the one-row sequences: after the gated norm if `gated`, else before it.

    Where only the device knows how many they are, there are programs for the most that there could be.
    """
    heads, taps = Heads.of(states), len(weights.taps)
    most = sequences.lengths.shape[0] if sequences.decodes is None else sequences.decodes
    k, v = power_of_two(heads.key_dim), power_of_two(heads.value_dim)
    lines = power_of_two(cdiv(heads.ratio * heads.value_dim * heads.key_dim, 32))
    launch(
        _step_kernel, (most, heads.keys), qkvz, ba, weights.taps, weights.log_rate, weights.bias,
        weights.norm if gated else None, *states, sequences.counts, out, float(weights.eps),
        **heads.constants(), TAPS=taps, T=power_of_two(taps), K=k, V=v, LINES=lines,
        CHANNEL_LINES=power_of_two(cdiv(heads.channels, 32)),
        num_warps=min(max(k * v // 2048, 1), 16), maxnreg=128,
    )  # fmt: skip


@triton.jit
def _convolve_row(
    x_ptr: tl.tensor, taps_ptr: tl.tensor, past_ptr: tl.tensor,
    STRIDE: tl.constexpr, SIZE: tl.constexpr, TAPS: tl.constexpr, T: tl.constexpr, BLOCK: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One head's convolution and silu, [BLOCK] with zeros past SIZE. Its past inputs move on by a row."""
    tap, column = tl.arange(0, T)[:, None], tl.arange(0, BLOCK)[None, :]
    offsets, inside = tap * STRIDE + column, (tap < TAPS) & (column < SIZE)
    past = tl.load(past_ptr + offsets, inside & (tap < TAPS - 1), 0.0)
    window = tl.where(tap == TAPS - 1, tl.load(x_ptr + column, column < SIZE, 0.0), past)
    mixed = tl.sum(window.to(tl.float32) * tl.load(taps_ptr + offsets, inside, 0.0).to(tl.float32), 0)
    tl.debug_barrier()  # Every warp must read its row before another overwrites it.
    tl.store(past_ptr + offsets - STRIDE, window, inside & (tap > 0))
    return mixed * tl.sigmoid(mixed)


@triton.jit
def _step_kernel(
    qkvz_ptr: tl.tensor, ba_ptr: tl.tensor, taps_ptr: tl.tensor, log_rate_ptr: tl.tensor, bias_ptr: tl.tensor,
    norm_ptr: tl.tensor, inputs_ptr: tl.tensor, input_slots_ptr: tl.tensor,
    memories_ptr: tl.tensor, memory_slots_ptr: tl.tensor, counts_ptr: tl.tensor, out_ptr: tl.tensor, eps: tl.tensor,
    HEADS: tl.constexpr, RATIO: tl.constexpr, KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, TAPS: tl.constexpr,
    T: tl.constexpr, K: tl.constexpr, V: tl.constexpr, LINES: tl.constexpr, CHANNEL_LINES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """It reads the step's inputs before the wait: they were copied before the pass began."""
    let_next_start(OVERLAP)
    CHANNELS: tl.constexpr = 2 * KEY_DIM + RATIO * VALUE_DIM
    STRIDE: tl.constexpr = HEADS * CHANNELS
    MEMORY: tl.constexpr = VALUE_DIM * KEY_DIM
    if tl.program_id(0) >= tl.load(counts_ptr):
        wait(OVERLAP)  # Only so does the next kernel's wait cover the earlier ones.
        return
    token, key_head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    memories_ptr += (tl.load(memory_slots_ptr + token).to(tl.int64) * HEADS + key_head) * RATIO * MEMORY
    inputs_ptr += tl.load(input_slots_ptr + token).to(tl.int64) * (TAPS - 1) * STRIDE + key_head * CHANNELS
    qkvz_ptr += (token * HEADS + key_head) * (CHANNELS + RATIO * VALUE_DIM)
    taps_ptr += key_head * CHANNELS
    if OVERLAP:
        prefetch(memories_ptr + tl.minimum(tl.arange(0, LINES) * 32, RATIO * MEMORY - 1))
        tap, channel = tl.arange(0, T)[:, None], tl.minimum(tl.arange(0, CHANNEL_LINES)[None, :] * 32, CHANNELS - 1)
        prefetch(taps_ptr + tl.minimum(tap, TAPS - 1) * STRIDE + channel)
        prefetch(inputs_ptr + tl.minimum(tap, TAPS - 2) * STRIDE + channel)
        prefetch(log_rate_ptr + key_head * RATIO)
        prefetch(bias_ptr + key_head * RATIO)
        if norm_ptr is not None:
            prefetch(norm_ptr + tl.minimum(tl.arange(0, V), VALUE_DIM - 1))
    wait(OVERLAP)

    q = _convolve_row(qkvz_ptr, taps_ptr, inputs_ptr, STRIDE, KEY_DIM, TAPS, T, K)
    k = _convolve_row(qkvz_ptr + KEY_DIM, taps_ptr + KEY_DIM, inputs_ptr + KEY_DIM, STRIDE, KEY_DIM, TAPS, T, K)
    q *= tl.rsqrt((tl.sum(q * q) + L2_EPS) * KEY_DIM)
    k *= tl.rsqrt(tl.sum(k * k) + L2_EPS)
    value, key = tl.arange(0, V), tl.arange(0, K)[None, :]
    inside = (value < VALUE_DIM)[:, None] & (key < KEY_DIM)
    for member in range(RATIO):
        head, first = key_head * RATIO + member, 2 * KEY_DIM + member * VALUE_DIM
        memory_ptrs = memories_ptr + member * MEMORY + value[:, None] * KEY_DIM + key
        memory = tl.load(memory_ptrs, inside, 0.0)
        strength, log_decay = load_gates(ba_ptr, log_rate_ptr, bias_ptr, token, head, HEADS, RATIO)
        v = _convolve_row(qkvz_ptr + first, taps_ptr + first, inputs_ptr + first, STRIDE, VALUE_DIM, TAPS, T, V)
        memory *= tl.exp(log_decay)
        change = strength * (v - tl.sum(memory * k[None, :], 1))
        memory += change[:, None] * k[None, :]
        tl.store(memory_ptrs, memory, inside)
        out = tl.sum(memory * q[None, :], 1)
        if norm_ptr is not None:
            gate = tl.load(qkvz_ptr + first + RATIO * VALUE_DIM + value, value < VALUE_DIM, 0.0).to(tl.float32)
            weight = tl.load(norm_ptr + value, value < VALUE_DIM, 0.0)
            out *= tl.rsqrt(tl.sum(out * out) / VALUE_DIM + eps) * weight * gate * tl.sigmoid(gate)
        tl.store(out_ptr + (token * HEADS * RATIO + head) * VALUE_DIM + value, out, value < VALUE_DIM)
