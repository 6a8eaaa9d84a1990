"""`n` samples of one prompt, and the routing that a trainer replays."""

from dataclasses import replace

import pytest
import torch

from model_executor import ConfigError, RequestError, SamplingParams
from tests.support import tiny, tiny_delta
from tests.support.caches import audit, with_graphs
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_pooling import assert_close, hidden_of

PARAMS = SamplingParams(n=4, seed=3, max_new_tokens=4, ignore_eos=True, logprobs=1)
EVERY_ROW = replace(PARAMS, prompt_logprobs=1, return_hidden_states=True, return_routing=True)


def count_rows(runner, monkeypatch):
    worker, rows = runner._parts.engine.worker, []
    run = worker.run
    monkeypatch.setattr(worker, "run", lambda step, fill: rows.append(step.rows) or run(step, fill))
    return rows


@torch.no_grad()
def routing_of(reference, ids):
    """What transformers' routers hand to their experts."""
    chosen = []
    stacks = [module for name, module in reference.named_modules() if name.endswith(".experts")]
    hooks = [stack.register_forward_pre_hook(lambda _, given: chosen.append(given[1])) for stack in stacks]
    reference(torch.tensor([ids]))
    for hook in hooks:
        hook.remove()
    return torch.stack(chosen, 1).sort().values.tolist()


def assert_every_row_matches(result, reference):
    for sample in result.samples:
        fed = sample.prompt_token_ids + sample.token_ids[:-1]
        assert_matches(sample, reference)
        assert len(sample.prompt_logprobs) == len(sample.prompt_token_ids)
        assert_close(sample.hidden_states, hidden_of(reference.model, fed), 1e-3)
        assert sample.routing.sort().values.tolist() == routing_of(reference, fed)


def test_each_sample_is_what_its_seed_gives_alone(saved, start):
    runner, prompts = start(saved("llama")[0]), [token_ids(70), token_ids(3)]
    results = runner.generate(prompts, PARAMS)
    for prompt, result in zip(prompts, results, strict=True):
        alone = runner.generate([prompt] * 4, [replace(PARAMS, n=None, seed=3 + index) for index in range(4)])
        assert [sample.token_ids for sample in result.samples] == [each.token_ids for each in alone]
        assert result.token_ids == alone[0].token_ids != alone[1].token_ids
        assert alone[0].samples == [alone[0]]
    ended = dict(runner.as_completed([(index, prompt, PARAMS) for index, prompt in enumerate(prompts)]))
    assert [[each.token_ids for each in ended[index].samples] for index in (0, 1)] == [
        [each.token_ids for each in result.samples] for result in results
    ]
    with pytest.raises(RequestError, match="a stream has one answer"):
        runner.stream([5], PARAMS)
    with pytest.raises(ConfigError, match="n cannot have a default"):
        start(saved("llama")[0], sampling={"n": 2})


@pytest.mark.parametrize("caching", [False, True])
def test_sixteen_samples_compute_a_long_prompt_once(caching, saved, start, monkeypatch):
    runner = start(saved("llama", max_position_embeddings=4096, num_hidden_layers=1)[0], prefix_caching=caching)
    rows = count_rows(runner, monkeypatch)
    params = replace(PARAMS, n=16, max_new_tokens=1)
    [result] = runner.generate([token_ids(2048)], params)
    assert sum(rows) == 2048 + 15 * 16
    assert [sample.cached_tokens for sample in result.samples] == [0] + [2032] * 15
    assert runner.generate([token_ids(2048)], replace(params, n=2))[0].cached_tokens == 2032 * caching
    audit(runner._parts.engine.scheduler)


def test_samples_share_the_prompts_logprobs_hidden_states_and_routing(saved, start, device, monkeypatch):
    folder, reference = saved("ernie-moe")
    runner = start(folder, device=device, max_num_batched_tokens=64)
    with_graphs(runner)
    rows = count_rows(runner, monkeypatch)
    [result] = runner.generate([token_ids(150)], EVERY_ROW)
    assert sum(rows) == 150 + 3 * 6 + 4 * 3
    assert_every_row_matches(result, reference)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    [
        "qwen3-moe",
        "qwen2-moe",
        "mixtral",
        "olmoe",
        "granite-moe",
        "glm4-moe",
        "gpt-oss",
        "deepseek-v3",
        "qwen3-next",
        "qwen3.5-moe",
    ],
)
def test_every_familys_routing_is_that_of_transformers_routers(family, start, tmp_path, monkeypatch):
    reference = (tiny_delta if family in tiny_delta.FAMILIES else tiny).build(family)
    reference.save_pretrained(tmp_path)
    runner = start(tmp_path, prefix_caching=False, max_num_batched_tokens=64)
    rows = count_rows(runner, monkeypatch)
    for result in runner.generate([token_ids(150), token_ids(1)], EVERY_ROW):
        assert_every_row_matches(result, reference)
    assert sum(rows) <= 150 + 3 * 31 + 4 + 8 * 3


def test_samples_that_are_preempted_keep_their_rows(saved, start):
    folder, reference = saved("ernie-moe")
    runner = start(folder, kv_cache_tokens=128, prefix_caching=False)
    [result] = runner.generate([token_ids(75)], replace(EVERY_ROW, max_new_tokens=10))
    assert runner.client.load().preemptions
    assert_every_row_matches(result, reference)
