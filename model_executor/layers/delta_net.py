"""The gated delta net: attention's stand-in, which keeps a memory of one size however long the sequence is."""

import torch
from torch import Tensor, nn

from model_executor.core.batch import Batch
from model_executor.core.cache_spec import State
from model_executor.core.errors import ConfigError
from model_executor.core.registry import register_layer
from model_executor.kernels.delta_net import DeltaStates, DeltaWeights, delta_net, keep_rows, try_rows
from model_executor.kernels.rope import Rotation
from model_executor.layers.base import Float32Layer, Layer, parameter, product
from model_executor.layers.dense import Linear, has_plain_products
from model_executor.weights.packed_weight import PackedView, rearranged, view_of
from model_executor.weights.sharding import Shard, resize
from model_executor.weights.slots import Cut, Joined, Slot, Slots, prefixed, slots_of

_LARGEST_HEAD = 256  # A kernel holds a head's memory in registers.


class _Vectors(Float32Layer):
    def __init__(self, value_heads: int, value_dim: int) -> None:
        super().__init__()
        self.log_rate = parameter(value_heads, dtype=torch.float32)
        self.bias = parameter(value_heads, dtype=torch.float32)
        self.norm = parameter(value_dim, fill=1.0, dtype=torch.float32)


@register_layer("gated_delta_net")
class GatedDeltaNet(Layer):
    """Each value head has a memory [value_dim, key_dim]. A token lets it fade, corrects it at its key, and queries it.

    Queries, keys and values first pass a causal convolution of so many `taps`. All weights lie key head by key head.
    So do a `grouped` checkpoint's `in_proj_qkvz` and `in_proj_ba`. Any other has `in_proj_qkv`, with all queries,
    all keys and all values, and `in_proj_z`, `in_proj_b` and `in_proj_a`.
    """

    activation = "silu"
    cut: Cut | None = None  # this rank's key heads

    def __init__(
        self,
        hidden_size: int,
        key_heads: int,
        value_heads: int,
        key_dim: int,
        value_dim: int,
        *,
        taps: int = 4,
        eps: float = 1e-6,
        grouped: bool = False,
    ) -> None:
        super().__init__()
        sizes_fit = min(key_heads, value_heads, key_dim, value_dim) > 0 and max(key_dim, value_dim) <= _LARGEST_HEAD
        if not sizes_fit or value_heads % key_heads or taps < 2:
            raise ConfigError(
                f"A gated delta net cannot have {key_heads} key heads of {key_dim}, {value_heads} value heads of "
                f"{value_dim} and {taps} taps. The key heads must divide the value heads, a head can be up to "
                f"{_LARGEST_HEAD} wide, and the convolution needs 2 taps or more."
            )
        self.key_heads, self.ratio = key_heads, value_heads // key_heads
        self.key_dim, self.value_dim = key_dim, value_dim
        self.eps, self.grouped = eps, grouped
        channels = 2 * key_dim + self.ratio * value_dim
        self.qkvz_proj = Linear(hidden_size, key_heads * channels + value_heads * value_dim)
        self.ba = parameter(2 * value_heads, hidden_size)  # Never quantised: its errors would add up in the memory.
        self.taps = parameter(taps, key_heads, channels)
        self.vectors = _Vectors(value_heads, value_dim)
        self.out_proj = Linear(value_heads * value_dim, hidden_size)

    def cache_spec(self) -> tuple[State, State]:
        taps, *channels = self.taps.shape
        memory = self.key_heads, self.ratio, self.value_dim, self.key_dim
        return State((taps - 1, *channels)), State(memory, torch.float32)

    def forward(self, x: Tensor, rotation: Rotation | None, batch: Batch) -> Tensor:
        """Called as attention is. It needs no positions."""
        qkvz = self.qkvz_proj(x).view(x.shape[0], self.key_heads, -1)
        ba = self.low_ranks["ba"].linear(x, self.ba) if self.low_ranks else product(x, self.ba)
        ba = ba.view(x.shape[0], self.key_heads, -1)
        if batch.sequences.width > 1:
            aside = self._qkvz_aside, self._ba_aside
            return self.out_proj(try_rows(qkvz, ba, *self._operands(batch), aside).flatten(1))
        return self.out_proj(delta_net(qkvz, ba, *self._operands(batch), batch.sequences).flatten(1))

    def allow_drafts(self, rows: int) -> None:
        """A step with drafts, of up to so many rows, leaves the states as they are until `keep_rows`."""
        sizes = self.qkvz_proj.weight.shape[0], len(self.ba)
        qkvz, ba = (self.ba.new_zeros(rows, self.key_heads, size // self.key_heads) for size in sizes)
        self._qkvz_aside, self._ba_aside = (nn.Buffer(rows, persistent=False) for rows in (qkvz, ba))

    def keep_rows(self, batch: Batch, accepted: Tensor) -> None:
        qkvz, ba = (rows[: len(accepted) * batch.sequences.width] for rows in (self._qkvz_aside, self._ba_aside))
        keep_rows(qkvz, ba, *self._operands(batch), accepted)

    def _operands(self, batch: Batch) -> tuple[DeltaWeights, DeltaStates]:
        weights = DeltaWeights(self.taps, self.vectors.log_rate, self.vectors.bias, self.vectors.norm, self.eps)
        inputs, memories = batch.cache(self, 0), batch.cache(self, 1)
        return weights, DeltaStates(inputs.tensors[0], inputs.slots, memories.tensors[0], memories.slots)

    def working_width(self) -> int:
        return 3 * self.qkvz_proj.weight.shape[0]

    @property
    def can_split(self) -> bool:
        return has_plain_products(self)

    def uneven_sizes(self, shard: Shard) -> list[str]:
        return shard.not_dividing({f"{self.key_heads} key heads of the delta net": self.key_heads})

    def split(self, shard: Shard) -> None:
        cut = shard.of(self.key_heads)
        self.qkvz_proj.keep_outputs(cut.scaled(self.qkvz_proj.weight.shape[0] // self.key_heads))
        self.out_proj.keep_inputs(cut.scaled(self.ratio * self.value_dim))
        resize(self, "ba", {0: 2 * self.ratio * cut.size})
        resize(self, "taps", {1: cut.size})
        for name in ("log_rate", "bias"):
            resize(self.vectors, name, {0: self.ratio * cut.size})
        self.cut, self.key_heads = cut, cut.size
        shard.add_up_outputs(self)

    def checkpoint_slots(self) -> Slots:
        slots: Slots = {
            "A_log": Slot.of(self.vectors.log_rate.data, self._cut_of(self.ratio)),
            "dt_bias": Slot.of(self.vectors.bias.data, self._cut_of(self.ratio)),
            "norm.weight": Slot.of(self.vectors.norm.data),
        }
        slots |= prefixed("out_proj.", slots_of(self.out_proj))
        channels = self.taps.data.flatten(1).T[:, None]
        slots |= _joined("conv1d", self._parts(channels, self._convolved_sizes()))
        return slots | self._projection_slots()

    def _projection_slots(self) -> Slots:
        qkvz, ba = view_of(self.qkvz_proj.weight), self.ba.data
        sizes = [*self._convolved_sizes(), self.ratio * self.value_dim]
        if self.grouped:
            return {
                "in_proj_qkvz.weight": Slot.of(qkvz, self._cut_of(sum(sizes))),
                "in_proj_ba.weight": Slot.of(ba, self._cut_of(2 * self.ratio)),
            }
        *qkv, z = self._parts(qkvz, sizes)
        b, a = self._parts(ba, [self.ratio, self.ratio])
        return _joined("in_proj_qkv", qkv) | {"in_proj_z.weight": z, "in_proj_b.weight": b, "in_proj_a.weight": a}

    def _convolved_sizes(self) -> list[int]:
        return [self.key_dim, self.key_dim, self.ratio * self.value_dim]

    def _cut_of(self, rows_in_head: int) -> Cut | None:
        return None if self.cut is None else self.cut.scaled(rows_in_head)

    def _parts(self, rows: Tensor | PackedView, sizes: list[int]) -> list[Slot]:
        """Each key head has so many rows of each part. A slot takes one part's rows of all heads."""
        by_head = rearranged(rows, lambda tensor: tensor.unflatten(0, (self.key_heads, -1)))
        heads = self.key_heads if self.cut is None else self.cut.whole
        slots, first = [], 0
        for size in sizes:
            view = by_head[:, first : first + size]
            slots.append(Slot(view, (heads * size, *rows.shape[1:]), cut=self._cut_of(size)))
            first += size
        return slots


def _joined(name: str, qkv: list[Slot]) -> Slots:
    parts = {f"{name}.{letter}.weight": slot for letter, slot in zip("qkv", qkv, strict=True)}
    shape = sum(slot.shape[0] for slot in qkv), *qkv[0].shape[1:]
    return {**parts, f"{name}.weight": Joined(tuple(parts), shape)}
