"""Sessions: a KV cache whose loop the caller drives, feeding rows and taking hidden states."""

from __future__ import annotations

import math
import weakref
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from model_executor.engine.core import Engine
from model_executor.engine.prompts import checked_embeds, checked_token_ids
from model_executor.runner.model_runner import ModelRunner
from model_executor.runner.transfer import Fence, download
from model_executor.types.batch import PAGE_SIZE, pages_for
from model_executor.types.errors import CacheFullError, RequestError
from model_executor.types.request import CachedSequence, Chunk
from model_executor.types.values import is_whole

TokenIds = Sequence[int] | Tensor


class Session:
    """Holds cache pages until it is closed or dropped. `len` is the number of positions it holds."""

    def __init__(self, engine: Engine) -> None:
        if not engine.runner.model.config.causal:
            raise RequestError("A session needs a decoder, but this model is an encoder: it has no KV cache to keep.")
        self._engine, self._sequence = engine, CachedSequence(token_ids=[])
        self._release = weakref.finalize(
            self, engine.soon, partial(engine.scheduler.pool.release, self._sequence.pages)
        )

    def __len__(self) -> int:
        return self._sequence.computed

    def step(self, embeds: Tensor | None = None, *, token_ids: TokenIds | None = None) -> Tensor:
        """Append rows [n, hidden] or n token ids, and return their hidden states [n, hidden] after the final norm."""
        embeds_list, ids_list = (None if given is None else [given] for given in (embeds, token_ids))
        return step_sessions(self._engine, [self], embeds_list, ids_list)[0]

    def rewind(self, positions: int) -> None:
        """Drop the last `positions`."""
        with self._engine.exclusive():
            sequence = self._open()
            if not is_whole(positions) or not 0 <= positions <= len(self):
                raise RequestError(f"Cannot rewind by {positions!r}: the session holds {len(self)} positions.")
            self._cut(sequence.computed - int(positions))

    def fork(self) -> Session:
        """A session with the same positions. The two share their pages until one writes to a page."""
        with self._engine.exclusive():
            sequence, twin = self._open(), Session(self._engine)
            self._engine.scheduler.pool.hold(sequence.pages)
            twin._sequence.pages += sequence.pages
            twin._sequence.token_ids += sequence.token_ids
            twin._sequence.computed = sequence.computed
        return twin

    def close(self) -> None:
        self._release()
        self._sequence = CachedSequence(token_ids=[])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> CachedSequence:
        if not self._release.alive:
            raise RequestError("The session is closed. Open another with runner.session().")
        return self._sequence

    def _cut(self, length: int) -> None:
        sequence, kept = self._sequence, pages_for(length)
        self._engine.scheduler.pool.release(sequence.pages[kept:])
        del sequence.pages[kept:], sequence.token_ids[length:]
        sequence.computed = length


def step_sessions(
    engine: Engine, sessions: Sequence[Session], embeds: Sequence[Any] | None, token_ids: Sequence[Any] | None
) -> list[Tensor]:
    """Step all the sessions, or none of them."""
    with engine.exclusive():
        rows = _checked_rows(engine, sessions, embeds, token_ids)
        sequences = [session._sequence for session in sessions]
        ends = [sequence.computed + len(new) for sequence, new in zip(sequences, rows, strict=True)]
        _find_pages(engine, sequences, ends)
        try:
            for sequence, new in zip(sequences, rows, strict=True):
                sequence.token_ids += [0] * len(new) if isinstance(new, Tensor) else new
            hidden = _forward(engine.runner, dict(zip(sequences, rows, strict=True)))
        except BaseException:
            for session in sessions:
                session._cut(len(session))
            raise
        for sequence, end in zip(sequences, ends, strict=True):
            sequence.computed = end
        return hidden


def _checked_rows(
    engine: Engine, sessions: Sequence[Session], embeds: Sequence[Any] | None, token_ids: Sequence[Any] | None
) -> Sequence[Tensor | list[int]]:
    given = embeds if token_ids is None else token_ids
    if given is None or (embeds is not None and token_ids is not None):
        raise RequestError("A step takes either embeds or token_ids.")
    if not isinstance(sessions, list | tuple) or not all(getattr(s, "_engine", None) is engine for s in sessions):
        raise RequestError("step takes a list of this runner's sessions.")
    if len({session._open() for session in sessions}) < len(sessions):
        raise RequestError("A session appears twice in one step.")
    if not hasattr(given, "__len__") or len(given) != len(sessions):
        raise RequestError(f"There are {len(sessions)} sessions, so the step needs a list of as many inputs.")
    model, device = engine.runner.model, engine.runner.device
    if embeds is None:
        return [checked_token_ids(model, ids) for ids in given]
    return [checked_embeds(model, each).to(device) for each in given]


def _find_pages(engine: Engine, sequences: list[CachedSequence], ends: list[int]) -> None:
    """Give each sequence pages of its own to write to, up to its new end."""
    pool, runner = engine.scheduler.pool, engine.runner
    if max(ends, default=0) > runner.max_length:
        raise RequestError(
            f"The step would take a session to {max(ends)} positions, but max_model_len is {runner.max_length}. "
            "Nothing was appended. Rewind it, or raise that setting."
        )
    unfinished = [sequence for sequence in sequences if sequence.computed % PAGE_SIZE]
    writers = Counter(sequence.pages[-1] for sequence in unfinished)
    needed = sum(min(count, pool.holders(page) - 1) for page, count in writers.items())
    needed += sum(pages_for(end) - len(sequence.pages) for sequence, end in zip(sequences, ends, strict=True))
    if needed > pool.free:
        raise CacheFullError(
            f"The step needs {needed} more pages of the KV cache, but {pool.free} of {pool.total} are free. "
            "Nothing was appended. Close a session, or raise kv_cache_tokens."
        )
    for sequence in unfinished:
        if pool.holders(shared := sequence.pages[-1]) > 1:
            [sequence.pages[-1]] = pool.allocate(1)
            runner.copy_page(shared, sequence.pages[-1])
            pool.release([shared])
    for sequence, end in zip(sequences, ends, strict=True):
        if missing := pages_for(end) - len(sequence.pages):
            sequence.pages.extend(pool.allocate(missing))


def _forward(runner: ModelRunner, inputs: dict[CachedSequence, Any]) -> list[Tensor]:
    parts: dict[CachedSequence, list[Tensor]] = {sequence: [] for sequence in inputs}
    for chunks in _passes(runner, list(inputs)):
        chunks.sort(key=lambda chunk: chunk.end - chunk.start > 1)
        if isinstance(inputs[chunks[0].sequence], Tensor):
            hidden = _forward_rows(runner, chunks, _joined([_share(inputs[chunk.sequence], chunk) for chunk in chunks]))
        else:
            hidden = runner.forward(chunks).clone()
        for chunk, rows in zip(chunks, hidden.split([chunk.end - chunk.start for chunk in chunks]), strict=True):
            parts[chunk.sequence].append(rows)
    return [_joined(rows) for rows in parts.values()]


def _forward_rows(runner: ModelRunner, chunks: list[Chunk[CachedSequence]], rows: Tensor) -> Tensor:
    """The rows' check is read only once the pass is queued behind it, so that the device is never left idle."""
    total, checked = download(rows.sum(dtype=torch.float64)), Fence(runner.device)
    hidden = runner.forward(chunks, rows).clone()
    checked.wait()
    if not math.isfinite(total.item()):
        raise RequestError("embeds holds NaN or infinite values. Nothing was appended.")
    return hidden


def _share(rows: Tensor, chunk: Chunk[CachedSequence]) -> Tensor:
    first, count = chunk.start - chunk.sequence.computed, chunk.end - chunk.start
    return rows if count == rows.shape[0] else rows[first : first + count]


def _joined(parts: list[Tensor]) -> Tensor:
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def _passes(runner: ModelRunner, sequences: list[CachedSequence]) -> Iterator[list[Chunk[CachedSequence]]]:
    """The new positions, in as few passes as the runner's limits allow."""
    chunks, budget = list[Chunk[CachedSequence]](), runner.max_tokens
    for sequence in sequences:
        start = sequence.computed
        while start < len(sequence.token_ids):
            end = min(len(sequence.token_ids), start + budget)
            chunks.append(Chunk(sequence, start, end))
            start, budget = end, budget - (end - start)
            if not budget or len(chunks) == runner.max_sequences:
                yield chunks
                chunks, budget = [], runner.max_tokens
    if chunks:
        yield chunks
