"""One routed MoE layer of ERNIE 4.5's size, without shared experts: router, top-k, both products and the sum."""

from collections.abc import Iterator
from typing import Any

import torch

from model_executor.bench.floor import BYTES_PER_SECOND, FLOPS, expert_costs
from model_executor.bench.timing import graph_seconds
from model_executor.kernels.launch import compiling_in_parallel
from model_executor.layers import ImageMoE, MultimodalMoE, TextMoE
from model_executor.loaders.load import randomize_weights

HIDDEN, EXPERTS, TOP_K, TEXT_WIDTH, IMAGE_WIDTH = 2560, 64, 6, 1536, 512
LAYERS = 8  # each with its own weights, so that nothing stays in L2
CASES = [(tokens, 0.0) for tokens in (1, 8, 32, 256, 1024, 4096, 16384)] + [
    (tokens, 0.75) for tokens in (256, 1024, 4096, 16384)
]


@torch.no_grad()
def time_moe_layer(device: torch.device) -> Iterator[dict[str, Any]]:
    with torch.device("meta"):
        layers = torch.nn.ModuleList(
            MultimodalMoE(TextMoE(HIDDEN, TEXT_WIDTH, EXPERTS, TOP_K), ImageMoE(HIDDEN, IMAGE_WIDTH, EXPERTS, TOP_K))
            for _ in range(LAYERS)
        ).bfloat16()
    randomize_weights(layers, device)

    def runner(tokens: int, image_share: float) -> Any:
        x = torch.randn(tokens, HIDDEN, device=device, dtype=torch.bfloat16)
        types = torch.randperm(tokens, device=device) < tokens * image_share
        return lambda: [layer(x, types) if image_share else layer.text(x) for layer in layers]  # type: ignore[operator]

    runs = [runner(*case) for case in CASES]
    with compiling_in_parallel():
        for run in runs:
            run()
    for (tokens, share), run in zip(CASES, runs, strict=True):
        multiplied, read = expert_costs(layers[0], tokens * (1 - share), tokens * share)
        yield {
            "workload": f"moe-layer {tokens}" + (f", {share:.0%} image" if share else ""),
            "seconds": graph_seconds(run) / LAYERS,
            "floor": max(2 * multiplied / FLOPS, 2 * read / BYTES_PER_SECOND),
        }
