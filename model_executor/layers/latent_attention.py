"""DeepSeek's multi-head latent attention."""

from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.cache_spec import Pages
from model_executor.core.errors import ConfigError
from model_executor.core.model_config import ModelConfig
from model_executor.core.registry import register_layer
from model_executor.kernels.latent import latent_attention
from model_executor.kernels.latent.operands import Expansion
from model_executor.kernels.latent.store import LatentNorms, store_latents
from model_executor.kernels.rope import Rotation
from model_executor.layers.base import Layer, parameter, runs_as
from model_executor.layers.dense import Linear
from model_executor.layers.norms import RMSNorm
from model_executor.weights.sharding import Shard, cut_rows


class _HeadMatrices(nn.Module):
    """Not a `Linear`, and never packed: the kernels multiply by each head's rows, and also by their transpose."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = parameter(outputs, inputs)


@register_layer("latent_attention")
class LatentAttention(Layer):
    """Each head's keys and values are products of one latent of size `rank`, which is what the cache keeps.

    A key has `key_dim` such columns, and then the config's `rotary_dim` rotary ones, which all heads share. With a
    `query_rank`, the queries pass through a latent too. `eps` is that of both latents' norms.
    """

    kv_heads = 1  # Every rank keeps the whole latent.

    def __init__(
        self,
        config: ModelConfig,
        index: int,
        *,
        rank: int,
        key_dim: int,
        value_dim: int,
        query_rank: int | None = None,
        bias: bool = False,
        scale: float | None = None,
        eps: float = 1e-6,
    ) -> None:
        super().__init__()
        self.index, self.heads = index, config.num_heads
        self.rank, self.key_dim, self.value_dim, self.rotary_dim = rank, key_dim, value_dim, config.rotary_dim
        self.head_dim = key_dim + self.rotary_dim
        self.scale = scale or config.attention_scale or self.head_dim**-0.5
        hidden, queries = config.hidden_size, self.heads * self.head_dim
        parts = {"q_a_proj": query_rank} if query_rank else {}
        self.latent_proj = Linear(hidden, parts | {"kv_a_proj_with_mqa": rank + self.rotary_dim}, bias)
        self.q_a_layernorm: nn.Module | None = RMSNorm(query_rank, eps) if query_rank else None
        self.kv_a_layernorm: nn.Module = RMSNorm(rank, eps)
        if query_rank:
            self.q_b_proj = Linear(query_rank, queries)
        else:
            self.q_proj = Linear(hidden, queries)
        self.kv_b_proj = _HeadMatrices(rank, self.heads * (key_dim + value_dim))
        self.o_proj = Linear(self.heads * value_dim, hidden, bias)

    def cache_spec(self) -> Pages:
        return Pages((self.rank + self.rotary_dim,), quantizable=True)

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        if rotation is None or 2 * rotation.cos.shape[1] != self.rotary_dim:
            raise ConfigError(f"LatentAttention needs a RoPE that turns {self.rotary_dim} columns.")
        cache = batch.cache(self)
        latents = self.latent_proj(x)
        query_latent = store_latents(latents, self._fuse_or_run_norms(latents), rotation, cache)
        q = self.q_proj(x) if self.q_a_layernorm is None else self.q_b_proj(query_latent)
        q = q.view(x.shape[0], self.heads, self.head_dim)
        expansion = Expansion(self.kv_b_proj.weight.view(self.heads, -1, self.rank), self.key_dim)
        heads = latent_attention(q, rotation, expansion, cache, batch.sequences, self.scale, batch.memo)
        return self.o_proj(heads.flatten(1))

    def _fuse_or_run_norms(self, latents: Tensor) -> LatentNorms:
        """The kernel applies plain RMS norms itself. Any others run here, in place."""
        query_norm, norm = self.q_a_layernorm, self.kv_a_layernorm
        if type(norm) is RMSNorm and query_norm is None:
            return LatentNorms(None, norm.weight, norm.eps)
        if type(norm) is RMSNorm and type(query_norm) is RMSNorm and query_norm.eps == norm.eps:
            return LatentNorms(query_norm.weight, norm.weight, norm.eps)
        query_rank = latents.shape[1] - self.rank - self.rotary_dim
        query, latent, _ = latents.split([query_rank, self.rank, self.rotary_dim], dim=1)
        if query_norm is not None:
            query.copy_(query_norm(query))
        latent.copy_(norm(latent))
        return LatentNorms()

    @property
    def _to_queries(self) -> Linear:
        return self.q_proj if self.q_a_layernorm is None else self.q_b_proj

    @property
    def can_split(self) -> bool:
        return runs_as(self._to_queries, Linear) and runs_as(self.o_proj, Linear)

    def uneven_sizes(self, shard: Shard) -> list[str]:
        return shard.not_dividing({f"{self.heads} attention heads": self.heads})

    def split(self, shard: Shard) -> None:
        heads = shard.of(self.heads)
        self.heads = heads.size
        self._to_queries.keep_outputs(heads.scaled(self.head_dim))
        cut_rows(self.kv_b_proj, heads.scaled(self.key_dim + self.value_dim))
        self.o_proj.keep_inputs(heads.scaled(self.value_dim))
        shard.add_up_outputs(self)

    def working_width(self) -> int:
        return self.heads * (self.head_dim + self.value_dim + 8 * self.head_dim)  # with the expanded keys and values
