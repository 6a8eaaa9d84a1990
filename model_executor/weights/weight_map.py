"""From a checkpoint's tensor names to a module's slots, with every mismatch found before a byte is read."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.core.values import brief
from model_executor.kernels.packed import Packed, Weight
from model_executor.weights.slots import Joined, Slot, Slots, Unread

_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_PLAIN_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)

Patterns = str | Iterable[str]


class WeightMap:
    """How a layout differs from the module's own names. Patterns are regular expressions, found anywhere in a name.

    `rename` holds substitutions, which apply in order. The others take one pattern or several, and see the new names:
    `ignore` is for tensors that the model does not use, and `transposed` for matrices, or stacks of them, that are
    stored [in, out]. `either_way` is for those that are published in both orientations, where the shape decides.
    `interleaved` is for fused gate and up tensors whose outputs take turns, a gate's first.
    """

    def __init__(
        self,
        rename: Mapping[str, str] | None = None,
        ignore: Patterns = (),
        transposed: Patterns = (),
        either_way: Patterns = (),
        interleaved: Patterns = (),
    ) -> None:
        self.rename = _substitutions({} if rename is None else rename)
        self.ignore = _patterns("ignore", ignore)
        self.transposed = _patterns("transposed", transposed)
        self.either_way = _patterns("either_way", either_way)
        self.interleaved = _patterns("interleaved", interleaved)

    def __or__(self, other: WeightMap) -> WeightMap:
        if not isinstance(other, WeightMap):
            raise ConfigError(f"A WeightMap joins only another WeightMap, not {brief(other)}.")
        return WeightMap(
            self.rename | other.rename,
            self.ignore + other.ignore,
            self.transposed + other.transposed,
            self.either_way + other.either_way,
            self.interleaved + other.interleaved,
        )

    def target(self, key: str) -> str:
        for pattern, replacement in self.rename.items():
            key = re.sub(pattern, replacement, key)
        return key


def _patterns(argument: str, given: Patterns) -> tuple[str, ...]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    patterns: tuple[Any, ...] = tuple(given) if several else (given,)
    for pattern in patterns:
        try:
            re.search(pattern, "")
        except (re.error, TypeError) as error:
            raise ConfigError(
                f"WeightMap's {argument} has {brief(pattern)}, which is no regular expression: {error}."
            ) from None
    return patterns


def _substitutions(given: Mapping[str, str]) -> dict[str, str]:
    if not isinstance(given, Mapping):
        raise ConfigError(f"WeightMap's rename is {brief(given)}, but must map each pattern to its replacement.")
    for pattern in _patterns("rename", given):
        try:
            re.sub(pattern, given[pattern], "")
        except (re.error, IndexError, TypeError) as error:
            raise ConfigError(f"WeightMap cannot rename {pattern!r} to {brief(given[pattern])}: {error}.") from None
    return dict(given)


#: Paddle stores every linear layer [in, out], and calls gate and up, in this order, `up_gate_proj`.
PADDLE = WeightMap(rename={r"up_gate_proj": "gate_up_proj"}, transposed=(r"(_proj|lm_head|\bgate)\.weight(_1)?$",))


class LoadPlan:
    """Which tensor fills which slots. Making one fails unless each slot is filled exactly once, by the right shape."""

    def __init__(
        self,
        slots: Slots,
        weight_map: WeightMap,
        shapes: Mapping[str, tuple[int, ...]],
        prefix: str = "",
        *,
        whole: bool = True,
    ) -> None:
        """`prefix` is put before the name of a missing tensor where the checkpoint gives no hint of its own.

        Unless it is `whole`, slots may stay unfilled.
        """
        self._slots = cast(Mapping[str, Slot], slots)  # Steps name no `Joined`.
        self.steps: dict[str, tuple[tuple[str, ...], bool]] = {}  # key -> slot names, and whether to transpose
        self._shapes = shapes
        self._interleaved: set[str] = set()
        filled_by: dict[str, str] = {}
        unused = []
        ignored = []
        for key, shape in shapes.items():
            name = weight_map.target(key)
            if matches(weight_map.ignore, name):
                ignored.append(key)
                continue
            if (slot := slots.get(name)) is None:
                unused.append(key)
                continue
            parts = slot.parts if isinstance(slot, Joined) else (name,)
            self.steps[key] = parts, _orient(key, shape, slot, name, weight_map)
            if matches(weight_map.interleaved, name):
                _require_pairs(key, parts)
                self._interleaved.add(key)
            for part in parts:
                if filled_by.setdefault(part, key) != key:
                    raise CheckpointError(f"The checkpoint gives the same weights as {filled_by[part]} and as {key}.")

        problems = []
        if whole and (
            missing := [name for name, slot in slots.items() if isinstance(slot, Slot) and name not in filled_by]
        ):
            _require_not_ignored(missing, ignored, slots, weight_map)
            problems.append(f"lacks {some_keys(_as_keys(missing, filled_by, prefix))}")
        if unused:
            problems.append(f"holds {some_keys(unused)}, which the model has no place for")
        if problems:
            raise CheckpointError(f"The checkpoint {', and '.join(problems)}. Do the config and the weights match?")

    @property
    def needed(self) -> list[str]:
        """The keys of which something is taken. The rest are other ranks'."""
        return [key for key, (parts, _) in self.steps.items() if any(self._slots[p].view.numel() for p in parts)]

    def write(self, key: str, tensor: Weight | Unread) -> None:
        parts, transpose = self.steps[key]
        slots = [self._slots[part] for part in parts]
        if callable(tensor):
            if len(slots) == 1 and isinstance(slots[0].view, Packed) and not transpose:
                return slots[0].write(tensor(slots[0].cut))
            tensor = tensor(None)
        if isinstance(tensor, Packed) and not isinstance(slots[0].view, Packed):
            tensor = tensor.unpack(torch.float32)  # for a layer that never runs packed, such as the head
        columns = slots[0].shape[1:][-1:]  # none for a vector
        if isinstance(tensor, Packed):
            if transpose:
                tensor = _transposed_blocks(key, tensor.map(lambda part: part.to(slots[0].view.device)))
            rows: Weight = tensor.map(lambda part: part.flatten(0, -2))
        elif any(slot.cut for slot in slots):  # It is a view of a mapped file, of which only the slices are read.
            rows = (tensor.mT if transpose else tensor).reshape(-1, *columns)
        else:
            tensor = tensor.to(slots[0].view.device)
            rows = (tensor.mT.contiguous() if transpose else tensor).reshape(-1, *columns)
        counts = [math.prod(slot.shape) // math.prod(columns) for slot in slots]
        for slot, own in zip(slots, row_ranges(counts, key in self._interleaved), strict=True):
            slot.write(slot.cut.take(rows[own]) if slot.cut else rows[own])

    def read(self, key: str) -> Tensor:
        """The reverse of `write`, for a model that is not split: the tensor in float32, unpacked if it is packed."""
        parts, transpose = self.steps[key]
        views = [self._slots[part].view for part in parts]
        columns = self._slots[parts[0]].shape[1:][-1:]
        counts = [view.numel() // math.prod(columns) for view in views]
        rows = torch.empty(sum(counts), *columns, dtype=torch.float32, device=views[0].device)
        for view, own in zip(views, row_ranges(counts, key in self._interleaved), strict=True):
            rows[own] = (view.unpack(torch.float32) if isinstance(view, Packed) else view).reshape(-1, *columns)
        shape = self._shapes[key]
        return rows.view(_swapped(shape)).mT if transpose else rows.view(shape)


def _transposed_blocks(key: str, stored: Packed) -> Packed:
    """A scale for each square block holds either way round. One for a row, or for a group within it, does not."""
    rows, columns = stored.shape[-2:]
    if stored.group is not None and stored.per_byte == 1:
        blocks = stored.scales[..., :: stored.group, :]
        if blocks.repeat_interleave(stored.group, -2)[..., :rows, :].equal(stored.scales):
            scales = blocks.mT.repeat_interleave(stored.group, -2)[..., :columns, :]
            return Packed(stored.data.mT.contiguous(), scales.contiguous(), rows, stored.group)
    raise CheckpointError(f"{key} is quantised and stored [in, out], which is implemented only for square blocks.")


def row_ranges(counts: list[int], interleaved: bool) -> list[slice]:
    """The rows of each of a tensor's parts. If `interleaved`, those of each pair of parts take turns."""
    bounds = [0, *accumulate(counts)]
    if not interleaved:
        return [slice(start, end) for start, end in pairwise(bounds)]
    return [slice(start + half, end, 2) for start, end in pairwise(bounds[::2]) for half in (0, 1)]


def _require_pairs(key: str, parts: tuple[str, ...]) -> None:
    if [gate.replace("gate_proj", "up_proj") for gate in parts[::2]] != list(parts[1::2]):
        raise ConfigError(f"The weight map has {key} as interleaved, but it is no fused gate_proj and up_proj.")


def as_weight(key: str, value: Any) -> Tensor:
    """A tensor or numpy array as a floating-point tensor. Paddle stores bfloat16 bits under the type uint16."""
    if isinstance(value, np.ndarray):
        if value.dtype.name == "bfloat16":  # ml_dtypes' type, which torch does not know
            value = value.view(np.uint16)
        if value.dtype.kind in "fu":  # torch takes no foreign byte order, negative stride or read-only memory.
            value = torch.from_numpy(np.require(value, value.dtype.newbyteorder("="), ["C", "W"]))
    dtype = getattr(value, "dtype", type(value).__name__)
    if not isinstance(value, Tensor) or dtype not in (*_PLAIN_FLOATS, torch.uint16):
        raise CheckpointError(f"{key} is stored as {dtype}. Only unquantised floating-point tensors are implemented.")
    if value.is_meta or value.layout is not torch.strided:
        raise CheckpointError(f"{key} must be a dense tensor with values, not a meta or sparse one.")
    return value.view(torch.bfloat16) if dtype == torch.uint16 else value.detach()


def matches(patterns: Iterable[str], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)


def _orient(key: str, shape: tuple[int, ...], slot: Slot | Joined, name: str, weight_map: WeightMap) -> bool:
    """Whether to transpose. The layout decides, since a square matrix cannot tell."""
    has_matrices = len(slot.shape) in (2, 3)  # A pattern for a whole layer also finds its biases and convolutions.
    transposed = has_matrices and matches(weight_map.transposed, name)
    expected = _swapped(slot.shape) if transposed else slot.shape
    if shape == expected:
        return transposed
    either_way = (isinstance(slot, Slot) and slot.either_way) or matches(weight_map.either_way, name)
    if has_matrices and either_way and shape == _swapped(expected):
        return not transposed
    raise CheckpointError(f"{key} has shape {list(shape)}, but the config makes it {list(expected)}.")


def _swapped(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], shape[-1], shape[-2])


def _require_not_ignored(missing: list[str], ignored: list[str], slots: Slots, weight_map: WeightMap) -> None:
    """A pattern that finds too much is the map's fault, not the checkpoint's."""
    empty = set(missing)
    for key in ignored:
        name = weight_map.target(key)
        slot = slots.get(name)
        if empty.intersection(slot.parts if isinstance(slot, Joined) else (name,)):
            pattern = next(pattern for pattern in weight_map.ignore if re.search(pattern, name))
            raise CheckpointError(f"The model needs {key}, but its weight map ignores it, by the pattern {pattern!r}.")


def _as_keys(missing: list[str], filled_by: Mapping[str, str], prefix: str) -> list[str]:
    """Slot names as this checkpoint would spell them, judging by the same tensor of another layer or expert."""
    examples = {_NUMBER.sub("", name): key for name, key in filled_by.items()}
    prefixes = {name.split(".")[0]: key.removesuffix(name) for name, key in filled_by.items() if key.endswith(name)}
    prefix, keys = prefixes.get("layers", prefix), []
    for name in missing:
        example, numbers = examples.get(_NUMBER.sub("", name), ""), _NUMBER.findall(name)
        if numbers and len(pieces := _NUMBER.split(example)) > 1:
            numbers = _NUMBER.findall(example)[: -len(numbers)] + numbers  # A layer on its own has one in its prefix.
            keys.append(
                "".join(piece + number for piece, number in zip(pieces[:-1], numbers, strict=False)) + pieces[-1]
            )
        else:
            keys.append(prefixes.get(name.split(".")[0], "" if name.startswith("lm_head") else prefix) + name)
    return list(dict.fromkeys(keys))


def some_keys(keys: list[str]) -> str:
    return ", ".join(keys[:4]) + (f" and {len(keys) - 4} more" if len(keys) > 4 else "")
