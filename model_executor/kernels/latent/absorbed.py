"""Attention to the cache's rows themselves. A program reads each row once, as the key and the value of all its heads.

With few queries, each sequence is split along its rows, and the parts are merged. A prefix that many decoding
sequences share gives further parts, for which their queries are packed together.
"""

from __future__ import annotations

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
from model_executor.kernels.latent.by_head import multiply_heads
from model_executor.kernels.latent.operands import Expansion, latent_prefix_tile, latent_tile, padded
from model_executor.kernels.launch import launch
from model_executor.kernels.online_softmax import LOG2_E, row_offsets
from model_executor.kernels.prompt_tiles import count_tiles, find_tile
from model_executor.kernels.rope import Rotation
from model_executor.kernels.tiles import Tile

_FEW_PARTS, _MAX_PARTS = 16, 128
_MANY_QUERIES = 64
_STEP = constant(SHARED_STEP)  # A split has a multiple of so many positions, and so whole tiles.


def attend_absorbed(
    q: Tensor, rotation: Rotation, expansion: Expansion, cache: LayerCache, sequences: Sequences, scale: float
) -> Tensor:
    """As `latent_attention`, for all rows of the step, or only those of its one-row sequences."""
    queries = multiply_heads(q, expansion.keys, rotation)
    mixed = mix_latents(queries, expansion.rank, cache, sequences, scale)
    return multiply_heads(mixed, expansion.values.mT)


def mix_latents(
    queries: Tensor, rank: int, cache: LayerCache, sequences: Sequences, scale: float,
    tile: Tile | None = None, prefix_tile: Tile | None = None, waves: float = 1,
) -> Tensor:  # fmt: skip
    """[rows, heads, rank + rotary] -> each one's weighted mean of the latents, [rows, heads, rank].

    The splits follow from the step's shape alone, so a CUDA graph is right for any lengths.
    They make about `waves` programs for each processor.
    """
    rows, heads, width = queries.shape
    card, fp8 = card_of(queries.device), cache.tensors[0].itemsize == 1
    each = sequences.width if sequences.decodes == rows or sequences.width > 1 else None  # rows, where all have as many
    tile = tile or latent_tile(card, queries.itemsize, rank, each * heads if each else _MANY_QUERIES, fp8)
    if each:
        tiles = rows // each * cdiv(each * heads, tile.m)
        splits = _splits(waves * card.processors, tiles, _MAX_PARTS if sequences.shared is None else _FEW_PARTS)
    else:  # Its tiles differ in length, and more of them even that out.
        tiles = count_tiles(rows * heads, sequences.lengths.shape[0], tile.m)
        splits = _splits(4 * waves * card.processors, cdiv(rows * heads, tile.m), _FEW_PARTS)
    prefix_tile = prefix_tile or latent_prefix_tile(card, queries.itemsize, rank, _MANY_QUERIES, fp8)
    prefix_tiles = cdiv(rows * heads, prefix_tile.m)
    prefix_splits = 0 if sequences.shared is None else _splits(card.processors, prefix_tiles, _MAX_PARTS - splits)

    count = splits + prefix_splits
    out = queries.new_empty(rows, heads, rank)
    parts = queries.new_empty(rows * heads * count if count > 1 else 1, tile.k + 4, dtype=torch.float32)
    operands = queries, cache.tensors[0], cache.page_starts, cache.pages, parts, scale * LOG2_E.value
    sizes = {"HEADS": heads, "RANK": rank, "WIDTH": width, "PAGE": PAGE_SIZE, "ROTARY_BLOCK": padded(width - rank)}
    shared_lengths = None if sequences.shared is None else sequences.shared.lengths
    layout = sequences.starts, sequences.lengths, None if each else sequences.counts, shared_lengths
    if sequences.shared is not None:
        launch(
            _latent_prefix_kernel, (prefix_tiles, prefix_splits), *operands, *sequences.shared, rows, splits,
            **sizes, **_constants(prefix_tile),
        )  # fmt: skip
    launch(_latent_kernel, (tiles, splits), *operands, out, *layout, count, ROWS=each, **sizes, **_constants(tile))
    if count > 1:
        block = _FEW_PARTS if count <= _FEW_PARTS else _MAX_PARTS
        if sequences.shared is not None:  # Warm-up runs each such shape, so they may all differ.
            block = power_of_two(count)
        columns = min(tile.k, 8192 // block)
        launch(
            _latent_merge_kernel, (rows * heads, tile.k // columns), parts, out, *layout, splits, prefix_splits,
            ROWS=each, HEADS=heads, RANK=rank, K=tile.k, PARTS=block, COLUMNS=columns,
        )  # fmt: skip
    return out


def _splits(programs: float, tiles: int, most: int) -> int:
    return min(max(int(programs // tiles), 1), most)


def _constants(tile: Tile) -> dict[str, int]:
    assert SHARED_STEP % tile.n == 0
    return {"M": tile.m, "N": tile.n, "K": tile.k, "num_warps": tile.warps, "num_stages": tile.stages}


@triton.jit
def _share(positions: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Of each split. Those that it leaves nothing write no part."""
    return tl.maximum(tl.cdiv(positions, splits * _STEP), 1) * _STEP


@triton.jit
def _mix(
    query_ptrs: tl.tensor, live: tl.tensor, position: tl.tensor, rows_ptr: tl.tensor, pages_ptr: tl.tensor,
    low: tl.tensor, high: tl.tensor, scale: tl.tensor,
    RANK: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, ROTARY_BLOCK: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Online softmax over the positions [low, high): the mean latents [queries, K], and the log2 of their masses.

    The cache's rows are the left operand, which on Hopper has at least 64 rows. The right one may be as few as 16.
    """
    column, rotary = tl.arange(0, K)[None, :], RANK + tl.arange(0, ROTARY_BLOCK)[None, :]
    q = tl.load(query_ptrs[:, None] + column, live[:, None] & (column < RANK), 0.0)
    rotary_q = tl.load(query_ptrs[:, None] + rotary, live[:, None] & (rotary < WIDTH), 0.0)
    total = tl.zeros((K, live.shape[0]), tl.float32)
    top = tl.full(live.shape, -1e30, tl.float32)  # Finite, because a prompt's row may see nothing of a split.
    mass = tl.full(live.shape, 1.0, tl.float32)
    for first in range(low, high, N):
        key = first + tl.arange(0, N)
        page = tl.load(pages_ptr + key // PAGE, key < high, 0)
        row_ptrs = rows_ptr + row_offsets(page, key, PAGE, WIDTH)[:, None]
        written = (key < high)[:, None]  # Slots past the end may hold another request's NaN.
        latent = tl.load(row_ptrs + column, written & (column < RANK), 0.0).to(q.dtype)
        rotary_key = tl.load(row_ptrs + rotary, written & (rotary < WIDTH), 0.0).to(q.dtype)
        score = tl.dot(latent, q.T, tl.dot(rotary_key, rotary_q.T, input_precision="ieee"), input_precision="ieee")
        score = tl.where(key[:, None] <= position[None, :], score * scale, -float("inf"))
        new_top = tl.maximum(top, tl.max(score, 0))
        weight, decay = tl.exp2(score - new_top[None, :]), tl.exp2(top - new_top)
        top, mass = new_top, mass * decay + tl.sum(weight, 0)
        total = tl.dot(latent.T, weight.to(q.dtype), total * decay[None, :], input_precision="ieee")
    return (total * (1 / mass)[None, :]).T, top + tl.log2(mass)


@triton.jit
def _store_part(parts_ptr: tl.tensor, index: tl.tensor, live: tl.tensor, mean: tl.tensor, mass: tl.tensor) -> None:
    """A part is K means, the log2 of their mass, and padding."""
    K: tl.constexpr = mean.shape[1]
    part = parts_ptr + index * (K + 4)
    tl.store(part[:, None] + tl.arange(0, K)[None, :], mean, live[:, None])
    tl.store(part + K, mass, live)


@triton.jit(do_not_specialize=["parts"])
def _latent_kernel(
    queries_ptr: tl.tensor, rows_ptr: tl.tensor, page_starts_ptr: tl.tensor, pages_ptr: tl.tensor,
    parts_ptr: tl.tensor, scale: tl.tensor, out_ptr: tl.tensor,
    starts_ptr: tl.tensor, lengths_ptr: tl.tensor, counts_ptr: tl.tensor, shared_ptr: tl.tensor, parts: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, ROTARY_BLOCK: tl.constexpr,
    ROWS: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Without `counts`, every sequence has ROWS rows. The step's inputs were written before the pass began."""
    let_next_start(OVERLAP)
    tile, split = tl.num_programs(0) - 1 - tl.program_id(0), tl.program_id(1)  # Late tiles see most and go first.
    if counts_ptr is None:
        TILES: tl.constexpr = (ROWS * HEADS + M - 1) // M
        sequence, start, rows, first = tile // TILES, tile // TILES * ROWS, ROWS, tile % TILES * M
    else:
        count = tl.load(counts_ptr + 1)
        sequence, start, rows, first = find_tile(tile, starts_ptr, 0 * count, count, HEADS, M)
        rows = tl.where(sequence < count, rows, 0)
    length, base = tl.load(lengths_ptr + sequence), 0
    if shared_ptr is not None:
        base = tl.load(shared_ptr + sequence)
    share = _share(length - base, tl.num_programs(1))
    low = base + split * share
    if (first >= rows * HEADS) | (low >= length):
        if tile + split == 0:  # One program at least must wait, for the next kernel's wait to cover the earlier ones.
            wait(OVERLAP)
        return
    packed = first + tl.arange(0, M)
    live, position = packed < rows * HEADS, length - rows + tl.minimum(packed // HEADS, rows - 1)
    high = tl.minimum(low + share, tl.minimum(length - rows + (first + M - 1) // HEADS + 1, length))
    pages_ptr += tl.load(page_starts_ptr + sequence)
    if OVERLAP:
        key = tl.minimum(low + tl.arange(0, _STEP), length - 1)
        row_ptrs = rows_ptr + row_offsets(tl.load(pages_ptr + key // PAGE), key, PAGE, WIDTH)[:, None]
        prefetch(row_ptrs + tl.minimum(tl.arange(0, max(K // 32, 1)) * 64, WIDTH - 1)[None, :])
    wait(OVERLAP)

    query = start.to(tl.int64) * HEADS + packed
    mean, mass = _mix(
        queries_ptr + query * WIDTH, live, position, rows_ptr, pages_ptr, low, high, scale,
        RANK, WIDTH, PAGE, ROTARY_BLOCK, N, K,
    )  # fmt: skip
    if parts == 1:
        column = tl.arange(0, K)[None, :]
        tl.store(out_ptr + query[:, None] * RANK + column, mean, live[:, None] & (column < RANK))
    else:
        _store_part(parts_ptr, query * parts + split, live, mean, mass)


@triton.jit(do_not_specialize=["rows", "own_splits"])
def _latent_prefix_kernel(
    queries_ptr: tl.tensor, rows_ptr: tl.tensor, page_starts_ptr: tl.tensor, pages_ptr: tl.tensor,
    parts_ptr: tl.tensor, scale: tl.tensor, shared_ptr: tl.tensor, holder_ptr: tl.tensor,
    rows: tl.tensor, own_splits: tl.tensor,
    HEADS: tl.constexpr, RANK: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, ROTARY_BLOCK: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Its parts follow each query's own."""
    let_next_start(OVERLAP)
    query = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)
    split, splits = tl.program_id(1), tl.num_programs(1)
    live = tl.load(shared_ptr + query // HEADS, query < rows * HEADS, 0) > 0
    holder = tl.load(holder_ptr)
    length = tl.load(shared_ptr + holder)
    pages_ptr += tl.load(page_starts_ptr + holder)
    share = _share(length, splits)
    low = split * share
    wait(OVERLAP)
    if (tl.max(live.to(tl.int32)) == 0) | (low >= length):
        return
    mean, mass = _mix(
        queries_ptr + query * WIDTH, live, tl.zeros((M,), tl.int32) + length, rows_ptr, pages_ptr,
        low, tl.minimum(low + share, length), scale, RANK, WIDTH, PAGE, ROTARY_BLOCK, N, K,
    )  # fmt: skip
    _store_part(parts_ptr, query * (own_splits + splits) + own_splits + split, live, mean, mass)


@triton.jit(do_not_specialize=["splits", "prefix_splits"])
def _latent_merge_kernel(
    parts_ptr: tl.tensor, out_ptr: tl.tensor,
    starts_ptr: tl.tensor, lengths_ptr: tl.tensor, counts_ptr: tl.tensor, shared_ptr: tl.tensor,
    splits: tl.tensor, prefix_splits: tl.tensor,
    ROWS: tl.constexpr, HEADS: tl.constexpr, RANK: tl.constexpr, K: tl.constexpr, PARTS: tl.constexpr,
    COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    query = tl.program_id(0)
    if counts_ptr is None:
        sequence = query // (ROWS * HEADS)
    else:
        sequence, above = 0 * query, tl.load(counts_ptr + 1)
        if query // HEADS >= tl.load(starts_ptr + above):  # The row only pads the step.
            wait(OVERLAP)
            return
        while above - sequence > 1:
            middle = (sequence + above) // 2
            reached = tl.load(starts_ptr + middle) <= query // HEADS
            sequence, above = tl.where(reached, middle, sequence), tl.where(reached, above, middle)
    index, own = tl.arange(0, PARTS), tl.load(lengths_ptr + sequence)
    written = index < 0
    if shared_ptr is not None:
        base = tl.load(shared_ptr + sequence)
        own -= base
        written = (index >= splits) & ((index - splits) * _share(base, prefix_splits) < base)
    written |= index * _share(own, splits) < own
    wait(OVERLAP)

    column = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    part = parts_ptr + (query.to(tl.int64) * (splits + prefix_splits) + index) * (K + 4)
    means = tl.load(part[:, None] + column[None, :], written[:, None], 0.0)
    masses = tl.load(part + K, written, -float("inf"))
    weight = tl.exp2(masses - tl.max(masses))
    mean = tl.sum(means * weight[:, None], 0) / tl.sum(weight)
    tl.store(out_ptr + query.to(tl.int64) * RANK + column, mean, column < RANK)
