"""Each running request's biases and token counts, kept on the device. They are sent once, however many they are."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from model_executor.core.request import Request
from model_executor.kernels.sampling import Tables
from model_executor.worker.transfer import upload

_AT_ONCE = 1 << 18  # entries, which bounds the memory that filling the tables takes


@dataclass
class _Seat:
    slot: int
    counted: int  # the tokens in its history


class TokenTables:
    def __init__(self, slots: int, vocab_size: int, device: torch.device) -> None:
        self.tables = Tables(
            torch.empty(slots, vocab_size, dtype=torch.float32, device=device),
            torch.empty(slots, vocab_size, dtype=torch.int32, device=device),
        )
        self._free = list(range(slots))[::-1]
        self._seats: dict[Request, _Seat] = {}

    def slots(self, requests: Sequence[Request]) -> list[int]:
        """For requests that are about to draw a token, which the draw then counts."""
        # A draw whose token never arrived, after a failed step, has left a wrong count.
        new = [each for each in requests if each not in self._seats or self._seats[each].counted != len(each.token_ids)]
        if new:
            self._seat(list(dict.fromkeys(new)), requests)
        seats = [self._seats[request] for request in requests]
        for seat in seats:
            seat.counted += 1
        return [seat.slot for seat in seats]

    def counted_further(self, request: Request, tokens: int) -> None:
        """A draw has counted so many accepted drafts, beside its one token."""
        if request in self._seats:
            self._seats[request].counted += tokens

    def release(self, request: Request) -> None:
        if request in self._seats:
            self._free.append(self._seats.pop(request).slot)

    def _seat(self, new: list[Request], staying: Sequence[Request]) -> None:
        for request in new:
            self.release(request)
        if len(new) > len(self._free):  # Preempted requests have kept theirs.
            for request in self._seats.keys() - set(staying):
                self.release(request)
        slots = self._free[-len(new) :]
        self._fill(dict(zip(slots, new, strict=True)))
        del self._free[-len(new) :]
        for slot, request in zip(slots, new, strict=True):
            self._seats[request] = _Seat(slot, len(request.token_ids))

    def _fill(self, requests: dict[int, Request]) -> None:
        biases, histories = {}, {}
        for slot, request in requests.items():
            assert request.sampling is not None and request.rules is not None
            if len(request.rules.constant.tokens):
                biases[slot] = request.rules.constant
            if request.sampling.penalises:
                histories[slot] = _history(request)
        _write_rows(self.tables.biases, biases)
        _write_rows(self.tables.histories, histories)


def _history(request: Request) -> tuple[NDArray[np.int64], NDArray[np.int32]]:
    """The distinct tokens, and their entries in the table."""
    token_ids = np.array(request.token_ids, dtype=np.int64)
    prompt = np.unique(np.delete(token_ids[: request.prompt_length], request.given_positions))
    if not request.generated:
        return prompt, np.ones(len(prompt), dtype=np.int32)
    output = token_ids[request.prompt_length :]
    tokens, counts = np.unique(np.concatenate([prompt, output, output]), return_counts=True)
    return tokens, counts.astype(np.int32)


def _write_rows(table: torch.Tensor, rows: Mapping[int, tuple[np.ndarray, np.ndarray]]) -> None:
    """Each named row becomes zero, but for the given values at the given distinct tokens."""
    if not rows:
        return
    table.index_fill_(0, upload(np.array(list(rows)), table.device), 0)
    places = np.concatenate([tokens + slot * table.shape[1] for slot, (tokens, _) in rows.items()])
    values = np.concatenate([values for _, values in rows.values()])
    for start in range(0, len(places), _AT_ONCE):
        part = slice(start, start + _AT_ONCE)
        table.view(-1).index_copy_(0, upload(places[part], table.device), upload(values[part], table.device))
