"""Input files as people save them, read a line at a time, and output files that appear whole or not at all."""

import json
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from model_executor.core.errors import RequestError
from model_executor.core.text_file import parse_json, text_stream
from model_executor.export.claim import claimed

Lines = Iterator[tuple[int, str]]  # each with its number from 1, and without its ending

MAX_LINE = 64 << 20  # characters
_UNDECODED = re.compile("[\ud800-\udfff\0]")
_NOT_TEXT = "it is not UTF-8 or UTF-16 text, or holds a NUL. Save it as UTF-8."


def read_lines(name: str, *, checked: bool = True) -> Lines:
    """The name "-" is standard input.

    Without `checked`, a line that is not text is left for `parse_json_line` to refuse, and the rest can be read.
    """
    with _opened(name) as file:
        yield from _lines(name, file, checked)


@contextmanager
def rereadable(name: str) -> Iterator[Callable[[], Lines]]:
    """Each call gives the lines from the first, and ends the reading before it. A pipe is copied to a nameless file."""
    if can_be_read_twice(name):
        yield partial(read_lines, name)
        return
    with tempfile.TemporaryFile() as copy:
        with _opened(name) as pipe:
            shutil.copyfileobj(pipe, copy)
            copy.flush()

        def lines() -> Lines:
            with open(copy.fileno(), "rb", closefd=False) as file:
                file.seek(0)
                yield from _lines(name, file, checked=True)

        yield lines


@contextmanager
def _opened(name: str) -> Iterator[Any]:
    stdin = sys.stdin  # While a thread waits on it, this keeps Python's exit from closing it, which would abort.
    try:
        with nullcontext(stdin.buffer) if name == "-" else open(os.path.expanduser(name), "rb") as file:
            yield file
    except OSError as error:
        raise RequestError(f"Cannot read {name}: {error.strerror}.") from None


def _lines(name: str, file: Any, checked: bool) -> Lines:
    next_line = partial(text_stream(file).readline, MAX_LINE)
    try:
        for number, line in enumerate(iter(next_line, ""), 1):
            if len(line) == MAX_LINE:
                raise line_error(name, number, f"it is longer than the limit of {MAX_LINE:,} characters.")
            if checked and _UNDECODED.search(line):
                raise line_error(name, number, _NOT_TEXT)
            yield number, line.removesuffix("\n").removeprefix("\ufeff")  # Joined files keep their marks.
    except UnicodeError:
        raise RequestError(f"Cannot read {name}: {_NOT_TEXT}") from None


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


def real_path(name: str) -> Path:
    return Path(os.path.realpath(os.path.expanduser(name)))


def same_file(source: str, target: str) -> bool:
    if not can_be_read_twice(source):
        return False
    first = real_path(source)
    second = real_path(target)
    return first == second or (os.path.isfile(first) and os.path.isfile(second) and first.samefile(second))


def can_be_read_twice(name: str) -> bool:
    """Not a pipe. A missing file counts, so that its error comes before the model is loaded."""
    path = os.path.expanduser(name)
    return name != "-" and (os.path.isfile(path) or os.path.isdir(path) or not os.path.exists(path))


@contextmanager
def written_whole(name: str) -> Iterator[BinaryIO]:
    """A file that takes this name only if the block ends well. Until then, an older one stays as it was."""
    path = real_path(name)
    if os.path.exists(path) and not os.path.isfile(path):
        raise RequestError(f"Cannot write {name}: it exists, and is not a plain file.")
    with write_errors_named(name), claimed(path) as draft, replacing(path, draft) as file:
        yield file


@contextmanager
def replacing(path: Path, draft: Path) -> Iterator[BinaryIO]:
    """The same, for a caller that has claimed the path."""
    with draft.open("xb") as file:
        if path.exists():  # A private file stays private.
            shutil.copymode(path, draft)
        yield file
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


@contextmanager
def write_errors_named(name: str) -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # No fault: the reader has all it wants.
        raise
    except OSError as error:
        raise RequestError(f"Cannot write {name}: {error.strerror}.") from None
