"""Steps that are padded for a graph, what a step returns, and prefixes that are still being computed."""

import pytest
import torch

from model_executor import RequestError, SamplingParams
from model_executor.models import CausalLM
from model_executor.models.llama import Llama
from model_executor.worker import shared_prefix
from tests.support import tiny_vl
from tests.support.caches import step_shapes, with_graphs
from tests.support.tiny import assert_matches, token_ids

PARAMS = SamplingParams(temperature=0, max_new_tokens=6, ignore_eos=True, logprobs=2)


def test_short_steps_of_any_rows_are_graphed(saved, start, device, monkeypatch):
    folder, reference = saved("ernie-moe")
    runner = start(folder, device=device, max_num_batched_tokens=40)
    with_graphs(runner)
    worker, steps = runner._parts.engine.worker, []
    run = worker.run
    monkeypatch.setattr(worker, "run", lambda step, fill: steps.append(step) or run(step, fill))
    results = runner.generate([token_ids(length) for length in (1, 2, 3, 17, 50, 9, 33, 5, 1, 4, 2)], PARAMS)
    for result in results:
        assert_matches(result, reference)
    assert all(step.graphed for step in steps)
    assert {step.shape.decodes is None for step in steps if step.rows < step.shape.rows} == {False, True}
    fed = sum(len(result.prompt_token_ids) + 5 for result in results)
    assert worker.model.layers[1].mlp.tally.sum() == 2 * fed  # no row of padding


def test_a_long_step_of_a_small_model_is_graphed_if_it_is_full(saved, start, device, monkeypatch):
    folder, reference = saved("ernie-moe")
    monkeypatch.setattr("model_executor.api.startup._CPU_STEP_TOKENS", 2100)
    runner = start(folder, device=device, max_num_batched_tokens=2100, max_num_seqs=32, kv_cache_tokens=8192)
    with_graphs(runner)
    worker, steps = runner._parts.engine.worker, []
    run = worker.run
    monkeypatch.setattr(worker, "run", lambda step, fill: steps.append(step) or run(step, fill))
    for result in runner.generate([[first, *token_ids(129)] for first in range(3, 35)], PARAMS):
        assert_matches(result, reference)
    assert [(step.rows, step.graphed) for step in steps[:2]] == [(2100, True), (2076, False)]


@pytest.mark.parametrize(("warmup", "tied"), [(False, True), (True, False)])
def test_decoding_steps_draw_in_a_graph(saved, start, device, monkeypatch, warmup, tied):
    """Eleven requests that end one by one, so that some steps are padded."""
    folder, reference = saved("llama", tie_word_embeddings=tied)
    cases = [{"temperature": 0, "repetition_penalty": 1.3}, {"top_p": 0.7}, {"frequency_penalty": 2}, {"top_k": 5}]
    cases += [{"logit_bias": {5: 4.0}}, {"min_new_tokens": 3}, *[{}] * 5]
    common = {"temperature": 1, "ignore_eos": True}
    params = [SamplingParams(**common | case, seed=row, max_new_tokens=24 - row) for row, case in enumerate(cases)]
    prompts = [token_ids(3 + row) for row in range(len(cases))]
    runner = start(folder, device=device, warmup=warmup, max_num_seqs=16)
    with runner.client.without_graphs():
        expected = runner.generate(prompts, params)
    with_graphs(runner)
    sampler, apart = runner._parts.engine.worker.sampler, []
    sample = sampler.sample
    monkeypatch.setattr(sampler, "sample", lambda *given: apart.append(given) or sample(*given))
    results = runner.generate(prompts, params)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert len(apart) == 3  # the prompts' step, and the two others that `min_new_tokens` holds for
    theirs = reference.generate(
        torch.tensor(prompts[:1]), do_sample=False, repetition_penalty=1.3, max_new_tokens=24, eos_token_id=None
    )
    assert results[0].token_ids == theirs[0, 3:].tolist()


def test_a_model_with_its_own_logits_draws_outside_the_graphs(saved, start, device, monkeypatch):
    logits = CausalLM.logits

    def on_the_host(model, hidden):
        return logits(model, hidden).cpu().index_fill(1, torch.tensor(9), 1e4).to(hidden.device)

    monkeypatch.setattr(Llama, "logits", on_the_host, raising=False)
    runner = start(saved("llama")[0], device=device)
    captured = with_graphs(runner)
    assert runner.generate(token_ids(4), SamplingParams(max_new_tokens=4))[0].token_ids == [9] * 4
    assert step_shapes(captured) == list(captured)


def test_steps_with_images_are_graphed(tmp_path, start, device):
    tiny_vl.build().save_pretrained(tmp_path)
    prompts = [tiny_vl.prompt(3, (1, 4, 6), 5), token_ids(7), tiny_vl.prompt(1, (1, 2, 2), 1)]
    plain = start(tmp_path).generate(prompts, PARAMS)
    runner = start(tmp_path, device=device, max_num_batched_tokens=9)
    captured = with_graphs(runner)
    for result, expected in zip(runner.generate(prompts, PARAMS), plain, strict=True):
        assert result.token_ids == expected.token_ids
        assert result.logprobs == [pytest.approx(row, abs=1e-3) for row in expected.logprobs]
    assert any(shape.typed for shape in step_shapes(captured))


def test_return_routing_gives_the_experts_that_transformers_chooses(saved, start, device):
    folder, reference = saved("ernie-moe")
    runner = start(folder, device=device, max_num_batched_tokens=13)
    with_graphs(runner)
    for result in runner.generate([token_ids(30), token_ids(4)], SamplingParams(return_routing=True, **PARAMS.given())):
        chosen = []
        banks = [module for name, module in reference.named_modules() if name.endswith(".experts")]
        hooks = [bank.register_forward_pre_hook(lambda _, given, to=chosen: to.append(given[1])) for bank in banks]
        reference(torch.tensor([result.prompt_token_ids + result.token_ids[:-1]]))
        for hook in hooks:
            hook.remove()
        assert result.routing.sort().values.tolist() == torch.stack(chosen, 1).sort().values.tolist()
    with pytest.raises(RequestError, match="needs a model with experts"):
        start(saved("llama")[0]).generate([5], SamplingParams(return_routing=True))


def test_a_shared_prefix_is_computed_once_and_others_pass_meanwhile(saved, start, device):
    folder, reference = saved("llama")
    runner, stem = start(folder, device=device, max_num_batched_tokens=96), token_ids(200)
    prompts = [*(stem + token_ids(5, seed) for seed in range(4)), token_ids(3)]
    jobs = [(index, prompt, PARAMS) for index, prompt in enumerate(prompts)]
    results = dict(runner.as_completed(jobs))
    assert [results[index].cached_tokens for index in range(5)] == [0, 192, 192, 192, 0]
    assert set(list(results)[:2]) == {0, 4}
    for result in results.values():
        assert_matches(result, reference)


def test_a_long_prefix_that_decoding_requests_share_is_found(saved, start, device, monkeypatch):
    monkeypatch.setattr(shared_prefix, "_MIN_SAVING", 0)
    folder, reference = saved("llama", max_position_embeddings=1400)
    runner, stem = start(folder, device=device), token_ids(1200)
    with_graphs(runner)
    worker, found = runner._parts.engine.worker, []
    pack = worker.inputs.pack
    monkeypatch.setattr(worker.inputs, "pack", lambda *given, **named: found.append(given[2:]) or pack(*given, **named))
    sharers = [stem[:length] + token_ids(5, seed) for seed, length in enumerate([1200, 1170, 1200, 1200, 1200])]
    for result in runner.generate([token_ids(1100, 7), *sharers, token_ids(3)], PARAMS):
        assert_matches(result, reference)
    sharing = [each for given in found for each in given if each is not None]
    assert (1152, 5) in {(each.length, len(each.rows)) for each in sharing}
    assert any(shape.shared for shape in step_shapes(worker.graphs.captured))
