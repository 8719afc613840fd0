"""The steps of a norm and their derivatives, each for one piece of a tile.

`io` holds the tensors, `at` their strides, `given` the run-time numbers and `K` all that the
kernel is specialised on. A tensor that the call does not have is `None`, and costs nothing.
"""

import triton.language as tl

from normswap.kernels.access import columns, load, load_parameter, store
from normswap.kernels.numerics import (
    clamp,
    divide,
    interleave4,
    round_even,
    rounded,
    sigmoid,
)
from normswap.launch.compile import helper

MAX_UPSTREAM = tl.constexpr(5)


@helper
def number(value, K: tl.constexpr):
    return tl.full((1, 1), value, K.wide)


@helper
def zeros(K: tl.constexpr):
    return tl.zeros((K.rows, K.columns), K.wide)


@helper
def row_mean(sums, K: tl.constexpr):
    return tl.sum(sums, 1, keep_dims=True) * number(1.0 / K.width, K)


@helper
def exact_row_mean(sums, K: tl.constexpr):
    """Divides, so that a constant row has exactly its value as its mean."""
    if K.width & (K.width - 1) == 0:
        mean = row_mean(sums, K)
    else:
        mean = divide(tl.sum(sums, 1, keep_dims=True), number(K.width, K))
    return mean


@helper
def center(h, mean, piece, K: tl.constexpr):
    return tl.where(columns(piece, K) < K.width, h - mean, 0.0)


@helper
def inverse_rms(variance, rows, given, K: tl.constexpr):
    shifted = variance + number(given.eps, K)
    inverse = 1 / tl.sqrt(shifted) if K.wide == tl.float64 else tl.rsqrt(shifted)
    # With eps = 0, the rows past the end would put NaN into the weight's gradient.
    return tl.where(rows[1], inverse, 0.0)


@helper
def activate(gate, K: tl.constexpr):
    """The gate's activation and its slope."""
    s = sigmoid(gate, K.precise)
    if K.activation == "silu":
        value, slope = gate * s, s * (1 + gate * (1 - s))
    else:
        value, slope = s, s * (1 - s)
    return value, slope


@helper
def drop(value, io, rows, piece, given, K: tl.constexpr):
    """Dropout. The mask depends on the seed and the position alone, whatever the tile's shape."""
    quad = piece * (K.columns // 4) + tl.arange(0, K.columns // 4)[None, :]
    quad, row = tl.broadcast(quad, rows[0])
    a, b, c, d = tl.philox(tl.load(io.seed), quad, row, row * 0 + tl.program_id(1), row * 0)
    keep = (interleave4(a, b, c, d) >> 2).to(tl.int32) >= given.drop_below
    return value * tl.where(keep, number(given.keep_scale, K), 0.0)


@helper
def add_inputs(io, at, rows, piece, given, K: tl.constexpr):
    """`dropout(x) + residual + input_bias`, rounded after each step as PyTorch would."""
    h = load(io.x, at.x, rows, piece, K)
    if io.seed is not None:
        h = rounded(drop(h, io, rows, piece, given, K), io.x.dtype.element_ty)
    if io.residual is not None:
        residual = load(io.residual, at.residual, rows, piece, K)
        if K.scales_residual:
            residual *= number(given.residual_scale, K)
            residual = rounded(residual, io.residual.dtype.element_ty)
        h = rounded(h + residual, io.total.dtype.element_ty)
    if io.input_bias is not None:
        h = rounded(h + load_parameter(io.input_bias, piece, K), io.total.dtype.element_ty)
    return h


@helper
def load_gate(io, at, rows, piece, K: tl.constexpr):
    return zeros(K) if io.gate is None else load(io.gate, at.gate, rows, piece, K)


@helper
def gate_input(h, gate, K: tl.constexpr):
    if K.gate == "before":
        h *= activate(gate, K)[0]
    return h


@helper
def load_affine(io, piece, K: tl.constexpr):
    """The weight and the bias. The compiler removes a weight of 1 and a bias of -0."""
    weight = number(1.0, K)
    if io.weight is not None:
        weight = load_parameter(io.weight, piece, K)
        if K.weight_offset != 0:
            weight += number(K.weight_offset, K)
        weight = rounded(weight, K.round_weight)
    bias = number(-0.0, K) if io.bias is None else load_parameter(io.bias, piece, K)
    return weight, bias


@helper
def output(normed, h, gate, affine, K: tl.constexpr):
    y = rounded(normed, K.round_normed) * affine[0] + affine[1]
    if K.gate == "after":
        y *= activate(gate, K)[0]
    if K.gate == "self":
        y = h * sigmoid(y, K.precise)
    return y


@helper
def row_scale(sizes, given):
    """Each row's quantisation scale, from its elements' magnitudes."""
    largest = tl.max(sizes, 1, keep_dims=True).to(tl.float32)
    scale = divide(largest, tl.full((1, 1), given.high, tl.float32))
    return tl.where(scale == 0, 1.0, scale)


@helper
def fixed_scale(io, given):
    factor = given.factor if io.fixed_scale is None else tl.load(io.fixed_scale)
    return tl.full((1, 1), factor, tl.float32)


@helper
def scale_down(y, scale, given, K: tl.constexpr):
    """`y` in quantised units, before and after saturation."""
    y = y.to(tl.float32)
    scaled = y * scale if K.scaling == "multiply" else divide(y, scale)
    low, high = tl.full((1, 1), given.low, tl.float32), tl.full((1, 1), given.high, tl.float32)
    return scaled, clamp(scaled, low, high)


@helper
def quantize(y, scale, given, K: tl.constexpr):
    value = scale_down(y, scale, given, K)[1]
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
def load_upstream(io, at, rows, piece, K: tl.constexpr):
    """The output's gradient: its own, plus those of its low-precision copy's readers."""
    dy = -zeros(K) if io[0] is None else load(io[0], at[0], rows, piece, K)
    for i in tl.static_range(1, MAX_UPSTREAM):
        if io[i] is not None:
            dy += load(io[i], at[i], rows, piece, K)
    return dy


@helper
def output_backward(dy, normed, h, gate, affine, io, given, K: tl.constexpr):
    """The gradient of `normed * weight + bias`, and that of the factor that gates it."""
    if K.fake and K.scaling != "row":
        y = output(normed, h, gate, affine, K)
        scaled, saturated = scale_down(y, fixed_scale(io, given), given, K)
        dy = tl.where(scaled == saturated, dy, 0.0)
    z = normed * affine[0] + affine[1]
    dz, dside = dy, dy
    if K.gate == "after":
        value, slope = activate(gate, K)
        dz, dside = dy * value, dy * z * slope
    if K.gate == "self":
        s = sigmoid(z, K.precise)
        dz, dside = dy * h * s * (1 - s), dy * s
    return dz, dside


@helper
def normalize_backward(dnormed, normed, inverse, shift, stretch, K: tl.constexpr):
    """`shift` and `stretch` are the row means of `dnormed` and of `dnormed * normed`."""
    dh = dnormed - normed * stretch
    if K.centered:
        dh -= shift
    return dh * inverse


@helper
def load_dtotal(io, at, rows, piece, K: tl.constexpr):
    return zeros(K) if io.dtotal is None else load(io.dtotal, at.dtotal, rows, piece, K)


@helper
def store_gradients(dh, dside, dtotal, h, gate, io, at, rows, piece, given, K: tl.constexpr):
    """Takes the gradient back through the gate and the add. Returns that of the sum."""
    if K.gate == "before":
        value, slope = activate(gate, K)
        dh, dside = dh * value, dh * h * slope
    if K.gate == "self":
        dh += dside
    if io.dtotal is not None:
        dh += dtotal
    store(io.dgate, at.dgate, rows, piece, dside, K)
    dresidual = dh * number(given.residual_scale, K) if K.scales_residual else dh
    store(io.dresidual, at.dresidual, rows, piece, dresidual, K)
    dx = dh if io.seed is None else drop(dh, io, rows, piece, given, K)
    store(io.dx, at.dx, rows, piece, dx, K)
    return dh
