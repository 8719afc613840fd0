"""Gradients that are reduced over rows: a partial sum for each program, and then their total.

The partial sums are one tensor, as [program, stage with such a gradient, group, column].
"""

import triton
import triton.language as tl

from normswap.kernels.access import columns
from normswap.kernels.jit import helper
from normswap.kernels.numerics import narrow, sum_rows


@helper
def fold(piece, K: tl.constexpr):
    """Adds up the neighbouring rows that one thread holds, which needs no shuffle."""
    if K.adjacent_rows > 1:
        piece = tl.sum(
            tl.reshape(piece, (K.rows // K.adjacent_rows, K.adjacent_rows, K.columns)), 1
        )
    return piece


@helper
def start(links: tl.constexpr, K: tl.constexpr):
    """For each stage, the pieces of its running sum."""
    pieces, sums = (), ()
    for _i in tl.static_range(K.held):
        pieces += (tl.full((K.rows // K.adjacent_rows, K.columns), 0, K.wide),)
    for _s in tl.static_range(len(links) + 1):
        sums += (pieces,)
    return sums


@helper
def accumulate(sums, doperands, links: tl.constexpr, K: tl.constexpr):
    result = ()
    for s in tl.static_range(len(links)):
        if links[s].gradient == "summed":
            pieces = ()
            for i in tl.static_range(K.held):
                pieces += (sums[s][i] + fold(doperands[s][i], K),)
        else:
            pieces = sums[s]
        result += (pieces,)
    return result + (sums[len(links)],)


@helper
def store(partials, sums, first, adds, links: tl.constexpr, K: tl.constexpr):
    """Stores this program's partial sums, or with `adds` accumulates into them."""
    for s in tl.static_range(len(links)):
        if links[s].gradient == "summed":
            share = tl.program_id(0) * K.sums + links[s].gradient_slot
            share = share * tl.num_programs(1) + tl.program_id(1)
            for i in tl.static_range(K.held):
                column = columns(first + i, K)
                address, total = (
                    partials + share.to(tl.int64) * K.width + column,
                    sum_rows(sums[s][i]),
                )
                if adds is not None:
                    total += tl.load(address, (column < K.width) & adds, other=0.0)
                tl.store(address, total, column < K.width)


@triton.jit
def sum_partials(io, programs, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Reduces the partial sums in a fixed order, for determinism. They come last in `io`."""
    count: tl.constexpr = len(io) - 1
    program = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (program < programs) & (column < width)
    shares = ()
    for s in tl.static_range(count):
        address = io[count] + (program * count + s).to(tl.int64) * width + column
        shares += (tl.load(address, mask, other=0.0),)
    for s in tl.static_range(count):
        total = narrow(sum_rows(shares[s]), io[s].dtype.element_ty)
        tl.store(io[s] + column, total, column < width)
