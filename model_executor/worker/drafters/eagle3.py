"""Drafts with an EAGLE-3 head, which has a checkpoint of its own. Each rank holds all of it."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.errors import CheckpointError, ConfigError
from model_executor.core.registry import register_drafter
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.load import load_weights, randomize_weights
from model_executor.loaders.tensors import TensorSource
from model_executor.models import CausalLM, Model
from model_executor.models.eagle3 import Eagle3Head, is_eagle3
from model_executor.worker.drafters.base import Limits, Source, Target
from model_executor.worker.drafters.drawing import HeadDrafter


@register_drafter("eagle3")
class Eagle3Drafter(HeadDrafter):
    usual_tokens = 3
    takes_model = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        model, self._name = source.model, source.settings.speculation["model"]
        self._checkpoint = Checkpoint(self._name)
        if not is_eagle3(self._checkpoint.config):
            raise ConfigError(
                f"{self._name} is no EAGLE-3 head. For a whole model, set speculation.method to draft_model."
            )
        with torch.device("meta"):
            self.head = Eagle3Head(self._checkpoint.config, model.config.num_layers)
        self.head.to(model.embed_tokens.weight.dtype)
        if problem := self._misfit(model):
            raise ConfigError(f"The EAGLE-3 head {self._name} does not fit {source.settings.model}: {problem}.")

    def _misfit(self, model: Model) -> str | None:
        head, config = self.head, model.config
        if not isinstance(model, CausalLM):
            return "it needs a model that has a model file"
        if head.config.vocab_size != config.vocab_size:
            return f"it was made for {head.config.vocab_size} tokens, not for {config.vocab_size}"
        if head.target_size != config.hidden_size:
            return f"it was made for a hidden size of {head.target_size}, not of {config.hidden_size}"
        if not all(type(tap) is int and 0 <= tap < config.num_layers for tap in head.taps):
            return f"it reads the layers {head.taps}, and the model has {config.num_layers}"
        return None

    def load(self, source: Source, device: torch.device) -> None:
        head, config = self.head, self.head.config
        stored = None if source.settings.weights == "random" else self._checkpoint.tensors()
        has_embeddings = stored is not None and "embed_tokens.weight" in map(head.weight_map.target, stored.shapes)
        if has_embeddings or config.hidden_size != head.target_size:
            table = head.norm.weight.new_empty(config.vocab_size, config.hidden_size)
            head.embed_tokens = nn.Embedding.from_pretrained(table)
        if stored is None:
            randomize_weights(head, device)
            self._token_ids = torch.arange(head.draft_vocab_size, device=device) % config.vocab_size
        else:
            load_weights(head, stored, head.weight_map, device)
            self._token_ids = self._read_token_ids(stored).to(device)

    def _read_token_ids(self, stored: TensorSource) -> Tensor:
        """The model's id for each of the head's."""
        count, vocab_size = self.head.draft_vocab_size, self.head.config.vocab_size
        ids = torch.arange(count, device="cpu")
        if stored.shapes.get("d2t") == (count,):
            ids += dict(stored.read_stored(["d2t"]))["d2t"].long()
        elif count != vocab_size:
            raise CheckpointError(f"{self._name} lacks d2t, with one offset for each of its {count} tokens.")
        if ids.min() < 0 or ids.max() >= vocab_size:
            raise CheckpointError(f"The d2t of {self._name} leads outside the model's {vocab_size} tokens.")
        return ids

    def reserve(self, model: Model, limits: Limits) -> None:
        super().reserve(model, limits)
        streams = model.embed_tokens.weight.new_zeros(limits.rows, len(self.head.taps), self.head.target_size)
        self._streams = nn.Buffer(streams, persistent=False)
        for tap, kept in zip(self.head.taps, streams.unbind(1), strict=True):
            model.layers[tap].register_forward_pre_hook(partial(_keep_stream, kept, model.config.residual_scale))

    @property
    def state_size(self) -> int:
        return self.head.config.hidden_size

    def model_states(self, rows: int) -> Tensor:
        return self.head.combine(self._streams[:rows].flatten(1))

    def advance(self, target: Target, states: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        return self.head((self.head.embed_tokens or target.embed)(tokens), states, batch)

    def logits(self, target: Target, states: Tensor) -> Tensor:
        own = self.head.logits(states)
        return own.new_full((len(own), self.vocab_size), -math.inf).index_copy_(1, self._token_ids, own)


def _keep_stream(kept: Tensor, scale: float, _layer: nn.Module, inputs: tuple[Any, ...]) -> None:
    """A layer is given the last one's output, which is not yet added to the stream."""
    x, residual = inputs[:2]
    torch.add(residual, x, alpha=scale, out=kept[: len(x)])
