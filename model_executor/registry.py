"""Names for layers, models and schemes, and the plugins that add more: the package's only global state."""

from collections.abc import Callable, Iterable
from importlib import import_module
from importlib.metadata import EntryPoint, entry_points
from inspect import isfunction
from typing import TypeVar

from model_executor.types.errors import ConfigError, suggest

Class = TypeVar("Class", bound=type)

ENTRY_POINTS = "model_executor.plugins"


class Registry(dict[str, type]):
    def __init__(self, kind: str) -> None:
        self.kind = kind

    def register(self, names: tuple[str, ...]) -> Callable[[Class], Class]:
        if not names or not all(isinstance(name, str) for name in names):
            raise ConfigError(f'A {self.kind} is registered by name: @register_{self.kind}("name").')

        def add(cls: Class) -> Class:
            if not _is_built_in(cls):  # The built-ins go first, so that a clash is always the newcomer's error.
                _import_built_ins()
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
SCHEMES = Registry("scheme")


def register_layer(name: str) -> Callable[[Class], Class]:
    """Class decorator: name a layer, so that the `layers` setting can swap it in or out."""
    return LAYERS.register((name,))


def register_model(*architectures: str) -> Callable[[Class], Class]:
    """Class decorator: run the checkpoints whose config.json lists one of these `architectures` with this model."""
    return MODELS.register(architectures)


def register_scheme(name: str) -> Callable[[Class], Class]:
    """Class decorator: name a `Scheme`, so that the `quantization` setting can choose it."""
    return SCHEMES.register((name,))


def import_plugins(modules: Iterable[str]) -> None:
    """Register the built-in names, then those of every installed plugin, then those of `modules`."""
    _import_built_ins()
    for point in entry_points(group=ENTRY_POINTS):
        try:
            if isfunction(register := point.load()):
                register()
        except Exception as error:
            raise ConfigError(
                f"The plugin {point.name!r} ({point.value}) failed to import: {type(error).__name__}: {error}\n"
                f"Mend or uninstall {_distribution(point)}."
            ) from error
    for module in modules:
        try:
            import_module(module)
        except Exception as error:
            absent = isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}.")
            hint = ". Install it, or put its folder on PYTHONPATH." if absent else ""
            raise ConfigError(
                f"The plugin {module!r} failed to import: {type(error).__name__}: {error}{hint}"
            ) from error


def provider(cls: type) -> str:
    """Where a registered class came from: "built-in", an installed plugin and its version, or else its module."""
    if _is_built_in(cls):
        return "built-in"
    module = cls.__module__
    while module:  # The nearest entry point wins, since several distributions can share a namespace package.
        for point in entry_points(group=ENTRY_POINTS):
            if f"{point.module}.".startswith(f"{module}."):
                return _distribution(point)
        module = module.rpartition(".")[0]
    return cls.__module__


def _distribution(point: EntryPoint) -> str:
    return point.name if point.dist is None else f"{point.dist.name} {point.dist.version}"


def _is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("model_executor.")


def _import_built_ins() -> None:
    import_module("model_executor.models")  # Only when needed: it imports this module, and torch.
