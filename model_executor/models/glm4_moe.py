"""GLM-4.5: RoPE on half of each head, sigmoid routing with a correction bias, and a shared expert."""

from collections.abc import Collection
from typing import ClassVar

from torch import nn

from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_model
from model_executor.layers import Attention, DecoderLayer, GatedMLP, RotaryEmbedding, TextMoE, WeightMap
from model_executor.models.base import CausalLM
from model_executor.models.claims import Claims
from model_executor.models.mtp import MTPHead


@register_model("Glm4MoeForCausalLM")
class Glm4MoE(CausalLM):
    claims: ClassVar[Claims] = ("routed_scaling_factor",)

    def build_positions(self, config: ModelConfig) -> RotaryEmbedding:
        return RotaryEmbedding(config, config.rotary_dim)

    def build_layer(self, config: ModelConfig, index: int) -> DecoderLayer:
        attention = Attention(config, index, qkv_bias=config["attention_bias"], qk_norm=config["use_qk_norm"])
        return DecoderLayer(config, attention, self.build_mlp(config, index))

    def is_dense(self, config: ModelConfig, index: int) -> bool:
        return index < config["first_k_dense_replace"]

    def build_mlp(self, config: ModelConfig, index: int) -> nn.Module:
        if self.is_dense(config, index):
            return GatedMLP(config.hidden_size, config["intermediate_size"])
        return TextMoE(
            config.hidden_size,
            config["moe_intermediate_size"],
            config["n_routed_experts"],
            config["num_experts_per_tok"],
            num_shared_experts=config["n_shared_experts"],
            norm_min=1e-20 if config["norm_topk_prob"] else None,
            sigmoid=True,
            groups=config["n_group"],
            top_groups=config["topk_group"],
            scale=config["routed_scaling_factor"],
        )

    def build_mtp_head(self) -> MTPHead:
        config, index = self.config, self.config.num_layers
        names = {
            rf"^layers\.{index}\.(enorm|hnorm|eh_proj)\.": r"\1.",
            rf"^layers\.{index}\.shared_head\.norm\.": "norm.",
            rf"^layers\.{index}\.(?!embed_tokens|shared_head)": "layers.0.",  # Those two repeat the model's.
        }
        declared = bool(config.get("num_nextn_predict_layers") or config.get("num_mtp_layers"))
        return MTPHead(config, self.build_layer(config, index), self.build_positions(config), names, declared)

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        # The multi-token prediction head is stored as the layer after the last. It only drafts tokens.
        return super().weight_map(keys) | WeightMap(ignore=rf"^layers\.{self.config.num_layers}\.")
