"""`run --input`: a JSONL file of requests to a JSONL file of results, which is also the record of what is done."""

from __future__ import annotations

import json
import math
import os
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

from tqdm import tqdm

from model_executor.cli.files import can_be_read_twice, parse_json_line, read_lines, same_file, written_whole
from model_executor.processors.messages import split_media
from model_executor.types.errors import ConfigError, RequestError, suggest
from model_executor.types.params import SamplingParams
from model_executor.types.prompt import Prompt
from model_executor.types.results import Logprobs, Result
from model_executor.types.settings import sampling_from
from model_executor.types.values import brief, is_whole

if TYPE_CHECKING:
    from model_executor.engine.api import Runner

Phrase = Callable[[str, Sequence[Any]], Any]  # a line's text and images -> a prompt or a conversation
Record = dict[str, Any]

_OPTIONS = {spec.name for spec in fields(SamplingParams)} - {"logits_processor", "return_hidden_states"}
_KEYS = {"id", "prompt", "messages", "images", *_OPTIONS}
_RECORD_START = b'{"line": '


class Batch:
    """Holds only the running requests, and when resuming a checksum of each line that is already answered."""

    def __init__(self, source: str, output: str | None, overwrite: bool) -> None:
        self._source = source
        self._output = None if output is None or output == "-" else Path(os.path.expanduser(output))
        self._checksums = dict[int, int]()  # of the answered lines, by number
        self._failed = 0
        if self._output is not None and os.path.isdir(self._output):
            raise ConfigError(f"--output must name a file, but {output} is a folder.")
        if self._output is not None and os.path.isfile(self._output):
            if source != "-" and same_file(source, str(self._output)):
                raise ConfigError("--input and --output are the same file.")
            if not overwrite:
                self._checksums = {number: checksum for number, checksum, _ in _answers(self._output)}
        self._total = sum(1 for _ in self._open_lines()) if can_be_read_twice(source) else None

    def run(self, runner: Runner, phrase: Phrase) -> None:
        if done := len(self._checksums):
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
            known = self._checksums.get(number)
            if known and known != _checksum(line):
                raise ConfigError(
                    f"{self._output} answers another line {number} than {self._source} has. "
                    "Choose another --output, or pass --overwrite."
                )
            if not known and line.strip():
                yield number, line

    def _jobs(self, phrase: Phrase, write: Callable[[Record], None]) -> Iterator[tuple[Record, Any, SamplingParams]]:
        folder = Path() if self._total is None else Path(os.path.expanduser(self._source)).parent
        for number, line in self._open_lines():
            record: Record = {"line": number, "checksum": _checksum(line)}
            try:
                given = _request_of(line)
                record |= {"id": given["id"]} if "id" in given else {}
                prompt = _prompt_of(given, phrase, folder)
                yield record, prompt, sampling_from({key: given.get(key) for key in _OPTIONS})
            except RequestError as error:
                write(record | {"finish_reason": "error", "error": str(error)})

    @contextmanager
    def _opened_output(self) -> Iterator[BinaryIO]:
        if self._output is None:
            yield sys.stdout.buffer
            return
        if os.path.isfile(self._output) or not os.path.exists(self._output):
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
                if not all(type(record[key]) is int and record[key] > 0 for key in ("line", "checksum")):
                    raise ValueError
                if "error" not in record:
                    yield record["line"], record["checksum"], line
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, TypeError, KeyError, RecursionError):
        raise ConfigError(f"{path} holds something else than results. Choose another, or pass --overwrite.") from None


def _request_of(line: str) -> dict[str, Any]:
    value = parse_json_line(line)
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise RequestError('it must be a string, or an object with "prompt" or "messages".')
    given = {key.strip().lower().replace("-", "_"): item for key, item in value.items()}
    if len(given) < len(value):
        raise RequestError(f"a key is given twice, in two spellings: {brief(list(value))}.")
    if not (isinstance(given.get("id"), str | int | None) or is_whole(given["id"])):
        raise RequestError('"id" must be a string or a whole number.')
    return given


def _prompt_of(given: dict[str, Any], phrase: Phrase, folder: Path) -> Any:
    if unknown := given.keys() - _KEYS:
        raise RequestError(f"the key {min(unknown)!r} is unknown. {suggest(min(unknown), _KEYS)}")
    prompt, messages, images = given.get("prompt"), given.get("messages"), given.get("images") or []
    if (prompt is None) == (messages is None):
        raise RequestError('it must have either "prompt" or "messages".')
    if messages is not None:
        if images or not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
            raise RequestError('"messages" must be a list of {"role": ..., "content": ...}, which hold any images.')
        return _with_media_beside(messages, folder)
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise RequestError('"images" must be a list of paths or data: URLs.')
    images = [_beside(folder, image) for image in images]
    return phrase(prompt, images) if isinstance(prompt, str) else Prompt(token_ids=prompt, images=images or None)


def _with_media_beside(given: list[Any], folder: Path) -> list[dict[str, Any]]:
    messages, images, videos = split_media(given)
    sources = {"image": iter(images), "video": iter(videos)}
    for message in messages:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if part["type"] in sources:
                part[part["type"]] = _beside(folder, next(sources[part["type"]]))
    return messages


def _beside(folder: Path, source: Any) -> Any:
    """A relative path is looked for beside the input file first."""
    if isinstance(source, list):  # a video's frames
        return [_beside(folder, frame) if isinstance(frame, str) else frame for frame in source]
    return str(folder / source) if isinstance(source, str) and os.path.isfile(folder / source) else source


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
