"""The adapters on one device. Each has a slot, by which a step's rows name it. Slot 0 is the base model."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_executor.core.errors import CheckpointError, ConfigError, ModelExecutorError
from model_executor.core.request import CachedSequence
from model_executor.kernels.low_rank import Updates
from model_executor.layers.low_rank import LowRank, RowAdapters
from model_executor.loaders.adapter_layout import Matrix, lay_out
from model_executor.loaders.peft_files import PeftFiles
from model_executor.loaders.peft_tensors import PeftTensors, read_tensors
from model_executor.models import Model
from model_executor.worker.inputs import Chunks, StepInputs
from model_executor.worker.link import Link
from model_executor.worker.transfer import upload

_SENT_AT_ONCE = 32 << 20  # bytes


class Adapters:
    """Every rank makes the same calls. Only the matrices that some adapter changes get further launches."""

    def __init__(self, model: Model, inputs: StepInputs, link: Link) -> None:
        self._inputs = inputs
        self._model = model
        self._link = link
        self._device = model.embed_tokens.weight.device
        self._updates: dict[Matrix, Updates] = {}
        self._fitted: dict[Updates, int] = {}  # the ranks at the last `fit`
        self.rows = RowAdapters()
        self.loaded: dict[int, dict[Updates, str]] = {}  # for each slot, what it changes, and a name for that
        self.on_embeddings: LowRank | None = None
        self._on_head = False

    @property
    def default(self) -> int:
        return self._inputs.default_adapter

    @property
    def modes(self) -> tuple[bool, ...]:
        """The values that a step's `adapted` can have."""
        if self.default:
            return (True,)
        return (False, True) if self.loaded else (False,)

    def needed_by(self, chunks: Chunks) -> bool:
        return bool(self.loaded) and (self.default > 0 or any(chunk.sequence.adapter for chunk in chunks))

    def head_slots(self, rows: int, owners: Sequence[CachedSequence]) -> Tensor | None:
        """Each of `owners` has equally many of the rows. Without any, the rows are the model's own."""
        if not self._on_head:
            return None
        slots = np.array([owner.adapter or self.default for owner in owners] or [self.default], np.int32)
        return upload(slots.repeat(rows // len(slots)), self._device)

    def load(self, slot: int, sizes: Sequence[int], files: PeftFiles | None = None) -> None:
        """Only rank 0 has the files, which have these sizes. If any rank cannot load them, none does."""
        failure: ModelExecutorError | None = None
        with self._link.together("adapters.load", slot, sizes):
            files = PeftFiles(*map(self._shared, sizes, files or [b""] * len(sizes)))
            try:
                self._put(slot, read_tensors(files))
            except ModelExecutorError as error:
                failure = error
            except torch.OutOfMemoryError:
                failure = ConfigError("No memory is left for the adapter. Lower gpu_memory_utilization.")
            failures = torch.tensor([float(failure is not None)], device=self._device)
            self._link.add_up(failures)
            if not failures.item():
                return
            self._remove(slot)
        if self._link.leads:
            raise failure or CheckpointError("The adapter does not fit another rank's weights or memory.")

    def unload(self, slot: int) -> None:
        """The launches stay as they are, for the next adapter of its kind."""
        with self._link.together("adapters.unload", slot):
            self._remove(slot)

    def fit(self) -> bool:
        """Leave only the launches that the loaded adapters need. Returns whether they have changed since last time."""
        for matrix, updates in list(self._updates.items()):
            updates.fit()
            if not updates.rank:
                del self._updates[matrix]
                del matrix.layer.__dict__["low_ranks"][matrix.name]
        self.on_embeddings = getattr(self._model.embed_tokens, "low_ranks", {}).get("weight")
        self._on_head = bool(getattr(getattr(self._model, "lm_head", None), "low_ranks", None))
        before = self._fitted
        self._fitted = {updates: updates.rank for updates in self._updates.values()}
        return before != self._fitted

    def _put(self, slot: int, adapter: PeftTensors) -> None:
        self.loaded[slot] = {}
        for matrix, (factors, source) in lay_out(self._model, adapter).items():
            if matrix not in self._updates:
                self._updates[matrix] = Updates(matrix.stacked, matrix.inputs, self._device)
                low_ranks = matrix.layer.__dict__.setdefault("low_ranks", {})
                low_ranks[matrix.name] = LowRank(self._updates[matrix], self.rows)
            updates = self._updates[matrix]
            self.loaded[slot][updates] = source
            updates.put(slot, factors._replace(down=factors.down.to(self._device), up=factors.up.to(self._device)))

    def _remove(self, slot: int) -> None:
        for updates in self.loaded.pop(slot, ()):
            updates.remove(slot)

    def _shared(self, size: int, content: bytes) -> bytes:
        """Rank 0's bytes, on every rank."""
        if self._link.size == 1:
            return content
        parts = []
        for start in range(0, size, _SENT_AT_ONCE):
            part = bytearray(content[start : start + _SENT_AT_ONCE] or min(_SENT_AT_ONCE, size - start))
            tensor = torch.frombuffer(part, dtype=torch.uint8).to(self._device)
            self._link.share(tensor)
            parts.append(tensor.cpu().numpy().tobytes())
        return b"".join(parts)
