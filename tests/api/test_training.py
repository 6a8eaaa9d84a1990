"""`update_weights`, `sleep` and `wake`, against transformers' model with the same weights."""

import asyncio
import copy
import runpy
import threading
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from model_executor import (
    AsyncRunner,
    CheckpointError,
    ConfigError,
    PoolingParams,
    RequestError,
    SamplingParams,
    UnavailableError,
    register_layer,
)
from model_executor.layers import RMSNorm
from model_executor.worker.sleep import Released
from tests.core.test_registry import restored_registries  # noqa: F401
from tests.support import ernie_layouts, tiny_delta, tiny_vl
from tests.support.caches import with_graphs
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_pooling import assert_close, hidden_of
from tests.support.tiny_text import with_tokenizer

PROMPT = token_ids(70)
GREEDY = SamplingParams(temperature=0, max_new_tokens=4, ignore_eos=True, logprobs=3)
LONG = SamplingParams(temperature=0, max_new_tokens=12, ignore_eos=True, logprobs=3)
QUERY = "model.layers.0.self_attn.q_proj.weight"


@torch.no_grad()
def trained(reference):
    model, generator = copy.deepcopy(reference), torch.Generator().manual_seed(1)
    for weight in model.parameters():
        weight += 0.05 * torch.randn(weight.shape, generator=generator)
    return model


def answer(runner):
    return runner.generate([PROMPT], GREEDY)[0]


def held_bytes(runner):
    worker = runner.client._engine.worker
    return sum(tensor.untyped_storage().nbytes() for tensor in (*runner.model.parameters(), *worker.scratch()))


@pytest.mark.parametrize(
    ("family", "implementation"),
    [
        ("llama-biases", "native"),
        ("ernie-moe", "native"),
        ("gpt-oss", "native"),
        ("qwen3-moe", "transformers"),
        pytest.param("gpt-oss", "transformers", marks=pytest.mark.slow),
        pytest.param("llama-biases", "transformers", marks=pytest.mark.slow),
    ],
)
def test_an_update_is_in_place_and_leaves_no_old_prefix(saved, start, family, implementation):
    folder, old = saved(family)
    runner, new = start(folder, implementation=implementation), trained(old)
    addresses = [weight.data_ptr() for weight in runner.model.parameters()]
    answer(runner)
    assert answer(runner).cached_tokens
    runner.update_weights(new.state_dict())
    assert_matches(result := answer(runner), new)
    assert result.cached_tokens == 0
    runner.update_weights(old.named_parameters())
    assert_matches(answer(runner), old)
    assert addresses == [weight.data_ptr() for weight in runner.model.parameters()]


def test_saved_states_go_too(start, tmp_path):
    (old := tiny_delta.build("qwen3.5")).save_pretrained(tmp_path)
    runner, new = start(tmp_path), trained(old)
    answer(runner)
    assert answer(runner).cached_tokens
    runner.update_weights(new.state_dict())
    assert_matches(answer(runner), new)
    runner.sleep()
    runner.wake()
    assert_matches(answer(runner), new)


def test_a_subset_is_read_in_the_checkpoints_layout(start, tmp_path):
    """Paddle's square matrices are transposed, which their own names do not show."""
    old = tiny_vl.build()
    ernie_layouts.write(tmp_path, ernie_layouts.flat_config(old), ernie_layouts.paddle_tensors(old))
    runner, new, prompt = start(tmp_path), trained(old), tiny_vl.prompt(20, (1, 4, 4), 20)
    runner.generate([prompt], tiny_vl.params())
    for name, tensor in ernie_layouts.paddle_tensors(new).items():
        runner.update_weights({name: tensor})
    tiny_vl.assert_matches(runner.generate([prompt], tiny_vl.params())[0], prompt, new)
    runner.update_weights(old.state_dict())
    tiny_vl.assert_matches(runner.generate([prompt], tiny_vl.params())[0], prompt, old)


@pytest.mark.parametrize("scheme", ["int4", "nvfp4", "mxfp4"])
def test_weights_are_rounded_as_at_loading(saved, start, scheme):
    folder, old = saved("qwen3-moe")
    runner, tensors = start(folder, quantization=scheme), trained(old).state_dict()
    runner.update_weights(tensors)
    runner.sleep()
    runner.wake()
    assert answer(runner).logprobs == answer(start(folder, quantization=scheme, state_dict=tensors)).logprobs


@pytest.mark.parametrize("given", [dict, lambda tensors: iter(tensors.items())], ids=["dict", "pairs"])
def test_a_tied_head_and_its_embedding_are_one(saved, start, given):
    folder, old = saved("llama-biases")
    runner, new = start(folder), copy.deepcopy(old)
    table = new.lm_head.weight.data.mul_(1.5)
    runner.update_weights(given({"_orig_mod.lm_head.weight": table, "v_head.summary.weight": table}))
    assert_matches(answer(runner), new)
    runner.update_weights(given({"model.embed_tokens.weight": table, "lm_head.weight": table.clone()}))
    with pytest.raises(CheckpointError, match="differ"):
        runner.update_weights(given({"model.embed_tokens.weight": table, "lm_head.weight": table + 1}))


@pytest.mark.parametrize("given", [dict, lambda tensors: iter(tensors.items())], ids=["dict", "pairs"])
def test_a_tied_head_fills_the_embedding_of_a_runner_that_only_pools(saved, start, given):
    """Of the two, safetensors' `save_model` keeps the head."""
    folder, old = saved("llama-biases")
    runner, new = start(folder, runner="pooling"), trained(old)
    tensors = new.state_dict()
    table = tensors.pop("model.embed_tokens.weight")
    for update in (tensors, {"model.embed_tokens.weight": table, "lm_head.weight": table + 1}):
        runner.update_weights(given(update))
        assert_close(runner.pool([PROMPT], PoolingParams("token_embed"))[0], hidden_of(new.model, PROMPT))


@pytest.mark.usefixtures("restored_registries")
def test_derived_weights_follow(saved, start):
    @register_layer("folded_norm")
    class FoldedNorm(RMSNorm):
        def derive_weights(self):
            if not hasattr(self, "plain"):
                self.__dict__["plain"] = RMSNorm(len(self.weight), self.eps)
            self.plain.weight.copy_(self.weight)

        def forward(self, *inputs):
            return self.plain(*inputs)

    folder, old = saved("llama")
    runner, new = start(folder, layers={"rms_norm": "folded_norm"}), trained(old)
    assert_matches(answer(runner), old)
    runner.update_weights(new.state_dict())
    assert_matches(answer(runner), new)


def test_a_bad_dict_changes_nothing(saved, start):
    folder, old = saved("llama")
    runner, good = start(folder), trained(old).state_dict()
    answer(runner)
    for bad, message in [
        (good | {"model.nothing.weight": torch.ones(1)}, r"model\.nothing\.weight"),
        (good | {"model.norm.weight": torch.ones(3)}, r"model\.norm\.weight has shape \[3\]"),
        (good | {"model.norm.weight": torch.ones(64, dtype=torch.int8)}, "int8"),
        (good | {"model.norm.weight": torch.ones(64, device="meta")}, "meta"),
        (good | {"model.norm.weight": None}, "NoneType"),
        (good | {3: torch.ones(1)}, "must be a string"),
        (old, "takes a dict"),
        (list(good), "takes pairs"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            runner.update_weights(bad)
    assert_matches(result := answer(runner), old)
    assert result.cached_tokens
    runner.reset_prefix_cache()
    assert answer(runner).cached_tokens == 0


def test_after_pairs_fail_midway_nothing_is_answered_until_the_rest_has_come(saved, start):
    folder, old = saved("llama")
    runner, new = start(folder), trained(old)
    pairs = list(new.state_dict().items())

    def failing():
        yield from pairs[:5]
        runner.sleep()

    with pytest.raises(RequestError, match="from inside"):
        runner.update_weights(failing())
    runner.sleep()
    runner.wake()
    runner.update_weights({})
    with pytest.raises(UnavailableError, match="midway"):
        answer(runner)
    runner.update_weights(pairs[5:-1])
    with pytest.raises(UnavailableError, match=r"midway.*others \(\S+\.weight\)"):
        answer(runner)
    runner.update_weights(pairs[-1:])
    assert_matches(answer(runner), new)


def test_a_failed_update_of_some_weights_can_be_written_over(saved, start):
    """Also under other names: the first update has each expert by itself, and the second has them stacked."""
    folder, old = saved("qwen3-moe")
    runner, stacked = start(folder), "model.layers.1.mlp.experts.down_proj"
    tensors = old.state_dict()
    pairs = [("model.layers.1.mlp.experts.0.down_proj.weight", -tensors[stacked][0]), (QUERY, -tensors[QUERY])]
    with pytest.raises(CheckpointError, match="nothing"):
        runner.update_weights(iter([*pairs, ("nothing", torch.ones(1))]))
    for name in ("model.norm.weight", QUERY):
        runner.update_weights({name: tensors[name]})
        with pytest.raises(UnavailableError, match=r"had written \([^)]*experts\.0"):
            answer(runner)
    runner.update_weights({stacked: tensors[stacked]})
    assert_matches(answer(runner), old)


def sleep_as_a_request_comes(runner):
    """From another thread, which has begun to drain the engine when this returns."""
    engine = runner.client._engine
    has_work = engine._has_work
    engine._has_work = lambda: has_work() or not engine._held
    (sleeping := threading.Thread(target=runner.sleep)).start()
    while engine._held is None:
        sleeping.join(0.01)
    return sleeping


@pytest.mark.parametrize("call", ["generate", "stream", "embed"])
def test_a_request_that_sleep_has_held_back_raises(saved, start, call):
    runner = start(saved("llama")[0])
    sleeping = sleep_as_a_request_comes(runner)
    with pytest.raises(UnavailableError, match="asleep"):
        list(getattr(runner, call)(PROMPT))
    sleeping.join()


@pytest.mark.parametrize("held", [False, True])
def test_sleep_costs_as_completed_no_finished_job(saved, start, held):
    runner, ended = start(saved("llama")[0]), []

    def jobs():
        yield 0, PROMPT, GREEDY
        sleep_as_a_request_comes(runner) if held else runner.sleep()
        yield 1, PROMPT, GREEDY

    with pytest.raises(UnavailableError, match="asleep"):
        for key, result in runner.as_completed(jobs()):
            ended.append((key, result.finish_reason))
    assert ended == [(0, "length")]


def test_a_running_request_ends_on_the_old_weights_and_a_new_one_waits_for_the_new(saved, start):
    folder, old = saved("llama")
    runner, new, results = start(folder), trained(old), []
    engine, later = runner.client._engine, threading.Thread(target=lambda: results.append(answer(runner)))
    running = runner.client.generation(runner.client.prompts.read(PROMPT), runner.client.sampling(LONG), pieces=False)
    runner.client.submit([running])
    runner.client.step()
    runner.client.pause([running])  # as when its reader is far behind
    step = engine.step

    def step_once_another_has_come():
        engine.step = step
        later.start()
        while not engine._held:
            later.join(0.01)
        step()

    engine.step = step_once_another_has_come
    runner.update_weights(new.state_dict())
    later.join()
    assert len(running.result().token_ids) == 12
    assert_matches(running.result(), old)
    assert_matches(results[0], new)


def test_asleep_it_holds_nothing_and_refuses_all(saved, start):
    folder, reference = saved("qwen3-moe")
    runner = start(folder, speculation={"method": "ngram"})
    graphs, pieces = with_graphs(runner), runner.stream(PROMPT, LONG)
    first = next(pieces)
    captured = set(graphs)
    runner.sleep()
    runner.sleep()
    assert held_bytes(runner) == 0 and not graphs
    assert len(first.token_ids) + sum(len(piece.token_ids) for piece in pieces) == 12
    with runner.session() as session:
        calls = [lambda: answer(runner), lambda: session.step(token_ids=[5]), lambda: runner.update_weights({})]
        for call in (*calls, lambda: runner.embed([PROMPT]), runner.warmup, lambda: runner.dummy_sampler_run(1)):
            with pytest.raises(UnavailableError, match="asleep"):
                call()
    runner.wake()
    runner.wake()
    assert captured and captured <= set(graphs)
    assert_matches(result := answer(runner), reference)
    assert result.cached_tokens == 0
    runner.sleep()  # It can be closed so.


@pytest.mark.slow
def test_adapters_apply_on_top_of_the_new_weights(saved, start, tmp_path):
    peft = pytest.importorskip("peft")
    folder, old = saved("llama")
    config = peft.LoraConfig(r=4, target_modules=["q_proj", "down_proj"], init_lora_weights=False)
    new = trained(old)
    tensors = new.state_dict()
    (adapted := peft.get_peft_model(new, config)).save_pretrained(tmp_path)
    runner = start(folder, adapters={"a": tmp_path})
    runner.update_weights(tensors)
    runner.sleep()
    runner.wake()
    assert_matches(runner.generate([PROMPT], replace(GREEDY, adapter="a"))[0], adapted)


def test_without_room_it_sleeps_on(saved, start, monkeypatch):
    folder, reference = saved("llama")
    runner, restore = start(folder), Released.restore
    runner.sleep()

    def out_of_memory(self):
        restore(self)
        raise torch.OutOfMemoryError("CUDA out of memory.")

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="sleeps on"):
        patch.setattr(Released, "restore", out_of_memory)
        runner.wake()
    assert held_bytes(runner) == 0
    runner.wake()
    assert_matches(answer(runner), reference)


def test_an_open_session_is_an_error(saved, start):
    runner = start(saved("llama")[0])
    with runner.session() as session:
        session.step(token_ids=[5])
        for call in (runner.sleep, lambda: runner.update_weights({})):
            with pytest.raises(RequestError, match="1 open session"):
                call()
        session.fork()  # It is dropped.
    runner.sleep()


def test_the_async_runner(saved):
    folder, old = saved("llama")
    new = trained(old)

    async def main():
        async with AsyncRunner(folder, device="cpu", warmup=False, kv_cache_tokens=1024) as runner:
            pieces = runner.stream(PROMPT, LONG)
            [before], tokens = await runner.generate([PROMPT], LONG), list((await anext(pieces)).token_ids)
            await runner.update_weights(new.state_dict())
            assert tokens + [token async for piece in pieces for token in piece.token_ids] == before.token_ids
            sleep_as_a_request_comes(runner._ready().runner)
            for _ in range(4):  # These are no faults, of which three would end it.
                with pytest.raises(UnavailableError, match="asleep"):
                    await runner.generate([PROMPT] * 2, GREEDY)
            await runner.sleep()
            assert runner._ready().stepper.alive
            await runner.wake()
            await runner.reset_prefix_cache()
            assert_matches((await runner.generate([PROMPT], GREEDY))[0], new)

    asyncio.run(main())


def test_a_server_answers_503_meanwhile(saved, start, tmp_path):
    from tests.support.serving import hosted

    runner = start(with_tokenizer(saved("qwen3-moe")[0], tmp_path))
    with hosted(runner) as api:
        sleep_as_a_request_comes(runner)
        for stream in (False, False, True):  # The first is held back.
            response = api.post("/v1/completions", model="m", prompt="a", max_tokens=1, stream=stream)
            assert response.status_code == 503 and "asleep" in response.text
        assert api.http.get("/health").status_code == api.http.get("/metrics").status_code == 200
        runner.wake()
        assert api.complete("a", max_tokens=1).usage.completion_tokens == 1


@pytest.mark.slow
def test_every_rank(saved, start):
    folder, old = saved("ernie-moe")
    runner, new = start(folder, tensor_parallel=2, expert_parallel=True, max_num_seqs=1), trained(old)
    runner.sleep()
    runner.wake()
    assert_matches(answer(runner), old)
    runner.update_weights(iter(new.state_dict().items()))
    with pytest.raises(CheckpointError, match="has shape"):
        runner.update_weights({QUERY: torch.ones(32, 64)})  # a rank's share
    assert_matches(answer(runner), new)


def test_the_example_improves_its_reward(saved, tmp_path):
    folder = with_tokenizer(saved("llama", num_hidden_layers=1)[0], tmp_path)
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/reinforce.py"))["train"]
    reports = list(train(str(folder), 12, 1e-2, "cpu"))
    assert reports[0].reward < 0.1 and reports[-1].reward > 0.5
    assert max(report.mismatch for report in reports) < 1e-3


@pytest.mark.gpu
def test_graphs_outlive_an_update_and_waking_compiles_nothing(saved, start, monkeypatch):
    import triton

    folder, old = saved("qwen3-moe", vocab_size=2**16)
    runner, new = start(folder, device="cuda", kv_cache_tokens=2**17), trained(old)
    answer(runner)
    graphs, compiled = with_graphs(runner), []
    before = dict(graphs)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", lambda **found: compiled.append(found["repr"]))
    runner.update_weights({name: tensor.cuda() for name, tensor in new.state_dict().items()})
    assert_matches(answer(runner), new)
    assert before and all(graphs[shape] is before[shape] for shape in graphs)
    shapes, held, allocated = set(before), held_bytes(runner), torch.cuda.memory_allocated()
    del before
    runner.sleep()
    assert torch.cuda.memory_allocated() <= allocated - held
    trainer = torch.full((held // 4,), torch.nan, device="cuda")  # It takes the old addresses.
    runner.wake()
    assert set(graphs) == shapes
    assert_matches(answer(runner), new)
    assert trainer.isnan().all() and not compiled
