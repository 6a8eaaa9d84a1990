"""Today's families, written as plugins, against transformers."""

import ast
import sys
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from transformers.models.clip.image_processing_pil_clip import CLIPImageProcessorPil

from model_executor import ConfigError, Prompt, RequestError, SamplingParams, register_model
from model_executor.config.settings import Settings
from model_executor.layers import Linear, Shard
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.plugins import import_plugins
from model_executor.models.llama import Llama
from model_executor.testing import check_model
from tests.core.test_registry import restored_registries  # noqa: F401
from tests.support import families, plugin_models, tiny
from tests.support.tiny import BASE, assert_matches, assert_rows_match, logprobs_of, randomize, token_ids
from tests.support.tiny_text import copy_of

SOURCES = sorted(Path(families.__file__).parent.glob("[a-z]*.py"))
PLUGINS = [f"{families.__name__}.{path.stem}" for path in SOURCES]
IMAGE = 250
PARAMS = SamplingParams(seed=1, max_new_tokens=10, ignore_eos=True, logprobs=5)
SCORED = SamplingParams(seed=1, max_new_tokens=10, ignore_eos=True, logprobs=5, prompt_logprobs=5)

CLIP = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
CLIP |= {"image_size": 24, "patch_size": 4}
PIXELS = {"size": {"shortest_edge": 24}, "crop_size": {"height": 24, "width": 24}}


@pytest.fixture(autouse=True)
def plugins(restored_registries):  # noqa: F811
    import_plugins(PLUGINS)
    yield
    for name in PLUGINS:
        del sys.modules[name]


@pytest.fixture(scope="module")
def llava(tmp_path_factory):
    """A folder, and the transformers model that wrote it."""
    folder = tmp_path_factory.mktemp("llava")
    config = transformers.LlavaConfig(text_config=dict(BASE), vision_config=dict(CLIP), image_token_index=IMAGE)
    reference = randomize(transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager"))
    reference.save_pretrained(folder)
    CLIPImageProcessorPil(**PIXELS).save_pretrained(folder)
    return folder, reference


@pytest.mark.parametrize("path", [*SOURCES, Path(plugin_models.__file__)], ids=lambda path: path.stem)
def test_a_plugin_uses_public_names_alone(path):
    public = ("model_executor", "model_executor.layers", "model_executor.models")
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("model_executor") for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("model_executor"):
            assert node.module in public
            assert {alias.name for alias in node.names} <= set(import_module(node.module).__all__)
        elif isinstance(node, ast.Attribute) and node.attr.startswith("_") and node.attr != "__init__":
            assert f"def {node.attr}(" in path.read_text()


def picture(width, height):
    return Image.fromarray(np.random.default_rng(width).integers(0, 256, (height, width, 3), dtype=np.uint8))


IMAGES = [picture(50, 30), picture(70, 110)]
WITH_IMAGES = [*token_ids(5), IMAGE, 7, IMAGE, 8]


def transformers_pixels():
    return dict(CLIPImageProcessorPil(**PIXELS)(IMAGES, return_tensors="pt"))


def assert_matches_with_images(result, reference):
    prompt = result.prompt_token_ids
    expected = logprobs_of(reference, prompt + result.token_ids, **transformers_pixels())[:-1]
    assert len(result.token_ids) == 10
    assert_rows_match(result.logprobs, result.token_ids, expected[len(prompt) - 1 :], 1e-3)
    if result.prompt_logprobs is not None:
        assert_rows_match(result.prompt_logprobs[1:], prompt[1:], expected[: len(prompt) - 1], 1e-3)


def test_images_in_chunks_beside_text_and_from_the_prefix_cache(llava, start, device):
    folder, reference = llava
    runner = start(folder, device=device, max_num_batched_tokens=19, warmup=True)
    text, cold = runner.generate([token_ids(9), Prompt(token_ids=WITH_IMAGES, images=IMAGES)], SCORED)
    assert_matches(text, reference)
    assert_matches_with_images(cold, reference)
    (again,) = runner.generate(Prompt(token_ids=WITH_IMAGES, images=IMAGES), PARAMS)
    assert again.cached_tokens == 64  # It ends inside the second image.
    (ready,) = runner.generate(Prompt(token_ids=cold.prompt_token_ids, **transformers_pixels()), PARAMS)
    for result in (again, ready):
        assert_matches_with_images(result, reference)
    assert [run.size for run in runner.warmup_report if run.kind == "vision"] == [36]


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"images": IMAGES[:1]}, r"2 image placeholder\(s\) but 1 image"),
        ({"images": [b"no picture", IMAGES[0]]}, "damaged"),
        ({"pixel_values": torch.zeros(4, 96)}, r"must be \[images, 3, 24, 24\]"),
        ({"images": IMAGES, "videos": [IMAGES]}, "no videos"),
    ],
)
def test_bad_media_is_refused(fields, message, llava, start):
    with pytest.raises(RequestError, match=message):
        start(llava[0]).generate(Prompt(token_ids=WITH_IMAGES, **fields), PARAMS)


def test_check_passes_with_fewer_layers(llava):
    findings = check_model(llava[0], weights="random", num_layers=2, device="cpu")
    assert {"layer 1", "logits", "decoding"} <= {finding.place for finding in findings}


@pytest.mark.slow
def test_two_ranks(llava, start):
    folder, reference = llava
    share = build_model(Settings(str(folder)), Checkpoint(str(folder)), Shard(1, 2))
    assert len(share.embed_tokens.weight) == 128
    assert share.layers[0].self_attn.o_proj.weight.shape[1] == 2 * share.config.head_dim
    runner = start(folder, tensor_parallel=2, plugins=PLUGINS, max_num_batched_tokens=23)
    assert_matches_with_images(runner.generate(Prompt(token_ids=WITH_IMAGES, images=IMAGES), SCORED)[0], reference)


def test_a_wider_residual_stream_keeps_the_vocabulary_split(saved, start, tmp_path, device):
    folder = str(copy_of(saved("llama")[0], tmp_path, architectures=["TwoStreamForCausalLM"]))
    runner = start(folder, device=device, max_num_batched_tokens=23, warmup=True)
    assert_matches(runner.generate(token_ids(50), SCORED)[0], saved("llama")[1])
    assert len(build_model(Settings(folder), Checkpoint(folder), Shard(0, 2)).lm_head.weight) == 128


@pytest.mark.slow
def test_a_layer_that_says_how_it_is_split_and_packed(saved, start, tmp_path):
    llama, reference = saved("llama", intermediate_size=98)
    folder = str(copy_of(llama, tmp_path, architectures=["OwnMLPForCausalLM"]))
    settings = Settings(folder, quantization="int8")
    mlp = build_model(settings, Checkpoint(folder), Shard(1, 2)).layers[0].mlp
    assert (mlp.up.shape, mlp.down.shape, mlp.down.data.dtype) == ((49, 64), (64, 49), torch.int8)
    with pytest.raises(ConfigError, match="MLPs of width 98"):
        build_model(settings, Checkpoint(folder), Shard(0, 4))
    (split,) = start(folder, tensor_parallel=2, plugins=PLUGINS).generate(token_ids(30), SCORED)
    assert_matches(split, reference)
    ours, built_in = (start(each, quantization="int8").generate(token_ids(30), SCORED)[0] for each in (folder, llama))
    assert ours.logprobs == [pytest.approx(row, abs=1e-4) for row in built_in.logprobs]


@pytest.mark.parametrize("stored, ranks", [(False, 1), (True, 1), (False, 2)])
def test_a_tied_head_keeps_its_bias(stored, ranks, start, tmp_path):
    @register_model("Biased")
    class Biased(Llama):
        def __init__(self, config):
            super().__init__(config)
            self.lm_head = Linear(config.hidden_size, config.vocab_size, bias=True)

    reference = tiny.build("llama", tie_word_embeddings=True)
    reference.lm_head.bias = torch.nn.Parameter(torch.linspace(-2, 2, tiny.VOCAB))
    reference.save_pretrained(tmp_path / "llama")
    folder = copy_of(tmp_path / "llama", tmp_path / "biased", architectures=["Biased"])
    runner = start(folder, tensor_parallel=ranks, state_dict=reference.state_dict() if stored else None)
    assert_matches(runner.generate(token_ids(20), SCORED)[0], reference)
