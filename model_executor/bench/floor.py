"""The least time that an H100 could take with evenly spread routing: decoding reads bytes, prefill computes."""

import math
from collections import Counter
from collections.abc import Iterator
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from torch import nn

from model_executor.bench.workloads import Workload, image_size
from model_executor.cache.layout import CacheLayout
from model_executor.layers import ImageMoE, LatentAttention, TextMoE
from model_executor.layers.routed_experts import RoutedExperts
from model_executor.models import Model, ModelConfig
from model_executor.weights.packed_weight import count_weights

CARD = "H100"
BYTES_PER_SECOND = 3.0e12  # both measured on that card
FLOPS = 724e12
_BANKS = (TextMoE, ImageMoE, RoutedExperts)


class _Step(NamedTuple):
    prompts: list[int]  # the own lengths of those that it computes
    contexts: list[int]  # the own lengths of the requests that it decodes


class _Paged(NamedTuple):
    """The layers that keep one kind of pages, all together."""

    query_width: int
    row_bytes: int
    window: float

    def products(self, length: int) -> float:
        """Of attention, for a prompt so long."""
        return self.query_width * (length**2 - max(length - self.window, 0) ** 2)

    def bytes_read(self, shared: int, contexts: list[int]) -> float:
        own = [min(length, self.window) for length in contexts]
        return self.row_bytes * (min(shared, self.window - min(own, default=0)) + sum(own))


def _query_width(layer: nn.Module, config: ModelConfig) -> int:
    """Where values have another size than keys, the mean of the two."""
    for part in layer.modules():
        if isinstance(part, LatentAttention):
            return part.heads * (part.head_dim + part.value_dim) // 2
    return config.num_heads * config.head_dim


def _paged_kinds(model: Model, layout: CacheLayout) -> list[_Paged]:
    widths: Counter[int] = Counter()
    for index, layer in enumerate(model.layers):
        width = _query_width(layer, model.config.for_layer(index))
        for kind in {kind for part in layer.modules() for kind, _ in layout.layers.get(part, ())}:
            widths[kind] += width
    return [
        _Paged(widths[index], kind.tensors * kind.row_bytes, kind.window or math.inf)
        for index, kind in enumerate(layout.kinds)
        if kind.paged
    ]


def expert_costs(module: nn.Module, text_rows: float, image_rows: float = 0) -> tuple[float, float]:
    """The weights that these rows multiply by, summed over rows, and the bytes that they read."""
    multiplied = read = 0.0
    for bank in module.modules():
        if isinstance(bank, _BANKS):
            experts, top_k = bank.experts, bank.rule.top_k
            size, rows = 3 * experts.down.shape[1:].numel(), image_rows if isinstance(bank, ImageMoE) else text_rows
            multiplied += size * (rows * top_k + (text_rows + image_rows) * experts.shared)
            woken = experts.routed * (1 - (1 - top_k / experts.routed) ** rows) + experts.shared
            read += _bytes(experts) * woken / (experts.routed + experts.shared)
    return multiplied, read


def floor_seconds(model: Model, work: Workload, fp8_cache: bool = False) -> float:
    """Each step multiplies its prompts or reads the weights, whichever takes longer, and then reads the cache.

    A shared prefix is computed once, and read once in a step. A recurrent state is read and written.
    """
    config, itemsize = model.config, model.embed_tokens.weight.itemsize
    banks = [bank.experts for bank in model.layers.modules() if isinstance(bank, _BANKS)]
    dense = count_weights(model.layers) - sum(map(count_weights, banks))
    head_bytes = config.vocab_size * config.hidden_size * itemsize
    dense_bytes = _bytes(model.layers) - sum(map(_bytes, banks)) + head_bytes
    layout = CacheLayout(model, model.embed_tokens.weight.dtype, fp8=fp8_cache)
    paged = _paged_kinds(model, layout)
    tower = _tower_products(model) if work.image else 0
    image_tokens = image_size(config)[1] if work.image else 0
    has_image_bank = any(isinstance(bank, ImageMoE) for bank in model.layers.modules())
    costs, shared = cache(partial(expert_costs, model.layers)), work.shared_tokens

    seconds = 0.0
    for index, (prompts, contexts) in enumerate(_steps(work, image_tokens)):
        prefix = 0 if index else shared
        rows = prefix + sum(prompts) + len(contexts)
        image_rows = image_tokens * len(prompts) if has_image_bank else 0
        multiplied, expert_bytes = costs(rows - image_rows, image_rows)
        spans = [(0, prefix), *((shared, shared + own) for own in prompts)]
        attention = sum(kind.products(end) - kind.products(start) for kind in paged for start, end in spans)
        products = rows * dense + multiplied + attention + tower * len(prompts) if prompts else 0
        seconds += max(2 * products / FLOPS, (dense_bytes + expert_bytes) / BYTES_PER_SECOND)
        seconds += sum(kind.bytes_read(shared - prefix, contexts) for kind in paged) / BYTES_PER_SECOND
        seconds += 2 * layout.state_bytes * len(contexts) / BYTES_PER_SECOND
    return seconds


def _steps(work: Workload, image_tokens: int) -> Iterator[_Step]:
    """A request's whole prompt is computed in the step after it is sent, however many rows that makes."""
    unsent = ((prompt + image_tokens, new) for prompt, new in work.lengths())
    running: list[tuple[int, int]] = []  # each request's length, and the tokens that it still lacks
    while (sent := list(islice(unsent, (work.clients or work.requests) - len(running)))) or running:
        yield _Step([length for length, _ in sent], [length for length, _ in running])
        running = [(length + 1, lacking - 1) for length, lacking in running + sent if lacking > 1]


def _bytes(module: nn.Module) -> int:
    return sum(weight.nbytes for weight in module.parameters())


def _tower_products(model: Model) -> float:
    """Of the vision blocks for one image. The resampler is left out."""
    vision, patches = model.config.raw["vision_config"], image_size(model.config)[0] ** 2
    width, depth = vision["hidden_size"], vision.get("depth") or vision["num_hidden_layers"]
    matrices = 3 if "pooling_kernel_size" in vision else 2  # Gemma 4's MLPs are gated.
    return depth * patches * width * (4 * width + matrices * vision["intermediate_size"] + 2 * patches)
