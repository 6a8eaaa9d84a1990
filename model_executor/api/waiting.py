"""Waits for requests by stepping the engine on the caller's own thread."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from typing import TypeVar

from model_executor.api.client import Client
from model_executor.api.work import Work
from model_executor.core.errors import RequestError, UnavailableError
from model_executor.core.results import Piece
from model_executor.requests.feed import Feed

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
    client: Client, jobs: Iterator[tuple[Key, Work[T]]], window: int, ready: Callable[[], bool] = lambda: True
) -> Generator[tuple[Key, T], None, None]:
    """Keep `window` jobs in the engine, and take the next only when one of them ends.

    While some run, the next is taken only if it is `ready`: the wait for it would hold them up.
    """
    active: list[tuple[Key, Work[T]]] = []
    errors: list[RequestError] = []  # After one, no job is taken. It must not cost the others their work.

    def next_job() -> tuple[Key, Work[T]] | None:
        try:
            return None if errors or (active and not ready()) else next(jobs, None)
        except RequestError as error:  # It has no key to be answered under.
            errors.append(error)
            return None

    try:
        while True:
            while len(active) < window and (job := next_job()) is not None:
                key, work = job
                if work.feeds:
                    active.append(job)
                    try:
                        client.submit(work.feeds)
                    except UnavailableError as error:
                        errors.append(error)
                        active.pop()
                else:
                    yield key, work.answer()
            if not active:
                break
            ended = [index for index, (_, work) in enumerate(active) if work.has_ended()]
            if not ended:
                client.step()
            for gone, index in enumerate(ended):
                key, work = active.pop(index - gone)
                try:
                    answer = work.answer()
                except UnavailableError as error:
                    errors.append(error)
                else:
                    yield key, answer
    finally:
        client.abort(feed for _, work in active for feed in work.feeds)
    if errors:
        raise errors[0]


@contextmanager
def _submitted(client: Client, feeds: list[Feed]) -> Iterator[None]:
    """Whatever has not finished when the block is left, for any reason, is aborted."""
    try:
        client.submit(feeds)
        yield
    finally:
        client.abort(feeds)
