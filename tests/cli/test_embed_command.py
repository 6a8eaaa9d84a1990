"""The `embed` command: files as people save them in, whole files out."""

import codecs
import csv
import io
import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertModel

from model_executor import Runner
from model_executor.cli import embed, main
from model_executor.cli.files import read_lines
from model_executor.cli.texts import Texts
from model_executor.core.errors import RequestError
from tests.support.adapters import by_hand
from tests.support.tiny import token_ids
from tests.support.tiny_pooling import CLS, SEP, assert_close, hidden_of, save_bert, save_modules, text_of, unit

TEXTS = ["one, two; three", 'a "naïve" 北京', "42"]
CSV = 'id,text\n1,"one, two; three"\n2,"a ""naïve"" 北京"\n3,42\n'
JSONL = "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
PLAIN = "\n".join(TEXTS) + "\n"
PROMPTS = [token_ids(length) for length in (3, 40, 1, 17, 40, 8, 5)]


def read_texts(path, kind=None, column=None):
    return list(Texts(str(path), lambda: read_lines(str(path)), kind, column))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The folder, and the hidden states of PROMPTS. Token 250 gives NaN."""
    folder = tmp_path_factory.mktemp("bert")
    reference = save_bert(folder)
    save_modules(folder, ("Pooling", {"pooling_mode": "mean"}), ("Normalize", None))
    weights = {key: value.clone() for key, value in reference.state_dict().items()}
    weights["embeddings.word_embeddings.weight"][250] = torch.nan
    save_file(weights, folder / "model.safetensors")
    return folder, [hidden_of(reference, [CLS, *prompt, SEP]) for prompt in PROMPTS]


@pytest.fixture
def command(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(embed, "BLOCK_TEXTS", 3)
    (tmp_path / "in.txt").write_text("\n".join(map(text_of, PROMPTS)))
    return lambda source, target, *more: main(
        ["embed", str(model[0]), "--device", "cpu", "--input", source, "--output", target, *more]
    )


def test_an_adapter_is_chosen_by_its_name(command, model, tmp_path):
    merged = by_hand(BertModel.from_pretrained(model[0]), tmp_path / "tuned", 4, ["query", "value"])
    assert command("in.txt", "out.npy", "--adapters", "{tuned: tuned}", "--adapter", "tuned") == 0
    expected = [unit(hidden_of(merged, [CLS, *prompt, SEP]).mean(0)) for prompt in PROMPTS]
    assert_close(torch.from_numpy(np.load("out.npy")), torch.stack(expected))
    assert command("in.txt", "other.npy", "--adapter", "tuned") == 2


@pytest.mark.parametrize(("name", "content"), [("a.txt", PLAIN), ("a.JSONL", JSONL), ("a.csv", CSV)])
@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.rstrip().encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: codecs.BOM_UTF16_BE + text.replace("\n", "\r").encode("utf-16-be"),
        lambda text: ("\n" + text.replace("\n", "\n \n")).encode("utf-16-le"),
    ],
    ids=["clean", "mark", "windows", "big-endian", "blank lines"],
)
def test_encodings_and_line_endings(name, content, save, tmp_path):
    (tmp_path / name).write_bytes(save(content))
    assert [each.text for each in read_texts(tmp_path / name)] == TEXTS


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", 'ID;Text\n7;a, b\n;\n8;"c\nd"\n9;e\n', [(2, "a, b", "7"), (4, "c\nd", "8"), (6, "e", "9")]),
        ("a.csv", 'Our texts, 2024\n\nid, text \n7, "a, b"\n', [(4, "a, b", "7")]),
        ("a.csv", "sep=;\ntext;id\na, b;1\ntext;id\nc;2\n", [(3, "a, b", "1"), (5, "c", "2")]),
        ("a.csv", "id,text\n1,a,\n2,b,\n", [(2, "a", "1"), (3, "b", "2")]),
        ("a.tsv", "text\na, b\n", [(2, "a, b", None)]),
        ("a.csv", "text\tid\na\t1\n", [(2, "a", "1")]),
        ("a.ndjson", '"a"\n\n{"id": 7, "Text": "b\u2028c"}\n', [(1, "a", None), (3, "b\u2028c", 7)]),
    ],
)
def test_tables_and_records(name, content, expected, tmp_path):
    (tmp_path / name).write_text(content, encoding="utf-8")
    assert read_texts(tmp_path / name) == expected


@pytest.mark.parametrize(
    ("name", "top", "texts"),
    [
        ("a.tsv", "text\n", ['"Hello" she said', '"Quoted"', "plain"]),
        ("a.tsv", "text\n", ['"Never closed', "plain"]),
        ("a.tsv", "text\n", ['"Quoted"', 'a "word" inside', '5"']),
        ("a.csv", "text\n", ["Dear Sir,", "text", "a, b; c", 'a "word" inside']),
        ("a.csv", "Our reviews\ntext\n", ["a", "text", "b"]),
        ("a.csv", 'Reviews\n""\nText\n', ["a", "b"]),
        ("a.csv", "# Exported: 2024-01-01\n# Source: shop\ntext\n", ["a", "b"]),
        ("a.tsv", "Reviews, 2024\ntext\n", ["a,", "b"]),
    ],
)
def test_texts_are_read_as_written(name, top, texts, tmp_path):
    (tmp_path / name).write_text(top + "\n".join(texts))
    assert [each.text for each in read_texts(tmp_path / name)] == texts


@pytest.mark.parametrize("texts", [['a "b" c', '"d"'], ["a\nb", "c\td"], ['"a"\n"b"\nc "d"']])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_that_a_spreadsheet_or_pandas_wrote(texts, quoting, tmp_path):
    with (tmp_path / "a.tsv").open("w", newline="") as file:
        csv.writer(file, "excel-tab", quoting=quoting).writerows([("id", "text"), *enumerate(texts)])
    assert [each.text for each in read_texts(tmp_path / "a.tsv")] == texts


@pytest.mark.parametrize(
    ("name", "content", "readings"),
    [
        ("a.tsv", 'id\ttext\n1\t"a"\n', {"--input-format tsv": ['"a"'], "--input-format csv": ["a"]}),
        (
            "a.tsv",
            'id\ttext\n1\t"a\n2\tb"\n',
            {"--input-format tsv": ['"a', 'b"'], "--input-format csv": ["a\n2\tb"]},
        ),
        ("a.tsv", 'text\n"""a"""\nb "c" d\n', {"--input-format tsv": ['"""a"""', 'b "c" d']}),
        ("a.csv", 'text\n"a" b\n', {"--input-format tsv": ['"a" b']}),
        ("a.csv", "cat\ntext\ndog\n", {"--input-format text": ["cat", "text", "dog"], "--column": ["dog"]}),
        ("a.csv", "a cat\ntext\ndog\n", {"--input-format text": ["a cat", "text", "dog"], "--column": ["dog"]}),
        ("a.csv", "cat\n\ntext\n\ndog\n", {"--input-format text": ["cat", "text", "dog"], "--column": ["dog"]}),
        ("a.csv", "Text\nid,text\n1,a\n", {"--input-format tsv": ["id,text", "1,a"]}),
    ],
)
def test_a_file_that_reads_two_ways_is_refused_until_a_flag_decides(name, content, readings, tmp_path):
    (tmp_path / name).write_text(content)
    for flag, texts in readings.items():
        with pytest.raises(RequestError, match=flag):
            read_texts(tmp_path / name)
        decided = {"column": "text"} if flag == "--column" else {"kind": flag.split()[1]}
        assert [each.text for each in read_texts(tmp_path / name, **decided)] == texts


@pytest.mark.parametrize(
    ("name", "content", "summary"),
    [
        ("a.txt", "{}\n\n{}\n", "Skipped 1 line (1 blank)"),
        ("a.jsonl", '\n"{}"\n \n"{}"\n', "Skipped 2 lines (2 blank)"),
        ("a.csv", "Title\nid,text\n1,{}\n,\nid,text\n2,{}", "3 lines (1 above the header, 1 blank, 1 repeating the"),
    ],
)
def test_rows_are_the_texts_and_skipped_lines_are_counted(name, content, summary, command, model, tmp_path, capsys):
    (tmp_path / name).write_text(content.format(*map(text_of, PROMPTS)))
    assert command(name, "out.npy") == 0 and summary in capsys.readouterr().err
    assert_close(torch.from_numpy(np.load("out.npy")), torch.stack([unit(each.mean(0)) for each in model[1][:2]]))


@pytest.mark.parametrize("target", ["out.npy", "new/out.safetensors", "out.jsonl"])
def test_outputs_keep_the_inputs_order(target, command, model, tmp_path):
    assert command("in.txt", target) == 0
    if target.endswith("jsonl"):
        records = [json.loads(line) for line in (tmp_path / target).read_text().splitlines()]
        assert [record["line"] for record in records] == list(range(1, 8))
        written = torch.tensor([record["embedding"] for record in records])
    else:
        written = torch.from_numpy(np.load(target)) if target.endswith("npy") else load_file(target)["embeddings"]
    assert_close(written, torch.stack([unit(hidden.mean(0)) for hidden in model[1]]))


def test_flags_and_ids(command, model, tmp_path):
    (tmp_path / "in.dat").write_text(f"id,body\nfirst,{text_of(PROMPTS[0])}\n")
    flags = "--input-format csv --column body --pooling cls --no-normalize --dimensions 5"
    assert command("in.dat", "out.jsonl", *flags.split()) == 0
    record = json.loads((tmp_path / "out.jsonl").read_text())
    assert record["id"] == "first"
    assert_close(torch.tensor(record["embedding"]), model[1][0][0, :5])


def test_an_empty_file_gives_no_rows(command, tmp_path):
    (tmp_path / "in.txt").write_text("\n")
    assert command("in.txt", "out.npy") == 0 and np.load("out.npy").shape == (0, 64)


def test_only_a_block_is_in_memory(command, monkeypatch):
    read, ahead, texts, whole = [], [], Texts.__iter__, Runner.embed

    def counted(self):
        read.clear()
        return (read.append(text) or text for text in texts(self))

    monkeypatch.setattr(Texts, "__iter__", counted)
    monkeypatch.setattr(Runner, "embed", lambda self, block, p: ahead.append(len(read)) or whole(self, block, p))
    assert command("in.txt", "out.npy") == 0 and ahead[1:] == [3, 6, 7]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"w5\nw6\n\nw7\nw8\nw250\nw9", "a.txt, line 6: The pooled output holds NaN"),
        ("a.txt", b"w5\ncaf\xe9\n", "line 2: it is not UTF-8"),
        ("a.jsonl", b'"w5"\n{"text": "w6"\n', "line 2: it is not one JSON value"),
        ("a.jsonl", b'"w5"\n{"body": "w6"}\n', "line 2: it has no 'text', only ['body']"),
        ("a.jsonl", b'{"text": null}\n', "line 1: its 'text' is None"),
        ("a.jsonl", b'{"text": "a", "text": "b"}\n', "line 1: the key 'text' is given twice"),
        ("a.jsonl", b'"w5"\n"\\ud800"\n', "line 2: The prompt is not valid Unicode"),
        ("a.json", b'["w5", "w6"]', "line 1: it must be a string or an object"),
        ("a.csv", b"id,body\n1,w5\n", "no header with a column 'text'"),
        ("a.csv", b"kind,body\nimage,w5\ntext,w6\nimage,w7\n", "no header with a column 'text'"),
        ("a.csv", b"id,text\n1,w5\n2,w6, w7\n", "line 3: it has more fields than the header"),
        ("a.csv", b"id,text\n1,Dear Sir,\n2,w5\n", "line 2: it has more fields than the header"),
        ("a.txt", "w5\n".encode("utf-16") + b"w", "it is not UTF-8 or UTF-16"),
        ("a.csv", b'id,text\n1,"w5\n2,w6\n', "line 2: it is not valid CSV"),
        ("a.csv", b"id,text\n1,\n", "line 2: its 'text' is ''"),
        ("a.csv", b"text,Text\na,b\n", "more than one 'text'"),
    ],
)
def test_a_bad_line_is_named_and_the_old_output_stays(name, content, message, command, tmp_path, capsys):
    (tmp_path / name).write_bytes(content)
    (tmp_path / "out.npy").write_bytes(b"old")
    assert command(name, "out.npy") == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.npy").read_bytes() == b"old"
    assert {path.name for path in tmp_path.iterdir()} == {"in.txt", name, "out.npy"}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("absent.txt", "out.npy"), "Cannot read absent.txt"),
        (("~absent.txt", "~out.npy"), "Cannot read ~absent.txt"),
        (("in.txt", "a" * 300 + ".npy"), "name too long"),
        (("in.txt", "out.pt"), "must end in one of .npy"),
        (("a.jsonl", "./a.jsonl"), "would replace the input"),
        (("in.txt", "in.txt/out.npy"), "Cannot write in.txt/out.npy"),
        (("in.txt", "out.npy", "--dimensions", "65"), "only 64"),
        (("in.txt", "new/out.npy", "--column", "body"), "pass --input-format csv"),
        (("in.txt", "out.npy", "--sampling", "{top_k: 1}"), "--sampling has no effect"),
        (("in.txt", "out.npy", "--no-allow-special-tokens"), "--allow-special-tokens has no effect"),
    ],
)
def test_bad_arguments(arguments, message, command, tmp_path, capsys):
    assert command(*arguments) == 2
    assert message in capsys.readouterr().err
    assert [path.name for path in tmp_path.iterdir()] == ["in.txt"]


def test_a_line_past_the_limit_is_refused_unread(command, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("model_executor.cli.files.MAX_LINE", 100)
    (tmp_path / "a.txt").write_bytes(b"w5\n" + b"w" * 100 + b"\xff")
    assert command("a.txt", "out.npy") == 2
    assert "line 2: it is longer than the limit of 100 characters" in capsys.readouterr().err


def test_standard_input_in_a_process_of_its_own(model, tmp_path):
    arguments = ["embed", model[0], "--device", "cpu", "--input", "-", "--output", tmp_path / "out.npy"]
    subprocess.run([sys.executable, "-m", "model_executor", *arguments], input=text_of(PROMPTS[0]).encode(), check=True)
    assert_close(torch.from_numpy(np.load(tmp_path / "out.npy")), unit(model[1][0].mean(0))[None])


def test_a_long_text_is_refused_or_cut(command, capsys):
    assert command("in.txt", "out.npy", "--max-model-len", "18") == 2
    assert "line 2: The text is too long" in capsys.readouterr().err
    assert command("in.txt", "out.npy", "--max-model-len", "18", "--truncate") == 0


@pytest.mark.parametrize("source", ["a.txt", "-"])
def test_a_long_text_is_refused_before_any_is_embedded(source, command, monkeypatch, tmp_path, capsys):
    content = ("w5\n" * 10 + "\n" + text_of(PROMPTS[1])).encode()
    (tmp_path / "a.txt").write_bytes(content)
    (tmp_path / "out.npy").write_bytes(b"old")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(content))))
    embedded = []
    whole = Runner.embed
    monkeypatch.setattr(Runner, "embed", lambda self, block, p: embedded.extend(block) or whole(self, block, p))
    assert command(source, "out.npy", "--max-model-len", "18") == 2
    message = capsys.readouterr().err
    assert f"{source}, line 12: The text is too long" in message and "--truncate" in message
    assert not embedded and (tmp_path / "out.npy").read_bytes() == b"old"
