"""The step loop, which runs one step ahead of the device.

A step launches its forward pass first, and only then waits for the previous step's tokens. So the device always has
work queued, and yet the sampler, which runs last, sees every request's whole history. The price is one wasted row
for a request that stops on a token.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from model_executor.core.batch import StepOutputs
from model_executor.core.errors import RankError, RequestError, UnavailableError
from model_executor.core.interrupts import HeldInterrupt
from model_executor.core.request import CachedSequence, Chunk, Request, TextWatcher
from model_executor.core.results import FinishReason, Logprobs
from model_executor.engine.scheduler import Scheduler
from model_executor.kernels.sampling import FAILED
from model_executor.worker.pooling import PooledRows, reader_of
from model_executor.worker.sampler import Draw
from model_executor.worker.transfer import Fence, download
from model_executor.worker.worker import Worker

_OVERFLOW = "If the model runs in float16, it may have overflowed: use bfloat16 or float32."
_NO_TOKEN = f"No token could be drawn: the logits are NaN or infinite, or every token is banned. {_OVERFLOW}"
_NOT_FINITE = f"The pooled output holds NaN or infinite values. {_OVERFLOW}"


@dataclass
class _InFlight:
    chunks: list[Chunk[Request]]
    probe: Tensor | None  # one value of each row's hidden state
    pooled: PooledRows | None
    draw: Draw | None
    fence: Fence


class Engine:
    """Has no thread of its own. Whoever waits for a request calls `step`, which advances everybody's."""

    def __init__(self, worker: Worker, scheduler: Scheduler) -> None:
        self.worker = worker
        self.scheduler = scheduler
        self.cache = scheduler.cache
        self.closed = False
        #: Why the model cannot run now, if that is so.
        self.unavailable: str | None = None
        self.sessions: set[CachedSequence] = set()  # the open ones
        self._held: list[Request] | None = None  # those that have come while the engine is `drained`
        self._texts: dict[Request, TextWatcher] = {}
        self._in_flight: _InFlight | None = None
        self._lock = threading.Lock()
        self._turnstile = threading.Lock()
        self._owner = 0  # the thread that holds the lock
        self._deferred: deque[Callable[[], None]] = deque()

    @contextmanager
    def exclusive(self, *, even_if_unavailable: bool = False) -> Iterator[HeldInterrupt]:
        """Sole use of the scheduler and the device. Ctrl-C waits for the end, except where the caller allows it."""
        if self._owner == threading.get_ident():
            raise RequestError("The runner cannot be called from inside its own step, as from a logits_processor.")
        with HeldInterrupt() as interrupt:
            with self._turnstile:  # Without it, a thread that steps in a loop would starve the others.
                self._lock.acquire()
            try:
                if self.closed:
                    raise RequestError("The runner is closed. Make a new one.")
                if self.unavailable is not None and not even_if_unavailable:
                    raise UnavailableError(self.unavailable)
                self._owner = threading.get_ident()
                kind = self.worker.device.type  # A caller's autocast is for its own layers, and would mix our dtypes.
                plain = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else nullcontext()
                with torch.no_grad(), plain, torch.cuda.device_of(self.worker.model.embed_tokens.weight):
                    self._run_deferred()
                    yield interrupt
                    self._run_deferred()
            finally:
                self._owner = 0
                self._lock.release()

    def soon(self, cleanup: Callable[[], None]) -> None:
        """Run `cleanup` now if the engine is idle, else after its step. Never blocks, so a finaliser may call it."""
        self._deferred.append(cleanup)
        with HeldInterrupt():
            if self._lock.acquire(blocking=False):
                try:
                    self._run_deferred()
                finally:
                    self._lock.release()

    def _run_deferred(self) -> None:
        while self._deferred:
            self._deferred.popleft()()

    def add(self, requests: Mapping[Request, TextWatcher | None]) -> None:
        """Queue requests, each with the stream that its tokens go to, if it has one."""
        with self.exclusive():
            for request, text in requests.items():
                if self._held is None:
                    self.scheduler.add(request)
                else:
                    self._held.append(request)
                if text is not None:
                    self._texts[request] = text

    @contextmanager
    def drained(self) -> Iterator[None]:
        """Finishes every request, paused ones too, and holds new ones back until the block ends. One at a time."""
        try:
            with self.exclusive(even_if_unavailable=True):
                self._held = []
            while self._has_work():
                self.step()
            yield
        finally:
            if not self.closed:
                self._release_held()

    def _has_work(self) -> bool:
        with self.exclusive(even_if_unavailable=True):
            for request in reversed(list(self.scheduler.paused)):
                self.scheduler.resume(request)
            return bool(self.scheduler.running or self.scheduler.waiting or self._in_flight)

    def _release_held(self) -> None:
        with self.exclusive(even_if_unavailable=True):
            held, self._held = self._held or [], None
            for request in held:
                if request.finish_reason is not None:
                    continue
                if self.unavailable is None:
                    self.scheduler.add(request)
                else:
                    request.turned_away = True
                    self._finish(request, "error", self.unavailable)

    def close_session(self, sequence: CachedSequence) -> None:
        self.sessions.discard(sequence)
        self.cache.release(sequence)

    def abort(self, request: Request) -> None:
        if request.finish_reason is None:
            self.soon(lambda: self._finish(request, "abort"))

    def pause(self, request: Request) -> None:
        """For a request whose reader has fallen behind: others get its pages and its place in the batch."""
        self.soon(lambda: self.scheduler.pause(request))

    def resume(self, request: Request) -> None:
        self.soon(lambda: self.scheduler.resume(request))

    def close(self) -> None:
        """Lets go of the model and the cache, though a stream or a session may still hold the engine."""
        with self.exclusive(even_if_unavailable=True):
            for request in (*self.scheduler.requests(), *(self._held or ())):
                self._finish(request, "abort")
            self.closed = True
            self._in_flight = None
            self.worker.link.close()
            del self.worker, self.cache.copy

    def step(self) -> None:
        with self.exclusive(even_if_unavailable=True) as interrupt:  # It then has no requests.
            try:
                self._step(interrupt)
            except BaseException:
                self._recover()
                raise

    def _step(self, interrupt: HeldInterrupt) -> None:
        scheduler = self.scheduler
        chunks = [chunk for chunk in scheduler.schedule() if not chunk.sequence.spans or self._encode(chunk)]
        # One-row chunks first. Attention takes them from the front and the others from the back: longest first.
        chunks.sort(key=lambda chunk: chunk.end if chunk.end - chunk.start > 1 else -chunk.end)
        with interrupt.allowed():  # On a CPU, a pass can take minutes.
            outputs = self._forward(chunks) if chunks else None
        if self._in_flight is not None:
            self._collect(self._in_flight)
            self._in_flight = None
        elif scheduler.starved is not None:
            self._fail_starved(scheduler.starved)
        if outputs is None:
            return
        has_prompts = chunks[-1].end - chunks[-1].start > 1
        probe = _probe(outputs.hidden) if scheduler.prefixes.enabled and has_prompts else None
        with self.worker.kernels():
            pooled, draw = self._emit(chunks, outputs)
        if draw is not None:
            self.worker.inputs.keep_drawn(draw.tokens)
        scheduler.prefixes.save_states(chunks)
        self._in_flight = _InFlight(chunks, probe, pooled, draw, Fence(self.worker.device))

    def _forward(self, chunks: list[Chunk[Request]]) -> StepOutputs:
        return self.worker.forward(chunks)

    def _encode(self, chunk: Chunk[Request]) -> bool:
        try:
            self.worker.encode_media(chunk)
        except Exception as error:
            self.scheduler.prefixes.withdraw([chunk])
            self._finish(chunk.sequence, "error", f"Encoding an image raised {type(error).__name__}: {error}")
        return chunk.sequence.finish_reason is None

    def _emit(self, chunks: list[Chunk[Request]], outputs: StepOutputs) -> tuple[PooledRows | None, Draw | None]:
        """Hand the rows to their readers, and draw a token for each request whose last known position they hold."""
        worker = self.worker
        pooling: list[Request] = []
        drawing: list[Request] = []
        last_rows: list[int] = []
        end_row = 0
        for chunk in chunks:
            request = chunk.sequence
            end_row += chunk.end - chunk.start
            if request.finish_reason is not None:
                continue
            if request.readers:
                self._read(chunk, outputs, end_row)
            if request.sampling is None:
                pooling.append(request)
            elif chunk.end == len(request.token_ids):
                request.pending_row = len(drawing)
                drawing.append(request)
                last_rows.append(end_row - 1)
        pooled = PooledRows(worker.model, pooling) if pooling else None
        return pooled, worker.sample(outputs.hidden, last_rows, drawing) if drawing else None

    def _read(self, chunk: Chunk[Request], outputs: StepOutputs, end_row: int) -> None:
        shift = end_row - chunk.end  # from a position to its row
        for reader in chunk.sequence.readers:
            end = min(reader.end, chunk.end)
            if reader.next < end:
                logits = partial(self.worker.logits, owners=[chunk.sequence])
                reader.read(outputs, slice(reader.next + shift, end + shift), logits)
                reader.next = end

    def _collect(self, step: _InFlight) -> None:
        step.fence.wait()
        if self.worker.link.failure:  # The wait ended as the collectives were cut short, so the results are garbage.
            raise RankError(self.worker.link.failure)
        self.scheduler.prefixes.settle(step.chunks, _spoilt(step))
        if step.pooled is not None:
            for request in step.pooled.deliver():
                self._finish(request, "error", _NOT_FINITE)
            for chunk in step.chunks:
                if chunk.sequence.sampling is None and chunk.end == chunk.sequence.prompt_length:
                    self._finish(chunk.sequence, "stop")
        if step.draw is not None:
            self._take_tokens(step.draw)

    def _take_tokens(self, draw: Draw) -> None:
        logprobs: dict[Request, Logprobs] = {}
        for group, rows in draw.logprobs:
            logprobs.update(zip(group, rows.read(), strict=True))
        for request, token in zip(draw.requests, draw.host_tokens.tolist(), strict=True):
            request.pending_row = None
            if token == FAILED or request in draw.errors:
                self._fail_draw(request, draw)
            elif request.finish_reason is None:
                if request in logprobs:
                    request.logprobs.append(logprobs[request])
                self._append(request, token)

    def _fail_draw(self, request: Request, draw: Draw) -> None:
        self._finish(request, "error", request.refusal or draw.errors.get(request, _NO_TOKEN))

    def _append(self, request: Request, token: int) -> None:
        rules = request.rules
        assert rules is not None
        request.token_ids.append(token)
        is_last = len(request.token_ids) == request.max_length
        stopped = token in rules.end_tokens
        if not stopped and (text := self._texts.get(request)) is not None:
            text.push(token, may_stop=request.generated >= request.min_new_tokens)
            stopped = text.stopped
        if stopped or is_last:
            forced = is_last and rules.forced_last  # Such an end token does not mean that the answer is whole.
            self._finish(request, "stop" if stopped and not forced else "length")
        elif request.on_advance is not None:
            request.on_advance(request)

    def _finish(self, request: Request, reason: FinishReason, error: str | None = None) -> None:
        if request.finish_reason is None:
            self.scheduler.remove(request, tainted=reason == "error")
            self.worker.sampler.release(request)
            if (text := self._texts.pop(request, None)) is not None:
                text.finish()
            request.spans = []
            request.processors = ()
            request.error = error
            request.finish_reason = reason  # It comes last: other threads poll it.
            if request.on_advance is not None:
                request.on_advance(request)

    def _fail_starved(self, request: Request) -> None:
        cache = self.cache
        self._finish(
            request,
            "error",
            f"{request.known} tokens do not fit in the KV cache: sessions hold {cache.total - cache.free} of its "
            f"{cache.total} pages. Close a session or raise kv_cache_tokens.",
        )

    def _recover(self) -> None:
        """After Ctrl-C or a fault in mid-step, forget what was in flight. Every request resumes as if preempted."""
        self._in_flight = None
        self.scheduler.prefixes.withdraw()
        for request in self.scheduler.requests():
            request.pending_row = None
            if request.sampling is None:
                reader_of(request).restart()
        while self.scheduler.running:
            self.scheduler.preempt_newest()


def _probe(hidden: Tensor) -> Tensor:
    """A NaN in the cache makes the whole hidden state of any row that reads it NaN, so one column shows it."""
    return download(hidden[:, 0].to(torch.float32, copy=True))


def _spoilt(step: _InFlight) -> list[Request]:
    """A NaN spreads to the earlier rows of its chunk, whose pages a healthy prompt could take from the cache."""
    if step.probe is None or (finite := np.isfinite(step.probe.numpy())).all():
        return []
    ends = np.cumsum([chunk.end - chunk.start for chunk in step.chunks])
    return [chunk.sequence for chunk, rows in zip(step.chunks, np.split(finite, ends), strict=False) if not rows.all()]
