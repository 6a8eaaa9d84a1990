"""Waits for generating requests, and gives their results, whole or piece by piece."""

from __future__ import annotations

from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, TypeVar

import torch

from model_executor.engine.core import Engine
from model_executor.engine.text import TextStream, decode_continuation
from model_executor.runner.readers import HiddenStates, PromptLogprobs
from model_executor.types.errors import RequestError
from model_executor.types.request import Request
from model_executor.types.results import Logprobs, Piece, Result

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Key = TypeVar("Key")


@contextmanager
def submitted(engine: Engine, requests: Mapping[Request, TextStream | None]) -> Iterator[None]:
    """Whatever has not finished when the block is left, for any reason, is aborted."""
    try:
        engine.add(requests)
        yield
    finally:
        for request in requests:
            engine.abort(request)


def run_to_end(engine: Engine, requests: Mapping[Request, TextStream | None]) -> None:
    with submitted(engine, requests):
        for request in requests:
            while request.finish_reason is None:
                engine.step()


def generate(engine: Engine, tokenizer: PreTrainedTokenizerBase | None, requests: list[Request]) -> list[Result]:
    texts = {each: _stop_watch(tokenizer, each) for each in requests}
    run_to_end(engine, texts)
    return [_result(request, text, tokenizer) for request, text in texts.items()]


def as_completed(
    engine: Engine,
    tokenizer: PreTrainedTokenizerBase | None,
    jobs: Iterator[tuple[Key, Request | RequestError]],
    window: int,
) -> Generator[tuple[Key, Result], None, None]:
    """Keep `window` requests in the engine, and take the next job only when one of them ends."""
    active: dict[Request, tuple[Key, TextStream | None]] = {}
    malformed: list[RequestError] = []

    def next_job() -> tuple[Key, Request | RequestError] | None:
        try:
            return None if malformed else next(jobs, None)
        except RequestError as error:  # It has no key to be answered under, and must not cost the others their work.
            malformed.append(error)
            return None

    try:
        while True:
            while len(active) < window and (job := next_job()) is not None:
                key, request = job
                if isinstance(request, RequestError):
                    yield key, Result(None, [], [], "error", error=str(request))
                else:
                    active[request] = key, _stop_watch(tokenizer, request)
                    engine.add({request: active[request][1]})
            if not active:
                break
            while not (ended := [request for request in active if request.finish_reason is not None]):
                engine.step()
            for request in ended:
                key, text = active.pop(request)
                yield key, _result(request, text, tokenizer)
    finally:
        for request in active:
            engine.abort(request)
    if malformed:
        raise malformed[0]


class Feed:
    """A request's output, cut into pieces. `text` goes to `Engine.add` with the request."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase | None, request: Request, shown: Mapping[int, str] | None = None
    ) -> None:
        self.request, self.text, self._sent = request, _text_stream(tokenizer, request, shown), 0

    def take(self) -> Piece | None:
        """What is new since the last piece, if anything is."""
        request, sent = self.request, self._sent
        reason, count = request.finish_reason, request.generated
        if reason is None and count == sent:
            return None
        tokens = request.token_ids[request.prompt_length + sent : request.prompt_length + count]
        logprobs = request.logprobs[sent:count] if _wants_logprobs(request) else None
        self._sent = count
        return Piece(
            self.text.take() if self.text else None, tokens, logprobs, reason, request.error if reason else None
        )


def stream(engine: Engine, tokenizer: PreTrainedTokenizerBase | None, request: Request) -> Generator[Piece, None, None]:
    feed, piece = Feed(tokenizer, request), None
    with submitted(engine, {request: feed.text}):
        while piece is None or piece.finish_reason is None:
            if (piece := feed.take()) is None:
                engine.step()
            else:
                yield piece


def prompt_logprobs(request: Request) -> list[Logprobs | None] | None:
    return next((reader.rows for reader in request.readers if isinstance(reader, PromptLogprobs)), None)


def _text_stream(
    tokenizer: PreTrainedTokenizerBase | None, request: Request, shown: Mapping[int, str] | None = None
) -> TextStream | None:
    if tokenizer is None or request.sampling is None:
        return None
    return TextStream(tokenizer, request.token_ids, request.sampling.stop, shown)


def _stop_watch(tokenizer: PreTrainedTokenizerBase | None, request: Request) -> TextStream | None:
    """Only a stop string needs the text while the request runs."""
    return _text_stream(tokenizer, request) if request.sampling and request.sampling.stop else None


def _wants_logprobs(request: Request) -> bool:
    return request.sampling is not None and request.sampling.logprobs is not None


def _result(request: Request, text_stream: TextStream | None, tokenizer: PreTrainedTokenizerBase | None) -> Result:
    assert request.finish_reason is not None
    prompt, output = request.token_ids[: request.prompt_length], request.token_ids[request.prompt_length :]
    text = text_stream.text if text_stream else None
    if text is None and tokenizer is not None:
        ended = bool(output) and output[-1] in request.end_tokens
        text = decode_continuation(tokenizer, prompt, output[:-1] if ended else output)
    hidden = next((reader.parts for reader in request.readers if isinstance(reader, HiddenStates)), None)
    return Result(
        text=text,
        token_ids=output,
        prompt_token_ids=prompt,
        finish_reason=request.finish_reason,
        logprobs=request.logprobs if _wants_logprobs(request) else None,
        prompt_logprobs=prompt_logprobs(request),
        hidden_states=torch.cat(hidden) if hidden else None,
        cached_tokens=request.cached_tokens or 0,
        error=request.error,
    )
