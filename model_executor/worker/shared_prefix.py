"""Finds the prefix that a step gains most from reading only once."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from model_executor.core.batch import SHARED_STEP
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.core.request import CachedSequence, Chunk

MIN_LENGTH = 1024
MIN_SHARERS = 4
_MIN_SAVING = 32_768  # positions. Below that, the further launches cost what the reads did.


class Sharing(NamedTuple):
    length: int
    rows: list[int]


def find_sharing(chunks: Sequence[Chunk[CachedSequence]], kind: int) -> Sharing | None:
    """`kind` is a kind of pages without a window. Sequences that have a page in common agree on all before it."""
    probe = MIN_LENGTH // PAGE_SIZE - 1
    pages = [chunk.sequence.tables[kind][probe] for chunk in chunks if chunk.start >= MIN_LENGTH]
    if len(pages) - len(set(pages)) < MIN_SHARERS - 1:
        return None
    [(commonest, count)] = Counter(pages).most_common(1)
    if count < MIN_SHARERS:
        return None
    long_rows = [row for row, chunk in enumerate(chunks) if chunk.start >= MIN_LENGTH]
    rows = [row for row, page in zip(long_rows, pages, strict=True) if page == commonest]
    tables = [chunks[row].sequence.tables[kind] for row in rows]

    def parted(step: int) -> bool:
        last_page = (step + 1) * SHARED_STEP // PAGE_SIZE - 1
        return len({table[last_page] for table in tables}) > 1

    whole_steps = min(chunks[row].start for row in rows) // SHARED_STEP
    length = bisect_left(range(whole_steps), True, key=parted) * SHARED_STEP
    return Sharing(length, rows) if (count - 1) * length >= _MIN_SAVING else None
