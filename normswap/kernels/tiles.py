"""The launch configuration, as a pure function of the problem and the card.

It never depends on the row count, so a new sequence length compiles nothing and a row's result
is the same in every batch.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

from normswap.kernels.launcher import Card


class Problem(NamedTuple):
    """What the choice of a tile depends on.

    Attributes:
        vector: elements per memory access.
        loaded: bytes read per element.
        live: fp32 values that a thread holds per element.
        transposed: rows, not columns, are adjacent in memory.
    """

    width: int
    backward: bool
    vector: int
    loaded: int
    live: int
    transposed: bool


class Tile(NamedTuple):
    """`rows` rows, each in pieces of `columns`. `programs` per processor run the backward."""

    rows: int
    columns: int
    warps: int
    stages: int = 1
    programs: int = 1
    streamed: bool = False
    held_sums: int = 3


def power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()


@functools.cache
def choose(problem: Problem, card: Card) -> Tile:
    width = problem.width
    padded = max(power_of_two(width), 4)
    if padded * problem.live > 65536:
        return Tile(
            8 if problem.transposed else 1, 512 if problem.transposed else 4096, 8, 1, 2, True
        )
    columns = padded
    while columns > 128 and -(-width // columns) * columns > 1.15 * width:
        columns //= 2
    covered = -(-width // columns) * columns
    if card.target is None:
        return Tile(power_of_two(4096 // covered), columns, 1)
    per_thread = 32 if not problem.backward or problem.live <= 5 else 16
    warps = min(max(power_of_two(covered // (32 * per_thread)), 4), 16)
    rows = max(power_of_two(warps * 32 * 16 // covered), 1)
    stages = 3 if 2 * rows * covered * problem.loaded < card.shared_memory - 8192 else 1
    return Tile(rows, columns, warps, stages, 2 if warps <= 4 else 1)
