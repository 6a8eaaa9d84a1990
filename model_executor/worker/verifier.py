"""Draws each position of a step with drafts as plain decoding would, and keeps the drafts while they agree."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from model_executor.core.request import Request
from model_executor.core.results import Logprobs
from model_executor.kernels.sampling import FAILED, HISTORY_COLUMN, NO_SLOT, draw
from model_executor.worker.drafters.base import dense
from model_executor.worker.sampler import KEY_STEP, Draw, Options, Sampler
from model_executor.worker.transfer import download, upload

NO_DRAFT = FAILED - 1  # No draw equals it.


class Outcome(NamedTuple):
    request: Request
    drafted: int
    tokens: list[int]  # the accepted drafts, and the token that was drawn after them
    logprobs: list[Logprobs]  # of those, if it has asked


@dataclass
class Verdict(Draw):
    """`tokens` has each request's last. A row of `host_tokens` has its drafts, and then all that were drawn for it."""

    drawn: Tensor  # [requests, width]
    accepted: Tensor  # [requests]

    def outcomes(self) -> Iterator[Outcome]:
        logprobs: dict[Request, list[Logprobs]] = {}
        for group, rows in self.logprobs:
            for request, row in zip(group, rows.read(), strict=True):
                logprobs.setdefault(request, []).append(row)
        count = self.drawn.shape[1] - 1
        for request, row in zip(self.requests, self.host_tokens.tolist(), strict=True):
            drafts, drawn = row[:count], row[count:]
            accepted = 0
            while accepted < count and drafts[accepted] == drawn[accepted]:
                accepted += 1
            yield Outcome(request, count - drafts.count(NO_DRAFT), drawn[: accepted + 1], logprobs.get(request, []))


class Verifier(Sampler):
    def verify(self, logits: Tensor, requests: Sequence[Request], drafts: Tensor, limits: Sequence[int]) -> Verdict:
        """`logits` has a row for each request's last token, followed by one for each of its `drafts`.

        A request accepts no more than its limit, which must be 0 for one that is drawn apart.
        """
        count, width = len(requests), drafts.shape[1] + 1
        by_request = logits.view(count, width, -1)
        drafts = drafts.masked_fill(upload(np.arange(width - 1) >= np.array(limits)[:, None], self._device), NO_DRAFT)
        rows = self._sort(requests)
        options = upload(_for_each_position(self._options_of(requests, rows), width), self._device)
        if any(request.sampling.penalises for row in rows.tabled if (request := requests[row]).sampling):
            drawn = self._draw_in_turn(by_request, options, drafts)
        else:
            drawn = draw(logits, options.flatten(0, 1), self._tables.tables).view(count, width)
        errors = self._redraw_apart(by_request[:, 0], drawn[:, 0], requests, rows)
        accepted = (drawn[:, :-1] == drafts).cumprod(1).sum(1, keepdim=True)
        reported = [row * width + column for row in rows.reported for column in range(width)]
        owners = [request for request in requests for _ in range(width)] if reported else []
        logprobs = self._report(logits, drawn.flatten(), owners, reported)
        last, on_host = drawn.gather(1, accepted)[:, 0], download(torch.cat([drafts, drawn], 1))
        return Verdict(requests, last, on_host, logprobs, errors, drawn, accepted[:, 0])

    def note_accepted(self, request: Request, count: int) -> None:
        self._tables.counted_further(request, count)

    def _draw_in_turn(self, logits: Tensor, options: Tensor, drafts: Tensor) -> Tensor:
        """A draw counts its token for the next one's penalties. After a wrong draft, none is counted any more."""
        columns = [draw(dense(logits[:, 0]), dense(options[:, 0]), self._tables.tables)]
        rejected = torch.zeros_like(columns[0], dtype=torch.bool)
        for column, draft in enumerate(drafts.unbind(1), 1):
            rejected |= columns[-1] != draft
            own = dense(options[:, column])
            own[:, HISTORY_COLUMN].masked_fill_(rejected, NO_SLOT)
            columns.append(draw(dense(logits[:, column]), own, self._tables.tables))
        return torch.stack(columns, 1)


def _for_each_position(options: Options, width: int) -> np.ndarray:
    """[requests, width, fields]. A row starts with its key, which moves on with the position."""
    first = options[:, None]
    keys = first[:, :, :2].copy().view(np.uint64) + np.arange(width, dtype=np.uint64)[:, None] * np.uint64(KEY_STEP)
    return np.concatenate([keys.view(np.int32), first[:, :, 2:].repeat(width, 1)], axis=2)
