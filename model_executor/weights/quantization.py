"""Which of a model's weights can be packed, and packing them as the `quantization` setting says."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch
from torch import nn

from model_executor.config.spelling import ALL_WEIGHTS, WEIGHT_PARTS
from model_executor.core.errors import ConfigError, suggest
from model_executor.core.registry import SCHEMES
from model_executor.weights.packed_weight import PackedWeight
from model_executor.weights.schemes import Scheme
from model_executor.weights.sharding import speaks_for_its_forward


class Packable(NamedTuple):
    """What a layer's method `packable()` returns: matrices [..., outputs, inputs] that only kernels read."""

    part: str  # its key in the `quantization` setting
    owner: nn.Module
    names: tuple[str, ...]  # the owner's attributes
    all_or_none: bool = False  # whether a checkpoint that packs only some of their rows is refused, or unpacked

    @property
    def weights(self) -> list[torch.Tensor | PackedWeight]:
        return [getattr(self.owner, name) for name in self.names]


def packable(layers: nn.Module) -> Iterator[Packable]:
    for name, module in layers.named_modules():
        is_router = name.rpartition(".")[2] in ("gate", "router")  # A plugin's may be a Linear.
        if not is_router and speaks_for_its_forward(module, "packable"):
            yield module.packable()


def set_scheme(weights: Packable, scheme: Scheme | None) -> None:
    """Give the owner empty weights in the scheme's layout, or unquantised ones."""
    module = weights.owner
    for name in weights.names:
        old = getattr(module, name)
        delattr(module, name)
        if scheme is None:
            empty = torch.empty(old.shape, dtype=old.dtype, device=old.device)
            setattr(module, name, nn.Parameter(empty, requires_grad=False))
        else:
            setattr(module, name, PackedWeight(old, scheme))


def scheme_names(layers: nn.Module, setting: Mapping[str, str]) -> dict[str, str]:
    """The scheme of each part that these layers have, and that the setting quantises."""
    present = {weights.part for weights in packable(layers)}
    default = setting.get(ALL_WEIGHTS, "none")
    for part, name in setting.items():
        if part == "kv_cache" or name == "none":
            continue
        if name not in SCHEMES:  # vLLM's users name a checkpoint's format, such as awq.
            raise ConfigError(
                f"No scheme is registered as {name!r}. The setting quantization is for an unquantised checkpoint: "
                f"a quantised checkpoint needs no flag. {suggest(name, SCHEMES)}"
            )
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
    for weights in list(packable(layers)):
        if weights.part in schemes:
            set_scheme(weights, schemes[weights.part])
