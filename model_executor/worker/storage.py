"""The cache's memory on one device, and each layer's view of it."""

import torch
from torch import Tensor

from model_executor.cache.layout import CacheLayout, Kind
from model_executor.core.batch import LayerTensors

_ALIGN = 256  # bytes


class Storage:
    def __init__(self, layout: CacheLayout, slabs: int, device: torch.device) -> None:
        """It has one more slab than it gives out, for the units numbered 0."""
        self._kinds = layout.kinds
        width = (slabs + 1) * layout.slab_width
        self.block = torch.empty(layout.columns, width + -width % _ALIGN, dtype=torch.uint8, device=device)
        self._slab_width = layout.slab_width
        self.clear_first_units()
        self.layer_tensors: LayerTensors = {
            layer: [(kind, tuple(self._tensor(self._kinds[kind], n) for n in numbers)) for kind, numbers in specs]
            for layer, specs in layout.layers.items()
        }

    @property
    def nbytes(self) -> int:
        return self.block.nbytes

    def clear_first_units(self) -> None:
        """Those numbered 0, which padding reads."""
        self.block[:, : self._slab_width] = 0

    def copy(self, kind: int, source: int | None, target: int) -> None:
        """Without a source, the target becomes zeros."""
        if source is None:
            self._unit(kind, target).zero_()
        else:
            self._unit(kind, target).copy_(self._unit(kind, source))

    def _unit(self, kind: int, unit: int) -> Tensor:
        """In words where it can be, since a state has many MiB, and a GPU copies strided bytes one by one."""
        size = self._kinds[kind].unit_bytes
        columns = self.block[:, unit * size : (unit + 1) * size]
        return columns if size % 8 else columns.view(torch.int64)

    def _tensor(self, kind: Kind, number: int) -> Tensor:
        """Tensors that share a column overlap, but each uses only its own part of every unit."""
        column, place = divmod(number, kind.stride)
        rest = self.block[column, place * kind.rows * kind.row_bytes :]
        usable = len(rest) - len(rest) % (kind.rows * kind.row_bytes)
        return rest[:usable].view(kind.dtype).view(-1, *kind.shape)
