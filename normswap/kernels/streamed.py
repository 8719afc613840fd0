"""The kernels for rows too wide for registers: the same steps, reading the row once per pass."""

import triton
import triton.language as tl

from normswap.kernels import formula as f
from normswap.kernels.access import columns, load, locate, partial_address, store, store_per_row
from normswap.kernels.numerics import sum_rows
from normswap.launch.compile import helper


@helper
def read(io, at, rows, piece, given, mean, rest, K: tl.constexpr):
    """A piece of the input, of the gate, and of the centred value that is normalised."""
    if K.backward:
        h = load(io.h, at.h, rows, piece, K)
    else:
        h = f.add_inputs(io, at, rows, piece, given, K)
    gate = f.load_gate(io, at, rows, piece, K)
    u = f.gate_input(h, gate, K)
    if K.centered:
        u = f.center(u - mean, rest, piece, K)
    return h, gate, u


@helper
def moment(io, at, rows, given, mean, rest, order: tl.constexpr, K: tl.constexpr):
    sums = f.zeros(K)
    for i in tl.range(K.pieces, loop_unroll_factor=K.stages):
        u = read(io, at, rows, i, given, mean, rest, K)[2]
        sums += u if order == 1 else u * u
    return f.exact_row_mean(sums, K)


@helper
def statistics(io, at, rows, given, K: tl.constexpr):
    """Each row's mean, what rounding left of it, its variance and its reciprocal RMS."""
    mean, rest = tl.zeros((K.rows, 1), K.wide), tl.zeros((K.rows, 1), K.wide)
    if K.centered:
        mean = moment(io, at, rows, given, mean, rest, 1, K)
        if K.precise:
            rest = moment(io, at, rows, given, mean, rest, 1, K)
    variance = moment(io, at, rows, given, mean, rest, 2, K)
    return mean, rest, variance, f.inverse_rms(variance, rows, given, K)


@triton.jit
def streamed_forward(io, at, sizes, given, K: tl.constexpr):
    rows = locate(tl.program_id(0), sizes, K)
    mean, rest, variance, inverse = statistics(io, at, rows, given, K)

    if K.scaling == "row":
        magnitudes = f.zeros(K)
        for i in tl.range(K.pieces):
            h, gate, u = read(io, at, rows, i, given, mean, rest, K)
            y = f.output(u * inverse, h, gate, f.load_affine(io, i, K), K)
            magnitudes = tl.maximum(magnitudes, tl.abs(y), tl.PropagateNan.ALL)
        scale = f.row_scale(magnitudes, given)
    else:
        scale = f.fixed_scale(io, given)

    for i in tl.range(K.pieces):
        h, gate, u = read(io, at, rows, i, given, mean, rest, K)
        y = f.output(u * inverse, h, gate, f.load_affine(io, i, K), K)
        store(io.total, at.total, rows, i, h, K)
        store(io.copy, at.copy, rows, i, y, K)
        store(io.y, at.y, rows, i, y if K.scaling == "none" else f.quantize(y, scale, given, K), K)
    store_per_row(io.scale, at.scale, rows, scale, K)
    store_per_row(io.mean, at.mean, rows, mean + rest, K)
    store_per_row(io.spread, at.spread, rows, variance if K.centered else inverse, K)


@helper
def add_to_partial(partials, kind: tl.constexpr, terms, step, piece, K: tl.constexpr):
    if K.sums[kind]:
        address, mask = partial_address(partials, kind, piece, K), columns(piece, K) < K.width
        before = tl.load(address, mask & (step > 0), other=0.0)
        tl.store(address, before + sum_rows(terms), mask)


@helper
def read_backward(io, at, rows, piece, given, mean, rest, inverse, K: tl.constexpr):
    h, gate, u = read(io, at, rows, piece, given, mean, rest, K)
    normed, affine = u * inverse, f.load_affine(io, piece, K)
    dy = f.load_upstream(io, at, rows, piece, K)
    dz, dside = f.output_backward(dy, normed, h, gate, affine, io, given, K)
    return h, gate, normed, dz, dside, dz * affine[0]


@triton.jit
def streamed_backward(io, at, sizes, given, K: tl.constexpr):
    for step in tl.range(given.steps):
        rows = locate(tl.program_id(0) + step * tl.num_programs(0), sizes, K)
        mean, rest, _variance, inverse = statistics(io, at, rows, given, K)

        shifts, stretches = f.zeros(K), f.zeros(K)
        for i in tl.range(K.pieces, loop_unroll_factor=K.stages):
            piece = read_backward(io, at, rows, i, given, mean, rest, inverse, K)
            shifts += piece[5]
            stretches += piece[5] * piece[2]
        shift, stretch = f.row_mean(shifts, K), f.row_mean(stretches, K)

        for i in tl.range(K.pieces):
            h, gate, normed, dz, dside, dnormed = read_backward(
                io, at, rows, i, given, mean, rest, inverse, K
            )
            dh = f.normalize_backward(dnormed, normed, inverse, shift, stretch, K)
            dtotal = f.load_dtotal(io, at, rows, i, K)
            dsum = f.store_gradients(dh, dside, dtotal, h, gate, io, at, rows, i, given, K)
            add_to_partial(io.partials, 0, dz * normed, step, i, K)
            add_to_partial(io.partials, 1, dz, step, i, K)
            add_to_partial(io.partials, 2, dsum, step, i, K)
        # The next step reads these partial sums, maybe from other threads.
        tl.debug_barrier()
