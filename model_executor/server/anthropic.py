"""Anthropic's /v1/messages and /v1/messages/count_tokens."""

import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress

import pydantic_core

from model_executor.core.results import CallStart, Content, Piece, Reasoning
from model_executor.core.strict_json import Json, from_json, to_json
from model_executor.server.anthropic_body import CountTokensBody, MessagesBody, signature
from model_executor.server.blocks import Block, BlockCall
from model_executor.server.calls import Call, ServedModel
from model_executor.server.generating import conversation_ids
from model_executor.server.protocol import ApiError

_DELTAS = {
    Reasoning: ("thinking_delta", "thinking"),
    Content: ("text_delta", "text"),
    CallStart: ("input_json_delta", "partial_json"),
}


class MessagesCall(BlockCall):
    """Anthropic's Messages API: the next turn of a conversation, as thinking, text and tool_use blocks."""

    body_type = MessagesBody

    def __init__(self, model: ServedModel, body: MessagesBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self.stream = body.stream
        schema = None if body.output_config.format is None else body.output_config.format.content
        params = body.plain_params(max_new_tokens=body.max_tokens, stop=body.stop_sequences, json_schema=schema)
        self.converse(body.as_conversation(), params)
        self._limit = body.max_tokens
        self._omits_thinking = body.thinking.display == "omitted"
        self._envelope = {"id": f"msg_{secrets.token_hex(12)}", "type": "message", "role": "assistant"}
        self._envelope["model"] = self.model_name

    def answer(self) -> Json:
        content = list(map(self._content, self.blocks))
        return {**self._envelope, "content": content, **self._ending(), "usage": self._counts()}

    def begun(self) -> Iterator[Json]:
        unended: Json = {"content": [], "stop_reason": None, "stop_sequence": None, "usage": self._counts()}
        yield {"type": "message_start", "message": self._envelope | unended}

    def opened(self, block: Block) -> Iterator[Json]:
        content = self._content(block)
        if isinstance(block.first, Reasoning):
            content["signature"] = ""
        yield {"type": "content_block_start", "index": block.index, "content_block": content}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        if isinstance(block.first, Reasoning) and self._omits_thinking:
            yield {"type": "ping"}  # A client gives up on a stream that is silent for long.
        else:
            kind, name = _DELTAS[type(block.first)]
            yield _delta(block, {"type": kind, name: text})

    def closed(self, block: Block) -> Iterator[Json]:
        if isinstance(block.first, Reasoning):
            yield _delta(block, {"type": "signature_delta", "signature": self._content(block)["signature"]})
        yield {"type": "content_block_stop", "index": block.index}

    def ended(self, error: ApiError | None) -> Iterator[Json]:
        if error is not None:
            yield error.anthropic_body()
            return
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._counts()}
        yield {"type": "message_stop"}

    def _content(self, block: Block) -> Json:
        first = block.first
        if isinstance(first, CallStart):
            return {"type": "tool_use", "id": first.id, "name": first.name, "input": _input(block)}
        if isinstance(first, Content):
            return {"type": "text", "text": block.text}
        shown, omitted = ("", block.text) if self._omits_thinking else (block.text, "")
        return {"type": "thinking", "thinking": shown, "signature": signature(omitted)}

    def _ending(self) -> Json:
        if self.finish_reason == "length":
            reason = "model_context_window_exceeded" if self._has_filled_context() else "max_tokens"
        elif any(isinstance(block.first, CallStart) for block in self.blocks):
            reason = "tool_use"
        else:
            reason = "end_turn" if self.stop_string is None else "stop_sequence"
        return {"stop_reason": reason, "stop_sequence": self.stop_string if reason == "stop_sequence" else None}

    def _has_filled_context(self) -> bool:
        """A call that an end token has cut has reached neither limit."""
        usage = self.usage()
        is_full = usage.prompt_tokens + usage.completion_tokens >= self.client.max_length
        return is_full and usage.completion_tokens < self._limit

    def _counts(self) -> Json:
        """Unlike OpenAI's, the input tokens are without the cached ones."""
        usage = self.usage()
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }


class CountTokensCall(Call):
    """How many tokens the same body would give /v1/messages as input."""

    body_type = CountTokensBody

    def __init__(self, model: ServedModel, body: CountTokensBody, caller: bytes) -> None:
        super().__init__(model, body, caller)
        self._count = len(conversation_ids(model, body.as_conversation()))

    def whole(self, pieces: Sequence[Piece]) -> Json:
        return {"input_tokens": self._count}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _input(block: Block) -> Json:
    """Of a cut call, the values that are complete, as a client reads them from the stream."""
    text = block.text or "{}"
    with suppress(ValueError):
        arguments = from_json(to_json(pydantic_core.from_json(text, allow_partial=True)) if block.cut else text)
        if isinstance(arguments, dict):
            return arguments
    return {"INVALID_JSON": text}
