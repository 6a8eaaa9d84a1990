"""What a runner would hold, worked out on the meta device: no weights are fetched or read, and no memory is taken."""

from __future__ import annotations

import re
from collections.abc import Collection
from dataclasses import dataclass

from torch import nn

from model_executor.engine.loading import build_model, choose_device
from model_executor.engine.memory import cache_pages, free_bytes
from model_executor.layers import GatedMLP, ImageMoE, TextMoE
from model_executor.layers.packed_weight import count_weights
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.tensors import tensor_names
from model_executor.models import CausalLM, Model
from model_executor.runner.logprobs import ROWS_AT_ONCE
from model_executor.runner.model_runner import ModelRunner
from model_executor.types.batch import PAGE_SIZE
from model_executor.types.errors import ConfigError
from model_executor.types.settings import Settings

_TEXT_PARTS = ("embed_tokens", "embeddings", "layers", "norm", "lm_head")
_SORT_BYTES = 48  # a logit's share of top-p: float32 copies, int64 ranks, and the sort's scratch space


@dataclass(frozen=True)
class MemoryPlan:
    free_bytes: int
    weight_bytes: int
    working_bytes: int  # an estimate, without a vision encoder's; a runner on a GPU measures it instead
    kv_bytes_per_token: int
    kv_cache_tokens: int  # 0 if the model does not fit


@dataclass(frozen=True)
class Plan:
    model: str
    architecture: str
    layers: int
    layout: str  # "transformers", "flat" (a vision model with one level of config) or "paddle"
    layout_from: str  # "tensor names", or "config", which cannot tell a Paddle folder
    parameters: int  # a tied head counts once
    active_parameters: int  # those that one text token passes through
    dtype: str
    max_model_len: int
    device: str
    memory: MemoryPlan
    fits: bool
    problem: str | None


def make_plan(settings: Settings) -> Plan:
    device, checkpoint = choose_device(settings.device), Checkpoint(settings.model)
    model, names = build_model(settings, checkpoint), tensor_names(checkpoint.folder)
    if model.config.tied_head and isinstance(model, CausalLM):
        model.lm_head = None
    runner = ModelRunner(model, settings, settings.max_model_len or model.config.max_positions)
    free, working = free_bytes(device), _working_bytes(runner)
    weights = sum(weight.nbytes for weight in model.parameters())
    pages, problem = 0, None
    if weights > free:
        problem = f"The weights take {weights / 2**30:.1f} GiB, but {device} has {free / 2**30:.1f} GiB free."
    else:
        try:
            pages = cache_pages(runner, settings, working, planned=(device, weights))
        except ConfigError as error:
            problem = str(error)
    return Plan(
        model=settings.model,
        architecture=checkpoint.config["architectures"][0],
        layers=model.config.num_layers,
        layout=_layout(model, checkpoint, names),
        layout_from="tensor names" if names else "config",
        parameters=_count(model),
        active_parameters=_active(model),
        dtype=str(runner.dtype).removeprefix("torch."),
        max_model_len=runner.max_length,
        device=str(device),
        memory=MemoryPlan(free, weights, working, runner.page_bytes // PAGE_SIZE, pages * PAGE_SIZE),
        fits=problem is None,
        problem=problem,
    )


def _layout(model: Model, checkpoint: Checkpoint, names: Collection[str]) -> str:
    if names and any(re.search(pattern, "o_proj.weight") for pattern in model.weight_map(names).transposed):
        return "paddle"
    return "flat" if "vision_config" in checkpoint.config and "text_config" not in checkpoint.config else "transformers"


def _count(module: nn.Module | None) -> int:
    return 0 if module is None else count_weights(module)


def _active(model: Model) -> int:
    """The decoder, less the experts that a text token does not visit."""
    active = sum(map(_count, (getattr(model, name, None) for name in _TEXT_PARTS)))
    for module in model.modules():
        if isinstance(module, ImageMoE):
            active -= _count(module)
        elif isinstance(module, TextMoE):
            experts = module.experts
            active -= _count(experts) // experts.down.shape[0] * (experts.routed - module.rule.top_k)
    return active


def _working_bytes(runner: ModelRunner) -> int:
    """The larger of a full step's widest layer, and the sampler with the step's hidden states still held."""
    config, itemsize = runner.model.config, runner.dtype.itemsize
    hidden = config.hidden_size
    widest = 2 * (config.num_heads + config.num_kv_heads) * config.head_dim
    for module in runner.model.modules():
        if isinstance(module, GatedMLP):
            widest = max(widest, 3 * module.down_proj.weight.shape[1])
        elif isinstance(module, TextMoE):
            widest = max(widest, (module.rule.top_k + module.rule.shared) * (module.experts.down.shape[2] + hidden))
    forward = runner.max_tokens * (5 * hidden + widest) * itemsize
    per_token = runner.max_sequences * (itemsize + 4) + min(runner.max_sequences, ROWS_AT_ONCE) * _SORT_BYTES
    return max(forward, runner.max_tokens * hidden * itemsize + config.vocab_size * per_token)
