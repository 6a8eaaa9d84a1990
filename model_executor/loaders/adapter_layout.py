"""Lays an adapter's updates out as the model's own matrices lie: fused, stacked, rearranged, and cut for this rank.

A slot is a view of a parameter, so it says which rows a checkpoint's tensor fills. The update goes to the same rows.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from model_executor.core.errors import CheckpointError
from model_executor.kernels.backend import cdiv
from model_executor.kernels.low_rank import RANK_STEP, Factors
from model_executor.layers.dense import TiedHead
from model_executor.loaders.peft_tensors import Pair, PeftTensors
from model_executor.models import Model
from model_executor.weights.packed_weight import PackedWeight
from model_executor.weights.slots import Joined, Slot, slots_of
from model_executor.weights.weight_map import row_ranges

_EMBEDDING, _HEAD = "embed_tokens.weight", "lm_head.weight"


class Matrix(NamedTuple):
    """One of a layer's matrices, or stacks of them."""

    layer: nn.Module
    name: str
    stacked: int  # how many matrices
    outputs: int
    inputs: int


class Placed(NamedTuple):
    factors: Factors  # on the host
    source: str  # one of the checkpoint's tensors that it changes, for messages


class _Piece(NamedTuple):
    rows: Tensor  # of one matrix of a stack
    a: Tensor  # [rank, inputs]
    b: Tensor  # [rows, rank], scaled
    origin: tuple[str, int]  # Pieces of one matrix that agree in this have the same `a`.


def lay_out(model: Model, adapter: PeftTensors) -> dict[Matrix, Placed]:
    return _Layout(model, adapter).placed()


def check_shapes(model: Model, adapter: PeftTensors) -> None:
    """What `lay_out` refuses without the tensors' values."""
    _Layout(model, adapter).check_shapes()


class _Layout:
    def __init__(self, model: Model, adapter: PeftTensors) -> None:
        self._model = model
        self._adapter = adapter
        self._map = model.weight_map([*(pair.weight for pair in adapter.pairs), *adapter.copies])
        self._slots = slots_of(model)
        self._matrices = dict(_matrices(model))
        self._pieces: defaultdict[Matrix, defaultdict[int, list[_Piece]]] = defaultdict(lambda: defaultdict(list))
        self._head = getattr(model, "lm_head", None)
        if isinstance(self._head, TiedHead):
            self._slots[_HEAD] = self._slots[_EMBEDDING]

    def placed(self) -> dict[Matrix, Placed]:
        for key, tensor in self._adapter.copies.items():
            self._require_unchanged(key, tensor)
        for pair in self._adapter.pairs:
            self._place(pair)
        dtype = self._model.embed_tokens.weight.dtype
        return {matrix: _stacked(matrix, pieces, dtype) for matrix, pieces in self._pieces.items()}

    def check_shapes(self) -> None:
        for key, tensor in self._adapter.copies.items():
            self._require_unchanged(key, tensor)
        for pair in self._adapter.pairs:
            if name := self._target(pair.weight):
                self._is_turned(pair, name)

    def _target(self, key: str) -> str | None:
        """None for a part of the checkpoint that the model does not run."""
        name = self._map.target(key)
        return None if _matches(self._map.ignore, name) else name

    def _require_unchanged(self, key: str, tensor: Tensor) -> None:
        name = self._target(key)
        if name is None:
            return
        slot = self._slots.get(name)
        if isinstance(slot, Slot) and isinstance(slot.view, Tensor) and tensor.shape == slot.shape:
            if tensor.is_meta:
                return
            own = slot.cut.narrow(tensor) if slot.cut else tensor
            ours = slot.view.cpu().reshape(own.shape)
            if ours.equal(own.to(ours.dtype)) or own.equal(ours.to(own.dtype)):
                return
        raise self._error(f"holds {key}, which is neither a LoRA matrix nor a copy of the base model's weight")

    def _place(self, pair: Pair) -> None:
        name = self._target(pair.weight)
        if name is None:
            return
        a, b = self._factors(pair, name)
        slot = self._slots[name]
        if name == _EMBEDDING:
            tokens, width = slot.shape
            # Each rank takes all of it, since it is added to the sum of the ranks' rows.
            whole = Matrix(self._model.embed_tokens, "weight", 1, width, tokens)
            self._pieces[whole][0].append(_Piece(torch.arange(width), a[0], b[0], (pair.weight, 0)))
            return
        if not (a.any() and b.any()):  # Training on text leaves a tower's factors as they began.
            return
        parts = [self._slots[part] for part in slot.parts] if isinstance(slot, Joined) else [slot]
        rows = b.flatten(0, 1)
        ranges = row_ranges([part.shape[0] for part in parts], _matches(self._map.interleaved, name))
        for part, own in zip(parts, ranges, strict=True):
            assert isinstance(part, Slot)
            self._place_part(pair.weight, name, part, a[own.start // b.shape[1]], rows[own])

    def _factors(self, pair: Pair, name: str) -> tuple[Tensor, Tensor]:
        """[count, rank, inputs] and [count, outputs, rank], in float32 and scaled."""
        turned = self._is_turned(pair, name)
        a = pair.a.float().unflatten(0, (-1, pair.rank))
        b = pair.b.float().unflatten(1, (pair.rank, -1)).permute(2, 0, 1)
        return (b.mT, a.mT * pair.scale) if turned else (a, b * pair.scale)

    def _is_turned(self, pair: Pair, name: str) -> bool:
        """Whether lora_A meets the outputs. Raises if the factors fit the matrix in neither way."""
        slot = self._slots.get(name)
        if slot is None or len(slot.shape) not in (2, 3):
            raise self._error(f"changes {pair.weight}, which is no matrix of this model")
        shape = slot.shape[::-1] if name == _EMBEDDING else slot.shape
        count, outputs, inputs = math.prod(shape[:-2]), *shape[-2:]
        wide = count * pair.rank
        given = pair.a.shape, pair.b.shape
        usual = given == ((wide, inputs), (outputs, wide))
        turned = len(shape) == 3 and given == ((wide, outputs), (inputs, wide))
        if not (usual or turned):
            raise CheckpointError(
                f"The adapter {self._adapter.name} has factors {list(given[0])} and {list(given[1])} for "
                f"{pair.weight}, but its rank and this model make them {[wide, inputs]} and {[outputs, wide]}. "
                "Was it trained on another base?"
            )
        if usual and turned:  # The matrices are square.
            return self._adapter.options.swaps_factors(_matches(self._map.transposed, name))
        return turned

    def _place_part(self, key: str, name: str, slot: Slot, a: Tensor, b: Tensor) -> None:
        if not slot.view.numel():  # It is another rank's.
            return
        if slot.cut is not None and slot.cut.dim == 0:
            b = slot.cut.narrow(b)
        elif slot.cut is not None:
            a = slot.cut.narrow(a)
        view = slot.view if isinstance(slot.view, Tensor) else slot.view.data
        matrix = self._matrices.get(view.untyped_storage().data_ptr())
        if matrix is None or slot.view.shape[-1] != matrix.inputs or view.stride(-1) != 1:
            raise self._error(f"changes {key}, where adapters are not implemented")
        if name == _HEAD and isinstance(self._head, TiedHead):
            matrix = matrix._replace(layer=self._head)
        # A shared MLP is stored as several experts, each with a block of down_proj's inputs.
        for block, rows in enumerate(_rows_of(view, matrix).reshape(len(b), -1).T):
            inputs = a[:, block * matrix.inputs : (block + 1) * matrix.inputs]
            indices = rows // matrix.outputs
            for index in indices.unique().tolist():
                own = indices == index
                self._pieces[matrix][index].append(_Piece(rows[own] % matrix.outputs, inputs, b[own], (key, block)))

    def _error(self, problem: str) -> CheckpointError:
        return CheckpointError(f"The adapter {self._adapter.name} {problem}.")


def _matrices(model: Model) -> Iterator[tuple[int, Matrix]]:
    """By the address of each one's memory."""
    for layer in model.modules():
        if isinstance(layer, PackedWeight):
            continue
        for name, weight in (*layer.named_parameters(recurse=False), *layer.named_children()):
            if isinstance(weight, Tensor | PackedWeight) and len(weight.shape) in (2, 3):
                matrix = Matrix(layer, name, math.prod(weight.shape[:-2]), *weight.shape[-2:])
                yield weight.data.untyped_storage().data_ptr(), matrix


def _rows_of(view: Tensor, matrix: Matrix) -> Tensor:
    """The numbers of the rows that a view of whole rows holds, counted through the stack."""
    length = view.shape[-1]
    strides = [stride // length for stride in view.stride()[:-1]]
    return torch.arange(matrix.stacked * matrix.outputs).as_strided(
        view.shape[:-1], strides, view.storage_offset() // length
    )


def _stacked(matrix: Matrix, pieces: dict[int, list[_Piece]], dtype: torch.dtype) -> Placed:
    """The pieces of one matrix, such as its queries' and its keys', lie one after the other along the rank."""
    first = min(pieces)
    count = max(pieces) + 1 - first
    ranks = (sum({piece.origin: len(piece.a) for piece in own}.values()) for own in pieces.values())
    rank = cdiv(max(ranks), RANK_STEP) * RANK_STEP
    down = torch.zeros(count, rank, matrix.inputs, dtype=dtype)
    up = torch.zeros(count, rank, matrix.outputs, dtype=dtype)
    for index, own in pieces.items():
        spans: dict[tuple[str, int], slice] = {}
        used = 0
        for piece in own:
            if piece.origin not in spans:
                spans[piece.origin] = slice(used, used + len(piece.a))
                used += len(piece.a)
            down[index - first, spans[piece.origin]] = piece.a
            up[index - first, spans[piece.origin]][:, piece.rows] = piece.b.T.to(dtype)
    return Placed(Factors(down, up, first), pieces[first][0].origin[0])


def _matches(patterns: tuple[str, ...], name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns)
