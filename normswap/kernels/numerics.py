"""Element-wise mathematics, and rounding that is the same on a GPU and in the interpreter."""

import triton.language as tl
from triton.language.extra import libdevice

from normswap.kernels.jit import INTERPRETED, helper


@helper
def narrow(value, dtype: tl.constexpr):
    """`value.to(dtype)`, to nearest even. The interpreter's own casts truncate or go wrong."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = value.to(tl.float32).to(tl.uint32, bitcast=True)
        bits = tl.where(value != value, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        result = bits.to(tl.uint16).to(dtype, bitcast=True)
    elif INTERPRETED and dtype == tl.float8e4nv:
        size = tl.abs(value)
        bits = size.to(tl.int32, bitcast=True)
        normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
        code = tl.where(size < 0.015625, round_even(size * 512).to(tl.int32), normal)
        sign = (value.to(tl.int32, bitcast=True) >> 24) & 0x80
        result = (tl.where(value != value, 0x7F, code) | sign).to(tl.uint8).to(dtype, bitcast=True)
    else:
        result = value.to(dtype)
    return result


@helper
def widen(value, dtype: tl.constexpr):
    """`value.to(dtype)`. In bits, a bf16 takes one instruction rather than one and a half."""
    if value.dtype == tl.bfloat16:
        bits = value.to(tl.uint16, bitcast=True).to(tl.uint32) << 16
        value = bits.to(tl.float32, bitcast=True)
    return value.to(dtype)


@helper
def rounded(value, dtype: tl.constexpr):
    """`value` with only the precision of `dtype`, or unchanged if that is `None`."""
    if dtype is None:
        result = value
    elif INTERPRETED and dtype == tl.float8e4nv:
        # Adding 2²⁰ times the leading power of two leaves three bits of the fraction.
        power = tl.maximum(tl.abs(value), 0.015625).to(tl.int32, bitcast=True) & 0x7F800000
        shift = power.to(tl.float32, bitcast=True) * 1572864.0
        result = (value + shift) - shift
    else:
        result = narrow(value, dtype).to(tl.float32 if dtype.primitive_bitwidth < 32 else dtype)
    return result.to(value.dtype)


@helper
def round_even(value):
    """The nearest integer, for fp32 values below 2²²: adding 1.5 * 2²³ drops the fraction."""
    return (value + 12582912.0) - 12582912.0


@helper
def divide(a, b):
    """A correctly rounded quotient; `/` on fp32 is approximate on a GPU."""
    return a / b if a.dtype == tl.float64 else tl.div_rn(a, b)


@helper
def clamp(value, low, high):
    """Clamps and keeps NaN."""
    value = tl.maximum(value, low, propagate_nan=tl.PropagateNan.ALL)
    return tl.minimum(value, high, propagate_nan=tl.PropagateNan.ALL)


@helper
def sigmoid(value, precise: tl.constexpr):
    """The fast form is a few fp32 ULPs off and flushes denormals, which only a half type hides.

    It takes four instructions. `1 / (1 + tl.exp(-value))` takes twelve, to keep those denormals.
    """
    one = tl.full(value.shape, 1, value.dtype)
    if INTERPRETED:
        result = one / (1 + tl.exp(-value))
    elif precise or value.dtype == tl.float64:
        result = divide(one, 1 + libdevice.exp(-value))
    else:
        result = libdevice.fast_dividef(one, 1 + tl.exp2(value * -1.4426950408889634))
    return result


@helper
def interleave4(a, b, c, d):
    """`a[0], b[0], c[0], d[0], a[1], ...` along the last axis."""
    return tl.interleave(tl.interleave(a, c), tl.interleave(b, d))


@helper
def sum_rows(terms):
    """A GPU adds the rows as a tree. NumPy adds them in turn, and needs float64 to keep up."""
    if INTERPRETED:
        total = tl.sum(terms.to(tl.float64), 0, keep_dims=True).to(terms.dtype)
    else:
        total = tl.sum(terms, 0, keep_dims=True)
    return total


@helper
def sum_both(a, b):
    """The row sums of two tiles in one reduction, so that they share its barriers."""
    if INTERPRETED:
        # NumPy adds as a tree only along the last axis.
        first, second = tl.sum(a, 1, keep_dims=True), tl.sum(b, 1, keep_dims=True)
    else:
        first, second = tl.split(tl.sum(tl.join(a, b), 1, keep_dims=True))
    return first, second


@helper
def activate(value, function: tl.constexpr, precise: tl.constexpr):
    """An activation and its derivative. The compiler removes whichever goes unused."""
    if function == "relu":
        result, slope = tl.where(value < 0, 0.0, value), tl.where(value <= 0, 0.0, 1.0)
    elif function == "gelu":
        below = 0.5 + 0.5 * tl.erf(value * _exactly(0.7071067811865476, value))
        density = tl.exp(-0.5 * value * value) * _exactly(0.3989422804014327, value)
        result, slope = value * below, below + value * density
    elif function == "gelu_tanh":
        # (1 + tanh(u)) / 2 is sigmoid(2u).
        linear = _exactly(1.5957691216057308, value)
        cubic = _exactly(0.07135481627260025, value) * value * value
        s = sigmoid(value * (linear + cubic), precise)
        rest = sigmoid(-value * (linear + cubic), precise) if precise else 1 - s
        result = value * s
        # Far from zero, `result * rest` is zero. It comes first, or the cube would overflow.
        slope = s + result * rest * (linear + 3 * cubic)
    elif function == "silu":
        s = sigmoid(value, precise)
        result = value * s
        slope = s + result * (1 - s)
    else:
        result = sigmoid(value, precise)
        slope = result * (1 - result)
    return result, slope


@helper
def activation_gradient(dy, value, slope, function: tl.constexpr):
    """`dy * slope`. ReLU masks instead, as PyTorch's does, since infinity times zero is NaN."""
    return tl.where(value <= 0, 0.0, dy) if function == "relu" else dy * slope


@helper
def _exactly(constant: tl.constexpr, like):
    """A bare literal would be rounded to fp32, also beside fp64."""
    return tl.full((1, 1), constant, like.dtype)


@helper
def number(value, K: tl.constexpr):
    return tl.full((1, 1), value, K.wide)


@helper
def zeros(K: tl.constexpr):
    return tl.full((K.rows, K.columns), 0, K.wide)


@helper
def add_up(pieces):
    total = pieces[0]
    for i in tl.static_range(1, len(pieces)):
        total += pieces[i]
    return total
