"""Rank 0's hold on the others: it starts them, notices when one is lost, and ends them all."""

from __future__ import annotations

import logging
import shutil
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import torch
import torch.distributed as dist

from model_executor.core.errors import ConfigError, RankError, printable
from model_executor.core.interrupts import HeldInterrupt
from model_executor.parallel.group import PATIENCE, BrokenLinkError, Group
from model_executor.parallel.launch import WorkerSettings, device_of, start_worker, torchrun_store
from model_executor.parallel.torchrun import Place

logger = logging.getLogger(__name__)

GO_ON, CLOSED, FAILED = range(3)  # rank 0's answers to a pulse
_PULSE_SECONDS = 0.25
_VERDICT_SECONDS = 5  # A broken collective does not tell which rank is lost. The pulse does, a moment later.


@dataclass
class _Call:
    done: torch.cuda.Event | None = None  # None while the host is still launching it
    first_in_line: float | None = None


class Ranks:
    def __init__(self, group: Group) -> None:
        self.group = group
        self.failure: str | None = None
        self.on_close: list[Callable[[], object]] = []
        self.workers: list[subprocess.Popen[bytes]] = []
        self._folder: str | None = None
        self._calls: deque[_Call] = deque()
        self._ending = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="model-executor-ranks", daemon=True)

    def start(self, settings: WorkerSettings) -> None:
        """Workers on this machine. They meet in a file, which needs no port."""
        device_of(self.group.device, self.group.size - 1)  # Too few GPUs are refused before anything starts.
        self._folder = tempfile.mkdtemp(prefix="model-executor-")
        file = f"{self._folder}/store"
        self._store: dist.Store = dist.FileStore(file, -1)
        for rank in range(1, self.group.size):
            self.workers.append(start_worker(settings, rank, device_of(self.group.device, rank), file))
        self._connect(loopback=True)

    def join(self, place: Place) -> None:
        self._store = torchrun_store(place)
        for rank, common in enumerate(self.reports("started"), 1):
            if difference := place.difference(common):
                raise ConfigError(f"Rank {rank} has {difference}. Run the same command on every machine.")
        self._connect(place.loopback)

    def _connect(self, loopback: bool) -> None:
        self.meet("started")
        self.group.connect(self._store, loopback)
        self._watcher.start()

    def meet(self, stage: str, answer: str = "") -> None:
        """Wait for all, and then let them go on. So no timed call has to allow for a slow start."""
        self.reports(stage)
        self._store.set(stage, answer)

    def reports(self, stage: str) -> list[str]:
        """What each other rank has to say at this stage of its start, once all have reached it."""
        keys = [f"{stage}/{rank}" for rank in range(1, self.group.size)]
        deadline = time.monotonic() + PATIENCE.total_seconds()
        while keys and not self._store.check(keys):
            for rank, worker in enumerate(self.workers, 1):
                if worker.poll() is not None:
                    self._fail(self._loss_of(rank))
            if time.monotonic() > deadline:
                self._fail(f"Not all ranks have {stage} after {PATIENCE}")
            self.require_alive()
            time.sleep(0.02)
        return [self._store.get(key).decode() for key in keys]

    def require_alive(self) -> None:
        if self.failure is not None:
            raise RankError(self.failure)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        """For work that all ranks do together. Given up halfway it leaves them out of step, so Ctrl-C waits."""
        self.require_alive()
        with HeldInterrupt():
            call = _Call()
            if on_gpu := self.group.device.type == "cuda":
                self._calls.append(call)
            try:
                yield
            except BrokenLinkError as error:
                self._ending.wait(_VERDICT_SECONDS)
                self._fail(f"A rank died, or did not answer within {self._limit} ({error})")
                raise RankError(self.failure) from None
            except BaseException as error:
                self._fail(f"Rank 0 left a step with {type(error).__name__}: {error}")
                raise
            if on_gpu:
                call.done = torch.cuda.current_stream(self.group.device).record_event()

    def close(self) -> None:
        self._ending.set()
        self._end_workers()
        if self._watcher.is_alive() and self._watcher is not threading.current_thread():
            self._watcher.join()
        while self.on_close:
            self.on_close.pop()()
        self.group.abort()
        if self._folder is not None:
            shutil.rmtree(self._folder, ignore_errors=True)

    @property
    def _limit(self) -> str:
        return f"rank_timeout, {self.group.timeout.total_seconds():g} s"

    def _fail(self, cause: str) -> None:
        if not self._ending.is_set():
            self.failure = f"{cause.rstrip('.')}. All ranks are stopped: start the runner again."
            self._ending.set()
            logger.error("%s", printable(self.failure))
        self._end_workers()

    def _end_workers(self) -> None:
        for worker in self.workers:
            worker.kill()  # They hold nothing to save, and one that hangs would heed nothing less.
        for worker in self.workers:
            worker.wait()
            if worker.stdin is not None:
                worker.stdin.close()

    def _watch(self) -> None:
        """A thread of its own, so that a loss is noticed while the runner is idle, or waits for a GPU."""
        answer = GO_ON
        while answer == GO_ON:
            if self._ending.wait(_PULSE_SECONDS):
                answer = CLOSED if self.failure is None else FAILED
            for rank in range(1, self.group.size):
                began = time.monotonic()
                try:
                    self.group.pulse(torch.zeros(1, device="cpu"), rank, send=False)
                    self.group.pulse(torch.tensor([answer], device="cpu"), rank, send=True)
                except RuntimeError:
                    silent = time.monotonic() - began >= self.group.timeout.total_seconds()
                    self._fail(f"Rank {rank} did not answer within {self._limit}" if silent else self._loss_of(rank))
            if self._stuck():
                self._fail(f"A rank hangs: a step has not finished on the GPUs within {self._limit}")
        if answer == FAILED:
            self.group.abort()

    def _stuck(self) -> bool:
        """Nothing else times a collective inside a CUDA graph."""
        calls, now = self._calls, time.monotonic()
        with suppress(RuntimeError):  # After a device fault, the next step reports it.
            while calls and calls[0].done is not None and calls[0].done.query():
                calls.popleft()
        if not calls or self.group.patient:
            return False
        calls[0].first_in_line = since = calls[0].first_in_line or now
        return now - since > self.group.timeout.total_seconds()

    def _loss_of(self, rank: int) -> str:
        with suppress(RuntimeError):  # The store may be gone too.
            if not self._ending.is_set() and self._store.check([f"error/{rank}"]):
                return f"Rank {rank} failed: {self._store.get(f'error/{rank}').decode()}"
        return f"Rank {rank} died"
