"""Mixture-of-experts layers with a bank for text, a bank for images, or both."""

from __future__ import annotations

from collections.abc import MutableMapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.errors import ConfigError, RequestError
from model_executor.core.registry import register_layer
from model_executor.kernels.activation import Activation
from model_executor.kernels.experts import fused_experts
from model_executor.kernels.routing import Rule, route
from model_executor.layers.activations import for_kernels, function_name
from model_executor.layers.base import Layer
from model_executor.layers.experts import BIAS, Experts, Router, SharedBank
from model_executor.layers.moe_adapters import adapted_routes, mix_adapted, slots_of_experts
from model_executor.layers.moe_call import IMAGE, TEXT, VIDEO, Mixture, call, held_experts
from model_executor.layers.moe_loading import take_weights
from model_executor.layers.moe_operator import call_as_operator
from model_executor.weights.packed_weight import count_weights
from model_executor.weights.quantization import Packable
from model_executor.weights.sharding import Shard
from model_executor.weights.slots import Joined, Slots
from model_executor.weights.weight_map import WeightMap


class _MoE(Layer):
    token_types: ClassVar[tuple[int, ...]]  # those that the layer has a bank for
    has_experts = True
    spread = False  # whether other ranks hold some of the experts
    held: Tensor  # If so, this rank's, numbered through the banks.

    def banks(self) -> Sequence[_Bank]:
        raise NotImplementedError

    def forward(
        self, x: Tensor, token_type_ids: Tensor | Batch | None = None, router_input: Tensor | None = None
    ) -> Tensor:
        """Send each row of x [..., hidden] to the experts of its own type, all in one pass.

        `token_type_ids` [...] are bool or integer. The runner passes its batch instead, which it checked on admission.
        Given `router_input`, which is like x, the router reads that and the experts x.
        """
        if isinstance(token_type_ids, Batch):
            return self._mix(x, token_type_ids, x if router_input is None else router_input)
        ids = self._require_tensors(x, token_type_ids, router_input)
        if torch.compiler.is_dynamo_compiling():
            return call_as_operator(self._mixture(), x, ids, router_input)
        return call(self._mixture(), x, ids, router_input)

    def _mix(self, x: Tensor, batch: Batch, router_input: Tensor) -> Tensor:
        banks, types = self._banks_for(batch.token_types)
        first = banks[0]
        if first.gate.low_ranks and types is None:
            routes = adapted_routes(router_input, first.gate, first.rule, batch.live_rows)
        else:
            routes = route(router_input, [bank.gate.tensors() for bank in banks], types, first.rule, batch.live_rows)
        batch.record("routing", self, routes.chosen)
        stacks = [experts for bank in banks for experts in bank.all_experts()]
        if (slots := slots_of_experts(x, stacks)) is not None:
            return mix_adapted(x, routes, stacks, slots, self.held if self.spread else None)
        weights = [experts.tensors() for experts in stacks]
        if self.spread:
            return held_experts(x, routes, weights, self.held)
        return fused_experts(x, routes, weights)

    def _banks_for(self, types: Tensor | None) -> tuple[Sequence[_Bank], Tensor | None]:
        """The router takes types only with two banks. Without types, all tokens are the first bank's."""
        banks = self.banks()
        return (banks[:1], None) if types is None or len(banks) == 1 else (banks, types)

    def _mixture(self) -> Mixture:
        banks = self.banks()
        gates = [bank.gate.tensors() for bank in banks]
        weights = [experts.tensors() for experts in self._all_experts()]
        held = self.held if self.spread else None
        dtype = banks[0].experts.down.dtype
        return Mixture(type(self).__name__, self.token_types, dtype, banks[0].rule, gates, weights, held)

    def _require_tensors(self, x: object, ids: object, router_input: object) -> Tensor | None:
        """Returns the ids, which alone may be a list."""
        if not isinstance(x, Tensor):
            raise RequestError(f"{type(self).__name__} takes a tensor of rows, not {type(x).__name__}.")
        if router_input is not None and not isinstance(router_input, Tensor):
            raise RequestError(f"router_input must be a tensor of rows, not {type(router_input).__name__}.")
        try:
            return None if ids is None else torch.as_tensor(ids, device=x.device)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RequestError(f"token_type_ids must be a tensor or a list of integers: {error}") from None

    def _all_experts(self) -> list[Experts]:
        return [experts for bank in self.banks() for experts in bank.all_experts()]

    def uneven_sizes(self, shard: Shard) -> list[str]:
        if shard.whole_experts:
            return shard.not_dividing({f"{each.routed} experts": each.routed for each in self._all_experts()})
        widths = [experts.down.shape[2] for experts in self._all_experts()]
        return shard.not_dividing({f"experts of width {width}": width for width in widths})

    def split(self, shard: Shard) -> None:
        held = []
        first = 0
        for experts in self._all_experts():
            held += [first + index for index in experts.keep_share(shard)]
            first += experts.routed + experts.shared
        if held:
            self.spread = True
            self.held = nn.Buffer(torch.tensor(held, device="cpu"), persistent=False)
        shard.add_up_outputs(self)

    def routed_experts(self, chosen: Tensor) -> Tensor:
        """From what a step has recorded: [tokens, top_k] without the shared experts. Image experts follow text's."""
        first = self.banks()[0]
        routed = chosen[:, : first.rule.top_k]
        return routed.where(routed < first.experts.routed, routed - first.rule.shared)

    def choices(self, x: Tensor, types: Tensor | None = None) -> Tensor:
        """For the router's input x, each row's routed experts in rising order. Image experts follow text's."""
        banks, types = self._banks_for(types)
        gates = [bank.gate.tensors() for bank in banks]
        routes = route(x.contiguous(), gates, types, banks[0].rule._replace(shared=0))
        return routes.chosen.sort().values

    def load_weights(
        self, state_dict: MutableMapping[str, Any], prefix: str = "", weight_map: WeightMap | None = None
    ) -> None:
        """Take this layer's tensors out of `state_dict`, and leave the rest. On an error nothing has changed.

        FastDeploy's keys (`up_gate_proj`, matrices [in, out]) and transformers' both work, and `weight_map` leads
        from other names, after the prefix, to those. A bank on its own reads its row of a two-row correction bias, and
        leaves the tensor for the other bank.
        """
        bias_row = self.token_types[0] if len(self.banks()) == 1 else None
        take_weights(self, state_dict, prefix, weight_map or WeightMap(), bias_row)


class _Bank(_MoE):
    part: ClassVar[str]  # its key in the `quantization` setting
    rule: Rule
    activation: str  # the function's name
    gate: Router
    experts: Experts

    def banks(self) -> Sequence[_Bank]:
        return (self,)

    def all_experts(self) -> Sequence[Experts]:
        return (self.experts,)

    def packable(self) -> Packable:
        return Packable(self.part, self.experts, ("gate_up", "down"), all_or_none=True)

    def working_width(self) -> int:
        widest = max(sum(experts.down.shape[1:]) for experts in self.all_experts())
        return (self.rule.top_k + self.rule.shared) * widest

    @property
    def tally(self) -> Tensor:
        """How many of the runner's tokens each routed expert has served."""
        return self.gate.tally


def _require_possible(hidden_size: int, expert_size: int, num_experts: int, rule: Rule) -> None:
    if min(hidden_size, expert_size, rule.top_k) < 1 or rule.top_k > num_experts or rule.shared < 0:
        raise ConfigError(
            f"An MoE layer cannot choose {rule.top_k} of {num_experts} experts of size "
            f"{hidden_size} x {expert_size}, with {rule.shared} shared ones."
        )
    size, spare = divmod(num_experts, max(rule.groups, 1))
    least = 2 if rule.sigmoid and rule.groups > 1 else 1  # Such a group is scored by its best two.
    if spare or size < least or not 0 < rule.top_groups <= rule.groups or rule.top_k > rule.top_groups * size:
        raise ConfigError(
            f"An MoE layer cannot choose {rule.top_k} of {num_experts} experts from the best {rule.top_groups} "
            f"of {rule.groups} equal groups, each of {least} or more."
        )


@register_layer("text_moe")
class TextMoE(_Bank):
    """Each token visits the `top_k` experts with the highest softmax(router) + correction bias, and all shared ones.

    The chosen experts are weighted by their probabilities without the bias, divided by max(their sum, `norm_min`).
    `norm_min=None` leaves the probabilities undivided. Last, the weights are multiplied by `scale`.

    `sigmoid` takes the softmax's place. With `groups`, the choice is made within the `top_groups` best of so many
    equal groups. A group's score is that of its best expert, or with `sigmoid` the sum of its best two.

    The shared MLP is `num_shared_experts` experts wide, or else `shared_size`. With `shared_gate`, its output is
    multiplied by the sigmoid of one more router output. `router_bias` adds to the router's logits, `expert_scale`
    multiplies each expert's weight by a learnt number, and `expert_bias` gives the experts' products biases.
    """

    token_types = (TEXT,)
    part = "text_experts"

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int,
        *,
        num_shared_experts: int = 0,
        correction_bias: bool = True,
        norm_min: float | None = 1e-12,
        sigmoid: bool = False,
        groups: int = 1,
        top_groups: int = 1,
        scale: float = 1.0,
        activation: str | Activation | None = "silu",
        expert_bias: bool = False,
        router_bias: bool = False,
        expert_scale: bool = False,
        shared_size: int = 0,
        shared_gate: bool = False,
    ) -> None:
        super().__init__()
        self.rule = Rule(top_k, num_shared_experts, norm_min, sigmoid, groups, top_groups, float(scale))
        _require_possible(hidden_size, expert_size, num_experts, self.rule)
        if shared_size < 0 or (shared_size and num_shared_experts):
            raise ConfigError("Give an MoE layer's shared MLP one width above 0: num_shared_experts or shared_size.")
        shared_size = shared_size or num_shared_experts * expert_size
        if shared_gate and not shared_size:
            raise ConfigError("shared_gate needs a shared MLP: give shared_size or num_shared_experts.")
        if expert_bias and shared_size:
            raise ConfigError("expert_bias is not implemented for an MoE layer with a shared MLP.")

        self.activation = function_name(activation)
        gated = for_kernels(activation)
        apart = shared_size % expert_size != 0
        shared = 1 if apart else shared_size // expert_size
        self.rule = self.rule._replace(shared=shared)
        self.gate = Router(hidden_size, num_experts, correction_bias, router_bias, expert_scale, shared_gate)
        self.experts = Experts(hidden_size, expert_size, num_experts, 0 if apart else shared, gated, expert_bias)
        self.shared_bank = SharedBank(hidden_size, shared_size, gated) if apart else None

    def all_experts(self) -> Sequence[Experts]:
        return (self.experts,) if self.shared_bank is None else (self.experts, self.shared_bank)

    def set_shared_apart(self) -> None:
        """Before weights are packed or loaded: the shared experts become a bank, whose format may be its own."""
        if self.experts.shared:
            self.shared_bank = self.experts.give_up_shared()

    def idle_parameters(self) -> int:
        each = count_weights(self.experts) // self.experts.down.shape[0]
        return each * (self.experts.routed - self.rule.top_k)

    def checkpoint_slots(self) -> Slots:
        slots = self.gate.named_slots("gate.weight", BIAS) | self.experts.named_slots(0, "experts.")
        if self.shared_bank is not None:
            slots |= self.shared_bank.shared_slots()
        if BIAS in slots:  # as DeepSeek and GLM store it
            slots["gate.e_score_correction_bias"] = Joined((BIAS,), (self.experts.routed,))
        return slots


@register_layer("image_moe")
class ImageMoE(_Bank):
    """Routes as `TextMoE` does. Checkpoints number its experts from `first_expert`, by default `num_experts`."""

    token_types = (IMAGE, VIDEO)
    part = "image_experts"

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int,
        *,
        correction_bias: bool = True,
        norm_min: float | None = 1e-12,
        first_expert: int | None = None,
        activation: str | Activation | None = "silu",
    ) -> None:
        super().__init__()
        self.rule = Rule(top_k, 0, norm_min)
        _require_possible(hidden_size, expert_size, num_experts, self.rule)
        self.activation = function_name(activation)
        self.gate = Router(hidden_size, num_experts, correction_bias)
        self.experts = Experts(hidden_size, expert_size, num_experts, 0, for_kernels(activation))
        self.first_expert = num_experts if first_expert is None else first_expert

    def idle_parameters(self) -> int:
        return count_weights(self)

    def checkpoint_slots(self) -> Slots:
        return self.gate.named_slots("gate.weight_1", BIAS) | self.experts.named_slots(self.first_expert, "experts.")


@register_layer("multimodal_moe")
class MultimodalMoE(_MoE):
    """Two banks, of any widths, in the same launches. The text bank's shared experts serve every token."""

    token_types = (TEXT, IMAGE, VIDEO)

    def __init__(self, text: TextMoE, image: ImageMoE) -> None:
        super().__init__()
        if (getattr(text, "token_types", None), getattr(image, "token_types", None)) != ((TEXT,), (IMAGE, VIDEO)):
            raise ConfigError("A MultimodalMoE takes a TextMoE and then an ImageMoE.")
        if text.rule._replace(shared=0) != image.rule or text.gate.weight.shape[1] != image.gate.weight.shape[1]:
            raise ConfigError("The two banks of a MultimodalMoE must have the same hidden_size, top_k and norm_min.")
        if text.experts.gated != image.experts.gated:
            raise ConfigError("The two banks of a MultimodalMoE must have the same activation.")
        for_one_bank = {
            "expert_bias": text.experts.gate_up_bias,
            "router_bias": text.gate.logit_bias,
            "expert_scale": text.gate.expert_scale,
            "shared_gate": text.gate.shared_gate,
            "a shared_size that is no multiple of expert_size": text.shared_bank,
        }
        for option, part in for_one_bank.items():
            if part is not None:
                raise ConfigError(f"A MultimodalMoE cannot take a TextMoE with {option}.")
        self.text, self.image = text, image

    def banks(self) -> Sequence[_Bank]:
        return self.text, self.image

    def checkpoint_slots(self) -> Slots:
        """Baidu's names, and those under `text_moe.` and `vision_moe.` that transformers gives the same tensors."""
        slots: Slots = {}
        layouts = [("text_moe.", "gate.weight", 0), ("vision_moe.", "gate.weight_1", self.text.experts.routed)]
        for bank, (name, gate, first) in zip(self.banks(), layouts, strict=True):
            slots |= bank.gate.named_slots(gate, f"{name}gate.{BIAS}")
            slots |= bank.experts.named_slots(first, f"{name}experts.")
            slots[f"{name}gate.weight"] = Joined((gate,), tuple(bank.gate.weight.shape))
        biases = tuple(name for name in slots if name.endswith(BIAS))
        if len(biases) == 2 and self.text.experts.routed == self.image.experts.routed:
            slots[BIAS] = Joined(biases, (2, self.text.experts.routed))
        return slots
