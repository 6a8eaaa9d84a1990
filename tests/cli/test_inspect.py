"""`inspect` against published tensor lists, and against what a runner really holds."""

import json
import math
from types import SimpleNamespace

import psutil
import pytest
import torch

from model_executor.cli import main
from model_executor.layers.experts import Experts
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.worker import memory
from tests.support.published import PUBLISHED, published_shapes
from tests.support.tiny_pooling import save_bert
from tests.support.tiny_text import copy_of

QUANTIZED = {"Qwen3-30B-A3B-FP8", "Qwen3-8B-AWQ"}  # in test_quantization_checkpoints.py
SUPPORTED = sorted({path.parent.name for path in PUBLISHED.glob("*/config.json")} - QUANTIZED)


@pytest.fixture
def inspect(capsys, monkeypatch):
    def run(folder, *flags, free=None):
        with monkeypatch.context() as patch:
            patch.setattr(Checkpoint, "tensors", lambda _: pytest.fail("It asked for the weights."))
            if free is not None:
                patch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=free))
            assert main(["inspect", str(folder), "--json", "--device", "cpu", *flags]) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", SUPPORTED)
def test_parameters_equal_the_published_tensors(name, inspect):
    shapes = published_shapes(name.replace("-Paddle", "-PT"))
    if json.loads((PUBLISHED / name / "config.json").read_text()).get("tie_word_embeddings"):
        shapes.pop("lm_head.weight", None)
    plan = inspect(PUBLISHED / name)
    assert plan["parameters"] == sum(math.prod(shape) for key, shape in shapes.items() if ".mtp_" not in key)
    assert (plan["layout"], plan["layout_from"]) == ("flat" if "4.5-VL-" in name else "transformers", "config")


def test_what_cannot_run_is_refused_by_name(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}))
    assert main(["inspect", str(tmp_path)]) == 2
    assert "MambaForCausalLM cannot run through transformers" in capsys.readouterr().err


def test_active_parameters(inspect):
    def active(name):
        return inspect(PUBLISHED / name)["active_parameters"]

    assert active("Qwen2-0.5B") == 494_032_768
    assert active("Qwen3-30B-A3B") == 30_532_122_624 - 48 * (128 - 8) * 3 * 2048 * 768
    # A text token passes through the same 21B model in both.
    assert active("ERNIE-4.5-VL-28B-A3B-PT") == active("ERNIE-4.5-21B-A3B-PT")


def test_the_layout_comes_from_tensor_names_where_there_are_any(inspect, saved, tmp_path):
    assert inspect(saved("ernie-moe")[0])["layout_from"] == "tensor names"
    copy_of(PUBLISHED / "ERNIE-4.5-21B-A3B-PT", tmp_path)
    for suffix, layout in (("Paddle", "paddle"), ("PT", "transformers")):
        index = dict.fromkeys(published_shapes(f"ERNIE-4.5-21B-A3B-{suffix}"), "absent.safetensors")
        (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))
        assert inspect(tmp_path)["layout"] == layout


@pytest.mark.parametrize("family", ["llama-biases", "ernie-moe"])
def test_the_plan_is_what_a_runner_holds(family, inspect, saved, start):
    folder, reference = saved(family)
    plan = inspect(folder, "--dtype", "bf16", "--max-num-seqs", "3", "--max-model-len", "100")
    engine = start(folder, dtype="bf16", max_num_seqs=3, max_model_len=100, kv_cache_tokens="auto")._parts.engine
    assert plan["parameters"] == reference.num_parameters() and plan["fits"]
    assert plan["memory"]["weight_bytes"] == sum(weight.nbytes for weight in engine.worker.model.parameters())
    assert plan["memory"]["kv_bytes_per_token"] == 3 * 2 * 2 * 16 * 2  # layers, keys and values, heads, width, bytes
    assert plan["memory"]["kv_cache_tokens"] == engine.cache.total * 16 == 3 * 112


def test_whether_it_fits(inspect):
    folder, weights, token = PUBLISHED / "Qwen2-0.5B", 988_065_536, 24 * 2 * 2 * 64 * 2
    assert "The weights take 0.9 GiB" in inspect(folder, free=weights - 1)["problem"]
    assert "No memory is left" in inspect(folder, free=weights + token)["problem"]
    roomy = weights + 6400 * token
    assert inspect(folder, free=roomy)["memory"]["kv_cache_tokens"] == 6400 * memory.CPU_SHARE
    assert inspect(folder, "--kv-cache-tokens", "6400", free=roomy)["fits"]
    assert not inspect(folder, "--kv-cache-tokens", "6401", free=roomy)["fits"]


def test_the_table(capsys):
    assert main(["inspect", str(PUBLISHED / "ERNIE-4.5-300B-A47B-PT"), "--device", "cpu"]) == 0
    out = capsys.readouterr().out
    assert "299,484,163,264" in out and "557.9 GiB in bfloat16" in out and "216.0 KiB" in out
    assert main(["inspect", str(PUBLISHED / "ERNIE-4.5-300B-A47B-PT"), "--gpu-size", "24GB"]) == 0
    assert "No quantization would make it fit" in capsys.readouterr().out


def test_the_cache_leaves_room_for_the_graph_of_a_full_step(inspect):
    """Qwen2-0.5B's step of 16,384 rows has no graph."""
    graphed, plain = (
        inspect(PUBLISHED / "Qwen2-0.5B", "--gpu-size", "8GB", "--max-num-batched-tokens", rows)["memory"]
        for rows in ("8192", "16384")
    )
    lost = (plain["kv_cache_tokens"] - graphed["kv_cache_tokens"]) * plain["kv_bytes_per_token"]
    lost += plain["working_bytes"] - graphed["working_bytes"]
    assert 150 << 20 < lost < 400 << 20  # On an H100 that step takes about 200 MiB.


def test_an_encoder_has_no_kv_cache(inspect, tmp_path, capsys):
    save_bert(tmp_path)
    assert inspect(tmp_path)["memory"]["kv_cache_tokens"] == 0
    assert main(["inspect", str(tmp_path), "--device", "cpu"]) == 0 and "KV cache" not in capsys.readouterr().out


@pytest.mark.gpu
def test_the_estimate_is_near_what_warm_up_measures(inspect, start):
    folder = PUBLISHED / "Qwen2-0.5B"
    plan = inspect(folder, "--device", "cuda")["memory"]
    torch.cuda.empty_cache()
    runner = start(folder, device="cuda", weights="random", max_num_seqs=256, kv_cache_tokens="auto")
    assert 0.5 < plan["working_bytes"] / runner._parts.warmup.working_bytes < 2
    assert plan["kv_cache_tokens"] == pytest.approx(runner._parts.engine.cache.total * 16, rel=0.05)


def test_further_ranks_take_the_first_ones_formats_without_listing_their_experts(inspect, monkeypatch):
    """Listing them took most of a minute for DeepSeek-V3 on eight ranks."""
    listed, named_slots = set(), Experts.named_slots
    monkeypatch.setattr(Experts, "named_slots", lambda self, *names: listed.add(self) or named_slots(self, *names))
    overrides = "{num_hidden_layers: 1}"
    plan = inspect(PUBLISHED / "Qwen3-30B-A3B-FP8", "--tensor-parallel", "2", "--config-overrides", overrides)
    assert len(listed) == 1
    assert plan["ranks"][0] == plan["ranks"][1]
    assert plan["quantization"] == {"linear": "fp8", "text_experts": "fp8"}
