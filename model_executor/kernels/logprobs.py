"""From logits to log-probabilities, and the likeliest tokens."""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import Kernel, tl, triton, wait
from model_executor.kernels.launch import launch


def ranked_logprobs_reference(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Logprobs [rows, vocab] in float32, and the ids and the logprobs of each row's `count` best tokens."""
    logprobs = logits.float().log_softmax(-1)
    top = logprobs.topk(count)
    return logprobs, top.indices, top.values


def ranked_logprobs_invariant(logits: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """The order of torch's sum follows a row's address, and its `topk` orders equal values by `count`."""
    rows, vocab = logits.shape
    logprobs = logits.new_empty(rows, vocab, dtype=torch.float32)
    launch(_log_softmax_kernel, (rows,), logits.contiguous(), logprobs, VOCAB=vocab, BLOCK=8192, num_warps=16)
    ranked = (logprobs if count else logprobs[:, :0]).sort(descending=True, stable=True)
    return logprobs, ranked.indices[:, :count].contiguous(), ranked.values[:, :count].contiguous()


ranked_logprobs = Kernel(ranked_logprobs_reference, ranked_logprobs_reference)  # torch's own serves on a GPU too.


@triton.jit
def _logits_from(logits_ptr: tl.tensor, first: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    token = first + tl.arange(0, BLOCK)
    return tl.load(logits_ptr + token, token < VOCAB, -float("inf")).to(tl.float32)


@triton.jit
def _log_softmax_kernel(
    logits_ptr: tl.tensor, out_ptr: tl.tensor, VOCAB: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    wait(OVERLAP)
    start = tl.program_id(0).to(tl.int64) * VOCAB
    logits_ptr += start
    tops = tl.full((BLOCK,), -float("inf"), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        tops = tl.maximum(tops, _logits_from(logits_ptr, first, VOCAB, BLOCK))
    top = tl.max(tops)
    masses = tl.zeros((BLOCK,), tl.float32)
    for first in range(0, VOCAB, BLOCK):
        masses += tl.exp(_logits_from(logits_ptr, first, VOCAB, BLOCK) - top)
    log_mass = tl.log(tl.sum(masses))
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        tl.store(out_ptr + start + token, _logits_from(logits_ptr, first, VOCAB, BLOCK) - top - log_mass, token < VOCAB)
