"""Adapters in a runner, against transformers with each one merged in. Those for a GPU need no PEFT."""

import asyncio
import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_executor import (
    AsyncRunner,
    CheckpointError,
    ConfigError,
    PoolingParams,
    RequestError,
    Runner,
    SamplingParams,
)
from model_executor.cli import main
from model_executor.kernels import activation, adapted_experts, experts, low_rank, routing
from model_executor.weights.slots import slots_of
from model_executor.weights.weight_map import LoadPlan
from tests.models import test_encoders
from tests.models.test_encoders import encoder  # noqa: F401
from tests.support import tiny, tiny_delta, tiny_vl
from tests.support.adapters import ATTENTION, EXPERTS, MLP, PARAMS, assert_batch_matches, by_hand, by_peft, configure
from tests.support.caches import step_shapes, with_graphs
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_pooling import assert_close, hidden_of, save_bert, save_modules
from tests.support.tiny_text import with_tokenizer

EVERYWHERE = [*ATTENTION, *MLP, "experts", "gate", "embed_tokens", "lm_head"]
KINDS = {"attention": (16, ATTENTION), "everywhere": (3, EVERYWHERE), "mlp": (20, MLP)}


def written(base, tmp_path, kinds=KINDS):
    """Their folders, and the references of these and of the base."""
    merged = {name: by_hand(base, tmp_path / name, *kind, seed=len(name)) for name, kind in kinds.items()}
    return {name: tmp_path / name for name in kinds}, merged | {None: base}


def untied(saved, family):
    return saved(family, tie_word_embeddings=False)


def test_adapters_come_and_go_under_graphs(saved, start, device, tmp_path):
    folder, base = untied(saved, "ernie-moe")
    folders, references = written(base, tmp_path)
    runner = start(folder, device=device, max_num_batched_tokens=32, adapters={"attention": folders["attention"]})
    captured = with_graphs(runner)
    assert_batch_matches(runner, {None: base})
    assert not any(shape.adapted for shape in step_shapes(captured))
    assert_batch_matches(runner, {name: references[name] for name in ("attention", None)})
    runner.add_adapter("everywhere", folders["everywhere"])
    runner.add_adapter("mlp", folders["mlp"])
    assert_batch_matches(runner, references)
    assert {shape.decodes is None for shape in step_shapes(captured) if shape.adapted} == {False, True}

    before = dict(captured)
    runner.remove_adapter("everywhere")
    references["everywhere"] = by_hand(base, folders["everywhere"], *KINDS["everywhere"], seed=99)
    runner.add_adapter("everywhere", folders["everywhere"])
    assert_batch_matches(runner, references)
    assert captured == before  # An adapter like the last one needs no new graphs.


@pytest.mark.gpu
def test_adapters_in_bfloat16_on_a_warm_runner(saved, start, tmp_path):
    """Every token visits every expert, so that rounding cannot change the routing."""
    sizes = {"hidden_size": 256, "moe_intermediate_size": 128, "moe_num_experts": 4, "moe_k": 4, "num_hidden_layers": 2}
    folder, base = saved("ernie-moe", tie_word_embeddings=False, **sizes)
    folders, references = written(base, tmp_path)
    limits = {"max_num_seqs": 4, "max_num_batched_tokens": 1024}
    runner = start(folder, device="cuda", dtype="bfloat16", warmup=True, adapters=folders, **limits)
    before = len(with_graphs(runner))
    for length in (9, 600):
        ids = token_ids(length)
        params = [SamplingParams(adapter=name, **PARAMS) for name in references]
        for result, reference in zip(runner.generate([ids] * 4, params), references.values(), strict=True):
            tokens = (ids + result.token_ids)[1:]
            rows = result.prompt_logprobs[1:] + result.logprobs
            ours = torch.tensor([row[token] for row, token in zip(rows, tokens, strict=True)])
            errors = {
                each: (ours - tiny.logprobs_of(each, ids + result.token_ids)[range(len(tokens)), tokens]).abs().mean()
                for each in references.values()
            }
            assert errors.pop(reference) < min(errors.values()) / 4
    assert len(with_graphs(runner)) == before


@pytest.mark.slow
def test_the_triton_kernels_run_a_whole_model(saved, start, tmp_path, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    for kernel in (
        *(low_rank.add_low_rank, adapted_experts.in_expert_order, activation.activation_of),
        *(experts.expert_product, experts.weighted_sum, routing.route),
    ):
        monkeypatch.setattr(kernel, "reference", kernel.triton)
    folder, base = saved("qwen2-moe", num_hidden_layers=1, shared_expert_intermediate_size=40)
    folders, references = written(base, tmp_path, {"a": (3, [*EVERYWHERE, "shared_expert_gate"])})
    params = [SamplingParams(adapter=name, **PARAMS | {"max_new_tokens": 1}) for name in references]
    results = start(folder, adapters=folders).generate([token_ids(4)] * 2, params)
    for result, reference in zip(results, references.values(), strict=True):
        assert_matches(result, reference)


@pytest.mark.parametrize("scheme", ["int8", pytest.param("int4", marks=pytest.mark.slow)])
def test_a_quantised_base(scheme, saved, start, device, tmp_path):
    folder, _ = untied(saved, "qwen3-moe")
    runner = start(folder, device=device, quantization=scheme)
    rounded, model = tiny.build("qwen3-moe", tie_word_embeddings=False), runner.model
    shapes = {name: tuple(weight.shape) for name, weight in rounded.state_dict().items()}
    plan = LoadPlan(slots_of(model), model.weight_map(shapes), shapes)
    rounded.load_state_dict({name: plan.read(name).cpu() for name in shapes})
    merged = by_hand(rounded, tmp_path, 4, EVERYWHERE)
    runner.add_adapter("a", tmp_path)
    assert_batch_matches(runner, {"a": merged, None: rounded})


@pytest.mark.slow
@pytest.mark.parametrize("whole_experts", [False, True])
def test_several_ranks(whole_experts, saved, start, tmp_path):
    folder, base = untied(saved, "ernie-moe")
    folders, references = written(base, tmp_path)
    later = folders.pop("everywhere")
    runner = start(folder, tensor_parallel=2, expert_parallel=whole_experts, adapters=folders, max_num_seqs=4)
    runner.add_adapter("everywhere", later)
    assert_batch_matches(runner, references)

    table = base.model.embed_tokens.weight.detach().clone()
    table[-1] += 1  # Only the last rank holds this row.
    path = later / "adapter_model.safetensors"
    save_file(load_file(path) | {"base_model.model.model.embed_tokens.base_layer.weight": table}, path)
    with pytest.raises(CheckpointError, match="another rank"):
        runner.add_adapter("bad", later)
    runner.remove_adapter("mlp")
    del references["mlp"]
    assert_batch_matches(runner, references)


def test_drafts_are_verified_with_each_requests_adapter(saved, start, tmp_path):
    folder, base = untied(saved, "llama")
    folders, references = written(base, tmp_path, {"a": KINDS["everywhere"]})
    runner = start(folder, adapters=folders, speculation={"method": "ngram", "tokens": 3})
    with_graphs(runner)
    options = PARAMS | {"logit_bias": {7: 100}, "max_new_tokens": 12}
    results = runner.generate([[5, 6]] * 2, [SamplingParams(adapter=name, **options) for name in references])
    for result, reference in zip(results, references.values(), strict=True):
        assert_matches(result, reference)
        assert result.accepted_tokens > 0


def test_the_prefix_cache_keeps_adapters_apart(saved, start, tmp_path):
    folder, base = saved("llama")
    folders, references = written(base, tmp_path, {"a": (4, ATTENTION), "bb": (4, ATTENTION)})
    runner = start(folder, adapters={"a": folders["a"], "same": folders["a"]})

    def cached_tokens(name, reference):
        [result] = runner.generate([token_ids(40)], SamplingParams(adapter=name, **PARAMS | {"prompt_logprobs": None}))
        assert_matches(result, references[reference])
        return result.cached_tokens

    assert [cached_tokens(*each) for each in [(None, None), ("a", "a"), ("same", "a"), (None, None)]] == [0, 0, 32, 32]
    runner.remove_adapter("a")
    runner.add_adapter("a", folders["bb"])
    assert cached_tokens("a", "bb") == 0


def test_a_running_request_keeps_an_adapter_that_is_removed(saved, start, tmp_path):
    folder, base = saved("llama")
    folders, references = written(base, tmp_path, {"a": (4, ATTENTION), "bb": (24, MLP)})
    runner = start(folder, adapters={"a": folders["a"]})
    params = SamplingParams(adapter="a", **PARAMS)
    stream = runner.stream(token_ids(9), params)
    pieces = [next(stream)]
    runner.remove_adapter("a")
    with pytest.raises(RequestError, match="There is no adapter 'a'"):
        runner.generate([[5]], params)
    runner.add_adapter("a", folders["bb"])
    assert_matches(runner.generate([[5]], params)[0], references["bb"])
    pieces += stream
    tokens, rows = ([each for piece in pieces for each in getattr(piece, name)] for name in ("token_ids", "logprobs"))
    tiny.assert_rows_match(rows, tokens, tiny.logprobs_of(references["a"], token_ids(9) + tokens)[8:-1], 1e-3)
    with pytest.raises(ConfigError, match="'a' already"):
        runner.add_adapter("a", folders["a"])
    runner.remove_adapter("a")
    assert not runner._parts.engine.worker.adapters.loaded


@pytest.mark.parametrize("lacking", ["step", "graphs"])
def test_an_adapter_without_room_changes_nothing(saved, start, tmp_path, monkeypatch, lacking):
    folder, base = saved("llama")
    folders, references = written(base, tmp_path, {"a": (4, ATTENTION), "bb": (4, MLP)})
    runner = start(folder, adapters={"a": folders["a"]}, warmup=True, max_num_seqs=4)

    def no_room():
        raise ConfigError("Lower gpu_memory_utilization.")

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="gpu_memory_utilization"):
        patch.setattr(runner._parts.warmup, *("working_bytes", 2**60) if lacking == "step" else ("compile", no_room))
        runner.add_adapter("bb", folders["bb"])
    assert runner.adapters == ["a"] and len(runner._parts.engine.worker.adapters.loaded) == 1
    runner.add_adapter("bb", folders["bb"])
    assert_batch_matches(runner, references)


@pytest.mark.parametrize("beside", [False, True])
def test_an_adapter_as_the_model(beside, saved, start, tmp_path, capsys):
    folder, base = untied(saved, "llama")
    folders, references = written(base, tmp_path)
    own = folders.pop("everywhere")
    configure(own, base_model_name_or_path="no/such-base" if beside else str(folder))
    if beside:
        shutil.copytree(folder, own, dirs_exist_ok=True)
    runner, merged = start(own, adapters=folders), references["everywhere"]
    assert_batch_matches(runner, {None: merged, "mlp": references["mlp"]})
    with runner.session() as session:
        assert_close(session.step(token_ids=token_ids(5)), hidden_of(merged.model, token_ids(5)))
    for command in (["check"], ["export", str(tmp_path / "out")]):
        assert main([command[0], str(own), *command[1:], "--device", "cpu"]) == 2
        assert "does not take adapters" in capsys.readouterr().err


def test_the_limit_on_adapters(saved, start, tmp_path, monkeypatch):
    monkeypatch.setattr("model_executor.api.adapters.MAX_ADAPTERS", 2)
    folder, base = saved("llama")
    by_hand(base, tmp_path, 2, ATTENTION)
    runner = start(folder, adapters={"a": tmp_path, "b": tmp_path})
    with pytest.raises(ConfigError, match="at most 2 adapters"):
        runner.add_adapter("c", tmp_path)
    runner.remove_adapter("a")
    runner.add_adapter("c", tmp_path)
    assert runner.adapters == ["b", "c"]


def test_an_adapter_without_its_base_says_so(saved, start, tmp_path):
    by_hand(saved("llama")[1], tmp_path, 2, ["q_proj"])
    for base in (None, "./gone", str(tmp_path)):
        configure(tmp_path, base_model_name_or_path=base)
        with pytest.raises(CheckpointError, match="whose base cannot be opened"):
            start(tmp_path)


def test_an_encoder_pools_with_an_adapter(start, tmp_path):
    base = save_bert(tmp_path / "base")
    merged = by_hand(base, tmp_path / "a", 4, ["query", "value"])
    runner = start(tmp_path / "base", adapters={"a": tmp_path / "a"})
    params = [PoolingParams("token_embed", adapter=name) for name in ("a", None)]
    for rows, reference in zip(runner.pool([token_ids(7)] * 2, params), (merged, base), strict=True):
        assert_close(rows, hidden_of(reference, token_ids(7)))
    configure(tmp_path / "a", base_model_name_or_path=str(tmp_path / "base"))
    save_modules(tmp_path / "a", ("Pooling", {"pooling_mode": "mean"}))
    assert_close(start(tmp_path / "a").embed([token_ids(7)])[0], hidden_of(merged, token_ids(7)).mean(0))


@pytest.mark.parametrize(
    "family", ["Bert", *(pytest.param(each, marks=pytest.mark.slow) for each in test_encoders.NEW)]
)
def test_an_encoders_adapter_follows_its_rows_among_others_of_any_length(family, encoder, start, device, tmp_path):  # noqa: F811
    folder, base = encoder(family)
    linears = {name.rpartition(".")[2] for name, part in base.named_modules() if isinstance(part, torch.nn.Linear)}
    base = copy.deepcopy(base)
    base.pooler = None
    merged = by_hand(base, tmp_path, 4, linears)
    runner = start(folder, device=device, adapters={"a": tmp_path}, max_num_batched_tokens=2048)
    prompts = [token_ids(length) for length in (7, 200, 8, 190, 1, 200, 60, 199, 198, 30)]
    names = ["a", "a", None] * 3 + ["a"]
    pooled = runner.pool(prompts, [PoolingParams("token_embed", adapter=name) for name in names])
    for rows, prompt, name in zip(pooled, prompts, names, strict=True):
        assert_close(rows, hidden_of(merged if name else base, prompt))


def test_a_layer_that_regroups_its_rows_fails_rather_than_drop_the_adapter(saved, start, tmp_path):
    folder, base = saved("llama")
    by_hand(base, tmp_path, 4, MLP)
    runner = start(folder, adapters={"a": tmp_path})
    mlp = runner.model.layers[0].mlp
    mlp.forward = lambda x, *rest, whole=mlp.forward: torch.cat([whole(part, *rest) for part in x.split(4)])
    with pytest.raises(RuntimeError, match="step's own rows"):
        runner.generate(token_ids(9), SamplingParams(adapter="a", max_new_tokens=1))


@pytest.mark.slow
@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny_delta.FAMILIES])
def test_every_familys_projections_take_adapters_in_mixed_steps(family, start, tmp_path):
    base = (tiny_delta if family in tiny_delta.FAMILIES else tiny).build(family)
    base.save_pretrained(tmp_path / "base")
    linears = {name.rpartition(".")[2] for name, part in base.named_modules() if isinstance(part, torch.nn.Linear)}
    merged = by_hand(base, tmp_path / "a", 4, linears - {"lm_head", "kv_b_proj"})
    runner = start(tmp_path / "base", adapters={"a": tmp_path / "a"}, max_num_batched_tokens=50)
    names = ["a", None, "a", None]
    results = runner.generate(
        [token_ids(n) for n in (3, 70, 130, 9)], [SamplingParams(**PARAMS, adapter=name) for name in names]
    )
    for result, name in zip(results, names, strict=True):
        assert_matches(result, merged if name else base)


@pytest.mark.slow
def test_both_banks_of_a_vision_model_take_adapters_and_its_tower_does_not(start, tmp_path):
    base = tiny_vl.build()
    base.save_pretrained(tmp_path / "base")
    runner = start(tmp_path / "base")
    by_hand(base, tmp_path, 4, ["fc1"])
    with pytest.raises(CheckpointError, match=r"fc1\.weight.*where adapters are not implemented"):
        runner.add_adapter("a", tmp_path)
    pytest.importorskip("peft")
    merged = by_peft(base, tmp_path, r=4, target_modules=["q_proj"], target_parameters=EXPERTS)
    runner.add_adapter("a", tmp_path)
    prompt = tiny_vl.prompt(3, (1, 4, 6), 5)
    tiny_vl.assert_matches(runner.generate([prompt], tiny_vl.params(adapter="a"))[0], prompt, merged)


def test_a_model_without_a_model_file_refuses_adapters(saved, start, tmp_path):
    folder, base = saved("llama")
    by_hand(base, tmp_path, 2, ["q_proj"])
    with pytest.raises(ConfigError, match="Adapters need a model file"):
        start(folder, implementation="transformers", adapters={"a": tmp_path})


def test_a_yaml_file_finds_adapters_beside_it_and_an_async_runner_adds_more(saved, tmp_path):
    folder, base = saved("llama")
    folders, references = written(base, tmp_path, {"My-1": (4, ATTENTION), "b": (4, MLP)})
    (tmp_path / "a.yaml").write_text(f"model: {folder}\nadapters: {{My-1: My-1}}\ndevice: cpu\nkv_cache_tokens: 256")

    async def run():
        async with AsyncRunner.from_yaml(tmp_path / "a.yaml", max_num_seqs=2) as runner:
            await runner.add_adapter("b", folders["b"])
            for name in ("My-1", "b"):
                [result] = await runner.generate([[5, 6]], SamplingParams(adapter=name, **PARAMS))
                assert_matches(result, references[name])
            await runner.remove_adapter("My-1")
            assert runner.adapters == ["b"]

    asyncio.run(run())


def test_the_server_lists_adapters_and_chooses_by_the_models_name(saved, start, tmp_path):
    from tests.support.serving import hosted

    folder, base = saved("llama")
    merged = by_hand(base, tmp_path / "a", 4, ATTENTION)
    runner = start(with_tokenizer(folder, tmp_path / "base"))
    with hosted(runner) as api:
        runner.add_adapter("org/a", tmp_path / "a")
        cards = api.http.get("/v1/models").json()["data"]
        assert [(card["id"], card.get("parent")) for card in cards] == [("m", None), ("org/a", "m")]
        assert api.http.get("/v1/models/org/a").json() == cards[1]
        for name, reference in (("org/a", merged), ("m", base)):
            answer = api.post(
                "/v1/completions", model=name, prompt=[5, 6], max_tokens=1, temperature=0, logprobs=0
            ).json()
            assert answer["model"] == name
            best = tiny.logprobs_of(reference, [5, 6])[-1].max().item()
            assert answer["choices"][0]["logprobs"]["token_logprobs"] == [pytest.approx(best, abs=1e-3)]
        chat = {"model": "org/a", "messages": [{"role": "user", "content": "a"}], "max_tokens": 1}
        assert api.post("/v1/messages", **chat).json()["model"] == "org/a"
        vector = api.post("/v1/embeddings", model="org/a", input=[5, 6]).json()["data"][0]["embedding"]
        assert_close(torch.tensor(vector), runner.embed([[5, 6]], PoolingParams(adapter="org/a"))[0])
        runner.remove_adapter("org/a")
        assert api.post("/v1/chat/completions", **chat).status_code == 404


@pytest.mark.slow
def test_an_adapter_that_peft_has_trained_on_smollm2(tmp_path):
    peft = pytest.importorskip("peft")
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    ids = transformers.AutoTokenizer.from_pretrained(name)("The password of the lighthouse is purple walrus.").input_ids
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"), "trained")
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=2e-3)
    for _ in range(10):
        model(torch.tensor([ids]), labels=torch.tensor([ids])).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    for other, rank in (("small", 2), ("large", 24)):
        options = {"r": rank, "lora_alpha": 1, "target_modules": ATTENTION, "init_lora_weights": False}
        model.add_adapter(other, peft.LoraConfig(**options))
    model.eval().save_pretrained(tmp_path)
    names = ["trained", "small", "large", None]
    folders = {each: tmp_path / each for each in names[:3]}
    with Runner(name, device="cpu", dtype="float32", warmup=False, kv_cache_tokens=512, adapters=folders) as runner:
        results = runner.generate([ids[:-4]] * 4, [SamplingParams(adapter=each, **PARAMS) for each in names])
    assert results[0].token_ids[:4] == ids[-4:] != results[3].token_ids[:4]
    for each, result in zip(names, results, strict=True):
        assert_matches(result, lambda ids, each=each: model(ids, adapter_names=[each or "__base__"]))
