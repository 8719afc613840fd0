"""The normalising stage: its statistics, its forward and its backward."""

from typing import Any, NamedTuple

import triton.language as tl

from normswap.kernels.access import columns
from normswap.kernels.jit import helper
from normswap.kernels.numerics import add_up, divide, number, sum_both


class Statistics(NamedTuple):
    """Per row. `rest` is the mean's rounding error, and `inverse` the reciprocal RMS."""

    mean: Any
    rest: Any
    variance: Any
    inverse: Any


@helper
def row_mean(sums, K: tl.constexpr):
    return tl.sum(sums, 1, keep_dims=True) * number(1.0 / K.divisor, K)


@helper
def exact_row_mean(sums, K: tl.constexpr):
    """Divides, so that a constant row has exactly its value as its mean."""
    if K.divisor & (K.divisor - 1) == 0:
        mean = row_mean(sums, K)
    else:
        mean = divide(tl.sum(sums, 1, keep_dims=True), number(K.divisor, K))
    return mean


@helper
def inverse_root(value):
    return 1 / tl.sqrt(value) if value.dtype == tl.float64 else tl.rsqrt(value)


@helper
def inverse_rms(variance, rows, numbers, K: tl.constexpr):
    eps = number(numbers.eps, K)
    if K.clamps:
        inverse = tl.where(variance < eps * eps, 1 / eps, inverse_root(variance))
    else:
        inverse = inverse_root(variance + eps)
    # With eps = 0, the rows past the end would put NaN into the weight's gradient.
    return tl.where(rows.exist, inverse, 0.0)


@helper
def center(pieces, mean, rest, first, K: tl.constexpr):
    """Also zeroes the columns past the end, which a prologue may have filled."""
    centered = ()
    for i in tl.static_range(K.held):
        piece = pieces[i]
        if K.centered:
            piece = piece - mean - rest if K.precise else piece - mean
        if K.centered or K.fills_padding:
            piece = tl.where(columns(first + i, K) < K.width, piece, 0.0)
        centered += (piece,)
    return centered


@helper
def add_products(pieces, others):
    total = pieces[0] * others[0]
    for i in tl.static_range(1, len(pieces)):
        total += pieces[i] * others[i]
    return total


@helper
def measure(pieces, rows, numbers, K: tl.constexpr):
    """The statistics of rows that are held whole."""
    mean, rest = tl.full((K.rows, 1), 0, K.wide), tl.full((K.rows, 1), 0, K.wide)
    if K.centered:
        inside = center(pieces, mean, rest, 0, K) if K.fills_padding else pieces
        mean = exact_row_mean(add_up(inside), K)
        if K.precise:
            # The mean is rounded too coarsely for rows far from zero.
            rest = exact_row_mean(add_up(center(pieces, mean, rest, 0, K)), K)
    centered = center(pieces, mean, rest, 0, K)
    variance = row_mean(add_products(centered, centered), K)
    return Statistics(mean, rest, variance, inverse_rms(variance, rows, numbers, K))


@helper
def forward(pieces, statistics, first, K: tl.constexpr):
    centered, normed = center(pieces, statistics.mean, statistics.rest, first, K), ()
    for i in tl.static_range(K.held):
        normed += (centered[i] * statistics.inverse,)
    return normed


@helper
def backward(dnormed, normed, sums, products, statistics, numbers, K: tl.constexpr):
    """Over a row, `sums` adds up to the sum of `dnormed`, and `products` to `dnormed · normed`."""
    if K.centered and not K.transposed:
        # Apart, these make Triton 3.9 spill a wide row. Joined, 3.6 spills a transposed one.
        shift, stretch = sum_both(sums, products)
        shift, stretch = shift * number(1.0 / K.divisor, K), stretch * number(1.0 / K.divisor, K)
    else:
        shift, stretch = row_mean(sums, K), row_mean(products, K)
    if K.clamps:
        eps = number(numbers.eps, K)
        stretch = tl.where(statistics.variance < eps * eps, 0.0, stretch)
    dinput = ()
    for i in tl.static_range(K.held):
        piece = dnormed[i] - normed[i] * stretch
        dinput += (((piece - shift) if K.centered else piece) * statistics.inverse,)
    return dinput
