"""config.json, in any spelling that transformers has used, to a `ModelConfig`."""

from collections.abc import Mapping
from typing import Any

from model_executor.core.errors import CheckpointError
from model_executor.core.model_config import ModelConfig
from model_executor.core.values import BadValue, Check, brief, number, whole
from model_executor.models.claims import Claims, layer_differences, require_claimed
from model_executor.models.config_defaults import with_defaults

_EPSILONS = ("rms_norm_eps", "layer_norm_eps", "layer_norm_epsilon", "norm_epsilon", "norm_eps")


#: What the models compute with, and transformers does not check. Some families give a list: one for each bank or layer.
_NUMBERS: dict[str, Check] = {
    **dict.fromkeys(("intermediate_size", "moe_intermediate_size", "num_experts", "num_local_experts"), whole(0)),
    **dict.fromkeys(("moe_num_experts", "num_experts_per_tok", "moe_k", "type_vocab_size", "mrope_section"), whole(0)),
    **dict.fromkeys(("n_routed_experts", "n_shared_experts", "shared_expert_intermediate_size"), whole(0)),
    **dict.fromkeys(("clip_qkv", "routed_scaling_factor"), number(0)),
    **dict.fromkeys(("decoder_sparse_step", "moe_layer_interval"), whole(1)),
    **dict.fromkeys(("factor", "low_freq_factor", "high_freq_factor", "attention_factor"), number(0)),
    **dict.fromkeys(("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale"), number(0)),
    **dict.fromkeys(("mscale_all_dim", "short_factor", "long_factor", "partial_rotary_factor", *_EPSILONS), number(0)),
    **dict.fromkeys(("rope_theta", "attn_logit_softcapping", "final_logit_softcapping"), number(0, above=True)),
}
_TOWER_SIZES = (
    *("hidden_size", "intermediate_size", "num_heads", "num_attention_heads", "head_dim", "num_position_embeddings"),
    *("patch_size", "temporal_patch_size", "spatial_merge_size", "pooling_kernel_size", "position_embedding_size"),
)
_TYPES: dict[str, tuple[Any, str]] = {
    **dict.fromkeys(("dtype", "torch_dtype"), (str | Mapping, "a name")),
    "model_type": (str, "a name"),
    **dict.fromkeys(("layer_types", "mrope_section", "short_factor", "long_factor"), (list | tuple, "a list")),
    **dict.fromkeys(("text_config", "rope_parameters", "rope_scaling"), (Mapping, "an object")),
}


def size(fields: Mapping[str, Any], key: str, default: int | None = None) -> int:
    value = default if fields.get(key) is None else fields[key]
    if type(value) is not int or value < 1:
        raise CheckpointError(f"config.json must give {key} as a whole number above 0, but it is {brief(value)}.")
    return value


def text_fields(raw: Mapping[str, Any]) -> Mapping[str, Any]:
    return raw.get("text_config") or raw


def read_model_config(given: Mapping[str, Any], claims: Claims = None) -> ModelConfig:
    check_fields(given)
    _check_tower(given.get("vision_config"))
    require_claimed(layer_differences(text_fields(given)), claims)
    return config_of(with_defaults(given))


def config_of(raw: Mapping[str, Any]) -> ModelConfig:
    """`raw` is in transformers' current spelling, and has its defaults."""
    text = text_fields(raw)
    hidden, heads = size(text, "hidden_size"), size(text, "num_attention_heads")
    rope = {
        "rope_theta": text.get("rope_theta", 10000.0),
        **(text.get("rope_parameters") or text.get("rope_scaling") or {}),
    }
    rope.setdefault("rope_type", rope.get("type", "default"))
    if original := text.get("original_max_position_embeddings"):  # In transformers, the outer one wins.
        rope["original_max_position_embeddings"] = original
    max_positions = size(text, "max_position_embeddings")
    if rope["rope_type"] == "dynamic":  # transformers reads no other length for it.
        rope["original_max_position_embeddings"] = max_positions
    elif rope["rope_type"] == "longrope":
        rope.setdefault("original_max_position_embeddings", max_positions)
    if rope["rope_type"] in ("yarn", "dynamic") and rope.get("factor"):  # Users add these without raising the limit.
        original = rope.setdefault("original_max_position_embeddings", max_positions)
        max_positions = max(max_positions, int(original * rope["factor"]))
    config = ModelConfig(
        raw=raw,
        vocab_size=size(text, "vocab_size"),
        hidden_size=hidden,
        num_layers=size(text, "num_hidden_layers"),
        num_heads=heads,
        num_kv_heads=size(text, "num_key_value_heads", heads),
        head_dim=size(text, "head_dim", hidden // heads),
        max_positions=max_positions,
        norm_eps=next((text[key] for key in _EPSILONS if text.get(key) is not None), 1e-6),
        tied_head=bool(raw.get("tie_word_embeddings") or text.get("tie_word_embeddings")),
        rope=rope,
    )
    if heads % config.num_kv_heads:
        raise CheckpointError(f"config.json: num_key_value_heads ({config.num_kv_heads}) must divide {heads} heads.")
    return config


def check_fields(fields: Mapping[str, Any]) -> None:
    for key, value in fields.items():
        try:
            if value is not None and key in _TYPES and not isinstance(value, _TYPES[key][0]):
                raise BadValue(f"{_TYPES[key][1]}.")
            if value is not None and key in _NUMBERS:
                for each in value if isinstance(value, list | tuple) and len(value) > 1 else [value]:
                    _NUMBERS[key](each)
        except BadValue as wanted:
            raise CheckpointError(f"config.json: {key} is {brief(value)}, but must be {wanted}") from None
        if isinstance(value, Mapping) and (key in _TYPES or "rope_theta" in value):  # RoPE may be by type of layer.
            check_fields(value)


def _check_tower(vision: Any) -> None:
    """A plugin's tower may give a size in another form, such as a list."""
    for key, value in vision.items() if isinstance(vision, Mapping) else ():
        if key in _TOWER_SIZES and isinstance(value, int) and value < 1:
            raise CheckpointError(f"config.json: the tower's {key} is {value}, but must be above 0.")
