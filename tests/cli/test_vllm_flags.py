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
        "--served-model-name a b --load-format dummy --uvicorn-log-level warning --mm-encoder-tp-mode data"
    )
    arguments = _parse(line.split())
    ours = {"tensor_parallel": 2, "expert_parallel": True, "prefix_caching": False, "weights": "random"}
    assert settings_of(arguments) == Settings(
        "org/model", quantization={"kv_cache": "fp8"}, config_overrides={"a_b": 1}, **ours
    )
    assert (arguments.served_model_name, arguments.log_level) == (["a", "b"], "warning")
    assert capsys.readouterr().err.count("is not needed") == 3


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
    [
        ("-pp 2", "--tensor-parallel"),
        ("--enforce-eager", "Leave it out"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e4m3"),
        ("--language-model-only", "--max-images 0"),
        ("--structured-outputs-config {}", "llguidance"),
        ("--skip-tokenizer-init", "takes token ids"),
        ("--api-server-count 4", "replicas"),
        ("--tokenizer-revision v2", "Use --revision"),
        ("--config-format mistral", "config.json"),
        ("--disable-sliding-window", "windows always apply"),
        ("--kv-transfer-config {}", "do not share"),
        ("--otlp-traces-endpoint collector", "/metrics"),
        ("-cc {}", "-cc is a flag of vLLM's"),
        ("--max-model-len 25.6k", "in digits, as 25600."),
        ("--max-model-len 1M", "in digits, as 1048576."),
        ("--max-num-batched-tokens 1m", "in digits, as 1000000."),
    ],
)
def test_the_others_say_what_to_use(flags, advice, capsys):
    assert main(["serve", "org/model", *flags.split()]) == 2
    assert advice in capsys.readouterr().err


@pytest.mark.parametrize(("given", "length"), [("-1", None), ("auto", None), ("32K", 32768)])
def test_vllms_lengths(given, length):
    assert settings_of(_parse(["serve", "org/model", "--max-model-len", given])).max_model_len == length


@pytest.mark.parametrize("flags", ["-q awq", "-q gptq_marlin", "--quantization compressed-tensors"])
def test_a_checkpoints_format_is_no_scheme(flags, saved, capsys):
    assert main(["serve", str(saved("llama")[0]), "--port", "0", "--device", "cpu", *flags.split()]) == 2
    assert "a quantised checkpoint needs no flag" in capsys.readouterr().err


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
