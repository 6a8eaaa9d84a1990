"""Names for layers, models, schemes, reply formats and drafters, which all runners of a process share."""

from collections.abc import Callable
from typing import TypeVar

from model_executor.core.errors import ConfigError, suggest

Class = TypeVar("Class", bound=type)


class Registry(dict[str, type]):
    """What happens to a name that is claimed twice does not depend on who is imported first."""

    def __init__(self, kind: str, *, plugins_win: bool = False) -> None:
        """With `plugins_win` a plugin may take a built-in's name, so that it still runs once we add that name too."""
        self.kind = kind
        self._plugins_win = plugins_win
        self._built_in: set[str] = set()

    def register(self, names: tuple[str, ...]) -> Callable[[Class], Class]:
        if not names or not all(isinstance(name, str) for name in names):
            raise ConfigError(f'A {self.kind} is registered by name: @register_{self.kind}("name").')

        def add(cls: Class) -> Class:
            if is_built_in(cls):
                self._built_in.update(names)
                self.update({name: cls for name in names if name not in self or is_built_in(self[name])})
                return cls
            for name in names:
                self._require_free(name, cls)
            self.update(dict.fromkeys(names, cls))
            return cls

        return add

    def replaces_built_in(self, name: str) -> bool:
        return name in self._built_in and name in self and not is_built_in(self[name])

    def require_no_clash(self) -> None:
        """For a plugin that took a name before the built-ins were imported."""
        for name in () if self._plugins_win else filter(self.replaces_built_in, self):
            raise ConfigError(f"{_origin(self[name])} cannot take the {self.kind} name {name!r}: a built-in has it.")

    def _require_free(self, name: str, cls: type) -> None:
        # The same definition may run twice, as a notebook's cell does.
        if name not in self or _origin(self[name]) == _origin(cls):
            return
        if not (self._plugins_win and is_built_in(self[name])):
            raise ConfigError(
                f"{_origin(cls)} cannot take the {self.kind} name {name!r}: {_origin(self[name])} has it."
            )

    def __missing__(self, name: str) -> type:
        raise ConfigError(f"No {self.kind} is registered as {name!r}. {suggest(name, self)}")


def _origin(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


LAYERS = Registry("layer")
MODELS = Registry("model", plugins_win=True)
SCHEMES = Registry("scheme")
FORMATS = Registry("format", plugins_win=True)
DRAFTERS = Registry("drafter")
REGISTRIES = MODELS, LAYERS, SCHEMES, FORMATS, DRAFTERS


def register_layer(name: str) -> Callable[[Class], Class]:
    """Class decorator: name a layer, so that the `layers` setting can swap it in or out."""
    return LAYERS.register((name,))


def register_model(*architectures: str) -> Callable[[Class], Class]:
    """Class decorator: run the checkpoints whose config.json lists one of these `architectures` with this model."""
    return MODELS.register(architectures)


def register_scheme(name: str) -> Callable[[Class], Class]:
    """Class decorator: name a `Scheme`, so that the `quantization` setting can choose it."""
    return SCHEMES.register((name,))


def register_format(name: str) -> Callable[[Class], Class]:
    """Class decorator: read with this `Format` the replies of each model whose chat template holds its `signs`."""
    return FORMATS.register((name,))


def register_drafter(name: str) -> Callable[[Class], Class]:
    """Class decorator: name a `Drafter`, so that the `speculation` setting can choose it."""
    return DRAFTERS.register((name,))


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("model_executor.")
