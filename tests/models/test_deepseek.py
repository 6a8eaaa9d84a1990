"""DeepSeek-V3 and GLM-4.7-Flash against transformers. test_families.py has what they share with other families."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from model_executor import CheckpointError, SamplingParams
from model_executor.cache.layout import CacheLayout
from model_executor.cli import main
from model_executor.config.settings import load_settings
from model_executor.kernels import latent
from model_executor.kernels.latent import latent_attention
from model_executor.kernels.latent.store import store_latents
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.weights.packed_weight import PackedWeight
from model_executor.worker import shared_prefix
from tests.loaders.test_quantization_checkpoints import CONFIGS, as_fp8
from tests.support.adapters import assert_batch_matches, by_hand
from tests.support.caches import audit, with_graphs
from tests.support.exporting import answer, export, exported
from tests.support.serving import ROOT
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_text import copy_of

slow = pytest.mark.slow


def generate(runner, reference, prompts, tolerance=1e-3, **options):
    params = SamplingParams(**{"seed": 1, "max_new_tokens": 6, "ignore_eos": True, "logprobs": 5} | options)
    results = runner.generate(prompts, params)
    for result in results:
        assert_matches(result, reference, tolerance)
    return results


def test_in_graphs_and_without_cold_and_from_the_prefix_cache(saved, start, device):
    """The long prompt's steps are too large for a graph, so a GPU expands its keys and values."""
    folder, reference = saved("deepseek-v3", max_position_embeddings=4096)
    runner = start(folder, device=device, max_num_batched_tokens=2100, max_num_seqs=4, warmup=True)
    with_graphs(runner)
    prompt = token_ids(2200 if device == "cuda" else 100)
    generate(runner, reference, [token_ids(1), token_ids(17), prompt])
    [again] = generate(runner, reference, [prompt[:70] + token_ids(9)])
    assert again.cached_tokens == 64


@slow
def test_drafts(saved, start, device):
    folder, reference = saved("deepseek-v3")
    runner = start(folder, device=device, speculation={"method": "ngram", "tokens": 2})
    [result] = generate(runner, reference, [list(range(3, 256)) * 2], temperature=0, max_new_tokens=12)
    assert result.drafted_tokens > 0


def test_preemption(saved, start):
    folder, reference = saved("glm4-moe-lite")
    runner = start(folder, kv_cache_tokens=96, max_num_batched_tokens=32)
    generate(runner, reference, [token_ids(25, seed) for seed in range(3)], max_new_tokens=20)
    scheduler = runner._parts.engine.scheduler
    assert scheduler.preemptions > 0
    audit(scheduler)


@slow
@pytest.mark.parametrize("graphs", [False, True])
def test_the_kernels_in_the_interpreter(graphs, saved, start, monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    for kernel in (latent_attention, store_latents):
        monkeypatch.setattr(kernel, "reference", kernel.triton)
    folder, reference = saved("deepseek-v3", num_hidden_layers=2, rope_interleave=graphs)
    runner = start(folder, max_num_batched_tokens=30, max_num_seqs=2)
    if graphs:
        with_graphs(runner)
    generate(runner, reference, [token_ids(1), token_ids(58)], max_new_tokens=3)


@slow
def test_prompts_that_share_a_prefix_expand_it_once(saved, start, device, monkeypatch):
    if device == "cpu" and torch.cuda.is_available():
        pytest.skip("the interpreter is off where there is a GPU")
    plans, attend = [], latent.attend_expanded
    monkeypatch.setattr(latent_attention, "reference", latent_attention.triton)
    monkeypatch.setattr(latent, "attend_expanded", lambda *given: plans.append(given[4]) or attend(*given))
    monkeypatch.setattr(shared_prefix, "MIN_LENGTH", 64)
    monkeypatch.setattr(shared_prefix, "_MIN_SAVING", 0)
    folder, reference = saved("deepseek-v3", num_hidden_layers=1, max_position_embeddings=1400)
    runner, stem = start(folder, device=device, warmup=False), token_ids(70)
    with runner._parts.engine.worker.without_graphs():
        generate(runner, reference, [stem], max_new_tokens=1)
        prompts = [token_ids(9, 7), *(stem + token_ids(30 + seed, seed) for seed in range(4))]
        generate(runner, reference, prompts, max_new_tokens=1)
    assert (len(plans[-1].pages), len(plans[-1].sources)) == (1 + 4 * 7, 1 + 4 + 4 * 3)


@slow
def test_an_fp8_cache(saved, start, device):
    folder, reference = saved("glm4-moe-lite", num_hidden_layers=1)
    runner = start(folder, device=device, quantization={"kv_cache": "fp8"})
    assert runner._parts.engine.worker.layout.bytes_per_token == 48
    generate(runner, reference, [token_ids(40)], tolerance=0.1)


def test_replaced_norms_run(saved, start):
    folder, reference = saved("deepseek-v3")
    plugin = str(ROOT / "examples" / "float32_norm" / "float32_norm_plugin.py")
    runner = start(folder, plugins=[plugin], layers={"rms_norm": "float32_norm"})
    calls = []
    runner.model.layers[0].self_attn.kv_a_layernorm.register_forward_hook(lambda *_: calls.append(1))
    generate(runner, reference, [token_ids(20)])
    assert calls


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=slow)])
def test_deepseeks_block_fp8_with_its_draft_head(ranks, saved, start, tmp_path):
    """`kv_a_proj_with_mqa` ends in half a block, and a rank's heads begin within one of `kv_b_proj` and `q_b_proj`."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 2}
    latents = {"q_lora_rank": 160, "kv_lora_rank": 184, "v_head_dim": 64, "n_routed_experts": 8}
    folder = saved("deepseek-v3", **sizes, **latents)[0]
    generator = torch.Generator().manual_seed(0)
    plain = load_file(folder / "model.safetensors")
    stored = dict(plain)
    for key in [key for key in plain if "_proj" in key]:
        tensors, plain[key] = as_fp8(key.removesuffix(".weight"), plain[key].shape, generator)
        stored |= tensors
    head = {key.replace("layers.1.", "layers.2."): value.clone() for key, value in stored.items() if "layers.1." in key}
    save_file(plain, copy_of(folder, tmp_path / "plain") / "model.safetensors")
    packed = copy_of(folder, tmp_path / "packed", quantization_config=CONFIGS["fp8"])
    save_file(stored | head, packed / "model.safetensors")

    runner = start(packed, tensor_parallel=ranks)
    attention = runner.model.layers[1].self_attn
    assert all(isinstance(part.weight, PackedWeight) for part in (attention.latent_proj, attention.q_b_proj))
    generate(runner, AutoModelForCausalLM.from_pretrained(tmp_path / "plain"), [token_ids(30)])
    if ranks == 1:
        assert answer(start(exported(packed, tmp_path / "out"))) == answer(runner)


@slow
def test_adapters_may_change_all_projections_but_kv_b_proj(saved, start, tmp_path):
    folder, base = saved("deepseek-v3")
    merged = by_hand(base, tmp_path / "most", 4, ["q_a_proj", "kv_a_proj_with_mqa", "q_b_proj", "o_proj"])
    by_hand(base, tmp_path / "other", 4, ["kv_b_proj"])
    runner = start(folder, adapters={"most": tmp_path / "most"})
    with pytest.raises(CheckpointError, match="kv_b_proj"):
        runner.add_adapter("other", tmp_path / "other")
    assert_batch_matches(runner, {None: base, "most": merged})


@slow
def test_the_benchmarks_accuracy_check(saved, capsys):
    flags = "--device", "cpu", "--dtype", "bfloat16", "--workload", "decode8", "--max-num-seqs", "8", "--json"
    assert main(["bench", str(saved("glm4-moe-lite")[0]), *flags]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["accuracy"]["passed"]


def test_the_cache_holds_only_the_latents():
    settings = load_settings(ROOT / "configs" / "shapes" / "glm-4.7-flash.yaml", {})
    model = build_model(settings, Checkpoint(settings.model))
    assert CacheLayout(model, torch.bfloat16).bytes_per_token == 47 * 576 * 2


def test_a_static_export_is_refused(saved, tmp_path, capsys):
    assert export(saved("deepseek-v3")[0], tmp_path / "out", "--static") != 0
    assert "DeepseekV3's do not" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek-v3", {"scoring_func": "softmax"}),
        ("deepseek-v3", {"topk_method": "greedy"}),
        ("deepseek-v3", {"moe_layer_freq": 2}),
        ("deepseek-v3", {"num_key_value_heads": 2}),
        ("deepseek-v3", {"kv_lora_rank": 0}),
        ("glm4-moe-lite", {"mlp_layer_types": ["dense"]}),
    ],
    ids=json.dumps,
)
def test_configs_that_are_refused(family, changes, saved, start, tmp_path):
    with pytest.raises(CheckpointError, match=next(iter(changes))):
        start(copy_of(saved(family)[0], tmp_path, **changes))
