"""LoRA's low-rank matmuls and its dropout, whose mask is one byte for each octet of elements.

The low-rank matrices share one tensor, and `at` holds their offsets in it.
"""

import triton
import triton.language as tl

from normswap.kernels.jit import INTERPRETED, helper
from normswap.kernels.numerics import narrow, widen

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
def draw(octet, key, start, threshold, THREADS: tl.constexpr, VECTOR: tl.constexpr):
    """The mask's bytes. ATen assigns runs of `VECTOR` elements to its threads round-robin."""
    byte = octet * 0
    for half in tl.static_range(2):
        if VECTOR == 4:
            thread, turn = 2 * octet % THREADS + half, 2 * octet // THREADS
        else:
            thread, turn = octet % THREADS, octet // THREADS * 2 + half
        words = philox(key, start + turn.to(tl.uint64), thread)
        for i in tl.static_range(4):
            byte |= tl.where(words[i] < threshold, 1 << (4 * half + i), 0).to(tl.uint32)
    return byte


@helper
def masked(value, is_kept, scale, dtype: tl.constexpr):
    """A dropped infinity becomes NaN, as in PyTorch."""
    return narrow(value * tl.where(is_kept, tl.full((1,), scale, tl.float32), 0.0), dtype)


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


@triton.jit
def down_kernel(
    io, seed_low, seed_high, offset, threshold, rows, width, at, scale, K: tl.constexpr
):
    """`dropout(x) @ a.T` in one read of `x`, with the mask that ATen draws at this seed and offset.

    `origin` holds a seed and an offset that are added to those, which a CUDA graph cannot change.
    `out` gets `dropout(x)`. There is no product without `a`. Without `K.threads` there is no
    dropout, and `scale` multiplies the product. Each warp takes a part of the columns, since the
    product has too few columns to split.
    """
    if K.threads != 0:
        key = tl.full((1,), seed_low, tl.uint64) | (tl.full((1,), seed_high, tl.uint64) << 32)
        key += tl.load(io.origin).to(tl.uint64, bitcast=True)
        start = tl.load(io.origin + 1).to(tl.uint64, bitcast=True)
        start = (start + tl.full((1,), offset, tl.uint64)) >> 2
        below = tl.full((1,), threshold, tl.uint32)
    part, rank = tl.arange(0, K.parts)[:, None, None] * K.columns, tl.arange(0, K.padded_rank)
    own_rows = tl.program_id(0) * K.rows + tl.arange(0, K.rows)
    row, across = own_rows[None, :, None], tl.arange(0, K.columns)
    total = tl.full((K.parts, K.rows, K.padded_rank), 0, tl.float32)
    for first in range(0, width, K.parts * K.columns):
        column = first + part + across[None, None, :]
        inside = (row < rows) & (column < width)
        x = widen(tl.load(io.x + row * width + column, inside, 0.0), tl.float32)
        if io.a is not None:
            k, r = first + part + across[None, :, None], rank[None, None, :]
            a = tl.load(io.a + at.a + r * width + k, (k < width) & (r < K.rank), 0.0)
        if K.threads == 0:
            dropped = narrow(x, K.dtype)
        else:
            octet = (first + part) // 8 + tl.arange(0, K.columns // 8)[None, None, :]
            place = row * (width // 8) + octet
            byte = draw(place.to(tl.uint32), key, start, below, K.threads, K.vector)
            if io.mask is not None:
                tl.store(io.mask + place, byte.to(tl.int8), (row < rows) & (octet < width // 8))
            bits = byte[:, :, :, None].to(tl.int32) >> tl.arange(0, 8)[None, None, None, :]
            is_kept = tl.reshape(bits, (K.parts, K.rows, K.columns)) & 1 != 0
            dropped = masked(x, is_kept, scale, K.dtype)
        if io.out is not None:
            tl.store(io.out + row * width + column, dropped, inside)
        if io.a is not None:
            total = dot(dropped, a, total)
    if io.a is not None:
        is_low = (own_rows[:, None] < rows) & (rank[None, :] < K.rank)
        low = tl.sum(total, 0)
        if K.threads == 0:
            low *= tl.full((1,), scale, tl.float32)
        to = io.low + at.low + own_rows[:, None] * K.rank + rank[None, :]
        tl.store(to, narrow(low, K.dtype), is_low)


@triton.jit
def apply_kernel(io, octets, scale):
    """Applies a mask that was drawn before."""
    octet, bit = tl.program_id(0) * OCTETS + tl.arange(0, OCTETS), tl.arange(0, 8)[None, :]
    position, inside = octet[:, None] * 8 + bit, octet[:, None] < octets
    value = widen(tl.load(io.x + position, inside), tl.float32)
    is_kept = (tl.load(io.mask + octet, octet < octets)[:, None].to(tl.int32) >> bit) & 1 != 0
    tl.store(io.out + position, masked(value, is_kept, scale, io.out.dtype.element_ty), inside)


@triton.jit
def up_kernel(io, rows, width, at, scale, K: tl.constexpr):
    """`low @ a * scale` under a mask, or plus an addend. It writes the wide result only once."""
    across = (width + K.columns - 1) // K.columns
    row = tl.program_id(0) // across * K.rows + tl.arange(0, K.rows)[:, None]
    first, rank = tl.program_id(0) % across * K.columns, tl.arange(0, K.padded_rank)
    column, r = first + tl.arange(0, K.columns)[None, :], rank[:, None]
    is_low = (row < rows) & (rank[None, :] < K.rank)
    low = tl.load(io.low + at.low + row * K.rank + rank[None, :], is_low, 0.0)
    a = tl.load(io.a + at.a + r * width + column, (r < K.rank) & (column < width), 0.0)
    inside = (row < rows) & (column < width)
    if io.mask is not None:
        octet = first // 8 + tl.arange(0, K.columns // 8)[None, :]
        byte = tl.load(io.mask + row * (width // 8) + octet, (row < rows) & (octet < width // 8))
        bits = byte[:, :, None].to(tl.int32) >> tl.arange(0, 8)[None, None, :]
        is_kept = tl.reshape(bits, (K.rows, K.columns)) & 1 != 0
        result = masked(dot(low, a, None), is_kept, scale, K.dtype)
    else:
        product = dot(low, a, None) * tl.full((1,), scale, tl.float32)
        if io.addend is not None:
            product += widen(tl.load(io.addend + row * width + column, inside), tl.float32)
        result = narrow(product, K.dtype)
    tl.store(io.out + row * width + column, result, inside)


@helper
def sum_over_rows(low, wide, column, rows, width, K: tl.constexpr):
    """These columns of `low.T @ wide`."""
    rank, total = tl.arange(0, K.padded_rank), tl.full((K.padded_rank, K.columns), 0, tl.float32)
    for first in range(0, rows, K.rows):
        row = first + tl.arange(0, K.rows)
        is_low = (row[None, :] < rows) & (rank[:, None] < K.rank)
        left = tl.load(low + row[None, :] * K.rank + rank[:, None], is_low, 0.0)
        inside = (row[:, None] < rows) & (column < width)
        total = dot(left, tl.load(wide + row[:, None] * width + column, inside, 0.0), total)
    return total


@triton.jit
def factor_gradients_kernel(io, rows, width, out, low_at, scale, K: tl.constexpr):
    """`da = dlow.T @ dropped` and `db = dy.T @ low * scale`. The programs for `db` come first."""
    rank, across = tl.arange(0, K.padded_rank)[:, None], tl.arange(0, K.columns)[None, :]
    program = tl.program_id(0)
    if io.db is not None:
        column = program * K.columns + across
        if program * K.columns < out:
            db = sum_over_rows(io.low + low_at, io.dy, column, rows, out, K)
            db = narrow(db * tl.full((1,), scale, tl.float32), io.db.dtype.element_ty)
            tl.store(io.db + column * K.rank + rank, db, (rank < K.rank) & (column < out))
        program -= (out + K.columns - 1) // K.columns
    if io.da is not None:
        column = program * K.columns + across
        if program >= 0:
            da = sum_over_rows(io.dlow, io.dropped, column, rows, width, K)
            da = narrow(da, io.da.dtype.element_ty)
            tl.store(io.da + rank * width + column, da, (rank < K.rank) & (column < width))
