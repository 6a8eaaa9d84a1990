"""Answer a prompt as a stream, or each line of a JSONL file."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Generator
from contextlib import closing
from typing import TYPE_CHECKING

from model_executor.cli.files import read_lines, same_file
from model_executor.cli.options import add_effort, add_sampling, add_settings, refuse_unused, settings_of, start_runner
from model_executor.cli.phrasing import Phrasing
from model_executor.cli.provenance import Provenance
from model_executor.cli.results_file import results_at
from model_executor.config.settings import Settings
from model_executor.core.errors import ConfigError, RequestError
from model_executor.core.results import Piece

if TYPE_CHECKING:
    from model_executor.api.runner import Runner


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="the text to answer; - reads standard input")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture; may be repeated")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    add_effort(parser)
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument("--input", metavar="FILE", help='JSONL with a {"prompt": ...} or {"messages": ...} a line')
    parser.add_argument("--output", metavar="FILE", help="JSONL for the results; the lines it answers are not rerun")
    parser.add_argument("--keep", action="append", default=[], metavar="COLUMN", help="copy it from lines to results")
    parser.add_argument("--overwrite", action="store_true", help="start the output file afresh instead of resuming")
    add_sampling(parser)


def run(arguments: argparse.Namespace) -> None:
    """Files are read before the model is, so that a mistake in them costs no wait."""
    _check(arguments)
    settings = settings_of(arguments)
    if arguments.input is None:
        _answer_prompt(arguments, settings)
    else:
        _answer_file(arguments, settings)


def _answer_prompt(arguments: argparse.Namespace, settings: Settings) -> None:
    text = "\n".join(line for _, line in read_lines("-")) if arguments.prompt == "-" else arguments.prompt
    with start_runner(settings) as runner:
        prompt = _phrasing(arguments, runner).of_text(text, arguments.image)
        stream = runner.stream(prompt, reasoning_effort=arguments.reasoning_effort)
        print_answer(stream, is_chat=isinstance(prompt, list))


def _answer_file(arguments: argparse.Namespace, settings: Settings) -> None:
    from model_executor.cli.batch import Batch

    provenance = Provenance(settings, arguments.system, arguments.raw)
    target = "-" if arguments.output is None else arguments.output
    with results_at(target, provenance, arguments.overwrite) as results:
        batch = Batch(arguments.input, results, arguments.keep)
        with start_runner(settings) as runner:
            batch.run(runner.client, _phrasing(arguments, runner), provenance.record)


def _phrasing(arguments: argparse.Namespace, runner: Runner) -> Phrasing:
    if not runner.has_chat_template:
        if arguments.system is not None:
            raise ConfigError("--system needs a chat template, and the checkpoint has none. Put it in the prompt.")
        unused = ["allow_special_tokens", "reasoning_effort"]
        refuse_unused(arguments, unused, "it is for messages, and the model has no chat template")
    return Phrasing(arguments.system, arguments.raw, runner.has_chat_template)


def _check(arguments: argparse.Namespace) -> None:
    if (arguments.prompt is None) == (arguments.input is None):
        raise ConfigError("Give either a prompt or --input FILE.")
    if arguments.input is None:
        if arguments.output is not None or arguments.overwrite or arguments.keep:
            raise ConfigError(
                "--output, --keep and --overwrite go with --input. To save one answer, redirect it with >."
            )
        refuse_unprinted(arguments)
    else:
        _check_batch(arguments)
    if arguments.raw:
        if arguments.system is not None:
            raise ConfigError("--system needs the chat template, which --raw leaves out.")
        refuse_unused(arguments, ["allow_special_tokens"], "a --raw prompt always keeps its special tokens")
        refuse_unused(arguments, ["chat_template", "reasoning_effort"], "--raw leaves the template out")


def _check_batch(arguments: argparse.Namespace) -> None:
    if arguments.image:
        raise ConfigError('--image goes with one prompt. With --input, give each line its "images".')
    refuse_unused(arguments, ["reasoning_effort"], 'with --input, give each line its "reasoning_effort"')
    if arguments.output in (None, "-"):
        if arguments.overwrite:
            raise ConfigError("--overwrite goes with --output FILE.")
    elif same_file(arguments.input, arguments.output):
        raise ConfigError("--input and --output are the same file.")
    _refuse_other_tasks(arguments)


def refuse_unprinted(arguments: argparse.Namespace) -> None:
    """For a command that shows only the answer's text."""
    refuse_unused(arguments, ["logprobs", "prompt_logprobs"], "only text is printed. `run --input` writes logprobs")
    _refuse_other_tasks(arguments)


def _refuse_other_tasks(arguments: argparse.Namespace) -> None:
    refuse_unused(arguments, ["truncate"], "only texts to embed are cut, and never a prompt to answer")
    refuse_unused(arguments, ["return_hidden_states", "return_routing"], "only Python's Runner returns them")


def print_answer(stream: Generator[Piece, None, None], *, is_chat: bool) -> dict[str, str]:
    """Write the answer as it comes, and return it as a message. A failed generation raises its cause.

    Reasoning goes to standard error, so that a pipe gets the answer alone.
    """
    texts: list[str] = []
    thoughts: list[str] = []
    thinking = False
    with closing(stream):
        for piece in stream:
            text = (piece.content if is_chat else piece.text) or ""
            if piece.reasoning:
                thinking = True
                thoughts.append(piece.reasoning)
                print(piece.reasoning, end="", file=sys.stderr, flush=True)
            if thinking and (text or piece.finish_reason):
                thinking = False
                print("\n", file=sys.stderr, flush=True)
            texts.append(text)
            print(text, end="", flush=True)
    if piece.error is None or any(texts):
        print(flush=True)
    if piece.error is not None:
        raise RequestError(piece.error)
    if piece.finish_reason == "length":
        print("The answer was cut off by max_new_tokens or max_model_len.", file=sys.stderr)
    reasoning = {"reasoning_content": "".join(thoughts)} if thoughts else {}
    return {"role": "assistant", "content": "".join(texts), **reasoning}
