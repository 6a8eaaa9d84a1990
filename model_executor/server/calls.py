"""What all routes share: the served model, and a call that turns a body into requests and their output into JSON."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import partial
from hashlib import sha256
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import Field

from model_executor.api.job import News
from model_executor.core.errors import ConfigError, admit_each
from model_executor.core.results import Piece
from model_executor.core.strict_json import Json
from model_executor.core.values import BadValue, brief
from model_executor.server.fields import Fields, checked, only
from model_executor.server.load import TOKEN_BYTES, Load
from model_executor.server.options import ServerOptions
from model_executor.server.protocol import ApiError

if TYPE_CHECKING:
    from model_executor.api.client import Client
    from model_executor.requests.feed import Feed

MAX_SEQUENCES = 2048  # in one call


class ServedModel:
    def __init__(self, client: Client, options: ServerOptions, load: Load) -> None:
        self.client = client
        self.options = options
        self.load = load
        self.names = options.served_model_name or (client.settings.model,)
        self.name = self.names[0]  # the one in answers
        self._created = int(time.time())
        for name in set(self.names).intersection(client.adapters):
            raise ConfigError(f"{name!r} names both the served model and an adapter. Rename one of them.")

    def adapters(self) -> list[str]:
        return [name for name in self.client.adapters if name not in self.names]

    def adapter_named(self, name: str | None) -> str | None:
        """None for the model itself."""
        if name in (None, *self.names):
            return None
        if name not in (adapters := self.adapters()):
            others = f", and the adapters {brief(adapters)}" if adapters else ""
            message = f"The model {brief(name)} does not exist. This server has {self.name!r}{others}."
            raise ApiError(404, message, "model_not_found", "model")
        return name

    def card(self, name: str) -> Json:
        """Of the model under one of its names, or of an adapter."""
        card = {"id": name, "object": "model", "created": self._created, "owned_by": "model-executor"}
        parent = {"parent": self.name} if self.adapter_named(name) else {}
        return card | {"max_model_len": self.client.max_length} | parent


def _prompts(given: Any, *, may_be_empty: bool = False) -> list[str | list[int]]:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if len(prompts) > MAX_SEQUENCES or not all(_is_prompt(each) or (may_be_empty and each == "") for each in prompts):
        emptiness = "no list empty" if may_be_empty else "none empty"
        raise BadValue(f"a string, a list of token ids, or a list of up to {MAX_SEQUENCES} of either; {emptiness}.")
    return prompts


def _is_prompt(given: object) -> bool:
    return bool(given) and (isinstance(given, str) or (isinstance(given, list) and set(map(type, given)) == {int}))


def _salt(given: object) -> bytes:
    if not isinstance(given, str) or not given:
        raise BadValue("a string that is not empty.")
    return sha256(given.encode(errors="surrogatepass")).digest()


_GIVEN_PROMPTS = str | list[int] | list[str] | list[list[int]]
Prompts = Annotated[list[str | list[int]], checked(_prompts, _GIVEN_PROMPTS)]
PromptsOrEmpty = Annotated[list[str | list[int]], checked(partial(_prompts, may_be_empty=True), _GIVEN_PROMPTS)]
Label = Annotated[str | None, Field(description="For the caller's own books. It is not kept.")]


class Body(Fields):
    model: str | None = Field(None, description="The served model's name, or an adapter's.")
    user: Label = None
    cache_salt: Annotated[bytes | None, checked(_salt, str)] = Field(
        None, description="Only calls with the same salt share cached prefixes."
    )
    priority: Annotated[int, only(0)] = 0


class Call(ABC):
    """One POST. Making it tokenises, on a worker thread. It may wait for minutes, so it does not keep its body.

    A subclass's docstring describes its route in the OpenAPI document.
    """

    body_type: ClassVar[type[Body]]

    def __init__(self, model: ServedModel, body: Body, caller: bytes) -> None:
        self.adapter = model.adapter_named(body.model)
        self.model_name = self.adapter or model.name
        self.model = model
        self.client = model.client
        self.salt = caller + (body.cache_salt or b"")
        self.feeds: list[Feed] = []  # one for each request to the engine
        self.size = 0  # bytes of the host's memory that it needs before any output
        self.token_bytes = TOKEN_BYTES  # and for each token of output

    def reserve(self, size: int) -> None:
        self.size += size
        self.model.load.check_call(self.size)

    def check_sizes(self, prompts: Sequence[object]) -> None:
        """Of all the texts, before any is tokenised."""
        admit_each(len(prompts), lambda index: self.client.prompts.check_size(prompts[index]))

    @property
    def max_tokens(self) -> int:
        """Of output that an answer may hold, unless it is streamed."""
        return (self.model.load.max_call_bytes - self.size) // self.token_bytes

    @abstractmethod
    def whole(self, pieces: Sequence[Piece]) -> Json:
        """The answer, from one piece a feed that holds all of its output. Long lists are left for `later`."""


class StreamingCall(Call):
    """A call that may be answered with server-sent events."""

    stream: bool

    @abstractmethod
    def events(self, news: News) -> Iterator[str]: ...

    @abstractmethod
    def last_events(self, error: ApiError | None) -> str: ...
