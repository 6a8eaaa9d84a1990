"""Quantised weights: how they lie in memory, and how PyTorch and a Triton product unpack them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels import fp4
from model_executor.kernels.backend import tl, triton
from model_executor.kernels.fp4 import dot_fp4, finish_fp4, is_fp4, load_fp4

FORMATS = {torch.int8: "int8", torch.float8_e4m3fn: "fp8", torch.uint8: "int4"}
_FOUR_BIT_FLOATS = {torch.uint8: "mxfp4", torch.int16: "nvfp4"}  # by the dtype of the scales
GROUPS = (32, 64, 128)  # the group sizes that the kernels take


@dataclass(frozen=True)
class Packed:
    """Weights [..., outputs, inputs] as (data - zero) * scale, with a scale for each row or each `group` of inputs.

    The dtype of `data` names the format. int8 and fp8 have a byte for each weight, and no zero. int4 always has groups,
    padded to full size: byte j of a group holds its weight j in the low half and its weight j + group / 2 in the high
    half. Its zero, 0 to 15, replaces the four lowest bits of the scale, so that a kernel gets both with one load.
    Scales that are bytes make it mxfp4 instead, and int16 ones nvfp4. Their groups are the units of `kernels.fp4`.
    """

    data: Tensor
    scales: Tensor  # [..., outputs, groups], float32 except in mxfp4 and nvfp4
    inputs: int
    group: int | None = None

    @classmethod
    def from_int4(cls, values: Tensor, scales: Tensor, zeros: Tensor, group: int) -> Packed:
        """From integers 0 to 15: `values` [..., outputs, inputs], and `scales` and `zeros` [..., outputs, groups]."""
        inputs = values.shape[-1]
        padded = F.pad(values.to(torch.uint8), (0, -inputs % group))
        low, high = padded.unflatten(-1, (-1, 2, group // 2)).unbind(-2)
        marked = scales.float().contiguous().view(torch.int32) & -16 | zeros.int()
        return cls((low | high << 4).flatten(-2), marked.view(torch.float32), inputs, group)

    @classmethod
    def from_mxfp4(cls, pairs: Tensor, scales: Tensor, inputs: int) -> Packed:
        """As published: bytes of two values, and a byte of `scales` for each 32."""
        return cls(fp4.arranged(pairs), scales, inputs, fp4.UNIT)

    @classmethod
    def from_nvfp4(cls, pairs: Tensor, scales: Tensor, factors: Tensor, inputs: int) -> Packed:
        """As published: bytes of two values, E4M3 `scales` for each 16, and float32 `factors` for rows or for all."""
        by_unit = F.pad(scales.view(torch.uint8), (0, scales.shape[-1] % 2)).contiguous().view(torch.int16)
        return cls(fp4.arranged(pairs), fp4.with_factors(by_unit, factors), inputs, fp4.UNIT)

    @property
    def format(self) -> str:
        return _FOUR_BIT_FLOATS.get(self.scales.dtype) or FORMATS[self.data.dtype]

    @property
    def is_fp4(self) -> bool:
        """Whether it lies as `kernels.fp4` says."""
        return self.scales.dtype in _FOUR_BIT_FLOATS

    @property
    def per_byte(self) -> int:
        return 2 if self.data.dtype == torch.uint8 else 1

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.data.shape[:-1], self.inputs))

    def map(self, change: Callable[[Tensor], Tensor]) -> Self:
        """Apply to data and scales alike something that leaves the last axis alone."""
        return replace(self, data=change(self.data), scales=change(self.scales))

    def map_inputs(self, change: Callable[[Tensor, int], Tensor], inputs: int) -> Packed:
        """Cut the last axis between groups, to `inputs`. `change` is told how many inputs an element stands for."""
        data = change(self.data, self.per_byte)
        if self.group is None:
            return Packed(data, _for_rows_of(data, self.scales), inputs)
        if self.format != "nvfp4":
            return Packed(data, change(self.scales, self.group), inputs, self.group)
        by_unit, factors = fp4.without_factors(self.scales)
        scales = fp4.with_factors(change(by_unit, self.group), _for_rows_of(data, factors))
        return Packed(data, scales, inputs, self.group)

    def __getitem__(self, index: int | slice | Tensor | tuple[int | slice, ...]) -> Packed:
        return self.map(lambda tensor: tensor[index])

    def __len__(self) -> int:
        return self.data.shape[0]

    def unpack(self, dtype: torch.dtype) -> Tensor:
        if self.is_fp4:
            return fp4.fp4_values(self.data, self.scales)[..., : self.inputs].to(dtype)
        scales = self.scales
        groups = scales.shape[-1]
        if self.format == "int4":
            pairs = self.data.unflatten(-1, (groups, -1))
            marked = scales.view(torch.int32)
            values = torch.cat([pairs & 15, pairs >> 4], dim=-1).float() - (marked & 15)[..., None]
            scales = (marked & -16).view(torch.float32)
        else:
            values = self.data.float() if self.format == "int8" else _fp8_values(self.data)
            if self.group and self.inputs % self.group:
                values = F.pad(values, (0, groups * self.group - self.inputs))
            values = values.unflatten(-1, (groups, -1))
        return values.mul_(scales[..., None]).flatten(-2)[..., : self.inputs].to(dtype)


Weight = Tensor | Packed


def storage(weight: Weight) -> tuple[Tensor, Tensor | None, str | None, int | None]:
    """The data, scales, format and group that a kernel takes. fp8 goes as int8, which every card can load."""
    if isinstance(weight, Tensor):
        return weight, None, None, None
    kind = weight.format
    data = weight.data.view(torch.int8) if kind == "fp8" else weight.data
    return data, weight.scales, kind, weight.group


def _for_rows_of(data: Tensor, by_row: Tensor) -> Tensor:
    """Where each row has been cut into several, every piece has the row's value."""
    pieces = by_row if data.dim() == by_row.dim() else by_row[..., None]
    return pieces.expand(*data.shape[:-1], 1)


def _fp8_values(data: Tensor) -> Tensor:
    """A CPU converts fp8 one value at a time. Its bits, moved, are a float16 that is 256 times too small."""
    bits = data.view(torch.int8).short()
    return ((bits << 7) & ~0x4000).view(torch.float16).float().mul_(256)


@triton.jit
def unpack_bytes(data: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """int8 or fp8, unscaled.

    Unpacking can take longer than reading, so bfloat16 is spelt out in PTX, two values an instruction.
    """
    if FORMAT == "fp8" and DTYPE == tl.bfloat16:  # Its bits, moved, are a bfloat16 that is 2**120 times too small.
        small = tl.inline_asm_elementwise(
            "{ .reg .b32 a; cvt.u32.u16 a, $1; prmt.b32 a, a, 0, 0x9180; shl.b32 a, a, 4; and.b32 $0, a, 0x87F087F0; }",
            "=r,h", [data], dtype=tl.bfloat16, is_pure=True, pack=2,
        )  # fmt: skip
        return small * tl.full((), 2.0**120, DTYPE)
    elif DTYPE == tl.bfloat16:  # (128 + the low seven bits) - (128, or 256 if the sign is set)
        low, sign = tl.inline_asm_elementwise(
            """{ .reg .b32 a; cvt.u32.u16 a, $2; prmt.b32 a, a, 0x43, 0x4140;
                 and.b32 $0, a, 0xFF7FFF7F; and.b32 $1, a, 0xFF80FF80; }""",
            "=r,=r,h", [data], dtype=(tl.bfloat16, tl.bfloat16), is_pure=True, pack=2,
        )  # fmt: skip
        return low - sign
    elif FORMAT == "fp8":  # as in `_fp8_values`
        return (((data.to(tl.int16) << 7) & -0x4001).to(tl.float16, bitcast=True) * 256).to(DTYPE)
    elif tl.float32 == DTYPE:
        return (data.to(tl.int32) + 0x4B400000).to(DTYPE, bitcast=True) - 12582912.0  # as in `unpack_pairs`
    else:
        return data.to(DTYPE)


@triton.jit
def unpack_pairs(pairs: tl.tensor, marked_scale: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """int4: the scaled weights in the low halves of the bytes, and those in the high halves.

    Converting integers is slow, so they are written into the last bits of a float whose step is 1.
    """
    BITS: tl.constexpr = tl.int32 if DTYPE == tl.float32 else tl.int16
    BASE: tl.constexpr = 0x4B000000 if DTYPE == tl.float32 else 0x4300 if DTYPE == tl.bfloat16 else 0x6400
    if DTYPE == tl.bfloat16:  # The same as below, two values an instruction, which the compiler does not find.
        low, high = tl.inline_asm_elementwise(
            """{ .reg .b32 a; cvt.u32.u16 a, $2; prmt.b32 a, a, 0, 0x4140; lop3.b32 $0, a, 0x000F000F, 0x43004300, 0xEA;
                 shr.u32 a, a, 4; lop3.b32 $1, a, 0x000F000F, 0x43004300, 0xEA; }""",
            "=r,=r,h", [pairs], dtype=(tl.bfloat16, tl.bfloat16), is_pure=True, pack=2,
        )  # fmt: skip
    else:
        low = ((pairs & 15).to(BITS) | BASE).to(DTYPE, bitcast=True)
        high = ((pairs >> 4).to(BITS) | BASE).to(DTYPE, bitcast=True)
    marked = marked_scale.to(tl.int32, bitcast=True)
    zero = ((marked & 15).to(BITS) | BASE).to(DTYPE, bitcast=True)
    scale = (marked & -16).to(tl.float32, bitcast=True).to(DTYPE)
    return (low - zero) * scale, (high - zero) * scale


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
    split: tl.tensor, INPUTS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr,
    SPLITS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Rows x_ptrs [M] times the packed rows weight_row [N] -> [M, N], over one of SPLITS equal parts of the inputs.

    The weights are the left operand, because that one may stay in the registers where it was unpacked.
    """
    FP4: tl.constexpr = is_fp4(FORMAT)
    K: tl.constexpr = 128 if GROUP is None or FP4 else GROUP
    STEPS: tl.constexpr = (INPUTS + K - 1) // K
    DTYPE: tl.constexpr = x_ptrs.dtype.element_ty
    product = tl.zeros((weight_row.shape[0], x_ptrs.shape[0]), tl.float32)
    tl.static_assert(STEPS % SPLITS == 0)
    for index in tl.range(STEPS // SPLITS, loop_unroll_factor=(DEPTH + 63) // 64):
        step = split * (STEPS // SPLITS) + index
        if GROUP == K:
            scale = tl.load(scales_ptr + weight_row * STEPS + step)[:, None]
        if FP4:
            words, scales = load_fp4(data_ptr, scales_ptr, weight_row, step, INPUTS, K)
            product = dot_fp4(words, scales, _columns(x_ptrs, live, step * K, INPUTS, K), product)
        elif FORMAT == "int4":
            pairs = tl.load(data_ptr + (weight_row[:, None] * STEPS + step) * (K // 2) + tl.arange(0, K // 2)[None, :])
            low, high = unpack_pairs(pairs, scale, DTYPE)
            product = tl.dot(low, _columns(x_ptrs, live, step * K, INPUTS, K // 2), product, input_precision="ieee")
            x = _columns(x_ptrs, live, step * K + K // 2, INPUTS, K // 2)
            product = tl.dot(high, x, product, input_precision="ieee")
        else:
            column = step * K + tl.arange(0, K)[None, :]
            pointers = data_ptr + weight_row[:, None] * INPUTS + column
            weight = tl.load(pointers) if INPUTS % K == 0 else tl.load(pointers, column < INPUTS, 0)
            weight = unpack_bytes(weight, FORMAT, DTYPE)
            if GROUP is not None:
                weight *= scale.to(DTYPE)
            product = tl.dot(weight, _columns(x_ptrs, live, step * K, INPUTS, K), product, input_precision="ieee")
    if GROUP is None:
        product *= tl.load(scales_ptr + weight_row)[:, None]
    if FP4:
        product = finish_fp4(product, scales_ptr, weight_row, INPUTS, DTYPE)
    return product.T
