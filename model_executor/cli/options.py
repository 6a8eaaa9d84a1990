"""The arguments that commands share: CONFIG, a flag for each setting, and the common sampling options."""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Iterable
from dataclasses import fields
from typing import TYPE_CHECKING

from model_executor.config.settings import Settings, load_settings
from model_executor.core.errors import ConfigError, printable
from model_executor.core.params import EFFORTS

if TYPE_CHECKING:
    from model_executor.api.runner import Runner

_SAMPLING = {
    "adapter": "Answer with the one of --adapters that has this name.",
    "temperature": "0 is greedy; higher is more random.",
    "top_k": "Draw from the likeliest k tokens.",
    "top_p": "Draw from the likeliest tokens that hold this share of the probability.",
    "min_p": "Leave out tokens below this share of the likeliest one's probability.",
    "repetition_penalty": "Above 1 discourages tokens that have already occurred.",
    "max_new_tokens": "The most tokens in an answer.",
    "seed": "The same seed gives the same answer.",
    "stop": "End the answer before this text; may be repeated.",
    "json_schema": "Hold the answer to this JSON schema.",
}


def add_settings(parser: argparse.ArgumentParser, *, config_needed: bool = True) -> None:
    nargs = None if config_needed else "?"
    parser.add_argument("config", nargs=nargs, metavar="CONFIG", help="a YAML file, a model folder or a hub id")
    group = parser.add_argument_group("settings", "These override CONFIG.")
    for spec in fields(Settings):
        flag = spec.name.replace("_", "-")
        text = spec.metadata["help"]
        if isinstance(spec.default, bool):
            group.add_argument(f"--{flag}", nargs="?", const=True, metavar="true|false", help=text)
            off = f"The same as --{flag} false."
            group.add_argument(f"--no-{flag}", dest=spec.name, action="store_const", const=False, help=off)
        else:
            group.add_argument(f"--{flag}", metavar="VALUE", help=text)


def add_sampling(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("sampling", "These override CONFIG's `sampling`; --sampling takes the rest.")
    for name, text in _SAMPLING.items():
        flag = f"--{name.replace('_', '-')}"
        action = "append" if name == "stop" else "store"
        group.add_argument(flag, dest=f"sampling.{name}", action=action, metavar="VALUE", help=text)


def add_effort(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reasoning-effort", choices=EFFORTS, help="how much a thinking model reasons")


def settings_of(arguments: argparse.Namespace) -> Settings:
    """An argument such as `sampling.top_k` gives one key of a nested setting."""
    known = {spec.name for spec in fields(Settings)}
    given = {name: value for name, value in vars(arguments).items() if name.partition(".")[0] in known}
    return load_settings(arguments.config, given)


def refuse_unused(arguments: argparse.Namespace, names: Iterable[str], reason: str) -> None:
    """For settings and sampling options that would do nothing. A YAML file serves many commands, and may hold them."""
    sampling = load_settings(None, {"model": "unused", "sampling": arguments.sampling}).sampling.given()
    for name in names:
        if name in sampling:
            raise ConfigError(f"--sampling's {name} has no effect here: {reason}.")
        if getattr(arguments, name, None) is not None:
            raise ConfigError(f"--{name.replace('_', '-')} has no effect here: {reason}.")


def start_runner(settings: Settings) -> Runner:
    """Loading takes long enough that silence would look like a hang."""
    print(printable(f"Loading {settings.model} ..."), file=sys.stderr)
    began = time.perf_counter()
    from model_executor import Runner

    runner = Runner(**vars(settings))
    print(f"Ready in {time.perf_counter() - began:.1f} s.", file=sys.stderr)
    return runner
