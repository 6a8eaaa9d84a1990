"""Every sampling option, against transformers' logits processors and `generate`."""

import json
import math
import random
from collections import Counter

import pytest
import torch
import transformers as hf

from model_executor import RequestError, SamplingParams
from model_executor.kernels import sampling
from model_executor.worker import sampler, token_tables
from tests.support.tiny import VOCAB, assert_matches, logprobs_of, token_ids
from tests.support.tiny_text import copy_of, with_tokenizer

PROMPT = token_ids(20)


def params(**options):
    return SamplingParams(**{"temperature": 0, "max_new_tokens": 12} | options)


@pytest.fixture(scope="module")
def reference(saved):
    return saved("llama")[1]


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    return with_tokenizer(saved("llama")[0], tmp_path_factory.mktemp("text"))


@pytest.fixture
def runner(folder, start, device):
    return start(folder, device=device)


def saying(tokens):
    """A logits processor that makes the model say these tokens."""
    return lambda ids, logits: logits.index_fill(0, torch.tensor(tokens[len(ids)], device=logits.device), 1e4)


@pytest.mark.parametrize(
    "ours, theirs",
    [
        ({}, {}),
        ({"repetition_penalty": 1.7}, {"repetition_penalty": 1.7}),
        ({"repetition_penalty": 0.6}, {"repetition_penalty": 0.6}),
        ({"logit_bias": {2: 9}, "min_new_tokens": 7}, {"sequence_bias": [[[2], 9.0]], "min_new_tokens": 7}),
        ({"logit_bias": {9: 5}, "repetition_penalty": 2}, {"sequence_bias": [[[9], 5.0]], "repetition_penalty": 2.0}),
    ],
)
def test_greedy_equals_generate(runner, reference, ours, theirs):
    expected = reference.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=30, **theirs)
    assert runner.generate(PROMPT, params(max_new_tokens=30, **ours))[0].token_ids == expected[0, 20:].tolist()


def test_each_row_of_a_mixed_batch_is_edited_as_transformers_would(runner, reference, monkeypatch):
    seen, draw = [], sampler.draw

    def watched(logits, options, tables):
        seen.append(sampling.truncated_scores(sampling.edited_scores(logits, options, tables), options).cpu())
        return draw(logits, options, tables)

    monkeypatch.setattr(sampler, "draw", watched)
    cases = [
        {},
        {"top_k": 7},
        {"top_p": 0.6},
        {"top_p": 0.6, "temperature": 0.3},
        {"min_p": 0.3, "temperature": 1.5},
        {"top_k": 40, "top_p": 0.8, "min_p": 0.2, "temperature": 0.7, "repetition_penalty": 1.4},
        {"frequency_penalty": 0.7, "presence_penalty": -1.5, "logit_bias": {5: 9.0, 6: -math.inf}},
    ]
    options = [params(**{"temperature": 1, "seed": 3, "ignore_eos": True} | case) for case in cases]
    with runner.client.without_graphs():
        results = runner.generate([PROMPT] * len(cases), options)
    for row, (option, result) in enumerate(zip(options, results, strict=True)):
        processors = [
            hf.RepetitionPenaltyLogitsProcessor(option.repetition_penalty or 1.0),
            hf.TemperatureLogitsWarper(option.temperature),
            hf.TopKLogitsWarper(option.top_k or VOCAB),
            hf.TopPLogitsWarper(option.top_p or 1.0),
            hf.MinPLogitsWarper(option.min_p or 0.0),
        ]
        ids = torch.tensor([PROMPT + result.token_ids])
        for step, logits in enumerate(reference(ids).logits[0, 19:-1].detach()):
            for token, bias in (option.logit_bias or {}).items():
                logits[token] += bias
            counts = torch.bincount(ids[0, 20 : 20 + step], minlength=VOCAB)  # OpenAI's formula, on the output alone
            logits -= counts * (option.frequency_penalty or 0) + counts.sign() * (option.presence_penalty or 0)
            expected = hf.LogitsProcessorList(processors)(ids[:, : 20 + step], logits[None])[0]
            torch.testing.assert_close(seen[step][row] / option.temperature, expected, rtol=0, atol=1e-3)
            assert expected[result.token_ids[step]].isfinite()


@pytest.mark.parametrize("by", ["seed", "step", "chance"])
def test_draws_follow_the_distribution(folder, start, device, by):
    runner, logits = start(folder, device=device, max_num_seqs=64), torch.full((VOCAB,), -math.inf)
    logits[10:14] = torch.tensor([0.0, 0.5, 1.0, 1.5])
    requests, length = (1000, 1) if by == "seed" else (20, 50)
    fixed = {"temperature": 0.7, "max_new_tokens": length, "logits_processor": lambda _, given: logits.to(given)}
    options = [params(**fixed, seed=None if by == "chance" else seed) for seed in range(requests)]
    counts = Counter(token for result in runner.generate([[5]] * requests, options) for token in result.token_ids)
    expected = 1000 * (logits / 0.7).softmax(0)
    # A chi-square of three degrees of freedom passes 35 once in eight million times.
    assert counts.total() == 1000 and sum((counts[t] - expected[t]) ** 2 / expected[t] for t in range(10, 14)) < 35


def test_a_seed_decides_whatever_the_batch_the_chunks_and_the_cache(folder, start, device):
    common = {"temperature": 1, "max_new_tokens": 40, "ignore_eos": True}
    extras = [{}, {"top_p": 0.9, "top_k": 30}, {"repetition_penalty": 1.3, "frequency_penalty": 0.5}, {"min_p": 0.1}]
    options = [params(**common, **extra, seed=seed) for seed, extra in zip((0, -1, 2**70, 7), extras, strict=True)]
    cold = start(folder, device=device, prefix_caching=False)
    alone = [cold.generate(PROMPT, option)[0].token_ids for option in options]
    tight = start(folder, device=device, kv_cache_tokens=96, max_num_batched_tokens=7)
    for runner in (cold, tight):
        assert [result.token_ids for result in runner.generate([PROMPT] * 4, options[::-1])] == alone[::-1]
    assert tight._parts.engine.scheduler.preemptions > 0
    others = cold.generate([PROMPT] * 3, [params(**common, seed=seed) for seed in (1, None, None)])
    assert len({tuple(ids) for ids in (alone[0], *(result.token_ids for result in others))}) == 4


def test_logprobs_are_the_models_own(runner, reference):
    edits = {"temperature": 0.01, "top_k": 1, "repetition_penalty": 3, "logit_bias": {7: 50}}
    for count in (0, 3, VOCAB):
        (result,) = runner.generate(PROMPT, params(**edits, logprobs=count, prompt_logprobs=count))
        assert set(result.token_ids) == {7} and all(count <= len(row) <= count + 1 for row in result.logprobs)
        expected = logprobs_of(reference, PROMPT + result.token_ids)[19:-1, 7]
        torch.testing.assert_close(torch.tensor([row[7] for row in result.logprobs]), expected, rtol=0, atol=1e-3)
        if count:
            assert_matches(result, reference)
    (plain,) = runner.generate(PROMPT, params())
    assert plain.logprobs is plain.prompt_logprobs is plain.hidden_states is None


def test_hidden_states_have_every_row_despite_cache_hits_and_preemption(folder, reference, start, device):
    runner = start(folder, device=device, kv_cache_tokens=128, max_num_batched_tokens=24)
    prompts = [token_ids(40) + token_ids(5, seed) for seed in range(4)]
    runner.generate(prompts[0], params())
    results = runner.generate(prompts, params(return_hidden_states=True, max_new_tokens=30, ignore_eos=True))
    assert runner._parts.engine.scheduler.preemptions > 0
    for result in results:
        fed = torch.tensor([result.prompt_token_ids + result.token_ids[:-1]])
        torch.testing.assert_close(result.hidden_states, reference.model(fed).last_hidden_state[0], rtol=0, atol=1e-3)


def test_defaults_come_from_the_request_then_the_settings_then_the_checkpoint(folder, start, tmp_path):
    greedy = start(folder).generate(PROMPT, params())[0].token_ids
    own = copy_of(folder, tmp_path, "generation_config.json", do_sample=True, top_k=1, max_new_tokens=3)
    assert start(own).generate(PROMPT)[0].token_ids == greedy[:3]
    runner = start(own, sampling={"max_new_tokens": 5})
    assert runner.generate(PROMPT)[0].token_ids == greedy[:5]
    assert runner.generate(PROMPT, SamplingParams(max_new_tokens=8))[0].token_ids == greedy[:8]
    assert runner.generate(PROMPT, SamplingParams(top_k=0, seed=1))[0].token_ids != greedy[:5]


def test_every_end_token_stops_and_waits_for_min_new_tokens(folder, start, device, tmp_path):
    runner = start(copy_of(folder, tmp_path, "generation_config.json", eos_token_id=[2, 77]), device=device)

    def outcome(token, **options):
        (result,) = runner.generate(PROMPT, params(logit_bias={token: 50}, **options))
        return len(result.token_ids), result.finish_reason, result.token_ids.count(token)

    assert outcome(2) == outcome(77) == outcome(78, stop_token_ids=[78], ignore_eos=True) == (1, "stop", 1)
    assert outcome(77, min_new_tokens=5) == outcome(78, stop_token_ids=[78], min_new_tokens=5) == (6, "stop", 1)
    assert outcome(77, ignore_eos=True) == outcome(78) == (12, "length", 12)
    assert runner.generate(PROMPT, params(logit_bias={77: 50}))[0].text == ""


def test_a_stop_string_waits_for_min_new_tokens(runner):
    newline = {runner.tokenizer.encode("\n")[0]: 50}
    (result,) = runner.generate(PROMPT, params(logit_bias=newline, stop="\n", min_new_tokens=20, max_new_tokens=30))
    assert (result.text, len(result.token_ids), result.finish_reason) == ("\n" * 19, 20, "stop")


def test_extreme_values_beside_a_healthy_request(runner):
    healthy = params(temperature=1, seed=5)
    alone, greedy = (result.token_ids for result in runner.generate([PROMPT] * 2, [healthy, params()]))
    narrow = [{"temperature": 1e-4}, {"temperature": 1e-38}, {"temperature": 1e-300, "top_p": 0.5}]
    narrow += [{"temperature": 1, **limit} for limit in ({"top_p": 1e-9}, {"top_p": 1e-99}, {"min_p": 1}, {"top_k": 1})]
    wide = [{"temperature": 1e300, "top_p": 0.9}, {"repetition_penalty": 1e-300}, {"repetition_penalty": 1e300}]
    options = [healthy, params(temperature=1, seed=5, top_k=10**7), *(params(**each, seed=0) for each in narrow + wide)]
    results = runner.generate([PROMPT] * len(options), options)
    assert [result.token_ids for result in results[:9]] == [alone] * 2 + [greedy] * 7
    assert [result.error for result in results] == [None] * len(results)


def test_a_stop_string_never_leaks_wherever_it_falls(runner):
    draw = random.Random(0)
    for offset in (0, 1, 15, 49, 50, 60):
        before = "".join(draw.choices("aE你🦊 ", k=offset))
        script = runner.tokenizer.encode(before + "E🦊Ntail")
        cut = len(runner.tokenizer.encode(before + "E🦊"))
        for length, expected, reason in ((len(script), before, "stop"), (cut, before + "E🦊", "length")):
            option = params(logits_processor=saying(script), stop=["zz", "E🦊N"], max_new_tokens=length)
            (whole,), pieces = runner.generate("go", option), list(runner.stream("go", option))
            assert whole.text == "".join(piece.text for piece in pieces) == expected
            assert [piece.finish_reason for piece in pieces] == [None] * (len(pieces) - 1) + [reason]
            assert whole.finish_reason == reason


def test_random_output_streams_as_it_comes_whole(runner):
    for seed in range(4):
        option = params(temperature=2, seed=seed, max_new_tokens=40, logprobs=1)
        (whole,), pieces = runner.generate("go", option), list(runner.stream("go", option))
        assert "".join(piece.text for piece in pieces) == whole.text
        assert whole.text == runner.tokenizer.decode(whole.token_ids, skip_special_tokens=True)
        assert [token for piece in pieces for token in piece.token_ids] == whole.token_ids
        assert [set(row) for piece in pieces for row in piece.logprobs] == [set(row) for row in whole.logprobs]


def test_a_processor_sees_each_step_once_with_the_new_ids(runner, reference):
    calls = []
    option = params(logits_processor=lambda ids, logits: calls.append((ids, logits.cpu())) or -logits, ignore_eos=True)
    (result,) = runner.generate(PROMPT, option)
    assert [ids for ids, _ in calls] == [result.token_ids[:step] for step in range(12)]
    expected = reference(torch.tensor([PROMPT + result.token_ids])).logits[0, 19:-1]
    torch.testing.assert_close(torch.stack([logits for _, logits in calls]), expected, rtol=0, atol=1e-3)
    assert result.token_ids == expected.argmin(-1).tolist()


def test_a_random_model_keeps_to_a_schema_through_preemption(folder, start, device):
    pytest.importorskip("llguidance")
    runner = start(folder, device=device, kv_cache_tokens=128)
    fields = {"ok": {"type": "boolean"}, "name": {"type": "string", "maxLength": 5}, "n": {"enum": [1, 22]}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    options = [params(temperature=1, seed=seed, json_schema=schema, max_new_tokens=100) for seed in range(6)]
    for result in runner.generate([PROMPT] * 6, options):
        value = json.loads(result.text)
        assert result.finish_reason == "stop" and list(value) == list(fields)
        assert type(value["ok"]) is bool and len(value["name"]) <= 5 and value["n"] in (1, 22)
    assert runner._parts.engine.scheduler.preemptions > 0


def theirs(reference, prompt, length=24, **options):
    return reference.generate(torch.tensor([prompt]), max_new_tokens=length, **options)[0, len(prompt) :].tolist()


def generation_keys(free):
    """Each changes the tokens that `free` holds, which are those of plain greedy decoding."""
    return {
        "suppress_tokens": [free[0], free[3], VOCAB + 5],
        "begin_suppress_tokens": [free[0]],
        "bad_words_ids": [[2], [PROMPT[-1], free[0]], [free[6]]],
        "sequence_bias": [[[free[2], free[3], 9], 30.0], [[free[8]], -3.0]],
        "no_repeat_ngram_size": 1,
        "forced_eos_token_id": 2,
    }


OFF = {"no_repeat_ngram_size": 0}


@pytest.mark.parametrize("key", generation_keys([0] * 9))
def test_a_generation_key_acts_as_in_transformers_and_can_be_overridden(
    folder, reference, start, device, tmp_path, key
):
    free = theirs(reference, PROMPT)
    option = {key: generation_keys(free)[key], "repetition_penalty": 1.0}
    expected = theirs(reference, PROMPT, **option)
    assert expected != free
    own = copy_of(folder, tmp_path, "generation_config.json", **option)
    (result,) = start(own, device=device).generate(PROMPT, params(max_new_tokens=24))
    assert (result.token_ids, result.finish_reason) == (expected, "length")
    lifted = start(own, device=device, sampling={key: OFF.get(key, [])})
    assert lifted.generate(PROMPT, params(max_new_tokens=24))[0].token_ids == free


@pytest.mark.parametrize("size", [2, 3])
def test_no_ngram_repeats_beside_a_penalty(runner, reference, size):
    prompt = [7, 8, 9, 7, 8, 10, 7]
    option = {"no_repeat_ngram_size": size, "sequence_bias": [[[7], 9.0], [[8], 8.0]], "repetition_penalty": 1.2}
    assert runner.generate(prompt, params(max_new_tokens=24, **option))[0].token_ids == theirs(
        reference, prompt, **option
    )


def test_min_length_counts_the_prompt(folder, reference, start, tmp_path):
    option = {"min_length": 25, "sequence_bias": [[[2], 50.0]]}
    runner = start(copy_of(folder, tmp_path, "generation_config.json", **option))
    expected = theirs(reference, PROMPT, **option)
    assert runner.generate(PROMPT, params())[0].token_ids == expected and len(expected) == 6
    assert len(runner.generate(PROMPT, params(min_new_tokens=2))[0].token_ids) == 3
    assert runner.generate(PROMPT, params(max_new_tokens=3))[0].finish_reason == "length"


def test_typical_p_keeps_what_transformers_keeps(runner, reference):
    logits = reference(torch.tensor([PROMPT])).logits[:, -1].detach()
    warpers = [hf.TemperatureLogitsWarper(0.5), hf.TopKLogitsWarper(30), hf.TypicalLogitsWarper(0.2)]
    kept = set(hf.LogitsProcessorList(warpers)(None, logits)[0].isfinite().nonzero().flatten().tolist())
    options = [params(temperature=0.5, top_k=30, typical_p=0.2, max_new_tokens=1, seed=seed) for seed in range(120)]
    assert {result.token_ids[0] for result in runner.generate([PROMPT] * 120, options)} == kept
    assert logits.argmax().item() not in kept


def test_a_requests_bias_does_not_lift_the_checkpoints_bans(folder, start, device, tmp_path):
    runner = start(copy_of(folder, tmp_path, "generation_config.json", suppress_tokens=[232]), device=device)
    assert 232 not in runner.generate(PROMPT, params(logit_bias={232: 100, 5: 1}))[0].token_ids


@pytest.mark.parametrize(
    ("asked", "override"),
    [({"num_beams": 4}, {"num_beams": 1}), ({"guidance_scale": 3}, {"ignore_generation_keys": ["guidance_scale"]})],
)
def test_what_is_not_implemented_refuses_generation_until_overridden(folder, start, tmp_path, asked, override):
    own = copy_of(folder, tmp_path, "generation_config.json", **asked)
    runner = start(own)
    with pytest.raises(RequestError, match=rf"{next(iter(asked))} .* not implemented.*{next(iter(override))}"):
        runner.generate(PROMPT, params())
    assert runner.embed(PROMPT).shape == (1, 64)
    expected = start(folder).generate(PROMPT, params())[0].token_ids
    assert start(own, sampling=override).generate(PROMPT, params())[0].token_ids == expected
    assert runner.generate(PROMPT, params(**override))[0].token_ids == expected


def test_neutral_values_pass_and_max_length_is_no_limit(folder, start, tmp_path):
    neutral = hf.GenerationConfig._get_default_generation_params() | {"min_length": -1, "guidance_scale": 1.0}
    (result,) = start(copy_of(folder, tmp_path, "generation_config.json", **neutral)).generate(PROMPT, params())
    assert result.token_ids == start(folder).generate(PROMPT, params())[0].token_ids


def test_the_tokenizers_end_token_stops_though_neither_config_names_it(folder, start, tmp_path):
    own = copy_of(folder, tmp_path / "a", "generation_config.json", eos_token_id=77)
    runner = start(copy_of(own, tmp_path / "b", "config.json", eos_token_id=78))
    for token in (77, 78, runner.tokenizer.eos_token_id):
        (result,) = runner.generate(PROMPT, params(logit_bias={token: 50}))
        assert (result.token_ids, result.finish_reason) == ([token], "stop")


def test_biases_go_to_the_device_once(runner, monkeypatch):
    sent, upload = [], token_tables.upload
    monkeypatch.setattr(token_tables, "upload", lambda values, to: sent.append(len(values)) or upload(values, to))
    (result,) = runner.generate(PROMPT, params(logit_bias=dict.fromkeys(range(200), -100.0)))
    assert min(result.token_ids) >= 200 and sent == [1, 200, 200]
