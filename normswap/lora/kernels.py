"""LoRA's low-rank matmuls and its dropout, whose mask is one byte for each octet of elements.

The low-rank matrices share one tensor, and `at` holds their offsets in it. A low-rank result has
too few tiles to fill a GPU, so its sum is split over programs (split-K). Each takes a `span` of the
terms and writes partial sums in fp32, which `sum_kernel` adds in a fixed order.
"""

import triton
import triton.language as tl

from normswap.kernels.jit import INTERPRETED, helper
from normswap.kernels.numerics import interleave4, narrow, widen

OCTETS = tl.constexpr(256)
"""How many a program of `apply_kernel` takes."""


@helper
def philox(key, counter, thread):
    """Four words of cuRAND's Philox4x32-10. One wide product gives both halves that it needs."""
    k0, k1 = key.to(tl.uint32), (key >> 32).to(tl.uint32)
    c0, c1, c2, c3 = counter.to(tl.uint32), (counter >> 32).to(tl.uint32), thread, thread * 0
    for _round in tl.static_range(10):
        first, second = c0.to(tl.uint64) * 0xD2511F53, c2.to(tl.uint64) * 0xCD9E8D57
        c0, c1 = (second >> 32).to(tl.uint32) ^ c1 ^ k0, second.to(tl.uint32)
        c2, c3 = (first >> 32).to(tl.uint32) ^ c3 ^ k1, first.to(tl.uint32)
        k0 = (k0.to(tl.uint64) + 0x9E3779B9).to(tl.uint32)
        k1 = (k1.to(tl.uint64) + 0xBB67AE85).to(tl.uint32)
    return c0, c1, c2, c3


@helper
def draw(octet, key, start, threshold, scale, K: tl.constexpr):
    """The mask as `scale` or zero for each element, and as bytes.

    ATen assigns runs of `K.vector` elements to its threads round-robin.
    """
    if K.vector == 4:
        thread, counter = octet % (K.threads // 2) * 2, start + octet // (K.threads // 2)
        words = philox(key, counter, thread) + philox(key, counter, thread + 1)
    else:
        thread, counter = octet % K.threads, start + octet // K.threads * 2
        words = philox(key, counter, thread) + philox(key, counter + 1, thread)
    # In floats a bit takes one multiply-add, and leaves the integer units to Philox.
    kept, byte = (), tl.full(octet.shape, 0.5, tl.float32)
    for i in tl.static_range(8):
        kept += (tl.where(words[i] < threshold, scale, 0.0),)
        byte += kept[i] * ((1 << i) / scale)
    even = interleave4(kept[0], kept[2], kept[4], kept[6])
    odd = interleave4(kept[1], kept[3], kept[5], kept[7])
    return tl.interleave(even, odd), byte.to(tl.int32).to(tl.int8)


@helper
def unpack(byte, scale):
    """`scale` or zero for each element. Multiplying by it makes NaN of a dropped infinity."""
    bits = (byte[:, :, None].to(tl.int32) >> tl.arange(0, 8)[None, None, :]) & 1
    # Booleans would take twice the instructions to reach a matmul's layout.
    factor = tl.reshape(bits, (byte.shape[0], byte.shape[1] * 8)) * scale.to(tl.int32, bitcast=True)
    return factor.to(tl.float32, bitcast=True)


@helper
def dot(left, right, total):
    if INTERPRETED:
        # The interpreter would multiply the bits of a bf16 as integers.
        left, right = widen(left, tl.float32), widen(right, tl.float32)
    return tl.dot(left, right, total)


@triton.jit
def cast_kernel(io, width, out, K: tl.constexpr):
    """Writes `a` and then `b.T` to `factors`, in its dtype."""
    rank, first = tl.arange(0, K.padded_rank)[:, None], tl.program_id(0) * K.columns
    column = first + tl.arange(0, K.columns)[None, :]
    in_a, in_b = (rank < K.rank) & (column < width), (rank < K.rank) & (column < out)
    a = widen(tl.load(io.a + rank * width + column, in_a), tl.float32)
    b = widen(tl.load(io.b + column * K.rank + rank, in_b), tl.float32)
    tl.store(io.factors + rank * width + column, narrow(a, K.dtype), in_a)
    tl.store(io.factors + K.rank * width + rank * out + column, narrow(b, K.dtype), in_b)


@helper
def load_low(low, row, rows, K: tl.constexpr):
    """These rows of a matrix that is `K.rank` wide."""
    rank = tl.arange(0, K.padded_rank)[None, :]
    return tl.load(low + row * K.rank + rank, (row < rows) & (rank < K.rank), 0.0)


@helper
def store_low(low, value, row, rows, K: tl.constexpr):
    rank = tl.arange(0, K.padded_rank)[None, :]
    tl.store(low + row * K.rank + rank, value, (row < rows) & (rank < K.rank))


@helper
def load_factor(factor, column, width, K: tl.constexpr):
    """These columns of `a` or of `b.T`."""
    rank = tl.arange(0, K.padded_rank)[:, None]
    return tl.load(factor + rank * width + column, (rank < K.rank) & (column < width), 0.0)


@helper
def scaled_product(low, factor, mask, row, rows, first, width, scale, K: tl.constexpr):
    """`low @ factor * scale`, under the mask if there is one. `first` is the first column."""
    scale = tl.full((1,), scale, tl.float32)
    if mask is not None:
        octet = first // 8 + tl.arange(0, K.columns // 8)[None, :]
        byte = tl.load(mask + row * (width // 8) + octet, (row < rows) & (octet < width // 8))
        scale = unpack(byte, scale)
    return dot(low, factor, None) * scale


@triton.jit
def down_kernel(
    io, seed_low, seed_high, offset, threshold, rows, width, span, scale, K: tl.constexpr
):
    """`dropout(x) @ a.T` in one read of `x`, with the mask that ATen draws at this seed and offset.

    `origin` holds a seed and an offset that are added to those, which a CUDA graph cannot change.
    `out` gets `dropout(x)`. There is no product without `a`, and no dropout without `K.threads`.
    """
    if K.threads != 0:
        key = tl.full((1,), seed_low, tl.uint64) | (tl.full((1,), seed_high, tl.uint64) << 32)
        key += tl.load(io.origin).to(tl.uint64, bitcast=True)
        start = tl.load(io.origin + 1).to(tl.uint64, bitcast=True)
        start = (start + tl.full((1,), offset, tl.uint64)) >> 2
        below, kept = tl.full((1,), threshold, tl.uint32), tl.full((1,), scale, tl.float32)
    row, part = tl.program_id(0) * K.rows + tl.arange(0, K.rows)[:, None], tl.program_id(1)
    low = tl.full((K.rows, K.padded_rank), 0, tl.float32)
    for step in range(0, span, K.columns):
        first = part * span + step
        column = first + tl.arange(0, K.columns)[None, :]
        inside = (row < rows) & (column < width)
        x = tl.load(io.x + row * width + column, inside, 0.0)
        if io.a is not None:
            a = load_factor(io.a, column, width, K)
        if K.threads != 0:
            octet = first // 8 + tl.arange(0, K.columns // 8)[None, :]
            place = row * (width // 8) + octet
            factor, byte = draw(place.to(tl.uint32), key, start, below, kept, K)
            if io.mask is not None:
                tl.store(io.mask + place, byte, (row < rows) & (octet < width // 8))
            x = narrow(widen(x, tl.float32) * factor, K.dtype)
        if io.out is not None:
            tl.store(io.out + row * width + column, x, inside)
        if io.a is not None:
            low = dot(x, tl.trans(a), low)
    if io.a is not None:
        store_low(io.low_partials + part * rows * K.rank, low, row, rows, K)


@triton.jit
def apply_kernel(io, octets, scale):
    """Applies a mask that was drawn before."""
    octet = tl.program_id(0) * OCTETS + tl.arange(0, OCTETS)[:, None]
    position, inside = octet * 8 + tl.arange(0, 8)[None, :], octet < octets
    value = widen(tl.load(io.x + position, inside), tl.float32)
    value *= unpack(tl.load(io.mask + octet, inside), tl.full((1,), scale, tl.float32))
    tl.store(io.out + position, narrow(value, io.out.dtype.element_ty), inside)


@triton.jit
def up_kernel(io, rows, width, at, scale, K: tl.constexpr):
    """`low @ a * scale` under a mask, or plus an addend. It writes the wide result only once."""
    across = (width + K.columns - 1) // K.columns
    row = tl.program_id(0) // across * K.rows + tl.arange(0, K.rows)[:, None]
    first = tl.program_id(0) % across * K.columns
    column = first + tl.arange(0, K.columns)[None, :]
    low, a = load_low(io.low + at.low, row, rows, K), load_factor(io.a + at.a, column, width, K)
    result = scaled_product(low, a, io.mask, row, rows, first, width, scale, K)
    inside = (row < rows) & (column < width)
    if io.addend is not None:
        result += widen(tl.load(io.addend + row * width + column, inside), tl.float32)
    tl.store(io.out + row * width + column, narrow(result, K.dtype), inside)


@triton.jit
def up_backward_kernel(io, rows, width, span, at, K: tl.constexpr):
    """`dlow = dy @ b` and `db = dy.T @ low` in one read of `dy`, without their scale."""
    columns, part = tl.program_id(0) * K.columns + tl.arange(0, K.columns), tl.program_id(1)
    column, db = columns[None, :], tl.full((K.columns, K.padded_rank), 0, tl.float32)
    if io.dlow_partials is not None:
        b = tl.trans(load_factor(io.factors + at.a, column, width, K))
    for step in range(0, span, K.rows):
        row = part * span + step + tl.arange(0, K.rows)[:, None]
        dy = tl.load(io.dy + row * width + column, (row < rows) & (column < width), 0.0)
        if io.db_partials is not None:
            db = dot(tl.trans(dy), load_low(io.factors + at.low, row, rows, K), db)
        if io.dlow_partials is not None:
            dlow = io.dlow_partials + tl.program_id(0) * rows * K.rank
            store_low(dlow, dot(dy, b, None), row, rows, K)
    if io.db_partials is not None:
        store_low(io.db_partials + part * width * K.rank, db, columns[:, None], width, K)


@triton.jit
def down_backward_kernel(io, rows, width, span, scale, K: tl.constexpr):
    """`dx = dlow @ a * scale` under the mask, and `da = dlow.T @ dropped`."""
    first, part = tl.program_id(0) * K.columns, tl.program_id(1)
    column = first + tl.arange(0, K.columns)[None, :]
    da = tl.full((K.columns, K.padded_rank), 0, tl.float32)
    if io.dx is not None:
        a = load_factor(io.a, column, width, K)
    # Unlike the launch's `num_stages`, the loop's also prefetches the mask.
    for step in tl.range(0, span, K.rows, num_stages=K.stages):
        row = part * span + step + tl.arange(0, K.rows)[:, None]
        dlow, inside = load_low(io.dlow, row, rows, K), (row < rows) & (column < width)
        if io.da_partials is not None:
            dropped = tl.load(io.dropped + row * width + column, inside, 0.0)
            da = dot(tl.trans(dropped), dlow, da)
        if io.dx is not None:
            dx = scaled_product(dlow, a, io.mask, row, rows, first, width, scale, K)
            tl.store(io.dx + row * width + column, narrow(dx, K.dtype), inside)
    if io.da_partials is not None:
        rank = tl.arange(0, K.padded_rank)[:, None]
        to = io.da_partials + (part * K.rank + rank) * width + column
        tl.store(to, tl.trans(da), (rank < K.rank) & (column < width))


@helper
def add_parts(partials, out, size, program, scale, K: tl.constexpr):
    """This program's elements of the sum. `partials` is `size.parts` by `size.elements`."""
    place = program * K.columns + tl.arange(0, K.columns)[None, :]
    total = tl.full((K.rows, K.columns), 0, tl.float32)
    for first in range(0, size.parts, K.rows):
        part = first + tl.arange(0, K.rows)[:, None]
        inside = (part < size.parts) & (place < size.elements)
        total += tl.load(partials + part * size.elements + place, inside, 0.0)
    result = tl.sum(total, 0, keep_dims=True) * tl.full((1,), scale, tl.float32)
    tl.store(out + place, narrow(result, out.dtype.element_ty), place < size.elements)


@triton.jit
def sum_kernel(io, low, factor, low_at, scale, K: tl.constexpr):
    """Adds up and scales the partial sums of a `low`, and of a factor's gradient."""
    program = tl.program_id(0)
    if io.low is not None:
        if program * K.columns < low.elements:
            add_parts(io.low_partials, io.low + low_at, low, program, scale, K)
        program -= (low.elements + K.columns - 1) // K.columns
    if io.factor is not None:
        if program >= 0:
            add_parts(io.factor_partials, io.factor, factor, program, scale, K)
