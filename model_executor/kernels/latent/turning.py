"""RoPE on the last columns of a row, where latent attention has its rotary ones."""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import tl, triton
from model_executor.kernels.rope import Rotation, load_angles, rotate_reference, turn


def turned(heads: Tensor, rotation: Rotation) -> Tensor:
    """[tokens, heads, 2 * pairs], rotated, in float32."""
    copy = heads.to(torch.float32, copy=True)
    rotate_reference(copy, copy.shape[1], rotation)
    return copy


@triton.jit
def turn_rows(
    source_ptrs: tl.tensor, target_ptrs: tl.tensor, token: tl.tensor, live: tl.tensor,
    cos_ptr: tl.tensor, sin_ptr: tl.tensor, PAIRS: tl.constexpr, INTERLEAVED: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """The 2 * PAIRS columns from each of the pointers [rows, 1]. The source may be the target."""
    column = tl.arange(0, BLOCK)[None, :]
    inside = column < 2 * PAIRS
    if not INTERLEAVED:  # Each half is padded by itself.
        inside = column % (BLOCK // 2) < PAIRS
        column = column % (BLOCK // 2) + column // (BLOCK // 2) * PAIRS
    cos, sin = load_angles(cos_ptr, sin_ptr, tl.where(live, token, 0), PAIRS, BLOCK)
    x = tl.load(source_ptrs + column, live & inside, 0.0)
    x = turn(x, cos, sin, None, 0.0, 0.0, column, inside, 2 * PAIRS, INTERLEAVED)
    tl.debug_barrier()  # A small tile is held by several warps, and all must read it before one overwrites it.
    tl.store(target_ptrs + column, x, live & inside)
