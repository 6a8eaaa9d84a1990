"""Gives tensors' memory back, and takes it again. The tensors and all their views stay, but their addresses change."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage

_PIECE_BYTES = 64 << 20  # torch rounds pinned memory up to a power of two, which wastes little on pieces of one.


class Released:
    """Nothing may read or write the tensors between `release` and `restore`."""

    def __init__(self, kept: Iterable[Tensor], dropped: Iterable[Tensor]) -> None:
        """The values of `kept` are copied to the host. Those of `dropped` will be garbage."""
        self._kept = _storages(kept)
        self._sizes = [(storage, storage.nbytes()) for storage in (*self._kept, *_storages(dropped))]
        self._copies = [[_on_host(piece) for piece in _pieces(storage)] for storage in self._kept]

    def release(self) -> None:
        for storage, _ in self._sizes:
            storage.resize_(0)

    def restore(self) -> None:
        for storage, size in self._sizes:
            storage.resize_(size)
        for storage, copies in zip(self._kept, self._copies, strict=True):
            for piece, copy in zip(_pieces(storage), copies, strict=True):
                piece.copy_(copy, non_blocking=True)


def _storages(tensors: Iterable[Tensor]) -> list[UntypedStorage]:
    """Each once. One that numpy has seen cannot be resized, and stays."""
    storages = (tensor.untyped_storage() for tensor in tensors)
    return list({each.data_ptr(): each for each in storages if each.nbytes() and each.resizable()}.values())


def _pieces(storage: UntypedStorage) -> tuple[Tensor, ...]:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).split(_PIECE_BYTES)


def _on_host(piece: Tensor) -> Tensor:
    copy = torch.empty(len(piece), dtype=piece.dtype, device="cpu", pin_memory=piece.is_cuda)
    return copy.copy_(piece, non_blocking=True)
