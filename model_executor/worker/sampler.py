"""From a step's logits to its tokens, for all requests at once and on the device."""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_executor.core.params import Sampling
from model_executor.core.request import Request
from model_executor.kernels.sampling import (
    BIAS_COLUMN,
    HISTORY_COLUMN,
    NO_SLOT,
    RowOptions,
    Tables,
    draw,
    edited_scores,
    row_start,
    truncated_scores,
)
from model_executor.worker.logprobs import ROWS_AT_ONCE, LogprobRows
from model_executor.worker.token_tables import TokenTables
from model_executor.worker.transfer import download, upload

KEY_STEP = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio: steps by it spread evenly
_KEY_MASK = 2**64 - 1
Options = NDArray[np.int32]  # A row is a `row_start` and then its `RowOptions`.


@dataclass
class Draw:
    """One token for each of `requests`. All but `tokens` may be read once a later fence has been passed."""

    requests: Sequence[Request]
    tokens: Tensor
    host_tokens: Tensor
    logprobs: list[tuple[list[Request], LogprobRows]]
    errors: dict[Request, str]


@dataclass
class _Rows:
    """A step's requests, sorted by what they need."""

    tabled: list[int] = field(default_factory=list)  # biases or penalties
    apart: list[int] = field(default_factory=list)  # an edit that the kernel lacks
    reported: list[int] = field(default_factory=list)  # logprobs
    slots: dict[int, int] = field(default_factory=dict)  # of the tabled ones


class Sampler:
    """Biases and bans, penalties, processors, temperature, top-k, top-p, min-p and typical-p, in this order."""

    def __init__(self, max_requests: int, vocab_size: int, device: torch.device) -> None:
        self._tables = TokenTables(max_requests, vocab_size, device)
        self._vocab_size, self._device = vocab_size, device

    @property
    def tables(self) -> Tables:
        """A row is written before it is read."""
        return self._tables.tables

    def release(self, request: Request) -> None:
        self._tables.release(request)

    def sample(self, logits: Tensor, requests: Sequence[Request]) -> Draw:
        rows = self._sort(requests)
        tokens = draw(logits, upload(self._options_of(requests, rows), self._device), self._tables.tables)
        errors = self._redraw_apart(logits, tokens, requests, rows)
        return Draw(requests, tokens, download(tokens), self._report(logits, tokens, requests, rows.reported), errors)

    def options_alone(self, requests: Sequence[Request]) -> Options | None:
        """For one `draw`, which must follow. None if a request needs more than that, and so `sample`."""
        rows = _sort_rows(requests, self._vocab_size)
        return None if rows.apart or rows.reported else self._options_of(requests, self._seat(requests, rows))

    def _sort(self, requests: Sequence[Request]) -> _Rows:
        return self._seat(requests, _sort_rows(requests, self._vocab_size))

    def _seat(self, requests: Sequence[Request], rows: _Rows) -> _Rows:
        rows.slots = dict(zip(rows.tabled, self._tables.slots([requests[row] for row in rows.tabled]), strict=True))
        return rows

    @staticmethod
    def _options_of(requests: Sequence[Request], rows: _Rows) -> Options:
        """A row that is drawn apart is first drawn with the others, from its bare logits."""
        return _options(requests, {row: rows.slots[row] for row in rows.slots.keys() - rows.apart})

    def _redraw_apart(
        self, logits: Tensor, tokens: Tensor, requests: Sequence[Request], rows: _Rows
    ) -> dict[Request, str]:
        """Returns the errors of the requests' own processors."""
        errors: dict[Request, str] = {}
        for group, index in self._groups(rows.apart):
            members = [requests[row] for row in group]
            slots = {place: rows.slots[row] for place, row in enumerate(group) if row in rows.slots}
            tokens[index] = self._draw_apart(logits[index], members, slots, errors)
        return errors

    def _report(
        self, logits: Tensor, tokens: Tensor, requests: Sequence[Request], reported: list[int]
    ) -> list[tuple[list[Request], LogprobRows]]:
        logprobs = []
        for group, index in self._groups(reported):
            reporting = [requests[row] for row in group]
            counts = [_sampling(request).logprobs or 0 for request in reporting]
            logprobs.append((reporting, LogprobRows(logits[index], tokens[index], counts)))
        return logprobs

    def _groups(self, rows: list[int]) -> list[tuple[list[int], Tensor]]:
        groups = (rows[first : first + ROWS_AT_ONCE] for first in range(0, len(rows), ROWS_AT_ONCE))
        return [(group, upload(array("q", group), self._device)) for group in groups]

    def _draw_apart(
        self, logits: Tensor, requests: list[Request], slots: dict[int, int], errors: dict[Request, str]
    ) -> Tensor:
        """PyTorch makes the edits, on a float32 copy of these rows, and the kernel the rest."""
        options = upload(_options(requests, slots), self._device)
        scores = edited_scores(_with_step_biases(logits.float(), requests), options, self._tables.tables)
        remaining = []
        for row, request in enumerate(requests):
            sampling = _sampling(request)
            rest = _row_options(sampling, self._vocab_size)._replace(repetition=1, frequency=0, presence=0)
            if forced := request.forced_tokens:
                scores[row].fill_(-math.inf).index_fill_(0, upload(array("q", forced), self._device), 0)
            try:
                _process(scores[row], request)
            except Exception as error:  # The user's code ends the user's request, and no other.
                errors[request] = f"The logits processor raised {type(error).__name__}: {error}"
            if sampling.seeks_typical:
                scores[row] = _typical(truncated_scores(scores[row, None], options[row, None])[0], sampling)
                rest = RowOptions(temperature=sampling.temperature)
            remaining.append(row_start(_key(request), NO_SLOT, _history_slot(request, slots.get(row))) + rest.packed())
        return draw(scores, upload(_as_rows(remaining), self._device), self._tables.tables)


def _sort_rows(requests: Sequence[Request], vocab_size: int) -> _Rows:
    rows = _Rows()
    for row, request in enumerate(requests):
        if request.plain:  # On small models the host sets the pace, so most requests are looked at only once.
            continue
        sampling, rules = request.sampling, request.rules
        assert sampling is not None and rules is not None
        _pack_options(request, vocab_size)
        if tabled := sampling.penalises or len(rules.constant.tokens):
            rows.tabled.append(row)
        if apart := is_drawn_apart(request):
            rows.apart.append(row)
        if reported := sampling.logprobs is not None:
            rows.reported.append(row)
        request.plain = not (tabled or apart or reported or rules.forced_last)
    return rows


def _options(requests: Sequence[Request], slots: dict[int, int]) -> Options:
    """For each request's next token. `slots` are those of the rows that have biases or penalties."""
    options = _as_rows([request.packed_options for request in requests])
    keys = options[:, :2].view(np.uint64)[:, 0]
    lengths = array("Q", [len(request.token_ids) for request in requests])
    keys += np.frombuffer(lengths, np.uint64) * np.uint64(KEY_STEP)
    if slots:
        options[list(slots), BIAS_COLUMN] = [_bias_slot(requests[row], slot) for row, slot in slots.items()]
        options[list(slots), HISTORY_COLUMN] = [_history_slot(requests[row], slot) for row, slot in slots.items()]
    return options


def _as_rows(options: list[bytes]) -> Options:
    return np.frombuffer(bytearray().join(options), np.int32).reshape(len(options), -1)


def is_drawn_apart(request: Request) -> bool:
    """Whether its next token takes an edit that the host must work out."""
    return bool(request.processors) or _sampling(request).seeks_typical or request.has_step_rules


def options_before_prompt(request: Request, vocab_size: int) -> bytes:
    """Without biases and penalties. The key for the token after n others is this one's plus n times `KEY_STEP`."""
    _pack_options(request, vocab_size)
    return request.packed_options


def _pack_options(request: Request, vocab_size: int) -> None:
    if not request.packed_options:
        key = (request.key - request.prompt_length * KEY_STEP) & _KEY_MASK
        request.packed_options = row_start(key) + _row_options(_sampling(request), vocab_size).packed()


def _sampling(request: Request) -> Sampling:
    assert request.sampling is not None
    return request.sampling


def _key(request: Request) -> int:
    return (request.key + (len(request.token_ids) - request.prompt_length) * KEY_STEP) & _KEY_MASK


def _bias_slot(request: Request, slot: int) -> int:
    assert request.rules is not None
    return slot if len(request.rules.constant.tokens) else NO_SLOT


def _history_slot(request: Request, slot: int | None) -> int:
    return slot if slot is not None and _sampling(request).penalises else NO_SLOT


def _row_options(sampling: Sampling, vocab_size: int) -> RowOptions:
    """Repetition counts the prompt too, as in transformers. Frequency and presence count the output, as at OpenAI."""
    options = RowOptions(
        temperature=sampling.temperature,
        repetition=sampling.repetition_penalty,
        frequency=sampling.frequency_penalty,
        presence=sampling.presence_penalty,
    )
    if sampling.temperature == 0:
        return options
    top_k = sampling.top_k if sampling.top_k < vocab_size else 0
    return options._replace(top_k=top_k, top_p=sampling.top_p, min_p=sampling.min_p)


def _with_step_biases(scores: Tensor, requests: list[Request]) -> Tensor:
    places, values = [], []
    for row, request in enumerate(requests):
        for biases in request.step_biases():
            places.append(biases.tokens + row * scores.shape[1])
            values.append(biases.values)
    if places:
        on_device = (upload(np.concatenate(parts), scores.device) for parts in (places, values))
        scores.view(-1).index_add_(0, *on_device)
    return scores


def _process(scores: Tensor, request: Request) -> None:
    for processor in request.processors:
        result = processor(request.token_ids[request.prompt_length :], scores.clone())
        if not isinstance(result, Tensor) or result.numel() != len(scores):
            raise TypeError(f"it must return a tensor of {len(scores)} logits")
        scores.copy_(result.flatten())


def _typical(scores: Tensor, sampling: Sampling) -> Tensor:
    """Keep the tokens whose surprise is nearest to the entropy, up to a probability of `typical_p`."""
    logprobs = ((scores - scores.max()) / min(max(sampling.temperature, 1e-30), 1e20)).log_softmax(0)
    entropy = -(logprobs * logprobs.exp()).nansum()
    distance = (logprobs + entropy).abs()
    ranked, order = distance.sort()
    last = (logprobs[order].exp().cumsum(0) < sampling.typical_p).sum().clamp(max=len(scores) - 1)
    return scores.masked_fill(distance > ranked.gather(0, last[None]), -math.inf)
