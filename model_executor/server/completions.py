"""/v1/completions."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

from pydantic import Field

from model_executor.core.errors import admit_each
from model_executor.core.results import Logprobs, Piece
from model_executor.core.strict_json import Json
from model_executor.requests.text import decode_continuation
from model_executor.server.calls import Prompts, ServedModel
from model_executor.server.fields import only, whole_number
from model_executor.server.generating import MAX_LOGPROBS, GeneratingBody, GeneratingCall, Usage, finite, ranked
from model_executor.server.protocol import field_error
from model_executor.server.writing import later

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for when neither the settings nor the checkpoint have one
MAX_REPEATED_LOGPROBS = 2**18  # of the prompts, which echo gives again for every choice but the first


class CompletionBody(GeneratingBody):
    prompt: Prompts
    echo: bool = Field(False, description="Puts the prompt before the text. Then max_tokens may be 0.")
    logprobs: Annotated[int | None, whole_number(0, MAX_LOGPROBS)] = None
    best_of: Annotated[int | None, whole_number(1)] = Field(None, description="Supported only as equal to n.")
    suffix: Annotated[str, only("")] = ""
    add_special_tokens: bool = Field(True, description="False is for a text that has its own, as from a template.")


class CompletionCall(GeneratingCall):
    """The continuation of each prompt."""

    body_type = CompletionBody
    id_prefix = "cmpl"
    objects = ("text_completion", "text_completion")

    def __init__(self, model: ServedModel, body: CompletionBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        if body.best_of not in (None, body.n):
            raise field_error("best_of", f"is supported only as {body.n}.")
        self._prompts = body.prompt
        self._logprobs = body.logprobs
        self.check_sizes(self._prompts)
        length = body.length(fewest=0 if body.echo else 1)
        # Scoring a text asks for no new token. The engine draws one all the same, which is dropped.
        self._only_echo = length == 0
        params = body.params(
            max_new_tokens=1 if self._only_echo else length,
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        sampling = self.sampling(params)
        if sampling.max_new_tokens is None:
            sampling = replace(sampling, max_new_tokens=max(DEFAULT_MAX_TOKENS, sampling.min_new_tokens))
        read = partial(self.client.prompts.read, add_special_tokens=body.add_special_tokens)
        admit_each(len(self._prompts), lambda index: self.admit(read(self._prompts[index]), sampling))
        if body.echo and body.logprobs is not None:
            self._check_repeats(body.logprobs)
        self._to_echo = set(range(len(self.feeds)) if body.echo else ())
        self._offsets = [0] * len(self.feeds)

    def _check_repeats(self, logprobs: int) -> None:
        tokens = sum(feed.prompt_length for feed in self.feeds[:: self.n])
        repeated = tokens * (self.n - 1) * (logprobs + 1)
        if repeated > MAX_REPEATED_LOGPROBS:
            raise field_error(
                "echo",
                f"with n of {self.n} would repeat {repeated} logprobs of the prompts, but the limit is "
                f"{MAX_REPEATED_LOGPROBS}. Get them once, in a call with max_tokens: 0 and no n.",
            )

    def usage(self) -> Usage:
        return super().usage()._replace(completion_tokens=0) if self._only_echo else super().usage()

    def _entry(self, index: int, piece: Piece) -> Json:
        return super()._entry(index, Piece("", [], [], "length") if self._only_echo else piece)

    def choice(self, index: int, piece: Piece) -> Json:
        text = piece.text or ""
        tokens = piece.token_ids
        rows = list[Logprobs | None](piece.logprobs or ())
        if index in self._to_echo:
            self._to_echo.remove(index)
            feed = self.feeds[index]
            prompt = self._echo(self._prompts[index // self.n])
            text = prompt + text
            tokens = feed.prompt_token_ids + tokens
            first = next(filter(None, (self.client.spelling(token)[1] for token in tokens)), b"")
            if prompt and first.startswith(b" ") and not prompt.startswith(" "):
                self._offsets[index] = -1  # SentencePiece puts a space before a text, which is no part of it.
            rows = (feed.prompt_logprobs or []) + rows
        logprobs = None if self._logprobs is None else self._table(index, tokens, rows)
        return {"text": text, "logprobs": logprobs, "finish_reason": piece.finish_reason}

    def _echo(self, prompt: str | list[int]) -> str:
        if isinstance(prompt, str):
            return prompt
        tokenizer = self.client.tokenizer
        if tokenizer is None:
            return ""
        # A character that the prompt only begins belongs to the completion, which ends it.
        begun = "" if self._only_echo else decode_continuation(tokenizer, prompt, [])
        return decode_continuation(tokenizer, [], prompt).removesuffix(begun)

    def _table(self, index: int, tokens: list[int], rows: Sequence[Logprobs | None]) -> Json:
        tops = later(map(self._named, rows), len(rows))
        table: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": tops, "text_offset": []}
        for token, row in zip(tokens, rows, strict=True):
            name, data = self.client.spelling(token)
            table["tokens"].append(name)
            table["token_logprobs"].append(row and finite(row[token]))
            table["text_offset"].append(max(self._offsets[index], 0))
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in data)  # the bytes that begin a character
        return table

    def _named(self, row: Logprobs | None) -> dict[str, float] | None:
        return {self.client.spelling(token)[0]: value for token, value in ranked(row).items()} if row else None
