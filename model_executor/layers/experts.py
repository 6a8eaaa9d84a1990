"""The weights of one bank of experts, and of its router."""

import torch
from torch import Tensor, nn

from model_executor.kernels.activation import Activation
from model_executor.kernels.bank import Bank
from model_executor.kernels.routing import Gate
from model_executor.layers.base import Float32Layer, Layer, parameter
from model_executor.weights.packed_weight import PackedView, PackedWeight, operand, view_of
from model_executor.weights.quantization import Packable
from model_executor.weights.sharding import Shard, resize
from model_executor.weights.slots import Cut, Joined, Slot, Slots, split_rows

BIAS = "moe_statics.e_score_correction_bias"
_NO_EXPERTS = Cut(0, 0, 0, 0)


class Router(Float32Layer):
    """In bfloat16 the correction bias keeps so few distinct values that most tokens would choose other experts."""

    def __init__(
        self,
        hidden_size: int,
        num_experts: int,
        correction_bias: bool,
        logit_bias: bool = False,
        expert_scale: bool = False,
        shared_gate: bool = False,
    ) -> None:
        super().__init__()
        self.weight = parameter(num_experts, hidden_size, dtype=torch.float32)
        self.bias = parameter(1, num_experts, dtype=torch.float32) if correction_bias else None
        self.logit_bias = parameter(num_experts, dtype=torch.float32) if logit_bias else None
        self.expert_scale = parameter(num_experts, fill=1.0, dtype=torch.float32) if expert_scale else None
        self.shared_gate = parameter(1, hidden_size, dtype=torch.float32) if shared_gate else None
        device = "cpu" if self.weight.is_meta else self.weight.device  # No checkpoint brings a buffer's values.
        self.tally = nn.Buffer(torch.zeros(num_experts, dtype=torch.int64, device=device), persistent=False)

    def tensors(self) -> Gate:
        return Gate(self.weight, self.bias, self.tally, self.logit_bias, self.expert_scale, self.shared_gate)

    def named_slots(self, weight: str, bias: str) -> Slots:
        optional = {
            bias: self.bias,
            "gate.bias": self.logit_bias,
            "gate.per_expert_scale": self.expert_scale,
            "shared_expert_gate.weight": self.shared_gate,
        }
        slots: Slots = {weight: Slot(self.weight.data, tuple(self.weight.shape), either_way=True)}
        return slots | {name: Slot.of(tensor.data) for name, tensor in optional.items() if tensor is not None}


class Experts(Layer):
    """Routed experts, then shared ones.

    A checkpoint's shared MLP is `shared` times as wide as an expert. Cut along its width it is that many experts
    whose outputs add up, so it is stored as such and needs no launches of its own.
    """

    width_cut: Cut | None = None  # A rank holds this slice of every expert,
    held: tuple[Cut, Cut] | None = None  # or these routed and these shared experts, whole.

    def __init__(
        self, hidden_size: int, width: int, routed: int, shared: int, activation: Activation, bias: bool = False
    ) -> None:
        super().__init__()
        self.routed = routed
        self.shared = shared
        self.gated = activation
        self.gate_up: Tensor | PackedWeight = parameter(routed + shared, 2 * width, hidden_size)
        self.down: Tensor | PackedWeight = parameter(routed + shared, hidden_size, width)
        self.gate_up_bias = parameter(routed, 2 * width) if bias else None
        self.down_bias = parameter(routed, hidden_size) if bias else None

    def tensors(self) -> Bank:
        gate_up, down = operand(self.gate_up), operand(self.down)
        return Bank(gate_up, down, self.shared, self.gated, self.gate_up_bias, self.down_bias)

    def keep_share(self, shard: Shard) -> list[int]:
        """With whole experts, it returns the numbers of this rank's."""
        if shard.whole_experts:
            return self._keep_experts(shard.of(self.routed), shard.of(self.shared))
        self._keep_width(shard.of(self.down.shape[2]))
        return []

    def _keep_width(self, cut: Cut) -> None:
        self.width_cut = cut
        resize(self, "gate_up", {1: 2 * cut.size})
        resize(self, "down", {2: cut.size})
        if self.gate_up_bias is not None:
            resize(self, "gate_up_bias", {1: 2 * cut.size})
        if cut.start:  # Rank 0 alone adds it.
            self.down_bias = None

    def _keep_experts(self, routed: Cut, shared: Cut) -> list[int]:
        self.held = routed, shared
        for name in ("gate_up", "down", "gate_up_bias", "down_bias"):
            if getattr(self, name) is not None:
                resize(self, name, {0: routed.size + shared.size})
        return [*range(routed.start, routed.end), *range(self.routed + shared.start, self.routed + shared.end)]

    def give_up_shared(self) -> "SharedBank":
        """They keep their numbers, and this rank's share of them."""
        own_routed, (count, hidden, width) = len(self._own_routed), self.down.shape
        with torch.device(self.down.device):
            bank = SharedBank(hidden, width, self.gated, count - own_routed).to(self.down.dtype)
        bank.shared, self.shared = self.shared, 0
        bank.width_cut = self.width_cut
        if self.held:
            bank.held, self.held = (_NO_EXPERTS, self.held[1]), (self.held[0], _NO_EXPERTS)
        for name in ("gate_up", "down"):
            resize(self, name, {0: own_routed})
        return bank

    @property
    def _whole_width(self) -> int:
        return self.width_cut.whole if self.width_cut else self.down.shape[2]

    @property
    def _own_routed(self) -> range:
        return range(self.held[0].start, self.held[0].end) if self.held else range(self.routed)

    def named_slots(self, first: int, stacked: str) -> Slots:
        """Experts one by one, numbered from `first`, or all in two tensors under the prefix `stacked`."""
        hidden, width = self.down.shape[1], self._whole_width
        names = [f"experts.{first + index}." for index in range(self.routed)]
        halves = [f"{name}{half}_proj." for name in names for half in ("gate", "up")]
        downs = [f"{name}down_proj." for name in names]

        def stack(prefixes: list[str], kind: str, *shape: int) -> Joined:
            return Joined(tuple(prefix + kind for prefix in prefixes), (self.routed, *shape))

        slots = self._routed_slots(names, "weight", view_of(self.gate_up), view_of(self.down))
        slots[f"{stacked}gate_up_proj"] = stack(halves, "weight", 2 * width, hidden)
        slots[f"{stacked}down_proj"] = stack(downs, "weight", hidden, width)
        if self.gate_up_bias is not None:
            down_bias = None if self.down_bias is None else self.down_bias.data
            slots |= self._routed_slots(names, "bias", self.gate_up_bias.data, down_bias)
            slots[f"{stacked}gate_up_proj_bias"] = stack(halves, "bias", 2 * width)
            slots[f"{stacked}down_proj_bias"] = stack(downs, "bias", hidden)
        return slots | self.shared_slots()

    def _routed_slots(
        self, names: list[str], kind: str, gate_up: Tensor | PackedView, down: Tensor | PackedView | None
    ) -> Slots:
        """Of the weights or the biases. What only other ranks hold is checked too, and none of its rows are taken."""
        _, hidden, own_width = self.down.shape
        own_routed = self._own_routed
        no_halves, no_down = Cut(0, 0, 0, self._whole_width), Cut(0, 0, 0, hidden)
        down_cut = self.width_cut.across(1) if self.width_cut and kind == "weight" else None
        slots: Slots = {}
        for index, name in enumerate(names):
            own = index - own_routed.start
            if index in own_routed:
                view, rows, cut = gate_up[own], own_width, self.width_cut
            else:
                view, rows, cut = gate_up[0, :0], 0, no_halves
            halves = (f"{name}gate_proj.{kind}", f"{name}up_proj.{kind}")
            both = f"{name}gate_up_proj.{kind}"
            slots |= split_rows(both, view, dict.fromkeys(halves, rows), dict.fromkeys(halves, cut))
            if down is None:
                slot = Slot.of(gate_up[0, :0], no_down)
            elif index in own_routed:
                slot = Slot.of(down[own], down_cut)
            else:
                slot = Slot.of(down[0, :0], no_down)
            slots[f"{name}down_proj.{kind}"] = slot
        return slots

    def shared_slots(self) -> Slots:
        """The shared experts, as the one MLP that a checkpoint stores."""
        if not self.shared:
            return {}
        _, hidden, own_width = self.down.shape
        wide = self.shared * self._whole_width
        rows = None
        if self.held:
            rows = self.held[1].scaled(self._whole_width)
        elif self.width_cut:
            rows = self.width_cut.across(0, self.shared)
        columns = rows.across(1, rows.blocks) if rows else None
        first = len(self._own_routed)
        gate_up, down = view_of(self.gate_up)[first:], view_of(self.down)[first:]
        gate, up = "shared_experts.gate_proj.weight", "shared_experts.up_proj.weight"
        return {
            gate: Slot(gate_up[:, :own_width], (wide, hidden), cut=rows),
            up: Slot(gate_up[:, own_width:], (wide, hidden), cut=rows),
            "shared_experts.gate_up_proj.weight": Joined((gate, up), (2 * wide, hidden)),
            "shared_experts.down_proj.weight": Slot(down.transpose(0, 1), (hidden, wide), cut=columns),
        }


class SharedBank(Experts):
    """A shared MLP that cannot be cut into experts, or has another format. The kernels take it as a second bank."""

    def __init__(self, hidden_size: int, width: int, activation: Activation, count: int = 1) -> None:
        super().__init__(hidden_size, width, 0, count, activation)

    def packable(self) -> Packable:
        return Packable("text_experts", self, ("gate_up", "down"))
