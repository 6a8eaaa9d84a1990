"""The one owner of the cache: it gives sequences their pages and states, shares them, and takes them back.

A sequence has a table of units for each kind. A state's table has one entry, and a page behind a window is entry 0.
"""

from __future__ import annotations

import sys
from array import array
from collections import defaultdict
from collections.abc import Callable, Sequence

from model_executor.cache.layout import CacheLayout
from model_executor.cache.pool import LonePool, Pool
from model_executor.cache.slabs import SlabPool, Slabs
from model_executor.core.cache_spec import PAGE_SIZE, pages_for
from model_executor.core.errors import CacheFullError
from model_executor.core.request import CachedSequence, Chunk

#: Has the device copy a unit: (kind, source, target). Without a source, the target becomes zeros.
Copy = Callable[[int, int | None, int], None]


class CacheManager:
    def __init__(self, layout: CacheLayout, slabs: int, copy: Copy) -> None:
        self.layout, self.kinds = layout, layout.kinds
        self.copy = copy
        self.paged = [index for index, kind in enumerate(self.kinds) if kind.paged]
        self.windowed = [index for index, kind in enumerate(self.kinds) if kind.window is not None]
        self.states = [index for index, kind in enumerate(self.kinds) if not kind.paged]
        self._budget: Slabs | LonePool
        self.pools: list[Pool]
        if len(self.kinds) > 1:
            self._budget = Slabs(slabs, layout.slab_width)
            sizes = zip(self.kinds, layout.units_in_slab, strict=True)
            self.pools = [SlabPool(self._budget, kind.unit_bytes, size) for kind, size in sizes]
        else:
            self._budget = LonePool(slabs)
            self.pools = [self._budget] * len(self.kinds)

    @property
    def total(self) -> int:
        """In slabs, which are pages where all layers keep the same."""
        return self._budget.total

    @property
    def free(self) -> int:
        return self._budget.free

    def slabs_needed(self, counts: Sequence[int]) -> int:
        """For so many more units of each kind."""
        return sum([pool.slabs_needed(count) for pool, count in zip(self.pools, counts, strict=True)])

    def allocate(self, counts: Sequence[int], soon: Sequence[int] | None = None) -> list[list[int]] | None:
        """So many units of each kind, or none at all. Of a kind that takes none now, `soon` must fit afterwards."""
        needs = [pool.slabs_needed(count) for pool, count in zip(self.pools, soon or counts, strict=True)]
        reserved = sum(needs)
        if reserved > self.free:
            return None
        units = []
        for pool, count, need in zip(self.pools, counts, needs, strict=True):
            reserved -= need if count else 0
            units.append(pool.allocate(count, reserved))
        return units

    def open(self, sequence: CachedSequence) -> None:
        sequence.tables = [array("i") for _ in self.kinds]

    def release(self, sequence: CachedSequence, *, forget: bool = False) -> None:
        """Take all of its units back. With `forget`, their content leaves the prefix cache too."""
        for pool, table in zip(self.pools, sequence.tables, strict=False):
            units = [unit for unit in table if unit] if self.windowed else table
            if forget:
                pool.forget(units)
            pool.release(units)
        sequence.tables = []
        sequence.computed = sequence.reach = 0

    def forget_all(self) -> None:
        """Nothing that has been computed so far is found any more."""
        for pool in self.pools:
            pool.forget_all()

    # Requests

    def start(self, sequence: CachedSequence, found: list[list[int]], position: int, known: int, chunk: int) -> bool:
        """Let a request go on from `position`, with the cached units that it has `found` there. False without room.

        It gets pages for all `known` positions at once, so that a prompt never stalls half-way. Behind a window it
        gets them chunk by chunk, but starts only if there is room for a whole `chunk`.
        """
        for pool, units in zip(self.pools, found, strict=True):
            pool.hold(units)
        peak, first = [], []
        for kind, units in zip(self.kinds, found, strict=True):
            more = pages_for(known) - position // PAGE_SIZE if kind.paged else 1
            peak.append(more if kind.window is None else min(more, kind.most_units(known, chunk) - len(units)))
            first.append(more if kind.window is None else 0)
        fresh = self.allocate(first, soon=peak)
        if fresh is None:
            for pool, units in zip(self.pools, found, strict=True):
                pool.release(units)
            return False
        self.open(sequence)
        for index in self.paged:
            behind = [0] * self.kinds[index].first_page(position)
            sequence.tables[index].extend(behind + found[index] + fresh[index])
        for index in self.states:
            sequence.tables[index].extend(fresh[index])
            self.copy(index, found[index][0] if found[index] else None, fresh[index][0])
            self.pools[index].release(found[index])
        sequence.computed = position
        sequence.reach = self._reach(sequence)
        return True

    def grow(self, sequence: CachedSequence, start: int, end: int) -> bool:
        """Give a request the pages to feed positions [start, end), and take those behind its windows."""
        for index in self.windowed:
            self._give_back(self.pools[index], sequence.tables[index], self.kinds[index].first_page(start))
        fresh = self.allocate(self._missing_pages(sequence, end))
        if fresh is None:
            return False
        for table, units in zip(sequence.tables, fresh, strict=True):
            table.extend(units)
        # After a chunk of many rows, the next step has many pages to give back.
        sequence.reach = end if self.windowed and end - start > 1 else self._reach(sequence)
        return True

    @staticmethod
    def _give_back(pool: Pool, table: array[int], first_needed: int) -> None:
        first_held = first_needed
        while first_held and table[first_held - 1]:
            first_held -= 1
        pool.release(table[first_held:first_needed])
        table[first_held:first_needed] = array("i", [0] * (first_needed - first_held))

    def _reach(self, sequence: CachedSequence) -> int:
        return min([len(sequence.tables[index]) * PAGE_SIZE for index in self.paged], default=sys.maxsize)

    def _missing_pages(self, sequence: CachedSequence, end: int) -> list[int]:
        tables = zip(self.kinds, sequence.tables, strict=True)
        return [max(pages_for(end) - len(table), 0) if kind.paged else 0 for kind, table in tables]

    # Sessions, which keep all their pages

    def fork(self, sequence: CachedSequence, twin: CachedSequence) -> None:
        """The two share their units until one writes to one."""
        for pool, table in zip(self.pools, sequence.tables, strict=True):
            pool.hold(table)
        twin.tables = [table[:] for table in sequence.tables]
        twin.computed = sequence.computed

    def cut(self, sequence: CachedSequence, length: int) -> None:
        """Keep only the pages of the first `length` positions. A state cannot go back, so it is dropped."""
        for kind, pool, table in zip(self.kinds, self.pools, sequence.tables, strict=True):
            kept = pages_for(length) if kind.paged else 0
            pool.release(table[kept:])
            del table[kept:]
        sequence.computed = length

    def make_writable(self, chunks: Sequence[Chunk[CachedSequence]]) -> None:
        """Give each sequence units of its own to write its chunk to, or raise with nothing changed.

        A sequence that had no state gets zeros.
        """
        plans = [self._plan_writes(index, chunks) for index in range(len(self.kinds))]
        counts = [len(copied) + sum(count for _, count in grown) for copied, grown in plans]
        if not any(counts):
            return
        fresh = self.allocate(counts)
        if fresh is None:
            raise CacheFullError(
                f"The step needs {self.slabs_needed(counts)} more pages of the KV cache, but {self.free} of "
                f"{self.total} are free. Nothing was appended. Close a session, or raise kv_cache_tokens."
            )
        for index, ((copied, grown), units) in enumerate(zip(plans, fresh, strict=True)):
            for table in copied:
                shared, table[-1] = table[-1], units.pop()
                self.copy(index, shared, table[-1])
                self.pools[index].release([shared])
            for table, count in grown:
                table.extend(units.pop() for _ in range(count))
                if not self.kinds[index].paged:
                    self.copy(index, None, table[0])

    def _plan_writes(
        self, index: int, chunks: Sequence[Chunk[CachedSequence]]
    ) -> tuple[list[array[int]], list[tuple[array[int], int]]]:
        """The tables whose last unit must be copied first, and those that need so many more."""
        paged, holders = self.kinds[index].paged, self.pools[index].holders
        copied, grown = [], []
        leaving: defaultdict[int, int] = defaultdict(int)
        for chunk in chunks:
            table = chunk.sequence.tables[index]
            writes_last = chunk.start % PAGE_SIZE if paged else len(table)
            # Of the sessions that write to one unit, the last may keep it, unless somebody else holds it too.
            if writes_last and holders[table[-1]] > 1 and holders[table[-1]] - leaving[table[-1]] > 1:
                leaving[table[-1]] += 1
                copied.append(table)
            missing = (pages_for(chunk.end) if paged else 1) - len(table)
            if missing > 0:
                grown.append((table, missing))
        return copied, grown

    # Saved states

    def save_states(self, sequence: CachedSequence, key: bytes, writer: object = None) -> list[tuple[Pool, list[int]]]:
        """Keep a copy of its states under `key`, if there is room, until it is evicted. Returns what was published."""
        if self.find_states(key) is not None:
            return []
        fresh = self.allocate([int(not kind.paged) for kind in self.kinds])
        if fresh is None:
            return []
        published = []
        for index in self.states:
            pool = self.pools[index]
            self.copy(index, sequence.tables[index][0], fresh[index][0])
            published.append((pool, pool.publish(fresh[index], [key], writer)))
            pool.release(fresh[index])
        return published

    def restore(self, sequence: CachedSequence, key: bytes) -> bool:
        """Overwrite its states with those saved under `key`. False if they are gone."""
        units = self.find_states(key)
        if units is None:
            return False
        for index, unit in zip(self.states, units, strict=True):
            self.copy(index, unit, sequence.tables[index][0])
        return True

    def find_states(self, key: bytes) -> list[int] | None:
        """A unit for each of `states`, unless one of them is gone."""
        units = []
        for index in self.states:
            unit = self.pools[index].find(key)
            if unit is None or unit in self.pools[index].unverified:
                return None
            units.append(unit)
        return units

    def forget_states(self, key: bytes) -> None:
        for index in self.states:
            if (unit := self.pools[index].find(key)) is not None:
                self.pools[index].forget([unit])
