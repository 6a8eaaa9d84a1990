"""What all of compressed-tensors' layouts share: `config_groups`, with their targets, and the ignore list."""

import re
from collections.abc import Mapping
from typing import Any

from model_executor.core.errors import CheckpointError
from model_executor.loaders.quantized_formats.base import (
    CALIBRATION,
    OTHERWISE,
    Format,
    compiled,
    matches_module,
    names_under,
)

NAME = "compressed-tensors"
_LAYOUT = ("format", "type", "num_bits", "symmetric", "strategy", "group_size", "block_structure")


class CompressedFormat(Format):
    name = NAME
    extras: tuple[str, ...] = (*CALIBRATION, "input_global_scale", "weight_shape")

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.groups = groups = _groups_with_weights(options)
        super().__init__({**options, **layout_of(options)})
        self._require_no_other_compression()
        ignored = names_under(options, "ignore")
        self.left_out = [name for name in ignored if not name.startswith("re:")]
        self._ignored = [compiled(name.removeprefix("re:")) for name in ignored if name.startswith("re:")]
        self._targets = [compiled(_target_pattern(name)) for group in groups for name in names_under(group, "targets")]

    def _require_no_other_compression(self) -> None:
        sparsity = self.options.get("sparsity_config")
        if isinstance(sparsity, Mapping) and sparsity.get("format", "dense") == "dense":
            sparsity = None  # Its zeros are stored like any other value.
        given = {**self.options, "sparsity_config": sparsity}
        for key in ("sparsity_config", "moe_sparsity_config", "transform_config"):
            if given.get(key):
                raise CheckpointError(
                    f"config.json has {self.name} with a {key}, which is not implemented. {OTHERWISE}"
                )

    def leaves_out(self, slot: str) -> bool:
        ignored = super().leaves_out(slot) or matches_module(self._ignored, slot)
        return ignored or not matches_module(self._targets, slot)

    def weight_of(self, key: str) -> str | None:
        module, _, kind = key.rpartition(".")
        return f"{module}.weight" if kind in ("weight_packed", "weight_scale") else None


def layout_of(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of the weights, and their `format`, in which all groups must agree."""
    groups, usual_format = _groups_with_weights(options), options.get("format")
    first, *others = ({**group["weights"], "format": group.get("format") or usual_format} for group in groups)
    for key in _LAYOUT:
        if any(other.get(key) != first.get(key) for other in others):
            raise CheckpointError(
                f"config.json has compressed-tensors whose config_groups differ in {key}: not implemented. {OTHERWISE}"
            )
    return first


def _groups_with_weights(options: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    given = options.get("config_groups")
    groups = list(given.values()) if isinstance(given, Mapping) else []
    described = all(isinstance(group, Mapping) and isinstance(group.get("weights"), Mapping | None) for group in groups)
    if not described or not any(group.get("weights") for group in groups):
        raise CheckpointError(
            f"config.json has compressed-tensors, but its config_groups describe no weights. {OTHERWISE}"
        )
    return [group for group in groups if group.get("weights")]


def _target_pattern(name: str) -> str:
    """A target is a pattern, a module's name, or a class such as Linear, which stands for every matrix here."""
    if name.startswith("re:"):
        return name.removeprefix("re:")
    return f"{re.escape(name)}$" if "." in name or name.islower() else ""
