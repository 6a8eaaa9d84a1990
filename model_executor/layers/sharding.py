"""Cuts the layers of a model on the meta device down to one rank's share.

Each sharded layer takes whole rows and gives a partial sum, which a hook adds up over the ranks. Any other layer is
whole on every rank, and so gives the same result on each.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor, nn

from model_executor.layers.base import runs_as
from model_executor.layers.decoder import Attention
from model_executor.layers.dense import MLP, GatedMLP, Linear
from model_executor.layers.encoder import EncoderLayer
from model_executor.layers.moe import ImageMoE, MultimodalMoE, TextMoE
from model_executor.layers.packed_weight import PackedView
from model_executor.layers.slots import Cut, Slot, slots_of
from model_executor.types.errors import ConfigError
from model_executor.types.model_config import ModelConfig

MoE = TextMoE | ImageMoE | MultimodalMoE
Dense = GatedMLP | MLP | EncoderLayer  # Of an encoder's layer, only the MLP is split.
_SHARDABLE = Attention, GatedMLP, MLP, EncoderLayer, TextMoE, ImageMoE, MultimodalMoE


@dataclass(frozen=True)
class Shard:
    rank: int
    size: int
    whole_experts: bool = False
    add_up: Callable[[Tensor], object] | None = None  # over the ranks, in place; None for a model that never runs

    def of(self, whole: int) -> Cut:
        """Shares differ by one where `size` does not divide. None is larger than rank 0's."""
        start, end = (-(-whole * rank // self.size) for rank in (self.rank, self.rank + 1))
        return Cut(0, start, end, whole)

    def of_kv_heads(self, heads: int) -> Cut:
        """Where there are fewer than ranks, each is repeated on those that hold its queries."""
        start = heads * self.rank // self.size
        return Cut(0, start, start + max(heads // self.size, 1), heads)


def shard_layers(layers: nn.Module, config: ModelConfig, shard: Shard) -> None:
    modules = list(_shardable(layers))
    _require_shardable(layers, modules, config, shard)
    for module in modules:
        if isinstance(module, Attention):
            _shard_attention(module, config, shard)
        elif isinstance(module, Dense):
            cut = shard.of(module.down_proj.weight.shape[1])
            if isinstance(module, GatedMLP):
                _cut_fused(module.gate_up_proj, {"gate_proj": cut, "up_proj": cut})
            else:
                cut_rows(module.up_proj, cut)
            _cut_inputs(module.down_proj, cut)
        else:
            _shard_experts(module, shard)
        last = module.down_proj if isinstance(module, EncoderLayer) else module
        last.register_forward_hook(lambda _, __, partial: _added_up(partial, shard))


def cut_rows(module: nn.Module, cut: Cut) -> None:
    """Of a linear layer or an embedding table."""
    names = [name for name, _ in module.named_parameters(recurse=False)]
    for name in names:
        _resize(module, name, {0: cut.size})
    module.__dict__["cuts"] = dict.fromkeys(names, cut)


def require_whole_groups(layers: nn.Module) -> None:
    """Weights that a checkpoint has already quantised can be cut only between their groups."""
    for name, slot in slots_of(layers).items():
        if not isinstance(slot, Slot) or not isinstance(slot.view, PackedView) or slot.cut is None:
            continue
        if slot.cut.dim == 1 and slot.cut.size % (slot.view.group or 1):
            raise ConfigError(
                f"layers.{name} is quantised in groups of {slot.view.group}, but a rank would take {slot.cut.size} "
                f"of its inputs. Lower tensor_parallel{', or set expert_parallel' if 'experts' in name else ''}."
            )


def _added_up(partial: Tensor, shard: Shard) -> None:
    assert shard.add_up is not None
    shard.add_up(partial)


def _shardable(parent: nn.Module) -> Iterator[Attention | Dense | MoE]:
    for module in parent.children():
        if isinstance(module, _SHARDABLE):
            products = [child for name, child in module.named_children() if name.endswith("_proj")]
            if any(runs_as(module, cls) for cls in _SHARDABLE) and all(runs_as(child, Linear) for child in products):
                yield module
        else:
            yield from _shardable(module)


def _require_shardable(
    layers: nn.Module, modules: list[Attention | Dense | MoE], config: ModelConfig, shard: Shard
) -> None:
    for layer in layers.children():  # The KV cache has one shape, so no layer can keep all of its heads.
        if layer not in modules and not any(isinstance(module, Attention) for module in _shardable(layer)):
            raise ConfigError(
                f"tensor_parallel is {shard.size}, but {type(getattr(layer, 'self_attn', layer)).__name__} cannot be "
                "split: it takes an Attention of Linear layers, with their own forward passes. Set it to 1."
            )
    banks = [bank.experts for module in modules if isinstance(module, MoE) for bank in module.banks()]
    if shard.whole_experts and not banks:
        raise ConfigError("expert_parallel is set, but this model has no experts to spread. Leave it out.")
    sizes = {f"{config.num_heads} attention heads": config.num_heads} if config.causal else {}
    widths = [module.down_proj.weight.shape[1] for module in modules if isinstance(module, Dense)]
    sizes |= {f"MLPs of width {width}": width for width in widths}
    if shard.whole_experts:
        sizes |= {f"{bank.routed} experts": bank.routed for bank in banks}
    else:
        sizes |= {f"experts of width {bank.down.shape[2]}": bank.down.shape[2] for bank in banks}

    def uneven(ranks: int) -> list[str]:
        names, keys = [name for name, size in sizes.items() if size % ranks], config.num_kv_heads
        return [*names, f"{keys} KV heads"] if config.causal and keys % ranks and ranks % keys else names

    if problems := uneven(shard.size):
        fitting = ", ".join(str(ranks) for ranks in range(1, config.num_heads + 1) if not uneven(ranks))
        raise ConfigError(
            f"tensor_parallel is {shard.size}, which does not divide the model's {' or '.join(problems)}. "
            f"Choose from: {fitting}."
        )


def _shard_attention(attention: Attention, config: ModelConfig, shard: Shard) -> None:
    heads = shard.of(attention.heads)
    queries, keys = (cut.scaled(attention.head_dim) for cut in (heads, shard.of_kv_heads(config.num_kv_heads)))
    attention.heads = heads.size
    _cut_fused(attention.qkv_proj, {"q_proj": queries, "k_proj": keys, "v_proj": keys})
    _cut_inputs(attention.o_proj, queries)


def _shard_experts(layer: MoE, shard: Shard) -> None:
    banks = [bank.experts for bank in layer.banks()]
    held: list[int] = []
    for bank, first in zip(banks, accumulate((b.routed + b.shared for b in banks), initial=0), strict=False):
        if shard.whole_experts:
            bank.held = routed, shared = shard.of(bank.routed), shard.of(bank.shared)
            held += range(first + routed.start, first + routed.end)
            held += range(first + bank.routed + shared.start, first + bank.routed + shared.end)
            _resize(bank, "gate_up", {0: routed.size + shared.size})
            _resize(bank, "down", {0: routed.size + shared.size})
        else:
            bank.width_cut = cut = shard.of(bank.down.shape[2])
            _resize(bank, "gate_up", {1: 2 * cut.size})
            _resize(bank, "down", {2: cut.size})
    if held:
        layer.spread = True
        layer.held = nn.Buffer(torch.tensor(held, device="cpu"), persistent=False)


def _cut_fused(layer: Linear, cuts: Mapping[str, Cut]) -> None:
    layer.parts = {part: cut.size for part, cut in cuts.items()}
    for name, _ in list(layer.named_parameters()):
        _resize(layer, name, {0: sum(layer.parts.values())})
    layer.__dict__["cuts"] = cuts


def _cut_inputs(layer: Linear, cut: Cut) -> None:
    _resize(layer, "weight", {1: cut.size})
    cuts = {"weight": cut.across(1)}
    if layer.bias is not None and cut.start:  # Rank 0 alone adds it.
        cuts["bias"], layer.bias = Cut(0, 0, 0, len(layer.bias)), None
    layer.__dict__["cuts"] = cuts


def _resize(module: nn.Module, name: str, sizes: Mapping[int, int]) -> None:
    old = getattr(module, name)
    shape = [sizes.get(dim, size) for dim, size in enumerate(old.shape)]
    setattr(module, name, nn.Parameter(old.new_empty(shape), requires_grad=False))
