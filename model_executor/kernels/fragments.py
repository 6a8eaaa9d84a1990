"""The tensor cores' own instruction, for kernels that place values in their threads themselves. Inputs are bfloat16."""

from __future__ import annotations

from model_executor.kernels.backend import tl, triton


@triton.jit
def multiply_fragments(x: tl.tuple, first: tl.tensor, second: tl.tensor, sums: tl.tuple) -> tl.tuple:
    """One step of the tensor cores: the upper rows get x[0] and x[2] times the pairs, and the lower x[1] and x[3]."""
    return tl.inline_asm_elementwise(
        """mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
           {$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};""",
        "=f,=f,=f,=f,r,r,r,r,r,r,f,f,f,f", [x[0], x[1], x[2], x[3], first, second, sums[0], sums[1], sums[2], sums[3]],
        dtype=(tl.float32, tl.float32, tl.float32, tl.float32), is_pure=True, pack=1,
    )  # fmt: skip


@triton.jit
def diagonal(even: tl.tensor, odd: tl.tensor) -> tl.tensor:
    """Lane 4g + t holds the columns 2t and 2t + 1 of a product's row g. All but column g become zero.

    The tensor cores multiply what each four lanes hold of one operand with what every four hold of the other. So the
    diagonal has each four's own dot product, which needs neighbouring lanes to hold parts of the same weight row.
    """
    return tl.inline_asm_elementwise(
        """{ .reg .b32 lane, row, column; .reg .pred own; mov.u32 lane, %laneid;
             shr.u32 row, lane, 2; shl.b32 column, lane, 1; and.b32 column, column, 6;
             setp.eq.u32 own, row, column; selp.f32 $0, $1, 0f00000000, own; add.u32 column, column, 1;
             setp.eq.u32 own, row, column; selp.f32 $0, $2, $0, own; }""",
        "=&f,f,f", [even, odd], dtype=tl.float32, is_pure=True, pack=1,
    )  # fmt: skip
