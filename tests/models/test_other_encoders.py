"""Encoders without a model file, which run through transformers' modules."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from model_executor import CheckpointError, PoolingParams, Prompt, RequestError
from model_executor.api.plan import make_plan
from model_executor.config.settings import Settings
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.models.auto.encoder import ENCODERS
from model_executor.testing import check_model
from tests.models.test_bert import TOKENS
from tests.models.test_encoders import LOGITS, PROMPTS, USUAL, logits_of
from tests.support.tiny import randomize
from tests.support.tiny_pooling import assert_close, hidden_of

RELATIVE = {"relative_attention": True, "pos_att_type": ["p2c", "c2p"], "position_biased_input": False}
OWN = {
    "albert": {"embedding_size": 32},
    "deberta": RELATIVE,
    "deberta-v2": RELATIVE | {"position_buckets": 16, "conv_kernel_size": 3, "norm_rel_ebd": "layer_norm"},
    "electra": {"embedding_size": 32},
    "eurobert": {"classifier_pooling": "mean", "bos_token_id": 0, "eos_token_id": 2, "mask_token_id": 3},
}
QUICK = ("albert", "deberta-v2")


def saved_as(kind, head, folder, **changes):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {kind}.")
    config = transformers.CONFIG_MAPPING[kind](**USUAL | {"num_labels": 3} | OWN.get(kind, {}) | changes)
    reference = randomize(getattr(transformers, f"AutoModel{head}").from_config(config))
    reference.save_pretrained(folder)
    return reference


@pytest.mark.parametrize(
    "kind", [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in ENCODERS]
)
@pytest.mark.parametrize(
    "head",
    [
        "ForSequenceClassification",
        *(pytest.param(head, marks=pytest.mark.slow) for head in ("ForTokenClassification", "ForMaskedLM")),
    ],
)
def test_packed_prompts_match_each_alone(kind, head, tmp_path, start):
    reference = saved_as(kind, head, tmp_path)
    runner = start(tmp_path)
    assert runner.model.implementation == "transformers"
    for prompt, rows in zip(PROMPTS, runner.pool(PROMPTS, TOKENS), strict=True):
        assert_close(rows, hidden_of(reference, prompt))
    if head != "ForMaskedLM":
        for prompt, logits in zip(PROMPTS, runner.pool(PROMPTS, LOGITS), strict=True):
            assert_close(logits, logits_of(reference, prompt))


@torch.no_grad()
def test_token_types_and_narrow_embeddings_after_a_warm_up(tmp_path, start, device):
    reference = saved_as("electra", "ForSequenceClassification", tmp_path)
    runner, ids, types = start(tmp_path, device=device, warmup=True), [5, 6, 7, 8], [0, 0, 1, 1]
    [logits, _] = runner.pool([Prompt(token_ids=ids, token_type_ids=types), PROMPTS[3]], LOGITS)
    assert_close(logits, reference(torch.tensor([ids]), token_type_ids=torch.tensor([types])).logits[0])
    embeds = reference.get_input_embeddings()(torch.tensor(ids))
    assert_close(runner.pool(Prompt(embeds=embeds), LOGITS)[0], logits_of(reference, ids))
    with pytest.raises(RequestError, match=r"\[rows, 32\]"):
        runner.pool(Prompt(embeds=torch.ones(2, 64)), LOGITS)
    assert make_plan(Settings(tmp_path, device="cpu")).parameters == reference.num_parameters()


@pytest.mark.slow
def test_it_is_checked_and_runs_in_bfloat16(tmp_path, start):
    reference = saved_as("deberta-v2", "ForSequenceClassification", tmp_path)
    assert all(finding.passed for finding in check_model(tmp_path, device="cpu"))
    assert_close(start(tmp_path, dtype="bfloat16").pool(PROMPTS[3], LOGITS)[0], logits_of(reference, PROMPTS[3]), 0.05)
    assert start(tmp_path, weights="random").embed(PROMPTS[3]).isfinite().all()


def test_only_a_head_or_a_pooler_may_be_spare(tmp_path, start):
    saved_as("electra", "ForMaskedLM", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in ("electra.encoder.layer.9.output.dense.bias", "classifier.weight"):
        save_file(tensors | {name: torch.ones(2)}, tmp_path / "model.safetensors")
        with pytest.raises(CheckpointError, match=f"holds .*{name.removeprefix('electra.')}"):
            start(tmp_path)
    del tensors["electra.embeddings_project.bias"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"lacks embeddings_project\.bias"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("electra", {"is_decoder": True}, "makes it causal"),
        ("eurobert", {"classifier_pooling": "late"}, "classifier_pooling is 'late'"),
        ("convbert", {}, "ConvBertForSequenceClassification has no model file"),  # Its convolutions read the padding.
    ],
)
def test_what_would_be_wrong_is_refused(kind, changes, message, tmp_path, start):
    saved_as(kind, "ForSequenceClassification", tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        start(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "cls", "ours", "theirs"),
    [
        ("sentence-transformers/paraphrase-albert-small-v2", "AutoModel", {}, lambda out: out[0][0].mean(0)),
        (
            "cross-encoder/nli-deberta-v3-xsmall",
            "AutoModelForSequenceClassification",
            vars(LOGITS),
            lambda out: out[0][0],
        ),
    ],
    ids=["albert", "deberta-v3"],
)
@torch.no_grad()
def test_trained(name, cls, ours, theirs, start):
    texts = ["Wolfgang lives in Berlin, [PAD] and hates it.", "ok", "The film was long, and not good. " * 8, "It was."]
    outputs, folder = start(name).pool(texts, PoolingParams(**ours)), Checkpoint(name).folder
    reference, tokenizer = (getattr(transformers, each).from_pretrained(folder) for each in (cls, "AutoTokenizer"))
    for text, output in zip(texts, outputs, strict=True):
        assert_close(output, theirs(reference(**tokenizer(text, return_tensors="pt"))))
