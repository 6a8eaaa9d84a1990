"""A runner inside a training loop: new weights, sleep and waking, each between requests."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor

from model_executor.core.errors import RequestError, UnavailableError
from model_executor.engine.loop import Engine
from model_executor.loaders.updates import Place, Tensors
from model_executor.weights.weight_map import some_keys
from model_executor.worker.live_weights import LiveWeights

_ASLEEP = "The runner is asleep. Call wake() first."
_HALF_UPDATED = (
    "An update of the weights failed midway, so they are part old and part new. Call update_weights again, with the "
    "tensors that it had written ({}), or with all the model's others ({})."
)


@dataclass
class _Unfinished:
    """What updates have written since the weights were last sound.

    Nobody knows what a failed update had still to send. It is made good once all that it has touched is written over,
    or once no weight is left that it could have been meant for.
    """

    doubtful: set[str] = field(default_factory=set)  # touched by an update that has not succeeded
    written: set[str] = field(default_factory=set)


class TrainingControl:
    """Any thread may call it. The calls take turns."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._live = LiveWeights(engine.worker)
        self._turn = threading.Lock()
        self._unfinished = _Unfinished()

    def update_weights(self, tensors: Tensors) -> None:
        with self._own_turn():
            if self._live.asleep:
                raise UnavailableError(_ASLEEP)
            placed = self._live.updates.placed(tensors)
            with self._between_requests("update_weights"):
                self._live.synchronize()
                self._write(placed)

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

    def _write(self, placed: Iterable[tuple[Place, Tensor]]) -> None:
        live, unfinished = self._live, self._unfinished
        own: set[str] = set()
        for place, tensor in placed:
            if not own:
                self._engine.cache.forget_all()
            parts = live.updates.parts(place)
            own.update(parts)
            unfinished.doubtful.update(parts)
            unfinished.written.difference_update(parts)  # A write may itself fail halfway.
            live.write(place, tensor)
            unfinished.written.update(parts)
        if own:
            live.finish_update()
            unfinished.doubtful -= own
            if not unfinished.doubtful or not self._unwritten():
                self._unfinished = _Unfinished()

    def _unwritten(self) -> set[str]:
        return self._live.updates.all_parts() - self._unfinished.written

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
        if not self._unfinished.doubtful:
            return None
        choices = self._unfinished.doubtful, self._unwritten()
        return _HALF_UPDATED.format(*(some_keys(sorted(names)) or "any one will do" for names in choices))

    def _require_no_session(self, action: str) -> None:
        if count := len(self._engine.sessions):
            raise RequestError(f"{action} would spoil the KV cache of {count} open session(s). Close them first.")
