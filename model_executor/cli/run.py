"""Answer a prompt as a stream, or each line of a JSONL file."""

import argparse
import sys
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import Any

from model_executor.cli.files import read_lines
from model_executor.cli.options import add_sampling, add_settings, settings_of, start_runner
from model_executor.types.errors import ConfigError, RequestError
from model_executor.types.prompt import Prompt
from model_executor.types.results import Piece


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_settings(parser)
    parser.add_argument("prompt", nargs="?", metavar="PROMPT", help="the text to answer; - reads standard input")
    parser.add_argument("--image", action="append", default=[], metavar="FILE", help="a picture; may be repeated")
    parser.add_argument("--system", metavar="TEXT", help="a system message")
    parser.add_argument("--raw", action="store_true", help="continue the text as it is, without the chat template")
    parser.add_argument("--input", metavar="FILE", help='JSONL with a {"prompt": ...} or {"messages": ...} a line')
    parser.add_argument("--output", metavar="FILE", help="JSONL for the results; the lines it answers are not rerun")
    parser.add_argument("--overwrite", action="store_true", help="start the output file afresh instead of resuming")
    add_sampling(parser)


def run(arguments: argparse.Namespace) -> None:
    from model_executor.cli.batch import Batch

    _check(arguments)
    settings = settings_of(arguments)
    # Files are read before the model is, so that a mistake in them costs no wait.
    batch = None if arguments.input is None else Batch(arguments.input, arguments.output, arguments.overwrite)
    text = "\n".join(line for _, line in read_lines("-")) if arguments.prompt == "-" else arguments.prompt
    with start_runner(settings) as runner:
        if arguments.system is not None and not runner.has_chat_template:
            raise ConfigError("--system needs a chat template, and the checkpoint has none. Put it in the prompt.")

        def phrase(text: str, images: Sequence[Any]) -> Prompt | list[dict[str, Any]]:
            if not text and not images:  # A template would hide that there is nothing to answer.
                raise RequestError("The prompt is empty.")
            if arguments.raw or not runner.has_chat_template:
                return Prompt(text=text, images=images or None)
            return [*opening(arguments.system), user_message(text, images)]

        if batch is not None:
            batch.run(runner, phrase)
        else:
            print_answer(runner.stream(phrase(text, arguments.image)))


def _check(arguments: argparse.Namespace) -> None:
    if (arguments.prompt is None) == (arguments.input is None):
        raise ConfigError("Give either a prompt or --input FILE.")
    if arguments.input is None and (arguments.output is not None or arguments.overwrite):
        raise ConfigError("--output and --overwrite go with --input. To save one answer, redirect it with >.")
    if arguments.input is not None and arguments.image:
        raise ConfigError('--image goes with one prompt. With --input, give each line its "images".')
    if arguments.raw and arguments.system is not None:
        raise ConfigError("--system needs the chat template, which --raw leaves out.")


def opening(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def user_message(text: str, images: Sequence[Any]) -> dict[str, Any]:
    parts = [*({"type": "image", "image": image} for image in images), {"type": "text", "text": text}]
    return {"role": "user", "content": parts if images else text}


def print_answer(stream: Generator[Piece, None, None]) -> str:
    """Write the text as it comes, and return it. A failed generation raises its cause."""
    texts = []
    with closing(stream):
        for piece in stream:
            texts.append(piece.text or "")
            print(texts[-1], end="", flush=True)
    if piece.error is None or any(texts):
        print(flush=True)
    if piece.error is not None:
        raise RequestError(piece.error)
    if piece.finish_reason == "length":
        print("The answer was cut off by max_new_tokens or max_model_len.", file=sys.stderr)
    return "".join(texts)
