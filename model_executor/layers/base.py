"""What all layers share: they can be swapped by name, and some never leave float32."""

from collections.abc import Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend

from model_executor.core.errors import ConfigError
from model_executor.core.registry import LAYERS
from model_executor.kernels.linear import linear
from model_executor.layers.low_rank import NO_LOW_RANKS, LowRank
from model_executor.weights.keeps_dtype import KeepsDtype
from model_executor.weights.packed_weight import PackedWeight, operand

# For torch's own attention. cuDNN is left out, since it builds a plan for each new shape.
SDPA_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Layer(nn.Module):
    """Remembers its constructor's arguments, so that model files can name classes and still have them swapped."""

    low_ranks: Mapping[str, LowRank] = NO_LOW_RANKS  # the adapters of its matrices, which a runner puts here
    _arguments: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        layer = super().__new__(cls)
        layer.__dict__["_arguments"] = args, kwargs
        return layer

    @property
    def is_adapted(self) -> bool:
        """Whether adapters may change its matrices in this step. These then take the step's rows, in their order."""
        return any(each.rows.slots is not None for each in self.low_ranks.values())


class Float32Layer(KeepsDtype, Layer):
    """A layer whose weights never leave float32."""


def parameter(*shape: int, fill: float = 0.0, dtype: torch.dtype | None = None) -> nn.Parameter:
    return nn.Parameter(torch.full(shape, fill, dtype=dtype), requires_grad=False)


def product(x: Tensor, weight: Tensor | PackedWeight, bias: Tensor | None = None) -> Tensor:
    """[rows, inputs] times a layer's own matrix [outputs, inputs], which may have been quantised."""
    return linear(x, operand(weight), bias)


def upload(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """A host tensor on the device. It is converted on its way into pinned memory, which the device reads later."""
    if device.type != "cuda":
        return tensor.to(device, dtype)
    return torch.empty(tensor.shape, dtype=dtype, pin_memory=True).copy_(tensor).to(device, non_blocking=True)


def runs_as(module: object, cls: type[nn.Module]) -> bool:
    """A subclass with a forward pass of its own may do anything with its weights."""
    return isinstance(module, cls) and type(module).forward is cls.forward


def swap_layers(model: nn.Module, swaps: Mapping[str, str]) -> None:
    """Rebuild every layer of each named class as its replacement, from the same arguments."""
    replaced = _swap(model, {LAYERS[old]: LAYERS[new] for old, new in swaps.items()})
    for old, new in swaps.items():
        if LAYERS[old] not in replaced:
            raise ConfigError(f"layers: {type(model).__name__} has no {old!r} layer to replace with {new!r}.")


def _swap(module: nn.Module, swaps: Mapping[type, type]) -> set[type]:
    """Parents go first, since a rebuilt one makes new children. A replacement may wrap the class that it replaces."""
    replaced: set[type] = set()
    for name, child in module.named_children():
        if (old := type(child)) in swaps:
            setattr(module, name, _rebuilt(child, swaps[old]))
            replaced.add(old)
        replaced |= _swap(getattr(module, name), {cls: new for cls, new in swaps.items() if cls is not old})
    return replaced


def _rebuilt(layer: nn.Module, new: type) -> nn.Module:
    old = type(layer).__name__
    if not isinstance(layer, Layer):
        raise ConfigError(f"layers: {old} can be replaced only if it derives from Layer.")
    args, kwargs = layer._arguments
    try:
        return new(*args, **kwargs)
    except TypeError as error:
        raise ConfigError(f"layers: {new.__name__} must take the arguments of {old}: {error}") from error
