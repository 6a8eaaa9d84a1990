"""Requests give back the pages behind a window, and still answer as transformers does."""

import json

import pytest
import torch

from model_executor import SamplingParams, register_layer
from model_executor.api.plan import make_plan
from model_executor.config.settings import Settings
from model_executor.layers import Attention
from tests.core.test_registry import restored_registries  # noqa: F401
from tests.support import tiny
from tests.support.caches import audit, held_bytes, with_graphs
from tests.support.tiny import BASE, assert_matches, token_ids

PARAMS = SamplingParams(temperature=0, max_new_tokens=40, ignore_eos=True, logprobs=2)
SLIDING, FULL = "sliding_attention", "full_attention"


@pytest.fixture(params=[(SLIDING, FULL, SLIDING), (SLIDING,) * 3], ids=["mixed", "all sliding"])
def windowed(request, tmp_path):
    reference = tiny.build("qwen2", use_sliding_window=True, sliding_window=21, layer_types=list(request.param))
    reference.save_pretrained(tmp_path)
    return tmp_path, reference


def poison_free_memory(runner):
    """Whatever a page held before, and whatever is behind a window, must not be read."""
    runner._parts.engine.worker.storage.block.fill_(255)


def test_chunks_hits_and_preemption(windowed, start, device):
    folder, reference = windowed
    runner = start(folder, device=device, kv_cache_tokens=208, max_num_batched_tokens=37)
    poison_free_memory(runner)
    with_graphs(runner)
    stem, scheduler = token_ids(130), runner._parts.engine.scheduler
    (first,) = runner.generate(stem, PARAMS)
    (again,) = runner.generate(stem + first.token_ids[:20], PARAMS)
    assert again.cached_tokens == 144
    crowd = runner.generate([token_ids(9, seed) for seed in range(8)] + [[*stem[:100], 5]], PARAMS)
    assert scheduler.preemptions > 0
    for result in (first, again, *crowd):
        assert_matches(result, reference)
    audit(scheduler)


def test_pages_that_were_given_back_serve_a_later_prompt(windowed, start):
    folder, reference = windowed
    runner = start(folder, max_num_batched_tokens=32)
    runner.generate(token_ids(200), PARAMS)
    (result,) = runner.generate([*token_ids(200)[:70], 5], PARAMS)
    assert result.cached_tokens == 64
    assert_matches(result, reference)


def test_a_session_rewinds_and_forks_far_behind_the_window(windowed, start, device):
    folder, reference = windowed
    session, ids = start(folder, device=device, max_num_batched_tokens=50).session(), token_ids(150)
    session.step(token_ids=ids)
    twin = session.fork()
    twin.rewind(115)
    for each, before in ((twin, ids[:35]), (session, ids)):
        expected = reference.model(torch.tensor([[*before, 7, 8, 9]])).last_hidden_state[0, -3:]
        torch.testing.assert_close(each.step(token_ids=[7, 8, 9]).cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("windowed", [(SLIDING, FULL, SLIDING)], indirect=True)
def test_attention_with_its_own_forward_keeps_a_whole_cache_on_each_rank(windowed, start, restored_registries):  # noqa: F811
    @register_layer("own_attention")
    class Own(Attention):
        def forward(self, x, rotation, batch):
            return super().forward(x, rotation, batch)

    folder, reference = windowed
    runner = start(folder, tensor_parallel=2, layers={"attention": "own_attention"}, max_num_batched_tokens=20)
    assert runner.model.layers[0].self_attn.heads == reference.config.num_attention_heads
    assert_matches(runner.generate(token_ids(70), PARAMS)[0], reference)


def five_in_six(folder, window):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    kinds = [SLIDING if window else FULL] * 5 + [FULL]
    config = BASE | sizes | {"num_hidden_layers": 6, "max_position_embeddings": 32_768, "layer_types": kinds}
    config |= {"use_sliding_window": bool(window), "sliding_window": window, "model_type": "qwen2"}
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["Qwen2ForCausalLM"]}))
    return folder


def test_a_long_request_holds_under_a_quarter_of_the_memory(tmp_path, start, monkeypatch):
    runner = start(five_in_six(tmp_path / "model", 1024), weights="random", kv_cache_tokens=32_768)
    worker, held = runner._parts.engine.worker, []
    monkeypatch.setattr(worker.model, "forward", lambda embeds, _: held.append(held_bytes(runner)) or embeds)
    runner.generate([5] * 32_000, SamplingParams(max_new_tokens=3, ignore_eos=True))
    every_layer = worker.layout.bytes_per_token
    assert held[-1] <= 32_000 * every_layer / 4
    assert max(held) <= held[-1] + worker.max_tokens * every_layer


def test_inspect_counts_what_the_longest_requests_can_hold(tmp_path):
    def tokens(window):
        settings = Settings(str(five_in_six(tmp_path / str(window), window)), max_num_seqs=4096)
        return make_plan(settings, gpu_bytes=2**30).memory.kv_cache_tokens

    assert 4 < tokens(1024) / tokens(None) < 6 / (1 + 5 * 1024 / 32_768)
