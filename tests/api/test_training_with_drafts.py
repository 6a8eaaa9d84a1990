"""Drafts, adapters, samples, updates and sleep in one runner, against a runner that is started anew without drafts."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from model_executor import SamplingParams
from model_executor.api import work
from tests.api.test_samples import routing_of
from tests.support import tiny_mtp
from tests.support.adapters import ATTENTION, MLP, by_hand
from tests.support.caches import audit, with_graphs
from tests.support.speculating import assert_same, disturbed, requests_of
from tests.support.tiny import assert_matches, token_ids

# The noise outweighs the logits, so a random drafter that shares it is often right.
HOT = SamplingParams(n=2, temperature=4, max_new_tokens=14, ignore_eos=True, logprobs=1, seed=3)
PROMPTS = [token_ids(40), token_ids(40), token_ids(5)]
PARAMS = [replace(HOT, adapter=name) for name in (None, "a", "a")]


def samples(results):
    return [sample for result in results for sample in result.samples]


@pytest.mark.slow
@pytest.mark.parametrize(("method", "ranks"), [("mtp", 1), ("auto", 1), ("ngram", 1), ("mtp", 2)])
def test_a_training_loop(start, device, tmp_path, method, ranks):
    if ranks > 1 and device != "cpu":
        pytest.skip("It has one GPU.")
    folder = tiny_mtp.save("qwen3.5-moe", tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(folder)
    by_hand(base, tmp_path / "a", 4, [*ATTENTION, "in_proj_qkv", "in_proj_b", "embed_tokens"])
    by_hand(base, tmp_path / "b", 20, [*MLP, "experts"])
    common = {"dtype": "float32", "adapters": {"a": tmp_path / "a"}, "max_num_seqs": 4, "max_num_batched_tokens": 32}
    speculation = {"method": method, "tokens": 2}
    runner = start(folder, device=device, speculation=speculation, tensor_parallel=ranks, **common)
    if ranks == 1:
        with_graphs(runner)
    running = work.generate(runner.client, PROMPTS, PARAMS)
    runner.client.submit(running.feeds)
    for _ in range(7):
        runner.client.step()
    runner.add_adapter("b", tmp_path / "b")  # Its dummy steps, and these, come between a step and its collection.
    runner.warmup()
    runner.client.step()
    admitted = work.generate(runner.client, PROMPTS, PARAMS)
    runner.remove_adapter("a")
    runner.add_adapter("a", tmp_path / "b")
    runner.sleep()
    assert_same(samples(running.answer()), samples(start(folder, **common).generate(PROMPTS, PARAMS)))

    runner.wake()
    tensors = {name: tensor * 1.1 for name, tensor in load_file(folder / "model.safetensors").items()}
    runner.update_weights(tensors)
    runner.client.submit(admitted.feeds)
    while not admitted.has_ended():
        runner.client.step()
    results, plain = samples(admitted.answer()), start(folder, state_dict=tensors, **common)
    assert_same(results, samples(plain.generate(PROMPTS, PARAMS)))
    assert method != "mtp" or sum(result.accepted_tokens for result in results) > 10
    audit(runner._parts.engine.scheduler)


@pytest.mark.slow
def test_routing_with_adapters_beside_drafts_prefix_hits_and_pauses(start, tmp_path):
    folder = tiny_mtp.save("deepseek-v3", tmp_path / "base")
    base = AutoModelForCausalLM.from_pretrained(folder)
    references = {None: base, "a": by_hand(base, tmp_path / "a", 4, [*MLP, "experts", "gate", "lm_head"])}
    sizes = {"max_num_batched_tokens": 24, "max_num_seqs": 5, "kv_cache_tokens": 256}
    runner = start(folder, dtype="float32", adapters={"a": tmp_path / "a"}, speculation="mtp", **sizes)
    prompts, _ = requests_of(3, 12)
    params = [replace(HOT, n=1, seed=i, adapter="a" if i % 2 else None, return_routing=i % 3 == 0) for i in range(12)]
    results = disturbed(runner, prompts, params, 3)
    assert any(result.accepted_tokens for result in results) and any(result.cached_tokens for result in results)
    for result, each in zip(results, params, strict=True):
        assert_matches(result, references[each.adapter])
        if each.return_routing:
            fed = result.prompt_token_ids + result.token_ids[:-1]
            assert result.routing.sort().values.tolist() == routing_of(references[each.adapter], fed)
