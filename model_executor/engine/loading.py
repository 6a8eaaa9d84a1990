"""From settings and a checkpoint to a model with its weights on the device."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from model_executor.kernels.backend import HAS_TRITON
from model_executor.layers.base import swap_layers
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.load import load_weights, randomize_weights
from model_executor.loaders.tensors import StateDictSource
from model_executor.models import CausalLM
from model_executor.registry import MODELS, import_plugins
from model_executor.types.errors import CheckpointError, ConfigError, suggest
from model_executor.types.settings import Settings


def choose_device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index, count = torch.device("cuda" if name == "auto" else name).index, torch.cuda.device_count()
    if not torch.cuda.is_available() or (index or 0) >= count:
        raise ConfigError(f"device is {name}, but torch finds {count} GPUs. Choose another, or set device: cpu.")
    device = torch.device("cuda", torch.cuda.current_device() if index is None else index)
    if not HAS_TRITON or torch.cuda.get_device_capability(device) < (8, 0):
        raise ConfigError("The GPU path needs Triton and a card from Ampere (2020) on. Otherwise set device: cpu.")
    return device


def build_model(settings: Settings, checkpoint: Checkpoint) -> CausalLM:
    """The model on the meta device: its shapes and dtypes, without memory."""
    import_plugins(settings.plugins)
    cls = _model_class(checkpoint.config)
    config = cls.read_config(checkpoint.config)
    if (settings.max_model_len or 0) > config.max_positions:
        raise ConfigError(
            f"max_model_len is {settings.max_model_len}, but the model has {config.max_positions} positions. Lower it."
        )
    dtype = settings.dtype
    if dtype == "auto":
        dtype = config.raw.get("dtype") or config.get("dtype", "float32")
        if dtype not in ("bfloat16", "float16", "float32"):
            raise CheckpointError(f"config.json has the dtype {dtype!r}. Set dtype to bfloat16, float16 or float32.")
    with torch.device("meta"):
        model = cls(config)
        swap_layers(model, settings.layers)
    return model.to(getattr(torch, dtype)).eval()


def fill_model(
    model: CausalLM,
    settings: Settings,
    checkpoint: Checkpoint,
    device: torch.device,
    state_dict: Mapping[str, Any] | None,
) -> None:
    tied = model.config.tied_head
    if settings.weights == "random":
        if state_dict is not None:
            raise ConfigError("A state_dict is given, but weights is random. Leave one of them out.")
        if tied:
            model.lm_head = None
        randomize_weights(model, device)
        return
    source = checkpoint.tensors() if state_dict is None else StateDictSource(state_dict)
    weight_map = model.weight_map(source.shapes)
    if tied and "lm_head.weight" not in map(weight_map.target, source.shapes):
        model.lm_head = None
    load_weights(model, source, weight_map, device)
    # A tied model may store its head too. As in transformers, a head that differs from the embedding is used.
    if tied and model.lm_head is not None and torch.equal(model.lm_head.weight, model.embed_tokens.weight):
        model.lm_head = None


def _model_class(config: Mapping[str, Any]) -> type[CausalLM]:
    names = config.get("architectures")
    if not names or not isinstance(names, list):
        raise CheckpointError("config.json has no list of `architectures`, so there is no telling which model it is.")
    for name in map(str, names):
        if name in MODELS:
            return MODELS[name]
    raise CheckpointError(
        f"The architecture {names[0]!r} is unknown. {suggest(names[0], MODELS)} A plugin can register a new one."
    )
