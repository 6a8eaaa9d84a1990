"""gpt-oss's published MXFP4 and its clamp. `test_models.py` and `test_families.py` run it as they run every family."""

import copy
import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from model_executor import CheckpointError, SamplingParams
from model_executor.api.plan import make_plan
from model_executor.cli import main
from model_executor.config.settings import Settings, load_settings
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.weights.packed_weight import PackedWeight, count_weights
from model_executor.weights.schemes import Mxfp4
from tests.support.exporting import exported
from tests.support.serving import ROOT
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_text import copy_of

SCORED = SamplingParams(seed=1, max_new_tokens=6, ignore_eos=True, logprobs=5, prompt_logprobs=5)
LEFT_OUT = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
DOWN = "model.layers.0.mlp.experts.down_proj"


@pytest.fixture(scope="module")
def published(saved, tmp_path_factory):
    """A folder with random blocks and scales, and transformers' model with what it unpacks of them."""
    plain, reference = saved("gpt-oss")
    reference, tensors = copy.deepcopy(reference), load_file(plain / "model.safetensors")
    generator = torch.Generator().manual_seed(0)
    for key in [key for key in tensors if key.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(key).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), generator=generator, dtype=torch.uint8)
        scales = torch.randint(120, 124, blocks.shape[:-1], generator=generator, dtype=torch.uint8)
        tensors |= {f"{key}_blocks": blocks, f"{key}_scales": scales}
        reference.get_parameter(key).data = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).cpu()
    config = {"quant_method": "mxfp4", "modules_to_not_convert": LEFT_OUT}
    folder = copy_of(plain, tmp_path_factory.mktemp("mxfp4"), quantization_config=config)
    save_file(tensors, folder / "model.safetensors")
    return folder, reference


def test_published_experts_run_packed(published, start, device):
    folder, reference = published
    runner = start(folder, device=device, max_num_batched_tokens=23, warmup=True)
    packed = [name for name, part in runner.model.named_modules() if isinstance(part, PackedWeight)]
    assert len(packed) == 6 and all(".experts." in name for name in packed)
    for result in runner.generate([token_ids(3), token_ids(120)], SCORED):
        assert_matches(result, reference)
    held = sum(weight.nbytes for weight in runner.model.parameters())
    assert make_plan(Settings(str(folder), device="cpu")).memory.weight_bytes == held


def test_they_take_updates_in_transformers_layout(published, start):
    """Its matrices are transposed, and down_proj is square. These values round to themselves."""
    folder, reference = published
    runner, new = start(folder), copy.deepcopy(reference)
    experts = {name: tensor for name, tensor in new.state_dict().items() if name.endswith("_proj")}
    runner.update_weights((name, tensor.copy_(tensor.flip(0))) for name, tensor in experts.items())
    assert_matches(runner.generate(token_ids(30), SCORED)[0], new)


def test_they_export(published, start, tmp_path):
    folder, reference = published
    assert_matches(start(exported(folder, tmp_path / "out")).generate(token_ids(30), SCORED)[0], reference)


@pytest.mark.slow
def test_they_export_as_a_program(published, tmp_path):
    folder, reference = published
    program = torch.export.load(exported(folder, tmp_path / "out", "--static") / "static.pt2")
    ids, empty = torch.tensor(token_ids(120)), torch.zeros(3, 0, 2, 16)
    logits, _, _ = program.module()(ids, empty, empty)
    assert (logits - reference(ids[None]).logits[0]).abs().max() < 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("whole_experts", [False, True])
def test_they_split_over_ranks(whole_experts, published, start):
    folder, reference = published
    runner = start(folder, tensor_parallel=2, expert_parallel=whole_experts)
    assert_matches(runner.generate(token_ids(30), SCORED)[0], reference)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda tensors: tensors.pop(f"{DOWN}_scales"), f"lacks {DOWN}_scales"),
        (lambda tensors: tensors.pop(f"{DOWN}_blocks"), f"lacks {DOWN}_blocks"),
        (lambda tensors: tensors.update({f"{DOWN}_scales": torch.ones(8, 64, 2)}), "stored as torch.float32"),
        (lambda tensors: tensors.update({f"{DOWN}_blocks": torch.ones(8, 64, 4, 8).byte()}), "a block is 16 bytes"),
    ],
)
def test_damaged_experts_are_refused(change, message, published, start):
    tensors = load_file(published[0] / "model.safetensors")
    change(tensors)
    with pytest.raises(CheckpointError, match=message):
        start(published[0], state_dict=tensors)


def test_the_clamp_follows_the_config(saved, start, tmp_path):
    folder, unclamped = saved("gpt-oss")
    reference = copy.deepcopy(unclamped)
    for layer in reference.model.layers:  # transformers 5.17 does not read this from the config.
        layer.mlp.experts.limit = 0.8
    (result,) = start(copy_of(folder, tmp_path, swiglu_limit=0.8)).generate(token_ids(40), SCORED)
    assert_matches(result, reference)
    with pytest.raises(AssertionError):
        assert_matches(result, unclamped, tolerance=1e-2)


@pytest.mark.slow
def test_the_benchmarks_accuracy_check(saved, tmp_path, capsys):
    folder = copy_of(saved("gpt-oss", vocab_size=2048)[0], tmp_path, quantization_config={"quant_method": "mxfp4"})
    flags = "--weights", "random", "--dtype", "bfloat16", "--kv-cache-tokens", "4096", "--max-num-seqs", "8"
    assert main(["bench", str(folder), "--json", "--workload", "decode8", "--device", "cpu", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["accuracy"]["passed"]


def test_the_full_size():
    settings = load_settings(ROOT / "configs" / "shapes" / "gpt-oss-20b.yaml", {})
    model = build_model(settings, Checkpoint(settings.model))
    assert count_weights(model) == 20_914_757_184
    assert model.embed_tokens.weight.dtype == torch.bfloat16  # as it is stored, though the published config names none


def test_the_scheme_takes_the_nearest_value_and_clips_none():
    rows = torch.zeros(2, 40)
    rows[0, :8] = torch.tensor([0.2, 0.3, -1.3, 1.8, 2.4, -3.6, 5.1, 6])
    rows[0, 32:34] = torch.tensor([6.5, -0.9])
    values = Mxfp4().quantize(rows).unpack(torch.float32)
    assert values[0, :8].tolist() == [0, 0.5, -1.5, 2, 2, -4, 6, 6]
    assert values[0, 32:34].tolist() == [6, -1]
    assert not values[1].any()
