"""One rank's share of a whole model: its layers, its vocabulary and its KV heads."""

from dataclasses import replace

from model_executor.layers import Linear
from model_executor.layers.base import runs_as
from model_executor.layers.sharding import Shard, cut_rows, shard_layers
from model_executor.layers.slots import Cut
from model_executor.models.base import CausalLM, Model


def shard_model(model: Model, shard: Shard) -> None:
    """Afterwards its config counts this rank's heads, and its `logits` are those of this rank's tokens."""
    config = model.config
    shard_layers(model.layers, config, shard)
    if not config.causal:  # An encoder has no KV cache, and keeps its heads.
        return
    heads, kv_heads = shard.of(config.num_heads), shard.of_kv_heads(config.num_kv_heads)
    model.config = replace(config, num_heads=heads.size, num_kv_heads=kv_heads.size)
    # A family with a forward pass or logits of its own may need the whole table.
    if not isinstance(model, CausalLM) or not runs_as(model, CausalLM) or type(model).logits is not CausalLM.logits:
        return
    if model.lm_head is None or runs_as(model.lm_head, Linear):
        for module in filter(None, (model.embed_tokens, model.lm_head)):
            cut_rows(module, shard.of(config.vocab_size))


def vocabulary_of(model: Model) -> Cut | None:
    """The tokens whose rows a sharded model holds, unless it holds all."""
    return getattr(model.embed_tokens, "cuts", {}).get("weight")
