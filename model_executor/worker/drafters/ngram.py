"""Drafts from a request's own tokens: what followed the last time that it ended as it does now."""

from __future__ import annotations

from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from model_executor.config.checks import MOST_DRAFTS
from model_executor.core.registry import register_drafter
from model_executor.core.request import Request
from model_executor.kernels.ngrams import continue_ngrams
from model_executor.models import Model
from model_executor.worker.drafters.base import Drafter, Drafting, Limits
from model_executor.worker.transfer import staged, upload


@dataclass
class _Seat:
    row: int  # of the histories
    sent: int = 0  # tokens that are known to be there


@register_drafter("ngram")
class NgramDrafter(Drafter):
    """The tokens are kept on the device, since the host has not yet seen the last few."""

    def reserve(self, model: Model, limits: Limits) -> None:
        device = model.embed_tokens.weight.device
        shape = limits.sequences + 1, limits.length + MOST_DRAFTS  # Row 0 is for padding.
        self._histories = nn.Buffer(torch.empty(shape, dtype=torch.int32, device=device), persistent=False)
        self._rows = torch.zeros(limits.sequences, dtype=torch.int32, device=device)
        self._seats: WeakKeyDictionary[Request, _Seat] = WeakKeyDictionary()

    def prepare(self, requests: Sequence[Request], continued: bool) -> None:
        seats = self._seat(requests)
        tokens, places = array("i"), array("q")
        for request, seat in zip(requests, seats, strict=True):
            known = len(request.token_ids)
            is_written = continued and request.pending_row is not None and seat.sent  # by the last `propose`
            if not is_written:
                first = seat.row * self._histories.shape[1]
                tokens.fromlist(request.token_ids[seat.sent :])
                places.extend(range(first + seat.sent, first + known))
            seat.sent = known
        device = self._rows.device
        if tokens:
            self._histories.view(-1).index_copy_(0, upload(places, device), upload(tokens, device))
        rows = np.zeros(len(self._rows), np.int32)
        rows[: len(seats)] = [seat.row for seat in seats]
        self._rows.copy_(staged(rows, device), non_blocking=True)

    def propose(self, step: Drafting) -> Tensor:
        return continue_ngrams(self._histories, self._rows, step.tokens, step.lengths(0), step.count)

    def _seat(self, requests: Sequence[Request]) -> list[_Seat]:
        """A new request may take the row of any that is not in this step."""
        if new := [request for request in requests if request not in self._seats]:
            self._seats = WeakKeyDictionary({each: self._seats[each] for each in requests if each in self._seats})
            free = set(range(1, len(self._histories))) - {seat.row for seat in self._seats.values()}
            self._seats.update(zip(new, map(_Seat, sorted(free)), strict=False))
        return [self._seats[request] for request in requests]
