"""The life of every rank but 0: load its share, then repeat rank 0's calls until that ends the process."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import threading
import time
import traceback
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from operator import attrgetter
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from model_executor.config.settings import Settings
from model_executor.core.errors import ModelExecutorError
from model_executor.core.registry import REGISTRIES
from model_executor.kernels.launch import compiling_in_parallel, is_compiling
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.fill import fill_model
from model_executor.loaders.plugins import import_plugins
from model_executor.parallel.group import PATIENCE, BrokenLinkError, Group
from model_executor.parallel.launch import WorkerSettings
from model_executor.parallel.links import LAID_OUT, MEASURE, GroupLink
from model_executor.parallel.ranks import CLOSED, GO_ON
from model_executor.parallel.torchrun import common_settings
from model_executor.weights.sharding import Shard
from model_executor.worker.drafters import Source, build_drafter
from model_executor.worker.live_weights import LiveWeights
from model_executor.worker.memory import memory_of
from model_executor.worker.speculating import make_worker
from model_executor.worker.worker import Step


def work(given: WorkerSettings, rank: int, device: torch.device, store_file: str) -> NoReturn:
    """A process that rank 0 has started."""
    store = dist.FileStore(store_file, -1)
    try:
        import_plugins(given.settings.plugins)  # The pickle names their modules, which may not be on Python's path.
        for registry, entries in zip(REGISTRIES, pickle.loads(given.registered), strict=True):
            registry.update(entries)
    except Exception as error:
        _report(error, rank, store)
        _exit(1)
    follow(given.settings, rank, device, store, loopback=True)


def follow(
    settings: Settings,
    rank: int,
    device: torch.device,
    store: dist.Store,
    loopback: bool,
    state_dict: Mapping[str, Any] | None = None,
) -> NoReturn:
    group = Group(rank, settings.tensor_parallel, device, settings.rank_timeout)
    pulse = threading.Thread(target=_pulse, args=(group,), daemon=True)
    try:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        store.set(f"started/{rank}", common_settings(settings))
        store.wait(["started"], PATIENCE)
        group.connect(store, loopback)
        pulse.start()
        _leave_signals_to_rank_0()
        _serve(settings, group, store, state_dict)
    except BrokenLinkError:  # The fault is another's. To leave first would be to take the blame.
        pulse.join(3 * settings.rank_timeout)
    except Exception as error:
        _report(error, rank, store)
    _exit(1)


def _report(error: Exception, rank: int, store: dist.Store) -> None:
    known = isinstance(error, ModelExecutorError)
    if not known:
        traceback.print_exception(error)
    with suppress(RuntimeError):
        store.set(f"error/{rank}", str(error) if known else f"{type(error).__name__}: {error}")


@torch.no_grad()
def _serve(settings: Settings, group: Group, store: dist.Store, state_dict: Mapping[str, Any] | None) -> None:
    checkpoint = Checkpoint.of(settings)
    shard = Shard(group.rank, group.size, settings.expert_parallel, group.add_up)
    model = build_model(settings, checkpoint, shard)
    source = Source(model, settings, checkpoint, state_dict, shard)
    drafter = build_drafter(source)
    fill_model(model, settings, checkpoint, group.device, state_dict)
    if drafter is not None:
        drafter.load(source, group.device)
    store.set(f"loaded/{group.rank}", "")
    store.wait(["loaded"], PATIENCE)
    settings = replace(settings, max_num_batched_tokens=int(store.get("loaded")))  # as rank 0 has fitted it
    link = GroupLink(group, settings)
    worker = make_worker(model, drafter, settings, settings.max_model_len or model.config.max_positions, link)
    store.set(f"{LAID_OUT}/{group.rank}", repr(worker.layout.kinds))
    live, compiling = LiveWeights(worker), ExitStack()
    while True:
        method, arguments = link.receive()
        if method == MEASURE:
            store.set(f"measured/{group.rank}", str(memory_of(group.device).free))
        elif method == "run":
            step = Step.from_lists(*arguments)
            if not step.compiling:
                compiling.close()
            elif not is_compiling():
                compiling.enter_context(compiling_in_parallel())
            worker.run(step)
        elif method.startswith("live."):
            getattr(live, method.removeprefix("live."))(*arguments)
        elif method == "logits":
            worker.logits(model.embed_tokens.weight.new_empty(arguments[0], model.config.hidden_size))
        else:
            attrgetter(method)(worker)(*arguments)


def _leave_signals_to_rank_0() -> None:
    """torchrun passes a signal on to every rank, and rank 0 needs the others to finish its calls."""
    if threading.current_thread() is threading.main_thread():
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, signal.SIG_IGN)


def _pulse(group: Group) -> None:
    answer = torch.tensor([GO_ON], device="cpu")
    with suppress(RuntimeError):
        while answer == GO_ON:
            group.pulse(torch.zeros(1, device="cpu"), 0, send=True)
            group.pulse(answer, 0, send=False)
    if answer == GO_ON:  # If rank 0 has died, a worker of its own is now removing their folder.
        time.sleep(1)
    _exit(0 if answer == CLOSED else 1)


def _exit(status: int) -> NoReturn:
    """The main thread may be inside a collective, which nothing else interrupts."""
    with suppress(OSError, ValueError):
        sys.stdout.flush()
    os._exit(status)
