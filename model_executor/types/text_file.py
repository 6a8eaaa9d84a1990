"""Text files as editors and shells save them."""

import codecs
import json
import re
from typing import Any


def encoding_of(start: bytes) -> str:
    """UTF-8, UTF-16 or UTF-32, by a file's first four bytes. The codec drops a byte order mark."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):  # first: its mark starts like UTF-16's
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if 0 in start[:2]:  # UTF-16 without a mark: an ASCII character has a zero byte beside it
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"


def decode_text(data: bytes) -> str:
    """Decode a whole file, and end its lines with "\\n". Raises `UnicodeError`."""
    return re.sub(r"\r\n?", "\n", data.decode(encoding_of(data[:4])))


def parse_json(text: str) -> Any:
    """Raises `ValueError`, also for a key with two values, of which `json.loads` would keep the last."""
    try:
        return json.loads(text, object_pairs_hook=_unambiguous)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    for key, value in pairs:
        if value is not values[key] and value != values[key]:
            raise ValueError(f"the key {key!r} is given twice")
    return values
