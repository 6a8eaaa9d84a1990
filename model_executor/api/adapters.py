"""Adds adapters to a runner and removes them, at its start or while it serves."""

from __future__ import annotations

from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.kernels.low_rank import MAX_ADAPTERS
from model_executor.loaders.adapter_layout import check_shapes
from model_executor.loaders.peft_files import PeftFiles, StoredAdapter
from model_executor.loaders.peft_options import MERGE
from model_executor.loaders.peft_tensors import read_shapes
from model_executor.requests.adapter_names import AdapterNames
from model_executor.weights.weight_map import some_keys
from model_executor.worker.memory import memory_of
from model_executor.worker.warmup import Warmup
from model_executor.worker.worker import Worker


class AdapterControl:
    """Its caller must have sole use of the device."""

    def __init__(self, worker: Worker, warmup: Warmup) -> None:
        self._worker = worker
        self._warmup = warmup
        self.names = AdapterNames()

    def check(self, stored: StoredAdapter) -> None:
        """Comes before `add`, so that an adapter that cannot fit the model is not read."""
        if sealed := self._worker.model.sealed:
            raise ConfigError(f"Adapters need a model file, and {sealed}. {MERGE}")
        if self._worker.invariant:
            raise ConfigError(f"batch_invariant does not cover adapters. {MERGE}")
        check_shapes(self._worker.model, read_shapes(stored))

    def add(self, name: str | None, files: PeftFiles, *, warm_up: bool = False) -> None:
        """Without a name it is the model's own. With `warm_up`, any new launches are compiled and captured."""
        adapters = self._worker.adapters
        if name in self.names.all():
            raise ConfigError(f"There is an adapter {name!r} already. Remove it first, or choose another name.")
        self._free_idle()
        slot = next((slot for slot in range(1, MAX_ADAPTERS + 1) if slot not in adapters.loaded), None)
        if slot is None:
            raise ConfigError(f"A runner holds at most {MAX_ADAPTERS} adapters. Remove one first.")
        try:
            adapters.load(slot, [len(part) for part in files], files)
            changed = self._worker.fit_adapters()
            self._require_applied(slot, files)
            if changed and warm_up:
                self._warmup.compile()
                self._warmup.capture_graphs()
            self._require_room()
        except BaseException:
            if self._worker.link.failure is None:
                adapters.unload(slot)
                self._worker.fit_adapters()
            raise
        if name is None:
            self._worker.inputs.default_adapter = slot
        else:
            self.names.add(name, slot, files.digest())
        self._warmup.update_plan()

    def remove(self, name: str) -> None:
        self.names.remove(name)
        self._free_idle()

    def _free_idle(self) -> None:
        for slot in self.names.take_idle():
            self._worker.adapters.unload(slot)

    def _require_room(self) -> None:
        """Once the cache is sized, an adapter could take the memory that a later step needs. Rank 0 needs the most."""
        needed = self._warmup.working_bytes
        if needed and (free := memory_of(self._worker.device).free) < needed:
            raise ConfigError(
                f"The adapter would leave {free >> 20} MiB free, and the largest step needs {needed >> 20}. "
                "Remove another, name it in `adapters` at the start, or lower gpu_memory_utilization."
            )

    def _require_applied(self, slot: int, files: PeftFiles) -> None:
        """A tower runs outside the step, and a layer may read a matrix without its adapters. Dummy runs show both."""
        adapters = self._worker.adapters
        for rows in (1, 2):
            adapters.rows.reached.clear()
            self._warmup.adapted_run(rows)
            missed = [name for updates, name in adapters.loaded[slot].items() if updates not in adapters.rows.reached]
            if missed:
                raise CheckpointError(
                    f"The adapter {files.name.decode(errors='replace')} changes {some_keys(missed)}, where adapters "
                    f"are not implemented. {MERGE}"
                )
