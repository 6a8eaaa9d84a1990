"""Several tokens a step, over HTTP."""

import json
import re

import pytest

from tests.support.serving import hosted
from tests.support.tiny_text import with_tokenizer


@pytest.mark.slow
def test_a_stream_ends_at_a_stop_string_among_drafts_and_metrics_count_them(saved, start, tmp_path):
    folder = with_tokenizer(saved("llama")[0], tmp_path)
    plain = start(folder)
    letters = dict.fromkeys(plain.client.tokenizer.encode("abc"), 30)
    body = {"prompt": "abc", "max_tokens": 60, "temperature": 0, "logit_bias": letters}
    with hosted(plain) as api:
        whole = api.post("/v1/completions", **body).json()["choices"][0]["text"]
    stop = max((whole[at : at + 6] for at in range(50)), key=whole.index)
    with hosted(start(folder, speculation="ngram")) as api:
        lines = api.post("/v1/completions", **body, stop=stop, stream=True).text.splitlines()
        counts = dict(re.findall(r"^model_executor_(\w+)_tokens_total (.*)", api.http.get("/metrics").text, re.M))
    pieces = [json.loads(line.removeprefix("data: "))["choices"][0] for line in lines if line.startswith("data: {")]
    assert "".join(piece["text"] for piece in pieces) == whole[: whole.index(stop)]
    assert pieces[-1]["finish_reason"] == "stop"
    assert 0 < float(counts["accepted"]) <= float(counts["drafted"])
