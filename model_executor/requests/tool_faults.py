"""Finds the part of a tool that a chat template fails on. The template's own error names only Python's types."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

from model_executor.core.strict_json import Json
from model_executor.core.values import brief

_MOST_KEYWORDS = 32  # of a parameter that are tried, since each takes a rendering

Takes = Callable[[list[Json]], bool]


def tool_fault(tools: list[Json], takes: Takes) -> str | None:
    """For a message. None if the template takes these completed tools, or fails without them too."""
    tool = _first_refused(tools, takes)
    if tool is None:
        return None
    function = tool["function"]
    fault = f"the tool {brief(function['name'])}"

    def takes_properties(given: list[tuple[str, Any]]) -> bool:
        parameters = function["parameters"] | {"properties": dict(given)}
        return takes([tool | {"function": function | {"parameters": parameters}}])

    properties = function["parameters"].get("properties")
    found = _first_refused(list(properties.items()), takes_properties) if isinstance(properties, dict) else None
    if found is None:
        return fault
    name, schema = found
    keywords = islice(schema, _MOST_KEYWORDS) if isinstance(schema, dict) else ()
    causes = [key for key in keywords if takes_properties([(name, _without(schema, key))])]
    cause = " with ".join(f"{key}: {brief(schema[key])}" for key in causes) or f"the schema {brief(schema)}"
    return f"{fault}: its parameter {brief(name)} has {cause}"


def _first_refused(items: Sequence[Any], takes: Callable[[list[Any]], bool]) -> Any:
    """None if all are taken, or not even none of them."""
    count = bisect_left(range(len(items) + 1), True, key=lambda count: not takes(list(items[:count])))
    return items[count - 1] if 0 < count <= len(items) else None


def _without(schema: Json, keyword: str) -> Json:
    return {key: value for key, value in schema.items() if key != keyword}
