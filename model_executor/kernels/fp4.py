"""Products over four-bit floats (E2M1), in MXFP4 and NVFP4. The two differ only in their scales.

The values are as published, but their bits lie where they are quickest to unpack. A unit of 32 weights is four words,
and word t holds the weights 8j + 2t and 8j + 2t + 1 as its pair j, which is how the tensor cores' threads share them.
A shift and a mask turn a pair into two bfloat16 that are 2 ** 126 times too small: see `pair_of`.

MXFP4's scales are bytes, one for each unit: s stands for 2 ** (s - 127).

NVFP4 has an E4M3 scale for each 16 inputs, and a float32 factor. A row's scales are int16: one for each unit, with the
unit's first scale in its low byte, and then two that hold the factor. Checkpoints have one factor for a tensor, but
several tensors run as one here.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.backend import constant, tl, triton

NVFP4_BLOCK = 16  # inputs that share a scale
UNIT = 32
FACTOR_SIZE = 2  # in int16
_UNIT = constant(UNIT)
_FACTOR_SIZE = constant(FACTOR_SIZE)
_PAIR_BITS = constant(0x81C081C0 - 2**32)
_ALL_BUT_MANTISSAS = constant(0x81808180 - 2**32)
# A large scale times 2 ** 126 would be infinite, so in bfloat16 the weights stay so many powers of two too small.
_NVFP4_LOSS = 8  # Its largest scale is 448.
_MXFP4_LOSS = constant(48)  # Scales from 2 ** -77 to 2 ** 49 are exact, and larger ones give no number.
#: For each pair, the bits of a word that hold its first weight: mantissa, exponent, sign. The second's are 16 further.
_PLACES = ((0, 1, 2, 9), (4, 5, 6, 13), (10, 11, 12, 19), (14, 7, 8, 15))


def arranged(published: Tensor) -> Tensor:
    """Bytes [..., inputs / 2], of two weights each with the first in the low half -> bytes [..., units * 16]."""
    device = published.device
    first = torch.tensor(_PLACES, device=device)
    places = torch.cat([first, (first + 16) % 32], dim=1)
    bits = torch.arange(256, device=device)[:, None] >> torch.arange(8, device=device) & 1
    tables = (bits << places[:, None]).sum(-1).int()  # [pair, byte] -> its part of a word
    pairs = F.pad(published, (0, -published.shape[-1] % (UNIT // 2))).unflatten(-1, (-1, 4, 4)).unbind(-2)
    words = torch.zeros_like(pairs[0], dtype=torch.int32, memory_format=torch.contiguous_format)
    for table, pair in zip(tables, pairs, strict=True):
        words |= table[pair.int()]
    return words.flatten(-2).view(torch.uint8)


def with_factors(unit_scales: Tensor, factors: Tensor) -> Tensor:
    """int16 [..., units], and float32 that broadcasts to [..., 1] -> the rows' scales."""
    by_row = factors.new_empty((*unit_scales.shape[:-1], 1)).copy_(factors)
    return torch.cat([unit_scales, by_row.view(torch.int16)], dim=-1)


def without_factors(scales: Tensor) -> tuple[Tensor, Tensor]:
    """The reverse of `with_factors`."""
    factors = scales[..., -FACTOR_SIZE:].int()
    return scales[..., :-FACTOR_SIZE], (factors[..., :1] & 0xFFFF | factors[..., 1:] << 16).view(torch.float32)


def fp4_values(data: Tensor, scales: Tensor) -> Tensor:
    """-> float32 [..., units * 32]."""
    words = data.contiguous().view(torch.int32).unflatten(-1, (-1, 4))
    rotated = words >> 4 & 0x0FFFFFFF | words << 28
    last = words & _ALL_BUT_MANTISSAS.value | words >> 8 & 0x00400040
    pairs = torch.stack([words << 6, words << 2, rotated, last], dim=-2).bitwise_and_(_PAIR_BITS.value)
    halves = pairs.flatten(-3).view(torch.int16)
    # As float16, since a CPU multiplies subnormal float32 slowly.
    values = (halves & -0x8000 | halves << 3).view(torch.float16).float().mul_(2.0**14)
    if scales.dtype == torch.uint8:
        by_block = (scales.int() << 23).view(torch.float32)
    else:
        unit_scales, factors = without_factors(scales)
        by_block = unit_scales.contiguous().view(torch.float8_e4m3fn).float() * factors
    return values.unflatten(-1, (by_block.shape[-1], -1)).mul_(by_block[..., None]).flatten(-2)


@triton.constexpr_function
def is_fp4(kind: str | None) -> bool:
    return kind in ("mxfp4", "nvfp4")


@triton.constexpr_function
def row_scales(dtype: tl.dtype, units: int) -> int:
    """How many scales of this type a row has."""
    return units if dtype == tl.uint8 else units + FACTOR_SIZE


@triton.constexpr_function
def bfloat16_loss(dtype: tl.dtype) -> float:
    """What a product with `bfloat16_scales` of this type must be multiplied by."""
    return 2.0 ** (_MXFP4_LOSS.value if dtype == tl.uint8 else _NVFP4_LOSS)


@triton.jit
def pair_of(words: tl.tensor, INDEX: tl.constexpr) -> tl.tensor:
    """Two bfloat16 of each word. The four pairs take nine instructions in all."""
    if INDEX < 2:
        return words << (6 - 4 * INDEX) & _PAIR_BITS
    elif INDEX == 2:
        unsigned = words.to(tl.uint32, bitcast=True)
        return (unsigned >> 4 | unsigned << 28).to(tl.int32, bitcast=True) & _PAIR_BITS
    else:
        return words & _ALL_BUT_MANTISSAS | words >> 8 & 0x00400040


@triton.jit
def as_floats(pair: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The two weights, unscaled."""
    first, second = pair << 16, pair & -0x10000
    return first.to(tl.float32, bitcast=True) * 2.0**126, second.to(tl.float32, bitcast=True) * 2.0**126


@triton.jit
def float_scales(scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of each half of a unit. None is negative."""
    bits = scales.to(tl.int32)
    if scales.dtype == tl.uint8:
        both = (bits << 23).to(tl.float32, bitcast=True)
        return both, both
    else:
        first, second = (bits & 0xFF) << 20, (bits & 0xFF00) << 12
        return first.to(tl.float32, bitcast=True) * 2.0**120, second.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def bfloat16_scales(scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Of each half of a unit, times 2 ** 126 / `bfloat16_loss`, and each in both halves of a word."""
    if scales.dtype == tl.uint8:
        both = tl.minimum(scales.to(tl.int32) + (126 - _MXFP4_LOSS), 255) * 0x00800080
        return both, both
    else:
        return _lifted_e4m3(scales)


@triton.jit
def _lifted_e4m3(scales: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each of the two bytes times 2 ** 118. Their bits, moved, are 2 ** 120 times too small."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 a, lift, zero; .reg .b16 low, high; mov.b32 lift, 0x7B007B00; mov.b32 zero, 0x80008000;
             cvt.u32.u16 a, $2; prmt.b32 a, a, 0, 0x4140; shl.b32 a, a, 4;
             fma.rn.bf16x2 a, a, lift, zero; fma.rn.bf16x2 a, a, lift, zero;
             mov.b32 {low, high}, a; mov.b32 $0, {low, low}; mov.b32 $1, {high, high}; }""",
        "=r,=r,h", [scales], dtype=(tl.int32, tl.int32), is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def scaled(pair: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """Both weights times one of the `bfloat16_scales`. The products have six bits, and so are exact."""
    return tl.inline_asm_elementwise(
        "{ .reg .b32 zero; mov.b32 zero, 0x80008000; fma.rn.bf16x2 $0, $1, $2, zero; }",
        "=r,r,r", [pair, scale], dtype=tl.int32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _halves(pair: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pair], dtype=(tl.bfloat16, tl.bfloat16), is_pure=True, pack=1
    )


@triton.jit
def _in_order(pairs: tl.tuple) -> tl.tensor:
    """Four of [rows, units, words, 2] -> [rows, inputs]."""
    joined = tl.join(tl.join(pairs[0], pairs[1]), tl.join(pairs[2], pairs[3]))
    return tl.reshape(tl.permute(joined, (0, 1, 5, 4, 2, 3)), (joined.shape[0], joined.shape[1] * _UNIT))


@triton.jit
def unpack_fp4(words: tl.tensor, scales: tl.tensor, factors: tl.tensor) -> tl.tensor:
    """As `fp4_values`, for what `load_fp4` gives."""
    by_block = float_scales(scales)
    weights = ()  # type: tuple
    for index in tl.static_range(4):
        first, second = as_floats(pair_of(words, index))
        scale = by_block[index // 2] * factors
        weights = weights + (tl.join(first * scale, second * scale),)
    return _in_order(weights)


@triton.jit
def _unpack_bfloat16(words: tl.tensor, scales: tl.tensor) -> tl.tensor:
    """Without the factors, and `bfloat16_loss` times too small."""
    by_block = bfloat16_scales(scales)
    weights = ()  # type: tuple
    for index in tl.static_range(4):
        first, second = _halves(scaled(pair_of(words, index), by_block[index // 2]))
        weights = weights + (tl.join(first, second),)
    return _in_order(weights)


@triton.jit
def load_fp4(
    data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor, step: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The words [N, units, 4] and scales [N, units, 1] of K inputs of the rows [N]. Past a row's end, both are zero."""
    UNITS: tl.constexpr = (INPUTS + _UNIT - 1) // _UNIT
    AT_ONCE: tl.constexpr = K // _UNIT
    word = step * (4 * AT_ONCE) + tl.arange(0, 4 * AT_ONCE)[None, :]
    unit = step * AT_ONCE + tl.arange(0, AT_ONCE)[None, :]
    words_ptrs = data_ptr.to(tl.pointer_type(tl.int32)) + row[:, None] * (4 * UNITS) + word
    scales_ptrs = scales_ptr + row[:, None] * row_scales(scales_ptr.dtype.element_ty, UNITS) + unit
    if UNITS % AT_ONCE:
        words, scales = tl.load(words_ptrs, word < 4 * UNITS, 0), tl.load(scales_ptrs, unit < UNITS, 0)
    else:
        words, scales = tl.load(words_ptrs), tl.load(scales_ptrs)
    return tl.reshape(words, (row.shape[0], AT_ONCE, 4)), scales[:, :, None]


@triton.jit
def load_factors(scales_ptr: tl.tensor, row: tl.tensor, INPUTS: tl.constexpr) -> tl.tensor:
    UNITS: tl.constexpr = (INPUTS + _UNIT - 1) // _UNIT
    pointers = scales_ptr + row * (UNITS + _FACTOR_SIZE) + UNITS
    if scales_ptr.dtype.element_ty == tl.uint8:
        return tl.full(row.shape, 1.0, tl.float32)
    elif UNITS % 2:  # They are not aligned.
        low, high = tl.load(pointers).to(tl.int32), tl.load(pointers + 1).to(tl.int32)
        return (low & 0xFFFF | high << 16).to(tl.float32, bitcast=True)
    else:
        return tl.load(pointers.to(tl.pointer_type(tl.float32)))


@triton.jit
def dot_fp4(words: tl.tensor, scales: tl.tensor, x: tl.tensor, product: tl.tensor) -> tl.tensor:
    """Adds the rows times x [K, M] to product [N, M], which `finish_fp4` completes."""
    if x.dtype == tl.bfloat16:
        return tl.dot(_unpack_bfloat16(words, scales), x, product)
    else:
        return tl.dot(unpack_fp4(words, scales, 1.0).to(x.dtype), x, product, input_precision="ieee")


@triton.jit
def finish_fp4(
    product: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor, INPUTS: tl.constexpr, DTYPE: tl.constexpr
) -> tl.tensor:
    factors = load_factors(scales_ptr, row, INPUTS)
    if DTYPE == tl.bfloat16:
        factors *= bfloat16_loss(scales_ptr.dtype.element_ty)
    return product * factors[:, None]
