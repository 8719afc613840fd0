"""The launches of LoRA's dropout. Sizes are passed at run time, so a new one compiles nothing."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from normswap.kernels.lora import OCTETS, apply_kernel, draw_kernel, product_kernel
from normswap.launch.compile import Integer, Launch, Pointer

_ROWS, _COLUMNS = 64, 128


class IO(NamedTuple):
    x: Any
    mask: Any
    out: Any
    a: Any = None


PLACES = {name: place for place, name in enumerate(IO._fields)}


def _pointers(*dtypes: torch.dtype) -> IO:
    return IO(*map(Pointer, IO._fields, dtypes))


def draw(
    count: int, source: torch.dtype, out: torch.dtype, scale: float, threads: int, vector: int
) -> Launch:
    """Each call passes the seed's two halves, the generator's offset and the threshold."""
    sizes = (*[Integer(0)] * 4, Integer(count // 8, type="i32"), scale, threads, vector)
    grid = (-(-count // 8 // OCTETS.value), 1)
    return Launch(draw_kernel, grid, (_pointers(source, torch.int8, out), *sizes), per_call=4)


def apply(count: int, source: torch.dtype, out: torch.dtype, scale: float) -> Launch:
    arguments = (_pointers(source, torch.int8, out), Integer(count // 8, type="i32"), scale)
    return Launch(apply_kernel, (-(-count // 8 // OCTETS.value), 1), arguments)


def product(
    rows: int, rank: int, width: int, dtype: torch.dtype, mask: torch.dtype, scale: float
) -> Launch:
    """`mask` is int8 for bits, and uint8 for booleans."""
    sizes = (Integer(rows, type="i32"), Integer(width, 16 if width % 16 == 0 else 8, "i32"))
    tile = (rank, max(16, 1 << (rank - 1).bit_length()), _ROWS, _COLUMNS)
    grid = (-(-rows // _ROWS) * -(-width // _COLUMNS), 1)
    return Launch(
        product_kernel, grid, (_pointers(dtype, mask, dtype, dtype), *sizes, scale, *tile)
    )
