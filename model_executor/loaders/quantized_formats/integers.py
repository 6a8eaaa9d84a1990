"""Integer weights that lie several to an int32, with scales for groups of any size, in the kernels' layouts."""

from dataclasses import dataclass

import torch
from torch import Tensor

from model_executor.kernels.packed import GROUPS, Packed
from model_executor.weights.schemes import Int4, Int8, Scheme


@dataclass(frozen=True)
class Integers:
    bits: int  # 4 or 8
    group: int | None  # as stored; None is a whole row

    @property
    def per_word(self) -> int:
        return 32 // self.bits

    @property
    def middle(self) -> int:
        """The zero of a symmetric weight."""
        return 1 << (self.bits - 1)

    @property
    def scheme(self) -> Scheme:
        return Int4(self._kernel_group) if self.bits == 4 else Int8(self.byte_group)

    @property
    def byte_group(self) -> int | None:
        """The kernels' group for values of a byte each, which need none."""
        return self.group and self._kernel_group

    def groups(self, inputs: int) -> int:
        return -(-inputs // (self.group or inputs))

    def unpack(self, words: Tensor) -> Tensor:
        """[rows, words] -> uint8 [rows, values], each word's lowest bits first."""
        values = words.reshape(-1).contiguous().view(torch.uint8).view(*words.shape[:-1], -1)  # A row may be one word.
        return values if self.bits == 8 else torch.stack([values & 15, values >> 4], dim=-1).flatten(-2)

    def packed(self, values: Tensor, scales: Tensor, zeros: Tensor | None = None) -> Packed:
        """Unsigned `values` [outputs, inputs] less `zeros`, times `scales`. Only 4 bits can have zeros of their own."""
        if self.bits == 8:
            return self.packed_bytes((values ^ self.middle).view(torch.int8), scales)
        zeros = torch.full_like(scales, self.middle, dtype=torch.uint8) if zeros is None else zeros
        scales, zeros = (self._regrouped(each, values.shape[-1]) for each in (scales, zeros))
        return Packed.from_int4(values, scales, zeros, self._kernel_group)

    def packed_bytes(self, values: Tensor, scales: Tensor) -> Packed:
        """From int8 or fp8 `values`."""
        inputs = values.shape[-1]
        if self.group is None:
            return Packed(values, scales.float(), inputs)
        return Packed(values, self._regrouped(scales, inputs).float(), inputs, self._kernel_group)

    @property
    def _kernel_group(self) -> int:
        return min(self.group or GROUPS[-1], GROUPS[-1])

    def _regrouped(self, by_group: Tensor, inputs: int) -> Tensor:
        """A group that is larger than the kernels' becomes several with the same scale."""
        starts = torch.arange(0, inputs, self._kernel_group, device=by_group.device)
        return by_group[..., starts // (self.group or inputs)]
