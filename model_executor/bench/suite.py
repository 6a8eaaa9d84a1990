"""Runs the chosen benchmarks, one result row at a time."""

from __future__ import annotations

import gc
import platform
import shlex
import statistics
import subprocess
from collections.abc import Callable, Iterator
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from model_executor.bench import floor
from model_executor.bench.accuracy import check_accuracy
from model_executor.bench.embedding import time_embedding
from model_executor.bench.http import time_http
from model_executor.bench.moe_layer import time_moe_layer
from model_executor.bench.reference import auto_class, model_inputs, random_model, transformers_config
from model_executor.bench.scheduling import time_scheduling
from model_executor.bench.sessions import SESSIONS, time_sessions, time_transformers_sessions
from model_executor.bench.startup import time_startup
from model_executor.bench.timing import kernel_profile, wall_seconds
from model_executor.bench.workloads import OVER_HTTP, WORKLOADS, requests
from model_executor.engine.api import Runner
from model_executor.engine.loading import build_model, choose_device
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.types.batch import PAGE_SIZE
from model_executor.types.errors import ConfigError
from model_executor.types.model_config import ModelConfig
from model_executor.types.params import SamplingParams
from model_executor.types.prompt import Prompt
from model_executor.types.settings import Settings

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
    if "embed" in names:
        yield time_embedding(settings.model, str(device))
    with torch.cuda.device(device if device.type == "cuda" else -1):
        if "moe-layer" in names:
            yield from time_moe_layer(device)
        offline = dict.fromkeys(OVER_HTTP.get(name, name) for name in names)  # An HTTP time needs its offline twin.
        if on_model := [name for name in offline if name in WORKLOADS or name in SESSIONS]:
            served = {OVER_HTTP[name]: name for name in names if name in OVER_HTTP}
            yield from _time_model(settings, on_model, served, device, baseline, profile)


def _time_model(
    settings: Settings, names: list[str], served: dict[str, str], device: torch.device, baseline: bool, profile: bool
) -> Iterator[Row]:
    checkpoint = Checkpoint(settings.model)
    if baseline and checkpoint.manifest is not None:
        raise ConfigError("transformers cannot read an export. Give --baseline the original checkpoint.")
    settings = checkpoint.fill_in(settings)
    shape = build_model(settings, checkpoint)
    config, generating = shape.config, [name for name in names if name in WORKLOADS]
    _free_memory()
    plain = not settings.fp8_cache and all(weight.itemsize > 1 for weight in shape.parameters())
    accuracy = check_accuracy(settings, config, generating) if generating and plain else {}
    _free_memory()
    theirs = _time_transformers(settings, config, names, shape.embed_tokens.weight.dtype, device) if baseline else {}
    _free_memory()
    with Runner(**vars(settings)) as runner:
        for name in names:
            row: Row = {"workload": name, "transformers": theirs.get(name)}
            if name in SESSIONS:
                yield row | {"seconds": time_sessions(runner, SESSIONS[name])}
                continue
            row |= _timed(partial(_generate, runner), name, config) | {"accuracy": accuracy.get(name)}
            row["kv_cache_tokens"] = runner._parts.engine.scheduler.pool.total * PAGE_SIZE
            one_card = device.type == "cuda" and settings.tensor_parallel == 1
            if plain and one_card and floor.CARD in torch.cuda.get_device_name(device):
                row["floor"] = floor.floor_seconds(shape, WORKLOADS[name])
            if profile:
                row["profile"] = kernel_profile(partial(_generate, runner, *requests(name, -1, config)))
            yield row
            if name in served:
                http = time_http(runner, name, config) | {"offline": row["seconds"]}
                yield {"workload": served[name], **http, "ratio": http["seconds"] / row["seconds"]}


def _timed(generate: Callable[[list[Prompt], list[SamplingParams]], object], name: str, config: ModelConfig) -> Row:
    """One untimed run, then the median."""
    repeats = range(WORKLOADS[name].repeats + 1)
    runs = [wall_seconds(partial(generate, *requests(name, repeat, config))) for repeat in repeats][1:]
    return {"seconds": statistics.median(runs), "runs": runs}


def _generate(runner: Runner, prompts: list[Prompt], params: list[SamplingParams]) -> None:
    for result, asked in zip(runner.generate(prompts, params), params, strict=True):
        if len(result.token_ids) != asked.max_new_tokens:
            raise ConfigError(f"A request ended early, so its time would not count: {result.error or 'a length limit'}")


def _time_transformers(
    settings: Settings, config: ModelConfig, names: list[str], dtype: torch.dtype, device: torch.device
) -> dict[str, float]:
    if ragged := [name for name in names if name in WORKLOADS and len(set(WORKLOADS[name].lengths())) > 1]:
        raise ConfigError(f"{ragged[0]} has no transformers baseline: its generate takes requests of one length.")
    theirs = transformers_config(config.raw)
    if settings.weights == "random":
        model = random_model(theirs, dtype, device)
    else:
        model = auto_class(theirs).from_pretrained(settings.model, dtype=dtype).to(device)

    def generate(prompts: list[Prompt], params: list[SamplingParams]) -> None:
        inputs, count = model_inputs(model, prompts), params[0].max_new_tokens
        plain = {"do_sample": True, "temperature": 1.0, "top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}
        mask = torch.ones_like(inputs["input_ids"])
        model.generate(**inputs, **plain, attention_mask=mask, min_new_tokens=count, max_new_tokens=count)

    return {
        name: time_transformers_sessions(model, SESSIONS[name])
        if name in SESSIONS
        else _timed(generate, name, config)["seconds"]
        for name in names
    }


def _free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
