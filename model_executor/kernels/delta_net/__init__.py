"""The gated delta net between its projections: a short convolution, the gated delta rule, and a gated norm.

Sequences of one row go to `decodes`, which takes one step of the recurrence. Longer ones go to `prompts`, which takes
a chunk of rows at a time. A step with drafts goes to `drafts`. The twin takes every row by itself.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.core.batch import Sequences
from model_executor.kernels.backend import Kernel
from model_executor.kernels.delta_net.decodes import advance_decodes
from model_executor.kernels.delta_net.drafts import keep_rows_triton, try_rows_triton
from model_executor.kernels.delta_net.operands import L2_EPS, DeltaStates, DeltaWeights, Heads
from model_executor.kernels.delta_net.prompts import advance_prompts
from model_executor.kernels.gating import gate_heads_reference, gate_heads_triton

__all__ = ["DeltaStates", "DeltaWeights", "delta_net", "keep_rows", "try_rows"]


def delta_net_reference(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, sequences: Sequences
) -> Tensor:
    """Advance each sequence's states by its rows, and return [tokens, key heads, ratio, value_dim].

    Each key head serves `ratio` value heads. qkvz [tokens, key heads, ...] has its query, its key, their values and
    their gates. ba [tokens, key heads, 2 * ratio] has their b, which says how much to write, then their a, which says
    how much to forget.
    """
    heads = Heads.of(states)
    out = qkvz.new_zeros(len(qkvz), heads.keys, heads.ratio, heads.value_dim)
    starts = sequences.starts.tolist()
    for index, (inputs, memory) in enumerate(islice(_own_states(states), int(sequences.counts[1]))):
        rows = slice(starts[index], starts[index + 1])
        out[rows] = _advance(qkvz[rows], ba[rows], weights, inputs, memory, rounded=rows.stop - rows.start > 1)
    return out


def try_rows_reference(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, aside: tuple[Tensor, Tensor]
) -> Tensor:
    """The same for sequences of equally many rows, but no state changes. What `keep_rows` needs is copied `aside`."""
    aside[0][: len(qkvz)], aside[1][: len(ba)] = qkvz, ba
    count = len(states.input_slots)
    sequences = zip(qkvz.chunk(count), ba.chunk(count), _own_states(states), strict=True)
    return torch.cat(
        [_advance(x, gates, weights, past.clone(), memory.clone()) for x, gates, (past, memory) in sequences]
    )


def keep_rows_reference(qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, accepted: Tensor) -> None:
    """Advance each sequence's states by its first row, and by so many `accepted` after it."""
    count = len(states.input_slots)
    for x, gates, own, rows in zip(qkvz.chunk(count), ba.chunk(count), _own_states(states), accepted + 1, strict=True):
        _advance(x[:rows], gates[:rows], weights, *own)


def _own_states(states: DeltaStates) -> Iterator[tuple[Tensor, Tensor]]:
    for input_slot, memory_slot in zip(states.input_slots.tolist(), states.memory_slots.tolist(), strict=True):
        yield states.inputs[input_slot], states.memories[memory_slot]


def _advance(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, inputs: Tensor, memory: Tensor, rounded: bool = False
) -> Tensor:
    """One sequence's rows."""
    heads = Heads(*memory.shape)
    b, a = ba.float().chunk(2, dim=-1)
    decay = (-weights.log_rate.view(heads.keys, -1).exp() * F.softplus(a + weights.bias.view(heads.keys, -1))).exp()
    mixed = _convolve(qkvz[:, :, : heads.channels], weights.taps, inputs)
    q, k, v = mixed.split([heads.key_dim, heads.key_dim, heads.ratio * heads.value_dim], dim=-1)
    q, k = _unit(q), _unit(k)
    if rounded:  # `prompts` keeps them in the model's dtype, which shows wherever a query all but misses a key.
        q, k = q.to(qkvz.dtype).float(), k.to(qkvz.dtype).float()
    q, v = q * heads.key_dim**-0.5, v.unflatten(-1, (heads.ratio, heads.value_dim))
    out = torch.empty_like(v)
    _recur(q, k, v, b.sigmoid(), decay, memory, out)
    return gate_heads_reference(out, heads.gates(qkvz), weights.norm, weights.eps).to(qkvz.dtype)


def _convolve(x: Tensor, taps: Tensor, past: Tensor) -> Tensor:
    """silu of each channel's causal convolution. `past` holds the rows before x, and moves on."""
    inputs = torch.cat([past, x])
    past.copy_(inputs[len(x) :])
    mixed = torch.zeros_like(x, dtype=torch.float32)
    for lag, tap in enumerate(taps):
        mixed.addcmul_(inputs[lag : lag + len(x)].float(), tap.float())
    return F.silu(mixed)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + L2_EPS.value).rsqrt()


def _recur(q: Tensor, k: Tensor, v: Tensor, strength: Tensor, decay: Tensor, memory: Tensor, out: Tensor) -> None:
    """The memory fades, and what it recalls for the row's key then moves towards the row's value."""
    for row in range(len(q)):
        key, query = k[row, :, None, :, None], q[row, :, None, :, None]
        memory *= decay[row, :, :, None, None]
        change = strength[row, :, :, None] * (v[row] - (memory @ key)[..., 0])
        memory.addcmul_(change[..., None], key.mT)
        out[row] = (memory @ query)[..., 0]


def delta_net_triton(
    qkvz: Tensor, ba: Tensor, weights: DeltaWeights, states: DeltaStates, sequences: Sequences
) -> Tensor:
    assert qkvz.is_contiguous() and ba.is_contiguous()
    heads = Heads.of(states)
    out = qkvz.new_empty(len(qkvz), heads.keys, heads.ratio, heads.value_dim)
    all_decode = sequences.decodes == sequences.lengths.shape[0]
    if sequences.decodes != 0:
        advance_decodes(qkvz, ba, weights, states, sequences, out, gated=all_decode)
    if all_decode:
        return out
    advance_prompts(qkvz, ba, weights, states, sequences, out)
    return gate_heads_triton(out, heads.gates(qkvz), weights.norm, weights.eps)


delta_net = Kernel(delta_net_triton, delta_net_reference)
try_rows = Kernel(try_rows_triton, try_rows_reference)
keep_rows = Kernel(keep_rows_triton, keep_rows_reference)
