"""A thread that steps the engine for event loops, and hands each step's output to a loop in a single wake-up.

Its work after a step depends only on the requests that advanced in it, however many others wait.
"""

from __future__ import annotations

import asyncio
import logging
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue

from model_executor.api.client import CLOSED, Client
from model_executor.api.job import Job, News, TooMuchOutput
from model_executor.core.errors import RequestError, UnavailableError
from model_executor.core.request import Request
from model_executor.core.results import FinishReason
from model_executor.requests.feed import Feed

logger = logging.getLogger(__name__)

MAX_FAULTS = 3  # in a row, with no request answered between them


class Observer:
    """Is told what happens to each request, on the stepper's thread, so it must be quick."""

    def first_token(self, seconds: float) -> None:
        """Since its job arrived."""

    def generated(self, tokens: int, seconds: float | None) -> None:
        """Since the request's last tokens, if it has had any."""

    def ended(self, feed: Feed, reason: FinishReason, arrived: float) -> None:
        """`arrived` is by `time.monotonic`."""


@dataclass(slots=True)
class _Place:
    job: Job
    index: int  # of the request's feed
    counted: int = 0  # its tokens that the job and the observer know of
    counted_at: float | None = None


@dataclass(slots=True)
class _Delivery:
    news: News = field(default_factory=list)
    error: Exception | None = None


class Stepper:
    """Tasks only leave orders for the thread, so they never wait for a step."""

    def __init__(self, client: Client, observer: Observer | None = None) -> None:
        self._client = client
        self._observer = observer or Observer()
        self._orders: SimpleQueue[Callable[[], None] | None] = SimpleQueue()  # None means stop
        self._stopped = False
        self._stop_lock = threading.Lock()  # No job may be queued behind the order to stop.
        self._places: dict[Request, _Place] = {}  # of all requests that have not ended
        self._active: set[Request] = set()  # those that are not paused
        self._advanced: deque[Request] = deque()  # Any thread's step may add to it.
        self._deliveries: defaultdict[Job, _Delivery] = defaultdict(_Delivery)
        self._faults = 0
        self._thread = threading.Thread(target=self._run, name="model-executor-stepper", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        """Whether a new job can be expected to get its answer."""
        steps = self._thread.is_alive() and self._faults < MAX_FAULTS
        return steps and not self._client.closed and not self._client.failure

    @property
    def busy(self) -> bool:
        return bool(self._active)

    def submit(
        self,
        feeds: Sequence[Feed],
        *,
        stream: bool = False,
        max_tokens: int | None = None,
        arrived: float | None = None,
    ) -> Job:
        """From a task. `max_tokens` bounds the output of a job that does not stream."""
        job = Job(feeds, stream, max_tokens, arrived or time.monotonic(), self._order_resume, self._order_abort)
        with self._stop_lock:
            if self._stopped:
                raise RequestError(CLOSED)
            if feeds:
                self._orders.put(lambda: self._add(job))
        return job

    def stop(self) -> None:
        """Waits for the step in progress. Jobs that have not ended fail."""
        with self._stop_lock:
            self._stopped = True
            self._orders.put(None)
        if threading.current_thread() is not self._thread:  # A finaliser may run anywhere.
            self._thread.join()

    def _order_resume(self, job: Job) -> None:
        self._orders.put(lambda: self._resume(job))

    def _order_abort(self, job: Job) -> None:
        self._orders.put(lambda: self._drop(job, "abort"))

    # All below runs on the thread.

    def _run(self) -> None:
        while True:
            try:
                if not self._follow_orders():
                    break
                if self._active and not self._client.closed:
                    self._client.step()
                self._collect()
            except BaseException as error:  # A logits_processor may raise anything, and the jobs must still hear of it.
                self._fault(error if isinstance(error, Exception) else RuntimeError(f"A step raised {error!r}."))
            self._hand_over()
        self._collect()
        self._fail_all(RequestError(CLOSED), "abort")
        self._hand_over()

    def _follow_orders(self) -> bool:
        """Sleeps while there is no work. False means stop."""
        for _ in range(max(self._orders.qsize(), not self._active)):
            order = self._orders.get()
            if order is None:
                return False
            order()
        return True

    def _fault(self, error: Exception) -> None:
        if self._client.closed:
            self._collect()  # the last pieces of those that the closing has aborted
        else:
            logger.exception("A step failed.")
            self._faults = self._faults + 1 if self._client.device_works() else MAX_FAULTS
        # There is no telling whose fault it was, and to retry them all would only repeat it.
        self._fail_all(error, "error")

    def _add(self, job: Job) -> None:
        for index, feed in enumerate(job.feeds):
            feed.request.on_advance = self._advanced.append
            self._places[feed.request] = _Place(job, index)
            self._active.add(feed.request)
        try:
            self._client.submit(job.feeds)
        except UnavailableError as error:  # It is no fault of the engine's.
            self._fail(job, error, "error")

    def _collect(self) -> None:
        for _ in range(len(self._advanced)):
            request = self._advanced.popleft()
            place = self._places.get(request)
            if place is not None:
                self._note(request, place)

    def _note(self, request: Request, place: _Place) -> None:
        job = place.job
        feed = job.feeds[place.index]
        ended = request.finish_reason is not None  # Read first: another thread may be stepping.
        new = request.generated - place.counted
        if new:
            self._count(place, new)
        try:
            piece = feed.take() if job.stream or ended else None
        except UnavailableError as error:
            return self._fail(job, error, "error")
        if piece is not None:
            self._deliveries[job].news.append((place.index, piece))
            if piece.finish_reason is not None:
                self._forget(feed, piece.finish_reason)
                self._faults = 0
        if job.max_unread is not None and job.generated - job.read > job.max_unread and not job.paused:
            self._hold_back(job)

    def _count(self, place: _Place, tokens: int) -> None:
        now = time.monotonic()
        if place.counted_at is None:
            self._observer.first_token(now - place.job.arrived)
        self._observer.generated(tokens, None if place.counted_at is None else now - place.counted_at)
        place.counted += tokens
        place.counted_at = now
        place.job.generated += tokens

    def _hold_back(self, job: Job) -> None:
        if not job.stream:
            self._fail(job, TooMuchOutput(f"The output has passed {job.max_unread} tokens."), "abort")
            return
        job.paused = True
        feeds = self._unfinished(job)
        self._client.pause(feeds)
        self._active.difference_update(feed.request for feed in feeds)

    def _resume(self, job: Job) -> None:
        if job.paused and job.read >= job.generated:
            job.paused = False
            feeds = self._unfinished(job)
            self._client.resume(feeds)
            self._active.update(feed.request for feed in feeds)

    def _fail_all(self, error: Exception, reason: FinishReason) -> None:
        for job in {place.job for place in self._places.values()}:
            self._fail(job, error, reason)

    def _fail(self, job: Job, error: Exception, reason: FinishReason) -> None:
        self._deliveries[job].error = error
        self._drop(job, reason)

    def _drop(self, job: Job, reason: FinishReason) -> None:
        feeds = self._unfinished(job)
        self._client.abort(feeds)
        for feed in feeds:
            self._forget(feed, reason)

    def _forget(self, feed: Feed, reason: FinishReason) -> None:
        place = self._places.pop(feed.request)
        self._active.discard(feed.request)
        self._observer.ended(feed, reason, place.job.arrived)

    def _unfinished(self, job: Job) -> list[Feed]:
        return [feed for feed in job.feeds if feed.request in self._places]

    def _hand_over(self) -> None:
        by_loop: defaultdict[asyncio.AbstractEventLoop, dict[Job, _Delivery]] = defaultdict(dict)
        for job, delivery in self._deliveries.items():
            by_loop[job.loop][job] = delivery
        self._deliveries.clear()
        for loop, deliveries in by_loop.items():
            with suppress(RuntimeError):  # The loop may have ended.
                loop.call_soon_threadsafe(_deliver, deliveries)


def _deliver(deliveries: dict[Job, _Delivery]) -> None:
    for job, delivery in deliveries.items():
        job.deliver(delivery.news, delivery.error)
