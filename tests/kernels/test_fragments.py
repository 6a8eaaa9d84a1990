"""The kernels that give the tensor cores their operands lane by lane.

The interpreter has neither that instruction nor bfloat16 arithmetic. It gets both here, with the lanes' parts as the
PTX manual lays them out for mma.m16n8k16.
"""

import pytest
import torch

from model_executor.kernels import fp4_experts, vector
from model_executor.kernels.activation import SILU, Activation
from model_executor.kernels.backend import tl, triton
from model_executor.kernels.bank import Bank
from model_executor.kernels.experts import fused_experts
from model_executor.kernels.linear import linear
from model_executor.kernels.routing import Gate, Rule, route
from model_executor.kernels.tiles import Tile
from tests.kernels.test_packed import weights

pytestmark = pytest.mark.parametrize(
    "on", ["cpu-bfloat16", pytest.param("cuda-bfloat16", marks=pytest.mark.gpu)], indirect=True
)


@triton.jit
def halves(pair):
    return (pair << 16).to(tl.float32, bitcast=True), (pair & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def scaled(pair, scale):
    low, high = halves(pair)
    low, high = low * halves(scale)[0], high * halves(scale)[0]
    return low.to(tl.int32, bitcast=True) >> 16 & 0xFFFF | high.to(tl.int32, bitcast=True) & -0x10000


@triton.jit
def matrix(first, second, like):
    """Lane 4g + t has row g's columns 2t and 2t + 1 in its first register, and those eight further in its second."""
    warps: tl.constexpr = like.numel // 32
    low, high = halves(tl.join(tl.broadcast_to(first, like.shape), tl.broadcast_to(second, like.shape)))
    return tl.reshape(tl.permute(tl.reshape(tl.join(low, high), (warps, 8, 4, 2, 2)), (0, 1, 3, 2, 4)), (warps, 8, 16))


@triton.jit
def by_lane(left, right, like):
    product = tl.sum(left[:, :, None, :] * right[:, None, :, :], 3)
    return tl.split(tl.reshape(product, (like.shape[0], like.shape[1], 2)))


@triton.jit
def multiply_fragments(left, first, second, sums):
    right = matrix(first, second, sums[0])
    a, b = by_lane(matrix(left[0], left[2], sums[0]), right, sums[0])
    c, d = by_lane(matrix(left[1], left[3], sums[0]), right, sums[0])
    return sums[0] + a, sums[1] + b, sums[2] + c, sums[3] + d


@triton.jit
def diagonal(even, odd):
    lane = tl.reshape(tl.arange(0, even.numel), even.shape) % 32
    return tl.where(lane // 4 == lane % 4 * 2, even, tl.where(lane // 4 == lane % 4 * 2 + 1, odd, 0.0))


@pytest.fixture(autouse=True)
def instructions(on, monkeypatch):
    if on.device == "cpu":
        monkeypatch.setattr(fp4_experts, "multiply_fragments", multiply_fragments)
        monkeypatch.setattr(fp4_experts, "scaled", scaled)
        monkeypatch.setattr(vector, "multiply_fragments", multiply_fragments)
        monkeypatch.setattr(vector, "diagonal", diagonal)


@pytest.mark.parametrize(("n", "k", "warps"), [(8, 256, 8), (4, 512, 2), (16, 64, 4), (2, 256, 1)])
def test_one_row(on, n, k, warps):
    x, weight, bias = on.randn(1, 784), on.randn(38, 784, scale=784**-0.5), on.randn(38)
    for gated in (None, SILU):
        expected = linear.reference(x.float(), weight.float(), bias.float(), gated).to(on.dtype)
        on.assert_close(vector.vector_linear(x, weight, bias, gated, Tile(1, n, k, warps, 1)), expected)


def test_a_row_that_starts_between_two_words(on):
    x, weight = on.randn(1, 1025)[:, 1:], on.randn(16, 1024, scale=1 / 32)
    on.assert_close(linear.triton(x, weight), linear.reference(x.float(), weight.float()).to(on.dtype))


@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_experts_of_four_bit_floats(on, kind):
    """Expert 0 has more visits than one program takes, and expert 2 has none. A program takes several turns."""
    if on.device == "cpu" and kind == "nvfp4":
        pytest.skip("its scales take a further instruction")
    sizes = [(1056, 32)] if on.device == "cpu" else [(416, 32), (2880, 2880), (3072, 1568)]
    for hidden, width in sizes:
        gate_up, exact_gate_up = weights(on, kind, 8, 2 * width, hidden)
        down, exact_down = weights(on, kind, 8, hidden, width)
        options = 0, Activation("silu", 1.702, 7.0, 1.0), on.randn(8, 2 * width), on.randn(8, hidden)
        favour = torch.tensor([[9.0, 0, -9, 0, 0, 0, 0, 0]], device=on.device)
        x, gate = on.randn(11, hidden), Gate(on.randn(8, hidden, scale=hidden**-0.5, dtype=torch.float32), favour)
        routes = route.reference(x, [gate], None, Rule(2, 0, 1e-12))
        bank, exact = Bank(gate_up, down, *options), Bank(exact_gate_up, exact_down, *options)
        exact = exact._replace(gate_up_bias=exact.gate_up_bias.float(), down_bias=exact.down_bias.float())
        assert fp4_experts.suits_fp4_experts(x, routes, bank)
        expected = fused_experts.reference(x.float(), routes, [exact]).to(on.dtype)
        on.assert_close(fused_experts.triton(x, routes, [bank]), expected)
