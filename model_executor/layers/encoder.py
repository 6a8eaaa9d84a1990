"""Attention in both directions within each of a step's packed sequences, and the post-norm block around it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import sdpa_kernel

from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_layer
from model_executor.layers.base import SDPA_BACKENDS, upload
from model_executor.layers.dense import Linear, SplitByWidth
from model_executor.weights.sharding import Shard

_CPU_ROWS = 1024  # More rows at once leave a CPU's cache, and their memory is mapped afresh for each product.


class PaddedGroup(NamedTuple):
    """Sequences of about one length, padded for attention only."""

    sources: Tensor  # [sequences, longest]: each place's row. Padding repeats the sequence's own last, never another's.
    targets: Tensor  # [sequences * longest]: the same, but padding goes to the row after the last
    mask: Tensor  # [sequences, 1, 1, longest]. A model may widen it to heads and queries, or make it scores to add.

    def offsets(self) -> Tensor:
        """[longest, longest]: each key's place minus each query's."""
        places = torch.arange(self.sources.shape[1], dtype=torch.int32, device=self.sources.device)
        return places - places[:, None]


def padded_groups(lengths: Sequence[int], device: torch.device) -> list[PaddedGroup]:
    """A few groups, whatever the number of sequences. None has more places than the step has rows."""
    sizes = np.asarray(lengths, dtype=np.int64)
    starts, order, tokens = sizes.cumsum() - sizes, np.argsort(-sizes), int(sizes.sum())
    # A GPU pays for launches and a CPU for padding.
    least_share, most_places = (0.5, tokens) if device.type == "cuda" else (0.85, min(tokens, _CPU_ROWS))
    groups = []
    while len(order):
        longest = sizes[order[0]]
        count = min(np.count_nonzero(sizes[order] >= longest * least_share), max(most_places // longest, 1))
        members, order, place = order[:count, None], order[count:], np.arange(longest)
        rows = starts[members] + np.minimum(place, sizes[members] - 1)
        both = torch.from_numpy(np.stack([rows, np.where(place < sizes[members], rows, tokens)]))
        sources, targets = upload(both, device, torch.int64)
        groups.append(PaddedGroup(sources, targets.flatten(), (targets < tokens)[:, None, None]))
    return groups


@register_layer("encoder_layer")
class EncoderLayer(SplitByWidth):
    def __init__(self, config: ModelConfig, width: int, activation: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        size, self.heads, self.activation = config.hidden_size, config.num_heads, activation
        self.qkv_proj = Linear(size, {"query": size, "key": size, "value": size}, bias=True)
        self.o_proj = Linear(size, size, bias=True)
        self.attention_norm = nn.LayerNorm(size, config.norm_eps)
        self.up_proj = Linear(size, width, bias=True)
        self.down_proj = Linear(width, size, bias=True)
        self.mlp_norm = nn.LayerNorm(size, config.norm_eps)

    def forward(self, x: Tensor, groups: list[PaddedGroup]) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]."""
        attended = self._attend(x, groups)
        mixing = self.o_proj, self.up_proj, self.down_proj
        if x.is_cuda or len(x) <= _CPU_ROWS or any(each.is_adapted for each in mixing):
            return self._mix(x, attended)
        return torch.cat(list(map(self._mix, x.split(_CPU_ROWS), attended.split(_CPU_ROWS))))

    def split(self, shard: Shard) -> None:
        """Only the MLP is split."""
        cut = shard.of(self.width)
        self.up_proj.keep_outputs(cut)
        self.down_proj.keep_inputs(cut)
        shard.add_up_outputs(self.down_proj)

    def _attend(self, x: Tensor, groups: list[PaddedGroup]) -> Tensor:
        out = x.new_empty(len(x) + 1, x.shape[1])
        projected = self.qkv_proj(x) if self.qkv_proj.is_adapted else None
        with sdpa_kernel(SDPA_BACKENDS):
            for sources, targets, mask in groups:
                rows = sources.flatten()
                qkv = self.qkv_proj(x.index_select(0, rows)) if projected is None else projected.index_select(0, rows)
                q, k, v = qkv.view(*sources.shape, 3, self.heads, -1).permute(2, 0, 3, 1, 4)
                attended = F.scaled_dot_product_attention(q, k, v, mask)
                out.index_copy_(0, targets, attended.transpose(1, 2).reshape(len(targets), -1))
        return out[:-1]

    def _mix(self, x: Tensor, attended: Tensor) -> Tensor:
        x = self.attention_norm(self.o_proj(attended).add_(x))
        return self.mlp_norm(self.down_proj(self.activation(self.up_proj(x))).add_(x))
