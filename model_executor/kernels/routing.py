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

from model_executor.kernels.backend import (
    Kernel,
    card_of,
    cdiv,
    launch,
    let_next_start,
    power_of_two,
    prefetch,
    tl,
    triton,
    wait,
)


class Gate(NamedTuple):
    weight: Tensor  # [experts, hidden], float32
    bias: Tensor | None  # [1, experts], float32: it takes part in the choice of experts, not in their weights


class Rule(NamedTuple):
    top_k: int
    shared: int  # experts that every token visits, with weight 1
    norm_min: float | None  # divide the chosen probabilities by max(their sum, this); None leaves them as they are


class Routes(NamedTuple):
    weights: Tensor  # [tokens, slots], float32
    counts: Tensor  # [experts], int32
    visits: Tensor  # [experts, tokens], int32: the first counts[e] of row e are expert e's, in any order


def route_reference(x: Tensor, gates: Sequence[Gate], token_types: Tensor | None, rule: Rule) -> Routes:
    """Softmax and top-k of x [tokens, hidden] in float32, each token by the gate that its type (0 or 1) names."""
    tokens, routed = len(x), len(gates[0].weight)
    weights, chosen = _choose(x, gates[0], rule)
    if token_types is not None:
        image_weights, image_chosen = _choose(x, gates[1], rule)
        weights = torch.where(token_types[:, None] != 0, image_weights, weights)
        chosen = torch.where(token_types[:, None] != 0, image_chosen + routed + rule.shared, chosen)
    if rule.shared:
        weights = F.pad(weights, (0, rule.shared), value=1.0)
        chosen = torch.cat([chosen, torch.arange(routed, routed + rule.shared, device=x.device).expand(tokens, -1)], 1)

    experts = sum(len(gate.weight) for gate in gates) + rule.shared
    visiting = chosen.new_zeros(tokens, experts).scatter_(1, chosen, 1)
    visits = torch.zeros(experts, tokens, dtype=torch.int32, device=x.device)
    names = torch.arange(chosen.numel(), dtype=torch.int32, device=x.device).view_as(chosen)
    visits[chosen, visiting.cumsum(0).gather(1, chosen) - 1] = names
    return Routes(weights, visiting.sum(0, dtype=torch.int32), visits)


def _choose(x: Tensor, gate: Gate, rule: Rule) -> tuple[Tensor, Tensor]:
    probabilities = F.linear(x.float(), gate.weight).softmax(-1)
    chosen = (probabilities if gate.bias is None else probabilities + gate.bias).topk(rule.top_k).indices
    weights = probabilities.gather(1, chosen)
    if rule.norm_min is not None:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=rule.norm_min)
    return weights, chosen


def route_triton(x: Tensor, gates: Sequence[Gate], token_types: Tensor | None, rule: Rule) -> Routes:
    assert x.is_contiguous() and len(gates) == (1 if token_types is None else 2)
    (tokens, hidden), (text, image) = x.shape, (*gates, Gate(None, None))[:2]  # type: ignore[arg-type]
    sizes = {"TEXT": len(text.weight), "IMAGE": 0 if token_types is None else len(image.weight)}
    block, experts = max(power_of_two(max(sizes.values())), 16), sum(sizes.values()) + rule.shared
    routes = Routes(
        x.new_empty(tokens, rule.top_k + rule.shared, dtype=torch.float32),
        (x.new_empty if tokens else x.new_zeros)(experts, dtype=torch.int32),
        x.new_empty(experts, tokens, dtype=torch.int32),
    )
    # Few tokens would leave the whole gate to one program, so the hidden axis is split among many.
    rows = power_of_two(tokens)
    m, k = 16 if rows <= 512 else 64, 64 if block <= 64 else 32
    depth = cdiv(hidden, k * min(max(2 * card_of(x.device).processors // cdiv(rows, m), 1), 20)) * k
    logits = x.new_empty(cdiv(hidden, depth), tokens, block, dtype=torch.float32)
    launch(
        _logits_kernel, (cdiv(tokens, m), len(logits)), x, text.weight, image.weight, token_types, logits,
        routes.counts, tokens, **sizes, HIDDEN=hidden, DEPTH=depth, EXPERTS=experts,
        EXPERTS_BLOCK=power_of_two(experts), M=m, N=block, K=k, num_stages=2 if token_types is not None else 3,
    )  # fmt: skip
    m = 1 if rows <= 512 else 16
    launch(
        _select_kernel, (cdiv(tokens, m),), logits, text.bias, image.bias, token_types, *routes, tokens,
        **sizes, TOP_K=rule.top_k, SHARED=rule.shared, NORM_MIN=rule.norm_min, SPLITS=len(logits),
        M=m, N=block, num_warps=1 if m == 1 else 4,
    )  # fmt: skip
    return routes


route = Kernel(route_triton, route_reference)


@triton.jit
def _add_logits(
    logits: tl.tensor, x: tl.tensor, gate_ptr: tl.tensor, depth: tl.tensor,
    EXPERTS: tl.constexpr, HIDDEN: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    expert = tl.arange(0, N)[:, None]
    gate = tl.load(gate_ptr + expert * HIDDEN + depth, (expert < EXPERTS) & (depth < HIDDEN), 0.0)
    return tl.dot(x, gate.T, logits, input_precision="tf32x3")  # float32's accuracy, on tensor cores


@triton.jit(do_not_specialize=["tokens"])
def _logits_kernel(
    x_ptr: tl.tensor, text_ptr: tl.tensor, image_ptr: tl.tensor, types_ptr: tl.tensor, logits_ptr: tl.tensor,
    counts_ptr: tl.tensor, tokens: tl.tensor, TEXT: tl.constexpr, IMAGE: tl.constexpr, HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr, EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    split = tl.program_id(1)
    if tl.program_id(0) == 0:
        prefetch(text_ptr + split * DEPTH * TEXT, tl.minimum(DEPTH, HIDDEN - split * DEPTH) * TEXT, OVERLAP)
    wait(OVERLAP)
    if tl.program_id(0) + split == 0:
        tl.store(counts_ptr + tl.arange(0, EXPERTS_BLOCK), 0, tl.arange(0, EXPERTS_BLOCK) < EXPERTS)

    token = (tl.program_id(0) * M + tl.arange(0, M))[:, None].to(tl.int64)
    if IMAGE:
        is_image = tl.load(types_ptr + token, token < tokens, 0) != 0
    logits = tl.zeros((M, N), tl.float32)
    for step in range(0, DEPTH, K):
        depth = split * DEPTH + step + tl.arange(0, K)[None, :]
        x = tl.load(x_ptr + token * HIDDEN + depth, (token < tokens) & (depth < HIDDEN), 0.0).to(tl.float32)
        if IMAGE:
            logits = _add_logits(logits, tl.where(is_image, x, 0.0), image_ptr, depth, IMAGE, HIDDEN, N)
            x = tl.where(is_image, 0.0, x)
        logits = _add_logits(logits, x, text_ptr, depth, TEXT, HIDDEN, N)
    tl.store(logits_ptr + (split * tokens + token) * N + tl.arange(0, N)[None, :], logits, token < tokens)


@triton.jit
def _enlist(
    counts_ptr: tl.tensor, visits_ptr: tl.tensor, chosen: tl.tensor, visit: tl.tensor, tokens: tl.tensor,
    FIRST: tl.constexpr, N: tl.constexpr,
) -> None:  # fmt: skip
    """Append the chosen visits [tokens, N] to their experts' lists, claiming room with one atomic an expert."""
    expert = FIRST + tl.arange(0, N)
    arrivals = tl.sum(chosen.to(tl.int32), 0)
    earlier = tl.atomic_add(counts_ptr + expert, arrivals, arrivals > 0, sem="relaxed")
    place = earlier[None, :] + tl.cumsum(chosen.to(tl.int32), 0) - 1
    tl.store(visits_ptr + expert[None, :].to(tl.int64) * tokens + place, visit, chosen)


@triton.jit(do_not_specialize=["tokens"])
def _select_kernel(
    logits_ptr: tl.tensor, text_bias_ptr: tl.tensor, image_bias_ptr: tl.tensor, types_ptr: tl.tensor,
    weights_ptr: tl.tensor, counts_ptr: tl.tensor, visits_ptr: tl.tensor, tokens: tl.tensor,
    TEXT: tl.constexpr, IMAGE: tl.constexpr, TOP_K: tl.constexpr, SHARED: tl.constexpr, NORM_MIN: tl.constexpr,
    SPLITS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    if text_bias_ptr is not None:
        prefetch(text_bias_ptr, TEXT, OVERLAP)
    wait(OVERLAP)
    token, expert = (tl.program_id(0) * M + tl.arange(0, M))[:, None], tl.arange(0, N)[None, :]
    live = token < tokens
    is_image = tl.zeros((M, 1), tl.int1)
    if IMAGE:
        is_image = tl.load(types_ptr + token, live, 0) != 0
    exists = expert < tl.where(is_image, IMAGE, TEXT)
    bias = tl.zeros((M, N), tl.float32)
    if text_bias_ptr is not None:
        bias = tl.where(is_image, bias, tl.load(text_bias_ptr + expert, expert < TEXT, 0.0))
    if image_bias_ptr is not None:
        bias = tl.where(is_image, tl.load(image_bias_ptr + expert, expert < IMAGE, 0.0), bias)
    logits = tl.zeros((M, N), tl.float32)
    for split in tl.static_range(SPLITS):
        logits += tl.load(logits_ptr + (split * tokens + token).to(tl.int64) * N + expert, live, 0.0)

    logits = tl.where(exists, logits, -float("inf"))
    probability = tl.exp(logits - tl.max(logits, 1)[:, None])
    probability /= tl.sum(probability, 1)[:, None]
    # NaN loses every comparison. As a finite score it still lets the token choose k different, real experts.
    score = tl.where(probability + bias > -1e38, probability + bias, -1e38)
    score = tl.where(exists, score, -float("inf"))
    slot = tl.full((M, N), -1, tl.int32)
    for rank in tl.static_range(TOP_K):
        best = expert == tl.argmax(score, 1)[:, None]
        slot, score = tl.where(best, rank, slot), tl.where(best, -float("inf"), score)
    chosen = (slot >= 0) & live
    if NORM_MIN is not None:
        probability /= tl.maximum(tl.sum(tl.where(chosen, probability, 0.0), 1), NORM_MIN)[:, None]

    first_visit = token * (TOP_K + SHARED)
    tl.store(weights_ptr + first_visit + slot, probability, chosen)
    _enlist(counts_ptr, visits_ptr, chosen & ~is_image, first_visit + slot, tokens, 0, N)
    if IMAGE:
        _enlist(counts_ptr, visits_ptr, chosen & is_image, first_visit + slot, tokens, TEXT + SHARED, N)
    for shared in tl.static_range(SHARED):
        tl.store(weights_ptr + first_visit + TOP_K + shared, 1.0, live)
        tl.store(visits_ptr + (TEXT + shared) * tokens.to(tl.int64) + token, first_visit + TOP_K + shared, live)
        if tl.program_id(0) == 0:
            tl.store(counts_ptr + TEXT + shared, tokens)
