"""The order of inputs in which a lane of the packed product finds its weights side by side.

Of each 16 columns, lane t gives the tensor cores 2t, 2t + 1, 2t + 8 and 2t + 9. It is quicker to read the bytes 4t to
4t + 3 as one word, whose even bytes make the first pair and whose odd bytes the second. The sums stay the same if the
inputs are reordered alike: of each 16, the even ones come first.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from model_executor.kernels.backend import cdiv, let_next_start, wait
from model_executor.kernels.launch import launch

_ROWS, _COLUMNS = gl.constexpr(32), gl.constexpr(64)  # of a program's block


def in_lane_order(x: Tensor) -> Tensor:
    """A copy of x [rows, inputs], where the inputs are a multiple of 64."""
    out = x.new_empty(x.shape)
    rows = x.numel() // _COLUMNS.value
    launch(_reorder_kernel, (cdiv(rows, _ROWS.value),), x.contiguous(), out, rows)
    return out


@gluon.constexpr_function
def reordering_layout() -> Any:
    """For [rows, 64]. A thread holds 16 columns, so it can reorder them by itself."""
    return gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0])


@gluon.jit
def reordered(block: gl.tensor) -> gl.tensor:
    """`block` has the `reordering_layout`."""
    evens_first = gl.permute(gl.reshape(block, [block.shape[0], 4, 8, 2]), (0, 1, 3, 2))
    return gl.convert_layout(gl.reshape(evens_first, block.shape), block.type.layout, assert_trivial=True)


@gluon.jit(do_not_specialize=["rows"])
def _reorder_kernel(x_ptr: gl.tensor, out_ptr: gl.tensor, rows: gl.tensor, OVERLAP: gl.constexpr) -> None:
    let_next_start(OVERLAP)
    wait(OVERLAP)
    layout: gl.constexpr = reordering_layout()
    row = gl.program_id(0).to(gl.int64) * _ROWS + gl.arange(0, _ROWS, gl.SliceLayout(1, layout))[:, None]
    place = row * _COLUMNS + gl.arange(0, _COLUMNS, gl.SliceLayout(0, layout))[None, :]
    gl.store(out_ptr + place, reordered(gl.load(x_ptr + place, row < rows)), row < rows)
