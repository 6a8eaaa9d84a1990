"""Each rank's share of a model, without processes: what it holds, what it reads, and what is refused."""

import json
import threading
from array import array

import pytest
import torch

from model_executor import ConfigError, Runner, register_model
from model_executor.api.plan import make_plan
from model_executor.cli import main
from model_executor.config.settings import Settings
from model_executor.core.request import CachedSequence, Chunk
from model_executor.kernels.experts import fused_experts
from model_executor.layers import Attention, DecoderLayer, GatedMLP, ImageMoE, MultimodalMoE, TextMoE, moe_call
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.fill import fill_model
from model_executor.loaders.load import randomize_weights
from model_executor.loaders.quantized import QuantizedSource
from model_executor.loaders.quantized_formats import awq, read_format
from model_executor.loaders.tensors import SafetensorsSource, StateDictSource
from model_executor.models.llama import Llama
from model_executor.weights.packed_weight import operand
from model_executor.weights.sharding import Shard
from model_executor.weights.slots import Cut, slots_of
from model_executor.weights.weight_map import LoadPlan
from model_executor.worker.worker import Worker
from tests.core.test_registry import restored_registries  # noqa: F401
from tests.kernels.conftest import on  # noqa: F401
from tests.kernels.test_moe import exact
from tests.loaders.test_quantization_checkpoints import publish  # noqa: F401
from tests.support import ernie_layouts, tiny_vl
from tests.support.published import PUBLISHED, published_shapes
from tests.support.serving import ROOT
from tests.support.tiny_text import copy_of

ERNIE_21B = ROOT / "configs/shapes/ernie-4.5-21b-a3b"
both_ways = pytest.mark.parametrize("whole_experts", [False, True], ids=["sliced", "whole-experts"])


def loaded(folder, rank=0, size=1, whole_experts=False, **settings):
    """Its layers give their partial sums."""
    settings = Settings(str(folder), dtype="float32", tensor_parallel=size, **settings)
    checkpoint = Checkpoint(str(folder))
    model = build_model(settings, checkpoint, Shard(rank, size, whole_experts, id) if size > 1 else None)
    fill_model(model, settings, checkpoint, torch.device("cpu"), None)
    return model


def assert_shares_add_up(folder, size, whole_experts=False):
    whole, shares = loaded(folder), [loaded(folder, rank, size, whole_experts) for rank in range(size)]
    torch.manual_seed(0)
    x, types = torch.randn(24, whole.config.hidden_size), torch.arange(24) % 2
    for layer, *parts in zip(whole.layers, *(share.layers for share in shares), strict=True):
        given = (x, types) if isinstance(layer.mlp, MultimodalMoE) else (x,)
        torch.testing.assert_close(sum(part.mlp(*given) for part in parts), layer.mlp(*given), rtol=1e-4, atol=1e-4)
        outputs = sum(queries_through(part.self_attn, x) for part in parts)
        torch.testing.assert_close(outputs, queries_through(layer.self_attn, x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(torch.cat([share.logits(x) for share in shares], 1), whole.logits(x))


def queries_through(attention, x):
    return attention.o_proj(attention.qkv_proj(x)[:, : attention.heads * attention.head_dim])


@pytest.mark.parametrize(("family", "whole_experts"), [("llama-biases", 0), ("granite-moe", 0), ("granite-moe", 1)])
def test_biases_stacked_experts_and_an_odd_vocabulary(saved, family, whole_experts):
    assert_shares_add_up(saved(family, vocab_size=257)[0], 4, whole_experts)


@both_ways
def test_transposed_and_fused_tensors(tmp_path, whole_experts):
    model = tiny_vl.build()
    ernie_layouts.write(tmp_path, ernie_layouts.flat_config(model), ernie_layouts.paddle_tensors(model))
    assert_shares_add_up(tmp_path, 4, whole_experts)


@both_ways
@pytest.mark.parametrize("method", ["fp8", "awq"])
def test_quantised_checkpoints_are_cut_between_groups(publish, method, whole_experts):  # noqa: F811
    folder = publish(method, quantized=r"mlp\..*_proj\.weight$", width=256, modules_to_not_convert=["self_attn"])[0]
    assert_shares_add_up(folder, 2, whole_experts)
    with pytest.raises(ConfigError, match="groups of 128, but a rank would take 64"):
        loaded(folder, 0, 4, whole_experts)


def test_fp8_weights_are_not_copied_before_they_are_cut(publish):  # noqa: F811
    folder, stored, _ = publish("fp8")
    source = QuantizedSource(StateDictSource(stored), read_format(Checkpoint(str(folder)).config), torch.device("meta"))
    weights = dict(source.read(source.packed))
    assert weights and all(weight.data.data_ptr() == stored[key].data_ptr() for key, weight in weights.items())


def test_awq_weights_are_cut_before_they_are_repacked(publish, monkeypatch):  # noqa: F811
    folder = publish("awq", quantized=r"mlp\..*_proj\.weight$", width=256, modules_to_not_convert=["self_attn"])[0]
    repack, words = awq._awq_rows, []
    monkeypatch.setattr(awq, "_awq_rows", lambda part: words.append(part.numel()) or repack(part))
    loaded(folder, 1, 2)
    half = sum(words)
    loaded(folder)
    assert sum(words) == 3 * half > 0


def test_an_awq_cut_through_a_word():
    words = torch.randint(-(2**31), 2**31, (129, 3), dtype=torch.int32)
    read = awq.Awq({}).pack([words[1:], words[:1], torch.rand(1, 24)], torch.device("cpu"))
    assert read(Cut(0, 12, 24, 24)).unpack(torch.float32).equal(read(None).unpack(torch.float32)[12:])


def test_whole_experts_are_rounded_as_on_one_rank(saved):
    folder, setting = saved("qwen3-moe")[0], {"quantization": {"text_experts": "int4"}}
    whole, second = (loaded(folder, *place, **setting).layers[0].mlp.experts for place in ((), (1, 2, True)))
    assert operand(second.down).unpack(torch.float32).equal(operand(whole.down).unpack(torch.float32)[4:])


def test_other_ranks_experts_are_not_read(saved, monkeypatch):
    read, asked = SafetensorsSource.read_stored, []
    monkeypatch.setattr(SafetensorsSource, "read_stored", lambda self, keys: read(self, asked.extend(keys) or keys))
    loaded(saved("ernie-moe")[0], 1, 2, whole_experts=True)
    assert {key.split(".")[5] for key in asked if ".mlp.experts." in key} == {"4", "5", "6", "7"}


@both_ways
def test_two_ranks_hold_half_of_ernie_21b_each(capsys, whole_experts):
    flags = ["--tensor-parallel", "2", "--gpu-size", "32GB", *["--expert-parallel"] * whole_experts]
    assert main(["inspect", str(ERNIE_21B), "--json", *flags]) == 0
    plan, whole = json.loads(capsys.readouterr().out), make_plan(Settings(str(ERNIE_21B)), 32 * 10**9)
    assert plan["fits"] and not whole.fits and plan["parameters"] == whole.parameters
    assert [0.5 <= rank["weight_bytes"] / whole.memory.weight_bytes <= 0.55 for rank in plan["ranks"]] == [True, True]
    assert 2 * plan["memory"]["kv_bytes_per_token"] == whole.memory.kv_bytes_per_token


@both_ways
def test_the_last_of_16_ranks_takes_the_published_424b(whole_experts):
    folder = PUBLISHED / "ERNIE-4.5-VL-424B-A47B-PT"
    model = build_model(Settings(str(folder)), Checkpoint(str(folder)), Shard(15, 16, whole_experts))
    shapes = published_shapes(folder.name)
    assert (len(LoadPlan(slots_of(model), model.weight_map(shapes), shapes).needed) < len(shapes) / 8) == whole_experts
    assert (model.layers[0].self_attn.heads, model.layers[0].self_attn.kv_heads) == (4, 1)


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("qwen2", {"tensor_parallel": 3}, "4 attention heads or 2 KV heads. Choose from: 1, 2, 4.$"),
        ("qwen3-moe-sparse", {"tensor_parallel": 4, "expert_parallel": True}, "6 experts. Choose from: 1, 2.$"),
        ("qwen2", {"tensor_parallel": 2, "expert_parallel": True}, "no experts"),
        ("qwen2", {"tensor_parallel": 2, "state_dict": {}}, "cannot see a state_dict"),
    ],
)
def test_refused_before_anything_starts(saved, monkeypatch, family, settings, message):
    monkeypatch.setattr("model_executor.parallel.ranks.start_worker", lambda *_: pytest.fail("It started a worker."))
    with pytest.raises(ConfigError, match=message):
        Runner(saved(family)[0], device="cpu", **settings)


@pytest.mark.parametrize("command", ["check", "export"])
def test_commands_that_need_a_whole_model(saved, tmp_path, capsys, command):
    target = [str(tmp_path / "out")] * (command == "export")
    assert main([command, str(saved("qwen2")[0]), *target, "--tensor-parallel", "2"]) == 2
    assert "Set tensor_parallel to 1" in capsys.readouterr().err


def test_a_plugins_own_code_keeps_whole_weights_or_is_refused(saved, tmp_path):
    class Squared(GatedMLP):
        def forward(self, x, batch=None):
            return super().forward(x) ** 2

    class Gated(Attention):
        def forward(self, x, rotation, batch):
            return super().forward(x, rotation, batch).sigmoid()

    @register_model("Odd")
    class Odd(Llama):
        attention = Attention

        def build_layer(self, config, index):
            return DecoderLayer(config, self.attention(config, index), Squared(64, 96))

        def logits(self, hidden):
            return super().logits(hidden).log_softmax(-1)

    folder = copy_of(saved("llama")[0], tmp_path / "odd", architectures=["Odd"])
    share = loaded(folder, 1, 2)
    assert share.layers[0].mlp.down_proj.weight.shape == (64, 96) and share.vocabulary is None
    assert share.layers[0].self_attn.heads == 2
    Odd.lock = threading.Lock()
    with pytest.raises(ConfigError, match="Odd cannot be sent to the other ranks"):
        Runner(folder, device="cpu", tensor_parallel=2)
    Odd.attention = Gated
    with pytest.raises(ConfigError, match="none of this model's layers can be split"):
        loaded(folder, 1, 2)


def assert_kernels_match_on_a_share(on, monkeypatch, layer, row_counts):  # noqa: F811
    def both(x, *arguments):
        result, expected = fused_experts.triton(x, *arguments), exact(x, *arguments)
        # A rank's share of one token can be sixty times another's, so each row is judged by its own size.
        size = expected.float().square().mean(1, keepdim=True).sqrt().clamp(min=1e-30)
        on.assert_close(result / size, expected / size)
        return result

    monkeypatch.setattr(moe_call, "fused_experts", both)
    torch.manual_seed(1)  # With the weights' seed, the first row would be a multiple of the gate's.
    for rows in row_counts:
        types = torch.arange(rows, device=on.device) % len(layer.banks())
        assert layer(on.randn(rows, layer.banks()[0].gate.weight.shape[1]), types).any()


def share_of(on, build, shard):  # noqa: F811
    with torch.device("meta"):
        layer = build().to(on.dtype)
    layer.split(shard)
    randomize_weights(layer, torch.device(on.device))
    for bank in layer.banks():
        bank.gate.bias.zero_()  # or a few experts would get every token
    return layer


@pytest.mark.parametrize("on", ["cpu-float32"], indirect=True)
def test_kernels_leave_out_other_ranks_experts(on, monkeypatch):  # noqa: F811
    def build():
        return MultimodalMoE(TextMoE(32, 24, 4, 3, num_shared_experts=1), ImageMoE(32, 16, 4, 3))

    assert_kernels_match_on_a_share(on, monkeypatch, share_of(on, build, Shard(1, 2, True, add_up=id)), (1, 9))


@pytest.mark.gpu
@both_ways
@pytest.mark.parametrize("on", ["cuda-bfloat16"], indirect=True)
@pytest.mark.parametrize(
    ("build", "ranks"),
    [
        pytest.param(lambda: TextMoE(2560, 1536, 64, 6, num_shared_experts=2), 2, id="21b"),
        pytest.param(lambda: TextMoE(8192, 3584, 64, 8), 8, id="300b"),
        pytest.param(lambda: MultimodalMoE(TextMoE(8192, 3584, 64, 8), ImageMoE(8192, 1536, 64, 8)), 16, id="424b"),
    ],
)
def test_kernels_on_a_share_of_ernies_experts(on, monkeypatch, build, ranks, whole_experts):  # noqa: F811
    layer = share_of(on, build, Shard(ranks - 1, ranks, whole_experts, add_up=id))
    for bank in layer.banks():
        bank.gate.bias[0, -1] = 1  # so that even one token visits this rank
    assert_kernels_match_on_a_share(on, monkeypatch, layer, (1, 32, 1024))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "ranks"), [(ERNIE_21B, 2), (PUBLISHED / "ERNIE-4.5-300B-A47B-PT", 16)], ids=["21b", "300b"]
)
def test_dense_layers_on_a_share_of_ernie(tmp_path, shape, ranks):
    """One dense layer and the head, in a prefill and in a decode graph, against the same weights on the CPU."""
    folder = copy_of(shape, tmp_path / "dense", num_hidden_layers=1, vocab_size=4096)
    settings, checkpoint = Settings(str(folder), weights="random", max_num_seqs=2), Checkpoint(str(folder))
    logits = []
    model = build_model(settings, checkpoint, Shard(ranks - 1, ranks, add_up=id))
    fill_model(model, settings, checkpoint, torch.device("cpu"), None)
    for device, dtype in (("cpu", torch.float32), ("cuda", torch.bfloat16)):
        runner = Worker(model.to(device, dtype), settings, 64)
        runner.allocate_cache(2)
        sequence = CachedSequence(token_ids=list(range(4076, 4096)), tables=[array("i", [1, 2])])
        passes = (runner.forward([Chunk(sequence, *span)]).hidden for span in ((0, 19), (19, 20)))
        logits.append(torch.cat([model.logits(hidden).float().cpu() for hidden in passes]))
    assert logits[0].shape == (20, 4096 // ranks)
    assert ((logits[1] - logits[0]).norm(dim=1) < 0.03 * logits[0].norm(dim=1)).all()
