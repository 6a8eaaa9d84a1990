"""Causal attention of prompts' rows over the paged cache. Tiles are packed and numbered as in `kernels.attention`.

A head of 512 is taken in two parts. Each tile then comes twice, with all of the keys' columns and half of the values'.
"""

from __future__ import annotations

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma, warpgroup_mma_wait

from model_executor.core.batch import LayerCache, Sequences
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.kernels.backend import card_of, let_next_start, wait
from model_executor.kernels.hopper.rings import (
    REGISTERS,
    ROWS,
    THREADS,
    WORKERS,
    claim,
    copy_rows,
    field,
    full_once_copied,
    new_barriers,
    new_orders,
    new_ring,
    next_order,
    operand_layout,
    product_layout,
    release,
    row_layout,
    send_order,
    take,
)
from model_executor.kernels.hopper.tickets import hand_in, next_ticket
from model_executor.kernels.launch import launch
from model_executor.kernels.online_softmax import LOG2_E, Scoring
from model_executor.kernels.prompt_tiles import count_tiles, find_tile

_NO_SCORE = gl.constexpr(-1e30)  # Finite, because behind a window a row may see no key of its first block.


def attend_prompts(q: Tensor, cache: LayerCache, out: Tensor, sequences: Sequences, scoring: Scoring) -> None:
    """Fill the rows of `out` that belong to the sequences with more than one. Scores cannot be capped."""
    (tokens, heads, head_dim), (keys, values) = q.shape, cache.tensors
    kv_heads, count = keys.shape[1], sequences.lengths.shape[0]
    group, decodes = heads // kv_heads, sequences.decodes or 0
    counts = sequences.counts if sequences.decodes is None else None
    tiles = count_tiles((tokens - decodes) * group, count - decodes, WORKERS.value * ROWS.value)
    launch(
        _attention_kernel, (card_of(q.device).processors,), q, keys, values, scoring.sinks, out, sequences.ticket,
        sequences.starts, sequences.lengths, cache.page_starts, cache.pages, counts,
        decodes, count, tiles, scoring.scale * LOG2_E.value,
        Q_STRIDE=q.stride(0), KV_HEADS=kv_heads, GROUP=group, DIM=head_dim, PAGE=PAGE_SIZE, WINDOW=scoring.window,
    )  # fmt: skip


@gluon.jit(do_not_specialize=["decodes", "count", "tiles"])
def _attention_kernel(
    q_ptr: gl.tensor, keys_ptr: gl.tensor, values_ptr: gl.tensor, sinks_ptr: gl.tensor,
    out_ptr: gl.tensor, tickets_ptr: gl.tensor,
    starts_ptr: gl.tensor, lengths_ptr: gl.tensor, page_starts_ptr: gl.tensor, pages_ptr: gl.tensor,
    counts_ptr: gl.tensor, decodes: gl.tensor, count: gl.tensor, tiles: gl.tensor, scale: gl.tensor,
    Q_STRIDE: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, DIM: gl.constexpr, PAGE: gl.constexpr,
    WINDOW: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    PARTS: gl.constexpr = 1 if DIM <= 256 else 2
    N: gl.constexpr = 128 if DIM <= 128 else 64 // PARTS  # keys in a block
    STAGES: gl.constexpr = 2**16 // (N * DIM) if PARTS == 1 else 6
    TILES: gl.constexpr = 2 if DIM <= 128 else 1  # whose queries are held at a time
    dtype: gl.constexpr = q_ptr.dtype.element_ty
    queries = gl.allocate_shared_memory(dtype, [TILES * WORKERS * PARTS, ROWS, DIM // PARTS], operand_layout(2))
    blocks = gl.allocate_shared_memory(dtype, [STAGES, N, DIM // PARTS], operand_layout(2))  # keys, values, ...
    rings = new_orders(), new_ring(TILES, THREADS), queries, new_ring(STAGES, THREADS), blocks
    baton = new_barriers(WORKERS, 1)  # The workers use the tensor cores by turns.
    sources = q_ptr, keys_ptr, values_ptr, tickets_ptr, starts_ptr, lengths_ptr, page_starts_ptr, pages_ptr
    wait(OVERLAP)
    if counts_ptr is not None:
        decodes, count = gl.load(counts_ptr), gl.load(counts_ptr + 1)
        tiles = (gl.load(starts_ptr + count) - decodes) * GROUP // (WORKERS * ROWS) + count - decodes
    gl.warp_specialize([
        (_work, (rings, baton, sinks_ptr, out_ptr, scale, 0, KV_HEADS, GROUP, WINDOW, PARTS)),
        (_work, (rings, baton, sinks_ptr, out_ptr, scale, 1, KV_HEADS, GROUP, WINDOW, PARTS)),
        (_load, (rings, sources, decodes, count, tiles, Q_STRIDE, KV_HEADS, GROUP, PAGE, WINDOW, PARTS)),
    ], [4, 4], REGISTERS)  # fmt: skip
    let_next_start(OVERLAP)


@gluon.jit
def _load(
    rings: gl.tuple, sources: gl.tuple, decodes: gl.tensor, count: gl.tensor, tiles: gl.tensor,
    Q_STRIDE: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, PAGE: gl.constexpr, WINDOW: gl.constexpr,
    PARTS: gl.constexpr,
) -> None:  # fmt: skip
    orders, query_ring, queries, ring, blocks = rings
    q_ptr, keys_ptr, values_ptr, tickets_ptr, starts_ptr, lengths_ptr, page_starts_ptr, pages_ptr = sources
    N: gl.constexpr = blocks.shape[1]
    DIM: gl.constexpr = blocks.shape[2]  # of one part
    RUN: gl.constexpr = N * DIM // 8 // THREADS  # A thread copies from so many keys in a row, which share a page.
    query_layout: gl.constexpr = row_layout(1, DIM)
    layout: gl.constexpr = row_layout(RUN, DIM)
    runs: gl.constexpr = gl.BlockedLayout([1, RUN, 8], [256 // DIM, 1, DIM // 8], [4, 1, 1], [2, 1, 0])
    run = gl.arange(0, N // RUN, gl.SliceLayout(1, gl.SliceLayout(2, runs))) * RUN
    in_run = gl.arange(0, RUN, gl.SliceLayout(0, gl.SliceLayout(2, runs)))

    ticket, sent, turn = gl.program_id(0), 0, 0
    while ticket < tiles * KV_HEADS * PARTS:
        own, kv_head, tile = ticket % PARTS, ticket // PARTS % KV_HEADS, tiles - 1 - ticket // (KV_HEADS * PARTS)
        sequence, start, rows, first = find_tile(tile, starts_ptr, decodes, count, GROUP, WORKERS * ROWS)
        if first < rows * GROUP:
            length, pages = gl.load(lengths_ptr + sequence), pages_ptr + gl.load(page_starts_ptr + sequence)
            high = gl.minimum(length - rows + (first + WORKERS * ROWS - 1) // GROUP + 1, length)
            oldest, base = 0, 0
            if WINDOW is not None:
                oldest = gl.maximum(length - rows + first // GROUP + 1 - WINDOW, 0)
                base = oldest // PAGE * PAGE
            send_order(orders, sent, (gl.cdiv(high - base, N), start, rows, first, length - rows - base, kv_head, own))
            stage = claim(query_ring, sent)
            for worker in range(WORKERS):
                packed = first + worker * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, query_layout))
                head = kv_head * GROUP + packed % GROUP
                row = (start + packed // GROUP).to(gl.int64) * Q_STRIDE + head * (PARTS * DIM)
                pointers = q_ptr + row[:, None] + gl.arange(0, DIM, gl.SliceLayout(0, query_layout))[None, :]
                for part in range(PARTS):
                    target = queries.index((stage * WORKERS + worker) * PARTS + part)
                    copy_rows(target, pointers + part * DIM, (packed < rows * GROUP)[:, None])
            full_once_copied(query_ring, stage)
            for low in range(base, high, N):
                page = gl.load(pages + low // PAGE + run // PAGE, run < high - low, 0)
                slot = (page * PAGE + run % PAGE).to(gl.int64)[:, None] + in_run[None, :]
                slot = gl.convert_layout(gl.reshape(slot, [N]), gl.SliceLayout(1, layout), assert_trivial=True)
                column = kv_head * (PARTS * DIM) + gl.arange(0, DIM, gl.SliceLayout(0, layout))
                key = gl.arange(0, N, gl.SliceLayout(1, layout))[:, None]
                inside = key < high - low  # Slots past the end may hold another request's NaN.
                if WINDOW is not None:
                    inside &= key >= oldest - low  # So may those behind the window.
                for part in range(PARTS + 1):
                    source = (keys_ptr + part * DIM if part < PARTS else values_ptr + own * DIM) + column[None, :]
                    stage = claim(ring, turn + part)
                    copy_rows(blocks.index(stage), source + slot[:, None] * (KV_HEADS * PARTS * DIM), inside)
                    full_once_copied(ring, stage)
                turn += PARTS + 1
            sent += 1
        ticket = next_ticket(tickets_ptr)
    send_order(orders, sent, (0,))  # no blocks: the end
    hand_in(tickets_ptr, ticket, tiles * KV_HEADS * PARTS)


@gluon.jit
def _weights(
    score: gl.tensor, top: gl.tensor, seen: gl.tensor, scale: gl.tensor, WINDOW: gl.constexpr, EDGE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """One step of the online softmax. At an EDGE a row sees only keys of the block that come before `seen`."""
    if EDGE:
        key = gl.arange(0, score.shape[1], gl.SliceLayout(0, score.type.layout))[None, :]
        visible = key < seen[:, None]
        if WINDOW is not None:
            visible &= key >= seen[:, None] - WINDOW
        score = gl.where(visible, score, -float("inf"))
    top = gl.maximum(top, gl.max(score, 1) * scale)
    return gl.exp2(score * scale - top[:, None]), top


@gluon.jit
def _work(
    rings: gl.tuple, baton: gl.tuple, sinks_ptr: gl.tensor, out_ptr: gl.tensor, scale: gl.tensor,
    WORKER: gl.constexpr, KV_HEADS: gl.constexpr, GROUP: gl.constexpr, WINDOW: gl.constexpr, PARTS: gl.constexpr,
) -> None:  # fmt: skip
    orders, query_ring, queries, ring, blocks = rings
    N: gl.constexpr = blocks.shape[1]
    DIM: gl.constexpr = blocks.shape[2]
    TURNS: gl.constexpr = PARTS + 1  # of a block: each part of its keys, and then its values
    by_row: gl.constexpr = gl.SliceLayout(1, product_layout(N))
    by_output_row: gl.constexpr = gl.SliceLayout(1, product_layout(DIM))
    as_operand: gl.constexpr = gl.DotOperandLayout(0, product_layout(DIM), 2)
    layout: gl.constexpr = row_layout(1, DIM) if PARTS == 1 else product_layout(DIM)  # no room to change it
    nothing = gl.zeros([ROWS, N], gl.float32, product_layout(N))

    order, taken, turn, lap = next_order(orders, 0), 0, 0, 1 - WORKER
    while field(order, 0) > 0:
        count, start, rows, before = field(order, 0), field(order, 1), field(order, 2), field(order, 4)
        first = field(order, 3) + WORKER * ROWS
        seen = before + (first + gl.arange(0, ROWS, by_row)) // GROUP + 1
        plain = gl.maximum(gl.minimum((before + first // GROUP + 1) // N, count), 1)  # blocks that every row sees
        if WINDOW is not None:
            plain = 1
        query_stage, key_stage = take(query_ring, taken), take(ring, turn)
        q = queries.index((query_stage * WORKERS + WORKER) * PARTS)
        score = warpgroup_mma(q, blocks.index(key_stage).permute((1, 0)), nothing, use_acc=False)
        release(ring, key_stage)
        if PARTS == 2:
            rest, rest_stage = queries.index((query_stage * WORKERS + WORKER) * PARTS + 1), take(ring, turn + 1)
            score = warpgroup_mma(rest, blocks.index(rest_stage).permute((1, 0)), score)
            release(ring, rest_stage)
        weight, top = _weights(score, gl.full([ROWS], _NO_SCORE, gl.float32, by_row), seen, scale, WINDOW, True)
        mass, total = gl.sum(weight, 1), gl.zeros([ROWS, DIM], gl.float32, product_layout(DIM))
        weights = gl.convert_layout(weight.to(q.dtype), as_operand)
        for EDGE in gl.static_range(0 if WINDOW is None else 1, 2):
            # The softmax of one block runs while the tensor cores multiply the block before it with its values.
            for block in range(plain if EDGE else 1, count if EDGE else plain):
                key_stage, value_stage = take(ring, turn + TURNS * block), take(ring, turn + TURNS * block - 1)
                if PARTS == 2:
                    rest_stage = take(ring, turn + TURNS * block + 1)
                mbarrier.wait(baton.index(WORKER), lap)
                lap ^= 1
                keys = blocks.index(key_stage).permute((1, 0))
                scoring = warpgroup_mma(q, keys, nothing, use_acc=False, is_async=True)
                if PARTS == 2:
                    scoring = warpgroup_mma(rest, blocks.index(rest_stage).permute((1, 0)), scoring, is_async=True)
                adding = warpgroup_mma(weights, blocks.index(value_stage), total, is_async=True)
                mbarrier.arrive(baton.index(1 - WORKER))
                score = warpgroup_mma_wait(1, deps=[scoring])
                release(ring, key_stage)
                if PARTS == 2:
                    release(ring, rest_stage)
                weight, new_top = _weights(score, top, seen - block * N, scale, WINDOW, EDGE)
                decay = gl.exp2(top - new_top)
                top, mass = new_top, mass * decay + gl.sum(weight, 1)
                # This returns at once, but ends a basic block. Within one, ptxas moves the softmax behind the wait.
                take(ring, turn + TURNS * block - 1)
                total, weights, weight, mass = warpgroup_mma_wait(0, deps=[adding, weights, weight, mass])
                release(ring, value_stage)
                total *= gl.convert_layout(decay, by_output_row)[:, None]
                weights = gl.convert_layout(weight.to(q.dtype), as_operand)
        release(query_ring, query_stage)
        turn, taken = turn + TURNS * count, taken + 1
        value_stage = take(ring, turn - 1)
        total = warpgroup_mma(weights, blocks.index(value_stage), total)
        release(ring, value_stage)

        if sinks_ptr is not None:
            sink = gl.load(sinks_ptr + field(order, 5) * GROUP + (first + gl.arange(0, ROWS, by_row)) % GROUP)
            mass += gl.exp2(sink.to(gl.float32) * LOG2_E - top)
        out = gl.convert_layout((total * gl.convert_layout(1 / mass, by_output_row)[:, None]).to(q.dtype), layout)
        packed = first + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
        head = ((start + packed // GROUP).to(gl.int64) * KV_HEADS + field(order, 5)) * GROUP + packed % GROUP
        column = gl.arange(0, DIM, gl.SliceLayout(0, layout))
        part = head if PARTS == 1 else head * PARTS + field(order, 6)
        gl.store(out_ptr + part[:, None] * DIM + column[None, :], out, (packed < rows * GROUP)[:, None])
        order = next_order(orders, taken)
