"""RoPE's cosines and sines for a step's positions, in one launch."""

from __future__ import annotations

import torch
from torch import Tensor

from model_executor.kernels.backend import Kernel, cdiv, let_next_start, power_of_two, tl, triton, wait
from model_executor.kernels.launch import launch

_AT_ONCE = 128  # angles of a program: one for each thread


def angles_reference(
    positions: Tensor, frequencies: Tensor, axes: Tensor | None, amplitude: float
) -> tuple[Tensor, Tensor]:
    """For positions [axes, tokens] and frequencies [pairs] or [tokens, pairs]: float32 [tokens, pairs], twice.

    Each pair turns by the position on its one of the `axes` [pairs], by default the first.
    """
    by_pair = positions[:1].T if axes is None else positions.T.index_select(1, axes)
    radians = (by_pair * frequencies).contiguous()
    cos, sin = radians.cos(), radians.sin()
    return (cos, sin) if amplitude == 1 else (cos * amplitude, sin * amplitude)


def angles_triton(
    positions: Tensor, frequencies: Tensor, axes: Tensor | None, amplitude: float
) -> tuple[Tensor, Tensor]:
    tokens, pairs = positions.shape[1], frequencies.shape[-1]
    cos, sin = (positions.new_empty(tokens, pairs, dtype=torch.float32) for _ in range(2))
    block = power_of_two(pairs)
    together = max(_AT_ONCE // block, 1)
    launch(
        _angles_kernel, (cdiv(tokens, together),), positions.contiguous(), frequencies.contiguous(), axes, cos, sin,
        tokens, float(amplitude), PAIRS=pairs, BY_TOKEN=frequencies.dim() == 2, M=together, BLOCK=block,
    )  # fmt: skip
    return cos, sin


angles = Kernel(angles_triton, angles_reference)


@triton.jit(do_not_specialize=["tokens"], do_not_specialize_on_alignment=["positions_ptr"])
def _angles_kernel(
    positions_ptr: tl.tensor, frequencies_ptr: tl.tensor, axes_ptr: tl.tensor, cos_ptr: tl.tensor, sin_ptr: tl.tensor,
    tokens: tl.tensor, amplitude: tl.tensor,
    PAIRS: tl.constexpr, BY_TOKEN: tl.constexpr, M: tl.constexpr, BLOCK: tl.constexpr, OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    let_next_start(OVERLAP)
    wait(OVERLAP)
    token, pair = tl.program_id(0) * M + tl.arange(0, M)[:, None], tl.arange(0, BLOCK)[None, :]
    place, inside = token * PAIRS + pair, (token < tokens) & (pair < PAIRS)
    axis = 0 * pair if axes_ptr is None else tl.load(axes_ptr + pair, pair < PAIRS, 0)
    position = tl.load(positions_ptr + axis * tokens + token, inside, 0)
    frequency = tl.load(frequencies_ptr + (place if BY_TOKEN else pair + 0 * token), inside, 0.0)
    radians = position.to(tl.float32) * frequency
    tl.store(cos_ptr + place, tl.cos(radians) * amplitude, inside)
    tl.store(sin_ptr + place, tl.sin(radians) * amplitude, inside)
