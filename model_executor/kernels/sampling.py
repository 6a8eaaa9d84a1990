"""Draw one token a row by the Gumbel-max trick, without a softmax or a sort.

The noise is a hash of the row's key and the token id, so a row's draw does not depend on the rest of the batch.
"""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import Kernel, cdiv, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.launch import launch

#: Drawn for a row that has NaN or infinite logits, or no token left to choose.
FAILED = -1
_BLOCK = 2048


def draw_reference(logits: Tensor, temperatures: Tensor, keys: Tensor) -> Tensor:
    """Sample softmax(logits / temperature) for logits [rows, vocab], with int32 keys [rows, 2] -> int32 [rows]."""
    scores = logits.float()
    if temperatures.any():
        keys = keys.long() & 0xFFFFFFFF
        token = torch.arange(logits.shape[1], device=logits.device)
        bits = _mix_reference(_mix_reference(token ^ keys[:, :1]) ^ keys[:, 1:])
        uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
        # Scaling the noise, not the logits, cannot overflow at a tiny temperature, and is greedy at 0.
        scores = scores - temperatures[:, None] * torch.log(-torch.log1p(-uniform))
    best, token = scores.max(-1)
    return torch.where(best.isfinite(), token, FAILED).int()


def _mix_reference(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser (public domain), in place."""
    x.bitwise_xor_(x >> 16).mul_(0x85EBCA6B).bitwise_and_(0xFFFFFFFF)
    x.bitwise_xor_(x >> 13).mul_(0xC2B2AE35).bitwise_and_(0xFFFFFFFF)
    return x.bitwise_xor_(x >> 16)


def draw_triton(logits: Tensor, temperatures: Tensor, keys: Tensor) -> Tensor:
    rows, vocab = logits.shape
    blocks = cdiv(vocab, _BLOCK)
    scores = logits.new_empty(rows, blocks, dtype=torch.float32)
    tokens, drawn = keys.new_empty(rows, blocks), keys.new_empty(rows)
    launch(
        _best_in_block_kernel, (rows, blocks), logits.contiguous(), temperatures, keys, scores, tokens,
        VOCAB=vocab, BLOCK=_BLOCK,
    )  # fmt: skip
    launch(_best_block_kernel, (rows,), scores, tokens, drawn, FAILED=FAILED, BLOCKS=blocks, BLOCK=power_of_two(blocks))
    return drawn


draw = Kernel(draw_triton, draw_reference)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _best_in_block_kernel(
    logits_ptr: tl.tensor, temperatures_ptr: tl.tensor, keys_ptr: tl.tensor, scores_ptr: tl.tensor,
    tokens_ptr: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK
    token = first + tl.arange(0, BLOCK)
    score = tl.load(logits_ptr + row * VOCAB + token, token < VOCAB, -float("inf")).to(tl.float32)
    bits = _mix((token ^ tl.load(keys_ptr + 2 * row)).to(tl.uint32, bitcast=True))
    bits = _mix(bits ^ tl.load(keys_ptr + 2 * row + 1).to(tl.uint32, bitcast=True))
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
    # -log(1 - u) by its series where 1 - u would round: the winners come from there.
    exponential = tl.where(uniform < 0.01, uniform * (1 + uniform * (0.5 + uniform / 3)), -tl.log(1 - uniform))
    score -= tl.load(temperatures_ptr + row) * tl.log(exponential)
    best, place = tl.max(tl.where(score == score, score, float("inf")), 0, return_indices=True)
    tl.store(scores_ptr + row * tl.num_programs(1) + tl.program_id(1), best)
    tl.store(tokens_ptr + row * tl.num_programs(1) + tl.program_id(1), first + place)


@triton.jit
def _best_block_kernel(
    scores_ptr: tl.tensor, tokens_ptr: tl.tensor, drawn_ptr: tl.tensor,
    FAILED: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP)
    row, block = tl.program_id(0), tl.arange(0, BLOCK)
    score = tl.load(scores_ptr + row * BLOCKS + block, block < BLOCKS, -float("inf"))
    best, place = tl.max(score, 0, return_indices=True)
    token = tl.load(tokens_ptr + row * BLOCKS + place)
    tl.store(drawn_ptr + row, tl.where(tl.abs(best) < float("inf"), token, FAILED))
