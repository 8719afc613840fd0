"""The launch of the kernel that copies several tensors. A new size compiles nothing."""

from __future__ import annotations

import collections
import functools
from typing import Any

import torch
import triton

from normswap.kernels import copy
from normswap.launch.compile import Integer, Launch, Pointer


@functools.cache
def _pointers(count: int) -> Any:
    names = [f"{role}_{i}" for role in ("target", "source") for i in range(count)]
    io: Any = collections.namedtuple("IO", names)  # type: ignore[misc]
    return io._make(Pointer(name, torch.int8) for name in names)


def copies(sizes: tuple[int, ...]) -> Launch:
    """Each tensor starts on a multiple of 16 bytes, and has one of these `sizes` in bytes."""
    programs = sum(triton.cdiv(size, copy.BYTES.value) for size in sizes)
    arguments = _pointers(len(sizes)), tuple(map(Integer, sizes)), len(sizes)
    return Launch(copy.copy_kernel, (programs, 1), arguments)
