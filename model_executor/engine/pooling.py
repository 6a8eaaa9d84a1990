"""Makes pooling requests, with the checkpoint's defaults and its way with long texts, and gives their outputs."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate, groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model_executor.engine.admission import Admission, admit_each, require_task
from model_executor.engine.core import Engine
from model_executor.engine.generation import run_to_end
from model_executor.engine.prompts import PromptReader, checked_token_ids
from model_executor.engine.text import Tokenizer
from model_executor.models import Model
from model_executor.runner.pooling import PoolingReader, reader_of
from model_executor.types.errors import RequestError, TruncationWarning
from model_executor.types.params import Pooling, PoolingParams
from model_executor.types.prompt import ModelInputs, Prompt
from model_executor.types.request import Request

_CHARACTERS_AT_ONCE = 2**20  # While it is tokenised, a text takes hundreds of bytes a character.


class PoolingAdmission:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None,
        prompts: PromptReader,
        admission: Admission,
        max_model_len: int | None,
    ) -> None:
        self._model, self._config, self._prompts, self._admission = model, model.pooling.config, prompts, admission
        self._cutter: Any = None
        # A model that was made to pool cuts a long text, as sentence-transformers does. Any other refuses it.
        made_to_pool = self._config.declared or not model.config.causal or "classify" in model.tasks
        if made_to_pool and tokenizer is not None:
            limit = max_model_len or self._config.max_length or tokenizer.model_max_length
            self._cutter = _cutting_copy(tokenizer, int(min(limit, model.config.max_positions)))

    def pooling(self, params: object, task: str | None = None) -> Pooling:
        """Fill in what `params` leaves open. `task` is the one that the caller's method stands for."""
        if params is None:
            params = PoolingParams()
        if not isinstance(params, PoolingParams):
            raise RequestError(f"params must be PoolingParams, not {type(params).__name__}.")
        if task and params.task not in (None, task):
            raise RequestError(f"{task}() cannot do the task {params.task!r}. Use pool().")
        model, config = self._model, self._config
        task = task or params.task or ("classify" if "classify" in model.tasks else "embed")
        require_task(model, task)
        method = params.pooling or config.method or ("last" if model.config.causal else "cls")
        normalize = {"embed": config.normalize, "token_embed": False}.get(task, config.activation != "Identity")
        normalize = normalize if params.normalize is None else params.normalize
        pooling = Pooling(task, method, normalize, params.dimensions, params.truncate)
        if params.truncate and self._cutter is None:
            raise RequestError(
                "truncate needs a tokenizer and a model made to pool: an encoder, a classifier or a checkpoint with "
                "modules.json. Leave it out, and shorten long texts."
            )
        if pooling.classifies and params.dimensions:
            raise RequestError(f"dimensions applies to embeddings, not to the task {task!r}.")
        if task == "token_embed" and params.pooling:
            raise RequestError("token_embed gives a row for each token, so pooling does not apply. Leave it out.")
        full = self._full_width(task)
        if (params.dimensions or 0) > full:
            raise RequestError(f"dimensions is {params.dimensions}, but the embeddings have only {full}.")
        return replace(pooling, dimensions=params.dimensions or config.dimensions) if task == "embed" else pooling

    def width(self, pooling: Pooling) -> int:
        """Of an embedding."""
        full = self._full_width(pooling.task)
        return min(pooling.dimensions or full, full)

    def requests(self, prompts: Sequence[Any], options: Sequence[Pooling], query: str | None = None) -> list[Request]:
        """With a query, each prompt is the second text of a pair."""
        prompts = [_as_text(prompt) for prompt in prompts]
        if query is not None:
            self._prompts.check_text(query, may_be_empty=True)
            if self._cutter is None:
                raise RequestError("score needs a fast tokenizer. Give pool() the pair's token ids instead.")

        def checked(index: int) -> Any:
            if query is not None or isinstance(prompts[index], str):
                self._prompts.check_text(prompts[index], may_be_empty=self._cutter is not None)
            return prompts[index]

        encoded = dict(self._encode(admit_each(len(prompts), checked), query))

        def admit(index: int) -> Request:
            ids, segments, cut = encoded.get(index) or (None, (), False)
            request = self._admission.request(
                self._read(prompts[index]) if ids is None else self._inputs(ids, segments)
            )
            request.cut, limit = cut, request.prompt_length
            if request.cut and options[index].truncate is False:
                raise RequestError(f"The text is longer than {limit} tokens, and truncate is off. Shorten or split it.")
            request.readers = (PoolingReader(self._model, options[index], self._length(request, options[index])),)
            return request

        return admit_each(len(prompts), admit)

    def _full_width(self, task: str) -> int:
        dense = self._config.dense
        return dense[-1].outputs if dense and task == "embed" else self._model.config.hidden_size

    def _read(self, prompt: Any) -> ModelInputs:
        """What is not cut. A text gets the checkpoint's default prompt here too, as one with media does."""
        self._admission.check_size(prompt)
        prompt = Prompt(text=prompt) if isinstance(prompt, str) else prompt
        if isinstance(prompt, Prompt) and isinstance(prompt.text, str):
            prompt = replace(prompt, text=self._config.prompt + prompt.text)
        return self._prompts.read(prompt)

    def _encode(self, prompts: list[Any], query: str | None) -> Iterator[tuple[int, tuple[list[int], list[int], bool]]]:
        """Each text's index, with its ids, its segments and whether it was cut. Texts share calls to all cores."""
        if self._cutter is None:
            return
        prefix, case = self._config.prompt, str.lower if self._config.lower_case else str
        texts = {index: text for index, text in enumerate(prompts) if isinstance(text, str)}
        ends = dict(zip(texts, accumulate(map(len, texts.values())), strict=True))
        for _, members in groupby(texts, lambda index: ends[index] // _CHARACTERS_AT_ONCE):
            group = list(members)
            if query is None:
                encodings = self._cutter.encode_batch_fast([case(prefix + texts[index]) for index in group])
            else:
                encodings = self._pairs(case(prefix + query), [case(texts[index]) for index in group])
            yield from zip(group, [(e.ids, e.type_ids, bool(e.overflowing)) for e in encodings], strict=True)

    @cached_property
    def _uncut(self) -> Any:
        copy = type(self._cutter).from_str(self._cutter.to_str())
        copy.no_truncation()
        return copy

    def _pairs(self, query: str, documents: list[str]) -> Iterator[Any]:
        """The tokenizer would pair every piece that it cuts from one text with every piece of the other.

        So both are shortened first, but the longer stays the longer, which leaves the tokenizer's cut as it was.
        """
        first, *seconds = self._uncut.encode_batch_fast([query, *documents], add_special_tokens=False)
        rule, length = self._cutter.truncation, len(first)

        def shorten(encoding: Any, extra: int) -> Any:
            for size in (extra + 1, extra):  # The second cut drops the pieces that the first has kept.
                encoding.truncate(rule["max_length"] + size, direction=rule["direction"])
            return encoding

        shorten(first, 1)
        for second in seconds:
            yield self._cutter.post_process(first, shorten(second, 1 + int(np.sign(len(second) - length))))

    def _inputs(self, ids: list[int], segments: Sequence[int]) -> ModelInputs:
        types = np.array(segments, dtype=np.int32) if self._model.config.segments > 1 and any(segments) else None
        return ModelInputs(checked_token_ids(self._model, ids), token_types=types)

    def _length(self, request: Request, pooling: Pooling) -> int:
        """As in transformers, a decoder's classifier reads the last token that is not padding."""
        length, config = request.prompt_length, self._model.config
        if pooling.classifies and config.causal and not request.spans:
            while length > 1 and request.token_ids[length - 1] == config.get("pad_token_id"):
                length -= 1
        return length


def _as_text(prompt: Any) -> Any:
    plain = isinstance(prompt, Prompt) and sum(value is not None for value in vars(prompt).values()) == 1
    return prompt.text if plain and isinstance(prompt.text, str) else prompt


def _cutting_copy(tokenizer: Any, limit: int) -> Any:
    """Truncation is a tokenizer's state, so the one that other threads use cannot be given any."""
    if (backend := getattr(tokenizer, "backend_tokenizer", None)) is None:
        return None
    copy = type(backend).from_str(backend.to_str())
    copy.no_padding()
    copy.enable_truncation(limit, direction=tokenizer.truncation_side)
    return copy


def pool(engine: Engine, requests: list[Request]) -> list[Tensor]:
    """Each request's output, in float32 on the host."""
    if cut := [index for index, each in enumerate(requests) if each.cut and not reader_of(each).pooling.truncate]:
        warnings.warn(TruncationWarning(cut, len(requests), requests[cut[0]].prompt_length), stacklevel=3)
    # Like lengths share a step, which spares an encoder's attention its padding.
    run_to_end(engine, dict.fromkeys(sorted(requests, key=lambda request: -request.prompt_length)))
    return admit_each(len(requests), lambda index: pooled_output(requests[index]))


def pooled_output(request: Request) -> Tensor:
    if request.finish_reason != "stop":
        raise RequestError(request.error or "The request was aborted.")
    reader = reader_of(request)
    rows = torch.cat(reader.parts)
    return rows if reader.pooling.task == "token_embed" else rows[0]
