"""Warm-up and dummy runs: what they run, and that they leave no trace."""

import random

import numpy as np
import pytest
import torch

from model_executor import ConfigError, RequestError, SamplingParams
from model_executor.models import Model
from model_executor.worker.sampler import Sampler
from tests.support import tiny_vl
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_pooling import save_bert

POOLERS = ["pooler:embed", "pooler:token_embed"]
SEEDED = SamplingParams(seed=1, max_new_tokens=8, ignore_eos=True, logprobs=2)


def kinds(runner):
    return [run.kind for run in runner.warmup_report if run.kind not in ("kernels", "graphs")]


@pytest.mark.parametrize(
    ("setting", "expected"), [("auto", ["sampler", *POOLERS]), ("generate", ["sampler"]), ("pooling", POOLERS)]
)
def test_a_dummy_run_for_each_task_at_the_largest_batch(setting, expected, saved, start, device, monkeypatch):
    if setting == "pooling":
        monkeypatch.setattr(Sampler, "sample", None)
    runner = start(saved("qwen2")[0], device=device, runner=setting, warmup=True, max_num_seqs=12)
    assert kinds(runner) == ["forward", *expected]
    runs = [run for run in runner.warmup_report if run.kind in expected]
    assert all(run.size == 12 and run.seconds > 0 and run.peak_memory > 0 for run in runs)
    assert (runner.planned_memory is None) == (device == "cpu")


def test_classifiers_and_vision_have_their_runs(tmp_path, start, device):
    save_bert(tmp_path / "bert", "BertForSequenceClassification", num_labels=1)
    runner = start(tmp_path / "bert", device=device, warmup=True)
    assert kinds(runner) == ["forward", *POOLERS, "pooler:classify", "pooler:score"]
    tiny_vl.build().save_pretrained(tmp_path / "vl")
    assert kinds(start(tmp_path / "vl", device=device, warmup=True)) == ["forward", "sampler", *POOLERS, "vision"]


def test_dummy_runs_on_request(saved, start, device):
    runner = start(saved("qwen2")[0], device=device)
    runs = [runner.dummy_sampler_run(256), runner.dummy_pooler_run(256), runner.dummy_pooler_run(3, task="token_embed")]
    assert [(run.kind, run.size) for run in runs] == [("sampler", 256), (POOLERS[0], 256), (POOLERS[1], 3)]
    assert runner.warmup_report == runs
    assert runner.warmup() is runner.warmup_report and kinds(runner) == ["forward", "sampler", *POOLERS]


def test_bad_dummy_runs(saved, start):
    runner = start(saved("qwen2")[0], runner="pooling")
    with pytest.raises(RequestError, match="'generate' is not supported"):
        runner.dummy_sampler_run(4)
    with pytest.raises(RequestError, match="'score' is not supported"):
        runner.dummy_pooler_run(4, task="score")
    with pytest.raises(RequestError, match="1 or more"):
        runner.dummy_pooler_run(0)
    assert runner.warmup_report == []


def test_dummy_runs_leave_no_trace(saved, start, device):
    folder, reference = saved("ernie-moe")
    runner, prompt = start(folder, device=device), token_ids(40)
    [before] = runner.generate(prompt, SEEDED)
    session, stream = runner.session(), runner.stream(prompt, SEEDED)
    session.step(token_ids=prompt)
    expected, pieces = session.fork().step(token_ids=[5]), [next(stream)]
    scheduler = runner._parts.engine.scheduler

    def state():
        generators = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device == "cuda" else [])]
        randoms = [each.tolist() for each in generators], random.getstate(), np.random.get_state()[1].tolist()
        return randoms, scheduler.cache.free, dict(scheduler.cache.pools[0]._unit_of), scheduler.preemptions

    untouched = state()
    runner.warmup()
    assert state() == untouched
    assert [token for piece in (*pieces, *stream) for token in piece.token_ids] == before.token_ids
    assert torch.equal(session.step(token_ids=[5]), expected)
    [after] = runner.generate(prompt, SEEDED)
    assert after.cached_tokens == 32
    assert_matches(after, reference)


@pytest.mark.parametrize(
    ("owner", "method", "message"),
    [
        (Sampler, "sample", "sampler run of size 16 ran out of memory. Lower max_num_seqs"),
        (Model, "pool", "pooler:embed run of size 16 ran out of memory. Lower max_num_seqs"),
    ],
)
def test_out_of_memory_names_the_setting(owner, method, message, saved, start, monkeypatch):
    def exhausted(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, method, exhausted)
    with pytest.raises(ConfigError, match=message):
        start(saved("qwen2")[0], warmup=True)


def test_a_dummy_run_that_no_machine_could_hold(saved, start, device):
    runner = start(saved("qwen2")[0], device=device)
    with pytest.raises(ConfigError, match="ran out of memory"):
        runner.dummy_sampler_run(2**50)
    assert runner.generate([5], SEEDED)[0].finish_reason == "length"
