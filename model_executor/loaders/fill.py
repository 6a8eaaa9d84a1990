"""Gives a model that `build_model` has made its weights on the device."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.layers import WeightMap
from model_executor.loaders.as_trained import as_published
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.exported import load_exported, map_exported
from model_executor.loaders.load import derive_weights, load_weights, randomize_weights
from model_executor.loaders.manifest import Manifest
from model_executor.loaders.quantized import QuantizedSource, lay_out_by_tensors
from model_executor.loaders.quantized_formats import read_format, refuse_undeclared
from model_executor.loaders.quantized_formats.base import Format
from model_executor.loaders.room import room_for_weights
from model_executor.loaders.share import load_share
from model_executor.loaders.tensors import SafetensorsSource, StateDictSource, TensorSource
from model_executor.models import CausalLM, Model
from model_executor.weights.sharding import require_whole_groups


def fill_model(
    model: Model,
    settings: Settings,
    checkpoint: Checkpoint,
    device: torch.device,
    state_dict: Mapping[str, Any] | None,
) -> None:
    """From the `state_dict` if there is one, and otherwise as `settings.weights` says."""
    random = settings.weights == "random"
    if random and state_dict is not None:
        raise ConfigError("A state_dict is given, but weights is random. Leave one of them out.")
    with room_for_weights(model, device):
        if random:
            _fill_from(None, model, checkpoint, device)
        elif state_dict is not None:
            _fill_from(as_published(StateDictSource(state_dict), model), model, checkpoint, device, callers=True)
        elif checkpoint.manifest is not None:
            _fill_from_export(model, settings, checkpoint, checkpoint.manifest, device)
        else:
            _fill_from(as_published(checkpoint.tensors(), model), model, checkpoint, device)
        derive_weights(model)


def _fill_from(
    stored: TensorSource | None, model: Any, checkpoint: Checkpoint, device: torch.device, *, callers: bool = False
) -> None:
    """Without `stored` tensors, the weights are random. `callers` says that they are a state dict's, not a file's."""
    if model.sealed:
        from model_executor.loaders import through_transformers

        through_transformers.fill(model, stored, device, callers=callers)
    elif stored is None:
        _fill_at_random(model, device)
    else:
        _fill_from_tensors(model, stored, read_format(checkpoint.config), device)
    if stored is None:
        randomize_weights(model.pooling.dense, device)
    else:
        _fill_pooling(model, device)


def _fill_at_random(model: Model, device: torch.device) -> None:
    if model.config.tied_head and isinstance(model, CausalLM):
        model.tie_head()
    randomize_weights(model, device)


def _fill_from_tensors(model: Model, stored: TensorSource, form: Format | None, device: torch.device) -> None:
    if form is None:
        refuse_undeclared(stored.shapes)
    source = stored if form is None else QuantizedSource(stored, form, device)
    if isinstance(model, CausalLM):
        _drop_absent_head(model, source.shapes)
    if isinstance(source, QuantizedSource):
        lay_out_by_tensors(model, model.layers, source, model.weight_map(source.shapes))
        require_whole_groups(model.layers)
    load_weights(model, source, model.weight_map(source.shapes), device)
    model.loaded_names = frozenset(source.shapes)
    # A tied model may store its head too. As in transformers, a head that differs from the embedding is used.
    if model.config.tied_head and isinstance(model, CausalLM) and model.lm_head is not None:
        stored_head = dict(model.lm_head.named_parameters()).get("weight")
        if stored_head is not None and stored_head.equal(model.embed_tokens.weight):
            model.tie_head()


def _fill_pooling(model: Model, device: torch.device) -> None:
    for layer, dense in zip(model.pooling.dense, model.pooling.config.dense, strict=True):
        load_weights(layer, SafetensorsSource(dense.folder), WeightMap({r"^linear\.": ""}), device)


def _fill_from_export(
    model: Model, settings: Settings, checkpoint: Checkpoint, manifest: Manifest, device: torch.device
) -> None:
    whole = model if settings.tensor_parallel == 1 else build_model(settings, checkpoint)
    for each in {model, whole}:
        if manifest.tied_head and isinstance(each, CausalLM):
            each.tie_head()
    parts = {"generate": r"^lm_head\.", "embed": r"^pooling\."}  # The runner may do less than the export can.
    unused = tuple(pattern for task, pattern in parts.items() if task not in model.tasks)
    dtypes = getattr(torch, manifest.settings.dtype, None), model.embed_tokens.weight.dtype
    if whole is model:
        load_exported(model, checkpoint.tensors(), unused, dtypes, device)
    else:
        map_exported(whole, checkpoint.tensors(), unused, dtypes)
        load_share(model, whole, device)


def _drop_absent_head(model: CausalLM, keys: Collection[str]) -> None:
    """A bare backbone, as embedders are saved, only pools. From any other untied checkpoint, the head is missing."""
    if "lm_head.weight" in map(model.weight_map(keys).target, keys):
        return
    if model.config.tied_head:
        model.tie_head()
    elif "embed" in model.tasks and ("embed_tokens.weight" in keys or model.pooling.config.declared):
        model.set_tasks(task for task in model.tasks if task != "generate")
