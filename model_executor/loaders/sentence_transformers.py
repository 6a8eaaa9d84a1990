"""What a checkpoint's sentence-transformers files say about pooling, in their old and their current spelling."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from model_executor.core.checkpoint_file import path_inside, read_json, read_json_object
from model_executor.core.errors import CheckpointError
from model_executor.core.model_config import DenseConfig, ModelConfig, PoolingConfig
from model_executor.layers.pooling import ACTIVATIONS
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.tokenizer import TOKENIZER_FILES
from model_executor.loaders.transformer_module import (
    MODULE_CONFIGS,
    require,
    require_applied,
    required_size,
    with_transformer_module,
)

_METHODS = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
_GENERAL = "config_sentence_transformers.json"


def read_pooling_config(checkpoint: Checkpoint, model: ModelConfig) -> PoolingConfig:
    checkpoint = checkpoint.for_pooling()
    folder = checkpoint.folder
    if (missing := _unavailable_module(checkpoint)) is None:
        config = _read_modules(folder, model.hidden_size)
    else:
        config = PoolingConfig(declared=(folder / "modules.json").exists())
    if checkpoint.manifest is None:  # An export was checked by the release that made it, and must always open.
        _require_transformer_at_top(folder)
        require_applied(folder, checkpoint.config)
    general_path = folder / _GENERAL
    general = read_json_object(general_path)
    prompts, name = general.get("prompts") or {}, general.get("default_prompt_name")
    prompt = "" if name is None else prompts.get(str(name)) if isinstance(prompts, dict) else None
    if not isinstance(prompt, str):
        raise CheckpointError(f"{general_path} has the default_prompt_name {name!r}, but no such prompt.")
    return replace(
        with_transformer_module(config, folder),
        dimensions=required_size(general, general_path, "truncate_dim") if general.get("truncate_dim") else None,
        prompt=prompt,
        activation=_classifier_activation(general, model),
        unavailable=missing or _unavailable_settings(checkpoint, config.declared),
    )


def _unavailable_module(checkpoint: Checkpoint) -> str | None:
    """A file of the modules that a cached hub model may lack only because nobody fetched it."""
    if missing := checkpoint.unavailable("modules.json"):
        return missing
    for _, kind, path in _list_modules(checkpoint.folder) or ():
        for name in {"Pooling": ("config.json",), "Dense": ("config.json", "model.safetensors")}.get(kind, ()):
            if missing := checkpoint.unavailable((path / name).relative_to(checkpoint.folder).as_posix()):
                return missing
    return None


def _unavailable_settings(checkpoint: Checkpoint, declared: bool) -> str | None:
    groups = [(_GENERAL,), MODULE_CONFIGS] if declared else []
    if any((checkpoint.folder / name).exists() for name in TOKENIZER_FILES):
        groups.append(("tokenizer_config.json",))
    return next(filter(None, (checkpoint.unavailable(*names) for names in groups)), None)


def _list_modules(folder: Path) -> list[tuple[str, str, Path]] | None:
    """Each module's class, its short name if it is the library's own, and its folder."""
    modules = read_json(folder / "modules.json")
    if modules is None:
        return None
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise CheckpointError(f"{folder / 'modules.json'} must hold a list of modules.")
    listed = []
    for module in modules:
        name = str(module.get("type"))
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else ""
        listed.append((name, kind, path_inside(folder, module.get("path") or ".", "modules.json")))
    return listed


def _require_transformer_at_top(folder: Path) -> None:
    for _, kind, module_folder in _list_modules(folder) or ():
        if kind == "Transformer" and module_folder != folder:
            raise CheckpointError(
                f"modules.json keeps the Transformer in {module_folder}, which is not implemented. "
                "Load the model with sentence-transformers, and save it again."
            )


def _read_modules(folder: Path, width: int) -> PoolingConfig:
    modules = _list_modules(folder)
    if modules is None:
        return PoolingConfig()
    config = PoolingConfig(declared=True, normalize=False)
    previous: str | None = None
    for name, kind, module_folder in modules:
        path = module_folder / "config.json"
        options = {} if kind == "Transformer" else read_json_object(path)
        for key in ("module_input_name", "module_output_name"):
            require(options, path, key, "sentence_embedding")
        match kind, previous:
            case "Transformer", None:
                pass
            case "Pooling", "Transformer":
                config = replace(config, method=_method(options, path))
            case "Dense", "Pooling" | "Dense":
                config = replace(config, dense=(*config.dense, _dense(options, path, width)))
                width = config.dense[-1].outputs
            case "Normalize", "Pooling" | "Dense":
                config = replace(config, normalize=True)
            case _:
                raise CheckpointError(
                    f"modules.json has the module {name} after {previous or 'nothing'}, which is not implemented. "
                    "These are, in this order: Transformer, Pooling, Dense, Normalize."
                )
        previous = kind
    return config


def _method(options: Mapping[str, Any], path: Path) -> str:
    if not options:
        raise CheckpointError(f"{path} is missing or empty, though modules.json names it.")
    require(options, path, "include_prompt", True)
    flags = [key.removeprefix("pooling_mode_") for key, on in options.items() if key.startswith("pooling_mode_") and on]
    given = options.get("pooling_mode") or flags or "mean"
    mode = " + ".join(map(str, given)) if isinstance(given, list) else str(given)
    if mode not in _METHODS:
        raise CheckpointError(f"{path} asks for {mode} pooling. Only one of lasttoken, mean and cls is implemented.")
    return _METHODS[mode]


def _dense(options: Mapping[str, Any], path: Path, width: int) -> DenseConfig:
    require(options, path, "use_residual", False)
    if (inputs := required_size(options, path, "in_features")) != width:
        raise CheckpointError(f"{path} has in_features {inputs}, but the module before it gives {width}.")
    activation = _activation(options.get("activation_function", "torch.nn.Tanh"), path)
    outputs, bias = required_size(options, path, "out_features"), bool(options.get("bias", True))
    return DenseConfig(path.parent, inputs, outputs, bias, activation)


def _classifier_activation(general: Mapping[str, Any], model: ModelConfig) -> str | None:
    named = (
        general.get("activation_fn")
        or model.get("sentence_transformers", {}).get("activation_fn")
        or model.get("sbert_ce_default_activation_function")
    )
    if named:
        return _activation(named, "The checkpoint")
    return "Sigmoid" if model.get("problem_type") == "multi_label_classification" else None


def _activation(name: object, source: object) -> str:
    short = str(name).rpartition(".")[2]
    if not str(name).startswith("torch.") or short not in ACTIVATIONS:
        raise CheckpointError(f"{source} names the activation {name}. Implemented: {', '.join(ACTIVATIONS)}.")
    return short
