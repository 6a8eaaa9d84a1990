"""config.json, in any spelling that transformers has used, to a `ModelConfig`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from model_executor.models.config_defaults import with_defaults
from model_executor.types.errors import CheckpointError
from model_executor.types.model_config import ModelConfig

_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps")


def read_model_config(given: Mapping[str, Any]) -> ModelConfig:
    _require_equal_layers(given.get("text_config") or given)
    raw = with_defaults(given)
    text = raw.get("text_config") or raw

    def size(key: str, default: int | None = None) -> int:
        value = default if text.get(key) is None else text[key]
        if type(value) is not int or value < 1:
            raise CheckpointError(f"config.json must give {key} as a whole number above 0, but it is {value!r}.")
        return value

    hidden, heads = size("hidden_size"), size("num_attention_heads")
    rope = {
        "rope_theta": text.get("rope_theta", 10000.0),
        **(text.get("rope_parameters") or text.get("rope_scaling") or {}),
    }
    rope.setdefault("rope_type", rope.get("type", "default"))
    if original := text.get("original_max_position_embeddings"):  # In transformers, the outer one wins.
        rope["original_max_position_embeddings"] = original
    max_positions = size("max_position_embeddings")
    if rope["rope_type"] == "yarn" and rope.get("factor"):  # Users add YaRN to a config without raising its limit.
        original = rope.setdefault("original_max_position_embeddings", max_positions)
        max_positions = max(max_positions, int(original * rope["factor"]))
    config = ModelConfig(
        raw=raw,
        vocab_size=size("vocab_size"),
        hidden_size=hidden,
        num_layers=size("num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=size("num_key_value_heads", heads),
        head_dim=size("head_dim", hidden // heads),
        max_positions=max_positions,
        norm_eps=next((text[key] for key in _EPSILONS if text.get(key) is not None), 1e-6),
        tied_head=bool(raw.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
        rope=rope,
    )
    if heads % config.num_kv_heads:
        raise CheckpointError(f"config.json: num_key_value_heads ({config.num_kv_heads}) must divide {heads} heads.")
    return config


def _require_equal_layers(text: Any) -> None:
    if not isinstance(text, Mapping):
        raise CheckpointError("config.json: text_config must be an object.")
    if text.get("per_layer_config"):
        raise CheckpointError("config.json has a per_layer_config, which is not implemented.")
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(text.get(key), Mapping) and any(isinstance(value, Mapping) for value in text[key].values()):
            raise CheckpointError(f"config.json gives {key} for each type of layer, which is not implemented.")
