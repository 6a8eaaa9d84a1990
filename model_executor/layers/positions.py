"""Positions: learned rows that are added to the embeddings, or RoPE's frequencies, scalings and angles."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from model_executor.core.errors import CheckpointError
from model_executor.core.model_config import ROPES_BY_LENGTH, ModelConfig
from model_executor.core.registry import register_layer
from model_executor.kernels.angles import angles
from model_executor.kernels.rope import Rotation
from model_executor.layers.base import Float32Layer, Layer, parameter


@register_layer("learned_positions")
class LearnedPositions(Layer):
    """A row for each position. The table's first `offset` rows are unused, as two are in OPT."""

    def __init__(self, config: ModelConfig, offset: int = 0) -> None:
        super().__init__()
        self.weight, self.offset = parameter(offset + config.max_positions, config.hidden_size), offset

    def forward(self, positions: Tensor) -> Tensor:
        """[1, tokens] -> [tokens, hidden]."""
        return self.weight[self.offset :].index_select(0, positions[0])


@register_layer("rotary_embedding")
class RotaryEmbedding(Float32Layer):
    """Turns the first `dim` columns of each query and key head, by default all of them."""

    def __init__(self, config: ModelConfig, dim: int | None = None) -> None:
        super().__init__()
        self.dim = config.head_dim if dim is None else dim
        if self.dim % 2 or not 0 < self.dim <= config.head_dim:
            raise CheckpointError(
                f"RoPE cannot turn {self.dim} of a head's {config.head_dim} columns in pairs. "
                "Check head_dim and partial_rotary_factor in config.json."
            )
        self.settings = config.rope
        self.interleaved = config.rope_interleaved
        with torch.device("cpu"):  # Models are built on the meta device, and no checkpoint brings these values.
            try:
                frequencies, self.amplitude = _frequencies(config.rope, self.dim, config.max_positions)
            except KeyError as key:
                raise CheckpointError(f"config.json: this kind of RoPE scaling needs {key}.") from None
            self.frequencies = nn.Buffer(frequencies, persistent=False)
            self._stretches = config.rope.get("rope_type") in ROPES_BY_LENGTH
            if self._stretches and config.rope_axes:
                raise CheckpointError(f"config.json asks for {config.rope['rope_type']} RoPE, but the model's is 3-D.")
            self.axes = nn.Buffer(torch.tensor(config.rope_axes), persistent=False) if config.rope_axes else None

    def forward(self, positions: Tensor) -> Rotation:
        """The angles for positions [axes, tokens], which all layers share."""
        frequencies = self._stretched(positions[-1:].T + 1) if self._stretches else self.frequencies
        cos, sin = angles(positions, frequencies, self.axes, self.amplitude)
        return Rotation(cos, sin, self.interleaved)

    def _stretched(self, lengths: Tensor) -> Tensor:
        """The frequencies [tokens, pairs] of tokens that joined sequences of these lengths [tokens, 1]."""
        original = self.settings["original_max_position_embeddings"]
        if self.settings["rope_type"] == "longrope":
            short, long = self.frequencies
            return torch.where(lengths > original, long, short)
        factor = self.settings["factor"]
        growth = (factor * lengths / original - (factor - 1)).clamp(min=1)
        base = self.settings["rope_theta"] * growth ** (self.dim / (self.dim - 2))
        exponents = torch.arange(0, self.dim, 2, dtype=torch.float32, device=lengths.device) / self.dim
        return torch.where(lengths > original, 1.0 / base**exponents, self.frequencies)


@register_layer("rotary_embeddings")
class RotaryEmbeddings(Layer):
    """For each layer the RoPE that its own config describes. Layers `without` have none; those alike share one."""

    def __init__(self, config: ModelConfig, without: Collection[int] = ()) -> None:
        super().__init__()
        self.distinct = nn.ModuleList()
        self._places: list[int | None] = []
        kinds = []
        for index in range(config.num_layers):
            layer = config.for_layer(index)
            if index in without or not layer.rotary_dim:
                self._places.append(None)
                continue
            kind = layer.rope, layer.rotary_dim
            if kind not in kinds:
                kinds.append(kind)
                self.distinct.append(RotaryEmbedding(layer, layer.rotary_dim))
            self._places.append(kinds.index(kind))

    def by_layer(self, distinct: list[Any]) -> list[Any]:
        """For each layer, that one of these values which stands for its RoPE."""
        return [None if place is None else distinct[place] for place in self._places]

    def forward(self, positions: Tensor) -> list[Rotation | None]:
        """Each layer's angles for positions [axes, tokens]."""
        return self.by_layer([rope(positions) for rope in self.distinct])


def _frequencies(rope: Mapping[str, Any], dim: int, max_positions: int) -> tuple[Tensor, float]:
    """Radians per position for each pair, and the factor on cos and sin."""
    if rope["rope_theta"] is None:
        raise CheckpointError("config.json: rope_theta is null, but must be a number above 0.")
    plain = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2, dtype=torch.float32) / dim)
    match kind := rope.get("rope_type", "default"):
        case "default":
            return plain, 1.0
        case "linear":
            return plain / rope["factor"], 1.0
        case "llama3":
            turns = rope["original_max_position_embeddings"] / (2 * math.pi / plain)
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = ((turns - low) / (high - low)).clamp(0, 1)
            return (1 - kept) * plain / rope["factor"] + kept * plain, 1.0
        case "proportional":
            turning = torch.arange(len(plain)) < rope.get("partial_rotary_factor", 1) * dim // 2
            return plain * turning / rope.get("factor", 1), 1.0
        case "yarn":
            return _yarn(plain, rope, max_positions)
        case "dynamic":
            _require_only_read(rope, "factor", unread="alpha")
            return plain, 1.0
        case "longrope":
            _require_only_read(rope, "long_factor", unread="long_mscale")
            return _longrope(plain, rope, max_positions)
    raise CheckpointError(
        f"config.json asks for {kind!r} RoPE. "
        "Implemented are default, dynamic, linear, llama3, longrope, proportional and yarn."
    )


def _require_only_read(rope: Mapping[str, Any], needed: str, unread: str) -> None:
    """Some families give a key of their own, with which the scaling means something else."""
    if rope.get(unread) is not None:
        raise CheckpointError(f"config.json: {rope['rope_type']} RoPE with {unread} is not implemented.")
    if rope.get(needed) is None:
        raise KeyError(needed)


def _longrope(plain: Tensor, rope: Mapping[str, Any], max_positions: int) -> tuple[Tensor, float]:
    """Its frequencies are [2, pairs]: for short sequences and for long ones."""
    for key in ("short_factor", "long_factor"):
        if len(rope[key] or ()) != len(plain) or 0 in rope[key]:
            raise CheckpointError(f"config.json: {key} must have {len(plain)} numbers above 0, one for each pair.")
    original = rope["original_max_position_embeddings"]
    factor = rope.get("factor") or max_positions / original
    amplitude = math.sqrt(1 + math.log(max(factor, 1)) / math.log(original))
    slowing = torch.tensor([rope["short_factor"], rope["long_factor"]], dtype=torch.float32)
    return plain / slowing, rope.get("attention_factor") or amplitude


def _yarn(plain: Tensor, rope: Mapping[str, Any], max_positions: int) -> tuple[Tensor, float]:
    original, pairs = rope["original_max_position_embeddings"], len(plain)
    factor = rope.get("factor") or max_positions / original

    def pair_turning(turns: float) -> float:
        return pairs * math.log(original / (turns * 2 * math.pi)) / math.log(rope["rope_theta"])

    def amplitude(mscale: float) -> float:
        return 1 + 0.1 * mscale * math.log(max(factor, 1))

    low, high = pair_turning(rope.get("beta_fast") or 32), pair_turning(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    stretched = ((torch.arange(pairs, dtype=torch.float32) - low) / (high - low or 0.001)).clamp(0, 1)
    both = rope.get("mscale") and rope.get("mscale_all_dim")
    default = amplitude(rope["mscale"]) / amplitude(rope["mscale_all_dim"]) if both else amplitude(1)
    return plain / factor * stretched + plain * (1 - stretched), rope.get("attention_factor") or default
