"""How ATen's CUDA dropout uses Philox, so that our kernel can generate the same mask."""

from __future__ import annotations

import bisect
import contextlib
import functools
import struct
import threading
from collections.abc import Iterator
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
    """ATen loads 16 bytes at a time; older releases load four elements."""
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
    """The smallest random uint32 that drops an element: cuRAND's uniform value reaches `1 - p`."""
    return bisect.bisect_left(
        range(2**32), _fp32(1 - p), key=lambda word: _fp32(_fp32(word) * 2**-32 + 2**-33)
    )


class Origin:
    """The generator's seed and offset on the GPU, from which the draws in a CUDA graph count.

    ATen keeps such a tensor for its own kernels, but does not expose it.
    """

    def __init__(self, device: torch.device) -> None:
        self.tensor = torch.zeros(2, dtype=torch.int64, device=device)
        self.is_read = False
        self._seed, self._places = 0, self.tensor.unbind()

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """For a capture on this thread. `is_read` then says whether our kernel draws in it."""
        _capture.origin, self.is_read = self, False
        try:
            yield
        finally:
            _capture.origin = None

    def load(self, generator: torch.Generator) -> None:
        """Before each replay."""
        if (seed := generator.initial_seed()) != self._seed:
            self._places[0].fill_(seed - (seed >> 63 << 64))
            self._seed = seed
        self._places[1].fill_(generator.get_offset())


class _Capture(threading.local):
    origin: Origin | None = None


_capture = _Capture()


def is_in_foreign_capture() -> bool:
    """Nobody would load an `Origin` before that graph's replays."""
    return _capture.origin is None and torch.cuda.is_current_stream_capturing()


def advance_in_capture(generator: torch.Generator, step: int) -> int:
    """Returns the offset within the graph, which only the generator's whole state shows."""
    state = generator.get_state()
    last = state.view(torch.int64)[-1]
    offset = int(last)
    last += step
    generator.set_state(state)
    return offset


@functools.cache
def _zeros(device: torch.device) -> Tensor:
    """Copied from the host, so that any stream may read them at once."""
    return torch.zeros(2, dtype=torch.int64, device="cpu").to(device)


class Draws:
    """The RNG offsets that a dropout of `count` elements consumes."""

    def __init__(self, device: torch.device, count: int, p: float, grid: Grid) -> None:
        self.generator, self.zeros = torch.cuda.default_generators[device.index], _zeros(device)
        self.step, self.threshold = 4 * -(-count // (4 * grid.threads)), threshold_of(p)

    def reserve(self) -> tuple[Tensor, tuple[int, int, int, int]]:
        """Advances the generator as ATen would, and returns what our kernel draws from."""
        generator = self.generator
        with generator_lock:
            if origin := _capture.origin:
                origin.is_read, offset = True, advance_in_capture(generator, self.step)
                return origin.tensor, (0, 0, offset, self.threshold)
            seed, offset = generator.initial_seed(), generator.get_offset()
            generator.set_offset(offset + self.step)
        return self.zeros, (seed & 0xFFFFFFFF, seed >> 32, offset, self.threshold)
