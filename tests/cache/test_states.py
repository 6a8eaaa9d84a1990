"""The LFM2 example, whose layers mix attention with a state of their own, against transformers."""

import json
import runpy

import pytest
import torch
import transformers

from model_executor import ConfigError, RequestError, SamplingParams
from model_executor.cli import main
from model_executor.core.registry import MODELS
from model_executor.layers import PAGE_SIZE, Pages
from model_executor.testing import check_model
from tests.core.test_registry import restored_registries  # noqa: F401
from tests.support import plugin_models
from tests.support.caches import audit, step_shapes, with_graphs
from tests.support.installing import ROOT
from tests.support.tiny import assert_matches, token_ids

EXAMPLE = ROOT / "examples/lfm2/lfm2_plugin.py"
PARAMS = SamplingParams(temperature=0, max_new_tokens=20, ignore_eos=True, logprobs=2)


@pytest.fixture(scope="module")
def lfm2(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lfm2")
    fields = {"layer_types": ["conv", "full_attention", "conv"], "conv_L_cache": 4, "conv_bias": True}
    reference = plugin_models.save(folder, "Lfm2Config", block_multiple_of=16, **fields)
    return folder, reference


@pytest.fixture(autouse=True)
def plugin(restored_registries):  # noqa: F811
    return runpy.run_path(str(EXAMPLE))


def hidden_states(reference, ids):
    return reference.model(torch.tensor([ids])).last_hidden_state[0].detach()


def assert_close(actual, expected):
    torch.testing.assert_close(actual.cpu(), expected, rtol=0, atol=1e-3)


@pytest.mark.parametrize("budget", [1, 2, 7, 999])
def test_any_chunks_in_graphs(lfm2, start, device, budget):
    folder, reference = lfm2
    runner = start(folder, device=device, max_num_batched_tokens=budget)
    captured = with_graphs(runner)
    prompts = [token_ids(length) for length in (1, 2, 3, 45)]
    for result in runner.generate(prompts, PARAMS):
        assert_matches(result, reference)
    assert {shape.decodes is None for shape in step_shapes(captured)} == {False, budget > 1}


def test_a_later_prompt_starts_from_a_saved_state(lfm2, start, device):
    folder, reference = lfm2
    runner, stem = start(folder, device=device), token_ids(100)

    def cached(prompt, **options):
        (result,) = runner.generate(prompt, SamplingParams(**PARAMS.given() | options))
        assert_matches(result, reference)
        return result.cached_tokens, result.token_ids

    cold, answer = cached(stem, max_new_tokens=100)
    assert cold == 0
    assert cached(stem[:-5] + token_ids(30))[0] == 80  # shortly before the prompt's end, which a template rewrote
    assert cached(stem + answer + token_ids(9))[0] == 192  # near the answer's end
    assert cached(stem[:50] + token_ids(40, 1))[0] == 0  # No state was saved where these two part,
    assert cached(stem[:50] + token_ids(40, 2))[0] == 48  # but now one is.


def test_preemption_with_one_budget_for_pages_and_states(lfm2, start, device):
    folder, reference = lfm2
    runner = start(folder, device=device, kv_cache_tokens=112, max_num_batched_tokens=24)
    with_graphs(runner)
    prompts = [token_ids(40) + token_ids(3, seed) for seed in range(8)]
    for result in runner.generate(prompts, SamplingParams(**PARAMS.given() | {"max_new_tokens": 60})):
        assert_matches(result, reference)
    scheduler = runner._parts.engine.scheduler
    assert scheduler.preemptions > 0
    audit(scheduler)


def test_sessions_fork_and_rewind(lfm2, start, device):
    folder, reference = lfm2
    runner, ids = start(folder, device=device, max_num_batched_tokens=32), token_ids(150)
    with_graphs(runner)
    session, table = runner.session(), reference.model.embed_tokens.weight.detach()
    session.step(embeds=table[ids[:70]])
    session.step(token_ids=ids[70:140])
    session.step(embeds=table[ids[140:]])
    twin, early, empty = session.fork(), session.fork(), session.fork()
    twin.rewind(3)
    early.rewind(120)
    empty.rewind(150)
    sessions = {session: ids, twin: ids[:147], early: ids[:30], empty: []}
    for new in ([7], [8, 9]):
        for each, hidden in zip(sessions, runner.step(list(sessions), token_ids=[new] * 4), strict=True):
            sessions[each] = sessions[each] + new
            assert_close(hidden, hidden_states(reference, sessions[each])[-len(new) :])
    audit(runner._parts.engine.scheduler, sessions)


def test_a_failed_step_or_a_dummy_run_advances_no_state(lfm2, start, device):
    folder, reference = lfm2
    runner, ids = start(folder, device=device), token_ids(20)
    session, stream = runner.session(), runner.stream(ids, PARAMS)
    session.step(token_ids=ids)
    pieces = [next(stream)]
    with pytest.raises(RequestError, match="NaN"):
        session.step(embeds=torch.full((2, 64), torch.nan))
    runner.warmup()
    assert_close(session.step(token_ids=[7]), hidden_states(reference, [*ids, 7])[-1:])

    worker = runner._parts.engine.worker
    forward = worker.forward
    worker.forward = lambda chunks: (forward(chunks), 1 / 0)
    with pytest.raises(ZeroDivisionError):
        runner.generate([5], PARAMS)
    del worker.forward
    tokens = [token for piece in (*pieces, *stream) for token in piece.token_ids]
    assert tokens == reference.generate(torch.tensor([ids]), max_new_tokens=20, eos_token_id=None)[0, 20:].tolist()


def test_a_layer_may_keep_pages_of_its_own(lfm2, plugin, start, device):
    """The same convolution, with its inputs in pages as a latent would be."""

    class Paged(plugin["ShortConvolution"]):
        def cache_spec(self):
            return Pages((self.width,), window=self.taps)

        def remember(self, x, batch):
            cache, starts = batch.cache(self), batch.sequences.starts
            [inputs] = cache.tensors
            inputs[cache.slots] = x
            owners = torch.searchsorted(starts[1:], torch.arange(len(x), device=x.device).int(), right=True)
            positions = batch.positions[0, :, None] + torch.arange(1 - self.taps, 1, device=x.device)
            pages = cache.pages[cache.page_starts[owners, None] + positions.clamp(min=0) // PAGE_SIZE]
            return inputs[pages * PAGE_SIZE + positions % PAGE_SIZE].where(positions[..., None] >= 0, 0)

    class Model(plugin["Lfm2"]):
        def build_convolution(self, config):
            return Paged(config.hidden_size, config["conv_L_cache"], config["conv_bias"])

    MODELS["Lfm2ForCausalLM"] = Model
    folder, reference = lfm2
    runner = start(folder, device=device, max_num_batched_tokens=23)
    with_graphs(runner)
    results = [*runner.generate([token_ids(70), [5]], PARAMS), *runner.generate(token_ids(70), PARAMS)]
    assert results[-1].cached_tokens == 64
    for result in results:
        assert_matches(result, reference)


def test_check_passes_and_a_static_export_is_refused(lfm2, tmp_path, capsys):
    assert check_model(lfm2[0], device="cpu")[-1].place == "decoding"
    assert main(["export", str(lfm2[0]), str(tmp_path / "out"), "--static", "--device", "cpu"]) == 2
    assert "keys and values of one size" in capsys.readouterr().err


def test_two_ranks(lfm2, start):
    folder, reference = lfm2
    runner = start(folder, tensor_parallel=2, max_num_batched_tokens=24)
    for cached in (0, 32):
        (result,) = runner.generate(token_ids(50), PARAMS)
        assert result.cached_tokens == cached
        assert_matches(result, reference)


def test_states_that_ranks_share_unevenly_are_refused(lfm2, plugin, start):
    class Uneven(plugin["ShortConvolution"]):
        def split(self, shard):
            self.width = shard.of(self.width - 1).size

    class Model(plugin["Lfm2"]):
        def build_convolution(self, config):
            return Uneven(config.hidden_size, config["conv_L_cache"], config["conv_bias"])

    MODELS["Lfm2ForCausalLM"] = Model
    with pytest.raises(ConfigError, match="other sizes on rank 1"):
        start(lfm2[0], tensor_parallel=2)


def test_one_module_cannot_keep_the_states_of_two_layers(lfm2, plugin, start, monkeypatch):
    with torch.device("meta"):
        only = plugin["ShortConvolution"](64, 4, True)
    monkeypatch.setattr(plugin["Lfm2"], "build_convolution", lambda *_: only)
    with pytest.raises(ConfigError, match=r"layers\.2\.self_attn is the same ShortConvolution"):
        start(lfm2[0])


def test_a_layer_that_reads_a_cache_it_has_not_asked_for_is_named(lfm2, plugin, start, monkeypatch):
    monkeypatch.delattr(plugin["ShortConvolution"], "cache_spec")
    with pytest.raises(ConfigError, match="ShortConvolution has no cache 0"):
        start(lfm2[0], warmup=True)


def test_the_keys_of_the_published_configs(lfm2, start, tmp_path):
    folder, _ = lfm2
    config = json.loads((folder / "config.json").read_text())
    config |= {"block_ff_dim": config.pop("intermediate_size"), "full_attn_idxs": [1], "norm_eps": 0.1}
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"] / 100
    del config["layer_types"]
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").symlink_to(folder / "model.safetensors")
    (result,) = start(tmp_path).generate(token_ids(30), PARAMS)
    assert_matches(result, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


@pytest.mark.parametrize("spec", [(3, 64), Pages((0,)), Pages([4]), Pages((4,), window=0)])
def test_a_bad_spec_is_named(lfm2, plugin, start, monkeypatch, spec):
    monkeypatch.setattr(plugin["ShortConvolution"], "cache_spec", lambda _: spec)
    with pytest.raises(ConfigError, match=r"ShortConvolution\.cache_spec\(\) gives"):
        start(lfm2[0])
