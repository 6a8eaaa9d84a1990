"""Mixed traffic with and without drafts, and a drafter that is right as often as a test wants."""

import random
from dataclasses import replace

import pytest
import torch

from model_executor import SamplingParams, register_drafter
from model_executor.api import work
from model_executor.requests.conversation import Conversation
from model_executor.worker.drafters import Drafter
from tests.support.caches import audit
from tests.support.tiny import token_ids

OPTIONS = [
    {"temperature": 0},
    {"temperature": 0, "logit_bias": dict.fromkeys(range(10, 16), 4.0)},
    {"temperature": 0.7},
    {"temperature": 1.0, "top_k": 5, "top_p": 0.9},
    {"temperature": 0.5, "repetition_penalty": 1.3, "frequency_penalty": 0.4, "presence_penalty": 0.2},
    {"temperature": 0, "frequency_penalty": 0.1, "min_new_tokens": 7, "stop_token_ids": list(range(20, 30))},
    {"temperature": 0.8, "stop_token_ids": list(range(40, 50))},
    {"temperature": 0.8, "forced_eos_token_id": 2},
    {"temperature": 0, "no_repeat_ngram_size": 2, "repetition_penalty": 1.1},
    {"temperature": 0, "return_hidden_states": True, "prompt_logprobs": 1},
]


@register_drafter("informed")
class Informed(Drafter):
    """Knows the answers, by the requests' seeds, and gets one token in five wrong. It can run in a graph."""

    def reserve(self, model, limits):
        self.answers = {}
        self._texts = torch.zeros(limits.sequences, 300, dtype=torch.int32, device=model.embed_tokens.weight.device)

    def prepare(self, requests, continued):
        for row, request in enumerate(requests):
            text, draw = self.answers.get(request.sampling.seed, []), random.Random(request.sampling.seed)
            self._texts[row, : len(text)] = torch.tensor([token + (draw.random() < 0.2) for token in text])

    def propose(self, step):
        positions = step.lengths(0)[:, None] + torch.arange(step.count, device=step.tokens.device)
        return self._texts.gather(1, positions.clamp(max=299))


def requests_of(seed, count, longest=90):
    """Some prompts share a stem, and all repeat themselves."""
    draw, stem = random.Random(seed), token_ids(40, seed)
    prompts, params = [], []
    for index in range(count):
        own = token_ids(draw.randint(1, 12), draw.random()) * draw.randint(1, 3)
        prompts.append(stem[: draw.choice([0, 0, 17, 40])] + own)
        options = OPTIONS[(seed + index) % len(OPTIONS)]
        tokens = max(draw.choice([1, 2, 9, 30, longest]), options.get("min_new_tokens", 0))
        params.append(SamplingParams(**options, max_new_tokens=tokens, seed=index, logprobs=2, ignore_eos=True))
    return prompts, params


def drafter_of(runner):
    return runner._parts.engine.worker.drafter


def inform(runner, params, expected):
    drafter_of(runner).answers = {
        each.seed: result.prompt_token_ids + result.token_ids for each, result in zip(params, expected, strict=True)
    }


def disturbed(runner, prompts, params, seed):
    """Requests arrive one by one, are paused and resumed, and now and then a step fails."""
    draw, client, engine = random.Random(seed), runner.client, runner._parts.engine
    feeds = [work.single(client, *each, Conversation(), pieces=False) for each in zip(prompts, params, strict=True)]
    queue = feeds[::-1]
    while not all(feed.request.finish_reason for feed in feeds):
        chance = draw.random()
        if queue and (chance < 0.25 or not engine.scheduler.requests()):
            client.submit([queue.pop()])
        elif chance > 0.96:
            client.pause(draw.sample(feeds[: len(feeds) - len(queue)], len(feeds) > len(queue)))
        elif chance > 0.8:
            client.resume(feeds)
        elif chance > 0.79:
            _fail_a_step(engine)
        client.step()
        audit(engine.scheduler)
    return [feed.result() for feed in feeds]


def _fail_a_step(engine):
    emit = engine._emit
    engine._emit = lambda *given: (emit(*given), 1 / 0)
    try:
        engine.step()
    except ZeroDivisionError:
        pass
    finally:
        del engine._emit


def assert_same(results, expected):
    for result, plain in zip(results, expected, strict=True):
        assert (result.token_ids, result.finish_reason) == (plain.token_ids, plain.finish_reason)
        assert result.logprobs == [pytest.approx(row, abs=1e-4) for row in plain.logprobs]
        assert result.accepted_tokens <= min(result.drafted_tokens, len(result.token_ids))
        if plain.hidden_states is not None:
            torch.testing.assert_close(result.hidden_states, plain.hidden_states, rtol=0, atol=1e-4)


def assert_like_plain(runner, plain, seed, count=10, longest=90):
    """Then each answer comes back as a prompt, which finds what the drafts have left in the prefix cache."""
    prompts, params = requests_of(seed, count, longest)
    expected = plain.generate(prompts, params)
    inform(runner, params, expected)
    results = disturbed(runner, prompts, params, seed)
    assert_same(results, expected)
    turns = [[*result.prompt_token_ids, *result.token_ids, 5] for result in results]
    params = [replace(each, max_new_tokens=3, min_new_tokens=0) for each in params]
    assert_same(runner.generate(turns, params), plain.generate(turns, params))
    return results
