"""What a worker asks of the other ranks. On its own, it has none."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from model_executor.worker.memory import Memory

_ALONE = nullcontext()


class Link:
    size = 1
    leads = True  # whether this is rank 0

    @property
    def failure(self) -> str | None:
        """Why the worker can run no more, which only the loss of another rank causes."""
        return None

    def together(self, method: str, *arguments: Any) -> AbstractContextManager[object]:
        """Within this block, the other ranks call the same method of their workers. Its arguments are plain data."""
        return _ALONE

    def compiling(self) -> AbstractContextManager[object]:
        """Within this block, a rank that is alive may take any time over a call."""
        return _ALONE

    def share(self, tensor: Tensor) -> None:
        """Rank 0's values replace the others'."""

    def add_up(self, tensor: Tensor) -> None:
        """Over the ranks, in place."""

    def gather(self, tensor: Tensor) -> list[Tensor]:
        return [tensor]

    def least_memory(self, own: Memory) -> Memory:
        """One size of cache must fit all ranks."""
        return own

    def before_closing(self, cleanup: Callable[[], object]) -> None:
        """For what must be gone before the ranks can part."""

    def close(self) -> None:
        """Ends the other ranks."""
