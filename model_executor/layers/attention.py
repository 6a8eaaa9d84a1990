"""Causal grouped-query attention over the paged cache."""

import torch
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.cache_spec import Pages
from model_executor.core.errors import ConfigError
from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_layer
from model_executor.kernels.attention import store_and_attend
from model_executor.kernels.norm import rms_norm
from model_executor.kernels.online_softmax import Scoring
from model_executor.kernels.rope import HeadNorms, Rotation
from model_executor.layers.base import Layer, parameter
from model_executor.layers.dense import Linear, has_plain_products
from model_executor.layers.norms import OffsetRMSNorm, RMSNorm
from model_executor.weights.sharding import Shard, resize
from model_executor.weights.slots import Cut

_HeadNorm = RMSNorm | OffsetRMSNorm
_FUSED_OFFSETS = {RMSNorm: 0.0, OffsetRMSNorm: 1.0}  # the norms that the kernels apply themselves


class _KeysAndValues(Layer):
    def __init__(
        self,
        heads: int,
        kv_heads: int,
        head_dim: int,
        *,
        scale: float | None = None,
        window: int | None = None,
        soft_cap: float | None = None,
        two_way_images: bool = False,
    ) -> None:
        super().__init__()
        self.heads, self.kv_heads, self.head_dim = heads, kv_heads, head_dim
        self.scale = scale or head_dim**-0.5
        self.window = window
        self.soft_cap = soft_cap
        self.two_way_images = two_way_images

    def cache_spec(self) -> Pages:
        return Pages((self.kv_heads, self.head_dim), count=2, window=self.window, quantizable=True)

    def attend(
        self, qkv: Tensor, rotation: Rotation | None, batch: Batch, norms: HeadNorms | None, sinks: Tensor | None
    ) -> Tensor:
        """qkv [tokens, heads + 2 * kv_heads, head_dim], which is overwritten -> [tokens, heads * head_dim]."""
        ahead = _rest_of_images(batch) if self.two_way_images else None
        scoring = Scoring(self.scale, self.window, self.soft_cap, sinks, ahead)
        heads = store_and_attend(qkv, self.heads, rotation, norms, batch.cache(self), batch.sequences, scoring)
        return heads.flatten(1)

    def uneven_sizes(self, shard: Shard) -> list[str]:
        sizes = {f"{self.heads} attention heads": self.heads}
        if shard.size % self.kv_heads:  # Otherwise each is repeated on as many ranks.
            sizes[f"{self.kv_heads} KV heads"] = self.kv_heads
        return shard.not_dividing(sizes)

    def keep_heads(self, shard: Shard) -> tuple[Cut, Cut]:
        """For a layer's `split`: only this rank's heads stay. Returns its query heads and its KV heads."""
        heads, kv_heads = shard.of(self.heads), shard.of_kv_heads(self.kv_heads)
        self.heads, self.kv_heads = heads.size, kv_heads.size
        return heads, kv_heads

    def working_width(self) -> int:
        return 2 * (self.heads + self.kv_heads) * self.head_dim


def _rest_of_images(batch: Batch) -> Tensor | None:
    """For each row, how many of its image's rows follow it. An image is a run of tokens of type 1."""
    types = batch.token_types
    if types is not None and _rest_of_images not in batch.memo:
        rows = torch.arange(len(types), dtype=types.dtype, device=types.device)
        next_text = rows.masked_fill(types != 0, len(types)).flip(0).cummin(0).values.flip(0)
        batch.memo[_rest_of_images] = (next_text - rows - 1).clamp(min=0)
    return batch.memo.get(_rest_of_images)


@register_layer("paged_attention")
class PagedAttention(_KeysAndValues):
    """Attention without weights, for a layer that makes its own queries, keys and values.

    Scores are `scale` times the products, by default 1 / sqrt(head_dim), and then soft_cap * tanh(score / soft_cap).
    Given a `window`, a query sees that many positions, the last of them its own. With `two_way_images`, the tokens of
    an image also see its later ones.
    """

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, rotation: Rotation | None, batch: Batch, sinks: Tensor | None = None
    ) -> Tensor:
        """Rotate q and k, store k and v, and attend -> [tokens, heads * head_dim].

        Each is [tokens, its heads, head_dim], or has those two axes as one. `sinks` [heads] are further scores that
        take part in the softmax, and have no value.
        """
        for name, given, heads in (("q", q, self.heads), ("k", k, self.kv_heads), ("v", v, self.kv_heads)):
            if given.shape[1:] not in ((heads, self.head_dim), (heads * self.head_dim,)):
                raise ConfigError(f"{name} has shape {list(given.shape)}, not [tokens, {heads}, {self.head_dim}].")
        qkv = torch.cat([each.reshape(each.shape[0], -1, self.head_dim) for each in (q, k, v)], dim=1)
        return self.attend(qkv, rotation, batch, None, sinks)


@register_layer("attention")
class Attention(_KeysAndValues):
    """`PagedAttention` between its projections. `index` is the layer's number.

    `v_norm` normalises each value head, without a weight. With `keys_as_values` there is no v_proj: the values are
    made from what k_proj gives.
    """

    def __init__(
        self,
        config: ModelConfig,
        index: int,
        *,
        qkv_bias: bool = False,
        o_bias: bool = False,
        qk_norm: bool = False,
        window: int | None = None,
        scale: float | None = None,
        soft_cap: float | None = None,
        sinks: bool = False,
        v_norm: bool = False,
        keys_as_values: bool = False,
        two_way_images: bool = False,
    ) -> None:
        sizes = config.num_heads, config.num_kv_heads, config.head_dim
        scale = scale or config.attention_scale
        super().__init__(*sizes, scale=scale, window=window, soft_cap=soft_cap, two_way_images=two_way_images)
        self.index = index
        queries, keys = config.num_heads * config.head_dim, config.num_kv_heads * config.head_dim
        values = {} if keys_as_values else {"v_proj": keys}
        self.qkv_proj = Linear(config.hidden_size, {"q_proj": queries, "k_proj": keys, **values}, qkv_bias)
        self.o_proj = Linear(queries, config.hidden_size, o_bias)
        self.q_norm: nn.Module | None = RMSNorm(config.head_dim, config.norm_eps) if qk_norm else None
        self.k_norm: nn.Module | None = RMSNorm(config.head_dim, config.norm_eps) if qk_norm else None
        self.v_norm_eps = config.norm_eps if v_norm else None
        self.sinks = parameter(config.num_heads) if sinks else None

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        qkv = self.qkv_proj(x).view(x.shape[0], -1, self.head_dim)
        return self.o_proj(self.normalize_and_attend(qkv, rotation, batch))

    def normalize_and_attend(self, qkv: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        q_norm, k_norm, norms = self.q_norm, self.k_norm, None
        if isinstance(q_norm, _HeadNorm) and isinstance(k_norm, _HeadNorm) and self._fusable(q_norm, k_norm):
            offset = _FUSED_OFFSETS[type(q_norm)]
            norms = HeadNorms(q_norm.weight, k_norm.weight, q_norm.eps, offset, self.v_norm_eps is not None)
        elif q_norm is not None or k_norm is not None or self.v_norm_eps is not None:
            qkv = self._with_unfused_norms(qkv)
        return self.attend(qkv, rotation, batch, norms, self.sinks)

    def _with_unfused_norms(self, qkv: Tensor) -> Tensor:
        """For norms that cannot be fused."""
        q, k, v = qkv[:, : self.heads], qkv[:, self.heads : self.heads + self.kv_heads], qkv[:, -self.kv_heads :]
        q = q if self.q_norm is None else self.q_norm(q)
        k = k if self.k_norm is None else self.k_norm(k)
        v = v if self.v_norm_eps is None else rms_norm(v, None, self.v_norm_eps)
        return torch.cat([q, k, v], dim=1).to(qkv.dtype)

    def _fusable(self, q_norm: _HeadNorm, k_norm: _HeadNorm) -> bool:
        if type(q_norm) is not type(k_norm) or type(q_norm) not in _FUSED_OFFSETS:
            return False
        if not q_norm.weight.shape == k_norm.weight.shape == (self.head_dim,):
            raise ConfigError(
                "Attention's q_norm and k_norm must be one head wide. For wider ones, use JointNormAttention."
            )
        return q_norm.eps == k_norm.eps and self.v_norm_eps in (None, q_norm.eps)

    @property
    def can_split(self) -> bool:
        return has_plain_products(self)

    def split(self, shard: Shard) -> None:
        heads, kv_heads = self.keep_heads(shard)
        queries, keys = heads.scaled(self.head_dim), kv_heads.scaled(self.head_dim)
        parts = self.qkv_proj.parts or ()
        self.qkv_proj.keep_outputs({part: keys if part in ("k_proj", "v_proj") else queries for part in parts})
        self.o_proj.keep_inputs(queries)
        if self.sinks is not None:
            resize(self, "sinks", {0: heads.size})
            self.__dict__["cuts"] = {"sinks": heads}
        shard.add_up_outputs(self)
