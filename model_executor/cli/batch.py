"""`run --input`: a JSONL file of requests to a JSONL file of results, which is also the record of what is done."""

from __future__ import annotations

import json
import math
import os
import sys
import zlib
from array import array
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tqdm import tqdm

from model_executor.cli.files import parse_json_line, read_lines, written_whole
from model_executor.types.errors import ConfigError, RequestError, suggest
from model_executor.types.params import SamplingParams
from model_executor.types.prompt import Prompt
from model_executor.types.results import Logprobs, Result

if TYPE_CHECKING:
    from model_executor.engine.api import Runner

Phrase = Callable[[str, Sequence[Any]], Any]  # a line's text and images -> a prompt or a conversation
Record = dict[str, Any]

_OPTIONS = {spec.name for spec in fields(SamplingParams)} - {"logits_processor", "return_hidden_states"}
_KEYS = {"id", "prompt", "messages", "images", *_OPTIONS}
_RECORD_START = b'{"line": '
_MAX_LINES = 10**9


class Batch:
    """Holds only the running requests, and when resuming four bytes for each line that is already answered."""

    def __init__(self, source: str, output: str | None, overwrite: bool) -> None:
        self._source = source if source == "-" else os.path.expanduser(source)
        self._output = None if output in (None, "-") else Path(output).expanduser()
        self._checksums = array("I")  # by line number; 0 for a line without an answer
        self._failed = 0
        self._rereadable = source != "-" and (os.path.isfile(self._source) or not os.path.exists(self._source))
        if self._output is not None and self._output.is_dir():
            raise ConfigError(f"--output must name a file, but {output} is a folder.")
        if self._output is not None and self._output.is_file():
            if os.path.isfile(self._source) and self._output.samefile(self._source):
                raise ConfigError("--input and --output are the same file.")
            for number, checksum, _ in () if overwrite else _answers(self._output):
                self._checksums.frombytes(bytes(4 * max(number + 1 - len(self._checksums), 0)))
                self._checksums[number] = checksum
        self._total = sum(1 for _ in self._open_lines()) if self._rereadable else None

    def run(self, runner: Runner, phrase: Phrase) -> None:
        done = len(self._checksums) - self._checksums.count(0)
        if done:
            print(f"Resuming: {self._output} already answers {done} lines.", file=sys.stderr)
        total = None if self._total is None else done + self._total
        with self._opened_output() as file, tqdm(total=total, initial=done, unit=" lines", disable=None) as bar:

            def write(record: Record) -> None:
                # Only an `id` can hold a lone surrogate, and its backslash form is JSON's too.
                file.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
                file.flush()
                if "error" in record:
                    self._failed += 1
                    bar.write(f"line {record['line']}: {record['error']}", file=sys.stderr)
                bar.update()

            with closing(runner.as_completed(self._jobs(phrase, write))) as results:
                for record, result in results:
                    write(record | _fields_of(result))
        if self._failed:
            raise RequestError(f"{self._failed} of the lines failed. Mend them, and run the same command again.")

    def _open_lines(self) -> Iterator[tuple[int, str]]:
        """The lines that have no answer yet."""
        for number, line in read_lines(self._source, checked=False):
            known = self._checksums[number] if number < len(self._checksums) else 0
            if known and known != _checksum(line):
                raise ConfigError(
                    f"{self._output} answers another line {number} than {self._source} has. "
                    "Choose another --output, or pass --overwrite."
                )
            if not known and line.strip():
                yield number, line

    def _jobs(self, phrase: Phrase, write: Callable[[Record], None]) -> Iterator[tuple[Record, Any, SamplingParams]]:
        folder = Path(self._source).parent if self._rereadable else Path()
        for number, line in self._open_lines():
            record: Record = {"line": number, "checksum": _checksum(line)}
            try:
                given = _request_of(line)
                record |= {"id": given["id"]} if "id" in given else {}
                prompt, params = _prompt_of(given, phrase, folder), {key: given.get(key) for key in _OPTIONS}
                yield record, prompt, SamplingParams(**params)
            except RequestError as error:
                write(record | {"finish_reason": "error", "error": str(error)})

    @contextmanager
    def _opened_output(self) -> Iterator[BinaryIO]:
        if self._output is None:
            yield sys.stdout.buffer
            return
        if self._output.is_file() or not self._output.exists():
            with written_whole(str(self._output)) as file:  # Failures and half a line go, to be run again.
                file.writelines(line for _, _, line in (_answers(self._output) if self._checksums else ()))
        try:
            with self._output.open("ab") as file:
                yield file
        except BrokenPipeError:
            raise
        except OSError as error:
            raise RequestError(f"Cannot write {self._output}: {error.strerror}.") from None


def _checksum(line: str) -> int:
    return zlib.crc32(line.strip().encode(errors="replace")) or 1


def _answers(path: Path) -> Iterator[tuple[int, int, bytes]]:
    """The line number, the checksum and the bytes of each whole, successful result in an earlier output."""
    try:
        with path.open("rb") as file:
            for line in file:
                cut_off = not line.endswith(b"\n") and _RECORD_START.startswith(line[: len(_RECORD_START)])
                if cut_off or not line.strip():
                    continue
                record = json.loads(line)
                if record["line"] not in range(_MAX_LINES) or not 0 < record["checksum"] < 2**32:
                    raise ValueError
                if "error" not in record:
                    yield int(record["line"]), int(record["checksum"]), line
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ConfigError(f"{path} holds something else than results. Choose another, or pass --overwrite.") from None


def _request_of(line: str) -> dict[str, Any]:
    given = parse_json_line(line)
    if not isinstance(given, str | dict):
        raise RequestError('it must be a string, or an object with "prompt" or "messages".')
    if isinstance(given, dict) and not isinstance(given.get("id"), str | int | None):
        raise RequestError('"id" must be a string or a whole number.')
    return {"prompt": given} if isinstance(given, str) else given


def _prompt_of(given: dict[str, Any], phrase: Phrase, folder: Path) -> Any:
    if unknown := given.keys() - _KEYS:
        raise RequestError(f"the key {min(unknown)!r} is unknown. {suggest(min(unknown), _KEYS)}")
    prompt, messages, images = given.get("prompt"), given.get("messages"), given.get("images") or []
    if (prompt is None) == (messages is None):
        raise RequestError('it must have either "prompt" or "messages".')
    if messages is not None:
        if images or not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
            raise RequestError('"messages" must be a list of {"role": ..., "content": ...}, which hold any images.')
        return messages
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise RequestError('"images" must be a list of paths or data: URLs.')
    images = [str(folder / image) if os.path.isfile(folder / image) else image for image in images]
    return phrase(prompt, images) if isinstance(prompt, str) else Prompt(token_ids=prompt, images=images or None)


def _fields_of(result: Result) -> Record:
    record: Record = {"finish_reason": result.finish_reason, "text": result.text, "token_ids": result.token_ids}
    record["prompt_tokens"] = len(result.prompt_token_ids)
    for name in ("logprobs", "prompt_logprobs"):
        if (rows := getattr(result, name)) is not None:
            record[name] = [row and _finite(row) for row in rows]
    return record if result.error is None else record | {"error": result.error}


def _finite(row: Logprobs) -> dict[int, float | None]:
    """JSON has no infinity."""
    return {token: value if math.isfinite(value) else None for token, value in row.items()}
