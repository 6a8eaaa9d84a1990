"""Where a batch's results go. A file of them is also the record of what is done."""

import json
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from model_executor.cli.files import real_path, replacing, write_errors_named
from model_executor.cli.provenance import Provenance
from model_executor.core.errors import ConfigError
from model_executor.export.claim import claimed

Record = dict[str, Any]

START_AFRESH = "Choose another --output, or pass --overwrite to start afresh."
_RECORD_START = b'{"line": '


class ResultsStream:
    """Standard output, a pipe or a device, which has no earlier results."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.checksums: dict[int, int] = {}  # of the input lines that are answered, by number

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        if self.name == "-":
            yield sys.stdout.buffer
        else:
            with open(os.path.expanduser(self.name), "ab") as file:
                yield file


class ResultsFile(ResultsStream):
    """Stays as it was until it is opened."""

    def __init__(self, name: str, draft: Path) -> None:
        super().__init__(name)
        self._path = real_path(name)
        self._draft = draft

    def resume(self, provenance: Provenance) -> None:
        """Keep the answers that the file holds."""
        for record, _ in self._answers():
            self.checksums[record["line"]] = record["checksum"]
            difference = provenance.difference(record["made_with"]) if "made_with" in record else None
            if difference is not None:
                raise ConfigError(f"{self.name} holds answers made with {difference}. {START_AFRESH}")

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with replacing(self._path, self._draft) as file:  # Failures and half a line go, to be run again.
            if self.checksums:
                file.writelines(line for _, line in self._answers())
        with self._path.open("ab") as file:
            yield file

    def _answers(self) -> Iterator[tuple[Record, bytes]]:
        """Each whole, successful result, parsed and as it is stored."""
        try:
            with self._path.open("rb") as file:
                for line in file:
                    cut_off = not line.endswith(b"\n") and _RECORD_START.startswith(line[: len(_RECORD_START)])
                    if cut_off or not line.strip():
                        continue
                    record = _parse_record(line)
                    if record is None:
                        raise ConfigError(f"{self.name} holds something else than results. {START_AFRESH}")
                    if record.get("error") is None:
                        yield record, line
        except OSError as error:
            raise ConfigError(f"Cannot read {self.name}: {error.strerror}.") from None


@contextmanager
def results_at(name: str, provenance: Provenance, overwrite: bool) -> Iterator[ResultsStream]:
    """A file is this command's alone until the block ends. The name "-" is standard output."""
    path = os.path.expanduser(name)
    if name != "-" and os.path.isdir(path):
        raise ConfigError(f"--output must name a file, but {name} is a folder.")
    with write_errors_named("to standard output" if name == "-" else name):
        if name == "-" or (os.path.exists(path) and not os.path.isfile(path)):
            yield ResultsStream(name)
            return
        with claimed(real_path(name)) as draft:
            results = ResultsFile(name, draft)
            if os.path.exists(path) and not overwrite:
                results.resume(provenance)
            yield results


def write_record(file: BinaryIO, record: Record) -> None:
    # A user's text can hold a lone surrogate, and its backslash form is JSON's too.
    file.write(json.dumps(record, ensure_ascii=False).encode(errors="backslashreplace") + b"\n")
    file.flush()


def _parse_record(line: bytes) -> Record | None:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(record, dict) or not isinstance(record.get("made_with", {}), dict):
        return None
    numbered = all(type(record.get(key)) is int and record[key] > 0 for key in ("line", "checksum"))
    return record if numbered else None
