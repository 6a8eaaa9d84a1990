"""Adapters that PEFT has written, against what PEFT computes."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from model_executor import CheckpointError, ConfigError
from model_executor.loaders import peft_files
from tests.support import tiny, tiny_delta, tiny_gemma4
from tests.support.adapters import ATTENTION, EXPERTS, MLP, assert_batch_matches, by_hand, by_peft, configure

peft = pytest.importorskip("peft")


def with_adapters(start, folder, base, tmp_path, adapters, **settings):
    references = {name: by_peft(base, tmp_path / name, **options) for name, options in adapters.items()}
    runner = start(folder, adapters={name: tmp_path / name for name in adapters}, **settings)
    return runner, references | {None: base}


@pytest.mark.parametrize("family", ["llama-biases", pytest.param("qwen3", marks=pytest.mark.slow)])
def test_three_adapters_and_the_base_share_a_batch(family, saved, start, tmp_path):
    adapters = {
        "all": {"r": 4, "lora_alpha": 12, "target_modules": "all-linear", "use_rslora": True},
        "ends": {"r": 20, "target_modules": ["embed_tokens", "lm_head", "v_proj"]},
        "some": {
            "r": 7,
            "target_modules": ["q_proj", "up_proj", "down_proj"],
            "layers_to_transform": [0, 2],
            "rank_pattern": {"up_proj": 3, r"layers\.2\..*q_proj": 18},
            "alpha_pattern": {"down_proj": 20.5},
        },
    }
    assert_batch_matches(*with_adapters(start, *saved(family), tmp_path, adapters, max_num_batched_tokens=30))


def test_three_adapters_and_the_base_share_a_batch_of_an_moe(saved, start, tmp_path):
    adapters = {
        "attention": {"r": 16, "target_modules": ATTENTION},
        "experts": {"r": 3, "target_modules": [], "target_parameters": EXPERTS, "alpha_pattern": {"gate_up_proj": 4}},
        "mixed": {"r": 5, "target_modules": r".*shared_experts\..*proj", "target_parameters": EXPERTS[1:]},
    }
    assert_batch_matches(*with_adapters(start, *saved("ernie-moe"), tmp_path, adapters))


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        *("qwen3-moe", "qwen2-moe", "mixtral", "olmoe", "granite-moe", "glm4-moe", "gpt-oss", "ernie-moe"),
        *("gemma2", "gemma3", *tiny_delta.FAMILIES),
    ],
)
def test_every_matrix_of_a_family(family, start, tmp_path):
    base = (tiny_delta if family in tiny_delta.FAMILIES else tiny).build(family)
    base.save_pretrained(tmp_path / "base")
    adapters = {"linear": {"r": 4, "target_modules": "all-linear"}}
    adapters["ends"] = {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}
    if any("experts" in name for name, _ in base.named_parameters()):
        adapters["experts"] = {"r": 3, "target_modules": [], "target_parameters": EXPERTS}
    assert_batch_matches(*with_adapters(start, tmp_path / "base", base, tmp_path, adapters))


@pytest.mark.slow
def test_latent_attention_but_for_its_heads_matrices(saved, start, tmp_path):
    folder, base = saved("deepseek-v3")
    adapters = {"a": {"r": 4, "target_modules": "all-linear", "exclude_modules": ["kv_b_proj"]}}
    runner, references = with_adapters(start, folder, base, tmp_path, adapters)
    by_peft(base, tmp_path, target_modules=["kv_b_proj"])
    with pytest.raises(CheckpointError, match=r"kv_b_proj.*not implemented"):
        runner.add_adapter("b", tmp_path)
    assert_batch_matches(runner, references)


@pytest.mark.slow
@pytest.mark.parametrize("moe", [False, True])
def test_gemma4(moe, start, tmp_path):
    base = tiny_gemma4.save(tmp_path / "base", moe=moe, tower=False)
    adapters = {"a": {"r": 4, "target_modules": ATTENTION + MLP, "target_parameters": EXPERTS if moe else None}}
    adapters["linear"] = {"r": 2, "target_modules": "all-linear"}
    assert_batch_matches(*with_adapters(start, tmp_path / "base", base, tmp_path, adapters))


@pytest.mark.slow
def test_rearranged_rows_and_a_tied_head_are_cut_for_each_rank(start, tmp_path):
    base = tiny_delta.build("qwen3.5-moe", tie_word_embeddings=True)
    base.save_pretrained(tmp_path / "base")
    adapters = {"linear": {"r": 4, "target_modules": "all-linear", "target_parameters": EXPERTS}}
    adapters["ends"] = {"r": 2, "target_modules": ["embed_tokens", "lm_head"]}
    assert_batch_matches(*with_adapters(start, tmp_path / "base", base, tmp_path, adapters, tensor_parallel=2))


def test_a_tied_adapter(saved, start, tmp_path):
    adapters = {"tied": {"r": 4, "target_modules": ["embed_tokens"], "ensure_weight_tying": True}}
    assert_batch_matches(*with_adapters(start, *saved("llama-biases"), tmp_path, adapters))


def test_tensors_that_the_config_does_not_target_are_left_out_as_by_peft(saved, start, tmp_path, caplog):
    folder, base = saved("llama")
    by_peft(base, tmp_path, r=4, target_modules=ATTENTION + MLP)
    configure(tmp_path, layers_to_transform=1, layers_pattern="layers", exclude_modules=["up_proj"])
    reference = peft.PeftModel.from_pretrained(tiny.build("llama"), tmp_path)
    assert_batch_matches(start(folder, adapters={"a": tmp_path}), {"a": reference})
    assert "does not target" in caplog.text


@pytest.mark.parametrize("version", ["0.18.1", "0.19.0"])
def test_experts_as_older_releases_of_peft_saved_them(version, saved, start, tmp_path):
    """Those took a stack's outputs for its inputs. Here gate_up_proj is square, so only the version tells."""
    folder, base = saved("olmoe", intermediate_size=32)
    reference = by_peft(base, tmp_path, r=3, target_modules=[], target_parameters=EXPERTS)
    tensors = load_file(tmp_path / "adapter_model.safetensors")
    for key in [key for key in tensors if "lora_A" in key]:
        a, b = tensors[key].unflatten(0, (8, 3)), tensors[key.replace("lora_A", "lora_B")].unflatten(1, (3, 8))
        tensors[key] = b.permute(2, 1, 0).flatten(0, 1).contiguous()
        tensors[key.replace("lora_A", "lora_B")] = a.permute(2, 1, 0).flatten(1).contiguous()
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    configure(tmp_path, peft_version=version)
    assert_batch_matches(start(folder, adapters={"a": tmp_path}), {"a": reference})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "use_dora.*DoRA is not implemented"),
        ({"peft_type": "IA3"}, "peft_type: 'IA3'"),
        ({"bias": "all"}, "bias: 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights: 'pissa'"),
        ({"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ({"an_option_of_next_year": 1}, "an_option_of_next_year"),
        ({"r": 0}, "r: 0, which is not valid"),
        ({"alpha_pattern": {"(": 1}}, "alpha_pattern.*not valid"),
        ({"r": 5}, r"factors \[4, 64\] and \[64, 4\].*another base"),
        ({"target_modules": ["nothing"]}, "holds no lora_A"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(changes, message, saved, start, tmp_path):
    folder, base = saved("llama")
    by_hand(base, tmp_path, 4, ["q_proj"])
    configure(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        start(folder, adapters={"a": tmp_path})


def test_bad_tensors_are_refused_and_change_nothing(saved, start, tmp_path):
    folder, base = saved("llama")
    runner, references = with_adapters(start, folder, base, tmp_path, {"good": {"target_modules": ["embed_tokens"]}})
    path = tmp_path / "good" / "adapter_model.safetensors"
    content, good = path.read_bytes(), load_file(path)
    table = "base_model.model.model.embed_tokens."
    missing = "base_model.model.model.layers.7.self_attn.q_proj."
    configure(path.parent, target_modules=None)
    for changes, message in [
        ({f"{table}base_layer.weight": good[f"{table}base_layer.weight"] + 1}, "embed_tokens.weight, which is neither"),
        ({f"{table}lora_embedding_A": good[f"{table}lora_embedding_A"] * torch.nan}, "NaN"),
        ({f"{missing}lora_A.weight": torch.ones(8, 64)}, "lacks the two matrices"),
        ({f"{missing}lora_{half}.weight": torch.ones(8, 8) for half in "AB"}, "layers.7.*no matrix of this model"),
    ]:
        save_file(good | changes, path)
        with pytest.raises(CheckpointError, match=message):
            runner.add_adapter("bad", path.parent)
    path.write_bytes(content[:-9])
    with pytest.raises(CheckpointError, match="truncated"):
        runner.add_adapter("bad", path.parent)
    path.rename(path.with_suffix(".bin"))
    with pytest.raises(CheckpointError, match=r"has no adapter_model\.safetensors"):
        runner.add_adapter("bad", path.parent)
    assert runner.adapters == ["good"]
    assert_batch_matches(runner, references)


@pytest.mark.parametrize(
    ("rank", "extra", "free", "error", "message"),
    [
        (5, {}, 2**30, CheckpointError, r"factors \[4, 64\] and \[64, 4\]"),
        (4, {"lm_head.weight": torch.ones(3, 3)}, 2**30, CheckpointError, "lm_head.weight, which is neither"),
        (4, {"lm_head.weight": torch.ones(2**19)}, 2**22, ConfigError, "has 2 MiB, .* half of the 4 MiB"),
    ],
)
def test_a_wrong_or_huge_file_is_refused_unread(rank, extra, free, error, message, saved, start, tmp_path, monkeypatch):
    folder, base = saved("llama")
    by_hand(base, tmp_path, 4, ["q_proj"])
    configure(tmp_path, r=rank)
    path = tmp_path / "adapter_model.safetensors"
    save_file(load_file(path) | extra, path)
    runner = start(folder)
    monkeypatch.setattr(peft_files, "free_bytes_with_swap", lambda: free)
    monkeypatch.setattr(peft_files.StoredAdapter, "read", lambda self: pytest.fail("The file was read."))
    with pytest.raises(error, match=message):
        runner.add_adapter("a", tmp_path)
    with pytest.raises(error, match=message):
        start(folder, adapters={"a": tmp_path})
