"""The fused MoE product in three launches: gather, gate/up and SwiGLU; down and weighting; the sum for each token.

Both banks and the shared experts run in the same launches. Each program works out its expert from the counts on the
device, so the host never learns the routing, and an expert without tokens costs nothing.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from model_executor.kernels.backend import (
    Kernel,
    TensorDescriptor,
    card_of,
    cdiv,
    launch,
    let_next_start,
    power_of_two,
    tl,
    triton,
    wait,
)
from model_executor.kernels.linear import linear_reference
from model_executor.kernels.routing import Routes
from model_executor.kernels.tiles import Tile, expert_tile
from model_executor.kernels.vector import swiglu_halves, vector_experts, weight_rows


class Bank(NamedTuple):
    gate_up: Tensor  # [experts, 2 * width, hidden], gate first
    down: Tensor  # [experts, hidden, width]
    shared: int = 0  # the last so many experts are visited by every token


def fused_experts_reference(x: Tensor, routes: Routes, banks: Sequence[Bank]) -> Tensor:
    """The weighted sum of each token's experts: x [tokens, hidden] -> [tokens, hidden]."""
    (tokens, slots), hidden = routes.weights.shape, x.shape[1]
    outputs = x.new_empty(tokens * slots, hidden)
    experts = ((bank, index) for bank in banks for index in range(len(bank.down)))
    for expert, ((bank, index), count) in enumerate(zip(experts, routes.counts.tolist(), strict=True)):
        if count:
            visits = routes.visits[expert, :count]
            inner = linear_reference(x[visits // slots], bank.gate_up[index], gated=True)
            outputs[visits] = linear_reference(inner, bank.down[index])
    return (outputs.view(tokens, slots, hidden) * routes.weights[..., None]).sum(1).to(x.dtype)


def fused_experts_triton(x: Tensor, routes: Routes, banks: Sequence[Bank]) -> Tensor:
    (tokens, slots), hidden = routes.weights.shape, x.shape[1]
    if tokens == 1 and len(banks) == 1:
        return vector_experts(x, routes.chosen, routes.weights, *banks[0])
    problem = (card_of(x.device), x.itemsize, power_of_two(tokens), len(routes.counts), slots)
    inner = x.new_empty(tokens * slots, max(bank.down.shape[2] for bank in banks))  # in expert order
    outputs = x.new_empty(tokens * slots, hidden)  # in visit order
    grouped_product(x, inner, routes, banks, expert_tile(*problem, *banks[0].gate_up.shape[1:]), gated=True)
    grouped_product(inner, outputs, routes, banks, expert_tile(*problem, *banks[0].down.shape[1:]), gated=False)
    out = x.new_empty(tokens, hidden)
    launch(_sum_kernel, (tokens, cdiv(hidden, 512)), outputs, out, SLOTS=slots, HIDDEN=hidden, BLOCK=512, num_warps=2)
    return out


fused_experts = Kernel(fused_experts_triton, fused_experts_reference)


def grouped_product(x: Tensor, out: Tensor, routes: Routes, banks: Sequence[Bank], tile: Tile, gated: bool) -> None:
    """The first product (`gated`) or the second."""
    weights = [bank.gate_up if gated else bank.down for bank in banks]
    (tokens, slots), experts, halves = routes.weights.shape, len(routes.counts), 2 if gated else 1
    shapes = [(len(weight), weight.shape[1] // halves, weight.shape[2]) for weight in weights]
    tma = tile.tma and all(inputs * x.itemsize % 16 == 0 for _, _, inputs in shapes)
    sources = [
        TensorDescriptor.from_tensor(weight.view(count * halves, outputs, inputs), [halves, tile.n // halves, tile.k])
        if tma
        else weight
        for weight, (count, outputs, inputs) in zip(weights, shapes, strict=True)
    ]
    # However the visits fall, each expert that has any adds at most one partly filled tile.
    row_tiles = min(tokens * slots, (tokens * slots + experts * (tile.m - 1)) // tile.m)
    programs = row_tiles * max(cdiv(outputs, tile.n // halves) for _, outputs, _ in shapes)
    if tile.persistent:
        programs = min(programs, card_of(x.device).processors)
    (text, image), (text_shape, image_shape) = (*sources, None)[:2], (*shapes, (0, 0, 0))[:2]
    launch(
        _experts_kernel, (programs,), x, out, text, image, routes.weights, routes.counts, routes.visits,
        tokens, *text_shape, *image_shape,
        X_STRIDE=x.stride(0), OUT_STRIDE=out.stride(0), SLOTS=slots, HALVES=halves, TMA=tma,
        EXPERTS_BLOCK=power_of_two(experts),
        M=tile.m, N=tile.n, K=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip


@triton.jit
def _load_depth(
    pointers: tl.tensor, depth: tl.tensor, live: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Columns [depth, depth + K) of the live rows; only a ragged last step pays for a mask on them."""
    if INPUTS % K == 0:
        return tl.load(pointers + depth, live[:, None], 0.0)
    else:
        return tl.load(pointers + depth, live[:, None] & (depth + tl.arange(0, K) < INPUTS)[None, :], 0.0)


@triton.jit
def _tile(
    x_ptr: tl.tensor, out_ptr: tl.tensor, bank: tl.tensor, weights_ptr: tl.tensor, visits_ptr: tl.tensor,
    expert: tl.tensor, first_row: tl.tensor, rows: tl.tensor, first: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr,
    SLOTS: tl.constexpr, HALVES: tl.constexpr, TMA: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    """The first M of `rows` visits, which start at `first_row` in expert order, and the outputs from `first`."""
    live, row = tl.arange(0, M) < rows, first_row + tl.arange(0, M)
    visit = tl.load(visits_ptr + tl.arange(0, M), live, 0).to(tl.int64)
    x_ptrs = x_ptr + (visit // SLOTS if HALVES == 2 else row)[:, None] * X_STRIDE + tl.arange(0, K)[None, :]
    if not TMA:
        weight_row = expert.to(tl.int64) * HALVES * OUTPUTS + weight_rows(first, OUTPUTS, HALVES, N)
        weight_ptrs = bank + weight_row[:, None] * INPUTS + tl.arange(0, K)[None, :]
    if HALVES == 1:
        routing_weight = tl.load(weights_ptr + visit, live, 0.0)
    product = tl.zeros((M, N), tl.float32)
    for depth in range(0, INPUTS, K):
        x = _load_depth(x_ptrs, depth, live, INPUTS, K)
        if TMA:
            weight = tl.reshape(bank.load([expert * HALVES, first, depth]), (N, K))
        else:
            weight = _load_depth(weight_ptrs, depth, tl.full((N,), True, tl.int1), INPUTS, K)
        product = tl.dot(x, weight.T, product, input_precision="ieee")

    if HALVES == 2:
        result = swiglu_halves(product, M, N)
    else:
        result, row = product * routing_weight[:, None], visit
    column = first + tl.arange(0, N // HALVES)[None, :]
    tl.store(out_ptr + row[:, None] * OUT_STRIDE + column, result, live[:, None] & (column < OUTPUTS))


@triton.jit
def _bank_tiles(
    x_ptr: tl.tensor, out_ptr: tl.tensor, bank: tl.tensor, weights_ptr: tl.tensor, visits_ptr: tl.tensor,
    counts: tl.tensor, tokens: tl.tensor, work: tl.tensor,
    FIRST: tl.constexpr, EXPERTS: tl.constexpr, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, SLOTS: tl.constexpr, HALVES: tl.constexpr, TMA: tl.constexpr,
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
                x_ptr, out_ptr, bank, weights_ptr, visits, expert - FIRST, first_row, rows, first,
                OUTPUTS, INPUTS, X_STRIDE, OUT_STRIDE, SLOTS, HALVES, TMA, M // 2, N, K,
            )  # fmt: skip
        else:
            _tile(
                x_ptr, out_ptr, bank, weights_ptr, visits, expert - FIRST, first_row, rows, first,
                OUTPUTS, INPUTS, X_STRIDE, OUT_STRIDE, SLOTS, HALVES, TMA, M, N, K,
            )  # fmt: skip
    return (work + tl.num_programs(0) - total % tl.num_programs(0)) % tl.num_programs(0)


@triton.jit(do_not_specialize=["tokens"])
def _experts_kernel(
    x_ptr: tl.tensor, out_ptr: tl.tensor, text: tl.tensor, image: tl.tensor,
    weights_ptr: tl.tensor, counts_ptr: tl.tensor, visits_ptr: tl.tensor, tokens: tl.tensor,
    TEXT: tl.constexpr, TEXT_OUTPUTS: tl.constexpr, TEXT_INPUTS: tl.constexpr,
    IMAGE: tl.constexpr, IMAGE_OUTPUTS: tl.constexpr, IMAGE_INPUTS: tl.constexpr,
    X_STRIDE: tl.constexpr, OUT_STRIDE: tl.constexpr, SLOTS: tl.constexpr, HALVES: tl.constexpr, TMA: tl.constexpr,
    EXPERTS_BLOCK: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP)
    counts = tl.load(counts_ptr + tl.arange(0, EXPERTS_BLOCK), tl.arange(0, EXPERTS_BLOCK) < TEXT + IMAGE, 0)
    work = _bank_tiles(
        x_ptr, out_ptr, text, weights_ptr, visits_ptr, counts, tokens, tl.program_id(0),
        0, TEXT, TEXT_OUTPUTS, TEXT_INPUTS, X_STRIDE, OUT_STRIDE, SLOTS, HALVES, TMA, M, N, K,
    )  # fmt: skip
    if IMAGE:
        _bank_tiles(
            x_ptr, out_ptr, image, weights_ptr, visits_ptr, counts, tokens, work,
            TEXT, IMAGE, IMAGE_OUTPUTS, IMAGE_INPUTS, X_STRIDE, OUT_STRIDE, SLOTS, HALVES, TMA, M, N, K,
        )  # fmt: skip
    let_next_start(OVERLAP)


@triton.jit
def _sum_kernel(
    outputs_ptr: tl.tensor, out_ptr: tl.tensor,
    SLOTS: tl.constexpr, HIDDEN: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        total += tl.load(outputs_ptr + (token * SLOTS + slot) * HIDDEN + column, column < HIDDEN).to(tl.float32)
    tl.store(out_ptr + token * HIDDEN + column, total, column < HIDDEN)
