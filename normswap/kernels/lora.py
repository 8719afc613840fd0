"""LoRA's dropout. A mask is a byte for every eight elements, or PyTorch's tensor of booleans."""

import triton
import triton.language as tl

from normswap.kernels.jit import INTERPRETED, helper
from normswap.kernels.numerics import narrow, widen

OCTETS = tl.constexpr(256)
"""How many runs of eight elements a program of the flat kernels takes."""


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
    """The mask's bytes. ATen deals out runs of `VECTOR` elements to its threads in turn."""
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
    return narrow(value * tl.where(is_kept, tl.full((1, 1), scale, tl.float32), 0.0), dtype)


@helper
def drop(io, octet, byte, octets, scale):
    bit = tl.arange(0, 8)[None, :]
    position, inside = octet[:, None] * 8 + bit, octet[:, None] < octets
    value = widen(tl.load(io.x + position, inside), tl.float32)
    is_kept = (byte[:, None].to(tl.int32) >> bit) & 1 != 0
    tl.store(io.out + position, masked(value, is_kept, scale, io.out.dtype.element_ty), inside)


@triton.jit
def draw_kernel(
    io,
    seed_low,
    seed_high,
    offset,
    threshold,
    octets,
    scale,
    THREADS: tl.constexpr,
    VECTOR: tl.constexpr,
):
    """Draws the mask that ATen's dropout would at this seed and offset, and applies it."""
    octet = tl.program_id(0) * OCTETS + tl.arange(0, OCTETS)
    key = tl.full((1,), seed_low, tl.uint64) | (tl.full((1,), seed_high, tl.uint64) << 32)
    start, below = tl.full((1,), offset, tl.uint64) >> 2, tl.full((1,), threshold, tl.uint32)
    byte = draw(octet.to(tl.uint32), key, start, below, THREADS, VECTOR)
    tl.store(io.mask + octet, byte.to(tl.int8), octet < octets)
    drop(io, octet, byte, octets, scale)


@triton.jit
def apply_kernel(io, octets, scale):
    """Applies a mask of bits."""
    octet = tl.program_id(0) * OCTETS + tl.arange(0, OCTETS)
    drop(io, octet, tl.load(io.mask + octet, octet < octets), octets, scale)


@triton.jit
def product_kernel(
    io,
    rows,
    width,
    scale,
    RANK: tl.constexpr,
    PADDED_RANK: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
):
    """`dropout(x @ a)` for an `x` of `RANK` columns, which writes the wide result only once."""
    across = (width + COLUMNS - 1) // COLUMNS
    row = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    first, rank = tl.program_id(0) % across * COLUMNS, tl.arange(0, PADDED_RANK)
    column = first + tl.arange(0, COLUMNS)[None, :]
    x = tl.load(io.x + row * RANK + rank[None, :], (row < rows) & (rank[None, :] < RANK), 0.0)
    a = tl.load(
        io.a + rank[:, None] * width + column, (rank[:, None] < RANK) & (column < width), 0.0
    )
    position, inside = row * width + column, (row < rows) & (column < width)
    if io.mask.dtype.element_ty == tl.int8:
        octet = first // 8 + tl.arange(0, COLUMNS // 8)[None, :]
        byte = tl.load(io.mask + row * (width // 8) + octet, (row < rows) & (octet < width // 8))
        bits = byte[:, :, None].to(tl.int32) >> tl.arange(0, 8)[None, None, :]
        is_kept = tl.reshape(bits, (ROWS, COLUMNS)) & 1 != 0
    else:
        is_kept = tl.load(io.mask + position, inside) != 0
    if INTERPRETED:
        # The interpreter would multiply the bits of a bf16 as integers.
        x, a = widen(x, tl.float32), widen(a, tl.float32)
    value = masked(tl.dot(x, a), is_kept, scale, io.out.dtype.element_ty)
    tl.store(io.out + position, value, inside)
