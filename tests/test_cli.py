"""`run` and `chat`, as a user types them. What they print is compared with the Python interface."""

import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from model_executor import Runner, SamplingParams
from model_executor.cli import COMMANDS, _parse, main
from model_executor.cli.options import settings_of
from tests import tiny_vl
from tests.tiny_text import with_tokenizer

ROOT = Path(__file__).parents[1]
FLAGS = ["--device", "cpu", "--no-warmup", "--kv-cache-tokens", "2k", "--temperature", "0", "--max-new-tokens", "9"]
GREEDY = SamplingParams(temperature=0, max_new_tokens=9)


@pytest.fixture(scope="module")
def folder(saved, tmp_path_factory):
    return with_tokenizer(saved("llama")[0], tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="module")
def says(folder):
    with Runner(folder, device="cpu", warmup=False, kv_cache_tokens=2048) as runner:
        yield lambda text: runner.generate(text, GREEDY)[0].text


@pytest.fixture
def cli(folder, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(command, *arguments, stdin=b"", config=folder):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(stdin))))
        return main([command, str(config), *FLAGS, *arguments]), *capsys.readouterr()

    return run


def asked(text):
    return f"<s>user:{text}</s><s>assistant:"


def records(text):
    lines = [json.loads(line, parse_constant=pytest.fail) for line in text.split("\n") if line]
    assert len({line["line"] for line in lines}) == len(lines)
    return {line["line"]: line for line in lines}


def process(*arguments):
    command = [sys.executable, "-m", "model_executor", *map(str, arguments)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, cwd=ROOT)


def test_help_needs_no_torch():
    script = f"""
import contextlib, sys
from model_executor.cli import main
for command in [[], *([name] for name in {COMMANDS!r})]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert not {{"torch", "transformers", "huggingface_hub"}} & set(sys.modules)
"""
    out = subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, text=True, cwd=ROOT).stdout
    assert out.count("usage: model-executor") == len(COMMANDS) + 1 and "--no-warmup" in out


def test_flags_override_the_file(tmp_path):
    (config := tmp_path / "c.yaml").write_text("model: a/b\nprefix_caching: no\nsampling: {top_k: 3, seed: 1}")

    def settings(*flags):
        return settings_of(_parse(["run", str(config), *flags]))

    assert (settings().warmup, settings().prefix_caching) == (True, False)
    for flags in (["--warmup", "false"], ["--warmup=no"], ["--no-warmup"], ["--no-warmup", "prompt"]):
        assert settings(*flags).warmup is False
    assert settings("--prefix-caching").prefix_caching is settings("--prefix-caching", "true").prefix_caching is True
    given = settings("--seed", "2", "--stop", "no", "--stop", "1", "--sampling", "{presence_penalty: 1}").sampling
    assert given == SamplingParams(top_k=3, seed=2, stop=["no", "1"], presence_penalty=1)


@pytest.mark.parametrize(
    "arguments, prompt",
    [
        (["Hi"], asked("Hi")),
        (["--raw", "Hi"], "Hi"),
        (["--system", "Be brief", "Hi"], "<s>system:Be brief</s>" + asked("Hi")),
        (["-"], asked("one\ntwo")),
        (["--", "-x"], asked("-x")),
    ],
)
def test_run(cli, says, arguments, prompt):
    status, out, err = cli("run", *arguments, stdin=b"one\r\ntwo\r\n")
    assert (status, out) == (0, says(prompt) + "\n") and "cut off" in err


def test_a_model_without_a_template_continues_the_text(cli, says, saved, tmp_path):
    base = with_tokenizer(saved("llama")[0], tmp_path / "base", template=None)
    assert cli("run", "Hi", config=base)[:2] == (0, says("Hi") + "\n")
    for arguments in (["run", "Hi", "--system", "x"], ["chat"]):
        status, _, err = cli(*arguments, config=base)
        assert status == 2 and "chat template" in err


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "a prompt or --input"),
        (["Hi", "--input", "x"], "a prompt or --input"),
        (["Hi", "--output", "x"], "go with --input"),
        (["Hi", "--raw", "--system", "x"], "--raw"),
        ([""], "empty"),
        (["Hi", "--top-p", "2"], "top_p is 2"),
        (["Hi", "--warmup", "maybe"], "true or false"),
        (["Hi", "--image", "cat.png"], "only text"),
        (["Hi", "--max-model-len", "8"], "too long"),
        (["Hi", "--sampling", json.dumps({"logit_bias": dict.fromkeys(range(256), "-inf")})], "token is banned"),
        (["--input", "absent.jsonl"], "Cannot read absent.jsonl"),
        (["--input", "absent.jsonl", "--output", "."], "folder"),
        (["--input", "~absent.jsonl", "--output", "~out.jsonl"], "Cannot read ~absent.jsonl"),
        (["--input", "-", "--output", "a" * 300], "name too long"),
    ],
)
def test_a_mistake_exits_with_2_and_its_cause(cli, arguments, cause):
    status, out, err = cli("run", *arguments)
    assert (status, out) == (2, "") and err.splitlines()[-1].startswith("error: ") and cause in err


def test_a_closed_pipe_is_quiet(folder):
    with process("run", folder, *FLAGS, "Hi") as child:
        child.stdout.close()
        lines = child.stderr.read().decode().splitlines()
    assert child.returncode == 141 and lines[-1].startswith("Ready in")


def test_chat_keeps_the_history_but_not_failed_turns(cli, says):
    typed = f"Hi\n\n{'long' * 300}\n/image cat.png\nLook\nMore\n/clear\nHi\n/exit\nunread\n"
    status, out, err = cli("chat", "--system", "S", stdin=typed.encode("utf-16"))
    history = "<s>system:S</s>" + asked("Hi")
    first = says(history)
    assert out == f"{first}\n{says(history + first + '</s>' + asked('More'))}\n{first}\n"
    assert status == 2 and "too long" in err and "only text" in err


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_batch(cli, says, encoding):
    lines = [
        {"id": "é", "prompt": "Héllo"},
        "A bare string",
        {"messages": [{"role": "user", "content": "Hi"}], "logprobs": 2, "prompt_logprobs": 0},
        {"prompt": [5, 6, 7]},
        {"ID": 5.0, "Prompt": "Hi", "max-new-tokens": "1"},
    ]
    Path("in.jsonl").write_bytes("\r\n\r\n".join(json.dumps(x, ensure_ascii=False) for x in lines).encode(encoding))
    assert cli("run", "--input", "in.jsonl", "--output", "new/out.jsonl")[:2] == (0, "")
    results = records(Path("new/out.jsonl").read_text("utf-8"))
    assert list(results) == [9, 1, 3, 5, 7]
    expected = map(says, (asked("Héllo"), asked("A bare string"), asked("Hi"), [5, 6, 7]))
    assert [results[number]["text"] for number in (1, 3, 5, 7)] == list(expected)
    assert (results[9]["id"], len(results[9]["token_ids"])) == (5, 1)
    assert results[1]["id"] == "é" and len(results[5]["logprobs"]) == 9 and results[5]["prompt_logprobs"][0] is None


def test_bad_lines_are_reported_by_number_and_the_rest_go_on(cli, says):
    bad = {
        b"{broken": "JSON",
        b"\xff\xfe!": "UTF-8",
        b"7": "must be a string",
        b'{"prompt": ""}': "empty",
        b'{"prompt": 7}': "token ids",
        b'{"prompt": [999]}': "out of range",
        b'{"promt": "Hi"}': "Did you mean 'prompt'",
        b'{"prompt": "a", "prompt": "b"}': "twice",
        b'{"prompt": "a", "Prompt": "b"}': "twice",
        b"[" * 10**6: "nested too deeply",
        b'{"prompt": "Hi", "top_p": 7}': "top_p",
        b'{"prompt": "Hi", "images": "a.png"}': "list of paths",
        b'{"prompt": "Hi", "images": ["' + b"a" * 5000 + b'"]}': "only text",
        b'{"messages": "Hi"}': "must be a list",
        b'{"id": "\\ud800"}': "either",
        b'{"id": NaN, "prompt": "Hi"}': '"id" must be',
    }
    status, out, err = cli("run", "--input", "-", stdin=b"\n".join([b'"first"', *bad, b'"last"']))
    results = records(out)
    assert status == 2 and f"{len(bad)} of the lines failed" in err
    for number, cause in enumerate(bad.values(), 2):
        assert cause in results[number]["error"] and f"line {number}: {results[number]['error']}" in err
    assert [results[number]["text"] for number in (1, len(bad) + 2)] == [says(asked("first")), says(asked("last"))]


def test_pictures_are_looked_for_beside_the_input_file(cli, tmp_path):
    tiny_vl.build().save_pretrained(tmp_path / "raw")
    image = "<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>"
    config = with_tokenizer(tmp_path / "raw", tmp_path / "vl", template=image)
    Path("job").mkdir()
    Image.new("RGB", (56, 56), "red").save("job/a.png")
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    lines = {"prompt": "Hi", "images": ["a.png"]}, {"messages": [message]}
    Path("job/in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, out, _ = cli("run", "--input", "job/in.jsonl", config=config)
    assert status == 0 and [result["prompt_tokens"] for result in records(out).values()] == [6, 6]


def test_resuming_keeps_answers_and_redoes_failures_and_half_a_line(cli, says):
    source, output, arguments = Path("in.jsonl"), Path("out.jsonl"), ("--input", "in.jsonl", "--output", "out.jsonl")
    source.write_text('"a"\n{broken\n"c"\n"d"\n')
    assert cli("run", *arguments, "--max-new-tokens", "2")[0] == 2
    output.write_bytes(output.read_bytes()[:-9])
    source.write_text('"a"\n"b"\n"c"\n"d"\n"e"\n')
    output.chmod(0o600)
    assert cli("run", *arguments)[0] == 0 and output.stat().st_mode & 0o777 == 0o600
    results = records(output.read_text("utf-8"))
    assert {number: len(result["token_ids"]) for number, result in results.items()} == {1: 2, 2: 9, 3: 2, 4: 9, 5: 9}
    assert results[2]["text"] == says(asked("b"))

    before = output.read_bytes()
    Path("odd.jsonl").write_text('{"line": "1", "checksum": 1}\n')
    source.write_text('"other"\n')
    for refused, cause in [
        (arguments, "answers another line 1"),
        (("--input", "out.jsonl", "--output", "in.jsonl"), "something else than results"),
        (("--input", "in.jsonl", "--output", "odd.jsonl"), "something else than results"),
        (("--input", "in.jsonl", "--output", "./in.jsonl", "--overwrite"), "the same file"),
    ]:
        status, _, err = cli("run", *refused)
        assert status == 2 and cause in err
    assert cli("run", *arguments, "--overwrite", "--model", "./absent")[0] == 2
    assert (output.read_bytes(), source.read_text()) == (before, '"other"\n')
    assert cli("run", *arguments, "--overwrite")[0] == 0
    assert [result["text"] for result in records(output.read_text("utf-8")).values()] == [says(asked("other"))]


def test_results_are_on_disk_as_they_finish_and_survive_ctrl_c(cli, folder, says, tmp_path):

    os.mkfifo(pipe := tmp_path / "pipe")
    flags = ["--input", pipe, "--output", tmp_path / "out.jsonl", "--max-num-seqs", "1"]
    with process("run", folder, *FLAGS, *flags) as child, pipe.open("w") as lines:
        print('"a"\n"b"\n{broken', file=lines, flush=True)
        assert any(line.startswith(b"line 3:") for line in child.stderr)
        child.send_signal(signal.SIGINT)
        assert child.wait() == 130 and b"Traceback" not in child.stderr.read()
    Path("in.jsonl").write_text('"a"\n"b"\n"c"\n')
    status, _, err = cli("run", "--input", "in.jsonl", "--output", "out.jsonl")
    assert status == 0 and "already answers 2 lines" in err
    texts = [result["text"] for result in records(Path("out.jsonl").read_text("utf-8")).values()]
    assert texts == [says(asked(text)) for text in "abc"]
