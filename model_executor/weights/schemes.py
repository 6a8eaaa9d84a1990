"""How float weights are rounded to packed ones."""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.core.registry import register_scheme
from model_executor.kernels import fp4
from model_executor.kernels.packed import Packed

_SMALLEST_SCALE = 1e-30  # for weights that are all zero


class Scheme:
    def quantize(self, rows: Tensor) -> Packed:
        """Float32 rows [n, inputs], which must not be changed. Rows arrive in any batches, so each stands alone."""
        raise NotImplementedError


@dataclass(frozen=True)
class _Symmetric(Scheme):
    """A byte for each weight, and a scale for each row or each `group` of inputs."""

    dtype: ClassVar[torch.dtype]
    largest: ClassVar[int]
    group: int | None = None

    def quantize(self, rows: Tensor) -> Packed:
        inputs = rows.shape[1]
        groups = _grouped(rows, self.group or inputs)
        scales = (groups.abs().amax(-1, keepdim=True) / self.largest).clamp_(min=_SMALLEST_SCALE)
        values = (groups / scales).flatten(1)[:, :inputs]
        data = (values if self.dtype.is_floating_point else values.round_()).to(self.dtype)
        return Packed(data.contiguous(), scales[..., 0], inputs, self.group)


@register_scheme("int8")
class Int8(_Symmetric):
    dtype, largest = torch.int8, 127


@register_scheme("fp8")
class Fp8(_Symmetric):
    dtype, largest = torch.float8_e4m3fn, 448


@register_scheme("int4")
@dataclass(frozen=True)
class Int4(Scheme):
    group: int = 128

    def quantize(self, rows: Tensor) -> Packed:
        groups = _grouped(rows, self.group)
        low, high = groups.aminmax(dim=-1, keepdim=True)
        low, high = low.clamp(max=0), high.clamp(min=0)  # The zero must be one of the 16 levels.
        # A 16-bit kernel rounds the scale to its own dtype, so the scale is one that loses nothing there.
        scales = ((high - low) / 15).clamp_(min=_SMALLEST_SCALE).bfloat16().float()
        zeros = (-low / scales).round_().clamp_(0, 15)
        values = (groups / scales).round_().add_(zeros).clamp_(0, 15)
        return Packed.from_int4(values.flatten(1)[:, : rows.shape[1]], scales[..., 0], zeros[..., 0], self.group)


@register_scheme("mxfp4")
@dataclass(frozen=True)
class Mxfp4(Scheme):
    """The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, times the least power of two that clips none of a group's."""

    def quantize(self, rows: Tensor) -> Packed:
        groups = _grouped(rows, fp4.UNIT)
        largest = groups.abs().amax(-1, keepdim=True).clamp_(min=_SMALLEST_SCALE)
        exponents = (largest / 6).log2_().ceil_()
        scales = (exponents[..., 0] + 127).to(torch.uint8)
        return Packed.from_mxfp4(_e2m1_pairs(groups / exponents.exp2()), scales, rows.shape[1])


@register_scheme("nvfp4")
@dataclass(frozen=True)
class Nvfp4(Scheme):
    """The same magnitudes, times an E4M3 scale for each 16 inputs, times a factor that gives the largest scale 448."""

    def quantize(self, rows: Tensor) -> Packed:
        blocks = _grouped(rows, fp4.NVFP4_BLOCK)
        wanted = blocks.abs().amax(-1) / 6
        factors = (wanted.amax(-1, keepdim=True) / 448).clamp_(min=_SMALLEST_SCALE)
        scales = (wanted / factors).clamp_(2.0**-9, 448).to(torch.float8_e4m3fn)
        pairs = _e2m1_pairs(blocks / (scales.float() * factors)[..., None])
        return Packed.from_nvfp4(pairs, scales, factors, rows.shape[1])


def _e2m1_pairs(groups: Tensor) -> Tensor:
    """[rows, groups, size] -> the nearest values, two to a byte with the first in its low half."""
    halfway = groups.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    magnitudes = torch.bucketize(groups.abs().contiguous(), halfway, out_int32=True)
    codes = (magnitudes + 8 * (groups < 0)).to(torch.uint8).flatten(1)
    return codes[:, ::2] | codes[:, 1::2] << 4


def _grouped(rows: Tensor, size: int) -> Tensor:
    padding = -rows.shape[1] % size
    return (F.pad(rows, (0, padding)) if padding else rows).unflatten(1, (-1, size))
