"""Both latents' norms, the rotary key's rotation and the cache write, in one launch."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.core.batch import LayerCache
from model_executor.kernels.backend import Kernel, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.latent.operands import padded
from model_executor.kernels.latent.turning import turn_rows, turned
from model_executor.kernels.launch import launch
from model_executor.kernels.norm import rms_norm_reference
from model_executor.kernels.rope import Rotation


class LatentNorms(NamedTuple):
    """The weights of two RMS norms. None leaves that latent as it is."""

    query: Tensor | None = None
    latent: Tensor | None = None
    eps: float = 0.0


def store_latents_reference(x: Tensor, norms: LatentNorms, rotation: Rotation, cache: LayerCache) -> Tensor:
    """A row of x is the queries' latent, which may have no columns, and then the cache's. Returns the first."""
    [rows], rotary = cache.tensors, 2 * rotation.cos.shape[1]
    query, latent, key = x.float().split([x.shape[1] - rows.shape[1], rows.shape[1] - rotary, rotary], dim=1)
    if norms.query is not None:
        query = rms_norm_reference(query, norms.query, norms.eps)
    if norms.latent is not None:
        latent = rms_norm_reference(latent, norms.latent, norms.eps)
    new = torch.cat([latent, turned(key[:, None], rotation)[:, 0]], dim=1)
    # An fp8 cache saturates, as a GPU's conversion does.
    rows[cache.slots] = (new.clamp(-448, 448) if rows.itemsize == 1 else new).to(rows.dtype)
    return query.to(x.dtype)


def store_latents_triton(x: Tensor, norms: LatentNorms, rotation: Rotation, cache: LayerCache) -> Tensor:
    [rows], pairs = cache.tensors, rotation.cos.shape[1]
    query_rank, rank = x.shape[1] - rows.shape[1], rows.shape[1] - 2 * pairs
    query = x.new_empty(x.shape[0], query_rank)
    launch(
        _store_kernel, (x.shape[0], 3 if query_rank else 2), x.contiguous(), *norms, rotation.cos, rotation.sin,
        rows, cache.slots, query if query_rank else None,
        QUERY_RANK=query_rank, RANK=rank, PAIRS=pairs, INTERLEAVED=rotation.interleaved,
        QUERY_BLOCK=power_of_two(query_rank), BLOCK=power_of_two(rank), ROTARY_BLOCK=padded(2 * pairs), num_warps=1,
    )  # fmt: skip
    return query


store_latents = Kernel(store_latents_triton, store_latents_reference)


@triton.jit
def _normalize(
    source_ptr: tl.tensor, target_ptr: tl.tensor, weight_ptr: tl.tensor, eps: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)
    if weight_ptr is not None:
        weight = tl.load(weight_ptr + column, column < SIZE, 0.0)
    wait(OVERLAP)
    x = tl.load(source_ptr + column, column < SIZE, 0.0).to(tl.float32)
    if weight_ptr is not None:
        x *= tl.rsqrt(tl.sum(x * x) / SIZE + eps) * weight.to(tl.float32)
    tl.store(target_ptr + column, x, column < SIZE)


@triton.jit
def _store_kernel(
    x_ptr: tl.tensor, query_norm_ptr: tl.tensor, norm_ptr: tl.tensor, eps: tl.tensor,
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, rows_ptr: tl.tensor, slots_ptr: tl.tensor, query_ptr: tl.tensor,
    QUERY_RANK: tl.constexpr, RANK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    QUERY_BLOCK: tl.constexpr, BLOCK: tl.constexpr, ROTARY_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A program for each part of a token's row. The slots were copied before the pass began."""
    let_next_start(OVERLAP)
    token, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    x_ptr += token * (QUERY_RANK + RANK + 2 * PAIRS)
    rows_ptr += tl.load(slots_ptr + token).to(tl.int64) * (RANK + 2 * PAIRS)
    if part == 0:
        _normalize(x_ptr + QUERY_RANK, rows_ptr, norm_ptr, eps, RANK, BLOCK, OVERLAP)
    elif part == 1:
        wait(OVERLAP)
        row = tl.zeros((1, 1), tl.int32)
        source_ptrs, target_ptrs = x_ptr + QUERY_RANK + RANK + row, rows_ptr + RANK + row
        turn_rows(source_ptrs, target_ptrs, token + row, row == 0, cos_ptr, sin_ptr, PAIRS, INTERLEAVED, ROTARY_BLOCK)
    elif query_ptr is not None:
        _normalize(x_ptr, query_ptr + token * QUERY_RANK, query_norm_ptr, eps, QUERY_RANK, QUERY_BLOCK, OVERLAP)
