"""Input files as people save them, read a line at a time, and output files that appear whole or not at all."""

import codecs
import io
import json
import os
import re
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any, BinaryIO

from model_executor.types.errors import RequestError
from model_executor.types.text_file import parse_json

MAX_LINE = 64 << 20  # characters
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_NOT_TEXT = "it is not UTF-8 or UTF-16 text. Save it as UTF-8."

# Bad bytes become a lone surrogate, so that they are found with their line and not with the block that holds it.
codecs.register_error("model_executor.mark", lambda error: ("\udfff", error.end))  # type: ignore[attr-defined]


def read_lines(name: str, *, checked: bool = True) -> Iterator[tuple[int, str]]:
    """Each line with its number from 1, without its ending. The name "-" is standard input.

    Without `checked`, a line that is not text is left for `parse_json_line` to refuse, and the rest can be read.
    """
    try:
        with nullcontext(sys.stdin.buffer) if name == "-" else open(os.path.expanduser(name), "rb") as file:
            encoding = json.detect_encoding(file.peek(4)[:4])  # type: ignore[union-attr]
            text = io.TextIOWrapper(file, encoding, "model_executor.mark")
            for number, line in enumerate(iter(lambda: text.readline(MAX_LINE), ""), 1):
                if len(line) == MAX_LINE:
                    raise line_error(name, number, f"it is longer than the limit of {MAX_LINE:,} characters.")
                if checked and _UNDECODED.search(line):
                    raise line_error(name, number, _NOT_TEXT)
                yield number, line.removesuffix("\n").removeprefix("\ufeff")  # Joined files keep their marks.
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.") from None


def parse_json_line(line: str) -> Any:
    """The line's value. The caller adds the line's number to a `RequestError`."""
    if _UNDECODED.search(line):
        raise RequestError(_NOT_TEXT)
    try:
        return parse_json(line)
    except json.JSONDecodeError as error:
        problem = f"{error.msg} at column {error.colno}. JSONL has a whole value on each line, and no array around them"
        raise RequestError(f"it is not one JSON value: {problem}.") from None
    except ValueError as error:
        raise RequestError(f"{error}.") from None


def line_error(name: str, number: int, problem: object) -> RequestError:
    return RequestError(f"{name}, line {number}: {problem}")


def same_file(source: str, target: str) -> bool:
    first, second = (os.path.realpath(os.path.expanduser(name)) for name in (source, target))
    return first == second or (os.path.isfile(first) and os.path.isfile(second) and os.path.samefile(first, second))


def can_be_read_twice(name: str) -> bool:
    """Not a pipe. A missing file counts, so that its error comes before the model is loaded."""
    path = os.path.expanduser(name)
    return name != "-" and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path))


@contextmanager
def written_whole(name: str) -> Iterator[BinaryIO]:
    """A file that takes this name only if the block ends well. Until then, an older one stays as it was."""
    path = Path(os.path.realpath(os.path.expanduser(name)))
    if os.path.exists(path) and not os.path.isfile(path):
        raise RequestError(f"Cannot write {name}: it exists, and is not a plain file.")
    draft = path.with_name(f".{path.name[:40]}.{secrets.token_hex(4)}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("xb") as file:
            if path.exists():  # A private file stays private.
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise RequestError(f"Cannot write {name}: {error.strerror}.") from None
    finally:
        if os.path.exists(draft):
            draft.unlink()
