"""What a runner with `batch_invariant` calls in place of the usual kernels. A row's bits then depend on no other row.

The router and the log-softmax each run one compiled kernel, whatever the step. Products and attention still take the
tile that suits their rows, since a tile does not decide the order of a sum: each is one chain of tensor-core steps,
which take 16 inputs at a time, from the first to the last.

Norms, RoPE, the experts' sum and the sampler need no variant: their programs take one row, and are always the same.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from torch import Tensor

from model_executor.core.batch import LayerCache, Sequences
from model_executor.kernels.activation import Activation
from model_executor.kernels.attention import attend_prompts, paged_attention, store_and_attend, store_then_attend
from model_executor.kernels.backend import Variants, card_of, power_of_two
from model_executor.kernels.experts import fused_experts, grouped_experts, grouped_product
from model_executor.kernels.linear import linear
from model_executor.kernels.logprobs import ranked_logprobs, ranked_logprobs_invariant
from model_executor.kernels.online_softmax import Scoring
from model_executor.kernels.routing import Routes, route, route_triton
from model_executor.kernels.tiles import ONE_TILE_INPUTS, hopper_multiplies, invariant_attention_tile, invariant_tile
from model_executor.kernels.unsplit_product import unsplit_product

_ROUTER_ROWS = 128  # Their tile is split finely enough for one token, and is not too small for thousands.
_HOPPER_ROWS = 512  # Fewer make too few of that kernel's large tiles for one matrix.


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, gated: Activation | None = None) -> Tensor:
    x, weight = x.contiguous(), weight.contiguous()
    out = x.new_empty(len(x), len(weight) // (2 if gated else 1))
    load = power_of_two(len(x))
    if load >= _HOPPER_ROWS and _suits_hopper(x, [weight], load):
        from model_executor.kernels.hopper.product import multiply

        multiply(x, out, None, [weight], bias, gated, invariant=True)
    else:
        unsplit_product(x, out, weight, bias, gated, invariant_tile(card_of(x.device), load, *weight.shape, dense=True))
    return out


def _expert_product(
    x: Tensor, out: Tensor, routes: Routes, weights: Sequence[Tensor], bias: Tensor | None, gated: Activation | None,
    kind: str | None, load: float,
) -> None:  # fmt: skip
    assert kind is None
    if _suits_hopper(x, weights, load):
        from model_executor.kernels.hopper.product import multiply

        multiply(x, out, routes, weights, bias, gated, invariant=True)
    else:
        tile = invariant_tile(card_of(x.device), load, *weights[0].shape[1:], dense=False)
        grouped_product(x, out, routes, weights, bias, gated, False, tile)


def _suits_hopper(x: Tensor, weights: Sequence[Tensor], load: float) -> bool:
    card, sizes = card_of(x.device), [each.shape[-2:] for each in weights]
    return all(hopper_multiplies(card, x.itemsize, load, *size) and size[1] > ONE_TILE_INPUTS for size in sizes)


def _attend(q: Tensor, cache: LayerCache, sequences: Sequences, scoring: Scoring) -> Tensor:
    out = q.new_empty(q.shape)
    _, heads, head_dim = q.shape
    count, kv_heads = sequences.lengths.shape[0], cache.tensors[0].shape[1]
    decoding_heads = count * kv_heads if sequences.decodes == count else 0
    tile = invariant_attention_tile(card_of(q.device), heads // kv_heads, head_dim, decoding_heads)
    attend_prompts(q, cache, out, sequences, scoring, tile, invariant=True)
    return out


VARIANTS: Variants = {
    linear.triton: _linear,
    store_and_attend.triton: store_then_attend,
    paged_attention.triton: _attend,
    route.triton: partial(route_triton, as_for_rows=_ROUTER_ROWS),
    fused_experts.triton: partial(grouped_experts, multiply=_expert_product),
    ranked_logprobs.triton: ranked_logprobs_invariant,
}
