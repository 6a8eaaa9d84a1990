"""What the pooling routes refuse, and how they cut long texts."""

import openai
import pytest
import torch
import transformers

from model_executor.requests import cutting
from tests.support.serving import hosted
from tests.support.tiny import token_ids
from tests.support.tiny_pooling import hidden_of, save_bert, text_of, unit

SHORT, LONG = text_of(token_ids(5)), text_of(token_ids(200))


def embed(api, texts, **fields):
    return api.client.embeddings.create(model="m", input=texts, extra_body=fields)


@pytest.mark.parametrize("labels", [2, 3])
def test_a_classifier_with_several_labels_does_not_rerank(start, tmp_path, labels):
    save_bert(tmp_path, "BertForSequenceClassification", num_labels=labels)
    with hosted(start(tmp_path)) as api:
        answer = api.post("/v1/rerank", query=SHORT, documents=[SHORT])
    assert answer.status_code == 400 and "classifier with several labels" in answer.json()["error"]["message"]


def test_a_long_text_is_refused_with_its_place_and_the_way_to_cut_it(start, tmp_path):
    save_bert(tmp_path)
    with hosted(start(tmp_path)) as api:
        with pytest.raises(openai.BadRequestError, match=r"input\[1\]: .* 202 tokens.* 128.*truncate"):
            embed(api, [SHORT, LONG])
        for query, documents, place in ((SHORT, [SHORT, LONG], "documents[1]"), (LONG, [SHORT], "query")):
            assert api.post("/v1/rerank", query=query, documents=documents).json()["error"]["param"] == place
        for fields in ({"truncate": "yes"}, {"truncate_prompt_tokens": 0}, {"truncate_prompt_tokens": 1.5}):
            with pytest.raises(openai.BadRequestError, match=f"{next(iter(fields))} is"):
                embed(api, SHORT, **fields)
    with hosted(start(tmp_path, truncate=True)) as api:
        assert embed(api, LONG).usage.prompt_tokens == 128
        with pytest.raises(openai.BadRequestError, match="too long"):
            embed(api, LONG, truncate=False)


CUTS = [({"truncate": True}, 128), ({"truncate_prompt_tokens": -1}, 128), ({"truncate_prompt_tokens": 20}, 20)]


@pytest.mark.parametrize(("fields", "limit"), CUTS)
def test_a_cut_text_has_the_embedding_of_transformers(start, tmp_path, fields, limit):
    reference, tokenizer = save_bert(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    with hosted(start(tmp_path)) as api:
        answer = embed(api, [SHORT, LONG], **fields)
    expected = hidden_of(reference, tokenizer.encode(LONG, truncation=True, max_length=limit))[0]
    torch.testing.assert_close(unit(torch.tensor(answer.data[1].embedding)), unit(expected), rtol=0, atol=1e-4)
    assert (answer.usage.prompt_tokens, answer.usage.truncated_inputs) == (7 + limit, 1)


@torch.no_grad()
@pytest.mark.parametrize(("fields", "limit"), CUTS)
def test_a_cut_pair_has_the_score_of_transformers(start, tmp_path, fields, limit):
    reference = save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    tokenizer, body = transformers.AutoTokenizer.from_pretrained(tmp_path), {"query": SHORT, "documents": [LONG]}
    with hosted(start(tmp_path)) as api:
        assert api.post("/v1/rerank", **body).json()["error"]["param"] == "documents[0]"
        (result,) = api.post("/v1/rerank", **body, **fields).json()["results"]
    pair = tokenizer(SHORT, LONG, truncation=True, max_length=limit, return_tensors="pt", return_token_type_ids=True)
    assert result["relevance_score"] == pytest.approx(reference(**pair).logits.sigmoid().item(), abs=1e-4)


@torch.no_grad()
def test_a_score_may_be_the_logit_and_a_top_of_zero_is_all(start, tmp_path):
    reference = save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    logit = reference(**tokenizer(SHORT, SHORT, return_tensors="pt", return_token_type_ids=True)).logits.item()
    with hosted(start(tmp_path)) as api:
        (scored,) = api.post("/score", queries=SHORT, documents=SHORT, use_activation=False).json()["data"]
        ranked = api.post("/v2/rerank", query=SHORT, documents=[SHORT] * 2, top_n=0, use_activation=False).json()
    scores = [scored["score"], *(each["relevance_score"] for each in ranked["results"])]
    assert scores == pytest.approx([logit] * 3, abs=1e-4)


@torch.no_grad()
def test_classify_names_the_label_of_transformers(start, tmp_path):
    reference = save_bert(tmp_path, "BertForSequenceClassification", id2label={0: "no", 1: "maybe", 2: "yes"})
    tokenizer, texts = transformers.AutoTokenizer.from_pretrained(tmp_path), [SHORT, ""]
    with hosted(start(tmp_path)) as api:
        entries = api.post("/classify", input=texts).json()["data"]
        raw = api.post("/pooling", input=texts, use_activation=False).json()["data"]
    for text, entry, pooled in zip(texts, entries, raw, strict=True):
        logits = reference(**tokenizer(text, return_tensors="pt")).logits[0]
        assert (entry["label"], entry["num_classes"]) == (reference.config.id2label[int(logits.argmax())], 3)
        assert entry["probs"] == pytest.approx(logits.softmax(0).tolist(), abs=1e-4)
        assert pooled["data"] == pytest.approx(logits.tolist(), abs=1e-4)


def test_an_embedder_pools_tokens_scores_by_cosine_and_takes_an_empty_text(start, tmp_path):
    reference, tokenizer = save_bert(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    short, empty = (hidden_of(reference, tokenizer.encode(text)) for text in (SHORT, ""))
    with hosted(start(tmp_path)) as api:
        (rows,) = api.post("/pooling", input=SHORT, task="token_embed").json()["data"]
        scores = api.post("/score", text_1=[SHORT, ""], text_2=["", ""]).json()["data"]
        vector = embed(api, [SHORT, ""]).data[1].embedding
        assert "classify" in api.post("/classify", input=SHORT).json()["error"]["message"]
        assert api.post("/score", queries=["a", "b"], documents=["c"]).json()["error"]["param"] == "queries"
        assert "cosines" in api.post("/score", queries="a", documents="c", use_activation=False).text
    torch.testing.assert_close(torch.tensor(rows["data"]), short, rtol=0, atol=1e-4)
    torch.testing.assert_close(unit(torch.tensor(vector)), unit(empty[0]), rtol=0, atol=1e-4)
    assert [each["score"] for each in scores] == pytest.approx([float(unit(short[0]) @ unit(empty[0])), 1], abs=1e-4)


@torch.no_grad()
def test_by_coheres_rule_a_document_has_the_score_of_its_best_passage(start, tmp_path):
    reference = save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    tokenizer, ids = transformers.AutoTokenizer.from_pretrained(tmp_path), token_ids(400)

    def score(ids):
        pair = tokenizer(SHORT, text_of(ids), return_tensors="pt", return_token_type_ids=True)
        return reference(**pair).logits.sigmoid().item()

    passages = [score(ids[first : first + 120]) for first in range(0, 400, 120)]  # 128 less the query and 3 marks
    assert max(passages) > passages[0] + 1e-3
    with hosted(start(tmp_path)) as api:
        for fields, expected in (({}, max(passages)), ({"max_tokens_per_doc": 30}, score(ids[:30]))):
            results = api.post("/v2/rerank", query=SHORT, documents=[text_of(ids), SHORT], **fields).json()["results"]
            scores = {each["index"]: each["relevance_score"] for each in results}
            assert scores == pytest.approx({0: expected, 1: score(token_ids(5))}, abs=1e-4)
        (pair,) = api.post("/score", queries=SHORT, documents=text_of(ids[:30])).json()["data"]
    assert pair["score"] == pytest.approx(score(ids[:30]), abs=1e-4)


def test_the_limits_on_texts_and_passages(start, tmp_path):
    save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    texts = [SHORT] * 2049
    with hosted(start(tmp_path)) as api:
        for route in ("/v1/embeddings", "/pooling", "/classify"):
            assert "2048" in api.post(route, input=texts).json()["error"]["message"]
        for route, field in (("/score", "queries"), ("/rerank", "query"), ("/v2/rerank", "query")):
            assert "2048" in api.post(route, documents=texts, **{field: ""}).json()["error"]["message"]
        short_passages = api.post("/v2/rerank", query="", documents=texts[:2001], truncate_prompt_tokens=4)
        assert "10000 passages" in short_passages.json()["error"]["message"]


@pytest.mark.parametrize(
    ("route", "message", "needed"),
    [("/v2/rerank", "10000 passages", 51), ("/rerank", "documents[0]: The pair is too long", 1)],
)
def test_no_document_is_tokenised_after_the_one_that_passes_a_limit(
    route, message, needed, start, tmp_path, monkeypatch
):
    save_bert(tmp_path, "BertForSequenceClassification", num_labels=1)
    tokenised = []

    def one_at_a_time(texts):
        for index, text in texts.items():
            tokenised.append(text)
            yield [index]

    monkeypatch.setattr(cutting, "_groups", one_at_a_time)
    fields = {"truncate_prompt_tokens": 4} if route == "/v2/rerank" else {}  # which makes a passage of each token
    with hosted(start(tmp_path)) as api:
        answer = api.post(route, query="", documents=[LONG] * 500, **fields)
    assert message in answer.json()["error"]["message"]
    assert tokenised.count(LONG) == needed
