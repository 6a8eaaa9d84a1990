"""The slice of a checkpoint tensor that one rank holds."""

from __future__ import annotations

from dataclasses import dataclass, replace

from torch import Tensor

from model_executor.kernels.packed import Packed, Weight


@dataclass(frozen=True)
class Cut:
    """Along `dim` the tensor has `blocks` runs of `whole` elements. The rank takes [start, end) of each."""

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
            return self._narrow(weight)
        if self.dim == 0:
            return weight.map(self._narrow)
        data = self._narrow(weight.data, 2 if weight.format == "int4" else 1)
        scales = weight.scales if weight.group is None else self._narrow(weight.scales, weight.group)
        return Packed(data, scales, self.blocks * self.size, weight.group)

    def across(self, dim: int, blocks: int = 1) -> Cut:
        return replace(self, dim=dim, blocks=blocks)

    def scaled(self, factor: int) -> Cut:
        """From heads or experts to the rows that they have."""
        return replace(self, start=self.start * factor, end=self.end * factor, whole=self.whole * factor)

    def _narrow(self, tensor: Tensor, per_element: int = 1) -> Tensor:
        runs = tensor.unflatten(self.dim, (self.blocks, -1))
        own = runs.narrow(self.dim + 1, self.start // per_element, self.size // per_element)
        return own.flatten(self.dim, self.dim + 1)
