"""The least time that an H100 could take with evenly spread routing: decoding reads bytes, prefill computes."""

from torch import nn

from model_executor.bench.workloads import IMAGE_SIDE, IMAGE_TOKENS, Workload
from model_executor.layers import ImageMoE, TextMoE
from model_executor.models import Model

CARD = "H100"
BYTES_PER_SECOND = 3.0e12  # both measured on that card
FLOPS = 724e12


def expert_costs(module: nn.Module, text_rows: float, image_rows: float = 0) -> tuple[float, float]:
    """The weights that these rows multiply by, summed over rows, and those they read, with evenly spread routing."""
    multiplied = read = 0.0
    for bank in module.modules():
        if isinstance(bank, TextMoE | ImageMoE):
            experts, top_k = bank.experts, bank.rule.top_k
            size, rows = 3 * experts.down.shape[1:].numel(), text_rows if isinstance(bank, TextMoE) else image_rows
            multiplied += size * (rows * top_k + (text_rows + image_rows) * experts.shared)
            read += size * (experts.routed * (1 - (1 - top_k / experts.routed) ** rows) + experts.shared)
    return multiplied, read


def floor_seconds(model: Model, work: Workload) -> float:
    config, itemsize = model.config, model.embed_tokens.weight.itemsize
    dense = sum(weight.numel() for name, weight in model.layers.named_parameters() if ".experts." not in name)
    head, images = config.vocab_size * config.hidden_size, work.image * IMAGE_TOKENS
    lengths = [(prompt + images, new) for prompt, new in work.lengths()]

    rows, image_rows = sum(prompt for prompt, _ in lengths), images * work.requests
    multiplied, read = expert_costs(model, rows - image_rows, image_rows)
    attention = sum(prompt**2 for prompt, _ in lengths) * config.num_layers * config.num_heads * config.head_dim
    products = rows * dense + multiplied + attention + (work.requests * _tower_products(model) if work.image else 0)
    seconds = max(2 * products / FLOPS, (dense + read + head) * itemsize / BYTES_PER_SECOND)

    cached = 2 * config.num_layers * config.num_kv_heads * config.head_dim
    experts_read = [expert_costs(model.layers, count)[1] for count in range(work.requests + 1)]
    for step in range(1, max(new for _, new in lengths)):
        contexts = [prompt + step for prompt, new in lengths if step < new]
        seconds += (dense + head + experts_read[len(contexts)] + cached * sum(contexts)) * itemsize / BYTES_PER_SECOND
    return seconds


def _tower_products(model: Model) -> float:
    """Of the vision blocks for one image. The resampler is left out."""
    vision, patches = model.config.raw["vision_config"], IMAGE_SIDE**2
    width = vision["hidden_size"]
    return vision["depth"] * patches * width * (4 * width + 2 * vision["intermediate_size"] + 2 * patches)
