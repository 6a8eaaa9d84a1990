"""The multi-token prediction head that some checkpoints hold beside their model. It only drafts tokens."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.model_config import ModelConfig
from model_executor.layers import Linear, RMSNorm


class MTPHead(nn.Module):
    """From the model's hidden state at one position and the next token, the hidden state at that token.

    `names` has a pattern for each of the head's tensors, as the model's weight map leaves it, and the head's own name
    for it: `enorm`, `hnorm`, `eh_proj`, `layers.0` or `norm`. `declared` is whether config.json says that it exists.
    """

    def __init__(
        self,
        config: ModelConfig,
        layer: nn.Module,
        rotary_emb: nn.Module | None,
        names: Mapping[str, str],
        declared: bool,
        norm: type[nn.Module] = RMSNorm,
    ) -> None:
        super().__init__()
        assert rotary_emb is not None
        self.names, self.declared = names, declared
        self.enorm, self.hnorm, self.norm = (norm(config.hidden_size, config.norm_eps) for _ in range(3))
        self.eh_proj = Linear(2 * config.hidden_size, config.hidden_size)
        self.layers = nn.ModuleList([layer])
        self.rotary_emb = rotary_emb

    def forward(self, embeds: Tensor, hidden: Tensor, batch: Batch) -> Tensor:
        residual = self.eh_proj(torch.cat([self.enorm(embeds), self.hnorm(hidden)], dim=1))
        x = self.layers[0](torch.zeros_like(residual), residual, self.rotary_emb(batch.positions), batch)
        return self.norm(x, residual)
