"""Weights that are not the usual file: an adapter beside it, or another that config.json names."""

import json

import pytest
import transformers
from safetensors.torch import load_file, save_file

from model_executor import CheckpointError
from model_executor.cli import main
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.testing import check_model
from tests.support.exporting import GREEDY, answer, exported
from tests.support.tiny import assert_matches, token_ids
from tests.support.tiny_pooling import write_json
from tests.support.tiny_text import copy_of


@pytest.fixture
def folder(saved, tmp_path):
    return copy_of(saved("llama")[0], tmp_path / "model")


def name_weights(folder, name):
    config = json.loads((folder / "config.json").read_text())
    write_json(folder / "config.json", config | {"transformers_weights": name})


def rename_weights(folder, sharded):
    """Put other weights beside model.safetensors, and name them in the config."""
    weights = {key: value * 1.5 for key, value in load_file(folder / "model.safetensors").items()}
    if not sharded:
        (folder / "tuned").mkdir()
        save_file(weights, folder / "tuned" / "last.safetensors")
        return name_weights(folder, "tuned/last.safetensors")
    shard_of = {key: f"tuned-{index % 2}.safetensors" for index, key in enumerate(weights)}
    for shard in set(shard_of.values()):
        save_file({key: value for key, value in weights.items() if shard_of[key] == shard}, folder / shard)
    write_json(folder / "tuned.safetensors.index.json", {"metadata": {}, "weight_map": shard_of})
    name_weights(folder, "tuned.safetensors.index.json")


@pytest.mark.parametrize("sharded", [False, True])
def test_the_weights_that_the_config_names_are_read(sharded, folder, start, tmp_path):
    usual = answer(start(folder))
    rename_weights(folder, sharded)
    reference = transformers.AutoModelForCausalLM.from_pretrained(folder)
    assert_matches(start(folder).generate(token_ids(9), GREEDY)[0], reference)
    assert answer(start(exported(folder, tmp_path / "export"))) == answer(start(folder)) != usual
    assert "transformers_weights" not in Checkpoint(str(tmp_path / "export")).config
    for weights in ("checkpoint", "random"):
        assert check_model(folder, device="cpu", weights=weights)[-1].passed
    (folder / "model.safetensors").write_bytes(b"")
    assert set(Checkpoint(str(folder)).tensor_names()) == set(reference.state_dict())


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("gone.safetensors", r"gone\.safetensors is missing"),
        ("gone.safetensors.index.json", r"gone\.safetensors\.index\.json is missing"),
        ("../model.safetensors", "transformers_weights names .* not a path inside"),
        ("adapter_model.bin", "no safetensors file"),
        (7, "transformers_weights names 7"),
    ],
)
def test_a_bad_name_is_refused(name, message, folder, start):
    name_weights(folder, name)
    with pytest.raises(CheckpointError, match=message):
        start(folder)


@pytest.mark.parametrize("command", [["run", "Hi"], ["inspect"], ["check"], ["export", "out"]])
@pytest.mark.parametrize("alone", [False, True])
def test_an_adapter_that_is_not_implemented_is_refused_by_name(command, alone, folder, capsys, monkeypatch):
    monkeypatch.chdir(folder.parent)
    write_json(folder / "adapter_config.json", {"peft_type": "LORA", "use_dora": True})
    if alone:
        (folder / "config.json").unlink()
    assert main([command[0], str(folder), *command[1:], "--device", "cpu"]) == 2
    assert "DoRA is not implemented" in capsys.readouterr().err
