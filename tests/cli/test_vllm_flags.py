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


def test_the_manual_lists_them_all():
    page = (Path(__file__).parents[2] / "docs/from-vllm.md").read_text()
    assert [" ".join(re.findall("`(.*?)`", cell)) for cell in re.findall(r"^\| (`-.*?) \|", page, re.M)] == list(FLAGS)


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"model-executor {__version__}\n"
