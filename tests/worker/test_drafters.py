"""The drafters that have weights, against their outside references."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from model_executor import CheckpointError, ConfigError, SamplingParams
from model_executor.api.plan import make_plan
from model_executor.config.settings import Settings
from tests.loaders.test_quantization_checkpoints import CONFIGS, as_fp8
from tests.models.test_qwen3_5 import MIXED
from tests.support import eagle3_maker, tiny, tiny_delta, tiny_mtp, tiny_qwen_vl
from tests.support.caches import with_graphs
from tests.support.speculating import assert_like_plain, assert_same, disturbed, drafter_of
from tests.support.tiny import token_ids
from tests.support.tiny_text import copy_of, with_tokenizer

EAGLE = eagle3_maker.FOLDER
GREEDY = SamplingParams(temperature=0, max_new_tokens=6, ignore_eos=True, logprobs=0)
# The noise outweighs the logits, so a random drafter that shares it is often right.
HOT = SamplingParams(temperature=4, max_new_tokens=30, ignore_eos=True, logprobs=0, seed=3)
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def pairs(saved, tmp_path_factory):
    """pairs(name) -> a model, and its `speculation`."""

    def pair(name):
        if name == "eagle3":
            return EAGLE / "target", {"method": "eagle3", "model": EAGLE / "flat"}
        if name == "draft_model":
            return saved("ernie-moe")[0], {"method": name, "model": saved("gpt-oss", sliding_window=21)[0]}
        return tiny_mtp.save(name, tmp_path_factory.mktemp(name)), {"method": "mtp"}

    return pair


def drafted_logits(runner, prompt, monkeypatch):
    """A greedy answer, and the drafter's logits [2, vocab] by the tokens that were known before them."""
    drafter, seen = drafter_of(runner), {}
    draw = drafter.draw

    def watched(step, row, logits):
        seen.setdefault(int(step.lengths(0)[0]), []).append(logits[0].clone())
        return draw(step, row, logits)

    monkeypatch.setattr(drafter, "draw", watched)
    [result] = runner.generate([prompt], GREEDY)
    ids = prompt + result.token_ids
    assert len(seen) > 2
    return ids, {known: torch.stack(rows) for known, rows in seen.items() if known <= len(ids)}


@pytest.mark.parametrize(
    "family", [name if name == "ernie-moe" else pytest.param(name, marks=slow) for name in tiny_mtp.LAYOUTS]
)
def test_mtp_heads_match_transformers(pairs, start, family, monkeypatch):
    folder, speculation = pairs(family)
    runner = start(folder, speculation=speculation | {"tokens": 2}, max_num_batched_tokens=9)
    ids, seen = drafted_logits(runner, token_ids(20), monkeypatch)
    reference = tiny_mtp.reference(family, folder)
    for known, logits in seen.items():
        torch.testing.assert_close(logits, tiny_mtp.two_drafts(*reference, ids[:known]), rtol=0, atol=1e-4)


@pytest.mark.parametrize("head", eagle3_maker.HEADS)
def test_eagle3_heads_match_speculators(start, head, monkeypatch):
    speculation = {"method": "eagle3", "model": EAGLE / head, "tokens": 2}
    runner = start(EAGLE / "target", dtype="float32", speculation=speculation, max_num_batched_tokens=9)
    expected = load_file(EAGLE / "logits.safetensors")[head]
    for known, logits in drafted_logits(runner, eagle3_maker.PROMPT, monkeypatch)[1].items():
        torch.testing.assert_close(logits, expected[known - len(eagle3_maker.PROMPT) - 1], rtol=0, atol=1e-4)


def test_a_model_that_drafts_for_itself_is_always_right(saved, start):
    """Only if it shares the noise, and its cache has every accepted token."""
    model = saved("llama")[0]
    runner = start(model, speculation={"method": "draft_model", "model": model}, max_num_batched_tokens=16)
    params = [SamplingParams(**HOT.given() | {"temperature": heat, "top_k": 20}) for heat in (0, 1)]
    prompts = [token_ids(30), token_ids(7)]
    results = runner.generate(prompts, params)
    assert_same(results, start(model).generate(prompts, params))
    assert all(result.accepted_tokens == result.drafted_tokens > 15 for result in results)


@pytest.mark.parametrize("name", ["qwen3.5-moe", "glm4-moe-lite", "eagle3", "draft_model"])
@slow
def test_graphs_draft_as_plain_steps_do(pairs, start, device, name):
    model, speculation = pairs(name)
    settings = {"dtype": "float32", "max_num_seqs": 6, "max_num_batched_tokens": 32}
    prompts = [token_ids(length) for length in (3, 40, 9, 1, 17)]
    params = [SamplingParams(**HOT.given() | {"max_new_tokens": 12, "seed": seed}) for seed in range(5)]
    expected = start(model, speculation=speculation | {"tokens": 2}, **settings).generate(prompts, params)
    runner = start(model, device=device, speculation=speculation | {"tokens": 2}, **settings)
    with_graphs(runner)
    runner.warmup()
    results = runner.generate(prompts, params)
    assert_same(results, start(model, **settings).generate(prompts, params))
    assert [result.accepted_tokens for result in results] == [result.accepted_tokens for result in expected]
    assert sum(result.accepted_tokens for result in results) > 0


@slow
@pytest.mark.parametrize("seed", [0, 3])
@pytest.mark.parametrize("name", ["ernie-moe", "qwen3.5-moe", "glm4-moe-lite", "eagle3", "draft_model"])
def test_mixed_traffic_is_answered_as_without_drafts(pairs, start, name, seed):
    model, speculation = pairs(name)
    speculation |= {"tokens": 1 + seed} | ({"method": "auto"} if seed > 1 else {})
    limits = {"kv_cache_tokens": 256 if seed % 3 else 2048, "max_num_batched_tokens": 24, "max_num_seqs": 5}
    runner = start(model, dtype="float32", speculation=speculation, **limits)
    if seed % 2:
        with_graphs(runner)
    plain = start(model, dtype="float32")
    assert_like_plain(runner, plain, seed)
    # A random drafter is right only where the shared noise decides.
    prompts = [token_ids(length) for length in (3, 40, 9, 17)]
    params = [SamplingParams(**HOT.given() | {"max_new_tokens": 20, "seed": index}) for index in range(4)]
    results = disturbed(runner, prompts, params, seed)
    assert_same(results, plain.generate(prompts, params))
    assert seed > 1 or any(result.accepted_tokens for result in results)


def test_a_head_goes_on_after_a_rest(pairs, start, device, monkeypatch):
    """The pages that it was spared must not keep what they held before."""
    model = pairs("ernie-moe")[0]
    runner = start(model, device=device, speculation={"method": "auto", "tokens": 1}, max_num_seqs=2)
    engine, wanted = runner._parts.engine, iter([0] * 10 + [1] * 99)
    engine.worker.storage.block[:, engine.worker.layout.slab_width :] = 255  # NaN
    monkeypatch.setattr(engine.counts, "choose", lambda _: next(wanted))
    results = runner.generate([token_ids(5)], HOT)
    assert_same(results, start(model).generate([token_ids(5)], HOT))
    assert results[0].accepted_tokens > 3


@slow
def test_a_head_drafts_after_an_image(tmp_path, start):
    tiny_delta.build_with_tower("qwen3.5").save_pretrained(tmp_path)
    tiny_mtp.add_head("qwen3.5", tmp_path)
    tiny_qwen_vl.save_processor(tmp_path)
    prompts = [MIXED]
    results = start(tmp_path, speculation="mtp").generate(prompts, HOT)
    assert_same(results, start(tmp_path).generate(prompts, HOT))
    assert results[0].accepted_tokens > 3


@slow
@pytest.mark.parametrize("name", ["qwen3.5-moe", "eagle3"])
def test_ranks_draft_as_one_process_does(pairs, start, name):
    model, speculation = pairs(name)
    settings = {"dtype": "float32", "speculation": speculation | {"tokens": 3}, "max_num_batched_tokens": 16}
    prompts = [token_ids(30), token_ids(4)]
    expected = start(model, **settings).generate(prompts, HOT)
    results = start(model, tensor_parallel=2, **settings).generate(prompts, HOT)
    assert_same(results, expected)
    assert [result.accepted_tokens for result in results] == [result.accepted_tokens for result in expected] != [0, 0]


@slow
def test_a_head_is_quantised_with_its_model(pairs, start):
    model, quantization = pairs("glm4-moe")[0], {"weights": "int8", "kv_cache": "fp8"}
    runner = start(model, speculation="mtp", quantization=quantization)
    [result] = runner.generate([token_ids(9)], HOT)
    assert result.token_ids == start(model, quantization=quantization).generate([token_ids(9)], HOT)[0].token_ids
    assert result.accepted_tokens > 3
    assert torch.int8 in {weight.dtype for weight in drafter_of(runner).parameters()}


@slow
def test_a_head_in_block_fp8_drafts_as_its_unpacked_copy(saved, start, tmp_path, monkeypatch):
    """As in DeepSeek's files, `eh_proj` is not quantised."""
    tiny_mtp.add_head("deepseek-v3", copy_of(saved("deepseek-v3")[0], tmp_path / "plain"))
    plain, generator = load_file(tmp_path / "plain/model.safetensors"), torch.Generator().manual_seed(0)
    stored = dict(plain)
    for key in [key for key in plain if "_proj" in key and "eh_proj" not in key]:
        tensors, plain[key] = as_fp8(key.removesuffix(".weight"), plain[key].shape, generator)
        stored |= tensors
    packed = copy_of(tmp_path / "plain", tmp_path / "packed", quantization_config=CONFIGS["fp8"])
    save_file(plain, tmp_path / "plain/model.safetensors")
    save_file(stored, packed / "model.safetensors")
    runners = [start(folder, speculation="mtp") for folder in (packed, tmp_path / "plain")]
    assert torch.float8_e4m3fn in {weight.dtype for weight in drafter_of(runners[0]).parameters()}
    torch.testing.assert_close(
        *(drafted_logits(each, token_ids(9), monkeypatch) for each in runners), rtol=0, atol=1e-4
    )


@slow
def test_a_head_drafts_after_a_sleep(pairs, start):
    model, speculation = pairs("qwen3.5")
    runner = start(model, speculation=speculation, prefix_caching=False)
    before = runner.generate([token_ids(9)], HOT)
    runner.sleep()
    assert not any(tensor.untyped_storage().nbytes() for tensor in drafter_of(runner).parameters())
    runner.wake()
    assert runner.generate([token_ids(9)], HOT) == before and before[0].accepted_tokens


def test_auto_takes_the_best_drafter_and_inspect_counts_it(pairs, saved):
    def planned(model, **settings):
        return make_plan(Settings(model, device="cpu", **settings)).memory

    for model, speculation in map(pairs, ["ernie-moe", "eagle3", "draft_model"]):
        memory = planned(model, speculation=speculation | {"method": "auto"})
        assert memory.weight_bytes == planned(model, speculation=speculation).weight_bytes > planned(model).weight_bytes
        assert memory.kv_bytes_per_token > planned(model).kv_bytes_per_token
    headless = saved("ernie-moe")[0]
    assert planned(headless, speculation="auto").weight_bytes == planned(headless).weight_bytes


def test_a_drafter_that_does_not_fit_is_refused(saved, start, tmp_path):
    def refuses(message, target, method, error=ConfigError, **speculation):
        with pytest.raises(error, match=message):
            start(target, speculation={"method": method, **speculation})

    llama = saved("llama")[0]
    refuses("has no multi-token prediction head", llama, "mtp")
    refuses("no multi-token", copy_of(saved("ernie-moe")[0], tmp_path / "saved", num_nextn_predict_layers=1), "mtp")
    refuses("needs speculation.model", llama, "draft_model")
    refuses("has 272 tokens, not 256", llama, "draft_model", model=copy_of(llama, tmp_path / "a", vocab_size=272))
    short = copy_of(llama, tmp_path / "short", max_position_embeddings=64)
    refuses("only 64 positions", llama, "draft_model", model=short)
    spelt, other = with_tokenizer(llama, tmp_path / "spelt"), with_tokenizer(llama, tmp_path / "other")
    tokens = json.loads((other / "tokenizer.json").read_text())
    tokens["model"]["vocab"] |= {"a": tokens["model"]["vocab"]["b"], "b": tokens["model"]["vocab"]["a"]}
    (other / "tokenizer.json").write_text(json.dumps(tokens))
    refuses("another tokenizer, whose token .* is 'b', not 'a'", spelt, "draft_model", model=other)
    refuses("is no EAGLE-3 head", llama, "eagle3", model=llama)
    refuses("hidden size of 16, not of 64", llama, "eagle3", model=EAGLE / "flat")
    deep = copy_of(EAGLE / "nested", tmp_path / "deep", eagle_aux_hidden_state_layer_ids=[1, 2, 7])
    refuses(r"reads the layers \[1, 2, 7\]", EAGLE / "target", "eagle3", model=deep)
    tensors = load_file(copy_of(EAGLE / "flat", tmp_path / "far") / "model.safetensors")
    save_file(tensors | {"d2t": tensors["d2t"] + tiny.VOCAB}, tmp_path / "far/model.safetensors")
    refuses("leads outside", EAGLE / "target", "eagle3", CheckpointError, model=tmp_path / "far")


@pytest.mark.parametrize(
    "change", [{"eagle_config": 3}, {"eagle_config": {"use_aux_hidden_state": "false"}}, {"target_hidden_size": "16"}]
)
def test_a_value_of_the_wrong_type_is_refused_as_the_drafters(start, tmp_path, change):
    config = json.loads((EAGLE / "flat/config.json").read_text()) | {"architectures": None} | change
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match=r"^speculation\.model .*must be of the type"):
        start(EAGLE / "target", speculation={"method": "auto", "model": tmp_path})
