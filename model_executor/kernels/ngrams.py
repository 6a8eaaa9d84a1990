"""Finds the longest ending of a sequence that has occurred in it before, and copies what followed."""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import Kernel, constant, power_of_two, tl, triton, wait
from model_executor.kernels.launch import launch

_LONGEST = constant(8)  # tokens of an ending that are compared


def continue_ngrams_reference(histories: Tensor, rows: Tensor, tokens: Tensor, lengths: Tensor, count: int) -> Tensor:
    """Drafts [sequences, count], which are -1 for a sequence whose last token is new.

    Sequence i has `lengths[i]` tokens. All but the last, `tokens[i]`, are in `histories[rows[i]]`. That one and the
    drafts are written there too, so whichever of them are accepted are in place. Of equal matches, the latest wins.
    """
    drafts = tokens.new_full((len(tokens), count), -1)
    for index, (row, length) in enumerate(zip(rows.tolist(), lengths.tolist(), strict=False)):
        history, last = histories[row], length - 1
        history[last] = tokens[index]
        ends = torch.arange(last, device=histories.device)
        for back in range(min(_LONGEST.value, last)):
            ends = ends[ends >= back]
            ends = ends[history[ends - back] == history[last - back]]
            if not len(ends):
                break
            end = int(ends[-1])
            drafts[index] = history[end + 1 + torch.arange(count, device=ends.device) % (last - end)]
        history[length : length + count] = drafts[index]
    return drafts


def continue_ngrams_triton(histories: Tensor, rows: Tensor, tokens: Tensor, lengths: Tensor, count: int) -> Tensor:
    drafts = tokens.new_empty(len(tokens), count)
    launch(
        _ngram_kernel, (len(tokens),), histories, rows, tokens, lengths, drafts,
        STRIDE=histories.stride(0), COUNT=count, C=power_of_two(count), BLOCK=2048, num_warps=8,
    )  # fmt: skip
    return drafts


continue_ngrams = Kernel(continue_ngrams_triton, continue_ngrams_reference)


@triton.jit
def _ngram_kernel(
    history_ptr: tl.tensor, rows_ptr: tl.tensor, tokens_ptr: tl.tensor, lengths_ptr: tl.tensor, drafts_ptr: tl.tensor,
    STRIDE: tl.constexpr, COUNT: tl.constexpr, C: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP)
    PLACES: tl.constexpr = 1 << 27  # A match ranks by its size times this, plus the position of its end.
    sequence = tl.program_id(0)
    history_ptr += tl.load(rows_ptr + sequence).to(tl.int64) * STRIDE
    token, last = tl.load(tokens_ptr + sequence), tl.load(lengths_ptr + sequence) - 1
    ranks = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, last, BLOCK):
        end = first + tl.arange(0, BLOCK)
        agrees = tl.load(history_ptr + end, end < last, -1) == token
        size = agrees.to(tl.int32)
        for back in tl.static_range(1, _LONGEST):
            wanted = tl.load(history_ptr + last - back, last >= back, -2)
            agrees &= tl.load(history_ptr + end - back, (end < last) & (end >= back), -1) == wanted
            size += agrees.to(tl.int32)
        ranks = tl.maximum(ranks, size * PLACES + end)
    best = tl.max(ranks)
    found, best_end = best >= PLACES, best % PLACES
    index = tl.arange(0, C)
    source = best_end + 1 + index % tl.maximum(last - best_end, 1)  # A copy that reaches the end repeats itself.
    drafts = tl.where(found, tl.load(history_ptr + source, source < last, token), -1)
    tl.store(history_ptr + last, token)
    tl.store(history_ptr + last + 1 + index, drafts, index < COUNT)
    tl.store(drafts_ptr + sequence * COUNT + index, drafts, index < COUNT)
