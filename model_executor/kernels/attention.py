"""Causal grouped-query attention over the paged KV cache.

The query heads that share a KV head are packed into one tile's rows, so keys and values are read once for all of
them. Sequences of one row fill no tile, and go to `decode_attention`. The sums of a wide head do not fit in the
registers, so several programs share its tile, each with some of the values' columns.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.core.batch import LayerCache, Sequences
from model_executor.core.cache_spec import PAGE_SIZE, pages_for
from model_executor.kernels.backend import Kernel, card_of, constant, let_next_start, prefetch, tl, triton, wait
from model_executor.kernels.decode_attention import Unrotated, attend_decodes
from model_executor.kernels.launch import launch
from model_executor.kernels.online_softmax import LOG2_E, Scoring, accumulate, row_offsets, start_softmax
from model_executor.kernels.prompt_tiles import count_tiles, find_tile
from model_executor.kernels.rope import CacheWrite, HeadNorms, Rotation, keeps_columns, rotate
from model_executor.kernels.tiles import Tile, attention_stores, attention_tile, hopper_attends

_QUERY_CHUNK = 512  # bounds the twin's mask, which is queries by keys
_PREFETCHED = constant(1024)  # keys and values of a decoding row, with `batch_invariant`


def paged_attention_reference(q: Tensor, cache: LayerCache, sequences: Sequences, scoring: Scoring) -> Tensor:
    """q [tokens, heads, head_dim] are each sequence's last rows. Keys and values are [slots, kv_heads, head_dim]."""
    assert cache.page_starts is not None and cache.pages is not None
    out = q.new_zeros(q.shape)
    starts, page_starts = sequences.starts.tolist(), cache.page_starts.tolist()
    for index, length in enumerate(sequences.lengths[: sequences.counts[1]].tolist()):
        before = length - (starts[index + 1] - starts[index])
        oldest = max(before + 1 - scoring.window, 0) if scoring.window else 0
        pages = cache.pages[page_starts[index] + oldest // PAGE_SIZE : page_starts[index] + pages_for(length)]
        keys, values = (
            tensor.unflatten(0, (-1, PAGE_SIZE)).index_select(0, pages).flatten(0, 1)[oldest % PAGE_SIZE :].float()
            for tensor in cache.tensors
        )
        for start in range(starts[index], starts[index + 1], _QUERY_CHUNK):
            end = min(start + _QUERY_CHUNK, starts[index + 1])
            seen = length - (starts[index + 1] - end) - oldest
            mask = _visible(end - start, seen, scoring.window, q.device) if end - start > 1 or scoring.window else None
            if scoring.ahead is not None:
                later = starts[index + 1] - end
                mask = _visible_both_ways(scoring.ahead[start:end], seen, later, scoring.window)
                seen += later
            out[start:end] = _attend_densely(q[start:end], keys[:seen], values[:seen], mask, scoring)
    return out


def attention_traced(q: Tensor, cache: LayerCache, sequences: Sequences, scoring: Scoring) -> Tensor:
    """For `torch.export`. A traced pass has one sequence, which fills the cache in order."""
    keys, values = cache.tensors
    mask = _visible(q.shape[0], keys.shape[0], scoring.window, q.device)
    return _attend_densely(q, keys, values, mask, scoring).to(q.dtype)


def _visible(rows: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    """[rows, keys], where the rows are the last positions."""
    back = (torch.arange(rows, device=device) + keys - rows)[:, None] - torch.arange(keys, device=device)
    return back >= 0 if window is None else (back >= 0) & (back < window)


def _visible_both_ways(ahead: Tensor, keys: int, later: int, window: int | None) -> Tensor:
    """The same, with `later` further keys after the last row."""
    back = torch.arange(keys - len(ahead), keys)[:, None] - torch.arange(keys + later)
    back = back.to(ahead.device)
    reached = back >= -ahead[:, None]
    return reached if window is None else reached & (back < window)


def _attend_densely(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, scoring: Scoring) -> Tensor:
    query, k, v = (each.float().transpose(0, 1) for each in (q, keys, values))
    if scoring.soft_cap is None and scoring.sinks is None:
        out = F.scaled_dot_product_attention(query[None], k[None], v[None], mask, scale=scoring.scale, enable_gqa=True)
        return out[0].transpose(0, 1)
    k, v = (each.repeat_interleave(query.shape[0] // k.shape[0], dim=0) for each in (k, v))
    scores = query @ k.transpose(1, 2) * scoring.scale
    if scoring.soft_cap is not None:
        scores = scoring.soft_cap * (scores / scoring.soft_cap).tanh()
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if scoring.sinks is not None:
        total = total.logaddexp(scoring.sinks.float()[:, None, None])
    return ((scores - total).exp() @ v).transpose(0, 1)


def paged_attention_triton(q: Tensor, cache: LayerCache, sequences: Sequences, scoring: Scoring) -> Tensor:
    out = q.new_empty(q.shape)
    if sequences.decodes != 0 or sequences.width > 1:
        attend_decodes(q, cache, out, sequences, scoring)
    if sequences.decodes == sequences.lengths.shape[0] or sequences.width > 1:
        return out
    plain = scoring.soft_cap is None and scoring.ahead is None and cache.tensors[0].dtype == q.dtype
    if plain and hopper_attends(card_of(q.device), q.itemsize, q.shape[2]):
        from model_executor.kernels.hopper import attention as on_hopper

        on_hopper.attend_prompts(q, cache, out, sequences, scoring)
    else:
        attend_prompts(q, cache, out, sequences, scoring)
    return out


paged_attention = Kernel(paged_attention_triton, paged_attention_reference, attention_traced)


def store_then_attend(
    qkv: Tensor, heads: int, rotation: Rotation | None, norms: HeadNorms | None,
    cache: LayerCache, sequences: Sequences, scoring: Scoring,
) -> Tensor:  # fmt: skip
    """Normalise and rotate qkv [tokens, heads + 2 * kv_heads, head_dim], store its keys and values, and attend.

    Where the values are made from the keys' heads, qkv ends with those.
    """
    keys, values = cache.tensors
    rotate(qkv, heads, rotation, norms, CacheWrite(keys, values, cache.slots))
    return paged_attention(qkv[:, :heads], cache, sequences, scoring)


def store_and_attend_triton(
    qkv: Tensor, heads: int, rotation: Rotation | None, norms: HeadNorms | None,
    cache: LayerCache, sequences: Sequences, scoring: Scoring,
) -> Tensor:  # fmt: skip
    """When every sequence has one row, and they are not too many, the attention kernel does it all."""
    count = sequences.lengths.shape[0]
    few = sequences.decodes == count and attention_stores(card_of(qkv.device), count * cache.tensors[0].shape[1])
    if not few or sequences.shared is not None or not keeps_columns(rotation, qkv.shape[2]):
        return store_then_attend(qkv, heads, rotation, norms, cache, sequences, scoring)
    q = qkv[:, :heads]
    out = q.new_empty(q.shape)
    attend_decodes(q, cache, out, sequences, scoring, unrotated=Unrotated(rotation, norms, qkv.shape[1]))
    return out


store_and_attend = Kernel(store_and_attend_triton, store_then_attend)


def attend_prompts(
    q: Tensor, cache: LayerCache, out: Tensor, sequences: Sequences, scoring: Scoring,
    tile: Tile | None = None, invariant: bool = False,
) -> None:  # fmt: skip
    """Fill the rows of `out` that belong to sequences of several rows.

    Where only the device knows how many they are, there are programs for the most that there could be.

    If `invariant`, it fills all rows, and every block of keys goes through the same loop. Blocks start at multiples of
    their size, and one that a row cannot see leaves its sums as they are. So a row's tile does not change its bits.
    """
    tokens, heads, head_dim = q.shape
    keys, values = cache.tensors
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    tile = tile or attention_tile(card_of(q.device), q.itemsize, group, head_dim, decode=False)
    count = sequences.lengths.shape[0]
    decodes = 0 if invariant else sequences.decodes or 0
    counts = sequences.counts if invariant or sequences.decodes is None else None
    programs = count_tiles((tokens - decodes) * group, count - decodes, tile.m)
    launch(
        _prompt_kernel, (kv_heads * tile.splits, programs), q, keys, values, scoring.sinks, scoring.ahead, out,
        sequences.starts, sequences.lengths, cache.page_starts, cache.pages, counts,
        decodes, count, scoring.scale * LOG2_E.value,
        Q_STRIDE=q.stride(0), KV_HEADS=kv_heads, GROUP=group, DIM=head_dim, PAGE=PAGE_SIZE,
        WINDOW=scoring.window, CAP=scoring.soft_cap, INVARIANT=invariant,
        M=tile.m, N=tile.n, K=tile.k, SPLITS=tile.splits, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _prefetch_last_keys(
    keys_ptr: tl.tensor, values_ptr: tl.tensor, pages_ptr: tl.tensor, length: tl.tensor,
    STRIDE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    COUNT: tl.constexpr = _PREFETCHED if WINDOW is None else min(WINDOW, _PREFETCHED)
    line = tl.minimum(tl.arange(0, max(K // 64, 1)) * 64, DIM - 1)[None, :]
    for first in range(tl.maximum(length - COUNT, 0), length, 256):
        key = tl.minimum(first + tl.arange(0, 256), length - 1)
        rows = row_offsets(tl.load(pages_ptr + key // PAGE), key, PAGE, STRIDE)[:, None]
        prefetch(keys_ptr + (rows + line))
        prefetch(values_ptr + (rows + line))


@triton.jit(do_not_specialize=["decodes", "count"])
def _prompt_kernel(
    q_ptr: tl.tensor, keys_ptr: tl.tensor, values_ptr: tl.tensor, sinks_ptr: tl.tensor, ahead_ptr: tl.tensor,
    out_ptr: tl.tensor, starts_ptr: tl.tensor, lengths_ptr: tl.tensor, page_starts_ptr: tl.tensor, pages_ptr: tl.tensor,
    counts_ptr: tl.tensor, decodes: tl.tensor, count: tl.tensor, scale: tl.tensor,
    Q_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CAP: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    SPLITS: tl.constexpr, INVARIANT: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    kv_head = tl.program_id(0) // SPLITS
    if INVARIANT and OVERLAP:
        if tl.program_id(1) < tl.load(counts_ptr):  # A decoding row has one program for all its keys.
            own_pages_ptr = pages_ptr + tl.load(page_starts_ptr + tl.program_id(1))
            _prefetch_last_keys(
                keys_ptr + kv_head * DIM, values_ptr + kv_head * DIM, own_pages_ptr,
                tl.load(lengths_ptr + tl.program_id(1)), KV_HEADS * DIM, DIM, PAGE, WINDOW, K,
            )  # fmt: skip
    # Latent attention and drafters work out their own starts and lengths within a pass. `batch_invariant` refuses both.
    if not INVARIANT:
        wait(OVERLAP)
    value_column = tl.program_id(0) % SPLITS * (K // SPLITS) + tl.arange(0, K // SPLITS)[None, :]
    if INVARIANT:
        count = tl.load(counts_ptr + 1)
    elif counts_ptr is not None:
        decodes, count = tl.load(counts_ptr), tl.load(counts_ptr + 1)
    tile = tl.num_programs(1) - 1 - tl.program_id(1)  # Late tiles see most keys and go first.
    sequence, start, rows, first = find_tile(tile, starts_ptr, decodes, count, GROUP, M)
    if (first >= rows * GROUP) | (sequence == count):
        wait(OVERLAP)  # Only so does the next kernel's wait cover the earlier ones.
        return

    length = tl.load(lengths_ptr + sequence)
    pages_ptr += tl.load(page_starts_ptr + sequence)
    keys_ptr += kv_head * DIM
    values_ptr += kv_head * DIM
    packed = first + tl.arange(0, M)
    row, head, column = packed // GROUP, kv_head * GROUP + packed % GROUP, tl.arange(0, K)[None, :]
    token, position = (start + row).to(tl.int64), length - rows + tl.minimum(row, rows - 1)
    live = (row < rows)[:, None]
    wait(OVERLAP)
    q = tl.load(q_ptr + (token * Q_STRIDE + head * DIM)[:, None] + column, live & (column < DIM), 0.0)

    total, top, mass = start_softmax(sinks_ptr, head, K // SPLITS)
    oldest, base = 0, 0
    if WINDOW is not None:
        oldest = tl.maximum(length - rows + first // GROUP + 1 - WINDOW, 0)
        base = oldest // N * N
    low = (length - rows + first // GROUP + 1) // N * N
    high = tl.minimum(length - rows + (first + M - 1) // GROUP + 1, length)
    last = position
    if ahead_ptr is not None:
        last = tl.minimum(position + tl.load(ahead_ptr + token, row < rows, 0), length - 1)
        high = tl.max(last) + 1
    if INVARIANT:
        low = base
    else:
        total, top, mass = accumulate(
            total, top, mass, q, position, keys_ptr, values_ptr, pages_ptr, oldest, base, low, scale,
            KV_HEADS * DIM, DIM, PAGE, WINDOW, CAP, N, K, EDGE=False, value_column=value_column,
        )  # fmt: skip
    total, top, mass = accumulate(
        total, top, mass, q, position, keys_ptr, values_ptr, pages_ptr, oldest, low, high, scale,
        KV_HEADS * DIM, DIM, PAGE, WINDOW, CAP, N, K, EDGE=True, last=last, value_column=value_column,
        INVARIANT=INVARIANT,
    )  # fmt: skip
    output = token * KV_HEADS * GROUP + head
    tl.store(out_ptr + output[:, None] * DIM + value_column, total / mass[:, None], live & (value_column < DIM))
