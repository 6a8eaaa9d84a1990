"""What a trainer asks of every rank: to take new weights, and to leave the device for a while."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from model_executor.core.batch import StepShape
from model_executor.core.errors import ConfigError
from model_executor.loaders.load import derive_weights
from model_executor.loaders.updates import Place, WeightUpdates
from model_executor.worker.sleep import Released
from model_executor.worker.worker import Worker

_NO_HOST_MEMORY = "The host has no memory for the weights, so the runner stays awake."
_NO_DEVICE_MEMORY = (
    "The device has no room for the weights and the KV cache, so the runner sleeps on. Free the trainer's memory, "
    "or start the runner with a lower gpu_memory_utilization or kv_cache_tokens."
)


class LiveWeights:
    """Rank 0 calls it, with no request running, and the other ranks repeat the calls."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self.updates = WeightUpdates(worker.model)
        self._released: Released | None = None
        self._graphed: list[StepShape] = []

    @property
    def asleep(self) -> bool:
        return self._released is not None

    def write(self, place: Place, tensor: Tensor) -> None:
        link = self._worker.link
        with link.together("live.receive", place, tensor.shape, str(tensor.dtype).removeprefix("torch.")):
            if link.size > 1:
                tensor = tensor.to(self._worker.device).contiguous()
                link.share(tensor)
            self.updates.write(place, tensor)

    def receive(self, place: Sequence[Any], shape: Sequence[int], dtype: str) -> None:
        """`write`, on the other ranks."""
        self.write(Place(*place), torch.empty(shape, dtype=getattr(torch, dtype), device=self._worker.device))

    def finish_update(self) -> None:
        with self._worker.link.together("live.finish_update"):
            derive_weights(self._worker.model)
            self.synchronize()

    def sleep(self) -> None:
        worker = self._worker
        with worker.link.together("live.sleep"):
            copied = self._on_all_ranks(self._copy_to_host)
            if copied:
                self._release()
            else:
                self._released = None
        if not copied and worker.link.leads:
            raise ConfigError(_NO_HOST_MEMORY)

    def wake(self) -> None:
        worker, released = self._worker, self._released
        assert released is not None
        with worker.link.together("live.wake"):
            restored = self._on_all_ranks(released.restore)
            if restored:
                worker.storage.clear_first_units()
                self.synchronize()
                self._released = None
            else:
                self._release()
        if not restored and worker.link.leads:
            raise ConfigError(_NO_DEVICE_MEMORY)

    def capture_again(self) -> None:
        """On rank 0, after `wake`: the graphs that there were."""
        shapes, self._graphed = self._graphed, []
        for shape in sorted(shapes, key=lambda shape: -shape.rows):
            self._worker.capture(*shape)

    def synchronize(self) -> None:
        """With all of the device's streams, since a trainer may have its own."""
        if self._worker.device.type == "cuda":
            torch.cuda.synchronize(self._worker.device)

    def _copy_to_host(self) -> None:
        worker = self._worker
        self._released = Released((*worker.modules().parameters(), *worker.step_buffers()), worker.scratch())
        self.synchronize()

    def _release(self) -> None:
        assert self._released is not None
        self.synchronize()
        if (graphs := self._worker.graphs) is not None:  # They hold the old addresses.
            self._graphed += [shape for shape in graphs.captured if isinstance(shape, StepShape)]
            graphs.drop(list(graphs.captured))
        self._released.release()
        if self._worker.device.type == "cuda":
            torch.cuda.empty_cache()

    def _on_all_ranks(self, allocate: Callable[[], None]) -> bool:
        """Whether every rank had the memory."""
        failures = torch.zeros(1, device=self._worker.device)
        try:
            allocate()
        except (RuntimeError, MemoryError) as error:
            if not isinstance(error, MemoryError) and "memory" not in str(error):  # Each allocator has its own words.
                raise
            failures += 1
        self._worker.link.add_up(failures)
        return not failures.item()
