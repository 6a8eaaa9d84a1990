"""Gemma 4: <|tool_call>call:NAME{key:<|"|>text<|"|>,n:42}<tool_call|>, which is rewritten as JSON while it is read."""

import json
import re

from model_executor.core.registry import register_format
from model_executor.core.strict_json import from_json
from model_executor.requests.formats import json_calls
from model_executor.requests.formats.base import Format
from model_executor.requests.formats.turns import with_results
from model_executor.requests.history import Message, as_string
from model_executor.requests.reader import ReplyForm, ReplyReader
from model_executor.requests.rules import Rules, any_of, literal
from model_executor.requests.scanner import Steps

_QUOTE = '<|"|>'
_CLOSER = "<tool_call|>"
_KEY = re.compile(r"[^:{}<]*")
_WORD = re.compile(r"[^,{}\[\]<]*")
_PUNCTUATION = {"{": "{", "[": "[", "}": "}", "]": "]", ",": ", ", ":": ": "}


@register_format("gemma")
class Gemma(Format):
    """JSON's own strings are read too. A grammar asks for those, since it can hold only JSON to a schema."""

    signs = ("<|tool_call>", _CLOSER)
    reasoning_tags = ("<|channel>thought", "<channel|>")
    opener = "<|tool_call>"
    call_tags = (_CLOSER, _QUOTE)

    def __init__(self, template: str) -> None:
        super().__init__(template)
        self._joins_turns = "continues_into_next" in template  # Google's do from July 2026.

    def arranged(self, messages: list[Message]) -> list[Message]:
        arranged: list[Message] = []
        for message, results in with_results(super().arranged(messages)):
            if results:
                calls, results = _paired(message["tool_calls"], results)
                arranged += *self._text_before_calls(message | {"tool_calls": calls}), *results
            else:
                arranged.append(message)
        return arranged

    def _text_before_calls(self, message: Message) -> list[Message]:
        """The template would write a message's text after its calls' results, and then end the model's turn."""
        content = as_string(message)["content"]
        if isinstance(content, str) and not content.strip():
            return [message | {"content": ""}]
        if self._joins_turns:
            said = {name: value for name, value in message.items() if name != "tool_calls"}
            return [said, {"role": message["role"], "content": "", "tool_calls": message["tool_calls"]}]
        # Earlier ones end the turn after any text, open none after an "assistant", and show reasoning only with calls.
        return [{"role": "model", "content": message["content"]}, message | {"content": ""}]

    def read_calls(self, reply: ReplyReader) -> Steps[None]:
        yield from json_calls.expect(reply.text, "call:")
        name = yield from json_calls.read_name(reply)
        yield from json_calls.expect(reply.text, "{")
        reply.begin_call(name)
        reply.arguments("{")
        whole = yield from _read_members(reply)
        reply.end_call(whole=whole)
        yield from reply.text.take_spaced(_CLOSER)

    def call_rule(self, rules: Rules, form: ReplyForm) -> str:
        calls = []
        for name, tool in form.tools.items():
            held = form.held or tool.strict
            arguments = f"{rules.json(tool.held_parameters)} {rules.markup(_CLOSER)}" if held else '"{"'
            calls.append(f"{literal(name)} {arguments}")
        return f'"call:" {any_of(calls)}'


def _paired(calls: list[Message], results: list[Message]) -> tuple[list[Message], list[Message]]:
    """The template finds a result's function by its id. Without ids, it would take the last call's for every result."""
    calls = [{"id": f"call {index}"} | call for index, call in enumerate(calls)]
    paired = [
        result if "name" in result else {"tool_call_id": call["id"]} | result
        for call, result in zip(calls, results, strict=False)
    ]
    return calls, paired + results[len(calls) :]


def _read_members(reply: ReplyReader) -> Steps[bool]:
    """To the end of the object that is open. False if that never comes."""
    text = reply.text
    opened = ["{"]
    at_key = True
    while opened:
        mark = yield from text.take_spaced(*_PUNCTUATION, _QUOTE, '"')
        if mark in _PUNCTUATION:
            reply.arguments(_PUNCTUATION[mark])
            if mark in "{[":
                opened.append(mark)
            elif mark in "}]":
                opened.pop()
            at_key = mark in "{," and opened[-1] == "{"
        elif mark is not None:
            yield from _read_string(reply, mark)
        elif word := (yield from text.span(_KEY if at_key else _WORD)).strip():
            reply.arguments(json.dumps(word, ensure_ascii=False) if at_key else _value(word))
        else:
            return False
    return True


def _read_string(reply: ReplyReader, quote: str) -> Steps[None]:
    reply.arguments('"')
    if quote == '"':
        yield from json_calls.read_string(reply.text, reply.arguments)
    elif (yield from reply.text.until((_QUOTE,), lambda part: reply.arguments(_escaped(part)))):
        reply.arguments('"')


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]


def _value(word: str) -> str:
    """A word that is no JSON was meant as a string."""
    try:
        from_json(word)
    except ValueError:
        return "null" if word == "None" else f'"{_escaped(word)}"'
    return word
