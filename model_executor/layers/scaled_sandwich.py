"""A sandwich layer whose whole output is scaled, and which may have experts beside its dense MLP."""

from functools import cached_property

from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_layer
from model_executor.kernels.norm import rms_norm
from model_executor.kernels.rope import Rotation
from model_executor.kernels.sandwich import ExpertInputs, ExpertOutput, after_mlps, before_mlps
from model_executor.layers.base import Layer, parameter
from model_executor.layers.norms import RMSNorm


@register_layer("scaled_sandwich_layer")
class ScaledSandwichLayer(Layer):
    """Called as `DecoderLayer` is. The parts have Gemma 4's names, and `layer_scalar` also scales the residual stream.

    `moe` and `mlp` each have a norm before and after, and their sum is normalised again. The router reads the stream,
    normalised by the weight `router_scale` / sqrt(hidden).
    """

    def __init__(self, config: ModelConfig, attention: nn.Module, mlp: nn.Module, moe: nn.Module | None = None) -> None:
        super().__init__()
        size, self.eps = config.hidden_size, config.norm_eps
        self.input_layernorm = RMSNorm(size, self.eps)
        self.self_attn = attention
        self.post_attention_layernorm = RMSNorm(size, self.eps)
        self.pre_feedforward_layernorm = RMSNorm(size, self.eps)
        self.mlp = mlp
        self.moe = moe
        if moe is not None:
            self.router_scale = parameter(size, fill=1.0)
            self.pre_feedforward_layernorm_2 = RMSNorm(size, self.eps)
            self.post_feedforward_layernorm_1 = RMSNorm(size, self.eps)
            self.post_feedforward_layernorm_2 = RMSNorm(size, self.eps)
        self.post_feedforward_layernorm = RMSNorm(size, self.eps)
        self.layer_scalar = parameter(1, fill=1.0)

    def forward(self, x: Tensor, residual: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        x = self.self_attn(self.input_layernorm(x, residual), rotation, batch)
        return self._fused_mlps(x, residual, batch) if self._fusable else self._mlps(x, residual, batch)

    @cached_property
    def _fusable(self) -> bool:
        """A norm that has been swapped for another must run."""
        return all(type(child) is RMSNorm for name, child in self.named_children() if "layernorm" in name)

    def _mlps(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        x = self.mlp(self.pre_feedforward_layernorm(self.post_attention_layernorm(x), residual), batch)
        if self.moe is not None:
            routed = rms_norm(residual, self.router_scale, self.eps) * x.shape[1] ** -0.5
            sparse = self.moe(self.pre_feedforward_layernorm_2(residual), batch, router_input=routed)
            x = self.post_feedforward_layernorm_1(x) + self.post_feedforward_layernorm_2(sparse)
        residual *= self.layer_scalar
        return self.post_feedforward_layernorm(x) * self.layer_scalar

    def _fused_mlps(self, x: Tensor, residual: Tensor, batch: Batch) -> Tensor:
        further = experts = None
        if self.moe is not None:
            further = ExpertInputs(self.pre_feedforward_layernorm_2.weight, self.router_scale)
        weights = self.post_attention_layernorm.weight, self.pre_feedforward_layernorm.weight
        inputs = before_mlps(x, residual, *weights, further, self.eps)
        x = self.mlp(inputs[0], batch)
        if self.moe is not None:
            weights = self.post_feedforward_layernorm_1.weight, self.post_feedforward_layernorm_2.weight
            experts = ExpertOutput(self.moe(inputs[1], batch, router_input=inputs[2]), *weights)
        return after_mlps(x, residual, self.post_feedforward_layernorm.weight, self.layer_scalar, experts, self.eps)
