"""The one thread that steps the engine, and hands each step's output to the event loop in a single wake-up."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator
from queue import SimpleQueue

from model_executor.engine.core import Engine
from model_executor.runner.transfer import Fence
from model_executor.server.calls import Call, News
from model_executor.server.metrics import Metrics
from model_executor.server.protocol import ApiError
from model_executor.types.results import Piece

logger = logging.getLogger(__name__)

MAX_FAULTS = 3  # in a row, with no request answered between them


class Job:
    """A call on its way through the engine. Its handler iterates over it, on the event loop."""

    def __init__(self, call: Call, arrived: float) -> None:
        self.call, self.arrived = call, arrived
        self.abandoned = False  # set by the handler, read by the stepper
        self.feeds = dict(enumerate(call.feeds))  # the stepper's: those that have not ended
        self.counted = dict.fromkeys(self.feeds, 0)  # the stepper's: each one's tokens that the metrics know of
        self._news, self._ready = News(), asyncio.Event()

    def deliver(self, news: News) -> None:
        self._news += news
        self._ready.set()

    async def __aiter__(self) -> AsyncIterator[News]:
        running = len(self.call.feeds)
        while running:
            await self._ready.wait()
            self._ready.clear()
            news, self._news = self._news, []
            for index, piece in news:
                if piece.finish_reason in ("error", "abort"):
                    status = 400 if self.call.feeds[index].request.refusal else 500
                    raise ApiError(status, piece.error or "The request was aborted, because the runner was closed.")
                running -= piece.finish_reason is not None
            yield news


class Stepper:
    def __init__(self, engine: Engine, metrics: Metrics, loop: asyncio.AbstractEventLoop) -> None:
        self._engine, self._metrics, self._loop = engine, metrics, loop
        self._inbox: SimpleQueue[Job | None] = SimpleQueue()
        self._jobs: list[Job] = []
        self._faults = 0
        self._thread = threading.Thread(target=self._run, name="model-executor-stepper", daemon=True)
        self._thread.start()

    @property
    def alive(self) -> bool:
        return self._thread.is_alive() and self._faults < MAX_FAULTS and not self._engine.closed and not self.failure

    @property
    def failure(self) -> str | None:
        """The loss of a rank is known even while nothing is stepped."""
        runner = getattr(self._engine, "runner", None)  # A closed engine has none.
        return runner and runner.failure

    def submit(self, job: Job) -> None:
        if job.feeds:
            self._inbox.put(job)

    def stop(self) -> None:
        self._inbox.put(None)
        self._thread.join()

    def _run(self) -> None:
        while (arrivals := self._arrivals()) is not None:
            self._jobs += arrivals
            try:
                self._step(arrivals)
                output = [(job, news) for job in self._jobs if (news := self._news_of(job))]
            except Exception as error:
                logger.exception("A step failed.")
                self._faults = self._faults + 1 if self._device_works() else MAX_FAULTS
                # There is no telling whose fault it was, and to retry them all would only repeat it.
                failure = Piece(None, [], None, "error", f"The engine failed: {type(error).__name__}: {error}")
                output = [(job, [(0, failure)]) for job in self._jobs]
                for job in self._jobs:
                    self._drop(job, "error")
            self._jobs = [job for job in self._jobs if job.feeds]
            if output and not self._loop.is_closed():
                self._loop.call_soon_threadsafe(_deliver, output)
            del arrivals, output  # or an idle server would keep its last call's memory
        for job in self._jobs:
            self._drop(job, "abort")

    def _arrivals(self) -> list[Job] | None:
        """Sleeps while there is no work. None means stop."""
        jobs: list[Job] = []
        while not (self._jobs or jobs) or not self._inbox.empty():
            if (job := self._inbox.get()) is None:
                return None
            jobs.append(job)
        return jobs

    def _step(self, arrivals: list[Job]) -> None:
        if arrivals:
            self._engine.add({feed.request: feed.text for job in arrivals for feed in job.feeds.values()})
        for job in self._jobs:
            if job.abandoned:
                self._drop(job, "abort")
        if not self._engine.closed and any(job.feeds for job in self._jobs):
            self._engine.step()

    def _news_of(self, job: Job) -> News:
        news, tokens = News(), 0
        for index, feed in job.feeds.items():
            request = feed.request
            ended, generated = request.finish_reason is not None, request.generated
            if generated and not job.counted[index]:
                self._metrics.first_token.observe(time.monotonic() - job.arrived)
            tokens += generated - job.counted[index]
            job.counted[index] = generated
            if (job.call.stream or ended) and (piece := feed.take()) is not None:
                news.append((index, piece))
        self._metrics.generated += tokens
        for index, piece in news:
            if piece.finish_reason is not None:
                self._metrics.count_finished(job.feeds.pop(index).request, piece.finish_reason)
                self._faults = 0
        return news

    def _drop(self, job: Job, reason: str) -> None:
        while job.feeds:
            request = job.feeds.popitem()[1].request
            self._engine.abort(request)
            self._metrics.count_finished(request, reason)

    def _device_works(self) -> bool:
        """After an illegal memory access, say, CUDA fails every later call of the process."""
        try:
            with self._engine.exclusive():
                Fence(self._engine.runner.device).wait()
        except Exception:
            return False
        return True


def _deliver(output: list[tuple[Job, News]]) -> None:
    for job, news in output:
        job.deliver(news)
