"""Latent attention. The cache has one row for each position, a latent and then a rotary key, which all heads share.

A head's keys and values are products of the latents, and there are two ways to attend to them. `absorbed` moves those
products to the queries and the outputs, and attends to the rows themselves. `expanded` makes the keys and values,
which halves the work for each score, and so pays where many queries meet each of them.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from model_executor.core.batch import LayerCache, Sequences
from model_executor.kernels.attention import paged_attention_reference
from model_executor.kernels.backend import Kernel
from model_executor.kernels.latent.absorbed import attend_absorbed
from model_executor.kernels.latent.expanded import attend_expanded, plan_expansion
from model_executor.kernels.latent.operands import Expansion
from model_executor.kernels.latent.turning import turned
from model_executor.kernels.online_softmax import Scoring
from model_executor.kernels.rope import Rotation


def latent_attention_reference(
    q: Tensor, rotation: Rotation, expansion: Expansion, cache: LayerCache, sequences: Sequences, scale: float,
    memo: dict[Any, Any],
) -> Tensor:  # fmt: skip
    """q [tokens, heads, key_dim + rotary] -> [tokens, heads, value_dim]. The step's rows are already in the cache.

    The rotary columns of q are not yet rotated, and may be overwritten. `memo` is the step's, which all layers share.
    """
    plain, rotary = q[..., : expansion.key_dim], q[..., expansion.key_dim :]
    absorbed = torch.einsum("thd,hdr->thr", plain.float(), expansion.keys.float())
    queries = torch.cat([absorbed, turned(rotary, rotation)], dim=-1)
    rows = cache.tensors[0][:, None]
    mixed = paged_attention_reference(queries, cache._replace(tensors=(rows, rows)), sequences, Scoring(scale))
    return torch.einsum("thr,hdr->thd", mixed[..., : expansion.rank], expansion.values.float()).to(q.dtype)


def latent_attention_triton(
    q: Tensor, rotation: Rotation, expansion: Expansion, cache: LayerCache, sequences: Sequences, scale: float,
    memo: dict[Any, Any],
) -> Tensor:  # fmt: skip
    assert q.is_contiguous() and expansion.weight.is_contiguous()
    key = plan_expansion, id(cache.page_starts), expansion.weight.shape
    if key not in memo:
        memo[key] = plan_expansion(q, expansion, cache, sequences)
    if memo[key] is None:
        return attend_absorbed(q, rotation, expansion, cache, sequences, scale)
    decodes = sequences.decodes or 0
    own_angles = Rotation(rotation.cos[decodes:], rotation.sin[decodes:], rotation.interleaved)
    prompts = attend_expanded(q[decodes:], own_angles, expansion, cache.tensors[0], memo[key], scale)
    if not decodes:
        return prompts
    return torch.cat([attend_absorbed(q[:decodes], rotation, expansion, cache, sequences, scale), prompts])


latent_attention = Kernel(latent_attention_triton, latent_attention_reference)
