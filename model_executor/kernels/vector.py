"""Products of a single row, where nothing counts but keeping the memory bus busy.

Each program reads a few whole weight rows into registers, and only then waits for its input. So the weights of one
product stream in while the short kernels before it run.
"""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.activation import Activation, activate_halves, activation_constants
from model_executor.kernels.backend import card_of, cdiv, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.bank import Bank
from model_executor.kernels.fp4 import is_fp4
from model_executor.kernels.fp4_rows import dot_fp4_rows
from model_executor.kernels.fragments import diagonal, multiply_fragments
from model_executor.kernels.int4_rows import dot_int4_rows, quarters
from model_executor.kernels.launch import launch
from model_executor.kernels.packed import Packed, Weight, storage, unpack_bytes
from model_executor.kernels.tiles import Tile, four_bit_vector_tile, vector_tile


def vector_linear(
    x: Tensor, weight: Weight, bias: Tensor | None, gated: Activation | None, tile: Tile | None = None
) -> Tensor:
    """`linear` for x [1, inputs]."""
    halves = 2 if gated else 1
    rows, inputs = weight.shape
    outputs = rows // halves
    out = x.new_empty(1, outputs)
    x = x.contiguous()
    tile = tile or _tile(x, weight)
    launch(
        _linear_kernel, (cdiv(outputs, tile.n // halves),), x, bias, out, *storage(weight),
        OUTPUTS=outputs, INPUTS=inputs, HALVES=halves, EAGER=tile.eager, **_constants(tile, x, weight),
        **activation_constants(gated),
    )  # fmt: skip
    return out


def vector_experts(x: Tensor, chosen: Tensor, weights: Tensor, bank: Bank) -> Tensor:
    """`fused_experts` for one token and one bank, in two launches. The shared experts end `chosen`."""
    experts, hidden, width = bank.down.shape
    slots = chosen.shape[1]
    inner = x.new_empty(slots, width)
    tile = _tile(x, bank.gate_up)
    launch(
        _up_kernel, (cdiv(width, tile.n // 2), slots), x, chosen, bank.gate_up_bias, inner, *storage(bank.gate_up),
        EXPERTS=experts, SHARED=bank.shared, WIDTH=width, HIDDEN=hidden, **_constants(tile, x, bank.gate_up),
        **activation_constants(bank.activation),
    )  # fmt: skip
    out = x.new_empty(1, hidden)
    block = power_of_two(slots)
    tile = _tile(x, bank.down, at_least=block)
    launch(
        _down_kernel, (cdiv(hidden, tile.n // block),), inner, chosen, weights, bank.down_bias, out,
        *storage(bank.down),
        SLOTS=slots, SLOTS_BLOCK=block, WIDTH=width, HIDDEN=hidden, **_constants(tile, inner, bank.down),
    )  # fmt: skip
    return out


def _tile(x: Tensor, weight: Weight, at_least: int = 2) -> Tile:
    if isinstance(weight, Packed) and weight.per_byte == 2:
        return four_bit_vector_tile(weight.format, weight.inputs, at_least)
    bits = 8 if isinstance(weight, Packed) else 8 * weight.itemsize
    *stack, outputs, inputs = weight.shape
    return vector_tile(card_of(x.device), bits, outputs, inputs, at_least, of_experts=bool(stack))


def _constants(tile: Tile, x: Tensor, weight: Weight) -> dict[str, int]:
    """A program reads COPIES of a plain x: one if each thread has a part of every row, and else one for each row."""
    at_once = tile.warps * 32 * 16 // x.itemsize
    tensor_cores = False
    if isinstance(weight, Tensor) and x.dtype == weight.dtype == torch.bfloat16:
        # The lanes hold their parts as the tensor cores need them only if each reads 16 bytes.
        aligned = x.data_ptr() % 16 == weight.data_ptr() % 16 == weight.shape[-1] % 16 == 0
        tensor_cores = aligned and tile.n * tile.k >= at_once and tile.k >= 32
    copies = 1 if tile.k >= at_once else tile.n
    return {"N": tile.n, "K": tile.k, "COPIES": copies, "TENSOR_CORES": tensor_cores, "num_warps": tile.warps}


@triton.jit
def weight_rows(first: tl.tensor, OUTPUTS: tl.constexpr, HALVES: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """The N weight rows behind the outputs from `first`: gate rows then up rows if HALVES is 2. All are in range."""
    index = tl.arange(0, N)
    return tl.minimum(first + index % (N // HALVES), OUTPUTS - 1) + index // (N // HALVES) * OUTPUTS


@triton.jit
def dot_rows(
    x_ptrs: tl.tensor, weight_ptrs: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr
) -> tl.tensor:
    """The dot product of each weight row [N] with its x, which is one for all of them or one for each."""
    column = tl.arange(0, K)[None, :]
    weights = ()  # type: tuple
    for depth in tl.static_range(0, INPUTS, K):
        pointers = weight_ptrs[:, None] + depth + column
        weights = weights + (tl.load(pointers, depth + column < INPUTS, 0.0, eviction_policy="evict_first"),)
    wait(OVERLAP)
    let_next_start(OVERLAP)
    product = tl.zeros((weight_ptrs.shape[0], K), tl.float32)
    for depth in tl.static_range(0, INPUTS, K):
        x = tl.load(x_ptrs[:, None] + depth + column, depth + column < INPUTS, 0.0)
        product += weights[depth // K].to(tl.float32) * x.to(tl.float32)
    return tl.sum(product, 1)


@triton.jit
def _dot_on_tensor_cores(
    x_ptrs: tl.tensor, weight_ptrs: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr
) -> tl.tensor:
    """`dot_rows` for bfloat16, in a third of the instructions."""
    N: tl.constexpr = weight_ptrs.shape[0]
    word = tl.arange(0, K // 2)[None, :]
    weight_ptrs = weight_ptrs.to(tl.pointer_type(tl.int32))[:, None] + word
    weights = ()  # type: tuple
    for depth in tl.static_range(0, INPUTS // 2, K // 2):
        weights = weights + (
            tl.load(weight_ptrs + depth, depth + word < INPUTS // 2, 0, eviction_policy="evict_first"),
        )
    wait(OVERLAP)
    let_next_start(OVERLAP)
    x_ptrs = x_ptrs.to(tl.pointer_type(tl.int32))[:, None] + word
    zero = tl.zeros((N, K // 8), tl.float32)
    upper, lower = (zero, zero, zero, zero), (zero, zero, zero, zero)  # One takes the even words, the other the odd.
    for depth in tl.static_range(0, INPUTS // 2, K // 2):
        x = tl.load(x_ptrs + depth, depth + word < INPUTS // 2, 0)
        x = quarters(tl.reshape(x, (x.shape[0], K // 8, 4)))
        words = quarters(tl.reshape(weights[depth // (K // 2)], (N, K // 8, 4)))
        upper, lower = multiply_fragments(words, x[0], x[2], upper), multiply_fragments(words, x[1], x[3], lower)
    return tl.sum(diagonal(upper[0] + lower[2], upper[1] + lower[3]), 1)


@triton.jit
def _dot_byte_rows(
    x_ptrs: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`dot_rows` for int8 and fp8, on blocks of [rows, groups, a group's bytes]."""
    SIZE: tl.constexpr = 128 if GROUP is None else GROUP
    GROUPS: tl.constexpr = (INPUTS + SIZE - 1) // SIZE
    AT_ONCE: tl.constexpr = K // SIZE
    group, byte, rows = tl.arange(0, AT_ONCE)[None, :, None], tl.arange(0, SIZE)[None, None, :], row[:, None, None]
    blocks = ()  # type: tuple
    for first in tl.static_range(0, GROUPS, AT_ONCE):
        column = (first + group) * SIZE + byte
        data = tl.load(data_ptr + rows * INPUTS + column, column < INPUTS, 0, eviction_policy="evict_first")
        place = rows + 0 * group if GROUP is None else rows * GROUPS + tl.minimum(first + group, GROUPS - 1)
        blocks = blocks + (data, tl.load(scales_ptr + place))
    wait(OVERLAP)
    let_next_start(OVERLAP)
    product = tl.zeros((row.shape[0], AT_ONCE, SIZE), tl.float32)
    x_ptrs = tl.broadcast_to(x_ptrs, row.shape)[:, None, None]
    for first in tl.static_range(0, GROUPS, AT_ONCE):
        data, scale = blocks[first // AT_ONCE * 2], blocks[first // AT_ONCE * 2 + 1]
        column = (first + group) * SIZE + byte
        weight = unpack_bytes(data, FORMAT, tl.float32) * scale
        product += weight * tl.load(x_ptrs + column, column < INPUTS, 0.0).to(tl.float32)
    return tl.sum(tl.sum(product, 2), 1)


@triton.jit
def _dot_any_rows(
    x_ptrs: tl.tensor, bias_ptr: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor,
    FORMAT: tl.constexpr, GROUP: tl.constexpr, INPUTS: tl.constexpr, K: tl.constexpr,
    COPIES: tl.constexpr, TENSOR_CORES: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """In any format, plus each row's bias, which like the weights is read before the wait."""
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + row)
    if FORMAT is None:
        own_ptrs = tl.broadcast_to(x_ptrs, (max(COPIES, x_ptrs.shape[0]),))  # L1 is quicker than a shuffle.
        if TENSOR_CORES:
            product = _dot_on_tensor_cores(own_ptrs, data_ptr + row * INPUTS, INPUTS, K, OVERLAP)
        else:
            product = dot_rows(own_ptrs, data_ptr + row * INPUTS, INPUTS, K, OVERLAP)
    elif is_fp4(FORMAT):
        product = dot_fp4_rows(x_ptrs, data_ptr, scales_ptr, row, INPUTS, K, OVERLAP)
    elif FORMAT == "int4":
        product = dot_int4_rows(x_ptrs, data_ptr, scales_ptr, row, GROUP, INPUTS, K, OVERLAP)
    else:
        product = _dot_byte_rows(x_ptrs, data_ptr, scales_ptr, row, FORMAT, GROUP, INPUTS, K, OVERLAP)
    if bias_ptr is not None:
        product += bias.to(tl.float32)
    return product


@triton.jit
def _linear_kernel(
    x_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    data_ptr: tl.tensor, scales_ptr: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HALVES: tl.constexpr, EAGER: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, COPIES: tl.constexpr, TENSOR_CORES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    if EAGER:
        let_next_start(OVERLAP)
    first = tl.program_id(0) * (N // HALVES)
    row = weight_rows(first, OUTPUTS, HALVES, N).to(tl.int64)
    x_ptrs = x_ptr + tl.arange(0, 1)
    product = _dot_any_rows(
        x_ptrs, bias_ptr, data_ptr, scales_ptr, row, FORMAT, GROUP, INPUTS, K, COPIES, TENSOR_CORES, OVERLAP
    )
    if HALVES == 2:
        product = tl.reshape(activate_halves(product, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), 1, N), (N // 2,))
    column = first + tl.arange(0, N // HALVES)
    tl.store(out_ptr + column, product, column < OUTPUTS)


@triton.jit
def _up_kernel(
    x_ptr: tl.tensor, chosen_ptr: tl.tensor, bias_ptr: tl.tensor, inner_ptr: tl.tensor,
    data_ptr: tl.tensor, scales_ptr: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr,
    EXPERTS: tl.constexpr, SHARED: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, COPIES: tl.constexpr, TENSOR_CORES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    # The shared experts go first, so that their weights stream in while the router decides.
    slot, expert = tl.num_programs(1) - 1 - tl.program_id(1), EXPERTS - 1 - tl.program_id(1)
    if tl.program_id(1) >= SHARED:
        wait(OVERLAP)
        expert = tl.load(chosen_ptr + slot)
    first = tl.program_id(0) * (N // 2)
    row = expert.to(tl.int64) * 2 * WIDTH + weight_rows(first, WIDTH, 2, N)
    x_ptrs = x_ptr + tl.arange(0, 1)
    product = _dot_any_rows(
        x_ptrs, bias_ptr, data_ptr, scales_ptr, row, FORMAT, GROUP, HIDDEN, K, COPIES, TENSOR_CORES, OVERLAP
    )
    column = first + tl.arange(0, N // 2)[None, :]
    inner_ptrs = inner_ptr + slot * WIDTH + column
    tl.store(inner_ptrs, activate_halves(product, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), 1, N), column < WIDTH)


@triton.jit
def _down_kernel(
    inner_ptr: tl.tensor, chosen_ptr: tl.tensor, weights_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    data_ptr: tl.tensor, scales_ptr: tl.tensor, FORMAT: tl.constexpr, GROUP: tl.constexpr,
    SLOTS: tl.constexpr, SLOTS_BLOCK: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, COPIES: tl.constexpr, TENSOR_CORES: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A few outputs of every visited expert, and their weighted sum."""
    COLUMNS: tl.constexpr = N // SLOTS_BLOCK
    first, index = tl.program_id(0) * COLUMNS, tl.arange(0, N)
    slot = tl.minimum(index % SLOTS_BLOCK, SLOTS - 1)
    # This kernel starts only after the up kernel has waited for the routes, so they may be read early, past L1.
    expert = tl.load(chosen_ptr + slot, cache_modifier=".cg").to(tl.int64)
    row = expert * HIDDEN + tl.minimum(first + index // SLOTS_BLOCK, HIDDEN - 1)
    inner_ptrs = inner_ptr + slot * WIDTH
    product = _dot_any_rows(
        inner_ptrs, bias_ptr, data_ptr, scales_ptr, row, FORMAT, GROUP, WIDTH, K, COPIES, TENSOR_CORES, OVERLAP
    )
    product = tl.where(index % SLOTS_BLOCK < SLOTS, product * tl.load(weights_ptr + slot), 0.0)
    column = first + tl.arange(0, COLUMNS)
    tl.store(out_ptr + column, tl.sum(tl.reshape(product, (COLUMNS, SLOTS_BLOCK)), 1), column < HIDDEN)
