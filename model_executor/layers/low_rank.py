"""Where adapters meet a layer's matrices."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

from torch import Tensor

from model_executor.kernels.activation import Activation, activation_of
from model_executor.kernels.linear import linear
from model_executor.kernels.low_rank import Updates, add_low_rank
from model_executor.kernels.packed import Weight


class RowAdapters:
    """The adapter of each row of the running pass. A `Linear` takes no batch, so a runner's layers share this."""

    def __init__(self) -> None:
        self.slots: Tensor | None = None  # [rows], int32. None in a pass without adapters.
        self.reached: set[Updates] = set()  # those that a layer has applied

    @contextmanager
    def using(self, slots: Tensor | None) -> Iterator[None]:
        self.slots = slots
        try:
            yield
        finally:
            self.slots = None


class LowRank(NamedTuple):
    """The adapters of one matrix, or of one stack of them. A layer has these in `low_ranks`, by the matrix's name."""

    updates: Updates
    rows: RowAdapters

    def slots_for(self, x: Tensor) -> Tensor | None:
        """None if there is nothing to add. The caller must apply the updates otherwise."""
        slots = self.rows.slots
        if slots is None:
            return None
        if len(x) == len(slots) and x.dim() <= 2:
            self.rows.reached.add(self.updates)
            return slots
        if self.updates in self.rows.reached:  # Otherwise the adapter is refused as it is added.
            raise RuntimeError(
                f"A layer gives a matrix with adapters an input of shape {list(x.shape)} in a step of {len(slots)} "
                "rows. Adapters need the step's own rows, in their order."
            )
        return None

    def add(self, x: Tensor, y: Tensor) -> Tensor:
        """Turn y, the base model's product of x, into that of each row's adapter. It changes in place."""
        slots = self.slots_for(x)
        if slots is not None:
            add_low_rank(x, y, slots, self.updates)
        return y

    def linear(self, x: Tensor, weight: Weight, bias: Tensor | None = None, gated: Activation | None = None) -> Tensor:
        if self.rows.slots is None:
            return linear(x, weight, bias, gated)
        y = self.add(x, linear(x, weight, bias))
        return activation_of(y, gated) if gated else y


NO_LOW_RANKS: Mapping[str, LowRank] = MappingProxyType({})
