"""Reading and writing a tile, at any strides.

A tile is `K.rows` rows of one group. Each row is covered by `K.pieces` pieces of `K.columns`
columns, so that a width such as 768 needs no padding. A kernel holds `K.held` pieces at a time,
as a tuple, from the piece `first` on.
"""

from typing import Any, NamedTuple

import triton.language as tl

from normswap.kernels.jit import helper
from normswap.kernels.numerics import interleave4, narrow, widen, zeros

FIRST_LEVEL = tl.constexpr(2)
"""A tensor's strides are `group`, `column`, and then one for each level of rows."""


class Sizes(NamedTuple):
    """How many rows there are, the size of each level, and how many tiles a program takes."""

    rows: Any
    levels: Any
    steps: Any


class Rows(NamedTuple):
    """The rows of a tile: their numbers, which of them exist, and their index on each level."""

    number: Any
    exist: Any
    index: Any


@helper
def locate(tile, sizes, K: tl.constexpr):
    number = (tile * K.rows + tl.arange(0, K.rows))[:, None]
    rest = number
    index = ()
    for level in tl.static_range(len(sizes.levels) - 1, 0, -1):
        index = (rest % sizes.levels[level],) + index
        rest = rest // sizes.levels[level]
    return Rows(number, number < sizes.rows, (rest,) + index)


@helper
def columns(piece, K: tl.constexpr):
    """In a row of several heads, a piece takes the same `K.run` columns from each of them."""
    offset = tl.arange(0, K.columns)[None, :]
    if K.run < K.columns:
        offset = offset // K.run * (K.run * K.pieces) + offset % K.run
    return piece * K.run + offset


@helper
def source_columns(piece, unzips: tl.constexpr, K: tl.constexpr):
    """`unzips`: the tensor holds as neighbours what the tile holds in its two halves."""
    column = columns(piece, K)
    if unzips:
        column = column % (K.width // 2) * 2 + column // (K.width // 2)
    return column


@helper
def group_start(pointer, strides, K: tl.constexpr):
    if K.grouped:
        pointer += tl.program_id(1).to(tl.int64) * strides.group
    return pointer


@helper
def row_start(pointer, strides, rows, K: tl.constexpr):
    pointer = group_start(pointer, strides, K)
    for level in tl.static_range(len(rows.index)):
        pointer = pointer + rows.index[level].to(tl.int64) * strides[FIRST_LEVEL + level]
    return pointer


@helper
def nothing(K: tl.constexpr):
    """Stands in for a tensor that the call does not have."""
    pieces = ()
    for _i in tl.static_range(K.held):
        pieces += (zeros(K),)
    return pieces


@helper
def load(pointer, strides, rows, first, K: tl.constexpr, unzips: tl.constexpr = False):
    """Pieces, widened for arithmetic, with zeros outside the tensor."""
    if pointer is None:
        pieces = nothing(K)
    else:
        start, pieces = row_start(pointer, strides, rows, K), ()
        for i in tl.static_range(K.held):
            address = start + source_columns(first + i, unzips, K) * strides.column
            inside = rows.exist & (columns(first + i, K) < K.width)
            value = tl.load(address, inside, other=0.0)
            # A transposed backward has no register to spare, and with `widen` it spills.
            pieces += (value.to(K.wide) if K.transposed else widen(value, K.wide),)
    return pieces


@helper
def store(pointer, strides, rows, first, pieces, K: tl.constexpr, unzips: tl.constexpr = False):
    """Stores pieces, unless this tensor is `None`."""
    if pointer is not None:
        start = row_start(pointer, strides, rows, K)
        for i in tl.static_range(K.held):
            address = start + source_columns(first + i, unzips, K) * strides.column
            inside = rows.exist & (columns(first + i, K) < K.width)
            tl.store(address, narrow(pieces[i], pointer.dtype.element_ty), inside)


@helper
def store_per_row(pointer, strides, rows, value, K: tl.constexpr):
    if pointer is not None:
        tl.store(row_start(pointer, strides, rows, K), value, rows.exist)


@helper
def load_shared(pointer, strides, first, K: tl.constexpr):
    """Pieces of an operand that is the same for all rows of the group, such as a weight."""
    start, pieces = group_start(pointer, strides, K), ()
    for i in tl.static_range(K.held):
        column = columns(first + i, K)
        if not K.transposed:
            # Loaded in the tile's shape, it arrives in the tile's layout and skips shared memory.
            column = tl.broadcast_to(column, (K.rows, K.columns))
        value = tl.load(start + column * strides.column, column < K.width, other=0.0)
        pieces += (widen(value, K.wide),)
    return pieces


@helper
def load_angles(pointer, strides, rows, rotation: tl.constexpr, K: tl.constexpr):
    """A table's pieces, as far as the head is rotated."""
    start, pieces = row_start(pointer, strides, rows, K), ()
    for i in tl.static_range(rotation.rotary_dim // K.run):
        offset = tl.arange(0, K.columns)[None, :] % K.run
        if not rotation.per_pair:
            column = i * K.run + offset
        elif rotation.pairing == "interleaved":
            column = (i * K.run + offset) // 2
        else:
            column = i * K.run % (rotation.rotary_dim // 2) + offset
        pieces += (widen(tl.load(start + column * strides.column, rows.exist, other=0.0), K.wide),)
    return pieces


@helper
def draw_bits(seed, rows, first, K: tl.constexpr):
    """30 random bits per element, from the seed and the position alone, whatever the tile."""
    pieces = ()
    for i in tl.static_range(K.held):
        quad = (first + i) * (K.columns // 4) + tl.arange(0, K.columns // 4)[None, :]
        quad, row = tl.broadcast(quad, rows.number)
        a, b, c, d = tl.philox(tl.load(seed), quad, row, row * 0 + tl.program_id(1), row * 0)
        pieces += ((interleave4(a, b, c, d) >> 2).to(tl.int32),)
    return pieces
