"""Dequantising 4-bit weights with the roundings of bitsandbytes.

A thread reads a word of eight codes and writes their values in one store, so a warp's loads and
stores are both contiguous and nothing passes through shared memory.
"""

import triton
import triton.language as tl

from normswap.kernels.jit import INTERPRETED, helper
from normswap.kernels.numerics import narrow, rounded


@helper
def look_up(code, K: tl.constexpr):
    """The value of the low four bits. The table holds bit patterns, which keep FP4's -0."""
    bits = code * 0
    for i in tl.static_range(16):
        bits = tl.where(code & 15 == i, K.table[i], bits)
    return bits.to(tl.float32, bitcast=True)


@helper
def scaled_value(code, scale, K: tl.constexpr):
    """`look_up(code) * scale`. Lane `i` of a warp holds entry `i % 16` for the others.

    A shuffle reads only the low five bits of `code`. The CUDA build of bitsandbytes flushes
    denormal products.
    """
    if INTERPRETED:
        result = look_up(code, K) * scale
    else:
        lane = tl.inline_asm_elementwise("mov.u32 $0, %laneid;", "=r", [], tl.int32, True, 1)
        result = tl.inline_asm_elementwise(
            """{
            .reg .f32 value;
            shfl.sync.idx.b32 value, $1, $2, 31, 0xffffffff;
            mul.rn.ftz.f32 $0, value, $3;
            }""",
            "=f,f,r,f",
            [look_up(lane, K), code, scale],
            tl.float32,
            True,
            1,
        )
    return result


@triton.jit
def dequantise_kernel(io, words, K: tl.constexpr):
    """Needs `enable_fp_fusion=False`: bitsandbytes rounds a scale before it adds the offset."""
    first = tl.program_id(0) * K.words
    word, place = first + tl.arange(0, K.words)[:, None], tl.arange(0, 8)[None, :]
    is_inside = word < words
    codes = tl.load(io.codes.to(tl.pointer_type(tl.int32)) + word, is_inside, 0)
    scale = tl.load(io.scales + word // K.block_words, is_inside, 0)
    if K.group_words:
        # A program lies within one group.
        group_scale = tl.load(io.group_scales + first // K.group_words)
        scale = tl.load(io.scale_table + (scale.to(tl.int32) & 255)) * group_scale
        scale += tl.load(io.offset)
    value = scaled_value(codes >> 4 * (place ^ 1), scale, K)
    tl.store(io.out + word * 8 + place, narrow(rounded(value, K.through), K.dtype), is_inside)
