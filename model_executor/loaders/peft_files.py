"""A PEFT adapter's two files, from a folder or the hub."""

import json
import os
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from model_executor.config.settings import MAIN_BRANCH
from model_executor.core.checkpoint_file import read_json_object, read_start
from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.core.host_memory import free_bytes_with_swap
from model_executor.loaders.hub import HubRepo
from model_executor.loaders.peft_options import MERGE, PeftOptions
from model_executor.loaders.weight_files import ADAPTER_CONFIG

ADAPTER_WEIGHTS = "adapter_model.safetensors"


class PeftFiles(NamedTuple):
    """Read whole, so a trainer may write over the folder at once, and other ranks need not see it."""

    name: bytes  # for messages
    config: bytes  # JSON
    weights: bytes  # safetensors

    def digest(self) -> bytes:
        return sha256(sha256(self.config).digest() + sha256(self.weights).digest()).digest()


class StoredAdapter(NamedTuple):
    """Its weights are on the disk, and not yet read."""

    name: str
    config: dict[str, Any]
    path: Path  # of the weights

    def read(self) -> PeftFiles:
        return PeftFiles(os.fsencode(self.name), json.dumps(self.config).encode(), self.path.read_bytes())


def find_adapter(source: str) -> StoredAdapter:
    """From a folder or a hub id."""
    if os.path.isdir(source):
        return find_adapter_in(source, Path(source), None)
    if os.path.exists(source):
        raise CheckpointError(f"{source} is a file. Give the folder that holds {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}.")
    repo = HubRepo(source, MAIN_BRANCH)
    return find_adapter_in(source, repo.folder, repo)


def read_adapter_config(name: str, folder: Path, repo: HubRepo | None) -> dict[str, Any]:
    """`folder` is the repository's, if there is one."""
    if repo is not None:
        repo.fetch([ADAPTER_CONFIG])
    config = read_json_object(folder / ADAPTER_CONFIG)
    if not config:
        raise CheckpointError(f"{name} has no {ADAPTER_CONFIG}, or an empty one. Is it a PEFT adapter?")
    PeftOptions(name, config)  # What is not implemented is refused before any weights come.
    return config


def find_adapter_in(name: str, folder: Path, repo: HubRepo | None) -> StoredAdapter:
    config = read_adapter_config(name, folder, repo)
    if repo is not None:
        repo.fetch([ADAPTER_WEIGHTS])
    path = folder / ADAPTER_WEIGHTS
    if not os.path.lexists(path):
        raise CheckpointError(
            f"The adapter {name} has no {ADAPTER_WEIGHTS}. Pickled weights, such as adapter_model.bin, are not read: "
            "load them with PEFT and save them again."
        )
    read_start(path)
    size, free = path.stat().st_size, free_bytes_with_swap()
    if 2 * size > free:  # Its bytes and its tensors are held together.
        raise ConfigError(
            f"{ADAPTER_WEIGHTS} of {name} has {size >> 20:,} MiB, but may take at most half of the {free >> 20:,} MiB "
            f"that the host has free. {MERGE}"
        )
    if repo is not None:
        repo.keep()
    return StoredAdapter(name, config, path)
