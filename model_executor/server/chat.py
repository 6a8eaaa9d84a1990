"""/v1/chat/completions."""

from itertools import islice
from typing import Annotated

from pydantic import Field

from model_executor.core.results import (
    Arguments,
    CallStart,
    Event,
    Logprobs,
    Piece,
    tool_calls_of,
)
from model_executor.core.strict_json import Json
from model_executor.server.calls import ServedModel
from model_executor.server.fields import only, whole_number
from model_executor.server.generating import MAX_LOGPROBS, GeneratingBody, GeneratingCall, ranked
from model_executor.server.messages import ConversationFields
from model_executor.server.protocol import field_error
from model_executor.server.writing import later


class ChatBody(GeneratingBody, ConversationFields):
    logprobs: bool = False
    top_logprobs: Annotated[int, whole_number(0, MAX_LOGPROBS)] = 0
    modalities: Annotated[list[str], only(["text"])] = Field(["text"])
    service_tier: Annotated[str, only("auto", "default")] = "auto"
    verbosity: Annotated[str, only("medium")] = "medium"
    prompt_cache_retention: Annotated[str, only("in_memory")] = "in_memory"
    echo: Annotated[bool, only(False)] = False
    add_special_tokens: Annotated[bool, only(False)] = False
    include_reasoning: Annotated[bool, only(True)] = True


class ChatCall(GeneratingCall):
    """The next message of a conversation, with any reasoning and tool calls."""

    body_type = ChatBody
    id_prefix = "chatcmpl"
    objects = ("chat.completion", "chat.completion.chunk")

    def __init__(self, model: ServedModel, body: ChatBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        if body.top_logprobs and not body.logprobs:
            raise field_error("top_logprobs", "needs logprobs: true.")
        self._top = body.top_logprobs if body.logprobs else None
        self.converse(body.conversation(), body.params(max_new_tokens=body.length(fewest=1), logprobs=self._top))
        self._called: dict[int, bool] = {}  # whether each choice has made a call, from its first piece on

    def choice(self, index: int, piece: Piece) -> Json:
        message: Json = {}
        if index not in self._called:
            message = {"role": "assistant", "content": "", "refusal": None}
            self._called[index] = False
        calls = _call_deltas(piece.events) if self.stream else tool_calls_of(piece.events)
        if reasoning := piece.reasoning:
            message["reasoning_content"] = reasoning
        if (content := piece.content) or calls:
            message["content"] = content or None
        if calls:
            message["tool_calls"] = calls
            self._called[index] = True
        logprobs = None
        if self._top is not None:
            rows = map(self._logprob, piece.token_ids, piece.logprobs or ())
            logprobs = {"content": later(rows, len(piece.token_ids)), "refusal": None}
        reason = "tool_calls" if piece.finish_reason == "stop" and self._called[index] else piece.finish_reason
        return {"delta" if self.stream else "message": message, "logprobs": logprobs, "finish_reason": reason}

    def _logprob(self, token: int, given: Logprobs) -> Json:
        def entry(token: int) -> Json:
            name, data = self.client.spelling(token)
            return {"token": name, "logprob": row[token], "bytes": list(data) or None}

        row = ranked(given)
        return entry(token) | {"top_logprobs": [entry(each) for each in islice(row, self._top)]}


def _call_deltas(events: tuple[Event, ...]) -> list[Json]:
    """One for each call that these events begin or add to."""
    deltas: dict[int, Json] = {}
    for event in events:
        if isinstance(event, CallStart):
            function = {"name": event.name, "arguments": ""}
            deltas[event.index] = {"index": event.index, "id": event.id, "type": "function", "function": function}
        elif isinstance(event, Arguments):
            delta = deltas.setdefault(event.index, {"index": event.index, "function": {}})
            delta["function"]["arguments"] = event.text
    return list(deltas.values())
