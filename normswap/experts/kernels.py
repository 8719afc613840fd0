"""The work around the grouped matmuls of a mixture of experts.

A choice is an index into the flattened top-k. Sorted by expert, each is a row of the matmuls:
`order` has each row's choice, `place` each choice's row, and `experts` each row's expert. Without
`place`, nothing is sorted. `more` is a second addend of `x`, such as an adapter's part.
"""

import triton
import triton.language as tl

from normswap.kernels.jit import helper
from normswap.kernels.numerics import (
    activate,
    activation_gradient,
    narrow,
    rounded,
    sigmoid,
    widen,
)


@helper
def tile(count, K: tl.constexpr):
    """This program's rows and columns, which rows exist, and which elements."""
    blocks: tl.constexpr = (K.width + K.columns - 1) // K.columns
    row = (tl.program_id(0) // blocks).to(tl.int64) * K.rows + tl.arange(0, K.rows)[:, None]
    block = tl.program_id(0) % blocks
    column = block * K.columns + tl.arange(0, K.columns)[None, :]
    return row, block, column, row < count, (row < count) & (column < K.width)


@helper
def read(pointer, inside):
    return widen(tl.load(pointer, inside, 0.0), tl.float32)


@helper
def write(pointer, value, inside):
    tl.store(pointer, narrow(value, pointer.dtype.element_ty), inside)


@helper
def addends(io, row, column, is_row, inside, width: tl.constexpr):
    """`x + more + bias` at these sorted rows."""
    value = read(io.x + row * width + column, inside)
    if io.more is not None:
        # An infinite input makes the low-rank product NaN, where a merged weight gives infinity.
        more = read(io.more + row * width + column, inside)
        value = tl.where(tl.abs(value) == float("inf"), value, value + more)
    if io.bias is not None:
        expert = tl.load(io.experts + row, is_row, 0).to(tl.int64)
        value += read(io.bias + expert * width + column, inside)
    return value


@helper
def row_of(io, choice, is_row):
    return choice if io.place is None else tl.load(io.place + choice, is_row, 0)


@triton.jit
def spread_kernel(io, tokens, K: tl.constexpr):
    """Copies each token of `y` to its rows, times their weights.

    As the backward of `collect_kernel`, it also writes this block's share of `dweights`.
    """
    token, block, column, is_row, inside = tile(tokens, K)
    y = read(io.y + token * K.width + column, inside)
    for turn in tl.static_range(K.choices):
        choice = token * K.choices + turn
        row = row_of(io, choice, is_row)
        if io.dweights is not None:
            product = y * addends(io, row, column, is_row, inside, K.width)
            share = io.dweights + block * tokens * K.choices + choice
            tl.store(share, tl.sum(product, 1, keep_dims=True), is_row)
        value = y if io.weights is None else y * read(io.weights + choice, is_row)
        write(io.out + row * K.width + column, value, inside)


@triton.jit
def collect_kernel(io, tokens, K: tl.constexpr):
    """Adds up each token's rows, times their weights, in the order of its choices."""
    token, _block, column, is_row, inside = tile(tokens, K)
    total = tl.full((K.rows, K.columns), 0, tl.float32)
    for turn in tl.static_range(K.choices):
        choice = token * K.choices + turn
        value = addends(io, row_of(io, choice, is_row), column, is_row, inside, K.width)
        total += value if io.weights is None else value * read(io.weights + choice, is_row)
    write(io.out + token * K.width + column, total, inside)


@helper
def pairs(block, is_row, K: tl.constexpr):
    """The columns of an interleaved input that this block reads."""
    column = 2 * block * K.columns + tl.arange(0, 2 * K.columns)[None, :]
    return column, is_row & (column < 2 * K.width)


@helper
def gate_and_up(io, row, block, column, is_row, inside, K: tl.constexpr):
    if K.layout == "interleaved":
        both, is_pair = pairs(block, is_row, K)
        value = addends(io, row, both, is_row, is_pair, 2 * K.width)
        first, second = tl.split(tl.reshape(value, (K.rows, K.columns, 2)))
    elif K.layout == "halves":
        first = addends(io, row, column, is_row, inside, 2 * K.width)
        second = addends(io, row, column + K.width, is_row, inside, 2 * K.width)
    else:
        first = addends(io, row, column, is_row, inside, K.width)
        second = tl.full((K.rows, K.columns), 1, tl.float32)
    if K.is_up_first:
        first, second = second, first
    return rounded(first, K.rounding), rounded(second, K.rounding)


@helper
def constant(value):
    return tl.full((1, 1), value, tl.float32)


@helper
def clamped(value, low, high):
    """Keeps NaN, as `torch.clamp` does."""
    if low is not None:
        value = tl.where(value < constant(low), constant(low), value)
    if high is not None:
        value = tl.where(value > constant(high), constant(high), value)
    return value


@helper
def through_clamp(dy, value, low, high):
    if low is not None:
        dy = tl.where(value >= constant(low), dy, 0.0)
    if high is not None:
        dy = tl.where(value <= constant(high), dy, 0.0)
    return dy


@helper
def activated(value, N, K: tl.constexpr):
    """The activation and its slope."""
    if K.function == "identity":
        result, slope = value, constant(1.0)
    elif K.function == "relu2":
        positive = tl.where(value < 0, 0.0, value)
        result, slope = positive * positive, 2 * positive
    elif N.alpha is not None:
        s = sigmoid(value * constant(N.alpha), K.precise)
        result = value * s
        slope = s + result * (1 - s) * constant(N.alpha)
    else:
        result, slope = activate(value, K.function, K.precise)
    return result, slope


@triton.jit
def gate_kernel(io, rows, N, K: tl.constexpr):
    """The gate of `x + more + bias`, times each row's weight. Given `y`, its backward.

    `N` has the gate's numbers, with `None` for those that it lacks.
    """
    row, block, column, is_row, inside = tile(rows, K)
    gate, up = gate_and_up(io, row, block, column, is_row, inside, K)
    bounded = clamped(gate, N.gate_low, N.gate_high)
    result, slope = activated(bounded, N, K)
    left, right = clamped(result, N.result_low, N.result_high), clamped(up, N.up_low, N.up_high)
    if N.offset is not None:
        right += constant(N.offset)
    if io.weights is None:
        weight = constant(1.0)
    else:
        choice = tl.load(io.order + row, is_row, 0)
        weight = read(io.weights + choice, is_row)
    if io.y is None:
        write(io.out + row * K.width + column, left * right * weight, inside)
    else:
        dy = read(io.y + row * K.width + column, inside)
        if io.more_y is not None:
            dy += read(io.more_y + row * K.width + column, inside)
        if io.dweights is not None:
            share = tl.sum(dy * left * right, 1, keep_dims=True)
            tl.store(io.dweights + block * rows + choice, share, is_row)
        dy *= weight
        dresult = through_clamp(
            dy * right, rounded(result, K.rounding), N.result_low, N.result_high
        )
        dbounded = activation_gradient(dresult, bounded, slope, K.function)
        first = through_clamp(dbounded, gate, N.gate_low, N.gate_high)
        second = through_clamp(dy * left, up, N.up_low, N.up_high)
        if K.is_up_first:
            first, second = second, first
        if K.layout == "interleaved":
            both, is_pair = pairs(block, is_row, K)
            write(io.out + row * 2 * K.width + both, tl.interleave(first, second), is_pair)
        elif K.layout == "halves":
            write(io.out + row * 2 * K.width + column, first, inside)
            write(io.out + row * 2 * K.width + K.width + column, second, inside)
        else:
            write(io.out + row * K.width + column, first, inside)


@triton.jit
def per_expert_kernel(io, K: tl.constexpr):
    """Adds up each of the `K.parts` equal parts of each expert's rows, which end at `ends`.

    With several parts, an expert that has most of the tokens still occupies the whole card.
    """
    blocks: tl.constexpr = (K.width + K.columns - 1) // K.columns
    piece = (tl.program_id(0) // blocks).to(tl.int64)
    column = tl.program_id(0) % blocks * K.columns + tl.arange(0, K.columns)[None, :]
    expert, part = piece // K.parts, piece % K.parts
    start = tl.load(io.ends + expert - 1, expert > 0, 0).to(tl.int64)
    count = tl.load(io.ends + expert).to(tl.int64) - start
    first, end = start + count * part // K.parts, start + count * (part + 1) // K.parts
    total = tl.full((K.rows, K.columns), 0, tl.float32)
    while first < end:
        row = first + tl.arange(0, K.rows)[:, None]
        total += read(io.x + row * K.width + column, (row < end) & (column < K.width))
        first += K.rows
    tl.store(io.out + piece * K.width + column, tl.sum(total, 0, keep_dims=True), column < K.width)
