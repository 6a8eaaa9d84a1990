"""Write an embedding for each text in a file."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from tqdm import tqdm

from model_executor.cli.files import line_error, rereadable, same_file, written_whole
from model_executor.cli.options import add_settings, refuse_unused, settings_of, start_runner
from model_executor.cli.texts import FORMATS, Text, Texts
from model_executor.cli.vectors import SUFFIXES, write_vectors
from model_executor.core.errors import PromptError, RequestError
from model_executor.core.params import POOLING_METHODS, PoolingParams

if TYPE_CHECKING:
    from model_executor.api.runner import Runner

# A block is large enough to fill many steps and to sort by length, and is all that is in memory.
BLOCK_TEXTS = 1024
BLOCK_CHARACTERS = 2 << 20


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--input", required=True, metavar="FILE", help="lines, .jsonl, .csv or .tsv; - is stdin")
    parser.add_argument("--output", required=True, metavar="FILE", help=", ".join(SUFFIXES))
    parser.add_argument("--input-format", choices=FORMATS, help="by default the input's suffix decides")
    parser.add_argument("--column", metavar="NAME", help="the CSV column or JSON key (default: text)")
    parser.add_argument("--adapter", metavar="NAME", help="embed with the one of --adapters that has this name")
    group = parser.add_argument_group("pooling", "These override the checkpoint's sentence-transformers files.")
    group.add_argument("--pooling", choices=POOLING_METHODS, help="which tokens make the embedding")
    group.add_argument("--normalize", action=argparse.BooleanOptionalAction, help="scale each to length 1")
    group.add_argument("--dimensions", type=int, metavar="N", help="keep the first N values")
    add_settings(parser)


def run(arguments: argparse.Namespace) -> None:
    _check(arguments)
    settings = settings_of(arguments)
    if settings.runner == "auto":  # The output head would only take memory.
        settings = replace(settings, runner="pooling")
    params = PoolingParams(
        "embed", arguments.pooling, arguments.normalize, arguments.dimensions, adapter=arguments.adapter
    )
    with written_whole(arguments.output) as file, rereadable(arguments.input) as lines:
        texts = Texts(arguments.input, lines, arguments.input_format, arguments.column)
        total = sum(1 for _ in texts)  # finds a bad line before the model loads
        with start_runner(settings) as runner:
            width = runner.embed([], params).shape[1]
            if not runner.settings.truncate:
                _require_short(runner, params, texts, total)
            rows = write_vectors(file, _suffix(arguments.output), width, _embedded(runner, params, texts, total))
    print(f"Wrote {rows} embeddings of width {width} to {arguments.output}.{_skipped(texts)}", file=sys.stderr)


def _check(arguments: argparse.Namespace) -> None:
    if _suffix(arguments.output) not in SUFFIXES:
        raise RequestError(f"--output is {arguments.output}, but must end in one of {', '.join(SUFFIXES)}.")
    if same_file(arguments.input, arguments.output):
        raise RequestError(f"--output is {arguments.output}, which would replace the input. Choose another name.")
    refuse_unused(arguments, ["sampling"], "embed draws no tokens")
    refuse_unused(arguments, ["allow_special_tokens"], "it is for messages, and a text keeps its special tokens")


def _suffix(name: str) -> str:
    return Path(name).suffix.lower()


def _require_short(runner: Runner, params: PoolingParams, texts: Texts, total: int) -> None:
    """A long text near the file's end would otherwise cost all the work before it."""
    for block in _blocks(tqdm(texts, "Checking lengths", total, leave=False, unit=" texts", delay=2, disable=None)):
        with _naming_the_line(texts, block):
            runner.check_embed([each.text for each in block], params)


def _embedded(
    runner: Runner, params: PoolingParams, texts: Texts, total: int
) -> Iterator[tuple[list[Text], np.ndarray]]:
    with tqdm(desc="Embedding", total=total, unit=" texts", disable=None) as progress:
        for block in _blocks(texts):
            with _naming_the_line(texts, block):
                vectors = runner.embed([each.text for each in block], params)
            yield block, vectors.numpy()
            progress.update(len(block))


@contextmanager
def _naming_the_line(texts: Texts, block: list[Text]) -> Iterator[None]:
    try:
        yield
    except PromptError as error:
        raise line_error(texts.name, block[error.index].line, error.problem) from None


def _blocks(texts: Iterable[Text]) -> Iterator[list[Text]]:
    block = []
    characters = 0
    for text in texts:
        block.append(text)
        characters += len(text.text)
        if len(block) == BLOCK_TEXTS or characters >= BLOCK_CHARACTERS:
            yield block
            block = []
            characters = 0
    if block:
        yield block


def _skipped(texts: Texts) -> str:
    total = texts.skipped.total()
    if not total:
        return ""
    kinds = ", ".join(f"{count} {kind}" for kind, count in texts.skipped.items() if count)
    return f" Skipped {total} {'line' if total == 1 else 'lines'} ({kinds}): a row is a text, not a line."
