"""The launches of LoRA's kernels. Sizes are passed at run time, so a new one compiles nothing.

A launch takes its tensors in the order of its `IO`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

from normswap.kernels.jit import static
from normswap.launch.compile import TRITON_DTYPES, Integer, Launch, Pointer
from normswap.lora import kernels

Dtype = torch.dtype | None
"""`None` for a tensor that is absent from a launch."""


class CastIO(NamedTuple):
    a: Any
    b: Any
    factors: Any


class DownIO(NamedTuple):
    x: Any
    mask: Any
    out: Any
    a: Any = None
    low: Any = None
    origin: Any = None


class UpIO(NamedTuple):
    low: Any
    a: Any
    mask: Any
    addend: Any
    out: Any


class GradientsIO(NamedTuple):
    dy: Any
    low: Any
    dlow: Any
    dropped: Any
    da: Any
    db: Any


class At(NamedTuple):
    a: Integer
    low: Integer


@dataclass(frozen=True)
class LoraConstants:
    """A program takes `parts` blocks of `rows` by `columns`. The last two are ATen's RNG grid."""

    dtype: Any
    rank: Any
    padded_rank: Any
    rows: Any
    columns: Any
    parts: Any = None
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


def _constants(dtype: torch.dtype, rank: int, *rest: int) -> LoraConstants:
    values = (TRITON_DTYPES[dtype], rank, max(16, triton.next_power_of_2(rank)), *rest)
    return LoraConstants(*map(static, values))


def cast(
    width: int, out: int, rank: int, a: torch.dtype, b: torch.dtype, dtype: torch.dtype
) -> Launch:
    columns = 64
    io, constants = _pointers(CastIO, a, b, dtype), _constants(dtype, rank, 1, columns)
    grid = (triton.cdiv(max(width, out), columns), 1)
    return Launch(kernels.cast_kernel, grid, (io, _offset(width), _offset(out), constants))


def down(
    rows: int,
    width: int,
    rank: int,
    at: tuple[int, int],
    source: torch.dtype,
    dtype: torch.dtype,
    writes_mask: bool,
    writes_rows: bool,
    scale: float,
    threads: int = 0,
    vector: int = 0,
) -> Launch:
    """A `rank` of 0 has no product. A call passes the seed's halves, the offset and a threshold."""
    # A wider `a` or `x` takes more shared memory.
    height, columns = 16, 32 if rank > 32 or source.itemsize > 2 else 64
    parts = min(8, triton.next_power_of_2(triton.cdiv(width, columns)))
    adapter_dtype, origin = dtype if rank else None, torch.int64 if threads else None
    written = torch.int8 if writes_mask else None, dtype if writes_rows else None
    io = _pointers(DownIO, source, *written, adapter_dtype, adapter_dtype, origin)
    constants = _constants(dtype, rank, height, columns, parts, threads, vector)
    sizes = _count(rows), _width(width), At(*map(_offset, at))
    arguments = (io, *[Integer(0)] * 4, *sizes, scale, constants)
    grid = (triton.cdiv(rows, height), 1)
    # Without random numbers to generate, the kernel is memory-bound.
    options = (("num_stages", 2 if threads or rank > 16 else 4),)
    return Launch(kernels.down_kernel, grid, arguments, parts, options, per_call=4)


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
    height, columns = 64, 128
    mask, addend = torch.int8 if has_mask else None, dtype if has_addend else None
    io = _pointers(UpIO, dtype, dtype, mask, addend, dtype)
    sizes = _count(rows), _width(width), At(*map(_offset, at))
    grid = (triton.cdiv(rows, height) * triton.cdiv(width, columns), 1)
    constants = _constants(dtype, rank, height, columns)
    return Launch(kernels.up_kernel, grid, (io, *sizes, scale, constants))


def factor_gradients(
    rows: int,
    width: int,
    out: int,
    rank: int,
    low_at: int,
    dtype: torch.dtype,
    da: Dtype,
    db: Dtype,
    scale: float,
) -> Launch:
    """A program sums over all rows, so the order is fixed and no second launch is needed."""
    height, columns = 128, 32
    for_a, for_b = da and dtype, db and dtype
    io = _pointers(GradientsIO, for_b, for_b, for_a, for_a, da, db)
    programs = sum(
        triton.cdiv(size, columns) for size, wanted in ((width, da), (out, db)) if wanted
    )
    sizes = _count(rows), _width(width), _width(out), _offset(low_at)
    arguments = (io, *sizes, scale, _constants(dtype, rank, height, columns))
    options = (("num_stages", 6 if rank <= 32 else 4),)
    return Launch(kernels.factor_gradients_kernel, (programs, 1), arguments, 2, options)
