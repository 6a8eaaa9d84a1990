"""Quantised weights: how they lie in memory, and how PyTorch and a Triton product unpack them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.backend import tl, triton

FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "int4"}
GROUPS = (32, 64, 128)  # the group sizes that the kernels take


@dataclass(frozen=True)
class Packed:
    """Weights [..., outputs, inputs] as (data - zero) * scale, with a scale for each row or each `group` of inputs.

    The dtype of `data` names the format. int8 and fp8 have a byte for each weight, and no zero. int4 always has groups,
    padded to full size: byte j of a group holds its weight j in the low half and its weight j + group / 2 in the high
    half. Its zero, 0 to 15, replaces the four lowest bits of the scale, so that a kernel gets both with one load.
    """

    data: Tensor
    scales: Tensor  # [..., outputs, groups], float32
    inputs: int
    group: int | None = None

    @classmethod
    def from_int4(cls, values: Tensor, scales: Tensor, zeros: Tensor, group: int) -> Packed:
        """From integers 0 to 15: `values` [..., outputs, inputs], and `scales` and `zeros` [..., outputs, groups]."""
        inputs = values.shape[-1]
        low, high = F.pad(values.to(torch.uint8), (0, -inputs % group)).unflatten(-1, (-1, 2, group // 2)).unbind(-2)
        marked = scales.float().contiguous().view(torch.int32) & -16 | zeros.int()
        return cls((low | high << 4).flatten(-2), marked.view(torch.float32), inputs, group)

    @property
    def format(self) -> str:
        return FORMATS[self.data.dtype]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-1], self.inputs))

    def map(self, change: Callable[[Tensor], Tensor]) -> Packed:
        """Apply to data and scales alike something that leaves the last axis alone."""
        return replace(self, data=change(self.data), scales=change(self.scales))

    def __getitem__(self, index: int | slice | tuple[int | slice, ...]) -> Packed:
        return self.map(lambda tensor: tensor[index])

    def __len__(self) -> int:
        return self.data.shape[0]

    def unpack(self, dtype: torch.dtype) -> Tensor:
        scales, groups = self.scales, self.scales.shape[-1]
        if self.format == "int4":
            pairs, marked = self.data.unflatten(-1, (groups, -1)), scales.view(torch.int32)
            values = torch.cat([pairs & 15, pairs >> 4], dim=-1).float() - (marked & 15)[..., None]
            scales = (marked & -16).view(torch.float32)
        else:
            values = self.data.float() if self.format == "int8" else _fp8_values(self.data)
            if self.group and self.inputs % self.group:
                values = F.pad(values, (0, groups * self.group - self.inputs))
            values = values.unflatten(-1, (groups, -1))
        return values.mul_(scales[..., None]).flatten(-2)[..., : self.inputs].to(dtype)


Weight = Tensor | Packed


def _fp8_values(data: Tensor) -> Tensor:
    """A CPU converts fp8 one value at a time. Its bits, moved, are a float16 that is 256 times too small."""
    bits = data.view(torch.int8).short()
    return ((bits << 7) & ~0x4000).view(torch.float16).float().mul_(256)


@triton.jit
def _nibbles(values: tl.tensor, zero: tl.tensor, scale: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Converting integers is slow, so they are written into the last bits of a float whose step is 1."""
    if DTYPE == tl.float32:
        return (values.to(DTYPE) - zero.to(DTYPE)) * scale
    else:
        BASE: tl.constexpr = 0x4300 if DTYPE == tl.bfloat16 else 0x6400  # 128 and 1024
        shifted_zero = (zero.to(tl.int16) | BASE).to(DTYPE, bitcast=True)
        return ((values.to(tl.int16) | BASE).to(DTYPE, bitcast=True) - shifted_zero) * scale.to(DTYPE)


@triton.jit
def _columns(x_ptrs: tl.tensor, live: tl.tensor, first: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr) -> tl.tensor:
    """Inputs [first, first + K) of the live rows, as [K, rows]."""
    column, inside = first + tl.arange(0, K)[None, :], live[:, None]
    if INPUTS % 128:
        inside = inside & (column < INPUTS)
    return tl.load(x_ptrs[:, None] + column, inside, 0.0).T


@triton.jit
def packed_product(
    x_ptrs: tl.tensor, live: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, weight_row: tl.tensor,
    INPUTS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows x_ptrs [M] times the packed rows weight_row [N] -> [M, N]. fp8 data is passed as int8.

    The weights are the left operand, because that one may stay in the registers where it was unpacked.
    """
    K: tl.constexpr = 128 if GROUP is None else GROUP
    STEPS: tl.constexpr = (INPUTS + K - 1) // K
    DTYPE: tl.constexpr = x_ptrs.dtype.element_ty
    product = tl.zeros((weight_row.shape[0], x_ptrs.shape[0]), tl.float32)
    for step in range(STEPS):
        if GROUP is not None:
            scale = tl.load(scales_ptr + weight_row * STEPS + step)[:, None]
        if FORMAT == "int4":
            pairs = tl.load(data_ptr + (weight_row[:, None] * STEPS + step) * (K // 2) + tl.arange(0, K // 2)[None, :])
            marked = scale.to(tl.int32, bitcast=True)
            zero, scale = marked & 15, (marked & -16).to(tl.float32, bitcast=True)
            x = _columns(x_ptrs, live, step * K, INPUTS, K // 2)
            product = tl.dot(_nibbles(pairs & 15, zero, scale, DTYPE), x, product, input_precision="ieee")
            x = _columns(x_ptrs, live, step * K + K // 2, INPUTS, K // 2)
            product = tl.dot(_nibbles(pairs >> 4, zero, scale, DTYPE), x, product, input_precision="ieee")
        else:
            column = step * K + tl.arange(0, K)[None, :]
            pointers = data_ptr + weight_row[:, None] * INPUTS + column
            weight = tl.load(pointers) if INPUTS % K == 0 else tl.load(pointers, column < INPUTS, 0)
            if FORMAT == "fp8":  # As in `_fp8_values`, which also works on cards that know no fp8.
                weight = ((weight.to(tl.int16) << 7) & -0x4001).to(tl.float16, bitcast=True) * 256
            weight = weight.to(DTYPE)
            if GROUP is not None:
                weight *= scale.to(DTYPE)
            product = tl.dot(weight, _columns(x_ptrs, live, step * K, INPUTS, K), product, input_precision="ieee")
    if GROUP is None:
        product *= tl.load(scales_ptr + weight_row)[:, None]
    return product.T
