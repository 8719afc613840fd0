"""Reading and writing one piece of a tile, at any strides.

A tile is `K.rows` rows of one group. Each row is covered by `K.pieces` pieces of `K.columns`
columns, so that a width such as 768 needs no padding. A tensor's strides are
`(group, column, *row levels)`, and `sizes` holds the row count and then each level's size.
"""

import triton.language as tl

from normswap.kernels.numerics import narrow
from normswap.launch.compile import helper


@helper
def locate(tile, sizes, K: tl.constexpr):
    """The rows of a tile: their numbers, which of them exist, and their index on each level."""
    number = (tile * K.rows + tl.arange(0, K.rows))[:, None]
    rest = number
    index = ()
    for level in tl.static_range(len(sizes) - 1, 1, -1):
        index = (rest % sizes[level],) + index
        rest = rest // sizes[level]
    return number, number < sizes[0], (rest,) + index


@helper
def columns(piece, K: tl.constexpr):
    return (piece * K.columns + tl.arange(0, K.columns))[None, :]


@helper
def row_start(pointer, strides, rows, K: tl.constexpr):
    if K.grouped:
        pointer += tl.program_id(1).to(tl.int64) * strides[0]
    for level in tl.static_range(len(rows[2])):
        pointer = pointer + rows[2][level].to(tl.int64) * strides[2 + level]
    return pointer


@helper
def inside(rows, piece, K: tl.constexpr):
    return rows[1] & (columns(piece, K) < K.width)


@helper
def load(pointer, strides, rows, piece, K: tl.constexpr):
    """A piece, widened for arithmetic, with zeros outside the tensor."""
    address = row_start(pointer, strides, rows, K) + columns(piece, K) * strides[1]
    return tl.load(address, inside(rows, piece, K), other=0.0).to(K.wide)


@helper
def store(pointer, strides, rows, piece, value, K: tl.constexpr):
    """Writes a piece, unless nobody wants this tensor."""
    if pointer is not None:
        address = row_start(pointer, strides, rows, K) + columns(piece, K) * strides[1]
        tl.store(address, narrow(value, pointer.dtype.element_ty), inside(rows, piece, K))


@helper
def store_per_row(pointer, strides, rows, value, K: tl.constexpr):
    if pointer is not None:
        tl.store(row_start(pointer, strides, rows, K), value, rows[1])


@helper
def load_parameter(pointer, piece, K: tl.constexpr):
    """A piece of a weight or a bias."""
    column = columns(piece, K)
    if not K.transposed:
        # Loaded in the tile's shape, it arrives in the tile's layout and skips shared memory.
        column = tl.broadcast_to(column, (K.rows, K.columns))
    if K.grouped:
        pointer += tl.program_id(1) * K.width
    return tl.load(pointer + column, column < K.width, other=0.0).to(K.wide)


@helper
def partial_address(partials, kind, piece, K: tl.constexpr):
    """Where this program keeps its share of a parameter's gradient: [program, kind, group, :]."""
    slot = (tl.program_id(0) * 3 + kind) * tl.num_programs(1) + tl.program_id(1)
    return partials + slot.to(tl.int64) * K.width + columns(piece, K)
