"""The fused MoE product in three launches: gather, gate/up and activation; down; each token's weighted sum.

Both banks and the shared experts run in the same launches. Each program works out its expert from the counts on the
device, so the host never learns the routing, and an expert without tokens costs nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor

from model_executor.kernels.activation import Activation, activate_halves, activate_reference, activation_constants
from model_executor.kernels.backend import Kernel, card_of, cdiv, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.bank import Bank
from model_executor.kernels.fp4_experts import fp4_experts, suits_fp4_experts
from model_executor.kernels.launch import launch
from model_executor.kernels.linear import linear_reference, linear_traced
from model_executor.kernels.packed import Packed, Weight
from model_executor.kernels.product import Operand, launch_format, operand, rows_to_fp8, tile_product
from model_executor.kernels.routing import Routes
from model_executor.kernels.tiles import (
    NATIVE_FP8,
    Tile,
    expert_load,
    hopper_multiplies,
    hopper_multiplies_packed,
    most_tiles,
    product_tile,
)
from model_executor.kernels.unpack import unpacked
from model_executor.kernels.vector import vector_experts, weight_rows

_NO_BANK = Operand()
_UNPACKED_LOAD = 1024  # From so many rows for each expert, the plain kernel's speed is worth a 16-bit copy.
_UNPACKED_BYTES = 5 << 28  # of that copy, which the KV cache must leave room for


def fused_experts_reference(x: Tensor, routes: Routes, banks: Sequence[Bank], out_of: int = 0) -> Tensor:
    """The weighted sum of each token's experts: x [tokens, hidden] -> [tokens, hidden].

    Given `out_of`, the banks, counts and visits are those of only some of so many experts. The others add nothing.
    """
    tokens, slots = routes.weights.shape
    new = x.new_zeros if out_of else x.new_empty
    outputs = new(tokens * slots, x.shape[1])
    counts = routes.counts.tolist()
    first = 0
    for bank in banks:
        # All but the products is done once for a bank: on a CPU each call costs as much as a small product.
        busy = {index: counts[first + index] for index in range(len(bank.down)) if counts[first + index]}
        if busy:
            visits = torch.cat([routes.visits[first + index, :count] for index, count in busy.items()])
            gate_up = _each_expert(x[visits // slots], bank.gate_up, bank.gate_up_bias, busy)
            inner = activate_reference(gate_up, bank.activation).to(x.dtype)
            outputs[visits] = _each_expert(inner, bank.down, bank.down_bias, busy)
        first += len(bank.down)
    return _sum_reference(outputs, routes.weights)


def _each_expert(rows: Tensor, weights: Weight, biases: Tensor | None, counts: dict[int, int]) -> Tensor:
    parts = zip(rows.split_with_sizes(list(counts.values())), counts, strict=True)
    return torch.cat([linear_reference(part, weights[index], _bias_of(biases, index)) for part, index in parts])


def _bias_of(biases: Tensor | None, experts: int | Tensor) -> Tensor | None:
    return None if biases is None else biases[experts]


def _sum_reference(outputs: Tensor, weights: Tensor) -> Tensor:
    by_token = outputs.view(*weights.shape, outputs.shape[1])
    return (by_token * weights[..., None]).sum(1).to(outputs.dtype)


def fused_experts_triton(x: Tensor, routes: Routes, banks: Sequence[Bank], out_of: int = 0) -> Tensor:
    one_whole_bank = len(banks) == 1 and not out_of
    if one_whole_bank and x.shape[0] == 1:
        return vector_experts(x, routes.chosen, routes.weights, banks[0])
    if one_whole_bank and suits_fp4_experts(x, routes, banks[0]):
        return _sum_triton(fp4_experts(x, routes, banks[0]), routes.weights)
    return grouped_experts(x, routes, banks, out_of, multiply=partial(_multiply, bank=banks[0]))


def grouped_experts(
    x: Tensor, routes: Routes, banks: Sequence[Bank], out_of: int = 0, *, multiply: Callable[..., None]
) -> Tensor:
    """`fused_experts` in three launches. `multiply` makes the two products, and is called as `_multiply` is."""
    tokens, slots = routes.weights.shape
    first = banks[0]
    if len(banks) > 1:
        assert all(b.activation == first.activation and b.gate_up_bias is None and b.down_bias is None for b in banks)
    hidden = x.shape[1]
    downs = [bank.down for bank in banks]
    load = expert_load(tokens, slots, out_of or routes.counts.shape[0])
    kind = launch_format(downs, load)

    # Rows are scaled to fp8 as a whole, so there the narrower bank's must not end in garbage.
    new = x.new_zeros if kind == NATIVE_FP8 and len(banks) > 1 else x.new_empty
    inner = new(tokens * slots, max(down.shape[2] for down in downs))  # in expert order
    multiply(x, inner, routes, [bank.gate_up for bank in banks], first.gate_up_bias, first.activation, kind, load)

    new = x.new_zeros if out_of else x.new_empty
    outputs = new(tokens * slots, hidden)  # in visit order
    multiply(inner, outputs, routes, downs, first.down_bias, None, kind, load)
    return _sum_triton(outputs, routes.weights)


def _sum_triton(outputs: Tensor, weights: Tensor) -> Tensor:
    tokens, slots = weights.shape
    hidden = outputs.shape[1]
    out = outputs.new_empty(tokens, hidden)
    grid = (tokens, cdiv(hidden, 512))
    launch(_sum_kernel, grid, outputs, weights, out, SLOTS=slots, HIDDEN=hidden, BLOCK=512, num_warps=2)
    return out


def experts_traced(x: Tensor, routes: Routes, banks: Sequence[Bank], out_of: int = 0) -> Tensor:
    """One batched product over the experts that have tokens, so a decode step reads and unpacks only those."""
    tokens, slots = routes.weights.shape
    outputs = x.new_zeros(tokens * slots + 1, x.shape[1])  # The last row takes the padding.
    first = 0
    for bank in banks:
        size = len(bank.down)
        # Shared experts go apart, or every expert's rows would be padded to all tokens.
        for low, high in ((0, size - bank.shared), (size - bank.shared, size)):
            if low < high:
                counts = routes.counts[first + low : first + high]
                used = counts.nonzero()[:, 0]
                experts = low + used
                place = torch.arange(counts.max().item(), device=x.device)
                visits = routes.visits[first + experts[:, None], place].long()
                bias = _bias_of(bank.gate_up_bias, experts)
                inner = linear_traced(x[visits // slots], bank.gate_up[experts], bias, bank.activation)
                rows = torch.where(place < counts[used][:, None], visits, tokens * slots)
                outputs[rows] = linear_traced(inner, bank.down[experts], _bias_of(bank.down_bias, experts))
        first += size
    return _sum_reference(outputs[:-1], routes.weights)


fused_experts = Kernel(fused_experts_triton, fused_experts_reference, experts_traced)
weighted_sum = Kernel(_sum_triton, _sum_reference)  # outputs [visits, hidden], weights [tokens, slots]


def expert_product_reference(
    x: Tensor, out: Tensor, routes: Routes, weights: Weight, bias: Tensor | None, load: float
) -> None:
    """One bank's product on its own, from x in expert order to `out` in visit order. `load` is from `expert_load`."""
    busy = {index: count for index, count in enumerate(routes.counts.tolist()) if count}
    if busy:
        visits = torch.cat([routes.visits[index, :count] for index, count in busy.items()])
        out[visits] = _each_expert(x[: len(visits)], weights, bias, busy)


def expert_product_triton(
    x: Tensor, out: Tensor, routes: Routes, weights: Weight, bias: Tensor | None, load: float
) -> None:
    _multiply(x, out, routes, [weights], bias, None, launch_format([weights], load), load)


expert_product = Kernel(expert_product_triton, expert_product_reference)


def _multiply(
    x: Tensor, out: Tensor, routes: Routes, weights: Sequence[Weight], bias: Tensor | None, gated: Activation | None,
    kind: str | None, load: float, bank: Bank | None = None,
) -> None:  # fmt: skip
    """One of the two products, by the kernel that suits the card, the weights' format and the rows an expert meets.

    `bank` is given where its first product's rows go straight to its second.
    """
    card = card_of(x.device)
    if kind != NATIVE_FP8 and len(weights) == 1 and _unpacks_in_registers(x, weights[0], load):
        from model_executor.kernels.hopper.packed_product import multiply_packed

        inner_in_lane_order = bank is not None and _keeps_lane_order(x, bank, load)
        multiply_packed(x, out, routes, cast(Packed, weights[0]), bias, gated, inner_in_lane_order)
        return
    on_hopper = all(hopper_multiplies(card, x.itemsize, load, *each.shape[1:]) for each in weights)
    if on_hopper and kind not in (None, NATIVE_FP8) and _pays_to_unpack(weights, x.itemsize, load):
        weights = [unpacked(each, x.dtype) if isinstance(each, Packed) else each for each in weights]
        kind = None
    if on_hopper and kind is None:
        from model_executor.kernels.hopper.product import multiply

        multiply(x, out, routes, cast(list[Tensor], weights), bias, gated)
    else:
        tile = product_tile(card, x.itemsize, kind, load, *weights[0].shape[1:])
        grouped_product(x, out, routes, weights, bias, gated, kind == NATIVE_FP8, tile)


def _unpacks_in_registers(x: Tensor, weight: Weight, load: float) -> bool:
    if not isinstance(weight, Packed) or x.dtype != torch.bfloat16:
        return False
    whole_steps = weight.is_fp4 or weight.group is None or (weight.group == 128 and weight.inputs % 128 == 0)
    return whole_steps and hopper_multiplies_packed(card_of(x.device), load, *weight.shape[1:])


def _keeps_lane_order(x: Tensor, bank: Bank, load: float) -> bool:
    """Whether the first product can write its rows in the `hopper.lane_order` that the second needs."""
    is_both = _unpacks_in_registers(x, bank.gate_up, load) and _unpacks_in_registers(x, bank.down, load)
    return is_both and not cast(Packed, bank.down).is_fp4


def _pays_to_unpack(weights: Sequence[Weight], itemsize: int, load: float) -> bool:
    size = sum(math.prod(each.shape) for each in weights) * itemsize
    return load >= _UNPACKED_LOAD and size <= _UNPACKED_BYTES


def grouped_product(
    x: Tensor, out: Tensor, routes: Routes, weights: Sequence[Weight], bias: Tensor | None, gated: Activation | None,
    native_fp8: bool, tile: Tile,
) -> None:  # fmt: skip
    """The first product (`gated`) or the second, over each bank's weights [experts, outputs, inputs].

    `bias` [experts, outputs] is the first bank's.
    """
    tokens, slots = routes.weights.shape
    experts = routes.counts.shape[0]
    halves = 2 if gated else 1
    text = operand(weights[0], halves, tile, native_fp8)
    image = operand(weights[1], halves, tile, native_fp8) if len(weights) > 1 else _NO_BANK
    x, x_scales = rows_to_fp8(x) if native_fp8 else (x, None)
    row_tiles = most_tiles(tokens * slots, experts, tile.m)
    programs = row_tiles * cdiv(max(text.outputs, image.outputs), tile.n // halves)
    if tile.persistent:
        programs = min(programs, card_of(x.device).processors)
    launch(
        _experts_kernel, (programs,), x, x_scales, out, routes.counts, routes.visits, tokens, bias,
        *text, *image, X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), SLOTS=slots, HALVES=halves,
        EXPERTS_BLOCK=power_of_two(experts), M=tile.m, N=tile.n, K=tile.k, num_warps=tile.warps, num_stages=tile.stages,
        **activation_constants(gated),
    )  # fmt: skip


@triton.jit
def _tile(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, out_ptr: tl.tensor, visits_ptr: tl.tensor,
    bank: tl.tensor, scales_ptr: tl.tensor, bias_ptr: tl.tensor, activation: tl.tuple,
    expert: tl.tensor, first_row: tl.tensor, rows: tl.tensor, first: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, SLOTS: tl.constexpr, HALVES: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """The first M of `rows` visits, which start at `first_row` in expert order, and the outputs from `first`."""
    live, row = tl.arange(0, M) < rows, first_row + tl.arange(0, M)
    visit = tl.load(visits_ptr + tl.arange(0, M), live, 0).to(tl.int64)
    product = tile_product(
        x_ptr, x_scales_ptr, visit // SLOTS if HALVES == 2 else row, live, bank, scales_ptr, expert, first,
        OUTPUTS, INPUTS, FORMAT, GROUP, TMA, X_STRIDE, HALVES, N, K,
    )  # fmt: skip
    if bias_ptr is not None:
        bias_ptrs = bias_ptr + expert * HALVES * OUTPUTS + weight_rows(first, OUTPUTS, HALVES, N)
        product += tl.load(bias_ptrs).to(tl.float32)[None, :]
    if HALVES == 2:
        result = activate_halves(product, activation, M, N)
    else:
        result, row = product, visit
    column = first + tl.arange(0, N // HALVES)[None, :]
    tl.store(out_ptr + row[:, None] * OUT_STRIDE + column, result, live[:, None] & (column < OUTPUTS))


@triton.jit
def _bank_tiles(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, out_ptr: tl.tensor, visits_ptr: tl.tensor,
    counts: tl.tensor, tokens: tl.tensor, work: tl.tensor, bank: tl.tensor, scales_ptr: tl.tensor,
    bias_ptr: tl.tensor, activation: tl.tuple, FIRST: tl.constexpr, EXPERTS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, FORMAT: tl.constexpr, GROUP: tl.constexpr, TMA: tl.constexpr,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, SLOTS: tl.constexpr, HALVES: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute this program's tiles of one bank, from tile `work` on. Returns its first tile of the next bank."""
    WIDTH: tl.constexpr = N // HALVES
    COLUMN_TILES: tl.constexpr = (OUTPUTS + WIDTH - 1) // WIDTH
    index = tl.arange(0, counts.shape[0])
    tiles = tl.where((index >= FIRST) & (index < FIRST + EXPERTS), tl.cdiv(counts, M), 0)
    tiles_through = tl.cumsum(tiles, 0)
    total = tl.sum(tiles) * COLUMN_TILES

    # Columns vary fastest, so the programs that run together share their rows and one expert's weights in L2.
    for tile in range(work, total, tl.num_programs(0)):
        row_tile, first = tile // COLUMN_TILES, tile % COLUMN_TILES * WIDTH
        before = tiles_through <= row_tile
        # One reduction finds all three: the expert, and the tiles and rows of the experts before it.
        packed = tl.sum(tl.where(before, (counts.to(tl.int64) << 34) + (tiles.to(tl.int64) << 12) + 1, 0))
        expert, done = (packed & 0xFFF).to(tl.int32), (row_tile - ((packed >> 12) & 0x3FFFFF).to(tl.int32)) * M
        rows, first_row = tl.sum(tl.where(index == expert, counts, 0)) - done, (packed >> 34) + done
        visits = visits_ptr + expert.to(tl.int64) * tokens + done
        if M >= 128 and rows <= M // 2:  # An expert's last tile is often mostly padding.
            _tile(
                x_ptr, x_scales_ptr, out_ptr, visits, bank, scales_ptr, bias_ptr, activation,
                expert - FIRST, first_row, rows, first,
                OUTPUTS, INPUTS, FORMAT, GROUP, TMA, X_STRIDE, OUT_STRIDE, SLOTS, HALVES, M // 2, N, K,
            )  # fmt: skip
        else:
            _tile(
                x_ptr, x_scales_ptr, out_ptr, visits, bank, scales_ptr, bias_ptr, activation,
                expert - FIRST, first_row, rows, first,
                OUTPUTS, INPUTS, FORMAT, GROUP, TMA, X_STRIDE, OUT_STRIDE, SLOTS, HALVES, M, N, K,
            )  # fmt: skip
    return (work + tl.num_programs(0) - total % tl.num_programs(0)) % tl.num_programs(0)


@triton.jit(do_not_specialize=["tokens"])
def _experts_kernel(
    x_ptr: tl.tensor, x_scales_ptr: tl.tensor, out_ptr: tl.tensor,
    counts_ptr: tl.tensor, visits_ptr: tl.tensor, tokens: tl.tensor, bias_ptr: tl.tensor,
    text: tl.tensor, text_scales_ptr: tl.tensor, TEXT: tl.constexpr, TEXT_OUTPUTS: tl.constexpr,
    TEXT_INPUTS: tl.constexpr, TEXT_FORMAT: tl.constexpr, TEXT_GROUP: tl.constexpr, TEXT_TMA: tl.constexpr,
    image: tl.tensor, image_scales_ptr: tl.tensor, IMAGE: tl.constexpr, IMAGE_OUTPUTS: tl.constexpr,
    IMAGE_INPUTS: tl.constexpr, IMAGE_FORMAT: tl.constexpr, IMAGE_GROUP: tl.constexpr, IMAGE_TMA: tl.constexpr,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, SLOTS: tl.constexpr, HALVES: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP)
    let_next_start(OVERLAP)
    counts = tl.load(counts_ptr + tl.arange(0, EXPERTS_BLOCK), tl.arange(0, EXPERTS_BLOCK) < TEXT + IMAGE, 0)
    work = _bank_tiles(
        x_ptr, x_scales_ptr, out_ptr, visits_ptr, counts, tokens, tl.program_id(0), text, text_scales_ptr,
        bias_ptr, (FUNCTION, ALPHA, LIMIT, UP_OFFSET),
        0, TEXT, TEXT_OUTPUTS, TEXT_INPUTS, TEXT_FORMAT, TEXT_GROUP, TEXT_TMA,
        X_STRIDE, OUT_STRIDE, SLOTS, HALVES, M, N, K,
    )  # fmt: skip
    if IMAGE:
        _bank_tiles(
            x_ptr, x_scales_ptr, out_ptr, visits_ptr, counts, tokens, work, image, image_scales_ptr,
            None, (FUNCTION, ALPHA, LIMIT, UP_OFFSET),
            TEXT, IMAGE, IMAGE_OUTPUTS, IMAGE_INPUTS, IMAGE_FORMAT, IMAGE_GROUP, IMAGE_TMA,
            X_STRIDE, OUT_STRIDE, SLOTS, HALVES, M, N, K,
        )  # fmt: skip


@triton.jit
def _sum_kernel(
    outputs_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor,
    SLOTS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        output = tl.load(outputs_ptr + (token * SLOTS + slot) * HIDDEN + column, column < HIDDEN)
        total += output.to(tl.float32) * tl.load(weights_ptr + token * SLOTS + slot)
    tl.store(out_ptr + token * HIDDEN + column, total, column < HIDDEN)
