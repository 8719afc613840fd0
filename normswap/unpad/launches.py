"""The launch of the kernel that moves rows. A new shape compiles nothing."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
import triton

from normswap.launch.compile import Integer, Launch, Pointer
from normswap.unpad import kernels


class IO(NamedTuple):
    x: Any
    index: Any
    out: Any


def take_rows(rows: int, width: int, dtype: torch.dtype) -> Launch:
    """`width` is a multiple of 8."""
    io = IO(Pointer("x", dtype), Pointer("index", torch.int64, 8), Pointer("out", dtype))
    grid = rows, triton.cdiv(width, kernels.COLUMNS.value)
    return Launch(kernels.take_rows_kernel, grid, (io, Integer(width, 8, "i32")))
