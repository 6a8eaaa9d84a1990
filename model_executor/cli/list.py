"""Show the registered models, layers, schemes, reply formats and drafters, and the plugin that each came from."""

import argparse
import json
from importlib import import_module

from model_executor.config.settings import load_settings
from model_executor.core.registry import DRAFTERS, FORMATS, LAYERS, MODELS, SCHEMES, Registry
from model_executor.loaders.plugins import import_plugins, provider

_SECTIONS = {"models": MODELS, "layers": LAYERS, "schemes": SCHEMES, "formats": FORMATS, "drafters": DRAFTERS}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG", help="a YAML file whose plugins to import too")
    parser.add_argument("--plugins", metavar="MODULES", help="modules to import instead, separated by commas")
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(arguments: argparse.Namespace) -> None:
    import_module("model_executor.requests.formats")
    import_module("model_executor.worker.drafters")
    # Settings must name a model, though none is opened here.
    import_plugins(load_settings(arguments.config, {"model": "unused", "plugins": arguments.plugins}).plugins)
    sections = {
        title: {
            name: {"class": f"{cls.__module__}.{cls.__qualname__}", "from": _source(registry, name)}
            for name, cls in sorted(registry.items())
        }
        for title, registry in _SECTIONS.items()
    }
    if arguments.json:
        print(json.dumps(sections, indent=2))
        return
    names = max(len(name) for rows in sections.values() for name in rows)
    sources = max(len(row["from"]) for rows in sections.values() for row in rows.values())
    for title, rows in sections.items():
        print(f"{title}:")
        for name, row in rows.items():
            print(f"  {name:<{names}}  {row['from']:<{sources}}  {row['class']}")


def _source(registry: Registry, name: str) -> str:
    return provider(registry[name]) + (", in place of the built-in" if registry.replaces_built_in(name) else "")
