"""DeepSeek-V3 and GLM-4.7-Flash: latent attention, beside the experts that GLM-4.5 has too."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from model_executor.core.errors import CheckpointError
from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_model
from model_executor.layers import DecoderLayer, LatentAttention
from model_executor.models.config import size, text_fields
from model_executor.models.glm4_moe import Glm4MoE


@register_model("DeepseekV3ForCausalLM")
class DeepseekV3(Glm4MoE):
    claims = ("routed_scaling_factor", "rope_interleave")

    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        config = super().read_config(raw)
        config.require("scoring_func", "sigmoid")
        config.require("topk_method", "noaux_tc")
        config.require("moe_layer_freq", 1)
        config.require("num_key_value_heads", config.num_heads)
        config.require("qk_rope_head_dim", config.rotary_dim)
        return replace(config, rope_interleaved=config.get("rope_interleave", False))

    def build_layer(self, config: ModelConfig, index: int) -> DecoderLayer:
        fields = text_fields(config.raw)
        key_dim = size(fields, "qk_nope_head_dim")
        attention = LatentAttention(
            config,
            index,
            rank=size(fields, "kv_lora_rank"),
            key_dim=key_dim,
            value_dim=size(fields, "v_head_dim"),
            query_rank=None if config.get("q_lora_rank") is None else size(fields, "q_lora_rank"),
            bias=config["attention_bias"],
            scale=_yarn_gain(config.rope) ** 2 / math.sqrt(key_dim + config.rotary_dim),
        )
        return DecoderLayer(config, attention, self.build_mlp(config, index))


@register_model("Glm4MoeLiteForCausalLM")
class Glm4MoELite(DeepseekV3):
    def is_dense(self, config: ModelConfig, index: int) -> bool:
        kinds = config["mlp_layer_types"]
        if len(kinds) < config.num_layers:
            raise CheckpointError(f"config.json: mlp_layer_types must name all {config.num_layers} layers.")
        return index < config.num_layers and kinds[index] != "sparse"


def _yarn_gain(rope: Mapping[str, Any]) -> float:
    """On the whole of each query and key, where other families scale only the columns that RoPE turns."""
    if rope["rope_type"] == "default" or not rope.get("mscale_all_dim"):
        return 1.0
    return 1 + 0.1 * rope["mscale_all_dim"] * math.log(max(rope.get("factor") or 1, 1))
