"""How ATen's dropout draws on an NVIDIA card, so that our kernel can draw the same mask."""

from __future__ import annotations

import bisect
import functools
import struct
import threading
from typing import NamedTuple

import torch
from torch import Tensor

_BLOCK = 256
"""The threads in a block of ATen's kernel."""

generator_lock = threading.RLock()


class Grid(NamedTuple):
    """ATen's largest launch: its threads, and how many adjacent elements each takes at a time."""

    threads: int
    vector: int


def likely_grids(device: torch.device, dtype: torch.dtype) -> list[Grid]:
    """ATen loads 16 bytes at a time, and once loaded four elements."""
    card = torch.cuda.get_device_properties(device)
    threads = card.multi_processor_count * (card.max_threads_per_multi_processor // _BLOCK) * _BLOCK
    return [Grid(threads, vector) for vector in dict.fromkeys([16 // dtype.itemsize, 4])]


def _fp32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


@functools.lru_cache(maxsize=64)
def scale_of(p: float, dtype: torch.dtype) -> float:
    """What ATen multiplies a kept element by. It rounds `1 - p` first."""
    return 1 / (1 - p if dtype is torch.float64 else _fp32(1 - p))


@functools.lru_cache(maxsize=64)
def threshold_of(p: float) -> int:
    """The least random word that drops its element: cuRAND's uniform value reaches `1 - p`."""
    return bisect.bisect_left(
        range(2**32), _fp32(1 - p), key=lambda word: _fp32(_fp32(word) * 2**-32 + 2**-33)
    )


def reserve(x: Tensor, p: float, grid: Grid) -> tuple[int, int, int, int]:
    """Advances the generator as ATen would. Returns the numbers that our kernel draws from."""
    generator = torch.cuda.default_generators[x.get_device()]
    with generator_lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + 4 * -(-x.numel() // (4 * grid.threads)))
    return seed & 0xFFFFFFFF, seed >> 32, offset, threshold_of(p)
