"""What `batch_invariant` does not cover. A runner refuses it before it reads any weight."""

from __future__ import annotations

from typing import NoReturn

import torch
from torch import nn

from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.layers import Attention, PagedAttention
from model_executor.models import CausalLM, Model
from model_executor.weights.packed_weight import PackedWeight

_COMPUTING = ("forward", "before_layers", "after_layers", "logits", "attend", "normalize_and_attend")


def require_invariant_settings(settings: Settings, device: torch.device) -> None:
    if settings.tensor_parallel > 1:
        _refuse("tensor_parallel")
    if settings.speculation:
        _refuse("speculation")
    if settings.adapters:
        _refuse("adapters")
    require_invariant_device(device)


def require_invariant_device(device: torch.device) -> None:
    """On later cards, a product's tile also decides its instruction."""
    if device.type != "cuda":
        _refuse("a CPU")
    major, minor = torch.cuda.get_device_capability(device)
    if major not in (8, 9):
        _refuse(f"a GPU of compute capability {major}.{minor}, only those of 8 and 9")


def require_invariant_model(model: Model, settings: Settings) -> None:
    if model.sealed:
        _refuse("a model that runs through transformers' modules")
    if not isinstance(model, CausalLM) or "generate" not in model.tasks:
        _refuse("a model that only pools")
    if model.config.rope_stretch(settings.max_model_len or model.config.max_positions):
        _refuse("RoPE that stretches with the sequence, unless max_model_len is within its original length")
    _require_known_sums(model, type(model).__name__)
    # A tower may be any code: it takes each image by itself.
    for part in ("embed_positions", "rotary_emb", "layers", "norm", "lm_head"):
        if (child := getattr(model, part)) is not None:
            for name, module in child.named_modules(prefix=part):
                _require_known_sums(module, f"{name} ({type(module).__name__})")
    require_invariant_dtype(model.embed_tokens.weight.dtype)


def require_invariant_dtype(dtype: torch.dtype) -> None:
    if dtype != torch.bfloat16:
        _refuse(f"the dtype {str(dtype).removeprefix('torch.')}, only bfloat16")


def _require_known_sums(module: nn.Module, name: str) -> None:
    if isinstance(module, PackedWeight):
        _refuse(f"quantised weights, such as {name}")
    if hasattr(module, "cache_spec") and not isinstance(module, Attention | PagedAttention):
        _refuse(f"a recurrent, latent or other cache that is not keys and values, which {name} keeps")
    for method in _COMPUTING:
        code = getattr(type(module), method, None)
        if code not in (None, nn.Module.forward) and not code.__module__.startswith("model_executor."):
            _refuse(f"{name}, whose own {method}() may add up in any order")


def _refuse(what: str) -> NoReturn:
    raise ConfigError(f"batch_invariant does not cover {what}.")
