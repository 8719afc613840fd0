"""The kernels of `normal` and `logit_`, on tensors of one shape and any strides."""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from normswap.kernels.jit import helper
from normswap.kernels.numerics import divide, interleave4, narrow

BLOCK = tl.constexpr(2048)


@helper
def address(pointer, strides, position, sizes):
    for level in tl.static_range(len(sizes) - 1, 0, -1):
        pointer = pointer + position % sizes[level] * strides[level]
        position = position // sizes[level]
    return pointer + position * strides[0]


@helper
def box_muller(a, b, WIDE: tl.constexpr, FAST: tl.constexpr):
    """Two independent normal values from two random words."""
    uniform = (a.to(WIDE) + 0.5) * 2.3283064365386963e-10
    radius = tl.sqrt(-2 * tl.log(uniform))
    angle = b.to(tl.int32, bitcast=True).to(WIDE) * 1.4629180792671596e-09  # within ±π
    if FAST:
        cos, sin = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    else:
        cos, sin = tl.cos(angle), tl.sin(angle)
    return radius * cos, radius * sin


@helper
def moment(pointer, strides, number, position, sizes, mask, WIDE: tl.constexpr):
    if pointer is None:
        value = tl.full((1,), number, WIDE)
    else:
        value = tl.load(address(pointer, strides, position, sizes), mask).to(WIDE)
    return value


@triton.jit
def normal_kernel(io, strides, sizes, count, numbers, WIDE: tl.constexpr, FAST: tl.constexpr):
    """`numbers` stand in for a mean and a std that are not tensors."""
    quad = tl.arange(0, BLOCK // 4)
    a, b, c, d = tl.philox(tl.load(io.seed), quad, quad * 0 + tl.program_id(0), quad * 0, quad * 0)
    a, b = box_muller(a, b, WIDE, FAST)
    c, d = box_muller(c, d, WIDE, FAST)

    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = position < count
    mean = moment(io.mean, strides.mean, numbers.mean, position, sizes, mask, WIDE)
    std = moment(io.std, strides.std, numbers.std, position, sizes, mask, WIDE)
    value = narrow(mean + std * interleave4(a, b, c, d), io.out.dtype.element_ty)
    tl.store(address(io.out, strides.out, position, sizes), value, mask)


@triton.jit
def logit_kernel(io, strides, sizes, count, numbers, WIDE: tl.constexpr, FAST: tl.constexpr):
    """A negative eps means no clamp."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    pointer, mask = address(io.out, strides.out, position, sizes), position < count
    x = tl.load(pointer, mask, other=0.5).to(WIDE)
    eps = tl.full((1,), numbers.eps, WIDE)
    low, high = tl.where(eps < 0, -float("inf"), eps), tl.where(eps < 0, float("inf"), 1 - eps)
    x = tl.where(x < low, low, tl.where(x > high, high, x))
    if FAST and io.out.dtype.element_ty.primitive_bitwidth < 32:
        y = libdevice.fast_logf(x / (1 - x))
    else:
        y = tl.log(divide(x, 1 - x))
    tl.store(pointer, narrow(y, io.out.dtype.element_ty), mask)
