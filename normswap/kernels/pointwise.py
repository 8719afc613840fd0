"""Kernels and plans for `normal` and `logit_`, on tensors of one shape and any strides."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from normswap.kernels.numerics import divide, interleave4, narrow
from normswap.launch.compile import TRITON_DTYPES, Card, Integer, Launch, Pointer, helper
from normswap.launch.geometry import merge
from normswap.layout import View, memory_order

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


@triton.jit
def normal_kernel(io, at, sizes, count, given, WIDE: tl.constexpr, FAST: tl.constexpr):
    """`io` is the output, the mean, the std and the seed; `given` stands in for the middle two."""
    quad = tl.arange(0, BLOCK // 4)
    a, b, c, d = tl.philox(tl.load(io[3]), quad, quad * 0 + tl.program_id(0), quad * 0, quad * 0)
    a, b = box_muller(a, b, WIDE, FAST)
    c, d = box_muller(c, d, WIDE, FAST)

    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    mask = position < count
    moments = ()
    for i in tl.static_range(1, 3):
        if io[i] is None:
            moments += (tl.full((1,), given[i - 1], WIDE),)
        else:
            moments += (tl.load(address(io[i], at[i], position, sizes), mask).to(WIDE),)
    value = moments[0] + moments[1] * interleave4(a, b, c, d)
    tl.store(address(io[0], at[0], position, sizes), narrow(value, io[0].dtype.element_ty), mask)


@triton.jit
def logit_kernel(io, at, sizes, count, given, WIDE: tl.constexpr, FAST: tl.constexpr):
    """`given` holds eps; a negative one means no clamp."""
    position = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    pointer, mask = address(io[0], at[0], position, sizes), position < count
    x = tl.load(pointer, mask, other=0.5).to(WIDE)
    eps = tl.full((1,), given[0], WIDE)
    low, high = tl.where(eps < 0, -float("inf"), eps), tl.where(eps < 0, float("inf"), 1 - eps)
    x = tl.where(x < low, low, tl.where(x > high, high, x))
    if FAST and io[0].dtype.element_ty.primitive_bitwidth < 32:
        y = libdevice.fast_logf(x / (1 - x))
    else:
        y = tl.log(divide(x, 1 - x))
    tl.store(pointer, narrow(y, io[0].dtype.element_ty), mask)


def plan(name: str, raw_views: Sequence[Any], given: Sequence[float], card: Card) -> Launch:
    """A launch over the first tensor's elements in memory order. A seed may come last."""
    views = [raw and View(*raw) for raw in raw_views]
    out, strided = views[0], [view for view in views[:3] if view]
    order = memory_order(out.shape, out.strides)
    sizes, levels = merge(out.shape, order, [view.strides for view in strided])
    count = math.prod(sizes)

    def pointer(view: View) -> Pointer:
        return Pointer(view.dtype, math.gcd(view.misalignment, 16))

    def number(value: int) -> Any:
        return 1 if value == 1 else Integer(value, 16 if value % 16 == 0 else 1)

    strides = iter(levels)
    wide = torch.promote_types(out.dtype, torch.float32)
    arguments = (
        tuple(view and pointer(view) for view in views),
        tuple(view and tuple(map(number, next(strides))) for view in views[:3]),
        tuple(Integer(size, 16 if size % 16 == 0 else 1) for size in sizes),
        Integer(count, 16 if count % 16 == 0 else 1),
        tuple(float(value) for value in given),
        TRITON_DTYPES[wide],
        bool(card.target and card.target.backend == "cuda" and wide == torch.float32),
    )
    kernel = {"normal": normal_kernel, "logit": logit_kernel}[name]
    # Keeps the logarithm of a subnormal number finite.
    options = (("enable_reflect_ftz", name != "logit"),)
    return Launch(kernel, (-(-count // BLOCK.value), 1), arguments, 4, options)
