"""Capturing CUDA graphs. No other file here needs a GPU."""

from __future__ import annotations

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar

import torch

from normswap.reasons import Reason, Unsupported
from normswap.replay.garbage import no_collections
from normswap.replay.reasons import ReplayReason
from normswap.runtime import philox
from normswap.torch_internals import GRAPHS_KEEP_WORKSPACES, abandon_capture

T = TypeVar("T")

_broken: list[object] = []
"""Graphs whose capture could not be ended. PyTorch's allocators may still point at them."""


@functools.cache
def _lasting_stream(device: torch.device) -> torch.cuda.Stream:
    """One whose cuBLAS workspaces exist already. Made in a capture, they would pin its pool."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream), torch.no_grad():
        square = torch.zeros(16, 16, device=device)
        torch.addmm(square[0], square, square @ square)
    return stream


class Timer:
    """Times runs of the same work on the GPU, without waiting for them."""

    def __init__(self) -> None:
        self._runs: list[tuple[torch.cuda.Event, torch.cuda.Event]] = []

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        yield
        end.record()
        self._runs.append((start, end))

    def least(self) -> float:
        """The seconds of the quickest run, once all have ended. A stall only ever adds time."""
        return min((start.elapsed_time(end) for start, end in self._runs), default=0) / 1e3


class Pool:
    """The memory of some graphs, which run one at a time and keep nothing in it between replays.

    Attributes:
        size: that of the largest call that it was made for.
        lock: held from loading a graph's inputs until its results are copied out.
    """

    lock, timer = threading.RLock(), Timer

    def __init__(self, device: torch.device, size: int) -> None:
        self.device, self.size = device, size
        self.generator = torch.cuda.default_generators[device.index]
        self._handle = torch.cuda.graph_pool_handle()
        self._home = torch.cuda.current_stream(device)
        # A cuBLAS workspace that any graph of its stream may free must lie in this very pool.
        self._stream = (_lasting_stream if GRAPHS_KEEP_WORKSPACES else torch.cuda.Stream)(device)
        # PyTorch closes a pool with its last graph.
        self._latest: object = None
        self._is_usable, self._spare = True, torch.empty(1, device=device)
        self._origin: philox.Origin | None = None
        if self._can_advance_generator():
            self._origin = philox.Origin(device)

    @staticmethod
    def device_for(tensor: torch.Tensor) -> torch.device:
        """The device that a call with this input would be captured on."""
        if not tensor.is_cuda:
            raise Unsupported(Reason.NOT_CUDA(tensor.device))
        if torch.cuda.is_current_stream_capturing():
            raise Unsupported(ReplayReason.ALREADY_CAPTURING)
        return torch.device("cuda", torch.cuda.current_device())

    @staticmethod
    def release_closed() -> None:
        """No other allocation can use a closed pool's memory until it goes back to the driver."""
        torch.cuda.empty_cache()

    def serves(self, device: torch.device, size: int) -> bool:
        """A larger call would fit none of the free blocks, and they would stay for nothing."""
        is_here = device == self.device and torch.cuda.current_stream(device) == self._home
        return self._is_usable and is_here and size <= self.size

    def capture(self, function: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """What repeats the kernels of `function`, and its result, which they will write."""
        graph, origin = torch.cuda.CUDAGraph(), self._origin
        serving = origin.serving() if origin else contextlib.nullcontext()
        # Beginning a capture resets the generator's state on the GPU, which earlier replays read.
        self._stream.wait_stream(self._home)
        try:
            # A collection could destroy another graph, which CUDA may refuse during a capture.
            # `torch.cuda.graph` would wait for the GPU and empty the cache.
            with no_collections(), torch.cuda.stream(self._stream), serving:
                graph.capture_begin(self._handle, capture_error_mode="relaxed")
                try:
                    result = function()
                except BaseException:
                    # Only here, because a change of the filters repeats warnings that were given.
                    with warnings.catch_warnings(), contextlib.suppress(RuntimeError):
                        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
                        self._end(graph)
                    raise
                self._end(graph)
        finally:
            self._home.wait_stream(self._stream)
        if not (origin and origin.is_read):
            return graph.replay, result

        def replay() -> None:
            origin.load(self.generator)
            graph.replay()

        return replay, result

    def _can_advance_generator(self) -> bool:
        """Whether this PyTorch lets our dropout take its turn among a graph's draws."""

        def draw() -> int:
            torch.rand(1, device=self.device)
            offset = philox.advance_in_capture(self.generator, 8)
            torch.rand(1, device=self.device)
            return offset

        before = self.generator.get_offset()
        try:
            replay, offset = self.capture(draw)
            replay()
            return (offset, self.generator.get_offset() - before) == (4, 16)
        except RuntimeError:
            return False
        finally:
            self.generator.set_offset(before)

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        try:
            graph.capture_end()
            self._latest = graph
        except RuntimeError:
            self._is_usable = False
            _broken.append(graph)
            abandon_capture(self.device.index, self._handle)
            # Only a capture that ends well takes the generator out of its capturing state.
            other = torch.cuda.CUDAGraph()
            other.capture_begin(capture_error_mode="relaxed")
            self._spare.zero_()
            other.capture_end()
            raise
