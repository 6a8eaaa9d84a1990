"""/v1/responses."""

import secrets
import time
from collections.abc import Iterator
from itertools import count

from model_executor.core.results import CallStart, Content, Reasoning
from model_executor.core.strict_json import Json, to_json
from model_executor.server.blocks import Block, BlockCall
from model_executor.server.calls import ServedModel
from model_executor.server.fields import Fields
from model_executor.server.protocol import ApiError
from model_executor.server.responses_body import ResponsesBody

# The fields of a call that its response repeats.
_REPEATED = (
    *("instructions", "tools", "tool_choice", "parallel_tool_calls", "reasoning", "text", "metadata"),
    *("max_output_tokens", "temperature", "top_p", "truncation", "store"),
)
_BYTES_PER_CHARACTER = 8  # of JSON that is held as Python's objects
_ID_PREFIXES = {Reasoning: "rs", Content: "msg", CallStart: "fc"}
_STREAMS = {
    Reasoning: "response.reasoning_text",
    Content: "response.output_text",
    CallStart: "response.function_call_arguments",
}


class ResponsesCall(BlockCall):
    """OpenAI's Responses API, without stored state: each call brings the whole conversation."""

    body_type = ResponsesBody

    def __init__(self, model: ServedModel, body: ResponsesBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self.stream = body.stream
        params = body.plain_params(max_new_tokens=body.max_output_tokens, json_schema=body.text.enforced())
        self.converse(body.as_conversation(), params)
        self._names = body.names()
        self._id = secrets.token_hex(12)
        self._numbers = count()
        self._envelope = {"id": f"resp_{self._id}", "object": "response", "created_at": int(time.time())}
        self._envelope |= {"model": self.model_name, "error": None, "incomplete_details": None, "usage": None}
        self._envelope |= {name: _as_json(getattr(body, name)) for name in _REPEATED}
        self.reserve(_BYTES_PER_CHARACTER * len(to_json(self._envelope)))

    def answer(self) -> Json:
        usage = self.usage()
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        response = self._envelope | {"output": list(map(self._item, self.blocks)), "usage": counts}
        if self.finish_reason == "length":
            return response | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        return response | {"status": "completed", "completed_at": int(time.time())}

    def frame(self, event: Json) -> str:
        return super().frame(event | {"sequence_number": next(self._numbers)})

    def begun(self) -> Iterator[Json]:
        response = self._envelope | {"status": "in_progress", "output": []}
        yield {"type": "response.created", "response": response}
        yield {"type": "response.in_progress", "response": response}

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._item(block) | {"status": "in_progress"}
        parts = item.get("content", ())
        empty = item | {"content": []} if parts else item
        yield {"type": "response.output_item.added", "output_index": block.index, "item": empty}
        for part in parts:
            yield self._event("response.content_part.added", block, part=part)

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        yield self._event(f"{_STREAMS[type(block.first)]}.delta", block, delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        item = self._item(block)
        kind = f"{_STREAMS[type(block.first)]}.done"
        if isinstance(block.first, CallStart):
            yield self._event(kind, block, name=item["name"], arguments=block.text)
        else:
            yield self._event(kind, block, text=block.text)
            yield self._event("response.content_part.done", block, part=item["content"][0])
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def ended(self, error: ApiError | None) -> Iterator[Json]:
        if error is None:
            response = self.answer()
            yield {"type": f"response.{response['status']}", "response": response}
            return
        about = error.body()["error"]
        yield {**about, "type": "error", "error": about}  # OpenAI's clients raise on this one, and Codex on the next.
        failure = {"code": "invalid_prompt" if error.status == 400 else "server_error", "message": about["message"]}
        response = self._envelope | {"status": "failed", "output": [], "error": failure}
        yield {"type": "response.failed", "response": response}

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[type(block.first)]}_{self._id}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "incomplete" if block.cut else "completed"}
        first = block.first
        if isinstance(first, CallStart):
            name = self._names.get(first.name, {"name": first.name})
            return {**item, "type": "function_call", "call_id": first.id, **name, "arguments": block.text}
        if isinstance(first, Reasoning):
            part: Json = {"type": "reasoning_text", "text": block.text}
            return {**item, "type": "reasoning", "summary": [], "content": [part]}
        part = {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
        return {**item, "type": "message", "role": "assistant", "content": [part]}

    def _event(self, kind: str, block: Block, **fields: object) -> Json:
        event = {"type": kind, "item_id": self._item_id(block), "output_index": block.index, **fields}
        if not isinstance(block.first, CallStart):
            event["content_index"] = 0
        if kind.startswith(_STREAMS[Content]):
            event["logprobs"] = []
        return event


def _as_json(value: object) -> object:
    """A body's field as JSON again."""
    if isinstance(value, Fields):
        fields = type(value).model_fields.items()
        return {spec.alias or name: _as_json(getattr(value, name)) for name, spec in fields}
    return list(map(_as_json, value)) if isinstance(value, list) else value
