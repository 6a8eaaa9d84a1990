"""A `Model` around one of transformers' causal language models."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.errors import ConfigError
from model_executor.core.model_config import ModelConfig
from model_executor.models.auto.architecture import positions_of, read_config, refusing, require_only_pages
from model_executor.models.auto.host_reads import Guard, Uncapturable, why_uncapturable
from model_executor.models.auto.parts import fix_rope, fuse_dense_layers, fuse_experts, lay_out_by_rows
from model_executor.models.auto.passes import PAGED, Step
from model_executor.models.auto.survey import SURVEYED, Survey, survey
from model_executor.models.auto.trial import OwnValues, try_out
from model_executor.models.auto.wrapped import WrappedModel, head_of, layers_of, new_model
from model_executor.models.base import Model

_WATCHED_ROWS = (1, 16)


class TransformersModel(WrappedModel):
    tasks = ("generate", *Model.tasks)
    attention = PAGED

    _decoder: nn.Module
    _head: nn.Module

    def __init__(self, cls: Any, raw: Mapping[str, Any], dtype: torch.dtype) -> None:
        with refusing(cls.__name__):
            config, known = read_config(raw)
            require_only_pages(cls, config)
            stated, positions = positions_of(config)
            with torch.device("meta"):
                shape = new_model(cls, config, dtype, SURVEYED)
            fix_rope(shape)
            found = survey(shape, positions)
        super().__init__(_model_config(known, shape, found, positions), cls, config, stated)
        self.attentions = nn.ModuleList(found.attentions)
        self._survey = found
        self._hold(shape)
        fuse_experts(shape, found.top_k)

    @torch.no_grad()
    def adopt(self, source: Any) -> None:
        """It is refused unless it passes its trial."""
        source.eval().requires_grad_(False)
        with refusing(type(source).__name__):
            fix_rope(source)
            lay_out_by_rows(source)
            fuse_experts(source, self._survey.top_k)
            self._hold(source)
            self.config = replace(self.config, token_scale=float(getattr(self.embed_tokens, "embed_scale", 1)))
            try_out(source, self._logits_of, list(self.attentions), self.config.vocab_size, self.config.max_positions)
            reasons = (self._why_uncapturable(rows) for rows in _WATCHED_ROWS)
            self.uncapturable = next(filter(None, reasons), None)
        fuse_dense_layers(source)
        self._hold(source)

    def forward(self, embeds: Tensor, batch: Batch) -> Tensor:
        with Step(self.attentions, batch, embeds.dtype).running():
            if not (embeds.is_cuda and torch.cuda.is_current_stream_capturing()):
                return self._decode(embeds, batch.positions[0])
            try:
                with Guard(embeds.device).around(self):
                    return self._decode(embeds, batch.positions[0])
            except Uncapturable as reason:
                name = self.source_class.__name__
                raise ConfigError(f"{name} cannot be captured for {len(embeds)} rows: {reason}.") from None

    def logits(self, hidden: Tensor) -> Tensor:
        return self._head(inputs_embeds=hidden[:, None], use_cache=False).logits[:, 0].contiguous()

    def _decode(self, embeds: Tensor, positions: Tensor) -> Tensor:
        rows = embeds[:, None].clone()  # Some models scale them in place.
        output = self._decoder(inputs_embeds=rows, position_ids=positions[:, None].long(), use_cache=False)
        return output.last_hidden_state[:, 0].to(embeds.dtype).contiguous()

    def _logits_of(self, ids: Tensor, positions: Tensor) -> Tensor:
        return self.logits(self._decode(self.scale_tokens(self.embed_tokens.weight[ids]), positions))

    def _why_uncapturable(self, rows: int) -> str | None:
        embeds = self.embed_tokens.weight[:rows]
        positions = embeds.new_zeros(len(embeds), dtype=torch.int32)
        with OwnValues().running():
            return why_uncapturable(self, partial(self._decode, embeds, positions), embeds.device)

    def _hold(self, source: Any) -> None:
        decoder = source.get_submodule(self._survey.decoder)
        head = head_of(source, self._survey.decoder.split("."), self._survey.output_class)
        self.hold(source, decoder, _decoder=decoder, _head=head)


def _model_config(raw: Mapping[str, Any], shape: Any, found: Survey, positions: int) -> ModelConfig:
    table, head, attention = shape.get_input_embeddings(), shape.get_output_embeddings(), found.attentions[0]
    return ModelConfig(
        raw=raw,
        vocab_size=found.vocab_size,
        hidden_size=table.weight.shape[1],
        num_layers=len(layers_of(shape.get_submodule(found.decoder))),
        num_heads=attention.heads,
        num_kv_heads=attention.kv_heads,
        head_dim=attention.head_dim,
        max_positions=positions,
        norm_eps=0.0,  # The modules have their own, and their own RoPE.
        tied_head=getattr(head, "weight", None) is table.weight,
        rope={},
    )
