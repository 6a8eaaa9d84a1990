"""Products over packed weights, and attention over an fp8 cache, against the same values unpacked."""

from dataclasses import replace

import pytest
import torch

from model_executor.kernels.activation import SILU
from model_executor.kernels.attention import paged_attention
from model_executor.kernels.backend import card_of
from model_executor.kernels.bank import Bank
from model_executor.kernels.dense_product import dense_product
from model_executor.kernels.experts import expert_product, fused_experts
from model_executor.kernels.linear import linear
from model_executor.kernels.packed import Packed
from model_executor.kernels.product import launch_format
from model_executor.kernels.rope import CacheWrite, rotate
from model_executor.kernels.routing import Gate, Rule, route
from model_executor.kernels.tiles import NATIVE_FP8, Tile, expert_load
from model_executor.kernels.unpack import unpacked
from tests.kernels.test_attention import problem

FP8 = torch.float8_e4m3fn
#: Where fp8 also rounds the inputs, to three bits, the RMS error of one product is about 2.7%, and of an expert 5%.
NATIVE_TOLERANCE = 0.06


def weights(on, kind, *shape):
    """A packed matrix, and its values worked out apart from `unpack`."""
    if kind is None:
        plain = on.randn(*shape, scale=shape[-1] ** -0.5)
        return plain, plain.float()
    if kind == "mxfp4":
        return mxfp4_weights(on, *shape)
    if kind == "nvfp4":
        return nvfp4_weights(on, *shape)
    name, _, size = kind.partition("/")
    inputs, group = shape[-1], int(size) if size else None
    groups = -(-inputs // (group or inputs))
    spread = {"int4": 6, "int8": 70, "fp8": 100}[name] * inputs**0.5
    scales = ((torch.rand(*shape[:-1], groups, device=on.device) + 0.5) / spread).bfloat16().float()

    def for_each_input(tensor):
        return tensor.repeat_interleave(group or inputs, -1)[..., :inputs]

    if name == "int4":
        values, zeros = (torch.randint(16, size, device=on.device, dtype=torch.int8) for size in (shape, scales.shape))
        return Packed.from_int4(values, scales, zeros, group), (values - for_each_input(zeros)) * for_each_input(scales)
    if name == "int8":
        data = torch.randint(-128, 128, shape, device=on.device, dtype=torch.int8)
    else:
        data = on.randn(*shape, scale=100, dtype=torch.float32).clamp_(-448, 448).to(FP8)
    return Packed(data, scales, inputs, group), data.float() * for_each_input(scales)


def mxfp4_weights(on, *shape):
    """Their values are looked up in the table of the OCP Microscaling specification."""
    *rows, inputs = shape
    groups = -(-inputs // 32)
    codes = torch.randint(16, (*rows, groups * 32), device=on.device, dtype=torch.uint8)
    powers = torch.randint(-1, 2, (*rows, groups), device=on.device) - (12 * inputs).bit_length() // 2
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=on.device)
    values = torch.cat([magnitudes, -magnitudes])[codes.int()] / (1 << -powers).repeat_interleave(32, -1)
    packed = Packed.from_mxfp4(codes[..., ::2] | codes[..., 1::2] << 4, (powers + 127).to(torch.uint8), inputs)
    return packed, values[..., :inputs]


def nvfp4_weights(on, *shape):
    """Each row has its own factor, and the scales are any that E4M3 has, zero and subnormal ones too."""
    *rows, inputs = shape
    blocks = -(-inputs // 16)
    codes = torch.randint(16, (*rows, blocks * 16), device=on.device, dtype=torch.uint8)
    scales = torch.randint(127, (*rows, blocks), device=on.device, dtype=torch.uint8)
    factors = (torch.rand(*rows, 1, device=on.device) + 0.5) / (300 * inputs**0.5)
    scales[..., ::5, :] %= 12
    factors[..., ::5, :] *= 8000
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=on.device)
    by_input = (scales.view(FP8).float() * factors).repeat_interleave(16, -1)
    packed = Packed.from_nvfp4(codes[..., ::2] | codes[..., 1::2] << 4, scales.view(FP8), factors, inputs)
    return packed, (torch.cat([magnitudes, -magnitudes])[codes.int()] * by_input)[..., :inputs]


def assert_close(on, actual, expected, native):
    if native:
        assert (actual - expected).norm() < NATIVE_TOLERANCE * expected.norm()
    else:
        on.assert_close(actual, expected.to(on.dtype))


def test_every_fp8_value_unpacks_as_torch_converts_it():
    data = torch.arange(256, dtype=torch.uint8).view(FP8)
    data = data[data.float().isfinite()][None]
    assert torch.equal(Packed(data, torch.ones(1, 1), 254).unpack(torch.float32), data.float())


@pytest.mark.parametrize("kind", ["int8", "int8/32", "fp8", "fp8/128", "int4/128", "int4/32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("rows", "inputs", "gated"), [(1, 300, SILU), (3, 256, None), (70, 200, SILU)])
def test_linear(on, kind, rows, inputs, gated):
    (packed, exact), x, bias = weights(on, kind, 44, inputs), on.randn(rows, inputs), on.randn(44)
    assert torch.equal(packed.unpack(torch.float32), exact)
    native = launch_format([packed], expert_load(rows, 1, 1)) == NATIVE_FP8
    expected = linear.reference(x.float(), exact, bias.float(), gated)
    assert_close(on, linear.triton(x, packed, bias, gated), expected, native)


@pytest.mark.slow
@pytest.mark.parametrize("kind", [None, "int8", "fp8/128", "int4/128", "int4/32", "mxfp4", "nvfp4"])
@pytest.mark.parametrize(("splits", "gated"), [(1, SILU), (2, None), (4, SILU)])
def test_a_product_split_along_its_inputs(on, kind, splits, gated):
    inputs = 512 if kind else 400
    (weight, exact), x, bias = weights(on, kind, 76, inputs), on.randn(19, inputs), on.randn(76)
    tile = Tile(16, 64, 64, warps=4, stages=2, splits=splits)
    expected = linear.reference(x.float(), exact, bias.float(), gated)
    on.assert_close(dense_product(x, weight, bias, gated, tile), expected.to(on.dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16", "cuda-float16"], indirect=True)
@pytest.mark.parametrize("kind", [None, "int8", "int4/128"])
@pytest.mark.parametrize(
    ("outputs", "inputs", "gated"),
    [(896, 896, None), (896, 4864, None), (1024, 3072, None), (6144, 1024, SILU), (9280, 2560, None)],
)
def test_linear_with_every_tile(on, kind, outputs, inputs, gated):
    weight, exact = weights(on, kind, outputs, inputs)
    for rows in (1, 2, 13, 24, 100, 300, 1100):
        x = on.randn(rows, inputs)
        held = exact.to(on.dtype).float() if rows > 1024 else exact  # So many rows meet a copy in the model's dtype.
        expected = linear.reference(x.float(), held, None, gated)
        on.assert_close(linear.triton(x, weight, None, gated), expected.to(on.dtype))


@pytest.mark.parametrize("kind", ["int8", "int8/128", "fp8", "fp8/128", "int4/128", "int4/32", "mxfp4", "nvfp4"])
def test_unpacking_a_whole_matrix(on, kind):
    packed, exact = weights(on, kind, 44, 300)
    assert torch.equal(unpacked(packed, torch.float32), exact)


def check_experts(on, kinds, hidden, widths, experts, top_k, all_tokens):
    gates, banks, exact = [], [], []
    for kind, width, shared in zip(kinds, widths, (2, 0), strict=False):
        gates.append(Gate(on.randn(experts, hidden, scale=hidden**-0.5, dtype=torch.float32), None))
        both = (
            weights(on, kind, experts + shared, 2 * width, hidden),
            weights(on, kind, experts + shared, hidden, width),
        )
        banks.append(Bank(both[0][0], both[1][0], shared))
        exact.append(Bank(both[0][1], both[1][1], shared))
    for tokens in all_tokens:
        x, types = on.randn(tokens, hidden), on.ints(torch.rand(tokens) < 0.5) if len(kinds) > 1 else None
        routes = route.reference(x, gates, types, Rule(top_k, 2, 1e-12))
        load = expert_load(tokens, top_k + 2, len(routes.counts))
        native = launch_format([bank.down for bank in banks], load) == NATIVE_FP8
        assert_close(
            on, fused_experts.triton(x, routes, banks), fused_experts.reference(x.float(), routes, exact), native
        )


@pytest.mark.parametrize(
    "kinds", [["int8"], ["int4/128"], ["mxfp4"], ["fp8", "int4/128"], [None, "int8"], ["fp8", "fp8"]], ids=str
)
def test_experts(on, kinds):
    check_experts(on, kinds, 40, (24, 16), 3, 1, (1, 9) if on.device == "cpu" else (1, 9, 300))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("kinds", [["int8"], ["fp8"], ["int4/128"], ["fp8/128"], ["int4/128", "int4/128"]], ids=str)
def test_experts_at_the_timed_sizes(on, kinds):
    check_experts(on, kinds, 2560, (1536, 512), 64, 6, (1, 32, 128, 1024, 8192))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
def test_mxfp4_experts_at_gpt_osss_size(on):
    check_experts(on, ["mxfp4"], 2880, (2880,), 30, 2, (1, 32, 256, 4096, 8192))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("kind", ["int8", "int8/128", "fp8/128", "int4/128", "mxfp4", "nvfp4"])
@pytest.mark.parametrize("sizes", [(1152, 640), (1088, 544), (256, 128)], ids=str)
def test_experts_that_meet_many_rows(on, kind, sizes):
    """The last tiles of rows and of columns are partly empty, and the smallest matrix takes only two steps."""
    hidden, width = sizes
    check_experts(on, [kind], hidden, (width,), 6, 2, (200, 777))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("kind", ["int8", "int4/128", "mxfp4"])
def test_one_product_alone_takes_its_inputs_in_their_usual_order(on, kind):
    """As adapters call it."""
    weight, exact = weights(on, kind, 6, 1152, 640)
    gate = Gate(on.randn(6, 640, scale=640**-0.5, dtype=torch.float32), None)
    routes = route.reference(on.randn(333, 640), [gate], None, Rule(2, 0, None))
    x, load = on.randn(666, 640), expert_load(333, 2, 6)
    actual, expected = x.new_empty(666, 1152), x.new_empty(666, 1152, dtype=torch.float32)
    expert_product.triton(x, actual, routes, weight, None, load)
    expert_product.reference(x.float(), expected, routes, exact, None, load)
    assert_close(on, actual, expected, False)


@pytest.mark.slow
def test_nvfp4_experts(on):
    check_experts(on, ["nvfp4"], 40, (24,), 3, 1, (1, 9))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("kind", ["mxfp4", "nvfp4"])
def test_four_bit_floats_at_qwen3s_sizes(on, kind):
    """In bfloat16 they are unpacked in PTX, and one row meets the tensor cores too."""
    for outputs, inputs, gated, all_rows in [(6144, 4096, SILU, (1, 32, 300)), (512, 12288, None, (1,))]:
        weight, exact = weights(on, kind, outputs, inputs)
        for x in (on.randn(rows, inputs) for rows in all_rows):
            expected = linear.reference(x.float(), exact, None, gated)
            on.assert_close(linear.triton(x, weight, None, gated), expected.to(on.dtype))
    check_experts(on, [kind], 2048, (768,), 30, 6, (1, 32, 1024))


@pytest.mark.gpu
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize("rows", [1, 32])
def test_mxfp4_scales_far_from_one(on, rows):
    weight, exact = weights(on, "mxfp4", 512, 12288)
    x = on.randn(rows, 12288)
    for power in (-50, 50):
        moved = replace(weight, scales=(weight.scales.int() + power).to(torch.uint8))
        on.assert_close(linear.triton(x, moved) * 2.0**-power, linear.reference(x.float(), exact).to(on.dtype))


def test_an_fp8_cache(on):
    if on.device == "cuda" and not card_of(torch.device("cuda")).fp8:
        pytest.skip("this card has no fp8")
    q, cache, *rest = problem(on, [(1, 70), (20, 90)], 4, 2, 32)
    cache = cache._replace(tensors=tuple(each.to(FP8) for each in cache.tensors))
    on.assert_close(paged_attention.triton(q, cache, *rest), paged_attention.reference(q, cache, *rest))
    if on.device == "cuda":  # The interpreter does not round to fp8 as the hardware does.
        qkv, caches = on.randn(3, 8, 32, scale=300), on.randn(2, 2, 4, 2, 32).to(FP8)
        for implementation, cache in zip((rotate.triton, rotate.reference), caches, strict=True):
            implementation(qkv.clone(), 4, None, None, CacheWrite(*cache, on.ints([2, 0, 1])))
        assert torch.equal(caches[0, :, :3].float(), caches[1, :, :3].float())
