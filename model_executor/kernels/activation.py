"""What a gated product makes of its two halves. The products fuse it in, and it also has a kernel of its own."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.backend import Kernel, cdiv, constant, let_next_start, tl, triton, wait
from model_executor.kernels.launch import launch

#: The functions that the kernels have, by transformers' names.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
}
_ROOT_OF_HALF = constant(math.sqrt(0.5))
_ROOT_OF_8_BY_PI = constant(math.sqrt(8 / math.pi))


class Activation(NamedTuple):
    """function(gate) * (up + up_offset)."""

    function: str = "silu"
    alpha: float = 1.0  # makes silu gate * sigmoid(alpha * gate)
    limit: float | None = None  # Before all else, gate is clamped from above at this, and up from both sides.
    up_offset: float = 0.0


SILU = Activation()


def activate_reference(gate_up: Tensor, activation: Activation) -> Tensor:
    """[..., 2 * width], gate first -> [..., width], in float32."""
    function, alpha, limit, up_offset = activation
    gate, up = gate_up.float().chunk(2, dim=-1)
    if limit is not None:
        gate = gate.clamp(max=limit)
        up = up.clamp(-limit, limit)
    if up_offset:
        up = up + up_offset
    opened = FUNCTIONS[function](gate) if alpha == 1 else gate * (alpha * gate).sigmoid()
    return opened * up


def activate_triton(gate_up: Tensor, activation: Activation) -> Tensor:
    """For products that cuBLAS has made: [rows, 2 * width] -> [rows, width]."""
    rows, width = gate_up.shape[0], gate_up.shape[1] // 2
    out = gate_up.new_empty(rows, width)
    grid = (rows, cdiv(width, 1024))
    launch(_activate_kernel, grid, gate_up, out, WIDTH=width, BLOCK=1024, **activation_constants(activation))
    return out


def _activate_rounded(gate_up: Tensor, activation: Activation) -> Tensor:
    return activate_reference(gate_up, activation).to(gate_up.dtype)


activation_of = Kernel(activate_triton, _activate_rounded)


@cache
def activation_constants(activation: Activation | None) -> dict[str, Any]:
    """A kernel takes them one by one, as Triton's versions treat a constant tuple differently. None is no gate."""
    function, alpha, limit, up_offset = activation or (None, None, None, None)
    return {"FUNCTION": function, "ALPHA": alpha, "LIMIT": limit, "UP_OFFSET": up_offset}


@triton.jit
def activate(gate: tl.tensor, up: tl.tensor, activation: tl.tuple, sigmoid: tl.constexpr) -> tl.tensor:
    """`activation` holds the constants, in `Activation`'s order. The Hopper product brings a `sigmoid` of its own."""
    FUNCTION: tl.constexpr = activation[0]
    ALPHA: tl.constexpr = activation[1]
    LIMIT: tl.constexpr = activation[2]
    UP_OFFSET: tl.constexpr = activation[3]
    if LIMIT is not None:  # A NaN must stay one, or an overflow would pass for an answer.
        gate = tl.minimum(gate, LIMIT, tl.PropagateNan.ALL)
        up = tl.maximum(tl.minimum(up, LIMIT, tl.PropagateNan.ALL), -LIMIT, tl.PropagateNan.ALL)
    if UP_OFFSET != 0:
        up += UP_OFFSET
    if FUNCTION == "silu":
        opened = gate * sigmoid(gate if ALPHA == 1 else gate * ALPHA)
    elif FUNCTION == "gelu":
        opened = 0.5 * gate * (1 + tl.erf(gate * _ROOT_OF_HALF))
    elif FUNCTION == "gelu_pytorch_tanh":  # (1 + tanh(y)) / 2 is sigmoid(2 y).
        opened = gate * sigmoid(gate * (gate * gate * (0.044715 * _ROOT_OF_8_BY_PI) + _ROOT_OF_8_BY_PI))
    else:
        tl.static_assert(FUNCTION == "relu" or FUNCTION == "relu2")
        opened = tl.maximum(gate, 0.0, tl.PropagateNan.ALL)
        if FUNCTION == "relu2":
            opened *= opened
    return opened * up


@triton.jit
def activate_halves(product: tl.tensor, activation: tl.tuple, M: tl.constexpr, N: tl.constexpr) -> tl.tensor:
    """M rows of N / 2 gate columns and N / 2 up columns -> [M, N / 2]."""
    gate, up = tl.split(tl.permute(tl.reshape(product, (M, 2, N // 2)), (0, 2, 1)))
    return activate(gate, up, activation, tl.sigmoid)


@triton.jit
def _activate_kernel(
    gate_up_ptr: tl.tensor, out_ptr: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    FUNCTION: tl.constexpr, ALPHA: tl.constexpr, LIMIT: tl.constexpr, UP_OFFSET: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    row = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    gate = tl.load(gate_up_ptr + row * 2 * WIDTH + column, column < WIDTH).to(tl.float32)
    up = tl.load(gate_up_ptr + row * 2 * WIDTH + WIDTH + column, column < WIDTH).to(tl.float32)
    out_ptrs = out_ptr + row * WIDTH + column
    tl.store(out_ptrs, activate(gate, up, (FUNCTION, ALPHA, LIMIT, UP_OFFSET), tl.sigmoid), column < WIDTH)
