"""Every ragged size with every count of tokens, and empty experts over scratch memory that has been used."""

import pytest

from model_executor.kernels.routing import Rule
from tests.kernels.test_moe import check, layer

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("tokens", [1, 33, 222])
@pytest.mark.parametrize("hidden", [511, 72])
def test_every_ragged_size(on, tokens, hidden):
    check(on, on.randn(tokens, hidden), *layer(on, hidden, [(7, 100)]), None, Rule(3, 0, None))


@pytest.mark.parametrize("tokens", [0, 1, 129])
def test_empty_experts_twice(on, tokens):
    gates, banks = layer(on, 32, [(64, 16)])
    gates[0].bias[0, :6] += 2
    for _ in range(2):
        check(on, on.randn(tokens, 32), gates, banks, None, Rule(6, 0, 1e-12))
