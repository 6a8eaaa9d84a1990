"""Products of a single row, where nothing counts but keeping the memory bus busy.

Each program reads a few whole weight rows into registers, and only then waits for its input. So the weights of one
product stream in while the short kernels before it run.
"""

from __future__ import annotations

from torch import Tensor

from model_executor.kernels.backend import card_of, cdiv, launch, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.tiles import Tile, vector_tile


def vector_linear(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: Tile | None = None) -> Tensor:
    """`linear` for x [1, inputs]."""
    halves = 2 if gated else 1
    outputs, inputs = len(weight) // halves, weight.shape[1]
    out, tile = x.new_empty(1, outputs), tile or vector_tile(card_of(x.device), x.itemsize, *weight.shape)
    launch(
        _linear_kernel, (cdiv(outputs, tile.n // halves),), x.contiguous(), weight, bias, out,
        OUTPUTS=outputs, INPUTS=inputs, HALVES=halves, N=tile.n, K=tile.k, num_warps=tile.warps,
    )  # fmt: skip
    return out


def vector_experts(x: Tensor, chosen: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, shared: int) -> Tensor:
    """`fused_experts` for one token and one bank, in two launches. The last `shared` of `chosen` need no router."""
    (experts, hidden, width), slots = down.shape, chosen.shape[1]
    inner, out = x.new_empty(slots, width), x.new_empty(1, hidden)
    tile = vector_tile(card_of(x.device), x.itemsize, 2 * width, hidden)
    launch(
        _up_kernel, (cdiv(width, tile.n // 2), slots), x, gate_up, chosen, inner,
        EXPERTS=experts, SHARED=shared, WIDTH=width, HIDDEN=hidden, N=tile.n, K=tile.k, num_warps=tile.warps,
    )  # fmt: skip
    block = power_of_two(slots)
    tile = vector_tile(card_of(x.device), x.itemsize, hidden, width, at_least=block)
    launch(
        _down_kernel, (cdiv(hidden, tile.n // block),), inner, down, chosen, weights, out,
        SLOTS=slots, SLOTS_BLOCK=block, WIDTH=width, HIDDEN=hidden, N=tile.n, K=tile.k, num_warps=tile.warps,
    )  # fmt: skip
    return out


@triton.jit
def weight_rows(first: tl.tensor, OUTPUTS: tl.constexpr, HALVES: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """The N weight rows behind the outputs from `first`: gate rows then up rows if HALVES is 2. All are in range."""
    index = tl.arange(0, N)
    return tl.minimum(first + index % (N // HALVES), OUTPUTS - 1) + index // (N // HALVES) * OUTPUTS


@triton.jit
def swiglu_halves(product: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """M rows of N / 2 gate columns and N / 2 up columns -> [M, N / 2]."""
    gate, up = tl.split(tl.permute(tl.reshape(product, (M, 2, N // 2)), (0, 2, 1)))
    return gate * tl.sigmoid(gate) * up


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
    x_ptrs = tl.broadcast_to(x_ptrs, weight_ptrs.shape)  # Each thread loads its own x: L1 is quicker than a shuffle.
    for depth in tl.static_range(0, INPUTS, K):
        x = tl.load(x_ptrs[:, None] + depth + column, depth + column < INPUTS, 0.0)
        product += weights[depth // K].to(tl.float32) * x.to(tl.float32)
    return tl.sum(product, 1)


@triton.jit
def _linear_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HALVES: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    first = tl.program_id(0) * (N // HALVES)
    row = weight_rows(first, OUTPUTS, HALVES, N).to(tl.int64)
    if bias_ptr is not None:
        bias = tl.load(bias_ptr + row)
    product = dot_rows(x_ptr + tl.arange(0, 1), weight_ptr + row * INPUTS, INPUTS, K, OVERLAP)
    if bias_ptr is not None:
        product += bias.to(tl.float32)
    if HALVES == 2:
        product = tl.reshape(swiglu_halves(product, 1, N), (N // 2,))
    column = first + tl.arange(0, N // HALVES)
    tl.store(out_ptr + column, product, column < OUTPUTS)


@triton.jit
def _up_kernel(
    x_ptr: tl.tensor, gate_up_ptr: tl.tensor, chosen_ptr: tl.tensor, inner_ptr: tl.tensor,
    EXPERTS: tl.constexpr, SHARED: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    # The shared experts go first, so that their weights stream in while the router decides.
    slot, expert = tl.num_programs(1) - 1 - tl.program_id(1), EXPERTS - 1 - tl.program_id(1)
    if tl.program_id(1) >= SHARED:
        wait(OVERLAP)
        expert = tl.load(chosen_ptr + slot)
    first = tl.program_id(0) * (N // 2)
    row = expert.to(tl.int64) * 2 * WIDTH + weight_rows(first, WIDTH, 2, N)
    product = dot_rows(x_ptr + tl.arange(0, 1), gate_up_ptr + row * HIDDEN, HIDDEN, K, OVERLAP)
    column = first + tl.arange(0, N // 2)[None, :]
    tl.store(inner_ptr + slot * WIDTH + column, swiglu_halves(product, 1, N), column < WIDTH)


@triton.jit
def _down_kernel(
    inner_ptr: tl.tensor, down_ptr: tl.tensor, chosen_ptr: tl.tensor, weights_ptr: tl.tensor, out_ptr: tl.tensor,
    SLOTS: tl.constexpr, SLOTS_BLOCK: tl.constexpr, WIDTH: tl.constexpr, HIDDEN: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    """A few outputs of every visited expert, and their weighted sum."""
    COLUMNS: tl.constexpr = N // SLOTS_BLOCK
    first, index = tl.program_id(0) * COLUMNS, tl.arange(0, N)
    slot = tl.minimum(index % SLOTS_BLOCK, SLOTS - 1)
    # This kernel starts only after the up kernel has waited for the routes, so they may be read early, past L1.
    expert = tl.load(chosen_ptr + slot, cache_modifier=".cg").to(tl.int64)
    row = expert * HIDDEN + tl.minimum(first + index // SLOTS_BLOCK, HIDDEN - 1)
    product = dot_rows(inner_ptr + slot * WIDTH, down_ptr + row * WIDTH, WIDTH, K, OVERLAP)
    product = tl.where(index % SLOTS_BLOCK < SLOTS, product * tl.load(weights_ptr + slot), 0.0)
    column = first + tl.arange(0, COLUMNS)
    tl.store(out_ptr + column, tl.sum(tl.reshape(product, (COLUMNS, SLOTS_BLOCK)), 1), column < HIDDEN)
