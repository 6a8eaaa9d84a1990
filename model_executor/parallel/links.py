"""A worker's link to the other ranks: rank 0 announces each call, and the others repeat it."""

import json
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model_executor.cache.layout import CacheLayout
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.parallel.group import Group
from model_executor.parallel.ranks import Ranks
from model_executor.worker.link import Link
from model_executor.worker.memory import Memory

MEASURE = "measure"  # the one call that is no method of the worker
LAID_OUT = "laid out their cache"


class GroupLink(Link):
    """A follower's. A call is a line of JSON from host to host."""

    def __init__(self, group: Group, settings: Settings) -> None:
        self.size = group.size
        self.leads = group.rank == 0
        self._group = group
        self._message = torch.zeros(256 + 12 * settings.max_num_seqs, dtype=torch.uint8, device="cpu")
        with torch.cuda.device(group.device if group.device.type == "cuda" else -1):
            group.open()

    def receive(self) -> tuple[str, list[Any]]:
        self._group.announce(self._message)
        method, *arguments = json.loads(self._message.numpy().tobytes().partition(b"\n")[0])
        return method, arguments

    def share(self, tensor: Tensor) -> None:
        self._group.broadcast(tensor)

    def add_up(self, tensor: Tensor) -> None:
        self._group.add_up(tensor)

    def gather(self, tensor: Tensor) -> list[Tensor]:
        return self._group.gather(tensor)


class LeadLink(GroupLink):
    """Rank 0's."""

    def __init__(self, ranks: Ranks, settings: Settings) -> None:
        self.ranks = ranks
        ranks.meet("loaded", str(settings.max_num_batched_tokens))
        with ranks.in_step():
            super().__init__(ranks.group, settings)
        self._close = weakref.finalize(self, ranks.close)  # also for a runner that is dropped, or open at exit

    @property
    def failure(self) -> str | None:
        return self.ranks.failure

    @contextmanager
    def together(self, method: str, *arguments: Any) -> Iterator[None]:
        line = json.dumps([method, *arguments]).encode() + b"\n"
        with self.ranks.in_step():
            self._message.numpy()[: len(line)] = np.frombuffer(line, np.uint8)
            self._group.announce(self._message)
            yield

    @contextmanager
    def compiling(self) -> Iterator[None]:
        self._group.patient = True
        try:
            yield
        finally:
            self._group.patient = False

    def least_memory(self, own: Memory) -> Memory:
        """On CPUs the ranks are taken to share one machine."""
        with self.together(MEASURE):
            pass
        free = min([own.free, *map(int, self.ranks.reports("measured"))])
        return Memory(free if own.gpu_total else free // self.size, own.gpu_total)

    def before_closing(self, cleanup: Callable[[], object]) -> None:
        self.ranks.on_close.append(cleanup)

    def close(self) -> None:
        self._close()


def require_same_cache(ranks: Ranks, layout: CacheLayout) -> None:
    """Rank 0 places the pages and states of all ranks, which would overlap on one that has other sizes."""
    for rank, kinds in enumerate(ranks.reports(LAID_OUT), 1):
        if kinds != repr(layout.kinds):
            raise ConfigError(
                f"A layer's cache_spec() has other sizes on rank {rank} than on rank 0. Choose a tensor_parallel that "
                "divides them, and name them in the layer's uneven_sizes."
            )
