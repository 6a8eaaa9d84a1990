"""Whatever one request or one caller does, the others get their answers and the cache stays whole."""

import gc
import math
import os
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest
import torch

from model_executor import ModelExecutorError, PoolingParams, Prompt, RequestError, Runner, SamplingParams
from tests.support.tiny import VOCAB, assert_matches, token_ids
from tests.support.tiny_text import with_tokenizer

PROMPT = token_ids(40)
POISON = 250  # a token that `token_ids` never draws


def params(**options):
    defaults = {"seed": 1, "max_new_tokens": 8, "ignore_eos": True, "logprobs": 2, "logit_bias": {POISON: -math.inf}}
    return SamplingParams(**defaults | options)


@pytest.fixture(scope="module")
def reference(saved):
    return saved("qwen3-moe")[1]


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    return with_tokenizer(saved("qwen3-moe")[0], tmp_path_factory.mktemp("text"))


@pytest.fixture
def runner(folder, start, device):
    return start(folder, device=device, max_model_len=256)


@pytest.fixture(scope="module")
def shared(folder):
    with Runner(folder, device="cpu", warmup=False, max_model_len=256, kv_cache_tokens=4096) as runner:
        yield runner


def assert_idle(runner):
    scheduler = runner._parts.engine.scheduler
    assert not scheduler.running and not scheduler.waiting and scheduler.cache.free == scheduler.cache.total


def assert_usable(runner, reference):
    assert_idle(runner)
    assert_matches(runner.generate(PROMPT, params())[0], reference)


@pytest.mark.parametrize(
    "prompt, options, cause",
    [
        ("", {}, "empty"),
        (Prompt(token_ids=[]), {}, "empty"),
        ([5] * 256, {}, "256 tokens.*max_model_len is 256"),
        ("word " * 100, {}, "500 tokens.*max_model_len is 256"),
        ([5, VOCAB], {}, "256 at position 1 is out of range"),
        ([-1], {}, "-1 at position 0 is out of range"),
        ([2**70], {}, "token ids"),
        ([1.5], {}, "integers"),
        ([5, 1.5], {}, "integers"),
        (None, {}, "empty"),
        ("\ud800", {}, "surrogate"),
        (Prompt(text="a", token_ids=[5]), {}, "not both"),
        (Prompt(text="a", images=[b""]), {}, "only text"),
        (Prompt(text="a", pixel_attention_mask=torch.ones(1)), {}, "only text"),
        (Prompt(token_ids=5, embeds=torch.zeros(1, 64)), {}, "flat list"),
        (Prompt(embeds=torch.zeros(3, 65)), {}, r"\[rows, 64\]"),
        (Prompt(embeds=torch.full((3, 64), math.nan)), {}, "NaN"),
        (Prompt(embeds=torch.zeros(3, 64, device="meta")), {}, "embeds must be a dense"),
        (Prompt(embeds=torch.zeros(3, 64).to_sparse()), {}, "embeds must be a dense"),
        (torch.ones(3, dtype=torch.int64, device="meta"), {}, "token_ids must be a dense"),
        pytest.param("x" * (2**20 + 1), {}, "1048577 characters", id="characters"),
        ([5], {"logit_bias": dict.fromkeys(range(VOCAB), -math.inf)}, "Every token is banned"),
        ([5], {"stop_token_ids": [*range(POISON), *range(POISON + 1, VOCAB)], "min_new_tokens": 1}, "Every token"),
        (Prompt(token_ids=[5], token_type_ids=[1]), {}, "no experts"),
        ([5], {"temperature": -1}, "temperature"),
        ([5], {"top_k": 0.01}, "top_k"),
        ([5], {"stop_token_ids": [VOCAB], "min_new_tokens": 1}, "stop_token_ids.*256"),
        ([5], {"logit_bias": {VOCAB: 1}}, "logit_bias.*256"),
        ([5], {"logprobs": VOCAB + 1}, "logprobs is 257"),
        ([5], {"json_schema": {"type": "nonsense"}}, "json_schema"),
    ],
    ids=lambda value: value[:20].encode(errors="replace").decode() if isinstance(value, str) else "",
)
def test_a_bad_request_names_its_cause(shared, reference, prompt, options, cause):
    with pytest.raises(RequestError, match=cause):
        shared.generate([PROMPT, prompt], [params(), params(**options)])
    with pytest.raises(RequestError, match=cause):
        shared.stream(prompt, params(**options))
    assert_usable(shared, reference)


def test_bad_calls(folder, saved, start, reference):
    runner, bare = start(folder, kv_cache_tokens=64), start(saved("qwen3-moe")[0])
    for call, cause in [
        (lambda: runner.generate([PROMPT, ""]), "Prompt 1: .*empty"),
        (lambda: runner.generate([PROMPT] * 2, [params()]), "2 prompts but 1 params"),
        (lambda: runner.generate(PROMPT, {"temperature": 0}), "SamplingParams, not dict"),
        (lambda: runner.generate([5] * 64), "kv_cache_tokens is 64"),
        (lambda: SamplingParams(max_tokens=5), "Did you mean 'max_new_tokens'"),
        (lambda: PoolingParams(normalise=True), "Did you mean 'normalize'"),
        (lambda: Prompt(image=b""), "Did you mean 'images'"),
        (lambda: runner.step([runner.session()], token_ids=torch.tensor(5)), "a list of as many"),
        (lambda: runner.chat([{"role": "user", "content": "Hi"}], chat_template_kwargs="x"), "must be a dict"),
        (lambda: runner.generate(torch.ones(3, device="meta")), "must be a dense"),
        (lambda: runner.session().step(torch.zeros(1, 64, device="meta")), "must be a dense"),
        (lambda: runner.session().step(torch.zeros(1, 64).to_sparse()), "must be a dense"),
        (lambda: runner.session().step(token_ids=torch.ones(1, dtype=torch.int64, device="meta")), "integers"),
        (lambda: runner.as_completed(None), "jobs must be"),
        (lambda: runner.as_completed([], concurrency=0), "concurrency must be"),
        (lambda: runner.chat("hello"), "messages must be"),
        (lambda: runner.chat([{"role": "user"}]), "content"),
        (lambda: bare.generate("text"), "no tokenizer"),
        (lambda: bare.generate(PROMPT, params(stop="x")), "need a tokenizer"),
        (lambda: bare.chat([{"role": "user", "content": "Hi"}]), "no chat template"),
    ]:
        with pytest.raises(ModelExecutorError, match=cause):
            call()
    assert_usable(runner, reference)


@pytest.mark.parametrize("limit", ["max_model_len", "kv_cache_tokens"])
def test_output_ends_at_the_length_limit(folder, start, device, reference, limit):
    results = start(folder, device=device, **{limit: 48}).generate([PROMPT, token_ids(47)], params(max_new_tokens=99))
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [(8, "length"), (1, "length")]
    assert_matches(results[0], reference)


@pytest.mark.parametrize(
    "processor, cause",
    [
        (lambda ids, logits: logits if len(ids) < 3 else 1 / 0, "ZeroDivisionError"),
        (lambda ids, logits: logits if len(ids) < 3 else None, "must return a tensor"),
        (lambda ids, logits: logits if len(ids) < 3 else logits * math.nan, "NaN"),
        (lambda ids, logits: logits if len(ids) < 3 else logits - math.inf, "every token is banned"),
    ],
)
@pytest.mark.parametrize("extra", [{}, {"top_p": 0.9}, {"temperature": 0}], ids=["plain", "top_p", "greedy"])
def test_a_bad_processor_fails_alone(runner, reference, processor, cause, extra):
    bad = params(logits_processor=processor, **extra)
    first, failed, last = runner.generate([token_ids(9), PROMPT, token_ids(30)], [params(), bad, params()])
    assert (failed.finish_reason, len(failed.token_ids)) == ("error", 3) and cause in failed.error
    for result in (first, last):
        assert len(result.token_ids) == 8
        assert_matches(result, reference)
    assert runner.generate(PROMPT, params())[0].cached_tokens == 0
    assert cause in list(runner.stream(PROMPT, bad))[-1].error
    assert_idle(runner)


def test_a_processor_that_calls_the_runner_fails_instead_of_hanging(runner, reference):
    (result,) = runner.generate(PROMPT, params(logits_processor=lambda *_: runner.generate(PROMPT)))
    assert "inside its own step" in result.error
    assert_usable(runner, reference)


@pytest.fixture
def poisoned(folder, start, device, reference):
    """Starts runners in which one token's embedding is NaN."""
    weights = {key: value.clone() for key, value in reference.state_dict().items()}
    weights["model.embed_tokens.weight"][POISON] = math.nan
    return lambda **settings: start(folder, device=device, state_dict=weights, **settings)


@pytest.mark.parametrize("budget", [8192, 48, 36])
def test_nan_fails_alone_and_stays_out_of_the_prefix_cache(poisoned, reference, budget):
    """Within a pass, NaN also reaches the rows before it, since attention multiplies what it masks by zero."""
    runner = poisoned(max_num_batched_tokens=budget)
    bad = [*PROMPT[:34], POISON, *token_ids(60)]
    for _ in range(2):
        failed, *others = runner.generate([bad, PROMPT, token_ids(5), PROMPT[:33]], params())
        assert (failed.finish_reason, failed.token_ids) == ("error", []) and "NaN" in failed.error
        for result in others:
            assert_matches(result, reference)
    assert_usable(runner, reference)


def test_nan_of_a_request_that_is_aborted_mid_prompt_stays_out_too(poisoned, reference):
    runner = poisoned(max_num_batched_tokens=48)
    results = runner.as_completed([(0, [5], params(max_new_tokens=2)), (1, [*PROMPT, POISON] * 9, params())])
    next(results)
    results.close()
    assert_usable(runner, reference)


@pytest.mark.parametrize("hiding", ["cls", "processor"])
def test_nan_that_the_output_does_not_show_stays_out_too(poisoned, reference, hiding):
    runner, bad = poisoned(max_num_batched_tokens=20), [*PROMPT[:34], POISON]
    if hiding == "cls":
        assert runner.embed(bad, PoolingParams(pooling="cls")).isfinite().all()
    else:
        assert runner.generate(bad, params(logits_processor=lambda _, logits: logits.nan_to_num()))[0].error is None
    assert_usable(runner, reference)


def test_a_runner_made_in_inference_mode_works_outside_it(folder, start, reference):
    with torch.inference_mode():
        runner = start(folder, warmup=True)
    assert_usable(runner, reference)


def test_abandoned_streams_free_their_pages_without_further_traffic(runner, reference):
    closed, dropped, unstarted = (runner.stream(token_ids(30, seed), params(max_new_tokens=99)) for seed in range(3))
    next(closed), next(dropped)
    assert len(runner._parts.engine.scheduler.running) == 2
    closed.close()
    del dropped, unstarted
    assert_usable(runner, reference)


def test_interleaved_streams_and_calls(runner):
    prompts = [token_ids(20, seed) for seed in range(3)]
    expected = [result.token_ids for result in runner.generate(prompts, params())]
    streams = [runner.stream(prompt, params()) for prompt in prompts[:2]]
    heads = [next(stream) for stream in streams]
    assert runner.generate(prompts[2], params())[0].token_ids == expected[2]
    for head, stream, ids in zip(heads, streams, expected, strict=False):
        assert [token for piece in (head, *stream) for token in piece.token_ids] == ids


def test_as_completed_reads_ahead_only_as_far_as_there_is_room(folder, start):
    runner, taken = start(folder, max_num_seqs=3), []

    def jobs():
        for key in range(20):
            taken.append(key)
            yield key, "" if key == 7 else token_ids(5, key), params(max_new_tokens=40 if key == 0 else 2)

    results = {}
    for key, result in runner.as_completed(jobs()):
        assert len(taken) - len(results) <= 3
        results[key] = result
    assert sorted(results) == list(range(20)) and list(results)[-1] == 0
    assert "empty" in results[7].error
    assert results[9].token_ids == runner.generate(token_ids(5, 9), params(max_new_tokens=2))[0].token_ids
    assert_idle(runner)


def test_a_malformed_job_raises_once_the_earlier_ones_have_ended(shared):
    for job in (None, "abc", (1, PROMPT), (1, PROMPT, None, None), {"a": 1, "b": 2, "c": 3}):
        results = shared.as_completed([("first", PROMPT, params()), job, ("last", PROMPT, params())])
        key, result = next(results)
        assert (key, result.finish_reason) == ("first", "length")
        with pytest.raises(RequestError, match="Job 1 must be"):
            next(results)
        assert_idle(shared)


def test_keyboard_interrupt_in_the_model_or_the_sampler(runner, reference):
    def interrupt(*_):
        raise KeyboardInterrupt

    (expected,) = runner.generate(PROMPT, params())
    bystander = runner.stream(PROMPT, params())
    pieces = [next(bystander)]
    with pytest.raises(KeyboardInterrupt):
        runner.generate(token_ids(9), params(logits_processor=interrupt))
    with runner._parts.engine.worker.model.layers[1].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        runner.generate(token_ids(9), params())
    assert [token for piece in (*pieces, *bystander) for token in piece.token_ids] == expected.token_ids
    assert_usable(runner, reference)


@pytest.mark.slow
def test_ctrl_c_at_any_line_of_the_bookkeeping(saved, start):
    """A real SIGINT, sent in turn at each line of the engine and the scheduler that a call passes through."""
    runner = start(saved("llama", num_hidden_layers=1)[0], kv_cache_tokens=64)
    short, watched = params(max_new_tokens=2), ("loop.py", "scheduler.py", "manager.py", "prefixes.py", "pool.py")
    (expected,) = runner.generate(PROMPT[:14], params(max_new_tokens=4))
    lines = set()

    def trace(frame, event, _):
        nonlocal sent
        if sent or not frame.f_code.co_filename.endswith(watched):
            return None
        if event == "line" and (line := (frame.f_code.co_name, frame.f_lineno, len(ended))) not in lines:
            lines.add(line)
            sent = True
            os.kill(os.getpid(), signal.SIGINT)
        return trace

    sent = True
    while sent:
        sent, interrupted, ended = False, False, []
        bystander = runner.stream(PROMPT[:14], params(max_new_tokens=4))
        pieces = [next(bystander)]
        marking = params(max_new_tokens=3, logits_processor=lambda _, logits, ended=ended: ended.append(0) or logits)
        try:
            sys.settrace(trace)
            runner.generate([token_ids(17, len(lines)), [5]], [marking, short])
        except KeyboardInterrupt:
            interrupted = True
        finally:
            sys.settrace(None)
        assert interrupted == sent
        assert [token for piece in (*pieces, *bystander) for token in piece.token_ids] == expected.token_ids
        assert_idle(runner)
    assert len(lines) > 100


def test_threads(folder, start, device):
    runner = start(folder, device=device, kv_cache_tokens=192, max_num_batched_tokens=32)
    prompts = [token_ids(10 + index, index) for index in range(24)]
    expected = [result.token_ids for result in runner.generate(prompts, params(max_new_tokens=20))]

    def ask(index):
        if index % 2:
            return runner.generate(prompts[index], params(max_new_tokens=20))[0].token_ids
        next(runner.stream(prompts[index], params()))
        return [t for piece in runner.stream(prompts[index], params(max_new_tokens=20)) for t in piece.token_ids]

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, range(24))) == expected
    assert_idle(runner)


def test_two_runners_share_a_process(runner, reference, saved, start, device):
    folder, other_reference = saved("granite-moe")
    other = start(folder, device=device)
    stream = runner.stream(PROMPT, params())
    pieces = [next(stream)]
    assert_usable(other, other_reference)
    other.close()
    assert [t for piece in (*pieces, *stream) for t in piece.token_ids] == runner.generate(PROMPT, params())[
        0
    ].token_ids
    assert_usable(runner, reference)
    assert torch.get_default_dtype() == torch.float32 and torch.empty(0).is_cpu and torch.is_grad_enabled()


def test_close_aborts_and_frees(runner):
    model = weakref.ref(runner._parts.engine.worker.model)
    stream = runner.stream(PROMPT, params(max_new_tokens=99, prompt_logprobs=1))
    next(stream)
    runner.close()
    runner.close()
    gc.collect()
    assert model() is None
    assert list(stream)[-1].finish_reason == "abort"
    with pytest.raises(RequestError, match="closed"):
        runner.generate(PROMPT)


def test_neighbours_with_equal_options_share_them_but_not_their_processors(shared, reference, monkeypatch):
    @dataclass
    class Forcing:
        token: int = field(compare=False)

        def __call__(self, _, logits):
            return logits.index_fill(-1, torch.tensor(self.token), 1e4)

    plain = [SamplingParams(temperature=0, max_new_tokens=count, ignore_eos=True) for count in (3, 3, 2)]
    forced = [SamplingParams(max_new_tokens=2, logits_processor=Forcing(token)) for token in (7, 9)]
    assert forced[0] == forced[1]
    resolve = Mock(wraps=shared.client.sampling)
    monkeypatch.setattr(shared.client, "sampling", resolve)
    results = shared.generate([PROMPT] * 5, plain + forced)
    assert resolve.call_count == 4
    theirs = reference.generate(torch.tensor([PROMPT]), do_sample=False, max_new_tokens=3, eos_token_id=None)
    greedy = theirs[0, len(PROMPT) :].tolist()
    assert [result.token_ids for result in results] == [greedy, greedy, greedy[:2], [7, 7], [9, 9]]
