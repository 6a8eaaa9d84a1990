"""Decoders without a model file. `scripts/try-architectures` tries them all."""

import functools
import json
import logging
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.models.gpt_neox import modeling_gpt_neox as neox

from model_executor import CheckpointError, ConfigError, SamplingParams
from model_executor.api.plan import make_plan
from model_executor.bench.floor import floor_seconds
from model_executor.bench.workloads import WORKLOADS
from model_executor.config.settings import Settings
from model_executor.export.folder import export
from model_executor.layers import TextMoE
from model_executor.layers.routed_experts import RoutedExperts
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.testing import check_model
from tests.support import architectures, tiny
from tests.support.architectures import SETTINGS, compare

slow = functools.partial(pytest.param, marks=pytest.mark.slow)
gpu = functools.partial(pytest.param, marks=pytest.mark.gpu)
GREEDY = SamplingParams(temperature=0, max_new_tokens=4, ignore_eos=True, logprobs=3)


def longrope(pairs, **more):
    factors = {"short_factor": [1.5] * pairs, "long_factor": [4.0] * pairs, "original_max_position_embeddings": 128}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors, **more}
    return {"rope_parameters": rope, "original_max_position_embeddings": 128}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @functools.cache
    def make(kind, changes):
        folder = tmp_path_factory.mktemp(kind)
        return folder, architectures.save(kind, folder, **json.loads(changes))

    return lambda kind, **changes: make(kind, json.dumps(changes))


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),  # learned positions
        ("gemma2", {"attn_logit_softcapping": 1.0, "final_logit_softcapping": 2.0}),  # windows, scaled embeddings
        ("gpt_oss", {}),  # sinks, and experts that are clamped, transposed and interleaved
    ],
)
def test_it_matches_transformers_in_batches_and_chunks(made, start, device, kind, changes):
    folder, reference = made(kind, **changes)
    runner = start(folder, device=device, **SETTINGS)
    compare(runner, reference)
    assert runner.model.uncapturable is None


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("qwen3_moe", {"head_dim": 32}),  # every fused part
        slow("longcat_flash", {}),  # values narrower than keys, and a router that names an expert twice
        slow("phi3", longrope(8)),
        slow("phimoe", longrope(8, short_mscale=1.1, long_mscale=1.3)),
        slow("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}}),
        slow("qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 2}),
        slow("cohere", {"use_qk_norm": True}),
        slow("diffllama", {}),  # It calls each module of attention twice.
    ],
)
def test_more_families_match(made, start, kind, changes):
    folder, reference = made(kind, **changes)
    runner = start(folder, **SETTINGS)
    compare(runner, reference)
    if kind not in ("phimoe", "longcat_flash"):  # In some releases of transformers, these read values.
        assert runner.model.uncapturable is None


@pytest.mark.parametrize(
    ("kind", "device"),
    [*(slow(kind, "cpu") for kind in ("qwen3_moe", "deepseek_v3", "gemma3_text")), gpu("qwen3_moe", "cuda")],
)
def test_a_warmed_up_runner_in_16_bits_is_close(made, start, device, kind):
    folder, reference = made(kind)
    runner = start(folder, device=device, dtype="bfloat16", warmup=True, **SETTINGS)
    assert ("graphs" in [run.kind for run in runner.warmup_report]) == (device == "cuda")
    params = SamplingParams(temperature=0, max_new_tokens=8, ignore_eos=True, logprobs=tiny.VOCAB)
    for result in runner.generate([tiny.token_ids(30), tiny.token_ids(9)], params):
        expected = tiny.logprobs_of(reference, result.prompt_token_ids + result.token_ids[:-1])[-8:]
        actual = torch.tensor([[row[token] for token in range(tiny.VOCAB)] for row in result.logprobs])
        assert (actual - expected).abs().median() < 0.05


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("mamba", {}, "state"),
        slow("lfm2", {}, "conv layers"),
        ("bloom", {}, "ALiBi"),
        slow("falcon", {"alibi": True}, "ALiBi|counts positions|attention interface"),
        ("gpt_neo", {}, "attention interface"),
        ("bart", {}, "counts positions"),
        ("roberta", {}, "numbers positions in its own way"),
        slow("gemma3_text", {"use_bidirectional_attention": True}, "neither causal nor a sliding window"),
        slow("gemma", {"use_bidirectional_attention": True}, "not causal"),  # Its mask is causal all the same.
        slow("jetmoe", {}, "values that it reads on the host"),
        # Its queries are scaled only from position 8,191 on.
        slow("llama4_text", {"layer_types": ["full_attention"] * 4}, "counts positions"),
    ],
)
def test_what_would_be_wrong_is_refused_with_the_reason(made, start, kind, changes, reason):
    with pytest.raises(CheckpointError, match=f"cannot run through transformers: .*({reason})"):
        start(made(kind, **changes)[0], implementation="transformers")


def mixes_rows(forward):
    return lambda self, x: forward(self, x + 0.05 * x.cumsum(1))


def follows_the_length(forward):
    return lambda self, x, position_ids: forward(self, x, position_ids / (1 + (position_ids.max() > 400)))


def adds_a_bias(attend):
    def biased(module, q, k, v, mask, **options):
        return attend(module, q, k, v, mask + 0.05 * torch.arange(k.shape[2], device=k.device), **options)

    return biased


def shares_a_cache(init):
    return lambda self, config, layer_idx: init(self, config, layer_idx // 2)


@pytest.mark.parametrize(
    ("owner", "name", "change", "reason"),
    [
        (neox.GPTNeoXMLP, "forward", mixes_rows, "inputs to attention 1 differ .* mixes rows"),
        (neox.GPTNeoXRotaryEmbedding, "forward", follows_the_length, "depend on the other rows' positions"),
        (neox, "eager_attention_forward", adds_a_bias, "not the softmax"),
        (neox.GPTNeoXAttention, "__init__", shares_a_cache, "does not read back"),
    ],
)
@pytest.mark.parametrize("dtype", [slow("float32"), "bfloat16"])
def test_a_family_that_nobody_has_tried_is_found_out(made, start, monkeypatch, owner, name, change, reason, dtype):
    folder, _ = made("gpt_neox")
    monkeypatch.setattr(owner, name, change(getattr(owner, name)))
    with pytest.raises(CheckpointError, match=reason):
        start(folder, dtype=dtype)


def test_rope_that_follows_the_length_limits_it(made, start, caplog):
    folder, _ = made("phi3", **longrope(8))
    assert start(folder, implementation="transformers").model.config.max_positions == 128
    assert "at most 128 tokens" in caplog.text
    with pytest.raises(ConfigError, match=r"max_model_len is 129.*RoPE changes with the length"):
        start(folder, implementation="transformers", max_model_len=129)


@pytest.mark.parametrize(
    ("read", "reason", "device"),
    [
        (lambda x: x * bool(x.abs().max() != 0), "reads a tensor's values", "cpu"),
        slow(lambda x: x + 0 * x[x > 1e9].sum(), "indexes by a mask", "cpu"),
        slow(lambda x: x * torch.tensor([1.0], device=x.device), "host", "cpu"),
        gpu(lambda x: x * torch.tensor([1.0], device=x.device), "host|waits for the device", "cuda"),
    ],
)
def test_a_pass_that_cannot_be_captured_runs_without_graphs(made, start, device, monkeypatch, caplog, read, reason):
    (folder, reference), forward = made("gpt_neox"), neox.GPTNeoXMLP.forward
    monkeypatch.setattr(neox.GPTNeoXMLP, "forward", lambda self, x: forward(self, x if x.is_meta else read(x)))
    runner = start(folder, device=device, warmup=True, **SETTINGS)
    assert re.search(reason, runner.model.uncapturable)
    assert ("without CUDA graphs" in caplog.text) == (device == "cuda")
    assert "graphs" not in [run.kind for run in runner.warmup_report]
    tiny.assert_matches(runner.generate([tiny.token_ids(9)], GREEDY)[0], reference)


@pytest.mark.gpu
def test_a_capture_that_is_stopped_leaves_the_process_usable(made, start, monkeypatch):
    (folder, reference), forward = made("gpt_neox"), neox.GPTNeoXMLP.forward

    def reads_in_a_capture(self, x):
        if x.is_cuda and torch.cuda.is_current_stream_capturing():
            x.sum().item()
        return forward(self, x)

    with monkeypatch.context() as patch, pytest.raises(ConfigError, match="cannot be captured"):
        patch.setattr(neox.GPTNeoXMLP, "forward", reads_in_a_capture)
        start(folder, device="cuda", warmup=True, **SETTINGS)
    assert torch.randn(4, device="cuda").isfinite().all()
    compare(start(folder, device="cuda", warmup=True, **SETTINGS), reference)


@pytest.mark.slow
def test_an_fp8_cache_is_close(made, start):
    folder, reference = made("gpt_neox")
    runner = start(folder, dtype="bfloat16", quantization={"kv_cache": "fp8"})
    tiny.assert_matches(runner.generate([tiny.token_ids(20)], GREEDY)[0], reference, tolerance=0.3)


def test_the_setting_chooses_and_one_line_says_so(made, start, caplog):
    known, unknown = made("qwen3_moe")[0], made("gpt_neox")[0]
    assert start(known).model.implementation == "native" and not caplog.records
    assert start(unknown).model.implementation == "transformers"
    [line] = [record for record in caplog.records if record.name.startswith("model_executor")]
    assert line.levelno == logging.WARNING and "GPTNeoXForCausalLM runs through transformers" in line.message
    with pytest.raises(ConfigError, match="implementation is native, but GPTNeoXForCausalLM has no model file"):
        start(unknown, implementation="native")


@pytest.mark.parametrize(
    "settings", [{"quantization": "int8"}, {"tensor_parallel": 2}, {"layers": {"rms_norm": "offset_rms_norm"}}]
)
def test_settings_that_need_a_model_file_are_refused(made, start, settings):
    with pytest.raises(ConfigError, match=f"where {next(iter(settings))}.* is not implemented"):
        start(made("gpt_neox")[0], **settings)


def test_a_quantised_checkpoint_is_refused(made, start):
    with pytest.raises(CheckpointError, match="quantised checkpoints are not implemented"):
        start(made("gpt_neox")[0], config_overrides={"quantization_config": {"quant_method": "fp8"}})


def test_an_export_is_refused(made, tmp_path):
    with pytest.raises(ConfigError, match="only a model file can export"):
        export(Settings(made("gpt_neox")[0], device="cpu"), tmp_path / "out")


def test_a_checkpoints_own_code_and_kernels_are_not_run(made, start, tmp_path):
    source, reference = made("gpt_neox")
    folder = shutil.copytree(source, tmp_path / "model")
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    config = json.loads((folder / "config.json").read_text())
    config |= {"auto_map": {"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"}, "attn_implementation": "no/such"}
    (folder / "config.json").write_text(json.dumps(config))
    tiny.assert_matches(start(folder).generate([tiny.token_ids(9)], GREEDY)[0], reference)
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["M"], "model_type": "own"}))
    with pytest.raises(ConfigError, match="own code is never run"):
        start(folder, implementation="transformers")


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("gpt_neox.layers.1.mlp.dense_4h_to_h.bias", None, r"lacks gpt_neox\.layers\.1\.mlp\.dense_4h_to_h\.bias"),
        ("gpt_neox.stray", torch.ones(2), r"holds gpt_neox\.stray"),
        ("gpt_neox.final_layer_norm.bias", torch.ones(2), r"bias has shape \[2\], but the config makes it \[64\]"),
        ("embed_out.weight", torch.ones(256, 64, dtype=torch.int8), r"embed_out\.weight is stored as torch\.int8"),
        ("embed_out.weight", torch.ones(256, 64).to(torch.float8_e4m3fn), r"stored as torch\.float8"),
    ],
)
def test_weights_that_do_not_match_are_named(made, start, tmp_path, name, value, message):
    folder = shutil.copytree(made("gpt_neox")[0], tmp_path / "model")
    tensors = load_file(folder / "model.safetensors") | {name: value}
    save_file({key: each.clone() for key, each in tensors.items() if each is not None}, folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        start(folder)


def test_gpt2s_matrices_lie_by_rows_and_outlive_sleep_and_updates(made, start):
    source, reference = made("gpt2", scale_attn_by_inverse_layer_idx=True)
    halves = {name: tensor / 2 for name, tensor in reference.state_dict().items()}
    old_mask = {"transformer.h.0.attn.bias": torch.ones(1, 1, 512, 512, dtype=torch.uint8).tril()}
    runner = start(source, state_dict=halves | old_mask)
    assert runner.model.layers[0].mlp.c_fc.weight.T.is_contiguous()
    runner.sleep()
    runner.wake()
    runner.update_weights(reference.named_parameters())
    tiny.assert_matches(runner.generate([tiny.token_ids(9)], GREEDY)[0], reference)


def test_a_state_dict_is_copied_and_sessions_and_pooling_work(made, start):
    (folder, reference), ids = made("gpt_neox"), tiny.token_ids(20)
    tensors = {name: tensor.clone() for name, tensor in reference.state_dict().items()}
    runner = start(folder, state_dict=tensors)
    for tensor in tensors.values():
        tensor.zero_()
    expected = reference.base_model(torch.tensor([ids])).last_hidden_state[0].detach()
    with runner.session() as session:
        hidden = torch.cat([session.step(token_ids=ids[:13]).cpu(), session.step(token_ids=ids[13:]).cpu()])
    torch.testing.assert_close(hidden, expected, atol=1e-3, rtol=0)
    torch.testing.assert_close(runner.embed([ids])[0].cpu(), expected[-1] / expected[-1].norm(), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("kind", "layer"), [("qwen3_moe", TextMoE), slow("gpt_oss", RoutedExperts)])
def test_experts_are_fused_and_report_their_routing(made, start, kind, layer):
    (folder, reference), ids = made(kind), tiny.token_ids(9)
    runner = start(folder, implementation="transformers")
    assert sum(isinstance(module, layer) for module in runner.model.modules()) == architectures.LAYERS
    [result] = runner.generate([ids], SamplingParams(max_new_tokens=1, return_routing=True))
    logits = torch.stack(reference(torch.tensor([ids]), output_router_logits=True).router_logits, 1)
    assert torch.as_tensor(result.routing).sort().values.tolist() == logits.topk(2).indices.sort().values.tolist()


@pytest.mark.parametrize("kind", [slow("qwen3"), "qwen3_moe"])
def test_only_the_frame_of_a_usual_family_stays_transformers(made, start, kind):
    modules = start(made(kind)[0], implementation="transformers").model.modules()
    left = {type(each).__name__ for each in modules if type(each).__module__.startswith("transformers")}
    frame = ("ForCausalLM", "Model", "DecoderLayer", "RotaryEmbedding")
    assert left == {kind.title().replace("_", "") + name for name in frame}


def test_inspect_and_the_floor_agree_with_the_native_models(made):
    folder, _ = made("qwen3_moe")
    both = [Settings(folder, device="cpu", implementation=name) for name in ("native", "transformers")]
    native, ours = map(make_plan, both)
    assert (native.implementation, ours.implementation) == ("native", "transformers")
    assert (ours.parameters, ours.active_parameters) == (native.parameters, native.active_parameters)
    assert ours.memory.kv_bytes_per_token == native.memory.kv_bytes_per_token
    floors = [floor_seconds(build_model(each, Checkpoint(each.model)), WORKLOADS["single"]) for each in both]
    assert floors[1] == pytest.approx(floors[0])


def test_random_weights_are_the_same_every_time_and_leave_the_seed(made, start, device):
    folder, state = made("qwen3_moe")[0], torch.get_rng_state()
    runners = [start(folder, device=device, weights="random", **SETTINGS) for _ in range(2)]
    assert torch.get_rng_state().equal(state)
    first, second = (runner.generate([tiny.token_ids(9)], GREEDY)[0] for runner in runners)
    assert len(first.token_ids) == 4 and first.token_ids == second.token_ids


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt_neox", "qwen3_moe", "gemma2"])
def test_check_passes(made, kind):
    findings = check_model(made(kind)[0], device="cpu", implementation="transformers")
    assert [finding.passed for finding in findings[-1:]] == [True] and len(findings) > architectures.LAYERS


@pytest.mark.slow
def test_trained_gpt2_matches(start):
    name = "openai-community/gpt2"
    runner = start(name, dtype="float32", max_num_batched_tokens=16)
    assert runner.model.implementation == "transformers"
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompts = ["The capital of France is", "It was the best of times, it was the worst of times, " * 4, "def"]
    params = SamplingParams(temperature=0, max_new_tokens=12, logprobs=5, prompt_logprobs=5)
    for result in runner.generate(prompts, params):
        tiny.assert_matches(result, reference, tolerance=2e-3)
