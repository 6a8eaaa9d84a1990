"""Faults of other engines that cut across the loader, the settings, plugins, warm-up and the server."""

from dataclasses import fields

import pytest
import torch
from PIL import Image

from model_executor import ConfigError, Prompt, Runner, SamplingParams
from model_executor.cli import _parse, main
from model_executor.cli.options import settings_of
from model_executor.config.settings import Settings, load_settings
from tests.core.test_registry import PLUGIN, restored_registries  # noqa: F401
from tests.loaders.test_plugins import install  # noqa: F401
from tests.support import tiny_vl
from tests.support.serving import hosted
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_text import copy_of
from tests.worker.test_readiness import no_surprises

ONE_IMAGE = [5, tiny_vl.IMAGE_START, tiny_vl.IMAGE, tiny_vl.IMAGE_END]
TIED = {"tie_word_embeddings": True}
ROPE = {"rope_type": "default", "rope_theta": 5e5, "mrope_section": [12, 12, 8]}


@pytest.mark.parametrize("top", [False, True], ids=["text_config", "top level"])
def test_a_head_that_is_tied_in_one_place_only(top, tmp_path, start):
    reference, given = tiny_vl.build(), tiny_vl.prompt(9)
    reference.save_pretrained(tmp_path / "saved")
    text = reference.config.to_dict()["text_config"]
    text.pop("tie_word_embeddings", None)
    changes = {"tie_word_embeddings": True if top else ..., "text_config": text | ({} if top else TIED)}
    runner = start(copy_of(tmp_path / "saved", tmp_path / "changed", **changes))
    tiny_vl.assert_matches(runner.generate(given, tiny_vl.params())[0], given, reference)


@pytest.mark.parametrize("name", [spec.name for spec in fields(Settings) if spec.default is True])
def test_false_is_never_dropped(name, tmp_path):
    def load(text):
        (tmp_path / "run.yaml").write_text(f"model: a/b\n{text}")
        return load_settings(tmp_path / "run.yaml", {})

    dashed = name.replace("_", "-")
    for value in ("false", '"false"', "no"):
        assert getattr(load(f"{name}: {value}"), name) is getattr(load(f"{dashed}: {value}"), name) is False
        with pytest.raises(ConfigError, match="twice"):
            load(f"{name}: {value}\n{dashed}: {value}")


def test_both_flag_forms_and_no_flag_that_goes_unread(tmp_path, capsys):
    (config := tmp_path / "run.yaml").write_text("model: a/b\nsampling:\n  top_k: 3\n  seed: 1\n")
    for flags in (["--sampling", "{seed: 2}"], ["--sampling={seed: 2}"], ["--seed", "2"], ["--seed=2"]):
        assert settings_of(_parse(["run", str(config), *flags])).sampling == SamplingParams(top_k=3, seed=2)
    for flag, named in ((f"--config={config}", "--config"), ("--sampling={sed: 2}", "sed"), ("--samplin=", "samplin")):
        assert main(["run", str(config), "Hi", flag]) == 2 and named in capsys.readouterr().err


@pytest.mark.parametrize("way", ["script", "entry point", "yaml"])
def test_a_registered_model_runs_offline_and_served(way, install, saved, tmp_path):  # noqa: F811
    folder, reference = saved("llama")
    copy_of(folder, tmp_path / "house", architectures=["HouseForCausalLM"])
    if way == "script":
        exec(PLUGIN, {"__name__": "__main__"})
    elif way == "entry point":
        install("served", PLUGIN)
    else:
        install("unused", "")
        (tmp_path / "named_plugin.py").write_text(PLUGIN)
    (tmp_path / "run.yaml").write_text(f"model: house\nplugins: [{'named_plugin' * (way == 'yaml')}]")
    with Runner.from_yaml(tmp_path / "run.yaml", device="cpu", warmup=False, max_num_seqs=2) as runner:
        (result,) = runner.generate(token_ids(9), SamplingParams(seed=0, max_new_tokens=4, logprobs=3))
        assert_matches(result, reference)
        with hosted(runner) as api:
            assert api.complete(token_ids(9), seed=0, max_tokens=4).choices[0].token_ids == result.token_ids


@pytest.mark.gpu
def test_a_pooling_runner_is_ready_for_its_first_requests(tmp_path, start, monkeypatch):
    shape = {"hidden_size": 704, "num_attention_heads": 11, "num_key_value_heads": 1}
    tiny_vl.build(rope_parameters=ROPE, **shape).save_pretrained(tmp_path)
    with no_surprises(start, tmp_path, monkeypatch, runner="pooling") as runner:
        assert runner.embed(token_ids(17)).isfinite().all()
        assert runner.embed(Prompt(token_ids=ONE_IMAGE, images=[Image.new("RGB", (448, 308))])).isfinite().all()
        session = runner.session()
        for ids in (token_ids(5), [5], [tiny_vl.IMAGE_START]):
            session.step(token_ids=ids)


@pytest.mark.gpu
def test_a_cache_that_fills_the_card_leaves_room_for_logprobs_and_images(tmp_path, start):
    shape = {"hidden_size": 512, "num_attention_heads": 8, "num_key_value_heads": 8, "num_hidden_layers": 12}
    model = tiny_vl.build(vocab_size=151_936, max_position_embeddings=32_768, rope_parameters=ROPE, **shape)
    model.save_pretrained(tmp_path)
    limits = {"max_num_seqs": 256, "kv_cache_tokens": "auto", "gpu_memory_utilization": 0.95}
    runner = start(tmp_path, device="cuda", dtype="bfloat16", warmup=True, **limits)
    assert runner._parts.engine.cache.total * 16 < 256 * 32_768, "The card did not limit the cache."
    torch.cuda.reset_peak_memory_stats()
    few, penalties = {"max_new_tokens": 4, "ignore_eos": True}, {"frequency_penalty": 0.5, "presence_penalty": 0.5}
    pictures = [Image.new("RGB", (5000, 5000)), *(Image.new("L", (896, 896), shade) for shade in range(32))]
    for prompts, options in (
        ([token_ids(2048, seed) for seed in range(4)], {"prompt_logprobs": 20, "logprobs": 20}),
        ([token_ids(9, seed) for seed in range(256)], {"top_p": 0.9, "repetition_penalty": 1.2, **penalties}),
        ([Prompt(token_ids=ONE_IMAGE, images=[picture]) for picture in pictures], {}),
    ):
        assert {result.finish_reason for result in runner.generate(prompts, SamplingParams(**few, **options))} == {
            "length"
        }
    assert torch.cuda.max_memory_allocated() <= runner.planned_memory.peak
