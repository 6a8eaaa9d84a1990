"""Makes pooling requests, with the checkpoint's defaults, and gives their outputs."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model_executor.engine.admission import Admission, admit_each, require_task
from model_executor.engine.core import Engine
from model_executor.engine.cutting import Cutter
from model_executor.engine.generation import run_to_end
from model_executor.engine.prompts import PromptReader, as_prompt, checked_token_ids
from model_executor.engine.text import Tokenizer
from model_executor.models import Model
from model_executor.runner.pooling import PoolingReader, reader_of
from model_executor.types.errors import RequestError, TruncationWarning
from model_executor.types.params import Pooling, PoolingParams
from model_executor.types.prompt import ModelInputs, Prompt
from model_executor.types.request import Request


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
        self._cutter = None
        # A model that was made to pool cuts a long text, as sentence-transformers does. Any other refuses it.
        made_to_pool = self._config.declared or not model.config.causal or "classify" in model.tasks
        if made_to_pool and tokenizer is not None and getattr(tokenizer, "backend_tokenizer", None) is not None:
            limit = max_model_len or self._config.max_length or tokenizer.model_max_length
            self._cutter = Cutter(tokenizer, self._config, int(min(limit, model.config.max_positions)))

    def options(self, params: object, task: str | None = None) -> Pooling:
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

        def check(index: int) -> None:
            if query is not None or isinstance(prompts[index], str):
                self._prompts.check_text(prompts[index], may_be_empty=self._cutter is not None)

        admit_each(len(prompts), check)
        texts = {index: text for index, text in enumerate(prompts) if isinstance(text, str)}
        encoded = dict(self._cutter.encode(texts, query)) if self._cutter else {}

        def admit(index: int) -> Request:
            ids, segments, cut = encoded.get(index) or (None, (), False)
            inputs = self._read(as_prompt(prompts[index])) if ids is None else self._inputs(ids, segments)
            request = self._admission.request(inputs)
            request.cut, limit = cut, request.prompt_length
            if request.cut and options[index].truncate is False:
                raise RequestError(f"The text is longer than {limit} tokens, and truncate is off. Shorten or split it.")
            request.readers = (PoolingReader(self._model, options[index], self._length(request, options[index])),)
            return request

        return admit_each(len(prompts), admit)

    def _full_width(self, task: str) -> int:
        dense = self._config.dense
        return dense[-1].outputs if dense and task == "embed" else self._model.config.hidden_size

    def _read(self, prompt: Prompt) -> ModelInputs:
        """What is not cut. A text gets the checkpoint's default prompt here too, as one with media does."""
        if isinstance(prompt.text, str):
            prompt = replace(prompt, text=self._config.prompt + prompt.text)
        return self._prompts.read(prompt)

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
