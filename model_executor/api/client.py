"""`Client`: the one way to the engine, for `Runner`, `AsyncRunner` and the server.

A caller admits a request and gets its `Feed`, submits that, and reads it while somebody steps. `Runner` steps on its
caller's thread. The other two leave that to a `Stepper`.
"""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from model_executor.api.startup import Parts
from model_executor.api.training import TrainingControl
from model_executor.core.errors import RequestError
from model_executor.core.params import Pooling, Sampling
from model_executor.core.prompt import ModelInputs, Prompt
from model_executor.layers import ImageMoE, TextMoE
from model_executor.loaders.peft_files import find_adapter
from model_executor.requests.conversation import Conversation
from model_executor.requests.feed import Feed
from model_executor.requests.prompts import PromptReader
from model_executor.requests.reader import ReplyForm
from model_executor.requests.text import TextStream, special_spellings
from model_executor.worker.transfer import Fence

CLOSED = "The runner is closed. Make a new one."


@dataclass(frozen=True)
class EngineLoad:
    waiting: int  # sequences
    running: int
    total_pages: int
    free_pages: int
    preemptions: int  # since the start


class Client:
    """Any thread may call it. Admission takes time and touches nothing that a step uses."""

    def __init__(self, parts: Parts) -> None:
        self._open: Parts | None = parts
        self._engine = parts.engine
        self.settings = parts.settings
        self.tokenizer = parts.tokenizer
        self._special = special_spellings(parts.tokenizer)
        self.spelling = parts.admission.spelling
        self.max_length = parts.admission.max_length  # of a prompt and its output together
        self.tasks = parts.engine.worker.model.tasks
        self.labels = parts.pooling.labels

    @property
    def _parts(self) -> Parts:
        parts = self._open
        if parts is None:
            raise RequestError(CLOSED)
        return parts

    # Admission: all that a request needs is said here, and all that can be wrong with it is found here.

    @property
    def prompts(self) -> PromptReader:
        return self._parts.prompts

    def sampling(self, params: object) -> Sampling:
        """`SamplingParams`, checked against the model and with its defaults."""
        return self._parts.admission.sampling(params)

    def conversation(
        self, conversation: Conversation, sampling: Sampling, fetch: Callable[[Prompt], Prompt] | None = None
    ) -> tuple[ModelInputs, Sampling, ReplyForm]:
        """What `generation` and `samples` need to answer it. `fetch` reads the media that its messages name."""
        prompt = self.prompts.from_chat(conversation)
        sampling, reply = self._parts.replies.begin(conversation, prompt.text or "", sampling)
        inputs = self.prompts.read(fetch(prompt) if fetch else prompt, add_special_tokens=False)
        return inputs, sampling, reply

    def generation(
        self,
        inputs: ModelInputs,
        sampling: Sampling,
        *,
        pieces: bool,
        salt: bytes = b"",
        reply: ReplyForm | None = None,
        follows: bool = False,
    ) -> Feed:
        """The request keeps `inputs`. With `pieces` it is read by `Feed.take`, and without by `Feed.result`."""
        stream = None if reply is None else self._parts.replies.stream(reply, inputs.token_ids, sampling)
        reader = None if stream is None else stream.reader
        request = self._parts.admission.generation(inputs, sampling, salt, reader, follows=follows)
        self._parts.adapters.names.bind(request, sampling.adapter)
        return Feed(self.tokenizer, request, stream or self._text(inputs, sampling, pieces=pieces), pieces)

    def _text(self, inputs: ModelInputs, sampling: Sampling, *, pieces: bool) -> TextStream | None:
        """None where one call to the tokenizer at the end will do."""
        if self.tokenizer is None or not (pieces or sampling.stop or not sampling.skip_special_tokens):
            return None
        shown = None if sampling.skip_special_tokens else self._special
        include = sampling.include_stop_str_in_output
        return TextStream(self.tokenizer, inputs.token_ids, sampling.stop, shown, include_stop=include)

    def samples(
        self,
        count: int,
        inputs: ModelInputs,
        sampling: Sampling,
        *,
        pieces: bool,
        salt: bytes = b"",
        reply: ReplyForm | None = None,
    ) -> list[Feed]:
        """Several generations of one prompt. Sample `i` uses `seed + i`. Without `pieces`, `Samples` reads them."""
        if count == 1:
            return [self.generation(inputs, sampling, pieces=pieces, salt=salt, reply=reply)]
        if not self.settings.prefix_caching:  # They still share the prompt's pages, but with nobody else.
            salt = secrets.token_bytes(16)
        feeds = []
        for index in range(count):
            # A request grows its ids and fills its spans, so each needs its own.
            own = replace(inputs, token_ids=list(inputs.token_ids), spans=[replace(span) for span in inputs.spans])
            seeded = sampling if sampling.seed is None else replace(sampling, seed=sampling.seed + index)
            follows = index > 0 and not pieces
            feeds.append(self.generation(own, seeded, pieces=pieces, salt=salt, reply=reply, follows=follows))
            feeds[-1].request.shares_prompt = True
        return feeds

    def pooling(self, params: object, task: str | None = None) -> Pooling:
        """`PoolingParams`, checked against the model and with its defaults."""
        return self._parts.pooling.options(params, task)

    def embedding_width(self, pooling: Pooling) -> int:
        return self._parts.pooling.width(pooling)

    def passages(self, texts: Sequence[str], most: int, pooling: Pooling, query: str | None) -> Iterator[list[str]]:
        """The first `most` tokens of each text, in pieces that can be pooled: alone, or each in a pair with a query."""
        return self._parts.pooling.passages(texts, most, pooling, query)

    def poolings(
        self, prompts: Sequence[Any], options: Sequence[Pooling], *, query: str | None = None, salt: bytes = b""
    ) -> list[Feed]:
        """Each is read by `Feed.pooled`. With a query, each prompt is the second text of a pair."""
        requests = self._parts.pooling.requests(prompts, options, query, salt)
        for request, pooling in zip(requests, options, strict=True):
            self._parts.adapters.names.bind(request, pooling.adapter)
        return [Feed(None, request) for request in requests]

    # Running

    def submit(self, feeds: Sequence[Feed]) -> None:
        """Queue the requests of one call. Waits for the step in progress."""
        if feeds and feeds[0].request.sampling is None:
            # Like lengths share a step, which spares an encoder's attention its padding.
            feeds = sorted(feeds, key=lambda feed: -feed.prompt_length)
        self._engine.add({feed.request: feed.text for feed in feeds})

    def step(self) -> None:
        """Advance everybody's requests."""
        self._engine.step()

    def abort(self, feeds: Iterable[Feed]) -> None:
        """Never waits: a step in progress ends first. The same holds for `pause` and `resume`."""
        for feed in feeds:
            self._engine.abort(feed.request)

    def pause(self, feeds: Iterable[Feed]) -> None:
        """Others get their pages and their places in the batch."""
        for feed in feeds:
            self._engine.pause(feed.request)

    def resume(self, feeds: Sequence[Feed]) -> None:
        for feed in reversed(feeds):  # Each goes to the head of the queue.
            self._engine.resume(feed.request)

    # Controls

    @property
    def closed(self) -> bool:
        return self._engine.closed

    @property
    def failure(self) -> str | None:
        """The loss of a rank, which is known even while nothing is stepped."""
        worker = getattr(self._engine, "worker", None)  # A closed engine has none.
        return None if worker is None else worker.link.failure

    @property
    def training(self) -> TrainingControl:
        return self._parts.training

    @property
    def adapters(self) -> list[str]:
        return self._parts.adapters.names.all()

    def add_adapter(self, name: str, source: str | os.PathLike[str]) -> None:
        """Its files are read while the engine goes on."""
        [folder] = replace(self.settings, adapters={name: source}).adapters.values()  # type: ignore[dict-item]
        parts, stored = self._parts, find_adapter(folder)
        engine = self._engine
        with engine.exclusive():
            parts.adapters.check(stored)
        files = stored.read()
        with engine.exclusive(), engine.worker.link.compiling(), torch.inference_mode(False), torch.no_grad():
            parts.adapters.add(name, files, warm_up=self.settings.warmup)

    def remove_adapter(self, name: str) -> None:
        with self._engine.exclusive():
            self._parts.adapters.remove(name)

    def device_works(self) -> bool:
        """After an illegal memory access, say, CUDA fails every later call of the process."""
        try:
            with self._engine.exclusive(even_if_unavailable=True):
                Fence(self._engine.worker.device).wait()
        except Exception:
            return False
        return True

    def load(self) -> EngineLoad:
        """Never waits, so the figures may be from the middle of a step."""
        scheduler = self._engine.scheduler
        pool = self._engine.cache
        return EngineLoad(len(scheduler.waiting), len(scheduler.running), pool.total, pool.free, scheduler.preemptions)

    def expert_tallies(self) -> dict[str, list[int]]:
        """The tokens that each expert has got, by the name of its bank. May wait for a step."""
        worker = self._engine.worker
        banks = {name: each for name, each in worker.model.named_modules() if isinstance(each, TextMoE | ImageMoE)}
        # A copy from the device would spoil a graph that is being captured.
        on_gpu = worker.device.type == "cuda"
        with self._engine.exclusive(even_if_unavailable=True) if banks and on_gpu else nullcontext():
            return {name: bank.tally.tolist() for name, bank in banks.items()}

    # For the tools that check and time a model

    def cache_tokens(self) -> int:
        """What requests of the greatest length can hold."""
        worker = self._engine.worker
        return worker.layout.capacity(self._engine.cache.total, self.max_length, worker.max_tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        """Of hidden states [rows, hidden], on the model's device."""
        with self._engine.exclusive():
            worker = self._engine.worker
            return worker.logits(hidden.to(worker.device))

    def without_graphs(self) -> AbstractContextManager[None]:
        """For a caller whose hooks must see each layer run."""
        return self._engine.worker.without_graphs()

    def close(self) -> None:
        """Abort what is running, and let go of the model, though a stream may still hold the client."""
        self._engine.close()
        self._open = None
