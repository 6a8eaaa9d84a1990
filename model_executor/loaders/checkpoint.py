"""A model folder or hub id, opened without touching its weights."""

import logging
import os
from collections.abc import Collection, Mapping
from copy import copy
from pathlib import Path
from typing import Any, Self

from model_executor.config.settings import MAIN_BRANCH, Settings
from model_executor.core.checkpoint_file import read_json_object
from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.core.generation_config import without_refused_keys
from model_executor.loaders.architectures import with_architectures
from model_executor.loaders.generation_config import GENERATION_CONFIG, read_generation_config
from model_executor.loaders.hub import PROCESSOR_FILES, HubRepo
from model_executor.loaders.manifest import read_manifest
from model_executor.loaders.overrides import with_overrides
from model_executor.loaders.peft_files import StoredAdapter, find_adapter, find_adapter_in, read_adapter_config
from model_executor.loaders.peft_options import MERGE
from model_executor.loaders.quantized_formats.modelopt import with_modelopt_config
from model_executor.loaders.tensors import SafetensorsSource
from model_executor.loaders.tokenizer import has_tokenizer
from model_executor.loaders.weight_files import (
    ADAPTER_CONFIG,
    INDEX,
    SINGLE,
    has_weights,
    is_index,
    named_weights,
    read_index,
    shard_names,
)

logger = logging.getLogger(__name__)


class Checkpoint:
    """`folder` holds the configs and the tokenizer. A hub model's weights arrive when `tensors` is called.

    Given an adapter's folder, it is the adapter's base. `adapter` names the one that the model is to run with.
    """

    def __init__(self, model: str, revision: str = MAIN_BRANCH, overrides: Mapping[str, Any] | None = None) -> None:
        self._open(model, revision)
        self.adapter = model if ADAPTER_CONFIG in self._files() else None
        self._adapter_place = self.folder, self._repo
        self.tokenizer_folder = self.folder
        if self.adapter is not None:
            self._open_base()
        self.manifest = read_manifest(self.folder)  # first, since a newer format may have other files
        stored = read_json_object(self.folder / "config.json")
        if not stored:
            raise CheckpointError(f"{self.folder / 'config.json'} is missing or empty. Is this a model's folder?")
        self.config = with_architectures(with_overrides(with_modelopt_config(stored, self.folder), overrides or {}))
        self.generation_config = read_generation_config(self.folder, self.config)
        if self.manifest is not None:
            self.generation_config = without_refused_keys(self.generation_config)

    def _open(self, model: str, revision: str) -> None:
        path = Path(os.path.expanduser(model))
        if os.path.exists(path) and not os.path.isdir(path):
            raise CheckpointError(f"{model} is a file. Give the folder that holds config.json and the weights.")
        if os.path.isdir(path) and revision != MAIN_BRANCH:
            raise ConfigError(f"revision is {revision!r}, but {model} is a folder, which has none. Leave it out.")
        self._model = model
        self._repo = None if os.path.isdir(path) else HubRepo(model, revision)
        self.folder = self._repo.folder if self._repo else path.absolute()

    def _open_base(self) -> None:
        """Go on to the base that the adapter names, unless it lies beside one."""
        config = read_adapter_config(self._model, self.folder, self._repo)
        if (self.folder / "config.json").exists() and has_weights(self._files()):
            return
        base = config.get("base_model_name_or_path")
        try:
            if not base:
                raise CheckpointError("Its base_model_name_or_path is empty.")
            checked = Settings(base, config.get("revision") or MAIN_BRANCH)
            self._open(checked.model, MAIN_BRANCH if os.path.isdir(checked.model) else checked.revision)
            if ADAPTER_CONFIG in self._files():
                raise CheckpointError(f"{base} has an adapter of its own.")
        except (CheckpointError, ConfigError) as error:
            raise CheckpointError(
                f"{self.adapter} is an adapter, whose base cannot be opened: {error} "
                "Give the base as the model, and the adapter in `adapters`."
            ) from None
        if not has_tokenizer(self.tokenizer_folder):
            self.tokenizer_folder = self.folder

    def for_pooling(self) -> Self:
        """sentence-transformers saves its own files beside an adapter. They win over the base's."""
        folder, repo = self._adapter_place
        if not (folder / "modules.json").exists():
            return self
        view = copy(self)
        vars(view).update(folder=folder, _repo=repo)
        return view

    def find_adapters(self, settings: Settings) -> dict[str | None, StoredAdapter]:
        """The model's own, under None, and those of the setting."""
        found: dict[str | None, StoredAdapter] = {}
        if self.adapter is not None:
            found[None] = find_adapter_in(self.adapter, *self._adapter_place)
        return found | {name: find_adapter(source) for name, source in settings.adapters.items()}

    def refuse_adapters(self, settings: Settings, command: str) -> None:
        """For a command that works on the base weights alone."""
        if self.adapter is not None or settings.adapters:
            cause = "adapters is set" if self.adapter is None else f"{self.adapter} holds an adapter ({ADAPTER_CONFIG})"
            raise ConfigError(f"{cause}, but {command} does not take adapters. {MERGE}")

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return cls(settings.model, settings.revision, settings.config_overrides)

    def fill_in(self, settings: Settings) -> Settings:
        """The settings to run it with: an export supplies those that the user left open."""
        return settings if self.manifest is None else self.manifest.fill_in(settings)

    def unavailable(self, *alternatives: str) -> str | None:
        """Of files that can each hold a setting, one that a hub model may have, though its cached copy does not.

        None means that the folder is whole in this respect: a file that it lacks does not exist.
        """
        return self._repo.unavailable(*alternatives) if self._repo else None

    def unavailable_media_settings(self) -> str | None:
        return self.unavailable(*PROCESSOR_FILES)

    def warn_of_unavailable_defaults(self) -> None:
        if self.unavailable(GENERATION_CONFIG):
            logger.warning(
                "The hub cannot be reached, and the cache has no %s of %s. If the model has one, its end tokens and "
                "sampling defaults are not in use.",
                GENERATION_CONFIG,
                self._model,
            )

    def tensors(self) -> SafetensorsSource:
        index = self._index()
        shards = self._shards(index)
        if self._repo:
            self._repo.fetch(shards)
        source = SafetensorsSource(self.folder, shards, index)
        if self._repo:
            self._repo.keep()
        return source

    def tensor_names(self) -> Collection[str]:
        """From the index or the headers, without a download. Empty where neither is here, whole and readable."""
        index = self._index()
        try:
            shards = self._shards(index)
            indexed = {} if shards == [SINGLE] else read_index(self.folder, index)
            if set(indexed.values()) == set(shards):
                return indexed
            return SafetensorsSource(self.folder, shards, index).shapes
        except CheckpointError:
            return ()

    def _files(self) -> Collection[str]:
        return self._repo.files if self._repo and self._repo.files else os.listdir(self.folder)

    def _named_weights(self) -> str | None:
        return None if self.manifest else named_weights(self.folder, self.config)

    def _index(self) -> str:
        """The name of the index, which need not exist unless config.json names it."""
        named = self._named_weights()
        if named is None or not is_index(named):
            return INDEX
        if self._repo:
            self._repo.fetch([named])
        if not os.path.lexists(self.folder / named):
            raise CheckpointError(f"{self.folder / named} is missing, though config.json names it.")
        return named

    def _shards(self, index: str) -> list[str]:
        if listed := [name for name in (self.manifest.files if self.manifest else ()) if name.endswith(".safetensors")]:
            return listed
        named = self._named_weights()
        if named is None:
            return shard_names(self.folder, self._files())
        return sorted(set(read_index(self.folder, index).values())) if is_index(named) else [named]
