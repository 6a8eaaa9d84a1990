"""Settings from files as people save them, from keywords and from flags."""

import math
import re
from dataclasses import fields, replace
from pathlib import Path

import pytest
import torch

from model_executor.config.settings import Settings, load_settings
from model_executor.core.errors import ConfigError
from model_executor.core.params import Sampling, SamplingParams, resolve_sampling


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **overrides):
        path = tmp_path / "run.yaml"
        path.write_bytes(text.encode(encoding))
        return load_settings(path, overrides)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings(load, encoding, newline):
    text = "model: a/b\n\nsampling:\n  stop: é  # note\n".replace("\n", newline)
    assert load(text, encoding) == Settings("a/b", sampling=SamplingParams(stop="é"))


@pytest.mark.parametrize(
    ("key", "spellings", "expected"),
    [
        ("prefix_caching", ["false", '"false"', "no", "Off", "0"], False),
        ("prefix-caching", ["FALSE"], False),
        ("max_model_len", ["32k", "32K", "32_768", "'32768'", "032768", "3.2768e4"], 32768),
        ("max_model_len", ["auto", "null", ""], None),
        ("gpu_memory_utilization", ["1e-5", ".00001"], 1e-5),
        ("dtype", ["bf16", "torch.bfloat16", "BFloat16"], "bfloat16"),
        ("plugins", ["[a.b, c]", "a.b, c"], ("a.b", "c")),
        ("plugins", ["[&a b, *a]"], ("b", "b")),
        ("quantization", ["none", "{linear: none, kv-cache: None}"], {"kv_cache": "none"}),
        ("sampling", ["{stop: [no], top-p: 1e-5}"], SamplingParams(stop="no", top_p=1e-5)),
        ("sampling", ["{stop: [010, 2024-01-01, 1., =]}"], SamplingParams(stop=["010", "2024-01-01", "1.", "="])),
        ("sampling", ["{logit_bias: {5: -.inf}}"], SamplingParams(logit_bias={5: -math.inf})),
    ],
)
def test_spellings(load, key, spellings, expected):
    for spelling in spellings:
        assert getattr(load(f"model: a/b\n{key}: {spelling}"), key.replace("-", "_")) == expected


def test_overrides_win_and_merge(load):
    text = "model: a/b\nwarmup: false\nmax_model_len: 8\nsampling: {top_k: 5, top_p: 0.5}\nlayers: {a: b}"
    expected = Settings(
        "a/b", warmup=False, sampling=SamplingParams(top_k=7, top_p=0.5), layers={"a": "b", "c": "d"}, dtype="float16"
    )
    common = {"max-model-len": "auto", "warmup": None, "layers": {"c": "d"}, "dtype": torch.half}
    for value in ({"top_k": 7}, "{top-k: 7}", SamplingParams(top_k=7)):
        assert load(text, sampling=value, **common) == expected
    assert load(text, **{"sampling.top_k": "7"}, **common) == expected
    assert replace(expected, device=torch.device("cuda", 1)).device == "cuda:1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_model_length: 5", "Did you mean 'max_model_len'"),
        ("sampling: {temprature: 1}", "'sampling.temprature'. Did you mean 'temperature'"),
        ("quantization: {liner: none}", "Did you mean 'linear'"),
        ("temperature: 1", "belongs under `sampling`"),
        ("warmup: true\nwarmup: false", "'warmup' is given twice"),
        ("prefix_caching: no\nprefix-caching: no", "'prefix_caching' is given twice"),
        ("sampling: {top_k: 1}\nsampling.top-k: 2", "'sampling.top_k' is given twice"),
        ("sampling: {top_p: 2}", "sampling: top_p is 2"),
        ("sampling: 3", "must be a mapping"),
        ("max_num_seqs: true", "max_num_seqs is True"),
        ("kv_cache_tokens: 0", "auto or a whole number"),
        ("gpu_memory_utilization: 92", "at most 1"),
        ("device: gpu", "cuda:N"),
        ("dtype: bfloat", "Did you mean 'bfloat16'"),
        ("tensor_parallel: 0", "tensor_parallel"),
        ("expert_parallel: 4", "expert_parallel"),
        ("quantization: {text_experts: 8}", "scheme's name"),
        ("quantization: {kv_cache: int4}", "fp8 or none"),
        ("\twarmup: true", "Line 2 is not valid YAML"),
        ("warmup:\xa0true\ndtype: auto", "Line 2 has a no-break space"),
        ("---\nwarmup: true", "more than one YAML document"),
        ("plugins: !!python/name:os.getcwd", "tags"),
        ("a: &a [x, x]\nb: [*a, *a]", "single value"),
        ("a: &a x\nb: &a [x]\nc: *a", "single value"),
        pytest.param(f"plugins: [&a {'x' * 30_000}{', *a' * 40}]", "aliases may repeat", id="aliases"),
        pytest.param("plugins: " + "[" * 30_000, "levels deep", id="deep"),
        pytest.param("#" * 70_000, "larger than 64 KiB", id="large"),
    ],
)
def test_errors(load, text, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        load(f"model: a/b\n{text}")


def test_sources(load, tmp_path, monkeypatch):
    folder = tmp_path / "tiny"
    folder.mkdir()
    monkeypatch.setenv("HOME", str(tmp_path))
    for settings in (load("model: tiny"), load("model: ~/tiny"), load("", model=folder), load_settings("~/tiny", {})):
        assert Path(settings.model).samefile(folder)
    assert load_settings("owner/name", {}).model == "owner/name"
    with pytest.raises(ConfigError, match=r"configs/absent\.yaml: No such file"):
        load_settings("configs/absent.yaml", {})
    with pytest.raises(ConfigError, match="No model"):
        load_settings(None, {})


def defaults_in(section):
    """A row of a table may have several keys."""
    rows = re.findall(r"^\| ((?:`\w+`,? )+)\| (?:`(.*?)` )?\|", section, re.MULTILINE)
    return {key: default for keys, default in rows for key in re.findall(r"\w+", keys)}


def test_reference_page_lists_every_key_with_its_default(load):
    page = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    settings, sampling = map(defaults_in, page.split("## Sampling"))
    assert settings.keys() == {spec.name for spec in fields(Settings)}
    assert sampling.keys() == {spec.name for spec in fields(Sampling)}
    spelt_out = load("\n".join(f"{key}: {value}" for key, value in settings.items()), model="a/b")
    assert spelt_out == Settings("a/b", quantization={"kv_cache": "none"})  # kept, to override an export's
    defaults = "".join(f"\n  {key}: {value}" for key, value in sampling.items())
    assert resolve_sampling(load(f"model: a/b\nsampling:{defaults}").sampling, {}) == Sampling()
    assert load(page.split("```yaml")[1].split("```")[0]).max_model_len == 32768
