"""The weights of one bank of experts, and of its router."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from model_executor.kernels.experts import Bank
from model_executor.kernels.routing import Gate
from model_executor.layers.base import Float32Layer, Layer, parameter
from model_executor.layers.packed_weight import PackedWeight, operand, view_of
from model_executor.layers.slots import Joined, Slot, Slots, split_rows

BIAS = "moe_statics.e_score_correction_bias"


class Router(Float32Layer):
    """In bfloat16 the correction bias keeps so few distinct values that most tokens would choose other experts."""

    def __init__(self, hidden_size: int, num_experts: int, correction_bias: bool) -> None:
        super().__init__()
        self.weight = parameter(num_experts, hidden_size, dtype=torch.float32)
        self.bias = parameter(1, num_experts, dtype=torch.float32) if correction_bias else None
        device = "cpu" if self.weight.is_meta else self.weight.device  # No checkpoint brings a buffer's values.
        self.tally = nn.Buffer(torch.zeros(num_experts, dtype=torch.int64, device=device), persistent=False)

    def tensors(self) -> Gate:
        return Gate(self.weight, self.bias, self.tally)

    def named_slots(self, weight: str, bias: str) -> Slots:
        slots: Slots = {weight: Slot(self.weight.data, tuple(self.weight.shape), either_way=True)}
        return slots if self.bias is None else {**slots, bias: Slot.of(self.bias.data)}


class Experts(Layer):
    """Routed experts, then shared ones.

    A checkpoint's shared MLP is `shared` times as wide as an expert. Cut along its width it is that many experts
    whose outputs add up, so it is stored as such and needs no launches of its own.
    """

    def __init__(self, hidden_size: int, width: int, routed: int, shared: int) -> None:
        super().__init__()
        self.routed, self.shared = routed, shared
        self.gate_up: Tensor | PackedWeight = parameter(routed + shared, 2 * width, hidden_size)
        self.down: Tensor | PackedWeight = parameter(routed + shared, hidden_size, width)

    def tensors(self) -> Bank:
        return Bank(operand(self.gate_up), operand(self.down), self.shared)

    def named_slots(self, first: int, stacked: str) -> Slots:
        """Experts one by one, numbered from `first`, or all in two tensors under the prefix `stacked`."""
        gate_up, down, routed = view_of(self.gate_up), view_of(self.down), self.routed
        _, hidden, width = down.shape
        slots: Slots = {}
        names = [f"experts.{first + index}." for index in range(routed)]
        for index, name in enumerate(names):
            halves = {f"{name}gate_proj.weight": width, f"{name}up_proj.weight": width}
            slots |= split_rows(f"{name}gate_up_proj.weight", gate_up[index], halves)
            slots[f"{name}down_proj.weight"] = Slot.of(down[index])
        all_halves = tuple(f"{name}{half}_proj.weight" for name in names for half in ("gate", "up"))
        slots[f"{stacked}gate_up_proj"] = Joined(all_halves, (routed, 2 * width, hidden))
        slots[f"{stacked}down_proj"] = Joined(tuple(f"{n}down_proj.weight" for n in names), (routed, hidden, width))
        if self.shared:
            gate, up, wide = "shared_experts.gate_proj.weight", "shared_experts.up_proj.weight", self.shared * width
            slots[gate] = Slot(gate_up[routed:, :width], (wide, hidden))
            slots[up] = Slot(gate_up[routed:, width:], (wide, hidden))
            slots["shared_experts.gate_up_proj.weight"] = Joined((gate, up), (2 * wide, hidden))
            slots["shared_experts.down_proj.weight"] = Slot(down[routed:].transpose(0, 1), (hidden, wide))
        return slots
