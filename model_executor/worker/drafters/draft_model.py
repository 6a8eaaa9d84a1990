"""Drafts with a smaller model that has the same tokens. Each rank holds all of it."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.config.settings import Settings
from model_executor.core.batch import Batch
from model_executor.core.errors import ConfigError
from model_executor.core.registry import register_drafter
from model_executor.loaders.build import build_model
from model_executor.loaders.checkpoint import Checkpoint
from model_executor.loaders.fill import fill_model
from model_executor.loaders.tokenizer import load_tokenizer
from model_executor.worker.drafters.base import Drafting, Fed, Source
from model_executor.worker.drafters.drawing import DrawingDrafter


@register_drafter("draft_model")
class ModelDrafter(DrawingDrafter):
    """It reads an image's tokens as text."""

    usual_tokens = 3
    takes_model = True

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        given, dtype = source.settings, str(source.model.embed_tokens.weight.dtype)
        self._settings = Settings(given.speculation["model"], dtype=dtype, weights=given.weights, plugins=given.plugins)
        self._checkpoint = Checkpoint.of(self._settings)
        self._checkpoint.refuse_adapters(self._settings, "speculation.model")
        self.model = build_model(self._settings, self._checkpoint)
        if problem := self._misfit(source) or self._other_tokens(source):
            raise ConfigError(f"The draft model {self._settings.model} does not fit {given.model}: {problem}.")

    def _misfit(self, source: Source) -> str | None:
        own, theirs = self.model.config, source.model.config
        if "generate" not in self.model.tasks:
            return "it does not generate"
        if own.max_positions < (source.settings.max_model_len or theirs.max_positions):
            return f"it has only {own.max_positions} positions. Lower max_model_len to that"
        if own.rope_axes and not theirs.rope_axes:
            return "its RoPE is 3-D, and the model's is not"
        return None

    def _other_tokens(self, source: Source) -> str | None:
        """Sizes of one family pad their tables differently, and may add special tokens, so the tokenizers decide."""
        own, theirs = (load_tokenizer(each.tokenizer_folder) for each in (self._checkpoint, source.checkpoint))
        if own is None or theirs is None:
            sizes = self.model.config.vocab_size, source.model.config.vocab_size
            return None if sizes[0] == sizes[1] else "it has {} tokens, not {}".format(*sizes)
        spelling = {index: token for token, index in theirs.get_vocab().items()}
        for token, index in sorted(own.get_vocab().items(), key=lambda item: item[1]):
            if spelling.get(index, token) != token:
                return f"it has another tokenizer, whose token {index} is {token!r}, not {spelling[index]!r}"
        return None

    def load(self, source: Source, device: torch.device) -> None:
        fill_model(self.model, self._checkpoint.fill_in(self._settings), self._checkpoint, device, None)
        if "generate" not in self.model.tasks:
            raise ConfigError(f"The draft model {self._settings.model} has no head, so it does not generate.")
        if self.model.uncapturable and device.type == "cuda":
            raise ConfigError(f"The draft model {self._settings.model} cannot be graphed: {self.model.uncapturable}")

    def follow(self, step: Fed) -> None:
        self._feed(step.tokens, step.batch)

    def propose(self, step: Drafting) -> Tensor:
        tokens = [step.tokens]
        for row in range(step.count):
            logits = self.model.logits(self._feed(tokens[-1], step.only(row)))
            if missing := self.vocab_size - logits.shape[1]:
                logits = F.pad(logits, (0, missing), value=-math.inf)
            tokens.append(self.draw(step, row, logits))
        return torch.stack(tokens[1:], 1)

    def _feed(self, tokens: Tensor, batch: Batch) -> Tensor:
        table = self.model.embed_tokens.weight
        return self.model(self.model.scale_tokens(table.index_select(0, tokens.clamp(max=len(table) - 1))), batch)
