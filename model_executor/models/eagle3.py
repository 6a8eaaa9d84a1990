"""An EAGLE-3 head: one decoder layer that drafts tokens from the residual stream of the model it was trained for."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.errors import CheckpointError
from model_executor.core.values import brief
from model_executor.layers import Attention, GatedMLP, Linear, RMSNorm, RotaryEmbedding, WeightMap
from model_executor.models.config import size
from model_executor.models.llama import Llama
from model_executor.models.qwen3 import Qwen3

_LAYER_FAMILIES = {"llama": Llama, "qwen3": Qwen3}
_TYPES: dict[str, type] = {
    **dict.fromkeys(("transformer_layer_config", "eagle_config"), dict),
    **dict.fromkeys(("use_aux_hidden_state", "norm_before_residual", "norm_output", "norm_before_fc", "fc_norm"), bool),
    "eagle_aux_hidden_state_layer_ids": list,
    "target_hidden_size": int,
}


def is_eagle3(raw: Mapping[str, Any]) -> bool:
    names = raw.get("architectures"), raw.get("speculators_model_type")
    return "draft_vocab_size" in raw or "eagle3" in str(names).lower()


def _require_types(raw: Mapping[str, Any]) -> None:
    for key, kind in _TYPES.items():
        if raw.get(key) is not None and not isinstance(raw[key], kind):
            raise CheckpointError(f"config.json: {key} is {brief(raw[key])}, but must be of the type {kind.__name__}.")


class Eagle3Head(nn.Module):
    """Its logits are of a smaller vocabulary, whose token i is the model's i + d2t[i]."""

    weight_map = WeightMap({r"^model\.": "", r"^(midlayer|layers\.0)\.": ""}, ignore=r"^(d2t|t2d)$|inv_freq$")

    def __init__(self, raw: Mapping[str, Any], target_layers: int) -> None:
        super().__init__()
        _require_types(raw)
        layer = raw.get("transformer_layer_config") or raw
        family = layer.get("model_type", "llama")
        if family not in _LAYER_FAMILIES or layer.get("num_hidden_layers", 1) != 1:
            raise CheckpointError("An EAGLE-3 head must have one layer, of the model_type llama or qwen3.")
        self.config = config = _LAYER_FAMILIES[family].read_config({"num_hidden_layers": 1, **layer})
        config.require("hidden_act", "silu")
        options = {**(raw.get("eagle_config") or {}), **{key: value for key, value in raw.items() if value is not None}}
        _require_types(options)
        if not options.get("use_aux_hidden_state", True):
            raise CheckpointError("An EAGLE-3 head without use_aux_hidden_state is not implemented.")
        #: It reads the stream that enters these layers of the model.
        self.taps = options.get("eagle_aux_hidden_state_layer_ids") or [2, target_layers // 2, target_layers - 3]
        self.target_size = options.get("target_hidden_size") or config.hidden_size
        self.norm_before_residual = bool(options.get("norm_before_residual"))
        self.norm_output = bool(options.get("norm_output"))

        width, eps, bias = config.hidden_size, config.norm_eps, config.get("attention_bias", False)
        features = len(self.taps) * self.target_size
        self.input_norm = RMSNorm(features, eps) if options.get("norm_before_fc") else None
        self.fc_norm = nn.ModuleList(RMSNorm(self.target_size, eps) for _ in self.taps if options.get("fc_norm"))
        self.fc = Linear(features, width)
        self.input_layernorm, self.hidden_norm = RMSNorm(width, eps), RMSNorm(width, eps)
        self.rotary_emb = RotaryEmbedding(config, config.rotary_dim)
        self.self_attn = Attention(config, 0, o_bias=bias, qk_norm=family == "qwen3", window=config.windows[0])
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        self.self_attn.qkv_proj = Linear(2 * width, {"q_proj": queries, "k_proj": keys, "v_proj": keys}, bias)
        self.post_attention_layernorm = RMSNorm(width, eps)
        self.mlp = GatedMLP(width, config["intermediate_size"], config.get("mlp_bias", False))
        self.norm = RMSNorm(width, eps)
        self.draft_vocab_size = (
            size(options, "draft_vocab_size") if "draft_vocab_size" in options else config.vocab_size
        )
        self.lm_head = Linear(width, self.draft_vocab_size)
        self.embed_tokens: nn.Embedding | None = None  # None takes the model's

    def combine(self, features: Tensor) -> Tensor:
        """The tapped streams [tokens, taps * their width] -> states [tokens, hidden]."""
        if self.input_norm is not None:
            features = self.input_norm(features)
        if self.fc_norm:
            parts = zip(self.fc_norm, features.chunk(len(self.taps), dim=1), strict=True)
            features = torch.cat([norm(part.contiguous()) for norm, part in parts], dim=1)
        return self.fc(features)

    def forward(self, embeds: Tensor, states: Tensor, batch: Batch) -> Tensor:
        """The states at the next tokens, whose embeddings are given."""
        normed = self.hidden_norm(states)
        x = torch.cat([self.input_layernorm(embeds), normed], dim=1)
        x = self.self_attn(x, self.rotary_emb(batch.positions), batch)
        residual = (normed if self.norm_before_residual else states).clone()
        x = self.mlp(self.post_attention_layernorm(x, residual), batch)
        return self.norm(x, residual) if self.norm_output else x + residual

    def logits(self, states: Tensor) -> Tensor:
        return self.lm_head(states if self.norm_output else self.norm(states))
