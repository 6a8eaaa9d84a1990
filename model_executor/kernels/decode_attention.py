"""Attention for sequences of one row. Each is split along its keys, and the parts are merged.

In a step with drafts, each sequence's few rows share a tile, so its keys are still read once.

With few sequences, the time goes by the instructions that one program runs after its wait. So it reads its first keys
before that, and the keys are the left operand: only the right one may have as few as eight rows.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.core.batch import LayerCache, Sequences
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.kernels.attention_parts import PADDING, count_splits, is_whole, merge_kernel, share_out, store_part
from model_executor.kernels.backend import card_of, cdiv, let_next_start, power_of_two, prefetch, tl, triton, wait
from model_executor.kernels.launch import launch
from model_executor.kernels.online_softmax import LOG2_E, Scoring, capped, row_offsets
from model_executor.kernels.prefix_attention import attend_to_prefix
from model_executor.kernels.rope import HeadNorms, Rotation, joined, load_turned, norm_arguments, normalized
from model_executor.kernels.tiles import Tile, attention_tile, counted_decodes_tile, decode_programs, key_splits

_FEW_SPLITS, _MANY_SPLITS = 8, 64  # The merge has few variants, which warm-up can reach.
_MOST_SUMS = 64 * 128  # that a program keeps, for the rows of a step with drafts


class Unrotated(NamedTuple):
    """Says that the queries are as their projection left them, with the new keys and values behind them."""

    rotation: Rotation | None
    norms: HeadNorms | None
    all_heads: int  # in a row. The values are the last.


def attend_decodes(
    q: Tensor, cache: LayerCache, out: Tensor, sequences: Sequences, scoring: Scoring,
    tile: Tile | None = None, unrotated: Unrotated | None = None,
) -> None:  # fmt: skip
    """Fill the rows of `out` that belong to the one-row sequences, or all those of a step with drafts.

    Where only the device knows how many they are, there are programs for the most that there could be.
    """
    _, heads, head_dim = q.shape
    keys, values = cache.tensors
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    card = card_of(q.device)
    width = sequences.width
    decodes = sequences.decodes if width == 1 else sequences.lengths.shape[0]
    packed = max(min(group * width, _MOST_SUMS // power_of_two(head_dim)), group)

    # The split follows from the number of sequences alone, so a CUDA graph is right for any lengths.
    budget = decode_programs(card, kv_heads)
    if decodes is None:
        count = sequences.lengths.shape[0]
        counts = sequences.counts
        splits = min(budget, _FEW_SPLITS)  # at most
        programs = max(min(budget, count * splits), count)
        merged = min(count, budget // 2)
    else:
        counts = None
        splits = key_splits(card, decodes, kv_heads, head_dim)
        programs = decodes * splits
        merged = decodes * width
    if tile is None:
        tile = attention_tile(card, q.itemsize, packed, head_dim, decode=True, fp8=keys.itemsize == 1)
        if decodes is not None and q.itemsize == keys.itemsize == 2:
            tile = counted_decodes_tile(card, tile, decodes, splits, kv_heads)

    shared = sequences.shared if scoring.window is None else None
    shared_parts = None if shared is None else attend_to_prefix(q, cache, sequences, scoring)
    in_parts = splits > 1 or shared is not None
    parts = q.new_empty(programs * width, heads, tile.k + PADDING.value, dtype=torch.float32) if in_parts else None
    rotation, norms, all_heads = unrotated or (None, None, 0)
    cos, sin, interleaved = rotation or (None, None, True)
    layout = sequences.lengths, None if shared is None else shared.lengths, counts, decodes or 0, budget, splits
    sizes = {"DIM": head_dim, "WIDTH": width, "WINDOW": scoring.window, "N": tile.n, "K": tile.k}
    stores = int(unrotated is not None)
    launch(
        _decode_kernel, (kv_heads, programs, cdiv(group * width, tile.m)), q, keys, values, scoring.sinks, out, parts,
        *layout, cache.page_starts, cache.pages, cache.slots, cos, sin, *norm_arguments(norms),
        scoring.scale * LOG2_E.value, **sizes, STORES=stores,
        Q_STRIDE=q.stride(0), KV_HEADS=kv_heads, GROUP=group, PAGE=PAGE_SIZE, CAP=scoring.soft_cap,
        PAIRS=0 if cos is None else cos.shape[1], INTERLEAVED=interleaved,
        VALUES=all_heads - kv_heads, NORM_VALUES=norms is not None and norms.values,
        READS_AHEAD=bool(stores) and _may_read_ahead(tile), M=tile.m, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if in_parts:
        block = _FEW_SPLITS if splits <= _FEW_SPLITS else max(_MANY_SPLITS, power_of_two(splits))
        most_columns = 128 if block == _FEW_SPLITS else 8  # for one warp
        columns = min(tile.k, most_columns)
        launch(
            merge_kernel, (merged * heads, tile.k // columns), parts, shared_parts, out, *layout,
            **sizes, STORES=stores, HEADS=heads, SPLITS=block, COLUMNS=columns, num_warps=1,
        )  # fmt: skip


def _may_read_ahead(tile: Tile) -> bool:
    """Not with Hopper's warp-group instructions, which after Triton 3.6 also take eight queries.

    Given those both before a loop and in it, CUDA 12.8's assembler mixes up their operands.
    """
    return tile.warps < 4 or (tile.m == 8 and triton.__version__.startswith("3.6."))


@triton.jit
def _cache_rows(
    pages_ptr: tl.tensor, key: tl.tensor, high: tl.tensor, STRIDE: tl.constexpr, PAGE: tl.constexpr
) -> tl.tensor:
    """Where these positions' keys, or values, start: [N, 1]."""
    page = tl.load(pages_ptr + key // PAGE, key < high, 0)
    return row_offsets(page, key, PAGE, STRIDE)[:, None]


@triton.jit
def _load_tile(
    keys_ptr: tl.tensor, values_ptr: tl.tensor, rows: tl.tensor, live: tl.tensor, DIM: tl.constexpr, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Slots that are not live may hold another request's NaN."""
    column = tl.arange(0, K)[None, :]
    inside = live[:, None] & (column < DIM)
    return tl.load(keys_ptr + (rows + column), inside, 0.0), tl.load(values_ptr + (rows + column), inside, 0.0)


@triton.jit
def _add_tile(
    total: tl.tensor, top: tl.tensor, masses: tl.tensor, q: tl.tensor, position: tl.tensor,
    keys: tl.tensor, values: tl.tensor, key: tl.tensor, high: tl.tensor, scale: tl.tensor,
    WIDTH: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """A step of the online softmax, with a column for each query: `total` is [K, M], and `masses` [N, M]."""
    score = capped(tl.dot(keys.to(q.dtype), q.T, input_precision="ieee"), scale, CAP) * scale
    seen = (key < high)[:, None]
    if WIDTH > 1:
        back = position[None, :] - key[:, None]
        seen = seen & (back >= 0)
        if WINDOW is not None:
            seen = seen & (back < WINDOW)
    score = tl.where(seen, score, -float("inf"))
    new_top = tl.maximum(top, tl.max(score, 0))
    weight, decay = tl.exp2(score - new_top[None, :]), tl.exp2(top - new_top)[None, :]
    total = tl.dot(values.to(q.dtype).T, weight.to(q.dtype), total * decay, input_precision="ieee")
    return total, new_top, masses * decay + weight


@triton.jit
def _add_key(
    total: tl.tensor, top: tl.tensor, mass: tl.tensor, score: tl.tensor, value: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """One more score [M] for each query's sums [M, K]."""
    new_top = tl.maximum(top, score)
    weight, decay = tl.exp2(score - new_top), tl.exp2(top - new_top)
    return total * decay[:, None] + value * weight[:, None], new_top, mass * decay + weight


@triton.jit(do_not_specialize=["decodes", "budget", "splits"])
def _decode_kernel(
    q_ptr: tl.tensor, keys_ptr: tl.tensor, values_ptr: tl.tensor, sinks_ptr: tl.tensor,
    out_ptr: tl.tensor, parts_ptr: tl.tensor, lengths_ptr: tl.tensor, shared_ptr: tl.tensor, counts_ptr: tl.tensor,
    decodes: tl.tensor, budget: tl.tensor, splits: tl.tensor,
    page_starts_ptr: tl.tensor, pages_ptr: tl.tensor, slots_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor, key_norm_ptr: tl.tensor, eps: tl.tensor, offset: tl.tensor, scale: tl.tensor,
    DIM: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    STORES: tl.constexpr, Q_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PAGE: tl.constexpr,
    CAP: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, VALUES: tl.constexpr, NORM_VALUES: tl.constexpr,
    READS_AHEAD: tl.constexpr, M: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """The step's inputs, and the keys of earlier steps, were written before the pass began."""
    let_next_start(OVERLAP)
    STRIDE: tl.constexpr = KV_HEADS * DIM
    decodes, splits = count_splits(counts_ptr, decodes, budget, splits)
    if tl.program_id(1) >= decodes * splits:
        wait(OVERLAP)  # Only so does the next kernel's wait cover the earlier ones.
        return
    kv_head = tl.program_id(0)
    sequence, split = tl.program_id(1) % decodes, tl.program_id(1) // decodes
    pages_ptr += tl.load(page_starts_ptr + sequence)
    length = tl.load(lengths_ptr + sequence) - (WIDTH - 1)  # up to its first row
    first, share, last = share_out(length, shared_ptr, sequence, splits, WINDOW, STORES, N)
    if split > last:
        return
    low = first + split * share
    high = tl.minimum(low + share, length - STORES)
    if WIDTH > 1:
        high = tl.where(split == last, length + WIDTH - 1, high)

    member, column = tl.program_id(2) * M + tl.arange(0, M), tl.arange(0, K)[None, :]
    row, head = tl.minimum(member // GROUP, WIDTH - 1), kv_head * GROUP + member % GROUP
    live, position = member < GROUP * WIDTH, length - 1 + row
    inside = live[:, None] & (column < DIM)
    q_ptr += sequence.to(tl.int64) * WIDTH * Q_STRIDE
    keys_ptr += kv_head * DIM
    values_ptr += kv_head * DIM
    key = low + tl.arange(0, N)
    rows = _cache_rows(pages_ptr, key, high, STRIDE, PAGE)
    if sinks_ptr is not None:
        sink = tl.load(sinks_ptr + head)
    if STORES:
        slot = tl.load(slots_ptr + sequence).to(tl.int64) * STRIDE
    if READS_AHEAD:
        keys, values = _load_tile(keys_ptr, values_ptr, rows, key < high, DIM, K)
    if OVERLAP:
        line = tl.minimum(tl.arange(0, max(K // 64, 1)) * 64, DIM - 1)[None, :]
        if query_norm_ptr is not None:
            prefetch(query_norm_ptr + line)
            prefetch(key_norm_ptr + line)
        if not READS_AHEAD:
            prefetch(keys_ptr + (rows + line))
            prefetch(values_ptr + (rows + line))
    wait(OVERLAP)

    query_ptrs = q_ptr + (row * Q_STRIDE + head * DIM)[:, None]
    if STORES:
        a, b = load_turned(
            query_ptrs, live[:, None], sequence, cos_ptr, sin_ptr, query_norm_ptr, eps, offset,
            DIM, K, PAIRS, INTERLEAVED,
        )  # fmt: skip
        q = joined(a, b, INTERLEAVED).to(q_ptr.dtype.element_ty)
    else:
        q = tl.load(query_ptrs + column, inside, 0.0)

    # The top score is finite, because a row may see no key of a part.
    total, top, mass = tl.zeros((M, K), tl.float32), tl.full((M,), -1e30, tl.float32), tl.zeros((M,), tl.float32)
    if low < high:
        sums, masses = tl.zeros((K, M), tl.float32), tl.zeros((N, M), tl.float32)
        if READS_AHEAD:
            sums, top, masses = _add_tile(
                sums, top, masses, q, position, keys, values, key, high, scale, WIDTH, WINDOW, CAP
            )
            low += N
        if low < high:  # Even a loop without a turn sets up its pipeline.
            for start in range(low, high, N):
                later = start + tl.arange(0, N)
                later_rows = _cache_rows(pages_ptr, later, high, STRIDE, PAGE)
                later_keys, later_values = _load_tile(keys_ptr, values_ptr, later_rows, later < high, DIM, K)
                sums, top, masses = _add_tile(
                    sums, top, masses, q, position, later_keys, later_values, later, high, scale, WIDTH, WINDOW, CAP
                )
        total, mass = sums.T, tl.sum(masses, 0)
    if split == last:
        if sinks_ptr is not None:
            total, top, mass = _add_key(total, top, mass, sink.to(tl.float32) * LOG2_E, 0.0)
        if STORES:  # Each query has its own copy of the new key and value.
            own_ptrs = q_ptr + kv_head * DIM + tl.zeros((M, 1), tl.int32)
            value = tl.load(own_ptrs + VALUES * DIM + column, inside, 0.0)
            a, b = load_turned(
                own_ptrs + KV_HEADS * GROUP * DIM, live[:, None], sequence, cos_ptr, sin_ptr, key_norm_ptr, eps, offset,
                DIM, K, PAIRS, INTERLEAVED,
            )  # fmt: skip
            new_key = joined(a, b, INTERLEAVED).to(keys_ptr.dtype.element_ty)
            new_value = (normalized(value, eps, DIM) if NORM_VALUES else value).to(keys_ptr.dtype.element_ty)
            place, once = slot + tl.broadcast_to(column, (M, K)), inside & (member == 0)[:, None]
            tl.store(keys_ptr + place, new_key, once)
            tl.store(values_ptr + place, new_value, once)
            score = capped(tl.sum(q.to(tl.float32) * new_key.to(tl.float32), 1), scale, CAP) * scale
            total, top, mass = _add_key(total, top, mass, score, new_value.to(tl.float32))

    output = (sequence.to(tl.int64) * WIDTH + row) * KV_HEADS * GROUP + head
    if parts_ptr is None or is_whole(last, shared_ptr):
        tl.store(out_ptr + output[:, None] * DIM + column, total / mass[:, None], inside)
    else:
        store_part(parts_ptr, output * splits + split, live, total, top, mass, column, K)
