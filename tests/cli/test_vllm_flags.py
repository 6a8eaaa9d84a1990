"""The flags of `vllm serve`."""

import re
from pathlib import Path

import pytest

from model_executor import __version__
from model_executor.cli import _parse, main, serve
from model_executor.cli.options import settings_of
from model_executor.cli.vllm_flags import FLAGS, Same
from model_executor.config.settings import Settings


def test_a_command_line_from_habit(capsys):
    line = (
        "serve org/model --tensor_parallel_size=2 --enable-expert-parallel --no-enable-prefix-caching "
        '--kv-cache-dtype fp8 --hf-overrides {"a_b":1} --enable-auto-tool-choice --tool-call-parser hermes '
        "--served-model-name a b --load-format dummy --uvicorn-log-level warning"
    )
    arguments = _parse(line.split())
    ours = {"tensor_parallel": 2, "expert_parallel": True, "prefix_caching": False, "weights": "random"}
    assert settings_of(arguments) == Settings(
        "org/model", quantization={"kv_cache": "fp8"}, config_overrides={"a_b": 1}, **ours
    )
    assert (arguments.served_model_name, arguments.log_level) == (["a", "b"], "warning")
    assert capsys.readouterr().err.count("is not needed") == 2


def test_every_value_in_the_table_is_one_of_ours():
    for spellings, meaning in FLAGS.items():
        for value in (meaning.values or ()) if isinstance(meaning, Same) else ():
            assert settings_of(_parse(["serve", "org/model", spellings.split()[0], value])).model == "org/model"


@pytest.mark.parametrize(
    ("line", "names"),
    [
        ("--served-model-name a org/model", ["a"]),
        ("--served-model-name a b org/model", ["a", "b"]),
        ("--model org/model --served-model-name a b", ["a", "b"]),
    ],
)
def test_the_model_may_stand_behind_its_names(line, names, monkeypatch):
    def started(settings):
        raise SystemExit(settings.model)

    monkeypatch.setattr(serve, "start_runner", started)
    arguments = _parse(["serve", "--port", "0", *line.split()])
    with pytest.raises(SystemExit, match="org/model"):
        serve.run(arguments)
    assert arguments.served_model_name == names


@pytest.mark.parametrize(
    ("flags", "advice"),
    [("-pp 2", "--tensor-parallel"), ("--enforce-eager", "Leave it out"), ("--kv-cache-dtype fp8_e5m2", "fp8_e4m3")],
)
def test_the_others_say_what_to_use(flags, advice, capsys):
    assert main(["serve", "org/model", *flags.split()]) == 2
    assert advice in capsys.readouterr().err


def test_the_seed_is_not_to_become_that_of_every_call(capsys):
    assert main(["serve", "org/model", "--seed", "0"]) == 2
    message = capsys.readouterr().err
    assert "Leave it out, or give a seed in each call" in message and "--sampling" not in message


def test_one_start_names_all_that_is_wrong(capsys):
    line = "serve org/model --enforce-eager --tensor-paralel-size 2 -dp 2 --made-up=hunter2"
    assert main(line.split()) == 2
    eager, replicas, misspelt, unknown = capsys.readouterr().err.splitlines()
    assert "--no-warmup" in eager and "replica" in replicas and misspelt.endswith("Did you mean --tensor-parallel?")
    assert unknown == "The flag --made-up is unknown. See --help."


def test_a_refused_flag_may_ask_for_what_is_done_anyway(capsys):
    arguments = _parse(["serve", "--generation-config", "auto", "-dp", "1", "-pp", "1", "org/model"])
    assert settings_of(arguments) == Settings("org/model")
    assert capsys.readouterr().err.count("is not needed") == 3


@pytest.mark.parametrize("model", ["org/model", "--model org/model"])
def test_a_second_key_behind_one_flag_is_neither_lost_nor_printed(model, capsys):
    assert main(f"serve {model} --api-key first hunter2".split()) == 2
    message = capsys.readouterr().err
    assert "repeat a flag" in message.lower() and "hunter2" not in message


def test_the_manual_lists_them_all():
    page = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()
    assert [" ".join(re.findall("`(.*?)`", cell)) for cell in re.findall(r"^\| (`-.*?) \|", page, re.M)] == list(FLAGS)


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"model-executor {__version__}\n"
