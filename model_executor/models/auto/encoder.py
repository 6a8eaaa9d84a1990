"""A `Model` around one of transformers' encoders, which is given a step's sequences in a few padded groups."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from transformers.modeling_outputs import BaseModelOutputWithPooling
from transformers.models.auto import modeling_auto

from model_executor.core.batch import Batch
from model_executor.layers.base import SDPA_BACKENDS
from model_executor.layers.encoder import padded_groups
from model_executor.models.auto.architecture import Unfit, positions_of, read_config, refusing
from model_executor.models.auto.wrapped import WrappedModel, head_of, new_model
from model_executor.models.config import config_of

#: The model types in which padding changes nothing, and no layer reads token ids. Not every encoder is so.
ENCODERS = (
    *("albert", "deberta", "deberta-v2", "electra", "ernie", "eurobert", "gte", "jina_embeddings_v3"),
    *("megatron-bert", "nomic_bert", "roformer"),
)
_CLASSIFIERS = (
    modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
)
_BACKBONES = (
    modeling_auto.MODEL_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    modeling_auto.MODEL_FOR_PRETRAINING_MAPPING_NAMES,
)
_POOLING_METHODS = {None: "cls", "bos": "cls", "cls": "cls", "mean": "mean"}  # by `classifier_pooling`


def encoder_class(raw: Mapping[str, Any]) -> Any:
    """The classifier that this config.json names, or else the bare encoder of the class that it names."""
    kind = raw.get("model_type")
    if kind not in ENCODERS:
        return None
    for table in (*_CLASSIFIERS, *_BACKBONES):
        if table.get(kind) in raw["architectures"]:
            return getattr(transformers, str((table if table in _CLASSIFIERS else _BACKBONES[0])[kind]))
    return None


class TransformersEncoder(WrappedModel):
    _head: Any

    def __init__(self, cls: Any, raw: Mapping[str, Any], dtype: torch.dtype) -> None:
        with refusing(cls.__name__):
            config, known = read_config(raw)
            _require_encoder(cls, known)
            stated, positions = positions_of(config)
            with torch.device("meta"):
                shape = new_model(cls, config, dtype, self.attention)
        segments = known.get("type_vocab_size") or 1
        own = replace(config_of(known), causal=False, segments=segments, tied_head=False, max_positions=positions)
        super().__init__(own, cls, config, stated)
        self.adopt(shape)

    def adopt(self, source: Any) -> None:
        stack = source.eval().requires_grad_(False).base_model
        path = [] if stack is source else [source.base_model_prefix]
        self.hold(source, stack, _head=head_of(source, path, partial(_with_pooler_output, stack)))

    def does_without(self, key: str) -> bool:
        """A bare encoder has no use for the heads that it was trained with, nor for its pooler."""
        first_word = key.removeprefix(f"{self.source.base_model_prefix}.").partition(".")[0]
        is_bare = self.source.base_model is self.source
        return is_bare and (first_word == "pooler" or first_word not in ("classifier", *vars(self.source)["_modules"]))

    def build_classifier(self, labels: int) -> None:
        """The source has it."""

    def build_token_classifier(self, labels: int) -> None:
        """The source has it."""

    def pooling_method(self, task: str) -> str:
        if task in ("classify", "score"):
            return _POOLING_METHODS[self.config.get("classifier_pooling")]
        return super().pooling_method(task)

    def forward(self, embeds: Tensor, batch: Batch) -> Tensor:
        out = embeds.new_empty(len(embeds) + 1, self.config.hidden_size)
        for sources, targets, mask in padded_groups(batch.sequences.host_lengths, embeds.device):
            inputs = {"inputs_embeds": embeds[sources], "attention_mask": mask[:, 0, 0].long()}
            if batch.token_types is not None:
                inputs["token_type_ids"] = batch.token_types[sources].long()
            with sdpa_kernel(SDPA_BACKENDS):
                hidden = self.source.base_model(**inputs).last_hidden_state
            out.index_copy_(0, targets, hidden.flatten(0, 1).to(out.dtype))
        return out[:-1]

    def classify(self, pooled: Tensor) -> Tensor:
        rows = pooled[:, None].to(self.embed_tokens.weight.dtype)  # Each is a sequence of one position.
        mask = rows.new_ones(len(rows), 1, dtype=torch.int64)
        return self._head(inputs_embeds=rows, attention_mask=mask).logits.flatten(1).float()


def _require_encoder(cls: Any, raw: Mapping[str, Any]) -> None:
    if raw.get("is_decoder") or raw.get("is_causal"):
        raise Unfit("its config makes it causal, but it is saved as an encoder")
    method = raw.get("classifier_pooling")
    if cls.__name__.endswith("ForSequenceClassification") and method not in _POOLING_METHODS:
        raise Unfit(f"its classifier_pooling is {method!r}, which the engine does not implement")


def _with_pooler_output(stack: Any, last_hidden_state: Any) -> Any:
    """What the stack returns beside these hidden states."""
    pooler, pooled = getattr(stack, "pooler", None), None
    if pooler is not None and hasattr(stack, "pooler_activation"):  # ALBERT's is in two parts.
        pooled = stack.pooler_activation(pooler(last_hidden_state[:, 0]))
    elif pooler is not None:
        pooled = pooler(last_hidden_state)
    return BaseModelOutputWithPooling(last_hidden_state=last_hidden_state, pooler_output=pooled)
