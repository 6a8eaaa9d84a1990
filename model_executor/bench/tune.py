"""Times candidate tiles for a model's products and attention on this card, and keeps the fastest."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from itertools import product

import torch
from torch import Tensor
from tqdm import tqdm

from model_executor.bench.timing import graph_seconds
from model_executor.core.batch import LayerCache, Sequences
from model_executor.core.cache_spec import pages_for
from model_executor.core.model_config import ModelConfig
from model_executor.kernels.activation import Activation
from model_executor.kernels.attention import attend_prompts
from model_executor.kernels.backend import Card, card_of, power_of_two, triton
from model_executor.kernels.decode_attention import attend_decodes
from model_executor.kernels.experts import grouped_product
from model_executor.kernels.launch import compiling_in_parallel
from model_executor.kernels.online_softmax import Scoring
from model_executor.kernels.packed import Packed, Weight
from model_executor.kernels.product import launch_format
from model_executor.kernels.routing import Gate, route
from model_executor.kernels.tiles import (
    NATIVE_FP8,
    Tile,
    attention_tile,
    expert_load,
    hopper_multiplies,
    table_key,
    vector_tile,
)
from model_executor.kernels.vector import vector_linear
from model_executor.layers import LatentAttention, Linear, TextMoE
from model_executor.models import Model

_BEYOND_L2 = 256 << 20  # bytes of weights to rotate through


@dataclass
class Problem:
    key: str
    rows: float
    candidates: list[Tile]
    run: Callable[[Tile], object]


@torch.no_grad()
def tune(model: Model, max_tokens: int, device: torch.device) -> dict[str, dict[str, list]]:
    """This card's part of the tile table. The model may be on the meta device."""
    problems = list(problems_of(model, max_tokens, device))
    with compiling_in_parallel():
        for problem in problems:
            for tile in problem.candidates:
                problem.run(tile)
    table: dict[str, dict[str, list]] = {}
    for problem in tqdm(problems, "Tuning", disable=None):
        best = min(problem.candidates, key=partial(seconds, problem))
        table.setdefault(problem.key, {})[f"{problem.rows:g}"] = list(astuple(best))
    return table


def seconds(problem: Problem, tile: Tile) -> float:
    try:
        return graph_seconds(partial(problem.run, tile), replays=5)
    except triton.OutOfResources:
        return float("inf")


def problems_of(model: Model, max_tokens: int, device: torch.device) -> Iterator[Problem]:
    def random(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=device).normal_(0, 0.02)

    config = model.config
    modules = list(model.layers.modules())
    gated_by_shape = {tuple(layer.weight.shape): layer.gated for layer in modules if isinstance(layer, Linear)}
    gated_by_shape.setdefault((config.vocab_size, config.hidden_size), None)  # the head
    for outputs, inputs in sorted(gated_by_shape):
        copies = min(_BEYOND_L2 // (2 * outputs * inputs) + 1, 128)
        yield from _vector(random(1, inputs), random(copies, outputs, inputs), gated_by_shape[outputs, inputs])
    moe_by_shape = {layer.experts.down.shape: layer for layer in modules if isinstance(layer, TextMoE)}
    for moe in moe_by_shape.values():
        yield from _experts(card_of(device), moe, max_tokens, random)
    if not any(isinstance(layer, LatentAttention) for layer in modules):  # Its tiles go by rule.
        yield from _attention(config, random)


def _vector(x: Tensor, weights: Tensor, gated: Activation | None) -> Iterator[Problem]:
    calls = [partial(vector_linear, x, weight, None, gated) for weight in weights]
    inputs = x.shape[1]
    shapes = [(n, warps) for n, warps in product((2, 4, 8, 16), (2, 4, 8)) if 512 <= n * inputs // warps <= 6144]
    tiles = [Tile(1, n, 256 * warps // n, warps, 1) for n, warps in shapes]
    tiles += [Tile(1, n, 256 * warps, warps, 1) for n, warps in shapes if n <= 8 and 256 * warps <= inputs]
    tiles.append(vector_tile(card_of(x.device), 16, *weights.shape[1:]))
    yield Problem(table_key("vector", *weights.shape[1:]), 1, list(dict.fromkeys(tiles)), partial(_call_all, calls))


def _experts(card: Card, moe: TextMoE, max_tokens: int, random: Callable[..., Tensor]) -> Iterator[Problem]:
    def like(weight: Weight) -> Weight:
        if not isinstance(weight, Packed):
            return random(*weight.shape)
        data = random(*weight.data.shape).mul_(1000).abs_().to(weight.data.dtype)
        scales = random(*weight.scales.shape).float() / 100
        if weight.format == "mxfp4":
            scales = torch.full_like(scales, 120, dtype=torch.uint8)
        elif weight.format == "nvfp4":
            scales = torch.full_like(scales, 0x3838, dtype=torch.int16)  # Scales of 1, and a factor of 4e-5.
        return replace(weight, data=data, scales=scales)

    bank = moe.experts.tensors()
    gate = Gate(random(*moe.gate.weight.shape).float(), None)
    gate_up, down = like(bank.gate_up), like(bank.down)
    gate_up_bias = None if bank.gate_up_bias is None else random(*bank.gate_up_bias.shape)
    down_bias = None if bank.down_bias is None else random(*bank.down_bias.shape)
    experts, hidden, width = down.shape
    slots = moe.rule.top_k + moe.rule.shared
    for rows in (2**power for power in range(1, power_of_two(2 * max_tokens).bit_length())):
        inputs = [random(rows, hidden) * 50 for _ in range(8 if rows <= 16 else 2)]
        routes = [route(x, [gate], None, moe.rule) for x in inputs]
        load = expert_load(rows, slots, experts)
        kind = launch_format([down], load)
        inner = random(rows * slots, width)
        outputs = random(rows * slots, hidden)
        products = (inputs[0], inner, gate_up, gate_up_bias, bank.activation), (inner, outputs, down, down_bias, None)
        for x, out, weight, bias, gated in products:
            if kind is None and hopper_multiplies(card, 2, load, *weight.shape[1:]):
                continue
            calls = [
                partial(grouped_product, x, out, each, [weight], bias, gated, kind == NATIVE_FP8) for each in routes
            ]
            key = table_key(kind or "experts", *weight.shape[1:])
            yield Problem(key, load, _expert_tiles(kind, load, card), partial(_call_all, calls))


def _expert_tiles(kind: str | None, load: float, card: Card) -> list[Tile]:
    if kind not in (None, NATIVE_FP8):
        if load > 32:
            tall = [Tile(256, 128, 64, 8, 3)] if load >= 256 and card.warp_groups else []
            return tall + [Tile(128, n, 64, 8, stages) for n, stages in product((128, 256), (3, 4))]
        rows = {min(max(int(load * times), 16), 128) for times in (2, 4)}
        sizes = product(sorted(rows), (64, 128), [(64, 3), (64, 4), (64, 5), (128, 2), (128, 3)])
        return [Tile(m, n, k, 4, stages) for m, n, (k, stages) in sizes]
    tiles = []
    if load <= 8:
        tiles += [Tile(16, 32, 128, 4, 4), Tile(16, 32, 256, 4, 3), Tile(16, 64, 128, 4, 3), Tile(16, 64, 128, 4, 4)]
        tiles += [Tile(16, 128, 128, 4, 3)]
    if 4 <= load <= 16:
        tiles += [Tile(32, 64, 128, 4, 3)]
    if 8 <= load <= 128:
        tiles += [Tile(64, 64, 128, 4, 3), Tile(64, 128, 64, 4, 3), Tile(64, 128, 64, 4, 4)]
    if load >= 32:
        tiles += [Tile(128, 128, 64, 4, 3), Tile(128, 256, 64, 8, 3), Tile(128, 256, 64, 8, 4)]
        tiles += [Tile(128, 256, 64, 8, 4, persistent=True)]
    tiles = [tile for tile in tiles if tile.shared_memory(2) <= card.shared_memory]
    return [replace(tile, k=tile.k * (2 if kind else 1), tma=card.hopper) for tile in tiles]


def _attention(config: ModelConfig, random: Callable[..., Tensor]) -> Iterator[Problem]:
    heads, kv_heads, head_dim = config.num_heads, config.num_kv_heads, config.head_dim
    group = heads // kv_heads
    k = max(power_of_two(head_dim), 16)

    def case(count: int, rows: int, length: int) -> Callable[..., None]:
        q = random(count * rows, heads, head_dim) * 50
        keys, values = random(2, count * length, kv_heads, head_dim) * 50
        index = partial(torch.arange, dtype=torch.int32, device=q.device)
        pages = index(count * pages_for(length))
        lengths = torch.full_like(index(count), length)
        decodes = count * (rows == 1)
        counts = lengths.new_tensor([decodes, count])
        sequences = Sequences(index(count + 1) * rows, lengths, counts, lengths.new_zeros(1), decodes)
        cache = LayerCache((keys, values), pages, index(count) * pages_for(length), pages)
        attend = attend_decodes if rows == 1 else attend_prompts
        return partial(attend, q, cache, torch.empty_like(q), sequences, Scoring(head_dim**-0.5))

    decodes = [case(*sizes) for sizes in [(1, 1, 512)] * 4 + [(32, 1, 640)] * 2 + [(1, 1, 32_000), (128, 1, 800)]]
    m = attention_tile(card_of(random(1).device), 2, group, head_dim, decode=True).m
    tiles = [Tile(m, n, k, warps, stages) for n, warps, stages in product((32, 64), (2, 4), (3, 5))]
    yield Problem(table_key("decode", group, head_dim), 1, tiles, partial(_call_all, decodes))
    shapes = [(64, 64, 4), (64, 128, 4), (128, 64, 4), (128, 64, 8), (128, 128, 8)]
    tiles = [Tile(m, n, k, warps, stages) for (m, n, warps), stages in product(shapes, (5, 7))]
    prefills = [case(4, 2048, 2048), case(1, 2048, 16_384)]
    yield Problem(table_key("prefill", group, head_dim), 1, tiles, partial(_call_all, prefills))


def _call_all(calls: Sequence[Callable[..., object]], tile: Tile) -> None:
    for call in calls:
        call(tile=tile)
