"""Serve the model over HTTP, with OpenAI's and Anthropic's APIs."""

import argparse
import os
import sys
from dataclasses import fields
from typing import get_args

from model_executor.cli.options import add_settings, settings_of, start_runner
from model_executor.cli.vllm_flags import add_vllm_flags
from model_executor.core.errors import ConfigError
from model_executor.server.options import ServerOptions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("server")
    for spec in fields(ServerOptions):
        flag, text, default = f"--{spec.name.replace('_', '-')}", spec.metadata["help"], spec.default
        if isinstance(default, str | int | float):
            group.add_argument(flag, type=type(default), metavar="VALUE", help=f"{text} Default {default}.")
        elif spec.name == "served_model_name":
            group.add_argument(flag, action="extend", nargs="+", metavar="NAME", help=text)
        elif "Sequence" in str(spec.type):
            group.add_argument(flag, action="append", metavar="VALUE", help=text)
        else:
            group.add_argument(flag, type=get_args(spec.type)[0], metavar="VALUE", help=text)
    add_settings(parser, config_needed=False)
    add_vllm_flags(parser)
    parser.set_defaults(log_level="info")


def run(arguments: argparse.Namespace) -> None:
    from model_executor.server.hosting import Server

    names = arguments.served_model_name or []
    if arguments.config is None and arguments.model is None and len(names) > 1:
        arguments.config = names.pop()  # It stood behind the names.
    if arguments.config and arguments.model and not os.path.exists(os.path.expanduser(arguments.config)):
        raise ConfigError("Beside --model, CONFIG must be a YAML file. Repeat a flag for each of its values.")
    options = ServerOptions.of({spec.name: getattr(arguments, spec.name) for spec in fields(ServerOptions)})
    settings = settings_of(arguments)
    with Server(options) as server:  # first, so that a taken port costs no wait
        print(f"Listening on {server.url}", file=sys.stderr, flush=True)
        with start_runner(settings) as runner:
            server.serve(runner)
