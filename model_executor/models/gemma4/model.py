"""Gemma 4 26B and 31B: full layers have wider heads, values are normalised, and experts run beside the dense MLP."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from model_executor.core.errors import CheckpointError
from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_model
from model_executor.layers import Attention, GatedMLP, ScaledSandwichLayer, TextMoE, WeightMap
from model_executor.models.base import CausalLM
from model_executor.models.claims import Claims
from model_executor.models.gemma4.processor import Gemma4Processor
from model_executor.models.gemma4.tower import Tower


@register_model("Gemma4ForCausalLM")
class Gemma4Text(CausalLM):
    claims: ClassVar[Claims] = (
        "final_logit_softcapping",
        "num_kv_shared_layers",  # to refuse it by the design's name
        "per_layer_config.head_dim",
        "per_layer_config.num_key_value_heads",
        "rope_parameters.*",
        "use_bidirectional_attention",
    )

    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        config = super().read_config(raw)
        for key in ("hidden_size_per_layer_input", "num_kv_shared_layers"):
            if config.get(key):
                raise CheckpointError(
                    f"config.json sets {key} to {config[key]}, as Gemma 4 E2B and E4B do. That design is not "
                    "implemented; Gemma 4 26B and 31B are."
                )
        config.require("use_bidirectional_attention", "vision")
        return replace(config, token_scale=config.hidden_size**0.5, attention_scale=1.0)

    def build_layer(self, config: ModelConfig, index: int) -> ScaledSandwichLayer:
        hidden, bias = config.hidden_size, config["attention_bias"]
        slides = config.layer_types[index] == "sliding_attention"
        attention = Attention(
            config,
            index,
            qkv_bias=bias,
            o_bias=bias,
            qk_norm=True,
            v_norm=True,
            window=config.windows[index],
            keys_as_values=config["attention_k_eq_v"] and not slides,
            two_way_images=slides,
        )
        mlp, moe = GatedMLP(hidden, config["intermediate_size"], activation=config.activation), None
        if config["enable_moe_block"]:
            sizes = config["moe_intermediate_size"], config["num_experts"], config["top_k_experts"]
            moe = TextMoE(hidden, *sizes, correction_bias=False, activation=config.activation, expert_scale=True)
        return ScaledSandwichLayer(config, attention, mlp, moe)

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        names = {
            r"^language_model\.": "",
            r"router\.proj": "moe.gate",
            r"router\.per_expert_scale": "moe.gate.per_expert_scale",
            r"router\.scale": "router_scale",
            r"(?<=\d)\.experts\.": ".moe.experts.",
        }
        unused_tower = () if self.processor else r"^(vision_tower|embed_vision)\."
        return super().weight_map(keys) | WeightMap(names, ignore=unused_tower)


@register_model("Gemma4ForConditionalGeneration")
class Gemma4(Gemma4Text):
    processor = Gemma4Processor

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.vision_tower = Tower(config.raw["vision_config"], config.hidden_size)

    @property
    def token_type_count(self) -> int:
        """An image's tokens have type 1, by which attention finds them."""
        return 2

    @classmethod
    def read_config(cls, raw: Mapping[str, Any]) -> ModelConfig:
        config = super().read_config(raw)
        if config.raw.get("audio_config"):
            raise CheckpointError("config.json has an audio_config, but Gemma 4's audio tower is not implemented.")
        if not config.raw.get("vision_config"):
            raise CheckpointError(
                "config.json has no 'vision_config'. For a Gemma 4 without a tower, set "
                "config_overrides: {architectures: [Gemma4ForCausalLM]}."
            )
        return config

    def weight_map(self, keys: Collection[str]) -> WeightMap:
        names = {r"^embed_vision\.": "vision_tower.", r"\.(encoder|patch_embedder|linear)\.": "."}
        return super().weight_map(keys) | WeightMap(names)

    def encode_media(self, **media: Tensor) -> Tensor:
        return self.vision_tower(media["pixel_values"], *media["grid"].tolist())
