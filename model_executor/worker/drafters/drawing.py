"""Drafters that have logits of their own."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from model_executor.core.batch import Batch
from model_executor.core.request import Request
from model_executor.kernels.sampling import GREEDY_ROW, Tables, draw
from model_executor.models import Model
from model_executor.worker.drafters.base import Drafter, Drafting, Fed, Limits, Target
from model_executor.worker.sampler import KEY_STEP, options_before_prompt
from model_executor.worker.transfer import staged

_SIGNED_KEY_STEP = KEY_STEP - 2**64
_PADDING = bytes(4)  # after a row of options, so that each row's key is a whole 64-bit number


class DrawingDrafter(Drafter):
    """Draws each draft with the noise that the model will draw that position with, so the two agree more often.

    It applies the request's temperature, top-k, top-p and min-p, and no bias or penalty.
    """

    def reserve(self, model: Model, limits: Limits) -> None:
        device = model.embed_tokens.weight.device
        self.vocab_size = model.config.vocab_size
        self._options = torch.from_numpy(_as_rows([GREEDY_ROW] * limits.sequences)).to(device)
        self._no_tables = Tables(*(torch.zeros(1, 1, dtype=dtype, device=device) for dtype in (torch.float, torch.int)))

    def prepare(self, requests: Sequence[Request], continued: bool) -> None:
        if requests:
            rows = _as_rows([options_before_prompt(request, self.vocab_size) for request in requests])
            self._options[: len(rows)].copy_(staged(rows, self._options.device), non_blocking=True)

    def draw(self, step: Drafting, row: int, logits: Tensor) -> Tensor:
        """[sequences]: the token after that one of each sequence's rows."""
        options = self._options[: len(logits)]
        keys = step.lengths(row).long().mul_(_SIGNED_KEY_STEP).add_(options.view(torch.int64)[:, 0])
        tokens = draw(logits, torch.cat([keys.view(torch.int32).view(-1, 2), options[:, 2:-1]], 1), self._no_tables)
        step.target.link.share(tokens)  # Only rank 0 has the options.
        return tokens.clamp_(0, self.vocab_size - 1)


def _as_rows(options: list[bytes]) -> np.ndarray:
    return np.frombuffer(bytearray(_PADDING).join([*options, b""]), np.int32).reshape(len(options), -1)


class HeadDrafter(DrawingDrafter):
    """A head that turns the model's state at one position, and the next token, into a state at that token.

    Its row for that pair lies at the first of the two positions. So it takes each step with the model's own batch, and
    its pages are found by the same prefixes. The last row of a shared prefix may stem from another next token.
    """

    def reserve(self, model: Model, limits: Limits) -> None:
        super().reserve(model, limits)
        self._states = model.embed_tokens.weight.new_zeros(limits.sequences + 1, self.state_size)

    @property
    def state_size(self) -> int:
        raise NotImplementedError

    def model_states(self, rows: int) -> Tensor:
        """Of the step that the model has just run."""
        raise NotImplementedError

    def advance(self, target: Target, states: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        raise NotImplementedError

    def logits(self, target: Target, states: Tensor) -> Tensor:
        """Over the model's vocabulary."""
        raise NotImplementedError

    def follow(self, step: Fed) -> None:
        states = self.advance(step.target, self.model_states(len(step.tokens)), step.following, step.batch)
        torch.index_select(states, 0, step.last_rows, out=self._states[: len(step.last_rows)])

    def propose(self, step: Drafting) -> Tensor:
        states = self._states.index_select(0, step.origins)
        drafts = [self.draw(step, 0, self.logits(step.target, states))]
        for row in range(1, step.count):
            states = self.advance(step.target, states, drafts[-1], step.only(row - 1))
            drafts.append(self.draw(step, row, self.logits(step.target, states)))
        return torch.stack(drafts, 1)
