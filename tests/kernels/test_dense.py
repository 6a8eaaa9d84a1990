"""The norm, linear and RoPE kernels against their twins."""

import pytest
import torch

from model_executor.kernels.activation import SILU
from model_executor.kernels.angles import angles
from model_executor.kernels.linear import linear
from model_executor.kernels.norm import rms_norm
from model_executor.kernels.rope import CacheWrite, HeadNorms, Rotation, rotate


@pytest.mark.parametrize("size", [72, 2560])
def test_rms_norm(on, size):
    x, weight, residual = on.randn(5, size), on.randn(size), on.randn(5, size)
    on.assert_close(rms_norm.triton(x, weight, 1e-5), rms_norm.reference(x, weight, 1e-5))
    expected_residual = residual.clone()
    expected = rms_norm.reference(x, weight, 1e-5, expected_residual, 0.22)
    on.assert_close(rms_norm.triton(x, weight, 1e-5, residual, 0.22), expected)
    on.assert_close(residual, expected_residual)
    on.assert_close(rms_norm.triton(x, weight, 1e-5, offset=1), rms_norm.reference(x, weight.float() + 1, 1e-5))
    on.assert_close(rms_norm.triton(x, None, 1e-5), rms_norm.reference(x, torch.ones_like(weight), 1e-5))


@pytest.mark.parametrize("gated", [None, SILU], ids=["plain", "gated"])
@pytest.mark.parametrize(
    ("rows", "outputs", "inputs", "has_bias"),
    [(0, 32, 64, False), (1, 64, 512, False), (1, 22, 2777, True), (17, 202, 511, True), (40, 2100, 72, True)],
)
def test_linear(on, rows, outputs, inputs, has_bias, gated):
    x, weight = on.randn(rows, inputs), on.randn(outputs, inputs, scale=0.2 * inputs**-0.5)
    bias = on.randn(outputs, scale=0.1) if has_bias else None
    on.assert_close(linear.triton(x, weight, bias, gated), linear.reference(x, weight, bias, gated))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize(("outputs", "inputs", "gated"), [(24576, 4096, SILU), (4096, 12288, None), (5000, 2880, None)])
def test_a_few_rows_against_a_large_matrix(on, outputs, inputs, gated):
    x, weight = on.randn(5, inputs), on.randn(outputs, inputs, scale=inputs**-0.5)
    expected = linear.reference(x.float(), weight.float(), None, gated)
    on.assert_close(linear.triton(x, weight, None, gated), expected.to(on.dtype))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("head_dim", "pairs", "normed", "cached"),
    [
        (128, 64, False, True),
        (24, 12, True, True),
        (80, 40, False, False),
        (32, 16, True, False),
        (24, 5, True, True),
        (32, 0, False, True),
    ],
)
def test_rotate(on, head_dim, pairs, normed, cached, interleaved):
    angles = on.randn(3, pairs, dtype=torch.float32)
    rotation = Rotation(angles.cos(), angles.sin(), interleaved) if pairs else None
    norms = HeadNorms(on.randn(head_dim), on.randn(head_dim), 1e-6, offset=1.0) if normed else None
    inputs = on.randn(3, 6 + 2 * 3, head_dim), on.randn(8, 3, head_dim), on.randn(8, 3, head_dim)
    outputs = []
    for implementation in (rotate.triton, rotate.reference):
        qkv, keys, values = (tensor.clone() for tensor in inputs)
        implementation(qkv, 6, rotation, norms, CacheWrite(keys, values, on.ints([7, 0, 2])) if cached else None)
        outputs.append((qkv, keys, values))
    for actual, expected in zip(*outputs, strict=True):
        on.assert_close(actual, expected)


@pytest.mark.parametrize(("pairs", "axes", "by_token"), [(64, False, False), (20, True, False), (200, False, True)])
def test_angles_far_into_a_sequence(on, pairs, axes, by_token):
    positions = on.ints(torch.randint(1 << 20, (3, 7)))
    frequencies = torch.rand((7, pairs) if by_token else (pairs,), device=on.device)
    arguments = positions, frequencies, torch.randint(3, (pairs,), device=on.device) if axes else None, 1.3
    for ours, theirs in zip(angles.triton(*arguments), angles.reference(*arguments), strict=True):
        torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=0)
