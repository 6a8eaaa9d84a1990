"""Where a checkpoint's tensors go in a module.

A layer that stores several tensors in one parameter says so here, once, and every model that uses it can load.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from model_executor.kernels.packed import Packed, Weight
from model_executor.weights.packed_weight import PackedView, PackedWeight, view_of


@dataclass(frozen=True)
class Cut:
    """A rank's slice of a tensor that has `blocks` runs of `whole` elements along `dim`: [start, end) of each."""

    dim: int
    start: int
    end: int
    whole: int
    blocks: int = 1

    @property
    def size(self) -> int:
        return self.end - self.start

    def whole_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[: self.dim], self.blocks * self.whole, *shape[self.dim + 1 :])

    def take(self, weight: Weight) -> Weight:
        """A packed weight's inputs must be cut between its groups."""
        if isinstance(weight, Tensor):
            return self.narrow(weight)
        if self.dim == 0:
            return weight.map(self.narrow)
        return weight.map_inputs(self.narrow, self.blocks * self.size)

    def across(self, dim: int, blocks: int = 1) -> Cut:
        return replace(self, dim=dim, blocks=blocks)

    def scaled(self, factor: int) -> Cut:
        """From heads or experts to the rows that they have."""
        return replace(self, start=self.start * factor, end=self.end * factor, whole=self.whole * factor)

    def narrow(self, tensor: Tensor, per_element: int = 1) -> Tensor:
        runs = tensor.unflatten(self.dim, (self.blocks, -1))
        own = runs.narrow(self.dim + 1, self.start // per_element, self.size // per_element)
        return own.flatten(self.dim, self.dim + 1)


#: A stored weight that must be repacked. It reads only what a cut takes of it.
Unread = Callable[[Cut | None], Packed]


@dataclass(frozen=True)
class Slot:
    """The place of one checkpoint tensor of `shape`: a view of a parameter, with as many elements as `cut` leaves."""

    view: Tensor | PackedView
    shape: tuple[int, ...]
    either_way: bool = False  # published both as it is and transposed
    cut: Cut | None = None  # None is the whole tensor

    @classmethod
    def of(cls, view: Tensor | PackedView, cut: Cut | None = None) -> Slot:
        return cls(view, tuple(view.shape) if cut is None else cut.whole_shape(tuple(view.shape)), cut=cut)

    def write(self, tensor: Weight) -> None:
        """`tensor` has as many elements as the view."""
        if not self.view.numel():
            return
        if isinstance(self.view, Tensor):
            assert isinstance(tensor, Tensor)
            self.view.copy_(tensor.to(self.view.device).reshape(self.view.shape))
        elif isinstance(tensor, Packed):
            self.view.copy_from(tensor)
        else:
            self.view.quantize_from(tensor)


@dataclass(frozen=True)
class Joined:
    """Another way to fill some slots: one tensor of `shape` that holds their rows, one slot after the other."""

    parts: tuple[str, ...]
    shape: tuple[int, ...]


Slots = dict[str, Slot | Joined]


def slots_of(module: nn.Module) -> Slots:
    """A module's slots by name: what its `checkpoint_slots()` says, or else its parameters and its children's slots."""
    if declared := getattr(module, "checkpoint_slots", None):
        return declared()
    return usual_slots(module)


def usual_slots(module: nn.Module) -> Slots:
    """Its parameters and its children's slots, from which a `checkpoint_slots()` may start."""
    cuts: Mapping[str, Cut] = getattr(module, "cuts", {})  # of a sharded module, by parameter or by fused part
    slots: Slots = {name: Slot.of(torch.empty(0), cut) for name, cut in cuts.items() if not cut.size}
    slots |= {name: Slot.of(value.data, cuts.get(name)) for name, value in module.named_parameters(recurse=False)}
    for name, child in module.named_children():
        if isinstance(child, PackedWeight):
            slots[name] = Slot.of(view_of(child), cuts.get(name))
        elif parts := getattr(child, "parts", None):  # Checkpoints name a fused layer's parts as its siblings.
            for kind, slot in slots_of(child).items():
                assert isinstance(slot, Slot)
                rows = {f"{part}.{kind}": n for part, n in parts.items()}
                part_cuts = {f"{part}.{kind}": cut for part, cut in getattr(child, "cuts", {}).items()}
                slots |= split_rows(f"{name}.{kind}", slot.view, rows, part_cuts)
        else:
            slots |= prefixed(f"{name}.", slots_of(child))
    return slots


def split_rows(name: str, view: Tensor | PackedView, rows: dict[str, int], cuts: Mapping[str, Cut | None]) -> Slots:
    """Slots for consecutive rows of `view`, and `name` for all of them together."""
    pieces = zip(rows, view.split(list(rows.values())), strict=True)
    parts = {part: Slot.of(piece, cuts.get(part)) for part, piece in pieces}
    return {**parts, name: Joined(tuple(rows), (sum(slot.shape[0] for slot in parts.values()), *view.shape[1:]))}


def prefixed(prefix: str, slots: Slots) -> Slots:
    return {
        prefix + name: slot if isinstance(slot, Slot) else Joined(tuple(prefix + p for p in slot.parts), slot.shape)
        for name, slot in slots.items()
    }
