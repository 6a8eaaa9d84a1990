"""Gemma 4, dense and MoE, against transformers: text, images whose tokens see each other, and the full size."""

import functools
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_executor import CheckpointError, ConfigError, Prompt, RequestError, SamplingParams, register_layer
from model_executor.bench import workloads
from model_executor.cli import main
from model_executor.config.settings import load_settings
from model_executor.core.registry import FORMATS
from model_executor.layers import RMSNorm
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.models.gemma4.model import Gemma4
from model_executor.models.gemma4.processor import Gemma4Processor
from model_executor.testing import check_model
from model_executor.weights.slots import slots_of
from model_executor.weights.weight_map import LoadPlan
from tests.core.test_registry import restored_registries  # noqa: F401
from tests.support import adapters, tiny_gemma4
from tests.support.exporting import answer, export, exported
from tests.support.serving import ROOT
from tests.support.tiny import token_ids
from tests.support.tiny_gemma4 import AUDIO, END, IMAGE, START, VIDEO, assert_matches, image_tensors, reference_inputs
from tests.support.tiny_qwen_vl import picture
from tests.support.tiny_text import copy_of

BANNED = dict.fromkeys((IMAGE, VIDEO, AUDIO), -100)
PARAMS = SamplingParams(seed=1, max_new_tokens=6, ignore_eos=True, logprobs=5, logit_bias=BANNED)
SCORED = replace(PARAMS, prompt_logprobs=5)
IMAGES = [picture(50, 30), picture(70, 110)]  # The first is scaled up, and the second down. Each takes 60 tokens.
# The images take positions 31 to 90, and 94 to 153.
MIXED = Prompt(token_ids=[*token_ids(30), IMAGE, 7, START, IMAGE, END, *token_ids(3)], images=IMAGES)
READY = image_tensors(IMAGES)
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """checkpoint(moe, tower, **changes) -> (folder, the transformers model that wrote it)."""

    @functools.cache
    def save(moe=True, tower=True, **changes):
        folder = tmp_path_factory.mktemp("gemma4")
        return folder, tiny_gemma4.save(folder, moe, tower, **changes)

    return save


def processor_of(folder, max_pixels=None):
    return Gemma4Processor(Path(folder), Gemma4.read_config(Checkpoint(str(folder)).config).raw, None, max_pixels)


def changed(folder, target, part, **changes):
    config = json.loads((folder / "config.json").read_text())
    return copy_of(folder, target, **{part: config[part] | changes} if part else changes)


@pytest.mark.parametrize("moe", [True, slow(False)])
def test_in_chunks_beside_text_and_from_the_prefix_cache(moe, checkpoint, start, device):
    folder, reference = checkpoint(moe)
    runner = start(folder, device=device, max_num_batched_tokens=23, max_num_seqs=4, warmup=True)
    assert runner.client.prompts.read(MIXED).last_cut(144) == 94
    short, text, cold = runner.generate([token_ids(1), token_ids(110), MIXED], SCORED)
    assert_matches(short, reference)
    assert_matches(text, reference)
    assert_matches(cold, reference, IMAGES)

    (again,) = runner.generate(Prompt(token_ids=cold.prompt_token_ids, **READY), PARAMS)
    assert again.cached_tokens == 16  # Every later page ends inside an image.
    longer = replace(MIXED, token_ids=[*MIXED.token_ids, *token_ids(9)])
    results = [runner.generate(longer, PARAMS)[0] for _ in range(2)]
    assert results[1].cached_tokens == 160
    for result in (again, *results):
        assert_matches(result, reference, IMAGES)


def test_a_prompt_waits_for_a_step_with_room_for_its_first_image(checkpoint, start):
    folder, reference = checkpoint()
    runner = start(folder, max_num_batched_tokens=8, max_num_seqs=4)
    ids = [[IMAGE] * 60 + [5], [5] + [IMAGE] * 60, [IMAGE] * 60]
    results = runner.generate([Prompt(token_ids=each, images=IMAGES[:1]) for each in ids], SCORED)
    for result in results:
        assert_matches(result, reference, IMAGES[:1])


@pytest.mark.slow
def test_after_preemption(checkpoint, start):
    folder, reference = checkpoint()
    runner = start(folder, kv_cache_tokens=160, max_num_batched_tokens=32)
    images = [picture(50, 30, seed) for seed in range(3)]
    prompts = [Prompt(token_ids=[5, IMAGE], images=[image]) for image in images]
    results = runner.generate(prompts, replace(SCORED, max_new_tokens=40))
    assert runner._parts.engine.scheduler.preemptions > 0
    for result, image in zip(results, images, strict=True):
        assert_matches(result, reference, [image])


def test_images_are_causal_where_the_config_says_so(checkpoint, start):
    folder, reference = checkpoint(use_bidirectional_attention=None)
    (result,) = start(folder, max_num_batched_tokens=50).generate(MIXED, SCORED)
    assert_matches(result, reference, IMAGES)
    with pytest.raises(AssertionError):
        assert_matches(result, checkpoint()[1], IMAGES, tolerance=1e-2)


def test_text_alone_with_values_of_its_own_and_biases(checkpoint, start):
    folder, reference = checkpoint(False, False, attention_k_eq_v=False, attention_bias=True)
    assert_matches(start(folder, max_num_batched_tokens=23).generate(token_ids(70), SCORED)[0], reference)


def test_the_text_class_and_a_bare_backbone_skip_the_tower(checkpoint, start, tmp_path):
    folder, reference = checkpoint()
    runner, ids = start(folder, config_overrides={"architectures": ["Gemma4ForCausalLM"]}), token_ids(50)
    assert_matches(runner.generate(ids, SCORED)[0], reference)
    with pytest.raises(RequestError, match="only text"):
        runner.generate(MIXED, PARAMS)
    reference.model.save_pretrained(tmp_path)
    assert (start(tmp_path).embed(ids)[0] - runner.embed(ids)[0]).abs().max() < 1e-4


def test_experts_one_by_one_as_quantised_releases_store_them(checkpoint, start, tmp_path):
    folder, reference = checkpoint()
    tensors = load_file(folder / "model.safetensors")
    for prefix in [key.removesuffix("gate_up_proj") for key in tensors if key.endswith("experts.gate_up_proj")]:
        stacks = *tensors.pop(prefix + "gate_up_proj").chunk(2, dim=1), tensors.pop(prefix + "down_proj")
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True):
            tensors |= {f"{prefix}{index}.{name}_proj.weight": each.clone() for index, each in enumerate(stack)}
    save_file(tensors, copy_of(folder, tmp_path) / "model.safetensors")
    assert_matches(start(tmp_path).generate(token_ids(50), SCORED)[0], reference)


def test_norms_that_are_swapped_run_unfused(checkpoint, start, restored_registries):  # noqa: F811
    ran = set()

    @register_layer("counted_norm")
    class Counted(RMSNorm):
        def forward(self, x, residual=None):
            ran.add(self)
            return super().forward(x, residual)

    folder, reference = checkpoint()
    runner = start(folder, layers={"rms_norm": "counted_norm"})
    assert_matches(runner.generate(MIXED, SCORED)[0], reference, IMAGES)
    assert ran == {module for module in runner.model.modules() if isinstance(module, Counted)}


@pytest.mark.slow
@pytest.mark.parametrize("moe, whole_experts", [(True, True), (True, False), (False, False)])
def test_two_ranks(moe, whole_experts, checkpoint, start):
    folder, reference = checkpoint(moe)
    runner = start(folder, tensor_parallel=2, expert_parallel=whole_experts, max_num_batched_tokens=23)
    assert runner.model.layers[1].self_attn.heads == 2
    assert_matches(runner.generate(MIXED, SCORED)[0], reference, IMAGES)


@pytest.mark.slow
def test_an_adapter_and_drafts_after_images(checkpoint, start, tmp_path):
    folder, reference = checkpoint()
    merged = adapters.by_hand(reference, tmp_path, 4, [*adapters.ATTENTION, *adapters.MLP, "experts"])
    runner = start(folder, adapters={"own": str(tmp_path)})
    assert_matches(runner.generate(MIXED, replace(SCORED, adapter="own"))[0], merged, IMAGES)
    runner = start(folder, speculation={"method": "ngram", "tokens": 3}, max_num_batched_tokens=23)
    results = runner.generate([MIXED, MIXED], replace(PARAMS, temperature=0, max_new_tokens=30))
    assert results[0].drafted_tokens
    for result in results:
        assert_matches(result, reference, IMAGES)


def test_check(checkpoint):
    findings = check_model(checkpoint()[0], weights="random", num_layers=2, device="cpu")
    assert {"pixels", "image features", "layer 1 expert choices", "decoding"} <= {each.place for each in findings}


def test_pooling_and_sessions(checkpoint, start):
    folder, reference = checkpoint()
    runner = start(folder)
    ids = runner.client.prompts.read(MIXED).token_ids
    last = reference.model(torch.tensor([ids]), **reference_inputs(ids, IMAGES)).last_hidden_state[0, -1].detach()
    assert (runner.embed(MIXED)[0] - last / last.norm()).abs().max() < 1e-4
    ids = token_ids(60)
    with runner.session() as session:
        rows = torch.cat([session.step(token_ids=ids[:-1]), session.step(token_ids=ids[-1:])])
    assert (rows - reference.model(torch.tensor([ids])).last_hidden_state[0]).abs().max() < 1e-3


def test_quantised_and_exported(checkpoint, start, tmp_path, capsys):
    folder, reference = checkpoint()
    runner = start(folder, quantization="int8")
    assert_matches(runner.generate(token_ids(1), replace(PARAMS, max_new_tokens=1))[0], reference, tolerance=0.1)
    assert answer(start(exported(folder, tmp_path / "out", quantization="int8")), MIXED) == answer(runner, MIXED)
    assert export(folder, tmp_path / "static", "--static") != 0
    assert "keys and values of one size, and Gemma4's do not" in capsys.readouterr().err


def test_a_chat_gets_markers_around_its_image_and_a_typed_placeholder_is_text(checkpoint, start):
    folder, reference = checkpoint()
    runner, tokenizer = start(folder), transformers.AutoTokenizer.from_pretrained(folder)
    parts = [{"type": "image", "image": IMAGES[0]}, {"type": "text", "text": "Is it <|image|>?"}]
    (result,) = runner.chat([{"role": "user", "content": parts}], SCORED)
    image = "<|image>" + "<|image|>" * 60 + "<image|>"
    assert tokenizer.decode(result.prompt_token_ids).startswith(f"<s>user:{image}Is it <|image|>?")
    assert result.prompt_token_ids.count(IMAGE) == 60
    assert_matches(result, reference, IMAGES[:1])
    assert type(runner.client.prompts.format) is FORMATS["gemma"]


def test_an_image_that_the_template_leaves_out_is_refused_with_its_role(checkpoint, start):
    """Gemma's own shows only the texts of an opening system message."""
    template = (
        "{% for m in messages %}{% set opens = loop.first and m.role == 'system' %}{% for p in m.content %}"
        "{{ '<|image|>' if p.type == 'image' and not opens else p.text ~ ' ' }}{% endfor %}{% endfor %}"
    )
    runner = start(checkpoint()[0], chat_template=template)
    parts = [{"type": "image", "image": IMAGES[0]}, {"type": "text", "text": "A"}]
    system, user = ({"role": role, "content": parts} for role in ("system", "user"))
    for messages in ([system, user], [system, user, system]):
        with pytest.raises(RequestError, match="template leaves out the image in a message with the role 'system'"):
            runner.chat(messages, SCORED)
    (result,) = runner.chat([user, system], SCORED)
    assert result.prompt_token_ids.count(IMAGE) == 120


@pytest.mark.parametrize(
    "shape, parameters, buffers", [("gemma-4-26b-a4b", 25_805_933_872, 2334), slow("gemma-4-31b", 31_273_086_512, 2364)]
)
def test_transformers_tensors_fill_the_full_size(shape, parameters, buffers):
    settings = load_settings(ROOT / "configs" / "shapes" / f"{shape}.yaml", {})
    ours = build_model(settings, Checkpoint(settings.model))
    with torch.device("meta"):
        theirs = transformers.Gemma4ForConditionalGeneration(transformers.AutoConfig.from_pretrained(settings.model))
    shapes = {key: tuple(tensor.shape) for key, tensor in theirs.state_dict().items()}
    assert set(LoadPlan(slots_of(ours), ours.weight_map(shapes), shapes).steps) == set(shapes)
    ours.tie_head()
    assert theirs.num_parameters() == parameters
    assert sum(weight.numel() for weight in ours.parameters()) == parameters + buffers


@pytest.mark.parametrize(
    "size, max_pixels, tokens", [((640, 480), None, 266), ((640, 480), 400_000, 130), ((1, 900), None, 280)]
)
def test_a_picture_is_scaled_to_its_budget(size, max_pixels, tokens):
    ours = processor_of(ROOT / "configs/shapes/gemma-4-26b-a4b", max_pixels)
    inputs = ours.prepare(Prompt(token_ids=[258880], images=[picture(*size)]), add_special_tokens=False)
    assert inputs.token_ids == [255999, *[258880] * tokens, 258882]


def test_the_benchmarks_image_is_what_896_pixels_square_become():
    folder = ROOT / "configs/shapes/gemma-4-26b-a4b"
    (prompt,), _ = workloads.requests("image1", 0, Gemma4.read_config(Checkpoint(str(folder)).config))
    (span,) = processor_of(folder).prepare(prompt, add_special_tokens=False).spans
    positions = image_tensors([picture(896, 896)], patch_size=16, max_soft_tokens=280)["image_position_ids"]
    assert prompt.image_position_ids[0].equal(positions[positions[..., 0] >= 0])
    assert span.end - span.start == 256


@pytest.mark.slow
def test_the_benchmarks_accuracy_check_with_an_image(checkpoint, capsys):
    folder, _ = checkpoint(vocab_size=2048)  # The workloads' ids then miss the placeholders.
    flags = "--dtype", "bfloat16", "--kv-cache-tokens", "4096", "--max-pixels", "10080", "--device", "cpu"
    assert main(["bench", str(folder), "--json", "--workload", "image1-first", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["accuracy"]["passed"]


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"images": IMAGES[:1]}, r"2 image placeholder\(s\) but 1 image"),
        ({"images": IMAGES, "videos": [IMAGES]}, "takes no videos"),
        ({"images": IMAGES, "token_type_ids": [0, 0]}, "takes no token_type_ids"),
        ({"images": IMAGES, "token_ids": [IMAGE] * 120}, "Two images touch at position 60"),
        ({"pixel_values": READY["pixel_values"]}, "must be given together"),
        (READY | {"pixel_values": READY["pixel_values"][0]}, r"must be \[images, patches, 12\]"),
        (READY | {"image_position_ids": READY["image_position_ids"][:1]}, r"must be integers \[2, 630, 2\]"),
        (READY | {"image_position_ids": READY["image_position_ids"].flip(2)}, "row by row"),
        (image_tensors(IMAGES, max_soft_tokens=140), "past the limit of 630"),
    ],
)
def test_bad_media_is_refused(fields, message, checkpoint):
    with pytest.raises(RequestError, match=message):
        processor_of(checkpoint()[0]).prepare(Prompt(**{"token_ids": [IMAGE] * 2} | fields), add_special_tokens=False)


def test_max_pixels_must_hold_the_least_budget(checkpoint):
    with pytest.raises(ConfigError, match="needs at least 2520"):
        processor_of(checkpoint()[0], 2519)


@pytest.mark.parametrize(
    "part, changes, message",
    [
        ("text_config", {"hidden_size_per_layer_input": 8}, "E2B and E4B"),
        ("text_config", {"num_kv_shared_layers": 2}, "E2B and E4B"),
        ("text_config", {"use_bidirectional_attention": "all"}, "is_causal|use_bidirectional_attention"),
        ("vision_config", {"use_clipped_linears": True}, "use_clipped_linears"),
        (None, {"audio_config": {"model_type": "gemma4_audio"}}, "audio tower is not implemented"),
    ],
)
def test_other_designs_are_refused(part, changes, message, checkpoint, start, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        start(changed(checkpoint()[0], tmp_path, part, **changes))
