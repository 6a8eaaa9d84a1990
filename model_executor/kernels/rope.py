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
    """Whether `joined` gives a head's columns in their own order, as attention holds them."""
    return rotation is None or rotation.interleaved or 2 * rotation.cos.shape[1] == max(power_of_two(head_dim), 16)


@triton.jit
def _pair_columns(
    DIM: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Where pairs are not interleaved: their two columns, and which exist. Columns that stay are paired up too."""
    pair = tl.arange(0, BLOCK // 2)[None, :]
    first, second = pair, pair + PAIRS
    if 2 * PAIRS < DIM:
        first, second = tl.where(pair < PAIRS, first, second), tl.where(pair < PAIRS, second, pair + DIM // 2)
    return first, second, pair < DIM // 2


@triton.jit
def _load_pairs(
    head_ptrs: tl.tensor, live: tl.tensor,
    DIM: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    if INTERLEAVED:
        column = tl.arange(0, BLOCK)[None, :]
        heads = tl.load(head_ptrs + column, live & (column < DIM), 0.0)
        a, b = tl.split(tl.reshape(heads, (heads.shape[0], BLOCK // 2, 2)))
    else:
        first, second, exists = _pair_columns(DIM, BLOCK, PAIRS)
        a, b = tl.load(head_ptrs + first, live & exists, 0.0), tl.load(head_ptrs + second, live & exists, 0.0)
    return a.to(tl.float32), b.to(tl.float32)


@triton.jit
def load_turned(
    head_ptrs: tl.tensor, live: tl.tensor, token: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    norm_ptr: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    DIM: tl.constexpr, BLOCK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The heads [n, 1], normalised and rotated in float32, as their pairs' first and second members [n, BLOCK / 2].

    Each head has its own copy of the angles and the weights, so that no value has to move between threads.
    """
    each = tl.zeros(head_ptrs.shape, tl.int32)
    a, b = _load_pairs(head_ptrs, live, DIM, BLOCK, PAIRS, INTERLEAVED)
    if PAIRS:
        pair = tl.arange(0, BLOCK // 2)[None, :]
        angle = (token + each) * PAIRS + pair
        cos, sin = tl.load(cos_ptr + angle, pair < PAIRS, 1.0), tl.load(sin_ptr + angle, pair < PAIRS, 0.0)
    if norm_ptr is not None:
        a_weight, b_weight = _load_pairs(norm_ptr + each, each == 0, DIM, BLOCK, PAIRS, INTERLEAVED)
        inverse = tl.rsqrt(tl.sum(a * a + b * b, 1) / DIM + eps)[:, None]
        a, b = a * inverse * (a_weight + offset), b * inverse * (b_weight + offset)
    if PAIRS:
        a, b = a * cos - b * sin, b * cos + a * sin
    return a, b


@triton.jit
def joined(a: tl.tensor, b: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tensor:
    """Whole heads again, if `keeps_columns`."""
    pairs = tl.join(a, b)
    if not INTERLEAVED:
        pairs = tl.permute(pairs, (0, 2, 1))
    return tl.reshape(pairs, (a.shape[0], 2 * a.shape[1]))


@triton.jit
def store_pairs(
    head_ptrs: tl.tensor, live: tl.tensor, a: tl.tensor, b: tl.tensor,
    DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    BLOCK: tl.constexpr = 2 * a.shape[1]
    if INTERLEAVED:
        column = tl.arange(0, BLOCK)[None, :]
        tl.store(head_ptrs + column, joined(a, b, INTERLEAVED), live & (column < DIM))
    else:
        first, second, exists = _pair_columns(DIM, BLOCK, PAIRS)
        tl.store(head_ptrs + first, a, live & exists)
        tl.store(head_ptrs + second, b, live & exists)


@triton.jit
def _rotate_heads(
    source: tl.tensor, target: tl.tensor, token: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, norm_ptr: tl.tensor,
    eps: tl.tensor, offset: tl.tensor, HEADS: tl.constexpr, BLOCK: tl.constexpr, DIM: tl.constexpr,
    DIM_BLOCK: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.arange(0, BLOCK)[:, None]
    live = head < HEADS
    a, b = load_turned(
        source + head * DIM, live, token, cos_ptr, sin_ptr, norm_ptr, eps, offset, DIM, DIM_BLOCK, PAIRS, INTERLEAVED
    )
    tl.debug_barrier()  # A small tile is held by several warps, and all must read it before one overwrites it.
    store_pairs(target + head * DIM, live, a, b, DIM, PAIRS, INTERLEAVED)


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
    query = qkv_ptr + token * STRIDE
    if tl.program_id(1) == 0:
        _rotate_heads(
            query, query, token, cos_ptr, sin_ptr, query_norm_ptr, eps, offset,
            HEADS, HEADS_BLOCK, DIM, DIM_BLOCK, PAIRS, INTERLEAVED,
        )  # fmt: skip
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
            key, target, token, cos_ptr, sin_ptr, key_norm_ptr, eps, offset,
            KV_HEADS, KV_BLOCK, DIM, DIM_BLOCK, PAIRS, INTERLEAVED,
        )  # fmt: skip
        if NORM_VALUES:
            tl.store(value_target + index, normalized(value, eps, DIM), inside)
        elif slots_ptr is not None:
            tl.store(value_target + index, value, inside)
