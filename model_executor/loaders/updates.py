"""New values for some of a loaded model's weights, written in place by the plan that loaded them."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from model_executor.core.errors import CheckpointError
from model_executor.core.values import brief
from model_executor.layers.dense import TiedHead
from model_executor.loaders.as_trained import EMBEDDING, HEAD, LEFTOVER, head_as_embedding, unwrapped
from model_executor.models import Model
from model_executor.weights.slots import Joined, Slot, Slots
from model_executor.weights.weight_map import LoadPlan, WeightMap, as_weight, matches

Tensors = Mapping[str, Any] | Iterable[tuple[str, Any]]


class Place(NamedTuple):
    """Where a tensor goes, in words that every rank understands."""

    slot: str
    transposed: bool
    interleaved: bool


class WeightUpdates:
    def __init__(self, model: Model) -> None:
        self._model = model

    @cached_property
    def _slots(self) -> Slots:
        return self._model.loaded_slots()

    @cached_property
    def _words(self) -> set[str]:
        return {word for slot in self._slots for word in slot.split(".")}

    @cached_property
    def _loaded_map(self) -> WeightMap:
        return self._model.weight_map(self._model.loaded_names)

    def placed(self, tensors: Tensors) -> Iterable[tuple[Place, Tensor]]:
        """A mapping is checked whole, here. Pairs are checked as they are taken."""
        if isinstance(tensors, Mapping):
            return self._placed_together(tensors)
        if not isinstance(tensors, Iterable) or isinstance(tensors, str | bytes | Tensor):
            raise CheckpointError(
                f"update_weights takes a dict, or pairs of a name and a tensor, not {brief(tensors)}."
            )
        return self._placed_in_turn(tensors)

    def write(self, place: Place, tensor: Tensor) -> None:
        """Of the whole tensor, this rank takes its share."""
        layout = WeightMap(transposed="." if place.transposed else (), interleaved="." if place.interleaved else ())
        LoadPlan(self._slots, layout, {place.slot: tuple(tensor.shape)}, whole=False).write(place.slot, tensor)

    def parts(self, place: Place) -> Collection[str]:
        """The weights that it fills, by names that are the same in every layout."""
        slot = self._slots[place.slot]
        return slot.parts if isinstance(slot, Joined) else (place.slot,)

    def all_parts(self) -> set[str]:
        return {name for name, slot in self._slots.items() if isinstance(slot, Slot)}

    def _placed_together(self, tensors: Mapping[str, Any]) -> list[tuple[Place, Tensor]]:
        placed = self._checked(tensors)
        tables = [tensor for place, tensor in placed if place.slot == EMBEDDING]
        if len(tables) > 1 and not tables[0].is_set_to(tables[1]):
            _require_tied(tables[0], tables[1])
        return placed

    def _placed_in_turn(self, pairs: Iterable[Any]) -> Iterator[tuple[Place, Tensor]]:
        has_table = False
        for pair in pairs:
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise CheckpointError(f"update_weights takes pairs of a name and a tensor, not {brief(pair)}.")
            for place, tensor in self._checked({_name(pair[0]): pair[1]}, has_table):
                if place.slot == EMBEDDING and has_table and self._is_tied:
                    self._require_as_written(tensor)
                has_table |= place.slot == EMBEDDING
                yield place, tensor

    def _checked(self, tensors: Mapping[str, Any], has_table: bool = False) -> list[tuple[Place, Tensor]]:
        """`has_table` says that the same update has already given the embedding."""
        keys = unwrapped(map(_name, tensors), self._words)
        weight_map = self._map_for(keys)
        if self._has_dropped_tied_head and not has_table:
            keys = head_as_embedding(keys, weight_map)
        targets = {name: weight_map.target(name) for name in keys}
        values = {
            name: _weight(key, tensors[key])
            for name, key in keys.items()
            if not matches(weight_map.ignore, targets[name])
            and (targets[name] in self._slots or not LEFTOVER.search(name))
        }
        shapes = {name: tuple(value.shape) for name, value in values.items()}
        steps = LoadPlan(self._with_head, weight_map, shapes, whole=False).steps
        placed = []
        for name, (_, transposed) in steps.items():
            slot = EMBEDDING if targets[name] == HEAD and self._is_tied else targets[name]
            placed.append((Place(slot, transposed, matches(weight_map.interleaved, targets[name])), values[name]))
        return placed

    def _map_for(self, names: Collection[str]) -> WeightMap:
        """A few names may not show their layout. Those of the checkpoint then mean what they mean there."""
        return self._loaded_map if self._model.loaded_names.issuperset(names) else self._model.weight_map(names)

    @property
    def _is_tied(self) -> bool:
        return isinstance(getattr(self._model, "lm_head", None), TiedHead)

    @property
    def _has_dropped_tied_head(self) -> bool:
        """As a model that only pools has."""
        return self._model.config.tied_head and EMBEDDING in self._slots and HEAD not in self._with_head

    @cached_property
    def _with_head(self) -> Slots:
        return self._slots | {HEAD: self._slots[EMBEDDING]} if self._is_tied else self._slots

    def _require_as_written(self, table: Tensor) -> None:
        """The first of the two may be gone by now, so this rank's copy of it stands in."""
        slot = self._slots[EMBEDDING]
        assert isinstance(slot, Slot) and isinstance(slot.view, Tensor)
        _require_tied(slot.view, slot.cut.narrow(table) if slot.cut else table)


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise CheckpointError(f"A weight's name must be a string, not {brief(name)}.")
    return name


def _weight(key: str, value: Any) -> Tensor:
    if hasattr(value, "full_tensor"):
        raise CheckpointError(f"{key} is a DTensor, of which this process has only a part. Give its full_tensor().")
    return as_weight(key, value)


def _require_tied(first: Tensor, second: Tensor) -> None:
    if not torch.equal(first, second.to(first)):
        raise CheckpointError(f"This model's head is its embedding, but {HEAD} and {EMBEDDING} differ. Give only one.")
