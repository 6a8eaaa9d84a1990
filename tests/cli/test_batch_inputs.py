"""`run --input`: OpenAI's lines, the user's own columns, a slow pipe and a full disk."""

# ruff: noqa: F811
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from openai.types import Completion, CreateEmbeddingResponse
from openai.types.chat import ChatCompletion

from tests.cli.test_cli import FLAGS, ROOT, asked, cli, folder, records, says  # noqa: F401
from tests.support.adapters import ATTENTION, by_hand


def jsonl(*lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


def call(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "gpt-4o-mini", **body}}


def test_openais_lines_get_openais_results_and_are_resumed(cli, says):
    messages = [{"role": "user", "content": "Hi"}]
    Path("in.jsonl").write_bytes(
        jsonl(
            call("chat", "/v1/chat/completions", messages=messages, n=2),
            call("text", "/v1/completions", prompt="Once"),
            call("vector", "/v1/embeddings", input=["a", "b"]),
            call("stream", "/v1/chat/completions", messages=messages, stream=True),
            call("route", "/v1/chat/completion", messages=messages),
        )
    )
    for resumed in (False, True):
        status, _, err = cli("run", "--input", "in.jsonl", "--output", "out.jsonl")
        assert status == 2 and "2 of the lines failed" in err and ("answers 3 lines" in err) == resumed
    results = {each["custom_id"]: each for each in records(Path("out.jsonl").read_text()).values()}
    bodies = {name: each["response"]["body"] for name, each in results.items() if each["error"] is None}
    choices = ChatCompletion.model_validate(bodies["chat"]).choices
    assert [choice.message.content for choice in choices] == [says(asked("Hi")).lstrip()] * 2
    assert Completion.model_validate(bodies["text"]).choices[0].text == says("Once")
    assert len(CreateEmbeddingResponse.model_validate(bodies["vector"]).data) == 2
    assert results["stream"]["response"]["status_code"] == 400
    assert "/v1/chat/completions" in results["route"]["error"]["message"]


def test_only_the_columns_that_keep_names_are_carried_through(cli):
    lines = jsonl({"prompt": "Hi", "Gold-Label": [1], "n2": "007"}, {"prompt": "", "n2": 5}, {"prompt": "Hi", "x": 1})
    status, out, _ = cli("run", "--input", "-", "--keep", "Gold-Label", "--keep", "n2", "--keep", "prompt", stdin=lines)
    good, empty, unknown = (records(out)[number] for number in (1, 2, 3))
    assert status == 2 and (good["Gold-Label"], good["n2"], good["prompt"]) == ([1], "007", "Hi") and good["text"]
    assert empty["n2"] == 5 and "empty" in empty["error"] and "'x' is unknown" in unknown["error"]
    status, _, err = cli("run", "--input", "-", "--keep", "text", stdin=lines)
    assert status == 2 and "key of the results" in err


def test_an_openai_line_keeps_its_own_id(cli):
    line = call("a", "/v1/completions", prompt="Once") | {"id": "007"}
    status, out, _ = cli("run", "--input", "-", "--keep", "id", stdin=jsonl(line))
    assert status == 0 and records(out)[1]["id"] == "007"


@pytest.mark.parametrize("keep", [[], ["--keep", "custom_id"]])
def test_an_openai_line_names_the_key_that_it_lacks(cli, keep):
    whole = call("r7", "/v1/completions", prompt="Once")
    lines = [{key: value for key, value in whole.items() if key != lacking} for lacking in ("body", "url")]
    status, out, _ = cli("run", "--input", "-", *keep, stdin=jsonl(*lines))
    assert status == 2
    for number, lacking in enumerate(("body", "url"), 1):
        result = records(out)[number]
        assert (result["custom_id"], result["response"]["status_code"]) == ("r7", 400)
        assert result["error"]["message"] == f'"{lacking}" is missing. A line of OpenAI\'s needs "url" and "body".'


def test_a_line_of_kept_columns_lacks_its_prompt(cli):
    _, out, _ = cli("run", "--input", "-", "--keep", "method", stdin=jsonl({"method": "a"}))
    assert '"prompt" or "messages"' in records(out)[1]["error"]


def test_columns_may_be_called_as_the_keys_of_openais_lines(cli, says):
    page = {"url": "a/b", "body": "A page."}
    status, out, _ = cli("run", "--input", "-", "--keep", "url", "--keep", "body", stdin=jsonl({"prompt": "Hi"} | page))
    assert status == 0 and records(out)[1].items() >= (page | {"text": says(asked("Hi"))}).items()


def test_an_openai_line_without_a_model_gets_the_adapter_of_the_flag(cli, saved, tmp_path):
    by_hand(saved("llama")[1], tmp_path / "sql", 4, ATTENTION)
    models = [None, "sql", "law"]
    lines = [call("", "/v1/completions", prompt="Once", model=model) | {"method": "post"} for model in models]
    _, out, _ = cli("run", "--input", "-", "--adapters", "{sql: sql}", "--adapter", "sql", stdin=jsonl(*lines))
    left_out, named, unknown = (records(out)[number]["response"] for number in (1, 2, 3))
    assert left_out["body"]["model"] == "sql" and left_out["body"]["choices"] == named["body"]["choices"]
    assert unknown["status_code"] == 404


def command(folder, *arguments):
    return [sys.executable, "-m", "model_executor", "run", str(folder), *FLAGS, *arguments]


@pytest.mark.slow
@pytest.mark.parametrize("interrupted", [False, True])
def test_a_pipes_lines_are_answered_as_they_arrive(folder, says, interrupted):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command(folder, "--input", "-", "--raw"), cwd=ROOT, **pipes) as child:
        for text in ("Hi", "Once"):
            child.stdin.write(jsonl(text) + b"\n")
            child.stdin.flush()
            assert json.loads(child.stdout.readline())["text"] == says(text)
        child.send_signal(signal.SIGTERM) if interrupted else child.stdin.close()
        assert child.wait() == (143 if interrupted else 0), child.stderr.read()


@pytest.mark.slow
@pytest.mark.parametrize("arguments", [["Hi"], ["--input", "-"]])
def test_a_full_disk_on_standard_output_is_one_message(folder, arguments):
    with open("/dev/full", "w") as full:
        ended = subprocess.run(
            command(folder, *arguments), input='"Hi"\n', stdout=full, stderr=subprocess.PIPE, text=True, cwd=ROOT
        )
    last = ended.stderr.splitlines()[-1]
    assert ended.returncode == 2 and last.startswith("error: Cannot write") and "No space left" in last


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", ["--version", "--help", "serve --help"])
def test_help_and_the_version_report_a_full_disk_too(arguments, unbuffered, monkeypatch):
    monkeypatch.setenv("PYTHONUNBUFFERED", unbuffered)
    line = [sys.executable, "-m", "model_executor", *arguments.split()]
    with open("/dev/full", "w") as full:
        ended = subprocess.run(line, stdout=full, stderr=subprocess.PIPE, text=True, cwd=ROOT)
    assert (ended.returncode, ended.stderr) == (2, "error: Cannot write the output: No space left on device.\n")
