"""ATen's dropout mask on an NVIDIA card, drawn by our kernel from the same generator.

ATen would read and write the input in the adapter's dtype, usually fp32, and keep a byte for each
element. How it deals out its random numbers is no promise of PyTorch's, so the two are compared
before the first use.
"""

from __future__ import annotations

import bisect
import functools
import struct
import threading
from typing import NamedTuple

import torch
from torch import Tensor

from normswap.lora import kernels
from normswap.runtime import backend
from normswap.spec import Kernel

_BLOCK = 256
"""The threads in a block of ATen's kernel."""
_generator_lock = threading.RLock()


class Grid(NamedTuple):
    """ATen's largest launch: its threads, and how many adjacent elements each takes at a time."""

    threads: int
    vector: int


def _fp32(value: float) -> float:
    return struct.unpack("f", struct.pack("f", value))[0]


@functools.lru_cache(maxsize=64)
def scale_of(p: float) -> float:
    """What ATen multiplies a kept element by. It rounds `1 - p` first."""
    return 1 / _fp32(1 - p)


@functools.lru_cache(maxsize=64)
def threshold_of(p: float) -> int:
    """The least random word that drops its element: cuRAND's uniform value reaches `1 - p`."""
    return bisect.bisect_left(
        range(2**32), _fp32(1 - p), key=lambda word: _fp32(_fp32(word) * 2**-32 + 2**-33)
    )


def drop(
    x: Tensor, p: float, drawn_in: torch.dtype, dtype: torch.dtype, kernel: Kernel
) -> tuple[Tensor, Tensor] | None:
    """`dropout(x.to(drawn_in), p).to(dtype)` and its mask's bits, or `None` if ATen must draw."""
    # A graph's replay takes its offset from memory that only ATen knows.
    if not x.is_cuda or not kernels.can_read(x) or torch.cuda.is_current_stream_capturing():
        return None
    grid = _checked_grid(x.device, x.dtype, drawn_in, dtype, kernel)
    return grid and _draw(x, p, dtype, kernel, grid)


def _draw(
    x: Tensor, p: float, dtype: torch.dtype, kernel: Kernel, grid: Grid
) -> tuple[Tensor, Tensor] | None:
    count, device = x.numel(), x.device
    if not (run := kernels.bind("draw", kernel, device, count, x.dtype, dtype, scale_of(p), *grid)):
        return None
    generator = torch.cuda.default_generators[device.index]
    with _generator_lock:
        seed, offset = generator.initial_seed(), generator.get_offset()
        generator.set_offset(offset + 4 * -(-count // (4 * grid.threads)))
    out, bits = torch.empty_like(x, dtype=dtype), x.new_empty(count // 8, dtype=torch.int8)
    run((x, bits, out), seed & 0xFFFFFFFF, seed >> 32, offset, threshold_of(p))
    return out, bits


@functools.cache
def _checked_grid(
    device: torch.device,
    source: torch.dtype,
    drawn_in: torch.dtype,
    dtype: torch.dtype,
    kernel: Kernel,
) -> Grid | None:
    """The grid with which our kernel repeats ATen's for these dtypes, if there is one."""
    # ATen drops a half type in that type, and our kernel rounds only once.
    is_exact = drawn_in is torch.float32 or source is drawn_in is dtype
    if torch.version.hip or not is_exact:
        return None
    card = torch.cuda.get_device_properties(device)
    threads = card.multi_processor_count * (card.max_threads_per_multi_processor // _BLOCK) * _BLOCK
    for vector in dict.fromkeys([16 // drawn_in.itemsize, 4]):
        grid = Grid(threads, vector)
        # Less than one turn of the threads, and an odd and an even number of turns.
        counts = [8 * 77, 8 * (threads + 77), 8 * (2 * threads - 77)]
        inputs = (torch.linspace(-3, 3, count, device=device).to(source) for count in counts)
        if all(_repeats_aten(x, drawn_in, dtype, kernel, grid) for x in inputs):
            return grid
    backend.warn_once(
        f"normswap leaves LoRA's dropout in {drawn_in} to PyTorch, which is slower: "
        "its kernel does not draw the masks that this PyTorch does."
    )
    return None


def _repeats_aten(
    x: Tensor, drawn_in: torch.dtype, dtype: torch.dtype, kernel: Kernel, grid: Grid
) -> bool:
    """Whether both give the same result and advance the generator alike. It is put back."""
    generator, p = torch.cuda.default_generators[x.device.index], 0.3
    with _generator_lock:
        before = generator.get_offset()
        try:
            expected = torch.nn.functional.dropout(x.to(drawn_in), p).to(dtype)
            after = generator.get_offset()
            generator.set_offset(before)
            ours = _draw(x, p, dtype, kernel, grid)
            return bool(ours and generator.get_offset() == after and torch.equal(ours[0], expected))
        finally:
            generator.set_offset(before)
