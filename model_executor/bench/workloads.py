"""The fixed work that is timed. Lengths never change; ids and pixels are fresh in each run, so no cache helps."""

import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from model_executor.core.errors import ConfigError
from model_executor.core.model_config import ModelConfig
from model_executor.core.params import SamplingParams
from model_executor.core.prompt import Prompt

TOKEN_RANGE = (1_000, 40_000)  # ordinary text tokens in every benchmarked vocabulary
IMAGE_PIXELS = 896  # a side
# Spelt out, so that no checkpoint's defaults change the work.
_PLAIN = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_NUCLEUS = _PLAIN | {"temperature": 0.8, "top_p": 0.8}
_CHAT = _PLAIN | {"temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05}  # Qwen2.5's defaults


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_tokens: tuple[int, int]  # inclusive
    new_tokens: tuple[int, int]
    image: bool = False  # one in each request, beside its prompt tokens
    sampling: Mapping[str, Any] = field(default_factory=_PLAIN.copy)  # transformers and vLLM have the same keywords
    clients: int | None = None  # each sends its next request when its last has ended; None sends all at once
    shared_tokens: int = 0  # that every prompt starts with, before its own
    repeats: int = 3

    def lengths(self) -> Iterator[tuple[int, int]]:
        draw = random.Random(0)
        for _ in range(self.requests):
            yield draw.randint(*self.prompt_tokens), draw.randint(*self.new_tokens)

    def params(self, new_tokens: int) -> SamplingParams:
        return SamplingParams(**self.sampling, max_new_tokens=new_tokens, ignore_eos=True)


WORKLOADS = {
    "single": Workload(1, (128, 128), (512, 512)),
    "batch32": Workload(32, (512, 512), (256, 256)),
    "mixed256": Workload(256, (100, 1024), (100, 1024), repeats=2),
    "prefill": Workload(32, (2048, 2048), (1, 1)),
    "long": Workload(1, (32_000, 32_000), (128, 128)),
    "image1": Workload(1, (64, 64), (128, 128), image=True),
    "image32": Workload(32, (64, 64), (128, 128), image=True),
    "image1-first": Workload(1, (64, 64), (1, 1), image=True),
    "chat1": Workload(1, (128, 128), (512, 512), sampling=_NUCLEUS),
    "chat128": Workload(128, (256, 256), (128, 128), sampling=_CHAT),
    "first-token": Workload(40, (128, 128), (1, 1), clients=1),
    "clients16": Workload(96, (50, 500), (16, 96), sampling=_NUCLEUS, clients=16),
    "agents": Workload(32, (128, 128), (128, 128), shared_tokens=16_384),
    # Short enough for a CPU.
    "decode1": Workload(1, (4, 4), (20, 20)),
    "decode8": Workload(8, (4, 4), (20, 20)),
}
OVER_HTTP = {"batch32-http": "batch32"}  # the same work through the server, streamed
WITH_TOOLS = {"batch32-tools": "batch32"}  # the same lengths as chats with tools, through the server, streamed
WITH_ADAPTERS = {"batch32-lora": "batch32"}  # the same work, spread over LoRA adapters
# These are run without speculation, and then with it.
WITH_DRAFTS = {f"{name}-drafts": name for name in ("single", "batch32", "mixed256", "decode8")}
DRAFT_STEPS = {"draft-step1": "single", "draft-step32": "batch32"}  # one decoding step of that workload
SPECULATING = (*WITH_DRAFTS, *DRAFT_STEPS, "rewrite")
BATCHINGS = {"batchings": "batch32", "batchings-image": "image1"}  # one request of that workload, in random batches
SESSIONS = {"session1": 1, "session32": 32}  # how many step together


def texts(name: str, repeat: int, vocab_size: int) -> Iterator[tuple[list[int], int]]:
    """Each request's token ids, and how many tokens it generates."""
    work, draw = WORKLOADS[name], random.Random(f"{name}/{repeat}")
    high = min(TOKEN_RANGE[1], vocab_size)
    low = min(TOKEN_RANGE[0], high // 2)
    shared = [draw.randrange(low, high) for _ in range(work.shared_tokens)]
    for prompt_tokens, new_tokens in work.lengths():
        yield shared + [draw.randrange(low, high) for _ in range(prompt_tokens)], new_tokens


def requests(name: str, repeat: int, config: ModelConfig) -> tuple[list[Prompt], list[SamplingParams]]:
    work, seeds = WORKLOADS[name], random.Random(f"{name}/{repeat}/pixels")
    prompts, params = [], []
    for tokens, new_tokens in texts(name, repeat, config.vocab_size):
        prompts.append(_with_image(tokens, config, seeds.getrandbits(32)) if work.image else Prompt(token_ids=tokens))
        params.append(work.params(new_tokens))
    return prompts, params


def image_size(config: ModelConfig) -> tuple[int, int]:
    """The patches along a side of the workloads' image, and its tokens."""
    vision = config.raw.get("vision_config") or {}
    if "pooling_kernel_size" in vision:  # Gemma 4 scales a picture to its budget of tokens.
        tokens = math.isqrt(config.raw.get("vision_soft_tokens_per_image", 280))
        return tokens * vision["pooling_kernel_size"], tokens**2
    if "spatial_merge_size" not in vision:
        raise ConfigError("The image workloads are defined for ERNIE's, Qwen's and Gemma 4's vision models.")
    side = IMAGE_PIXELS // vision["patch_size"]
    return side, (side // vision["spatial_merge_size"]) ** 2


def _with_image(tokens: list[int], config: ModelConfig, seed: int) -> Prompt:
    import torch

    from model_executor.models.gemma4.processor import patch_positions

    side, count = image_size(config)
    vision = config.raw["vision_config"]
    markers = ("image_start", "image_end"), ("vision_start", "vision_end"), ("boi", "eoi")
    before, after = next(pair for pair in markers if f"{pair[0]}_token_id" in config.raw)
    start, patch, end = (config.raw[f"{name}_token_id"] for name in (before, "image", after))
    size = 3 * vision.get("temporal_patch_size", 1) * vision["patch_size"] ** 2
    ids, generator = [*tokens[:32], start, *[patch] * count, end, *tokens[32:]], torch.Generator().manual_seed(seed)
    if "pooling_kernel_size" in vision:
        pixels = torch.rand(1, side**2, size, generator=generator)
        return Prompt(token_ids=ids, pixel_values=pixels, image_position_ids=patch_positions(side, side)[None])
    pixels = torch.randn(side**2, size, generator=generator)
    return Prompt(token_ids=ids, pixel_values=pixels, image_grid_thw=torch.tensor([[1, side, side]]))
