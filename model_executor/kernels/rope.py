"""Per-head norms, rotary embedding and the KV cache write, in one launch."""

from __future__ import annotations

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.backend import Kernel, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.launch import launch


class Rotation(NamedTuple):
    """Each token's angles, as contiguous float32 [tokens, pairs]. The rest of a head, past 2 * pairs, stays."""

    cos: Tensor
    sin: Tensor
    interleaved: bool = False  # rotate the pairs (2j, 2j + 1) instead of (j, j + pairs)


class HeadNorms(NamedTuple):
    """RMS norms of each query and key head, applied before the rotation."""

    query: Tensor
    key: Tensor
    eps: float
    offset: float = 0.0  # Heads are multiplied by offset + weight.
    values: bool = False  # Each value head is normalised too, without a weight.


def norm_arguments(norms: HeadNorms | None) -> tuple[Tensor | None, Tensor | None, float, float]:
    """As the kernels take them. `values` is one of their constants."""
    return (None, None, 0.0, 0.0) if norms is None else norms[:4]


class CacheWrite(NamedTuple):
    keys: Tensor  # [slots, kv_heads, head_dim]
    values: Tensor
    slots: Tensor  # [tokens]


def rotate_reference(
    qkv: Tensor, heads: int, rotation: Rotation | None, norms: HeadNorms | None = None, cache: CacheWrite | None = None
) -> None:
    """Rotate the queries and keys of qkv [tokens, heads + 2 * kv_heads, head_dim] in place.

    Given `cache`, the rotated keys and the values go there instead, and only the queries change. The values are the
    last heads, so they may then be those that the keys are made from.
    """
    kv_heads = _kv_heads(qkv, heads, cache)
    x, values = qkv[:, : heads + kv_heads].float(), qkv[:, -kv_heads:]
    if norms is not None:
        if norms.values:
            values = F.rms_norm(values.float(), x.shape[-1:], eps=norms.eps)
        weight = torch.cat([norms.query.expand(heads, -1), norms.key.expand(kv_heads, -1)])
        x = F.rms_norm(x, x.shape[-1:], eps=norms.eps) * (weight.float() + norms.offset)
    if rotation is not None:
        cos, sin, size = rotation.cos[:, None], rotation.sin[:, None], 2 * rotation.cos.shape[1]
        a, b = (x[..., 0:size:2], x[..., 1:size:2]) if rotation.interleaved else x[..., :size].chunk(2, dim=-1)
        turned = torch.stack([a * cos - b * sin, b * cos + a * sin], dim=-1 if rotation.interleaved else -2).flatten(-2)
        x = turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], dim=-1)
    if cache is None:
        qkv[:, : heads + kv_heads] = x
        qkv[:, -kv_heads:] = values
    else:
        qkv[:, :heads] = x[:, :heads]
        for target, rows in ((cache.keys, x[:, heads:]), (cache.values, values)):
            # An fp8 cache saturates, as a GPU's conversion does.
            target[cache.slots] = (rows.clamp(-448, 448) if target.itemsize == 1 else rows).to(target.dtype)


def _kv_heads(qkv: Tensor, heads: int, cache: CacheWrite | None) -> int:
    return (qkv.shape[1] - heads) // 2 if cache is None else cache.keys.shape[1]


def rotate_triton(
    qkv: Tensor, heads: int, rotation: Rotation | None, norms: HeadNorms | None = None, cache: CacheWrite | None = None
) -> None:
    cos, sin, interleaved = rotation or (None, None, True)
    assert all(tensor is None or tensor.is_contiguous() for tensor in (qkv[:1], cos, sin))
    tokens, all_heads, head_dim = qkv.shape
    kv_heads = _kv_heads(qkv, heads, cache)
    launch(
        _rotate_kernel, (tokens, 2), qkv, cos, sin,
        *norm_arguments(norms), *(cache or (None, None, None)), STRIDE=qkv.stride(0),
        VALUES=all_heads - kv_heads, NORM_VALUES=norms is not None and norms.values,
        HEADS=heads, KV_HEADS=kv_heads, DIM=head_dim, PAIRS=0 if cos is None else cos.shape[1], INTERLEAVED=interleaved,
        HEADS_BLOCK=power_of_two(heads), KV_BLOCK=power_of_two(kv_heads), DIM_BLOCK=power_of_two(head_dim),
        num_warps=8 if head_dim > 256 else 4,
    )  # fmt: skip


rotate = Kernel(rotate_triton, rotate_reference)


def keeps_columns(rotation: Rotation | None, head_dim: int) -> bool:
    """Whether `turn` can take a head's columns in their own order, as attention holds them."""
    return rotation is None or rotation.interleaved or 2 * rotation.cos.shape[1] == max(power_of_two(head_dim), 16)


@triton.jit
def _rotate_heads(
    source: tl.tensor, target: tl.tensor, cos: tl.tensor, sin: tl.tensor, norm_ptr: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    head, index = tl.arange(0, BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
    # Each half is padded by itself, so that the two members of a pair are always DIM_BLOCK / 2 apart.
    if INTERLEAVED or 2 * PAIRS == DIM_BLOCK:
        column, live = index, index < DIM
    else:
        pair, half = index % (DIM_BLOCK // 2), index // (DIM_BLOCK // 2)
        column, live = pair + half * PAIRS, pair < DIM // 2
        if 2 * PAIRS < DIM:  # The columns that stay are paired up too, and turned by no angle.
            column = tl.where(pair < PAIRS, column, PAIRS + pair + half * (DIM // 2 - PAIRS))
    inside = (head < HEADS) & live
    x = tl.load(source + head * DIM + column, inside, 0.0)
    x = turn(x, cos, sin, norm_ptr, eps, offset, column, live, DIM, INTERLEAVED)
    tl.debug_barrier()  # A small tile is held by several warps, and all must read it before one overwrites it.
    tl.store(target + head * DIM + column, x, inside)


@triton.jit
def load_angles(
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, token: tl.tensor, PAIRS: tl.constexpr, DIM_BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[1, DIM_BLOCK / 2]. The pairs that stay get no angle."""
    pair = tl.arange(0, DIM_BLOCK // 2)[None, :]
    cos, sin = tl.full(pair.shape, 1.0, tl.float32), tl.zeros(pair.shape, tl.float32)
    if PAIRS:
        cos = tl.load(cos_ptr + token * PAIRS + pair, pair < PAIRS, 1.0)
        sin = tl.load(sin_ptr + token * PAIRS + pair, pair < PAIRS, 0.0)
    return cos, sin


@triton.jit
def turn(
    heads: tl.tensor, cos: tl.tensor, sin: tl.tensor, norm_ptr: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    column: tl.tensor, live: tl.tensor, DIM: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Normalise and rotate, in float32. The members of a pair are neighbours, or else half of the block apart."""
    BLOCK: tl.constexpr = heads.shape[0]
    DIM_BLOCK: tl.constexpr = heads.shape[1]
    x = heads.to(tl.float32)
    if norm_ptr is not None:
        factor = tl.load(norm_ptr + column, live, 0.0).to(tl.float32) + offset
        x *= tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None] * factor
    if INTERLEAVED:
        a, b = tl.split(tl.reshape(x, (BLOCK, DIM_BLOCK // 2, 2)))
    else:
        a, b = tl.split(tl.permute(tl.reshape(x, (BLOCK, 2, DIM_BLOCK // 2)), (0, 2, 1)))
    pairs = tl.join(a * cos - b * sin, b * cos + a * sin)
    if not INTERLEAVED:
        pairs = tl.permute(pairs, (0, 2, 1))
    return tl.reshape(pairs, (BLOCK, DIM_BLOCK))


@triton.jit
def normalized(heads: tl.tensor, eps: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    """Without a weight. The columns past DIM are zeros."""
    x = heads.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x, 1) / DIM + eps)[:, None]


@triton.jit
def _rotate_kernel(
    qkv_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor, key_norm_ptr: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    keys_ptr: tl.tensor, values_ptr: tl.tensor, slots_ptr: tl.tensor, STRIDE: tl.constexpr,
    VALUES: tl.constexpr, NORM_VALUES: tl.constexpr,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, KV_BLOCK: tl.constexpr, DIM_BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    token = tl.program_id(0).to(tl.int64)
    cos, sin = load_angles(cos_ptr, sin_ptr, token, PAIRS, DIM_BLOCK)
    query = qkv_ptr + token * STRIDE
    if tl.program_id(1) == 0:
        _rotate_heads(
            query, query, cos, sin, query_norm_ptr, eps, offset, HEADS, HEADS_BLOCK, DIM, DIM_BLOCK, PAIRS, INTERLEAVED
        )
    else:
        key = query + HEADS * DIM
        target, value_target = key, query + VALUES * DIM
        if slots_ptr is not None or NORM_VALUES:
            head, column = tl.arange(0, KV_BLOCK)[:, None], tl.arange(0, DIM_BLOCK)[None, :]
            index, inside = head * DIM + column, (head < KV_HEADS) & (column < DIM)
            value = tl.load(value_target + index, inside, 0.0)
        if slots_ptr is not None:
            slot = tl.load(slots_ptr + token).to(tl.int64) * KV_HEADS * DIM
            target, value_target = keys_ptr + slot, values_ptr + slot
        _rotate_heads(
            key, target, cos, sin, key_norm_ptr, eps, offset, KV_HEADS, KV_BLOCK, DIM, DIM_BLOCK, PAIRS, INTERLEAVED
        )
        if NORM_VALUES:
            tl.store(value_target + index, normalized(value, eps, DIM), inside)
        elif slots_ptr is not None:
            tl.store(value_target + index, value, inside)
