"""A runner inside a training loop: new weights, sleep and waking, each between requests."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from model_executor.core.errors import RequestError, UnavailableError
from model_executor.engine.loop import Engine
from model_executor.loaders.updates import Tensors
from model_executor.worker.live_weights import LiveWeights

_ASLEEP = "The runner is asleep. Call wake() first."
_HALF_UPDATED = (
    "An update of the weights failed midway, so they are part old and part new. Call update_weights again, with the "
    "remaining tensors or with all."
)


class TrainingControl:
    """Any thread may call it. The calls take turns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._live = LiveWeights(engine.worker)
        self._turn = threading.Lock()
        self._half_updated = False

    def update_weights(self, tensors: Tensors) -> None:
        with self._own_turn():
            if self._live.asleep:
                raise UnavailableError(_ASLEEP)
            placed = self._live.updates.placed(tensors)
            with self._between_requests("update_weights"):
                self._live.synchronize()
                written = False
                for place, tensor in placed:
                    if not written:
                        self._engine.cache.forget_all()
                    self._half_updated = written = True
                    self._live.write(place, tensor)
                if written:
                    self._live.finish_update()
                    self._half_updated = False

    def sleep(self) -> None:
        with self._own_turn():
            if not self._live.asleep:
                with self._between_requests("sleep"):
                    self._engine.cache.forget_all()
                    self._live.sleep()

    def wake(self) -> None:
        with self._own_turn(), self._changing():
            if self._live.asleep:
                self._live.wake()
                self._live.capture_again()

    def reset_prefix_cache(self) -> None:
        with self._engine.exclusive(even_if_unavailable=True):
            self._engine.cache.forget_all()

    def require_available(self) -> None:
        """Never waits, so a request may still be refused."""
        if (reason := self._engine.unavailable) is not None:
            raise UnavailableError(reason)

    @contextmanager
    def _own_turn(self) -> Iterator[None]:
        self._require_callable()  # A call from inside another would wait for ever.
        with self._turn:
            self._require_callable()
            yield

    def _require_callable(self) -> None:
        """The runner is not closed, and this thread is not inside it."""
        with self._engine.exclusive(even_if_unavailable=True):
            pass

    @contextmanager
    def _between_requests(self, action: str) -> Iterator[None]:
        engine = self._engine
        with engine.exclusive(even_if_unavailable=True):
            self._require_no_session(action)
        with engine.drained(), self._changing():
            self._require_no_session(action)  # Another thread may have opened one meanwhile.
            yield

    @contextmanager
    def _changing(self) -> Iterator[None]:
        engine = self._engine
        with engine.exclusive(even_if_unavailable=True), torch.inference_mode(False), torch.no_grad():
            try:
                yield
            finally:
                engine.unavailable = self._why_unavailable()

    def _why_unavailable(self) -> str | None:
        if self._live.asleep:
            return _ASLEEP
        return _HALF_UPDATED if self._half_updated else None

    def _require_no_session(self, action: str) -> None:
        if count := len(self._engine.sessions):
            raise RequestError(f"{action} would spoil the KV cache of {count} open session(s). Close them first.")
