"""All of an export but its weights: configs, tokenizer and processor files, and the sampling defaults."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from model_executor.engine.admission import Admission
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.hub import SMALL_FILES
from model_executor.loaders.manifest import MANIFEST, SAMPLING_SECTION
from model_executor.loaders.tokenizer import load_tokenizer
from model_executor.models import Model
from model_executor.types.checkpoint_file import path_inside, read_json
from model_executor.types.errors import ConfigError, RequestError
from model_executor.types.params import GENERATION_NAMES, SamplingParams
from model_executor.types.settings import Settings


def write_small_files(model: Model, settings: Settings, checkpoint: Checkpoint, folder: Path) -> None:
    """They are read as a runner reads them, so that no export is made that cannot start, or refuses every request."""
    tokenizer = load_tokenizer(checkpoint.folder)
    if model.processor is not None:
        model.processor(checkpoint.folder, model.config.raw, tokenizer, settings.max_pixels)
    generation = _generation_config(checkpoint, settings.sampling)
    admission = Admission(model, tokenizer, settings, generation, {"max_model_len": model.config.max_positions})
    try:
        if "generate" in model.tasks and (schema := admission.sampling(None).json_schema) is not None:
            admission.grammars.processor(schema)
    except RequestError as error:
        raise ConfigError(f"sampling: {error}") from None
    _copy(checkpoint, folder)
    _write_json(folder / "generation_config.json", generation)


def _copy(checkpoint: Checkpoint, target: Path) -> None:
    source = checkpoint.folder
    paths = {path for pattern in (*SMALL_FILES, "LICENSE*", "NOTICE*") for path in source.glob(pattern)}
    for module in read_json(source / "modules.json") or ():
        if isinstance(module, dict):
            paths.add(path_inside(source, module.get("path") or ".", "modules.json") / "config.json")
    for path in paths:
        if path.is_file() and ".safetensors" not in path.name and path.name != MANIFEST:
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    _write_json(target / "config.json", _without_quantization(checkpoint.config))


def _without_quantization(config: Mapping[str, Any]) -> dict[str, Any]:
    """A `quantization_config` describes the source's tensors, not ours."""
    return {
        key: _without_quantization(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def _generation_config(checkpoint: Checkpoint, sampling: SamplingParams) -> dict[str, Any]:
    """The checkpoint's, with `sampling` on top: under transformers' names where it has any, else in our section."""
    config, rest = dict(checkpoint.generation_config), sampling.given()
    if "logits_processor" in rest:
        raise ConfigError("sampling.logits_processor is code, which an export cannot hold. Pass it with each request.")
    config |= {name: rest.pop(name) for name in GENERATION_NAMES if name in rest}
    if "stop" in rest:
        config["stop_strings"] = rest.pop("stop")
    if sampling.temperature is not None:
        config["do_sample"] = sampling.temperature > 0
        if not config["do_sample"]:
            del config["temperature"]
    if "logit_bias" in rest:  # JSON has no infinity.
        rest["logit_bias"] = {
            token: "-inf" if bias == -math.inf else bias for token, bias in rest["logit_bias"].items()
        }
    return config | {SAMPLING_SECTION: rest}


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
