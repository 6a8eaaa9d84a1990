"""The routers' products, with float32's accuracy. They also zero the experts' counts, which saves a launch."""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import (
    card_of,
    cdiv,
    let_next_start,
    power_of_two,
    prefetch,
    prefetch_rows,
    tl,
    triton,
    wait,
)
from model_executor.kernels.launch import launch
from model_executor.kernels.tiles import router_tile
from model_executor.kernels.vector import dot_rows


def partial_logits(
    x: Tensor, text: Tensor, image: Tensor | None, token_types: Tensor | None, counts: Tensor, block: int, rows: int
) -> Tensor:
    """x [tokens, hidden] times the gate of each token's type, as sums [splits, tokens, block] that add up to that.

    The kernel, its tile and the splits are those that suit so many `rows`, a power of two.
    """
    tokens, hidden = x.shape
    experts = counts.shape[0]
    if tokens == rows == 1 and image is None:
        logits = x.new_empty(1, 1, block, dtype=torch.float32)
        launch(
            _vector_logits_kernel, (text.shape[0],), x, text, logits, counts,
            HIDDEN=hidden, EXPERTS=experts, EXPERTS_BLOCK=power_of_two(experts), K=512,
        )  # fmt: skip
        return logits
    gates = 1 if image is None else 2
    tile = router_tile(x.dtype == torch.bfloat16, rows, block)
    # Few tokens would leave the whole gate to one program, so the hidden axis is split among many.
    at_once = card_of(x.device).processors * (8 // tile.warps)
    most_splits = min(max(at_once // (cdiv(rows, tile.m) * gates), 1), 20)
    depth = cdiv(hidden, tile.k * most_splits) * tile.k
    splits = cdiv(hidden, depth)
    logits = x.new_empty(splits, tokens, block, dtype=torch.float32)
    launch(
        _logits_kernel, (cdiv(tokens, tile.m) * gates, splits), x, text, image, token_types, logits, counts, tokens,
        TEXT=text.shape[0], IMAGE=0 if image is None else image.shape[0], HIDDEN=hidden, DEPTH=depth,
        EXPERTS=experts, EXPERTS_BLOCK=power_of_two(experts),
        M=tile.m, N=block, K=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return logits


@triton.jit
def _vector_logits_kernel(
    x_ptr: tl.tensor, gate_ptr: tl.tensor, logits_ptr: tl.tensor, counts_ptr: tl.tensor,
    HIDDEN: tl.constexpr, EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    expert = tl.program_id(0) + tl.arange(0, 1)
    tl.store(logits_ptr + expert, dot_rows(x_ptr + tl.arange(0, 1), gate_ptr + expert * HIDDEN, HIDDEN, K, OVERLAP))
    if tl.program_id(0) == 0:
        tl.store(counts_ptr + tl.arange(0, EXPERTS_BLOCK), 0, tl.arange(0, EXPERTS_BLOCK) < EXPERTS)


@triton.jit
def _leading_bits(value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The bfloat16 that a float32 begins with, and the rest. Cutting is several times as fast as rounding."""
    bits = value.to(tl.uint32, bitcast=True)
    rest = value - (bits & 0xFFFF0000).to(tl.float32, bitcast=True)
    return (bits >> 16).to(tl.uint16).to(tl.bfloat16, bitcast=True), rest


@triton.jit
def _add_logits(logits: tl.tensor, x: tl.tensor, gate: tl.tensor) -> tl.tensor:
    """logits [experts, tokens] + gate @ x.T, with float32's accuracy but on tensor cores."""
    if x.dtype == tl.bfloat16:
        high, rest = _leading_bits(gate)  # Three bfloat16 numbers add up to any float32 one.
        middle, rest = _leading_bits(rest)
        low, _ = _leading_bits(rest)
        # Tensor cores cut off their sums instead of rounding them, so the long sum is made outside.
        return tl.fma(tl.dot(high, x.T, tl.dot(middle, x.T, tl.dot(low, x.T))), 1.0, logits)
    else:
        return tl.dot(gate, x.to(tl.float32).T, logits, input_precision="tf32x3")


@triton.jit(do_not_specialize=["tokens"])
def _logits_kernel(
    x_ptr: tl.tensor, text_ptr: tl.tensor, image_ptr: tl.tensor, types_ptr: tl.tensor, logits_ptr: tl.tensor,
    counts_ptr: tl.tensor, tokens: tl.tensor, TEXT: tl.constexpr, IMAGE: tl.constexpr, HIDDEN: tl.constexpr,
    DEPTH: tl.constexpr, EXPERTS: tl.constexpr, EXPERTS_BLOCK: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """Each tile of tokens has a program for each gate, which takes those of its own type."""
    let_next_start(OVERLAP)
    tile, split, gate_ptr, experts = tl.program_id(0), tl.program_id(1), text_ptr, TEXT
    if OVERLAP:  # The experts' weights have pushed the gate and the types out of L2.
        if tile == 0:
            prefetch_rows(text_ptr + tl.minimum(tl.arange(0, N), TEXT - 1) * HIDDEN, split * DEPTH, DEPTH, HIDDEN)
            if IMAGE:
                prefetch(types_ptr + tl.arange(0, 1))
    wait(OVERLAP)
    if tile + split == 0:
        tl.store(counts_ptr + tl.arange(0, EXPERTS_BLOCK), 0, tl.arange(0, EXPERTS_BLOCK) < EXPERTS)

    token = (tile // (2 if IMAGE else 1) * M + tl.arange(0, M)).to(tl.int64)
    live, expert, logits = token < tokens, tl.arange(0, N)[:, None], tl.zeros((N, M), tl.float32)
    if IMAGE:
        is_image = tile % 2 == 1
        live &= (tl.load(types_ptr + token, live, 0) != 0) == is_image
        if tl.max(live.to(tl.int32)) == 0:
            return
        gate_ptr, experts = tl.where(is_image, image_ptr, text_ptr), tl.where(is_image, IMAGE, TEXT)
    for step in range(0, DEPTH, K):
        depth = split * DEPTH + step + tl.arange(0, K)[None, :]
        x = tl.load(x_ptr + token[:, None] * HIDDEN + depth, live[:, None] & (depth < HIDDEN), 0.0)
        gate = tl.load(gate_ptr + expert * HIDDEN + depth, (expert < experts) & (depth < HIDDEN), 0.0)
        logits = _add_logits(logits, x, gate)
    tl.store(logits_ptr + (split * tokens + token[None, :]) * N + expert, logits, live[None, :])
