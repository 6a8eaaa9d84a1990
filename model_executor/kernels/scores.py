"""How the sampling kernels read a row's scores, and search them without sorting.

Tokens rank by score, and then by id. A search lists the groups whose top score lets them matter, and reads only those.
"""

from __future__ import annotations

from model_executor.kernels.backend import constant, quick_log, tl, triton

GROUP = constant(128)  # tokens


@triton.jit
def read_row(
    logits_ptr: tl.tensor, options_ptr: tl.tensor, biases_ptr: tl.tensor, histories_ptr: tl.tensor,
    index: tl.tensor, VOCAB: tl.constexpr,
) -> tuple[tl.tuple, tl.tuple, tl.tuple]:  # fmt: skip
    """A row's options, as `scores_of` takes them, as `with_noise` does, and (top_k, 1 / temperature, top_p, gap)."""
    whole = options_ptr + index * 13
    real = whole.to(tl.pointer_type(tl.float32))
    bias_slot, history_slot = tl.load(whole + 2).to(tl.int64), tl.load(whole + 3).to(tl.int64)
    source = (
        logits_ptr + index * VOCAB,
        biases_ptr + bias_slot * VOCAB, bias_slot >= 0,
        histories_ptr + history_slot * VOCAB, history_slot >= 0,
        tl.load(real + 9), tl.load(real + 10), tl.load(real + 11), tl.load(real + 12),
    )  # fmt: skip
    noise = tl.load(whole), tl.load(whole + 1), tl.load(real + 5)
    return source, noise, (tl.load(whole + 4), tl.load(real + 6), tl.load(real + 7), tl.load(real + 8))


@triton.jit
def scores_of(source: tl.tuple, token: tl.tensor, live: tl.tensor) -> tl.tensor:
    """After biases and penalties, with infinity for NaN. Each fma is spelt out, so all readers get the same bits."""
    logits_ptr, bias_ptr, biased, history_ptr, penalised, repetition, inverse, frequency, presence = source
    score = tl.load(logits_ptr + token, live, -float("inf")).to(tl.float32)
    if biased:
        score += tl.load(bias_ptr + token, live, 0.0)
    if penalised:
        history = tl.load(history_ptr + token, live, 0)
        factor = tl.where(history == 0, 1.0, tl.where(score > 0, inverse, repetition))
        cost = tl.fma((history >> 1).to(tl.float32), frequency, tl.where(history > 1, presence, 0.0))
        score = tl.fma(score, factor, -cost)
    return tl.where(score == score, score, float("inf"))


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def with_noise(score: tl.tensor, token: tl.tensor, noise: tl.tuple) -> tl.tensor:
    low_key, high_key, temperature = noise
    if temperature > 0:
        bits = _mix((token ^ low_key).to(tl.uint32, bitcast=True))
        bits = _mix(bits ^ high_key.to(tl.uint32, bitcast=True))
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # -log(1 - u) by its series where the winners come from. There, 1 - u would round, and `quick_log` is coarse.
        series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4 + uniform * (1 / 5)))))
        exponential = tl.where(uniform < 1 / 16, series, -quick_log(1 - uniform))
        score = tl.fma(-temperature, quick_log(exponential), score)
    return score


@triton.jit
def _ranks_above(score: tl.tensor, token: tl.tensor, floor: tl.tensor, last: tl.tensor) -> tl.tensor:
    return (score > floor) | ((score == floor) & (token > last))


@triton.jit
def _list_groups(chosen: tl.tensor, scratch_ptr: tl.tensor, VOCAB: tl.constexpr) -> tl.tensor:
    """Write the chosen groups' numbers to the scratch space, and return how many there are."""
    group = tl.arange(0, chosen.shape[0])
    chosen &= group * GROUP < VOCAB
    count = tl.sum(chosen.to(tl.int32))
    if count > 0:
        tl.debug_barrier()
        tl.store(scratch_ptr + tl.cumsum(chosen.to(tl.int32), 0) - 1, group.to(tl.float32), chosen)
        tl.debug_barrier()
    return count


@triton.jit
def _listed_scores(
    source: tl.tuple, scratch_ptr: tl.tensor, first: tl.tensor, count: tl.tensor, VOCAB: tl.constexpr, N: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scores and tokens [N, GROUP] of the listed groups from `first` on."""
    place = first + tl.arange(0, N)
    group = tl.load(scratch_ptr + place, place < count, 0.0).to(tl.int32)
    token = group[:, None] * GROUP + tl.arange(0, GROUP)[None, :]
    return scores_of(source, token, (place < count)[:, None] & (token < VOCAB)), token


@triton.jit
def _ordered(bits: tl.tensor) -> tl.tensor:
    """A float's bits as an integer that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def kth_score(
    source: tl.tuple, tops: tl.tensor, k: tl.tensor, scratch_ptr: tl.tensor, VOCAB: tl.constexpr
) -> tl.tensor:
    """The k-th highest score, by bisection. It is no less than the k-th highest of the groups' tops."""
    top_keys = _ordered(tops.to(tl.int32, bitcast=True))
    low = tl.where(tl.sum((top_keys >= 0).to(tl.int32)) >= k, 0, -(2**31)).to(tl.int32)
    for bit in range(15):
        trial = low + (2**30 >> bit)
        low = tl.where(tl.sum((top_keys >= trial).to(tl.int32)) >= k, trial, low)
    low = tl.maximum(low, -0x7F800001)  # minus infinity
    high = tl.max(top_keys)
    count = _list_groups(top_keys >= low, scratch_ptr, VOCAB)
    while low < high:
        middle = (low | high) - ((low ^ high) >> 1)  # rounded up, and without overflow
        reached, least_above, most_below = tl.zeros((), tl.int32), high, low
        for first in range(0, count, 32):
            score, _ = _listed_scores(source, scratch_ptr, first, count, VOCAB, 32)
            key = _ordered(score.to(tl.int32, bitcast=True))
            reached += tl.sum((key >= middle).to(tl.int32))
            least_above = tl.minimum(least_above, tl.min(tl.where(key >= middle, key, high)))
            most_below = tl.maximum(most_below, tl.max(tl.where(key < middle, key, low)))
        # Each bound moves to a score that exists, so the steps depend on how many there are, not on their bits.
        low, high = tl.where(reached >= k, least_above, low), tl.where(reached >= k, high, most_below)
        high = tl.where(reached == k, low, high)
    return _ordered(low).to(tl.float32, bitcast=True)


@triton.jit
def mass_above(
    source: tl.tuple, tops: tl.tensor, floor: tl.tensor, last: tl.tensor, highest: tl.tensor, coldness: tl.tensor,
    scratch_ptr: tl.tensor, VOCAB: tl.constexpr, N: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The probability of the tokens that rank above (floor, last), as a multiple of the best token's."""
    count = _list_groups(tops >= floor, scratch_ptr, VOCAB)
    mass = tl.zeros((N, GROUP), tl.float32)
    for first in range(0, count, N):
        score, token = _listed_scores(source, scratch_ptr, first, count, VOCAB, N)
        mass += tl.where(_ranks_above(score, token, floor, last), tl.exp((score - highest) * coldness), 0.0)
    return tl.sum(mass)


@triton.jit
def _best(noisy: tl.tensor, score: tl.tensor, token: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    best = tl.max(noisy)
    winner = tl.min(tl.where(noisy == best, token, 2**30))
    return best, tl.max(tl.where(token == winner, score, -float("inf"))), winner


@triton.jit
def best_above(
    source: tl.tuple, noise: tl.tuple, tops: tl.tensor, winners: tl.tuple, floor: tl.tensor, last: tl.tensor,
    scratch_ptr: tl.tensor, VOCAB: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """The score and id of the token that wins among those that rank above (floor, last)."""
    noisy, score, token = winners
    stands = _ranks_above(score, token, floor, last)
    best, best_score, best_token = _best(tl.where(stands, noisy, -float("inf")), score, token)
    # A group whose winner is out may hold a runner-up that is better still.
    count = _list_groups(~stands & (tops >= floor) & (noisy >= best), scratch_ptr, VOCAB)
    for first in range(0, count, 32):
        scores, tokens = _listed_scores(source, scratch_ptr, first, count, VOCAB, 32)
        kept = tl.where(_ranks_above(scores, tokens, floor, last), with_noise(scores, tokens, noise), -float("inf"))
        other, other_score, other_token = _best(kept, scores, tokens)
        best_score = tl.where(other > best, other_score, best_score)
        best_token = tl.where(other > best, other_token, best_token)
        best = tl.maximum(best, other)
    return best_score, best_token
