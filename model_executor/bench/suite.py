"""Runs the chosen benchmarks, one result row at a time."""

import gc
import platform
import shlex
import subprocess
from collections.abc import Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from model_executor.api.runner import Runner
from model_executor.bench import floor
from model_executor.bench.accuracy import check_accuracy
from model_executor.bench.adapters import time_adapters
from model_executor.bench.baseline import time_transformers
from model_executor.bench.batchings import time_batchings
from model_executor.bench.chat import time_chats
from model_executor.bench.embedding import time_embedding
from model_executor.bench.http import time_http
from model_executor.bench.moe_layer import time_moe_layer
from model_executor.bench.scheduling import time_scheduling
from model_executor.bench.sessions import time_sessions
from model_executor.bench.speculation import DraftTally, time_speculation
from model_executor.bench.startup import time_startup
from model_executor.bench.timing import kernel_profile, send, time_workload
from model_executor.bench.training import time_training
from model_executor.bench.workloads import (
    BATCHINGS,
    OVER_HTTP,
    SESSIONS,
    SPECULATING,
    WITH_ADAPTERS,
    WITH_TOOLS,
    WORKLOADS,
    requests,
)
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.loaders.build import build_model, choose_device
from model_executor.loaders.checkpoint import Checkpoint

Row = dict[str, Any]


def environment(settings: Settings) -> Row:
    device = choose_device(settings.device)
    installed = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    commit = None
    if ((root := Path(__file__).parents[2]) / ".git").exists():
        commit = subprocess.getoutput(f"git -C {shlex.quote(str(root))} describe --always --dirty")
    return {
        "model": settings.model,
        "card": torch.cuda.get_device_name(device) if device.type == "cuda" else f"CPU ({platform.machine()})",
        "versions": {name: installed.get(name) for name in ("model-executor", "torch", "triton", "transformers")},
        "commit": commit,
    }


def run_suite(settings: Settings, names: list[str], *, baseline: bool, profile: bool) -> Iterator[Row]:
    device = choose_device(settings.device)
    if device.type != "cuda" and (profile or "moe-layer" in names):
        raise ConfigError("--profile and the moe-layer workload need a GPU.")
    if "startup" in names:
        yield from time_startup(settings)
    if "scheduling" in names:
        yield from time_scheduling()
    if "update" in names:
        yield {"workload": "update", **time_training(settings)}
    if "embed" in names:
        yield time_embedding(settings.model, str(device))
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if "moe-layer" in names:
            yield from time_moe_layer(device)
        twins = OVER_HTTP | WITH_ADAPTERS  # These are timed against the plain workload.
        offline = dict.fromkeys(twins.get(name, name) for name in names)
        if on_model := [name for name in offline if name in WORKLOADS or name in SESSIONS]:
            variants = {name: twins[name] for name in names if name in twins}
            yield from _time_model(settings, on_model, variants, device, baseline, profile)
        if speculating := [name for name in names if name in SPECULATING]:
            yield from time_speculation(settings, speculating)
        if batchings := [name for name in names if name in BATCHINGS]:
            _free_memory()
            yield from time_batchings(settings, batchings)
        for name in filter(WITH_TOOLS.__contains__, names):
            _free_memory()
            yield {"workload": name, **time_chats(settings, WITH_TOOLS[name])}


def _time_model(
    settings: Settings, names: list[str], variants: dict[str, str], device: torch.device, baseline: bool, profile: bool
) -> Iterator[Row]:
    checkpoint = Checkpoint.of(settings)
    checkpoint.refuse_adapters(settings, "bench")
    if baseline and checkpoint.manifest is not None:
        raise ConfigError("transformers cannot read an export. Give --baseline the original checkpoint.")
    settings = checkpoint.fill_in(settings)
    shape = build_model(settings, checkpoint)
    config, generating = shape.config, [name for name in names if name in WORKLOADS]
    _free_memory()
    accuracy = check_accuracy(settings, shape, generating) if generating else {}
    _free_memory()
    theirs = time_transformers(settings, config, names, shape.embed_tokens.weight.dtype, device) if baseline else {}
    _free_memory()
    with Runner(**vars(settings)) as runner:
        for name in names:
            row: Row = {"workload": name, "transformers": theirs.get(name)}
            if name in SESSIONS:
                yield row | {"seconds": time_sessions(runner, SESSIONS[name])}
                continue
            counts = DraftTally(partial(send, runner, WORKLOADS[name]))
            generate = counts.generate
            row |= time_workload(generate, name, config) | {"accuracy": accuracy.get(name)}
            row |= counts.row() if settings.speculation else {}
            row["kv_cache_tokens"] = runner.client.cache_tokens()
            one_card = device.type == "cuda" and settings.tensor_parallel == 1
            if one_card and floor.CARD in torch.cuda.get_device_name(device):
                row["floor"] = floor.floor_seconds(shape, WORKLOADS[name], settings.fp8_cache)
            if profile:
                row["profile"] = kernel_profile(partial(generate, *requests(name, -1, config)))
            yield row
            for variant in (variant for variant, plain in variants.items() if plain == name):
                if variant in OVER_HTTP:
                    timed = time_http(runner, name, config) | {"offline": row["seconds"]}
                else:
                    timed = time_adapters(runner, name, profile) | {"base": row["seconds"]}
                yield {"workload": variant, **timed, "ratio": timed["seconds"] / row["seconds"]}


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
