"""From a step's logits to its tokens, for all requests at once and on the device."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from model_executor.kernels.sampling import draw
from model_executor.runner.logprobs import ROWS_AT_ONCE, LogprobRows
from model_executor.runner.penalties import Penalties, add_biases
from model_executor.runner.transfer import download, upload
from model_executor.types.params import Sampling
from model_executor.types.request import Request

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: steps by it spread evenly
_KEY_MASK = 2**64 - 1


@dataclass
class Draw:
    """One token for each of `requests`. All but `tokens` may be read once a later fence has been passed."""

    requests: Sequence[Request]
    tokens: Tensor
    host_tokens: Tensor
    logprobs: list[tuple[list[Request], LogprobRows]]
    errors: dict[Request, str]


class Sampler:
    def __init__(self) -> None:
        self._penalties = Penalties()

    def sample(self, logits: Tensor, requests: Sequence[Request]) -> Draw:
        """Biases, penalties, processors, temperature, top-k, top-p and min-p, in this order."""
        device, errors = logits.device, dict[Request, str]()
        keys, temperatures, edited, reported = [], [], [], []
        for row, request in enumerate(requests):
            sampling, generated = request.sampling, len(request.token_ids) - request.prompt_length
            assert sampling is not None
            keys.append((request.key + generated * _GOLDEN) & _KEY_MASK)
            temperatures.append(sampling.temperature)
            biased = sampling.logit_bias or generated < sampling.min_new_tokens
            if biased or request.processors or sampling.penalises or sampling.truncates:
                edited.append(row)
            if sampling.logprobs is not None:
                reported.append(row)

        scores = logits.to(torch.float32, copy=True) if edited else logits
        for rows, group in _groups(edited, requests, device):
            scores[rows] = self._edit(scores[rows], group, errors)
        keys_on_device = upload(np.array(keys, np.uint64).view(np.int32).reshape(-1, 2), device)
        tokens = draw(scores, upload(np.minimum(temperatures, 1e20).astype(np.float32), device), keys_on_device)
        logprobs = [
            (group, LogprobRows(logits[rows], tokens[rows], [_sampling(request).logprobs or 0 for request in group]))
            for rows, group in _groups(reported, requests, device)
        ]
        return Draw(requests, tokens, download(tokens), logprobs, errors)

    def _edit(self, scores: Tensor, requests: list[Request], errors: dict[Request, str]) -> Tensor:
        add_biases(scores, requests)
        self._penalties.apply(scores, requests)
        for row, request in enumerate(requests):
            try:
                for processor in request.processors:
                    result = processor(request.token_ids[request.prompt_length :], scores[row].clone())
                    if not isinstance(result, Tensor) or result.numel() != scores.shape[1]:
                        raise TypeError(f"it must return a tensor of {scores.shape[1]} logits")
                    scores[row] = result.flatten()
            except Exception as error:  # The user's code ends the user's request, and no other.
                errors[request] = f"The logits processor raised {type(error).__name__}: {error}"
        options = [_sampling(request) for request in requests]
        return _truncate(scores, options) if any(sampling.truncates for sampling in options) else scores


def _sampling(request: Request) -> Sampling:
    assert request.sampling is not None
    return request.sampling


def _groups(rows: list[int], requests: Sequence[Request], device: torch.device) -> list[tuple[Tensor, list[Request]]]:
    groups = (rows[first : first + ROWS_AT_ONCE] for first in range(0, len(rows), ROWS_AT_ONCE))
    return [(upload(array("q", group), device), [requests[row] for row in group]) for group in groups]


def _truncate(scores: Tensor, options: list[Sampling]) -> Tensor:
    """Set what top-k, top-p and min-p exclude to minus infinity. The best token always stays, even if it is NaN."""
    vocab = scores.shape[1]
    limits = [
        (
            min(max(o.temperature, 1e-30), 1e20),
            min(o.top_k or vocab, vocab),
            o.top_p if o.top_p < 1 else math.inf,
            o.min_p,
        )
        for o in options
    ]
    temperature, top_k, top_p, min_p = upload(np.array(limits, dtype=np.float32), scores.device).split(1, dim=1)
    ranked, order = scores.sort(descending=True, stable=True)
    excluded = torch.arange(vocab, device=scores.device) >= top_k
    probability = ((ranked - ranked[:, :1]) / temperature).masked_fill_(excluded, -math.inf).softmax(-1)
    excluded |= (probability.cumsum(-1) - probability >= top_p) | (probability < min_p * probability[:, :1])
    excluded[:, 0] = False
    return scores.scatter_(1, order, ranked.masked_fill_(excluded, -math.inf))
