"""Paged attention against its twin."""

from dataclasses import replace
from itertools import accumulate

import pytest
import torch

from model_executor.core.batch import LayerCache, Sequences, SharedPrefix
from model_executor.core.cache_spec import PAGE_SIZE, pages_for
from model_executor.kernels import decode_attention
from model_executor.kernels.attention import paged_attention, store_and_attend
from model_executor.kernels.online_softmax import Scoring
from model_executor.kernels.rope import CacheWrite, HeadNorms, Rotation, rotate


def problem(on, spans, heads, kv_heads, head_dim, first_page=0, padding=None, **scoring):
    """Sequences of (new rows, length) in shuffled pages, with NaN in every slot that they do not own.

    With `padding`, so many further rows and two further sequences follow, and only the device knows the counts.
    """
    counts = [pages_for(length) for _, length in spans]
    pages = first_page + torch.randperm(sum(counts) + 1)
    shape = (2, (first_page + len(pages)) * PAGE_SIZE, kv_heads, head_dim)
    cache = torch.full(shape, torch.nan, dtype=on.dtype, device=on.device)
    page_starts = [0, *accumulate(counts)][:-1]
    for start, (rows, length) in zip(page_starts, spans, strict=True):
        position = torch.arange(max(length - rows + 1 - scoring.get("window", length), 0), length)
        slots = pages[start + position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE
        cache[:, slots] = on.randn(2, len(position), kv_heads, head_dim)
    starts = [0, *accumulate(rows for rows, _ in spans)]
    lengths, decodes = [length for _, length in spans], sum(rows == 1 for rows, _ in spans)
    counts = on.ints([decodes, len(spans)])
    if padding is not None:
        starts += [starts[-1] + padding] * 2
        lengths, page_starts, decodes = [*lengths, 0, 0], [*page_starts, 0, 0], None
    sequences = Sequences(on.ints(starts), on.ints(lengths), counts, on.ints([0]), decodes)
    q = on.randn(starts[-1], heads + 2 * kv_heads, head_dim)[:, :heads]
    return (
        q,
        LayerCache(tuple(cache), None, on.ints(page_starts), on.ints(pages)),
        sequences,
        Scoring(head_dim**-0.5, **scoring),
    )


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(10, 2, 128), (3, 3, 24)])
@pytest.mark.parametrize(
    "spans",
    [
        [(1, 300)],
        [(1, 1), (1, 16), (1, 17), (1, 64), (1, 65), (1, 2), (1, 130)],
        [(70, 70)],
        [(1, 33), (2, 2), (45, 200), (64, 128), (3, 66)],
    ],
)
def test_paged_attention(on, spans, heads, kv_heads, head_dim):
    arguments = problem(on, spans, heads, kv_heads, head_dim)
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.slow
def test_heads_of_256(on):
    arguments = problem(on, [(1, 70), (20, 90)], 8, 1, 256)
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.slow
@pytest.mark.parametrize("head_dim", [512, 320])
def test_programs_share_the_columns_of_wide_heads(on, head_dim):
    arguments = problem(on, [(1, 70), (9, 50)], 8, 2, head_dim)
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))
    q, cache, sequences, scoring = problem(on, [(1, 70), (1, 3)], 8, 2, head_dim)
    sharing = replace(sequences, shared=SharedPrefix(on.ints([64, 0]), on.ints([0])))
    expected = paged_attention.reference(q, cache, sequences, scoring)
    on.assert_close(paged_attention.triton(q, cache, sharing, scoring), expected)


@pytest.mark.parametrize("options", [{}, {"window": 20}], ids=str)
def test_rows_that_see_later_ones(on, options):
    """The first run ends a prompt and the second begins one, so their counts run into each other."""
    q, cache, sequences, scoring = problem(on, [(1, 30), (9, 40), (90, 100)], 2, 1, 16, **options)
    ahead = on.ints([0] * 5 + [*range(8, -1, -1)] + [0] * 6 + [*range(74, -1, -1)] + [0] * 5)
    arguments = q, cache, sequences, scoring._replace(ahead=ahead)
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.parametrize("splits", [1, 3, 8, 9, 64])
def test_decoding_in_any_number_of_splits(on, splits, monkeypatch):
    card = replace(decode_attention.card_of(torch.device(on.device)), processors=splits)
    monkeypatch.setattr(decode_attention, "card_of", lambda _: card)
    arguments = problem(on, [(1, 700), (1, 3), (1, 129)], 2, 1, 80)
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.parametrize("length", [70, 8100])
def test_one_sequence_of_few_small_heads_is_split_furthest(on, length, monkeypatch):
    card = replace(decode_attention.card_of(torch.device(on.device)), processors=132)
    monkeypatch.setattr(decode_attention, "card_of", lambda _: card)
    assert decode_attention.key_splits(card, 1, 2, 64) == 128
    arguments = problem(on, [(1, length)], 4, 2, 64)
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.parametrize("processors", [1, 16])
@pytest.mark.parametrize("scoring", [{}, {"window": 128}], ids=str)
def test_small_heads_take_longer_steps_on_hopper(on, processors, scoring, monkeypatch):
    card = replace(decode_attention.card_of(torch.device(on.device)), processors=processors, warp_groups=True)
    monkeypatch.setattr(decode_attention, "card_of", lambda _: card)
    arguments = problem(on, [(1, 1), (1, 128), (1, 129), (1, 700)], 7, 1, 64, **scoring)
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.parametrize("window", [1, 7, 100])
def test_sliding_window(on, window):
    arguments = problem(on, [(1, 5), (1, 260), (150, 150), (40, 230)], 2, 1, 16, window=window)
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.parametrize("options", [("soft_cap",), ("sinks",), ("soft_cap", "sinks", "window")], ids=" ".join)
def test_soft_caps_and_sinks(on, options):
    values = {"soft_cap": 0.7, "sinks": on.randn(4, scale=3), "window": 40}
    spans = [(1, 3), (1, 150), (35, 35), (9, 100)]
    arguments = problem(on, spans, 4, 2, 16, **{name: values[name] for name in options})
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.parametrize(
    ("spans", "padding"),
    [([(1, 200)], 0), ([(1, 70), (1, 3), (9, 40), (2, 2)], 5), ([(1, 20)] * 7, 3), ([(30, 50)], 2), ([], 4)],
)
def test_only_the_device_knows_the_sequences(on, spans, padding):
    arguments = problem(on, spans, 4, 2, 64, padding=padding)
    rows = sum(rows for rows, _ in spans)
    on.assert_close(paged_attention.triton(*arguments)[:rows], paged_attention.reference(*arguments)[:rows])
    assert arguments[2].ticket.item() == 0


@pytest.mark.parametrize(
    ("head_dim", "pairs", "interleaved", "normed", "scoring"),
    [
        (64, 32, False, True, {}),
        (24, 4, True, False, {"window": 40}),
        (16, 0, False, True, {}),
        (32, 16, True, False, {}),
    ],
)
def test_decoding_rotates_and_stores_its_own_rows(on, head_dim, pairs, interleaved, normed, scoring):
    lengths = [1, 64, 65, 200] if head_dim < 64 else [130]
    _, cache, sequences, scoring = problem(on, [(1, length) for length in lengths], 6, 2, head_dim, **scoring)
    last = sequences.lengths - 1
    slots = cache.pages[cache.page_starts + last // PAGE_SIZE] * PAGE_SIZE + last % PAGE_SIZE
    cache = cache._replace(slots=slots)
    qkv, angles = on.randn(len(lengths), 10, head_dim), on.randn(len(lengths), pairs, dtype=torch.float32)
    rotation = Rotation(angles.cos(), angles.sin(), interleaved) if pairs else None
    norms = HeadNorms(on.randn(head_dim), on.randn(head_dim), 1e-6, offset=1.0) if normed else None
    twin, rotated = cache._replace(tensors=tuple(each.clone() for each in cache.tensors)), qkv.clone()
    rotate.reference(rotated, 6, rotation, norms, CacheWrite(*twin.tensors, slots))
    expected = paged_attention.reference(rotated[:, :6], twin, sequences, scoring)

    given = qkv.clone()
    on.assert_close(store_and_attend.triton(given, 6, rotation, norms, cache, sequences, scoring), expected)
    assert torch.equal(given, qkv)  # so no kernel ran before attention's
    for ours, theirs in zip(cache.tensors, twin.tensors, strict=True):
        on.assert_close(ours.nan_to_num(7), theirs.nan_to_num(7))


@pytest.mark.parametrize(("rows", "all_heads"), [(1, 10), (1, 8), (3, 10), (3, 8)])
def test_normalised_values_which_may_be_made_from_the_keys(on, rows, all_heads):
    _, cache, sequences, scoring = problem(on, [(rows, 20)], 6, 2, 24)
    position = torch.arange(20 - rows, 20, device=on.device)
    cache = cache._replace(slots=(cache.pages[position // PAGE_SIZE] * PAGE_SIZE + position % PAGE_SIZE).int())
    qkv, angles = on.randn(rows, all_heads, 24, scale=3), on.randn(rows, 12, dtype=torch.float32)
    arguments = 6, Rotation(angles.cos(), angles.sin(), True), HeadNorms(on.randn(24), on.randn(24), 1e-6, values=True)
    twin, rotated = cache._replace(tensors=tuple(each.clone() for each in cache.tensors)), qkv.clone()
    rotate.reference(rotated, *arguments, CacheWrite(*twin.tensors, cache.slots))
    if all_heads == 10:
        in_place = [qkv.clone(), qkv.clone()]
        rotate.triton(in_place[0], *arguments)
        rotate.reference(in_place[1], *arguments)
        on.assert_close(*in_place)
    if rows == 1:
        out = store_and_attend.triton(qkv, *arguments, cache, sequences, scoring)
        on.assert_close(out, paged_attention.reference(rotated[:, :6], twin, sequences, scoring))
    else:
        rotate.triton(qkv, *arguments, CacheWrite(*cache.tensors, cache.slots))
    for ours, theirs in zip(cache.tensors, twin.tensors, strict=True):
        on.assert_close(ours.nan_to_num(7), theirs.nan_to_num(7))


@pytest.mark.parametrize("options", [(), ("soft_cap", "sinks"), ("window",)], ids=" ".join)
def test_a_shared_prefix_is_read_from_one_sequence(on, options):
    values = {"soft_cap": 0.7, "sinks": on.randn(6, scale=3), "window": 400}
    spans = [(1, 150), (1, 129), (1, 3), (1, 300), (1, 140)]
    q, cache, sequences, scoring = problem(on, spans, 6, 2, 16, **{name: values[name] for name in options})
    holder, *others = (int(cache.page_starts[row]) for row in (1, 3, 4))
    own_pages = cache.pages.clone()
    for start in others:
        cache.pages[start : start + 8] = cache.pages[holder : holder + 8]
    expected = paged_attention.reference(q, cache, sequences, scoring)
    if "window" not in options:  # The others' own tables then lead to other keys, which must not be read.
        cache = cache._replace(pages=own_pages)
    shared = SharedPrefix(on.ints([0, 128, 0, 128, 128]), on.ints([1]))
    on.assert_close(paged_attention.triton(q, cache, replace(sequences, shared=shared), scoring), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
def test_long_sequences_in_a_cache_past_32_bit_offsets(on):
    spans = [(1, 20_000)] + [(1, 100 + index) for index in range(150)] + [(1500, 9000), (700, 700)]
    arguments = problem(on, spans, 20, 4, 128, first_page=2**31 // (PAGE_SIZE * 4 * 128))
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("count", [1, 48])
@pytest.mark.parametrize(
    ("group", "head_dim"), [(2, 128), (12, 128), (32, 128), (64, 128), (7, 64), (16, 64), (16, 256)]
)
def test_many_heads_decode_over_many_blocks_of_keys(on, group, head_dim, count):
    """Their tiles take other instructions, with and without storing the new key."""
    heads, kv_heads = 8 * group, 8
    spans = [(1, 9000 // count + 700 + index) for index in range(count)]
    _, cache, sequences, scoring = problem(on, spans, heads, kv_heads, head_dim)
    last = sequences.lengths - 1
    cache = cache._replace(slots=cache.pages[cache.page_starts + last // PAGE_SIZE] * PAGE_SIZE + last % PAGE_SIZE)
    qkv = on.randn(count, heads + 2 * kv_heads, head_dim)
    stored = store_and_attend.triton(qkv, heads, None, None, cache, sequences, scoring)
    expected = paged_attention.reference(qkv[:, :heads], cache, sequences, scoring)
    on.assert_close(stored, expected)
    on.assert_close(paged_attention.triton(qkv[:, :heads], cache, sequences, scoring), expected)
