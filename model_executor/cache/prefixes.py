"""The prefix cache: what requests leave for later ones, and how much of it a new one can use.

A full page is found by a hash of everything up to its end, and a saved state by that of the page before it. Both are
offered while their pass still runs, but nobody may use them until it has ended without NaN.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left
from collections.abc import Collection, Iterable, Sequence
from hashlib import sha256
from itertools import islice
from typing import NamedTuple

from model_executor.cache.manager import CacheManager
from model_executor.cache.pool import Pool
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.core.request import Chunk, Request

_SALT_FOLLOWS = b"\xff" * 4  # No token has this id,
_CALLER_FOLLOWS = b"\xfe" + b"\xff" * 3  # nor this one.
_WORTH_WAITING = 4  # pages. For fewer, computing them again costs less than starting two steps later.
_REWRITTEN_TOKENS = 16  # The next turn's template may change so many at a prompt's end.
ANSWER_SAVES = 64  # An answer's state is saved at each multiple of this, and the last save is kept.
_LOOKED_AHEAD = 16  # waiting requests, for each of which a prompt saves its states where the two part


class Hit(NamedTuple):
    position: int  # where the request goes on
    units: list[list[int]]  # of each kind
    parting: int = 0  # how far pages were found, which may be further than any state was saved
    pending: bool = False  # Another request is computing more of the same prefix at this moment.


class PrefixCache:
    def __init__(self, manager: CacheManager, *, enabled: bool) -> None:
        self._manager = manager
        self.enabled = enabled and bool(manager.kinds)
        self._full = [index for index in manager.paged if index not in manager.windowed]
        self._offers: dict[Chunk[Request], list[tuple[Pool, list[int]]]] = {}
        self._promised: dict[bytes, Request] = {}  # the keys under which running requests are yet to save states

    def miss(self) -> Hit:
        return Hit(0, [[] for _ in self._manager.kinds])

    def find(self, request: Request) -> Hit:
        """The longest prefix of which every kind has what the next position needs."""
        if not self._serves(request):
            return self.miss()
        manager, most = self._manager, request.skippable // PAGE_SIZE
        found: dict[int, list[int]] = {}
        count, pending = most, False
        worth_waiting = 1 if request.shares_prompt else _WORTH_WAITING  # Every sample would compute them again.
        for index in self._full:
            found[index] = self._leading_pages(manager.pools[index], request, count)
            count = len(found[index])
            awaited = count + worth_waiting
            pending = awaited <= most and self._being_written(manager.pools[index], request, range(count, awaited))
        parting = count * PAGE_SIZE if self._full else 0
        keys = page_keys(request, count)
        if len(self._full) < len(manager.kinds) or request.spans:
            count = self._last_resumable(request, keys[:count])
        if manager.windowed and not self._full and count + worth_waiting <= most:
            pending = self._being_written(
                manager.pools[manager.windowed[0]], request, range(most - worth_waiting, most)
            )
        if self._promised and not pending:
            pending = not self._promised.keys().isdisjoint(page_keys(request, most)[count + worth_waiting - 1 : most])
        if not count:
            return self.miss()._replace(parting=parting, pending=pending)
        units = []
        for index, (kind, pool) in enumerate(zip(manager.kinds, manager.pools, strict=True)):
            first = kind.first_page(count * PAGE_SIZE) if kind.paged else count - 1
            units.append(found[index][:count] if index in found else [pool.find(key) or 0 for key in keys[first:count]])
        return Hit(count * PAGE_SIZE, units, parting, pending)

    def begin(self, request: Request, hit: Hit, waiting: Iterable[Request] = ()) -> None:
        """The request has started, from this hit. Those that are `waiting` behind it may share its prefix."""
        request.offered = hit.position // PAGE_SIZE
        if not (self._serves(request) and self._manager.states):
            return
        before_end = (request.prompt_length - _REWRITTEN_TOKENS) // PAGE_SIZE * PAGE_SIZE
        far = hit.position + _WORTH_WAITING * PAGE_SIZE  # A save costs a step and a state, so it must gain something.
        points = {before_end}
        if hit.parting >= far or not hit.position:
            points.add(hit.parting)
        if far < before_end:
            partings = (_parting(request, other, far, before_end) for other in islice(waiting, _LOOKED_AHEAD))
            points.update(partings)
        request.save_points = sorted(point for point in points if hit.position < point == request.last_cut(point))
        for point in request.save_points:
            self._promised.setdefault(_key_before(request, point), request)

    def end(self, request: Request) -> None:
        """The request has stopped running, so nobody may wait for it."""
        self._drop_promises(request, request.save_points)

    def _drop_promises(self, request: Request, points: Iterable[int]) -> None:
        for point in points:
            key = _key_before(request, point)
            if self._promised.get(key) is request:
                del self._promised[key]

    def offer(self, chunk: Chunk[Request]) -> None:
        """Before the pass of a chunk with many rows. Others then know what to wait for, and a window can move on."""
        if self._serves(chunk.sequence):
            self._offers[chunk] = self._publish(chunk.sequence, chunk.end, writer=chunk)

    def save_states(self, chunks: Sequence[Chunk[Request]]) -> None:
        """After the chunks' pass has been launched, and before the next."""
        for chunk in self._served(chunks) if self._manager.states else ():
            request = chunk.sequence
            answering = self.enabled and chunk.end > request.prompt_length and chunk.end % ANSWER_SAVES == 0
            if request.computed != chunk.end or request.tainted or not (answering or chunk.end in request.save_points):
                continue
            key = _key_before(request, chunk.end)
            saved = self._manager.save_states(request, key, writer=chunk)
            self._offers.setdefault(chunk, []).extend(saved)
            if answering and saved:
                self._manager.forget_states(request.last_answer_save)
                request.last_answer_save = key

    def settle(self, chunks: Sequence[Chunk[Request]], spoilt: Collection[Request]) -> None:
        """The chunks' pass has ended. The rows of `spoilt` requests hold NaN, which may have spread to their pages."""
        for request in spoilt:
            request.tainted = True
        for chunk in self._served(chunks):
            request = chunk.sequence
            if self._offers:
                for pool, units in self._offers.pop(chunk, ()):
                    pool.settle(units, chunk, sound=not request.tainted)
            if chunk.end in request.save_points:
                self._drop_promises(request, [chunk.end])
            if chunk.end // PAGE_SIZE > request.offered:
                self._publish(request, min(chunk.end, request.computed))

    def withdraw(self, chunks: Collection[Chunk[Request]] | None = None) -> None:
        """For chunks whose pass will not end; by default, all that are not settled."""
        for chunk in list(self._offers if chunks is None else chunks):
            for pool, units in self._offers.pop(chunk, ()):
                pool.settle(units, chunk, sound=False)

    def _serves(self, request: Request) -> bool:
        return self.enabled or request.shares_prompt

    def _served(self, chunks: Sequence[Chunk[Request]]) -> Sequence[Chunk[Request]]:
        return chunks if self.enabled else [chunk for chunk in chunks if chunk.sequence.shares_prompt]

    def _publish(self, request: Request, end: int, writer: object = None) -> list[tuple[Pool, list[int]]]:
        first, last = request.offered, min(end, len(request.token_ids)) // PAGE_SIZE
        if last <= first or request.tainted:
            return []
        request.offered = last
        keys, pools = page_keys(request, last)[first:last], self._manager.pools
        return [(pools[i], pools[i].publish(request.tables[i][first:last], keys, writer)) for i in self._manager.paged]

    @staticmethod
    def _leading_pages(pool: Pool, request: Request, most: int) -> list[int]:
        pages: list[int] = []
        while len(pages) < most:  # A miss must not cost a hash of the whole prompt.
            end = min(2 * len(pages) + 1, most)
            for key in page_keys(request, end)[len(pages) : end]:
                page = pool.find(key)
                if page is None or page in pool.unverified:
                    return pages
                pages.append(page)
        return pages

    @staticmethod
    def _being_written(pool: Pool, request: Request, pages: range) -> bool:
        ends = (pages[0], pages[-1])
        return all(pool.find(page_keys(request, page + 1)[page]) in pool.unverified for page in ends)

    def _last_resumable(self, request: Request, keys: list[bytes]) -> int:
        """The most leading pages after which each window is whole, each state was saved, and a pass may begin."""
        manager = self._manager
        whole = [True] * (len(keys) + 1)
        for index in manager.windowed:
            kind, pool = manager.kinds[index], manager.pools[index]
            last_gap = -1
            for page, key in enumerate(keys):
                unit = pool.find(key)
                if unit is None or unit in pool.unverified:
                    last_gap = page
                whole[page + 1] &= last_gap < kind.first_page((page + 1) * PAGE_SIZE)
        counts = (count for count in range(len(keys), 0, -1) if whole[count])
        counts = (count for count in counts if request.last_cut(count * PAGE_SIZE) == count * PAGE_SIZE)
        return next((count for count in counts if manager.find_states(keys[count - 1]) is not None), 0)


def _parting(request: Request, other: Request, least: int, most: int) -> int:
    """How far the other could go on from this request's pages, up to `most` positions. 0 if not even `least`."""
    ends = range(least, min(most, other.skippable) + 1, PAGE_SIZE)

    def parted(end: int) -> bool:
        return _key_before(request, end) != _key_before(other, end)

    if not ends or parted(least):
        return 0
    return ends[bisect_left(ends, True, key=parted) - 1]


def _key_before(request: Request, position: int) -> bytes:
    """Of the page that ends there."""
    count = position // PAGE_SIZE
    return page_keys(request, count)[count - 1]


def page_keys(request: Request, count: int) -> list[bytes]:
    """At least `count` keys, each a hash of everything up to the end of its page."""
    keys, salts, running = request.page_keys, request.page_salts, request.page_hash
    if request.salt and count and not keys:
        running.update(_CALLER_FOLLOWS + sha256(request.salt).digest())
    tokens = array("I", request.token_ids[len(keys) * PAGE_SIZE : count * PAGE_SIZE]).tobytes()
    size = 4 * PAGE_SIZE
    for index, start in enumerate(range(0, len(tokens), size), len(keys)):
        if index in salts:
            running.update(_SALT_FOLLOWS + sha256(salts[index]).digest())
        running.update(tokens[start : start + size])
        keys.append(running.digest())
    return keys
