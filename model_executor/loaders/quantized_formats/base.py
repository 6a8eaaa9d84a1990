"""What a format of quantised weights must say, so that they become a `Packed` without changing a value."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from model_executor.core.errors import CheckpointError
from model_executor.kernels.packed import GROUPS, Packed
from model_executor.weights.schemes import Scheme
from model_executor.weights.slots import Unread

Shape = tuple[int, ...]
#: What a checkpoint calibrated for quantised activations and keys. We round neither by these.
CALIBRATION = (
    *(f"{values}_{kind}" for values in ("input", "output", "q", "k", "v") for kind in ("scale", "zero_point")),
    *("activation_scale", "kv_scale", "prob_scale"),
)
FLOATS = (torch.float16, torch.bfloat16, torch.float32)
OTHERWISE = "Load the unquantised checkpoint with the `quantization` setting instead."


class Format(ABC):
    """Stores a weight as several tensors, the large one first."""

    name: ClassVar[str]
    scheme_name: str  # what the `quantization` setting calls its number format
    dtypes: tuple[tuple[torch.dtype, ...], ...]  # that each of the tensors may have
    scheme: Scheme
    usual_dtype: ClassVar[str] = "float32"  # of the model, where config.json names none
    extras: tuple[str, ...] = ()  # the last words of tensors that may be there, and that no product needs

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = options
        self.left_out = names_under(options, "modules_to_not_convert") or names_under(options, "ignored_layers")

    def leaves_out(self, slot: str) -> bool:
        """Whether the config says that the weight with this name in our model is not quantised."""
        return bool(self._left_out_pattern.search(slot))

    def check_extra(self, key: str, tensor: Tensor) -> None:  # noqa: B027
        """Refuse one of the `extras` whose values would change the weight."""

    def quantized_weights(self, names: Collection[str]) -> dict[str, tuple[str, ...]]:
        """Each weight that these tensors show to be quantised, with the tensors that must hold it."""
        return {weight: self.keys(weight) for weight in map(self.weight_of, names) if weight}

    @abstractmethod
    def weight_of(self, key: str) -> str | None:
        """The name of the weight that this tensor shows to be quantised, if it does."""

    @abstractmethod
    def keys(self, weight: str) -> tuple[str, ...]: ...

    @abstractmethod
    def shapes(self, first: Shape) -> tuple[Shape, list[Shape]]:
        """From the first tensor's shape: the weight's, and those of the other tensors."""

    @abstractmethod
    def pack(self, tensors: Sequence[Tensor], device: torch.device) -> Packed | Unread:
        """The values stay in the file, of which a rank reads its slices. Any rearranging is done on `device`."""

    @cached_property
    def _left_out_pattern(self) -> re.Pattern[str]:
        # Whole words only: `mlp.gate` is the router, not `mlp.gate_proj`.
        names = (re.sub(r"^(model\.|language_model\.)+", "", name) for name in self.left_out)
        patterns = (re.escape(name.strip(".")).replace(r"\*", ".*") for name in names)
        return re.compile(rf"(^|\.)({'|'.join(patterns)})\.")

    def _group(self) -> int | None:
        """The inputs that share a scale, or None for all of a row's."""
        size = self.options.get("group_size", GROUPS[-1])
        if type(size) is int and size > 0 and size % GROUPS[-1] == 0:
            return size
        size = self._option("group_size", *reversed(GROUPS), -1)
        return None if size == -1 else int(size)

    def _option(self, key: str, *implemented: Any, required: bool = False) -> Any:
        """Unless it is required, an absent option is the first of those implemented."""
        value = self.options.get(key, None if required else implemented[0])
        value = value.lower() if isinstance(value, str) else value
        if value not in implemented:
            raise CheckpointError(
                f"The checkpoint has {self.name} weights with {key} {value!r}, which is not implemented "
                f"(only {', '.join(map(str, implemented))}). {OTHERWISE}"
            )
        return value


class QweightFormat(Format):
    """The tensors that AWQ and GPTQ both have in a weight's place."""

    dtypes = ((torch.int32,), (torch.int32,), FLOATS)
    _PARTS = ("qweight", "qzeros", "scales")

    def weight_of(self, key: str) -> str | None:
        module, _, kind = key.rpartition(".")
        return f"{module}.weight" if kind in self._PARTS else None

    def keys(self, weight: str) -> tuple[str, ...]:
        return tuple(weight.removesuffix("weight") + kind for kind in self._PARTS)


def names_under(options: Mapping[str, Any], key: str) -> list[str]:
    names = options.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise CheckpointError(f"config.json: quantization_config's {key} must be a list of names.")
    return names


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except re.error as error:
        raise CheckpointError(f"config.json: quantization_config has the bad pattern {pattern!r}: {error}.") from None


def matches_module(patterns: Sequence[re.Pattern[str]], slot: str) -> bool:
    """Whether one matches from the start of the name that transformers has for the weight's module."""
    names = [prefix + slot.removesuffix(".weight") for prefix in ("model.", "model.language_model.")]
    return any(pattern.match(name) for pattern in patterns for name in names)


def require_groups_in_order(key: str, groups: Tensor, size: int | None) -> None:
    """`groups` has the group of each input."""
    if not groups.cpu().long().equal(torch.arange(len(groups)) // (size or len(groups))):
        raise CheckpointError(
            f"{key} scatters the inputs of a group (act-order), which is not implemented. {OTHERWISE}"
        )
