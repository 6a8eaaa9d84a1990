"""A conversation's messages, in each form that some chat template needs."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from model_executor.core.errors import RequestError
from model_executor.core.strict_json import from_json
from model_executor.core.values import brief

Message = dict[str, Any]
Arrangement = Callable[[list[Message]], list[Message]]

_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thoughts")  # Each is some template's.


def checked(message: Message, where: str) -> Message:
    """With its reasoning under every name, and each call's arguments as an object unless they are not one."""
    message = {name: value for name, value in message.items() if value is not None}
    message.setdefault("content", "")
    reasoning = next((message[key] for key in _REASONING_KEYS if message.get(key)), None)
    if message["role"] == "assistant" and isinstance(reasoning, str):
        message |= dict.fromkeys(_REASONING_KEYS, reasoning)
    calls = message.pop("tool_calls", None)  # Some templates take even an empty list for a call.
    if calls and not isinstance(calls, list | tuple):
        raise RequestError(f"{where}.tool_calls must be a list, not {type(calls).__name__}.")
    if calls:
        message["tool_calls"] = [_checked_call(call, f"{where}.tool_calls[{i}]") for i, call in enumerate(calls)]
    return message


def forms(messages: list[Message], last_resort: Arrangement) -> Iterator[list[Message]]:
    """The messages as they are, and then in each other form that says the same."""
    seen: list[list[Message]] = []
    for place in (list, _system_only_first, lambda given: last_resort(_system_only_first(given))):
        for form in _forms_of_calls(place(messages)):
            if form not in seen:
                seen.append(form)
                yield form


def as_parts(message: Message) -> Message:
    content = message["content"]
    return message | {"content": [{"type": "text", "text": content}]} if isinstance(content, str) else message


def as_string(message: Message) -> Message:
    """A message with media stays a list."""
    content = message["content"]
    if isinstance(content, str) or any(part["type"] != "text" for part in content):
        return message
    return message | {"content": "\n".join(part["text"] for part in content)}


def without_media(message: Message, kind: str) -> Message:
    """With an empty text in the place of each image, or of each video."""
    blank = {"type": "text", "text": ""}
    return message | {"content": [blank if part["type"] == kind else part for part in message["content"]]}


def joined(first: Message, second: Message, separator: str = "\n") -> Message:
    """The second message, with the content of both."""
    if isinstance(first["content"], str) and isinstance(second["content"], str):
        return second | {"content": separator.join(filter(None, (first["content"], second["content"])))}
    return second | {"content": as_parts(first)["content"] + as_parts(second)["content"]}


def with_calls_as_text(message: Message, written: Callable[[list[tuple[str, str]]], str]) -> Message:
    """For a template that knows no calls. `written` is a format's."""
    if "tool_calls" not in message:
        return message
    functions = map(function_of, message["tool_calls"])
    text = written([(function["name"], _as_text(function["arguments"])) for function in functions])
    rest = {name: value for name, value in message.items() if name != "tool_calls"}
    return joined(message, rest | {"content": text})


def function_of(call: Mapping[str, Any]) -> Any:
    """A call's name and arguments. Templates also take them without OpenAI's wrapper."""
    return call.get("function", call)


def with_function(call: Mapping[str, Any], **changes: Any) -> Message:
    function = {**function_of(call), **changes}
    return {**call, "function": function} if "function" in call else function


def _as_text(arguments: Any) -> str:
    try:
        return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The arguments {brief(arguments)} of a call are not JSON: {error}.") from None


def _as_object(arguments: Any) -> Any:
    return {"arguments": arguments} if isinstance(arguments, str) else arguments


def _checked_call(given: Any, where: str) -> Message:
    call = given.model_dump() if hasattr(given, "model_dump") else given  # as OpenAI's client gives
    function = function_of(call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"{where} must be an object with a function that has a name.")
    arguments = function.get("arguments")
    if arguments in (None, "", "null"):
        arguments = {}
    elif isinstance(arguments, str):
        with suppress(ValueError):  # They may have been cut off.
            parsed = from_json(arguments)
            arguments = parsed if isinstance(parsed, dict) else arguments
    elif not isinstance(arguments, Mapping):
        raise RequestError(f"{where}.function.arguments must be an object or a string, not {brief(arguments)}.")
    return with_function(call, arguments=arguments)


def _system_only_first(messages: list[Message]) -> list[Message]:
    """The opening system messages become one. A later one becomes the user's, and joins the user's neighbours."""
    arranged: list[Message] = []
    after_system = False
    for message in messages:
        is_system = message["role"] == "system"
        last_role = arranged[-1]["role"] if arranged else None
        role = "user" if is_system and last_role not in (None, "system") else message["role"]
        moved = message | {"role": role}
        if role == last_role and (is_system or after_system):
            moved = joined(arranged.pop(), moved)
        arranged.append(moved)
        after_system = is_system
    return arranged


def _forms_of_calls(messages: list[Message]) -> Iterator[list[Message]]:
    for arrange in (list, _one_call_a_message):
        yield arrange(messages)
        for rewrite in (_as_object, _as_text):
            yield arrange([_with_arguments(message, rewrite) for message in messages])


def _with_arguments(message: Message, rewrite: Callable[[Any], Any]) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [with_function(call, arguments=rewrite(function_of(call)["arguments"])) for call in message["tool_calls"]]
    return message | {"tool_calls": calls}


def _one_call_a_message(messages: list[Message]) -> list[Message]:
    """Any content comes first, in a message of its own. Then each call is followed by its result."""
    arranged: list[Message] = []
    results: list[Message] = []
    for message in reversed(messages):
        if message["role"] == "tool":
            results.append(message)
            continue
        results.reverse()
        arranged += reversed(_split(message, results) if "tool_calls" in message else [message, *results])
        results = []
    return [*reversed(results), *reversed(arranged)]


def _split(message: Message, results: list[Message]) -> list[Message]:
    calls = message["tool_calls"]
    order = {str(call.get("id")): index for index, call in enumerate(calls)}
    results = sorted(results, key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
    bare = {"role": message["role"], "content": ""}
    parts = [bare | {"content": message["content"]}] if message["content"] else []
    for index, call in enumerate(calls):
        parts.append((bare if index else message | bare) | {"tool_calls": [call]})
        parts += results[index : index + 1]
    return parts + results[len(calls) :]
