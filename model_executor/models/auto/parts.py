"""Our layers in the place of transformers' modules that compute the same. They take over the modules' weights."""

from collections.abc import Callable, Mapping
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama.modeling_llama import LlamaAttention, LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.mistral.modeling_mistral import MistralAttention
from transformers.models.qwen2.modeling_qwen2 import Qwen2Attention
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention, Qwen3RotaryEmbedding
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock, Qwen3MoeTopKRouter
from transformers.pytorch_utils import Conv1D

from model_executor.kernels.activation import Activation
from model_executor.kernels.linear import linear
from model_executor.kernels.rope import HeadNorms
from model_executor.layers import Linear, OffsetRMSNorm, RMSNorm, TextMoE
from model_executor.layers.experts import Experts
from model_executor.layers.routed_experts import RoutedExperts
from model_executor.models.auto.likeness import activation_of, runs_like
from model_executor.models.auto.passes import CURRENT, Step
from model_executor.weights.slots import Slot, Slots, prefixed

_PLAIN_ROPES = (LlamaRotaryEmbedding, Qwen3RotaryEmbedding)  # Some releases spell the same thing in two ways.


def fuse_experts(model: nn.Module, top_k: Mapping[str, int]) -> None:
    """`top_k` names the modules of experts. Those that the kernels do not implement stay as they are."""
    for name, count in top_k.items():
        module = model.get_submodule(name)
        experts = _experts(module)
        if experts is None:
            continue
        block_name = name.rpartition(".")[0]
        block: Any = model.get_submodule(block_name)
        if runs_like(block, Qwen3MoeSparseMoeBlock) and runs_like(block.gate, Qwen3MoeTopKRouter):
            model.set_submodule(block_name, _MoEBlock(block.gate, experts, _Layout.of(module)))
        else:
            model.set_submodule(name, _Experts(experts, count, _Layout.of(module)))


def fuse_dense_layers(model: nn.Module) -> None:
    _replace(model, _norm)
    _replace(model, _mlp)
    tables = list(filter(_is_rope, model.modules()))
    if tables and all(runs_like(module, *_PLAIN_ROPES) for module in tables):
        _replace(model, _attention)
    _replace(model, lambda module: _KernelLinear(module) if type(module) is nn.Linear else None)


def fix_rope(model: nn.Module) -> None:
    """These kinds look at the step's largest position, though within `positions_of` they never change."""
    for module in model.modules():
        if getattr(module, "rope_type", None) in ("dynamic", "longrope") and runs_like(module, *_PLAIN_ROPES):
            vars(module)["rope_type"] = "default"


def lay_out_by_rows(model: nn.Module) -> None:
    """GPT-2's matrices are [in, out]. In 16 bits a CPU is very slow with them, unless they lie as [out, in] do."""
    for module in model.modules():
        if isinstance(module, Conv1D):
            module.weight.data = module.weight.T.contiguous().T


def _is_rope(module: nn.Module) -> bool:
    return any("inv_freq" in name for name, _ in module.named_buffers(recurse=False))


def _replace(parent: nn.Module, replacement: Callable[[Any], nn.Module | None]) -> None:
    """One at a time, so that a module's weights are freed before the next one's are joined."""
    for name in [name for name, _ in parent.named_children()]:
        if (new := replacement(getattr(parent, name))) is not None:
            setattr(parent, name, new)
        else:
            _replace(getattr(parent, name), replacement)


def _frozen(values: Tensor) -> nn.Parameter:
    return nn.Parameter(values.contiguous(), requires_grad=False)


def _experts(module: Any) -> Experts | None:
    """By the attributes through which transformers' own grouped products read a module of experts."""
    if not getattr(module, "has_gate", False) or getattr(module, "has_post_expert_norm", False):
        return None
    apply_gate = module._apply_gate  # noqa: SLF001
    activation = activation_of(module, lambda gate, up: apply_gate(torch.cat([gate, up], dim=1)))
    if activation is None:
        return None

    def gate_first(outputs: Tensor) -> Tensor:
        return outputs if module.is_concatenated else torch.cat([outputs[:, 0::2], outputs[:, 1::2]], dim=1)

    gate_up, down = (each.mT if module.is_transposed else each for each in (module.gate_up_proj, module.down_proj))
    count, hidden_size, width = down.shape
    with torch.device("meta"):
        experts = Experts(hidden_size, width, count, 0, activation)
    experts.gate_up = _frozen(gate_first(gate_up))
    experts.down = _frozen(down)
    if module.has_bias:
        experts.gate_up_bias = _frozen(gate_first(module.gate_up_proj_bias))
        experts.down_bias = _frozen(module.down_proj_bias)
    return experts


class _Layout(NamedTuple):
    """How transformers' module held the experts' weights."""

    concatenated: bool
    transposed: bool

    @classmethod
    def of(cls, module: Any) -> "_Layout":
        return cls(module.is_concatenated, module.is_transposed)

    def slots(self, experts: Any) -> Slots:
        slots: Slots = {}
        for name, kind in product(("gate_up", "down"), ("", "_bias")):
            if (weight := getattr(experts, name + kind)) is None:
                continue
            axis = 2 if self.transposed and not kind else 1  # of the outputs
            view = weight.data.transpose(1, axis)
            shape = tuple(view.shape)
            if name == "gate_up" and not self.concatenated:
                view = view.unflatten(axis, (2, -1)).transpose(axis, axis + 1)
            slots[f"{name}_proj{kind}"] = Slot(view, shape)
        return slots


class _Experts(nn.Module):
    def __init__(self, experts: Experts, top_k: int, layout: _Layout) -> None:
        super().__init__()
        self.routed = RoutedExperts(experts, top_k)
        self._layout = layout

    def checkpoint_slots(self) -> Slots:
        return self._layout.slots(self.routed.experts)

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        rows = x.to(self.routed.experts.down.dtype)
        return self.routed(rows, chosen, weights, CURRENT.get().batch).to(x.dtype)


class _MoEBlock(nn.Module):
    def __init__(self, router: Any, experts: Experts, layout: _Layout) -> None:
        super().__init__()
        self._layout = layout
        count, hidden_size, width = experts.down.shape
        norm_min = 1e-12 if router.norm_topk_prob else None
        with torch.device("meta"):
            self.moe = TextMoE(hidden_size, width, count, router.top_k, correction_bias=False, norm_min=norm_min)
        self.moe.experts = experts
        self.moe.gate.weight = _frozen(router.weight.float())
        self.moe.to(router.weight.device)

    def checkpoint_slots(self) -> Slots:
        experts = prefixed("experts.", self._layout.slots(self.moe.experts))
        return experts | {"gate.weight": Slot.of(self.moe.gate.weight.data)}

    def forward(self, x: Tensor) -> Tensor:
        return self.moe(x.flatten(0, -2).contiguous(), CURRENT.get().batch).view(x.shape)


def _norm(module: Any) -> nn.Module | None:
    norm: RMSNorm | OffsetRMSNorm
    if runs_like(module, LlamaRMSNorm):
        norm = RMSNorm(0, module.variance_epsilon)
    elif runs_like(module, GemmaRMSNorm):
        norm = OffsetRMSNorm(0, module.eps)
    else:
        return None
    norm.weight = module.weight
    return norm if module.weight.dim() == 1 else None


def _joined(module: Any, names: list[str], gated: Activation | None = None) -> Linear | None:
    """The module's linear layers of these names, which have one input, as one."""
    layers = [getattr(module, name) for name in names]
    if any(type(layer) is not nn.Linear for layer in layers):
        return None
    with torch.device("meta"):
        joined = Linear(1, 1, gated=gated or False)
    joined.parts = {name: layer.out_features for name, layer in zip(names, layers, strict=True)}
    joined.weight = _frozen(torch.cat([layer.weight for layer in layers]))
    if any(layer.bias is not None for layer in layers):
        biases = [layer.weight.new_zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
        joined.bias = _frozen(torch.cat(biases))
    return joined


def _mlp(module: Any) -> nn.Module | None:
    if not runs_like(module, LlamaMLP):
        return None
    activation = activation_of(module, lambda gate, up: module.act_fn(gate) * up)
    gate_up = activation and _joined(module, ["gate_proj", "up_proj"], activation)
    return _GatedMLP(gate_up, module.down_proj) if gate_up else None


class _GatedMLP(nn.Module):
    def __init__(self, gate_up_proj: Linear, down_proj: nn.Module) -> None:
        super().__init__()
        self.gate_up_proj = gate_up_proj
        self.down_proj = down_proj

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.gate_up_proj(x.flatten(0, -2).contiguous()).view(*x.shape[:-1], -1))

    def working_width(self) -> int:
        return 3 * self.gate_up_proj.weight.shape[0] // 2


def _attention(module: Any) -> nn.Module | None:
    if runs_like(module, Qwen3Attention):
        norms = module.q_norm, module.k_norm
        if not all(type(norm) is RMSNorm for norm in norms) or module.q_norm.eps != module.k_norm.eps:
            return None
    elif runs_like(module, LlamaAttention, MistralAttention, Qwen2Attention):
        norms = None, None
    else:
        return None
    qkv = _joined(module, ["q_proj", "k_proj", "v_proj"])
    return qkv and _Attention(qkv, module.o_proj, *norms)


class _Attention(nn.Module):
    """Norms, RoPE and the write to the cache take one launch. It runs only in a `Step`."""

    def __init__(self, qkv_proj: Linear, o_proj: nn.Module, q_norm: RMSNorm | None, k_norm: RMSNorm | None) -> None:
        super().__init__()
        self.qkv_proj = qkv_proj
        self.o_proj = o_proj
        self.q_norm = q_norm
        self.k_norm = k_norm

    def forward(
        self, hidden_states: Tensor, position_embeddings: tuple[Tensor, Tensor], *_: Any, **__: Any
    ) -> tuple[Tensor, None]:
        step = CURRENT.get()
        assert isinstance(step, Step)
        attention, norms = next(step.attentions), None
        if self.q_norm is not None and self.k_norm is not None:
            norms = HeadNorms(self.q_norm.weight, self.k_norm.weight, self.q_norm.eps)
        qkv = self.qkv_proj(hidden_states[:, 0].contiguous()).view(len(hidden_states), -1, attention.head_dim)
        out = attention.attend(qkv, step.rotation(*position_embeddings), step.batch, norms, None)
        return self.o_proj(out[:, None]), None


class _KernelLinear(nn.Linear):
    """The same parameters, so that a tied head stays tied."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__(1, 1, device="meta")
        self.in_features, self.out_features = layer.in_features, layer.out_features
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        if not x.numel():  # an expert without tokens
            return super().forward(x)
        rows = x.reshape(-1, self.in_features).contiguous()
        return linear(rows, self.weight, self.bias).view(*x.shape[:-1], self.out_features)
