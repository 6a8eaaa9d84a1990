"""The loop over keys that the attention kernels share. Scores are in base 2."""

from __future__ import annotations

import math
from typing import NamedTuple

from torch import Tensor

from model_executor.kernels.backend import constant, tl, triton

LOG2_E = constant(math.log2(math.e))


class Scoring(NamedTuple):
    scale: float
    window: int | None = None  # A query sees only so many positions, its own included.
    soft_cap: float | None = None  # A scaled score s becomes soft_cap * tanh(s / soft_cap).
    sinks: Tensor | None = None  # [heads]: one more score in each softmax, which has no value
    ahead: Tensor | None = None  # [tokens]: a query also sees so many of the rows after it, within its own sequence


@triton.jit
def row_offsets(page: tl.tensor, position: tl.tensor, PAGE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Where these positions' rows start in the cache.

    Triton 3.6 takes `page * PAGE + position % PAGE` for a multiple of PAGE, and so every row for an aligned one.
    """
    return page.to(tl.int64) * (PAGE * WIDTH) + position % PAGE * WIDTH


@triton.jit
def start_softmax(sinks_ptr: tl.tensor, head: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The weighted sum, the top score and the mass before any key. A sink counts as a key without a value."""
    top = tl.full(head.shape, -float("inf"), tl.float32)
    mass = tl.zeros(head.shape, tl.float32)
    if sinks_ptr is not None:
        top = tl.load(sinks_ptr + head).to(tl.float32) * LOG2_E
        mass = tl.full(head.shape, 1.0, tl.float32)
    return tl.zeros((head.shape[0], K), tl.float32), top, mass


@triton.jit
def capped(score: tl.tensor, scale: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """The score is unscaled, and stays so."""
    if CAP is not None:
        unit = CAP * LOG2_E / scale
        score = unit * (2 * tl.sigmoid(score * (2 / unit)) - 1)  # tanh(x) is 2 * sigmoid(2 * x) - 1.
    return score


@triton.jit
def accumulate(
    total: tl.tensor, top: tl.tensor, mass: tl.tensor, q: tl.tensor, position: tl.tensor,
    keys_ptr: tl.tensor, values_ptr: tl.tensor, pages_ptr: tl.tensor,
    oldest: tl.tensor, low: tl.tensor, high: tl.tensor, scale: tl.tensor,
    STRIDE: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr, WINDOW: tl.constexpr, CAP: tl.constexpr,
    N: tl.constexpr, K: tl.constexpr, EDGE: tl.constexpr, last: tl.tensor = None, value_column: tl.tensor = None,
    INVARIANT: tl.constexpr = False,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Online softmax over keys [low, high). Without EDGE they are whole tiles, which every query may see.

    A query sees the keys up to its `last`, by default its position. `total` may have only some `value_column`s.
    """
    column = tl.arange(0, K)[None, :]
    last_key = position if last is None else last
    own_column = column if value_column is None else value_column
    for first in range(low, high, N):
        key = first + tl.arange(0, N)
        live = tl.full((N, 1), 1, tl.int1)
        if EDGE:
            page = tl.load(pages_ptr + key // PAGE, key < high, 0)
            live = (key < high)[:, None]  # Slots past the end may hold another request's NaN.
        else:
            page = tl.load(pages_ptr + key // PAGE)
        if WINDOW is not None:
            live = live & (key >= oldest)[:, None]  # So may those behind the window.
        rows = row_offsets(page, key, PAGE, STRIDE)[:, None]
        keys = tl.load(keys_ptr + (rows + column), live & (column < DIM), 0.0)
        score = capped(tl.dot(q, keys.to(q.dtype).T, input_precision="ieee"), scale, CAP)
        if EDGE:
            score = tl.where(key[None, :] <= last_key[:, None], score, -float("inf"))
        if WINDOW is not None:  # Finite, because a row may see no key of its first tiles.
            score = tl.where(key[None, :] > position[:, None] - WINDOW, score, -1e30)
        new_top = tl.maximum(top, tl.max(score, 1) * scale)
        weight = tl.exp2(score * scale - new_top[:, None])
        if WINDOW is not None:
            weight = tl.where(score == -1e30, 0.0, weight)
        decay = tl.exp2(top - new_top)
        if INVARIANT:  # The order of `tl.sum` depends on the tile, and that of a product does not.
            added = tl.max(tl.dot(weight.to(q.dtype), tl.full((N, 16), 1, q.dtype), input_precision="ieee"), 1)
        else:
            added = tl.sum(weight, 1)
        top, mass = new_top, mass * decay + added
        value = tl.load(values_ptr + (rows + own_column), live & (own_column < DIM), 0.0).to(q.dtype)
        total = tl.dot(weight.to(value.dtype), value, total * decay[:, None], input_precision="ieee")
    return total, top, mass
