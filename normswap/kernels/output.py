"""Writing a forward's results, quantised if that is asked for."""

import triton.language as tl

from normswap.kernels.access import store, store_per_row
from normswap.kernels.jit import helper
from normswap.kernels.numerics import clamp, divide, round_even, rounded


@helper
def largest(magnitudes, pieces):
    for i in tl.static_range(len(pieces)):
        magnitudes = tl.maximum(magnitudes, tl.abs(pieces[i]), tl.PropagateNan.ALL)
    return magnitudes


@helper
def quant_scale(magnitudes, io, numbers, K: tl.constexpr):
    """The quantisation scale: each row's own, from its absmax, or the fixed one."""
    if K.scaling == "row":
        top = tl.max(magnitudes, 1, keep_dims=True).to(tl.float32)
        scale = divide(top, tl.full((1, 1), numbers.high, tl.float32))
        scale = tl.where(scale == 0, 1.0, scale)
    else:
        factor = numbers.factor if io.fixed_scale is None else tl.load(io.fixed_scale)
        scale = tl.full((1, 1), factor, tl.float32)
    return scale


@helper
def scale_down(y, scale, numbers, K: tl.constexpr):
    """`y` in quantised units, before and after saturation."""
    y = y.to(tl.float32)
    scaled = y * scale if K.scaling == "multiply" else divide(y, scale)
    low, high = tl.full((1, 1), numbers.low, tl.float32), tl.full((1, 1), numbers.high, tl.float32)
    return scaled, clamp(scaled, low, high)


@helper
def quantize(y, scale, numbers, K: tl.constexpr):
    _scaled, value = scale_down(y, scale, numbers, K)
    if K.quant_dtype == tl.int8:
        nearest = round_even(value)
        if K.rounding == "away":
            away = value + tl.where(value > 0, 0.5, -0.5)
            nearest = tl.where(tl.abs(value - nearest) == 0.5, away, nearest)
        value = nearest * scale if K.fake else tl.where(nearest == nearest, nearest, 0.0)
    elif K.fake:
        value = rounded(value, K.quant_dtype) * scale
    return value


@helper
def quantize_backward(dys, ys, io, numbers, K: tl.constexpr):
    """The straight-through estimator, except where a fixed scale saturated."""
    if K.fake and K.scaling != "row":
        scale, passed = quant_scale(ys[0], io, numbers, K), ()
        for i in tl.static_range(K.held):
            scaled, saturated = scale_down(ys[i], scale, numbers, K)
            passed += (tl.where(scaled == saturated, dys[i], 0.0),)
        dys = passed
    return dys


@helper
def store_results(totals, ys, scale, io, strides, rows, first, numbers, K: tl.constexpr):
    store(io.residual_out, strides.residual_out, rows, first, totals, K)
    values = ()
    for i in tl.static_range(K.held):
        values += (ys[i] if K.scaling == "none" else quantize(ys[i], scale, numbers, K),)
    store(io.y, strides.y, rows, first, values, K)


@helper
def store_statistics(statistics, io, strides, rows, K: tl.constexpr):
    store_per_row(io.mean, strides.mean, rows, statistics.mean + statistics.rest, K)
    rstd = statistics.variance if K.centered else statistics.inverse
    store_per_row(io.rstd, strides.rstd, rows, rstd, K)
