"""The check of each setting. Each returns the value as `Settings` holds it, or raises `BadValue` or `ConfigError`."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from model_executor.config.settings_file import parse_yaml
from model_executor.config.spelling import ALL_WEIGHTS, WEIGHT_PARTS, from_text, sampling_from, section_of
from model_executor.core.errors import ConfigError, RequestError
from model_executor.core.params import SamplingParams
from model_executor.core.text_file import decode_text, parse_json
from model_executor.core.values import BadValue, boolean, brief, first_line, number, one_of, whole

_DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_VLLM_UNITS = {"k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}
MOST_DRAFTS = 15  # With its last token, a sequence's rows then fit a page.
MAX_TEMPLATE_BYTES = 2**20


def count(value: Any) -> int:
    value = from_text(value)
    if isinstance(value, str) and (short := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", value.strip())):
        raise BadValue(f"written in digits, as {round(float(short[1]) * _VLLM_UNITS[short[2]])}.")
    return whole(1)(value)


def count_or_auto(value: Any) -> int | None:
    try:
        return None if str(value).strip().lower() == "auto" else count(value)
    except BadValue as wanted:
        raise BadValue(f"auto or {wanted}") from None


def model_length(value: Any) -> int | None:
    """-1 is vLLM's other name for auto."""
    return None if str(value).strip() == "-1" else count_or_auto(value)


def share(value: Any) -> float:
    return number(0, 1, above=True)(from_text(value))


def switch(value: Any) -> bool:
    value = from_text(value)
    return bool(value) if type(value) is int and value in (0, 1) else boolean(value)


def folder_or_id(value: Any) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise BadValue("a model folder or a hub id.")
    return os.path.expanduser(name)


def revision(value: Any) -> str:
    if not isinstance(value, str):
        raise BadValue("a hub branch, tag or commit, as text. Quote one that looks like a number.")
    # It also names a file in the hub's cache.
    if not re.fullmatch(r"[^\s/\\\0]+(/[^\s/\\\0]+)*", value) or ".." in value:
        raise BadValue("a hub branch, tag or commit.")
    return value


def config_overrides(value: Any) -> dict[str, Any]:
    """Keys stay as they are written, and null is a value."""
    given = parse_yaml(value) if isinstance(value, str) else value
    try:
        fields = json.loads(json.dumps(dict(given), allow_nan=False)) if isinstance(given, Mapping) else None
    except (TypeError, ValueError, RecursionError):
        fields = None
    if fields is None:
        raise BadValue("a mapping from keys of config.json to JSON values, written {key: value}.")
    return _fields_from_text(fields)


def _fields_from_text(value: Any) -> Any:
    if isinstance(value, Mapping):  # A label may be called "no" or "1".
        return {key: item if key == "id2label" else _fields_from_text(item) for key, item in value.items()}
    return list(map(_fields_from_text, value)) if isinstance(value, list) else from_text(value)


def device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu(:0)?|cuda(:(0|[1-9][0-9]?))?", name):
        raise BadValue("auto, cpu, cuda or cuda:N.")
    return "cpu" if name == "cpu:0" else name


def dtype(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return one_of("auto", "bfloat16", "float16", "float32")(_DTYPE_SPELLINGS.get(name, name))


def quantization(value: Any) -> dict[str, str]:
    given = section_of("quantization", value)
    if not all(isinstance(scheme, str) and scheme.strip() for scheme in given.values()):
        raise BadValue("a scheme's name, or one for each part, as {text_experts: int4}.")
    schemes = {part: "none" if name.strip().lower() == "none" else name.strip() for part, name in given.items()}
    if (cache := schemes.get("kv_cache", "none")) not in ("none", "fp8"):
        raise ConfigError(f"quantization.kv_cache is {brief(cache)}, but must be fp8 or none.")
    # A `none` stays where it has something to override: `weights`, or an export's cache.
    exceptions = ("kv_cache", *(WEIGHT_PARTS if schemes.get(ALL_WEIGHTS, "none") != "none" else ()))
    return {part: name for part, name in schemes.items() if name != "none" or part in exceptions}


def plugins(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = parse_yaml(value if value.lstrip().startswith("[") else f"[{value}]")
    if isinstance(value, os.PathLike):
        value = [value]
    if not isinstance(value, list | tuple) or not all(isinstance(name, str | os.PathLike) and name for name in value):
        raise BadValue("a list of module names or files.")
    return tuple(os.path.abspath(name) if isinstance(name, os.PathLike) else name for name in value)


def is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def chat_template(value: Any) -> str:
    """The template itself, also where a file is given."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise BadValue("a Jinja file, or the template itself.")
    return text if is_template(text) else _template_in(text)


def _template_in(name: str) -> str:
    try:
        with Path(name).expanduser().open("rb") as file:
            data = file.read(MAX_TEMPLATE_BYTES + 1)
        if len(data) > MAX_TEMPLATE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_TEMPLATE_BYTES >> 20} MiB")
        text = decode_text(data)
    except (OSError, ValueError, RuntimeError) as error:
        raise BadValue(f"a Jinja file that can be read ({first_line(error)}).") from None
    if not is_template(text):
        raise BadValue("a file that holds a Jinja template.")
    try:
        parse_json(text)
    except ValueError:
        return text
    # tokenizer_config.json is valid Jinja too, and would put all its keys into every prompt.
    raise BadValue("a Jinja file, and not JSON. Save the value of its chat_template as a file of its own.")


def layers(value: Any) -> dict[str, str]:
    swaps = section_of("layers", value)
    if not all(isinstance(name, str) and name for name in swaps.values()):
        raise BadValue("a mapping from a layer's name to the registered name of its replacement.")
    return swaps


def speculation(value: Any) -> dict[str, Any]:
    """Empty without speculation. The registry knows the methods, once the plugins have loaded."""
    given = section_of("speculation", value)
    if not given or str(given.get("method", "")).strip().lower() == "none":
        return {}
    if not isinstance(given.get("method"), str):
        raise BadValue("a method's name, or a mapping that has one, as {method: ngram, tokens: 4}.")
    checks = {
        "method": str.strip,
        "tokens": lambda tokens: whole(1, MOST_DRAFTS)(from_text(tokens)),
        "model": folder_or_id,
    }
    for key, item in given.items():
        try:
            given[key] = checks[key](item)
        except BadValue as wanted:
            raise ConfigError(f"speculation.{key} is {brief(item)}, but must be {wanted}") from None
    return given


def adapters(value: Any) -> dict[str, str]:
    """Names stay as they are written."""
    given = parse_yaml(value) if isinstance(value, str) else value
    wanted = "a mapping from names to adapters' folders or hub ids, written {name: folder}."
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name.strip() for name in given):
        raise BadValue(wanted)
    try:
        return {name: folder_or_id(source) for name, source in given.items()}
    except BadValue:
        raise BadValue(wanted) from None


def sampling(value: Any) -> SamplingParams:
    try:
        params = sampling_from(section_of("sampling", value))
    except RequestError as error:
        raise ConfigError(f"sampling: {error}") from None
    if params.n not in (None, 1):
        raise ConfigError("sampling: n cannot have a default. Give it in each request, or each line of --input.")
    return params
