"""Dense products, with SwiGLU fused in. One row goes through our kernel; from two on, cuBLAS is faster."""

from __future__ import annotations

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.backend import Kernel, cdiv, launch, let_next_start, tl, triton, wait
from model_executor.kernels.vector import vector_linear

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
    if len(x) == 1:
        return vector_linear(x, weight, bias, gated)
    y = F.linear(x, weight, bias)
    if not gated:
        return y
    width = len(weight) // 2
    out = y.new_empty(len(x), width)
    launch(_swiglu_kernel, (len(x), cdiv(width, 1024)), y, out, WIDTH=width, BLOCK=1024)
    return out


linear = Kernel(linear_triton, linear_reference)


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
