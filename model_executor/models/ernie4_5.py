"""ERNIE 4.5, dense and MoE: RoPE on adjacent pairs, a correction bias in the router, and shared experts."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_model
from model_executor.layers import Attention, DecoderLayer, GatedMLP, TextMoE, WeightMap
from model_executor.models.base import CausalLM
from model_executor.models.mtp import MTPHead
from model_executor.weights.weight_map import PADDLE

_MTP_NAMES = {
    r"^mtp_emb_norm\.0\.": "enorm.",
    r"^mtp_hidden_norm\.0\.": "hnorm.",
    r"^mtp_linear_proj\.0\.": "eh_proj.",
    r"^mtp_block\.0\.": "layers.0.",
    r"^norm\.": "norm.",  # the model's own
}


def is_paddle(keys: Collection[str]) -> bool:
    """Baidu's PyTorch and Paddle folders have the same config, so only the tensor names tell them apart."""
    return any(key.startswith("ernie.") for key in keys)


@register_model("Ernie4_5ForCausalLM", "Ernie4_5_ForCausalLM")
class Ernie(CausalLM):
    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        config = super().read_config(raw)
        config.require("use_rmsnorm", True)
        config.require("compression_ratio", 1)
        return replace(config, rope_interleaved=True)

    def build_layer(self, config: ModelConfig, index: int) -> DecoderLayer:
        bias = config.get("use_bias", False)
        attention = Attention(config, index, qkv_bias=bias, o_bias=bias)
        return DecoderLayer(config, attention, self.build_mlp(config, index))

    def build_mlp(self, config: ModelConfig, index: int) -> nn.Module:
        return GatedMLP(config.hidden_size, config["intermediate_size"], config.get("use_bias", False))

    def build_mtp_head(self) -> MTPHead:
        config = self.config
        layer = self.build_layer(config, 0)
        layer.mlp = Ernie.build_mlp(self, config, 0)  # dense, also in an MoE
        declared = bool(config.get("num_nextn_predict_layers"))
        return MTPHead(config, layer, self.build_positions(config), _MTP_NAMES, declared)

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        # The multi-token prediction head only drafts tokens for speculative decoding.
        names = super().weight_map(keys) | WeightMap(
            {r"^ernie\.": ""}, ignore=(r"^mtp_(emb_norm|hidden_norm|linear_proj|block)\.",)
        )
        return names | PADDLE if is_paddle(keys) else names


@register_model("Ernie4_5_MoeForCausalLM")
class ErnieMoE(Ernie):
    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        # Baidu leaves the field out of models that have no shared experts, where transformers would assume two.
        config = super().read_config({"moe_num_shared_experts": 0, **raw})
        config.require("use_bias", False)
        config.require("moe_gate_act", "softmax")
        return config

    def build_mlp(self, config: ModelConfig, index: int) -> nn.Module:
        last = config["moe_layer_end_index"]
        in_range = config["moe_layer_start_index"] <= index and (last == -1 or index <= last)
        if not in_range or (index + 1) % config["moe_layer_interval"]:
            return super().build_mlp(config, index)
        return TextMoE(
            config.hidden_size,
            config["moe_intermediate_size"],
            config["moe_num_experts"],
            config["moe_k"],
            num_shared_experts=config["moe_num_shared_experts"],
            correction_bias=config.get("moe_use_aux_free", True),
            norm_min=config["moe_norm_min"],
        )

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        # One text-only checkpoint holds a stray image router.
        return super().weight_map(keys) | WeightMap({r"gate\.moe_statics": "moe_statics"}, ignore=(r"gate\.weight_1$",))
