"""The matrix that latent attention's kernels share, and their tiles."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import NamedTuple

from torch import Tensor

from model_executor.kernels.backend import Card, power_of_two
from model_executor.kernels.tiles import Tile


class Expansion(NamedTuple):
    """What makes each head's keys, less their rotary columns, and its values of a latent."""

    weight: Tensor  # [heads, key_dim + value_dim, rank]
    key_dim: int

    @property
    def keys(self) -> Tensor:
        return self.weight[:, : self.key_dim]

    @property
    def values(self) -> Tensor:
        return self.weight[:, self.key_dim :]

    @property
    def value_dim(self) -> int:
        return self.weight.shape[1] - self.key_dim

    @property
    def rank(self) -> int:
        return self.weight.shape[2]


def padded(size: int) -> int:
    """As an axis of a Triton product."""
    return max(power_of_two(size), 16)


@cache
def latent_tile(card: Card, itemsize: int, rank: int, queries: int, fp8: bool) -> Tile:
    """Up to m of so many queries against n rows of the cache; k is the padded rank.

    Only Hopper's tensor cores read the queries from shared memory. Elsewhere, 16 of them fill the registers.
    The rows of an `fp8` cache are converted in registers, so fewer fit.
    """
    k = padded(rank)
    if itemsize == 4:
        return Tile(16, 16, k, warps=8, stages=1)
    if card.warp_groups and k <= 512 and fp8:
        return Tile(min(padded(queries), 32), 32, k, warps=8, stages=3)
    if card.warp_groups and k <= 512:
        m = min(padded(queries), 64)
        return Tile(m, 64, k, warps=8 if m >= 32 else 4, stages=3)
    return Tile(16, 32 if k <= 512 else 16, k, warps=4, stages=3)


@cache
def latent_prefix_tile(card: Card, itemsize: int, rank: int, queries: int, fp8: bool) -> Tile:
    """For a prefix that the queries share. Its loop is long, so shorter steps with a deeper pipeline are faster."""
    tile = latent_tile(card, itemsize, rank, queries, fp8)
    return replace(tile, n=32, stages=5) if tile.n == 64 else tile


@cache
def head_tile(itemsize: int, many_rows: bool, inputs: int) -> Tile:
    """m rows by n of a head's outputs. A program holds all the weights of those at once."""
    k = min(padded(inputs), 64)
    if itemsize == 4:
        return Tile(16, 16, k, warps=8, stages=1)
    return Tile(64 if many_rows else 16, 32, k, warps=4, stages=1)


@cache
def expansion_tile(itemsize: int, rank: int) -> Tile:
    """m rows of the cache by n columns of the heads' keys and values. On Hopper, two programs fit a processor."""
    if itemsize == 4:
        return Tile(32, 64, min(padded(rank), 32), warps=4, stages=2)
    return Tile(128, 128, min(padded(rank), 64), warps=4, stages=3)
