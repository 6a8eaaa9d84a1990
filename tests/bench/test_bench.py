"""The benchmark's bookkeeping. Times are never asserted."""

import json
import runpy
import shutil
import time
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from model_executor.api.client import Client
from model_executor.bench import accuracy, floor
from model_executor.bench.moe_layer import Case
from model_executor.bench.scheduling import time_scheduling
from model_executor.bench.workloads import WORKLOADS
from model_executor.cli import main
from model_executor.cli.bench import _duration
from model_executor.config.settings import load_settings
from model_executor.core.errors import ConfigError
from model_executor.core.prompt import Prompt
from model_executor.engine.scheduler import Scheduler
from model_executor.kernels import tiles
from model_executor.kernels.backend import Card, card_of
from model_executor.kernels.linear import linear
from model_executor.kernels.packed import Packed
from model_executor.kernels.rope import rotate
from model_executor.layers import ImageMoE, MultimodalMoE, TextMoE
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.load import randomize_weights
from model_executor.worker.worker import Worker

ROOT = Path(__file__).parents[2]


def floor_of(shape, workload):
    settings = load_settings(ROOT / "configs" / "shapes" / f"{shape}.yaml", {})
    return floor.floor_seconds(build_model(settings, Checkpoint(settings.model)), WORKLOADS[workload])


def bench(folder, capsys, *flags):
    code = main(["bench", str(folder), "--json", "--dtype", "bfloat16", "--kv-cache-tokens", "4096", *flags])
    return code, json.loads(capsys.readouterr().out)


def test_the_update_workload(saved, capsys, device):
    code, report = bench(saved("qwen3")[0], capsys, "--device", device, "--workload", "update", "--no-warmup")
    [row] = report["results"]
    assert code == 0 and min(row["seconds"], row["sleep_seconds"], row["wake_seconds"]) > 0
    assert (row["asleep_bytes"] is None) == (device == "cpu")


def test_report(saved, capsys, device):
    flags = "--device", device, "--workload", "decode8,session1", "--baseline", "--max-num-seqs", "8"
    code, report = bench(saved("ernie-moe")[0], capsys, *flags)
    decode, session = report["results"]
    assert code == 0 and report["versions"]["torch"] and report["card"]
    assert decode["accuracy"].keys() == {"prefill", "decode", "passed"} and decode["accuracy"]["passed"]
    assert decode["seconds"] == sorted(decode["runs"])[1]
    assert min(decode["transformers"], session["seconds"], session["transformers"]) > 0


@pytest.mark.slow
def test_random_weights_through_transformers(saved, capsys):
    flags = "--device", "cpu", "--workload", "decode8", "--max-num-seqs", "8", "--weights", "random"
    code, report = bench(saved("qwen3-moe")[0], capsys, *flags, "--implementation", "transformers")
    [decode] = report["results"]
    assert code == 0 and decode["accuracy"]["passed"] and decode["seconds"] > 0


@pytest.mark.slow
def test_the_phases_of_a_start_fit_in_it(saved, capsys):
    folder, began = saved("qwen2")[0], time.time()
    _, report = bench(folder, capsys, "--device", "cpu", "--workload", "startup")
    first, second = report["results"]
    assert first["seconds"] + second["seconds"] < time.time() - began  # Each start has a clock of its own.
    for row in report["results"]:
        assert {"interpreter and imports", "config", "build", "weights", "warm-up: sampler"} < row["phases"].keys()
        assert row["phases"]["the rest"] >= 0  # It is what the others leave, so none of them is counted twice.


def test_the_scheduling_workload_does_the_work_that_it_names(monkeypatch):
    ended, remove = [], Scheduler.remove
    monkeypatch.setattr(Scheduler, "remove", lambda *given, **how: ended.append(given[1]) or remove(*given, **how))
    seen = {}
    for row in time_scheduling(requests=3, tokens=64):
        outcomes = {(each.finish_reason, each.generated, each.cached_tokens or 0) for each in ended}
        seen[row["workload"].removeprefix("scheduling, ")] = len(set(ended)), outcomes
        ended.clear()
    assert seen["300 requests"] == (300, {("length", 2, 0)})
    assert seen["300 aborted"] == (300, {("abort", 0, 0)})
    assert seen["6,400 tokens"] == (3, {("length", 2, 0)})
    assert seen["6,400 cached"] == (6, {("length", 2, 0), ("length", 2, 6384)})


def test_a_fault_in_decoding_alone_fails_the_accuracy_check(saved, capsys, monkeypatch):
    def backwards_when_decoding(qkv, heads, rotation, *rest, correct=rotate.reference):
        correct(qkv, heads, rotation._replace(cos=-rotation.cos) if len(qkv) == 1 else rotation, *rest)

    monkeypatch.setattr(rotate, "reference", backwards_when_decoding)
    code, report = bench(saved("qwen3")[0], capsys, "--device", "cpu", "--workload", "decode1")
    verdict = report["results"][0]["accuracy"]
    assert code == 1 and not verdict["passed"] and verdict["prefill"] <= 1.5 < verdict["decode"]


@torch.no_grad()
def test_a_reference_with_eager_attention_takes_a_long_text_in_pieces(saved, monkeypatch):
    _, reference = saved("gpt-oss")
    ids, fed = list(range(3, 73)), []
    whole = reference(torch.tensor([ids])).logits[0, 60:]
    monkeypatch.setattr(accuracy, "_WHOLE_TOKENS", 64)
    monkeypatch.setattr(accuracy, "_PIECE_TOKENS", 16)
    with reference.get_input_embeddings().register_forward_pre_hook(lambda _, given: fed.append(given[0].shape[1])):
        pieces = accuracy._logits_from(reference, Prompt(token_ids=ids), 60)
    assert fed == [16, 16, 16, 12, 10]
    torch.testing.assert_close(pieces, whole, atol=1e-4, rtol=0)


@pytest.fixture
def steps(monkeypatch):
    """For each step that runs, the positions of each of its sequences."""
    seen, forward = [], Worker.forward

    def recording(worker, chunks, *rest, **options):
        seen.append([range(chunk.start, chunk.end) for chunk in chunks])
        return forward(worker, chunks, *rest, **options)

    monkeypatch.setattr(Worker, "forward", recording)
    return seen


def test_clients_wait_for_their_answers(saved, capsys, monkeypatch, steps):
    small = replace(WORKLOADS["clients16"], requests=8, prompt_tokens=(5, 30), new_tokens=(2, 9), clients=3, repeats=1)
    monkeypatch.setitem(WORKLOADS, "clients16", small)
    code, _ = bench(saved("qwen3")[0], capsys, "--device", "cpu", "--workload", "clients16", "--no-warmup")
    assert code == 0 and max(map(len, steps)) == 3
    assert any(min(map(len, step)) == 1 < max(map(len, step)) for step in steps)


def test_a_shared_prefix_is_checked_as_it_is_timed(saved, capsys, monkeypatch, steps):
    small = replace(WORKLOADS["agents"], requests=4, prompt_tokens=(9, 9), new_tokens=(8, 8), shared_tokens=64)
    monkeypatch.setitem(WORKLOADS, "agents", small)
    code, report = bench(saved("qwen3")[0], capsys, "--device", "cpu", "--workload", "agents", "--no-warmup")
    assert code == 0 and report["results"][0]["accuracy"].keys() == {"prefill", "decode", "passed"}
    # The check, the untimed run and three timed ones each have a prefix of their own, and compute it once.
    assert sum(0 in positions for step in steps for positions in step) == 5


@pytest.mark.slow
def test_http_times_the_work_of_its_offline_twin(saved, capsys, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "batch32", replace(WORKLOADS["batch32"], requests=2, new_tokens=(4, 4), repeats=1))
    feeds, submit = [], Client.submit
    monkeypatch.setattr(Client, "submit", lambda client, given: feeds.extend(given) or submit(client, given))
    folder = saved("qwen3", vocab_size=1024, max_position_embeddings=1024)[0]
    code, report = bench(folder, capsys, "--device", "cpu", "--workload", "batch32-http,batch32-tools", "--no-warmup")
    _, *served = report["results"]
    assert code == 0 and [row["workload"] for row in served] == ["batch32-http", "batch32-tools"]
    assert all(row["ratio"] == row["seconds"] / row["offline"] for row in served)
    timed = feeds[-16:]
    assert {(feed.prompt_length, feed.generated) for feed in timed} == {(512, 4)}
    assert len({tuple(feed.prompt_token_ids) for feed in timed}) == 16
    assert [feed.text for feed in timed[8:12]] == [None] * 4
    assert [list(feed.text.reader.form.tools) for feed in timed[12:]] == [["search", "read"]] * 4


@pytest.fixture
def awq_shape(saved, tmp_path):
    shutil.copy(saved("qwen3")[0] / "config.json", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config["quantization_config"] = {"quant_method": "awq", "bits": 4, "group_size": 32}
    (tmp_path / "config.json").write_text(json.dumps(config))
    return tmp_path


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["int8", "fp8", "int4"])
def test_quantised_weights_are_checked_against_their_own_values(saved, capsys, device, scheme):
    flags = "--device", device, "--workload", "decode8", "--quantization", scheme, "--no-warmup"
    code, report = bench(saved("ernie-moe")[0], capsys, *flags)
    verdict = report["results"][0]["accuracy"]
    if scheme == "fp8" and card_of(torch.device(device)).fp8:  # Its prefill rounds the inputs too, which must show.
        assert code == 1 and verdict["prefill"] > 1.5
    else:
        assert code == 0 and verdict["prefill"] > 0.3


def test_float16_is_held_to_transformers_float16(saved, capsys):
    """Against bfloat16, which errs eight times as much, a large fault would pass."""
    flags = "--device", "cpu", "--workload", "decode1", "--dtype", "float16", "--no-warmup"
    code, report = bench(saved("qwen3")[0], capsys, *flags)
    assert code == 0 and report["results"][0]["accuracy"]["decode"] > 0.5


def test_a_fault_in_a_packed_product_fails_the_accuracy_check(awq_shape, capsys, monkeypatch):
    def too_large(x, weight, *rest, correct=linear.reference, **options):
        return correct(x * 1.05 if isinstance(weight, Packed) else x, weight, *rest, **options)

    flags = "--device", "cpu", "--workload", "decode1", "--weights", "random", "--no-warmup"
    assert bench(awq_shape, capsys, *flags)[0] == 0
    monkeypatch.setattr(linear, "reference", too_large)
    assert bench(awq_shape, capsys, *flags)[0] == 1


@torch.no_grad()
def test_a_fault_in_one_bank_fails_the_layers_accuracy_check(device):
    torch.manual_seed(0)
    layers = [MultimodalMoE(TextMoE(128, 64, 8, 2), ImageMoE(128, 32, 8, 2)).bfloat16() for _ in range(2)]
    randomize_weights(torch.nn.ModuleList(layers), torch.device(device))
    is_image = torch.rand(600, device=device) < 0.75
    case = Case(layers, torch.randn(600, 128, dtype=torch.bfloat16, device=device), is_image)
    case.run()
    sound = case.check()
    assert sound["passed"] and min(sound["text"], sound["image"]) > 0.3
    case.outputs[1][is_image] *= 1.03
    faulty = case.check()
    assert not faulty["passed"] and faulty["text"] <= 1.5 < faulty["image"]
    assert layers[0].text.experts.down.dtype == torch.bfloat16


@pytest.fixture
def tile_from(tmp_path, monkeypatch):
    def read(text):
        (tmp_path / "tiles.json").write_text(text)
        monkeypatch.setattr(tiles, "user_table", lambda: tmp_path / "tiles.json")
        return tiles.attention_tile.__wrapped__(Card("card", 4, 1 << 17, False), 2, 5, 128, decode=True)

    return read


def test_a_users_tile_comes_before_the_rule(tile_from):
    table = {"note": "by hand", "card": {"decode 5x128": {"1": [16, 32, 128, 2, 5, False, False]}}}
    assert tile_from(json.dumps(table)) == tiles.Tile(16, 32, 128, 2, 5)


@pytest.mark.parametrize("text", ["{", "[]", '{"card": 1}', '{"card": {"decode 5x128": {"1": [16]}}}'])
def test_a_damaged_tile_table_is_named(text, tile_from):
    with pytest.raises(ConfigError, match=r"tiles\.json cannot be read"):
        tile_from(text)


@pytest.mark.parametrize(
    ("shape", "workload", "worked_out"),
    [
        ("ernie-4.5-21b-a3b", "single", 1.15),
        ("ernie-4.5-21b-a3b", "batch32", 3.80),
        ("ernie-4.5-21b-a3b", "mixed256", 18.2),
        ("ernie-4.5-21b-a3b", "prefill", 0.585),
        ("ernie-4.5-21b-a3b", "long", 0.84),
        ("qwen3-30b-a3b", "batch32", 4.81),
        ("qwen2-0.5b", "single", 0.169),
    ],
)
def test_floors_equal_those_worked_out_separately(shape, workload, worked_out):
    assert floor_of(shape, workload) == pytest.approx(worked_out, rel=0.015)


@pytest.mark.parametrize(
    ("shape", "workload", "estimate"),
    [
        ("ernie-4.5-21b-a3b", "agents", 2.05),
        ("ernie-4.5-21b-a3b", "clients16", 4.2),
        ("gemma-4-26b-a4b", "single", 1.33),
        ("qwen3-8b-awq", "single", 0.84),
        ("qwen3-8b-awq", "prefill", 1.31),
        ("qwen3-0.6b", "first-token", 0.016),
        ("glm-4.7-flash", "single", 1.24),
        ("glm-4.7-flash", "long", 1.35),  # 0.29 for the products, 0.68 for the scores and 0.38 to decode
    ],
)
def test_floors_are_near_rough_estimates(shape, workload, estimate):
    assert floor_of(shape, workload) == pytest.approx(estimate, rel=0.05)


def test_the_chart_shows_the_table():
    script = runpy.run_path(ROOT / "scripts" / "draw_speed.py")
    table = "| shape | workload | ours, s | vLLM 9, s |\n|---|\n"
    table += "| a | `x` | **2** | 3 |\n| | y | 4 | 2 |\n| b | z | 1 | - |\n"
    assert script["read_table"](table) == ("vLLM 9", {"a x": 1.5, "a y": 0.5})
    drawn = script["draw"](*script["read_table"]((ROOT / "docs" / "performance.md").read_text()))
    assert drawn == (ROOT / "docs" / "speed.svg").read_text(), "Run scripts/draw_speed.py."


def test_times_from_a_millisecond_have_four_digits():
    assert [*map(_duration, (1.1034e-3, 0.05, 0.83412, 1.2344))] == ["1.103 ms", "50.00 ms", "0.8341 s", "1.234 s"]


@pytest.mark.slow
def test_adapters_are_timed_against_the_base(saved, capsys, monkeypatch):
    monkeypatch.setitem(WORKLOADS, "batch32", replace(WORKLOADS["decode8"], new_tokens=(2, 2), repeats=1))
    code, report = bench(saved("llama")[0], capsys, "--device", "cpu", "--workload", "batch32-lora", "--no-warmup")
    base, adapted = report["results"]
    assert code == 0 and adapted["workload"] == "batch32-lora"
    assert adapted["ratio"] == adapted["seconds"] / base["seconds"]
