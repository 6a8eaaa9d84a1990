"""The file that makes a folder an export. docs/export.md gives the format; every version of it must stay readable."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from model_executor.config.plugin_names import module_name
from model_executor.config.settings import Settings, load_settings
from model_executor.config.spelling import ALL_WEIGHTS
from model_executor.core.checkpoint_file import read_json_object
from model_executor.core.errors import CheckpointError, ConfigError, RequestError
from model_executor.core.params import SamplingParams
from model_executor.loaders.plugins import ENTRY_POINTS

MANIFEST = "model_executor.json"
FORMAT_VERSION = 1
SAMPLING_SECTION = "model_executor"  # of generation_config.json: the defaults that transformers has no name for
SETTINGS = ("runner", "dtype", "max_model_len", "max_pixels", "quantization", "plugins", "layers")
_NOTICES = ("LICENSE", "NOTICE")
_LARGE = (".safetensors", ".pt2")  # A hub model's shards arrive later, and are checked then.
_FIELDS = {"settings": dict, "tied_head": bool, "packed": dict, "files": list}


@dataclass(frozen=True)
class Manifest:
    settings: Settings  # `SETTINGS` and the sampling section; the rest are defaults
    tied_head: bool  # the embedding serves as the head, which is not stored
    packed: Mapping[str, Any]  # each quantised weight's format and group
    files: tuple[str, ...]

    def fill_in(self, given: Settings) -> Settings:
        """`given`, with the export's value for each setting that it leaves open."""
        own = self.settings
        self._require_allowed(given)
        plugins = {module_name(plugin): plugin for plugin in given.plugins}
        try:
            sampling = SamplingParams(**own.sampling.given() | given.sampling.given())
        except RequestError as error:
            raise ConfigError(f"sampling, with the export's defaults: {error}") from None
        return replace(
            given,
            runner=own.runner if given.runner == "auto" else given.runner,
            dtype=own.dtype if given.dtype == "auto" else given.dtype,
            max_model_len=given.max_model_len or own.max_model_len,
            max_pixels=given.max_pixels or own.max_pixels,
            quantization={**own.quantization, **given.quantization},
            plugins=tuple(dict.fromkeys((*(plugins.get(name, name) for name in own.plugins), *given.plugins))),
            layers={**own.layers, **given.layers},
            sampling=sampling,
        )

    def _require_allowed(self, given: Settings) -> None:
        own = self.settings
        # Importing a module runs it, and a folder from elsewhere must not choose what runs.
        trusted = {*map(module_name, given.plugins), *(point.module for point in entry_points(group=ENTRY_POINTS))}
        if unknown := [name for name in own.plugins if name not in trusted]:
            raise ConfigError(
                f"{given.model} was exported with the plugins {unknown}, and a folder may not choose code to run. "
                "If you trust them, name them in `plugins` (--plugins), or install them as entry points."
            )
        for part, scheme in given.quantization.items():
            if part != "kv_cache" and scheme != own.quantization.get(part, own.quantization.get(ALL_WEIGHTS, "none")):
                raise ConfigError(
                    f"quantization.{part} is {scheme}, but {given.model} is an export, whose weights load as they are "
                    "stored (`inspect` shows how). Leave it out, or export the original again."
                )


def read_manifest(folder: Path) -> Manifest | None:
    """None where the folder is no export."""
    path = folder / MANIFEST
    if not path.exists():
        return None
    content = read_json_object(path)
    if type(version := content.get("format_version")) is not int or version < 1:
        raise CheckpointError(f"{path} has no valid format_version. Export the model again.")
    if version > FORMAT_VERSION:
        raise CheckpointError(
            f"{folder} was exported in format version {version}, but this release reads up to {FORMAT_VERSION}. "
            "Upgrade model-executor, or export the model again with this release."
        )
    for name, kind in _FIELDS.items():
        if not isinstance(content.get(name), kind):
            raise CheckpointError(f"{path} is damaged: {name!r} must be a {kind.__name__}. Export the model again.")
    if strays := content["settings"].keys() - SETTINGS:
        raise CheckpointError(f"{path} sets {min(strays)!r}, but an export sets only {', '.join(SETTINGS)}.")
    files = tuple(map(str, content["files"]))
    for name in files:  # Without one of these the folder would still start, and give other tokens.
        if not name.startswith(_NOTICES) and not name.endswith(_LARGE) and not (folder / name).exists():
            raise CheckpointError(f"The export {folder} lacks its {name}. Copy the whole folder, or export again.")
    sampling = read_json_object(folder / "generation_config.json").get(SAMPLING_SECTION)
    try:
        settings = load_settings(None, {**content["settings"], "model": folder, "sampling": sampling})
    except ConfigError as error:
        raise CheckpointError(f"The export {folder} has a bad setting: {error}") from None
    return Manifest(settings, content["tied_head"], content["packed"], files)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    content = {
        "format_version": FORMAT_VERSION,
        "settings": {name: getattr(manifest.settings, name) for name in SETTINGS},
        "tied_head": manifest.tied_head,
        "files": manifest.files,
        "packed": manifest.packed,
    }
    (folder / MANIFEST).write_text(json.dumps(content, indent=2) + "\n")
