"""Reasoning, calls and the `chat_template` setting on the command line."""

import io
import json
import sys

import pytest
from transformers import AutoTokenizer

from model_executor import Runner, SamplingParams
from model_executor.cli import main
from model_executor.config.settings import Settings, load_settings
from model_executor.core.errors import ConfigError
from model_executor.requests.admission import Admission
from tests.requests.test_formats import TOOLS
from tests.support.dialects import DIALECTS, Script, speaker
from tests.support.serving import user
from tests.support.tiny_text import with_tokenizer

FLAGS = ["--device", "cpu", "--no-warmup", "--kv-cache-tokens", "2k"]
THOUGHT = "Hm\n</think>\n<response>\nYes\n</response>\n"
CALL = '<tool_call>\n{"name": "find", "arguments": {"year": 1}}\n</tool_call>'
OWN = "{% for m in messages %}[{{ m.content }}]{% endfor %}"


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    return speaker(saved, tmp_path_factory.mktemp("speaker"), DIALECTS["ernie-thinking"])


@pytest.fixture
def cli(folder, capsys, monkeypatch):
    """cli(text that the model says, ...) -> the output and the errors. `cli.prompts` has what the model was asked."""
    tokenizer, script = AutoTokenizer.from_pretrained(folder), Script()

    def processors(_, request, *rest):
        run.prompts.append(tokenizer.decode(request.token_ids))
        return [script]

    def run(text, command, *arguments, stdin="", status=0):
        script.set(tokenizer.encode(text))
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin.encode()))))
        assert main([command, str(folder), *FLAGS, *arguments]) == status
        return capsys.readouterr()

    monkeypatch.setattr(Admission, "_processors", processors)
    run.prompts = []
    return run


def test_run_prints_the_reasoning_apart(cli):
    out, err = cli(THOUGHT, "run", "Hi")
    assert out == "Yes\n" and err.endswith("Hm\n\n")


def test_chat_hands_earlier_reasoning_to_the_template(cli):
    assert cli(THOUGHT, "chat", stdin="Hi\nMore\n").out == "Yes\nYes\n"
    assert cli.prompts[1] == f"<s>user:Hi</s><s>assistant:<think>\n{THOUGHT}</s><s>user:More</s><s>assistant:<think>\n"


def test_the_effort_reaches_the_template(cli):
    flags = ["--chat-template", OWN + "{{ reasoning_effort }} {{ enable_thinking }}", "--reasoning-effort", "none"]
    cli("Yes", "run", "Hi", *flags)
    cli("Yes", "chat", *flags, stdin="Hi\n")
    assert cli.prompts == ["[Hi]none False"] * 2
    for others in (["Hi", "--raw"], ["--input", "-"]):
        assert "--reasoning-effort has no effect" in cli("", "run", *others, *flags[2:], status=2).err


def test_a_batchs_lines_may_have_tools(cli):
    lines = [{"prompt": "Hi", "tools": TOOLS[:1]}, {"messages": [user("Hi")]}, {"prompt": [5], "tools": TOOLS}]
    lines.append({"prompt": "Hi", "tools": [{}]})
    out, _ = cli(THOUGHT + CALL, "run", "--input", "-", stdin="\n".join(map(json.dumps, lines)), status=2)
    called, plain, ids, bad = sorted(map(json.loads, out.splitlines()), key=lambda record: record["line"])
    assert (called["text"], called["reasoning"], called["content"]) == (THOUGHT + CALL, "Hm", "Yes")
    assert [call["function"] for call in called["tool_calls"]] == [{"name": "find", "arguments": '{"year": 1}'}]
    assert "tool_calls" not in plain and plain["content"].endswith(CALL)
    assert '"tools" needs the chat template' in ids["error"] and "tools[0]" in bad["error"]


def test_a_template_of_ones_own_also_decides_the_format(cli, tmp_path):
    (tmp_path / "own.jinja").write_text(OWN)
    assert cli("<think>Hm</think>Yes", "run", "Hi", "--chat-template", str(tmp_path / "own.jinja")).out == "HmYes\n"
    assert cli("<think>Hm</think>Yes", "run", "Hi", "--chat-template", OWN + "{# </think> #}").out == "Yes\n"
    assert cli.prompts == ["[Hi]", "[Hi]"]


def test_a_yaml_files_template_is_beside_it(tmp_path):
    (tmp_path / "own.jinja").write_text(OWN)
    (tmp_path / "model.yaml").write_text("model: a/b\nchat_template: own.jinja")
    assert load_settings(tmp_path / "model.yaml", {}).chat_template == OWN


@pytest.mark.parametrize(
    ("content", "cause"),
    [(json.dumps({"chat_template": OWN}), "not JSON"), (json.dumps(OWN), "not JSON"), (OWN.ljust(2**20 + 1), "1 MiB")],
    ids=["a config", "a value copied from it", "too large"],
)
def test_a_file_that_only_contains_a_template_is_refused(content, cause, tmp_path):
    (tmp_path / "given").write_text(content)
    with pytest.raises(ConfigError, match=cause):
        Settings("a/b", chat_template=tmp_path / "given")


def test_a_bad_template_is_refused_at_the_start(folder, saved, start, tmp_path):
    (tmp_path / "plain.txt").write_text("Hello")
    for given, cause in ((tmp_path / "absent", "can be read"), (tmp_path / "plain.txt", "holds a Jinja"), (1, "Jinja")):
        with pytest.raises(ConfigError, match=f"chat_template.*{cause}"):
            Settings("a/b", chat_template=given)
    with pytest.raises(ConfigError, match="not valid Jinja, at line 2"):
        start(folder, chat_template="Hi\n{% for %}")
    with pytest.raises(ConfigError, match="needs a tokenizer"):
        start(saved("llama")[0], chat_template=OWN)


def test_an_export_keeps_the_template(saved, tmp_path):
    base = with_tokenizer(saved("llama")[0], tmp_path / "base")
    assert main(["export", str(base), str(tmp_path / "out"), "--device", "cpu", "--chat-template", OWN]) == 0
    with Runner(tmp_path / "out", device="cpu", warmup=False, kv_cache_tokens=256) as runner:
        [result] = runner.chat([user("Hi")], SamplingParams(max_new_tokens=1))
        assert runner.tokenizer.decode(result.prompt_token_ids) == "[Hi]"
