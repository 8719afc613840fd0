"""Capturing CUDA graphs. No other file here needs a GPU."""

from __future__ import annotations

import functools
import threading
import warnings
from collections.abc import Callable
from typing import TypeVar

import torch

from normswap.reasons import Reason, Unsupported
from normswap.replay.garbage import no_collections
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


class Pool:
    """The memory of some graphs, which run one at a time and keep nothing in it between replays.

    Attributes:
        size: that of the largest call that it was made for.
        lock: held from loading a graph's inputs until its results are copied out.
    """

    lock = threading.RLock()

    def __init__(self, device: torch.device, size: int) -> None:
        self.device, self.size = device, size
        self.generator = torch.cuda.default_generators[device.index]
        self._handle = torch.cuda.graph_pool_handle()
        self._home = torch.cuda.current_stream(device)
        # A cuBLAS workspace that any graph of its stream may free must lie in this very pool.
        self._stream = (_lasting_stream if GRAPHS_KEEP_WORKSPACES else torch.cuda.Stream)(device)
        # PyTorch closes a pool with its last graph.
        self._latest: object = None
        self._is_usable = True

    @staticmethod
    def device_for(tensor: torch.Tensor) -> torch.device:
        """The device that a call with this input would be captured on."""
        if not tensor.is_cuda:
            raise Unsupported(Reason.NOT_CUDA(tensor.device))
        if torch.cuda.is_current_stream_capturing():
            raise Unsupported(Reason.ALREADY_CAPTURING)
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
        graph = torch.cuda.CUDAGraph()
        # Beginning a capture resets the generator's state on the GPU, which earlier replays read.
        self._stream.wait_stream(self._home)
        try:
            # A collection could destroy another graph, which CUDA may refuse during a capture.
            # `torch.cuda.graph` would wait for the GPU and empty the cache.
            with no_collections(), torch.cuda.stream(self._stream):
                graph.capture_begin(self._handle, capture_error_mode="relaxed")
                try:
                    result = function()
                finally:
                    self._end(graph)
        finally:
            self._home.wait_stream(self._stream)
        return graph.replay, result

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The CUDA Graph is empty")
            try:
                graph.capture_end()
                self._latest = graph
            except RuntimeError:
                self._is_usable = False
                _broken.append(graph)
                abandon_capture(self.device.index, self._handle)
                # Only a capture that ends well takes the generator out of its capturing state.
                empty = torch.cuda.CUDAGraph()
                empty.capture_begin(capture_error_mode="relaxed")
                empty.capture_end()
                raise
