"""Builds and fills a model that runs through transformers' modules. Only that path imports this file."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import transformers
from torch import Tensor

from model_executor.config.settings import Settings
from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.core.values import first_line
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.quantized_formats import quantization_options
from model_executor.loaders.tensors import TensorSource
from model_executor.models.auto.architecture import decoder_class
from model_executor.models.auto.encoder import TransformersEncoder
from model_executor.models.auto.model import TransformersModel
from model_executor.models.auto.wrapped import WrappedModel
from model_executor.weights.weight_map import some_keys

logger = logging.getLogger(__name__)

_QUANTISED = (torch.int8, torch.uint8, torch.uint16, torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2)
_OLD_MASK = re.compile(r"\b(attn|attention)\.(bias|causal_mask)$")  # GPT-2's kin were once saved with theirs, in bytes.


def build(cls: Any, settings: Settings, checkpoint: Checkpoint, dtype: torch.dtype) -> WrappedModel:
    path = f"{cls.__name__} runs through transformers' modules"
    if checkpoint.manifest is not None:
        raise ConfigError("An export runs only on the model file that wrote it. Leave implementation at auto.")
    if quantization_options(checkpoint.config):
        raise CheckpointError(f"{path}, where quantised checkpoints are not implemented. Use an unquantised one.")
    wanted = {
        "tensor_parallel": settings.tensor_parallel > 1,
        "layers": settings.layers,
        "quantization of weights": any(
            name != "none" for part, name in settings.quantization.items() if part != "kv_cache"
        ),
    }
    for setting in filter(wanted.__getitem__, wanted):
        raise ConfigError(f"{path}, where {setting} is not implemented. Leave it out, or give the model a plugin.")
    wrapper = TransformersModel if cls is decoder_class(checkpoint.config) else TransformersEncoder
    with _quietly():
        model = wrapper(cls, checkpoint.config, dtype)
    if (settings.max_model_len or 0) > model.config.max_positions < model.stated_positions:
        raise ConfigError(f"max_model_len is {settings.max_model_len}, but {path}, where {_limit(model)}. Lower it.")
    return model


def fill(model: WrappedModel, stored: TensorSource | None, device: torch.device, *, callers: bool) -> None:
    """Without `stored` tensors, the weights are random. `callers` says that they are a state dict's, not a file's."""
    with _quietly(), torch.cuda.device(device if device.type == "cuda" else -1):
        model.adopt(_random(model, device) if stored is None else _loaded(model, stored, device, callers))
    notes = [f"{model.sealed}, with the engine's paged attention." if model.attention else f"{model.sealed}."]
    if model.config.max_positions < model.stated_positions:
        notes.append(f"On this path, {_limit(model)}.")
    if model.uncapturable and device.type == "cuda":
        notes.append(f"It runs without CUDA graphs, and so decodes slowly: {model.uncapturable}.")
    logger.warning(" ".join(notes))


def _limit(model: WrappedModel) -> str:
    return f"a request has at most {model.config.max_positions} tokens, after which its RoPE changes with the length"


@contextmanager
def _quietly() -> Iterator[None]:
    """transformers' advice is for its own users, and what matters here becomes an error. Its bar acts as ours does."""
    level = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    options = {"leave": False, "delay": 2, "disable": None}
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, given: bar(*args, **given | options))
    try:
        yield
    finally:
        transformers.logging.set_tqdm_hook(hook)
        transformers.logging.set_verbosity(level)


def _random(model: WrappedModel, device: torch.device) -> Any:
    """The same every time, and made on the device."""
    cards = [device.index] if device.type == "cuda" else []
    with torch.random.fork_rng(cards), device:
        for generator in (torch.default_generator, *(torch.cuda.default_generators[index] for index in cards)):
            generator.manual_seed(0)
        return model.new_source().to(device)


def _loaded(model: WrappedModel, stored: TensorSource, device: torch.device, callers: bool) -> Any:
    """transformers knows how each family's files differ from its modules. It is given tensors, and so opens nothing."""
    tensors = {name: torch.as_tensor(value) for name, value in stored.read_stored(stored.shapes)}
    _require_unquantised(tensors)
    if callers:  # Loading writes to some tensors.
        tensors = {name: tensor.detach().to("cpu", copy=True) for name, tensor in tensors.items()}
    try:
        source, report = model.source_class.from_pretrained(
            None,
            config=model.source_config,
            state_dict=tensors,
            dtype=model.embed_tokens.weight.dtype,
            attn_implementation=model.attention,
            experts_implementation="eager",
            use_kernels=False,  # They would come from the hub.
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (RuntimeError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError) or "allocate memory" in str(error):
            raise
        raise CheckpointError(f"transformers cannot load these weights: {first_line(error)}") from error
    _require_exact(report, model)
    for tensor in (*source.parameters(), *source.buffers()):  # They may still be the file's memory.
        tensor.data = tensor.data.to(device, copy=True, memory_format=torch.contiguous_format)
    return source


def _require_unquantised(tensors: dict[str, Tensor]) -> None:
    """transformers would take integers or fp8 for the weights themselves. Masks and tables of ids may be integers."""
    for name, tensor in tensors.items():
        if tensor.dtype in _QUANTISED and not _OLD_MASK.search(name):
            raise CheckpointError(f"{name} is stored as {tensor.dtype}, but config.json calls nothing quantised.")


def _require_exact(report: dict[str, Any], model: WrappedModel) -> None:
    """transformers would go on with random weights."""
    for key, stored, expected in sorted(report["mismatched_keys"]):
        raise CheckpointError(f"{key} has shape {list(stored)}, but the config makes it {list(expected)}.")
    problems = []
    if missing := [key for key in report["missing_keys"] if not model.does_without(key)]:
        problems.append(f"lacks {some_keys(sorted(missing))}")
    if unused := [key for key in report["unexpected_keys"] if not model.does_without(key)]:
        problems.append(f"holds {some_keys(sorted(unused))}, which the model has no place for")
    if problems:
        raise CheckpointError(f"The checkpoint {', and '.join(problems)}. Do the config and the weights match?")
