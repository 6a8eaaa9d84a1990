"""A runner's settings. The fields of `Settings` are the YAML's keys, `Runner`'s keywords and the command's flags."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, replace
from pathlib import Path
from typing import Any

from model_executor.config import checks
from model_executor.config.plugin_names import beside
from model_executor.config.settings_file import read_settings_file
from model_executor.config.spelling import ALL_WEIGHTS, NESTED, WEIGHT_PARTS, named, require_known, section_of
from model_executor.core.errors import ConfigError
from model_executor.core.params import SamplingParams
from model_executor.core.values import BadValue, brief, check_fields, one_of, option

MAIN_BRANCH = "main"


@dataclass(frozen=True)
class Settings:
    """The one home of each setting's default, check and help text. None stands for `auto`."""

    model: str = option(checks.folder_or_id, MISSING, "A model folder or a hub id.")
    revision: str = option(checks.revision, MAIN_BRANCH, "A hub model's branch, tag or commit.")
    config_overrides: Mapping[str, Any] = option(
        checks.config_overrides, dict, "Merged over the checkpoint's config.json, as {max_position_embeddings: 131072}."
    )
    runner: str = option(
        one_of("auto", "generate", "pooling"), "auto", "generate, pooling, or auto: whatever the checkpoint can do."
    )
    implementation: str = option(
        one_of("auto", "native", "transformers"), "auto", "native, transformers, or auto: native where there is one."
    )
    device: str = option(checks.device, "auto", "cpu, cuda, cuda:N, or auto: a GPU where there is one.")
    dtype: str = option(checks.dtype, "auto", "bfloat16, float16, float32, or auto: the checkpoint's.")
    weights: str = option(
        one_of("checkpoint", "random"), "checkpoint", "checkpoint, or random to time a model without its weights."
    )
    max_model_len: int | None = option(
        checks.model_length,
        None,
        "The most tokens in a request, prompt and output together; auto is the checkpoint's.",
    )
    max_num_seqs: int = option(checks.count, 256, "The most requests that run at once.")
    max_num_batched_tokens: int = option(checks.count, 8192, "The most tokens in a step; longer prompts go in chunks.")
    kv_cache_tokens: int | None = option(
        checks.count_or_auto,
        None,
        "The KV cache's size in tokens; auto takes what the limits can use and memory allows.",
    )
    gpu_memory_utilization: float = option(
        checks.share, 0.92, "The share of the GPU's memory that the runner may fill."
    )
    max_pixels: int | None = option(
        checks.count_or_auto, None, "A larger image is scaled down to this many pixels; auto is the checkpoint's."
    )
    prefix_caching: bool = option(checks.switch, True, "Reuse the KV cache of prompts that start alike.")
    batch_invariant: bool = option(checks.switch, False, "Give a request the same logprobs, bit for bit, in any batch.")
    truncate: bool = option(
        checks.switch, False, "Cut a text that is too long to pool. A request's own `truncate` wins."
    )
    chat_template: str | None = option(checks.chat_template, None, "A Jinja file to use in place of the checkpoint's.")
    allow_special_tokens: bool = option(
        checks.switch, False, "Read special tokens in users' and tools' messages as tokens, not as text."
    )
    warmup: bool = option(checks.switch, True, "Make the dummy runs at start, so that no request pays for them.")
    tensor_parallel: int = option(checks.count, 1, "GPUs, or processes on CPUs, to split the model over.")
    expert_parallel: bool = option(
        checks.switch, False, "Give each of them whole experts, not a slice of every expert."
    )
    rank_timeout: int = option(
        checks.count, 120, "Seconds after which one of them that does not answer counts as hung."
    )
    quantization: Mapping[str, str] = option(
        checks.quantization,
        dict,
        "int8, int4, fp8, mxfp4 or nvfp4 for all weights, or by part, as {text_experts: int4}.",
    )
    plugins: tuple[str, ...] = option(
        checks.plugins, (), "Modules or files to import, which register models, layers and other parts."
    )
    layers: Mapping[str, str] = option(checks.layers, dict, "Registered layers to swap, as {rms_norm: my_norm}.")
    adapters: Mapping[str, str] = option(
        checks.adapters, dict, "LoRA adapters that requests can name, as {sql: folder}."
    )
    sampling: SamplingParams = option(checks.sampling, SamplingParams, "Defaults for requests, as {temperature: 0.8}.")
    speculation: Mapping[str, Any] = option(
        checks.speculation, dict, "auto, or how to draft tokens for a step to verify, as {method: ngram, tokens: 4}."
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
        values[key] = {**values.get(key, {}), **value} if key in NESTED else value
    if "model" not in values:
        raise ConfigError("No model is given. Set `model` to a model folder or a hub id.")
    return Settings(**values)


def _merged(under: Any, over: Any) -> Any:
    if not isinstance(under, Mapping) or not isinstance(over, Mapping):
        return over
    return {**under, **{key: _merged(under.get(key), value) for key, value in over.items()}}


def _read_source(source: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        name = checks.folder_or_id(source)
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
        adapters = checks.adapters(values.get("adapters", {}))
        values["adapters"] = {name: _folder_beside(folder, source) for name, source in adapters.items()}
    template = values.get("chat_template")
    if isinstance(template, str) and not checks.is_template(template) and os.path.isfile(folder / template):
        values["chat_template"] = folder / template
    with suppress(BadValue):  # `Settings` reports it.
        values["plugins"] = [beside(folder, plugin) for plugin in checks.plugins(values.get("plugins", ()))]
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
    for key, value in named(given, None, "").items():
        name, dot, inner = key.partition(".")
        require_known(name if name in NESTED else key, known, "")
        if name in NESTED:
            section = section_of(name, {inner: value} if dot else value)
            if twice := section.keys() & values.setdefault(name, {}).keys():
                raise ConfigError(f"'{name}.{min(twice)}' is given twice. Remove one of them.")
            values[name].update(section)
        elif value is not None:
            values[name] = value
    return values
