"""The kernels that only a Hopper card runs, against the twins of the operations that they serve."""

import random

import pytest
import torch

from model_executor.kernels import attention, experts, linear
from model_executor.kernels.activation import SILU
from model_executor.kernels.backend import card_of
from model_executor.kernels.routing import Rule, route
from tests.kernels.test_attention import problem
from tests.kernels.test_moe import exact, layer
from tests.kernels.test_options import CLAMPED, GELU, TANH_GELU, with_options

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("on", ["cuda-bfloat16", "cuda-float16"], indirect=True)]


@pytest.fixture(autouse=True)
def no_general_kernels(on, monkeypatch):
    if not card_of(torch.device("cuda", 0)).warp_groups:
        pytest.skip("this is no Hopper card")
    monkeypatch.delattr(attention, "attend_prompts")
    monkeypatch.delattr(experts, "grouped_product")
    monkeypatch.delattr(linear, "activate_triton")


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "window", "sinks"),
    [
        (20, 4, 128, None, False),
        (14, 2, 64, None, False),
        (2, 2, 128, None, False),
        (10, 2, 256, None, True),
        (2, 2, 256, 7, False),
        (14, 2, 64, 200, True),
        (16, 2, 512, None, False),
    ],
)
def test_prompts_of_random_lengths(on, heads, kv_heads, head_dim, window, sinks):
    draw = random.Random(0).randint
    scoring = {"window": window} if window else {}
    if sinks:
        scoring["sinks"] = on.randn(heads, scale=3)
    for count, longest in [(1, 2), (1, 129), (3, 3000), (40, 400), (250, 20)]:
        rows = [draw(2, longest) for _ in range(count)]
        spans = [(new, new + draw(0, 1) * draw(0, 700)) for new in rows]
        arguments = problem(on, spans, heads, kv_heads, head_dim, **scoring)
        on.assert_close(attention.paged_attention.triton(*arguments), attention.paged_attention.reference(*arguments))


@pytest.mark.parametrize("shapes", [[(6, 704)], [(5, 128), (3, 640)]], ids=["text", "multimodal"])
def test_experts_with_uneven_and_empty_loads(on, shapes):
    (gates, banks), rule = layer(on, 256, shapes, shared=1), Rule(2, 1, 1e-12)
    gates[0].bias[0, :3] += torch.tensor([-2, 2, -0.2], device=on.device)
    for tokens in (257, 1000, 1025, 9001):
        x, types = on.randn(tokens, 256), on.ints(torch.rand(tokens) < 0.3) if len(shapes) == 2 else None
        routes = route.triton(x, gates, types, rule)
        assert routes.counts[0] == 0
        on.assert_close(experts.fused_experts.triton(x, routes, banks), exact(x, routes, banks))


@pytest.mark.parametrize(
    ("rows", "width", "inputs"), [(513, 128, 64), (9000, 1024, 64), (9000, 1024, 192), (1400, 4864, 896)]
)
def test_dense_swiglu(on, rows, width, inputs):
    x, weight = on.randn(rows, inputs), on.randn(2 * width, inputs, scale=inputs**-0.5)
    expected = linear.linear.reference(x.float(), weight.float(), gated=SILU).to(on.dtype)
    on.assert_close(linear.linear.triton(x, weight, gated=SILU), expected)


@pytest.mark.parametrize(("activation", "biased"), [(CLAMPED, True), (TANH_GELU, False)], ids=["clamped", "tanh-gelu"])
def test_experts_with_options(on, activation, biased):
    """Both products have several tiles of columns, the last partly empty, so a bias from the wrong one shows."""
    gates, [bank] = layer(on, 1088, [(6, 704)])
    banks = [with_options(on, bank, activation, biased)]
    gates[0].bias[0, :3] += torch.tensor([-2, 2, -0.2], device=on.device)
    for tokens in (257, 3001):
        x = on.randn(tokens, 1088)
        routes = route.triton(x, gates, None, Rule(2, 0, 1e-12))
        on.assert_close(experts.fused_experts.triton(x, routes, banks), exact(x, routes, banks))


@pytest.mark.parametrize("activation", [GELU, TANH_GELU], ids=["gelu", "tanh-gelu"])
def test_dense_gelus(on, activation):
    x = on.randn(700, 192)
    weight = on.randn(512, 192, scale=192**-0.5)
    expected = linear.linear.reference(x.float(), weight.float(), gated=activation).to(on.dtype)
    on.assert_close(linear.linear.triton(x, weight, gated=activation), expected)
