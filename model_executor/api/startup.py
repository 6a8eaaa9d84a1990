"""Puts a runner's parts together: load, warm up, size the KV cache from the measured peak, capture graphs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from model_executor.api.adapters import AdapterControl
from model_executor.api.invariance import require_invariant_model, require_invariant_settings
from model_executor.api.training import TrainingControl
from model_executor.cache.manager import CacheManager
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError
from model_executor.core.phases import Phases
from model_executor.engine.loop import Engine
from model_executor.engine.scheduler import Scheduler
from model_executor.engine.speculation import SpeculatingEngine
from model_executor.loaders.build import build_model, choose_device, require_cache_support
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.fill import fill_model
from model_executor.loaders.tokenizer import load_tokenizer
from model_executor.media.processor import Processor
from model_executor.models import Model
from model_executor.parallel.follower import follow
from model_executor.parallel.group import Group
from model_executor.parallel.launch import device_of, torchrun_store, worker_settings
from model_executor.parallel.links import LeadLink, require_same_cache
from model_executor.parallel.ranks import Ranks
from model_executor.parallel.torchrun import torchrun_place
from model_executor.requests.admission import Admission
from model_executor.requests.chat import check_template
from model_executor.requests.pooling import PoolingAdmission
from model_executor.requests.prompts import PromptReader
from model_executor.requests.replies import Replies
from model_executor.requests.text import Tokenizer
from model_executor.weights.sharding import Shard
from model_executor.worker.draft_costs import DraftRehearsal
from model_executor.worker.drafters import Source, build_drafter
from model_executor.worker.memory import cache_slabs, memory_of
from model_executor.worker.speculating import SpeculatingWorker, make_worker
from model_executor.worker.warmup import Warmup, prepare_triton
from model_executor.worker.worker import Worker

# A larger step is no faster on a CPU. It holds up other requests, and takes memory that the warm-up has not shown.
_CPU_STEP_TOKENS = 512


@dataclass(frozen=True)
class Parts:
    settings: Settings  # with an export's own
    tokenizer: Tokenizer | None
    processor: Processor | None
    prompts: PromptReader
    replies: Replies
    admission: Admission
    pooling: PoolingAdmission
    engine: Engine
    warmup: Warmup
    adapters: AdapterControl
    training: TrainingControl
    phases: Mapping[str, float]  # the seconds of each part of the start


@torch.inference_mode(False)  # Buffers made in that mode could not be written outside it, or by another thread.
def start(settings: Settings, state_dict: Mapping[str, Any] | None) -> Parts:
    """Under torchrun, this returns only on rank 0."""
    phases, device = Phases(), choose_device(settings.device)
    if device.type == "cuda":
        prepare_triton()
    phases.end("device")
    checkpoint = Checkpoint.of(settings)
    settings = checkpoint.fill_in(settings)
    require_cache_support(settings, device)
    if settings.batch_invariant:
        require_invariant_settings(settings, device)
    if not _is_split(settings):
        model = build_model(settings, checkpoint, phases=phases)
        return _assemble(model, settings, checkpoint, device, state_dict, phases)

    if (place := torchrun_place(settings)) is not None:
        device = device_of(device, place.local_rank)
        if place.rank:
            follow(settings, place.rank, device, torchrun_store(place), place.loopback, state_dict)
    elif state_dict is not None:
        raise ConfigError("The other ranks cannot see a state_dict. Save it as safetensors, or run under torchrun.")
    ranks = Ranks(group := Group(0, settings.tensor_parallel, device, settings.rank_timeout))
    shard = Shard(0, group.size, settings.expert_parallel, group.add_up)
    model = build_model(settings, checkpoint, shard, phases)
    try:
        if place is None:
            ranks.start(worker_settings(settings, model))
        else:
            ranks.join(place)
        return _assemble(model, settings, checkpoint, device, state_dict, phases, ranks, shard)
    except BaseException:
        ranks.close()
        raise


def _engine(worker: Worker, scheduler: Scheduler, phases: Phases) -> Engine:
    if not isinstance(worker, SpeculatingWorker):
        return Engine(worker, scheduler)
    costs = DraftRehearsal(worker).costs() if worker.adapts else None
    phases.end("costs of drafts")
    return SpeculatingEngine(worker, scheduler, costs)


def _is_split(settings: Settings) -> bool:
    return settings.tensor_parallel > 1


def _assemble(
    model: Model,
    settings: Settings,
    checkpoint: Checkpoint,
    device: torch.device,
    state_dict: Mapping[str, Any] | None,
    phases: Phases,
    ranks: Ranks | None = None,
    shard: Shard | None = None,
) -> Parts:
    phases.end("build")
    if settings.batch_invariant:
        require_invariant_model(model, settings)
    filled_in = settings
    tokenizer = load_tokenizer(checkpoint.tokenizer_folder)
    check_template(settings.chat_template, tokenizer)
    processor = None
    if model.processor is not None:
        processor = model.processor(checkpoint.folder, model.config.raw, tokenizer, settings.max_pixels)
        processor.unavailable = checkpoint.unavailable_media_settings()
    if "generate" in model.tasks:
        checkpoint.warn_of_unavailable_defaults()
    phases.end("tokenizer and processor")
    source = Source(model, settings, checkpoint, state_dict, shard)
    drafter = build_drafter(source)
    stored_adapters = checkpoint.find_adapters(settings)
    fill_model(model, settings, checkpoint, device, state_dict)
    if drafter is not None:
        drafter.load(source, device)

    max_length, causal = settings.max_model_len or model.config.max_positions, model.config.causal
    if not causal:  # An encoder takes a prompt in one step.
        settings = replace(settings, max_num_batched_tokens=max(settings.max_num_batched_tokens, max_length))
    elif device.type == "cpu":
        budget = min(settings.max_num_batched_tokens, max(_CPU_STEP_TOKENS, settings.max_num_seqs))
        settings = replace(settings, max_num_batched_tokens=budget)
    if processor is not None and (span := processor.longest_whole_span()):
        budget = max(settings.max_num_batched_tokens, span + settings.max_num_seqs)  # beside a row of every other
        settings = replace(settings, max_num_batched_tokens=budget)
    worker = make_worker(model, drafter, settings, max_length, None if ranks is None else LeadLink(ranks, settings))
    if ranks is not None:
        require_same_cache(ranks, worker.layout)
    phases.end("weights")
    warmup = Warmup(worker, processor, phases)
    adapters = AdapterControl(worker, warmup)
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        torch.cuda.device_of(model.embed_tokens.weight),
        worker.link.compiling(),
    ):
        for name, stored in stored_adapters.items():
            adapters.check(stored)
            adapters.add(name, stored.read())
        if settings.warmup:
            warmup.compile()
        if device.type == "cuda" and causal and (settings.warmup or settings.kv_cache_tokens is None):
            warmup.largest_runs()
        memory = worker.link.least_memory(memory_of(device))
        working = warmup.working_bytes + worker.extra_graph_bytes(warmup.full_step_bytes)
        slabs = cache_slabs(worker.layout, settings, max_length, working, memory)
        worker.allocate_cache(slabs)
        phases.end("KV cache")
        if settings.warmup:
            warmup.finish()
        scheduler = Scheduler(CacheManager(worker.layout, slabs, worker.copy_unit), settings, chunked=causal)
        engine = _engine(worker, scheduler, phases)

    longest = worker.layout.longest_request(slabs, max_length, worker.max_tokens)
    limits = {"max_model_len": max_length, "kv_cache_tokens": longest}
    admission = Admission(model, tokenizer, settings, checkpoint.generation_config, limits)
    if processor is not None:
        processor.max_tokens = admission.max_length
    prompts = PromptReader(
        model,
        tokenizer,
        processor,
        admission.max_length,
        allow_special_tokens=settings.allow_special_tokens,
        template=settings.chat_template,
    )
    replies = Replies(tokenizer, prompts.format, admission.grammars)
    pooling = PoolingAdmission(model, tokenizer, prompts, admission, settings)
    return Parts(
        filled_in,
        tokenizer,
        processor,
        prompts,
        replies,
        admission,
        pooling,
        engine,
        warmup,
        adapters,
        TrainingControl(engine),
        dict(phases.seconds),
    )
