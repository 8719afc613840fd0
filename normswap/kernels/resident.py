"""The forward and backward kernels for rows that fit in registers.

Both work in phases over the pieces of a row, all loads before any store: a load cannot move
past a store, so mixing them would wait for memory once per piece.
"""

import triton
import triton.language as tl

from normswap.kernels import formula as f
from normswap.kernels.access import columns, load, locate, partial_address, store, store_per_row
from normswap.kernels.numerics import narrow, sum_rows
from normswap.launch.compile import helper


@helper
def add_up(pieces):
    sums = pieces[0]
    for i in tl.static_range(1, len(pieces)):
        sums += pieces[i]
    return sums


@helper
def center(h, K: tl.constexpr):
    mean = f.exact_row_mean(add_up(h), K)
    centered = ()
    for i in tl.static_range(K.pieces):
        centered += (f.center(h[i], mean, i, K),)
    return centered, mean


@helper
def normalize(h, gate, rows, given, K: tl.constexpr):
    """The normalised pieces, and each row's mean, variance and reciprocal RMS."""
    u = ()
    for i in tl.static_range(K.pieces):
        u += (f.gate_input(h[i], gate[i], K),)
    mean = tl.zeros((K.rows, 1), K.wide)
    if K.centered:
        u, mean = center(u, K)
        if K.precise:
            # The mean is rounded too coarsely for rows far from zero; take out what is left.
            u, rest = center(u, K)
            mean += rest
    squares = u[0] * u[0]
    for i in tl.static_range(1, K.pieces):
        squares += u[i] * u[i]
    variance = f.row_mean(squares, K)
    inverse = f.inverse_rms(variance, rows, given, K)
    normed = ()
    for i in tl.static_range(K.pieces):
        normed += (u[i] * inverse,)
    return normed, mean, variance, inverse


@triton.jit
def norm_forward(io, at, sizes, given, K: tl.constexpr):
    rows = locate(tl.program_id(0), sizes, K)
    h, gate, y = (), (), ()
    for i in tl.static_range(K.pieces):
        h += (f.add_inputs(io, at, rows, i, given, K),)
        gate += (f.load_gate(io, at, rows, i, K),)
    affine = load_affine(io, K)

    normed, mean, variance, inverse = normalize(h, gate, rows, given, K)
    for i in tl.static_range(K.pieces):
        y += (f.output(normed[i], h[i], gate[i], affine[i], K),)

    if K.scaling == "row":
        magnitudes = tl.abs(y[0])
        for i in tl.static_range(1, K.pieces):
            magnitudes = tl.maximum(magnitudes, tl.abs(y[i]), tl.PropagateNan.ALL)
        scale = f.row_scale(magnitudes, given)
    else:
        scale = f.fixed_scale(io, given)

    for i in tl.static_range(K.pieces):
        store(io.total, at.total, rows, i, h[i], K)
        store(io.copy, at.copy, rows, i, y[i], K)
        value = y[i] if K.scaling == "none" else f.quantize(y[i], scale, given, K)
        store(io.y, at.y, rows, i, value, K)
    store_per_row(io.scale, at.scale, rows, scale, K)
    store_per_row(io.mean, at.mean, rows, mean, K)
    store_per_row(io.spread, at.spread, rows, variance if K.centered else inverse, K)


@helper
def store_partial(partials, kind: tl.constexpr, sums, K: tl.constexpr):
    if K.sums[kind]:
        for i in tl.static_range(K.pieces):
            address = partial_address(partials, kind, i, K)
            tl.store(address, sum_rows(sums[i]), columns(i, K) < K.width)


@helper
def fold(piece, K: tl.constexpr):
    """Adds up the neighbouring rows that one thread holds, which takes no communication."""
    if K.adjacent_rows > 1:
        piece = tl.sum(
            tl.reshape(piece, (K.rows // K.adjacent_rows, K.adjacent_rows, K.columns)), 1
        )
    return piece


@helper
def accumulate(sums, terms, K: tl.constexpr):
    result = ()
    for i in tl.static_range(len(sums)):
        result += (sums[i] + fold(terms[i], K),)
    return result


@helper
def load_affine(io, K: tl.constexpr):
    affine = ()
    for i in tl.static_range(K.pieces):
        affine += (f.load_affine(io, i, K),)
    return affine


@triton.jit
def norm_backward(io, at, sizes, given, K: tl.constexpr):
    """Each program loops over tiles and keeps its share of the parameters' gradients.

    The statistics are computed again from the input, which is loaded anyway.
    """
    held, nothing = load_affine(io, K), ()
    for _i in tl.static_range(K.pieces):
        nothing += (fold(f.zeros(K), K),)
    dweight, dbias, dinput_bias = nothing, nothing, nothing

    for step in tl.range(given.steps, num_stages=K.stages):
        rows = locate(tl.program_id(0) + step * tl.num_programs(0), sizes, K)
        h, gate, dy, dtotal = (), (), (), ()
        for i in tl.static_range(K.pieces):
            h += (load(io.h, at.h, rows, i, K),)
            gate += (f.load_gate(io, at, rows, i, K),)
            dy += (f.load_upstream(io, at, rows, i, K),)
            dtotal += (f.load_dtotal(io, at, rows, i, K),)
        normed, _, _, inverse = normalize(h, gate, rows, given, K)
        affine = load_affine(io, K) if K.reloads_weight else held

        dz, dside, dnormed, along, products = (), (), (), (), ()
        for i in tl.static_range(K.pieces):
            pair = f.output_backward(dy[i], normed[i], h[i], gate[i], affine[i], io, given, K)
            dz += (pair[0],)
            dside += (pair[1],)
            products += (dz[i] * normed[i],)
            dnormed += (dz[i] * affine[i][0],)
            along += (dnormed[i] * normed[i],)
        dweight, dbias = accumulate(dweight, products, K), accumulate(dbias, dz, K)
        shift, stretch = f.row_mean(add_up(dnormed), K), f.row_mean(add_up(along), K)

        dsum = ()
        for i in tl.static_range(K.pieces):
            dh = f.normalize_backward(dnormed[i], normed[i], inverse, shift, stretch, K)
            dsum += (
                f.store_gradients(
                    dh, dside[i], dtotal[i], h[i], gate[i], io, at, rows, i, given, K
                ),
            )
        dinput_bias = accumulate(dinput_bias, dsum, K)

    for kind in tl.static_range(3):
        store_partial(io.partials, kind, (dweight, dbias, dinput_bias)[kind], K)


@triton.jit
def sum_partials(io, programs, width, ROWS: tl.constexpr, COLUMNS: tl.constexpr):
    """Adds the programs' shares in a fixed order, so that results repeat. `io[3]` holds them."""
    program = tl.arange(0, ROWS)[:, None]
    column = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    mask = (program < programs) & (column < width)
    shares = ()
    for kind in tl.static_range(3):
        address = io[3] + (program * 3 + kind).to(tl.int64) * width + column
        shares += (column if io[kind] is None else tl.load(address, mask, other=0.0),)
    for kind in tl.static_range(3):
        if io[kind] is not None:
            total = sum_rows(shares[kind])
            tl.store(io[kind] + column, narrow(total, io[kind].dtype.element_ty), column < width)
