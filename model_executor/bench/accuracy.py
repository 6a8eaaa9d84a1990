"""The check that makes a time count: against float32, our logits may err at most 1.5 times as much as transformers'.

The whole workload runs on four full-width layers with random weights, through the same kernels and graphs. A sample
of its requests is then replayed in transformers, in our 16-bit dtype and in float32. Prompt and decoded positions are
judged apart, since they take different kernels. Of a quantised model, transformers gets the values that our weights
stand for.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from model_executor.api.runner import Runner
from model_executor.bench.baseline import model_inputs, random_model
from model_executor.bench.timing import send
from model_executor.bench.workloads import WORKLOADS, requests
from model_executor.config.settings import Settings
from model_executor.core.model_config import ModelConfig
from model_executor.core.prompt import Prompt
from model_executor.loaders.build import choose_device
from model_executor.models import Model
from model_executor.testing.reference import transformers_config
from model_executor.weights.packed_weight import PackedWeight
from model_executor.weights.slots import slots_of
from model_executor.weights.weight_map import LoadPlan

LAYERS = 4
LIMIT = 1.5
SAMPLED_REQUESTS = 4
SAMPLED_POSITIONS = 256  # the last so many of a prompt, and of an output
_WHOLE_TOKENS, _PIECE_TOKENS = 4096, 512  # Eager attention holds all its scores, so it takes a longer text in pieces.


@dataclass
class _Sample:
    prompt: Prompt  # in the end, with the output that was fed appended
    banned: list[int]  # transformers takes every such token for a part of some media, so none may be generated
    whole: bool  # whether it returns its prompt's hidden states, and so takes none of it from the prefix cache
    decoded: list[Tensor] = field(default_factory=list)
    ours: dict[str, tuple[slice, Tensor]] = field(default_factory=dict)  # phase -> positions, and our logits there

    def record(self, new_ids: list[int], logits: Tensor) -> Tensor:
        if new_ids:
            self.decoded = [*self.decoded[1 - SAMPLED_POSITIONS :], logits.clone()]
        for token in self.banned:
            logits[token] = -torch.inf
        return logits


@torch.no_grad()
def check_accuracy(settings: Settings, shape: Model, names: list[str]) -> dict[str, dict[str, Any]]:
    """For each workload, our RMS error over transformers' in each phase, and whether all are within the limit.

    `shape` is the model without its weights. The result is empty where transformers cannot be given the same model.
    """
    config, quantized = shape.config, any(isinstance(part, PackedWeight) for part in shape.modules())
    if settings.fp8_cache or (quantized and settings.tensor_parallel > 1):
        return {}
    short = transformers_config(config.raw, LAYERS)
    dtype = shape.embed_tokens.weight.dtype
    reference = random_model(short, dtype if dtype.itemsize == 2 else torch.bfloat16, choose_device(settings.device))
    with tempfile.TemporaryDirectory() as folder:
        weights = None if quantized else reference.state_dict()
        if settings.tensor_parallel > 1:  # The other ranks read files.
            reference.save_pretrained(folder)
            weights = None
        short.architectures = config.raw["architectures"]
        short.save_pretrained(folder)
        source = "random" if quantized else "checkpoint"
        ours = replace(settings.in_folder(folder, overridden=True), weights=source, warmup=False)
        ours = replace(ours, dtype=str(dtype).removeprefix("torch."))
        ours = replace(ours, speculation={})  # A request whose logits are recorded has no drafts.
        if settings.kv_cache_tokens is None:  # The rest of the memory is needed for the references.
            ours = replace(ours, kv_cache_tokens=1 << 19 if reference.device.type == "cuda" else 1 << 17)
        with Runner(state_dict=weights, **vars(ours)) as runner:
            samples = {name: _run(runner, name, config) for name in names}
            unpacked = _unpacked(runner.model, reference) if quantized else {}

    reference.load_state_dict(unpacked, strict=False)
    theirs = {name: list(_replay(reference, samples[name])) for name in names}
    reference.set_experts_implementation("eager")  # The grouped product has no float32 kernel.
    reference.float().load_state_dict(unpacked, strict=False)  # They had been rounded to 16 bits.
    report = {}
    for name in names:
        errors: dict[str, list[float]] = {}
        for (phase, our, truth), (_, _, their) in zip(_replay(reference, samples[name]), theirs[name], strict=True):
            sums = errors.setdefault(phase, [0.0, 0.0])
            for index, logits in enumerate((our, their)):
                sums[index] += (logits.float() - truth).square().sum().item()
        report[name] = verdict(errors)
    return report


def verdict(errors: dict[str, list[float]]) -> dict[str, Any]:
    """From the sums of our squared errors and of transformers', for each part that is judged by itself."""
    ratios = {part: round((our / their) ** 0.5, 3) for part, (our, their) in errors.items()}
    return {**ratios, "passed": all(ratio <= LIMIT for ratio in ratios.values())}


def _unpacked(model: Model, reference: Any) -> dict[str, Tensor]:
    """Our weights in float32, under the reference's names."""
    shapes = {key: tuple(tensor.shape) for key, tensor in reference.state_dict().items()}
    if model.config.tied_head:
        del shapes["lm_head.weight"]
    plan = LoadPlan(slots_of(model), model.weight_map(shapes), shapes)
    return {key: plan.read(key) for key in plan.steps}


def _run(runner: Runner, name: str, config: ModelConfig) -> list[_Sample]:
    work, (prompts, params) = WORKLOADS[name], requests(name, 0, config)
    stride = max(len(prompts) // SAMPLED_REQUESTS, 1)
    named = (config.raw.get(f"{kind}_token_id") for kind in ("image", "video", "audio"))
    media = [token for token in named if token is not None and token < config.vocab_size]
    chosen = range(stride - 1, len(prompts), stride)
    # Of the samples with a shared prefix, one computes it again. The others read it as the timed requests do.
    samples = {index: _Sample(prompts[index], media, index == chosen[0] or not work.shared_tokens) for index in chosen}
    for index, sample in samples.items():
        recorded = replace(params[index], logits_processor=sample.record, seed=index)
        params[index] = replace(recorded, return_hidden_states=sample.whole)
    results = send(runner, work, prompts, params)
    for index, sample in samples.items():
        result = results[index]
        length, fed = len(result.prompt_token_ids), result.prompt_token_ids + result.token_ids[:-1]
        sample.prompt = replace(sample.prompt, token_ids=fed)
        if sample.whole:
            assert result.hidden_states is not None
            last = slice(max(length - SAMPLED_POSITIONS, 0), length)
            sample.ours["prefill"] = last, runner.client.logits(result.hidden_states[last])
        if sample.decoded:
            sample.ours["decode"] = slice(len(fed) - len(sample.decoded), len(fed)), torch.stack(sample.decoded)
    return list(samples.values())


def _replay(reference: Any, samples: list[_Sample]) -> Iterator[tuple[str, Tensor, Tensor]]:
    """The phase, our logits and the reference's, for each part of each sample."""
    for sample in samples:
        first = min(positions.start for positions, _ in sample.ours.values())
        # With grouped heads in float32, torch would hold the whole score matrix, which 32,000 tokens do not allow.
        with mock.patch("transformers.integrations.sdpa_attention.use_gqa_in_sdpa", return_value=False):
            logits = _logits_from(reference, sample.prompt, first)
        for phase, (positions, ours) in sample.ours.items():
            yield phase, ours, logits[positions.start - first : positions.stop - first].clone()


def _logits_from(reference: Any, prompt: Prompt, first: int) -> Tensor:
    """At the positions from `first` on."""
    inputs = model_inputs(reference, [prompt])
    ids = inputs["input_ids"]
    is_eager = reference.config._attn_implementation == "eager"  # noqa: SLF001
    if not is_eager or ids.shape[1] <= _WHOLE_TOKENS or prompt.pixel_values is not None:
        return reference(**inputs, use_cache=False, logits_to_keep=ids.shape[1] - first).logits[0]
    past = None
    for piece in ids[:, :first].split(_PIECE_TOKENS, dim=1):
        past = reference(input_ids=piece, past_key_values=past, use_cache=True, logits_to_keep=1).past_key_values
    return reference(input_ids=ids[:, first:], past_key_values=past, use_cache=True).logits[0]
