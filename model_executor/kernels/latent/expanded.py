"""Prompts' attention by way of each head's keys and values, which are made anew from the cache in every step.

They go to pages of their own, where the usual prompt attention reads them. Their room has one size for all lengths, so
that warm-up's peak includes it. Longer sequences are taken a few heads at a time. A prefix that prompts share is made
once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.core.batch import LayerCache, Sequences
from model_executor.core.cache_spec import PAGE_SIZE, pages_for
from model_executor.kernels.attention import paged_attention
from model_executor.kernels.backend import cdiv, let_next_start, tl, triton, wait
from model_executor.kernels.latent.operands import Expansion, expansion_tile, padded
from model_executor.kernels.latent.turning import turn_rows
from model_executor.kernels.launch import is_compiling, launch
from model_executor.kernels.online_softmax import Scoring, row_offsets
from model_executor.kernels.rope import Rotation
from model_executor.kernels.tiles import Tile

_ROOM = 32_768  # positions with all their heads, or in a larger step four for each row
_PASSES = (1, 2, 4, 8)  # at least; the heads of a pass must divide all
_TURNED_ROWS = 64


class Plan(NamedTuple):
    """For the step's sequences of several rows, as if there were no others."""

    sequences: Sequences
    page_starts: Tensor
    pages: Tensor  # in the room
    sources: Tensor  # the cache's page for each of the room's
    room: int  # in heads times positions
    heads: int  # of a pass


def plan_expansion(q: Tensor, expansion: Expansion, cache: LayerCache, sequences: Sequences) -> Plan | None:
    """None where expanding would take more operations or room, or where the host does not know the lengths.

    It does not in a graph, nor in a step that verifies drafts.
    """
    assert cache.page_starts is not None and cache.pages is not None
    (tokens, heads, dim), decodes = q.shape, sequences.decodes
    host_lengths = sequences.host_lengths[decodes:]
    if decodes is None or sequences.width > 1 or not host_lengths or expansion.value_dim > dim:
        return None
    repeated = sum(sequences.host_shared) - max(sequences.host_shared, default=0)
    rows, positions = tokens - decodes, sum(host_lengths)
    scores = rows / len(host_lengths) * (positions - rows / 2)  # if the prompts have as many rows each
    saved = scores * (2 * expansion.rank - expansion.key_dim - dim)
    if (positions - repeated - rows) * expansion.weight[0].numel() > max(saved, 0):
        return None
    entries = sum(map(pages_for, host_lengths))
    pages, room = entries - repeated // PAGE_SIZE, max(_ROOM, 4 * tokens) * heads
    fitting = [size for size in _pass_sizes(heads) if size * pages * PAGE_SIZE <= room]
    if not fitting:
        return None

    lengths = sequences.lengths[decodes:].clone()  # A slice may be unaligned, for which kernels would be compiled anew.
    counts = (lengths + (PAGE_SIZE - 1)) // PAGE_SIZE
    page_starts, owners, places = _list_pages(counts, entries)
    sources = cache.pages[cache.page_starts[decodes:][owners] + places]
    if repeated:
        table = _with_one_prefix(sequences.host_shared, page_starts, owners, places)
        sources = sources.new_empty(pages).index_put_((table,), sources)  # Those that meet hold the same rows.
    else:
        table = torch.arange(entries, dtype=torch.int32, device=q.device)
    starts = sequences.starts[decodes:] - decodes
    prompts = Sequences(starts, lengths, sequences.counts, sequences.ticket, decodes=0)
    return Plan(prompts, page_starts, table, sources, room, fitting[0])


def _list_pages(counts: Tensor, entries: int) -> tuple[Tensor, Tensor, Tensor]:
    """Of page tables that lie end to end: where each starts, and each entry's table and its place in that."""
    ends = counts.cumsum(0, dtype=torch.int32)
    starts, entry = ends - counts, torch.arange(entries, dtype=torch.int32, device=counts.device)
    owners = torch.searchsorted(ends, entry, right=True)
    return starts, owners, entry - starts[owners]


def _with_one_prefix(shared: Sequence[int], page_starts: Tensor, owners: Tensor, places: Tensor) -> Tensor:
    """Each entry's page in the room, where only the first of the prompts that share a prefix has pages for it."""
    holder = next(index for index, length in enumerate(shared) if length)
    prefix_pages = torch.tensor(shared, device="cpu") // PAGE_SIZE
    is_repeat = places < prefix_pages.to(places.device, non_blocking=True)[owners]
    is_repeat &= owners != holder
    own_pages = (~is_repeat).cumsum(0, dtype=torch.int32) - 1
    return torch.where(is_repeat, page_starts[holder] + places, own_pages)


def _pass_sizes(heads: int) -> list[int]:
    divisors = [size for size in range(heads, 0, -1) if heads % size == 0]
    return sorted({next((size for size in divisors if size * n <= heads), 1) for n in _PASSES}, reverse=True)


def attend_expanded(
    q: Tensor, rotation: Rotation, expansion: Expansion, latents: Tensor, plan: Plan, scale: float
) -> Tensor:
    """As `latent_attention`, for the rows of the plan's sequences."""
    rows, heads, dim = q.shape
    launch(
        _turn_kernel, (cdiv(rows * heads, _TURNED_ROWS),), q, rotation.cos, rotation.sin, rows * heads,
        HEADS=heads, DIM=dim, PAIRS=rotation.cos.shape[1], INTERLEAVED=rotation.interleaved,
        BLOCK=padded(dim - expansion.key_dim), M=_TURNED_ROWS,
    )  # fmt: skip
    room = q.new_empty(2, plan.room * dim)

    def attend(first: int, count: int) -> Tensor:
        some = slice(first, first + count)
        keys, values = expand(latents, plan.sources, expansion._replace(weight=expansion.weight[some]), room)
        cache = LayerCache((keys, values), plan.pages, plan.page_starts, plan.pages)
        return paged_attention.triton(q[:, some], cache, plan.sequences, Scoring(scale))[..., : expansion.value_dim]

    if is_compiling():  # Warm-up has no sequence so long that it takes several passes.
        for count in _pass_sizes(heads):
            attend(0, count)
    if plan.heads == heads:
        return attend(0, heads)
    out = q.new_empty(rows, heads, expansion.value_dim)
    for first in range(0, heads, plan.heads):
        out[:, first : first + plan.heads] = attend(first, plan.heads)
    return out


def expand(latents: Tensor, pages: Tensor, expansion: Expansion, room: Tensor, tile: Tile | None = None) -> Tensor:
    """The keys and values of these pages, [2, positions, heads, dim], in the two rows of `room`.

    Values are padded to the keys' size with whatever was there.
    """
    heads, columns, rank = expansion.weight.shape
    positions, rotary = len(pages) * PAGE_SIZE, latents.shape[1] - rank
    out = room[:, : positions * heads * (expansion.key_dim + rotary)].view(2, positions, heads, -1)
    tile = tile or expansion_tile(room.itemsize, rank)
    programs = cdiv(positions, tile.m) * (cdiv(heads * columns, tile.n) + 1)
    launch(
        _expand_kernel, (programs,), latents, pages, expansion.weight, *out, positions,
        HEADS=heads, RANK=rank, ROTARY=rotary, KEY_DIM=expansion.key_dim, VALUE_DIM=expansion.value_dim, PAGE=PAGE_SIZE,
        ROTARY_BLOCK=padded(rotary), M=tile.m, N=tile.n, K=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["count"])
def _turn_kernel(
    q_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor, count: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr, M: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    query = (tl.program_id(0) * M + tl.arange(0, M))[:, None]
    rotary_ptrs = q_ptr + query.to(tl.int64) * DIM + (DIM - 2 * PAIRS)
    turn_rows(rotary_ptrs, rotary_ptrs, query // HEADS, query < count, cos_ptr, sin_ptr, PAIRS, INTERLEAVED, BLOCK)


@triton.jit(do_not_specialize=["positions"])
def _expand_kernel(
    latents_ptr: tl.tensor, pages_ptr: tl.tensor, weight_ptr: tl.tensor, keys_ptr: tl.tensor, values_ptr: tl.tensor,
    positions: tl.tensor, HEADS: tl.constexpr, RANK: tl.constexpr, ROTARY: tl.constexpr,
    KEY_DIM: tl.constexpr, VALUE_DIM: tl.constexpr, PAGE: tl.constexpr, ROTARY_BLOCK: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile of positions has a program for each tile of the weight's rows, and one that copies the rotary keys."""
    let_next_start(OVERLAP)
    wait(OVERLAP)
    DIM: tl.constexpr = KEY_DIM + ROTARY
    OUTPUTS: tl.constexpr = HEADS * (KEY_DIM + VALUE_DIM)
    TILES: tl.constexpr = (OUTPUTS + N - 1) // N + 1
    position, first = tl.program_id(0) // TILES * M + tl.arange(0, M), tl.program_id(0) % TILES * N
    live = position < positions
    page = tl.load(pages_ptr + position // PAGE, live, 0)
    latent_ptrs = latents_ptr + row_offsets(page, position, PAGE, RANK + ROTARY)[:, None]
    target = position.to(tl.int64)[:, None] * (HEADS * DIM)
    if first >= OUTPUTS:
        rotary = tl.arange(0, ROTARY_BLOCK)[None, :]
        key = tl.load(latent_ptrs + RANK + rotary, rotary < ROTARY, 0.0).to(keys_ptr.dtype.element_ty)
        for index in range(HEADS):
            tl.store(keys_ptr + target + index * DIM + KEY_DIM + rotary, key, live[:, None] & (rotary < ROTARY))
        return

    output = first + tl.arange(0, N)
    weight_ptrs = weight_ptr + tl.minimum(output, OUTPUTS - 1)[:, None] * RANK
    product = tl.zeros((M, N), tl.float32)
    for start in range(0, RANK, K):
        depth = start + tl.arange(0, K)[None, :]
        weight = tl.load(weight_ptrs + depth, depth < RANK, 0.0)
        latent = tl.load(latent_ptrs + depth, depth < RANK, 0.0).to(weight.dtype)
        product = tl.dot(latent, weight.T, product, input_precision="ieee")
    head, column = output[None, :] // (KEY_DIM + VALUE_DIM), output[None, :] % (KEY_DIM + VALUE_DIM)
    inside = live[:, None] & (output[None, :] < OUTPUTS)
    target += head * DIM + column
    product = product.to(keys_ptr.dtype.element_ty)
    tl.store(keys_ptr + target, product, inside & (column < KEY_DIM))
    tl.store(values_ptr + target - KEY_DIM, product, inside & (column >= KEY_DIM))
