"""What all routes that generate share, and the envelope of OpenAI's chat and text completions."""

import secrets
import time
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple

from pydantic import Field

from model_executor.api.job import News
from model_executor.core.errors import RequestError
from model_executor.core.params import Sampling, SamplingParams
from model_executor.core.prompt import ModelInputs
from model_executor.core.results import Logprobs, Piece
from model_executor.core.strict_json import Json, to_json
from model_executor.requests.conversation import Conversation
from model_executor.requests.reader import ReplyForm
from model_executor.server.calls import MAX_SEQUENCES, Body, Label, ServedModel, StreamingCall
from model_executor.server.fields import Fields, only, whole_number
from model_executor.server.load import ENTRY_BYTES, TOKEN_BYTES, logprob_bytes
from model_executor.server.media import MediaReader
from model_executor.server.protocol import ApiError, field_error
from model_executor.server.sampling import MAX_BAD_WORD_CHARACTERS, MAX_STOP_LENGTH, MAX_STOPS, SamplingFields
from model_executor.server.writing import json_parts

MAX_CHOICES = 128
MAX_LOGPROBS = 20


class StreamOptions(Fields):
    include_usage: bool = False
    include_obfuscation: Annotated[bool, only(False)] = False
    continuous_usage_stats: Annotated[bool, only(False)] = False


class GeneratingBody(SamplingFields, Body):
    n: Annotated[int, whole_number(1, MAX_CHOICES)] = 1
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = Field(None, description="By default, only if the model has no tokenizer.")
    safety_identifier: Label = None
    prompt_cache_key: Label = None
    metadata: Json | None = None
    store: Annotated[bool, only(False)] = False
    use_beam_search: Annotated[bool, only(False)] = False
    length_penalty: Annotated[float, only(1.0)] = 1.0


class Usage(NamedTuple):
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int  # of the prompts
    reasoning_tokens: int  # of the completions


def conversation_ids(model: ServedModel, conversation: Conversation) -> list[int]:
    """The prompt that the model would get."""
    prompt = MediaReader(model.options).resolve(model.client.prompts.from_chat(conversation))
    return model.client.prompts.read(prompt, add_special_tokens=False).token_ids


class SamplingCall(StreamingCall):
    """A call that generates, in any protocol."""

    n = 1  # choices for each prompt

    def sampling(self, params: SamplingParams) -> Sampling:
        if sum(map(len, params.bad_words or ())) > MAX_BAD_WORD_CHARACTERS:
            raise field_error("bad_words", f"may hold {MAX_BAD_WORD_CHARACTERS} characters in all.")
        sampling = replace(self.client.sampling(params), adapter=self.adapter)
        if len(sampling.stop) > MAX_STOPS or any(len(stop) > MAX_STOP_LENGTH for stop in sampling.stop):
            raise RequestError(f"stop may hold {MAX_STOPS} strings of up to {MAX_STOP_LENGTH} characters each.")
        self.reserve(ENTRY_BYTES * len(sampling.logit_bias))
        self.token_bytes += logprob_bytes(sampling.logprobs)
        return sampling

    def admit(self, inputs: ModelInputs, sampling: Sampling, reply: ReplyForm | None = None) -> None:
        """Add the `n` requests of one prompt."""
        if len(self.feeds) + self.n > MAX_SEQUENCES:
            raise RequestError(f"The prompts times n make more than {MAX_SEQUENCES} sequences. Split the call.")
        per_token = TOKEN_BYTES + logprob_bytes(sampling.prompt_logprobs)
        pixels = sum(tensor.nbytes for span in inputs.spans for tensor in (span.media or {}).values())
        self.reserve(self.n * len(inputs.token_ids) * per_token + pixels)
        self.feeds += self.client.samples(self.n, inputs, sampling, pieces=True, salt=self.salt, reply=reply)

    def converse(self, conversation: Conversation, params: SamplingParams) -> None:
        """Add the requests that answer a conversation. Their pieces have events."""
        self.admit(
            *self.client.conversation(conversation, self.sampling(params), MediaReader(self.model.options).resolve)
        )

    def usage(self) -> Usage:
        firsts = self.feeds[:: self.n]
        return Usage(
            prompt_tokens=sum(feed.prompt_length for feed in firsts),
            completion_tokens=sum(feed.generated for feed in self.feeds),
            cached_tokens=sum(feed.cached_tokens for feed in firsts),
            reasoning_tokens=sum(feed.reasoning_tokens for feed in self.feeds),
        )


class GeneratingCall(SamplingCall):
    id_prefix: str
    objects: tuple[str, str]  # OpenAI's names for a whole answer and for a chunk

    def __init__(self, model: ServedModel, body: GeneratingBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        if body.stream_options is not None and not body.stream:
            raise field_error("stream_options", "needs stream: true.")
        self.n = body.n
        self.stream = body.stream
        self._streams_usage = body.stream_options is not None and body.stream_options.include_usage
        self._with_ids = self.client.tokenizer is None if body.return_token_ids is None else body.return_token_ids
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "object": self.objects[self.stream],
            "created": int(time.time()),
            "model": self.model_name,
        }
        # A chunk goes out for every token, so what all of them share is encoded once.
        shared = self._envelope | ({"usage": None} if self._streams_usage else {})
        self._chunk_start = f'data: {to_json(shared)[:-1]},"choices":['

    @abstractmethod
    def choice(self, index: int, piece: Piece) -> Json:
        """An entry of `choices`, without its index: of a chunk if the call streams, otherwise of the answer."""

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choices = (self._entry(index, piece) for index, piece in enumerate(pieces))
        return self._envelope | {"choices": choices, "usage": self._usage()}

    def events(self, news: News) -> Iterator[str]:
        for index, piece in news:
            yield from json_parts(self._entry(index, piece), self._chunk_start, "]}\n\n")

    def last_events(self, error: ApiError | None) -> str:
        last = None
        if error is not None:  # OpenAI's clients raise on this event.
            last = error.body()
        elif self._streams_usage:
            last = self._envelope | {"choices": [], "usage": self._usage()}
        return (f"data: {to_json(last)}\n\n" if last else "") + "data: [DONE]\n\n"

    def _entry(self, index: int, piece: Piece) -> Json:
        entry = {"index": index, **self.choice(index, piece)}
        if self._with_ids:
            entry["token_ids"] = piece.token_ids
        return entry

    def _usage(self) -> Json:
        usage = self.usage()
        return {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
            "completion_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        }


def finite(logprob: float) -> float:
    """JSON has no infinity, so an impossible token gets -9999, as at OpenAI."""
    return logprob if logprob > -9999 else -9999.0


def ranked(row: Logprobs) -> Logprobs:
    """The likeliest first."""
    return dict(sorted(zip(row, map(finite, row.values()), strict=True), key=lambda entry: -entry[1]))
