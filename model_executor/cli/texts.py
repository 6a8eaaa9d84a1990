"""The texts in a plain, JSONL or CSV file, one at a time."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from model_executor.cli.files import MAX_LINE, line_error, parse_json_line, read_lines
from model_executor.types.errors import RequestError
from model_executor.types.values import brief

FORMATS = ("text", "jsonl", "csv")
_SUFFIXES = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "jsonl", ".csv": "csv", ".tsv": "csv"}
_SEPARATORS = ",;\t|"
_HEADER_WITHIN = 20  # lines: a spreadsheet may have a title above its table

Lines = Iterator[tuple[int, str]]


class Text(NamedTuple):
    line: int
    text: str
    id: Any = None


def read_texts(name: str, kind: str | None, column: str) -> Iterator[Text]:
    """Blank lines and empty rows are skipped. Without `kind`, the name's suffix decides."""
    lines = read_lines(name)
    match kind or _SUFFIXES.get(Path(name).suffix.lower()):
        case "jsonl":
            return _from_jsonl(name, lines, column)
        case "csv":
            return _from_csv(name, lines, column)
    return (Text(number, line.strip()) for number, line in lines if line.strip())


def _from_jsonl(name: str, lines: Lines, column: str) -> Iterator[Text]:
    for number, line in lines:
        if not line.strip():
            continue
        try:
            value = parse_json_line(line)
        except RequestError as error:
            raise line_error(name, number, error) from None
        if not isinstance(value, str | dict):
            raise line_error(name, number, f"it must be a string or an object, one a line, not {brief(value)}.")
        yield _record(name, number, value.items() if isinstance(value, dict) else [(column, value)], column)


def _from_csv(name: str, lines: Lines, column: str) -> Iterator[Text]:
    csv.field_size_limit(MAX_LINE)
    top = list(islice(lines, _HEADER_WITHIN))
    header_line, header, separator = _find_header(name, top, column)
    rows = csv.reader(
        (line + "\n" for _, line in chain(top[header_line:], lines)),
        delimiter=separator,
        skipinitialspace=True,
        strict=True,
    )
    number = header_line + 1  # A quoted text may span lines, and is named by its first.
    try:
        for row in rows:
            if "".join(row[len(header) :]).strip():
                problem = f"it has more fields than the header. Put quotes around a text with {separator!r}."
                raise line_error(name, number, problem)
            if "".join(row).strip() and row != header:  # Joined files repeat their header.
                yield _record(name, number, zip(header, map(str.strip, row), strict=False), column)
            number = header_line + rows.line_num + 1
    except csv.Error as error:
        raise line_error(name, number, f"it is not valid CSV ({error}). Check its quotes.") from None


def _find_header(name: str, top: list[tuple[int, str]], column: str) -> tuple[int, list[str], str]:
    """The first line that names the column: its number, its fields and the separator that splits it."""
    separators = "\t" + _SEPARATORS if name.lower().endswith(".tsv") else _SEPARATORS
    above = ""
    for number, line in top:
        if hint := re.fullmatch(r'"?sep=([^"])"?', line, re.IGNORECASE):  # Excel's
            separators = hint[1]
            continue
        for separator in separators:
            fields = _split(line, separator)
            # Right below a full row, the column's name is only somebody's value. A title fills fewer cells.
            below_row = _filled(_split(above, separator)) >= _filled(fields)
            if _plain(column) in map(_plain, fields) and not below_row:
                return number, fields, separator
        above = line
    first = next((line for _, line in top if line.strip()), "")
    raise RequestError(
        f"{name} has no header with a column {column!r}: it starts {brief(first)}. Name the column with --column, "
        "or use --input-format text for a text a line."
    )


def _split(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])


def _filled(fields: list[str]) -> int:
    return sum(bool(field.strip()) for field in fields)


def _record(name: str, line: int, fields: Iterable[tuple[str, Any]], column: str) -> Text:
    pairs = list(fields)
    texts = [value for key, value in pairs if _plain(key) == _plain(column)]
    if len(texts) != 1:
        found = f"more than one {column!r}" if texts else f"no {column!r}, only {brief([key for key, _ in pairs])}"
        raise line_error(name, line, f"it has {found}. --column names the field that holds the text.")
    if not isinstance(texts[0], str) or not texts[0].strip():
        raise line_error(name, line, f"its {column!r} is {brief(texts[0])}, but must be text that is not empty.")
    return Text(line, texts[0], next((value for key, value in pairs if _plain(key) == "id"), None))


def _plain(name: str) -> str:
    return name.strip().casefold()
