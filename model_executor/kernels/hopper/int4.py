"""An int4 matrix against a few rows.

A program keeps a slice of the inputs' columns in shared memory, and goes through tiles of weight rows. The weights go
from memory straight to the registers that the tensor cores read, a tile ahead of their use. That leaves a group's
weights in another order, so the inputs are put in the same.
"""

from __future__ import annotations

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from model_executor.kernels.backend import card_of, cdiv, let_next_start, power_of_two, wait
from model_executor.kernels.hopper.rings import operand_layout, product_layout
from model_executor.kernels.hopper.unpacking import int4_zeros, twice
from model_executor.kernels.launch import launch
from model_executor.kernels.packed import Packed

N = gl.constexpr(64)  # weight rows in a tile
GROUP = gl.constexpr(128)
GROUPS = gl.constexpr(4)  # in a slice
_WORDS = gl.constexpr(16)  # in a group
_RESIDENT = 4  # programs on a processor, which hide each other's waits
# For [N, a group's words]. A thread has 16 bytes of each of the two rows that it gives to the tensor cores.
_WORDS_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [8, 0]],
        lane_bases=[[0, 4], [0, 8], [1, 0], [2, 0], [4, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[N.value, _WORDS.value],
    )
)
synchronize = getattr(gl, "barrier", None) or gl.thread_barrier  # its name in Triton 3.6


def int4_parts(x: Tensor, weight: Packed) -> Tensor:
    """The products [slices, rows, outputs] of each slice of x's columns, in float32."""
    rows = x.shape[0]
    outputs, inputs = weight.shape
    slices = inputs // (GROUPS.value * GROUP.value)
    parts = x.new_empty(slices, rows, outputs, dtype=torch.float32)
    tiles = outputs // N.value
    at_once = max(_RESIDENT * card_of(x.device).processors // slices, 1)
    rounds = cdiv(tiles, at_once)
    launch(
        _int4_kernel, (slices, cdiv(tiles, rounds)), x, weight.data.view(torch.int32), weight.scales.view(torch.int32),
        parts, rows, OUTPUTS=outputs, INPUTS=inputs, M=max(power_of_two(rows), 8), maxnreg=512 // _RESIDENT,
    )  # fmt: skip
    return parts


@gluon.constexpr_function
def _unpacking(bfloat16: bool) -> str:
    """Two weights, as in `packed.unpack_pairs`: from the low four bits of each half of a word."""
    base, kind = ("0x43004300", "bf16x2") if bfloat16 else ("0x64006400", "f16x2")
    return f"""{{ .reg .b32 a; lop3.b32 a, $2, 0x000F000F, {base}, 0xEA;
        sub.rn.{kind} a, a, $3; mul.rn.{kind} a, a, $4; mov.b32 {{$0, $1}}, a; }}"""


@gluon.jit
def _unpack(words: gl.tensor, marked_scale: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    """[N, 16] -> [N, 128], in the tensor cores' order."""
    zeros = int4_zeros(marked_scale, DTYPE)
    scales = twice((marked_scale & -16).to(gl.float32, bitcast=True), DTYPE)
    pairs = ()  # type: tuple
    for shift in gl.static_range(0, 16, 4):
        first, second = gl.inline_asm_elementwise(
            _unpacking(DTYPE == gl.bfloat16), "=h,=h,r,r,r", [words >> shift, zeros[:, None], scales[:, None]],
            (DTYPE.value, DTYPE.value), True, 1,
        )  # fmt: skip
        pairs = pairs + (gl.join(first, second),)
    weights = gl.join(gl.join(pairs[0], pairs[1]), gl.join(pairs[2], pairs[3]))
    # (row, thread, word, half, nibble, byte) -> (row, nibble, word, byte, thread, half)
    return gl.reshape(gl.permute(gl.reshape(weights, [N, 4, 4, 2, 2, 2]), (0, 4, 2, 5, 1, 3)), [N, GROUP])


@gluon.jit
def _keep_inputs(x_ptr: gl.tensor, rows: gl.tensor, kept: gl.tensor, INPUTS: gl.constexpr) -> None:
    """Fill `kept` [groups, M, 128], each group in the order of `_unpack`."""
    M: gl.constexpr = kept.shape[1]
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    row = gl.minimum(gl.arange(0, M, gl.SliceLayout(1, layout)), rows - 1)
    pointers = x_ptr + row[:, None] * INPUTS + gl.arange(0, GROUP, gl.SliceLayout(0, layout))[None, :]
    groups = ()  # type: tuple
    for group in gl.static_range(GROUPS):
        groups = groups + (gl.load(pointers + group * GROUP),)
    for group in gl.static_range(GROUPS):
        # (row, nibble, thread, word, half, byte) -> (row, nibble, word, byte, thread, half)
        ordered = gl.permute(gl.reshape(groups[group], [M, 2, 4, 4, 2, 2]), (0, 1, 3, 5, 2, 4))
        kept.index(group).store(gl.reshape(ordered, [M, GROUP]))
    fence_async_shared()
    synchronize()


@gluon.jit
def _load_group(words_ptrs: gl.tensor, scales_ptrs: gl.tensor, group: gl.tensor, exists: gl.tensor) -> gl.tuple:
    words = gl.load(words_ptrs + group * _WORDS, exists, eviction_policy="evict_first")
    return words, gl.load(scales_ptrs + group, exists)


@gluon.jit(do_not_specialize=["rows"])
def _int4_kernel(
    x_ptr: gl.tensor, words_ptr: gl.tensor, scales_ptr: gl.tensor, parts_ptr: gl.tensor, rows: gl.tensor,
    OUTPUTS: gl.constexpr, INPUTS: gl.constexpr, M: gl.constexpr, OVERLAP: gl.constexpr,
) -> None:  # fmt: skip
    DTYPE: gl.constexpr = x_ptr.dtype.element_ty
    IN_ROW: gl.constexpr = INPUTS // GROUP
    sums: gl.constexpr = product_layout(M)
    split = gl.program_id(0)
    place = gl.arange(0, N, gl.SliceLayout(1, _WORDS_LAYOUT)) * IN_ROW + split * GROUPS
    word = gl.arange(0, _WORDS, gl.SliceLayout(0, _WORDS_LAYOUT))
    words_ptrs = words_ptr + place[:, None] * _WORDS + word[None, :]
    scales_ptrs = scales_ptr + place
    loaded = ()  # type: tuple
    for group in gl.static_range(GROUPS):
        loaded = loaded + _load_group(words_ptrs, scales_ptrs, gl.program_id(1) * N * IN_ROW + group, None)
    wait(OVERLAP)
    let_next_start(OVERLAP)
    kept = gl.allocate_shared_memory(DTYPE, [GROUPS, M, GROUP], operand_layout(2))
    _keep_inputs(x_ptr + split * GROUPS * GROUP, rows, kept, INPUTS)

    output = gl.arange(0, N, gl.SliceLayout(1, sums))[:, None]
    row = gl.arange(0, M, gl.SliceLayout(0, sums))[None, :]
    parts_ptrs = parts_ptr + (split * rows + row) * OUTPUTS + output
    for first in range(gl.program_id(1) * N, OUTPUTS, gl.num_programs(1) * N):
        following = first + gl.num_programs(1) * N
        total = gl.zeros([N, M], gl.float32, sums)
        for group in gl.static_range(GROUPS):
            weights = _unpack(loaded[0], loaded[1], DTYPE)
            later = _load_group(words_ptrs, scales_ptrs, following * IN_ROW + group, following < OUTPUTS)
            loaded = loaded[2:] + later
            weights = gl.convert_layout(weights, gl.DotOperandLayout(0, sums, 2), assert_trivial=True)
            total = warpgroup_mma(weights, kept.index(group).permute((1, 0)), total)
        gl.store(parts_ptrs + first, total, row < rows)
