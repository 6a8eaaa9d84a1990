"""A request's output, whole or piece by piece."""

from __future__ import annotations

from torch import Tensor

from model_executor.core.errors import UnavailableError
from model_executor.core.request import Request
from model_executor.core.results import (
    Content,
    Event,
    FinishReason,
    Logprobs,
    Piece,
    Reasoning,
    Result,
    text_of,
    tool_calls_of,
)
from model_executor.requests.pooling import pooled_output
from model_executor.requests.replies import ReplyStream
from model_executor.requests.text import TextStream, Tokenizer, decode_continuation
from model_executor.worker.readers import HiddenStates, HostRows, PromptLogprobs, Routing


class Feed:
    """What a caller holds of an admitted request. `request` and `text` are for the client, which runs it."""

    def __init__(
        self,
        tokenizer: Tokenizer | None,
        request: Request,
        text: TextStream | ReplyStream | None = None,
        pieces: bool = True,
    ) -> None:
        """Without `text`, which follows the request while it runs, a result is decoded at the end."""
        self.request = request
        self.text = text
        self._tokenizer = tokenizer
        self._pieces = pieces
        self._sent = 0
        self._whole: tuple[str | None, tuple[Event, ...]] | None = None
        wanted = request.sampling is not None and request.sampling.logprobs is not None
        self._logprobs = request.logprobs if wanted else None

    @property
    def prompt_length(self) -> int:
        return self.request.prompt_length

    @property
    def prompt_token_ids(self) -> list[int]:
        return self.request.token_ids[: self.request.prompt_length]

    @property
    def prompt_logprobs(self) -> list[Logprobs | None] | None:
        """Whole once there is a first piece."""
        return prompt_logprobs(self.request)

    @property
    def generated(self) -> int:
        return self.request.generated

    @property
    def cached_tokens(self) -> int:
        return self.request.cached_tokens or 0

    @property
    def drafted_tokens(self) -> int:
        return self.request.drafted_tokens

    @property
    def accepted_tokens(self) -> int:
        return self.request.accepted_tokens

    @property
    def reasoning_tokens(self) -> int:
        return self.text.reasoning_tokens if isinstance(self.text, ReplyStream) else 0

    @property
    def cut(self) -> bool:
        """Whether its text was longer than `prompt_length`."""
        return self.request.cut

    @property
    def refused(self) -> bool:
        """Whether its own options have caused its error."""
        return self.request.refusal is not None

    def pooled(self) -> Tensor:
        """The output of a pooling request that has ended, in float32 on the host. Raises if it has failed."""
        self._require_taken()
        return pooled_output(self.request)

    def take(self) -> Piece | None:
        """What is new since the last piece, if anything is. With `pieces`, its logprobs leave the request."""
        request = self.request
        sent = self._sent
        reason = self._finish_reason()  # Read first: another thread may be stepping.
        count = request.generated
        if reason is None and count == sent:
            return None
        tokens = request.token_ids[request.prompt_length + sent : request.prompt_length + count]
        text, events = self._take_text() if self._pieces else self._whole_text()
        logprobs = None
        if self._logprobs is not None:
            logprobs = self._logprobs[: len(tokens)]
            if self._pieces:
                del self._logprobs[: len(tokens)]
        self._sent = count
        if reason is None:
            return Piece(text, tokens, logprobs, events=events)
        stop_string = self.text.stop_string if self.text and reason == "stop" else None
        return Piece(text, tokens, logprobs, reason, request.error, events, stop_string)

    def result(self) -> Result:
        request = self.request
        reason = self._finish_reason()
        assert reason is not None
        text, events = self._whole_text()
        prompt, output = request.token_ids[: request.prompt_length], request.token_ids[request.prompt_length :]
        if text is None and self._tokenizer is not None:
            ended = bool(output) and output[-1] in request.end_tokens
            text = decode_continuation(self._tokenizer, prompt, output[:-1] if ended else output)
        return Result(
            text=text,
            token_ids=output,
            prompt_token_ids=prompt,
            finish_reason=reason,
            logprobs=self._logprobs,
            prompt_logprobs=prompt_logprobs(request),
            hidden_states=_host_rows(request, HiddenStates),
            routing=_host_rows(request, Routing),
            cached_tokens=request.cached_tokens or 0,
            error=request.error,
            content=text_of(events, Content) if isinstance(self.text, ReplyStream) else None,
            reasoning=text_of(events, Reasoning) or None,
            tool_calls=tool_calls_of(events),
            reasoning_tokens=self.reasoning_tokens,
            drafted_tokens=self.drafted_tokens,
            accepted_tokens=self.accepted_tokens,
        )

    def _finish_reason(self) -> FinishReason | None:
        """Whatever has cut a call, its reader must not take it for whole."""
        reason = self.request.finish_reason
        if reason == "error":
            self._require_taken()
        if reason == "stop" and isinstance(self.text, ReplyStream) and self.text.reader.in_call:
            return "length"
        return reason

    def _require_taken(self) -> None:
        """A request that came just before the runner fell asleep gets the error of one that came just after."""
        if self.request.turned_away:
            raise UnavailableError(self.request.error)

    def _whole_text(self) -> tuple[str | None, tuple[Event, ...]]:
        """Of a request that has ended."""
        self._whole = self._whole or self._take_text()
        return self._whole

    def _take_text(self) -> tuple[str | None, tuple[Event, ...]]:
        if isinstance(self.text, ReplyStream):
            return self.text.take()
        return self.text.take() if self.text else None, ()


def prompt_logprobs(request: Request) -> list[Logprobs | None] | None:
    return next((reader.rows for reader in request.readers if isinstance(reader, PromptLogprobs)), None)


def _host_rows(request: Request, kind: type[HostRows]) -> Tensor | None:
    return next((reader.joined() for reader in request.readers if isinstance(reader, kind)), None)
