"""What torchrun tells a process about its place. Importing this does not import torch."""

from __future__ import annotations

import os
from dataclasses import dataclass

from model_executor.types.errors import ConfigError
from model_executor.types.settings import Settings


@dataclass(frozen=True)
class Place:
    rank: int
    local_rank: int
    address: str  # of the store
    port: int
    hosts_store: bool  # Usually torchrun's agent does.
    attempt: str

    @property
    def loopback(self) -> bool:
        return self.address in ("127.0.0.1", "localhost")


def torchrun_place(settings: Settings) -> Place | None:
    """None for a runner that is not split, or that is to start its own workers."""
    given = os.environ
    if settings.tensor_parallel == 1 or "TORCHELASTIC_RUN_ID" not in given:
        return None
    if int(given["WORLD_SIZE"]) != settings.tensor_parallel:
        raise ConfigError(
            f"tensor_parallel is {settings.tensor_parallel}, but torchrun started {given['WORLD_SIZE']} processes. "
            "Make them equal."
        )
    rank, attempt = int(given["RANK"]), given.get("TORCHELASTIC_RESTART_COUNT", "0")
    hosts_store = rank == 0 and given.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return Place(rank, int(given["LOCAL_RANK"]), given["MASTER_ADDR"], int(given["MASTER_PORT"]), hosts_store, attempt)
