"""Qwen3-Next: three gated delta nets to each layer of gated attention, and norms that multiply by 1 + weight."""

from collections.abc import Collection
from typing import ClassVar

from torch import nn

from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_model
from model_executor.layers import (
    DecoderLayer,
    GatedAttention,
    GatedDeltaNet,
    GatedMLP,
    OffsetRMSNorm,
    RotaryEmbedding,
    WeightMap,
)
from model_executor.models.base import CausalLM
from model_executor.models.mtp import MTPHead
from model_executor.models.qwen2 import has_experts, moe_with_shared_gate

_DELTA_NET_SIZES = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
_MTP_NAMES = {
    r"^mtp\.pre_fc_norm_embedding\.": "enorm.",
    r"^mtp\.pre_fc_norm_hidden\.": "hnorm.",
    r"^mtp\.fc\.": "eh_proj.",
    r"^mtp\.(layers\.0|norm)\.": r"\1.",
}


@register_model("Qwen3NextForCausalLM")
class Qwen3Next(CausalLM):
    claims = ("layer_types.linear_attention",)
    grouped: ClassVar[bool] = True  # whether the checkpoint stores a delta net's projections by key head

    def build_layer(self, config: ModelConfig, index: int) -> DecoderLayer:
        return DecoderLayer(config, self.build_mixer(config, index), self.build_mlp(config, index), norm=OffsetRMSNorm)

    def build_mixer(self, config: ModelConfig, index: int) -> nn.Module:
        config.require("attn_output_gate", True)
        config.require("output_gate_type", "swish", "silu")
        if config.layer_types[index] != "linear_attention":
            return GatedAttention(config, index, bias=config["attention_bias"])
        sizes = (config[f"linear_{name}"] for name in _DELTA_NET_SIZES)
        taps = config["linear_conv_kernel_dim"]
        return GatedDeltaNet(config.hidden_size, *sizes, taps=taps, eps=config.norm_eps, grouped=self.grouped)

    def build_mlp(self, config: ModelConfig, index: int) -> nn.Module:
        if not has_experts(config, index):
            return GatedMLP(config.hidden_size, config["intermediate_size"])
        return moe_with_shared_gate(config, renormalize=config["norm_topk_prob"])

    def build_positions(self, config: ModelConfig) -> RotaryEmbedding:
        return RotaryEmbedding(config, config.rotary_dim)

    def build_norm(self, config: ModelConfig) -> nn.Module:
        return OffsetRMSNorm(config.hidden_size, config.norm_eps)

    def build_mtp_head(self) -> MTPHead:
        config = self.config
        attention = GatedAttention(config, 0, bias=config["attention_bias"])
        layer = DecoderLayer(config, attention, self.build_mlp(config, 0), norm=OffsetRMSNorm)
        declared = bool(config.get("mtp_num_hidden_layers", self.grouped))  # Qwen3-Next has one, and no such field.
        return MTPHead(config, layer, self.build_positions(config), _MTP_NAMES, declared, OffsetRMSNorm)

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        names = {r"\.linear_attn\.": ".self_attn.", r"\.shared_expert\.": ".shared_experts."}
        return super().weight_map(keys) | WeightMap(names, ignore=r"^mtp\.")
