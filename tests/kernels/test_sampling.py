"""The sampling kernels against their twin, and the twin's kept set against transformers'."""

import math
import random

import numpy as np
import pytest
import torch
import transformers as hf

from model_executor.kernels.backend import tl, triton
from model_executor.kernels.sampling import FAILED, NO_SLOT, RowOptions, Tables, draw, row_start, truncated_scores
from model_executor.kernels.scores import with_noise


def packed(options, device, seed=0, slots=None):
    keys = random.Random(seed)
    slots = slots or [(NO_SLOT, NO_SLOT)] * len(options)
    rows = [row_start(keys.getrandbits(64), *pair) + each.packed() for each, pair in zip(options, slots, strict=True)]
    return torch.from_numpy(np.frombuffer(bytearray().join(rows), np.int32).reshape(len(rows), -1)).to(device)


def no_tables(vocab, device):
    return Tables(torch.zeros(1, vocab, device=device), torch.zeros(1, vocab, dtype=torch.int32, device=device))


@triton.jit
def noise_kernel(out_ptr, low_key, high_key, block: tl.constexpr):
    token = tl.program_id(0) * block + tl.arange(0, block)
    tl.store(out_ptr + token, with_noise(tl.zeros((block,), tl.float32), token, (low_key, high_key, 1.0)))


def murmur(x):
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def test_the_noise_is_gumbels_in_float64(on):
    tokens, low_key, high_key = 2**14 if on.device == "cpu" else 2**24, 123_456_789, 987_654_321
    noise = torch.empty(tokens, device=on.device)
    noise_kernel[(tokens // 2048,)](noise, low_key, high_key, block=2048)
    bits = murmur(murmur(np.arange(tokens, dtype=np.uint32) ^ low_key) ^ high_key)
    uniform = np.minimum((bits.astype(np.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24).astype(np.float64)
    np.testing.assert_allclose(noise.cpu().numpy(), -np.log(-np.log1p(-uniform)), rtol=0, atol=1e-5)


def test_rows_without_a_token_fail_alone(on):
    logits = on.randn(8, 5003)
    logits[0, 4000], logits[1, 7], logits[2] = math.nan, math.inf, -math.inf
    logits[3, :5002] = -math.inf
    logits[4, [30, 31, 4000]] = 50
    for limits in ({}, {"top_k": 5}, {"top_p": 0.5}):
        options = [RowOptions(**limits)] * 4 + [RowOptions(temperature=0), RowOptions(temperature=1e-38, **limits)]
        arguments = logits, packed([*options, *[RowOptions(**limits)] * 2], on.device), no_tables(5003, on.device)
        drawn = draw.triton(*arguments).tolist()
        assert drawn == draw.reference(*arguments).tolist()
        assert drawn[:6] == [FAILED, FAILED, FAILED, 5002, 30, logits[5].argmax().item()]


@pytest.mark.parametrize("spread", [0.5, 4])
def test_every_option_draws_the_twins_token(on, spread):
    """Logits are rounded, so that many tie at each threshold."""
    rows, vocab = (12, 2500) if on.device == "cpu" else (400, 151_936)
    pick = random.Random(1).choice
    logits = (on.randn(rows, vocab, scale=spread) * 16).round() / 16 - 3
    options = [
        RowOptions(
            top_k=pick([0, 0, 0, 1, 7, 20, 300, vocab - 1]),
            temperature=pick([0.3, 1, 2]),
            top_p=pick([1, 0.9, 0.5, 0.05, 1e-9]),
            min_p=pick([0, 0, 0.01, 0.5]),
            repetition=pick([1, 1.3, 0.7]),
            frequency=pick([0, 0.3]),
            presence=pick([0, -1]),
        )
        for _ in range(rows)
    ]
    slots = [(pick([NO_SLOT, row]), pick([NO_SLOT, row])) for row in range(rows)]
    biases = on.randn(rows, vocab, dtype=torch.float32).round()
    biases[biases < -1] = -math.inf
    histories = torch.randint(-8, 6, (rows, vocab), dtype=torch.int32, device=on.device).clamp(min=0)
    ours, twins = Tables(biases, histories.clone()), Tables(biases, histories.clone())
    given = packed(options, on.device, slots=slots)
    drawn = draw.triton(logits, given, ours)
    assert drawn.tolist() == draw.reference(logits, given, twins).tolist()
    assert ours.histories.equal(twins.histories)
    assert (ours.histories - histories).sum(1).tolist() == [2 * (history >= 0) for _, history in slots]


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({"top_k": 20}, lambda: [hf.TopKLogitsWarper(20)]),
        ({"top_p": 0.8}, lambda: [hf.TopPLogitsWarper(0.8)]),
        ({"min_p": 0.2}, lambda: [hf.MinPLogitsWarper(0.2)]),
        ({"top_k": 20, "top_p": 0.8}, lambda: [hf.TopKLogitsWarper(20), hf.TopPLogitsWarper(0.8)]),
    ],
)
def test_the_kept_set_is_transformers_where_logits_tie(options, warpers):
    logits = (torch.randn(200, 4000, generator=torch.Generator().manual_seed(0)) * 3).bfloat16().float()
    assert (logits.topk(21).values.diff()[:, -1] == 0).sum() > 20
    kept = truncated_scores(logits, packed([RowOptions(**options)] * 200, "cpu")).isfinite()
    theirs = hf.LogitsProcessorList(warpers())(None, logits)
    if "top_p" in options:  # It cuts through a tie, where the order of transformers' sort is left open.
        assert logits.where(kept, -math.inf).sort().values.equal(theirs.sort().values)
    else:
        assert kept.equal(theirs.isfinite())


@pytest.mark.parametrize("options", [{}, {"top_k": 12, "top_p": 0.9}])
def test_draws_follow_the_softmax(device, options):
    torch.manual_seed(0)
    logits, draws = torch.randn(40, device=device), 50_000
    given = packed([RowOptions(temperature=0.8, **options)] * draws, device)
    drawn = draw(logits.expand(draws, -1), given, no_tables(40, device))
    warpers = [hf.TopKLogitsWarper(options.get("top_k", 40)), hf.TopPLogitsWarper(options.get("top_p", 1))]
    expected = hf.LogitsProcessorList(warpers)(None, logits[None] / 0.8)[0].softmax(0) * draws
    counts, kept = drawn.bincount(minlength=40), expected > 0
    assert counts[~kept].sum() == 0
    assert ((counts - expected).square() / expected)[kept].sum() < 72  # the 99.9th percentile at 39 degrees of freedom
