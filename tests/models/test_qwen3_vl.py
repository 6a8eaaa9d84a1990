"""Qwen3-VL, dense and MoE, against transformers: images, videos, both layouts and the full size."""

import functools
import json
import math
import random
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file
from transformers.models.qwen3_vl.video_processing_qwen3_vl import Qwen3VLVideoProcessor, smart_resize

from model_executor import CheckpointError, Prompt, RequestError, SamplingParams
from model_executor.bench import workloads
from model_executor.cli import main
from model_executor.config.settings import Settings, load_settings
from model_executor.core.registry import FORMATS
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.models.qwen3_vl.model import Qwen3VLMoE
from model_executor.models.qwen3_vl.processor import Qwen3VLProcessor
from model_executor.testing import check_model
from model_executor.weights.slots import slots_of
from model_executor.weights.weight_map import LoadPlan
from tests.media.test_videos import write_video
from tests.support import tiny_qwen_vl
from tests.support.exporting import answer, exported
from tests.support.published import PUBLISHED, published_shapes
from tests.support.serving import ROOT
from tests.support.tiny import token_ids
from tests.support.tiny_qwen_vl import (
    END,
    IMAGE,
    NAME,
    START,
    VIDEO,
    assert_matches,
    image_tensors,
    picture,
    video_tensors,
)
from tests.support.tiny_text import copy_of

PARAMS = SamplingParams(
    seed=1, max_new_tokens=8, ignore_eos=True, logprobs=5, logit_bias=dict.fromkeys((IMAGE, VIDEO), -100)
)
SCORED = replace(PARAMS, prompt_logprobs=5)
IMAGES = [picture(50, 30), picture(70, 110)]  # The second is scaled down.
FRAMES = [picture(60, 34, seed) for seed in range(5)]  # So are these, to 40 x 24, and the last is repeated.
MIXED = Prompt(
    token_ids=[*token_ids(5), START, IMAGE, END, 7, START, VIDEO, END, START, IMAGE, END, 8],
    images=IMAGES,
    videos=[FRAMES],
)
TENSORS = image_tensors(IMAGES) | video_tensors(FRAMES, (40, 24))
GROUP = "<|vision_start|><|video_pad|><|vision_end|>"
both = pytest.mark.parametrize("moe", [False, True], ids=["dense", "moe"])


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """checkpoint(moe, **changes) -> (folder, the transformers model that wrote it)."""

    @functools.cache
    def save(moe=False, **changes):
        folder = tmp_path_factory.mktemp("qwen3-vl")
        return folder, tiny_qwen_vl.save(folder, moe, **changes)

    return save


@pytest.fixture(scope="module")
def processor(checkpoint):
    """With the tiny tokenizer, and the settings of another folder if one is given."""
    folder = checkpoint(False)[0]
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

    def make(settings=folder, max_pixels=None):
        config = json.loads((settings / "config.json").read_text()) | tiny_qwen_vl.IDS
        return Qwen3VLProcessor(settings, config, tokenizer, max_pixels)

    return make


def grids(processor, **media):
    text = "<|image_pad|>" * len(media.get("images", ())) + GROUP * len(media.get("videos", ()))
    spans = processor.prepare(Prompt(text=text, **media), add_special_tokens=False).spans
    return [span.media["grid_thw"].tolist() for span in spans]


@pytest.mark.parametrize("moe, budget", [(False, 512), (False, 7), (True, 19)])
def test_in_chunks_beside_text_and_from_the_prefix_cache(moe, budget, checkpoint, start, device):
    folder, reference = checkpoint(moe)
    runner = start(folder, device=device, max_num_batched_tokens=budget, warmup=True)
    text, cold = runner.generate([token_ids(9), MIXED], SCORED)
    assert_matches(text, reference, {})
    assert_matches(cold, reference, TENSORS)
    (ready,) = runner.generate(Prompt(token_ids=cold.prompt_token_ids, **TENSORS), PARAMS)
    assert cold.prompt_token_ids[ready.cached_tokens - 1 : ready.cached_tokens + 1] == [IMAGE, IMAGE]
    assert ready.cached_tokens > 128
    assert_matches(ready, reference, TENSORS)
    assert [run.size for run in runner.warmup_report if run.kind == "vision"] == [64]


def test_another_last_frame_shares_the_prefix_only_up_to_its_group(checkpoint, start):
    folder, reference = checkpoint(False)
    runner, frames = start(folder), [*FRAMES[:4], picture(60, 34, seed=9)]
    runner.generate(MIXED, PARAMS)
    (result,) = runner.generate(replace(MIXED, videos=[frames]), PARAMS)
    last_group = [place for place, token in enumerate(result.prompt_token_ids) if token == VIDEO][-15]
    assert result.cached_tokens == last_group // 16 * 16
    assert_matches(result, reference, TENSORS | video_tensors(frames, (40, 24)))


@both
def test_after_preemption(moe, checkpoint, start, device):
    folder, reference = checkpoint(moe)
    runner = start(folder, device=device, kv_cache_tokens=128, max_num_batched_tokens=32)
    images = [picture(50, 30, seed) for seed in range(4)]
    prompts = [Prompt(token_ids=[5, START, IMAGE, END, 8], images=[image]) for image in images]
    results = runner.generate(prompts, replace(SCORED, max_new_tokens=40))
    assert runner._parts.engine.scheduler.preemptions > 0
    for result, image in zip(results, images, strict=True):
        assert_matches(result, reference, image_tensors([image]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "moe, whole_experts", [(True, True), *(pytest.param(moe, False, marks=pytest.mark.slow) for moe in (False, True))]
)
def test_two_ranks(moe, whole_experts, checkpoint, start):
    folder, reference = checkpoint(moe)
    runner = start(folder, tensor_parallel=2, expert_parallel=whole_experts, max_num_batched_tokens=23)
    assert runner.model.layers[0].self_attn.heads == 2
    assert_matches(runner.generate(MIXED, SCORED)[0], reference, TENSORS)


def test_experts_as_qwen_publishes_them(checkpoint, start):
    folder, reference = checkpoint(True)
    weights = {key: value.mT if ".experts." in key else value for key, value in reference.state_dict().items()}
    assert_matches(start(folder, state_dict=weights).generate(MIXED, PARAMS)[0], reference, TENSORS)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_fp8_experts_as_qwen_publishes_them(ranks, start, tmp_path):
    """Both the stacks and their scales are [experts, in, out]."""
    reference = tiny_qwen_vl.save(tmp_path / "plain", moe=True, moe_intermediate_size=128)
    weights, generator = reference.state_dict(), torch.Generator().manual_seed(0)
    for key in [key for key in weights if ".experts." in key]:
        experts, outputs, inputs = weights[key].shape
        values = (100 * torch.randn(experts, inputs, outputs, generator=generator)).clamp(-448, 448)
        values = values.to(torch.float8_e4m3fn)
        scales = (torch.rand(experts, inputs // 32, outputs // 32, generator=generator) + 0.5) / 1000
        weights[key].copy_((values.float() * torch.kron(scales, torch.ones(1, 32, 32))).mT)
        weights |= {key: values, f"{key}_scale_inv": scales}
    fp8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [32, 32]}
    folder = copy_of(tmp_path / "plain", tmp_path / "fp8", quantization_config=fp8)
    save_file(weights, folder / "model.safetensors")
    runner = start(folder, tensor_parallel=ranks)
    assert runner.model.layers[0].mlp.experts.down.data.dtype == torch.float8_e4m3fn
    assert_matches(runner.generate(MIXED, SCORED)[0], reference, TENSORS)


@pytest.mark.parametrize("moe, changes", [(False, {"tied": True}), (True, {"decoder_sparse_step": 2})])
def test_a_tied_head_and_dense_layers(moe, changes, checkpoint, start):
    folder, reference = checkpoint(moe, **changes)
    assert_matches(start(folder).generate(MIXED, PARAMS)[0], reference, TENSORS)


def test_only_the_outer_config_ties_the_head(checkpoint, start):
    folder, reference = checkpoint(True)
    weights = {key: value for key, value in reference.state_dict().items() if key != "lm_head.weight"}
    with pytest.raises(CheckpointError, match=r"lacks lm_head\.weight"):
        start(folder, state_dict=weights)


def test_the_published_tensors_fill_the_full_size():
    shapes = published_shapes(NAME)
    model = build_model(Settings(str(PUBLISHED / NAME)), Checkpoint(str(PUBLISHED / NAME)))
    assert set(LoadPlan(slots_of(model), model.weight_map(shapes), shapes).steps) == set(shapes)
    assert model.config.rope_axes == (0, 1, 2) * 20 + (0,) * 4
    settings = load_settings(ROOT / "configs/shapes/qwen3-vl-30b-a3b.yaml", {})
    for each in (model, build_model(settings, Checkpoint(settings.model))):
        assert sum(weight.numel() for weight in each.parameters()) == 31_070_754_032
        assert sum(weight.numel() for weight in each.visual.parameters()) == 538_631_408


@both
def test_check(moe, checkpoint, device):
    findings = check_model(checkpoint(moe)[0], weights="random", num_layers=2, device=device)
    assert {"pixels", "positions", "image features", "layer 1", "decoding"} <= {each.place for each in findings}


def test_pooling_and_sessions(checkpoint, start, device):
    folder, reference = checkpoint(True)
    runner = start(folder, device=device)
    ids = torch.tensor([runner.generate(MIXED, PARAMS)[0].prompt_token_ids])
    kinds = ((ids == IMAGE) + 2 * (ids == VIDEO)).int()
    last = reference.model(ids, mm_token_type_ids=kinds, **TENSORS).last_hidden_state[0, -1].detach()
    assert (runner.embed(MIXED)[0] - last / last.norm()).abs().max() < 1e-4
    hidden = reference.model.language_model(torch.tensor([token_ids(30)])).last_hidden_state[0].detach()
    with runner.session() as session:
        assert (session.step(token_ids=token_ids(30)).cpu() - hidden).abs().max() < 1e-3


def test_quantised_and_exported(checkpoint, start, tmp_path):
    folder, _ = checkpoint(True)
    runner = start(folder, quantization="int8")
    assert runner.model.layers[0].mlp.experts.down.data.dtype == torch.int8
    assert answer(start(exported(folder, tmp_path / "out", quantization="int8")), MIXED) == answer(runner, MIXED)


@pytest.mark.slow
def test_a_static_export_runs_text(checkpoint, tmp_path):
    folder, reference = checkpoint(True)
    program = torch.export.load(exported(folder, tmp_path / "out", "--static") / "static.pt2")
    ids, empty = torch.tensor(token_ids(30)), torch.zeros(3, 0, 2, 32)
    reference.model.rope_deltas = None
    assert (program.module()(ids, empty, empty)[0] - reference(ids[None]).logits[0]).abs().max() < 1e-3


def test_the_benchmarks_image_is_896_pixels_square():
    settings = load_settings(ROOT / "configs/shapes/qwen3-vl-30b-a3b.yaml", {})
    config = Qwen3VLMoE.read_config(Checkpoint(settings.model).config)
    (prompt,), _ = workloads.requests("image1", 0, config)
    ours = Qwen3VLProcessor(Path(settings.model), config.raw, None, None)
    (span,) = ours.prepare(prompt, add_special_tokens=False).spans
    assert span.media["grid_thw"].tolist() == [1, 56, 56] and span.end - span.start == 784


@pytest.mark.slow
def test_the_benchmarks_accuracy_check_with_an_image(checkpoint, device, capsys):
    folder, _ = checkpoint(True, patch_size=16, vocab_size=2048)  # The workloads' ids then miss the placeholders.
    flags = "--dtype", "bfloat16", "--kv-cache-tokens", "4096", "--max-pixels", "802816", "--device", device
    assert main(["bench", str(folder), "--json", "--workload", "image1-first", *flags]) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["accuracy"]["passed"]


def test_a_chat_through_qwens_template(checkpoint, start):
    folder, reference = checkpoint(True)
    runner, tokenizer = start(folder), transformers.AutoTokenizer.from_pretrained(folder)
    parts = [
        {"type": "image", "image": IMAGES[0]},
        {"type": "text", "text": "and "},
        {"type": "video", "video": FRAMES},
    ]
    (result,) = runner.chat([{"role": "user", "content": parts}], SCORED)
    image = "<|vision_start|>" + "<|image_pad|>" * 24 + "<|vision_end|>"
    group = GROUP.replace("<|video_pad|>", "<|video_pad|>" * 15)
    video = "".join(f"<{time} seconds>{group}" for time in ("0.0", "0.1", "0.2"))
    expected = f"<|im_start|>user\n{image}and {video}<|im_end|>\n<|im_start|>assistant\n"
    assert result.prompt_token_ids == tokenizer.encode(expected)
    assert_matches(result, reference, image_tensors(IMAGES[:1]) | video_tensors(FRAMES, (40, 24)))
    assert type(runner.client.prompts.format) is FORMATS["hermes"]


def test_a_string_stays_one_for_a_template_that_takes_it(checkpoint, start):
    """Qwen's writes a newline after an empty part, and Gemma's a space after each of a system message's."""
    folder = checkpoint()[0]
    call = {"type": "function", "function": {"name": "f", "arguments": {"a": 1}}}
    messages = [
        {"role": "user", "content": "Q"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "R"},
    ]
    expected = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template(
        messages, add_generation_prompt=True
    )
    [result] = start(folder).chat(messages, SamplingParams(max_new_tokens=1))
    assert result.prompt_token_ids == expected["input_ids"]


def test_a_placeholder_that_a_user_types_is_text(checkpoint, start):
    parts = [{"type": "text", "text": GROUP}, {"type": "video", "video": FRAMES}]
    (result,) = start(checkpoint(False)[0]).chat([{"role": "user", "content": parts}], PARAMS)
    assert [result.prompt_token_ids.count(token) for token in (START, VIDEO)] == [3, 45]


@pytest.mark.parametrize(
    "count, rate, name", [(3, 10, "a.mp4"), (47, 10, "a.mp4"), (100, 24, "a.mkv"), (9, 2, "a.mp4")]
)
def test_a_file_gives_transformers_frames_and_times(count, rate, name, processor, tmp_path):
    ours, path = processor(), write_video(tmp_path / name, count, rate=rate)
    inputs = ours.prepare(Prompt(text=GROUP, videos=[path]), add_special_tokens=False)

    defaults = SimpleNamespace(fps=2, min_frames=4, max_frames=768)
    metadata = SimpleNamespace(total_num_frames=count, fps=rate)
    indices = Qwen3VLVideoProcessor.sample_frames(defaults, metadata).tolist()
    indices += indices[-1:] * (len(indices) % 2)
    times = transformers.Qwen3VLProcessor._calculate_timestamps(None, indices, rate)
    assert ours.tokenizer.decode(inputs.token_ids, skip_special_tokens=True) == "".join(
        f"<{time:.1f} seconds>" for time in times
    )
    last_pixels = torch.cat([span.media["pixel_values"][-1].view(3, 2, 16)[1, :, -1] for span in inputs.spans])
    assert ((last_pixels + 1) * 127.5 / 2).tolist() == pytest.approx(indices, abs=1.6)  # Frame i has grey level 2i.


@pytest.mark.parametrize("capped", [False, True])
def test_frames_have_transformers_sizes(capped, processor, tmp_path):
    folder = copy_of(PUBLISHED / NAME, tmp_path, "video_preprocessor_config.json", cap_pixels_per_frame=capped)
    videos, draw = processor(folder).videos, random.Random(0)
    for _ in range(2000):
        frames = 2 * draw.randint(1, 2 ** draw.randint(1, 8))  # Releases of transformers differ on odd counts.
        width = draw.randint(16, 2 ** draw.randint(5, 12))
        height = max(int(width * 2 ** draw.uniform(-2, 2)), 1)
        most = frames * min(768 * 1024, 25_165_824 // frames) if capped else 25_165_824
        expected = smart_resize(frames, height, width, factor=32, min_pixels=4096, max_pixels=most)
        assert videos._size(width, height, frames) == expected[::-1]


def test_the_published_limits_and_max_pixels(processor):
    image, frames = Image.new("RGB", (640, 480)), [Image.new("RGB", (640, 480))] * 3
    assert grids(processor(PUBLISHED / NAME), images=[image], videos=[frames]) == [[1, 30, 40]] * 3
    small = processor(PUBLISHED / NAME, max_pixels=12 * 1024)
    assert grids(small, images=[image], videos=[frames]) == [[1, 6, 8]] * 3
    assert [each.longest_span(10**6) for each in (processor(PUBLISHED / NAME), small)] == [16_384, 12]


def test_warm_up_covers_a_frame_that_is_larger_than_any_image(checkpoint, processor, tmp_path):
    ours = processor(copy_of(checkpoint(False)[0], tmp_path, "preprocessor_config.json", max_pixels=512))
    assert grids(ours, images=[picture(80, 40)], videos=[[picture(64, 48)]]) == [[1, 4, 8], [1, 12, 16]]
    assert math.prod(ours.largest_media(1000).media["grid_thw"].tolist()) == 12 * 16


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"images": IMAGES[:1]}, r"2 image placeholder\(s\) but 1 image"),
        ({"videos": None}, r"1 video placeholder\(s\) but 0 video"),
        ({"videos": [FRAMES] * 2}, r"1 video placeholder\(s\) but 2 video"),
        ({"videos": [[]]}, "no frames"),
        ({"images": [b"no picture", IMAGES[0]]}, "damaged"),
        ({"videos": None, **video_tensors(FRAMES, (40, 24))}, "does not say when its frames were taken"),
        ({"videos": None, **video_tensors(FRAMES, (64, 64))}, "past the limit of 3,072"),
        ({"pixel_attention_mask": torch.ones(1)}, "no pixel_attention_mask"),
        ({"videos": [FRAMES] * 30}, "images and videos alone take more"),
        ({"embeds": torch.zeros(1, 64), "embed_ranges": [(15, 16)]}, "embed_ranges after an image or video"),
    ],
)
def test_bad_media_is_refused(fields, message, checkpoint, start):
    with pytest.raises(RequestError, match=message):
        start(checkpoint(False)[0]).generate(replace(MIXED, **fields), PARAMS)


@pytest.mark.parametrize(
    "part, changes, message",
    [
        ("vision_config", {"deepstack_visual_indexes": [2, 0]}, "deepstack_visual_indexes"),
        ("vision_config", {"deepstack_visual_indexes": [0, 4]}, "deepstack_visual_indexes"),
        ("vision_config", {"out_hidden_size": 32}, "out_hidden_size"),
        ("vision_config", {"num_heads": 0}, "the tower's num_heads is 0"),
        ("text_config", {"rope_parameters": {"rope_theta": 100.0, "mrope_section": [8, 8]}}, "mrope_section"),
        ("text_config", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_configs_that_are_refused(part, changes, message, checkpoint, start, tmp_path):
    folder = checkpoint(True)[0]
    fields = json.loads((folder / "config.json").read_text())[part] | changes
    with pytest.raises(CheckpointError, match=message):
        start(copy_of(folder, tmp_path, **{part: fields}))
