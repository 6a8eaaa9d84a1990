"""A quantised weight as part of a module, and the views through which a checkpoint fills it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import accumulate, pairwise
from typing import Self

import torch
from torch import Tensor, nn

from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.kernels import fp4
from model_executor.kernels.packed import FORMATS, GROUPS, Packed, Weight
from model_executor.weights.keeps_dtype import KeepsDtype
from model_executor.weights.schemes import Scheme

_AT_ONCE = 2**24  # weights; rounding holds a few float32 copies of them
#: By format, weights in a byte and group: the scales' dtype, and how many more than groups a row has.
_SPECIAL_SCALES: dict[tuple[str, int, int | None], tuple[torch.dtype, int]] = {
    ("mxfp4", 2, fp4.UNIT): (torch.uint8, 0),
    ("nvfp4", 2, fp4.UNIT): (torch.int16, fp4.FACTOR_SIZE),
}


class PackedWeight(KeepsDtype):
    """Stands in the place of the parameter `like`, whose values it does not take. `dtype` is that of its products."""

    def __init__(self, like: Tensor | PackedWeight, scheme: Scheme) -> None:
        super().__init__()
        self.scheme = scheme
        self.shape: torch.Size = like.shape
        self.dtype: torch.dtype = like.dtype
        row = _sample_row(scheme, like.shape[-1])
        self.group = row.group
        self.data, self.scales = (
            nn.Parameter(part.new_empty((*like.shape[:-1], part.shape[-1]), device=like.device), requires_grad=False)
            for part in (row.data, row.scales)
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.dtype = fn(self.scales.new_empty(0, dtype=self.dtype)).dtype
        return super()._apply(fn, recurse)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def numel(self) -> int:
        return self.shape.numel()


def operand(weight: Tensor | PackedWeight) -> Weight:
    """A layer's weight as the kernels take it."""
    if isinstance(weight, PackedWeight):
        return Packed(weight.data, weight.scales, weight.shape[-1], weight.group)
    return weight


def count_weights(module: nn.Module) -> int:
    """The parameters that the module has unquantised."""
    packed = [part for part in module.modules() if isinstance(part, PackedWeight)]
    stored = sum(weight.numel() for weight in module.parameters())
    return stored + sum(part.numel() - part.data.numel() - part.scales.numel() for part in packed)


@dataclass(frozen=True)
class PackedView(Packed):
    """Whole rows of a `PackedWeight`, cut as a tensor's view is."""

    owner: PackedWeight = field(kw_only=True)

    @property
    def device(self) -> torch.device:
        return self.data.device

    def numel(self) -> int:
        return self.shape.numel()

    def __getitem__(self, index: int | slice | Tensor | tuple[int | slice, ...]) -> PackedView:
        return replace(self, data=self.data[index], scales=self.scales[index])

    def transpose(self, first: int, second: int) -> PackedView:
        return replace(self, data=self.data.transpose(first, second), scales=self.scales.transpose(first, second))

    def split(self, sizes: list[int]) -> list[PackedView]:
        return [self[start:end] for start, end in pairwise([0, *accumulate(sizes)])]

    def quantize_from(self, values: Tensor) -> None:
        values, step = values.reshape(self.shape), max(_AT_ONCE // self.shape[1:].numel(), 1)
        for start in range(0, len(self), step):
            rows = values[start : start + step].to(self.device).float().flatten(0, -2)
            _copy(self.owner.scheme.quantize(rows), self[start : start + step])

    def copy_from(self, packed: Packed) -> None:
        if packed.inputs != self.inputs:  # A shared MLP is cut into several experts.
            if self.inputs % (packed.group or 1):
                raise CheckpointError(
                    f"Shared experts of width {self.inputs} cannot be cut out of quantised groups of {packed.group}."
                )
            packed = packed.map_inputs(lambda part, size: part.unflatten(-1, (-1, self.inputs // size)), self.inputs)
        assert (packed.format, packed.group) == (self.format, self.group)
        _copy(packed, self)


def view_of(weight: Tensor | PackedWeight) -> Tensor | PackedView:
    if isinstance(weight, PackedWeight):
        return PackedView(weight.data.data, weight.scales.data, weight.shape[-1], weight.group, owner=weight)
    return weight.data


def rearranged(view: Tensor | PackedView, change: Callable[[Tensor], Tensor]) -> Tensor | PackedView:
    """Another view of the same rows. `change` must leave the last axis of a matrix alone."""
    if isinstance(view, PackedView):
        return view.map(change)
    return change(view)


def _copy(source: Packed, target: Packed) -> None:
    target.data.copy_(source.data.reshape(target.data.shape))
    target.scales.copy_(source.scales.reshape(target.scales.shape))


def _sample_row(scheme: Scheme, inputs: int) -> Packed:
    """What the scheme makes of one row, which tells the layout of all. The kernels trust it, so it is checked here."""
    row = scheme.quantize(torch.ones(1, inputs, dtype=torch.float32, device="cpu"))
    if isinstance(row, Packed) and row.data.dtype in FORMATS and row.group in (None, *GROUPS):
        groups = -(-inputs // (row.group or inputs))
        width = groups * (row.group or 0) // 2 if row.per_byte == 2 else inputs
        dtype, more = _SPECIAL_SCALES.get((row.format, row.per_byte, row.group), (torch.float32, 0))
        layout = row.data.shape, row.scales.shape, row.scales.dtype, row.inputs
        if layout == ((1, width), (1, groups + more), dtype, inputs):
            return row
    raise ConfigError(
        f"{type(scheme).__name__}.quantize must return a Packed of int8, fp8 or int4 data, with a float32 scale for "
        f"each row or each group of {GROUPS}."
    )
