"""Folders as training leaves them give transformers' answer, or an error with the cause and the fix."""

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

from model_executor import CheckpointError, ConfigError, PoolingParams, RequestError, SamplingParams
from model_executor.loaders import load
from tests.loaders.test_loader import answer, model_of, tensors_of
from tests.support.exporting import exported
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_pooling import assert_close, hidden_of, save_bert
from tests.support.tiny_text import TEMPLATE, copy_of, with_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]


def with_tensors(folder, target, tensors):
    tensors = {key: value.clone() for key, value in tensors.items()}
    save_file(tensors, copy_of(folder, target) / "model.safetensors", {"format": "pt"})
    return target


def test_a_tied_model_with_only_its_head(saved, start, device, tmp_path):
    folder, reference = saved("llama-biases")
    tensors = tensors_of(folder)
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    with_tensors(folder, tmp_path, tensors)
    runner = start(tmp_path, device=device)
    assert_matches(answer(runner), AutoModelForCausalLM.from_pretrained(tmp_path))
    assert sum(weight.numel() for weight in model_of(runner).parameters()) == reference.num_parameters()
    [rows] = start(tmp_path, device=device, runner="pooling").pool([5, 6], PoolingParams(task="token_embed"))
    assert_close(rows, hidden_of(reference, [5, 6]))
    with pytest.raises(CheckpointError, match=r"lacks model\.embed_tokens\.weight"):
        start(tmp_path, config_overrides={"tie_word_embeddings": False})


@pytest.mark.parametrize(
    "key",
    ["model.layers.0.self_attn.rotary_emb.cos_cached", "model.rotary_emb.sin_cached", "v_head.summary.weight"],
)
def test_leftovers_are_skipped_by_name(key, saved, start, tmp_path, caplog):
    folder, reference = saved("qwen3")
    runner = start(with_tensors(folder, tmp_path, tensors_of(folder) | {key: torch.ones(1, 64)}))
    assert_matches(answer(runner), reference)
    assert f"Skipped {key}" in caplog.text


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "_orig_mod."),
        ("", "module._orig_mod."),
        ("", "base_model.model."),
        ("", "pretrained_model.base_model.model."),
        ("layers.1.", "layers.1._fsdp_wrapped_module._checkpoint_wrapped_module._orig_mod."),
        ("q_proj.", "q_proj.base_layer."),
    ],
)
def test_names_behind_wrappers(old, new, saved, start, tmp_path):
    folder, reference = saved("qwen3-moe")
    tensors = {key.replace(old, new, 1): value for key, value in tensors_of(folder).items()}
    assert_matches(answer(start(with_tensors(folder, tmp_path, tensors))), reference)


def test_the_state_dict_of_a_compiled_model(saved, start):
    folder, reference = saved("llama")
    compiled = torch.compile(reference, backend="eager")
    assert_matches(answer(start(folder, state_dict=compiled.state_dict())), reference)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("base_model.model.model.layers.0.self_attn.q_proj.lora_A.default.weight", "lora_A.*merge_and_unload"),
        ("module.lm_head.weight", r"same weights as lm_head\.weight and as module\.lm_head\.weight"),
    ],
)
def test_tensors_of_uncertain_meaning_are_refused(key, message, saved, start):
    folder = saved("llama")[0]
    with pytest.raises(CheckpointError, match=message):
        start(folder, state_dict=tensors_of(folder) | {key: torch.ones(4, 64)})


@pytest.mark.parametrize("names", [["FSDPQwen3ForCausalLM"], ["PeftModelForCausalLM"], [], None, ...])
def test_a_wrappers_architecture_or_none(names, saved, start, tmp_path, caplog):
    folder, reference = saved("qwen3")
    assert_matches(answer(start(copy_of(folder, tmp_path, architectures=names))), reference)
    assert "is read as Qwen3ForCausalLM" in caplog.text


def test_a_class_of_another_model_type_is_warned_of(saved, start, tmp_path, caplog):
    folder, reference = saved("llama")
    assert_matches(answer(start(copy_of(folder, tmp_path / "a", architectures="LlamaForCausalLM"))), reference)
    assert not caplog.records
    start(copy_of(folder, tmp_path / "b", model_type="granite"))
    assert "transformers would run it as GraniteForCausalLM" in caplog.text


def test_an_encoder_with_only_a_model_type(start, tmp_path):
    reference = save_bert(tmp_path)
    runner = start(tmp_path, config_overrides={"architectures": None})
    assert_close(runner.pool([5, 6], PoolingParams(task="token_embed"))[0], hidden_of(reference, [5, 6]))


@pytest.mark.parametrize("content", ["", " \n"])
def test_an_empty_template_is_named(content, saved, start, tmp_path, caplog):
    folder = with_tokenizer(saved("llama")[0], tmp_path)
    params = SamplingParams(temperature=0, max_new_tokens=2)
    [expected] = start(folder).chat(HELLO, params)
    (folder / "chat_template.jinja").write_text(content)
    runner = start(folder)
    assert "chat_template.jinja is empty" in caplog.text
    with pytest.raises(RequestError, match=r"chat_template\.jinja is empty.*set chat_template"):
        runner.chat(HELLO, params)
    assert runner.generate(expected.prompt_token_ids, params)[0].token_ids == expected.token_ids
    assert start(folder, chat_template=TEMPLATE).chat(HELLO, params)[0].token_ids == expected.token_ids


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize(
    ("defaults", "asked"),
    [
        ({"do_sample": False, "min_new_tokens": 10, "sequence_bias": [[[2], 50.0]]}, 5),
        ({"do_sample": False, "min_new_tokens": 10, "max_new_tokens": 5, "sequence_bias": [[[2], 50.0]]}, 20),
        ({"do_sample": False, "top_p": 0}, 5),
        ({"do_sample": False, "top_p": -1, "top_k": -5, "typical_p": 0, "min_p": 2}, 5),
        ({"do_sample": True, "top_p": 0}, 5),
        ({"do_sample": True, "top_p": 1.5, "top_k": 1}, 5),
    ],
)
def test_defaults_that_transformers_runs(defaults, asked, saved, start, device, tmp_path):
    folder, ids = copy_of(saved("llama")[0], tmp_path, "generation_config.json", **defaults), token_ids(9)
    expected = AutoModelForCausalLM.from_pretrained(folder).generate(torch.tensor([ids]), max_new_tokens=asked)
    [result] = start(folder, device=device).generate(ids, SamplingParams(max_new_tokens=asked))
    assert result.token_ids == expected[0, len(ids) :].tolist()


def test_such_a_folder_exports(saved, start, tmp_path):
    folder, reference = saved("qwen3")
    with_tensors(folder, tmp_path / "a", {f"_orig_mod.{key}": value for key, value in tensors_of(folder).items()})
    copy_of(tmp_path / "a", tmp_path / "b", architectures=["FSDPQwen3ForCausalLM"])
    exported(tmp_path / "b", tmp_path / "out")
    assert_matches(answer(start(tmp_path / "out")), reference)


def test_memory_that_the_host_refuses_is_a_message(saved, start, monkeypatch):
    monkeypatch.setattr(load, "allocate", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(ConfigError, match="the host refuses the memory"):
        start(saved("llama")[0])


@pytest.mark.parametrize("kind", ["of_its_own", ...])
@pytest.mark.parametrize(("family", "left_out"), [("gemma2", "layer_types"), ("deepseek-v3", "rope_interleave")])
def test_without_a_known_model_type_the_class_gives_the_defaults(family, left_out, kind, saved, start, tmp_path):
    """The published configs have neither key, and no tensor shows what they mean."""
    folder, reference = saved(family, **{"sliding_window": 5} if family == "gemma2" else {})
    assert_matches(answer(start(copy_of(folder, tmp_path, model_type=kind, **{left_out: ...}))), reference)
