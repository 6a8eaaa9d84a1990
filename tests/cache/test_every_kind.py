"""Random traffic on a small cache that states, two windows and two head sizes share."""

import json
import random
import re
import runpy
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from model_executor import CacheFullError, SamplingParams, register_model
from model_executor.api import work
from model_executor.layers import Attention, DecoderLayer, GatedMLP
from model_executor.models import CausalLM
from model_executor.requests.conversation import Conversation
from tests.core.test_registry import restored_registries  # noqa: F401
from tests.support.caches import audit, with_graphs
from tests.support.installing import ROOT
from tests.support.tiny import token_ids

# For each layer, a convolution's taps, or attention's head size and window. None is the manual's example.
MIXES = {
    "all": [4, (8, None), (8, 21), (24, 40), 4, 2],
    "windows": [(8, 5), (8, 70), (24, 33)],
    "heads": [(8, None), (8, None), (24, None)],
    "states": [4, 3],
    "states and a window": [3, (8, 17)],
    "the manual's layer": [None, (8, None), None],
}
LONGEST = 200


@pytest.fixture
def folder(tmp_path, restored_registries):  # noqa: F811
    convolution = runpy.run_path(str(ROOT / "examples/lfm2/lfm2_plugin.py"))["ShortConvolution"]
    manual = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/caches.md").read_text(), re.DOTALL)[1], manual)

    @register_model("Mixed")
    class Mixed(CausalLM):
        def build_positions(self, config):
            return None

        def build_layer(self, config, index):
            kind = config["mix"][index]
            if kind is None:
                mixer = manual["PreviousInput"](config.hidden_size)
            elif isinstance(kind, int):
                mixer = convolution(config.hidden_size, kind, False)
            else:
                mixer = Attention(replace(config, head_dim=kind[0]), index, window=kind[1])
            return DecoderLayer(config, mixer, GatedMLP(config.hidden_size, 16))

    def write(mix):
        sizes = {"vocab_size": 256, "hidden_size": 16, "num_attention_heads": 2, "max_position_embeddings": LONGEST}
        config = {"architectures": ["Mixed"], "mix": mix, "num_hidden_layers": len(mix), **sizes}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return tmp_path

    return write


def enlarged(runner):
    """With weights of the usual size, a wrong page would hardly show."""
    for weight in runner.model.parameters():
        if weight.dim() > 1:
            weight.mul_(15)
    return runner


class Traffic:
    """Streams and sessions that come and go. Each output is compared with one pass over its whole input."""

    def __init__(self, runner, plain, seed):
        self.runner, self.plain, self.draw = runner, plain, random.Random(seed)
        self.texts = [token_ids(LONGEST, seed) for seed in range(2)]
        self.feeds, self.sessions = [], {}
        self.answered = 0

    def expected(self, ids):
        with self.plain.session() as session:
            return session.step(token_ids=ids)

    def submit(self):
        text, client = self.draw.choice(self.texts), self.runner.client
        prompt = text[: self.draw.randint(1, 150)] + token_ids(self.draw.choice([0, 0, 3, 20]), self.draw.random())
        params = SamplingParams(max_new_tokens=self.draw.choice([1, 5, 30]), ignore_eos=True, logprobs=0, seed=0)
        for _ in range(self.draw.choice([1, 1, 3])):
            self.feeds.append(work.single(client, prompt, params, Conversation(), pieces=False))
            client.submit(self.feeds[-1:])

    def step(self):
        for _ in range(self.draw.randint(1, 6)):
            self.runner.client.step()
        for feed in [feed for feed in self.feeds if feed.request.finish_reason]:
            self.feeds.remove(feed)
            self.check(feed.result())

    def check(self, result):
        assert result.error is None or (self.sessions and "sessions hold" in result.error)
        if result.token_ids:
            ids = result.prompt_token_ids + result.token_ids
            rows = self.plain.client.logits(self.expected(ids[:-1])[-len(result.token_ids) :]).log_softmax(-1)
            expected = [
                {token: pytest.approx(row[token].item(), abs=1e-3)}
                for row, token in zip(rows, result.token_ids, strict=True)
            ]
            assert result.logprobs == expected
            self.texts.append(ids)
            self.answered += 1

    def disturb(self):
        client, feeds = self.runner.client, self.draw.sample(self.feeds, min(len(self.feeds), 1))
        self.draw.choice([client.abort, client.pause, client.pause, client.resume])(feeds)
        if self.draw.random() < 0.7:
            client.resume(self.feeds)

    def fail_a_step(self):
        worker = self.runner._parts.engine.worker
        forward = worker.forward
        worker.forward = lambda chunks: (forward(chunks), 1 / 0)
        with suppress(ZeroDivisionError):
            self.runner.client.step()
        del worker.forward

    def drive(self):
        session = self.draw.choice([*self.sessions] or [None])
        if session is None:
            self.sessions[self.runner.session()] = []
            return
        ids, action = self.sessions[session], self.draw.random()
        if action < 0.15 and len(self.sessions) < 3:
            self.sessions[session.fork()] = ids
        elif action < 0.4:
            count = self.draw.randint(0, min(len(ids), self.draw.choice([3, 99])))
            session.rewind(count)
            self.sessions[session] = ids[: len(ids) - count]
        elif action < 0.5:
            self.step()
            self.close(session)
        else:
            self.feed_sessions()

    def feed_sessions(self):
        new = {each: token_ids(self.draw.choice([1, 1, 7, 40]), self.draw.random()) for each in self.sessions}
        new = {each: ids for each, ids in new.items() if len(each) + len(ids) <= LONGEST}
        with suppress(CacheFullError):
            for (each, ids), hidden in zip(
                new.items(), self.runner.step([*new], token_ids=[*new.values()]), strict=True
            ):
                self.sessions[each] = self.sessions[each] + ids
                expected = self.expected(self.sessions[each])[-len(ids) :]
                torch.testing.assert_close(hidden.cpu(), expected, rtol=0, atol=1e-3)

    def close(self, session):
        session.close()
        del self.sessions[session]


def run_traffic(start, folder, seed, turns):
    draw, common = random.Random(seed), {"weights": "random", "dtype": "float32"}
    limits = {"kv_cache_tokens": draw.choice([208, 256, 600]), "max_num_batched_tokens": draw.choice([7, 32, 50, 300])}
    runner = enlarged(start(folder, **common, **limits, max_num_seqs=6, prefix_caching=seed % 4 < 3))
    runner._parts.engine.worker.storage.block.fill_(255)
    if seed % 2:
        with_graphs(runner)
    traffic = Traffic(runner, enlarged(start(folder, **common)), seed)
    actions = {traffic.submit: 2, traffic.step: 12, traffic.disturb: 1, traffic.fail_a_step: 0.3, traffic.drive: 4}
    for action in draw.choices([*actions], [*actions.values()], k=turns):
        action()
        audit(runner._parts.engine.scheduler, traffic.sessions)
    runner.client.resume(traffic.feeds)
    for _ in range(2000):
        if traffic.feeds:
            traffic.step()
    assert traffic.answered and not traffic.feeds


@pytest.mark.parametrize("mix", MIXES)
def test_random_traffic(folder, start, mix):
    run_traffic(start, folder(MIXES[mix]), seed=1, turns=100)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2, 14))
@pytest.mark.parametrize("mix", MIXES)
def test_much_random_traffic(folder, start, mix, seed):
    run_traffic(start, folder(MIXES[mix]), seed, turns=250)
