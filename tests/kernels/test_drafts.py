"""The kernels of a step with drafts against their twins."""

from dataclasses import replace

import pytest
import torch

from model_executor.kernels import decode_attention
from model_executor.kernels.attention import paged_attention
from model_executor.kernels.delta_net import DeltaStates, DeltaWeights, keep_rows, try_rows
from model_executor.kernels.ngrams import continue_ngrams
from tests.kernels.test_attention import problem


@pytest.mark.slow
@pytest.mark.parametrize(("width", "heads", "head_dim", "scoring"), [(3, 2, 24, {"window": 2}), (16, 10, 128, {})])
def test_attention_takes_a_few_rows_as_it_takes_one(on, width, heads, head_dim, scoring, monkeypatch):
    """Drafts lie on both sides of the edge of a tile, and of a part."""
    card = replace(decode_attention.card_of(torch.device(on.device)), processors=8)
    monkeypatch.setattr(decode_attention, "card_of", lambda _: card)
    spans = [(width, length) for length in (width, 65, 130, 127 + width)]
    q, cache, sequences, scoring = problem(on, spans, heads, 2, head_dim, **scoring)
    arguments = q, cache, replace(sequences, width=width), scoring._replace(sinks=on.randn(heads))
    on.assert_close(paged_attention.triton(*arguments), paged_attention.reference(*arguments))


@pytest.mark.slow
def test_the_delta_net_keeps_only_accepted_rows(on):
    def floats(*shape):
        return on.randn(*shape, dtype=torch.float32)

    weights = DeltaWeights(on.randn(4, 2, 60, scale=0.5), floats(6) - 2, floats(6), floats(12), 1e-6)
    qkvz, ba, slots = on.randn(15, 2, 96), on.randn(15, 2, 6), on.ints([3, 1, 2])
    before = on.randn(4, 3, 2, 60), floats(4, 2, 3, 12, 12)
    results = []
    for kind in ("triton", "reference"):
        states = DeltaStates(before[0].clone(), slots, before[1].clone(), slots)
        aside = qkvz.new_empty(qkvz.shape), ba.new_empty(ba.shape)
        out = getattr(try_rows, kind)(qkvz, ba, weights, states, aside)
        assert states.inputs.equal(before[0]) and states.memories.equal(before[1])
        getattr(keep_rows, kind)(*aside, weights, states, on.ints([0, 4, 1]))
        results.append((out, states.inputs, states.memories))
    for ours, twins in zip(*results, strict=True):
        on.assert_close(ours, twins)


def test_ngrams_go_on_from_the_longest_match(device):
    pytest.importorskip("triton")
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    cases = [
        ([7], [-1, -1, -1]),
        ([1, 2, 3], [-1, -1, -1]),
        ([5, 5], [5, 5, 5]),
        ([9, 1, 2, 1], [2, 1, 2]),
        ([1, 2, 7, 8, 9, 3, 2, 4, 1, 2], [7, 8, 9]),
        ([2, 6, 2, 7, 8, 9, 2], [7, 8, 9]),
        ([*range(2100), 2044, 2045, 2046], [2047, 2048, 2049]),
    ]
    ints = lambda values: torch.tensor(values, dtype=torch.int32, device=device)  # noqa: E731
    for kernel in (continue_ngrams.triton, continue_ngrams.reference):
        histories = ints([[1] * 2110] * (len(cases) + 1))
        for row, (tokens, _) in enumerate(cases, 1):
            histories[row, : len(tokens) - 1] = ints(tokens[:-1])
        last, lengths = ints([tokens[-1] for tokens, _ in cases]), ints([len(tokens) for tokens, _ in cases])
        drafts = kernel(histories, ints([*range(1, len(cases) + 1)]), last, lengths, 3)
        assert drafts.tolist() == [expected for _, expected in cases]
        for row, (tokens, expected) in enumerate(cases, 1):
            assert histories[row, : len(tokens) + 4].tolist() == [*tokens, *expected, 1]
