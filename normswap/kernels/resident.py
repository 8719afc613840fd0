"""The forward and backward kernels for rows that fit in registers.

Both do all loads before any store: a load cannot move past a store, so mixing them would wait
for memory once per piece.
"""

import triton
import triton.language as tl

from normswap.kernels import chain, normalize, output, partials
from normswap.kernels.access import load, locate, store, store_per_row
from normswap.kernels.numerics import add_up


@triton.jit
def resident_forward(io, strides, sizes, numbers, K: tl.constexpr):
    rows = locate(tl.program_id(0), sizes, K)
    x = load(io.x, strides.x, rows, 0, K, K.unzips)
    shared = chain.load_shared(io, strides, 0, K.prologue, K)
    operands = chain.load(io, strides, rows, 0, shared, x, K.prologue, K)
    h = chain.forward(x, operands, numbers.stages, K.prologue, K)[len(K.prologue)]
    later_shared = chain.load_shared(io, strides, 0, K.epilogue, K)
    later_operands = chain.load(io, strides, rows, 0, later_shared, h, K.epilogue, K)

    normed = h
    if K.normalizes:
        statistics = normalize.measure(h, rows, numbers, K)
        normed = normalize.forward(h, statistics, 0, K)
    y = chain.forward(normed, later_operands, numbers.stages, K.epilogue, K)[len(K.epilogue)]

    scale = output.quant_scale(output.largest(tl.abs(y[0]), y), io, numbers, K)
    output.store_results(h, y, scale, io, strides, rows, 0, numbers, K)
    store_per_row(io.quant_scale, strides.quant_scale, rows, scale, K)
    if K.normalizes:
        output.store_statistics(statistics, io, strides, rows, K)


@triton.jit
def resident_backward(io, strides, sizes, numbers, K: tl.constexpr):
    """Each program loops over tiles and keeps partial sums of the reduced gradients.

    The forward is computed again from the input, which is loaded anyway.
    """
    shared = chain.load_shared(io, strides, 0, K.prologue, K)
    later_shared = chain.load_shared(io, strides, 0, K.epilogue, K)
    sums, later_sums = partials.start(K.prologue, K), partials.start(K.epilogue, K)

    for step in tl.range(sizes.steps, num_stages=K.depth):
        rows = locate(tl.program_id(0) + step * tl.num_programs(0), sizes, K)
        x = load(io.x, strides.x, rows, 0, K, K.unzips)
        operands = chain.load(io, strides, rows, 0, shared, x, K.prologue, K)
        tape = chain.forward(x, operands, numbers.stages, K.prologue, K)
        h = (
            tape[len(K.prologue)]
            if io.residual_out is None
            else load(io.residual_out, strides.residual_out, rows, 0, K)
        )
        dy = load(io.dy, strides.dy, rows, 0, K)
        dresidual_out = load(io.dresidual_out, strides.dresidual_out, rows, 0, K)

        normed = h
        if K.normalizes:
            statistics = normalize.measure(h, rows, numbers, K)
            normed = normalize.forward(h, statistics, 0, K)
        held = chain.load_shared(io, strides, 0, K.epilogue, K) if K.reloads else later_shared
        later_operands = chain.load(io, strides, rows, 0, held, h, K.epilogue, K)
        later_tape = chain.forward(normed, later_operands, numbers.stages, K.epilogue, K)

        dy = output.quantize_backward(dy, later_tape[len(K.epilogue)], io, numbers, K)
        dh, later_gradients = chain.backward(
            dy, later_tape, later_operands, numbers.stages, K.epilogue, K
        )
        later_sums = partials.accumulate(later_sums, later_gradients, K.epilogue, K)
        if K.normalizes:
            products = normalize.add_products(dh, normed)
            dh = normalize.backward(dh, normed, add_up(dh), products, statistics, numbers, K)
        dh = chain.add_input_gradients(dh, later_gradients, K.epilogue)
        if io.dresidual_out is not None:
            dh = chain.add(dh, dresidual_out)
        dx, gradients = chain.backward(dh, tape, operands, numbers.stages, K.prologue, K)
        sums = partials.accumulate(sums, gradients, K.prologue, K)

        chain.store_gradients(io, strides, rows, 0, later_gradients, K.epilogue, K)
        chain.store_gradients(io, strides, rows, 0, gradients, K.prologue, K)
        store(io.dx, strides.dx, rows, 0, dx, K, K.unzips)

    partials.store(io.partials, sums, 0, None, K.prologue, K)
    partials.store(io.partials, later_sums, 0, None, K.epilogue, K)
