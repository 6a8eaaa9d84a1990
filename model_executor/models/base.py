"""What the engine asks of a model, and the decoder that most families are a variation of."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from model_executor.kernels.linear import linear
from model_executor.layers import DecoderLayer, Dense, Linear, Pooler, RMSNorm, RotaryEmbedding, WeightMap
from model_executor.models.config import read_model_config
from model_executor.processors.base import Processor
from model_executor.types.batch import Batch
from model_executor.types.errors import CheckpointError
from model_executor.types.model_config import ModelConfig, PoolingConfig
from model_executor.types.params import Pooling


class Model(nn.Module):
    """Gives hidden states for input embeddings. Batching, pooling and warm-up come from the engine."""

    #: The one statement of what a model can do. Loading fits it to the checkpoint's head and the `runner` setting.
    tasks: tuple[str, ...] = ("embed", "token_embed")

    #: A model that takes images names its processor and overrides `encode_media`.
    processor: ClassVar[type[Processor] | None] = None

    layers: nn.ModuleList

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.pooling = Pooler(PoolingConfig())

    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        return read_model_config(raw)

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        """How the checkpoint with these tensor names differs from ours. An unused or missing tensor is an error."""
        return WeightMap()

    def build_classifier(self, labels: int) -> None:
        """Add the layers of a `*ForSequenceClassification` checkpoint, under the names that it has for them."""
        self.score = Dense(self.config.hidden_size, labels, bias=False)

    def set_tasks(self, tasks: Iterable[str]) -> None:
        self.tasks = tuple(tasks)

    def encode_media(self, **media: Tensor) -> Tensor:
        """The rows [tokens, hidden] for one `Span.media` of this model's processor, whose tensors are on the host."""
        raise NotImplementedError

    def forward(self, embeds: Tensor, batch: Batch) -> Tensor:
        """Input embeddings [tokens, hidden] -> hidden states after the final norm."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def classify(self, pooled: Tensor) -> Tensor:
        """[n, hidden] -> logits [n, labels], in float32."""
        return self.score(pooled)

    def pool(self, rows: Tensor, pooling: Pooling) -> Tensor:
        """A task's outputs for float32 rows [n, hidden]: pooled vectors, or for token_embed the tokens' own."""
        return self.pooling(self.classify(rows) if pooling.classifies else rows, pooling)


class CausalLM(Model):
    """A family overrides `build_layer`, and whatever else sets it apart."""

    tasks = ("generate", *Model.tasks)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.rotary_emb = RotaryEmbedding(config)
        self.layers = nn.ModuleList(self.build_layer(config, index) for index in range(config.num_layers))
        self.norm = RMSNorm(config.hidden_size, config.norm_eps, config.residual_scale)
        self.lm_head: Linear | None = Linear(config.hidden_size, config.vocab_size)  # None once tied to the embedding

    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        """Read config.json, refusing what the layers would otherwise ignore."""
        config = super().read_config(raw)
        config.require("hidden_act", "silu", "swish")
        if (
            config.get("use_sliding_window", True)
            and config.get("sliding_window", config.max_positions) < config.max_positions
        ):
            raise CheckpointError(f"config.json sets sliding_window to {config['sliding_window']}: not implemented.")
        if others := set(config.get("layer_types", ())) - {"full_attention"}:
            raise CheckpointError(f"config.json has {min(others)} in layer_types: only full_attention is implemented.")
        if config.rope.get("partial_rotary_factor", config.get("partial_rotary_factor", 1)) != 1 or config.head_dim % 2:
            raise CheckpointError("config.json rotates part of each head (partial_rotary_factor): not implemented.")
        config.require("is_causal", True)
        config.require("attention_chunk_size")
        config.require("attn_logit_softcapping")
        config.require("final_logit_softcapping")
        return config

    def build_layer(self, config: ModelConfig, index: int) -> DecoderLayer:
        raise NotImplementedError

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        unused_head = () if "generate" in self.tasks else (r"^lm_head\.",)
        return WeightMap(rename={r"^model\.": ""}, ignore=(r"rotary_emb\.inv_freq$", *unused_head))

    def set_tasks(self, tasks: Iterable[str]) -> None:
        super().set_tasks(tasks)
        if "generate" not in self.tasks:
            self.lm_head = None

    def forward(self, embeds: Tensor, batch: Batch) -> Tensor:
        residual, x = embeds * self.config.embedding_scale, torch.zeros_like(embeds)
        rotation = self.rotary_emb(batch.positions)
        for layer in self.layers:
            x = layer(x, residual, rotation, batch)
        return self.norm(x, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = linear(hidden, self.embed_tokens.weight) if self.lm_head is None else self.lm_head(hidden)
        return logits if self.config.logit_scale == 1 else logits * self.config.logit_scale
