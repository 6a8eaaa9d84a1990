"""What torchrun tells a process about its place. Importing this does not import torch."""

import json
import os
from dataclasses import dataclass

from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError

_COMMON = (
    "dtype weights quantization layers runner expert_parallel max_model_len max_num_seqs max_num_batched_tokens "
    "speculation"
)


@dataclass(frozen=True)
class Place:
    rank: int
    local_rank: int
    address: str  # of the store
    port: int
    hosts_store: bool  # Usually torchrun's agent does.
    attempt: str
    common: str  # its `common_settings`

    @property
    def loopback(self) -> bool:
        return self.address in ("127.0.0.1", "localhost")

    def difference(self, common: str) -> str | None:
        """A setting that another rank was given otherwise."""
        own, other = json.loads(self.common), json.loads(common)
        pairs = ((name, own[name], other.get(name)) for name in own)
        return next((f"{name} {theirs}, but rank 0 has {ours}" for name, ours, theirs in pairs if ours != theirs), None)


def common_settings(settings: Settings) -> str:
    """Those in which ranks must not differ, as JSON. Under torchrun, each machine has its own command line."""
    return json.dumps({name: getattr(settings, name) for name in _COMMON.split()}, default=dict)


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
    address, port = given["MASTER_ADDR"], int(given["MASTER_PORT"])
    return Place(rank, int(given["LOCAL_RANK"]), address, port, hosts_store, attempt, common_settings(settings))
