"""How the rows of several prompts are cut into attention tiles, without a table from the host."""

from __future__ import annotations

from model_executor.kernels.backend import tl, triton


def count_tiles(rows: int, prompts: int, m: int) -> int:
    """Prompt s owns the tiles from (its first packed row) // m + s, so its last one may be empty."""
    return rows // m + prompts


@triton.jit
def find_tile(
    tile: tl.tensor, starts_ptr: tl.tensor, decodes: tl.tensor, count: tl.tensor, GROUP: tl.constexpr, M: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The tile's sequence, that sequence's first token and its tokens, and the tile's first packed row within it."""
    sequence, above = decodes, count
    while above - sequence > 1:
        middle = (sequence + above) // 2
        reached = (tl.load(starts_ptr + middle) - decodes) * GROUP // M + middle - decodes <= tile
        sequence, above = tl.where(reached, middle, sequence), tl.where(reached, above, middle)
    start = tl.load(starts_ptr + sequence)
    first = (tile - (start - decodes) * GROUP // M - (sequence - decodes)) * M
    return sequence, start, tl.load(starts_ptr + sequence + 1) - start, first
