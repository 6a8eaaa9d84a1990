"""Choose each token's experts and group the tokens by expert, for one or two banks, without asking the host.

Experts are numbered through the banks: the first bank's routed experts, its shared ones, then the second bank's.
A token has a slot for each expert it visits, and `token * slots + slot` names that visit.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.backend import Kernel, cdiv, let_next_start, power_of_two, prefetch, tl, triton, wait
from model_executor.kernels.launch import launch
from model_executor.kernels.router_logits import partial_logits


class Gate(NamedTuple):
    """Only a gate that is on its own has the last three."""

    weight: Tensor  # [experts, hidden], float32
    bias: Tensor | None  # [1, experts], float32: it takes part in the choice of experts, not in their weights
    tally: Tensor | None = None  # [experts], int64: the tokens that each expert has served
    logit_bias: Tensor | None = None  # [experts], float32
    expert_scale: Tensor | None = None  # [experts], float32: on the chosen experts' weights, after they are normalised
    shared_gate: Tensor | None = None  # [1, hidden], float32: the shared experts' weight is sigmoid(this times x)


_NO_GATE = Gate(None, None)  # type: ignore[arg-type]


class Rule(NamedTuple):
    top_k: int
    shared: int  # experts that every token visits, with weight 1 unless the gate has a `shared_gate`
    norm_min: float | None  # divide the chosen probabilities by max(their sum, this); None leaves them as they are
    sigmoid: bool = False  # in place of the softmax
    groups: int = 1  # Experts are chosen from the `top_groups` best of so many equal groups. A group's score is
    top_groups: int = 1  # that of its best expert, or with `sigmoid` the sum of its best two.
    scale: float = 1.0  # on the chosen experts' weights


class Routes(NamedTuple):
    chosen: Tensor  # [tokens, slots], int32
    weights: Tensor  # [tokens, slots], float32
    counts: Tensor  # [experts], int32
    visits: Tensor  # [experts, tokens], int32: the first counts[e] of row e are expert e's, in any order

    def of_experts(self, held: Tensor) -> Routes:
        """With the counts and visits of only these experts."""
        return self._replace(counts=self.counts.index_select(0, held), visits=self.visits.index_select(0, held))


def route_reference(
    x: Tensor, gates: Sequence[Gate], token_types: Tensor | None, rule: Rule, live_rows: Tensor | None = None,
    extra_logits: Tensor | None = None,
) -> Routes:  # fmt: skip
    """Softmax and top-k of x [tokens, hidden] in float32, each token by the gate that its type (0 or 1) names.

    Given `live_rows` [1], the gates' tallies count so many leading tokens. The others are padding or dummies.
    `extra_logits` [tokens, experts] add to those of a gate that is on its own.
    """
    tokens = x.shape[0]
    routed = len(gates[0].weight)
    weights, chosen = _choose(x, gates[0], rule, extra_logits)
    if token_types is not None:
        image_weights, image_chosen = _choose(x, gates[1], rule)
        weights = torch.where(token_types[:, None] != 0, image_weights, weights)
        chosen = torch.where(token_types[:, None] != 0, image_chosen + routed + rule.shared, chosen)
    if rule.shared:
        shared = torch.arange(routed, routed + rule.shared, device=x.device)
        chosen = torch.cat([chosen, shared.expand(tokens, -1)], 1)
        weights = torch.cat([weights, _shared_weight(x, gates[0]).expand(-1, rule.shared)], 1)

    experts = sum(len(gate.weight) for gate in gates) + rule.shared
    visiting = chosen.new_zeros(tokens, experts).scatter_(1, chosen, 1)
    visits = torch.zeros(experts, tokens, dtype=torch.int32, device=x.device)
    names = torch.arange(chosen.numel(), dtype=torch.int32, device=x.device).view_as(chosen)
    visits[chosen, visiting.cumsum(0).gather(1, chosen) - 1] = names
    if live_rows is not None:
        served = visiting[: int(live_rows)].sum(0)
        for gate, first in zip(gates, (0, routed + rule.shared), strict=False):
            if gate.tally is not None:
                gate.tally.add_(served[first : first + len(gate.tally)])
    return Routes(chosen.int(), weights, visiting.sum(0, dtype=torch.int32), visits)


def _choose(x: Tensor, gate: Gate, rule: Rule, extra_logits: Tensor | None = None) -> tuple[Tensor, Tensor]:
    logits = F.linear(x.float(), gate.weight, gate.logit_bias)
    if extra_logits is not None:
        logits += extra_logits
    probabilities = logits.sigmoid() if rule.sigmoid else logits.softmax(-1)
    scores = probabilities if gate.bias is None else probabilities + gate.bias
    if rule.groups > 1:
        grouped = scores.unflatten(1, (rule.groups, -1))
        group_scores = grouped.topk(2 if rule.sigmoid else 1).values.sum(-1)
        best = group_scores.topk(rule.top_groups).indices
        kept = torch.zeros_like(grouped[..., 0], dtype=torch.bool).scatter_(1, best, True)
        scores = grouped.masked_fill(~kept[..., None], -torch.inf).flatten(1)
    chosen = scores.topk(rule.top_k).indices
    weights = probabilities.gather(1, chosen)
    if rule.norm_min is not None:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=rule.norm_min)
    if gate.expert_scale is not None:
        weights = weights * gate.expert_scale[chosen]
    return weights * rule.scale, chosen


def _shared_weight(x: Tensor, gate: Gate) -> Tensor:
    if gate.shared_gate is None:
        return x.new_ones(x.shape[0], 1, dtype=torch.float32)
    return F.linear(x.float(), gate.shared_gate).sigmoid()


def route_triton(
    x: Tensor, gates: Sequence[Gate], token_types: Tensor | None, rule: Rule, live_rows: Tensor | None = None,
    extra_logits: Tensor | None = None, as_for_rows: int | None = None,
) -> Routes:  # fmt: skip
    """Given `as_for_rows`, any number of tokens takes the kernels that so many would."""
    assert x.is_contiguous() and len(gates) == (1 if token_types is None else 2)
    tokens, hidden = x.shape
    text, image = gates[0], _NO_GATE
    text_experts, image_experts = text.weight.shape[0], 0
    if token_types is not None:
        assert all(g.logit_bias is None and g.expert_scale is None and g.shared_gate is None for g in gates)
        image = gates[1]
        image_experts = image.weight.shape[0]
    experts = text_experts + rule.shared + image_experts
    slots = rule.top_k + rule.shared
    routes = Routes(
        x.new_empty(tokens, slots, dtype=torch.int32),
        x.new_empty(tokens, slots, dtype=torch.float32),
        (x.new_empty if tokens else x.new_zeros)(experts, dtype=torch.int32),
        x.new_empty(experts, tokens, dtype=torch.int32),
    )
    block = power_of_two(max(text_experts, image_experts, 16))
    rows = as_for_rows or power_of_two(tokens)
    logits = partial_logits(x, text.weight, image.weight, token_types, routes.counts, block, rows)
    if extra_logits is not None:
        logits[0, :, :text_experts].add_(extra_logits)
    m = 1 if rows <= 512 else 16
    tallies = (None, None) if live_rows is None else (text.tally, image.tally)
    shared_gate_input = None if text.shared_gate is None else x
    launch(
        _select_kernel, (cdiv(tokens, m),), logits, text.bias, image.bias, token_types, live_rows, *tallies,
        text.logit_bias, text.expert_scale, text.shared_gate, shared_gate_input, *routes,
        tokens, text_experts, image_experts, *rule,
        HIDDEN=hidden, SPLITS=logits.shape[0], M=m, N=block, ALONE=rows == 1, num_warps=1 if m == 1 else 4,
    )  # fmt: skip
    return routes


def route_traced(
    x: Tensor, gates: Sequence[Gate], token_types: Tensor | None, rule: Rule, live_rows: Tensor | None = None,
    extra_logits: Tensor | None = None,
) -> Routes:  # fmt: skip
    """An exported program keeps no tally."""
    return route_reference(x, gates, token_types, rule, None, extra_logits)


route = Kernel(route_triton, route_reference, route_traced)


@triton.jit
def _in_best_groups(
    score: tl.tensor, group: tl.tensor, SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    group_score = tl.full(score.shape, -float("inf"), tl.float32)
    for index in range(GROUPS):
        members = tl.where(group == index, score, -float("inf"))
        best, place = tl.max(members, 1, return_indices=True)
        if SIGMOID:
            best += tl.max(tl.where(tl.arange(0, score.shape[1])[None, :] == place[:, None], -1e38, members), 1)
        group_score = tl.where(group == index, best[:, None], group_score)
    kept = tl.zeros(score.shape, tl.int1)
    for _ in range(TOP_GROUPS):
        group_score = tl.where(kept, -float("inf"), group_score)
        kept |= group == tl.min(tl.where(group_score == tl.max(group_score, 1)[:, None], group, GROUPS), 1)[:, None]
    return kept


@triton.jit
def _ranks(score: tl.tensor, TOP_K: tl.constexpr) -> tl.tensor:
    """The places of each row's best scores, from 0, and -1 for the others. Of equal ones, the first wins.

    Scores are compared as integers of the same order, whose largest a warp finds in one instruction.
    """
    bits = score.to(tl.int32, bitcast=True)
    order = bits ^ ((bits >> 31) & 0x7FFFFFFF)
    column = tl.arange(0, score.shape[1])[None, :]
    ranks = tl.full(score.shape, -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        highest = order == tl.max(order, 1)[:, None]
        best = column == tl.min(tl.where(highest, column, score.shape[1]), 1)[:, None]
        ranks = tl.where(best, rank, ranks)
        order = tl.where(best, -(2**31), order)
    return ranks


@triton.jit
def _enlist(
    counts_ptr: tl.tensor, visits_ptr: tl.tensor, tally_ptr: tl.tensor, chosen: tl.tensor, real: tl.tensor,
    visit: tl.tensor, tokens: tl.tensor, FIRST: tl.constexpr, N: tl.constexpr, ALONE: tl.constexpr,
) -> None:  # fmt: skip
    """Append the chosen visits [tokens, N] to their experts' lists, claiming room with one atomic an expert.

    A token that is ALONE in its step has no need to.
    """
    expert = FIRST + tl.arange(0, N)
    if tally_ptr is not None:
        served = tl.sum((chosen & real).to(tl.int64), 0)
        tl.atomic_add(tally_ptr + tl.arange(0, N), served, served > 0, sem="relaxed")
    arrivals = tl.sum(chosen.to(tl.int32), 0)
    if ALONE:
        earlier = tl.zeros_like(arrivals)
        tl.store(counts_ptr + expert, arrivals, arrivals > 0)
    else:
        earlier = tl.atomic_add(counts_ptr + expert, arrivals, arrivals > 0, sem="relaxed")
    place = earlier[None, :] + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(visits_ptr + expert[None, :].to(tl.int64) * tokens + place, visit, chosen)


@triton.jit
def _gate_shared(
    x_ptr: tl.tensor, gate_ptr: tl.tensor, token: tl.tensor, live: tl.tensor, HIDDEN: tl.constexpr, M: tl.constexpr
) -> tl.tensor:
    """sigmoid(gate . x) for the tokens [M, 1]. As one more row of the router, it would double a tile of 256 experts."""
    K: tl.constexpr = 512 if M == 1 else 128
    products = tl.zeros((M, K), tl.float32)
    for depth in tl.static_range(0, HIDDEN, K):
        column = depth + tl.arange(0, K)[None, :]
        x = tl.load(x_ptr + token.to(tl.int64) * HIDDEN + column, live & (column < HIDDEN), 0.0)
        products += x.to(tl.float32) * tl.load(gate_ptr + column, column < HIDDEN, 0.0)
    return tl.sigmoid(tl.sum(products, 1))[:, None]


@triton.jit(do_not_specialize=["tokens"])
def _select_kernel(
    logits_ptr: tl.tensor, text_bias_ptr: tl.tensor, image_bias_ptr: tl.tensor, types_ptr: tl.tensor,
    live_rows_ptr: tl.tensor, text_tally_ptr: tl.tensor, image_tally_ptr: tl.tensor,
    logit_bias_ptr: tl.tensor, expert_scale_ptr: tl.tensor, shared_gate_ptr: tl.tensor, x_ptr: tl.tensor,
    chosen_ptr: tl.tensor, weights_ptr: tl.tensor, counts_ptr: tl.tensor, visits_ptr: tl.tensor, tokens: tl.tensor,
    TEXT: tl.constexpr, IMAGE: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, NORM_MIN: tl.constexpr,
    SIGMOID: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr, SCALE: tl.constexpr, HIDDEN: tl.constexpr,
    SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, ALONE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    token, expert = (tl.program_id(0) * M + tl.arange(0, M))[:, None], tl.arange(0, N)[None, :]
    live, is_image, bias = token < tokens, tl.zeros((M, 1), tl.int1), tl.zeros((M, N), tl.float32)
    if text_bias_ptr is not None:
        bias += tl.load(text_bias_ptr + expert, expert < TEXT, 0.0)
    if image_bias_ptr is not None:
        image_bias = tl.load(image_bias_ptr + expert, expert < IMAGE, 0.0)
    if logit_bias_ptr is not None:
        logit_bias = tl.load(logit_bias_ptr + expert, expert < TEXT, 0.0)
    if expert_scale_ptr is not None:
        expert_scale = tl.load(expert_scale_ptr + expert, expert < TEXT, 0.0)
    if shared_gate_ptr is not None and OVERLAP:
        for depth in tl.static_range(0, HIDDEN, 32 * 32):
            prefetch(shared_gate_ptr + tl.minimum(depth + tl.arange(0, 32) * 32, HIDDEN - 1))
    wait(OVERLAP)
    real = live
    if live_rows_ptr is not None:
        real = token < tl.load(live_rows_ptr)
    if IMAGE:
        is_image = tl.load(types_ptr + token, live, 0) != 0
        bias = tl.where(is_image, 0.0, bias)
        if image_bias_ptr is not None:
            bias = tl.where(is_image, image_bias, bias)
    experts = tl.where(is_image, IMAGE, TEXT)
    logits = tl.zeros((M, N), tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(logits_ptr + (split * tokens + token).to(tl.int64) * N + expert, live, 0.0)
    if logit_bias_ptr is not None:
        logits += logit_bias
    shared_weight = 1.0 if shared_gate_ptr is None else _gate_shared(x_ptr, shared_gate_ptr, token, live, HIDDEN, M)

    logits = tl.where(expert < experts, logits, -float("inf"))
    if SIGMOID:
        probability = tl.sigmoid(logits)
    else:
        probability = tl.exp(logits - tl.max(logits, 1)[:, None])
        probability /= tl.sum(probability, 1)[:, None]
    # NaN loses every comparison. As a finite score it still lets the token choose k different, real experts.
    score = tl.where(probability + bias > -1e38, probability + bias, -1e38)
    score = tl.where(expert < experts, score, -float("inf"))
    if GROUPS > 1:
        kept = _in_best_groups(score, expert // (experts // GROUPS), SIGMOID, GROUPS, TOP_GROUPS)
        score = tl.where(kept, score, -float("inf"))
    slot = _ranks(score, TOP_K)
    chosen = (slot >= 0) & live
    if NORM_MIN is not None:
        probability /= tl.maximum(tl.sum(tl.where(chosen, probability, 0.0), 1), NORM_MIN)[:, None]
    if expert_scale_ptr is not None:
        probability *= expert_scale

    first_visit = token * (TOP_K + SHARED)
    visit = first_visit + slot
    tl.store(chosen_ptr + visit, expert + tl.where(is_image, TEXT + SHARED, 0), chosen)
    tl.store(weights_ptr + visit, probability * SCALE, chosen)
    for shared in tl.static_range(SHARED):
        tl.store(chosen_ptr + first_visit + TOP_K + shared, TEXT + shared, live)
        tl.store(weights_ptr + first_visit + TOP_K + shared, shared_weight, live)
        tl.store(visits_ptr + (TEXT + shared) * tokens.to(tl.int64) + token, first_visit + TOP_K + shared, live)
        if tl.program_id(0) == 0:
            tl.store(counts_ptr + TEXT + shared, tokens)
    _enlist(counts_ptr, visits_ptr, text_tally_ptr, chosen & ~is_image, real, visit, tokens, 0, N, ALONE)
    if IMAGE:
        of_images = chosen & is_image
        _enlist(counts_ptr, visits_ptr, image_tally_ptr, of_images, real, visit, tokens, TEXT + SHARED, N, ALONE)
