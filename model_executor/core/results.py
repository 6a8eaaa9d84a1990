"""What the runner hands back."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

FinishReason = Literal["stop", "length", "abort", "error"]
Logprobs = dict[int, float]


@dataclass(frozen=True, slots=True)
class Reasoning:
    text: str


@dataclass(frozen=True, slots=True)
class Content:
    text: str


@dataclass(frozen=True, slots=True)
class CallStart:
    index: int  # among the reply's calls
    id: str
    name: str


@dataclass(frozen=True, slots=True)
class Arguments:
    """More of the JSON of the call that started last."""

    index: int
    text: str


Event = Reasoning | Content | CallStart | Arguments  # a part of a chat's reply


def merged(events: Sequence[Event]) -> tuple[Event, ...]:
    """With neighbours of one kind joined."""
    if len(events) < 2:
        return tuple(events)
    joined: list[Event] = []
    for kind, group in groupby(events, type):
        run: list[Any] = list(group)
        joined += run if kind is CallStart else [replace(run[0], text="".join(each.text for each in run))]
    return tuple(joined)


def text_of(events: Iterable[Event], kind: type[Reasoning | Content]) -> str:
    return "".join([event.text for event in events if isinstance(event, kind)])


def tool_calls_of(events: Sequence[Event]) -> list[dict[str, Any]]:
    """In OpenAI's form, from all the events of a reply."""
    calls: list[dict[str, Any]] = []
    for event in merged(events):
        if isinstance(event, CallStart):
            calls.append({"id": event.id, "type": "function", "function": {"name": event.name, "arguments": ""}})
        elif isinstance(event, Arguments):
            calls[-1]["function"]["arguments"] = event.text
    return calls


@dataclass(frozen=True)
class Result:
    """One finished generation."""

    text: str | None  # None where the model has no tokenizer
    token_ids: list[int]
    prompt_token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs | None] | None = None
    hidden_states: Tensor | None = None
    cached_tokens: int = 0
    error: str | None = None  # the cause, when finish_reason is "error"
    routing: Tensor | None = None  # the chosen experts: [positions, MoE layers, top k]
    content: str | None = None  # of a chat's reply: the answer, without its reasoning and its calls
    reasoning: str | None = None  # None if there was none
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    reasoning_tokens: int = 0
    drafted_tokens: int = 0  # with speculation: the drafts that were verified
    accepted_tokens: int = 0  # those of them that are in `token_ids`
    other_samples: tuple[Result, ...] = field(default=(), repr=False)

    @property
    def samples(self) -> list[Result]:
        """All `n` generations of the prompt. This result's own fields are the first one's."""
        return [replace(self, other_samples=()), *self.other_samples]

    @property
    def message(self) -> dict[str, Any]:
        """A chat's reply, as the next message of its conversation."""
        extras = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.content} | {name: each for name, each in extras.items() if each}


@dataclass(frozen=True)
class Piece:
    """What a stream has added since its last piece. Only the last one has a `finish_reason`."""

    text: str | None
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None
    finish_reason: FinishReason | None = None
    error: str | None = None
    events: tuple[Event, ...] = ()  # of a chat's reply
    stop_string: str | None = None  # the one that has ended the answer

    @property
    def content(self) -> str:
        return text_of(self.events, Content)

    @property
    def reasoning(self) -> str:
        return text_of(self.events, Reasoning)


@dataclass(frozen=True)
class DummyRun:
    """One row of the warm-up report."""

    kind: str  # "kernels", "forward", "sampler", "pooler:<task>", "drafts", "vision" or "graphs"
    size: int  # requests for the sampler and poolers, graphs for "graphs", otherwise tokens
    seconds: float
    peak_memory: int  # bytes: allocated on a GPU, resident on a CPU


@dataclass(frozen=True)
class PlannedMemory:
    """What a runner on a GPU has measured, in bytes."""

    weights: int
    kv_cache: int
    step: int  # what the costliest dummy run needed while it ran
    peak: int  # the bound on `torch.cuda.max_memory_allocated`: the above, the graphs, and all else that was there
