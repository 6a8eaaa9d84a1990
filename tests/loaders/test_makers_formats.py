"""Published formats, on tensors and configs that their makers' libraries wrote (tests/support/makers.py)."""

import copy
import json
import math
import shutil

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from model_executor import CheckpointError
from model_executor.api.plan import make_plan
from model_executor.config.settings import Settings
from model_executor.loaders.quantized import QuantizedSource
from model_executor.loaders.quantized_formats import read_format
from model_executor.loaders.tensors import StateDictSource
from model_executor.weights.packed_weight import PackedWeight
from tests.support import makers
from tests.support.exporting import exported
from tests.support.tiny import assert_matches
from tests.support.tiny_text import copy_of
from tests.weights.test_quantization import answer, model_of
from tests.weights.test_sharding import assert_shares_add_up

MAKERS = {"compressed": makers.COMPRESSED, "gptq": makers.GPTQ, "modelopt": makers.MODELOPT}
NAMES = [f"{maker}-{name}" for maker, names in MAKERS.items() for name in names]
QUERY = "model.layers.0.self_attn.q_proj"


def written(name):
    """The quantised tensors, their config, and the digest of the library's weights."""
    path = makers.FOLDER / f"{name}.safetensors"
    with safe_open(path, "pt") as file:
        notes = file.metadata()
    return load_file(path), json.loads(notes["quantization_config"]), notes["digest"]


def unpacked(stored, config):
    source = QuantizedSource(StateDictSource(stored), read_format({"quantization_config": config}), torch.device("cpu"))
    return {name: weight.unpack(torch.float32) for name, weight in source.read(source.packed)}


def with_weights(config, **changes):
    config = copy.deepcopy(config)
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


def held_bytes(runner):
    return sum(weight.nbytes for weight in model_of(runner).parameters())


def planned_bytes(folder):
    return make_plan(Settings(str(folder), device="cpu")).memory.weight_bytes


@pytest.fixture
def publish(saved, tmp_path):
    """-> a folder with these tensors in place of the tiny model's, and transformers' model with them unpacked."""

    def make(stored, config):
        folder, weights = saved("ernie-moe", **makers.SIZES)[0], unpacked(stored, config)
        rest = {key: value for key, value in load_file(folder / "model.safetensors").items() if key not in weights}
        plain, packed = copy_of(folder, tmp_path / "plain"), copy_of(folder, tmp_path / "q", quantization_config=config)
        save_file(rest | {key: value.contiguous() for key, value in weights.items()}, plain / "model.safetensors")
        save_file(rest | stored, packed / "model.safetensors")
        return packed, AutoModelForCausalLM.from_pretrained(plain)

    return make


@pytest.mark.parametrize("name", NAMES)
def test_the_weights_are_the_librarys_bit_for_bit(name):
    stored, config, digest = written(name)
    dtype = torch.bfloat16 if name in makers.ROUNDED else torch.float32
    assert makers.digest({key: weight.to(dtype) for key, weight in unpacked(stored, config).items()}) == digest


@pytest.mark.parametrize(
    ("name", "device"),
    [
        *((name, "cpu") for name in NAMES),
        *(
            pytest.param(name, "cuda", marks=pytest.mark.gpu)
            for name in ("compressed-int8", "gptq-int4", "modelopt-nvfp4")
        ),
    ],
)
def test_dense_layers_and_experts_run_packed(name, device, publish, start):
    folder, reference = publish(*written(name)[:2])
    runner = start(folder, device=device)
    assert sum(isinstance(part, PackedWeight) for part in model_of(runner).modules()) == 8
    assert_matches(answer(runner), reference)


def test_fp8_weights_alone_keep_their_activations(publish, start):
    stored, config, digest = written("compressed-fp8-channel")
    config["config_groups"]["group_0"]["input_activations"] = None
    assert makers.digest(unpacked(stored, config)) == digest
    dense = {key: part for key, part in stored.items() if "experts" not in key}  # These are narrower than a group.
    folder, reference = publish(dense, config)
    runner = start(folder)
    groups = [part.group for part in model_of(runner).modules() if isinstance(part, PackedWeight)]
    assert groups == [128] * 6  # A GPU rounds activations only where there are no groups.
    assert_matches(answer(runner), reference)


@pytest.mark.parametrize(("group", "inputs"), [(-1, 320), (256, 320), (128, 256)])
def test_groups_larger_than_the_kernels(group, inputs):
    generator, size = torch.Generator().manual_seed(0), inputs if group == -1 else group
    values, zeros = (torch.randint(16, (rows, 8), generator=generator) for rows in (inputs, -(-inputs // size)))
    scales, shifts = torch.rand(zeros.shape, generator=generator).half(), torch.arange(0, 32, 4)
    words = (values.unflatten(0, (-1, 8)) << shifts[:, None]).sum(1).int()
    stored = {"a.qweight": words, "a.qzeros": (zeros << shifts).sum(1, keepdim=True).int(), "a.scales": scales}
    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "checkpoint_format": "gptq_v2"}
    own = torch.arange(inputs) // size
    assert unpacked(stored, config)["a.weight"].equal(((values - zeros[own]) * scales[own].float()).T)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("compressed-int4", {"ignore": ["re:.*self_attn", "lm_head"]}),
        ("compressed-int4", {"ignore": [f"model.layers.{i}.self_attn.{x}_proj" for i in (0, 1) for x in "qkvo"]}),
        ("gptq-int4", {"dynamic": {"-:.*self_attn.*": {}}}),
        ("compressed-nvfp4", {"ignore": ["re:.*self_attn", "lm_head"]}),
        ("modelopt-nvfp4", {"ignore": ["model.layers.0.self_attn*", "*layers.1.self_attn.*", "lm_head"]}),
    ],
)
def test_ignore_lists_are_honoured_also_by_the_plan(name, changes, publish, start):
    stored, config, _ = written(name)
    folder, reference = publish({key: part for key, part in stored.items() if "attn" not in key}, config | changes)
    runner = start(folder)
    assert_matches(answer(runner), reference)
    assert planned_bytes(folder) == held_bytes(runner)
    (folder / "model.safetensors").unlink()  # Now only the config tells.
    assert planned_bytes(folder) == held_bytes(runner)


def test_the_plan_goes_by_the_tensors_where_the_config_has_other_names(publish, start):
    stored, config, _ = written("compressed-int4")
    dense = {key: part for key, part in stored.items() if "attn" in key}
    folder, _ = publish(dense, config | {"ignore": ["re:.*feed_forward.*", "re:.*experts.0.*"]})
    assert planned_bytes(folder) == held_bytes(start(folder))


@pytest.mark.parametrize(
    ("name", "device"),
    [
        ("gptq-int4", "cpu"),
        pytest.param("gptq-int4", "cuda", marks=pytest.mark.gpu),
        pytest.param("compressed-fp8-channel", "cpu", marks=pytest.mark.slow),  # A GPU would round the activations.
    ],
)
def test_shared_experts_may_be_left_out(name, device, publish, start, tmp_path):
    stored, config, _ = written(name)
    folder, reference = publish({key: part for key, part in stored.items() if "shared" not in key}, config)
    runner = start(folder, device=device, warmup=device == "cuda")
    assert sum(isinstance(part, PackedWeight) for part in model_of(runner).modules()) == 8
    assert_matches(answer(runner), reference)
    assert planned_bytes(folder) == held_bytes(runner)
    out = exported(folder, tmp_path / "out")
    assert_matches(answer(start(out)), reference)
    for each in (folder, out):
        assert_shares_add_up(each, 2, whole_experts=True)
        if "fp8" in name:  # It has no groups to cut through.
            assert_shares_add_up(each, 2, whole_experts=False)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [("compressed-fp8-tensor", "q_scale k_zero_point v_scale"), ("modelopt-fp8", "k_bias v_bias k_scale prob_scale")],
)
def test_what_was_calibrated_for_attention_is_passed_over(name, kinds, publish, start):
    stored, config, _ = written(name)
    folder, reference = publish(stored | {f"{QUERY}.{kind}": torch.ones(1) for kind in kinds.split()}, config)
    assert_matches(answer(start(folder)), reference)


def test_compressed_tensors_first_key_is_read(publish, start, tmp_path):
    stored, config, _ = written("compressed-w8a8")
    folder, reference = publish(stored, config)
    folder = copy_of(folder, tmp_path / "old", quantization_config=..., compression_config=config)
    assert_matches(answer(start(folder)), reference)


def test_a_matrix_of_few_rows_with_zeros():
    """As a delta net's gates are. Its zeros fill less than one word."""
    stored, config, _ = written("compressed-int4-zeros")
    rows = {"weight_packed": 4, "weight_scale": 4, "weight_zero_point": 1}
    few = {f"{QUERY}.{kind}": stored[f"{QUERY}.{kind}"][:count].clone() for kind, count in rows.items()}
    assert unpacked(few, config)[f"{QUERY}.weight"].equal(unpacked(stored, config)[f"{QUERY}.weight"][:4])


def test_autogptqs_biases_of_zeros_are_passed_over(publish, start):
    stored, config, _ = written("gptq-int4")
    folder, reference = publish(stored | {f"{QUERY}.bias": torch.zeros(64)}, config)
    assert_matches(answer(start(folder)), reference)
    with pytest.raises(CheckpointError, match=rf"holds {QUERY}\.bias"):
        start(publish(stored | {f"{QUERY}.bias": torch.ones(64)}, config)[0])


@pytest.mark.parametrize("name", ["compressed-w8a8", "gptq-int4"])
def test_it_exports(name, publish, start, tmp_path):
    folder, reference = publish(*written(name)[:2])
    exported(folder, tmp_path / "out")
    assert_matches(answer(start(tmp_path / "out")), reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "whole_experts"), [("compressed-w8a8", False), ("gptq-int4", True), ("modelopt-nvfp4", True)]
)
def test_it_splits_over_ranks(name, whole_experts, publish, start):
    folder, reference = publish(*written(name)[:2])
    assert_matches(answer(start(folder, tensor_parallel=2, expert_parallel=whole_experts)), reference)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("gptq-int4", {"desc_act": True}, "act-order"),
        ("modelopt-nvfp4", {"quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ("modelopt-nvfp4", {"quant_algo": "MIXED_PRECISION"}, "MIXED_PRECISION"),
        ("modelopt-nvfp4", {"group_size": 32}, "group_size 32"),
        ("compressed-nvfp4", lambda config: with_weights(config, group_size=32), "group_size 32"),
        ("compressed-mxfp4", lambda config: with_weights(config, type="int"), "type 'int'"),
        ("gptq-int4", {"bits": 3}, "bits 3"),
        ("gptq-int4", {"bits": 8}, "sym False"),
        ("gptq-int4", {"group_size": 16}, "group_size 16"),
        ("gptq-int4", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq-int4", {"checkpoint_format": "gptq_v2", "format": "gptq"}, "disagree"),
        ("gptq-int4", {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "another bits"),
        ("gptq-int8", {"checkpoint_format": "gptq_v2", "format": "gptq_v2"}, "symmetric, but they are not"),
        ("compressed-int4", {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        ("compressed-int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        ("compressed-int4", {"ignore": ["re:("]}, "bad pattern"),
        ("compressed-int4", lambda config: with_weights(config, actorder="group"), "actorder 'group'"),
        ("compressed-int4", lambda config: with_weights(config, type="float"), "type 'float'"),
        ("compressed-int8", lambda config: with_weights(config, symmetric=False), "symmetric False"),
        ("compressed-int4-zeros", lambda config: with_weights(config, symmetric=True), "zero_point is not zero"),
    ],
)
def test_other_variants_are_refused_by_name(name, change, message):
    stored, config, _ = written(name)
    with pytest.raises(CheckpointError, match=message):
        unpacked(stored, change(config) if callable(change) else config | change)


@pytest.mark.parametrize("name", ["nvfp4", "fp8"])
def test_modelopt_may_describe_the_format_only_in_its_own_file(name, publish, start, tmp_path):
    folder, reference = publish(*written(f"modelopt-{name}")[:2])
    config = json.loads((folder / "config.json").read_text())
    del config["quantization_config"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="hf_quant_config.json" if name == "nvfp4" else "weight_scale"):
        start(folder)
    shutil.copy(makers.FOLDER / f"hf_quant_config-{name}.json", folder / "hf_quant_config.json")
    assert_matches(answer(start(folder)), reference)
    assert_matches(answer(start(exported(folder, tmp_path / "out"))), reference)


def test_an_nvfp4_scale_that_is_no_number_is_refused():
    stored, config, _ = written("modelopt-nvfp4")
    stored[f"{QUERY}.weight_scale"].view(torch.uint8)[3, 1] = 0x7F
    with pytest.raises(CheckpointError, match="not a number"):
        unpacked(stored, config)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_random_weights_take_the_configs_format(name, saved, start):
    folder, overrides = saved("ernie-moe", **makers.SIZES)[0], {"quantization_config": written(name)[1]}
    runner = start(folder, weights="random", config_overrides=overrides)
    assert sum(isinstance(part, PackedWeight) for part in model_of(runner).modules()) == 8
    assert all(math.isfinite(value) for step in answer(runner).logprobs for value in step.values())


def test_groups_of_two_layouts_are_refused():
    stored, config, _ = written("compressed-int4")
    config["config_groups"]["other"] = written("compressed-int8")[1]["config_groups"]["group_0"]
    with pytest.raises(CheckpointError, match="differ in num_bits"):
        unpacked(stored, config)


@pytest.mark.parametrize(("name", "kind"), [("gptq-int4", "g_idx"), ("compressed-int4", "weight_g_idx")])
def test_an_order_that_the_config_does_not_mention_is_refused(name, kind):
    stored, config, _ = written(name)
    with pytest.raises(CheckpointError, match=f"{QUERY}.{kind} scatters"):
        unpacked(stored | {f"{QUERY}.{kind}": torch.arange(64, dtype=torch.int32) % 2}, config)


@pytest.mark.parametrize(("scale", "scheme"), [("weight_scale", "static"), ("weight_scale_inv", "dynamic")])
def test_plain_fp8_with_a_scale_for_each_tensor(scale, scheme):
    """The same tensors as compressed-tensors', under `quant_method: fp8`."""
    stored, _, digest = written("compressed-fp8-tensor")
    stored = {key.replace("weight_scale", scale): value.squeeze() for key, value in stored.items()}
    assert makers.digest(unpacked(stored, {"quant_method": "fp8", "activation_scheme": scheme})) == digest


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8, torch.float8_e8m0fnu], ids=str)
def test_scales_that_are_powers_of_two(dtype):
    exponents = torch.tensor([[120, 130]], dtype=torch.uint8)
    scales = torch.tensor([[2.0**-7, 8.0]]) if dtype == torch.float32 else exponents.view(dtype)
    stored = {"a.weight": torch.ones(3, 64).to(torch.float8_e4m3fn), "a.weight_scale_inv": scales}
    config = {"quant_method": "fp8", "weight_block_size": [32, 32], "scale_fmt": "ue8m0"}
    assert unpacked(stored, config)["a.weight"].tolist() == [[2.0**-7] * 32 + [8.0] * 32] * 3
