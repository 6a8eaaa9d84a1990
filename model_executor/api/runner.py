"""`Runner`: the Python interface."""

from __future__ import annotations

import gc
import os
from collections.abc import Generator, Iterable, Mapping, Sequence
from itertools import islice
from typing import Any, Self, Unpack

import torch
from torch import Tensor

from model_executor.api import waiting, work
from model_executor.api.client import CLOSED, Client
from model_executor.api.session import Session, TokenIds, step_sessions
from model_executor.api.startup import Parts, start
from model_executor.api.work import Params, PromptLike, Prompts
from model_executor.config.settings import load_settings
from model_executor.core.errors import RequestError
from model_executor.core.params import PoolingParams, SamplingParams
from model_executor.core.results import DummyRun, Piece, PlannedMemory, Result
from model_executor.core.values import brief, is_whole
from model_executor.loaders.updates import Tensors
from model_executor.models import Model
from model_executor.requests.admission import require_task
from model_executor.requests.conversation import ChatOptions, Conversation, Messages, Variables
from model_executor.requests.text import Tokenizer


class Runner:
    """A loaded model that serves requests, from any number of threads. Its keywords are the YAML's keys.

    `client`, `model` and `start_seconds` are for the project's own server and tools. The manual promises none of them.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        state_dict: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        """`state_dict` gives the weights from memory, under the names that the checkpoint would have."""
        self._open: Parts | None = start(load_settings(None, {"model": model, **settings}), state_dict)
        self.settings = self._open.settings
        self.warmup_report: list[DummyRun] = self._open.warmup.report
        self.client = Client(self._open)

    @classmethod
    def from_yaml(
        cls, path: str | os.PathLike[str], *, state_dict: Mapping[str, Any] | None = None, **overrides: Any
    ) -> Self:
        """Keywords override the file. A model folder or a hub id will do for `path` too."""
        return cls(state_dict=state_dict, **vars(load_settings(path, overrides)))

    @property
    def _parts(self) -> Parts:
        if self._open is None:
            raise RequestError(CLOSED)
        return self._open

    @property
    def model(self) -> Model:
        """Of a split model, the first rank's share."""
        return self._parts.engine.worker.model

    @property
    def start_seconds(self) -> Mapping[str, float]:
        """Of each phase of the start."""
        return self._parts.phases

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._parts.tokenizer

    @property
    def has_chat_template(self) -> bool:
        return self._parts.prompts.chat_template is not None

    @property
    def tasks(self) -> tuple[str, ...]:
        """What this runner can do: "generate", and the tasks of `PoolingParams`."""
        return self.model.tasks

    @property
    def planned_memory(self) -> PlannedMemory | None:
        """What warm-up measured on a GPU, and the peak that no batch will pass. None on a CPU or without warm-up."""
        return self._parts.warmup.plan

    def generate(self, prompts: Prompts, params: Params = None) -> list[Result]:
        """One result a prompt, in order. If any prompt is bad, this raises before anything has run."""
        return waiting.run(self.client, work.generate(self.client, prompts, params))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        chat_template_kwargs: Variables = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Answer one conversation of OpenAI-style messages, or each of a list of them."""
        shared = Conversation(chat_template_kwargs=chat_template_kwargs, **options)
        return waiting.run(self.client, work.chat(self.client, messages, params, shared))

    def stream(
        self,
        prompt: PromptLike | Messages,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[Piece, None, None]:
        """Yield the answer to a prompt or a conversation as it grows. Dropping the iterator aborts the request."""
        shared = Conversation(chat_template_kwargs=chat_template_kwargs, **options)
        return waiting.stream(self.client, work.single(self.client, prompt, params, shared, pieces=True))

    def as_completed(
        self,
        jobs: Iterable[tuple[waiting.Key, PromptLike | Messages | Conversation, SamplingParams | None]],
        *,
        concurrency: int | None = None,
        chat_template_kwargs: Variables = None,
        **options: Unpack[ChatOptions],
    ) -> Generator[tuple[waiting.Key, Result], None, None]:
        """Take (key, prompt or conversation, params) as there is room, and yield (key, result) as each ends.

        There is room for `concurrency` jobs, by default `max_num_seqs`. A bad prompt gives a result with the reason
        "error", and the rest go on. A job that is no such triple raises, once those before it have ended.
        """
        if not isinstance(jobs, Iterable):
            raise RequestError(f"jobs must be an iterable of (key, prompt, params), not {brief(jobs)}.")
        if concurrency is not None and (not is_whole(concurrency) or concurrency < 1):
            raise RequestError(f"concurrency must be a whole number, 1 or more, not {brief(concurrency)}.")
        shared = Conversation(chat_template_kwargs=chat_template_kwargs, **options)

        def admit(index: int, job: object) -> tuple[waiting.Key, work.Work[Result]]:
            key, prompt, params = _triple(index, job)
            return key, work.one_result(self.client, prompt, params, shared)

        admitted = (admit(index, job) for index, job in enumerate(jobs))
        return waiting.as_completed(self.client, admitted, concurrency or self._parts.settings.max_num_seqs)

    def embed(self, prompts: Prompts, params: PoolingParams | None = None) -> Tensor:
        """Embeddings [prompts, width]. Like all pooled outputs, they are float32 and on the host."""
        return waiting.run(self.client, work.embed(self.client, prompts, params))

    def check_embed(self, prompts: Prompts, params: PoolingParams | None = None) -> None:
        """Raise what `embed` would for a prompt that it refuses, such as a long one, without running the model."""
        work.embed(self.client, prompts, params)

    def pool(self, prompts: Prompts, params: PoolingParams | Sequence[PoolingParams] | None = None) -> list[Tensor]:
        """A tensor a prompt: [width] for embed, [tokens, hidden] for token_embed, [labels] for classify and score.

        token_classify gives [tokens, labels].
        """
        return waiting.run(self.client, work.pool(self.client, prompts, params))

    def score(self, query: str, documents: str | Sequence[str], params: PoolingParams | None = None) -> Tensor:
        """How well each document answers the query, by a cross-encoder: [documents]."""
        return waiting.run(self.client, work.score(self.client, query, documents, params))

    def session(self) -> Session:
        """An empty KV cache for a loop that the caller drives."""
        return Session(self._parts.engine)

    def step(
        self,
        sessions: Sequence[Session],
        embeds: Sequence[Tensor] | None = None,
        *,
        token_ids: Sequence[TokenIds] | None = None,
    ) -> list[Tensor]:
        """`Session.step` for many sessions in one forward pass. On an error none of them has changed."""
        return step_sessions(self._parts.engine, sessions, embeds, token_ids)

    @property
    def adapters(self) -> list[str]:
        """The names that a request can give."""
        return self.client.adapters

    def add_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Load a PEFT LoRA adapter from a folder or a hub id. On an error nothing has changed."""
        self.client.add_adapter(name, source)

    def remove_adapter(self, name: str) -> None:
        """The name is free at once. Requests that were admitted with the adapter finish with it."""
        self.client.remove_adapter(name)

    def update_weights(self, tensors: Tensors) -> None:
        """Replace any of the weights, by their checkpoint names, once the running requests have ended."""
        self.client.training.update_weights(tensors)

    def reset_prefix_cache(self) -> None:
        """Later requests find nothing of what has been computed so far."""
        self.client.training.reset_prefix_cache()

    def sleep(self) -> None:
        """Finish the running requests, move the weights to the host, and free the device's memory."""
        self.client.training.sleep()

    def wake(self) -> None:
        """Take back the memory that `sleep` gave up."""
        self.client.training.wake()

    def warmup(self) -> list[DummyRun]:
        """Do what `warmup: true` does at start, and return the report. The KV cache keeps its size and content."""
        warmup = self._parts.warmup
        engine = self._parts.engine
        with engine.exclusive(), engine.worker.link.compiling():
            warmup.report.clear()
            warmup.compile()
            warmup.finish()
        return self.warmup_report

    def dummy_sampler_run(self, requests: int) -> DummyRun:
        """Draw a token for this many requests with the costliest options, and add the run to `warmup_report`."""
        require_task(self.model, "generate")
        with self._parts.engine.exclusive():
            return self._parts.warmup.sampler_run(self._dummy_size(requests))

    def dummy_pooler_run(self, requests: int, task: str = "embed") -> DummyRun:
        """Pool a full step's hidden states for this many requests, and add the run to `warmup_report`."""
        task = self._parts.pooling.task(PoolingParams(task=task).task)
        with self._parts.engine.exclusive():
            return self._parts.warmup.pooler_run(self._dummy_size(requests), task)

    def close(self) -> None:
        """Abort what is running and free the device's memory."""
        if self._open is not None:
            self.client.close()
            self._open = None
            gc.collect()
            if torch.cuda.is_initialized():
                torch.cuda.empty_cache()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _dummy_size(self, requests: int) -> int:
        if not is_whole(requests) or requests < 1:
            raise RequestError(f"A dummy run needs a whole number of requests, 1 or more, not {requests!r}.")
        return int(requests)


def _triple(index: int, job: Any) -> tuple[Any, ...]:
    is_sequence = isinstance(job, Iterable) and not isinstance(job, str | Mapping)
    parts = tuple(islice(job, 4)) if is_sequence else ()
    if len(parts) != 3:
        raise RequestError(f"Job {index} must be (key, prompt, params), not {brief(job)}.")
    return parts
