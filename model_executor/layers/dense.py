"""Linear layers, MLPs and norms."""

from collections.abc import Mapping

import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.linear import linear
from model_executor.kernels.norm import rms_norm
from model_executor.layers.activations import ACTIVATIONS, known_activation
from model_executor.layers.base import Layer, parameter
from model_executor.layers.packed_weight import PackedWeight, operand
from model_executor.registry import register_layer
from model_executor.types.batch import Batch


@register_layer("linear")
class Linear(Layer):
    """`outputs` is a size, or the sizes of several checkpoint layers to run as one, by their names.

    If `gated`, the two halves of the output become silu(first) * second.
    """

    def __init__(self, inputs: int, outputs: int | Mapping[str, int], bias: bool = False, gated: bool = False) -> None:
        super().__init__()
        self.parts = None if isinstance(outputs, int) else dict(outputs)
        size = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight: Tensor | PackedWeight = parameter(size, inputs)
        self.bias = parameter(size) if bias else None
        self.gated = gated

    def forward(self, x: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]."""
        return linear(x, operand(self.weight), self.bias, self.gated)


@register_layer("gated_mlp")
class GatedMLP(Layer):
    def __init__(self, hidden_size: int, width: int, bias: bool = False, activation: str | None = "silu") -> None:
        super().__init__()
        self.activation = known_activation(activation)
        halves = {"gate_proj": width, "up_proj": width}
        self.gate_up_proj = Linear(hidden_size, halves, bias, gated=activation == "silu")
        self.down_proj = Linear(width, hidden_size, bias)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """down(activation(gate x) * up x). It takes the batch only to stand where an MoE layer can."""
        x = self.gate_up_proj(x)
        if self.activation != "silu":  # The product has only SiLU fused in.
            gate, up = x.chunk(2, dim=-1)
            x = ACTIVATIONS[self.activation](gate) * up
        return self.down_proj(x)


@register_layer("mlp")
class MLP(Layer):
    def __init__(self, hidden_size: int, width: int, bias: bool = False, activation: str | None = "gelu") -> None:
        super().__init__()
        self.activation = known_activation(activation)
        self.up_proj = Linear(hidden_size, width, bias)
        self.down_proj = Linear(width, hidden_size, bias)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """down(activation(up x))."""
        return self.down_proj(ACTIVATIONS[self.activation](self.up_proj(x)))


@register_layer("rms_norm")
class RMSNorm(Layer):
    def __init__(self, size: int, eps: float, residual_scale: float = 1.0) -> None:
        super().__init__()
        self.weight = parameter(size, fill=1.0)
        self.eps, self.residual_scale = eps, residual_scale

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Normalise x. Given `residual`, add x (times residual_scale) to it in place, and normalise that instead."""
        return rms_norm(x, self.weight, self.eps, residual, self.residual_scale)


@register_layer("layer_norm")
class LayerNorm(Layer):
    def __init__(self, size: int, eps: float, residual_scale: float = 1.0, *, bias: bool = True) -> None:
        super().__init__()
        self.weight = parameter(size, fill=1.0)
        self.bias = parameter(size) if bias else None
        self.eps, self.residual_scale = eps, residual_scale

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """Called as `RMSNorm` is."""
        if residual is not None:
            x = residual.add_(x, alpha=self.residual_scale)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)
