"""The variants of `batch_invariant`: each is right, and gives a row the same bits in any company."""

from dataclasses import replace

import pytest
import torch

from model_executor.kernels.activation import SILU
from model_executor.kernels.attention import paged_attention
from model_executor.kernels.bank import Bank
from model_executor.kernels.experts import fused_experts
from model_executor.kernels.invariant import VARIANTS
from model_executor.kernels.linear import linear
from model_executor.kernels.logprobs import ranked_logprobs
from model_executor.kernels.routing import Gate, Rule, route
from tests.kernels.test_attention import problem
from tests.support.invariance import sum_as_tensor_cores_do

# A GPU takes ERNIE-4.5-VL-28B's sizes.
pytestmark = pytest.mark.parametrize(
    "on", ["cpu-float16", pytest.param("cuda-bfloat16", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture(autouse=True)
def real(on, monkeypatch):
    if on.device == "cpu":
        sum_as_tensor_cores_do(monkeypatch)
    return on.device == "cuda"


def assert_same_in_parts(run, whole, counts):
    """`run` takes a slice of the rows that gave `whole`."""
    differing = {}
    for count in counts:
        rows = slice(3, 3 + count)
        if wrong := int((run(rows) != whole[rows]).sum()):
            differing[count] = wrong
    assert not differing, f"Values that differ from those among {len(whole)} rows, by the count of rows: {differing}"


@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(3584, 2560, None), (24576, 2560, SILU), (200, 96, SILU)])
@pytest.mark.parametrize("biased", [False, True])
def test_dense_products(on, real, outputs, inputs, gated, biased):
    if not real:
        outputs, inputs = min(outputs, 72), min(inputs, 200)
    x, weight = on.randn(1100 if real else 260, inputs), on.randn(outputs, inputs, scale=inputs**-0.5)
    operands = weight, on.randn(outputs) if biased else None, gated
    product = VARIANTS[linear.triton]
    whole = product(x, *operands)
    bias = operands[1].float() if biased else None
    on.assert_close(whole, linear.reference(x.float(), weight.float(), bias, gated).to(on.dtype))
    assert_same_in_parts(lambda rows: product(x[rows], *operands), whole, (1, 32, 200, 300) if real else (1, 70))


@pytest.mark.slow
def test_routes_and_experts(on, real):
    tokens, hidden, experts, top_k, widths = (2100, 2560, 64, 6, (1536, 512)) if real else (40, 144, 4, 2, (32, 16))
    gates = [Gate(on.randn(experts, hidden, scale=hidden**-0.5, dtype=torch.float32), None) for _ in widths]
    banks = [
        Bank(on.randn(count, 2 * width, hidden, scale=hidden**-0.5), on.randn(count, hidden, width, scale=width**-0.5))
        for count, width in zip((experts + 2, experts), widths, strict=True)
    ]
    x, types = on.randn(tokens, hidden), on.ints(torch.arange(tokens) % 3 == 1)
    counts = (1, 2, 32, 200, 1000) if real else (1, 5)

    def routes(rows):
        return VARIANTS[route.triton](x[rows].clone(), gates, types[rows].clone(), Rule(top_k, 2, 1e-12))

    def mixed(rows):
        return VARIANTS[fused_experts.triton](x[rows].clone(), routes(rows), banks)

    all_routes, whole = routes(slice(None)), mixed(slice(None))
    expected = route.reference(x, gates, types, Rule(top_k, 2, 1e-12))
    torch.testing.assert_close(all_routes.weights, expected.weights, rtol=0, atol=1e-4)
    on.assert_close(whole, fused_experts.reference(x, all_routes, banks))
    assert_same_in_parts(lambda rows: routes(rows).weights, all_routes.weights, counts)
    assert_same_in_parts(mixed, whole, counts)


@pytest.mark.parametrize("options", [{}, {"window": 70, "soft_cap": 2.0}], ids=str)
@pytest.mark.parametrize("head_dim", [64, 128])
def test_attention_in_any_chunks(on, real, options, head_dim):
    length, heads, kv_heads, head_dim = (1500, 20, 4, head_dim) if real else (150, 3, 1, head_dim // 4)
    q, cache, sequences, scoring = problem(on, [(length, length)], heads, kv_heads, head_dim, **options)
    if options:
        scoring = scoring._replace(sinks=on.randn(heads))
    attend = VARIANTS[paged_attention.triton]
    whole = attend(q, cache, sequences, scoring)
    on.assert_close(whole, paged_attention.reference(q, cache, sequences, scoring))

    spans = [(0, 1), (63, 64), (64, 65), (length - 1, length), (5, 7), (61, 130), (131, length)]
    rows = on.ints([row for start, end in spans for row in range(start, end)])
    starts = on.ints([0, *(end - start for start, end in spans)]).cumsum(0, dtype=torch.int32)
    lengths, counts = on.ints([end for _, end in spans]), on.ints([4, len(spans)])
    chunks = replace(sequences, starts=starts, lengths=lengths, counts=counts, decodes=4)
    again = on.randn(len(rows), heads + 2 * kv_heads, head_dim)[:, :heads].copy_(q[rows])
    parts = attend(again, cache._replace(page_starts=on.ints([0] * len(spans))), chunks, scoring)
    assert rows[(parts != whole[rows]).flatten(1).any(1)].tolist() == []

    # Steps that only decode have a tile of their own.
    rows = on.ints([0, 1, 63, 64, 127, 128, 129, *range(140, length, 9)])
    count = len(rows)
    starts, counts = on.ints(range(count + 1)), on.ints([count, count])
    ones = replace(sequences, starts=starts, lengths=rows + 1, counts=counts, decodes=count)
    decoded = attend(q[rows], cache._replace(page_starts=on.ints([0] * count)), ones, scoring)
    assert rows[(decoded != whole[rows]).flatten(1).any(1)].tolist() == []

    # So has one sequence alone.
    for row in (0, 128, length - 1):
        one = replace(sequences, starts=on.ints([0, 1]), lengths=on.ints([row + 1]), counts=on.ints([1, 1]), decodes=1)
        assert attend(q[row : row + 1], cache, one, scoring).equal(whole[row : row + 1])


@pytest.mark.parametrize("count", [0, 3])
def test_logprobs_of_a_vocabulary_of_odd_size(on, real, count):
    logits = on.randn(9, 103427 if real else 8195, scale=3)
    logits[:, [900, 40, 7, 8000]] = 20.0
    ranked = VARIANTS[ranked_logprobs.triton]
    whole, top, values = ranked(logits, count)
    torch.testing.assert_close(whole, logits.float().log_softmax(-1))
    assert top.tolist() == [[7, 40, 900][:count]] * 9
    assert values.equal(whole.gather(1, top))
    assert_same_in_parts(lambda rows: ranked(logits[rows].clone(), count)[0], whole, (1, 4))
