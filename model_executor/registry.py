"""Names for layer classes and models. These two registries are the package's only global state."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from typing import TypeVar

from model_executor.types.errors import ConfigError, suggest

Class = TypeVar("Class", bound=type)


class Registry(dict[str, type]):
    def __init__(self, kind: str) -> None:
        self.kind = kind

    def register(self, names: tuple[str, ...]) -> Callable[[Class], Class]:
        if not names or not all(isinstance(name, str) for name in names):
            raise ConfigError(f'A {self.kind} is registered by name: @register_{self.kind}("name").')

        def add(cls: Class) -> Class:
            for name in names:
                # The same definition may run twice, as a notebook's cell does.
                if name in self and _origin(self[name]) != _origin(cls):
                    raise ConfigError(
                        f"{_origin(cls)} cannot take the {self.kind} name {name!r}: {_origin(self[name])} has it."
                    )
            self.update(dict.fromkeys(names, cls))
            return cls

        return add

    def __missing__(self, name: str) -> type:
        raise ConfigError(f"No {self.kind} is registered as {name!r}. {suggest(name, self)}")


def _origin(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


LAYERS = Registry("layer")
MODELS = Registry("model")


def register_layer(name: str) -> Callable[[Class], Class]:
    """Class decorator: name a layer, so that the `layers` setting can swap it in or out."""
    return LAYERS.register((name,))


def register_model(*architectures: str) -> Callable[[Class], Class]:
    """Class decorator: run the checkpoints whose config.json lists one of these `architectures` with this model."""
    return MODELS.register(architectures)


def import_plugins(modules: Iterable[str]) -> None:
    for module in modules:
        try:
            importlib.import_module(module)
        except Exception as error:
            raise ConfigError(f"The plugin {module!r} failed to import: {type(error).__name__}: {error}") from error
