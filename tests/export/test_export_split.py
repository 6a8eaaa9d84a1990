"""An exported folder, split over ranks."""

import pytest
import torch

from model_executor import CheckpointError, ConfigError
from model_executor.weights.slots import Slot, slots_of
from tests.support import tiny_delta
from tests.support.exporting import answer, exported
from tests.weights.test_sharding import assert_shares_add_up, both_ways, loaded

WIDE = {"num_hidden_layers": 2, "intermediate_size": 128, "moe_intermediate_size": 64, "moe_num_experts": 4}


@both_ways
@pytest.mark.parametrize("scheme", ["int8", "nvfp4"])
def test_packed_shares_add_up(saved, tmp_path, scheme, whole_experts):
    """With two shared experts, each of which has its own scales."""
    folder = exported(saved("ernie-moe", **WIDE)[0], tmp_path / "out", quantization=scheme)
    assert_shares_add_up(folder, 2, whole_experts)


def test_a_cut_through_a_group_is_refused(saved, tmp_path):
    folder = exported(saved("ernie-moe", **WIDE)[0], tmp_path / "out", quantization="int4")
    with pytest.raises(ConfigError, match="groups of 128, but a rank would take 32"):
        loaded(folder, 0, 2)


@pytest.mark.parametrize("family", ["llama-biases", "olmoe", "qwen3-next", "qwen3.5-moe"])
def test_a_rank_holds_what_it_would_of_the_original(saved, tmp_path, family):
    if family in tiny_delta.FAMILIES:
        tiny_delta.build(family).save_pretrained(original := tmp_path / "original")
    else:
        original = saved(family)[0]
    folder = exported(original, tmp_path / "out")
    ours, theirs = (slots_of(loaded(each, 1, 2)) for each in (folder, original))
    assert ours.keys() == theirs.keys()
    assert all(torch.equal(slot.view, theirs[name].view) for name, slot in ours.items() if isinstance(slot, Slot))


@pytest.mark.slow
def test_two_ranks_answer_as_one(saved, start, tmp_path):
    folder = exported(saved("ernie-moe", **WIDE)[0], tmp_path / "out", quantization="mxfp4")
    (tokens, logprobs), (expected_tokens, expected) = (answer(start(folder, tensor_parallel=n)) for n in (2, 1))
    assert tokens == expected_tokens
    assert logprobs == [pytest.approx(step, abs=1e-4) for step in expected]


def test_four_bit_floats_whose_bits_lie_otherwise_are_refused(saved, start, tmp_path):
    folder = exported(saved("ernie-moe", **WIDE)[0], tmp_path / "out", quantization="mxfp4")
    manifest = folder / "model_executor.json"
    manifest.write_text(manifest.read_text().replace('"arranged"', '"published"'))
    with pytest.raises(CheckpointError, match="which this release does not know"):
        start(folder)
