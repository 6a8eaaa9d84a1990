"""All of an export but its weights: configs, tokenizer and processor files, and the sampling defaults."""

import json
import math
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from model_executor.config.settings import Settings
from model_executor.core.checkpoint_file import path_inside, read_json
from model_executor.core.errors import CheckpointError, ConfigError, RequestError
from model_executor.core.generation_config import GENERATION_NAMES
from model_executor.core.params import SamplingParams
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.generation_config import GENERATION_CONFIG
from model_executor.loaders.hub import SMALL_FILES
from model_executor.loaders.manifest import MANIFEST, SAMPLING_SECTION
from model_executor.loaders.quantized_formats.modelopt import MODELOPT_CONFIG
from model_executor.loaders.tokenizer import load_tokenizer
from model_executor.loaders.weight_files import NAMED_WEIGHTS
from model_executor.models import Model
from model_executor.requests.admission import Admission
from model_executor.requests.chat import check_template


def write_small_files(model: Model, settings: Settings, checkpoint: Checkpoint, folder: Path) -> None:
    """They are read as a runner reads them, so that no export is made that cannot start, or refuses every request."""
    _require_whole(model, checkpoint)
    tokenizer = load_tokenizer(checkpoint.folder)
    if model.processor is not None:
        model.processor(checkpoint.folder, model.config.raw, tokenizer, settings.max_pixels)
    generation = _generation_config(checkpoint, settings.sampling)
    admission = Admission(model, tokenizer, settings, generation, {"max_model_len": model.config.max_positions})
    try:
        if "generate" in model.tasks and (sampling := admission.sampling(None)).holds_answer:
            admission.grammars.of_answer(sampling)
    except RequestError as error:
        raise ConfigError(f"sampling: {error}") from None
    check_template(settings.chat_template, tokenizer)
    _copy(checkpoint, folder)
    if settings.chat_template is not None:
        _replace_template(folder, settings.chat_template)
    _write_json(folder / GENERATION_CONFIG, generation)


def _require_whole(model: Model, checkpoint: Checkpoint) -> None:
    """An export is a folder, and nothing would tell later that one of its files had only been out of reach."""
    missing = checkpoint.unavailable(GENERATION_CONFIG) if "generate" in model.tasks else None
    if model.processor is not None:
        missing = missing or checkpoint.unavailable_media_settings()
    hint = " With `runner: generate` it is not needed." if not missing and "generate" in model.tasks else ""
    if missing := missing or model.pooling.config.unavailable:
        raise CheckpointError(
            f"The hub cannot be reached, and the cache has no {missing}, which an export would need if the model has "
            f"one. Export with the hub in reach.{hint}"
        )


def _copy(checkpoint: Checkpoint, target: Path) -> None:
    source = checkpoint.folder
    paths = {path for pattern in (*SMALL_FILES, "LICENSE*", "NOTICE*") for path in source.glob(pattern)}
    for module in read_json(source / "modules.json") or ():
        if isinstance(module, dict):
            paths.add(path_inside(source, module.get("path") or ".", "modules.json") / "config.json")
    for path in paths:
        if path.is_file() and ".safetensors" not in path.name and path.name not in (MANIFEST, MODELOPT_CONFIG):
            copy = target / path.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)
    _write_json(target / "config.json", _without_storage(checkpoint.config))


def _replace_template(folder: Path, template: str) -> None:
    """The other places that can hold one would win over it."""
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    (folder / "chat_template.json").unlink(missing_ok=True)
    shutil.rmtree(folder / "additional_chat_templates", ignore_errors=True)
    processor = read_json(folder / "processor_config.json")
    if isinstance(processor, dict) and processor.pop("chat_template", None):
        _write_json(folder / "processor_config.json", processor)


def _without_storage(config: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that describe the source's tensors, not ours."""
    return {
        key: _without_storage(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in ("quantization_config", NAMED_WEIGHTS)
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
    if "sequence_bias" in rest:
        rest["sequence_bias"] = [[ids, "-inf" if bias == -math.inf else bias] for ids, bias in rest["sequence_bias"]]
    return config | {SAMPLING_SECTION: rest}


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
