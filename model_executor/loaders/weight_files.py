"""Which of a checkpoint's files hold its weights."""

import os
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from model_executor.core.checkpoint_file import path_inside, read_json_object
from model_executor.core.errors import CheckpointError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
_NUMBERED = re.compile(r"(.*-)(\d{1,5})-of-(\d{1,5})\.safetensors")
_NOT_THE_MODEL = ("consolidated", "adapter_", ".")  # another format's copy, a LoRA adapter, a file manager's notes
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pdparams")
_TRAINER_STATE = ("training_args", "optimizer", "scheduler", "rng_state", "scaler")
ADAPTER_CONFIG = "adapter_config.json"
NAMED_WEIGHTS = "transformers_weights"  # the key of config.json that names a file or an index in place of the usual


def has_weights(files: Collection[str]) -> bool:
    """Whether any of a folder's files could hold a model's own weights."""
    own = [name for name in files if not name.startswith((*_NOT_THE_MODEL, *_TRAINER_STATE)) and "/" not in name]
    return any(name.endswith((".safetensors", ".index.json", *_PICKLES)) for name in own)


def named_weights(folder: Path, config: Mapping[str, Any]) -> str | None:
    name = config.get(NAMED_WEIGHTS)
    if name is None:
        return None
    path = path_inside(folder, name, f"config.json's {NAMED_WEIGHTS}")
    if not name.endswith((".safetensors", ".safetensors.index.json")):
        raise CheckpointError(f"config.json's {NAMED_WEIGHTS} names {name!r}, which is no safetensors file or index.")
    return path.relative_to(folder).as_posix()


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def shard_names(folder: Path, files: Collection[str] | None = None) -> list[str]:
    """The files that hold the weights, chosen from `files` (by default, what the folder holds)."""
    files = os.listdir(folder) if files is None else files
    indexed = sorted(set(read_index(folder).values()))
    # As in transformers, the single file wins: saving over a sharded model leaves the old index behind.
    if SINGLE in files and SINGLE not in indexed:
        return [SINGLE]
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
    raise CheckpointError(f"{folder} has no weights: expected {SINGLE}, or {INDEX} and its shards.")


def read_index(folder: Path, name: str = INDEX) -> dict[str, str]:
    """Each tensor's shard. Empty if there is no index."""
    path = folder / name
    if not os.path.lexists(path):
        return {}
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map or not all(isinstance(s, str) for s in weight_map.values()):
        raise CheckpointError(f"{path} has no `weight_map` from tensor names to file names.")
    for shard in set(weight_map.values()):
        path_inside(folder, shard, name)
    return weight_map
