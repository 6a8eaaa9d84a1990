"""The arguments that commands share: CONFIG, and a flag for each setting."""

from __future__ import annotations

import argparse
from dataclasses import fields

from model_executor.types.settings import Settings, load_settings


def add_settings(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file, a model folder or a hub id")
    group = parser.add_argument_group("settings", "These override CONFIG.")
    for spec in fields(Settings):
        flag, text = spec.name.replace("_", "-"), spec.metadata["help"]
        group.add_argument(f"--{flag}", metavar="VALUE", help=text)


def settings_of(arguments: argparse.Namespace) -> Settings:
    return load_settings(arguments.config, {spec.name: getattr(arguments, spec.name) for spec in fields(Settings)})
