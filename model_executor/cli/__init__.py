"""The `model-executor` command. Each subcommand is a module with `add_arguments` and `run`.

They import torch only inside `run`, so that `--help` answers at once.
"""

import argparse
import difflib
import errno
import os
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import model_executor
from model_executor.cli.log import LEVELS, start_log
from model_executor.cli.signals import exiting_on_signals, stopping_at_once
from model_executor.core.errors import ConfigError, ModelExecutorError

COMMANDS = ("run", "chat", "embed", "serve", "inspect", "check", "export", "list", "bench", "tune")


def main(argv: Sequence[str] | None = None) -> int:
    if hasattr(sys.stdout, "reconfigure"):  # A model may write what the terminal's encoding lacks.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        if arguments.log_level is not None:  # Otherwise Python prints warnings as bare lines.
            start_log(arguments.log_level)
        _follow_rank_0(arguments)
        with stopping_at_once() if arguments.command == "serve" else exiting_on_signals():
            status = arguments.run(arguments) or 0
        sys.stdout.flush()
        return status
    except ModelExecutorError as error:
        print(f"error: {error}", file=sys.stderr)
        _flush_or_discard()
        return 2
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # The reader has all it wants, as `head` does.
        _flush_or_discard()
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        print(f"error: Cannot write {error.filename or 'the output'}: {error.strerror}.", file=sys.stderr)
        _flush_or_discard()
        return 2


def _flush_or_discard() -> None:
    """Where standard output takes no more, Python's last flush must not fail too."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _follow_rank_0(arguments: argparse.Namespace) -> None:
    """Under torchrun, ports and files are rank 0's alone. The other ranks never return from here."""
    if arguments.command in ("run", "chat", "embed", "serve") and os.environ.get("RANK", "0") != "0":
        from model_executor.cli.options import settings_of, start_runner
        from model_executor.parallel.torchrun import torchrun_place

        settings = settings_of(arguments)
        if torchrun_place(settings) is not None:
            start_runner(settings)


class _Parser(argparse.ArgumentParser):
    def _print_message(self, message: str, file: Any = None) -> None:
        """argparse's own hides a failure to write the help or the version."""
        print(message, end="", file=file, flush=True)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="model-executor", description="Run language and vision models.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {model_executor.__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = import_module(f"model_executor.cli.{name}")
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.add_argument("--log-level", type=str.lower, choices=LEVELS, help="log from this level on, with times")
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=name, refusals=())
        if argv and argv[0] == name:  # Only a command's own parser can find an optional argument after the flags.
            arguments, strays = command.parse_known_intermixed_args([_with_dashes(word) for word in argv[1:]])
            if problems := [*arguments.refusals, *_stray_problems(command, strays)]:
                raise ConfigError("\n".join(problems))
            return arguments
    return parser.parse_args(argv)


def _stray_problems(command: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    """Only flags are quoted, since any other word may be a key."""
    known = re.findall(r"--[\w-]+", command.format_usage())
    problems = []
    for flag in (word.partition("=")[0] for word in words if re.match(r"--?[a-zA-Z]", word)):
        nearest = difflib.get_close_matches(flag, known, n=1, cutoff=0.75)
        problems.append(f"The flag {flag} is unknown. " + (f"Did you mean {nearest[0]}?" if nearest else "See --help."))
    if words and not problems:
        return ["There are too many arguments. Quote a text that has spaces, and repeat a flag for each of its values."]
    return problems


def _with_dashes(word: str) -> str:
    """A flag may be spelt as its setting is, with underscores."""
    flag = re.match(r"--[\w-]+(=|$)", word)
    return word if flag is None else flag[0].replace("_", "-") + word[flag.end() :]
