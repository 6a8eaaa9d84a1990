"""Runs one prompt through the engine and through transformers, and compares the two at each place on its way."""

import os
import random
import tempfile
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from model_executor.api.runner import Runner
from model_executor.config.settings import Settings, load_settings
from model_executor.core.errors import CheckpointError, ConfigError, RequestError
from model_executor.core.params import SamplingParams
from model_executor.core.prompt import ModelInputs, Prompt
from model_executor.core.values import is_whole
from model_executor.loaders.build import build_model, choose_device
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.media.images import read_image
from model_executor.models import Model, ModelConfig
from model_executor.testing.findings import CheckFailed, Finding, compare
from model_executor.testing.reference import (
    image_tokens,
    load_reference,
    reference_inputs,
    reference_pixels,
    save_random_checkpoint,
)
from model_executor.testing.trace import STAGES, join_banks, trace_ours, trace_theirs
from model_executor.weights.packed_weight import count_weights
from model_executor.weights.slots import Slot, slots_of

_NEW_TOKENS = 8
_MEDIA_TOKENS = 8192  # room for an image


def check_model(
    config: str | os.PathLike[str] | None = None,
    *,
    image: Any = None,
    tokens: int = 48,
    num_layers: int = 4,
    reference: Any = None,
    **settings: Any,
) -> list[Finding]:
    """Check loading, parity with transformers in float32, and warm-up. Raises `CheckFailed` at the first fault.

    `config` is a YAML file, a model folder or a hub id, and other keywords override it. The prompt is `tokens` random
    tokens; a vision model gets `image` among them, or a made-up picture. With `weights="random"`, transformers makes
    a checkpoint of `num_layers` layers. `reference` is a loaded float32 model to use in place of transformers' own.
    """
    given = load_settings(config, settings)
    for name, value, least in (("tokens", tokens, 2), ("num_layers", num_layers, 1)):
        if not is_whole(value) or value < least:
            raise ConfigError(f"{name} must be a whole number, {least} or more, not {value!r}.")
    if given.tensor_parallel > 1:
        raise ConfigError("check compares the layers of a whole model. Set tensor_parallel to 1.")
    checkpoint = Checkpoint.of(given)
    checkpoint.refuse_adapters(given, "check")
    if checkpoint.manifest is not None:
        raise ConfigError(f"{given.model} is an export, which transformers cannot read. Check the original instead.")
    model = build_model(given, checkpoint)
    if image is not None and model.processor is None:
        raise RequestError(f"An image is given, but {type(model).__name__} takes only text.")
    picture = None if model.processor is None else _made_up_picture() if image is None else read_image(image)
    with tempfile.TemporaryDirectory() as folder:
        if given.weights == "checkpoint":
            checkpoint.tensors()  # Files that cannot be had are an error, and no fault of the model's.
        elif reference is None:
            save_random_checkpoint(checkpoint.folder, model.config.raw, num_layers, Path(folder))
            given = given.in_folder(folder, overridden=True)
            checkpoint = Checkpoint.of(given)
        else:
            raise ConfigError("A reference needs the checkpoint's weights, but weights is random.")
        exact = _for_checking(given, checkpoint.folder, model.config, tokens + (_MEDIA_TOKENS if picture else 0))
        for seed in range(2):  # A tie between two experts is too rare to come up in both prompts.
            findings = _until_failure(_check(exact, _prompt(model.config, tokens, picture, seed), reference))
            if not findings[-1].maybe_tie:
                break
    if not findings[-1].passed:
        raise CheckFailed(findings)
    return findings


@dataclass
class _Run:
    """What the engine did with the prompt."""

    model: Model  # on the meta device once the run is over
    inputs: ModelInputs
    rows: dict[str, Tensor]
    warmup: Finding
    fed: list[int] = field(default_factory=list)  # the new tokens that went back into the model


@torch.no_grad()
def _check(settings: Settings, prompt: Prompt, reference: Any) -> Generator[Finding, None, None]:
    try:
        runner = Runner(**vars(settings))
    except (CheckpointError, NotImplementedError) as error:  # torch raises the second for a buffer without values.
        yield Finding("loading", False, str(error))
        return
    with runner:
        yield _loading(runner.model)
        run = _run(runner, prompt)
    run.model.to("meta")  # The device need not hold both models at once.

    folder, config, length = Path(settings.model), run.model.config, len(run.inputs.token_ids)
    pixels = reference_pixels(folder, config.raw, prompt.images[0]) if prompt.images else {}
    if pixels:
        yield _pixels(run.inputs, pixels)
    if reference is None:
        reference = load_reference(folder, config.raw, choose_device(settings.device))
    inputs = reference_inputs(reference, [run.inputs.token_ids + run.fed], pixels)
    # cuDNN would run a float32 convolution in TF32.
    with trace_theirs(reference, config.num_layers) as trace, torch.backends.cudnn.flags(enabled=False):
        output = reference(**inputs)
    join_banks(trace.rows, run.model, inputs.get("moe_mm_token_type_ids"))
    yield from _parity(run, {place: rows[:length] for place, rows in trace.rows.items()})
    if "logits" in run.rows:
        yield compare("logits", run.rows["logits"], output.logits[0, :length].cpu())
    yield run.warmup
    if "decoding" in run.rows:
        yield compare("decoding", run.rows["decoding"], output.logits[0, length - 1 :].cpu())


def _run(runner: Runner, prompt: Prompt) -> _Run:
    """The prompt alone and traced; warm-up; then the prompt again from the prefix cache, beside another request."""
    model = runner.model
    inputs = runner.client.prompts.read(prompt)
    if len(inputs.token_ids) + _NEW_TOKENS > (limit := runner.settings.max_model_len or 0):
        raise RequestError(
            f"The prompt has {len(inputs.token_ids)} tokens and {_NEW_TOKENS} are added, but {limit} fit. "
            "Give fewer tokens or a smaller image."
        )
    generates, decoded = "generate" in model.tasks, []
    with runner.client.without_graphs(), trace_ours(model) as trace:
        runner.generate(prompt, SamplingParams(max_new_tokens=1)) if generates else runner.embed(prompt)
    run = _Run(model, inputs, trace.rows, _warmup(runner))
    if generates:
        run.rows["logits"] = model.logits(run.rows["final norm"].to(model.embed_tokens.weight.device)).cpu()
    if not generates or not run.warmup.passed:
        return run

    def record(_: list[int], logits: Tensor) -> Tensor:
        decoded.append(logits.to("cpu", torch.float32, copy=True))
        logits[_special_tokens(model.config)] = -torch.inf  # transformers would look for an image to go with one.
        return logits

    params = SamplingParams(temperature=0, max_new_tokens=_NEW_TOKENS, ignore_eos=True)
    other = _prompt(model.config, 5, None, seed=-1)
    result = runner.generate([other, prompt], [params, replace(params, logits_processor=record)])[1]
    if decoded:  # A model that gives NaN has no tokens to show, and fails before this place.
        run.rows["decoding"], run.fed = torch.stack(decoded), result.token_ids[: len(decoded) - 1]
    return run


def _parity(run: _Run, theirs: Mapping[str, Tensor]) -> Iterator[Finding]:
    def at(*places: str) -> Iterator[Finding]:
        return (compare(place, run.rows[place], theirs[place]) for place in places if place in both)

    both = run.rows.keys() & theirs.keys()
    yield from at("positions")
    if patches := [row for span in run.inputs.spans for row in range(span.start, span.end)]:
        yield compare("image features", run.rows["embeddings"][patches], theirs["embeddings"][patches])
    yield from at("embeddings")
    for index in range(run.model.config.num_layers):
        (whole,) = at(f"layer {index}")
        # Two models may draw the lines within a layer differently, so those only say where a wrong layer went wrong.
        yield from at(*(f"layer {index} {stage}" for stage in (["expert choices"] if whole.passed else STAGES)))
        yield whole
    yield from at("final norm")


def _loading(model: Model) -> Finding:
    """The loader has matched every tensor with a slot. A layer that declares its own slots can still leave gaps."""
    filled = sum(slot.view.numel() for slot in slots_of(model).values() if isinstance(slot, Slot))
    total = count_weights(model)
    return Finding("loading", filled >= total, f"the checkpoint fills {filled:,} of {total:,} parameters")


def _warmup(runner: Runner) -> Finding:
    try:
        return Finding("warm-up", True, ", ".join(dict.fromkeys(run.kind for run in runner.warmup())))
    except Exception as error:  # A plugin's layer can fail in any way on a dummy batch, or in a graph's capture.
        return Finding("warm-up", False, f"{type(error).__name__}: {error}")


def _pixels(inputs: ModelInputs, tensors: Mapping[str, Tensor]) -> Finding:
    theirs = tensors["pixel_values"]
    if "image_position_ids" in tensors:  # Those of its padding are negative.
        theirs = theirs[tensors["image_position_ids"][..., 0] >= 0]
    ours = torch.cat([span.media["pixel_values"].flatten() for span in inputs.spans if span.media])
    if len(ours) != theirs.numel():
        return Finding("pixels", False, f"{len(ours):,} values, but transformers has {list(theirs.shape)}")
    return compare("pixels", ours.view(-1, theirs.shape[-1]), theirs.flatten(0, -2))


def _for_checking(settings: Settings, folder: Path, config: ModelConfig, tokens: int) -> Settings:
    """float32, room for the prompt in one step, and nothing that transformers has no counterpart of."""
    length = min(tokens + _NEW_TOKENS, config.max_positions)
    return replace(
        settings.in_folder(folder),
        weights="checkpoint",
        dtype="float32",
        max_model_len=length,
        max_num_seqs=4,
        max_num_batched_tokens=length,
        kv_cache_tokens=length + 256,
        max_pixels=None,
        quantization={},
        prefix_caching=True,
        warmup=False,
        sampling=SamplingParams(),
    )


def _prompt(config: ModelConfig, tokens: int, picture: Image.Image | None, seed: int) -> Prompt:
    ordinary = sorted(set(range(config.vocab_size)) - set(_special_tokens(config)))
    ids = random.Random(str(seed)).choices(ordinary, k=tokens)
    if picture is None:
        return Prompt(token_ids=ids)
    before, patch, after = image_tokens(config.raw)
    return Prompt(token_ids=[*ids[: tokens // 2], *before, patch, *after, *ids[tokens // 2 :]], images=[picture])


def _special_tokens(config: ModelConfig) -> list[int]:
    named = (value for key, value in config.raw.items() if key.endswith(("_token_id", "_token_index")))
    return [value for value in named if isinstance(value, int) and 0 <= value < config.vocab_size]


def _made_up_picture() -> Image.Image:
    """Noise of an awkward size, on which any other resampling, channel order or transposition shows."""
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (90, 150, 3), dtype=np.uint8))


def _until_failure(findings: Generator[Finding, None, None]) -> list[Finding]:
    taken = []
    with closing(findings):
        for finding in findings:
            taken.append(finding)
            if not finding.passed:
                break
    return taken
