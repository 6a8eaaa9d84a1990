"""Draw one token a row by the Gumbel-max trick: biases, penalties, top-k, top-p and min-p, in two launches.

The noise is a hash of the row's key and the token id, so a row's draw does not depend on the rest of the batch.

Nothing is sorted. The first launch reads every logit once, and sums up each group of 128 tokens. The second has one
program a row. It takes the best token, asks whether truncation keeps it, and if not tries the best of those that rank
above it. The summaries tell it which few groups to read again.
"""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.kernels.backend import Kernel, cdiv, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.launch import launch
from model_executor.kernels.scores import GROUP, best_above, kth_score, mass_above, read_row, scores_of, with_noise

#: Drawn for a row that has NaN or infinite logits, or no token left to choose.
FAILED = -1
NO_SLOT = -1
BIAS_COLUMN, HISTORY_COLUMN = 2, 3  # of the options, where `row_start` puts the slots
_ROW_START = struct.Struct("<Q2i")
_GROUPS_AT_ONCE = 16
_TWIN_LOGITS = 1 << 21  # at a time, which bounds its memory


class Tables(NamedTuple):
    """What requests keep on the device between their draws, so that a step's cost does not grow with it."""

    biases: Tensor  # [slots, vocab], float32
    histories: Tensor  # [slots, vocab], int32: twice the times that a token was drawn, plus one if the prompt has it


def row_start(key: int, bias_slot: int = NO_SLOT, history_slot: int = NO_SLOT) -> bytes:
    """A row of `options` is this, and then its `RowOptions`. The drawn token is counted in the history."""
    return _ROW_START.pack(key, bias_slot, history_slot)


class RowOptions(NamedTuple):
    top_k: int = 0  # 0 is no limit; otherwise it is less than the vocabulary
    temperature: float = 1.0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition: float = 1.0
    frequency: float = 0.0
    presence: float = 0.0

    def packed(self) -> bytes:
        """The bounds keep float32 from overflowing."""
        temperature = min(self.temperature, 1e20)
        gap = temperature * math.log(self.min_p) if self.min_p else -math.inf  # from the best score to the last kept
        repetition = min(max(self.repetition, 1e-20), 1e20)
        truncation = 1 / max(temperature, 1e-30), max(self.top_p, 1e-30), gap
        penalties = repetition, 1 / repetition, self.frequency, self.presence
        return struct.pack("<i8f", self.top_k, temperature, *truncation, *penalties)


#: Options for a row of padding. Its draw counts in no history.
GREEDY_ROW = row_start(0) + RowOptions(temperature=0).packed()


def edited_scores(logits: Tensor, options: Tensor, tables: Tables) -> Tensor:
    """Logits [rows, vocab] after biases and penalties, as a float32 copy. `options` is int32 [rows, 13]."""
    bias_slot, history_slot = options[:, 2], options[:, 3]
    repetition, inverse, frequency, presence = options.view(torch.float32)[:, 9:].split(1, dim=1)
    scores = logits.to(torch.float32, copy=True)
    if logits.is_cuda or (bias_slot >= 0).any():  # Only a CPU can be asked for free.
        scores += tables.biases[bias_slot].masked_fill_((bias_slot < 0)[:, None], 0)
    if logits.is_cuda or (history_slot >= 0).any():
        history = tables.histories[history_slot].masked_fill_((history_slot < 0)[:, None], 0)
        scores *= torch.where(scores > 0, inverse, repetition).masked_fill_(history == 0, 1)
        drawn = history >> 1
        scores -= drawn * frequency + (drawn > 0) * presence
    return scores


def truncated_scores(scores: Tensor, options: Tensor) -> Tensor:
    """Minus infinity for what top-k, top-p and min-p exclude.

    As in transformers, ties at the k-th place stay, and top-p cuts through a tie. It keeps the higher ids.
    """
    top_k = options[:, 4:5]
    coldness, top_p, gap = options.view(torch.float32)[:, 6:9].split(1, dim=1)
    ranked, order = (part.flip(1) for part in scores.sort(stable=True))
    kth = ranked.gather(1, (top_k.long() - 1) % scores.shape[1])
    excluded = ranked < kth
    probability = ((ranked - ranked[:, :1]) * coldness).masked_fill_(excluded, -math.inf).softmax(-1)
    excluded |= (probability.cumsum(-1) - probability >= top_p) & (top_p < 1)
    excluded |= ranked < ranked[:, :1] + gap
    return scores.scatter(1, order, ranked.masked_fill_(excluded, -math.inf))


def draw_reference(logits: Tensor, options: Tensor, tables: Tables) -> Tensor:
    """A token for each row of logits [rows, vocab] -> int32 [rows]."""
    at_once = max(_TWIN_LOGITS // logits.shape[1], 1)
    groups = zip(logits.split(at_once), options.split(at_once), strict=True)
    return torch.cat([_draw_rows(rows, their_options, tables) for rows, their_options in groups])


def _draw_rows(logits: Tensor, options: Tensor, tables: Tables) -> Tensor:
    scores = edited_scores(logits, options, tables)
    temperature, _, top_p, gap = options.view(torch.float32)[:, 5:9].unbind(1)
    truncating = (options[:, 4] > 0) | (top_p < 1) | (gap > -math.inf)
    if truncating.any():
        scores[truncating] = truncated_scores(scores[truncating], options[truncating])
    if temperature.any():
        keys = options[:, :2].long() & 0xFFFFFFFF
        token = torch.arange(logits.shape[1], device=logits.device)
        bits = _mix_reference(_mix_reference(token ^ keys[:, :1]) ^ keys[:, 1:])
        uniform = ((bits.float() + 0.5) * 2.0**-32).clamp(max=1 - 2.0**-24)
        # Scaling the noise, not the logits, cannot overflow at a tiny temperature, and is greedy at 0.
        scores -= temperature[:, None] * torch.log(-torch.log1p(-uniform))
    best, token = scores.max(-1)
    counted = best.isfinite() & (options[:, HISTORY_COLUMN] >= 0)
    tables.histories[options[counted, HISTORY_COLUMN], token[counted]] += 2
    return torch.where(best.isfinite(), token, FAILED).int()


def _mix_reference(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser (public domain), in place."""
    x.bitwise_xor_(x >> 16).mul_(0x85EBCA6B).bitwise_and_(0xFFFFFFFF)
    x.bitwise_xor_(x >> 13).mul_(0xC2B2AE35).bitwise_and_(0xFFFFFFFF)
    return x.bitwise_xor_(x >> 16)


def draw_triton(logits: Tensor, options: Tensor, tables: Tables) -> Tensor:
    rows, vocab = logits.shape
    groups = max(power_of_two(cdiv(vocab, GROUP.value)), _GROUPS_AT_ONCE)
    summaries = logits.new_empty(rows, 6, groups, dtype=torch.float32)  # the sixth is the second launch's scratch
    drawn = options.new_empty(rows)
    sources = logits.contiguous(), options, *tables, summaries
    blocks = cdiv(vocab, _GROUPS_AT_ONCE * GROUP.value)
    launch(_summarise_kernel, (blocks, rows), *sources, VOCAB=vocab, GROUPS=groups, AT_ONCE=_GROUPS_AT_ONCE)
    launch(_choose_kernel, (rows,), *sources, drawn, VOCAB=vocab, GROUPS=groups, FAILED=FAILED, num_warps=16)
    return drawn


draw = Kernel(draw_triton, draw_reference)


@triton.jit
def _summarise_kernel(
    logits_ptr: tl.tensor, options_ptr: tl.tensor, biases_ptr: tl.tensor, histories_ptr: tl.tensor,
    summaries_ptr: tl.tensor, VOCAB: tl.constexpr, GROUPS: tl.constexpr, AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """For each group: its top score, its mass against that, and its winner's noisy score, score and token."""
    let_next_start(OVERLAP)
    wait(OVERLAP)
    index = tl.program_id(1).to(tl.int64)
    source, noise, truncation = read_row(logits_ptr, options_ptr, biases_ptr, histories_ptr, index, VOCAB)
    top_k, coldness, top_p, _ = truncation
    group = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    score = scores_of(source, token, token < VOCAB)
    top = tl.max(score, 1)
    summary = summaries_ptr + index * 6 * GROUPS + group
    tl.store(summary, top)
    if top_k == 0:  # Top-k leaves so few groups that the second launch reads them again in any case.
        mass = tl.zeros_like(top)
        if top_p < 1:
            mass = tl.sum(tl.where(score > -float("inf"), tl.exp((score - top[:, None]) * coldness), 0.0), 1)
        tl.store(summary + GROUPS, mass)
        noisy = with_noise(score, token, noise)
        best = tl.max(noisy, 1)
        winner = tl.min(tl.where(noisy == best[:, None], token, 2**30), 1)
        tl.store(summary + 2 * GROUPS, best)
        tl.store(summary + 3 * GROUPS, tl.max(tl.where(token == winner[:, None], score, -float("inf")), 1))
        tl.store(summary + 4 * GROUPS, winner.to(tl.float32))


@triton.jit
def _choose_kernel(
    logits_ptr: tl.tensor, options_ptr: tl.tensor, biases_ptr: tl.tensor, histories_ptr: tl.tensor,
    summaries_ptr: tl.tensor, drawn_ptr: tl.tensor,
    VOCAB: tl.constexpr, GROUPS: tl.constexpr, FAILED: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP)
    index = tl.program_id(0).to(tl.int64)
    source, noise, truncation = read_row(logits_ptr, options_ptr, biases_ptr, histories_ptr, index, VOCAB)
    top_k, coldness, top_p, gap = truncation
    summary = summaries_ptr + index * 6 * GROUPS
    scratch = summary + 5 * GROUPS
    group = tl.arange(0, GROUPS)
    real = group * GROUP < VOCAB
    summed = group * GROUP < tl.where(top_k == 0, VOCAB, 0)
    tops = tl.load(summary + group, real, -float("inf"))
    masses = tl.load(summary + GROUPS + group, summed, 0.0)
    # Where there is no summary, the winner might be anything, and is not known to be kept.
    winners = (
        tl.load(summary + 2 * GROUPS + group, summed, float("inf")),
        tl.load(summary + 3 * GROUPS + group, summed, -float("inf")),
        tl.load(summary + 4 * GROUPS + group, summed, -1.0).to(tl.int32),
    )
    highest = tl.max(tops)
    token = tl.full((), FAILED, tl.int32)
    if tl.abs(highest) < float("inf"):
        # The tokens that are still in question rank above (floor, last).
        floor = highest + gap
        last = tl.full((), -1, tl.int32)
        total = tl.sum(masses * tl.exp((tops - highest) * coldness))
        if top_k > 0:
            kth = kth_score(source, tops, top_k, scratch, VOCAB)
            floor = tl.maximum(floor, kth)
            if top_p < 1:
                total = mass_above(source, tops, kth, last, highest, coldness, scratch, VOCAB, 32)
        searching = tl.full((), True, tl.int1)
        while searching:
            score, token = best_above(source, noise, tops, winners, floor, last, scratch, VOCAB)
            searching = top_p < 1
            if searching:
                above = mass_above(source, tops, score, token, highest, coldness, scratch, VOCAB, 128)
                searching = above >= top_p * total
                floor, last = score, token
        history_ptr, counts = source[3], source[4]
        if counts:
            tl.debug_barrier()
            tl.atomic_add(history_ptr + token, 2, sem="relaxed")
    tl.store(drawn_ptr + index, token)
