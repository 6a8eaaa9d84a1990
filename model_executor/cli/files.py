"""Input files as people save them, read a line at a time, and output files that appear whole or not at all."""

from __future__ import annotations

import codecs
import io
import json
import os
import re
import secrets
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from model_executor.types.errors import RequestError
from model_executor.types.text_file import encoding_of

MAX_LINE = 64 << 20  # characters
_UNDECODED = re.compile("[\ud800-\udfff\0]")

# Bad bytes become a lone surrogate, so that they are found with their line and not with the block that holds it.
codecs.register_error("model_executor.mark", lambda error: ("\udfff", error.end))  # type: ignore[attr-defined]


def read_lines(name: str, *, checked: bool = True) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1, without its ending. The name "-" is standard input.

    Without `checked`, a line that is not text is left for `parse_json_line` to refuse, and the rest can be read.
    """
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).expanduser().open("rb") as file:
            encoding = encoding_of(file.peek(4)[:4])  # type: ignore[union-attr]
            text = io.TextIOWrapper(file, encoding, "model_executor.mark")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise RequestError(f"{name}, line {number}: it is longer than the limit of {MAX_LINE} characters.")
                if checked and _UNDECODED.search(line):
                    raise RequestError(f"{name}, line {number}: it is not UTF-8 or UTF-16 text. Save it as UTF-8.")
                yield number, line.removesuffix("\n").removeprefix("\ufeff")  # Joined files keep their marks.
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.") from None


def parse_json_line(line: str) -> Any:
    """The line's value. The caller adds the line's number to a `RequestError`."""
    if _UNDECODED.search(line):
        raise RequestError("it is not UTF-8 or UTF-16 text. Save it as UTF-8.")
    try:
        return json.loads(line, object_pairs_hook=_distinct_keys)
    except json.JSONDecodeError as error:
        raise RequestError(f"it is not one JSON value: {error.msg} at column {error.colno}.") from None
    except (ValueError, RecursionError):
        raise RequestError("its JSON is nested too deeply, or holds too long a number.") from None


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise RequestError(f"the key {key!r} is given twice.")
        values[key] = value
    return values


@contextmanager
def written_whole(name: str) -> Iterator[BinaryIO]:
    """A file that takes this name only if the block ends well. Until then, an older one stays as it was."""
    path = Path(name).expanduser().resolve()
    if path.exists() and not path.is_file():
        raise RequestError(f"Cannot write {name}: it exists, and is not a plain file.")
    draft = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise RequestError(f"Cannot write {name}: {error.strerror}.") from None
    finally:
        if draft.exists():
            draft.unlink()
