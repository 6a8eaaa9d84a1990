"""Dense products, with SwiGLU fused in. Few rows stream the weights through our kernel; many go to cuBLAS."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.backend import (
    PREFETCH_BYTES,
    Kernel,
    card_of,
    cdiv,
    launch,
    let_next_start,
    power_of_two,
    prefetch,
    tl,
    triton,
    wait,
)
from model_executor.kernels.tiles import Tile, linear_tile

FEW_ROWS = 32
_UPCAST_ROWS = 6  # from here on, converting the weights costs less than a CPU's emulated 16-bit product


def linear_reference(x: Tensor, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Tensor:
    """x [rows, inputs] times weight [outputs, inputs]. If `gated`, the halves of that become silu(gate) * up."""
    if len(x) >= _UPCAST_ROWS and x.is_cpu and not _cpu_multiplies(x.dtype):
        y = F.linear(x.float(), weight.float(), None if bias is None else bias.float())
    else:
        y = F.linear(x, weight, bias)
    if gated:
        gate, up = y.float().chunk(2, dim=-1)
        y = F.silu(gate) * up
    return y.to(x.dtype)


@cache
def _cpu_multiplies(dtype: torch.dtype) -> bool:
    if dtype == torch.float32:
        return True
    mkldnn = torch.ops.mkldnn
    return torch.backends.mkldnn.is_available() and (
        mkldnn._is_mkldnn_bf16_supported() if dtype == torch.bfloat16 else mkldnn._is_mkldnn_fp16_supported()
    )


def linear_triton(x: Tensor, weight: Tensor, bias: Tensor | None = None, gated: bool = False) -> Tensor:
    if len(x) <= FEW_ROWS:
        tile = linear_tile(card_of(x.device), x.itemsize, power_of_two(len(x)), *weight.shape)
        return few_rows_product(x.contiguous(), weight, bias, gated, tile)
    y = F.linear(x, weight, bias)
    if not gated:
        return y
    width = len(weight) // 2
    out = y.new_empty(len(x), width)
    launch(_swiglu_kernel, (len(x), cdiv(width, 1024)), y, out, WIDTH=width, BLOCK=1024)
    return out


linear = Kernel(linear_triton, linear_reference)


def few_rows_product(x: Tensor, weight: Tensor, bias: Tensor | None, gated: bool, tile: Tile) -> Tensor:
    rows, inputs = x.shape
    halves = 2 if gated else 1
    outputs = len(weight) // halves
    out = x.new_empty(rows, outputs)
    launch(
        _linear_kernel, (cdiv(outputs, tile.n // halves), cdiv(rows, tile.m)), x, weight, bias, out, rows,
        OUTPUTS=outputs, INPUTS=inputs, HALVES=halves, PREFETCH=PREFETCH_BYTES // (inputs * x.itemsize * halves),
        M=tile.m, N=tile.n, K=tile.k, num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    return out


@triton.jit
def weight_rows(first: tl.tensor, OUTPUTS: tl.constexpr, HALVES: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """The N weight rows behind the outputs from `first`: gate rows then up rows if HALVES is 2. All are in range."""
    index = tl.arange(0, N)
    return tl.minimum(first + index % (N // HALVES), OUTPUTS - 1) + index // (N // HALVES) * OUTPUTS


@triton.jit
def swiglu_halves(product: tl.tensor, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """[M, N] as gate columns then up columns -> [M, N / 2]."""
    gate, up = tl.split(tl.permute(tl.reshape(product, (M, 2, N // 2)), (0, 2, 1)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def load_depth(
    pointers: tl.tensor, depth: tl.tensor, live: tl.tensor, INPUTS: tl.constexpr, K: tl.constexpr
) -> tl.tensor:
    """Columns [depth, depth + K) of the live rows; only a ragged last step pays for a mask on them."""
    if INPUTS % K == 0:
        return tl.load(pointers + depth, live[:, None], 0.0)
    else:
        return tl.load(pointers + depth, live[:, None] & (depth + tl.arange(0, K) < INPUTS)[None, :], 0.0)


@triton.jit
def _vector_product(
    x_ptrs: tl.tensor, weight_ptrs: tl.tensor,
    INPUTS: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """One row times N whole weight rows, which are read into registers while the kernels before this one still run."""
    weights = ()  # type: tuple
    for depth in tl.static_range(0, INPUTS, K):
        weights = weights + (load_depth(weight_ptrs, depth, tl.full((N,), True, tl.int1), INPUTS, K),)
    wait(OVERLAP)
    let_next_start(OVERLAP)
    product = tl.zeros((N, K), tl.float32)
    x_ptrs = tl.broadcast_to(x_ptrs, (N, K))  # Each thread loads its own part of x: L1 is quicker than a shuffle.
    for depth in tl.static_range(0, INPUTS, K):
        x = load_depth(x_ptrs, depth, tl.full((N,), True, tl.int1), INPUTS, K)
        product += weights[depth // K].to(tl.float32) * x.to(tl.float32)
    return tl.sum(product, 1)[None, :]


@triton.jit(do_not_specialize=["rows"])
def _linear_kernel(
    x_ptr: tl.tensor, weight_ptr: tl.tensor, bias_ptr: tl.tensor, out_ptr: tl.tensor, rows: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HALVES: tl.constexpr, PREFETCH: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    WIDTH: tl.constexpr = N // HALVES
    first, row = tl.program_id(0) * WIDTH, tl.program_id(1) * M + tl.arange(0, M)
    weight_row = weight_rows(first, OUTPUTS, HALVES, N)
    x_ptrs = x_ptr + row[:, None] * INPUTS + tl.arange(0, K)[None, :]
    weight_ptrs = weight_ptr + weight_row[:, None].to(tl.int64) * INPUTS + tl.arange(0, K)[None, :]
    if M == 1:
        product = _vector_product(x_ptrs, weight_ptrs, INPUTS, N, K, OVERLAP)
    else:
        if first < PREFETCH:
            for half in tl.static_range(HALVES):
                start = (half * OUTPUTS + first).to(tl.int64) * INPUTS
                prefetch(weight_ptr + start, tl.minimum(WIDTH, OUTPUTS - first) * INPUTS, OVERLAP)
        wait(OVERLAP)
        product = tl.zeros((M, N), tl.float32)
        for depth in range(0, INPUTS, K):
            x = load_depth(x_ptrs, depth, row < rows, INPUTS, K)
            weight = load_depth(weight_ptrs, depth, tl.full((N,), True, tl.int1), INPUTS, K)
            product = tl.dot(x, weight.T, product, input_precision="ieee")
        let_next_start(OVERLAP)

    if bias_ptr is not None:
        product += tl.load(bias_ptr + weight_row).to(tl.float32)[None, :]
    if HALVES == 2:
        product = swiglu_halves(product, M, N)
    column = first + tl.arange(0, WIDTH)
    inside = (row < rows)[:, None] & (column < OUTPUTS)[None, :]
    tl.store(out_ptr + row[:, None] * OUTPUTS + column[None, :], product, inside)


@triton.jit
def _swiglu_kernel(
    gate_up_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr
) -> None:
    let_next_start(OVERLAP)
    wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up_ptr + row * 2 * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(gate_up_ptr + row * 2 * WIDTH + WIDTH + column, column < WIDTH).to(tl.float32)
    tl.store(out_ptr + row * WIDTH + column, gate * tl.sigmoid(gate) * up, column < WIDTH)
