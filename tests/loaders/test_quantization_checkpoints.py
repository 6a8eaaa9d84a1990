"""Published FP8 and AWQ checkpoints, written here from the formats' descriptions."""

import json
import math
import re

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from model_executor import CheckpointError, ConfigError
from model_executor.api.plan import make_plan
from model_executor.config.settings import Settings
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.quantized import QuantizedSource, lay_out_by_tensors
from model_executor.loaders.quantized_formats import read_format
from model_executor.loaders.tensors import StateDictSource
from model_executor.weights.packed_weight import PackedWeight, operand
from model_executor.weights.slots import slots_of
from model_executor.weights.weight_map import LoadPlan
from tests.support.published import PUBLISHED, published_shapes
from tests.support.tiny import assert_matches
from tests.support.tiny_text import copy_of
from tests.weights.test_quantization import answer, model_of, packed_names

CONFIGS = {
    "fp8": {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm", "zero_point": True},
}
# Keys and values take 96 rows each, so the blocks of a fused layer's parts do not line up.
SIZES = {"hidden_size": 384, "num_attention_heads": 8, "num_hidden_layers": 2, "intermediate_size": 256}
UP = "model.layers.1.mlp.experts.2.up_proj"
KEYS = "model.layers.0.self_attn.k_proj"


def as_fp8(name, shape, generator):
    """Random stored tensors, and the weight that they stand for."""
    values = (torch.randn(shape, generator=generator) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (torch.rand([math.ceil(size / 128) for size in shape], generator=generator) + 0.5) / 2000
    weight = values.float() * torch.kron(scales, torch.ones(128, 128))[: shape[0], : shape[1]]
    return {f"{name}.weight": values, f"{name}.weight_scale_inv": scales}, weight


def as_awq(name, shape, generator):
    def words(nibbles):
        eights = nibbles.unflatten(1, (-1, 8))
        return sum(eights[..., column] << 4 * k for k, column in enumerate((0, 2, 4, 6, 1, 3, 5, 7))).int()

    (outputs, inputs), groups = shape, math.ceil(shape[1] / 128)
    values, zeros = (torch.randint(16, (rows, outputs), generator=generator) for rows in (inputs, groups))
    scales = ((torch.rand(groups, outputs, generator=generator) + 0.5) / 150).half()
    group = torch.arange(inputs) // 128
    stored = {f"{name}.qweight": words(values), f"{name}.qzeros": words(zeros), f"{name}.scales": scales}
    return stored, ((values - zeros[group]) * scales[group].float()).T.contiguous()


@pytest.fixture
def publish(saved, tmp_path):
    """-> the folder, its tensors, and a folder of the same weights unquantised."""

    def make(method, family="ernie-moe", quantized=r"_proj\.weight$", width=128, **options):
        experts = {"moe_intermediate_size": width} if family == "ernie-moe" else {}
        folder, generator = saved(family, **SIZES, **experts)[0], torch.Generator().manual_seed(0)
        stored, plain = {}, load_file(folder / "model.safetensors")
        for key, weight in plain.items():
            tensors = {key: weight}
            if re.search(quantized, key):
                write = as_fp8 if method == "fp8" else as_awq
                tensors, plain[key] = write(key.removesuffix(".weight"), weight.shape, generator)
            stored |= tensors
        save_file(plain, copy_of(folder, tmp_path / "plain") / "model.safetensors")
        target = copy_of(folder, tmp_path / "packed", quantization_config=CONFIGS[method] | options)
        (target / "model.safetensors").unlink()
        for shard in range(3):  # The tensors of one weight are neighbours, so they land in different shards.
            save_file(dict(list(stored.items())[shard::3]), target / f"model-0000{shard + 1}-of-00003.safetensors")
        return target, stored, tmp_path / "plain"

    return make


@pytest.mark.parametrize("family", ["qwen2", "ernie-moe"])
@pytest.mark.parametrize("method", CONFIGS)
def test_loads_packed_and_bit_exact(method, family, publish, start, device):
    folder, _, plain = publish(method, family)
    runner, floats = start(folder, device=device), model_of(start(plain)).state_dict()
    packed = {name: part for name, part in model_of(runner).named_modules() if isinstance(part, PackedWeight)}
    assert len(packed) == 8
    for name, part in packed.items():
        assert operand(part).unpack(torch.float32).cpu().equal(floats[name])
    assert_matches(answer(runner), AutoModelForCausalLM.from_pretrained(plain))


@pytest.mark.parametrize("method", CONFIGS)
@pytest.mark.parametrize(
    "quantized, expected",
    [
        (r"experts\..*_proj", {"layers.mlp.experts.gate_up", "layers.mlp.experts.down"}),
        (r"(q|o)_proj|mlp\.gate\.weight", {"layers.self_attn.o_proj.weight"}),  # q runs with k and v
    ],
)
def test_what_is_left_unquantised_stays_so(method, quantized, expected, publish, start):
    folder, stored, plain = publish(method, quantized=quantized)
    runner = start(folder, state_dict=stored)
    assert packed_names(model_of(runner)) == expected
    assert_matches(answer(runner), AutoModelForCausalLM.from_pretrained(plain))


def test_the_plan_leaves_out_what_the_config_does(publish, start):
    left_out = ["lm_head", "self_attn", "model.layers.0.mlp.down_proj", "mlp.gate"]
    folder, _, _ = publish("fp8", quantized=r"experts\.|mlp\.(gate|up)_proj", modules_to_not_convert=left_out)
    held = sum(weight.nbytes for weight in model_of(start(folder)).parameters())
    assert make_plan(Settings(str(folder), device="cpu")).memory.weight_bytes == held


@pytest.mark.parametrize(
    "method, changes",
    [
        ("fp8", {f"{UP}.weight_scale_inv": None}),
        ("fp8", {f"{KEYS}.weight_scale_inv": None}),
        ("fp8", {f"{UP}.weight": None}),
        ("fp8", {f"{UP}.weight": None, f"{UP}.weight_scale_inv": None}),
        ("fp8", {f"{UP}.weight_scale_inv": torch.ones(1, 1)}),
        ("fp8", {f"{UP}.weight": torch.ones(128, 384)}),
        ("fp8", {f"{UP}.weight_offset": torch.ones(1)}),
        ("awq", {f"{UP}.qzeros": None}),
        ("awq", {f"{KEYS}.qweight": None}),
        ("awq", {f"{UP}.scales": torch.ones(6, 128)}),
        ("awq", {f"{UP}.qzeros": torch.ones(3, 16)}),
        ("awq", {f"{UP}.weight": torch.ones(128, 384)}),
    ],
)
def test_a_missing_or_wrong_tensor_is_named(method, changes, publish, start):
    folder, stored, _ = publish(method)
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        start(folder, state_dict={key: value for key, value in (stored | changes).items() if value is not None})


def test_a_missing_or_cut_shard_is_named(publish, start):
    shard = publish("fp8")[0] / "model-00002-of-00003.safetensors"
    for damage in (lambda: shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2]), shard.unlink):
        damage()
        with pytest.raises(CheckpointError, match=shard.name):
            start(shard.parent)


@pytest.mark.parametrize(
    "options, message",
    [({"quantized": r"\.shared_experts\."}, r"\.experts\.0.*one format"), ({"width": 64}, "width 64.*groups of 128")],
)
def test_shared_experts_that_cannot_join_the_bank_are_refused(options, message, publish, start):
    with pytest.raises(CheckpointError, match=message):
        start(publish("fp8", **options)[0])


@pytest.mark.parametrize(
    "config, message",
    [
        ({"quant_method": "compressed-tensors"}, "compressed-tensors"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, r"modelopt \(W4A8_AWQ\)"),
        ({"quant_method": "fp8", "moe_quant_type": "block_wise_fp8"}, "Baidu.*block_wise_fp8"),
        (CONFIGS["fp8"] | {"weight_block_size": [1, 32]}, r"weight_block_size \[1, 32\]"),
        (CONFIGS["fp8"] | {"activation_scheme": "other"}, "other"),
        (CONFIGS["fp8"] | {"fmt": "e5m2"}, "e5m2"),
        (CONFIGS["awq"] | {"version": "GEMV"}, "gemv"),
        (CONFIGS["awq"] | {"bits": 8}, "bits 8"),
        (CONFIGS["awq"] | {"group_size": -1}, "group_size -1"),
        (CONFIGS["awq"] | {"zero_point": False}, "zero_point False"),
        (CONFIGS["awq"] | {"backend": "llm-awq"}, "llm-awq"),
    ],
)
def test_other_methods_are_refused_by_name(config, message, saved, start, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        start(copy_of(saved("llama")[0], tmp_path, quantization_config=config))


@pytest.mark.parametrize("kind, message", [("weight_scale_2", "NVFP4"), ("qweight", "quantize_config.json")])
def test_a_format_that_config_json_does_not_declare_is_named(kind, message, saved, start):
    folder = saved("llama")[0]
    with pytest.raises(CheckpointError, match=message):
        start(folder, state_dict=load_file(folder / "model.safetensors") | {f"{KEYS}.{kind}": torch.ones(1)})


def test_the_setting_must_agree_with_the_checkpoint(publish, start):
    folder = publish("awq")[0]
    assert answer(start(folder, quantization="int4")).logprobs == answer(start(folder)).logprobs
    with pytest.raises(ConfigError, match=r"linear in fp8.*already quantised with awq"):
        start(folder, quantization={"linear": "fp8"})
    with pytest.raises(ConfigError, match=r"already quantised with awq\. Leave the setting out.*needs no flag"):
        start(folder, quantization="awq_marlin")


@pytest.mark.parametrize("name, parameters", [("Qwen3-30B-A3B-FP8", 30_532_122_624), ("Qwen3-8B-AWQ", 8_190_735_360)])
def test_published_tensor_lists(name, parameters):
    folder, stored = str(PUBLISHED / name), StateDictSource({})
    stored.shapes, checkpoint = published_shapes(name), Checkpoint(folder)
    model = build_model(Settings(folder), checkpoint)
    planned = sum(weight.nbytes for weight in model.parameters())
    source = QuantizedSource(stored, read_format(checkpoint.config), torch.device("meta"))
    lay_out_by_tensors(model, model.layers, source, weight_map := model.weight_map(source.shapes))
    assert LoadPlan(slots_of(model), weight_map, source.shapes).steps.keys() == source.shapes.keys()
    assert sum(map(math.prod, source.shapes.values())) == parameters
    assert sum(weight.nbytes for weight in model.parameters()) == planned
    published = json.loads((PUBLISHED / name / "header_summary.json").read_text())["total_bytes"]
    assert planned == pytest.approx(published, rel=0.02)
