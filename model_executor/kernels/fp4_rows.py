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
from model_executor.kernels.int4_rows import eight_inputs, load_units, quarters

_UNIT = constant(UNIT)


@triton.jit
def _multiply(x: tl.tuple, first: tl.tensor, second: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """One step of the tensor cores: the upper rows get x[0] and x[2] times the pairs, and the lower x[1] and x[3]."""
    return tl.inline_asm_elementwise(
        """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
           {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};""",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", [x[0], x[1], x[2], x[3], first, second, sums[0], sums[1], sums[2], sums[3]],
        dtype=(tl.float32, tl.float32, tl.float32, tl.float32), is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _diagonal(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Lane 4g + t holds the columns 2t and 2t + 1 of a product's row g. All but column g become zero."""
    return tl.inline_asm_elementwise(
        """{ .reg .b32 lane, row, column; .reg .pred own; mov.u32 lane, %laneid;
             shr.u32 row, lane, 2; shl.b32 column, lane, 1; and.b32 column, column, 6;
             setp.eq.u32 own, row, column; selp.f32 $0, $1, 0f00000000, own; add.u32 column, column, 1;
             setp.eq.u32 own, row, column; selp.f32 $0, $2, $0, own; }""",
        "=&f,f,f", [even, odd], dtype=tl.float32, is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def _dot_on_tensor_cores(
    x_ptrs: tl.tensor, words: tl.tuple, scales: tl.tensor, first: tl.constexpr, INPUTS: tl.constexpr
) -> tl.tensor:
    """[rows, units], where only the sum of a row counts. It takes far fewer instructions than float32.

    The tensor cores multiply what each four lanes hold of one operand with what every four hold of the other. So the
    diagonal has each four's own dot product, which needs neighbouring lanes to hold units of the same row.
    """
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
            sums = _multiply(
                x, scaled(pair_of(words[half], index), scale), scaled(pair_of(words[half + 2], index), scale), sums
            )
        even, odd = sums[2 * half], sums[2 * half + 1]
    return _diagonal(even, odd) * bfloat16_loss(scales.dtype)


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
