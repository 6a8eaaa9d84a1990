"""What a PEFT adapter's config says: which modules it changes, and how strongly."""

import math
import re
from collections.abc import Mapping
from typing import Any

from model_executor.core.errors import CheckpointError
from model_executor.core.values import brief

_APPLIED = (
    "peft_type r lora_alpha use_rslora rank_pattern alpha_pattern target_modules target_parameters exclude_modules "
    "layers_to_transform layers_pattern init_lora_weights bias"
)
# These name the adapter, steer only its training, or leave all their effect in its tensors.
_WITHOUT_EFFECT = (
    "auto_mapping base_model_name_or_path revision task_type inference_mode peft_version lora_dropout fan_in_fan_out "
    "megatron_config megatron_core qalora_group_size runtime_config eva_config ensure_weight_tying"
)
_KNOWN = frozenset(f"{_APPLIED} {_WITHOUT_EFFECT}".split())
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")  # Others change the base weights.
MERGE = "Merge the adapter with PEFT's merge_and_unload(), and load the result as a model."


class PeftOptions:
    """Any option that is set and not known here is refused, so a new variant of LoRA cannot pass for the plain one."""

    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self._name = name
        self._config = config
        if str(config.get("peft_type")).upper() != "LORA":
            self._refuse("peft_type")
        for key, value in config.items():
            if value and key not in _KNOWN:
                self._refuse(key)
        if config.get("bias") not in (None, "none"):
            self._refuse("bias")
        if config.get("init_lora_weights") not in _PLAIN_STARTS:
            self._refuse("init_lora_weights")
        self._check_types()

    def rank(self, module: str) -> int:
        return self._by_pattern("rank_pattern", module, self._config.get("r", 8))

    def scale(self, module: str) -> float:
        alpha, rank = self._by_pattern("alpha_pattern", module, self._config.get("lora_alpha", 8)), self.rank(module)
        return alpha / (math.sqrt(rank) if self._config.get("use_rslora") else rank)

    def targets_parameter(self, parameter: str) -> bool:
        return _named(self._config.get("target_parameters") or (), parameter)

    def targets_module(self, module: str) -> bool:
        targets, excluded = self._config.get("target_modules"), self._config.get("exclude_modules")
        if excluded and _named(excluded, module):
            return False
        if targets is None or targets == "all-linear":  # PEFT chooses by the model, and the tensors show its choice.
            return True
        if self._config.get("ensure_weight_tying") and module.rpartition(".")[2] in ("lm_head", "embed_tokens"):
            return True
        if isinstance(targets, str) or module in targets:
            return _named(targets, module)
        return _named(targets, module) and self._in_layers(module)

    def swaps_factors(self, stored_transposed: bool) -> bool:
        """Whether, for a stack of experts, lora_A meets the outputs and lora_B the inputs.

        Before 0.19, PEFT took every stack for [experts, inputs, outputs]. 0.19.0 got each kind the wrong way round.
        """
        found = re.match(r"(\d+)\.(\d+)\.(\d+)", str(self._config.get("peft_version")))
        version = tuple(map(int, found.groups())) if found else ()
        return version == (0, 19, 0) or (version < (0, 19, 0) and not stored_transposed)

    def _in_layers(self, module: str) -> bool:
        layers = _as_list(self._config.get("layers_to_transform"))
        if not layers:
            return True
        patterns = _as_list(self._config.get("layers_pattern") or "[^.]*")
        found = (re.match(rf"(?:^|.*?\.){pattern}\.(?P<index>\d+)\.", module) for pattern in patterns)
        return next((int(each["index"]) in layers for each in found if each), False)

    def _by_pattern(self, key: str, module: str, default: Any) -> Any:
        patterns = self._config.get(key) or {}
        return next(
            (value for pattern, value in patterns.items() if re.match(rf"(.*\.)?({pattern})$", module)), default
        )

    def _check_types(self) -> None:
        config = self._config
        for key, by_pattern, valid in (("r", "rank_pattern", _is_rank), ("lora_alpha", "alpha_pattern", _is_number)):
            self._require(key, valid(config.get(key, 8)))
            patterns = config.get(by_pattern) or {}
            self._require(by_pattern, isinstance(patterns, dict) and all(map(valid, patterns.values())))
            self._require(by_pattern, all(map(_is_pattern, patterns)))
        for key in ("target_modules", "exclude_modules", "target_parameters", "layers_pattern"):
            given = config.get(key)
            is_regex = isinstance(given, str) or key == "layers_pattern"
            self._require(key, all(_is_pattern(each) if is_regex else type(each) is str for each in _as_list(given)))
        self._require("layers_to_transform", all(type(i) is int for i in _as_list(config.get("layers_to_transform"))))
        self._require("use_rslora", config.get("use_rslora") in (None, True, False))

    def _require(self, key: str, valid: bool) -> None:
        if not valid:
            raise CheckpointError(
                f"The adapter {self._name} has {key}: {brief(self._config[key])}, which is not valid."
            )

    def _refuse(self, key: str) -> None:
        what = "DoRA" if key == "use_dora" else "that"
        value = brief(self._config.get(key))
        raise CheckpointError(f"The adapter {self._name} has {key}: {value}, and {what} is not implemented. {MERGE}")


def _named(names: Any, module: str) -> bool:
    """By one regular expression, or by a list of the ends of names."""
    if isinstance(names, str):
        return re.fullmatch(names, module) is not None
    return any(module == name or module.endswith(f".{name}") for name in names)


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]


def _is_rank(value: Any) -> bool:
    return type(value) is int and value > 0


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)


def _is_pattern(value: Any) -> bool:
    try:
        re.compile(f"({value})")
    except re.error:
        return False
    return isinstance(value, str)
