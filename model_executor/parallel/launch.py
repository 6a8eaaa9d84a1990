"""Finds the other ranks: those that torchrun started, or fresh interpreters on this machine."""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
from dataclasses import replace
from typing import NamedTuple

import cloudpickle
import torch
import torch.distributed as dist

from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.core.params import SamplingParams
from model_executor.core.registry import REGISTRIES
from model_executor.models import Model
from model_executor.parallel.group import PATIENCE
from model_executor.parallel.torchrun import Place

# Not multiprocessing, which would run the caller's script again. This part runs before the slow imports.
# A service manager signals every process, but rank 0 decides when its calls are done. The pipe closes when rank 0
# ends, however it does, and then nobody else is left to remove the store's folder.
_WORKER = """
import os, pickle, shutil, signal, sys, threading
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, signal.SIG_IGN)

def end_with_rank_0():
    os.read(0, 1)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)

sys.path[:], folder, job = pickle.load(sys.stdin.buffer)
threading.Thread(target=end_with_rank_0, daemon=True).start()
from model_executor.parallel.follower import work
work(*pickle.loads(job))
"""


class WorkerSettings(NamedTuple):
    settings: Settings  # without what only rank 0 uses
    registered: bytes  # a pickle of each registry's entries that the model needs


def device_of(first: torch.device, local_rank: int) -> torch.device:
    if first.type != "cuda":
        return first
    if (index := first.index + local_rank) >= torch.cuda.device_count():
        raise ConfigError(
            f"The ranks on this machine need cuda:{first.index} to cuda:{index}, but torch finds "
            f"{torch.cuda.device_count()} GPUs. Lower tensor_parallel, or use several machines under torchrun."
        )
    return torch.device("cuda", index)


def torchrun_store(place: Place) -> dist.Store:
    # Left to itself, a store listens on every interface.
    own = socket.create_server(("127.0.0.1", place.port)).detach() if place.hosts_store and place.loopback else None
    store = dist.TCPStore(
        place.address, place.port, None, place.hosts_store, PATIENCE, wait_for_workers=False, master_listen_fd=own
    )
    return dist.PrefixStore(f"model_executor/{place.attempt}", store)


def worker_settings(settings: Settings, model: Model) -> WorkerSettings:
    """A fresh interpreter has not run the caller's script, so it is sent what that may have registered."""
    names = {
        *settings.quantization.values(),
        *settings.layers,
        *settings.layers.values(),
        settings.speculation.get("method"),
    }
    used = [{name: cls for name, cls in each.items() if name in names or cls is type(model)} for each in REGISTRIES]
    classes = (cls for each in used for cls in each.values())
    local = [cls.__name__ for cls in classes if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__]
    try:
        registered = cloudpickle.dumps(used)
    except Exception as error:
        raise ConfigError(
            f"{', '.join(dict.fromkeys(local)) or 'A registered class'} cannot be sent to the other ranks: {error}. "
            "Move it to the top level of a module, or run the script under torchrun."
        ) from None
    return WorkerSettings(replace(settings, sampling=SamplingParams()), registered)


def start_worker(given: WorkerSettings, rank: int, device: torch.device, store_file: str) -> subprocess.Popen[bytes]:
    """`store_file` lies alone in a temporary folder."""
    threads = max(torch.get_num_threads() // given.settings.tensor_parallel, 1)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _WORKER],
        stdin=subprocess.PIPE,
        env={"OMP_NUM_THREADS": str(threads), **os.environ},
        start_new_session=True,  # Ctrl-C is for rank 0 to handle.
    )
    assert process.stdin is not None
    job = pickle.dumps((given, rank, device, store_file))
    pickle.dump((sys.path, os.path.dirname(store_file), job), process.stdin)
    process.stdin.flush()
    return process
