"""Makes pooling requests, with the checkpoint's defaults, and gives their outputs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from model_executor.config.settings import Settings
from model_executor.core.errors import RequestError, TooLongError, admit_each
from model_executor.core.params import Pooling, PoolingParams
from model_executor.core.prompt import ModelInputs, Prompt
from model_executor.core.request import Request
from model_executor.models import CausalLM, Model
from model_executor.requests.admission import Admission, require_task
from model_executor.requests.cutting import Cutter, Tokenized
from model_executor.requests.prompts import PromptReader, as_prompt, checked_token_ids
from model_executor.requests.templated import TemplateCutter
from model_executor.requests.text import Tokenizer
from model_executor.worker.pooling import PoolingReader, reader_of

_HOW_TO_CUT = (
    "Split it, or have it cut: give `truncate: true` as a setting or in the request, "
    "PoolingParams(truncate=True) in Python, or --truncate on the command line."
)


class PoolingAdmission:
    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer | None,
        prompts: PromptReader,
        admission: Admission,
        settings: Settings,
    ) -> None:
        self._model = model
        self._config = config = model.pooling.config
        self._tokenizer = tokenizer
        self._prompts = prompts
        self._admission = admission
        self._truncate = settings.truncate
        self._template = settings.chat_template
        self._usual_task = next((task for task in ("classify", "token_classify") if task in model.tasks), "embed")
        # A model that was made to pool reads a text as sentence-transformers does. Any other reads it as a prompt.
        made_to_pool = config.declared or not model.config.causal or self._usual_task != "embed"
        self._longest = settings.max_model_len or model.config.max_positions
        self._limit = self._longest  # of a text, and of whatever is cut
        if made_to_pool and settings.max_model_len is None and tokenizer is not None:
            self._limit = int(min(config.max_length or tokenizer.model_max_length, self._longest))
        self._text_cutter = self._cutter if made_to_pool else None

    @cached_property
    def _cutter(self) -> Cutter | None:
        """It copies the tokenizer, which a model that only generates need not wait for."""
        if getattr(self._tokenizer, "backend_tokenizer", None) is None:
            return None
        if self._config.messages is not None:
            return TemplateCutter(self._tokenizer, self._config, self._limit, self._template)
        return Cutter(self._tokenizer, self._config, self._limit)

    @property
    def labels(self) -> list[str]:
        """A classifier's, in the order of its outputs. Those without a name are called as in transformers."""
        config = self._model.config
        names = {int(index): str(name) for index, name in (config.raw.get("id2label") or {}).items()}
        return [names.get(index, f"LABEL_{index}") for index in range(len(names) or config.get("num_labels", 2))]

    def task(self, given: str | None) -> str:
        task = given or self._usual_task
        require_task(self._model, task)
        return task

    def options(self, params: object, task: str | None = None) -> Pooling:
        """Fill in what `params` leaves open. `task` is the one that the caller's method stands for."""
        if params is None:
            params = PoolingParams()
        if not isinstance(params, PoolingParams):
            raise RequestError(f"params must be PoolingParams, not {type(params).__name__}.")
        if task and params.task not in (None, task):
            raise RequestError(f"{task}() cannot do the task {params.task!r}. Use pool().")
        model, config = self._model, self._config
        task = self.task(task or params.task)
        if config.unavailable and not params.pooling:
            raise RequestError(
                f"The hub cannot be reached, and the cache has no {config.unavailable}, which may say how this model "
                "pools. Start it once with the hub in reach, or give `pooling` (mean, cls or last) to do without."
            )
        method = params.pooling or model.pooling_method(task)
        normalize = {"embed": config.normalize, "token_embed": False}.get(task, config.activation != "Identity")
        normalize = normalize if params.normalize is None else params.normalize
        pooling = Pooling(
            task, method, normalize, params.dimensions, cut_to=self._cut_to(params), adapter=params.adapter
        )
        if pooling.classifies and params.dimensions:
            raise RequestError(f"dimensions applies to embeddings, not to the task {task!r}.")
        if pooling.per_token and params.pooling and not config.unavailable:
            raise RequestError(f"{task} gives a row for each token, so pooling does not apply. Leave it out.")
        full = self._full_width(task)
        if (params.dimensions or 0) > full:
            raise RequestError(f"dimensions is {params.dimensions}, but the embeddings have only {full}.")
        if task != "embed" or params.dimensions or not config.dimensions:
            return pooling
        # sentence-transformers shortens what its Normalize module gives, and normalises again only if asked to.
        return replace(pooling, dimensions=config.dimensions, normalize_first=not params.normalize)

    def width(self, pooling: Pooling) -> int:
        """Of an embedding."""
        full = self._full_width(pooling.task)
        return min(pooling.dimensions or full, full)

    def requests(
        self, prompts: Sequence[Any], options: Sequence[Pooling], query: str | None = None, salt: bytes = b""
    ) -> list[Request]:
        """With a query, each prompt is the second text of a pair."""
        prompts = [_as_text(prompt) for prompt in prompts]
        if query is not None:
            self._prompts.check_text(query, may_be_empty=True)
            if self._text_cutter is None:
                raise RequestError("score needs a fast tokenizer. Give pool() the pair's token ids instead.")

        def check(index: int) -> None:
            if query is not None or isinstance(prompts[index], str):
                self._prompts.check_text(prompts[index], may_be_empty=self._text_cutter is not None)

        admit_each(len(prompts), check)
        texts = {index: text for index, text in enumerate(prompts) if isinstance(text, str)}
        # They come in order and on demand, so a text that is too long is refused before the rest are tokenised.
        tokenized = self._text_cutter.tokenize(texts, query) if self._text_cutter else None

        def admit(index: int) -> Request:
            pooling = options[index]
            if tokenized is not None and index in texts:
                _, text = next(tokenized)
                inputs, uncut_length = self._from_text(text, pooling.cut_to)
            else:
                inputs, uncut_length = self._from_prompt(as_prompt(prompts[index]), pooling.cut_to)
            request = self._admission.request(inputs)
            request.salt = salt
            request.cut = request.prompt_length < uncut_length
            request.readers = (PoolingReader(self._model, pooling, self._length(request, pooling)),)
            return request

        return admit_each(len(prompts), admit)

    def passages(self, texts: Sequence[str], most: int, pooling: Pooling, query: str | None) -> Iterator[list[str]]:
        cutter = self._cutter
        if cutter is None:
            raise RequestError("To split documents needs a fast tokenizer.")
        for text in (query or "", *texts):
            self._prompts.check_text(text, may_be_empty=True)
        room = cutter.room_beside(query, pooling.cut_to or self._limit)
        return cutter.passages(texts, most, room)

    def _cut_to(self, params: PoolingParams) -> int | None:
        count = params.truncate_prompt_tokens
        if count is None:
            cuts = self._truncate if params.truncate is None else params.truncate
            return self._limit if cuts else None
        if count > self._limit:
            raise RequestError(
                f"truncate_prompt_tokens is {count}, but the model's limit is {self._limit} tokens. "
                "Lower it, or give -1 for the limit."
            )
        return self._limit if count == -1 else count

    def _full_width(self, task: str) -> int:
        dense = self._config.dense
        return dense[-1].outputs if dense and task == "embed" else self._model.config.hidden_size

    def _from_text(self, tokenized: Tokenized, cut_to: int | None) -> tuple[ModelInputs, int]:
        """The inputs, and their length before the cut."""
        assert self._text_cutter is not None
        length = self._text_cutter.length(tokenized)
        if cut_to is None and length > self._limit:
            raise self._too_long("text" if len(tokenized.texts) == 1 else "pair", length, self._limit)
        ids, segments = self._text_cutter.assemble(tokenized, cut_to or self._limit)
        types = np.array(segments, dtype=np.int32) if self._model.config.segments > 1 and any(segments) else None
        return ModelInputs(checked_token_ids(self._model, ids), token_types=types), length

    def _from_prompt(self, prompt: Prompt, cut_to: int | None) -> tuple[ModelInputs, int]:
        """The same for any other prompt. Unless it is to be cut, it may be as long as a prompt for generation."""
        if isinstance(prompt.text, str) and self._config.messages is not None:
            raise RequestError(
                "This model's texts go through its chat template, which takes only a plain text, and needs a fast "
                "tokenizer. Give the rendered prompt as token ids."
            )
        if isinstance(prompt.text, str):
            prompt = replace(prompt, text=self._config.prompt + prompt.text)
        inputs = self._prompts.read(prompt)
        length = len(inputs.token_ids)
        if not _is_plain(prompt) or prompt.embeds is not None:
            if cut_to is not None and length > cut_to:
                raise RequestError(
                    f"The prompt has {length} tokens, and cannot be cut to {cut_to}: only a text or token ids can, "
                    "without media, embeds or token types. Shorten it."
                )
        elif cut_to is None:
            if length > self._longest:
                raise self._too_long("prompt", length, self._longest)
        elif length > cut_to:
            ids = self._cutter.cut_ids(inputs.token_ids, cut_to) if self._cutter else inputs.token_ids[:cut_to]
            inputs = self._prompts.read(ids)
        return inputs, length

    def _too_long(self, what: str, length: int, limit: int) -> RequestError:
        name = "max_model_len" if limit == self._longest else "the model's limit"
        return TooLongError(f"The {what} is too long: it has {length} tokens, but {name} is {limit}. {_HOW_TO_CUT}")

    def _length(self, request: Request, pooling: Pooling) -> int:
        """As in transformers, a decoder's classifier reads the last token that is not padding."""
        length, config = request.prompt_length, self._model.config
        is_decoder = config.causal or isinstance(self._model, CausalLM)
        if pooling.classifies and not pooling.per_token and is_decoder and not request.spans:
            while length > 1 and request.token_ids[length - 1] == config.get("pad_token_id"):
                length -= 1
        return length


def _is_plain(prompt: Prompt) -> bool:
    return sum(value is not None for value in vars(prompt).values()) == 1


def _as_text(prompt: Any) -> Any:
    return prompt.text if isinstance(prompt, Prompt) and _is_plain(prompt) and isinstance(prompt.text, str) else prompt


def pooled_output(request: Request) -> Tensor:
    if request.finish_reason != "stop":
        raise RequestError(request.error or "The request was aborted.")
    reader = reader_of(request)
    rows = torch.cat(reader.parts)
    return rows if reader.pooling.per_token else rows[0]
