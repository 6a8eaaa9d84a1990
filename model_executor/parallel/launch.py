"""Finds the other ranks: those that torchrun started, or fresh interpreters on this machine."""

from __future__ import annotations

import os
import pickle
import socket
import subprocess
import sys
from dataclasses import replace

import torch
import torch.distributed as dist

from model_executor.models import Model
from model_executor.parallel.group import PATIENCE
from model_executor.parallel.torchrun import Place
from model_executor.registry import LAYERS, MODELS, SCHEMES
from model_executor.types.errors import ConfigError
from model_executor.types.params import SamplingParams
from model_executor.types.settings import Settings

# Not multiprocessing, which would run the caller's script again. The pipe closes when rank 0 ends, however it does.
_WORKER = """
import os, pickle, sys, threading
sys.path[:], job = pickle.load(sys.stdin.buffer)
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
from model_executor.parallel.follower import work
work(*pickle.loads(job))
"""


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


def worker_settings(settings: Settings, model: Model) -> Settings:
    """With the modules that define this model's classes as plugins, and without what only rank 0 uses."""
    schemes = (SCHEMES[name] for name in settings.quantization.values() if name in SCHEMES)
    used = {*map(type, model.modules()), *schemes} & {*MODELS.values(), *LAYERS.values(), *SCHEMES.values()}
    for cls in used:
        if cls.__module__ == "__main__" or "<locals>" in cls.__qualname__:
            raise ConfigError(
                f"{cls.__name__} is defined in a script, a notebook or a function, where the other ranks cannot "
                "import it. Move it to the top level of a module, or run the script under torchrun."
            )
    plugins = (*settings.plugins, *sorted({cls.__module__ for cls in used}))
    return replace(settings, plugins=plugins, sampling=SamplingParams())


def start_worker(settings: Settings, rank: int, device: torch.device, store_file: str) -> subprocess.Popen[bytes]:
    threads = max(torch.get_num_threads() // settings.tensor_parallel, 1)
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", _WORKER],
        stdin=subprocess.PIPE,
        env={"OMP_NUM_THREADS": str(threads), **os.environ},
        start_new_session=True,  # Ctrl-C is for rank 0 to handle.
    )
    assert process.stdin is not None
    pickle.dump((sys.path, pickle.dumps((settings, rank, device, store_file))), process.stdin)
    process.stdin.flush()
    return process
