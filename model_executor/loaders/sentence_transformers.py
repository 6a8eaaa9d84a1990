"""What a checkpoint's sentence-transformers files say about pooling, in their old and their current spelling."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from model_executor.layers.pooling import ACTIVATIONS
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.types.checkpoint_file import path_inside, read_json, read_json_object
from model_executor.types.errors import CheckpointError
from model_executor.types.model_config import DenseConfig, ModelConfig, PoolingConfig

_METHODS = {"lasttoken": "last", "mean": "mean", "mean_tokens": "mean", "cls": "cls", "cls_token": "cls"}
_OTHER_INPUTS = ("processing_kwargs", "query_length", "document_length", "query_expansion", "tokenizer_name_or_path")


def read_pooling_config(checkpoint: Checkpoint, model: ModelConfig) -> PoolingConfig:
    folder = checkpoint.folder
    config = _read_modules(folder, model.hidden_size)
    general_path, text_path = folder / "config_sentence_transformers.json", folder / "sentence_bert_config.json"
    general, text = read_json_object(general_path), read_json_object(text_path)
    _require(text, text_path, "transformer_task", "feature-extraction", "sequence-classification")
    for key in _OTHER_INPUTS:
        _require(text, text_path, key, {})
    if isinstance(modalities := text.get("modality_config"), dict) and "message" in modalities:
        raise CheckpointError(f"{text_path} sends texts through a chat template ('message'): not implemented.")
    prompts, name = general.get("prompts") or {}, general.get("default_prompt_name")
    prompt = "" if name is None else prompts.get(str(name)) if isinstance(prompts, dict) else None
    if not isinstance(prompt, str):
        raise CheckpointError(f"{general_path} has the default_prompt_name {name!r}, but no such prompt.")
    return replace(
        config,
        dimensions=_size(general, general_path, "truncate_dim") if general.get("truncate_dim") else None,
        prompt=prompt,
        lower_case=bool(text.get("do_lower_case")),
        max_length=_size(text, text_path, "max_seq_length") if text.get("max_seq_length") else None,
        activation=_classifier_activation(general, model),
    )


def _read_modules(folder: Path, width: int) -> PoolingConfig:
    modules = read_json(folder / "modules.json")
    if modules is None:
        return PoolingConfig()
    if not isinstance(modules, list) or not all(isinstance(module, dict) for module in modules):
        raise CheckpointError(f"{folder / 'modules.json'} must hold a list of modules.")
    config = PoolingConfig(declared=True, normalize=False)
    previous: str | None = None
    for module in modules:
        name = str(module.get("type"))
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None
        path = path_inside(folder, module.get("path") or ".", "modules.json") / "config.json"
        options = {} if kind == "Transformer" else read_json_object(path)
        for key in ("module_input_name", "module_output_name"):
            _require(options, path, key, "sentence_embedding")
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
    _require(options, path, "include_prompt", True)
    flags = [key.removeprefix("pooling_mode_") for key, on in options.items() if key.startswith("pooling_mode_") and on]
    given = options.get("pooling_mode") or flags or "mean"
    mode = " + ".join(map(str, given)) if isinstance(given, list) else str(given)
    if mode not in _METHODS:
        raise CheckpointError(f"{path} asks for {mode} pooling. Only one of lasttoken, mean and cls is implemented.")
    return _METHODS[mode]


def _dense(options: Mapping[str, Any], path: Path, width: int) -> DenseConfig:
    _require(options, path, "use_residual", False)
    if (inputs := _size(options, path, "in_features")) != width:
        raise CheckpointError(f"{path} has in_features {inputs}, but the module before it gives {width}.")
    activation = _activation(options.get("activation_function", "torch.nn.Tanh"), path)
    outputs, bias = _size(options, path, "out_features"), bool(options.get("bias", True))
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


def _size(options: Mapping[str, Any], path: Path, key: str) -> int:
    if type(value := options.get(key)) is not int or value < 1:
        raise CheckpointError(f"{path} must give {key} as a whole number above 0, but it is {value!r}.")
    return value


def _require(options: Mapping[str, Any], path: Path, key: str, *implemented: object) -> None:
    if options.get(key) not in (None, *implemented):
        raise CheckpointError(f"{path} sets {key} to {options[key]!r}, which is not implemented.")
