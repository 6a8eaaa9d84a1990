"""What a generating request may want from a step besides its next token."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from model_executor.core.batch import StepOutputs
from model_executor.core.cache_spec import PAGE_SIZE
from model_executor.core.results import Logprobs
from model_executor.worker.logprobs import ROWS_AT_ONCE, LogprobRows
from model_executor.worker.transfer import Fence, upload


def shared_rows(prompt_length: int) -> int:
    """The leading positions that only a prompt's first sample reads: whole pages, but never the last position."""
    return (prompt_length - 1) // PAGE_SIZE * PAGE_SIZE


class PromptLogprobs:
    def __init__(self, prompt: list[int], count: int) -> None:
        self.next, self.end = 0, len(prompt) - 1
        self.rows: list[Logprobs | None] = [None]
        self._prompt = np.array(prompt)
        self._count = count

    def read(self, outputs: StepOutputs, rows: slice, logits: Callable[[Tensor], Tensor]) -> None:
        hidden = outputs.hidden[rows]
        following = upload(self._prompt[self.next + 1 : self.next + 1 + len(hidden)], hidden.device)
        groups = []
        for part, tokens in zip(hidden.split(ROWS_AT_ONCE), following.split(ROWS_AT_ONCE), strict=True):
            groups.append(LogprobRows(logits(part.clone()), tokens, [self._count] * len(tokens)))
            if not hidden.is_cuda:  # A small tensor that stays would keep malloc from reusing its group's large ones.
                self.rows += groups.pop().read()
        Fence(hidden.device).wait()
        self.rows += [row for group in groups for row in group.read()]


class HostRows:
    """A row for each position, gathered on the host, so that they take nothing from the device's memory plan."""

    def __init__(self, start: int, end: int) -> None:
        self.next, self.end = start, end
        self._parts: list[Tensor] = []

    def read(self, outputs: StepOutputs, rows: slice, logits: Callable[[Tensor], Tensor]) -> None:
        self._parts.append(self.select(outputs, rows).to("cpu", copy=True))

    def select(self, outputs: StepOutputs, rows: slice) -> Tensor:
        raise NotImplementedError

    def joined(self) -> Tensor | None:
        return torch.cat(self._parts) if self._parts else None


class HiddenStates(HostRows):
    def select(self, outputs: StepOutputs, rows: slice) -> Tensor:
        return outputs.hidden[rows]


class Routing(HostRows):
    """The experts that each position chose: [positions, MoE layers, top k]."""

    def select(self, outputs: StepOutputs, rows: slice) -> Tensor:
        return torch.stack(
            [layer.routed_experts(chosen[rows]) for layer, chosen in outputs.named["routing"].items()], 1
        )
