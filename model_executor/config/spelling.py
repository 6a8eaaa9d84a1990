"""The ways in which a file or a flag may write a key, a number, a switch or a nested setting."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import fields
from typing import Any

from model_executor.config.settings_file import parse_yaml
from model_executor.core.errors import ConfigError, suggest
from model_executor.core.params import ANSWER_FORMS, SamplingParams
from model_executor.core.values import brief

_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
WEIGHT_PARTS = ("text_experts", "image_experts", "linear")
ALL_WEIGHTS = "weights"  # the scheme of those parts that the model has, and that are not named
_QUANTIZED_PARTS = (*WEIGHT_PARTS, "kv_cache", ALL_WEIGHTS)
_SAMPLING_KEYS = tuple(spec.name for spec in fields(SamplingParams))
NESTED: dict[str, Collection[str] | None] = {
    "quantization": _QUANTIZED_PARTS,
    "sampling": _SAMPLING_KEYS,
    "speculation": ("method", "tokens", "model"),
    "layers": None,  # the registry knows these names, once the plugins have loaded
}


def from_text(value: Any) -> Any:
    """The truth value or number that a string spells, as flags and quoted YAML do. Anything else is unchanged."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    with suppress(ValueError):
        return int(text[:-1]) * 1024 if text.endswith("k") else int(text)
    with suppress(ValueError):
        return float(text.replace(".inf", "inf"))
    return _TRUTH.get(text, value)


def sampling_from(given: Mapping[str, Any]) -> SamplingParams:
    """From a file or from flags, where a number or a truth value may come as text. Raises `RequestError`."""
    texts = ("adapter", "stop", "bad_words", "ignore_generation_keys", *ANSWER_FORMS)
    return SamplingParams(**{name: value if name in texts else _all_from_text(value) for name, value in given.items()})


def _all_from_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: from_text(item) for key, item in value.items()}
    return [_all_from_text(item) for item in value] if isinstance(value, list) else from_text(value)


def section_of(name: str, value: Any) -> dict[str, Any]:
    """A nested setting as a dict of what it gives, from a mapping or from a flag's YAML."""
    if isinstance(value, SamplingParams):
        value = value.given()
    elif isinstance(value, str):
        if value.strip().lower() != "none" or name == "speculation":
            value = parse_yaml(value)
        else:
            value = dict.fromkeys((ALL_WEIGHTS, "kv_cache"), "none") if name == "quantization" else None
    if name == "quantization" and isinstance(value, str):
        value = {ALL_WEIGHTS: value}
    if name == "speculation" and isinstance(value, str):
        value = {"method": value}
    if not isinstance(value, Mapping | None):
        raise ConfigError(f"{name} is {brief(value)}, but must be a mapping, written {{key: value}}.")
    return {key: item for key, item in named(value or {}, NESTED[name], f"{name}.").items() if item is not None}


def named(given: Mapping[Any, Any], known: Collection[str] | None, prefix: str) -> dict[str, Any]:
    """The mapping with each key in its one spelling. Registered layers' names keep their letter case."""
    respelt = {}
    for key, value in given.items():
        name = str(key).strip().replace("-", "_")
        if not (prefix + name).startswith("layers."):
            name = name.lower()
        if known is not None:
            require_known(name, known, prefix)
        if name in respelt:
            raise ConfigError(f"{brief(prefix + name)} is given twice. Remove one of them.")
        respelt[name] = value
    return respelt


def require_known(name: str, known: Collection[str], prefix: str) -> None:
    if name not in known:
        hint = "It belongs under `sampling`." if not prefix and name in _SAMPLING_KEYS else suggest(name, known)
        raise ConfigError(f"Unknown setting {brief(prefix + name)}. {hint}")
