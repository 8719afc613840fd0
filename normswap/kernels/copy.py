"""Copying several tensors of any dtypes and sizes in one launch."""

import triton
import triton.language as tl

BYTES = tl.constexpr(16384)
"""How many a program takes."""


@triton.jit
def copy_kernel(io, sizes, count: tl.constexpr):
    """`io` has the targets and then the sources, all dense. Their `sizes` are in bytes."""
    byte: tl.constexpr = tl.pointer_type(tl.int8)
    start = tl.program_id(0).to(tl.int64) * BYTES
    target, source, left = io[0].to(byte), io[count].to(byte), start * 0
    for i in tl.static_range(count):
        if start >= 0:
            target, source = io[i].to(byte) + start, io[count + i].to(byte) + start
            left = sizes[i] - start
        start -= (sizes[i] + BYTES - 1) // BYTES * BYTES
    # Only a mask that ends on a multiple of 16 lets the loads be that wide.
    whole = tl.minimum(left, BYTES).to(tl.int32) // 16 * 16
    body, tail = tl.arange(0, BYTES), whole + tl.arange(0, 16)
    tl.store(target + body, tl.load(source + body, body < whole), body < whole)
    is_left = tail < tl.minimum(left, BYTES)
    tl.store(target + tail, tl.load(source + tail, is_left), is_left)
