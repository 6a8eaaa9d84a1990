"""Edits of single logits: biases, bans and penalties. Each touches only the tokens it names."""

from __future__ import annotations

import math
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from weakref import WeakKeyDictionary

import numpy as np
from torch import Tensor

from model_executor.runner.transfer import upload
from model_executor.types.request import Request


def add_biases(scores: Tensor, requests: Sequence[Request]) -> None:
    """`logit_bias`, and the ban on end tokens before `min_new_tokens`."""
    biases: dict[int, float] = {}
    for row, request in enumerate(requests):
        assert request.sampling is not None
        first = row * scores.shape[1]
        biases.update((first + token, bias) for token, bias in request.sampling.logit_bias.items())
        if request.generated < request.sampling.min_new_tokens:
            biases.update((first + token, -math.inf) for token in request.end_tokens)
    if biases:
        places, values = upload(array("q", biases), scores.device), upload(array("f", biases.values()), scores.device)
        scores.view(-1).index_add_(0, places, values)


class _History:
    """A request's distinct tokens and how often it has generated each, kept up to date token by token."""

    def __init__(self, request: Request) -> None:
        prompt = np.array(request.token_ids[: request.prompt_length], dtype=np.int64)
        is_token = np.ones(len(prompt), dtype=bool)
        for span in request.spans:
            if span.media is None:  # The ids under given embeddings mean nothing.
                is_token[span.start : span.end] = False
        self.tokens = array("q", np.unique(prompt[is_token]).tobytes())  # the prompt's, sorted; then the others
        self.counts = array("f", bytes(4 * len(self.tokens)))
        self._later: dict[int, int] = {}  # the places of those others
        self._sorted, self._seen = len(self.tokens), request.prompt_length

    def catch_up(self, request: Request) -> None:
        for token in request.token_ids[self._seen :]:
            place = bisect_left(self.tokens, token, hi=self._sorted)
            if place == self._sorted or self.tokens[place] != token:
                place = self._later.setdefault(token, len(self.tokens))
            if place == len(self.tokens):
                self.tokens.append(token)
                self.counts.append(0)
            self.counts[place] += 1
        self._seen = len(request.token_ids)


class Penalties:
    """Repetition counts the prompt too, as in transformers. Frequency and presence count the output, as at OpenAI."""

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Request, _History] = WeakKeyDictionary()

    def apply(self, scores: Tensor, requests: Sequence[Request]) -> None:
        places, factors, costs = [], [], []
        for row, request in enumerate(requests):
            if (sampling := request.sampling) and sampling.penalises:
                if request not in self._histories:
                    self._histories[request] = _History(request)
                history = self._histories[request]
                history.catch_up(request)
                counts = np.array(history.counts)
                places.append(np.array(history.tokens) + row * scores.shape[1])
                factors.append(np.full_like(counts, min(max(sampling.repetition_penalty, 1e-20), 1e20)))
                costs.append(counts * sampling.frequency_penalty + np.sign(counts) * sampling.presence_penalty)
        if places:
            place, factor, cost = (upload(np.concatenate(parts), scores.device) for parts in (places, factors, costs))
            score = scores.view(-1)[place]
            scores.view(-1)[place] = (score / factor).where(score > 0, score * factor) - cost
