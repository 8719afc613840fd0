"""The launches of LoRA's kernels. Sizes are passed at run time, so a new one compiles nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from normswap.kernels.jit import static
from normswap.kernels.lora import OCTETS, apply_kernel, down_kernel, product_kernel
from normswap.launch.compile import TRITON_DTYPES, Integer, Launch, Pointer


class IO(NamedTuple):
    x: Any
    mask: Any
    out: Any
    a: Any = None
    low: Any = None


PLACES = {name: place for place, name in enumerate(IO._fields)}


@dataclass(frozen=True)
class Tile:
    """A program takes `parts` blocks of `rows` by `columns`. The last two describe ATen's draw."""

    dtype: Any
    rank: Any
    padded_rank: Any
    rows: Any
    columns: Any
    parts: Any = None
    threads: Any = None
    vector: Any = None


def _pointers(*dtypes: torch.dtype | None) -> IO:
    return IO(*[dtype and Pointer(n, dtype) for n, dtype in zip(IO._fields, dtypes, strict=False)])


def _sizes(rows: int, width: int) -> tuple[Integer, Integer]:
    return Integer(rows, type="i32"), Integer(width, 16 if width % 16 == 0 else 8, "i32")


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _tile(dtype: torch.dtype, rank: int, *rest: int) -> Tile:
    values = (TRITON_DTYPES[dtype], rank, max(16, _power_of_two(rank)), *rest)
    return Tile(*map(static, values))


def down(
    rows: int,
    width: int,
    rank: int,
    source: torch.dtype,
    dtype: torch.dtype,
    writes_mask: bool,
    writes_rows: bool,
    scale: float = 1.0,
    threads: int = 0,
    vector: int = 0,
) -> Launch:
    """A `rank` of 0 has no product. A call passes the seed's halves, the offset and a threshold."""
    # A wider `a` or `x` takes more shared memory.
    height, columns = 16, 32 if rank > 32 or source.itemsize > 2 else 64
    parts = min(8, _power_of_two(-(-width // columns)))
    narrow = dtype if rank else None
    io = _pointers(
        source, torch.int8 if writes_mask else None, dtype if writes_rows else None, narrow, narrow
    )
    tile = _tile(dtype, rank, height, columns, parts, threads, vector)
    arguments = (io, *[Integer(0)] * 4, *_sizes(rows, width), scale, tile)
    grid, options = (-(-rows // height), 1), (("num_stages", 2),)
    return Launch(down_kernel, grid, arguments, parts, options, per_call=4)


def apply(count: int, source: torch.dtype, out: torch.dtype, scale: float) -> Launch:
    arguments = (_pointers(source, torch.int8, out), Integer(count // 8, type="i32"), scale)
    return Launch(apply_kernel, (-(-count // 8 // OCTETS.value), 1), arguments)


def product(rows: int, width: int, rank: int, dtype: torch.dtype, scale: float) -> Launch:
    height, columns = 64, 128
    io, tile = _pointers(dtype, torch.int8, dtype, dtype), _tile(dtype, rank, height, columns)
    grid = (-(-rows // height) * -(-width // columns), 1)
    return Launch(product_kernel, grid, (io, *_sizes(rows, width), scale, tile))
