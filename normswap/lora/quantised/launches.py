"""The launch of the kernel that dequantises. A new shape compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from normswap.integrations.bitsandbytes import Format
from normswap.kernels.jit import static
from normswap.launch.compile import TRITON_DTYPES, Integer, Launch, Pointer
from normswap.lora.quantised import kernels


class Tile(NamedTuple):
    """A program's share, in words of eight codes, and its warps."""

    words: int
    warps: int


TILE = Tile(words=256, warps=4)


class IO(NamedTuple):
    codes: Any
    scales: Any
    scale_table: Any
    group_scales: Any
    offset: Any
    out: Any


@dataclass(frozen=True)
class Constants:
    table: Any
    words: Any
    block_words: Any
    group_words: Any
    through: Any
    dtype: Any


def dequantise(
    count: int,
    stored: Format,
    table: tuple[int, ...],
    through: torch.dtype | None,
    dtype: torch.dtype,
    tile: Tile = TILE,
) -> Launch:
    """Writes `count` weights, rounded to `through` if that is given, and then to `dtype`.

    `table` has the bits of each code's value in fp32.
    """

    def floats(name: str) -> Pointer:
        return Pointer(name, torch.float32, 4)

    # With a wider alignment Triton loads four words a thread, and moves them through shared memory.
    codes, out = Pointer("codes", torch.int32, 4), Pointer("out", dtype)
    if stored.group:
        io = IO._make([codes, Pointer("scales", torch.int8, 1), *map(floats, IO._fields[2:5]), out])
    else:
        io = IO(codes, floats("scales"), None, None, None, out)
    block_words, group_words = stored.block // 8, stored.block // 8 * stored.group
    words = min(tile.words, group_words or tile.words)
    dtypes = through and TRITON_DTYPES[through], TRITON_DTYPES[dtype]
    constants = Constants(*map(static, (table, words, block_words, group_words, *dtypes)))
    arguments = (io, Integer(count // 8, type="i32"), constants)
    grid, options = (triton.cdiv(count // 8, words), 1), (("enable_fp_fusion", False),)
    return Launch(kernels.dequantise_kernel, grid, arguments, tile.warps, options)
