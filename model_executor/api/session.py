"""Sessions: a KV cache whose loop the caller drives, feeding rows and taking hidden states."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

from torch import Tensor

from model_executor.core.errors import RequestError
from model_executor.core.values import is_whole
from model_executor.engine import sessions as driven
from model_executor.engine.loop import Engine
from model_executor.engine.sessions import DrivenSequence
from model_executor.requests.prompts import check_embeds, checked_token_ids

TokenIds = Sequence[int] | Tensor


class Session:
    """Holds cache pages until it is closed or dropped. `len` is the number of positions it holds."""

    def __init__(self, engine: Engine) -> None:
        if not engine.worker.model.config.causal:
            raise RequestError("A session needs a decoder, but this model is an encoder: it has no KV cache to keep.")
        self._engine = engine
        self._sequence = driven.open_sequence(engine.cache)
        engine.sessions.add(self._sequence)
        self._release = weakref.finalize(self, engine.soon, partial(engine.close_session, self._sequence))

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
            if positions:
                driven.cut(self._engine.cache, sequence, sequence.computed - int(positions))

    def fork(self) -> Session:
        """A session with the same positions. The two share their pages until one writes to a page."""
        with self._engine.exclusive():
            sequence, twin = self._open(), Session(self._engine)
            driven.fork(self._engine.cache, sequence, twin._sequence)
        return twin

    def close(self) -> None:
        self._release()
        self._sequence = DrivenSequence(token_ids=[])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _open(self) -> DrivenSequence:
        if not self._release.alive:
            raise RequestError("The session is closed. Open another with runner.session().")
        return self._sequence


def step_sessions(
    engine: Engine, sessions: Sequence[Session], embeds: Sequence[Any] | None, token_ids: Sequence[Any] | None
) -> list[Tensor]:
    """Step all the sessions, or none of them."""
    with engine.exclusive():
        sequences = _checked_sequences(engine, sessions, embeds, token_ids)
        worker = engine.worker
        if embeds is None:
            new_ids = [checked_token_ids(worker.model, ids) for ids in token_ids]  # type: ignore[union-attr]
            return driven.step(worker, engine.cache, sequences, new_ids, None)
        check_embeds(worker.model, embeds)
        rows = [each if each.device == worker.device else each.to(worker.device) for each in embeds]
        return driven.step(worker, engine.cache, sequences, [[0] * each.shape[0] for each in rows], rows)


def _checked_sequences(
    engine: Engine, sessions: Sequence[Session], embeds: Sequence[Any] | None, token_ids: Sequence[Any] | None
) -> list[DrivenSequence]:
    given = embeds if token_ids is None else token_ids
    if given is None or (embeds is not None and token_ids is not None):
        raise RequestError("A step takes either embeds or token_ids.")
    if not isinstance(sessions, list | tuple) or not all(getattr(s, "_engine", None) is engine for s in sessions):
        raise RequestError("step takes a list of this runner's sessions.")
    sequences = [session._open() for session in sessions]
    if len(set(sequences)) < len(sequences):
        raise RequestError("A session appears twice in one step.")
    if not hasattr(given, "__len__") or not getattr(given, "ndim", 1) or len(given) != len(sessions):
        raise RequestError(f"There are {len(sessions)} sessions, so the step needs a list of as many inputs.")
    return sequences
