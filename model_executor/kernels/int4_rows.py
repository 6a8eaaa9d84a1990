"""Dot products of int4 rows with one input, in two instructions a weight. More would take longer than reading them.

Masking a word leaves a weight's four bits where they are. Read as a float32, that is a subnormal number: the weight
times a power of two. The input is scaled the other way, so nothing is converted, and every product is exact.
"""

from __future__ import annotations

from model_executor.kernels.backend import constant, let_next_start, tl, triton, wait

_LIFT = constant(2.0**90)  # Inputs up to 2**33 stay finite, and the products of those down to 2**-67 stay normal.
_RESTORE = constant(2.0**149 / 2.0**90)  # The lowest bit of a float32 stands for 2**-149.


@triton.jit
def quarters(values: tl.tensor) -> tl.tuple:
    """[rows, units, 4] -> four of [rows, units]."""
    even, odd = tl.split(tl.reshape(values, (values.shape[0], values.shape[1], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def eight_inputs(x_ptrs: tl.tensor, column: tl.tensor, INPUTS: tl.constexpr) -> tl.tuple:
    """Columns [8 * units] -> eight of [rows, units]."""
    x = tl.load(x_ptrs[:, None] + column[None, :], (column < INPUTS)[None, :], 0.0).to(tl.float32)
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 8, 4, 2)))
    a, c, e, g = quarters(even)
    b, d, f, h = quarters(odd)
    return a, b, c, d, e, f, g, h


@triton.jit
def load_units(
    data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor,
    UNITS: tl.constexpr, PER_SCALE: tl.constexpr, SCALES: tl.constexpr, AT_ONCE: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Reads whole rows of UNITS times four words and of SCALES scales, and then waits for the kernel's input.

    For each AT_ONCE units, it gives their words [rows, 4 * AT_ONCE] and then their scales [rows * AT_ONCE].
    """
    words_ptrs = data_ptr.to(tl.pointer_type(tl.int32)) + row[:, None] * (4 * UNITS)
    blocks = ()  # type: tuple
    for first in tl.static_range(0, UNITS, AT_ONCE):
        word = 4 * first + tl.arange(0, 4 * AT_ONCE)[None, :]
        words = tl.load(words_ptrs + word, word < 4 * UNITS, 0, eviction_policy="evict_first")
        group = tl.minimum(first + tl.arange(0, AT_ONCE), UNITS - 1) // PER_SCALE
        # Flat, it gets the words' threads.
        place = tl.reshape(row[:, None] * SCALES + group[None, :], (row.shape[0] * AT_ONCE,))
        blocks = blocks + (words, tl.load(scales_ptr + place))
    wait(OVERLAP)
    let_next_start(OVERLAP)
    return blocks


@triton.jit
def _masked(bits: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """The linear range of a float32 ends after six nibbles."""
    return (bits & (15 << 4 * PLACE)).to(tl.float32, bitcast=True)


@triton.jit
def dot_int4_rows(
    x_ptrs: tl.tensor, data_ptr: tl.tensor, scales_ptr: tl.tensor, row: tl.tensor,
    GROUP: tl.constexpr, INPUTS: tl.constexpr, K: tl.constexpr, OVERLAP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """As `vector.dot_rows`. A thread takes units of 16 bytes: 16 weights from each half of a group.

    With K = 32 times the threads, each thread has the same unit of all rows, and prepares their inputs once.
    """
    N: tl.constexpr = row.shape[0]
    GROUPS: tl.constexpr = (INPUTS + GROUP - 1) // GROUP
    IN_GROUP: tl.constexpr = GROUP // 32
    UNITS: tl.constexpr = GROUPS * IN_GROUP
    AT_ONCE: tl.constexpr = K // 32
    blocks = load_units(data_ptr, scales_ptr, row, UNITS, IN_GROUP, GROUPS, AT_ONCE, OVERLAP)
    product = tl.zeros((N, AT_ONCE), tl.float32)
    for first in tl.static_range(0, UNITS, AT_ONCE):
        words = quarters(tl.reshape(blocks[first // AT_ONCE * 2], (N, AT_ONCE, 4)))
        marks = tl.reshape(blocks[first // AT_ONCE * 2 + 1], (N, AT_ONCE)).to(tl.int32, bitcast=True)
        unit = first + tl.arange(0, 8 * AT_ONCE) // 8
        column = unit // IN_GROUP * GROUP + unit % IN_GROUP * 16 + tl.arange(0, 8 * AT_ONCE) % 8
        total = tl.zeros_like(product)
        x_total = tl.zeros((x_ptrs.shape[0], AT_ONCE), tl.float32)
        for eight in tl.static_range(2):
            for half in tl.static_range(2):
                x = eight_inputs(x_ptrs, column + (half * GROUP // 2 + eight * 8), INPUTS)
                for index in tl.static_range(8):
                    bits = words[2 * eight + index // 4]
                    if index % 4 < 3:
                        weight = _masked(bits, 2 * (index % 4) + half)
                        total += weight * (x[index] * (_LIFT / 16 ** (2 * (index % 4) + half)))
                    else:
                        total += _masked(bits >> 24, half) * (x[index] * (_LIFT / 16**half))
                    x_total += x[index]
        total -= _masked(marks, 0) * (x_total * _LIFT)  # the zero
        product += total * _RESTORE * (marks & -16).to(tl.float32, bitcast=True)
    return tl.sum(product, 1)
