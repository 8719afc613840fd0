"""The launch configuration, as a pure function of the problem and the GPU.

It never depends on the row count, so a new sequence length compiles nothing and a row's result
is the same in every batch.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import triton

from normswap.launch.compile import DeviceProperties


class Problem(NamedTuple):
    """What the choice of a tile depends on.

    Attributes:
        vector: elements per memory access.
        loaded: bytes read per element.
        cached: how many of those belong to a rotation's tables, which stay in the cache.
        live: fp32 values that a thread holds per element.
        parameter_bytes: the size of one element of the weight, and of the bias if it is read.
        transposed: rows, not columns, are adjacent in memory.
        columns, pieces: how a row must be cut, if a stage demands that.
        reduces: whether anything is summed, along a row or over the rows.
    """

    width: int
    backward: bool
    vector: int
    loaded: int
    live: int
    transposed: bool
    centered: bool
    parameter_bytes: int
    cached: int = 0
    columns: int = 0
    pieces: int = 0
    reduces: bool = True


class Tile(NamedTuple):
    """`rows` rows, each in pieces of `columns`.

    Attributes:
        depth: how deep the backward's loop is pipelined. A depth of one is up to 30% slower.
        programs: how many programs per processor run the backward.
        streamed: the row does not fit in registers, and is read once per pass.
        reloads_weight: the backward reads the weight for each tile, to free its registers.
        vector: at most this many elements per memory access.
    """

    rows: int
    columns: int
    warps: int
    depth: int = 1
    programs: int = 1
    streamed: bool = False
    reloads_weight: bool = False
    vector: int = 8


REGISTERS = 65536
"""Per processor, on every NVIDIA card since Kepler. AMD's have at least as many."""
IN_FLIGHT = 36 * 1024
"""Bytes that each processor should be loading per stage of the backward to saturate memory."""


def power_of_two(n: int) -> int:
    """The smallest one that is at least `n`."""
    return triton.next_power_of_2(max(n, 1))


@functools.cache
def choose(problem: Problem, card: DeviceProperties) -> Tile:
    """The rules are fitted to `python -m benchmarks.tune`."""
    columns = problem.columns or _columns(problem)
    covered = (problem.pieces or triton.cdiv(problem.width, columns)) * columns
    # A transposed tile needs eight rows to read whole memory sectors.
    fewest_rows = 8 if problem.transposed else 1
    if fewest_rows * covered * (problem.live - problem.backward) > REGISTERS:
        rows = 16 if problem.transposed else 1
        tile = Tile(rows, min(4096 // rows, columns), 8, depth=2, programs=2, streamed=True)
    elif card.target is None:
        # The interpreter's cost is per tile, so it gets large ones.
        tile = Tile(power_of_two(4096 // covered), columns, 1, reloads_weight=covered > 8192)
    elif problem.backward and problem.reduces:
        tile = _backward(problem, columns, covered, card)
    else:
        tile = _forward(problem, columns, covered, card)
    if card.target is not None and card.target.warp_size > 32:
        tile = tile._replace(warps=max(tile.warps * 32 // card.target.warp_size, 1))
    return tile


def _columns(problem: Problem) -> int:
    """The widest piece with little padding. Each piece costs the backward a barrier, too."""
    width, columns = problem.width, max(power_of_two(problem.width), 4)
    is_cheap_to_pad = problem.backward and not problem.transposed and 640 < width <= 4096
    waste = 1.34 if is_cheap_to_pad else 1.15
    while columns > 32 and triton.cdiv(width, columns) * columns > waste * width:
        columns //= 2
    return columns


def _forward(problem: Problem, columns: int, covered: int, card: DeviceProperties) -> Tile:
    if problem.transposed:
        rows = _clamp(_fitting(2 * 16384 // problem.live, covered), 8, 32)
        return Tile(rows, columns, _clamp(power_of_two(rows * covered // 2048), 4, 16), vector=4)
    is_heavy = covered * problem.live > 16384
    if card.has_fast_memory and problem.centered and problem.live <= 2 and covered <= 8192:
        # LayerNorm reduces twice, so use few warps with many elements per thread.
        warps = _clamp(power_of_two(covered // 1280), 4, 8)
        return Tile(_fitting(4096, covered), columns, warps)
    warps = _clamp(power_of_two(covered // 512), 4, 16 if is_heavy else 8)
    # With one such row per program, LayerNorm's two reductions leave bandwidth unused.
    is_doubled = problem.centered and covered > 8192 and 2 * covered * problem.live <= REGISTERS
    return Tile(2 if is_doubled else power_of_two(2048 // covered), columns, warps)


def _backward(problem: Problem, columns: int, covered: int, card: DeviceProperties) -> Tile:
    per_warp = 32 * (32 if problem.live <= 6 and not problem.cached else 16)
    if problem.transposed:
        # A thread adds up the gradients of its adjacent rows at once: eight leave room for more.
        per_warp *= 2 if problem.vector == 8 else 1
        rows = _clamp(_fitting(8 * per_warp, covered), 8, 32)
        warps = _clamp(power_of_two(triton.cdiv(rows * covered, per_warp)), 2, 16)
        # A row in one piece takes three times the shuffles.
        columns = problem.columns or min(columns, 16 * warps)
    else:
        is_light = problem.live <= 5 and problem.loaded <= 4
        if is_light:
            is_short = card.has_fast_memory and problem.centered and covered <= 128
            per_warp = 32 * (16 if is_short else 40)
        # Few warps keep the reductions short; two rows share their barriers and the weight.
        widest_pair = 2048 if card.has_fast_memory else 4096
        wanted = 2 * covered if 2048 <= covered <= widest_pair else covered
        # Between warps, each piece's sums would pass through shared memory at the end.
        fewest = 1 if covered > 4 * columns and is_light else 2
        # A row that overflows the registers anyway spills least with the fewest threads.
        most = 16 if 40960 < covered * problem.live <= REGISTERS else 8
        warps = _clamp(power_of_two(triton.cdiv(wanted, per_warp)), fewest, most)
        rows = _fitting(warps * per_warp, covered)
    reloads_weight = not problem.transposed and rows * covered * problem.live > 0.75 * REGISTERS
    # An activation after a LayerNorm of this width leaves registers for one program. Without the
    # weight and the bias in them, two fit.
    is_crowded = (problem.live, problem.loaded, problem.parameter_bytes) == (7, 4, 4)
    is_crowded &= (rows * covered, warps) == (3072, 8) and problem.centered
    is_crowded &= not (problem.cached or problem.transposed)
    reloads_weight |= is_crowded
    tile_bytes = rows * covered * (problem.loaded + reloads_weight * problem.parameter_bytes)
    # The reductions need some shared memory too.
    buffers = (card.shared_memory - 20 * 1024) // tile_bytes
    from_memory = tile_bytes - rows * covered * problem.cached
    most_programs = 2 if is_crowded else 6 if problem.cached else 8
    programs = _clamp(min(round(IN_FLIGHT / from_memory), buffers // 2), 1, most_programs)
    if problem.live > 6 and columns == 512 == covered and not problem.columns:
        # With one row per warp there are no barriers, but only four programs' registers fit.
        columns, programs = 256, min(programs, 4)
    is_starved = programs == 1 and tile_bytes < IN_FLIGHT and not problem.transposed
    depth = _clamp(1 + buffers, 1, 4 if is_starved and card.has_fast_memory else 3)
    return Tile(rows, columns, warps, depth, programs, reloads_weight=reloads_weight)


def _fitting(elements: int, covered: int) -> int:
    """The most rows, as a power of two, that have at most this many elements; at least one."""
    return power_of_two(max(elements // covered, 1) + 1) // 2


def _clamp(value: int, low: int, high: int) -> int:
    return max(low, min(value, high))
