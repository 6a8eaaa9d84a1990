"""Reads a prefix that many decoding sequences share once, with all their queries. It leaves further parts to merge."""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.core.batch import SHARED_STEP, LayerCache, Sequences
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.kernels.attention_parts import PADDING, SHARED_SPLITS, store_part
from model_executor.kernels.backend import card_of, cdiv, let_next_start, tl, triton, wait
from model_executor.kernels.launch import launch
from model_executor.kernels.online_softmax import LOG2_E, Scoring, accumulate, start_softmax
from model_executor.kernels.tiles import shared_prefix_tile


def attend_to_prefix(q: Tensor, cache: LayerCache, sequences: Sequences, scoring: Scoring) -> Tensor:
    """Parts [rows, heads, splits, ...], of which only those of the sequences that share the prefix are written."""
    assert sequences.shared is not None
    rows, heads, head_dim = q.shape
    keys, values = cache.tensors
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    tile = shared_prefix_tile(card_of(q.device), q.itemsize, head_dim)
    assert SHARED_STEP % tile.n == 0
    parts = q.new_empty(rows, heads, SHARED_SPLITS.value, tile.k + PADDING.value, dtype=torch.float32)
    grid = cdiv(rows * group, tile.m), kv_heads * tile.splits, SHARED_SPLITS.value
    launch(
        _prefix_kernel, grid, q, keys, values, parts,
        *sequences.shared, cache.page_starts, cache.pages, rows, scoring.scale * LOG2_E.value,
        Q_STRIDE=q.stride(0), KV_HEADS=kv_heads, GROUP=group, DIM=head_dim, PAGE=PAGE_SIZE, CAP=scoring.soft_cap,
        M=tile.m, N=tile.n, K=tile.k, SPLITS=tile.splits, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return parts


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
    share = tl.cdiv(length, SHARED_SPLITS * N) * N
    low = split * share
    total, top, mass = start_softmax(None, head, K // SPLITS)
    total, top, mass = accumulate(
        total, top, mass, q, None, keys_ptr + kv_head * DIM, values_ptr + kv_head * DIM, pages_ptr,
        0, low, tl.minimum(low + share, length), scale, KV_HEADS * DIM, DIM, PAGE, None, CAP, N, K, EDGE=False,
        value_column=value_column,
    )  # fmt: skip
    part = (row * KV_HEADS * GROUP + head) * SHARED_SPLITS + split
    store_part(parts_ptr, part, live, total, top, mass, value_column, K)
