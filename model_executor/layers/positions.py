"""Positions that are learned, and added to the input embeddings in place of RoPE."""

from __future__ import annotations

from torch import Tensor

from model_executor.layers.base import Layer, parameter
from model_executor.registry import register_layer
from model_executor.types.model_config import ModelConfig


@register_layer("learned_positions")
class LearnedPositions(Layer):
    """A row for each position. The table's first `offset` rows are unused, as two are in OPT."""

    def __init__(self, config: ModelConfig, offset: int = 0) -> None:
        super().__init__()
        self.weight, self.offset = parameter(offset + config.max_positions, config.hidden_size), offset

    def forward(self, positions: Tensor) -> Tensor:
        """[1, tokens] -> [tokens, hidden]."""
        return self.weight[self.offset :].index_select(0, positions[0])
