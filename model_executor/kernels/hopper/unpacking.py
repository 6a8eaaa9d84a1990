"""From packed weights in shared memory to bfloat16 in the registers that the tensor cores take them from.

Lane 4g + t gives those the rows g and g + 8, and of each eight columns the pair 2t and 2t + 1. It reads every fourth
32-bit word. Four-bit floats are stored to suit that, and the other formats need their inputs in `lane_order`.
`kernels.packed` has the arithmetic.
"""

from __future__ import annotations

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from model_executor.kernels import fp4
from model_executor.kernels.hopper.product_parts import K
from model_executor.kernels.hopper.rings import product_layout
from model_executor.kernels.packed import Packed

SET = gl.constexpr(64)  # weight rows
# Each makes two weights `a` of the even bytes of the word $2.
_INT8 = """lop3.b32 b, $2, 0x00800080, 0x43004300, 0xEA; lop3.b32 a, $2, 0x007F007F, 0x43004300, 0xEA;
    sub.rn.bf16x2 a, a, b;"""
_FP8 = """prmt.b32 a, $2, 0, 0xA280; shl.b32 a, a, 4; and.b32 a, a, 0x87F087F0;
    mov.b32 b, 0x7B807B80; mul.rn.bf16x2 a, a, b;"""
_INT4 = "lop3.b32 a, $2, 0x000F000F, 0x43004300, 0xEA; sub.rn.bf16x2 a, a, $4;"
_pair_of = gluon.jit(fp4.pair_of.fn)
_bfloat16_scales = gluon.jit(fp4.bfloat16_scales.fn)


def words_in_block(weight: Packed) -> int:
    """Of each row."""
    return K.value // (8 if weight.is_fp4 else 4)


@gluon.constexpr_function
def steps_in_block(kind: str) -> int:
    """In int4, the same bytes hold both halves of a group."""
    return 2 if kind == "int4" else 1


@gluon.constexpr_function
def _words_layout(words: int) -> Any:
    return gl.DistributedLinearLayout(
        reg_bases=[[8, 0], *([0, column] for column in (4, 8) if column < words)],
        lane_bases=[[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[SET.value, words],
    )


@gluon.constexpr_function
def _instructions(kind: str, scaled: bool) -> str:
    """With the two weights' scales in $3."""
    unpacking = {"int8": _INT8, "fp8": _FP8, "int4": _INT4}.get(kind, "mov.b32 a, $2;")
    scaling = "mul.rn.bf16x2 a, a, $3;" if scaled else ""
    return f"{{ .reg .b32 a, b; {unpacking} {scaling} mov.b32 {{$0, $1}}, a; }}"


@gluon.jit
def _pairs(operands: gl.tuple, CONSTRAINTS: gl.constexpr, FORMAT: gl.constexpr) -> gl.tensor:
    """[rows, words] -> [rows, words, 2]."""
    first, second = gl.inline_asm_elementwise(
        _instructions(FORMAT, len(operands) > 1), CONSTRAINTS, operands, (gl.bfloat16, gl.bfloat16), True, 1
    )
    return gl.join(first, second)


@gluon.jit
def twice(scale: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """In both halves of a word."""
    return scale.to(DTYPE).to(gl.uint16, bitcast=True).to(gl.int32) * 0x10001


@gluon.jit
def int4_zeros(marked: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """From the bits of a scale, as in `packed.unpack_pairs`, in both halves of a word."""
    return (marked & 15) * 0x10001 + (0x43004300 if DTYPE == gl.bfloat16 else 0x64006400)


@gluon.jit
def _four_bit_floats(words: gl.tensor, scales: gl.tensor, FORMAT: gl.constexpr) -> gl.tensor:
    """An element of `scales` holds those of both units."""
    unit = gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout)) // 4
    own = scales.to(gl.int32) >> unit[None, :] * (scales.dtype.primitive_bitwidth // 2)
    by_block = _bfloat16_scales(own.to(gl.uint8 if FORMAT == "mxfp4" else gl.int16))
    pairs = ()  # type: tuple
    for index in gl.static_range(4):
        pairs = pairs + (_pairs((_pair_of(words, index), by_block[index // 2]), "=h,=h,r,r", FORMAT),)
    weights = gl.join(gl.join(pairs[0], pairs[1]), gl.join(pairs[2], pairs[3]))
    return gl.permute(gl.reshape(weights, [SET, 2, 4, 2, 2, 2]), (0, 1, 5, 4, 2, 3))


@gluon.jit
def load_words(block: gl.tensor) -> gl.tensor:
    return block.load(_words_layout(block.shape[1]))


@gluon.jit
def _from_bytes(words: gl.tensor, others: gl.tuple, CONSTRAINTS: gl.constexpr, FORMAT: gl.constexpr) -> gl.tensor:
    """The weights in the words' bytes, in `lane_order`. `others` are the further operands of their instructions."""
    even = _pairs((words,) + others, CONSTRAINTS, FORMAT)
    odd = _pairs((words >> 8,) + others, CONSTRAINTS, FORMAT)
    return gl.permute(gl.reshape(gl.join(even, odd), [SET, 4, 4, 2, 2]), (0, 1, 4, 2, 3))


@gluon.jit
def _four_bit_integers(words: gl.tensor, scales: gl.tensor, HALF: gl.constexpr) -> gl.tensor:
    marked = scales.to(gl.int32, bitcast=True)
    scale, zeros = twice((marked & -16).to(gl.float32, bitcast=True), gl.bfloat16), int4_zeros(marked, gl.bfloat16)
    return _from_bytes(words >> 4 * HALF, (scale, zeros), "=h,=h,r,r,r", "int4")


@gluon.jit
def left_operand(
    words: gl.tensor, scales: gl.tensor, HALF: gl.constexpr, FORMAT: gl.constexpr, GROUP: gl.constexpr, M: gl.constexpr
) -> gl.tensor:
    """A set's weights [64, K] for a product with M rows. In int4, they are that HALF of their group.

    Without groups they are unscaled, and in fp4 they lack a factor.
    """
    if GROUP is None:
        weights = _from_bytes(words, (), "=h,=h,r", FORMAT)
    else:
        scales = gl.convert_layout(scales, gl.SliceLayout(1, words.type.layout), assert_trivial=True)[:, None]
        if fp4.is_fp4(FORMAT):
            weights = _four_bit_floats(words, scales, FORMAT)
        elif FORMAT == "int4":
            weights = _four_bit_integers(words, scales, HALF)
        else:
            weights = _from_bytes(words, (twice(scales, gl.bfloat16),), "=h,=h,r,r", FORMAT)
    operand: gl.constexpr = gl.DotOperandLayout(0, product_layout(M), 2)
    return gl.convert_layout(gl.reshape(weights, [SET, K]), operand, assert_trivial=True)
