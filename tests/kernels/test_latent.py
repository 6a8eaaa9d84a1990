"""Latent attention's kernels against their twins."""

from dataclasses import replace

import pytest
import torch

from model_executor.core.batch import LayerCache, SharedPrefix
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.kernels.latent import absorbed, expanded, latent_attention
from model_executor.kernels.latent.operands import Expansion
from model_executor.kernels.latent.store import LatentNorms, store_latents
from model_executor.kernels.rope import Rotation
from tests.kernels.test_attention import problem

SMALL = {"heads": 6, "rank": 40, "key_dim": 12, "rotary": 12, "value_dim": 20}
GLM = {"heads": 20, "rank": 512, "key_dim": 192, "rotary": 64, "value_dim": 256}
DEEPSEEK = {"heads": 128, "rank": 512, "key_dim": 128, "rotary": 64, "value_dim": 128}


def rotation_of(on, tokens, rotary, interleaved=True):
    angles = on.randn(tokens, rotary // 2, scale=3, dtype=torch.float32)
    return Rotation(angles.cos(), angles.sin(), interleaved)


def latent_problem(on, spans, heads, rank, key_dim, rotary, value_dim, padding=None):
    """As in a graph, the host does not know the lengths."""
    rows, cache, sequences, _ = problem(on, spans, 1, 1, rank + rotary, padding=padding)
    q = on.randn(len(rows), heads, key_dim + rotary)
    expansion = Expansion(on.randn(heads, key_dim + value_dim, rank, scale=rank**-0.5), key_dim)
    cache = cache._replace(tensors=(cache.tensors[0][:, 0],))
    return q, rotation_of(on, len(q), rotary), expansion, cache, sequences, (key_dim + rotary) ** -0.5


def compare(on, q, rotation, expansion, cache, sequences, scale):
    """Returns the plan by which prompts were expanded, or None."""
    rows, memo = int(sequences.starts[sequences.counts[1]]), {}
    expected = latent_attention.reference(q, rotation, expansion, cache, sequences, scale, {})[:rows]
    actual = latent_attention.triton(q.clone(), rotation, expansion, cache, sequences, scale, memo)[:rows]
    # The twin stays in float32 where the kernels round three times, and each row has its own size.
    error = (actual - expected).float().norm(dim=-1) / expected.float().norm(dim=-1)
    assert error.max() < on.tolerance
    [plan] = memo.values()
    return plan


def with_host_lengths(arguments):
    q, rotation, expansion, cache, sequences, scale = arguments
    return q, rotation, expansion, cache, replace(sequences, host_lengths=sequences.lengths.tolist()), scale


def share_a_prefix(on, arguments, lengths):
    """The first sequence's pages become those of the others that have a length."""
    q, rotation, expansion, cache, sequences, scale = arguments
    for start, length in zip(cache.page_starts.tolist(), lengths, strict=True):
        cache.pages[start : start + length // PAGE_SIZE] = cache.pages[: length // PAGE_SIZE].clone()
    sharing = replace(sequences, shared=SharedPrefix(on.ints(lengths), on.ints([0])))
    return q, rotation, expansion, cache, sharing, scale


@pytest.fixture
def processors(on, monkeypatch):
    card = absorbed.card_of(torch.device(on.device))
    return lambda count: monkeypatch.setattr(absorbed, "card_of", lambda _: replace(card, processors=count))


@pytest.fixture
def lean(on):
    """Each dtype is compiled anew, and a GPU has bfloat16 to show what float16 would."""
    if (on.device, on.dtype) == ("cuda", torch.float16):
        pytest.skip("bfloat16 takes the same path")


pytestmark = pytest.mark.usefixtures("lean")


@pytest.mark.parametrize(("query_rank", "interleaved", "normalized"), [(24, True, True), (0, False, False)])
def test_storing(on, query_rank, interleaved, normalized):
    x, slots = on.randn(3, query_rank + 40 + 12), on.ints([5, 0, 2])
    norms = LatentNorms(on.randn(query_rank), on.randn(40), 0.1) if normalized else LatentNorms()
    rotation, rows = rotation_of(on, 3, 12, interleaved), on.randn(7, 52)
    ours, twins = rows.clone(), rows.clone()
    query = store_latents.triton(x, norms, rotation, LayerCache((ours,), slots))
    on.assert_close(query, store_latents.reference(x, norms, rotation, LayerCache((twins,), slots)))
    on.assert_close(ours, twins)


@pytest.mark.parametrize("count", [1, 9, pytest.param(60, marks=pytest.mark.slow)])
def test_decoding_in_any_number_of_splits(on, processors, count):
    processors(count)
    compare(on, *latent_problem(on, [(1, 1), (1, 64), (1, 200)], **SMALL))


@pytest.mark.parametrize("count", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_a_graphs_mixed_step(on, processors, count):
    """The second prompt's first rows see nothing of its last split."""
    processors(count)
    compare(on, *latent_problem(on, [(1, 70), (2, 2), (13, 70)], **SMALL, padding=3))


def test_a_step_with_drafts(on, processors):
    processors(8)
    *operands, sequences, scale = with_host_lengths(latent_problem(on, [(3, 3), (3, 65)], **SMALL))
    assert compare(on, *operands, replace(sequences, width=3), scale) is None


def test_a_shared_prefix(on, processors):
    processors(6)
    compare(on, *share_a_prefix(on, latent_problem(on, [(1, 129), (1, 30), (1, 200)], **SMALL), [128, 0, 128]))


@pytest.mark.parametrize(("room", "heads"), [pytest.param(1000, 6, marks=pytest.mark.slow), (0, 3)])
def test_prompts_are_expanded_within_their_room(on, monkeypatch, room, heads):
    monkeypatch.setattr(expanded, "_ROOM", room)
    spans = [(1, 20), (2, 3), (3, 3), (2, 2), (40, 50)] if room else [(2, 2), (3, 3), (2, 2)]
    assert compare(on, *with_host_lengths(latent_problem(on, spans, **SMALL))).heads == heads


def test_a_prefix_that_prompts_share_is_expanded_once(on):
    spans = [(1, 20), (12, 12), (40, 104), (40, 110), (40, 106)]
    *operands, cache, sequences, scale = with_host_lengths(latent_problem(on, spans, **SMALL))
    holder, *others = cache.page_starts.tolist()[2:]
    for start in others:
        cache.pages[start : start + 4] = cache.pages[holder : holder + 4].clone()
    plan = compare(on, *operands, cache, replace(sequences, host_shared=[0, 64, 64, 64]), scale)
    assert len(plan.sources) == 1 + 7 + 3 + 3


@pytest.mark.slow
def test_a_few_rows_after_many_are_not_expanded(on):
    assert compare(on, *with_host_lengths(latent_problem(on, [(1, 20), (3, 150)], **SMALL))) is None


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [GLM, DEEPSEEK], ids=["glm", "deepseek"])
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
def test_the_full_sizes(on, sizes):
    compare(on, *latent_problem(on, [(1, 9000)], **sizes))
    decodes = [(1, 1100 + 7 * index) for index in range(40)]
    compare(on, *latent_problem(on, decodes, **sizes))
    compare(on, *share_a_prefix(on, latent_problem(on, decodes, **sizes), [1024] * 39 + [0]))
    compare(on, *latent_problem(on, [(1, 3000), (2, 2), (100, 700)], **sizes, padding=25))
    assert compare(on, *with_host_lengths(latent_problem(on, [(1, 90), (300, 300), (900, 2000)], **sizes)))
