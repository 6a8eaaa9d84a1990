"""What a runner would hold, worked out on the meta device: no weights are fetched or read, and no memory is taken."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from torch import nn

from model_executor.config.settings import Settings
from model_executor.config.spelling import WEIGHT_PARTS
from model_executor.core.errors import ConfigError
from model_executor.kernels.packed import Packed
from model_executor.loaders.build import build_model, choose_device, require_cache_support
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.quantized_formats import read_format
from model_executor.models import CausalLM, Model
from model_executor.weights.packed_weight import count_weights, operand
from model_executor.weights.quantization import packable
from model_executor.weights.sharding import Shard
from model_executor.worker.drafters import Source, build_drafter
from model_executor.worker.logprobs import ROWS_AT_ONCE
from model_executor.worker.memory import Memory, cache_slabs, memory_of
from model_executor.worker.speculating import make_worker
from model_executor.worker.worker import Worker

_EDIT_BYTES = 24  # for each logit of the rows that are edited apart, or reported: a few float32 copies
_TABLE_BYTES = 8  # for each logit of a request: its bias and its count
_USEFUL_TOKENS = 8192  # of KV cache
_MILDEST_FIRST = (  # text experts, image experts, linear
    ("int8", "int8", None),
    ("int8", "int8", "int8"),
    ("int8", "int4", "int8"),
    ("int4", "int4", None),
    ("int4", "int4", "int8"),
    ("int4", "int4", "int4"),
)


@dataclass(frozen=True)
class MemoryPlan:
    free_bytes: int
    weight_bytes: int
    working_bytes: int  # an estimate, without a vision encoder's; a runner on a GPU measures it instead
    kv_bytes_per_token: int
    kv_cache_tokens: int  # that requests of max_model_len can hold; 0 for an encoder, or if the model does not fit


@dataclass(frozen=True)
class RankPlan:
    parameters: int
    weight_bytes: int
    heads: int
    kv_heads: int


@dataclass(frozen=True)
class Plan:
    model: str
    architecture: str
    implementation: str  # "native" or "transformers"
    layers: int
    layout: str  # "transformers", "flat" (a vision model with one level of config), "paddle" or "export"
    layout_from: str  # "tensor names", or "config", which cannot tell a Paddle folder
    parameters: int  # a tied head counts once
    active_parameters: int  # those that one text token passes through
    dtype: str
    quantization: dict[str, str]
    max_model_len: int
    device: str
    memory: MemoryPlan  # of rank 0, which needs the most
    ranks: list[RankPlan]
    fits: bool
    problem: str | None
    would_fit_with: dict[str, str] | None  # a value for the `quantization` setting


def make_plan(settings: Settings, gpu_bytes: int | None = None) -> Plan:
    """For the device that the settings choose, or for an empty GPU of `gpu_bytes`, which need not be at hand."""
    if gpu_bytes is None:
        chosen = choose_device(settings.device)
        require_cache_support(settings, chosen)
        device, available = str(chosen), memory_of(chosen)
        if available.gpu_total is None:  # Ranks on CPUs share the machine's memory.
            available = Memory(available.free // settings.tensor_parallel)
    else:
        device, available = "cuda", Memory(gpu_bytes, gpu_bytes)
    checkpoint = Checkpoint.of(settings)
    settings = checkpoint.fill_in(settings)
    worker, names = _meta_worker(settings, checkpoint), checkpoint.tensor_names()
    first = worker.model
    shares = [first, *(_meta_model(settings, checkpoint, rank, first) for rank in range(1, settings.tensor_parallel))]
    model = first if len(shares) == 1 else _meta_model(replace(settings, tensor_parallel=1), checkpoint, 0, first)
    memory, problem = _fit(worker, settings, device, available)
    remedy = None if problem is None else _remedy(worker, settings, checkpoint, available)
    if remedy is not None:
        problem = f"{problem} It would fit with quantization: {spelt(remedy)}."
    elif problem is not None and _stored_as_it_runs(checkpoint):
        problem = f"{problem} These weights load as they are stored: inspect the original for a smaller scheme."
    elif problem is not None and model.sealed:
        problem = f"{problem} {model.sealed}, where weights can be neither quantised nor split."
    elif problem is not None:
        problem = f"{problem} No quantization would make it fit; tensor_parallel splits a model over several GPUs."
    return Plan(
        model=settings.model,
        architecture=checkpoint.config["architectures"][0],
        implementation=model.implementation,
        layers=model.config.num_layers,
        layout=_layout(model, checkpoint, names),
        layout_from="tensor names" if names else "config",
        parameters=count_weights(model),
        active_parameters=_active(model),
        dtype=str(worker.dtype).removeprefix("torch."),
        max_model_len=worker.max_length,
        quantization=_schemes(model, settings),
        device=device,
        memory=memory,
        ranks=list(map(_rank_plan, shares)),
        fits=problem is None,
        problem=problem,
        would_fit_with=remedy,
    )


def _rank_plan(share: Model) -> RankPlan:
    attention = next((module for module in share.layers.modules() if hasattr(module, "kv_heads")), None)
    heads = getattr(attention, "heads", share.config.num_heads)
    return RankPlan(
        count_weights(share), _bytes(share), heads, getattr(attention, "kv_heads", share.config.num_kv_heads)
    )


def spelt(quantization: Mapping[str, str]) -> str:
    """As a YAML file or a flag takes it."""
    return "{" + ", ".join(f"{part}: {name}" for part, name in quantization.items()) + "}"


def _meta_model(settings: Settings, checkpoint: Checkpoint, rank: int = 0, packed_like: Model | None = None) -> Model:
    shard = Shard(rank, settings.tensor_parallel, settings.expert_parallel)
    model = build_model(settings, checkpoint, shard if shard.size > 1 else None, packed_like=packed_like)
    if (checkpoint.manifest or model.config).tied_head and isinstance(model, CausalLM):
        model.tie_head()
    return model


def _meta_worker(settings: Settings, checkpoint: Checkpoint) -> Worker:
    model = _meta_model(settings, checkpoint)
    shard = Shard(0, settings.tensor_parallel, settings.expert_parallel) if settings.tensor_parallel > 1 else None
    by_config = settings.speculation and not checkpoint.tensor_names()  # A plan fetches no weights.
    drafter = build_drafter(
        Source(model, replace(settings, weights="random") if by_config else settings, checkpoint, shard=shard)
    )
    return make_worker(model, drafter, settings, settings.max_model_len or model.config.max_positions)


def _fit(worker: Worker, settings: Settings, device: str, memory: Memory) -> tuple[MemoryPlan, str | None]:
    weights, working = _bytes(worker.modules()), _working_bytes(worker)
    layout = worker.layout
    slabs, problem = 0, None
    if weights > memory.free:
        problem = f"The weights take {weights / 2**30:.1f} GiB, but {device} has {memory.free / 2**30:.1f} GiB free."
    else:
        try:
            left = replace(memory, free=memory.free - weights)
            for_graphs = worker.extra_graph_bytes(_full_step_bytes(worker))
            slabs = cache_slabs(layout, settings, worker.max_length, working + for_graphs, left)
        except ConfigError as error:
            problem = str(error)
    tokens = layout.capacity(slabs, worker.max_length, worker.max_tokens)
    return MemoryPlan(memory.free, weights, working, layout.bytes_per_token, tokens), problem


def _remedy(worker: Worker, settings: Settings, checkpoint: Checkpoint, memory: Memory) -> dict[str, str] | None:
    """The mildest setting that fits with a cache of some use, or else the one that leaves the largest cache."""
    parts = set() if worker.model.sealed else {weights.part for weights in packable(worker.model.layers)}
    candidates = [
        {part: name for part, name in zip(WEIGHT_PARTS, step, strict=True) if name and part in parts}
        | _cache_scheme(settings)
        for step in (() if _stored_as_it_runs(checkpoint) else _MILDEST_FIRST)
    ]
    if settings.kv_cache_tokens is not None and worker.layout.quantizable:
        candidates += [each | {"kv_cache": "fp8"} for each in (dict(settings.quantization), *candidates)]
    remedy = None
    for candidate in {spelt(each): each for each in candidates}.values():
        changed = replace(settings, quantization=candidate)
        plan, problem = _fit(_meta_worker(changed, checkpoint), changed, "", memory)
        if problem is None:
            remedy = candidate
            wanted = settings.kv_cache_tokens or min(worker.max_length, _USEFUL_TOKENS)
            if plan.kv_cache_tokens >= wanted or not worker.layout.kinds:
                break
    return remedy


def _stored_as_it_runs(checkpoint: Checkpoint) -> bool:
    return bool(checkpoint.manifest or read_format(checkpoint.config))


def _schemes(model: Model, settings: Settings) -> dict[str, str]:
    """The number format of each quantised part, whether the setting or the checkpoint chose it."""
    formats = {}
    for weights in packable(model.layers):
        if isinstance(weight := operand(weights.weights[0]), Packed):
            formats[weights.part] = weight.format
    return formats | _cache_scheme(settings)


def _cache_scheme(settings: Settings) -> dict[str, str]:
    return {"kv_cache": "fp8"} if settings.fp8_cache else {}


def _layout(model: Model, checkpoint: Checkpoint, names: Collection[str]) -> str:
    if checkpoint.manifest is not None:
        return "export"
    if names and any(re.search(pattern, "o_proj.weight") for pattern in model.weight_map(names).transposed):
        return "paddle"
    return "flat" if "vision_config" in checkpoint.config and "text_config" not in checkpoint.config else "transformers"


def _bytes(model: nn.Module) -> int:
    return sum(weight.nbytes for weight in model.parameters())


def _active(model: Model) -> int:
    """The decoder, less the experts that a text token does not visit."""
    return sum(map(count_weights, model.text_modules())) - sum(_declared(model, "idle_parameters"))


def _declared(model: Model, method: str) -> list[int]:
    """What those of its layers say that have this method."""
    return [getattr(module, method)() for module in model.modules() if hasattr(module, method)]


def _full_step_bytes(worker: Worker) -> int:
    """What a step of the most rows holds in its widest layer."""
    widest = max(_declared(worker.model, "working_width"), default=0)
    return worker.max_tokens * (5 * worker.model.config.hidden_size + widest) * worker.dtype.itemsize


def _working_bytes(worker: Worker) -> int:
    """The larger of a full step, and the sampler with the step's hidden states still held."""
    config, itemsize = worker.model.config, worker.dtype.itemsize
    held = worker.max_tokens * config.hidden_size * itemsize
    per_token = worker.max_sequences * itemsize + min(worker.max_sequences, ROWS_AT_ONCE) * _EDIT_BYTES
    tables = worker.max_sequences * config.vocab_size * _TABLE_BYTES if "generate" in worker.model.tasks else 0
    return tables + max(_full_step_bytes(worker), held + config.vocab_size * per_token)
