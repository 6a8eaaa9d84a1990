"""Linear layers and MLPs."""

from collections.abc import Mapping

from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.registry import register_layer
from model_executor.kernels.activation import SILU, Activation
from model_executor.kernels.linear import linear
from model_executor.layers.activations import ACTIVATIONS, for_kernels, function_name, known_activation
from model_executor.layers.base import Layer, parameter, runs_as
from model_executor.layers.low_rank import NO_LOW_RANKS, LowRank
from model_executor.weights.packed_weight import PackedWeight, operand
from model_executor.weights.quantization import Packable
from model_executor.weights.sharding import Shard, cut_rows, resize
from model_executor.weights.slots import Cut


@register_layer("linear")
class Linear(Layer):
    """`outputs` is a size, or the sizes of several checkpoint layers to run as one, by their names.

    If `gated`, the two halves of the output become silu(first) * second, or what the given activation makes of them.
    """

    def __init__(
        self, inputs: int, outputs: int | Mapping[str, int], bias: bool = False, gated: bool | Activation = False
    ) -> None:
        super().__init__()
        self.parts = None if isinstance(outputs, int) else dict(outputs)
        size = outputs if isinstance(outputs, int) else sum(outputs.values())
        self.weight: Tensor | PackedWeight = parameter(size, inputs)
        self.bias = parameter(size) if bias else None
        self.gated = for_kernels(SILU if gated is True else gated) if gated else None

    def forward(self, x: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]."""
        if self.low_ranks:
            return self.low_ranks["weight"].linear(x, operand(self.weight), self.bias, self.gated)
        return linear(x, operand(self.weight), self.bias, self.gated)

    def packable(self) -> Packable:
        return Packable("linear", self, ("weight",))

    def keep_outputs(self, cuts: Cut | Mapping[str, Cut]) -> None:
        """For a layer's `split`: only these outputs stay. A fused layer takes a cut for each of its parts."""
        if isinstance(cuts, Cut):
            cut_rows(self, cuts)
            return
        self.parts = {part: cut.size for part, cut in cuts.items()}
        for name, _ in list(self.named_parameters()):
            resize(self, name, {0: sum(self.parts.values())})
        self.__dict__["cuts"] = cuts

    def keep_inputs(self, cut: Cut) -> None:
        """For a layer's `split`: only these inputs stay, so the output is a partial sum."""
        resize(self, "weight", {1: cut.size})
        cuts = {"weight": cut.across(1)}
        if self.bias is not None and cut.start:  # Rank 0 alone adds it.
            cuts["bias"] = Cut(0, 0, 0, len(self.bias))
            self.bias = None
        self.__dict__["cuts"] = cuts


class TiedHead(nn.Module):
    """An output head whose matrix is the embedding table. It keeps the bias of the `untied` one that it replaces."""

    table: nn.Embedding
    low_ranks: Mapping[str, LowRank] = NO_LOW_RANKS

    def __init__(self, table: nn.Embedding, untied: nn.Module) -> None:
        super().__init__()
        self.__dict__["table"] = table  # not as a child, or its weight would be counted and stored twice
        self.bias: Tensor | None = getattr(untied, "bias", None)
        self.__dict__["cuts"] = {name: cut for name, cut in getattr(untied, "cuts", {}).items() if name == "bias"}

    def forward(self, x: Tensor) -> Tensor:
        if self.low_ranks:
            return self.low_ranks["weight"].linear(x, self.table.weight, self.bias)
        return linear(x, self.table.weight, self.bias)


class SplitByWidth(Layer):
    """A layer whose inner width the ranks share."""

    down_proj: Linear

    @property
    def width(self) -> int:
        return self.down_proj.weight.shape[1]

    @property
    def can_split(self) -> bool:
        return has_plain_products(self)

    def uneven_sizes(self, shard: Shard) -> list[str]:
        return shard.not_dividing({f"MLPs of width {self.width}": self.width})

    def working_width(self) -> int:
        return 3 * self.width


def has_plain_products(layer: Layer) -> bool:
    """Whether each of the layer's `*_proj` is a `Linear` that has not been swapped for something else."""
    return all(runs_as(child, Linear) for name, child in layer.named_children() if name.endswith("_proj"))


@register_layer("gated_mlp")
class GatedMLP(SplitByWidth):
    def __init__(
        self, hidden_size: int, width: int, bias: bool = False, activation: str | Activation | None = "silu"
    ) -> None:
        super().__init__()
        self.activation = function_name(activation)
        halves = {"gate_proj": width, "up_proj": width}
        self.gate_up_proj = Linear(hidden_size, halves, bias, gated=for_kernels(activation))
        self.down_proj = Linear(width, hidden_size, bias)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """down(activation(gate x) * up x). It takes the batch only to stand where an MoE layer can."""
        return self.down_proj(self.gate_up_proj(x))

    def split(self, shard: Shard) -> None:
        cut = shard.of(self.width)
        self.gate_up_proj.keep_outputs({"gate_proj": cut, "up_proj": cut})
        self.down_proj.keep_inputs(cut)
        shard.add_up_outputs(self)


@register_layer("mlp")
class MLP(SplitByWidth):
    def __init__(self, hidden_size: int, width: int, bias: bool = False, activation: str | None = "gelu") -> None:
        super().__init__()
        self.activation = known_activation(activation)
        self.up_proj = Linear(hidden_size, width, bias)
        self.down_proj = Linear(width, hidden_size, bias)

    def forward(self, x: Tensor, batch: Batch | None = None) -> Tensor:
        """down(activation(up x))."""
        return self.down_proj(ACTIVATIONS[self.activation](self.up_proj(x)))

    def split(self, shard: Shard) -> None:
        cut = shard.of(self.width)
        self.up_proj.keep_outputs(cut)
        self.down_proj.keep_inputs(cut)
        shard.add_up_outputs(self)
