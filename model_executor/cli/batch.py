"""`run --input`: a JSONL file of requests to a JSONL file of results."""

from __future__ import annotations

import math
import os
import sys
import zlib
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import fields, replace
from itertools import chain
from pathlib import Path
from typing import Any

from tqdm import tqdm

from model_executor.api import waiting
from model_executor.api.client import Client
from model_executor.api.work import Work, one_result
from model_executor.cli.arrivals import Arrivals
from model_executor.cli.files import Lines, can_be_read_twice, parse_json_line, read_lines
from model_executor.cli.phrasing import Messages, Phrasing
from model_executor.cli.results_file import START_AFRESH, Record, ResultsStream, write_record
from model_executor.config.spelling import sampling_from
from model_executor.core.errors import ConfigError, RequestError, suggest
from model_executor.core.params import SamplingParams
from model_executor.core.results import Logprobs, Result
from model_executor.core.values import brief, is_whole
from model_executor.media.messages import split_media
from model_executor.requests.conversation import Conversation

_OPTIONS = {spec.name for spec in fields(SamplingParams)} - {
    "logits_processor",
    "return_hidden_states",
    "return_routing",
}
_CHAT_OPTIONS = {spec.name for spec in fields(Conversation)} - {"messages"}
_KEYS = {"id", "prompt", "messages", "images", *_OPTIONS, *_CHAT_OPTIONS}
_OPENAI_KEYS = {"custom_id", "method", "url", "body"}
_RESULT_KEYS = {
    *("line", "checksum", "made_with", "error", "response", "finish_reason", "text", "token_ids", "prompt_tokens"),
    *("content", "reasoning", "tool_calls", "logprobs", "prompt_logprobs", "samples"),
}


class Batch:
    """Holds only the running requests. An input that no longer fits the earlier results is refused at once."""

    def __init__(self, source: str, results: ResultsStream, keep: Sequence[str] = ()) -> None:
        """`keep` names the user's own keys, which go from each line to its result."""
        self._keep = {_spelling(name): name for name in keep}
        for name in sorted(self._keep.keys() & _RESULT_KEYS):
            raise ConfigError(f"--keep cannot take {name!r}, which is a key of the results. Rename it in the input.")
        self._source = source
        self._results = results
        self._last_answered = max(results.checksums, default=0)
        self._failed = 0
        self._total = None
        if can_be_read_twice(source):
            self._folder = Path(os.path.expanduser(source)).parent
            self._total = len(results.checksums) + sum(1 for _ in self._open_lines())
            self._lines = self._open_lines()
        else:
            self._folder = Path()
            self._lines = Arrivals(self._checked_ahead(self._open_lines()))

    def run(self, client: Client, phrasing: Phrasing, made_with: Record) -> None:
        done = len(self._results.checksums)
        if done:
            print(f"Resuming: {self._results.name} already answers {done} lines.", file=sys.stderr)
        ready = self._lines.ready if isinstance(self._lines, Arrivals) else lambda: True
        answers = waiting.as_completed(client, self._jobs(client, phrasing), client.settings.max_num_seqs, ready)
        with (
            self._results.opened() as file,
            tqdm(total=self._total, initial=done, unit=" lines", disable=None) as bar,
            closing(answers),
        ):
            for record, answer in answers:
                added = {key: value for key, value in answer.items() if key not in record}  # A line's own id stays.
                write_record(file, record | added | {"made_with": made_with})
                if error := answer.get("error"):
                    self._failed += 1
                    cause = error if isinstance(error, str) else error["message"]
                    bar.write(f"line {record['line']}: {cause}", file=sys.stderr)
                bar.update()
        if self._failed:
            raise RequestError(f"{self._failed} of the lines failed. Mend them, and run the same command again.")

    def _open_lines(self) -> Lines:
        """The lines that have no answer yet. The others must be the ones that were answered."""
        number = 0
        for number, line in read_lines(self._source, checked=False):
            known = self._results.checksums.get(number)
            if known and known != _checksum(line):
                raise self._changed(f"another line {number} than {self._source} has")
            if not known and line.strip():
                yield number, line
        if number < self._last_answered:
            raise self._changed(f"line {self._last_answered}, but {self._source} ends at line {number}")

    def _changed(self, answered: str) -> ConfigError:
        return ConfigError(f"{self._results.name} answers {answered}. {START_AFRESH}")

    def _checked_ahead(self, lines: Lines) -> Lines:
        """A pipe is read only once, so its open lines wait in memory until the last answered one has been checked."""
        waiting = []
        if self._last_answered:
            for number, line in lines:
                waiting.append((number, line))
                if number > self._last_answered:
                    break
        return chain(waiting, lines)

    def _jobs(self, client: Client, phrasing: Phrasing) -> Iterator[tuple[Record, Work[Record]]]:
        """What each result has from its line, and the work that gives the rest."""
        for number, line in self._lines:
            record: Record = {"line": number, "checksum": _checksum(line)}
            try:
                given = _request_of(line)
                record |= {key: given[key] for key in ("id", "custom_id") if key in given}
                record |= {name: given[key] for key, name in self._keep.items() if key in given}
                work = (self._call if self._is_openais(given) else self._request)(client, phrasing, given)
            except RequestError as error:
                work = _done({"finish_reason": "error", "error": str(error)})
            yield record, work

    def _is_openais(self, given: dict[str, Any]) -> bool:
        """Beside a prompt, `body` and `url` are columns of the user's own."""
        signs = {"body"} | ({"custom_id", "method"} - self._keep.keys())
        return bool(given.keys() & signs) and not given.keys() & {"prompt", "messages"}

    def _request(self, client: Client, phrasing: Phrasing, given: dict[str, Any]) -> Work[Record]:
        self._require_known(given, _KEYS)
        prompt = _with_chat_options(_prompt_of(given, phrasing, self._folder), given)
        work = one_result(client, prompt, sampling_from({key: given.get(key) for key in _OPTIONS}), Conversation())
        return Work(work.feeds, lambda: _fields_of(work.answer()))

    def _call(self, client: Client, phrasing: Phrasing, given: dict[str, Any]) -> Work[Record]:
        from model_executor.cli import openai_lines  # It brings in the server's libraries.

        try:
            for key in sorted({"url", "body"} - given.keys()):
                raise RequestError(f'"{key}" is missing. A line of OpenAI\'s needs "url" and "body".')
            self._require_known(given, _OPENAI_KEYS)
            if phrasing.system is not None or phrasing.raw:
                raise RequestError("--system and --raw do not apply to a line of OpenAI's. Put it all in the body.")
            return openai_lines.work_of(client, given)
        except RequestError as error:
            return _done(openai_lines.failure(error))

    def _require_known(self, given: dict[str, Any], known: set[str]) -> None:
        for key in sorted(given.keys() - known - self._keep.keys()):
            raise RequestError(f"the key {key!r} is unknown, and --keep does not name it. {suggest(key, known)}")


def _done(answer: Record) -> Work[Record]:
    return Work([], lambda: answer)


def _spelling(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def _checksum(line: str) -> int:
    return zlib.crc32(line.strip().encode(errors="replace")) or 1


def _request_of(line: str) -> dict[str, Any]:
    value = parse_json_line(line)
    if isinstance(value, str):
        return {"prompt": value}
    if not isinstance(value, dict):
        raise RequestError('it must be a string, or an object with "prompt" or "messages".')
    given = {_spelling(key): item for key, item in value.items()}
    if len(given) < len(value):
        raise RequestError(f"a key is given twice, in two spellings: {brief(list(value))}.")
    if not (isinstance(given.get("id"), str | int | None) or is_whole(given["id"])):
        raise RequestError('"id" must be a string or a whole number.')
    return given


def _prompt_of(given: dict[str, Any], phrasing: Phrasing, folder: Path) -> Any:
    prompt = given.get("prompt")
    messages = given.get("messages")
    images = given.get("images") or []
    if (prompt is None) == (messages is None):
        raise RequestError('it must have either "prompt" or "messages".')
    if messages is not None:
        if images or not (isinstance(messages, list) and messages and isinstance(messages[0], dict)):
            raise RequestError('"messages" must be a list of {"role": ..., "content": ...}, which hold any images.')
        return phrasing.of_messages(_with_media_beside(messages, folder))
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise RequestError('"images" must be a list of paths or data: URLs.')
    images = [_beside(folder, image) for image in images]
    return phrasing.of_text(prompt, images) if isinstance(prompt, str) else phrasing.of_token_ids(prompt, images)


def _with_chat_options(prompt: Any, given: dict[str, Any]) -> Any:
    options = {key: given[key] for key in _CHAT_OPTIONS if given.get(key) is not None}
    if isinstance(prompt, list):
        return Conversation(prompt, **options)
    if options:
        raise RequestError(f'"{min(options)}" needs the chat template, and this prompt goes without one.')
    return prompt


def _with_media_beside(given: list[Any], folder: Path) -> Messages:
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
    """The first sample's, and with `n` a list of all. If one has failed, so has the line."""
    record = _fields_of_sample(result)
    if result.other_samples:
        samples = [_fields_of_sample(replace(sample, prompt_logprobs=None)) for sample in result.samples]
        errors = [sample["error"] for sample in samples if "error" in sample]
        record |= {"samples": samples} | ({"finish_reason": "error", "error": errors[0]} if errors else {})
    return record


def _fields_of_sample(result: Result) -> Record:
    record: Record = {"finish_reason": result.finish_reason, "text": result.text, "token_ids": result.token_ids}
    record["prompt_tokens"] = len(result.prompt_token_ids)
    if result.content is not None:
        record["content"] = result.content
    record |= {name: getattr(result, name) for name in ("reasoning", "tool_calls") if getattr(result, name)}
    for name in ("logprobs", "prompt_logprobs"):
        rows = getattr(result, name)
        if rows is not None:
            record[name] = [row and _finite(row) for row in rows]
    return record if result.error is None else record | {"error": result.error}


def _finite(row: Logprobs) -> dict[int, float | None]:
    """JSON has no infinity."""
    return {token: value if math.isfinite(value) else None for token, value in row.items()}
