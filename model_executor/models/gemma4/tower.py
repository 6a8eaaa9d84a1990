"""Gemma 4's vision tower: layers like the text model's, with 2-D RoPE, and then the mean of each block of patches."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange, reduce
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from model_executor.core.errors import CheckpointError
from model_executor.kernels.rope import HeadNorms, rotate
from model_executor.layers import RMSNorm, Rotation, VisionLinear, grid_rotation, parameter, upload
from model_executor.layers.activations import ACTIVATIONS, known_activation
from model_executor.layers.base import SDPA_BACKENDS


def _swap_quarters(heads: Tensor) -> Tensor:
    """Gemma pairs columns within each half of a head, and `rotate` across the halves. A second swap undoes this."""
    return rearrange(heads, "... (a b pair) -> ... (b a pair)", a=2, b=2)


class TowerAttention(nn.Module):
    def __init__(self, vision: Mapping[str, Any]) -> None:
        super().__init__()
        self.heads, self.head_dim, self.eps = vision["num_attention_heads"], vision["head_dim"], vision["rms_norm_eps"]
        width, inner = vision["hidden_size"], self.heads * self.head_dim
        self.qkv_proj = VisionLinear(width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), inner))
        self.o_proj = VisionLinear(inner, width)
        self.q_norm = nn.RMSNorm(self.head_dim)  # `rotate` applies both.
        self.k_norm = nn.RMSNorm(self.head_dim)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        qkv = _swap_quarters(self.qkv_proj(x).view(len(x), -1, self.head_dim))
        norms = HeadNorms(_swap_quarters(self.q_norm.weight), _swap_quarters(self.k_norm.weight), self.eps, values=True)
        rotate(qkv, self.heads, rotation, norms)
        q, k, v = qkv.transpose(0, 1)[None].chunk(3, dim=1)
        out = F.scaled_dot_product_attention(q, k, v, scale=1.0)
        return self.o_proj(_swap_quarters(out[0].transpose(0, 1)).flatten(1))


class TowerMLP(nn.Module):
    def __init__(self, vision: Mapping[str, Any]) -> None:
        super().__init__()
        width, inner = vision["hidden_size"], vision["intermediate_size"]
        self.activation = known_activation(vision["hidden_activation"])
        self.gate_proj = VisionLinear(width, inner)
        self.up_proj = VisionLinear(width, inner)
        self.down_proj = VisionLinear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class TowerLayer(nn.Module):
    def __init__(self, vision: Mapping[str, Any]) -> None:
        super().__init__()
        sizes = vision["hidden_size"], vision["rms_norm_eps"]
        self.input_layernorm = RMSNorm(*sizes)
        self.self_attn = TowerAttention(vision)
        self.post_attention_layernorm = RMSNorm(*sizes)
        self.pre_feedforward_layernorm = RMSNorm(*sizes)
        self.mlp = TowerMLP(vision)
        self.post_feedforward_layernorm = RMSNorm(*sizes)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Overwrites x [patches, width]."""
        x += self.post_attention_layernorm(self.self_attn(self.input_layernorm(x), rotation))
        x += self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(x)))
        return x


class Tower(nn.Module):
    def __init__(self, vision: Mapping[str, Any], hidden_size: int) -> None:
        """`hidden_size` is the text model's."""
        super().__init__()
        _require_implemented(vision)
        width, standardizes = vision["hidden_size"], vision["standardize"]
        self.head_dim, self.eps = vision["head_dim"], vision["rms_norm_eps"]
        self.pool, self.theta = vision["pooling_kernel_size"], vision["rope_parameters"]["rope_theta"]
        self.input_proj = VisionLinear(3 * vision["patch_size"] ** 2, width)
        self.position_embedding_table = parameter(2, vision["position_embedding_size"], width)
        self.layers = nn.ModuleList(TowerLayer(vision) for _ in range(vision["num_hidden_layers"]))
        self.std_bias = parameter(width) if standardizes else None
        self.std_scale = parameter(width, fill=1.0) if standardizes else None
        self.embedding_projection = VisionLinear(width, hidden_size)

    def forward(self, patches: Tensor, rows: int, columns: int) -> Tensor:
        """A picture's patches on the host, row by row and from 0 to 1 -> its tokens' embeddings."""
        by_column, by_row = table = self.position_embedding_table
        pixels = upload(patches, table.device, torch.float32)
        x = self.input_proj((2 * pixels - 1).to(table.dtype))
        x += (by_row[:rows, None] + by_column[:columns]).flatten(0, 1)
        cos, sin, _ = grid_rotation((1, rows, columns), 1, self.head_dim, self.theta, x.device)
        rotation = Rotation(cos.roll(self.head_dim // 4, 1), sin.roll(self.head_dim // 4, 1))  # The column is first.
        with sdpa_kernel(SDPA_BACKENDS):
            for layer in self.layers:
                x = layer(x, rotation)
        return self.embedding_projection(self._pooled(x.float(), rows).to(x.dtype))

    def _pooled(self, x: Tensor, rows: int) -> Tensor:
        """In float32, since the values pass float16's range and `std_bias` takes most of them away."""
        sizes = {"h": rows // self.pool, "y": self.pool, "x": self.pool}
        x = reduce(x, "(h y w x) c -> (h w) c", "mean", **sizes) * x.shape[1] ** 0.5
        if self.std_bias is not None and self.std_scale is not None:
            x = (x - self.std_bias) * self.std_scale
        return F.rms_norm(x, x.shape[1:], eps=self.eps)


def _require_implemented(vision: Mapping[str, Any]) -> None:
    if vision["use_clipped_linears"]:
        raise CheckpointError(
            "config.json sets the tower's use_clipped_linears, as Gemma 4 E2B and E4B do. That is not implemented."
        )
    if vision["num_key_value_heads"] != vision["num_attention_heads"] or vision["head_dim"] % 4:
        raise CheckpointError(
            "config.json: the tower's num_key_value_heads must be its num_attention_heads, and 4 must divide its "
            "head_dim."
        )
