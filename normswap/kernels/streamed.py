"""The kernels for rows too wide for registers: the same stages, reading the row once per pass."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from normswap.kernels import chain, normalize, output, partials
from normswap.kernels.access import load, locate, store, store_per_row
from normswap.kernels.jit import helper
from normswap.kernels.normalize import Statistics
from normswap.kernels.numerics import zeros


class Pass(NamedTuple):
    """A prologue or an epilogue, run forward on one piece."""

    operands: Any
    tape: Any
    result: Any


@helper
def run(values, h, io, strides, rows, piece, numbers, links: tl.constexpr, K: tl.constexpr):
    shared = chain.load_shared(io, strides, piece, links, K)
    operands = chain.load(io, strides, rows, piece, shared, h, links, K)
    tape = chain.forward(values, operands, numbers.stages, links, K)
    return Pass(operands, tape, tape[len(links)])


@helper
def prologue(io, strides, rows, piece, numbers, K: tl.constexpr):
    x = load(io.x, strides.x, rows, piece, K)
    done = run(x, x, io, strides, rows, piece, numbers, K.prologue, K)
    if K.backward and io.residual_out is not None:
        h = load(io.residual_out, strides.residual_out, rows, piece, K)
    else:
        h = done.result
    return Pass(done.operands, done.tape, h)


@helper
def epilogue(h, statistics, io, strides, rows, piece, numbers, K: tl.constexpr):
    normed = normalize.forward(h, statistics, piece, K)
    return run(normed, h, io, strides, rows, piece, numbers, K.epilogue, K)


@helper
def moment(io, strides, rows, numbers, mean, rest, order: tl.constexpr, K: tl.constexpr):
    sums = zeros(K)
    for i in tl.range(K.pieces, loop_unroll_factor=K.depth):
        h = prologue(io, strides, rows, i, numbers, K).result
        centered = normalize.center(h, mean, rest, i, K)[0]
        sums += centered if order == 1 else centered * centered
    return normalize.exact_row_mean(sums, K)


@helper
def measure(io, strides, rows, numbers, K: tl.constexpr):
    mean, rest = tl.full((K.rows, 1), 0, K.wide), tl.full((K.rows, 1), 0, K.wide)
    if K.centered:
        mean = moment(io, strides, rows, numbers, mean, rest, 1, K)
        if K.precise:
            rest = moment(io, strides, rows, numbers, mean, rest, 1, K)
    variance = moment(io, strides, rows, numbers, mean, rest, 2, K)
    return Statistics(mean, rest, variance, normalize.inverse_rms(variance, rows, numbers, K))


@triton.jit
def streamed_forward(io, strides, sizes, numbers, K: tl.constexpr):
    rows = locate(tl.program_id(0), sizes, K)
    statistics = measure(io, strides, rows, numbers, K)

    magnitudes = zeros(K)
    if K.scaling == "row":
        for i in tl.range(K.pieces):
            h = prologue(io, strides, rows, i, numbers, K).result
            y = epilogue(h, statistics, io, strides, rows, i, numbers, K).result
            magnitudes = output.largest(magnitudes, y)
    scale = output.quant_scale(magnitudes, io, numbers, K)

    for i in tl.range(K.pieces):
        h = prologue(io, strides, rows, i, numbers, K).result
        y = epilogue(h, statistics, io, strides, rows, i, numbers, K).result
        output.store_results(h, y, scale, io, strides, rows, i, numbers, K)
    store_per_row(io.quant_scale, strides.quant_scale, rows, scale, K)
    output.store_statistics(statistics, io, strides, rows, K)


@helper
def epilogue_backward(h, statistics, io, strides, rows, piece, numbers, K: tl.constexpr):
    """The normalised piece, its gradient, and those of the epilogue's operands."""
    after = epilogue(h, statistics, io, strides, rows, piece, numbers, K)
    dy = load(io.dy, strides.dy, rows, piece, K)
    dy = output.quantize_backward(dy, after.result, io, numbers, K)
    dnormed, gradients = chain.backward(
        dy, after.tape, after.operands, numbers.stages, K.epilogue, K
    )
    return after.tape[0], dnormed, gradients


@triton.jit
def streamed_backward(io, strides, sizes, numbers, K: tl.constexpr):
    for step in tl.range(sizes.steps):
        rows = locate(tl.program_id(0) + step * tl.num_programs(0), sizes, K)
        statistics = measure(io, strides, rows, numbers, K)

        sums, products = zeros(K), zeros(K)
        for i in tl.range(K.pieces, loop_unroll_factor=K.depth):
            h = prologue(io, strides, rows, i, numbers, K).result
            normed, dnormed, _unused = epilogue_backward(
                h, statistics, io, strides, rows, i, numbers, K
            )
            sums += dnormed[0]
            products += dnormed[0] * normed[0]

        for i in tl.range(K.pieces):
            before = prologue(io, strides, rows, i, numbers, K)
            normed, dnormed, later_gradients = epilogue_backward(
                before.result, statistics, io, strides, rows, i, numbers, K
            )
            dh = normalize.backward(dnormed, normed, sums, products, statistics, numbers, K)
            dh = chain.add_input_gradients(dh, later_gradients, K.epilogue)
            dh = chain.add(dh, load(io.dresidual_out, strides.dresidual_out, rows, i, K))
            dx, gradients = chain.backward(
                dh, before.tape, before.operands, numbers.stages, K.prologue, K
            )
            chain.store_gradients(io, strides, rows, i, later_gradients, K.epilogue, K)
            chain.store_gradients(io, strides, rows, i, gradients, K.prologue, K)
            store(io.dx, strides.dx, rows, i, dx, K)
            partials.store(io.partials, gradients, i, step > 0, K.prologue, K)
            partials.store(io.partials, later_gradients, i, step > 0, K.epilogue, K)
        # The next step reads these partial sums, maybe from other threads.
        tl.debug_barrier()
