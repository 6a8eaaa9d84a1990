"""Waits for requests by stepping the engine on the caller's own thread."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

from model_executor.api.client import Client
from model_executor.api.work import Work
from model_executor.core.errors import RequestError
from model_executor.core.results import Piece, Result
from model_executor.requests.feed import Feed
from model_executor.requests.samples import Samples

T = TypeVar("T")
Key = TypeVar("Key")


def run(client: Client, work: Work[T]) -> T:
    with _submitted(client, work.feeds):
        for feed in work.feeds:
            while feed.request.finish_reason is None:
                client.step()
    return work.answer()


def stream(client: Client, feed: Feed) -> Generator[Piece, None, None]:
    with _submitted(client, [feed]):
        while True:
            piece = feed.take()
            if piece is None:
                client.step()
                continue
            yield piece
            if piece.finish_reason is not None:
                return


def as_completed(
    client: Client, jobs: Iterator[tuple[Key, Samples | RequestError]], window: int
) -> Generator[tuple[Key, Result], None, None]:
    """Keep `window` jobs in the engine, and take the next job only when one of them ends."""
    active: dict[Samples, Key] = {}
    malformed: list[RequestError] = []

    def next_job() -> tuple[Key, Samples | RequestError] | None:
        try:
            return None if malformed else next(jobs, None)
        except RequestError as error:  # It has no key to be answered under, and must not cost the others their work.
            malformed.append(error)
            return None

    try:
        while True:
            while len(active) < window and (job := next_job()) is not None:
                key, admitted = job
                if isinstance(admitted, RequestError):
                    yield key, Result(None, [], [], "error", error=str(admitted))
                else:
                    active[admitted] = key
                    client.submit(admitted.feeds)
            if not active:
                break
            ended = [samples for samples in active if samples.ended]
            if not ended:
                client.step()
            for samples in ended:
                yield active.pop(samples), samples.result()
    finally:
        client.abort(feed for samples in active for feed in samples.feeds)
    if malformed:
        raise malformed[0]


@contextmanager
def _submitted(client: Client, feeds: list[Feed]) -> Iterator[None]:
    """Whatever has not finished when the block is left, for any reason, is aborted."""
    try:
        client.submit(feeds)
        yield
    finally:
        client.abort(feeds)
