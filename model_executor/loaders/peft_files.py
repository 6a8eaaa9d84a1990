"""A PEFT adapter's two files, from a folder or the hub."""

import json
import os
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from model_executor.config.settings import MAIN_BRANCH
from model_executor.core.checkpoint_file import read_json_object, read_start
from model_executor.core.errors import CheckpointError
from model_executor.loaders.hub import HubRepo
from model_executor.loaders.peft_options import PeftOptions
from model_executor.loaders.weight_files import ADAPTER_CONFIG

ADAPTER_WEIGHTS = "adapter_model.safetensors"


class PeftFiles(NamedTuple):
    """Read whole, so a trainer may write over the folder at once, and other ranks need not see it."""

    name: bytes  # for messages
    config: bytes  # JSON
    weights: bytes  # safetensors

    def digest(self) -> bytes:
        return sha256(sha256(self.config).digest() + sha256(self.weights).digest()).digest()


def read_adapter(source: str) -> PeftFiles:
    """From a folder or a hub id."""
    if os.path.isdir(source):
        return read_adapter_in(source, Path(source), None)
    if os.path.exists(source):
        raise CheckpointError(f"{source} is a file. Give the folder that holds {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}.")
    repo = HubRepo(source, MAIN_BRANCH)
    return read_adapter_in(source, repo.folder, repo)


def read_adapter_config(name: str, folder: Path, repo: HubRepo | None) -> dict[str, Any]:
    """`folder` is the repository's, if there is one."""
    if repo is not None:
        repo.fetch([ADAPTER_CONFIG])
    config = read_json_object(folder / ADAPTER_CONFIG)
    if not config:
        raise CheckpointError(f"{name} has no {ADAPTER_CONFIG}, or an empty one. Is it a PEFT adapter?")
    PeftOptions(name, config)  # What is not implemented is refused before any weights come.
    return config


def read_adapter_in(name: str, folder: Path, repo: HubRepo | None) -> PeftFiles:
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
    files = PeftFiles(os.fsencode(name), json.dumps(config).encode(), path.read_bytes())
    if repo is not None:
        repo.keep()
    return files
