"""Sampling and pooling parameters: checks, normal forms and the order of defaults."""

import math
import subprocess
import sys
from dataclasses import fields, replace

import numpy as np
import pytest

from model_executor.core.errors import CheckpointError, RequestError
from model_executor.core.generation_config import generation_defaults
from model_executor.core.params import PoolingParams, Sampling, SamplingParams, resolve_sampling

BAD = {
    "adapter": ["", 1],
    "n": [0, 1.5, True, 10**9],
    "return_routing": [1, "a"],
    "typical_p": [0, 1.5, "a"],
    "no_repeat_ngram_size": [-1, 1.5],
    "min_length": [-1, "a"],
    "sequence_bias": [5, "ab", [[[1], "a"]], [[[], 1.0]], [[[-1], 1.0]], [[1, 2, 3]], [[[1], math.inf]]],
    "bad_words_ids": [5, [5], [[]], [["a"]], "ab"],
    "suppress_tokens": [[-1], "a"],
    "begin_suppress_tokens": [[1.5], "a"],
    "forced_eos_token_id": [-1, "a"],
    "num_beams": [0, "a"],
    "ignore_generation_keys": [5, [5]],
    "temperature": [-0.1, math.nan, math.inf, True, "1", 10**400],
    "top_k": [0.01, -2, True, math.inf],
    "top_p": [0, 1.01, math.nan],
    "min_p": [-0.1, 2],
    "repetition_penalty": [0, math.inf],
    "frequency_penalty": [2.5],
    "presence_penalty": [-2.5],
    "min_new_tokens": [-1],
    "max_new_tokens": [0, 1.5],
    "stop": ["", ["a", ""], [1], b"a", 3],
    "stop_token_ids": [[-1], [1.5], "12", [True], np.array(1.5)],
    "ignore_eos": [1, "false"],
    "seed": [0.5, "1"],
    "logit_bias": [[1], {-1: 0}, {"a": 0}, {1: math.inf}, {1: math.nan}, {1: 1e300}, {1: 0, "1": 1}],
    "logprobs": [-1, True],
    "prompt_logprobs": [-1],
    "return_hidden_states": ["yes"],
    "json_schema": ["{", "[]", {"a": object()}, "[" * 100_000],
    "guided_choice": ["a", [], [""], [1], ["a" * 70_000]],
    "guided_regex": ["", 1, "a" * 70_000],
    "guided_grammar": ["", ["a"]],
    "bad_words": [[""], [1]],
    "include_stop_str_in_output": [1],
    "skip_special_tokens": ["no"],
    "logits_processor": ["f"],
}


@pytest.mark.parametrize("name", [spec.name for spec in fields(SamplingParams)])
def test_bad_value_names_its_field(name):
    for value in BAD[name]:
        with pytest.raises(RequestError, match=rf"^{name} is .{{1,100}}, but must be"):
            SamplingParams(**{name: value})


def test_values_take_plain_types():
    params = SamplingParams(
        temperature=np.float32(0.5),
        top_k=np.int64(-1),
        stop="end",
        stop_token_ids=np.array([3, 4]),
        ignore_eos=np.True_,
        seed=-(2**70),
        logit_bias={"7": -math.inf, np.int32(8): 1},
        json_schema='{"type": "object"}',
    )
    expected = {
        "temperature": 0.5,
        "top_k": 0,
        "stop": ("end",),
        "stop_token_ids": (3, 4),
        "ignore_eos": True,
        "seed": -(2**70),
        "logit_bias": {7: -math.inf, 8: 1.0},
        "json_schema": {"type": "object"},
    }
    assert repr(params.given()) == repr(expected)
    assert replace(params) == params


def test_first_given_value_wins_even_if_it_is_zero_or_empty():
    request = SamplingParams(temperature=0, stop=[])
    runner = SamplingParams(temperature=0.8, top_k=-1, stop="x")
    checkpoint = SamplingParams(top_k=20, top_p=0.9)
    assert resolve_sampling(request, checkpoint.given() | runner.given()) == Sampling(temperature=0, top_p=0.9)
    assert [spec.name for spec in fields(Sampling)] == [spec.name for spec in fields(SamplingParams)]


def test_lengths_must_agree_across_layers():
    with pytest.raises(RequestError, match=r"min_new_tokens is 5.*max_new_tokens.*4"):
        resolve_sampling(SamplingParams(min_new_tokens=5), {"max_new_tokens": 4})


def test_generation_config():
    config = {"temperature": 0.7, "top_k": 20, "stop_strings": "x", "suppress_tokens": [5], "eos_token_id": 2}
    expected = SamplingParams(temperature=0.7, top_k=20, stop="x", suppress_tokens=[5])
    assert generation_defaults(config) == expected.given()
    assert generation_defaults(config | {"do_sample": False}) == replace(expected, temperature=0).given()
    for name in ("top_p", "suppress_tokens"):
        with pytest.raises(CheckpointError, match=f"generation config: {name} is"):
            generation_defaults({name: "x"})


def test_pooling_params():
    assert PoolingParams(pooling="CLS").pooling == "cls"
    for name, value in {"task": "embedd", "pooling": "max", "normalize": 1, "dimensions": 0}.items():
        with pytest.raises(RequestError, match=f"^{name} is"):
            PoolingParams(**{name: value})


def test_settings_load_without_torch():
    code = "import sys, model_executor.config.settings; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
