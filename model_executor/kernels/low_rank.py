"""Adds each row's own low-rank update to a product, in two launches: down to the adapter's rank, and up again.

The kernels find an adapter's matrices through a table of addresses. So adapters of any ranks share the launches, take
only the memory that they need, and come and go under a captured graph. A tile of rows is multiplied once for each
adapter that it holds, and several programs share that work.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor

from model_executor.kernels.backend import Kernel, cdiv, constant, let_next_start, tl, triton, wait
from model_executor.kernels.launch import launch

RANK_STEP = 16  # Ranks are padded to a multiple of this.
MAX_ADAPTERS = 1024
_FIELDS = constant(5)  # of a table's row
_PAST_ALL_KEYS = constant(2**31 - 1)
_FEW_ROWS = 512  # Up to here, latency counts: tiles are small, and the inputs are split among programs.


class Factors(NamedTuple):
    """One adapter's update of a stack of matrices: matrix `first + i` gains up[i].T @ down[i]."""

    down: Tensor  # [count, rank, inputs], contiguous
    up: Tensor  # [count, rank, outputs], contiguous
    first: int = 0


class Updates:
    """All adapters' updates of a stack of `matrices`. The key `slot * matrices + matrix` names one. Slot 0 is none."""

    def __init__(self, matrices: int, inputs: int, device: torch.device) -> None:
        self.matrices = matrices
        self.inputs = inputs
        self.factors: dict[int, Factors] = {}  # by slot
        self.table = torch.zeros(MAX_ADAPTERS + 1, _FIELDS.value, dtype=torch.int64, device=device)
        self.rank = 0  # what the launches have room for

    def put(self, slot: int, factors: Factors) -> None:
        count, rank, _ = factors.down.shape
        self.factors[slot] = factors
        self.table[slot] = torch.tensor([factors.down.data_ptr(), factors.up.data_ptr(), rank, factors.first, count])
        self.fit()

    def remove(self, slot: int) -> None:
        """The launches stay as they are until `fit`."""
        if self.factors.pop(slot, None) is not None:
            self.table[slot] = 0

    def fit(self) -> None:
        self.rank = max((factors.down.shape[1] for factors in self.factors.values()), default=0)


def add_low_rank_reference(x: Tensor, y: Tensor, keys: Tensor, updates: Updates, places: Tensor | None = None) -> None:
    """y [rows, outputs] += the update that each row's key names, of x [rows, inputs].

    x may be token ids [rows], which stand for one-hot rows. Given `places`, row i of x adds to row places[i] of y.
    """
    for key in keys.unique().tolist():
        slot, matrix = divmod(key, updates.matrices)
        factors = updates.factors.get(slot)
        if factors is None or not 0 <= matrix - factors.first < len(factors.down):
            continue
        down, up = factors.down[matrix - factors.first], factors.up[matrix - factors.first]
        rows = (keys == key).nonzero()[:, 0]
        narrow = x[rows].float() @ down.float().T if x.is_floating_point() else down.T[x[rows]]
        targets = rows if places is None else places[rows]
        y[targets] = (y[targets] + narrow.to(up.dtype).float() @ up.float()).to(y.dtype)


def add_low_rank_triton(x: Tensor, y: Tensor, keys: Tensor, updates: Updates, places: Tensor | None = None) -> None:
    assert y.is_contiguous()
    rows, outputs = len(keys), y.shape[1]
    one_hot = not x.is_floating_point()
    few = rows <= _FEW_ROWS
    m, lanes = (16, 8) if few else (64, 2)
    splits = min(cdiv(updates.inputs, 512), 8) if few and not one_hot else 1
    narrow = y.new_empty(splits, rows, updates.rank, dtype=torch.float32)
    shared = {"MATRICES": updates.matrices, "SPLITS": splits, "M": m, "R": RANK_STEP, "LANES": lanes}
    # Programs that read the same rows of x are neighbours, so they find them in L2.
    grid = (cdiv(rows, m) * (updates.rank // RANK_STEP), splits, lanes)
    like = y if one_hot else x  # It has the matrices' dtype.
    launch(
        _narrow_kernel, grid, x.contiguous(), like, narrow, keys, updates.table, rows, updates.rank,
        INPUTS=updates.inputs, ONE_HOT=one_hot, K=256 // like.itemsize, **shared,
    )  # fmt: skip
    launch(
        _widen_kernel, (cdiv(rows, m), cdiv(outputs, 128), lanes), narrow, like, y, keys, places, updates.table,
        rows, updates.rank, OUTPUTS=outputs, N=128, **shared,
    )  # fmt: skip


add_low_rank = Kernel(add_low_rank_triton, add_low_rank_reference)


@triton.jit
def _next_key(keys: tl.tensor, key: tl.tensor, steps: tl.tensor) -> tl.tensor:
    """Among the tile's distinct keys in rising order, the one that comes so many steps after `key`."""
    while (steps > 0) & (key < _PAST_ALL_KEYS):
        key = tl.min(tl.where(keys > key, keys, _PAST_ALL_KEYS))
        steps -= 1
    return key


@triton.jit
def _factor(
    table_ptr: tl.tensor, like_ptr: tl.tensor, key: tl.tensor,
    FIELD: tl.constexpr, WIDTH: tl.constexpr, MATRICES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Where the key's `down` (field 0) or `up` (field 1) starts, and its rank, which is 0 if there is none."""
    entry = table_ptr + key // MATRICES * _FIELDS
    address = tl.load(entry + FIELD)
    rank = tl.load(entry + 2)
    index = key % MATRICES - tl.load(entry + 3)
    held = (index >= 0) & (index < tl.load(entry + 4))
    start = tl.multiple_of(address.to(tl.pointer_type(like_ptr.dtype.element_ty)), 16)
    return start + index * rank * WIDTH, tl.where(held, rank, 0).to(tl.int32)


@triton.jit(do_not_specialize=["rows"])
def _narrow_kernel(
    x_ptr: tl.tensor, like_ptr: tl.tensor, narrow_ptr: tl.tensor, keys_ptr: tl.tensor, table_ptr: tl.tensor,
    rows: tl.tensor, most_rank: tl.tensor, INPUTS: tl.constexpr, ONE_HOT: tl.constexpr, K: tl.constexpr,
    MATRICES: tl.constexpr, SPLITS: tl.constexpr, M: tl.constexpr, R: tl.constexpr, LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    DEPTH: tl.constexpr = (INPUTS + K * SPLITS - 1) // (K * SPLITS) * K
    wait(OVERLAP)
    let_next_start(OVERLAP)
    tile, first = tl.program_id(0) // (most_rank // R), tl.program_id(0) % (most_rank // R) * R
    split = tl.program_id(1)
    row = tile.to(tl.int64) * M + tl.arange(0, M)
    part = first + tl.arange(0, R)
    keys = tl.load(keys_ptr + row, row < rows, 0)
    key = _next_key(keys, tl.full((), MATRICES - 1, tl.int32), tl.program_id(2) + 1)
    while key < _PAST_ALL_KEYS:
        down_ptr, rank = _factor(table_ptr, like_ptr, key, 0, INPUTS, MATRICES)
        if first < rank:
            own = keys == key
            if ONE_HOT:
                token = tl.load(x_ptr + row, own, 0)
                total = tl.load(down_ptr + part[None, :] * INPUTS + token[:, None]).to(tl.float32)
            else:
                total = tl.zeros((M, R), tl.float32)
                for depth in range(0, DEPTH, K):
                    column = split * DEPTH + depth + tl.arange(0, K)[None, :]
                    x = tl.load(x_ptr + row[:, None] * INPUTS + column, own[:, None] & (column < INPUTS), 0.0)
                    down = tl.load(down_ptr + part[:, None] * INPUTS + column, column < INPUTS, 0.0)
                    total = tl.dot(x, down.T, total, input_precision="ieee")
            tl.store(narrow_ptr + (split * rows + row[:, None]) * most_rank + part[None, :], total, own[:, None])
        key = _next_key(keys, key, tl.full((), LANES, tl.int32))


@triton.jit(do_not_specialize=["rows"])
def _widen_kernel(
    narrow_ptr: tl.tensor, like_ptr: tl.tensor, y_ptr: tl.tensor, keys_ptr: tl.tensor, places_ptr: tl.tensor,
    table_ptr: tl.tensor, rows: tl.tensor, most_rank: tl.tensor, OUTPUTS: tl.constexpr, N: tl.constexpr,
    MATRICES: tl.constexpr, SPLITS: tl.constexpr, M: tl.constexpr, R: tl.constexpr, LANES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:  # fmt: skip
    wait(OVERLAP)
    let_next_start(OVERLAP)
    row = tl.program_id(0).to(tl.int64) * M + tl.arange(0, M)
    column = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    keys = tl.load(keys_ptr + row, row < rows, 0)
    place = row
    if places_ptr is not None:
        place = tl.load(places_ptr + row, row < rows, 0).to(tl.int64)
    y_ptrs = y_ptr + place[:, None] * OUTPUTS + column
    key = _next_key(keys, tl.full((), MATRICES - 1, tl.int32), tl.program_id(2) + 1)
    while key < _PAST_ALL_KEYS:
        up_ptr, rank = _factor(table_ptr, like_ptr, key, 1, OUTPUTS, MATRICES)
        if rank > 0:
            own = (keys == key)[:, None]
            total = tl.load(y_ptrs, own & (column < OUTPUTS), 0.0).to(tl.float32)
            for first in range(0, rank, R):
                part = first + tl.arange(0, R)
                narrow = tl.zeros((M, R), tl.float32)
                for split in tl.static_range(SPLITS):
                    narrow += tl.load(narrow_ptr + (split * rows + row[:, None]) * most_rank + part[None, :], own, 0.0)
                up = tl.load(up_ptr + part[:, None] * OUTPUTS + column, column < OUTPUTS, 0.0)
                total = tl.dot(narrow.to(up.dtype), up, total, input_precision="ieee")
            tl.store(y_ptrs, total, own & (column < OUTPUTS))
        key = _next_key(keys, key, tl.full((), LANES, tl.int32))
