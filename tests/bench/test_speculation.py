"""The workloads that compare with and without drafts. Times are never asserted."""

import pytest

from model_executor.cli import main
from tests.bench.test_bench import bench
from tests.support.tiny_text import with_tokenizer


@pytest.mark.slow
def test_workloads_report_both_times_and_the_drafts(saved, tmp_path, capsys):
    folder = with_tokenizer(saved("llama")[0], tmp_path)
    flags = "--device", "cpu", "--dtype", "float32", "--max-num-seqs", "8", "--speculation", "ngram"
    code, report = bench(folder, capsys, *flags, "--workload", "decode8,decode8-drafts,draft-step1,rewrite")
    usual, *compared = report["results"]
    assert code == 0 and 0 < usual["drafted_tokens"] >= usual["accepted_tokens"]
    assert [row["workload"] for row in compared] == ["decode8-drafts", "draft-step1", "rewrite"]
    assert all(row["ratio"] == row["seconds"] / row["plain"] and row["drafted_tokens"] for row in compared)
    assert compared[-1]["same_tokens"]


def test_they_need_a_drafter(saved, capsys):
    assert main(["bench", str(saved("llama")[0]), "--workload", "rewrite"]) == 2
    assert "Set --speculation" in capsys.readouterr().err
