"""Where weights come from: a folder of safetensors files, or a state dict in memory."""

import os
import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from torch import Tensor

from model_executor.layers.weight_map import as_weight
from model_executor.types.checkpoint_file import path_inside, read_json_object, read_start
from model_executor.types.errors import CheckpointError

_SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d{1,5})-of-(\d{1,5})\.safetensors")
_NOT_THE_MODEL = ("consolidated", "adapter_", ".")  # another format's copy, a LoRA adapter, a file manager's notes
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pdparams")


class TensorSource(ABC):
    """Named tensors, whose shapes are known before any is read."""

    shapes: dict[str, tuple[int, ...]]

    @abstractmethod
    def read_stored(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        """Yield the named tensors in the order that is cheapest. They may share the source's memory: copy them."""

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, Tensor]]:
        """The same, as floating-point tensors."""
        return ((name, as_weight(name, value)) for name, value in self.read_stored(names))


class SafetensorsSource(TensorSource):
    """Checks every shard's header on opening, and has one shard open at a time on reading."""

    def __init__(self, folder: Path, shards: list[str] | None = None) -> None:
        self.shapes = {}
        self._shard_of: dict[str, Path] = {}
        shards = shards or shard_names(folder)
        for shard in shards:
            with _open_shard(path := path_inside(folder, shard, "The checkpoint")) as file:
                for name in file.keys():  # noqa: SIM118  It is no dict.
                    if self._shard_of.setdefault(name, path) != path:
                        raise CheckpointError(f"{name} is in two shards, {self._shard_of[name]} and {path.name}.")
                    self.shapes[name] = tuple(file.get_slice(name).get_shape())
        for name, shard in _read_index(folder).items():
            if shard in shards and self._shard_of.get(name) != folder / shard:
                raise CheckpointError(f"{folder / INDEX} is stale: it puts {name} in {shard}, which does not hold it.")

    def read_stored(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        by_shard = defaultdict(list)
        for name in names:
            by_shard[self._shard_of[name]].append(name)
        for path in sorted(by_shard):
            with _open_shard(path) as shard:
                for name in by_shard[path]:
                    yield name, shard.get_tensor(name)


class StateDictSource(TensorSource):
    """Tensors or numpy arrays that the caller holds. Tensors stay on their device, and the mapping is not changed."""

    def __init__(self, mapping: Mapping[str, Any]) -> None:
        if not isinstance(mapping, Mapping):
            raise CheckpointError(f"state_dict must map names to tensors, but is a {type(mapping).__name__}.")
        self._values = dict(mapping)
        for name, value in self._values.items():
            if not isinstance(name, str) or not isinstance(value, Tensor | np.ndarray):
                raise CheckpointError(f"state_dict must map names to tensors; {name!r} is a {type(value).__name__}.")
            if isinstance(value, Tensor) and value.is_meta:
                raise CheckpointError(f"state_dict[{name!r}] is on the meta device, so it has no values.")
        self.shapes = {name: tuple(value.shape) for name, value in self._values.items()}

    def read_stored(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        for name in names:
            yield name, self._values[name]


def shard_names(folder: Path, files: Collection[str] | None = None) -> list[str]:
    """The files that hold the weights, chosen from `files` (by default, what the folder holds)."""
    files = os.listdir(folder) if files is None else files
    indexed = sorted(set(_read_index(folder).values()))
    # As in transformers, the single file wins: saving over a sharded model leaves the old index behind.
    if _SINGLE in files and _SINGLE not in indexed:
        return [_SINGLE]
    if indexed:
        return indexed
    loose = {name for name in files if name.endswith(".safetensors") and "/" not in name}
    loose = {name for name in loose if not name.startswith(_NOT_THE_MODEL)}
    if numbered := {(m[1], len(m[2]), m[3]) for name in loose if (m := _NUMBERED.fullmatch(name))}:
        return sorted(
            f"{stem}{i:0{digits}}-of-{total}.safetensors"
            for stem, digits, total in numbered
            for i in range(1, int(total) + 1)
        )
    if loose:
        return sorted(loose)
    if pickles := sorted(name for name in files if name.endswith(_PICKLES) and name != "training_args.bin"):
        raise CheckpointError(
            f"{folder} has its weights only as a pickle ({pickles[0]}), which could run code when read. Convert it: "
            "load the model with transformers and call save_pretrained(), which writes safetensors."
        )
    raise CheckpointError(f"{folder} has no weights: expected {_SINGLE}, or {INDEX} and its shards.")


def tensor_names(folder: Path) -> Collection[str]:
    """From the index or the headers that the folder holds. Empty where it has neither, whole and readable."""
    try:
        index = {} if (folder / _SINGLE).exists() else _read_index(folder)
        return index or SafetensorsSource(folder).shapes
    except CheckpointError:
        return ()


def _read_index(folder: Path) -> dict[str, str]:
    """Each tensor's shard. Empty if there is no index."""
    path = folder / INDEX
    if not os.path.lexists(path):
        return {}
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(s, str) for s in weight_map.values()):
        raise CheckpointError(f"{path} has no `weight_map` from tensor names to file names.")
    for shard in set(weight_map.values()):
        path_inside(folder, shard, INDEX)
    return weight_map


@contextmanager
def _open_shard(path: Path) -> Iterator[Any]:
    if not os.path.lexists(path):
        stale = f", or replace {INDEX} if that is stale" if path.with_name(INDEX).exists() else ""
        raise CheckpointError(f"The shard {path} is missing. Download or copy it again{stale}.")
    read_start(path)
    try:
        with safe_open(path, framework="pt") as shard:
            yield shard
    except (SafetensorError, OSError) as error:
        raise CheckpointError(f"{path} is truncated or damaged ({error}). Download it again.") from None
