"""Attention for sequences of one row. Each is split along its keys, and the parts are merged.

In a step with drafts, each sequence's few rows share a tile, so its keys are still read once.

A prefix that many of them share is read once, by a kernel that takes all their queries, and gives further parts.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.core.batch import SHARED_STEP, LayerCache, Sequences
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.kernels.backend import (
    card_of,
    cdiv,
    constant,
    let_next_start,
    power_of_two,
    prefetch,
    tl,
    triton,
    wait,
)
from model_executor.kernels.launch import launch
from model_executor.kernels.online_softmax import LOG2_E, Scoring, accumulate, start_softmax
from model_executor.kernels.rope import HeadNorms, Rotation, load_angles, norm_arguments, normalized, turn
from model_executor.kernels.tiles import Tile, attention_tile, shared_prefix_tile

_FEW_SPLITS, _MAX_SPLITS = 8, 64
_MOST_SUMS = 64 * 128  # that a program keeps, for the rows of a step with drafts
_SHARED_SPLITS = constant(16)
_PREFETCHED = constant(64)  # keys and values that a program asks for while the kernel before it still runs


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
    tile = tile or attention_tile(card, q.itemsize, packed, head_dim, decode=True, fp8=keys.itemsize == 1)

    # The split follows from the number of sequences alone, so a CUDA graph is right for any lengths.
    budget = max(3 * card.processors // kv_heads, 1)  # programs for each KV head
    if decodes is None:
        count = sequences.lengths.shape[0]
        counts = sequences.counts
        splits = min(budget, _FEW_SPLITS)  # at most
        programs = max(min(budget, count * splits), count)
        merged = min(count, budget // 2)
    else:
        counts = None
        splits = min(max(budget // decodes, 1), _MAX_SPLITS)
        programs = decodes * splits
        merged = decodes * width

    shared = sequences.shared if scoring.window is None else None
    shared_lengths = None if shared is None else shared.lengths
    shared_parts = None if shared is None else _attend_to_prefix(q, cache, sequences, scoring)
    in_parts = splits > 1 or shared is not None
    parts = q.new_empty(programs * width, heads, tile.k + 4, dtype=torch.float32) if in_parts else None
    rotation, norms, all_heads = unrotated or (None, None, 0)
    cos, sin, interleaved = rotation or (None, None, True)
    grid = kv_heads, programs, cdiv(group * width, tile.m)
    launch(
        _decode_kernel, grid, q, keys, values, scoring.sinks, out, parts,
        sequences.lengths, shared_lengths, cache.page_starts, cache.pages, counts,
        cache.slots if unrotated else None, cos, sin, *norm_arguments(norms),
        decodes or 0, budget, splits, scoring.scale * LOG2_E.value,
        Q_STRIDE=q.stride(0), KV_HEADS=kv_heads, GROUP=group, WIDTH=width, DIM=head_dim, PAGE=PAGE_SIZE,
        WINDOW=scoring.window, CAP=scoring.soft_cap, PAIRS=0 if cos is None else cos.shape[1], INTERLEAVED=interleaved,
        VALUES=all_heads - kv_heads, NORM_VALUES=norms is not None and norms.values,
        M=tile.m, N=tile.n, K=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if in_parts:
        block = _FEW_SPLITS if splits <= _FEW_SPLITS else _MAX_SPLITS
        columns = min(tile.k, 2048 // block)  # what one warp holds
        launch(
            _merge_kernel, (merged * heads, tile.k // columns), parts, shared_parts, shared_lengths, out, counts,
            budget, splits, HEADS=heads, DIM=head_dim, K=tile.k, SPLITS=block, COLUMNS=columns, num_warps=1,
        )  # fmt: skip


def _attend_to_prefix(q: Tensor, cache: LayerCache, sequences: Sequences, scoring: Scoring) -> Tensor:
    """Parts [rows, heads, splits, ...], of which only those of the sequences that share the prefix are written."""
    assert sequences.shared is not None
    rows, heads, head_dim = q.shape
    keys, values = cache.tensors
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    tile = shared_prefix_tile(card_of(q.device), q.itemsize, head_dim)
    assert SHARED_STEP % tile.n == 0
    parts = q.new_empty(rows, heads, _SHARED_SPLITS.value, tile.k + 4, dtype=torch.float32)
    grid = cdiv(rows * group, tile.m), kv_heads * tile.splits, _SHARED_SPLITS.value
    launch(
        _prefix_kernel, grid, q, keys, values, parts,
        *sequences.shared, cache.page_starts, cache.pages, rows, scoring.scale * LOG2_E.value,
        Q_STRIDE=q.stride(0), KV_HEADS=kv_heads, GROUP=group, DIM=head_dim, PAGE=PAGE_SIZE, CAP=scoring.soft_cap,
        M=tile.m, N=tile.n, K=tile.k, SPLITS=tile.splits, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return parts


@triton.jit
def _splits_for(decodes: tl.tensor, budget: tl.tensor, most: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(budget // tl.maximum(decodes, 1), 1), most)


@triton.jit
def _store_part(
    parts_ptr: tl.tensor, index: tl.tensor, live: tl.tensor, total: tl.tensor, top: tl.tensor, mass: tl.tensor,
    column: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    """A part is K sums, the top score, the mass, and padding. Programs that share its columns agree on the rest."""
    part = parts_ptr + index * (K + 4)
    tl.store(part[:, None] + column, total, live[:, None])
    tl.store(part + K, top, live)
    tl.store(part + K + 1, mass, live)


@triton.jit
def _load_parts(
    parts_ptr: tl.tensor, index: tl.tensor, live: tl.tensor, column: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    part = parts_ptr + index * (K + 4)
    total = tl.load(part[:, None] + column[None, :], live[:, None], 0.0)
    return total, tl.load(part + K, live, -float("inf")), tl.load(part + K + 1, live, 0.0)


@triton.jit(do_not_specialize=["decodes", "budget", "splits"])
def _decode_kernel(
    q_ptr: tl.tensor, keys_ptr: tl.tensor, values_ptr: tl.tensor, sinks_ptr: tl.tensor,
    out_ptr: tl.tensor, parts_ptr: tl.tensor,
    lengths_ptr: tl.tensor, shared_ptr: tl.tensor, page_starts_ptr: tl.tensor, pages_ptr: tl.tensor,
    counts_ptr: tl.tensor, slots_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    query_norm_ptr: tl.tensor, key_norm_ptr: tl.tensor, eps: tl.tensor, offset: tl.tensor,
    decodes: tl.tensor, budget: tl.tensor, splits: tl.tensor, scale: tl.tensor,
    Q_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    WINDOW: tl.constexpr, CAP: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    VALUES: tl.constexpr, NORM_VALUES: tl.constexpr, WIDTH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """It reads the step's inputs before the wait: they were copied before the pass began."""
    let_next_start(OVERLAP)
    STRIDE: tl.constexpr = KV_HEADS * DIM
    if counts_ptr is not None:
        decodes = tl.load(counts_ptr)
        splits = _splits_for(decodes, budget, splits)
    if tl.program_id(1) >= decodes * splits:
        wait(OVERLAP)  # Only so does the next kernel's wait cover the earlier ones.
        return
    kv_head = tl.program_id(0)
    sequence, split = tl.program_id(1) % decodes, tl.program_id(1) // decodes
    length = tl.load(lengths_ptr + sequence) - (WIDTH - 1)  # up to its first row
    pages_ptr += tl.load(page_starts_ptr + sequence)
    keys_ptr += kv_head * DIM
    values_ptr += kv_head * DIM
    oldest, base = 0, 0
    if WINDOW is not None:
        oldest = tl.maximum(length - WINDOW, 0)
        base = oldest // N * N
    if shared_ptr is not None:
        base = tl.load(shared_ptr + sequence)
    share = tl.cdiv(length - base, splits * N) * N  # Only the last tile of all may be ragged.
    low = base + split * share
    high = tl.minimum(low + share, length)
    if WIDTH > 1:  # The last part takes the drafts too, so that each row sees a key of every part.
        high = tl.where((low < length) & (high == length), length + WIDTH - 1, high)
    if slots_ptr is not None:
        slot = tl.load(slots_ptr + sequence).to(tl.int64)
    if OVERLAP:
        if low < high:
            key = tl.minimum(low + tl.arange(0, _PREFETCHED), high - 1)
            offsets = (tl.load(pages_ptr + key // PAGE) * PAGE + key % PAGE).to(tl.int64) * STRIDE
            offsets = offsets[:, None] + tl.minimum(tl.arange(0, max(K // 64, 1)) * 64, DIM - 1)[None, :]
            prefetch(keys_ptr + offsets)
            prefetch(values_ptr + offsets)
    wait(OVERLAP)

    member, column = tl.arange(0, M), tl.arange(0, K)[None, :]
    if WIDTH > 1:
        member += tl.program_id(2) * M
        row, head = tl.minimum(member // GROUP, WIDTH - 1), kv_head * GROUP + member % GROUP
    else:
        row, head = tl.zeros((M,), tl.int32), kv_head * GROUP + tl.minimum(member, GROUP - 1)
    live = member < GROUP * WIDTH
    inside = live[:, None] & (column < DIM)
    q_ptr += sequence.to(tl.int64) * WIDTH * Q_STRIDE
    q = tl.load(q_ptr + (row * Q_STRIDE + head * DIM)[:, None] + column, inside, 0.0)
    if slots_ptr is not None:
        cos, sin = load_angles(cos_ptr, sin_ptr, sequence, PAIRS, K)
        key_row = tl.load(q_ptr + (KV_HEADS * GROUP + kv_head) * DIM + column, column < DIM, 0.0)
        value_row = tl.load(q_ptr + (VALUES + kv_head) * DIM + column, column < DIM, 0.0)
        q = turn(q, cos, sin, query_norm_ptr, eps, offset, column, column < DIM, DIM, INTERLEAVED).to(q.dtype)
        if (low < length) & (high == length):  # This program alone reads the new position, so it also writes it.
            turned = turn(key_row, cos, sin, key_norm_ptr, eps, offset, column, column < DIM, DIM, INTERLEAVED)
            tl.store(keys_ptr + slot * STRIDE + column, turned, column < DIM)
            new_value = normalized(value_row, eps, DIM) if NORM_VALUES else value_row
            tl.store(values_ptr + slot * STRIDE + column, new_value, column < DIM)
            tl.debug_barrier()

    total, top, mass = start_softmax(sinks_ptr, head, split == 0, K)
    position = length - 1 + row
    total, top, mass = accumulate(
        total, top, mass, q, position, keys_ptr, values_ptr, pages_ptr, oldest, low, high, scale,
        STRIDE, DIM, PAGE, WINDOW, CAP, N, K, EDGE=True,
    )  # fmt: skip
    output = (sequence.to(tl.int64) * WIDTH + row) * KV_HEADS * GROUP + head
    if parts_ptr is None or (counts_ptr is not None and splits == 1):
        tl.store(out_ptr + output[:, None] * DIM + column, total / mass[:, None], inside)
    else:
        _store_part(parts_ptr, output * splits + split, live, total, top, mass, column, K)


@triton.jit(do_not_specialize=["rows"])
def _prefix_kernel(
    q_ptr: tl.tensor, keys_ptr: tl.tensor, values_ptr: tl.tensor, parts_ptr: tl.tensor,
    shared_ptr: tl.tensor, holder_ptr: tl.tensor, page_starts_ptr: tl.tensor, pages_ptr: tl.tensor,
    rows: tl.tensor, scale: tl.tensor,
    Q_STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
    CAP: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    kv_head, split = tl.program_id(1) // SPLITS, tl.program_id(2)
    value_column = tl.program_id(1) % SPLITS * (K // SPLITS) + tl.arange(0, K // SPLITS)[None, :]
    packed = tl.program_id(0) * M + tl.arange(0, M)
    row, head = (packed // GROUP).to(tl.int64), kv_head * GROUP + packed % GROUP
    live = tl.load(shared_ptr + row, row < rows, 0) > 0
    if tl.max(live.to(tl.int32)) == 0:
        return
    holder = tl.load(holder_ptr)
    length = tl.load(shared_ptr + holder)
    pages_ptr += tl.load(page_starts_ptr + holder)
    column = tl.arange(0, K)[None, :]
    q = tl.load(q_ptr + (row * Q_STRIDE + head * DIM)[:, None] + column, live[:, None] & (column < DIM), 0.0)
    share = tl.cdiv(length, _SHARED_SPLITS * N) * N
    low = split * share
    total, top, mass = start_softmax(None, head, False, K // SPLITS)
    total, top, mass = accumulate(
        total, top, mass, q, None, keys_ptr + kv_head * DIM, values_ptr + kv_head * DIM, pages_ptr,
        0, low, tl.minimum(low + share, length), scale, KV_HEADS * DIM, DIM, PAGE, None, CAP, N, K, EDGE=False,
        value_column=value_column,
    )  # fmt: skip
    part = (row * KV_HEADS * GROUP + head) * _SHARED_SPLITS + split
    _store_part(parts_ptr, part, live, total, top, mass, value_column, K)


@triton.jit(do_not_specialize=["budget", "splits"])
def _merge_kernel(
    parts_ptr: tl.tensor, shared_parts_ptr: tl.tensor, shared_ptr: tl.tensor, out_ptr: tl.tensor,
    counts_ptr: tl.tensor, budget: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    output = tl.program_id(0)
    if counts_ptr is not None:
        decodes = tl.load(counts_ptr)
        splits = _splits_for(decodes, budget, splits)
        if (splits == 1) | (output >= decodes * HEADS):
            return
    split, column = tl.arange(0, SPLITS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    totals, tops, masses = _load_parts(parts_ptr, output * splits + split, split < splits, column, K)
    top = tl.max(tops)
    decay = tl.exp2(tops - top)
    total, mass = tl.sum(totals * decay[:, None], 0), tl.sum(masses * decay)
    if shared_ptr is not None:
        piece = tl.arange(0, _SHARED_SPLITS)
        shares = piece < tl.where(tl.load(shared_ptr + output // HEADS) > 0, _SHARED_SPLITS, 0)
        others, other_tops, other_masses = _load_parts(
            shared_parts_ptr, output * _SHARED_SPLITS + piece, shares, column, K
        )
        highest = tl.maximum(top, tl.max(other_tops))
        own, other = tl.exp2(top - highest), tl.exp2(other_tops - highest)
        total = total * own + tl.sum(others * other[:, None], 0)
        mass = mass * own + tl.sum(other_masses * other)
    tl.store(out_ptr + output * DIM + column, total / mass, column < DIM)
