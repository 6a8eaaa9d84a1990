"""Other people's programs, against the server and the runner. They come with the extra `integrations`."""

import json
import os
import subprocess
import sys

import pydantic
import pytest
import torch
import transformers

from model_executor import Runner, SamplingParams
from tests.support.serving import ROOT, hosted, user
from tests.support.tiny_text import with_tokenizer

pytestmark = pytest.mark.slow

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMALL = {"device": "cpu", "dtype": "float32", "warmup": False, "kv_cache_tokens": 2048}
QUESTION = "What is the capital of France?"
TEXTS = ["A dog runs in the park.", "Paris is the capital of France.", "Stocks fell on Monday."]


@pytest.fixture(scope="module")
def smol():
    with Runner(SMOL, **SMALL) as runner, hosted(runner) as api:
        yield api


def test_the_evaluation_harness_scores_as_it_does_with_transformers(smol):
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    ours = LocalCompletionsAPI(base_url=f"{smol.url}/v1/completions", model="m", tokenizer_backend="remote")
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32)
    theirs = HFLM(model, tokenizer=transformers.AutoTokenizer.from_pretrained(SMOL))
    start = "The capital of France is"
    choices = [Instance("loglikelihood", {}, (start, ending), 0) for ending in (" Paris", " a large dog")]
    for (our, our_greedy), (their, their_greedy) in zip(
        *(lm.loglikelihood(choices) for lm in (ours, theirs)), strict=True
    ):
        assert our == pytest.approx(their, abs=2e-3) and our_greedy == their_greedy
    asked = [Instance("generate_until", {}, (start, {"until": ["."], "max_gen_toks": 8, "do_sample": False}), 0)]
    assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_langchain_chats_streams_and_gets_a_structured_answer(smol):
    langchain = pytest.importorskip("langchain_openai")

    class City(pydantic.BaseModel):
        coastal: bool

    chat = langchain.ChatOpenAI(base_url=f"{smol.url}/v1", api_key="none", model="m", temperature=0, max_tokens=16)
    answer = chat.invoke(QUESTION).content
    assert "Paris" in answer and "".join(chunk.content for chunk in chat.stream(QUESTION)) == answer
    assert isinstance(chat.with_structured_output(City).invoke(QUESTION), City)
    (call,) = chat.bind_tools([City], tool_choice="City").invoke(QUESTION, max_tokens=64).tool_calls
    assert call["name"] == "City" and City(**call["args"])


def test_langchain_embeds():
    langchain = pytest.importorskip("langchain_openai")
    with Runner("sentence-transformers/all-MiniLM-L6-v2", **SMALL) as runner, hosted(runner) as api:
        options = {"base_url": f"{api.url}/v1", "api_key": "none", "model": "m", "check_embedding_ctx_length": False}
        vectors = langchain.OpenAIEmbeddings(**options).embed_documents(TEXTS)
        torch.testing.assert_close(torch.tensor(vectors), runner.embed(TEXTS))


def test_coheres_client_finds_an_answer_at_the_end_of_a_long_document():
    cohere = pytest.importorskip("cohere")
    long = "Stocks fell on Monday. " * 110 + TEXTS[1]
    with Runner("cross-encoder/ms-marco-MiniLM-L6-v2", **SMALL) as runner, hosted(runner) as api:
        client = cohere.ClientV2(api_key="none", base_url=api.url)
        asked = {"model": "m", "query": QUESTION, "documents": [TEXTS[0], long, "France is a country."], "top_n": 1}
        assert [each.index for each in client.rerank(**asked).results] == [1]
        assert [each.index for each in client.rerank(**asked, max_tokens_per_doc=100).results] == [2]


def test_the_ray_example_on_a_local_cluster(saved, tmp_path):
    pytest.importorskip("ray.data")
    folder = with_tokenizer(saved("llama")[0], tmp_path / "model")
    settings = {"model": str(folder), **SMALL, "sampling": {"temperature": 0}}
    (tmp_path / "model.yaml").write_text(json.dumps(settings))
    prompts = [*TEXTS, "too long " * 2000]
    (tmp_path / "in.jsonl").write_text("\n".join(json.dumps({"row": i, "prompt": p}) for i, p in enumerate(prompts)))
    paths = [str(tmp_path / name) for name in ("model.yaml", "in.jsonl", "out")]
    command = [
        sys.executable,
        "examples/ray_batch.py",
        *paths,
        "--workers",
        "2",
        "--gpus",
        "0",
        "--max-new-tokens",
        "6",
    ]
    local = {"RAY_ADDRESS": "local", "RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    local["RAY_OVERRIDE_RESOURCES"] = '{"CPU": 4}'  # Reading and writing need one beside the workers'.
    subprocess.run(command, cwd=ROOT, env=os.environ | local, check=True)
    lines = [line for path in (tmp_path / "out").iterdir() for line in path.read_text().split("\n") if line]
    *good, bad = sorted(map(json.loads, lines), key=lambda row: row["row"])
    with Runner(**settings) as runner:
        expected = runner.chat([[user(text)] for text in TEXTS], SamplingParams(max_new_tokens=6))
    assert [row["answer"] for row in good] == [result.content for result in expected]
    assert bad["finish_reason"] == "error" and "too long" in bad["error"]
