"""The `n` generations of one prompt, as one result."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from model_executor.core.results import Result
from model_executor.requests.feed import Feed
from model_executor.worker.readers import shared_rows


@dataclass(frozen=True, eq=False)
class Samples:
    """Only the first has the prompt's logprobs, and the hidden states and routing of the `shared_rows`."""

    feeds: list[Feed]

    def result(self) -> Result:
        first, *others = (feed.result() for feed in self.feeds)
        return replace(first, other_samples=tuple(_completed(other, first) for other in others)) if others else first


def _completed(sample: Result, first: Result) -> Result:
    shared = shared_rows(len(first.prompt_token_ids))
    return replace(
        sample,
        prompt_logprobs=first.prompt_logprobs,
        hidden_states=_joined(first.hidden_states, shared, sample.hidden_states),
        routing=_joined(first.routing, shared, sample.routing),
    )


def _joined(first: Tensor | None, shared: int, own: Tensor | None) -> Tensor | None:
    """None also where the first sample was cut off within the prompt."""
    if first is None or own is None or len(first) < shared:
        return None
    return torch.cat([first[:shared], own])
