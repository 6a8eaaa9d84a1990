"""`run` and `chat`, as a user types them. What they print is compared with the Python interface."""

import io
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from safetensors.torch import load_file, save_file

from model_executor import Runner, SamplingParams
from model_executor.cli import COMMANDS, _parse, main
from model_executor.cli.options import settings_of
from tests.support import tiny_vl
from tests.support.tiny_text import copy_of, with_tokenizer

ROOT = Path(__file__).parents[2]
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
    for arguments in (["run", "Hi", "--system", "x"], ["run", "Hi", "--allow-special-tokens"], ["chat"]):
        status, _, err = cli(*arguments, config=base)
        assert status == 2 and "chat template" in err


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ([], "a prompt or --input"),
        (["Hi", "--input", "x"], "a prompt or --input"),
        (["Hi", "--output", "x"], "go with --input"),
        (["Hi", "--raw", "--system", "x"], "--raw"),
        (["Hi", "--raw", "--no-allow-special-tokens"], "--allow-special-tokens has no effect"),
        (["Hi", "--truncate"], "--truncate has no effect"),
        (["Hi", "--sampling", "{logprobs: 1}"], "logprobs has no effect"),
        (["--input", "x", "--sampling", "{return_hidden_states: true}"], "return_hidden_states has no effect"),
        (["--input", "x", "--overwrite"], "goes with --output"),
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


def test_only_a_flag_must_have_an_effect(cli, folder, says):
    assert "prompt_logprobs has no effect" in cli("chat", "--sampling", "{prompt_logprobs: 1}")[2]
    Path("shared.yaml").write_text(f"model: {folder}\ntruncate: true\nsampling: {{logprobs: 1}}")
    assert cli("run", "Hi", config="shared.yaml")[:2] == (0, says(asked("Hi")) + "\n")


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


def test_system_and_raw_apply_to_a_line_or_fail_it(cli, says):
    user = {"role": "user", "content": "Hi"}
    lines = ["Hi", {"messages": [user]}, {"messages": [{"role": "system", "content": "Own"}, user]}, {"prompt": [5]}]
    stdin = "\n".join(map(json.dumps, lines)).encode()
    results = records(cli("run", "--input", "-", "--system", "S", stdin=stdin)[1])
    assert results[1]["text"] == results[2]["text"] == says("<s>system:S</s>" + asked("Hi"))
    assert results[1]["prompt_tokens"] == results[2]["prompt_tokens"] == len("<system:S><user:Hi><assistant:")
    assert "--system" in results[3]["error"] and "--system" in results[4]["error"]
    results = records(cli("run", "--input", "-", "--raw", stdin=stdin)[1])
    assert (results[1]["text"], results[4]["text"]) == (says("Hi"), says([5]))
    assert "--raw" in results[2]["error"] and "--raw" in results[3]["error"]


def test_pictures_are_looked_for_beside_the_input_file(cli, tmp_path):
    tiny_vl.build().save_pretrained(tmp_path / "raw")
    image = "<|IMAGE_START|><|image@placeholder|><|IMAGE_END|>"
    config = with_tokenizer(tmp_path / "raw", tmp_path / "vl", template=image + "{{ messages[0].content[-1].text }}")
    Path("job").mkdir()
    Image.new("RGB", (56, 56), "red").save("job/a.png")
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}]}
    lines = {"prompt": "Hi", "images": ["a.png"]}, {"messages": [message]}
    Path("job/in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    status, out, _ = cli("run", "--input", "job/in.jsonl", config=config)
    assert status == 0 and [result["prompt_tokens"] for result in records(out).values()] == [8, 6]


def test_resuming_keeps_answers_and_redoes_failures_and_half_a_line(cli, says):
    source, output, arguments = Path("in.jsonl"), Path("out.jsonl"), ("--input", "in.jsonl", "--output", "out.jsonl")
    source.write_text('"a"\n{broken\n"c"\n"d"\n')
    assert cli("run", *arguments)[0] == 2
    output.write_bytes(output.read_bytes().replace(b'"length"', b'"kept"')[:-9])
    source.write_text('"a"\n"b"\n"c"\n"d"\n"e"\n')
    output.chmod(0o600)
    assert cli("run", *arguments)[0] == 0 and output.stat().st_mode & 0o777 == 0o600
    results = records(output.read_text("utf-8"))
    assert [results[number]["finish_reason"] == "kept" for number in range(1, 6)] == [True, False, True, False, False]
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


@pytest.fixture
def resume(cli):
    """Runs again a job that has answered lines 1, 3 and 4. A refusal must cost no loading, and change nothing."""
    Path("in.jsonl").write_text('"a"\n{broken\n"c"\n"d"\n')
    assert cli("run", "--input", "in.jsonl", "--output", "out.jsonl")[0] == 2
    Path("in.jsonl").write_text('"a"\n"b"\n"c"\n"d"\n')
    before = Path("out.jsonl").read_bytes()

    def run(*flags, source="in.jsonl", **options):
        status, _, err = cli("run", "--input", source, "--output", "out.jsonl", *flags, **options)
        if status:
            assert "--overwrite" in err and "Loading" not in err and Path("out.jsonl").read_bytes() == before
        else:
            assert sorted(records(Path("out.jsonl").read_text("utf-8")))[:4] == [1, 2, 3, 4]
        return err

    return run


def test_resuming_with_other_settings_is_refused(resume):
    assert "'max_new_tokens' set to 9, but this command has 'max_new_tokens' set to 5" in resume("--max-new-tokens=5")
    for name, flag in {
        "system": "--system=" + "long " * 20,
        "raw": "--raw",
        "dtype": "--dtype=bfloat16",
        "quantization": "--quantization=int8",
        "weights": "--weights=random",
        "max_model_len": "--max-model-len=30",
        "logit_bias": "--sampling={logit_bias: {5: -inf}}",
    }.items():
        assert f"'{name}' not set, but" in resume(flag)
    assert "already answers 3" in resume("--max-num-seqs=1", "--no-prefix-caching", "--kv-cache-tokens=1k")


def test_a_model_is_known_by_its_content(resume, folder, tmp_path):
    assert "another model" in resume(config=copy_of(folder, tmp_path / "config", rms_norm_eps=0.1))
    assert "another model" in resume(config=with_tokenizer(folder, tmp_path / "template", "{{ messages }}"))
    moved = copy_of_files(folder, tmp_path / "moved")
    weights = {name: tensor.clone() for name, tensor in load_file(moved / "model.safetensors").items()}
    weights["model.norm.weight"][3] += 1
    save_file(weights, moved / "model.safetensors", {"format": "pt"})
    assert "another model" in resume(config=moved)
    (copy_of_files(folder, moved) / "README.md").write_text("Notes")
    assert "already answers 3" in resume(config=moved)


def copy_of_files(folder, target):
    return shutil.copytree(folder, target, copy_function=shutil.copyfile, dirs_exist_ok=True)


@pytest.mark.parametrize("source", ["in.jsonl", "-"])
def test_resuming_with_another_input_is_refused(resume, source):
    for text, cause in [
        ('"a"\n', f"answers line 4, but {source} ends at line 1"),
        ("", "ends at line 0"),
        ('"a"\n"b"\n"c"\n"edited"\n', "another line 4"),
        ('"a"\n"b"\n\n"d"\n', "another line 3"),
        ('"a"\n"b"\n"c"\n"d"\n"e"\n"f"\n', "already answers 3"),
    ]:
        Path("in.jsonl").write_text(text)
        assert cause in resume(source=source, stdin=text.encode())
    assert len(records(Path("out.jsonl").read_text("utf-8"))) == 6


def test_results_without_made_with_still_resume(tmp_path):
    """Never make these files again: release 0.1.0 wrote them, and users have results like them."""
    data = ROOT / "tests" / "data"
    job = shutil.copytree(data / "results-v1", tmp_path / "job")
    source = job / "prompts.jsonl"
    output = job / "results.jsonl"
    _, *answers = output.read_bytes().splitlines()
    source.write_bytes(source.read_bytes().replace(b"promt", b"prompt"))
    flags = ["--device", "cpu", "--no-warmup", "--input", str(source), "--output", str(output)]
    assert main(["run", str(data / "exported-v1"), *flags]) == 0
    *kept, new = output.read_bytes().splitlines()
    assert kept == answers and json.loads(new)["line"] == 4
    assert json.loads(new)["token_ids"][:3] == json.loads(answers[1])["token_ids"]
    assert json.loads(new)["made_with"] == {"model": "#8f389da9"}  # Later releases must compute the same.


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_results_are_on_disk_as_they_finish_and_survive_a_signal(cli, folder, says, tmp_path, number):
    os.mkfifo(pipe := tmp_path / "pipe")
    flags = ["--input", pipe, "--output", tmp_path / "out.jsonl", "--max-num-seqs", "1"]
    with process("run", folder, *FLAGS, *flags) as child, pipe.open("w") as lines:
        print('"a"\n"b"\n{broken', file=lines, flush=True)
        assert any(line.startswith(b"line 3:") for line in child.stderr)
        child.send_signal(number)
        assert child.wait() == 128 + number and b"Traceback" not in child.stderr.read()
    assert sorted(os.listdir()) == ["out.jsonl", "pipe"]
    Path("in.jsonl").write_text('"a"\n"b"\n"c"\n')
    status, _, err = cli("run", "--input", "in.jsonl", "--output", "out.jsonl")
    assert status == 0 and "already answers 2 lines" in err
    texts = [result["text"] for result in records(Path("out.jsonl").read_text("utf-8")).values()]
    assert texts == [says(asked(text)) for text in "abc"]


def test_a_line_may_ask_for_several_samples(cli):
    line = {"prompt": "Hi", "temperature": 1, "seed": 4, "logprobs": 0, "prompt_logprobs": 0}
    lines = [line | {"n": 2}, line, line | {"seed": 5}, line | {"n": 0}]
    status, out, _ = cli("run", "--input", "-", stdin="\n".join(map(json.dumps, lines)).encode())
    both, first, second, bad = (record for _, record in sorted(records(out).items()))
    assert [sample["token_ids"] for sample in both["samples"]] == [first["token_ids"], second["token_ids"]]
    assert both["text"] == first["text"] != second["text"] and "samples" not in first
    assert "prompt_logprobs" in both.keys() - both["samples"][1].keys()
    assert status == 2 and bad["error"].startswith("n ")
