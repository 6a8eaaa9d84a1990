"""`AsyncRunner`: the Python interface for asyncio."""

from __future__ import annotations

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncGenerator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar, Unpack

import torch
from torch import Tensor

from model_executor.api import work
from model_executor.api.client import CLOSED, Client
from model_executor.api.job import Job
from model_executor.api.runner import Runner
from model_executor.api.stepper import Stepper
from model_executor.api.work import Params, PromptLike, Prompts, Work
from model_executor.config.settings import Settings
from model_executor.core.errors import RequestError
from model_executor.core.params import PoolingParams, SamplingParams
from model_executor.core.results import Piece, Result
from model_executor.loaders.updates import Tensors
from model_executor.requests.conversation import ChatOptions, Conversation, Messages, Variables
from model_executor.requests.text import Tokenizer

T = TypeVar("T")

ADMITTING_THREADS = 8  # Each may hold a decoded image.


@dataclass(frozen=True)
class _Loaded:
    runner: Runner
    stepper: Stepper


class AsyncRunner:
    """`Runner`'s calls as coroutines, for any number of tasks. Cancelling one aborts its requests.

    Making one does nothing yet. The model loads on entering `async with`, or else at the first call.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        state_dict: Mapping[str, Any] | None = None,
        **settings: Any,
    ) -> None:
        self._make: Callable[[], Runner] = partial(Runner, model, state_dict=state_dict, **settings)
        self._life = ThreadPoolExecutor(1, "model-executor-life")  # loads and closes, in that order
        self._admitting = ThreadPoolExecutor(ADMITTING_THREADS, "model-executor-admission")
        self._loading: Future[_Loaded] | None = None
        self._closing: Future[None] | None = None
        self._lock = threading.Lock()  # for the two futures: the tasks may belong to several loops

    @classmethod
    def from_yaml(
        cls, path: str | os.PathLike[str], *, state_dict: Mapping[str, Any] | None = None, **overrides: Any
    ) -> Self:
        """Keywords override the file, which is read when the model loads."""
        runner = cls()
        runner._make = partial(Runner.from_yaml, path, state_dict=state_dict, **overrides)
        return runner

    @property
    def settings(self) -> Settings:
        return self._ready().runner.settings

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._ready().runner.tokenizer

    async def generate(self, prompts: Prompts, params: Params = None) -> list[Result]:
        """One result a prompt, in order. If any prompt is bad, this raises before anything has run."""
        return await self._run(lambda client: work.generate(client, prompts, params))

    async def chat(
        self,
        messages: Messages | Sequence[Messages],
        params: Params = None,
        *,
        chat_template_kwargs: Variables = None,
        **options: Unpack[ChatOptions],
    ) -> list[Result]:
        """Answer one conversation of OpenAI-style messages, or each of a list of them."""
        shared = Conversation(chat_template_kwargs=chat_template_kwargs, **options)
        return await self._run(lambda client: work.chat(client, messages, params, shared))

    async def stream(
        self,
        prompt: PromptLike | Messages,
        params: SamplingParams | None = None,
        *,
        chat_template_kwargs: Variables = None,
        **options: Unpack[ChatOptions],
    ) -> AsyncGenerator[Piece, None]:
        """Yield the answer to a prompt or a conversation as it grows. It pauses while its reader is far behind."""
        shared = Conversation(chat_template_kwargs=chat_template_kwargs, **options)
        feed = await self._admit(lambda client: work.single(client, prompt, params, shared, pieces=True))
        with self._ready().stepper.submit([feed], stream=True) as job:
            async for news in job:
                for _, piece in news:
                    with _aborted_with_its_task(job):
                        yield piece

    async def embed(self, prompts: Prompts, params: PoolingParams | None = None) -> Tensor:
        """Embeddings [prompts, width]. Like all pooled outputs, they are float32 and on the host."""
        return await self._run(lambda client: work.embed(client, prompts, params))

    async def pool(
        self, prompts: Prompts, params: PoolingParams | Sequence[PoolingParams] | None = None
    ) -> list[Tensor]:
        """A tensor a prompt: [width] for embed, [tokens, hidden] for token_embed, [labels] for classify and score.

        token_classify gives [tokens, labels].
        """
        return await self._run(lambda client: work.pool(client, prompts, params))

    async def score(self, query: str, documents: str | Sequence[str], params: PoolingParams | None = None) -> Tensor:
        """How well each document answers the query, by a cross-encoder: [documents]."""
        return await self._run(lambda client: work.score(client, query, documents, params))

    @property
    def adapters(self) -> list[str]:
        return self._ready().runner.adapters

    async def add_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Load a PEFT LoRA adapter from a folder or a hub id. On an error nothing has changed."""
        await self._admit(lambda client: client.add_adapter(name, source))

    async def remove_adapter(self, name: str) -> None:
        """The name is free at once. Requests that were admitted with the adapter finish with it."""
        await self._admit(lambda client: client.remove_adapter(name))

    async def update_weights(self, tensors: Tensors) -> None:
        """Replace any of the weights, by their checkpoint names, once the running requests have ended."""
        await self._admit(lambda client: client.training.update_weights(tensors))

    async def reset_prefix_cache(self) -> None:
        """Later requests find nothing of what has been computed so far."""
        await self._admit(lambda client: client.training.reset_prefix_cache())

    async def sleep(self) -> None:
        """Finish the running requests, move the weights to the host, and free the device's memory."""
        await self._admit(lambda client: client.training.sleep())

    async def wake(self) -> None:
        """Take back the memory that `sleep` gave up."""
        await self._admit(lambda client: client.training.wake())

    async def close(self) -> None:
        """Abort what is running and free the device's memory."""
        await _outcome(self._begin_closing())

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            self._begin_closing()  # Loading cannot be stopped, so a cancelled task leaves the closing to follow it.
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _run(self, admit: Callable[[Client], Work[T]]) -> T:
        admitted = await self._admit(admit)
        with self._ready().stepper.submit(admitted.feeds) as job:
            async for _ in job:
                pass
        return await asyncio.to_thread(admitted.answer)  # not behind the calls that wait to be admitted

    async def _admit(self, admit: Callable[[Client], T]) -> T:
        await self._start()
        return await asyncio.wrap_future(self._admitting.submit(admit, self._ready().runner.client))

    def _ready(self) -> _Loaded:
        if self._closing is not None:
            raise RequestError(CLOSED)
        if self._loading is None or not self._loading.done():
            raise RequestError("The model has not loaded yet. Enter `async with` first.")
        return self._loading.result()

    async def _start(self) -> None:
        with self._lock:
            if self._closing is not None:
                raise RequestError(CLOSED)
            if self._loading is None:
                # "cuda" means the caller's current device, which another thread would not inherit.
                device = torch.cuda.current_device() if torch.cuda.is_initialized() else -1
                self._loading = self._life.submit(self._load, device)
        await _outcome(self._loading)

    def _load(self, cuda_device: int) -> _Loaded:
        make = self._make
        del self._make  # It may hold a state_dict.
        if cuda_device >= 0:
            torch.cuda.set_device(cuda_device)
        runner = make()
        stepper = Stepper(runner.client)
        weakref.finalize(self, stepper.stop)  # The thread would otherwise keep a forgotten runner's model for ever.
        return _Loaded(runner, stepper)

    def _begin_closing(self) -> Future[None]:
        with self._lock:
            if self._closing is None:
                self._closing = self._life.submit(self._close)
                self._life.shutdown(wait=False)
            return self._closing

    def _close(self) -> None:
        self._admitting.shutdown(wait=False)
        if self._loading is None or self._loading.exception() is not None:
            return
        loaded = self._loading.result()
        try:
            loaded.runner.close()  # first, so that the calls in progress get results with the reason "abort"
        finally:
            loaded.stepper.stop()


async def _outcome(shared: Future[T]) -> T:
    """Cancelling the task does not cancel what others wait for too."""
    if shared.done():
        return shared.result()
    return await asyncio.shield(asyncio.wrap_future(shared))


@contextmanager
def _aborted_with_its_task(job: Job) -> Iterator[None]:
    """A task that is cancelled between two pieces does not close the generator, if a variable still holds it."""
    task = asyncio.current_task()
    assert task is not None

    def on_done(_: object) -> None:
        if task.cancelled():
            job.abort()

    task.add_done_callback(on_done)
    try:
        yield
    finally:
        task.remove_done_callback(on_done)
