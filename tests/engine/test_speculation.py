"""Speculation gives the tokens of plain decoding, whatever is drafted."""

import random

import pytest
import torch

from model_executor import ConfigError, SamplingParams
from model_executor.api import work
from model_executor.config.settings import load_settings
from model_executor.engine.draft_counts import AdaptiveCounts
from model_executor.worker.draft_costs import DraftCosts
from tests.cache.test_every_kind import folder, restored_registries  # noqa: F401
from tests.support import tiny_delta, tiny_vl
from tests.support.caches import audit, with_graphs
from tests.support.speculating import assert_like_plain, assert_same, drafter_of, inform
from tests.support.tiny import token_ids

GREEDY = SamplingParams(temperature=0, max_new_tokens=40, ignore_eos=True, logprobs=0, seed=0)
INFORMED = {"method": "informed", "tokens": 3}


@pytest.fixture(scope="module")
def folders(saved, tmp_path_factory):
    """One for each kind of cache."""
    states = tmp_path_factory.mktemp("states")
    tiny_delta.build("qwen3.5").save_pretrained(states)
    return {"pages": saved("ernie-moe")[0], "windows": saved("gpt-oss", sliding_window=21)[0], "states": states}


def answer(runner, prompt, params):
    [result] = runner.generate([prompt], params)
    return result


def run_traffic(start, model, method, seed, device="cpu", **sizes):
    draw = random.Random(seed)
    limits = {"kv_cache_tokens": draw.choice([256, 2048]), "max_num_batched_tokens": draw.choice([24, 64])}
    speculation = {"method": method, "tokens": draw.choice([1, 3, 5])}
    runner = start(model, device=device, speculation=speculation, max_num_seqs=5, **limits)
    block = runner._parts.engine.worker.storage.block
    block[:, runner._parts.engine.worker.layout.slab_width :] = 255  # NaN
    if seed % 2:
        with_graphs(runner)
    return assert_like_plain(runner, start(model, device=device), seed, **sizes)


@pytest.mark.parametrize(
    "kind", ["states", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("pages", "windows"))]
)
def test_mixed_traffic_is_answered_as_without_drafts(folders, start, device, kind):
    results = run_traffic(start, folders[kind], "informed", 1, device, count=7, longest=30)
    assert 10 < sum(result.accepted_tokens for result in results) < sum(result.drafted_tokens for result in results)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 4))
@pytest.mark.parametrize("method", ["informed", "ngram", "auto"])
@pytest.mark.parametrize("kind", ["pages", "windows", "states"])
def test_much_mixed_traffic(folders, start, kind, method, seed):
    run_traffic(start, folders[kind], method, seed)


def test_ngram_drafts_what_has_come_before(saved, start, device):
    """The counts are those of the rule, applied on the host to the plain answer."""
    model = saved("llama")[0]
    params = SamplingParams(**GREEDY.given() | {"logit_bias": dict.fromkeys(range(10, 14), 9.0)})
    runner = start(model, device=device, speculation="ngram", warmup=True, max_num_seqs=2, max_num_batched_tokens=16)
    prompts = [token_ids(9), [10, 11, 12, 13]]
    for prompt, plain in zip(prompts, start(model).generate(prompts, params), strict=True):
        result = answer(runner, prompt, params)
        assert_same([result], [plain])
        text, known, accepted = prompt + plain.token_ids, len(prompt) + 1, 0
        while known < len(text):
            matches = (
                end
                for size in range(8, 0, -1)
                for end in range(known - 1, size - 1, -1)
                if text[end - size : end] == text[known - size : known]
            )
            drafts, right = (text[next(matches, known) : known] * 4)[:4], 0
            while right < min(len(drafts), len(text) - known - 1) and drafts[right] == text[known + right]:
                right += 1
            known, accepted = known + right + 1, accepted + right
        assert result.accepted_tokens == accepted > 5


def test_the_next_step_starts_before_the_last_is_collected(saved, start, monkeypatch):
    model = saved("llama")[0]
    runner, events = start(model, speculation=INFORMED), []
    inform(runner, [GREEDY], [answer(start(model), token_ids(5), GREEDY)])
    engine = runner._parts.engine
    for name in ("_forward", "_collect"):
        own = getattr(engine, name)
        monkeypatch.setattr(engine, name, lambda given, own=own, name=name: events.append(name) or own(given))
    result = answer(runner, token_ids(5), GREEDY)
    assert events[:5] == ["_forward", "_forward", "_collect", "_forward", "_collect"]
    assert events.count("_collect") == 40 - result.accepted_tokens < 25


@pytest.mark.slow
def test_a_processor_sees_only_real_tokens_while_others_draft(saved, start):
    model, seen = saved("llama")[0], []
    watched = SamplingParams(**GREEDY.given(), logits_processor=lambda ids, logits: seen.append(ids) or logits)
    runner, plain = start(model, speculation=INFORMED), answer(start(model), token_ids(5), GREEDY)
    inform(runner, [GREEDY], [plain])
    results = runner.generate([token_ids(5)] * 2, [watched, GREEDY])
    assert_same(results, [plain] * 2)
    assert seen == [plain.token_ids[:count] for count in range(40)]
    assert results[0].drafted_tokens == 0 < results[1].accepted_tokens


@pytest.mark.parametrize("kind", ["windows", "states"])
@pytest.mark.slow
def test_an_answer_is_cached_as_far_as_without_drafts(folders, start, kind):
    params = SamplingParams(**GREEDY.given() | {"max_new_tokens": 30})
    plain, runner = start(folders[kind]), start(folders[kind], speculation=INFORMED)
    first = answer(plain, token_ids(45), params)
    inform(runner, [params], [first])
    assert answer(runner, token_ids(45), params).accepted_tokens > 5
    turn = first.prompt_token_ids + first.token_ids
    assert answer(runner, turn, params).cached_tokens == answer(plain, turn, params).cached_tokens == 64


def test_an_answer_may_fill_the_model_and_its_cache(saved, start):
    model, params = saved("llama")[0], SamplingParams(**GREEDY.given() | {"max_new_tokens": 27})
    runner = start(model, speculation=INFORMED, max_model_len=32, kv_cache_tokens=32)
    plain = answer(start(model), token_ids(5), params)
    inform(runner, [params], [plain])
    assert_same([answer(runner, token_ids(5), params)], [plain])


@pytest.mark.slow
def test_drafts_follow_an_image(tmp_path, start):
    tiny_vl.build().save_pretrained(tmp_path)
    prompt, runner = tiny_vl.prompt(3, (1, 4, 6), 5), start(tmp_path, speculation=INFORMED)
    plain = answer(start(tmp_path), prompt, GREEDY)
    inform(runner, [GREEDY], [plain])
    result = answer(runner, prompt, GREEDY)
    assert_same([result], [plain])
    assert result.accepted_tokens > 10


@pytest.mark.slow
def test_a_decoder_that_runs_through_transformers(saved, start):
    model = saved("mixtral", sliding_window=21)[0]
    runner = start(model, implementation="transformers", speculation=INFORMED)
    assert any(result.accepted_tokens for result in assert_like_plain(runner, start(model), 0, longest=30))


def test_a_file_names_a_drafter_beside_it_and_a_flag_turns_it_off(tmp_path):
    (tmp_path / "small").mkdir()
    (tmp_path / "c.yaml").write_text("model: m\nspeculation: {method: draft_model, model: small}")
    wanted = {"method": "draft_model", "model": str(tmp_path.resolve() / "small"), "tokens": 2}
    assert load_settings(tmp_path / "c.yaml", {"speculation": "{tokens: 2}"}).speculation == wanted
    assert load_settings(tmp_path / "c.yaml", {"speculation": "none"}).speculation == {}


def test_nan_ends_only_its_own_request(saved, start):
    model = saved("llama")[0]
    runner, plain = start(model, speculation=INFORMED), start(model).generate([token_ids(5), token_ids(6)], GREEDY)
    spoilt = next(token for token in plain[0].token_ids[8:] if token not in plain[1].token_ids + token_ids(6))
    runner.model.embed_tokens.weight[spoilt] = torch.nan
    inform(runner, [GREEDY], plain[:1])
    results = runner.generate([token_ids(5), token_ids(6)], [GREEDY, SamplingParams(**GREEDY.given() | {"seed": 1})])
    assert "NaN" in results[0].error and results[0].token_ids == plain[0].token_ids[: len(results[0].token_ids)]
    assert_same(results[1:], plain[1:])


@pytest.mark.parametrize(
    "kind", ["states", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("pages", "windows"))]
)
def test_a_wrong_draft_that_overflows_costs_no_answer(folders, start, kind):
    """The draft comes in the step that ends a page and saves the states, so it could spoil the prefix cache too."""
    prompts, plain = [token_ids(60), token_ids(6)], start(folders[kind])
    params = [SamplingParams(**GREEDY.given() | {"max_new_tokens": 12, "seed": seed}) for seed in (0, 1)]
    expected = plain.generate(prompts, params)
    used = {token for result in expected for token in result.prompt_token_ids + result.token_ids}
    spoilt = next(token for token in range(10, 200) if token not in used)
    runner = start(folders[kind], speculation=INFORMED)
    drafter, worker = drafter_of(runner), runner._parts.engine.worker
    embed = worker.embed
    worker.embed = lambda ids, *rest: embed(ids, *rest).masked_fill_((ids == spoilt)[:, None], torch.nan)
    drafter.propose = lambda step: torch.where(step.lengths(0) == 64, spoilt, -1)[:, None].expand(-1, step.count)
    assert_same(runner.generate(prompts, params), expected)
    turn = prompts[0] + expected[0].token_ids
    assert_same([answer(runner, turn, params[0])], [answer(plain, turn, params[0])])
    audit(runner._parts.engine.scheduler)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"speculation": "ngrams"}, "No drafter is registered as 'ngrams'.*ngram"),
        ({"speculation": {"tokens": 2}}, "must be a method's name"),
        ({"speculation": {"method": "ngram", "tokens": 16}}, "speculation.tokens is 16, but must be .* 1 to 15"),
        ({"speculation": {"method": "ngram", "token": 1}}, "Unknown setting 'speculation.token'"),
        ({"speculation": {"method": "ngram", "model": "other"}}, "ngram takes none"),
        ({"speculation": "ngram", "max_num_batched_tokens": 4}, "max_num_batched_tokens"),
        ({"speculation": "ngram", "runner": "pooling"}, "does not generate"),
    ],
)
def test_bad_settings_are_refused(saved, start, settings, message):
    with pytest.raises(ConfigError, match=message):
        start(saved("llama")[0], **settings)


def test_a_state_that_cannot_take_drafts_is_refused(folder, start):  # noqa: F811
    with pytest.raises(ConfigError, match="ShortConvolution keeps a state"):
        start(folder([4, (8, None)]), weights="random", speculation="ngram")


def speeds(rates, ratios, sequences, steps=2000):
    """Of `auto` against plain decoding, in each phase of a simulation in which results arrive a step late."""
    costs = DraftCosts({drafts: {1: ratio} for drafts, ratio in {0: 1, **ratios}.items()})
    counts, draw, late = AdaptiveCounts(dict.fromkeys(ratios, 64), costs), random.Random(0), None
    for rate in rates:
        tokens = seconds = 0
        for _ in range(steps):
            drafts = counts.choose(sequences)
            if late:
                counts.observe(*late)
            accepted = [next((n for n in range(drafts) if draw.random() > rate), drafts) for _ in range(sequences)]
            late = (drafts, accepted) if drafts else None
            tokens, seconds = tokens + 1 + sum(accepted) / sequences, seconds + ratios.get(drafts, 1)
        yield tokens / seconds


@pytest.mark.parametrize("sequences", [1, pytest.param(32, marks=pytest.mark.slow)])
@pytest.mark.parametrize("ratios", [{1: 1.7, 2: 2.2, 4: 3.2}, {1: 1.05, 2: 1.08, 4: 1.15}, {1: 2.1, 2: 2.2, 4: 2.5}])
def test_auto_comes_near_the_best_fixed_choice(ratios, sequences):
    rates = [0.0, 0.9, 0.02, 0.5]
    for rate, speed in zip(rates, speeds(rates, ratios, sequences), strict=True):
        best = max(sum(rate**n for n in range(drafts + 1)) / ratio for drafts, ratio in ratios.items())
        assert speed > max(0.97, 0.9 * best)


def test_auto_goes_on_drafting_between_prompts(saved, start):
    """Most steps feed a prompt, and have no drafts. Those must not count as drafts that were wasted."""
    model, params = saved("llama")[0], SamplingParams(**GREEDY.given() | {"max_new_tokens": 120})
    runner = start(model, speculation={"method": "draft_model", "model": model, "tokens": 1})
    client, engine = runner.client, runner._parts.engine
    engine.counts = AdaptiveCounts({1: 8}, DraftCosts({0: {1: 1.0}, 1: {1: 1.5}}))
    feed = client.generation(client.prompts.read(token_ids(5)), client.sampling(params), pieces=False)
    client.submit([feed])
    draw, free_steps = random.Random(0), 0
    while feed.request.finish_reason is None:
        if draw.random() < 0.7:
            client.submit(work.generate(client, [[5, 6]], SamplingParams(max_new_tokens=1)).feeds)
        else:
            free_steps += 1
        client.step()
    assert feed.accepted_tokens > 0.7 * free_steps > 10
