"""Products over MXFP4, as it is published: two E2M1 values to a byte, the first in its low half.

Each 32 inputs share a scale, a byte s that stands for 2 ** (s - 127). E2M1 is a sign, two bits of exponent and one of
mantissa. Moved to the ends of a wider float's fields, those bits are the same number, a power of two too small.
"""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import constant, tl, triton
from model_executor.kernels.int4_rows import eight_inputs, load_units, quarters

GROUP = 32
_GROUP = constant(GROUP)
_LIFT = constant(2.0**90)  # Inputs up to 2**37 stay finite, and the products of those down to 2**-89 stay normal.
_RESTORE = constant(2.0**126 / 2.0**90)
_FLOAT32_BITS = constant(0x81C00000 - 2**32)
_FLOAT16_BITS = constant(0x8E00 - 2**16)


def mxfp4_values(data: Tensor, scales: Tensor) -> Tensor:
    """Bytes [..., groups * 16] and [..., groups] -> float32 [..., groups * 32]."""
    codes = torch.stack([data & 15, data >> 4], dim=-1).short().flatten(-2)
    small = ((codes << 9 | codes << 12) & _FLOAT16_BITS.value).view(torch.float16)
    values = small.float().mul_(2.0**14).unflatten(-1, (-1, GROUP))
    factors = (scales.int() << 23).view(torch.float32)
    return values.mul_(factors[..., None]).flatten(-2)


@triton.jit
def _factors(scales: tl.tensor) -> tl.tensor:
    return (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def unpack_mxfp4(pairs: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """As `mxfp4_values`, for a block of rows."""
    codes = tl.interleave(pairs & 15, pairs >> 4).to(tl.int16)
    small = ((codes << 9 | codes << 12) & _FLOAT16_BITS).to(tl.float16, bitcast=True)
    values = tl.reshape(small.to(tl.float32) * 2.0**14, (scales.shape[0], scales.shape[1], _GROUP))
    return tl.reshape(values * _factors(scales)[:, :, None], codes.shape)


@triton.jit
def load_mxfp4(
    data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor, step: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The bytes and scales of K inputs of the rows [N]. Past a row's end, both are zero."""
    GROUPS: tl.constexpr = (INPUTS + _GROUP - 1) // _GROUP
    BYTES: tl.constexpr = GROUPS * _GROUP // 2
    byte = step * (K // 2) + tl.arange(0, K // 2)[None, :]
    group = step * (K // _GROUP) + tl.arange(0, K // _GROUP)[None, :]
    pairs = tl.load(data_ptr + row[:, None] * BYTES + byte, byte < BYTES, 0)
    return pairs, tl.load(scales_ptr + row[:, None] * GROUPS + group, group < GROUPS, 0)


@triton.jit
def dot_mxfp4(pairs: tl.tensor, scales: tl.tensor, x: tl.tensor, product: tl.tensor) -> tl.tensor:
    """Adds the rows times x [K, M] to product [N, M]. In bfloat16, whose range they share, Triton unpacks them."""
    if x.dtype == tl.bfloat16:
        return tl.dot_scaled(pairs, scales, "e2m1", x, None, "bf16", product, fast_math=True)
    else:
        return tl.dot(unpack_mxfp4(pairs, scales).to(x.dtype), x, product, input_precision="ieee")


@triton.jit
def _placed(bits: tl.tensor) -> tl.tensor:
    return (bits & _FLOAT32_BITS).to(tl.float32, bitcast=True)


@triton.jit
def dot_mxfp4_rows(
    x_ptrs: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor,
    INPUTS: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `dot_int4_rows`. A thread takes whole groups, of four words each."""
    N: tl.constexpr = row.shape[0]
    GROUPS: tl.constexpr = (INPUTS + _GROUP - 1) // _GROUP
    AT_ONCE: tl.constexpr = K // _GROUP
    blocks = load_units(data_ptr, scales_ptr, row, GROUPS, 1, GROUPS, AT_ONCE, OVERLAP)
    product = tl.zeros((N, AT_ONCE), tl.float32)
    for first in tl.static_range(0, GROUPS, AT_ONCE):
        words = quarters(tl.reshape(blocks[first // AT_ONCE * 2], (N, AT_ONCE, 4)))
        scales = tl.reshape(blocks[first // AT_ONCE * 2 + 1], (N, AT_ONCE))
        column = (first + tl.arange(0, 8 * AT_ONCE) // 8) * _GROUP + tl.arange(0, 8 * AT_ONCE) % 8
        total = tl.zeros_like(product)
        for eight in tl.static_range(4):
            x = eight_inputs(x_ptrs, column + 8 * eight, INPUTS)
            for index in tl.static_range(4):
                # One product copies a value's bits to both places in a float32 that take some of them.
                two = (words[eight] >> 4 * index) & 0x000F000F
                total += _placed(two * 0x10400000) * (x[index] * _LIFT)
                total += _placed(two * 0x1040) * (x[index + 4] * _LIFT)
        product += total * _RESTORE * _factors(scales)
    return tl.sum(product, 1)
