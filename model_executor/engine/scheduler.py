"""Continuous batching, first come, first served.

There is no prefill or decode phase. A step closes the gap between each request's known and computed positions as far
as the token budget goes, which covers decoding, chunked prefill and resuming after preemption alike.
"""

import time
from collections import OrderedDict

from model_executor.cache.manager import CacheManager
from model_executor.cache.prefixes import Hit, PrefixCache
from model_executor.config.settings import Settings
from model_executor.core.request import Chunk, Request


class Scheduler:
    def __init__(self, cache: CacheManager, settings: Settings, *, chunked: bool = True) -> None:
        """Without `chunked`, a prompt waits for a step that has room for all of it."""
        self.cache = cache
        self.prefixes = PrefixCache(cache, enabled=settings.prefix_caching)
        self.max_tokens = settings.max_num_batched_tokens
        self._max_requests = settings.max_num_seqs
        self._chunked = chunked
        # Dicts serve as ordered sets, so that any request leaves in constant time.
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}
        self.paused: dict[Request, None] = {}
        self.preemptions = 0
        #: The first in line, if it has no room though nothing runs. Sessions hold the cache, so waiting cannot help.
        self.starved: Request | None = None

    def requests(self) -> list[Request]:
        return [*self.running, *self.waiting, *self.paused]

    def add(self, request: Request) -> None:
        self.waiting[request] = None

    def schedule(self) -> list[Chunk[Request]]:
        chunks: list[Chunk[Request]] = []
        preemptions = self.preemptions
        self.starved = None
        budget = self._continue(chunks)
        if self.waiting and self.preemptions == preemptions:
            self._admit(chunks, budget)
        return chunks

    def remove(self, request: Request, *, tainted: bool = False) -> None:
        """Take a request's pages back. Tainted ones may hold NaN, and leave the prefix cache too."""
        self.running.pop(request, None)
        self.waiting.pop(request, None)
        self.paused.pop(request, None)
        self.prefixes.end(request)
        self.cache.release(request, forget=tainted)

    def preempt_newest(self) -> None:
        request = next(reversed(self.running))
        self.pause(request)
        self.resume(request)
        self.preemptions += 1

    def pause(self, request: Request) -> None:
        """The request keeps its output, and will compute again whatever the prefix cache has lost when it resumes."""
        if request.finish_reason is not None:
            return
        self.remove(request)
        for span in request.spans:
            if span.media is not None:  # The memory plan has room for one half-fed image, not for a queue of them.
                span.rows = None
        self.paused[request] = None

    def resume(self, request: Request) -> None:
        """A paused request goes to the head of the queue."""
        if request in self.paused:
            del self.paused[request]
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)

    def _continue(self, chunks: list[Chunk[Request]]) -> int:
        """Add a chunk for each running request that has work, and return the budget that is left."""
        budget = self.max_tokens
        for request in list(self.running):
            is_pending = request.pending_row is not None
            known, start = len(request.token_ids) + is_pending, request.computed
            is_done = is_pending and known == request.max_length  # The last token is never fed.
            if not budget or start == known or is_done:
                continue
            if known == start + 1:  # the usual step
                if known > request.reach and not self._make_room(request, start, known):
                    break  # It gave way, and so did all that came after it.
                request.computed = known
                chunks.append(Chunk(request, start, known))
                budget -= 1
            elif request.last_cut(start + budget) != start:  # Otherwise its next image needs more of the budget.
                chunk = self._next_chunk(request, budget)
                if chunk is None:
                    break
                chunks.append(chunk)
                budget -= chunk.end - start
        return budget

    def _admit(self, chunks: list[Chunk[Request]], budget: int) -> None:
        """Start waiting requests in order. One whose prefix is being computed lets others pass, and keeps a place."""
        started, passed = [], 0
        for request in self.waiting:
            if not budget or len(self.running) + passed >= self._max_requests:
                break
            # A request that was paused and resumed may still have its last token on the device.
            if request.pending_row is not None or not (self._chunked or request.known <= budget):
                break
            hit = self.prefixes.find(request)
            if hit.pending:
                passed += 1
                continue
            if request.last_cut(hit.position + budget) == hit.position or not self._start(request, hit):
                break
            started.append(request)
            chunk = self._next_chunk(request, budget)
            assert chunk is not None  # It started with room for a whole step.
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
        for request in started:
            del self.waiting[request]

    def _start(self, request: Request, hit: Hit) -> bool:
        # Cached units may be scattered over more slabs than fresh ones would take.
        for each in [hit] if self.running or not hit.position else [hit, self.prefixes.miss()]:
            if self.cache.start(request, each.units, each.position, request.known, self.max_tokens):
                self.running[request] = None
                self.prefixes.begin(request, each, (other for other in self.waiting if other not in self.running))
                if request.cached_tokens is None:
                    request.cached_tokens = each.position
                    request.started = time.monotonic()
                return True
        if not self.running:
            self.starved = request
        return False

    def _next_chunk(self, request: Request, budget: int) -> Chunk[Request] | None:
        """None if the request had to give way."""
        start = request.computed
        end = min([request.known, start + budget, *(point for point in request.save_points if point > start)])
        end = request.last_cut(end)
        if not self._make_room(request, start, end):
            return None
        request.computed = end
        chunk = Chunk(request, start, end)
        if end - start > 1:
            self.prefixes.offer(chunk)
        return chunk

    def _make_room(self, request: Request, start: int, end: int) -> bool:
        """Its pages may come at the cost of newer requests. False if this one had to give way."""
        while request in self.running and end > request.reach and not self.cache.grow(request, start, end):
            self.preempt_newest()
        return request in self.running
