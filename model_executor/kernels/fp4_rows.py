"""Dot products of `kernels.fp4`'s rows with one input."""

from __future__ import annotations

from model_executor.kernels.backend import constant, tl, triton
from model_executor.kernels.fp4 import (
    UNIT,
    as_floats,
    bfloat16_loss,
    bfloat16_scales,
    float_scales,
    load_factors,
    pair_of,
    row_scales,
    scaled,
)
from model_executor.kernels.fragments import diagonal, multiply_fragments
from model_executor.kernels.int4_rows import eight_inputs, load_units, quarters

_UNIT = constant(UNIT)


@triton.jit
def _dot_on_tensor_cores(
    x_ptrs: tl.tensor, words: tl.tuple, scales: tl.tensor, first: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """[rows, units], where only the sum of a row counts. It takes far fewer instructions than float32."""
    AT_ONCE: tl.constexpr = scales.shape[1]
    word = tl.arange(0, 4 * AT_ONCE)[None, :]
    place = (first + word // 4) * (_UNIT // 2) + word % 4
    x_ptrs = x_ptrs.to(tl.pointer_type(tl.int32))[:, None] + place
    by_block, zero = bfloat16_scales(scales), tl.zeros(scales.shape, tl.float32)
    even, odd = zero, zero
    for half in tl.static_range(2):
        sums = (zero, zero, even, odd)  # The words 0 and 2 add up in the upper rows, and the others go on in the lower.
        for index in tl.static_range(4):
            x = tl.load(x_ptrs + 4 * index, place + 4 * index < INPUTS // 2, 0)
            x = quarters(tl.reshape(x, (x.shape[0], AT_ONCE, 4)))
            scale = by_block[index // 2]
            sums = multiply_fragments(
                x, scaled(pair_of(words[half], index), scale), scaled(pair_of(words[half + 2], index), scale), sums
            )
        even, odd = sums[2 * half], sums[2 * half + 1]
    return diagonal(even, odd) * bfloat16_loss(scales.dtype)


@triton.jit
def _dot_in_float32(
    x_ptrs: tl.tensor, words: tl.tuple, scales: tl.tensor, first: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """[rows, units]."""
    AT_ONCE: tl.constexpr = scales.shape[1]
    by_block = float_scales(scales)
    column = (first + tl.arange(0, 8 * AT_ONCE) // 8) * _UNIT + tl.arange(0, 8 * AT_ONCE) % 8
    product = tl.zeros(scales.shape, tl.float32)
    for index in tl.static_range(4):
        x, total = eight_inputs(x_ptrs, column + 8 * index, INPUTS), tl.zeros_like(product)
        for word in tl.static_range(4):
            even, odd = as_floats(pair_of(words[word], index))
            total += even * x[2 * word]
            total += odd * x[2 * word + 1]
        product += total * by_block[index // 2]
    return product


@triton.jit
def dot_fp4_rows(
    x_ptrs: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor,
    INPUTS: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `dot_int4_rows`."""
    N: tl.constexpr = row.shape[0]
    UNITS: tl.constexpr = (INPUTS + _UNIT - 1) // _UNIT
    AT_ONCE: tl.constexpr = K // _UNIT
    factors = load_factors(scales_ptr, row, INPUTS)
    SCALES: tl.constexpr = row_scales(scales_ptr.dtype.element_ty, UNITS)
    blocks = load_units(data_ptr, scales_ptr, row, UNITS, 1, SCALES, AT_ONCE, OVERLAP)
    product = tl.zeros((N, AT_ONCE), tl.float32)
    for first in tl.static_range(0, UNITS, AT_ONCE):
        words = quarters(tl.reshape(blocks[first // AT_ONCE * 2], (N, AT_ONCE, 4)))
        scales = tl.reshape(blocks[first // AT_ONCE * 2 + 1], (N, AT_ONCE))
        if x_ptrs.dtype.element_ty == tl.bfloat16 and INPUTS % 8 == 0:
            product += _dot_on_tensor_cores(x_ptrs, words, scales, first, INPUTS)
        else:
            product += _dot_in_float32(x_ptrs, words, scales, first, INPUTS)
    return tl.sum(product, 1) * factors
