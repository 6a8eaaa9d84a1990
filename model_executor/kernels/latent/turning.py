"""RoPE on the last columns of a row, where latent attention has its rotary ones."""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import tl, triton
from model_executor.kernels.rope import Rotation, load_turned, rotate_reference, store_pairs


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
    own = tl.where(live, token, 0)
    a, b = load_turned(source_ptrs, live, own, cos_ptr, sin_ptr, None, 0.0, 0.0, 2 * PAIRS, BLOCK, PAIRS, INTERLEAVED)
    tl.debug_barrier()  # A small tile is held by several warps, and all must read it before one overwrites it.
    store_pairs(target_ptrs, live, a, b, 2 * PAIRS, PAIRS, INTERLEAVED)
