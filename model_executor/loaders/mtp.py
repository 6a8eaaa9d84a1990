"""Finds a multi-token prediction head among the tensors that its model passes over, and loads it."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch

from model_executor.config.settings import Settings
from model_executor.layers import WeightMap
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.load import load_weights
from model_executor.loaders.quantized import QuantizedSource, lay_out_by_config, lay_out_by_tensors
from model_executor.loaders.quantized_formats import read_format
from model_executor.loaders.tensors import TensorSource
from model_executor.models import CausalLM, Model
from model_executor.models.mtp import MTPHead
from model_executor.weights.quantization import packable, quantize_layers, scheme_names
from model_executor.weights.sharding import Shard, split_layers


def find_head(
    model: Model, settings: Settings, checkpoint: Checkpoint, state_dict: Mapping[str, Any] | None
) -> MTPHead | None:
    """On the meta device. Tensors decide whether there is one, since saving drops them and keeps the config's field."""
    with torch.device("meta"):
        head = model.build_mtp_head() if isinstance(model, CausalLM) else None
    if head is None:
        return None
    if settings.weights == "random":
        return head if head.declared else None
    keys = state_dict or checkpoint.tensor_names() or checkpoint.tensors().shapes
    names = _weight_map(model, head, keys)
    return head if any(names.target(key).startswith("eh_proj.") for key in keys) else None


def lay_out_head(head: MTPHead, model: Model, settings: Settings, checkpoint: Checkpoint, shard: Shard | None) -> None:
    """Its layer gets the dtype, the split and the quantisation of the model's."""
    head.to(model.embed_tokens.weight.dtype)
    if shard is not None:
        split_layers(
            head.layers, Shard(shard.rank, shard.size, shard.whole_experts and _has_experts(head), shard.add_up)
        )
    if (form := read_format(checkpoint.config)) is not None:
        lay_out_by_config(head, head.layers, form, {})
        return
    parts = {weights.part for weights in packable(head.layers)}
    schemes = scheme_names(model.layers, settings.quantization)
    quantize_layers(head.layers, {part: name for part, name in schemes.items() if part in parts})


def fill_head(head: MTPHead, model: Model, checkpoint: Checkpoint, stored: TensorSource, device: torch.device) -> None:
    model_names = model.weight_map(stored.shapes)
    own = [key for key in stored.shapes if any(re.search(name, model_names.target(key)) for name in head.names)]
    source: TensorSource | QuantizedSource = _Chosen(stored, own)
    names = _weight_map(model, head, stored.shapes)
    if (form := read_format(checkpoint.config)) is not None:
        source = QuantizedSource(_Chosen(stored, own), form, device)
        lay_out_by_tensors(head, head.layers, source, names)
    load_weights(head, source, names, device)


def _has_experts(head: MTPHead) -> bool:
    return any(getattr(module, "has_experts", False) for module in head.modules())


def _weight_map(model: Model, head: MTPHead, keys: Collection[str]) -> WeightMap:
    return model.weight_map(keys) | WeightMap(head.names)


class _Chosen(TensorSource):
    def __init__(self, stored: TensorSource, keys: Iterable[str]) -> None:
        self._stored = stored
        self.shapes = {key: stored.shapes[key] for key in keys}

    def read_stored(self, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
        return self._stored.read_stored(names)
