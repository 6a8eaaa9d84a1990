"""What each call of a runner asks of the engine, and how its answer is made. `Runner` and `AsyncRunner` share these.

Each function checks and tokenises all its prompts, and runs none.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from model_executor.api.client import Client
from model_executor.core.errors import RequestError, admit_each
from model_executor.core.params import Sampling, SamplingParams
from model_executor.core.prompt import Prompt
from model_executor.core.results import Result
from model_executor.requests.conversation import ChatOptions, Conversation
from model_executor.requests.feed import Feed
from model_executor.requests.prompts import check_readable
from model_executor.requests.samples import Samples

T = TypeVar("T")
PromptLike = str | Sequence[int] | Prompt
Prompts = PromptLike | Sequence[PromptLike]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Work(Generic[T]):
    feeds: list[Feed]
    answer: Callable[[], T]  # for when all of them have ended

    def has_ended(self) -> bool:
        # It is asked of every job after every step, and the first test is much the quicker.
        return bool(self.feeds[0].request.finish_reason) and all(feed.request.finish_reason for feed in self.feeds)


def generate(client: Client, prompts: object, params: object) -> Work[list[Result]]:
    given = _as_prompts(prompts)
    return _generations(client, len(given), params, lambda i, sampling: _continue(client, given[i], sampling))


def chat(client: Client, messages: Any, params: object, shared: Conversation) -> Work[list[Result]]:
    """Each conversation has the options of `shared`."""
    given = list(messages) if _is_list_of(messages, (list, tuple)) else [messages]
    return _generations(client, len(given), params, lambda i, sampling: _reply(client, shared.of(given[i]), sampling))


def single(client: Client, prompt: Any, params: object, shared: Conversation, *, pieces: bool) -> Feed:
    """The same as `sampled`, for a caller that reads one answer."""
    sampling = client.sampling(params)
    if sampling.n > 1:
        raise RequestError(f"n is {sampling.n}, but a stream has one answer. Use generate or chat.")
    return sampled(client, prompt, sampling, shared, pieces=pieces).feeds[0]


def sampled(client: Client, prompt: Any, sampling: Sampling, shared: Conversation, *, pieces: bool = False) -> Samples:
    """Of one prompt or one conversation. Bare messages have the options of `shared`."""
    if isinstance(prompt, Conversation):
        return _reply(client, prompt, sampling, pieces=pieces)
    if _is_list_of(prompt, Mapping):
        return _reply(client, shared.of(prompt), sampling, pieces=pieces)
    for name in ChatOptions.__annotations__:
        if getattr(shared, name):
            raise RequestError(f"{name} needs messages, and this is a plain prompt.")
    return _continue(client, prompt, sampling, pieces=pieces)


def one_result(client: Client, prompt: Any, params: object, shared: Conversation) -> Work[Result]:
    """As `sampled`, but a bad prompt gives a result with the reason "error"."""
    try:
        samples = sampled(client, prompt, client.sampling(params), shared)
    except RequestError as error:
        refusal = Result(None, [], [], "error", error=str(error))
        return Work([], lambda: refusal)
    return Work(samples.feeds, samples.result)


def pool(client: Client, prompts: object, params: object) -> Work[list[Tensor]]:
    given = _as_prompts(prompts)
    feeds = client.poolings(given, _one_each(len(given), params, client.pooling))
    return Work(feeds, lambda: _pooled(feeds))


def embed(client: Client, prompts: object, params: object) -> Work[Tensor]:
    given = _as_prompts(prompts)
    options = client.pooling(params, "embed")
    width = client.embedding_width(options)
    feeds = client.poolings(given, [options] * len(given))
    return Work(feeds, lambda: torch.stack(_pooled(feeds)) if feeds else torch.empty(0, width))


def score(client: Client, query: object, documents: object, params: object) -> Work[Tensor]:
    given = _as_prompts(documents)
    options = client.pooling(params, "score")
    if not isinstance(query, str):
        raise RequestError(f"The query must be a string, not {type(query).__name__}.")
    feeds = client.poolings(given, [options] * len(given), query=query)
    return Work(feeds, lambda: torch.cat(_pooled(feeds)) if feeds else torch.empty(0))


def _generations(
    client: Client, count: int, params: object, admit: Callable[[int, Sampling], Samples]
) -> Work[list[Result]]:
    options = _one_each(count, params, client.sampling)
    admitted = admit_each(count, lambda index: admit(index, options[index]))
    feeds = [feed for samples in admitted for feed in samples.feeds]
    return Work(feeds, lambda: [samples.result() for samples in admitted])


def _continue(client: Client, prompt: object, sampling: Sampling, *, pieces: bool = False) -> Samples:
    return Samples(client.samples(sampling.n, client.prompts.read(prompt), sampling, pieces=pieces))


def _reply(client: Client, conversation: Conversation, sampling: Sampling, *, pieces: bool = False) -> Samples:
    inputs, sampling, reply = client.conversation(conversation, sampling)
    return Samples(client.samples(sampling.n, inputs, sampling, pieces=pieces, reply=reply))


def _pooled(feeds: list[Feed]) -> list[Tensor]:
    return admit_each(len(feeds), lambda index: feeds[index].pooled())


def _is_list_of(given: object, kind: type | tuple[type, ...]) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], kind)


def _as_prompts(given: Any) -> list[Any]:
    check_readable(given, "The prompt")
    if hasattr(given, "tolist"):
        given = given.tolist()
    if isinstance(given, str | bytes | Prompt | Mapping) or not isinstance(given, Iterable):
        return [given]
    prompts = list(given)
    return [prompts] if _is_list_of(prompts, Integral) else prompts


def _one_each(count: int, params: object, resolve: Callable[[object], T]) -> list[T]:
    if not isinstance(params, list | tuple):
        return [resolve(params)] * count
    if len(params) != count:
        raise RequestError(f"There are {count} prompts but {len(params)} params. Give one, or one each.")
    resolved: list[T] = []
    for index, each in enumerate(params):
        repeats = index > 0 and _same_options(each, params[index - 1])
        resolved.append(resolved[-1] if repeats else resolve(each))
    return resolved


def _same_options(one: object, other: object) -> bool:
    """Their requests then share all that is made from the options."""
    if not (isinstance(one, SamplingParams) and isinstance(other, SamplingParams)):
        return False
    # Equal processors may differ in their state, and equal schemas in the order of their keys.
    if any(each.logits_processor is not None or each.json_schema is not None for each in (one, other)):
        return False
    return one == other
