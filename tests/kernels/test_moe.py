"""Routing and the fused expert product against their twins."""

import random

import pytest
import torch

from model_executor.kernels import experts, router_logits
from model_executor.kernels.bank import Bank
from model_executor.kernels.experts import fused_experts
from model_executor.kernels.routing import Gate, Rule, route
from model_executor.kernels.tiles import Tile


def layer(on, hidden, shapes, shared=0):
    """Gates and banks for a list of (experts, width)."""
    gates, banks = [], []
    for index, (count, width) in enumerate(shapes):
        weight = on.randn(count, hidden, scale=hidden**-0.5, dtype=torch.float32)
        gates.append(Gate(weight, on.randn(1, count, scale=0.3 / count, dtype=torch.float32)))
        count += shared if index == 0 else 0
        gate_up = on.randn(count, 2 * width, hidden, scale=hidden**-0.5)
        banks.append(Bank(gate_up, on.randn(count, hidden, width, scale=width**-0.5), shared * (index == 0)))
    return gates, banks


def exact(x, routes, banks, *rest):
    """The twin in float32. In 16 bits it rounds more often than the kernel does, and its error would be the larger."""
    banks = [Bank(*(part.float() if isinstance(part, torch.Tensor) else part for part in bank)) for bank in banks]
    return fused_experts.reference(x.float(), routes, banks, *rest).to(x.dtype)


def visitors(routes):
    return [sorted(row[:count]) for row, count in zip(routes.visits.tolist(), routes.counts.tolist(), strict=True)]


def check_routes(x, gates, types, rule):
    routes, expected = route.triton(x, gates, types, rule), route.reference(x, gates, types, rule)
    assert visitors(routes) == visitors(expected) and torch.equal(routes.chosen, expected.chosen)
    torch.testing.assert_close(routes.weights, expected.weights, rtol=2e-5, atol=1e-7)
    return routes, expected


def check(on, x, gates, banks, types, rule):
    routes, expected = check_routes(x, gates, types, rule)
    on.assert_close(fused_experts.triton(x, routes, banks), exact(x, expected, banks))


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "hidden"), [(0, 72), (1, 511), (33, 511), (222, 72)])
def test_ragged_sizes(on, tokens, hidden):
    check(on, on.randn(tokens, hidden), *layer(on, hidden, [(7, 100)]), None, Rule(3, 0, None))


@pytest.mark.parametrize("image_share", [0, 0.6, 1])
def test_two_banks_of_different_sizes_with_shared_experts(on, image_share):
    types = on.ints(torch.rand(37) < image_share)
    check(on, on.randn(37, 64), *layer(on, 64, [(8, 48), (5, 80)], shared=2), types, Rule(2, 2, 1e-12))


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [20, 100, 600])
def test_a_gate_of_128_experts(on, tokens):
    check_routes(on.randn(tokens, 320), layer(on, 320, [(128, 1)])[0], None, Rule(8, 0, 0.0))


def test_no_program_runs_for_no_tokens(on, monkeypatch):
    """The interpreter would let one read past the end of x."""
    grids = []
    monkeypatch.setattr(router_logits, "launch", lambda _, grid, *__, **___: grids.append(grid))
    gates, _ = layer(on, 72, [(7, 100)])
    route.triton(on.randn(0, 72), gates, None, Rule(3, 0, None))
    assert grids and all(0 in grid for grid in grids)


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("tokens", [2, 600])
def test_the_last_bit_of_a_gate_decides(on, tokens):
    weight = torch.zeros(64, 64, device=on.device)
    weight[:, 0] = 5.4321
    weight[37, 0] = torch.nextafter(weight[37, 0], weight[37, 0] + 1)
    x = torch.ones(tokens, 64, dtype=on.dtype, device=on.device)
    assert route.triton(x, [Gate(weight, None)], None, Rule(1, 0, None)).chosen.unique().tolist() == [37]


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    "rule", [Rule(3, 2, 1e-12), Rule(4, 1, 1e-20, True, 4, 2, 2.5), Rule(2, 0, None, False, 3, 1)], ids=str
)
def test_shared_experts_sigmoid_and_groups(on, tokens, rule):
    check(on, on.randn(tokens, 40), *layer(on, 40, [(12, 24)], rule.shared), None, rule)


def test_tallies_count_real_tokens_only(on):
    gates, rule = layer(on, 32, [(8, 1), (5, 1)])[0], Rule(2, 1, None)
    x, types, live_rows = on.randn(6, 32), on.ints([0, 1, 1, 0, 0, 1]), on.ints([4])
    expected = route.reference(x[:4], gates, types[:4], rule).counts.tolist()
    for implementation in (route.triton, route.reference):
        counting = [gate._replace(tally=on.ints([100] * len(gate.weight)).long()) for gate in gates]
        implementation(x, counting, types, rule, live_rows)
        assert [(gate.tally - 100).tolist() for gate in counting] == [expected[:8], expected[9:]]


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 129])
def test_most_experts_are_empty(on, tokens):
    gates, banks = layer(on, 32, [(64, 16)])
    gates[0].bias[0, :6] += 2
    x, rule = on.randn(tokens, 32), Rule(6, 0, 1e-12)
    assert route.triton(x, gates, None, rule).counts.tolist() == [tokens] * 6 + [0] * 58
    check(on, x, gates, banks, None, rule)


@pytest.mark.slow
@pytest.mark.parametrize("tile", [Tile(128, 64, 64, 4, 3, tma=True), Tile(64, 32, 32, 4, 2, persistent=True)], ids=str)
def test_tensor_descriptors_and_persistent_programs(on, tile, monkeypatch):
    if tile.tma and on.device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this card has no tensor descriptors")
    monkeypatch.setattr(experts, "product_tile", lambda *_: tile)
    types = on.ints(torch.rand(530) < 0.5)
    check(on, on.randn(530, 72), *layer(on, 72, [(3, 40), (4, 24)], shared=1), types, Rule(1, 1, 1e-12))


def test_nan_rows_choose_real_experts_and_spoil_no_other_row(on):
    (gates, banks), rule = layer(on, 32, [(60, 16)], shared=1), Rule(6, 1, 1e-12)
    x = on.randn(8, 32)
    x[5], x[6], x[7, 0] = torch.nan, torch.inf, -torch.inf
    routes = route.triton(x, gates, None, rule)
    assert sorted(visit for row in visitors(routes) for visit in row) == list(range(8 * 7))
    expected = fused_experts.reference(x[:5], route.reference(x[:5], gates, None, rule), banks)
    on.assert_close(fused_experts.triton(x, routes, banks)[:5], expected)


@pytest.mark.slow
@pytest.mark.parametrize("on", ["cpu-float32"], indirect=True)
@pytest.mark.parametrize("seed", range(6))
def test_random_shapes(on, seed):
    draw = random.Random(seed).randint
    tokens, hidden, shared = draw(1, 50), draw(1, 90), draw(0, 2)
    shapes = [(draw(3, 20), draw(1, 70)) for _ in range(draw(1, 2))]
    types = on.ints(torch.rand(tokens) < 0.5) if len(shapes) == 2 else None
    check(on, on.randn(tokens, hidden), *layer(on, hidden, shapes, shared), types, Rule(draw(1, 3), shared, 1e-12))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("shapes", [[(64, 1536)], [(64, 1536), (64, 512)]], ids=["text", "multimodal"])
def test_ernies_shape_at_every_tile_and_past_32_bit_offsets(on, shapes):
    (gates, banks), rule = layer(on, 2560, shapes, shared=2), Rule(6, 2, 1e-12)
    for tokens in [*(2**power for power in range(15)), 140_000]:
        x = on.randn(tokens, 2560)
        types = on.ints(torch.rand(tokens) < 0.75) if len(shapes) == 2 else None
        routes = route.triton(x, gates, types, rule)
        out, last = fused_experts.triton(x, routes, banks), slice(-(2**14), None)
        expected = route.reference(x[last], gates, None if types is None else types[last], rule)
        same = (routes.chosen[last] == expected.chosen).all(1)  # Among this many tokens a few near-ties flip.
        assert same.float().mean() > 0.999
        torch.testing.assert_close(routes.weights[last][same], expected.weights[same], rtol=0, atol=1e-5)
        on.assert_close(out[last][same], exact(x[last], expected, banks)[same])
