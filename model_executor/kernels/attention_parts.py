"""How decoding attention splits a sequence's keys among programs, and merges the parts that those leave."""

from __future__ import annotations

from model_executor.kernels.backend import constant, let_next_start, tl, triton, wait

SHARED_SPLITS = constant(16)  # of a prefix that sequences share
PADDING = constant(4)  # A part is its sums, the top score, the mass, and two unused values.


@triton.jit
def count_splits(
    counts_ptr: tl.tensor, decodes: tl.tensor, budget: tl.tensor, splits: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sequences, and the programs of each. Where the device counts them, the given `splits` are a limit."""
    if counts_ptr is not None:
        decodes = tl.load(counts_ptr)
        splits = tl.minimum(tl.maximum(budget // tl.maximum(decodes, 1), 1), splits)
    return decodes, splits


@triton.jit
def share_out(
    length: tl.tensor, shared_ptr: tl.tensor, sequence: tl.tensor, splits: tl.tensor,
    WINDOW: tl.constexpr, STORES: tl.constexpr, N: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """For a query that sees `length` positions: the first part's first key, the keys of a part, and the last part.

    A kernel that STORES the query's own key takes that apart from the others, in a further part if there is room.
    """
    first = 0
    if WINDOW is not None:
        first = tl.maximum(length - WINDOW, 0)
    if shared_ptr is not None:
        first = tl.load(shared_ptr + sequence)
    cached = length - STORES - first
    share = tl.maximum(tl.cdiv(cached, splits * N), 1) * N
    return first, share, tl.minimum(tl.cdiv(cached, share) + STORES, splits) - 1


@triton.jit
def is_whole(last: tl.tensor, shared_ptr: tl.tensor) -> tl.tensor:
    """Whether a sequence has one part alone, whose program writes the output."""
    return (last == 0) & (shared_ptr is None)


@triton.jit
def store_part(
    parts_ptr: tl.tensor, index: tl.tensor, live: tl.tensor, total: tl.tensor, top: tl.tensor, mass: tl.tensor,
    column: tl.tensor, K: tl.constexpr,
) -> None:  # fmt: skip
    """Programs that share a part's columns agree on the rest."""
    part = parts_ptr + index * (K + PADDING)
    tl.store(part[:, None] + column, total, live[:, None])
    tl.store(part + K, top, live)
    tl.store(part + K + 1, mass, live)


@triton.jit
def _merged(
    parts_ptr: tl.tensor, index: tl.tensor, live: tl.tensor, column: tl.tensor, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The live parts as one: its sums at these columns, its top score and its mass."""
    part = parts_ptr + index * (K + PADDING)
    totals = tl.load(part[:, None] + column[None, :], live[:, None], 0.0)
    tops, masses = tl.load(part + K, live, -1e30), tl.load(part + K + 1, live, 0.0)
    top = tl.max(tops)
    decay = tl.exp2(tops - top)
    return tl.sum(totals * decay[:, None], 0), top, tl.sum(masses * decay)


@triton.jit(do_not_specialize=["decodes", "budget", "splits"])
def merge_kernel(
    parts_ptr: tl.tensor, shared_parts_ptr: tl.tensor, out_ptr: tl.tensor,
    lengths_ptr: tl.tensor, shared_ptr: tl.tensor, counts_ptr: tl.tensor,
    decodes: tl.tensor, budget: tl.tensor, splits: tl.tensor,
    HEADS: tl.constexpr, DIM: tl.constexpr, WIDTH: tl.constexpr, WINDOW: tl.constexpr, STORES: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, SPLITS: tl.constexpr, COLUMNS: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """It reads the step's inputs before the wait: they were copied before the pass began."""
    let_next_start(OVERLAP)
    output = tl.program_id(0)
    sequence = output // (WIDTH * HEADS)
    decodes, splits = count_splits(counts_ptr, decodes, budget, splits)
    length = tl.load(lengths_ptr + sequence) - (WIDTH - 1)
    first, _, last = share_out(length, shared_ptr, sequence, splits, WINDOW, STORES, N)
    if (sequence >= decodes) | is_whole(last, shared_ptr):
        if output == 0:  # One program at least must wait, for the next kernel's wait to cover the earlier ones.
            wait(OVERLAP)
        return
    split, column = tl.arange(0, SPLITS), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    wait(OVERLAP)

    total, top, mass = _merged(parts_ptr, output * splits + split, split <= last, column, K)
    if shared_ptr is not None:
        piece = tl.arange(0, SHARED_SPLITS)
        shares = piece < tl.where(first > 0, SHARED_SPLITS, 0)
        others, other_top, other_mass = _merged(shared_parts_ptr, output * SHARED_SPLITS + piece, shares, column, K)
        highest = tl.maximum(top, other_top)
        own, other = tl.exp2(top - highest), tl.exp2(other_top - highest)
        total, mass = total * own + others * other, mass * own + other_mass * other
    tl.store(out_ptr + output * DIM + column, total / mass, column < DIM)
