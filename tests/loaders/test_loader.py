"""A text checkpoint loads to what transformers makes of it, or fails naming the file, the tensor or the field."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from model_executor import CheckpointError, ConfigError, SamplingParams
from model_executor.config.settings import Settings
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.weights.slots import slots_of
from model_executor.weights.weight_map import LoadPlan
from tests.support.published import PUBLISHED, published_shapes
from tests.support.tiny import LLAMA3, assert_matches, token_ids
from tests.support.tiny_text import copy_of

PARAMS = SamplingParams(temperature=0, max_new_tokens=3, ignore_eos=True, logprobs=3, prompt_logprobs=3)
ARCHITECTURES = ["llama", "qwen2", "qwen3", "qwen3-moe", "ernie", "ernie-moe", "granite-moe"]
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256, "rope_theta": 1e4}


def answer(runner):
    return runner.generate(token_ids(60), PARAMS)[0]


def model_of(runner):
    return runner._parts.engine.worker.model


def tensors_of(folder):
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize("family", ARCHITECTURES)
@pytest.mark.parametrize("original", [True, False], ids=["original", "fused"])
def test_shards(family, original, saved, start, device, tmp_path):
    reference = saved(family)[1]
    reference.save_pretrained(tmp_path, max_shard_size="150KB", save_original_format=original)
    assert len(list(tmp_path.glob("*.safetensors"))) >= 3
    assert_matches(answer(start(tmp_path, device=device)), reference)


@pytest.mark.parametrize("family", ARCHITECTURES)
def test_a_state_dict_is_copied_and_left_alone(family, saved, start, device, tmp_path):
    reference = saved(family)[1]
    reference.config.save_pretrained(tmp_path)
    weights = {key: value.to(device, copy=True) for key, value in reference.state_dict().items()}
    runner = start(tmp_path, device=device, state_dict=weights)
    assert weights.keys() == reference.state_dict().keys()
    for value in weights.values():
        value.zero_()
    assert_matches(answer(runner), reference)


@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_shard_is_named(damage, saved, start, tmp_path):
    saved("llama")[1].save_pretrained(tmp_path, max_shard_size="150KB")
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[: shard.stat().st_size // 2])
    if damage == "missing":
        shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is {damage}"):
        start(tmp_path)


@pytest.mark.parametrize(
    "family, key",
    [
        ("llama", "model.layers.1.self_attn.k_proj.weight"),
        ("llama", "lm_head.weight"),
        ("qwen2", "model.layers.2.self_attn.v_proj.bias"),
        ("qwen3", "model.layers.0.self_attn.q_norm.weight"),
        ("qwen3-moe", "model.layers.1.mlp.experts.5.up_proj.weight"),
        ("ernie-moe", "model.layers.2.mlp.moe_statics.e_score_correction_bias"),
        ("ernie-moe", "model.layers.1.mlp.shared_experts.down_proj.weight"),
        ("granite-moe", "model.layers.1.block_sparse_moe.input_linear.weight"),
    ],
)
def test_a_missing_misshapen_or_stray_tensor_is_named(family, key, saved, start):
    folder = saved(family)[0]
    weights = tensors_of(folder)
    value = weights.pop(key)
    for changed, message in [
        ({}, f"lacks {key}"),
        ({key: value[..., 1:]}, f"{key} has shape"),
        ({key: value.to(torch.int8)}, f"{key} is stored as torch.int8"),
        ({key: value, f"{key}_scale": value}, f"holds {key}_scale"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            start(folder, state_dict=weights | changed)


@pytest.mark.parametrize(
    "config, lacks_head",
    [({"tie_word_embeddings": True}, True), ({"tie_word_embeddings": True}, False), ({}, False)],
    ids=["tied", "tied-but-differs", "untied"],
)
def test_heads(config, lacks_head, saved, start, tmp_path):
    folder = copy_of(saved("llama")[0], tmp_path, **config)
    weights = {key: value.clone() for key, value in tensors_of(folder).items()}
    if lacks_head:
        del weights["lm_head.weight"]
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    assert_matches(answer(start(folder)), AutoModelForCausalLM.from_pretrained(folder))


def test_a_stored_copy_of_a_tied_head_takes_no_memory(saved, start):
    folder, reference = saved("llama-biases")
    runner = start(folder, state_dict=reference.state_dict())
    assert sum(weight.numel() for weight in model_of(runner).parameters()) == reference.num_parameters()


def test_routers_stay_float32_bit_for_bit(saved, start, device):
    folder = saved("ernie-moe", moe_num_experts=64)[0]
    weights, bias = tensors_of(folder), torch.linspace(6.817, 7.063, 64)[None]
    weights["model.layers.1.mlp.moe_statics.e_score_correction_bias"] = bias
    model = model_of(start(folder, device=device, dtype="bfloat16", state_dict=weights))
    for dtype in (torch.bfloat16, torch.float16):
        moe = model.to(dtype).layers[1].mlp
        assert moe.experts.down.dtype == dtype
        assert moe.gate.bias.cpu().equal(bias) and moe.gate.weight.cpu().equal(
            weights["model.layers.1.mlp.gate.weight"]
        )


@pytest.mark.parametrize("names, factor", [(("q_proj", "k_proj"), 300), (("down_proj",), 1e5)], ids=["scores", "sum"])
def test_float16_overflow_gives_the_right_answer_or_an_error(names, factor, saved, start, device):
    folder = saved("qwen2", num_hidden_layers=1)[0]
    weights = {key: value * (factor if key.split(".")[-2] in names else 1) for key, value in tensors_of(folder).items()}
    half, full = (answer(start(folder, device=device, dtype=dtype, state_dict=weights)) for dtype in ("fp16", "fp32"))
    assert full.error is None
    assert half.token_ids == full.token_ids or (half.finish_reason == "error" and "float16" in half.error)


def test_random_weights_need_no_file_and_are_the_same_every_time(saved, start, device, tmp_path):
    saved("ernie-moe")[1].config.save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="no weights"):
        start(tmp_path)
    with pytest.raises(ConfigError, match="state_dict"):
        start(tmp_path, weights="random", state_dict={})
    first, second = (start(tmp_path, device=device, weights="random") for _ in range(2))
    assert answer(first) == answer(second) and answer(first).error is None
    for name, weight in model_of(first).named_parameters():
        if name.endswith(("bias", "norm.weight")):
            assert weight.eq(name.endswith("weight")).all(), name
        else:
            assert 0.017 < weight.std() < 0.023, name


@pytest.mark.parametrize(
    "family, changes, message",
    [
        ("llama", {"architectures": ["LamaForCausalLM"]}, "'LamaForCausalLM' is unknown.* LlamaForCausalLM"),
        ("llama", {"architectures": ["NotWrittenModel"]}, r"is unknown.* \[LlamaForCausalLM\]}. A plugin can"),
        ("llama", {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}}, "own code .* is never run"),
        ("llama", {"architectures": ["GPT2Model"], "model_type": "gpt2"}, "GPT2Model has no model file.* their head"),
        ("llama", {"architectures": ["Olmo2ForCausalLM"], "model_type": ...}, "no model_type"),
        ("llama", transformers.T5Config(architectures=["T5Model"]).to_dict(), "'T5Model' is an encoder-decoder"),
        ("llama", {"architectures": ..., "model_type": ...}, "architectures"),
        ("llama", {"num_hidden_layers": 4}, r"lacks model\.layers\.3\."),
        ("llama", {"num_hidden_layers": 2}, r"holds model\.layers\.2\."),
        ("llama", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("llama", {"hidden_size": "wide"}, "hidden_size"),
        ("llama", {"model_type": [1]}, r"model_type is \[1\]"),
        ("llama", {"dtype": [1]}, r"dtype is \[1\]"),
        ("llama", {"intermediate_size": -1}, "intermediate_size is -1"),
        ("llama", {"rope_parameters": {"rope_theta": "x"}}, "rope_theta is 'x'"),
        ("llama", {"rope_parameters": {"rope_theta": None}}, "rope_theta is null"),
        ("ernie-moe", {"moe_layer_interval": 0}, "moe_layer_interval is 0"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("llama", {"sliding_window": 32}, "sliding_window"),
        ("llama", {"attention_chunk_size": 32}, "attention_chunk_size"),
        ("llama", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("llama", {"is_causal": False}, "is_causal"),
        ("llama", {"rope_interleaved": True}, "rope_interleaved"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "alpha": 9.0}}, "alpha"),
        ("llama", {"rope_parameters": ..., "rope_scaling": {"type": "spiral", "factor": 2.0}}, "spiral"),
        ("llama", {"rope_parameters": {"rope_type": "llama3", "factor": 2.0}}, "freq_factor"),
        ("llama", {"per_layer_config": {"1": {"rms_norm_eps": 0.5}}}, "per_layer_config"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "gptq"),
        ("qwen2", {"dual_chunk_attention_config": {"chunk_size": 64}}, "dual_chunk"),
        ("qwen3", {"layer_types": ["sliding_attention"] * 3}, "sliding_attention"),
        ("qwen3", {"rope_parameters": {"full_attention": {"rope_theta": 5.0}}}, "rope_parameters"),
        ("qwen3-moe", {"num_experts_per_tok": 9}, "9 of 8"),
        ("ernie", {"use_rmsnorm": False}, "use_rmsnorm"),
        ("ernie-moe", {"use_bias": True}, "use_bias"),
        ("ernie-moe", {"moe_gate_act": "sigmoid"}, "moe_gate_act"),
        ("granite-moe", {"logits_scaling": 0.0}, "logits_scaling"),
    ],
)
def test_what_is_not_implemented_is_refused(family, changes, message, saved, start, tmp_path):
    with pytest.raises((CheckpointError, ConfigError), match=message):
        start(copy_of(saved(family)[0], tmp_path, **changes))


@pytest.mark.parametrize(
    "family, changes",
    [
        ("llama", {"rms_norm_eps": 0.01, "rope_parameters": ..., "rope_theta": 50.0, "head_dim": ...}),
        ("llama", {"rope_parameters": ..., "rope_theta": 50.0, "rope_scaling": {"type": "linear", "factor": 3.0}}),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 1e4}}),
        ("llama3", {"original_max_position_embeddings": 32}),
        ("qwen2", {"rope_parameters": YARN, "original_max_position_embeddings": 32}),
        ("qwen2", {"rope_parameters": YARN | {"beta_fast": 4.0, "beta_slow": 2.0, "truncate": False}}),
        ("qwen2", {"rope_parameters": YARN | {"attention_factor": 1.5}}),
        ("qwen2", {"rope_parameters": YARN | {"mscale": 2.0, "mscale_all_dim": 0.5}}),
        ("qwen2", {"rope_scaling": {"type": "yarn", "factor": 4.0}}),
        ("qwen2", {"sliding_window": 8, "use_sliding_window": False}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1, "layer_types": ...}),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 8}),
        ("qwen3-moe", {"num_local_experts": ..., "num_experts": 8, "norm_topk_prob": False}),
        ("ernie-moe", {"moe_norm_min": 0.9, "moe_k": 3}),
        ("ernie-moe", {"rope_parameters": ..., "rms_norm_eps": ..., "tie_word_embeddings": ...}),
        ("granite-moe", {"attention_multiplier": ..., "residual_multiplier": ...}),
    ],
)
def test_fields_mean_what_they_mean_to_transformers(family, changes, saved, start, tmp_path):
    folder = copy_of(saved(family)[0], tmp_path, **changes)
    assert_matches(answer(start(folder)), AutoModelForCausalLM.from_pretrained(folder))


@pytest.mark.parametrize(
    "family, changes",
    [
        ("qwen3", {"attention_bias": True}),
        ("qwen3-moe", {"decoder_sparse_step": 2, "attention_bias": True}),
        ("ernie", {"use_bias": True}),
        ("ernie-moe", {"moe_layer_start_index": 0, "moe_layer_interval": 2, "moe_num_shared_experts": 0}),
        ("ernie-moe", {"moe_layer_start_index": 0, "moe_layer_end_index": 1}),
        ("granite-moe", {"attention_bias": True, "tie_word_embeddings": True}),
    ],
)
def test_fields_that_change_the_tensors(family, changes, saved, start):
    folder, reference = saved(family, **changes)
    assert_matches(answer(start(folder)), reference)


@pytest.mark.parametrize(
    "name", ["Qwen2-0.5B", "Qwen2.5-7B-Instruct", "Qwen3-0.6B", "Qwen3-30B-A3B", "Qwen3-Embedding-0.6B"]
)
def test_published_qwen_tensor_lists(name):
    shapes, folder = published_shapes(name), str(PUBLISHED / name)
    model = build_model(Settings(folder), Checkpoint(folder))
    if model.config.tied_head and "lm_head.weight" not in shapes:
        model.lm_head = None
    assert LoadPlan(slots_of(model), model.weight_map(shapes), shapes).steps.keys() == shapes.keys()
