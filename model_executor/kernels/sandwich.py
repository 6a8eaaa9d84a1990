"""The RMS norms on both sides of a layer's MLPs, in one launch before them and one after."""

from __future__ import annotations

from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from model_executor.kernels.backend import Kernel, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.launch import launch


class ExpertInputs(NamedTuple):
    """The weights of two further norms of the residual stream. The router's is also divided by sqrt(hidden)."""

    experts: Tensor
    router: Tensor


class ExpertOutput(NamedTuple):
    """What experts beside the dense MLP gave, and the weights of the norms that each takes before they are added."""

    rows: Tensor
    dense_weight: Tensor
    weight: Tensor


def _norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], weight.float(), eps)


def before_mlps_reference(
    x: Tensor, residual: Tensor, after: Tensor, before: Tensor, further: ExpertInputs | None, eps: float
) -> list[Tensor]:
    """Add x, normalised by the weight `after`, to `residual` in place. Gives the sum normalised by each other one."""
    residual.copy_(residual + _norm(x, after, eps))
    weights = [before]
    if further is not None:
        weights += further.experts, further.router.float() * x.shape[1] ** -0.5
    return [_norm(residual, weight, eps).to(x.dtype) for weight in weights]


def after_mlps_reference(
    x: Tensor, residual: Tensor, weight: Tensor, scalar: Tensor, experts: ExpertOutput | None, eps: float
) -> Tensor:
    """Normalise x, or its sum with the experts' output. That, and `residual` in place, are multiplied by scalar [1]."""
    if experts is not None:
        x = _norm(x, experts.dense_weight, eps) + _norm(experts.rows, experts.weight, eps)
    residual.mul_(scalar)
    return (_norm(x, weight, eps) * scalar).to(residual.dtype)


def before_mlps_triton(
    x: Tensor, residual: Tensor, after: Tensor, before: Tensor, further: ExpertInputs | None, eps: float
) -> list[Tensor]:
    assert x.is_contiguous() and residual.is_contiguous()
    outs = [x.new_empty(x.shape) for _ in range(3 if further else 1)]
    launch(
        _before_kernel, (x.shape[0],), x, residual, after, before, *(further or (None, None)), *[*outs, None, None][:3],
        float(eps), x.shape[1] ** -0.5, **_row_constants(x),
    )  # fmt: skip
    return outs


def after_mlps_triton(
    x: Tensor, residual: Tensor, weight: Tensor, scalar: Tensor, experts: ExpertOutput | None, eps: float
) -> Tensor:
    assert x.is_contiguous() and residual.is_contiguous() and (experts is None or experts.rows.is_contiguous())
    out = x.new_empty(x.shape)
    launch(
        _after_kernel, (x.shape[0],), x, residual, weight, scalar, *(experts or (None, None, None)), out, float(eps),
        **_row_constants(x),
    )  # fmt: skip
    return out


before_mlps = Kernel(before_mlps_triton, before_mlps_reference)
after_mlps = Kernel(after_mlps_triton, after_mlps_reference)


def _row_constants(x: Tensor) -> dict[str, int]:
    block = power_of_two(x.shape[1])
    return {"SIZE": x.shape[1], "BLOCK": block, "num_warps": min(max(block // 512, 1), 16)}


@triton.jit
def _row(pointer: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    return tl.load(pointer + tl.arange(0, BLOCK), tl.arange(0, BLOCK) < SIZE, 0.0)


@triton.jit
def _store_row(pointer: tl.tensor, values: tl.tensor, SIZE: tl.constexpr) -> None:
    columns = tl.arange(0, values.shape[0])
    tl.store(pointer + columns, values, columns < SIZE)


@triton.jit
def _unit(row: tl.tensor, eps: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    x = row.to(tl.float32)
    return x * tl.rsqrt(tl.sum(x * x) / SIZE + eps)


@triton.jit
def _row_start(SIZE: tl.constexpr) -> tl.tensor:
    return (tl.num_programs(0) - 1 - tl.program_id(0)).to(tl.int64) * SIZE  # The last rows are still in L2.


@triton.jit
def _before_kernel(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, after_ptr: tl.tensor, before_ptr: tl.tensor,
    experts_ptr: tl.tensor, router_ptr: tl.tensor, out_ptr: tl.tensor, experts_out_ptr: tl.tensor,
    router_out_ptr: tl.tensor, eps: tl.tensor, router_scale: tl.tensor,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    start = _row_start(SIZE)
    after, before = _row(after_ptr, SIZE, BLOCK), _row(before_ptr, SIZE, BLOCK)
    if experts_ptr is not None:
        experts, router = _row(experts_ptr, SIZE, BLOCK), _row(router_ptr, SIZE, BLOCK)
    wait(OVERLAP)
    x, residual = _row(x_ptr + start, SIZE, BLOCK), _row(residual_ptr + start, SIZE, BLOCK)
    total = (residual.to(tl.float32) + _unit(x, eps, SIZE) * after.to(tl.float32)).to(residual.dtype)
    _store_row(residual_ptr + start, total, SIZE)
    unit = _unit(total, eps, SIZE)
    _store_row(out_ptr + start, unit * before.to(tl.float32), SIZE)
    if experts_ptr is not None:
        _store_row(experts_out_ptr + start, unit * experts.to(tl.float32), SIZE)
        _store_row(router_out_ptr + start, unit * router.to(tl.float32) * router_scale, SIZE)


@triton.jit
def _after_kernel(
    x_ptr: tl.tensor, residual_ptr: tl.tensor, weight_ptr: tl.tensor, scalar_ptr: tl.tensor,
    sparse_ptr: tl.tensor, dense_weight_ptr: tl.tensor, sparse_weight_ptr: tl.tensor, out_ptr: tl.tensor,
    eps: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    start = _row_start(SIZE)
    weight, scalar = _row(weight_ptr, SIZE, BLOCK), tl.load(scalar_ptr).to(tl.float32)
    if sparse_ptr is not None:
        dense_weight, sparse_weight = _row(dense_weight_ptr, SIZE, BLOCK), _row(sparse_weight_ptr, SIZE, BLOCK)
    wait(OVERLAP)
    x, residual = _row(x_ptr + start, SIZE, BLOCK), _row(residual_ptr + start, SIZE, BLOCK)
    if sparse_ptr is not None:
        sparse = _row(sparse_ptr + start, SIZE, BLOCK)
        x = _unit(x, eps, SIZE) * dense_weight.to(tl.float32) + _unit(sparse, eps, SIZE) * sparse_weight.to(tl.float32)
    _store_row(out_ptr + start, _unit(x, eps, SIZE) * weight.to(tl.float32) * scalar, SIZE)
    _store_row(residual_ptr + start, residual.to(tl.float32) * scalar, SIZE)
