"""An MoE layer's step, where adapters change its router or its experts."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.adapted_experts import AdaptedBank, adapted_experts
from model_executor.kernels.routing import Routes, Rule, route
from model_executor.layers.experts import Experts, Router


def adapted_routes(x: Tensor, router: Router, rule: Rule, live_rows: Tensor | None) -> Routes:
    """`route` for a layer with one bank."""
    extra_logits = None
    if (low_rank := router.low_ranks.get("weight")) and low_rank.rows.slots is not None:
        extra_logits = low_rank.add(x, x.new_zeros(len(x), len(router.weight), dtype=torch.float32))
    routes = route(x, [router.tensors()], None, rule, live_rows, extra_logits)
    if (low_rank := router.low_ranks.get("shared_gate")) and low_rank.rows.slots is not None:
        assert router.shared_gate is not None
        routes.weights[:, rule.top_k :] = low_rank.add(x, F.linear(x.float(), router.shared_gate)).sigmoid()
    return routes


def slots_of_experts(x: Tensor, stacks: Sequence[Experts]) -> Tensor | None:
    """Each token's adapter, if `mix_adapted` is needed in this step."""
    slots = None
    for experts in stacks:
        for low_rank in experts.low_ranks.values():
            slots = low_rank.slots_for(x)
    return slots


def mix_adapted(x: Tensor, routes: Routes, stacks: Sequence[Experts], slots: Tensor, held: Tensor | None) -> Tensor:
    """`held` are this rank's experts, if other ranks hold the rest."""
    banks = []
    for experts in stacks:
        updates = {name: low_rank.updates for name, low_rank in experts.low_ranks.items()}
        banks.append(AdaptedBank(experts.tensors(), updates.get("gate_up"), updates.get("down")))
    out_of = len(routes.counts)
    if held is not None:
        routes = routes.of_experts(held[: sum(len(each.bank.down) for each in banks)])
    return adapted_experts(x, routes, banks, slots, out_of)
