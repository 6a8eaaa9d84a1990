"""A runner's settings. The fields of `Settings` are the YAML's keys, `Runner`'s keywords and the command's flags."""

import json
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any

from model_executor.config.plugin_names import beside
from model_executor.config.settings_file import parse_yaml, read_settings_file
from model_executor.core.errors import ConfigError, RequestError, suggest
from model_executor.core.params import ANSWER_FORMS, SamplingParams
from model_executor.core.text_file import decode_text
from model_executor.core.values import BadValue, boolean, brief, check_fields, first_line, number, one_of, option, whole

_DTYPE_SPELLINGS = {"bf16": "bfloat16", "fp16": "float16", "half": "float16", "fp32": "float32", "float": "float32"}
_TRUTH = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
MAIN_BRANCH = "main"
WEIGHT_PARTS = ("text_experts", "image_experts", "linear")
ALL_WEIGHTS = "weights"  # the scheme of those parts that the model has, and that are not named
_QUANTIZED_PARTS = (*WEIGHT_PARTS, "kv_cache", ALL_WEIGHTS)
_SAMPLING_KEYS = tuple(spec.name for spec in fields(SamplingParams))
MOST_DRAFTS = 15  # With its last token, a sequence's rows then fit a page.
_NESTED: dict[str, Collection[str] | None] = {
    "quantization": _QUANTIZED_PARTS,
    "sampling": _SAMPLING_KEYS,
    "speculation": ("method", "tokens", "model"),
    "layers": None,  # the registry knows these names, once the plugins have loaded
}


def _from_text(value: Any) -> Any:
    """The truth value or number that a string spells, as flags and quoted YAML do. Anything else is unchanged."""
    if not isinstance(value, str):
        return value
    text = value.strip().lower()
    with suppress(ValueError):
        return int(text[:-1]) * 1024 if text.endswith("k") else int(text)
    with suppress(ValueError):
        return float(text.replace(".inf", "inf"))
    return _TRUTH.get(text, value)


def _count(value: Any) -> int:
    return whole(1)(_from_text(value))


def _count_or_auto(value: Any) -> int | None:
    try:
        return None if str(value).strip().lower() == "auto" else _count(value)
    except BadValue as wanted:
        raise BadValue(f"auto or {wanted}") from None


def _share(value: Any) -> float:
    return number(0, 1, above=True)(_from_text(value))


def _switch(value: Any) -> bool:
    value = _from_text(value)
    return bool(value) if type(value) is int and value in (0, 1) else boolean(value)


def _model(value: Any) -> str:
    name = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(name, str) or not name.strip() or "\0" in name:
        raise BadValue("a model folder or a hub id.")
    return os.path.expanduser(name)


def _revision(value: Any) -> str:
    if not isinstance(value, str):
        raise BadValue("a hub branch, tag or commit, as text. Quote one that looks like a number.")
    # It also names a file in the hub's cache.
    if not re.fullmatch(r"[^\s/\\\0]+(/[^\s/\\\0]+)*", value) or ".." in value:
        raise BadValue("a hub branch, tag or commit.")
    return value


def _config_overrides(value: Any) -> dict[str, Any]:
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
    return list(map(_fields_from_text, value)) if isinstance(value, list) else _from_text(value)


def _device(value: Any) -> str:
    name = str(value).strip().lower()
    if not re.fullmatch(r"auto|cpu(:0)?|cuda(:(0|[1-9][0-9]?))?", name):
        raise BadValue("auto, cpu, cuda or cuda:N.")
    return "cpu" if name == "cpu:0" else name


def _dtype(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.")
    return one_of("auto", "bfloat16", "float16", "float32")(_DTYPE_SPELLINGS.get(name, name))


def _quantization(value: Any) -> dict[str, str]:
    given = _section("quantization", value)
    if not all(isinstance(scheme, str) and scheme.strip() for scheme in given.values()):
        raise BadValue("a scheme's name, or one for each part, as {text_experts: int4}.")
    schemes = {part: "none" if name.strip().lower() == "none" else name.strip() for part, name in given.items()}
    if (cache := schemes.get("kv_cache", "none")) not in ("none", "fp8"):
        raise ConfigError(f"quantization.kv_cache is {brief(cache)}, but must be fp8 or none.")
    # A `none` stays where it has something to override: `weights`, or an export's cache.
    exceptions = ("kv_cache", *(WEIGHT_PARTS if schemes.get(ALL_WEIGHTS, "none") != "none" else ()))
    return {part: name for part, name in schemes.items() if name != "none" or part in exceptions}


def _plugins(value: Any) -> tuple[str, ...]:
    if isinstance(value, str):
        value = parse_yaml(value if value.lstrip().startswith("[") else f"[{value}]")
    if isinstance(value, os.PathLike):
        value = [value]
    if not isinstance(value, list | tuple) or not all(isinstance(name, str | os.PathLike) and name for name in value):
        raise BadValue("a list of module names or files.")
    return tuple(os.path.abspath(name) if isinstance(name, os.PathLike) else name for name in value)


def _is_template(text: str) -> bool:
    return "{{" in text or "{%" in text


def _chat_template(value: Any) -> str:
    """The template itself, also where a file is given."""
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str):
        raise BadValue("a Jinja file, or the template itself.")
    if not _is_template(text):
        try:
            text = decode_text(Path(text).expanduser().read_bytes())
        except (OSError, ValueError, RuntimeError) as error:
            raise BadValue(f"a Jinja file that can be read ({first_line(error)}).") from None
    if not _is_template(text):
        raise BadValue("a file that holds a Jinja template.")
    return text


def _layers(value: Any) -> dict[str, str]:
    swaps = _section("layers", value)
    if not all(isinstance(name, str) and name for name in swaps.values()):
        raise BadValue("a mapping from a layer's name to the registered name of its replacement.")
    return swaps


def _speculation(value: Any) -> dict[str, Any]:
    """Empty without speculation. The registry knows the methods, once the plugins have loaded."""
    given = _section("speculation", value)
    if not given or str(given.get("method", "")).strip().lower() == "none":
        return {}
    if not isinstance(given.get("method"), str):
        raise BadValue("a method's name, or a mapping that has one, as {method: ngram, tokens: 4}.")
    checks = {"method": str.strip, "tokens": lambda count: whole(1, MOST_DRAFTS)(_from_text(count)), "model": _model}
    for key, item in given.items():
        try:
            given[key] = checks[key](item)
        except BadValue as wanted:
            raise ConfigError(f"speculation.{key} is {brief(item)}, but must be {wanted}") from None
    return given


def _adapters(value: Any) -> dict[str, str]:
    """Names stay as they are written."""
    given = parse_yaml(value) if isinstance(value, str) else value
    wanted = "a mapping from names to adapters' folders or hub ids, written {name: folder}."
    if not isinstance(given, Mapping) or not all(isinstance(name, str) and name.strip() for name in given):
        raise BadValue(wanted)
    try:
        return {name: _model(source) for name, source in given.items()}
    except BadValue:
        raise BadValue(wanted) from None


def sampling_from(given: Mapping[str, Any]) -> SamplingParams:
    """From a file or from flags, where a number or a truth value may come as text. Raises `RequestError`."""
    texts = ("adapter", "stop", "bad_words", "ignore_generation_keys", *ANSWER_FORMS)
    return SamplingParams(**{name: value if name in texts else _all_from_text(value) for name, value in given.items()})


def _all_from_text(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _from_text(item) for key, item in value.items()}
    return [_all_from_text(item) for item in value] if isinstance(value, list) else _from_text(value)


def _sampling(value: Any) -> SamplingParams:
    try:
        params = sampling_from(_section("sampling", value))
    except RequestError as error:
        raise ConfigError(f"sampling: {error}") from None
    if params.n not in (None, 1):
        raise ConfigError("sampling: n cannot have a default. Give it in each request, or each line of --input.")
    return params


@dataclass(frozen=True)
class Settings:
    """The one home of each setting's default, check and help text. None stands for `auto`."""

    model: str = option(_model, MISSING, "A model folder or a hub id.")
    revision: str = option(_revision, MAIN_BRANCH, "A hub model's branch, tag or commit.")
    config_overrides: Mapping[str, Any] = option(
        _config_overrides, dict, "Merged over the checkpoint's config.json, as {max_position_embeddings: 131072}."
    )
    runner: str = option(
        one_of("auto", "generate", "pooling"), "auto", "generate, pooling, or auto: whatever the checkpoint can do."
    )
    implementation: str = option(
        one_of("auto", "native", "transformers"), "auto", "native, transformers, or auto: native where there is one."
    )
    device: str = option(_device, "auto", "cpu, cuda, cuda:N, or auto: a GPU where there is one.")
    dtype: str = option(_dtype, "auto", "bfloat16, float16, float32, or auto: the checkpoint's.")
    weights: str = option(
        one_of("checkpoint", "random"), "checkpoint", "checkpoint, or random to time a model without its weights."
    )
    max_model_len: int | None = option(
        _count_or_auto, None, "The most tokens in a request, prompt and output together; auto is the checkpoint's."
    )
    max_num_seqs: int = option(_count, 256, "The most requests that run at once.")
    max_num_batched_tokens: int = option(_count, 8192, "The most tokens in a step; longer prompts go in chunks.")
    kv_cache_tokens: int | None = option(
        _count_or_auto, None, "The KV cache's size in tokens; auto takes what the limits can use and memory allows."
    )
    gpu_memory_utilization: float = option(_share, 0.92, "The share of the GPU's memory that the runner may fill.")
    max_pixels: int | None = option(
        _count_or_auto, None, "A larger image is scaled down to this many pixels; auto is the checkpoint's."
    )
    prefix_caching: bool = option(_switch, True, "Reuse the KV cache of prompts that start alike.")
    batch_invariant: bool = option(_switch, False, "Give a request the same logprobs, bit for bit, in any batch.")
    truncate: bool = option(_switch, False, "Cut a text that is too long to pool. A request's own `truncate` wins.")
    chat_template: str | None = option(_chat_template, None, "A Jinja file to use in place of the checkpoint's.")
    allow_special_tokens: bool = option(
        _switch, False, "Read special tokens in users' and tools' messages as tokens, not as text."
    )
    warmup: bool = option(_switch, True, "Make the dummy runs at start, so that no request pays for them.")
    tensor_parallel: int = option(_count, 1, "GPUs, or processes on CPUs, to split the model over.")
    expert_parallel: bool = option(_switch, False, "Give each of them whole experts, not a slice of every expert.")
    rank_timeout: int = option(_count, 120, "Seconds after which one of them that does not answer counts as hung.")
    quantization: Mapping[str, str] = option(
        _quantization, dict, "int8, int4, fp8, mxfp4 or nvfp4 for all weights, or by part, as {text_experts: int4}."
    )
    plugins: tuple[str, ...] = option(_plugins, (), "Modules or files to import, which register models and layers.")
    layers: Mapping[str, str] = option(_layers, dict, "Registered layers to swap, as {rms_norm: my_norm}.")
    adapters: Mapping[str, str] = option(_adapters, dict, "LoRA adapters that requests can name, as {sql: folder}.")
    sampling: SamplingParams = option(_sampling, SamplingParams, "Defaults for requests, as {temperature: 0.8}.")
    speculation: Mapping[str, Any] = option(
        _speculation, dict, "auto, or how to draft tokens for a step to verify, as {method: ngram, tokens: 4}."
    )

    def __post_init__(self) -> None:
        check_fields(self, ConfigError)

    def in_folder(self, folder: str | os.PathLike[str], *, overridden: bool = False) -> "Settings":
        """For a copy of the model. Its config.json is `overridden` if it was written from the model's merged one."""
        overrides = {} if overridden else self.config_overrides
        return replace(self, model=os.fspath(folder), revision=MAIN_BRANCH, config_overrides=overrides)

    @property
    def fp8_cache(self) -> bool:
        return self.quantization.get("kv_cache") == "fp8"


def load_settings(source: str | os.PathLike[str] | None, overrides: Mapping[str, Any]) -> Settings:
    """Settings from a YAML file, a model folder or a hub id, with `overrides` on top.

    An override is a Python value or a flag's string; None means "not given". Nested mappings merge key by key,
    and `sampling.top_k` names one nested key.
    """
    values = _read_source(source) if source is not None else {}
    for key, value in _normalized(overrides).items():
        if key == "quantization" and ALL_WEIGHTS in value:  # It overrides the parts that the file names, too.
            values[key] = {part: name for part, name in values.get(key, {}).items() if part not in WEIGHT_PARTS}
        if key == "config_overrides" and key in values:
            value = _merged(
                *(Settings("unused", config_overrides=each).config_overrides for each in (values[key], value))
            )
        values[key] = {**values.get(key, {}), **value} if key in _NESTED else value
    if "model" not in values:
        raise ConfigError("No model is given. Set `model` to a model folder or a hub id.")
    return Settings(**values)


def _merged(under: Any, over: Any) -> Any:
    if not isinstance(under, Mapping) or not isinstance(over, Mapping):
        return over
    return {**under, **{key: _merged(under.get(key), value) for key, value in over.items()}}


def _read_source(source: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        name = _model(source)
    except BadValue:
        raise ConfigError(f"{brief(source)} is not a YAML file, a model folder or a hub id.") from None
    if os.path.isdir(name) or not (os.path.exists(name) or name.lower().endswith((".yaml", ".yml"))):
        return {"model": name}
    path = Path(name)
    given = read_settings_file(path)
    try:
        values = _normalized(given)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    folder = path.absolute().parent
    for section in (values, values.get("speculation", {})):
        if isinstance(model := section.get("model"), str) and model.strip():
            section["model"] = _folder_beside(folder, model)
    with suppress(BadValue):  # `Settings` reports it.
        adapters = _adapters(values.get("adapters", {}))
        values["adapters"] = {name: _folder_beside(folder, source) for name, source in adapters.items()}
    template = values.get("chat_template")
    if isinstance(template, str) and not _is_template(template) and os.path.isfile(folder / template):
        values["chat_template"] = folder / template
    with suppress(BadValue):  # `Settings` reports it.
        values["plugins"] = [beside(folder, plugin) for plugin in _plugins(values.get("plugins", ()))]
    return values


def _folder_beside(folder: Path, name: str) -> str:
    """A folder that a YAML file names is looked for beside that file first."""
    nearby = folder / os.path.expanduser(name)
    if os.path.isdir(nearby) or (name.startswith(".") and not os.path.isdir(name)):
        return os.path.realpath(nearby)
    return name


def _normalized(given: Mapping[str, Any]) -> dict[str, Any]:
    """The given settings under their fields' names, each nested one as a dict."""
    known = [spec.name for spec in fields(Settings)]
    values: dict[str, Any] = {}
    for key, value in _named(given, None, "").items():
        name, dot, inner = key.partition(".")
        _require_known(name if name in _NESTED else key, known, "")
        if name in _NESTED:
            section = _section(name, {inner: value} if dot else value)
            if twice := section.keys() & values.setdefault(name, {}).keys():
                raise ConfigError(f"'{name}.{min(twice)}' is given twice. Remove one of them.")
            values[name].update(section)
        elif value is not None:
            values[name] = value
    return values


def _section(name: str, value: Any) -> dict[str, Any]:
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
    return {key: item for key, item in _named(value or {}, _NESTED[name], f"{name}.").items() if item is not None}


def _named(given: Mapping[Any, Any], known: Collection[str] | None, prefix: str) -> dict[str, Any]:
    """The mapping with each key in its one spelling. Registered layers' names keep their letter case."""
    named = {}
    for key, value in given.items():
        name = str(key).strip().replace("-", "_")
        if not (prefix + name).startswith("layers."):
            name = name.lower()
        if known is not None:
            _require_known(name, known, prefix)
        if name in named:
            raise ConfigError(f"{brief(prefix + name)} is given twice. Remove one of them.")
        named[name] = value
    return named


def _require_known(name: str, known: Collection[str], prefix: str) -> None:
    if name not in known:
        hint = "It belongs under `sampling`." if not prefix and name in _SAMPLING_KEYS else suggest(name, known)
        raise ConfigError(f"Unknown setting {brief(prefix + name)}. {hint}")
