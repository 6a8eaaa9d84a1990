"""Tile sizes: measured ones where a table knows the card and the shape, otherwise by rule.

A tile depends on the row count only through its power of two, so warm-up can reach every kernel variant.
"""

from __future__ import annotations

import json
import math
import os
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

from model_executor.core.errors import ConfigError
from model_executor.kernels.backend import Card, cdiv, power_of_two

Table = dict[str, dict[str, dict[str, list]]]  # card -> operation and shape -> rows -> the fields of a Tile

#: The format of fp8 weights that meet fp8 inputs on the tensor cores, instead of being unpacked.
NATIVE_FP8 = "native-fp8"
_MOST_COLUMNS = 256  # of attention's sums, that the registers hold for a tile of many rows
#: Where the loop over a matrix's inputs has one step, Triton starts the sum at the bias, which rounds differently.
ONE_TILE_INPUTS = 128
SHIPPED_TABLE = Path(__file__).with_name("tiles.json")


@dataclass(frozen=True)
class Tile:
    """One program's share of a product: m rows by n columns, k deep at a time."""

    m: int
    n: int
    k: int
    warps: int
    stages: int
    tma: bool = False  # load weights through a tensor descriptor
    persistent: bool = False  # one program a processor, looping over tiles
    splits: int = 1  # programs that share a tile, each with a part of the inputs, or of attention's values
    eager: bool = False  # a product of one row lets the next kernel start before its own input is there

    def shared_memory(self, itemsize: int) -> int:
        return (self.m + self.n) * self.k * itemsize * self.stages


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "model-executor"


def user_table() -> Path:
    """Where `model-executor tune` writes. Its entries come before the shipped ones."""
    return cache_folder() / "tiles.json"


def expert_load(rows: int, slots: int, experts: int) -> float:
    """The rows that an expert gets on average, with both rounded up to a power of two."""
    return 2.0 ** math.ceil(math.log2(power_of_two(rows) * slots / experts))


def most_tiles(visits: int, experts: int, rows: int) -> int:
    """Of so many rows. However the visits fall, each expert that has any adds at most one partly filled tile."""
    return min(visits, (visits + experts * (rows - 1)) // rows)


def table_key(operation: str, *shape: int) -> str:
    return f"{operation} {'x'.join(map(str, shape))}"


def hopper_attends(card: Card, itemsize: int, head_dim: int) -> bool:
    """Whether `kernels.hopper` takes the prompts' rows. Its tiles are fixed."""
    return card.warp_groups and itemsize == 2 and head_dim in (64, 128, 256, 512)


def hopper_multiplies(card: Card, itemsize: int, load: float, outputs: int, inputs: int) -> bool:
    """Whether `kernels.hopper` takes plain matrices that each meet `load` rows. Its tiles are fixed."""
    return card.warp_groups and itemsize == 2 and load >= 128 and _fills_hopper_tiles(outputs, inputs)


def hopper_multiplies_packed(card: Card, load: float, outputs: int, inputs: int) -> bool:
    """The same for quantised experts."""
    return card.warp_groups and load >= 32 and _fills_hopper_tiles(outputs, inputs)


def _fills_hopper_tiles(outputs: int, inputs: int) -> bool:
    """Of a large matrix, the last may be partly empty."""
    return inputs % 64 == 0 and (outputs % 256 == 0 or (outputs % 64 == 0 and outputs > 1024))


def hopper_unpacks(card: Card, itemsize: int, rows: int, group: int | None, outputs: int, inputs: int) -> bool:
    """Whether `kernels.hopper` takes an int4 matrix. With more rows, adding up its parts costs what it has gained."""
    return card.warp_groups and itemsize == 2 and rows <= 16 and group == 128 and outputs % 64 == inputs % 512 == 0


def attention_stores(card: Card, programs: int) -> bool:
    """Whether decoding attention also rotates and stores. That saves a launch, but makes its programs larger."""
    return programs <= 3 * card.processors


def beats_cublas(card: Card, itemsize: int, rows: int, outputs: int, inputs: int) -> bool:
    """Whether `dense_product` takes a plain matrix. It gains a few microseconds, by starting early."""
    if rows > 32:
        most_weights = 3 * 2**21 if card.warp_groups and rows <= 128 else 0
    else:
        most_weights = 2**27 if card.warp_groups else 2**23
    return card.hopper and itemsize == 2 and outputs * inputs <= most_weights and inputs % 16 == 0


@cache
def dense_tile(card: Card, itemsize: int, kind: str | None, rows: int, outputs: int, inputs: int) -> Tile:
    """For one matrix in the format `kind`. Unpacking needs several programs a processor to hide its latency."""
    if kind == NATIVE_FP8:
        return product_tile(card, itemsize, kind, rows, outputs, inputs)
    if kind is None:
        m = 64 if rows == 128 and 2 * outputs <= 64 * card.processors else max(rows, 16)
        rule, waves = Tile(m, 64, 128 if m <= 64 else 64, warps=4, stages=5 if m == 64 else 6), 1
    elif rows <= 32 and kind in ("int8", "mxfp4") and card.warp_groups:
        rule, waves = Tile(32, 64, 64, warps=4, stages=3), 6
    elif rows <= 64 or not card.hopper:
        rule, waves = Tile(min(max(rows, 32), 64), 64, 64, warps=4, stages=4), 6
    elif rows <= 128:
        rule, waves = Tile(128, 64, 64, warps=4, stages=3), 3
    else:
        rule, waves = Tile(256, 128, 64, warps=8, stages=3), 1
    tile = _fit(rule, card, itemsize, inputs)
    programs = cdiv(outputs, tile.n) * cdiv(rows, tile.m)
    if kind is None and inputs <= 1024 and 3 * programs >= card.processors:  # Adding up would cost what it gains.
        return tile
    fitting = [n for n in (2, 4, 8) if n * programs <= waves * card.processors and inputs % (128 * n) == 0]
    tile = replace(tile, splits=max(fitting, default=1))
    is_half_idle = 2 * tile.splits * programs <= card.processors
    return replace(tile, m=32) if kind is None and tile.m == 64 and is_half_idle else tile


@cache
def four_bit_vector_tile(kind: str, inputs: int, at_least: int = 2) -> Tile:
    """For one row. A thread takes 32 weights of each row at a time: up to 24 such units in all, or 12 of floats."""
    n = max(8, at_least)
    warps = min(power_of_two(cdiv(n * inputs, 24 * 1024)), 16)
    return Tile(1, n if kind == "int4" else max(4, at_least), 1024 * warps, warps, 1)


@cache
def fp4_experts_tile(inputs: int) -> Tile:
    """Nine turns of 16 weight rows. A warp takes 128 inputs at a time, and holds up to six such steps."""
    warps = power_of_two(cdiv(inputs, 6 * 128))
    return Tile(8, 144, 128 * warps, warps, 1)


@cache
def vector_tile(card: Card, bits: int, outputs: int, inputs: int, at_least: int = 2, of_experts: bool = False) -> Tile:
    """For one row. A program holds n whole weight rows in registers, which limits it to about 32 KiB."""
    measured = _measured(card, bits // 8, table_key("expert vector" if of_experts else "vector", outputs, inputs), 1)
    if measured and measured.n >= at_least:
        return measured
    if bits == 16 and inputs >= 2048 and at_least == 2:  # Each thread has a part of every row, so x is read once.
        n, warps = (4, 2) if inputs <= 3072 else (2, min(max(power_of_two(inputs) // 2048, 4), 16))
        return Tile(1, n, 256 * warps, warps, 1)
    row_bytes = inputs * bits // 8
    n = max(min(32768 // power_of_two(row_bytes), 8), at_least)
    warps = min(max(power_of_two(n * row_bytes) // 8192, 4), 16)
    k = min(warps * 32 * (128 // min(bits, 16)) // n, power_of_two(inputs))  # 16 bytes a thread
    return Tile(1, n, k if bits >= 16 else max(k, 128), warps, 1)


@cache
def product_tile(card: Card, itemsize: int, kind: str | None, load: float, outputs: int, inputs: int) -> Tile:
    """For matrices in the format `kind` that each meet `load` rows. Packed ones take k / 64 groups at a time."""
    if kind == NATIVE_FP8:
        large = load > 64 and card.hopper
        rule = Tile(128, 256, 128, 8, 4, tma=True) if large else Tile(64, 128, 128, 4, 3, tma=card.hopper)
    elif kind is not None:
        n = 128 if kind == "mxfp4" and load <= 16 and card.warp_groups else 64
        rule = Tile(min(max(int(2 * load), 16), 64), n, 64, warps=4, stages=3)
        if load > 64 and card.hopper:
            rule = Tile(256 if load >= 1024 and card.warp_groups else 128, 128, 64, warps=8, stages=3)
    elif load <= 8:
        rule = Tile(16, 64, 128, warps=4, stages=3)
    elif load <= 64:
        rule = Tile(64, 128, 64, warps=4, stages=3, tma=card.hopper)
    else:
        rule = Tile(128, 256, 64, warps=8, stages=4, tma=card.hopper)
    measured = _measured(card, itemsize, table_key(kind or "experts", outputs, inputs), load)
    return measured or _fit(rule, card, 1 if kind == NATIVE_FP8 else itemsize, inputs)


@cache
def invariant_tile(card: Card, load: float, outputs: int, inputs: int, dense: bool) -> Tile:
    """For plain 16-bit matrices that each meet `load` rows. None is split.

    A tile of fewer than 64 rows multiplies by another instruction, which only on Hopper is known to give the same bits.
    """
    may_be_deep = card.warp_groups and inputs > 512  # See `ONE_TILE_INPUTS`.
    if inputs <= ONE_TILE_INPUTS:
        rule = Tile(64, 64, 64, warps=4, stages=3)
    elif load > 64 and not dense:
        rule = Tile(128, 256, 64, warps=8, stages=4)
    elif load > 256:
        rule = Tile(128, 128, 64, warps=8, stages=3)
    elif load > (64 if dense else 16):
        rule = Tile(64, 128 if outputs > 8192 or not dense else 64, 64, warps=4, stages=4 if dense else 3)
    elif dense and outputs < 64 * card.processors:
        rule = Tile(16, 32, 512, warps=4, stages=4) if load <= 16 and may_be_deep else Tile(64, 32, 128, 4, 4)
    elif load <= 0.25 and may_be_deep:
        rule = Tile(16, 32, 256, warps=2, stages=4)
    elif load <= 0.25:  # Three programs fit a processor, so one token's experts all run at once.
        rule = Tile(64, 64, 64, warps=4, stages=4)
    else:
        rule = Tile(64, 64, 128, warps=4, stages=3)
    return _fit(replace(rule, tma=card.hopper and not dense), card, 2, inputs)


@cache
def attention_tile(card: Card, itemsize: int, group: int, head_dim: int, decode: bool, fp8: bool = False) -> Tile:
    """m query rows against n keys; k is the padded head size. Tables are for 16-bit caches: `fp8` needs more warps."""
    k = max(power_of_two(head_dim), 16)
    measured = _measured(card, itemsize, table_key("decode" if decode else "prefill", group, head_dim), 1)
    if measured and not (decode and fp8):
        return measured
    queries = max(power_of_two(group), 16 if itemsize == 4 else 8)
    if k > _MOST_COLUMNS:
        return _wide_head_tile(card, itemsize, k, queries if decode else None)
    if decode:
        rule = Tile(queries, 64 if k <= 128 else 32, k, warps=4, stages=3)
    elif (128 + 16 * 6) * k * itemsize <= card.shared_memory:
        rule = Tile(128, 64, k, warps=8, stages=5)
    else:  # That tile would not fit even with 16 keys.
        rule = Tile(64, 64, k, warps=4, stages=3)
    if itemsize == 4:
        rule = replace(rule, m=rule.m if decode else 32, n=32, warps=4, stages=2)
    # Half of the stages go to the page table, which must be read before the keys and values can be.
    while (rule.m + rule.n * (rule.stages + 1)) * k * itemsize > card.shared_memory and rule.n > 16:
        rule = replace(rule, n=rule.n // 2)
    return rule


def decode_programs(card: Card, kv_heads: int) -> int:
    """That the decoding sequences share, for each KV head."""
    return max(3 * card.processors // kv_heads, 1)


def key_splits(card: Card, sequences: int, kv_heads: int, head_dim: int) -> int:
    """The programs for each KV head of a decoding sequence. One alone gets more, and most with a few small heads."""
    if sequences > 1:
        return min(max(decode_programs(card, kv_heads) // sequences, 1), 64)
    most = 128 if head_dim <= 64 and 64 * kv_heads <= card.processors else 64
    return min(4 * card.processors // kv_heads + 1, most)


@cache
def counted_decodes_tile(card: Card, usual: Tile, sequences: int, splits: int, kv_heads: int) -> Tile:
    """For a step whose decoding sequences the host has counted, in 16 bits."""
    if usual.m > 8 or not card.warp_groups:
        return usual
    if usual.k == 64 and sequences > 1:  # Small heads wait for the longest sequence's steps, not for the bus.
        return replace(usual, n=128, warps=4, stages=3)
    if usual.k != 128 or splits == 1:
        return usual
    # Each sequence has several programs. Shorter steps end sooner, if enough keep the bus busy.
    if sequences > 1:
        return replace(usual, warps=2)
    if splits * kv_heads >= 3.5 * card.processors:
        return replace(usual, n=16, warps=2, stages=3)
    return replace(usual, n=32, warps=4, stages=5)


@cache
def invariant_attention_tile(card: Card, group: int, head_dim: int, decoding_heads: int) -> Tile:
    """For 16 bits. All tiles take the same blocks of keys, which is all that decides a row's bits.

    `decoding_heads` counts the KV heads of all sequences if each has one row, and is otherwise 0.
    """
    usual = attention_tile(card, 2, group, head_dim, decode=False)
    if not card.warp_groups or usual.k > 128:
        return usual
    splits = max(usual.k // 32, 1) if 0 < decoding_heads <= 4 else 1
    return Tile(16 if decoding_heads else 64, 128, usual.k, warps=4, stages=5, splits=splits)


def _wide_head_tile(card: Card, itemsize: int, k: int, decoding_rows: int | None = None) -> Tile:
    """With many rows, programs share the values' columns, and each computes all the scores."""
    roomy = card.shared_memory >= 320 * k
    if itemsize == 4:
        return Tile(decoding_rows or 16, 16, k, warps=8, stages=1)
    if decoding_rows:
        return Tile(decoding_rows, 16, k, warps=4, stages=3)
    if card.warp_groups:
        return Tile(64, 32, k, warps=4, stages=5, splits=k // _MOST_COLUMNS)
    return Tile(32, 32 if roomy else 16, k, warps=4, stages=3, splits=k // _MOST_COLUMNS)


@cache
def shared_prefix_tile(card: Card, itemsize: int, head_dim: int) -> Tile:
    """For the queries of many one-row sequences against the prefix that they share. Two programs fit a processor."""
    k = max(power_of_two(head_dim), 16)
    if k > _MOST_COLUMNS:
        return _wide_head_tile(card, itemsize, k)
    rule = Tile(32, 32, k, warps=4, stages=2) if itemsize == 4 else Tile(64, 64, k, warps=4, stages=5)
    while (rule.m + rule.n * (rule.stages + 1)) * k * itemsize > card.shared_memory and rule.n > 16:
        rule = replace(rule, n=rule.n // 2)
    return rule


@cache
def delta_tile(card: Card, itemsize: int, key_dim: int, value_dim: int) -> Tile:
    """m rows of a delta net's memory against a chunk of n tokens; k is the padded key size."""
    k = max(power_of_two(key_dim), 16)
    if itemsize == 4:
        return Tile(16, 16, k, warps=4, stages=1)
    m, n = min(max(power_of_two(value_dim), 16), 64), 64 if k <= 128 and card.warp_groups else 32
    chunk_bytes = n * (2 * k + m + 2 * n) * itemsize
    return Tile(m, n, k, warps=4, stages=2 if 3 * chunk_bytes <= card.shared_memory else 1)


@cache
def router_tile(bfloat16: bool, rows: int, experts: int) -> Tile:
    """m tokens against all the experts of a gate. Wide gates take less at a time, to fit every card."""
    k = 64 if experts <= 64 else 32 if experts <= 256 else 16
    warps = 4 if experts <= 64 else 8
    if rows <= 64 and experts == 128 and bfloat16:
        return Tile(16, experts, 64, warps, stages=2)
    if rows <= 512 or experts > 256:
        return Tile(16 if rows <= 64 else 32, experts, k, warps=4, stages=3)
    return Tile(128 if bfloat16 and experts <= 128 else 64, experts, k, warps, stages=3)


def _fit(tile: Tile, card: Card, itemsize: int, inputs: int) -> Tile:
    """Shrink a tile to the card's shared memory, and to the registers that float32 needs without tensor cores."""
    if itemsize == 4:
        tile = Tile(min(tile.m, 32), min(tile.n, 64), 32, warps=4, stages=2)
    tile = replace(tile, k=min(tile.k, max(power_of_two(inputs), 32)))
    while tile.shared_memory(itemsize) > card.shared_memory:
        tile = replace(tile, stages=tile.stages - 1) if tile.stages > 3 else replace(tile, k=tile.k // 2)
    return tile


def _measured(card: Card, itemsize: int, key: str, rows: float) -> Tile | None:
    if itemsize != 2:
        return None
    for path in (user_table(), SHIPPED_TABLE):
        try:
            if entry := read_table(path).get(card.name, {}).get(key, {}).get(f"{rows:g}"):
                return Tile(*entry)
        except (AttributeError, TypeError):
            raise _damaged(path, f"the entry for {key} is no tile") from None
    return None


@cache
def read_table(path: Path) -> Table:
    try:
        table = json.loads(path.read_text()) if path.exists() else {}
    except (OSError, ValueError) as error:
        raise _damaged(path, error) from None
    if not isinstance(table, dict):
        raise _damaged(path, "it is no JSON object")
    return table


def _damaged(path: Path, cause: object) -> ConfigError:
    return ConfigError(f"The tile table {path} cannot be read ({cause}). Delete it, and tune again.")
