"""Checks a prompt in any of its forms, and turns it into model inputs."""

from __future__ import annotations

from array import array
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from model_executor.core.errors import RequestError, TooLongError
from model_executor.core.prompt import ModelInputs, Prompt, Span
from model_executor.media.processor import Processor
from model_executor.models import Model
from model_executor.requests.chat import Chat, ChatPrompt
from model_executor.requests.conversation import Conversation
from model_executor.requests.formats import Format
from model_executor.requests.text import Tokenizer

_MEDIA_FIELDS = [name for name in vars(Prompt()) if name.startswith(("image", "video", "pixel"))]


class PromptReader:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None,
        processor: Processor | None,
        max_length: int,
        *,
        allow_special_tokens: bool = False,
        template: str | None = None,
    ) -> None:
        self._model = model
        self._tokenizer = tokenizer
        self._processor = processor
        self._max_characters = max(2**20, 16 * max_length)
        self._types = set(range(model.token_type_count))
        self._chat = Chat(
            tokenizer, processor, self._check_chat_text, allow_special_tokens=allow_special_tokens, template=template
        )

    @property
    def chat_template(self) -> Any:
        """None if there is none."""
        return self._chat.template

    @property
    def format(self) -> Format:
        return self._chat.format

    def from_chat(self, conversation: Conversation) -> Prompt:
        """The template writes the special tokens itself, so `read` must add none."""
        return self._chat.render(conversation)

    def _check_chat_text(self, text: str) -> None:
        self.check_size(text)
        self.check_text(text)

    def read(self, given: Any, *, add_special_tokens: bool = True) -> ModelInputs:
        prompt = as_prompt(given)
        self.check_size(prompt.text)
        for name, value in vars(prompt).items():
            if value is not None:
                check_readable(value, name)
        if prompt.text is not None and prompt.token_ids is not None:
            raise RequestError("A prompt has text or token_ids, not both.")
        if prompt.embeds is not None:
            prompt = self._with_ranges(prompt)
        elif prompt.embed_ranges is not None:
            raise RequestError("embed_ranges is given without embeds.")
        if prompt.token_ids is None:
            self.check_text(prompt.text)
        ids = None if prompt.token_ids is None else checked_token_ids(self._model, prompt.token_ids)
        if isinstance(prompt, ChatPrompt) and prompt.typed:
            ids = self._chat.encode(prompt, add_special_tokens=add_special_tokens)

        inputs = self._lay_out(prompt, ids, add_special_tokens)
        if prompt.text is not None:
            checked_token_ids(self._model, inputs.token_ids)  # A tokenizer can have more tokens than its model.
        if prompt.embeds is not None:
            inputs.spans = _with_embeds(inputs, prompt)
        if prompt.token_type_ids is not None:
            inputs.token_types = self._token_types(prompt.token_type_ids, len(inputs.token_ids))
        return inputs

    def _with_ranges(self, prompt: Prompt) -> Prompt:
        check_embeds(self._model, [prompt.embeds])
        assert prompt.embeds is not None
        # A copy on the host: the request may outlive the caller's tensor, and must not use the device's memory.
        embeds = prompt.embeds.detach().to("cpu", copy=True)
        if not embeds.isfinite().all():
            raise RequestError("embeds holds NaN or infinite values.")
        if prompt.text is None and prompt.token_ids is None and prompt.embed_ranges is None:
            return replace(prompt, embeds=embeds, token_ids=[0] * len(embeds), embed_ranges=[(0, len(embeds))])
        if prompt.token_ids is None:
            raise RequestError("embeds goes alone, or with token_ids and embed_ranges.")
        given = (
            [(0, len(embeds))]
            if prompt.embed_ranges is None and len(embeds) == len(checked_token_ids(self._model, prompt.token_ids))
            else prompt.embed_ranges
        )
        try:
            ranges = [(start, end) for start, end in (_integers(pair, "embed_ranges", "iu").tolist() for pair in given)]  # type: ignore[union-attr]
        except (TypeError, ValueError):
            raise RequestError(
                "embed_ranges must say which positions embeds replaces, as [(start, end), ...]."
            ) from None
        return replace(prompt, embeds=embeds, embed_ranges=ranges)

    def check_size(self, text: object) -> None:
        """Tokenising takes hundreds of bytes a character, so a hopeless text is refused unread."""
        if isinstance(text, str) and len(text) > (limit := self._max_characters):
            raise TooLongError(f"The prompt is too long: it has {len(text)} characters, and the limit is {limit}.")

    def check_text(self, text: object, *, may_be_empty: bool = False) -> None:
        if text is None or (text == "" and not may_be_empty):
            raise RequestError("The prompt is empty. Give text, token_ids or embeds.")
        if not isinstance(text, str):
            raise RequestError(f"A prompt's text must be a string, not {type(text).__name__}.")
        if self._tokenizer is None:
            raise RequestError("The model's folder has no tokenizer, so a prompt must be token ids.")
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"The prompt is not valid Unicode: it has a lone surrogate at {error.start}.") from None

    def _lay_out(self, prompt: Prompt, ids: list[int] | None, add_special_tokens: bool) -> ModelInputs:
        if self._processor is not None:
            self._processor.require_settings(prompt)
            given = prompt if ids is None else replace(prompt, text=None, token_ids=ids)
            return self._processor.prepare(given, add_special_tokens=add_special_tokens)
        for name in _MEDIA_FIELDS:
            if (media := getattr(prompt, name)) is not None and not (isinstance(media, list | tuple) and not media):
                raise RequestError(f"The prompt has {name}, but {type(self._model).__name__} takes only text.")
        if ids is not None:
            return ModelInputs(ids)
        assert self._tokenizer is not None
        return ModelInputs(self._tokenizer.encode(prompt.text, add_special_tokens=add_special_tokens, verbose=False))

    def _token_types(self, given: object, length: int) -> NDArray[np.int32] | None:
        types = _integers(given, "token_type_ids", "iub").astype(np.int64)
        if len(types) != length:
            raise RequestError(f"token_type_ids has {len(types)} entries, but the prompt has {length} tokens.")
        if strays := set(np.unique(types).tolist()) - self._types:
            raise RequestError(f"token_type_ids holds {min(strays)}, and this model has no experts for that type.")
        return (types != 0).astype(np.int32) if types.any() else None


def as_prompt(given: Any) -> Prompt:
    if isinstance(given, Prompt):
        return given
    return Prompt(text=given) if isinstance(given, str) else Prompt(token_ids=given)


def checked_token_ids(model: Model, given: object) -> list[int]:
    """A new list of Python ints."""
    vocab = model.config.vocab_size
    if type(given) is list and given and type(given[0]) is int:  # The usual case, in a quarter of the time.
        with suppress(TypeError, OverflowError, RuntimeError):
            (unsigned := array("I")).fromlist(given)
            if type(sum(given)) is int and np.asarray(unsigned).max() < vocab:  # The sum shows numpy's and torch's.
                return given.copy()
    ids = _integers(given, "The prompt's token ids", "iu")
    if not len(ids):
        raise RequestError("The prompt is empty. Give at least one token.")
    if len(strays := np.flatnonzero((ids < 0) | (ids >= vocab))):
        raise RequestError(
            f"The token id {ids[strays[0]]} at position {strays[0]} is out of range: the vocabulary has {vocab} tokens."
        )
    return ids.tolist()


def check_readable(given: object, name: str) -> None:
    if isinstance(given, Tensor) and (given.is_meta or given.is_nested or given.layout is not torch.strided):
        raise RequestError(f"{name} must be a dense tensor with values, not a meta, sparse or nested one.")


def check_embeds(model: Model, given: Iterable[object]) -> None:
    """Shape and dtype. Whether the values are finite is left to the caller, since asking waits for the device."""
    table = model.embed_tokens.weight
    width, dtype = table.shape[1], table.dtype
    for embeds in given:
        check_readable(embeds, "embeds")
        if not isinstance(embeds, Tensor) or len(shape := embeds.shape) != 2 or not shape[0] or shape[1] != width:
            found = list(embeds.shape) if isinstance(embeds, Tensor) else type(embeds).__name__
            raise RequestError(f"embeds must be a tensor [rows, {width}] with at least one row, not {found}.")
        if embeds.dtype != dtype:
            raise RequestError(f"embeds has dtype {embeds.dtype}, but the model runs in {dtype}. Convert it.")


def _integers(given: Any, name: str, kinds: str) -> NDArray[Any]:
    """A flat array, from a sequence or a tensor that may have a batch axis of one."""
    try:
        values = np.asarray(given.tolist() if isinstance(given, Tensor) else given)
    except (ValueError, TypeError, RuntimeError):
        values = np.asarray(None)
    if values.ndim == 2 and len(values) == 1:
        values = values[0]
    if values.ndim != 1 or (len(values) and values.dtype.kind not in kinds):
        raise RequestError(f"{name} must be a flat list of integers, not {type(given).__name__} {str(given)[:40]}.")
    return values


def _with_embeds(inputs: ModelInputs, prompt: Prompt) -> list[Span]:
    assert prompt.embeds is not None and prompt.embed_ranges is not None
    spans, used = list(inputs.spans), 0
    for start, end in prompt.embed_ranges:
        if not 0 <= start < end <= len(inputs.token_ids):
            raise RequestError(f"embed_ranges has ({start}, {end}), but the prompt has {len(inputs.token_ids)} tokens.")
        spans.append(Span(start, end, rows=prompt.embeds[used : used + end - start]))
        used += end - start
    spans.sort(key=lambda span: span.start)
    for before, after in pairwise(spans):
        if before.end > after.start:
            raise RequestError(f"embed_ranges overlap each other or an image, at position {after.start}.")
    if used != len(prompt.embeds):
        raise RequestError(f"embed_ranges cover {used} positions, but embeds has {len(prompt.embeds)} rows.")
    return spans
