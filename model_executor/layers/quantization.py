"""Which of a model's weights can be packed, and packing them as the `quantization` setting says."""

from collections.abc import Iterator, Mapping

import torch
from torch import nn

from model_executor.layers.base import runs_as
from model_executor.layers.dense import Linear
from model_executor.layers.experts import Experts
from model_executor.layers.moe import ImageMoE, TextMoE
from model_executor.layers.packed_weight import PackedWeight
from model_executor.layers.schemes import Scheme
from model_executor.registry import SCHEMES
from model_executor.types.errors import ConfigError
from model_executor.types.settings import ALL_WEIGHTS, WEIGHT_PARTS


def packable(layers: nn.Module) -> Iterator[tuple[str, Linear | Experts]]:
    """The modules whose weights can be packed, each with its key in the setting."""
    for name, module in layers.named_modules():
        if isinstance(module, TextMoE | ImageMoE):
            yield "text_experts" if isinstance(module, TextMoE) else "image_experts", module.experts
        elif name.rpartition(".")[2] in ("gate", "router"):  # A plugin's may be a Linear.
            continue
        elif runs_as(module, Linear):  # Others expect a tensor.
            yield "linear", module


def weights_of(module: Linear | Experts) -> tuple[str, ...]:
    return ("weight",) if isinstance(module, Linear) else ("gate_up", "down")


def set_scheme(module: Linear | Experts, scheme: Scheme | None) -> None:
    """Give the module empty weights in the scheme's layout, or unquantised ones."""
    for name in weights_of(module):
        old = getattr(module, name)
        delattr(module, name)
        if scheme is None:
            empty = torch.empty(old.shape, dtype=old.dtype, device=old.device)
            setattr(module, name, nn.Parameter(empty, requires_grad=False))
        else:
            setattr(module, name, PackedWeight(old, scheme))


def scheme_names(layers: nn.Module, setting: Mapping[str, str]) -> dict[str, str]:
    """The scheme of each part that these layers have, and that the setting quantises."""
    present, default = {part for part, _ in packable(layers)}, setting.get(ALL_WEIGHTS, "none")
    for part, name in setting.items():
        if part == "kv_cache" or name == "none":
            continue
        if not issubclass(SCHEMES[name], Scheme):
            raise ConfigError(f"{SCHEMES[name].__name__}, registered as {name!r}, must derive from Scheme.")
        if part not in present and (part != ALL_WEIGHTS or not present):
            raise ConfigError(
                f"quantization.{part} is {name}, but this model has no such weights to quantise. "
                f"It has: {', '.join(sorted(present)) or 'none'}."
            )
    names = {part: setting.get(part, default) for part in WEIGHT_PARTS if part in present}
    return {part: name for part, name in names.items() if name != "none"}


def quantize_layers(layers: nn.Module, setting: Mapping[str, str]) -> None:
    """Call it before loading: weights are rounded as they are written."""
    schemes = {part: SCHEMES[name]() for part, name in scheme_names(layers, setting).items()}
    for part, module in list(packable(layers)):
        if part in schemes:
            set_scheme(module, schemes[part])
