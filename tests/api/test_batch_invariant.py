"""`batch_invariant`, from requests to their logprobs, and what it refuses."""

from pathlib import Path

import pytest
import torch

from model_executor import ConfigError, Prompt, SamplingParams
from model_executor.api import invariance
from model_executor.bench.batchings import Batchings
from model_executor.kernels.backend import Kernel
from tests.support import adapters, tiny, tiny_delta, tiny_vl
from tests.support.invariance import Trace, sum_as_tensor_cores_do

NORM_PLUGIN = Path(__file__).parents[2] / "examples/float32_norm/float32_norm_plugin.py"
WIDE = {"hidden_size": 256, "moe_intermediate_size": 256}  # so that the tiles, and the kernels, vary with the rows
ON = {"batch_invariant": True, "dtype": "bfloat16"}


@pytest.fixture
def any_device(monkeypatch):
    monkeypatch.setattr(invariance, "require_invariant_device", lambda _: None)


@pytest.fixture
def interpreted(any_device, monkeypatch):
    """A runner on the CPU then takes the GPU's kernels. The interpreter has no bfloat16."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    sum_as_tensor_cores_do(monkeypatch)
    monkeypatch.setattr(invariance, "require_invariant_dtype", lambda _: None)
    monkeypatch.setattr(Kernel, "__call__", lambda kernel, *args, **kwargs: kernel.on_gpu()(*args, **kwargs))


def model_and_prompts(family, saved, tmp_path):
    if family != "ernie-vl":
        sizes = WIDE if family == "qwen3-moe" else {}
        return saved(family, **sizes)[0], *(Prompt(token_ids=tiny.token_ids(150, seed)) for seed in range(2))
    tiny_vl.build().save_pretrained(tmp_path)
    return tmp_path, tiny_vl.prompt(40, (1, 12, 16), 60), tiny_vl.prompt(7, (1, 8, 8), 9, seed=1)


def assert_one_result(found):
    assert (found["results"], found["replay_equal"]) == (1, True), found
    assert found["from_the_cache"]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["ernie-vl", "qwen3-moe", "gpt-oss"])
def test_random_batchings_give_one_result(start, saved, tmp_path, monkeypatch, family):
    folder, prompt, other = model_and_prompts(family, saved, tmp_path)
    runner = start(folder, **ON, device="cuda", max_num_batched_tokens=600)
    worker = runner._parts.engine.worker
    with monkeypatch.context() as patches, worker.without_graphs():
        trace = Trace(worker, prompt.token_ids, patches)
        found = Batchings(runner, prompt, other).compare(10)
    assert trace.first_fault() is None
    assert found["results"] == 1 and found["replay_equal"], "The layers agree, but the head or the logprobs do not."
    assert_one_result(Batchings(runner, prompt, other).compare(30))


@pytest.mark.slow
def test_in_the_interpreter(interpreted, start, tmp_path, monkeypatch):
    reference = tiny_vl.build(num_hidden_layers=2)
    reference.save_pretrained(tmp_path)
    runner = start(tmp_path, batch_invariant=True, dtype="float16", max_num_batched_tokens=24)
    prompt, params = tiny_vl.prompt(3, (1, 4, 6), 9), tiny_vl.params(max_new_tokens=3)
    trace = Trace(runner._parts.engine.worker, prompt.token_ids, monkeypatch)
    [alone] = runner.generate([prompt], params)
    tiny_vl.assert_matches(alone, prompt, reference, tolerance=0.02)
    [cached] = runner.generate([prompt], params)
    runner.reset_prefix_cache()
    _, chunked = runner.generate([tiny_vl.prompt(17), prompt], params)
    finished = Prompt(**vars(prompt) | {"token_ids": prompt.token_ids + alone.token_ids})
    [replayed] = runner.generate([finished], tiny_vl.params(max_new_tokens=1, prompt_logprobs=5))
    assert cached.cached_tokens and not chunked.cached_tokens
    assert trace.first_fault() is None
    assert alone.logprobs == cached.logprobs == chunked.logprobs == replayed.prompt_logprobs[-3:]


def test_the_workload_and_the_trace_see_bits_that_differ(start, saved, tmp_path, monkeypatch):
    """A CPU's float32 sums follow the batch."""
    folder, prompt, other = model_and_prompts("ernie-vl", saved, tmp_path)
    runner = start(folder, max_num_seqs=4, max_num_batched_tokens=200)
    trace = Trace(runner._parts.engine.worker, prompt.token_ids, monkeypatch)
    found = Batchings(runner, prompt, other).compare(8)
    assert "differs at position" in trace.first_fault()
    assert found["results"] > 1 and 0 < found["from_the_cache"] < 8


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({}, "a CPU"),
        ({"tensor_parallel": 2}, "tensor_parallel"),
        ({"speculation": "ngram"}, "speculation"),
        ({"adapters": {"sql": "folder"}}, "adapters"),
    ],
)
def test_refused_settings(start, saved, settings, named):
    with pytest.raises(ConfigError, match=f"batch_invariant does not cover {named}"):
        start(saved("llama")[0], **ON | settings)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("llama", {"dtype": "float32"}, "the dtype float32"),
        ("llama", {"quantization": "int8"}, "quantised weights"),
        ("llama", {"runner": "pooling"}, "only pools"),
        ("llama", {"implementation": "transformers"}, "transformers' modules"),
        ("llama", {"plugins": [NORM_PLUGIN], "layers": {"rms_norm": "float32_norm"}}, "Float32Norm"),
        ("llama", {"config_overrides": {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}}, "RoPE"),
        ("deepseek-v3", {}, "LatentAttention"),
    ],
)
def test_refused_models(any_device, start, saved, family, settings, named):
    longer = {"max_model_len": 2048} if named == "RoPE" else {}
    with pytest.raises(ConfigError, match=f"batch_invariant does not cover .*{named}"):
        start(saved(family)[0], **ON | settings | longer)


def test_a_recurrent_state_is_refused(any_device, start, tmp_path):
    tiny_delta.build(next(iter(tiny_delta.FAMILIES))).save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match=r"batch_invariant does not cover a recurrent.*GatedDeltaNet"):
        start(tmp_path, **ON)


def test_a_later_adapter_is_refused(any_device, start, saved, tmp_path):
    folder, base = saved("llama")
    adapters.by_hand(base, tmp_path, 2, adapters.ATTENTION)
    runner = start(folder, **ON)
    with pytest.raises(ConfigError, match="batch_invariant does not cover adapters"):
        runner.add_adapter("sql", tmp_path)
    assert runner.generate([[5, 6]], SamplingParams(max_new_tokens=1))[0].token_ids
