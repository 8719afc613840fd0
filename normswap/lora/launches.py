"""The launches of LoRA's kernels. Sizes are passed at run time, so a new one compiles nothing.

A launch takes its tensors in the order of its `IO`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from normswap.kernels.jit import static
from normswap.launch.compile import TRITON_DTYPES, Integer, Launch, Pointer
from normswap.lora import kernels, tiles
from normswap.lora.tiles import Partials, Tile

Dtype = torch.dtype | None
"""`None` for a tensor that is absent from a launch."""
_AMPLE_REGISTERS = 168
"""For kernels in which ptxas, if left to choose, spills a few bytes to gain occupancy."""


class CastIO(NamedTuple):
    a: Any
    b: Any
    factors: Any


class DownIO(NamedTuple):
    x: Any
    mask: Any
    out: Any
    a: Any = None
    low_partials: Any = None
    origin: Any = None


class UpIO(NamedTuple):
    low: Any
    a: Any
    mask: Any
    addend: Any
    out: Any


class UpBackwardIO(NamedTuple):
    dy: Any
    factors: Any
    dlow_partials: Any
    db_partials: Any


class DownBackwardIO(NamedTuple):
    dlow: Any
    a: Any
    mask: Any
    dx: Any
    dropped: Any
    da_partials: Any


class SumIO(NamedTuple):
    low_partials: Any
    low: Any
    factor_partials: Any
    factor: Any


class At(NamedTuple):
    a: Integer
    low: Integer


@dataclass(frozen=True)
class LoraConstants:
    """A program takes blocks of `rows` by `columns`. The last two are ATen's RNG grid."""

    dtype: Any
    rank: Any
    padded_rank: Any
    rows: Any
    columns: Any
    stages: Any
    threads: Any = None
    vector: Any = None


def _pointers(io: Any, *dtypes: Dtype) -> Any:
    return io(*[dtype and Pointer(n, dtype) for n, dtype in zip(io._fields, dtypes, strict=False)])


def _count(value: int) -> Integer:
    return Integer(value, type="i32")


def _width(value: int) -> Integer:
    return Integer(value, 16 if value % 16 == 0 else 8, "i32")


def _offset(value: int) -> Integer:
    return Integer(value, 8, "i32")


def _constants(dtype: torch.dtype, rank: int, tile: Tile, *rng_grid: int) -> LoraConstants:
    ranks = rank, max(16, triton.next_power_of_2(rank))
    values = (TRITON_DTYPES[dtype], *ranks, tile.rows, tile.columns, tile.stages, *rng_grid)
    return LoraConstants(*map(static, values))


def _launch(
    kernel: Any, grid: tuple[int, int], tile: Tile, *arguments: Any, per_call: int = 0
) -> Launch:
    options = ("num_stages", tile.stages), ("maxnreg", tile.registers)
    return Launch(kernel, grid, arguments, tile.warps, options, per_call)


def cast(
    width: int, out: int, rank: int, a: torch.dtype, b: torch.dtype, dtype: torch.dtype
) -> Launch:
    tile = Tile(1, 64)
    io, constants = _pointers(CastIO, a, b, dtype), _constants(dtype, rank, tile)
    grid = (triton.cdiv(max(width, out), tile.columns), 1)
    return _launch(kernels.cast_kernel, grid, tile, io, _offset(width), _offset(out), constants)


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
    split = tiles.down(rows, width)
    # Generating random numbers hides the loads, and a pipeline would only add instructions.
    tile = split.tile._replace(stages=1) if threads else split.tile
    if not threads and writes_rows and rank > 32:
        tile = tile._replace(registers=_AMPLE_REGISTERS)
    product = (dtype, torch.float32) if rank else (None, None)
    origin = torch.int64 if threads else None
    io = _pointers(DownIO, source, None, dtype if writes_rows else None, *product, origin)
    # With a wider alignment, Triton would gather the mask's bytes through shared memory.
    io = io._replace(mask=Pointer("mask", torch.int8, 1) if writes_mask else None)
    sizes = _count(rows), _width(width), Integer(split.span, tile.columns, "i32")
    constants = _constants(dtype, rank, tile, threads, vector)
    arguments = (io, *[Integer(0)] * 4, *sizes, scale, constants)
    return _launch(kernels.down_kernel, split.grid, tile, *arguments, per_call=4)


def down_partials(rows: int, width: int, rank: int) -> Partials:
    """Those of `low`."""
    return Partials(tiles.down(rows, width).parts, rows * rank)


def apply(count: int, source: torch.dtype, out: torch.dtype, scale: float) -> Launch:
    arguments = (_pointers(DownIO, source, torch.int8, out), _count(count // 8), scale)
    grid = (triton.cdiv(count // 8, kernels.OCTETS.value), 1)
    return Launch(kernels.apply_kernel, grid, arguments)


def up(
    rows: int,
    width: int,
    rank: int,
    at: tuple[int, int],
    dtype: torch.dtype,
    scale: float,
    has_mask: bool = False,
    has_addend: bool = False,
) -> Launch:
    """The addend may be `out` itself."""
    tile = tiles.UP
    mask, addend = torch.int8 if has_mask else None, dtype if has_addend else None
    io = _pointers(UpIO, dtype, dtype, mask, addend, dtype)
    sizes = _count(rows), _width(width), At(*map(_offset, at))
    grid = (triton.cdiv(rows, tile.rows) * triton.cdiv(width, tile.columns), 1)
    return _launch(kernels.up_kernel, grid, tile, io, *sizes, scale, _constants(dtype, rank, tile))


def up_backward(
    rows: int,
    out: int,
    rank: int,
    at: tuple[int, int],
    dtype: torch.dtype,
    for_low: bool,
    for_b: bool,
) -> Launch:
    split = tiles.up_backward(rows, out, rank)
    partials = [torch.float32 if is_wanted else None for is_wanted in (for_low, for_b)]
    io = _pointers(UpBackwardIO, dtype, dtype, *partials)
    sizes = _count(rows), _width(out), _offset(split.span), At(*map(_offset, at))
    arguments = (io, *sizes, _constants(dtype, rank, split.tile))
    return _launch(kernels.up_backward_kernel, split.grid, split.tile, *arguments)


def up_backward_partials(rows: int, out: int, rank: int) -> tuple[Partials, Partials]:
    """Those of `dlow` and of `db`."""
    split = tiles.up_backward(rows, out, rank)
    return Partials(split.tiles, rows * rank), Partials(split.parts, out * rank)


def down_backward(
    rows: int,
    width: int,
    rank: int,
    dtype: torch.dtype,
    for_x: bool,
    for_a: bool,
    scale: float = 1.0,
    has_mask: bool = False,
) -> Launch:
    split = tiles.down_backward(rows, width)
    tile = split.tile if for_x else split.tile._replace(registers=_AMPLE_REGISTERS)
    to_x = (dtype, torch.int8 if has_mask else None, dtype) if for_x else (None,) * 3
    to_a = (dtype, torch.float32) if for_a else (None,) * 2
    io = _pointers(DownBackwardIO, dtype, *to_x, *to_a)
    # An asynchronous copy of the mask needs rows that start at a multiple of four bytes.
    sizes = _count(rows), Integer(width, math.gcd(width, 64), "i32"), _offset(split.span)
    arguments = (io, *sizes, scale, _constants(dtype, rank, tile))
    return _launch(kernels.down_backward_kernel, split.grid, tile, *arguments)


def down_backward_partials(rows: int, width: int, rank: int) -> Partials:
    """Those of `da`."""
    return Partials(tiles.down_backward(rows, width).parts, width * rank)


def add_up(
    rank: int,
    low: Partials,
    factor: Partials,
    low_dtype: Dtype,
    factor_dtype: Dtype,
    scale: float = 1.0,
    low_at: int = 0,
) -> Launch:
    """A result without a dtype is left out."""
    tile = tiles.add_up(rank)
    partials = low_dtype and torch.float32, factor_dtype and torch.float32
    io = _pointers(SumIO, partials[0], low_dtype, partials[1], factor_dtype)
    wanted = [shape for shape, dtype in ((low, low_dtype), (factor, factor_dtype)) if dtype]
    programs = sum(triton.cdiv(shape.elements, tile.columns) for shape in wanted)
    sizes = (
        Partials(_count(low.parts), Integer(low.elements, math.gcd(rank, 8), "i32")),
        Partials(_count(factor.parts), _offset(factor.elements)),
    )
    arguments = (io, *sizes, _offset(low_at), scale, _constants(torch.float32, 0, tile))
    return _launch(kernels.sum_kernel, (programs, 1), tile, *arguments)
