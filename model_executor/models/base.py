"""What the engine asks of a model, and the decoder that most families are a variation of."""

from collections.abc import Collection, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.model_config import ModelConfig, PoolingConfig
from model_executor.core.params import Pooling
from model_executor.core.prompt import ModelInputs
from model_executor.layers import (
    Dense,
    LearnedPositions,
    Linear,
    MultimodalMoE,
    Pooler,
    RMSNorm,
    RotaryEmbedding,
    RotaryEmbeddings,
    Rotation,
    WeightMap,
)
from model_executor.layers.base import runs_as
from model_executor.layers.dense import TiedHead
from model_executor.media.processor import Processor
from model_executor.models.claims import Claims
from model_executor.models.config import read_model_config
from model_executor.models.decoder_config import require_options_taken, with_decoder_options
from model_executor.models.mtp import MTPHead
from model_executor.weights.sharding import Shard, cut_rows, split_layers
from model_executor.weights.slots import Cut, Slots, slots_of


class Model(nn.Module):
    """Gives hidden states for input embeddings. Batching, pooling and warm-up come from the engine."""

    #: The one statement of what a model can do. Loading fits it to the checkpoint's head and the `runner` setting.
    tasks: tuple[str, ...] = ("embed", "token_embed")

    #: The keys of config.json that change the maths and that the family implements. A config with another is refused.
    claims: ClassVar[Claims] = None

    #: A model that takes images names its processor and overrides `encode_media`.
    processor: ClassVar[type[Processor] | None] = None

    #: Tokens that go to the image experts wherever they stand, such as the markers around an image.
    image_bank_ids: frozenset[int] = frozenset()

    #: The layers after which a tower's further features are added to its tokens. `encode_media` gives them too.
    injected_layers: tuple[int, ...] = ()

    #: The tokens whose embeddings and logits this rank has, unless it has all.
    vocabulary: Cut | None = None

    #: Whose modules it runs: "native", or "transformers" for a family without a model file.
    implementation: ClassVar[str] = "native"

    #: Why its layers cannot be quantised, split, swapped, adapted or exported, if that is so.
    sealed: str | None = None

    #: Why its forward pass cannot be captured in a CUDA graph, if that is so.
    uncapturable: str | None = None

    #: The names of the checkpoint's tensors that filled it, which tell its layout.
    loaded_names: frozenset[str] = frozenset()

    layers: nn.ModuleList

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.pooling = Pooler(PoolingConfig())

    @property
    def token_type_count(self) -> int:
        """How many it tells apart: text, image and video with an image bank, or else the two texts of a pair."""
        image_bank = any(isinstance(module, MultimodalMoE) for module in self.modules())
        return 3 if image_bank else min(self.config.segments, 2)

    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        return read_model_config(raw, cls.claims)

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        """How the checkpoint with these tensor names differs from ours. An unused or missing tensor is an error."""
        return WeightMap()

    def loaded_slots(self) -> Slots:
        """Where new values for its weights go."""
        return slots_of(self)

    def text_modules(self) -> list[nn.Module]:
        """Those that a text token passes through."""
        names = ("embed_tokens", "embeddings", "layers", "norm", "lm_head")
        return [module for name in names if (module := getattr(self, name, None)) is not None]

    def build_classifier(self, labels: int) -> None:
        """Add the layers of a `*ForSequenceClassification` checkpoint, under the names that it has for them."""
        self.score = Dense(self.config.hidden_size, labels, bias=False)

    def build_token_classifier(self, labels: int) -> None:
        """The same for a `*ForTokenClassification` checkpoint."""
        self.score = Dense(self.config.hidden_size, labels, self.config.get("token_classification_bias", True))

    def pooling_method(self, task: str) -> str:
        """Where the request does not say."""
        return self.pooling.config.method or ("last" if self.config.causal else "cls")

    def set_tasks(self, tasks: Iterable[str]) -> None:
        self.tasks = tuple(tasks)

    def split(self, shard: Shard) -> None:
        """Cut the model, which is still on the meta device, down to one rank's share."""
        split_layers(self.layers, shard)

    def scale_tokens(self, rows: Tensor) -> Tensor:
        """Rows of the embedding table -> input embeddings, in place."""
        scale = self.config.token_scale
        return rows if scale == 1 else rows.mul_(torch.tensor(scale, dtype=rows.dtype, device="cpu"))

    def prompt_positions(self, inputs: ModelInputs) -> NDArray[np.int32] | None:
        """[axes, tokens] for tokens that join a sequence together, unless each axis counts 0, 1, 2 and so on."""
        length = len(inputs.token_ids)
        if not self.config.rope_stretch(length):
            return inputs.positions
        return np.stack([np.arange(length), np.full(length, length - 1)]).astype(np.int32)

    def encode_media(self, **media: Tensor) -> Tensor:
        """The rows [tokens, hidden] for one `Span.media` of this model's processor, whose tensors are on the host.

        With `injected_layers`, each row goes on with as many further features: [tokens, (1 + layers) * hidden].
        """
        raise NotImplementedError

    def forward(self, embeds: Tensor, batch: Batch) -> Tensor:
        """Input embeddings [tokens, hidden] -> hidden states after the final norm."""
        raise NotImplementedError

    def logits(self, hidden: Tensor) -> Tensor:
        raise NotImplementedError

    def classify(self, pooled: Tensor) -> Tensor:
        """[n, hidden] -> logits [n, labels], in float32."""
        return self.score(pooled)

    def classify_tokens(self, rows: Tensor) -> Tensor:
        """The same for single tokens' hidden states."""
        return self.classify(rows)

    def pool(self, rows: Tensor, pooling: Pooling) -> Tensor:
        """A task's outputs for float32 rows [n, hidden]: pooled vectors, or the tokens' own."""
        if pooling.classifies:
            rows = self.classify_tokens(rows) if pooling.per_token else self.classify(rows)
        return self.pooling(rows, pooling)


class CausalLM(Model):
    """A family overrides `build_layer`, and whatever else sets it apart."""

    tasks = ("generate", *Model.tasks)

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        positions = self.build_positions(config)
        self.embed_positions = positions if isinstance(positions, LearnedPositions) else None
        self.rotary_emb = None if isinstance(positions, LearnedPositions) else positions
        self.layers = nn.ModuleList(self.build_layer(config.for_layer(i), i) for i in range(config.num_layers))
        self.norm = self.build_norm(config)
        #: None in a model that only pools.
        self.lm_head: Linear | TiedHead | None = Linear(config.hidden_size, config.vocab_size)
        require_options_taken(config, list(self.layers), self._ropes())

    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        """Read config.json, refusing what the layers would otherwise ignore."""
        return with_decoder_options(super().read_config(raw), cls.claims)

    def build_layer(self, config: ModelConfig, index: int) -> nn.Module:
        """A `DecoderLayer`, or a module that is called as one is. `config` has this layer's own fields."""
        raise NotImplementedError

    def build_positions(self, config: ModelConfig) -> RotaryEmbedding | RotaryEmbeddings | LearnedPositions | None:
        return RotaryEmbeddings(config) if config.layer_changes else RotaryEmbedding(config)

    def build_norm(self, config: ModelConfig) -> nn.Module:
        """The norm after the last layer."""
        return RMSNorm(config.hidden_size, config.norm_eps, config.residual_scale)

    def build_mtp_head(self) -> MTPHead | None:
        """The multi-token prediction head that this family's checkpoints may hold."""
        return None

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        unused_head = () if "generate" in self.tasks else (r"^lm_head\.",)
        return WeightMap(rename={r"^model\.": ""}, ignore=(r"rotary_emb\.inv_freq$", *unused_head))

    def set_tasks(self, tasks: Iterable[str]) -> None:
        super().set_tasks(tasks)
        if "generate" not in self.tasks:
            self.lm_head = None

    def tie_head(self) -> None:
        """The embedding table serves as the head too, if the model has one."""
        if self.lm_head is not None:
            self.lm_head = TiedHead(self.embed_tokens, self.lm_head)

    def has_usual_head(self) -> bool:
        """Whether no code of the family's own turns its hidden states into logits."""
        if "logits" in vars(self) or type(self).logits is not CausalLM.logits:
            return False
        return self.lm_head is None or runs_as(self.lm_head, Linear) or runs_as(self.lm_head, TiedHead)

    def split(self, shard: Shard) -> None:
        super().split(shard)
        # A family with a forward pass or logits of its own may need the whole table.
        if runs_as(self, CausalLM) and self.has_usual_head():
            self.vocabulary = shard.of(self.config.vocab_size)
            for module in filter(None, (self.embed_tokens, self.lm_head)):
                cut_rows(module, self.vocabulary)

    def forward(self, embeds: Tensor, batch: Batch) -> Tensor:
        residual = self.before_layers(embeds, batch)
        x = torch.zeros_like(residual)
        rotations = self._rotations(batch.positions)
        for index, layer in enumerate(self.layers):
            x = layer(x, residual, rotations[index], batch)
            if batch.injected is not None and index in self.injected_layers:
                residual += batch.injected[:, self.injected_layers.index(index)]
        return self.after_layers(x, residual, batch)

    def before_layers(self, embeds: Tensor, batch: Batch) -> Tensor:
        """The residual stream, in a new tensor that the layers add to. It may be wider than the embeddings."""
        residual = embeds * self.config.embedding_scale
        if self.embed_positions is not None:
            residual += self.embed_positions(batch.positions)
        return residual

    def after_layers(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        """The last layer's output, which is not yet added to the stream -> hidden states [tokens, hidden]."""
        return self.norm(x, residual)

    def logits(self, hidden: Tensor) -> Tensor:
        assert self.lm_head is not None
        logits = self.lm_head(hidden)
        if self.config.logit_scale != 1:
            logits = logits.mul_(self.config.logit_scale)
        cap = self.config.logit_cap
        return logits if cap is None else logits.div_(cap).tanh_().mul_(cap)

    def _ropes(self) -> list[RotaryEmbedding | None]:
        if isinstance(self.rotary_emb, RotaryEmbeddings):
            return self.rotary_emb.by_layer(list(self.rotary_emb.distinct))
        return [self.rotary_emb] * len(self.layers)

    def _rotations(self, positions: Tensor) -> list[Rotation | None]:
        angles = None if self.rotary_emb is None else self.rotary_emb(positions)
        return angles if isinstance(angles, list) else [angles] * len(self.layers)
