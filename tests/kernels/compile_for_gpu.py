"""Compile every kernel for a card that need not be there, and print what each one uses as JSON.

Run as `python compile_for_gpu.py 90` without TRITON_INTERPRET. The interpreter accepts code that the compiler rejects.
Further arguments choose other kernels than the usual ones: a dtype for Qwen3.5's layers, or `routers` for its experts.
`gemma4-` and the cache's dtype gives Gemma 4's.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from model_executor.core.batch import LayerCache, Sequences, SharedPrefix
from model_executor.kernels import (
    activation,
    adapted_experts,
    attention,
    backend,
    decode_attention,
    delta_net,
    dense_product,
    experts,
    fp4_experts,
    gating,
    grouping,
    invariant,
    latent,
    linear,
    logprobs,
    low_rank,
    ngrams,
    norm,
    prefix_attention,
    product,
    rope,
    router_logits,
    routing,
    sampling,
    sandwich,
    unpack,
    unsplit_product,
    vector,
)
from model_executor.kernels import angles as angles_module
from model_executor.kernels.activation import SILU, Activation
from model_executor.kernels.bank import Bank
from model_executor.kernels.hopper import attention as hopper_attention
from model_executor.kernels.hopper import int4 as hopper_int4
from model_executor.kernels.hopper import lane_order as hopper_lane_order
from model_executor.kernels.hopper import packed_product as hopper_packed
from model_executor.kernels.hopper import product as hopper_product
from model_executor.kernels.latent import store
from model_executor.kernels.launch import compiling_in_parallel
from model_executor.kernels.packed import Packed

CARDS = {
    90: backend.Card("NVIDIA H100 80GB HBM3", 132, 227 << 10, hopper=True, fp8=True, warp_groups=True),
    86: backend.Card("a card with little shared memory", 82, 99 << 10, hopper=False),
    80: backend.Card("NVIDIA A100", 108, 163 << 10, hopper=False),
    89: backend.Card("NVIDIA L4", 58, 99 << 10, hopper=False, fp8=True),
    100: backend.Card("NVIDIA B200", 148, 227 << 10, hopper=True, fp8=True),
    120: backend.Card("NVIDIA GeForce RTX 5090", 170, 99 << 10, hopper=True, fp8=True),
}


def attend(qkv, cache, ints, decodes, **options):
    kept, sequences = LayerCache((cache, cache), ints, ints, ints), Sequences(*[ints] * 4, decodes)
    attention.paged_attention.triton(qkv[:, :20], kept, sequences, attention.Scoring(0.1, **options))


def launch_everything(dtype, tokens):
    """ERNIE-4.5-VL-28B's sizes."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    x, ints, angles = empty(tokens, 2560), empty(tokens, dtype=torch.int32), empty(tokens, 64, dtype=torch.float32)
    qkv, cache = empty(tokens, 28, 128), empty(64, 4, 128)
    angles_module.angles.triton(ints[None], angles[0], None, 1.0)
    norm.rms_norm.triton(x, empty(2560), 1e-5, x)
    norm.rms_norm.triton(x, empty(2560), 1e-5, offset=1)
    norm.rms_norm.triton(x, None, 1e-5)
    linear.linear.triton(x, empty(24576, 2560), empty(24576), gated=SILU)
    norms = rope.HeadNorms(empty(128), empty(128), 1e-6)
    rope.rotate.triton(qkv, 20, rope.Rotation(angles, angles, tokens == 1), norms, rope.CacheWrite(cache, cache, ints))
    if tokens == 1:  # as in attention that goes both ways
        rope.rotate.triton(qkv, 20, rope.Rotation(angles, angles), norms)
    attend(qkv, cache, ints, int(tokens == 1))
    if tokens == 1:
        kept, one = LayerCache((cache, cache), ints, ints, ints), Sequences(*[ints] * 4, 1)
        for interleaved in (False, True):
            rotation = rope.Rotation(angles, angles, interleaved)
            attention.store_and_attend.triton(qkv, 20, rotation, norms, kept, one, attention.Scoring(0.1))
        sharing = replace(one, shared=SharedPrefix(ints, ints))
        attention.paged_attention.triton(qkv[:, :20], kept, sharing, attention.Scoring(0.1))
    if tokens > 1 and dtype == torch.bfloat16:
        attend(qkv, cache, ints, None)
        attend(qkv, cache, ints, None, window=1024, soft_cap=50.0, sinks=empty(20))
    sampling.draw.triton(empty(1, 103424), ints, sampling.Tables(angles, ints))
    gate = routing.Gate(empty(64, 2560, dtype=torch.float32), empty(1, 64, dtype=torch.float32))
    banks = [Bank(empty(n, 2 * width, 2560), empty(n, 2560, width)) for n, width in [(66, 1536), (64, 512)]]
    banks[0] = banks[0]._replace(shared=2)
    for count, types in [(1, None), (2, ints)]:
        routes = routing.route.triton(x, [gate] * count, types, routing.Rule(6, 2, 1e-12))
        experts.fused_experts.triton(x, routes, banks[:count])


def launch_packed(tokens, formats, fp8_cache):
    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def packed(dtype, *shape):
        group = 128 if dtype == torch.uint8 else None
        data = empty(*shape[:-1], shape[-1] // (2 if group else 1), dtype=dtype)
        return Packed(
            data, empty(*shape[:-1], shape[-1] // (group or shape[-1]), dtype=torch.float32), shape[-1], group
        )

    x, ints = empty(tokens, 2560), empty(tokens, dtype=torch.int32)
    banks = [Bank(packed(dtype, 64, 3072, 2560), packed(dtype, 64, 2560, 1536)) for dtype in formats]
    gates = [routing.Gate(empty(64, 2560, dtype=torch.float32), None)] * len(banks)
    routes = routing.route.triton(x, gates, ints if len(banks) > 1 else None, routing.Rule(6, 0, None))
    assert experts.fused_experts.triton(x, routes, banks).dtype == x.dtype
    assert linear.linear.triton(x, packed(formats[0], 3584, 2560)).dtype == x.dtype  # also where x is rounded to fp8
    linear.linear.triton(x, empty(1024, 2560))
    if fp8_cache:
        qkv, cache = empty(tokens, 28, 128), empty(64, 4, 128, dtype=torch.float8_e4m3fn)
        rope.rotate.triton(qkv, 20, None, None, rope.CacheWrite(cache, cache, ints))
        attend(qkv, cache, ints, int(tokens == 1))


def launch_mxfp4(tokens):
    """gpt-oss's sizes."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def packed(rows):
        return Packed(empty(32, rows, 1440, dtype=torch.uint8), empty(32, rows, 90, dtype=torch.uint8), 2880, 32)

    x, gate = empty(tokens, 2880), routing.Gate(empty(32, 2880, dtype=torch.float32), None)
    routes = routing.route.triton(x, [gate], None, routing.Rule(4, 0, None))
    experts.fused_experts.triton(x, routes, [Bank(packed(5760), packed(2880))])


def launch_nvfp4(tokens):
    """Qwen3-30B's sizes."""
    x = torch.empty(tokens, 2048, dtype=torch.bfloat16, device="meta")

    def packed(*rows, inputs):
        data = x.new_empty(*rows, inputs // 2, dtype=torch.uint8)
        return Packed(data, x.new_empty(*rows, inputs // 32 + 2, dtype=torch.int16), inputs, 32)

    routes = routing.route.triton(
        x, [routing.Gate(x.new_empty(128, 2048).float(), None)], None, routing.Rule(8, 0, None)
    )
    experts.fused_experts.triton(x, routes, [Bank(packed(128, 1536, inputs=2048), packed(128, 2048, inputs=768))])
    linear.linear.triton(x, packed(5120, inputs=2048))


def launch_options(tokens):
    """Every option of a router and of the experts at once, and each other function by itself."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    x = empty(tokens, 2048)
    weight, by_expert, shared_gate = (empty(*shape, dtype=torch.float32) for shape in [(64, 2048), (64,), (1, 2048)])
    gate = routing.Gate(weight, None, logit_bias=by_expert, expert_scale=by_expert, shared_gate=shared_gate)
    routes = routing.route.triton(x, [gate], None, routing.Rule(4, 1, 1e-12))
    clamped = Activation("silu", alpha=1.702, limit=7.0, up_offset=1.0)
    bank = Bank(empty(65, 1024, 2048), empty(65, 2048, 512), 1, clamped, empty(65, 1024), empty(65, 2048))
    experts.fused_experts.triton(x, routes, [bank])
    grouped = grouping.group.triton(empty(tokens, 6, dtype=torch.int64), empty(tokens, 6), 65)
    experts.fused_experts.triton(x, grouped, [bank._replace(shared=0)], 65 if tokens > 1 else 0)
    for function in ("gelu", "gelu_pytorch_tanh", "relu2"):
        linear.linear.triton(x, empty(1024, 2048), gated=Activation(function))


def launch_hybrid(dtype):
    """Qwen3.5-35B's sizes: the delta net, and gated attention with heads of 256."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    ints, by_head, angles = empty(64, dtype=torch.int32), empty(32, dtype=torch.float32), empty(64, 32).float()
    weights = delta_net.DeltaWeights(empty(4, 16, 512), by_head, by_head, by_head, 1e-6)
    states = delta_net.DeltaStates(empty(2, 3, 16, 512), ints, empty(2, 16, 2, 128, 128).float(), ints)
    heads, cache = empty(64, 36, 256), empty(64, 2, 256)
    kept, norms = LayerCache((cache, cache), ints, ints, ints), rope.HeadNorms(empty(256), empty(256), 1e-6, 1.0)
    steps = [Sequences(*[ints] * 4, decodes) for decodes in (64, None)]
    for sequences in [*steps, replace(steps[0], shared=SharedPrefix(ints, ints))]:
        delta_net.delta_net.triton(empty(64, 16, 768), empty(64, 16, 4), weights, states, sequences)
        attention.paged_attention.triton(heads[:, :16], kept, sequences, attention.Scoring(0.1))
    rope.rotate.triton(heads[:, :20], 16, rope.Rotation(angles, angles), norms, rope.CacheWrite(cache, cache, ints))
    gating.gate_heads.triton(empty(64, 1, 16, 256), heads[:, None, 20:])


def launch_gemma4(dtype, cache_dtype):
    """Gemma 4 26B's attention with heads of 256 and of 512, its experts and its norms."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    ints, x, weight = empty(64, dtype=torch.int32), empty(64, 2816), empty(2816)
    few, many = Sequences(*[ints[:16]] * 4, 16), Sequences(*[ints] * 4, 64)
    steps = [many, replace(many, decodes=None), replace(many, shared=SharedPrefix(ints, ints))]
    sliding = attention.Scoring(1.0, 1024, ahead=ints)
    for all_heads, kv_heads, dim, scoring in [(32, 8, 256, sliding), (18, 2, 512, attention.Scoring(1.0))]:
        qkv, cache = empty(64, all_heads, dim), empty(64, kv_heads, dim, dtype=cache_dtype)
        kept, angles = LayerCache((cache, cache), ints, ints, ints), empty(64, dim // 2).float()
        turning = rope.Rotation(angles, angles), rope.HeadNorms(empty(dim), empty(dim), 1e-6, values=True)
        rope.rotate.triton(qkv, 16, *turning, rope.CacheWrite(cache, cache, ints))
        attention.store_and_attend.triton(qkv[:16], 16, *turning, kept, few, scoring)
        for sequences in steps:
            attention.paged_attention.triton(qkv[:, :16], kept, sequences, scoring)
    if dtype == torch.bfloat16:  # Their width fills no whole number of tiles.
        rows, gate = empty(8192, 2816), routing.Gate(empty(128, 2816).float(), None)
        bank = Bank(empty(128, 1408, 2816), empty(128, 2816, 704), 0, Activation("gelu_pytorch_tanh"))
        experts.fused_experts.triton(rows, routing.route.triton(rows, [gate], None, routing.Rule(8, 0, 0.0)), [bank])
    sandwich.before_mlps.triton(x, x, weight, weight, sandwich.ExpertInputs(weight, weight), 1e-6)
    sandwich.after_mlps.triton(x, x, weight, empty(1), sandwich.ExpertOutput(x, weight, weight), 1e-6)


def launch_drafts():
    """Steps with drafts, at the sizes of ERNIE, Qwen3-8B and Qwen3.5-35B."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    ints, by_head = empty(4, dtype=torch.int32), empty(32, dtype=torch.float32)
    for width, heads, kv_heads, head_dim in [(2, 20, 4, 128), (5, 32, 8, 128), (16, 32, 8, 128), (5, 16, 2, 256)]:
        cache, sequences = empty(64, kv_heads, head_dim), Sequences(*[ints] * 4, 0, width=width)
        kept = LayerCache((cache, cache), ints, ints, ints)
        attention.paged_attention.triton(empty(4 * width, heads, head_dim), kept, sequences, attention.Scoring(0.1))
    weights = delta_net.DeltaWeights(empty(4, 16, 512), by_head, by_head, by_head, 1e-6)
    states = delta_net.DeltaStates(empty(2, 3, 16, 512), ints, empty(2, 16, 2, 128, 128).float(), ints)
    rows = empty(8, 16, 768), empty(8, 16, 4)
    delta_net.try_rows.triton(*rows, weights, states, rows)
    delta_net.keep_rows.triton(*rows, weights, states, ints)
    for count in (1, 3):
        ngrams.continue_ngrams.triton(empty(5, 4111, dtype=torch.int32), ints, ints, ints, count)


def launch_latent(dtype, cache_dtype, heads, key_dim, value_dim):
    """With the ranks that DeepSeek-V3 and GLM-4.7-Flash have."""

    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    ints, rotation = empty(64, dtype=torch.int32), rope.Rotation(*[empty(64, 32).float()] * 2, True)
    kept = LayerCache((empty(64, 576, dtype=cache_dtype),), ints, ints, ints)
    store.store_latents.triton(empty(64, 1344), store.LatentNorms(empty(768), empty(512), 1e-6), rotation, kept)
    latent.expanded._PASSES = (1,)  # The variants for fewer heads differ only in a stride.
    expansion = latent.Expansion(empty(heads, key_dim + value_dim, 512), key_dim)
    sharing = Sequences(*[ints] * 4, 64, shared=SharedPrefix(ints, ints))
    prompt = Sequences(ints[:2], ints[:1], ints, ints, 0, [64])
    for rows, sequences in [
        (1, Sequences(*[ints] * 4, 1)),
        (64, sharing),
        (64, Sequences(*[ints] * 4, None)),
        (64, prompt),
        (64, Sequences(ints, ints[:32], ints, ints, 0, width=2)),
    ]:
        latent.latent_attention.triton(empty(rows, heads, key_dim + 64), rotation, expansion, kept, sequences, 0.1, {})


def launch_wide_routers():
    """Of Qwen3.5 and Qwen3-Next."""
    for count, top_k, tokens in [(256, 8, 1), (256, 8, 64), (256, 8, 8192), (512, 10, 64), (512, 10, 8192)]:
        x = torch.empty(tokens, 2048, dtype=torch.bfloat16, device="meta")
        gate = routing.Gate(x.new_empty(count, 2048).float(), None, shared_gate=x[:1].float())
        routes = routing.route.triton(x, [gate], None, routing.Rule(top_k, 1, 0.0))
        bank = Bank(x.new_empty(count + 1, 1024, 2048), x.new_empty(count + 1, 2048, 512), 1)
        experts.fused_experts.triton(x, routes, [bank])


def launch_adapters():
    """On ERNIE-4.5-21B's attention, embeddings, router and experts."""

    def updates(matrices, inputs):
        made = low_rank.Updates(matrices, inputs, torch.device("meta"))
        made.rank = 48
        return made

    for dtype, tokens in [(torch.bfloat16, 32), (torch.bfloat16, 8192), (torch.float32, 1)]:
        x = torch.empty(tokens, 2560, dtype=dtype, device="meta")
        ints = x.new_empty(tokens, dtype=torch.int32)
        low_rank.add_low_rank.triton(x, x.new_empty(tokens, 3584), ints, updates(1, 2560))
        low_rank.add_low_rank.triton(ints, x, ints, updates(1, 103424))
        low_rank.add_low_rank.triton(x, x.new_empty(tokens, 1).float(), ints, updates(1, 2560))
        low_rank.add_low_rank.triton(x, x.new_empty(tokens, 3072), ints, updates(66, 2560), ints)
        routes = routing.Routes(ints[:, None], x.new_empty(tokens, 8).float(), ints.new_empty(66), ints)
        adapted_experts.in_expert_order.triton(ints, routes)
        experts.expert_product.triton(
            x, x.new_empty(tokens, 3072), routes, x.new_empty(66, 3072, 2560), None, tokens / 8
        )


def launch_invariant():
    """ERNIE-4.5-VL-28B's sizes, in every tile that `batch_invariant` takes."""

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    def variant(kernel):
        return invariant.VARIANTS[kernel.triton]

    gate = routing.Gate(empty(64, 2560, dtype=torch.float32), empty(1, 64, dtype=torch.float32))
    banks = [Bank(empty(n, 2 * width, 2560), empty(n, 2560, width)) for n, width in [(66, 1536), (64, 512)]]
    for tokens in (1, 32, 256, 1024, 8192):
        x, ints, cache = empty(tokens, 2560), empty(tokens, dtype=torch.int32), empty(64, 4, 128)
        variant(linear.linear)(x, empty(3584, 2560))
        variant(linear.linear)(x, empty(24576, 2560), empty(24576), SILU)
        routes = variant(routing.route)(x, [gate, gate], ints, routing.Rule(6, 2, 1e-12))
        variant(experts.fused_experts)(x, routes, banks)
        kept, sequences = LayerCache((cache, cache), ints, ints, ints), Sequences(*[ints] * 4, int(tokens == 1))
        variant(attention.paged_attention)(empty(tokens, 28, 128)[:, :20], kept, sequences, attention.Scoring(0.1))
        variant(logprobs.ranked_logprobs)(empty(tokens, 103424), 0)
    variant(linear.linear)(x, empty(1000, 2560))


def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    used = {"shared": kernel.metadata.shared, "registers": registers, "stack": stack}
    products = re.findall(r"\b((?:wg)?mma)\S*\.m\d+n\d+(k\d+)", kernel.asm["ptx"])
    return {"name": kernel.name, **used, "instructions": sorted({" ".join(each) for each in products})}


def pretend(capability):
    backend.Card = lambda *_, **__: CARDS[capability]
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)


def compiled_kernels():
    for module in (
        activation,
        adapted_experts,
        angles_module,
        attention,
        decode_attention,
        dense_product,
        delta_net.decodes,
        delta_net.drafts,
        delta_net.prompts,
        experts,
        fp4_experts,
        gating,
        grouping,
        latent.absorbed,
        latent.by_head,
        latent.expanded,
        store,
        linear,
        logprobs,
        low_rank,
        ngrams,
        norm,
        prefix_attention,
        product,
        rope,
        router_logits,
        routing,
        sampling,
        sandwich,
        unpack,
        unsplit_product,
        vector,
        hopper_attention,
        hopper_int4,
        hopper_lane_order,
        hopper_packed,
        hopper_product,
    ):
        for name, function in vars(module).items():
            if name.endswith("_kernel"):
                yield from function.device_caches[0][0].values()


def launch_usual(card):
    for dtype, tokens in [(torch.bfloat16, 1), (torch.bfloat16, 8192), (torch.float32, 8192)]:
        launch_everything(dtype, tokens)
    for tokens in (1, 8192):
        launch_options(tokens)
        launch_mxfp4(tokens)
        launch_nvfp4(tokens)
    launch_mxfp4(32)
    launch_nvfp4(2)
    fp8, int8, int4 = torch.float8_e4m3fn, torch.int8, torch.uint8
    for tokens, formats in [
        (1, [int4]),
        (1, [fp8]),
        (32, [int8]),
        (16, [int4]),
        (512, [int4]),
        (512, [int8]),
        (8192, [int4]),
        (8192, [fp8]),
        (8192, [fp8, int4]),
    ]:
        launch_packed(tokens, formats, fp8_cache=card.fp8)


if __name__ == "__main__":
    capability, *groups = sys.argv[1:]
    pretend(int(capability))
    with compiling_in_parallel():
        for group in groups or ["usual"]:
            if group == "usual":
                launch_usual(CARDS[int(capability)])
            elif group == "least":
                launch_everything(torch.bfloat16, 1)
                launch_packed(8192, [torch.float8_e4m3fn], fp8_cache=False)
            elif group.startswith("gemma4-"):
                kept = getattr(torch, group.removeprefix("gemma4-"))
                launch_gemma4(torch.bfloat16 if kept.itemsize == 1 else kept, kept)
            elif group == "drafts":
                launch_drafts()
            elif group == "invariant":
                launch_invariant()
            elif group == "adapters":
                launch_adapters()
            elif group == "latent":
                launch_latent(torch.bfloat16, torch.bfloat16, 20, 192, 256)
            elif group == "other-latents":
                fp8 = CARDS[int(capability)].fp8
                launch_latent(torch.bfloat16, torch.float8_e4m3fn if fp8 else torch.bfloat16, 128, 128, 128)
                launch_latent(torch.float32, torch.float32, 1, 128, 128)
            elif group == "routers":
                launch_wide_routers()
            else:
                launch_hybrid(getattr(torch, group))
    print(json.dumps([resources(kernel) for kernel in compiled_kernels()]))
