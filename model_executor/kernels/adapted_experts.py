"""The MoE product with adapters on the experts. An update must be added before the activation, so nothing is fused."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.kernels.activation import activation_of
from model_executor.kernels.backend import Kernel, cdiv, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.bank import Bank
from model_executor.kernels.experts import expert_product, weighted_sum
from model_executor.kernels.launch import launch
from model_executor.kernels.low_rank import Updates, add_low_rank
from model_executor.kernels.routing import Routes
from model_executor.kernels.tiles import expert_load


class AdaptedBank(NamedTuple):
    bank: Bank
    gate_up: Updates | None
    down: Updates | None


def adapted_experts(x: Tensor, routes: Routes, banks: Sequence[AdaptedBank], slots: Tensor, out_of: int) -> Tensor:
    """`fused_experts`, where token i has the adapter slots[i]. The banks hold some or all of `out_of` experts."""
    tokens, visits_each = routes.weights.shape
    load = expert_load(tokens, visits_each, out_of)
    outputs = x.new_zeros(tokens * visits_each, x.shape[1])
    first = 0
    for adapted in banks:
        last = first + len(adapted.bank.down)
        if first < last:
            # In place, a later bank's visits would be aligned by the number of tokens, and need more kernel variants.
            visits = routes.visits[first:last].clone() if first else routes.visits[:last]
            own = routes._replace(counts=routes.counts[first:last], visits=visits)
            _run_bank(x, outputs, own, adapted, slots, load)
        first = last
    return weighted_sum(outputs, routes.weights)


def _run_bank(x: Tensor, outputs: Tensor, routes: Routes, adapted: AdaptedBank, slots: Tensor, load: float) -> None:
    """Fill the rows of `outputs` that are this bank's visits."""
    bank = adapted.bank
    visits, tokens, keys = in_expert_order(slots, routes)
    rows = x.index_select(0, tokens)
    halves = x.new_empty(len(visits), bank.gate_up.shape[1])
    expert_product(rows, halves, routes, bank.gate_up, bank.gate_up_bias, load)
    if adapted.gate_up is not None:
        add_low_rank(rows, halves, keys, adapted.gate_up, visits)
    rows = activation_of(halves, bank.activation).index_select(0, visits)
    expert_product(rows, outputs, routes, bank.down, bank.down_bias, load)
    if adapted.down is not None:
        add_low_rank(rows, outputs, keys, adapted.down, visits)


def in_expert_order_reference(slots: Tensor, routes: Routes) -> Tensor:
    """[3, all visits]: these experts' visits, the token of each, and the key of its update. Zeros fill the rest."""
    experts, visits_each = len(routes.counts), routes.weights.shape[1]
    listed = torch.arange(routes.visits.shape[1], device=slots.device) < routes.counts[:, None]
    visits = routes.visits[listed]
    tokens = visits // visits_each
    out = slots.new_zeros(3, routes.weights.numel())
    out[:, : len(visits)] = torch.stack([visits, tokens, slots[tokens] * experts + listed.nonzero()[:, 0]])
    return out


def in_expert_order_triton(slots: Tensor, routes: Routes) -> Tensor:
    experts = len(routes.counts)
    tokens, visits_each = routes.weights.shape
    total = tokens * visits_each
    out = slots.new_zeros(3, cdiv(total, 4) * 4)  # Each row starts at a multiple of 16 bytes, so one variant serves.
    launch(
        _order_kernel, (experts, cdiv(tokens, 512)), slots, routes.counts, routes.visits, out, tokens, out.shape[1],
        EXPERTS=experts, EXPERTS_BLOCK=power_of_two(experts), SLOTS=visits_each, BLOCK=512,
    )  # fmt: skip
    return out[:, :total]


in_expert_order = Kernel(in_expert_order_triton, in_expert_order_reference)


@triton.jit(do_not_specialize=["tokens", "stride"])
def _order_kernel(
    slots_ptr: tl.tensor, counts_ptr: tl.tensor, visits_ptr: tl.tensor, out_ptr: tl.tensor,
    tokens: tl.tensor, stride: tl.tensor, EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, SLOTS: tl.constexpr,
    BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP)
    let_next_start(OVERLAP)
    expert, others = tl.program_id(0), tl.arange(0, EXPERTS_BLOCK)
    earlier = tl.sum(tl.load(counts_ptr + others, others < expert, 0))
    index = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = index < tl.load(counts_ptr + expert)
    visit = tl.load(visits_ptr + expert.to(tl.int64) * tokens + index, live, 0)
    slot = tl.load(slots_ptr + visit // SLOTS, live, 0)
    out_ptrs = out_ptr + earlier + index
    tl.store(out_ptrs, visit, live)
    tl.store(out_ptrs + stride, visit // SLOTS, live)
    tl.store(out_ptrs + 2 * stride, slot * EXPERTS + expert, live)
