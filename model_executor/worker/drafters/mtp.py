"""Drafts with the checkpoint's own multi-token prediction head."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.errors import ConfigError
from model_executor.core.registry import register_drafter
from model_executor.loaders.load import derive_weights, randomize_weights
from model_executor.loaders.mtp import fill_head, find_head, lay_out_head
from model_executor.loaders.tensors import StateDictSource
from model_executor.models import Model
from model_executor.worker.drafters.base import Limits, Source, Target
from model_executor.worker.drafters.drawing import HeadDrafter


@register_drafter("mtp")
class MTPDrafter(HeadDrafter):
    usual_tokens = 1

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        model, settings, checkpoint, state_dict, shard = source
        head = find_head(model, settings, checkpoint, state_dict)
        if head is None:
            raise ConfigError(
                f"speculation.method is mtp, but {settings.model} has no multi-token prediction head that can be used. "
                "Saving with transformers and exporting both drop it. Use the published checkpoint, or ngram."
            )
        lay_out_head(head, model, settings, checkpoint, shard)
        self.head = head

    def load(self, source: Source, device: torch.device) -> None:
        model, settings, checkpoint, state_dict, _ = source
        if settings.weights == "random":
            randomize_weights(self.head, device)
        else:
            stored = checkpoint.tensors() if state_dict is None else StateDictSource(state_dict)
            fill_head(self.head, model, checkpoint, stored, device)
        derive_weights(self.head)

    def reserve(self, model: Model, limits: Limits) -> None:
        super().reserve(model, limits)
        hidden = model.embed_tokens.weight.new_zeros(limits.rows, self.state_size)
        self._hidden = nn.Buffer(hidden, persistent=False)

        def keep(_model: Model, _inputs: object, rows: Tensor) -> None:
            hidden[: len(rows)] = rows

        model.register_forward_hook(keep)

    @property
    def state_size(self) -> int:
        return self.head.eh_proj.weight.shape[0]

    def model_states(self, rows: int) -> Tensor:
        return self._hidden[:rows]

    def advance(self, target: Target, states: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        return self.head(target.embed(tokens), states, batch)

    def logits(self, target: Target, states: Tensor) -> Tensor:
        return target.joined_logits(states)
