"""Capturing CUDA graphs. No other file here needs a GPU."""

from __future__ import annotations

import contextlib
import ctypes
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch import Tensor

from normswap.launch import driver
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.recognize.quiet import no_warnings
from normswap.replay import tensors
from normswap.replay.reasons import ReplayReason
from normswap.runtime import philox
from normswap.torch_internals import abandon_capture, allocating_in, current_stream, unowned_view

T = TypeVar("T")

_NON_BLOCKING = 1
_ATTEMPTS = 100
"""The thread that has spoilt one capture may spoil the next."""
_broken: list[object] = []
"""Graphs whose capture could not be ended. PyTorch's allocators may still point at them."""


class _CaptureStream:
    """A stream of our own, since any thread may be handed one from PyTorch's pool."""

    def __init__(self, device: torch.device) -> None:
        self.square = torch.zeros(16, 16, device=device)
        handle = ctypes.c_void_p()
        if error := driver.library().cuStreamCreate(ctypes.byref(handle), _NON_BLOCKING):
            raise RuntimeError(f"CUDA error {error} in creating a stream")
        self.stream = torch.cuda.ExternalStream(handle.value, device)
        self._workspaces = torch.cuda.graph_pool_handle()

    def allocate_workspaces(self) -> None:
        """Lightning and Inductor free cuBLAS's workspaces, at which graphs go on pointing.

        So ours lie in a pool that holds nothing else, and is never given back to the driver.
        """
        square = self.square
        with (
            allocating_in(square.get_device(), self._workspaces),
            torch.autocast("cuda", None, False),
        ):
            torch.addmm(square[0], square, square @ square)


_capture_stream = functools.cache(_CaptureStream)


class Pool:
    """The memory of some graphs. They run one at a time, and reuse what the others have freed."""

    def __init__(self, device: torch.device) -> None:
        if torch.cuda.get_allocator_backend() != "native" or not driver.library():
            raise Unsupported(ReplayReason.ALLOCATOR)
        # A capture cannot reclaim cached memory.
        torch.cuda.empty_cache()
        self.device, self.generator = device, torch.cuda.default_generators[device.index]
        self._is_usable, self._handles = True, [torch.cuda.graph_pool_handle() for _ in range(2)]
        self._side, self._state = _capture_stream(device), self.generator.graphsafe_get_state()
        # PyTorch closes a pool with its last graph.
        self._latest: dict[object, object] = {}
        self._origin: philox.Origin | None = None
        if self._can_advance_generator():
            self._origin = philox.Origin(device)

    def serves(self, device: torch.device) -> bool:
        """Graphs draw from the generator's state of their capture, which may since be replaced."""
        now, then = self.generator, self._state
        is_same = (now.initial_seed(), now.get_offset()) == (then.initial_seed(), then.get_offset())
        return self._is_usable and device == self.device and is_same

    def retire(self) -> None:
        """No graph runs again but a backward that was captured apart."""
        self._is_usable = False

    def reserved(self) -> int:
        # Given a pool's id, torch 2.11 drops references to its numbers, and later crashes.
        segments, own = torch.cuda.memory_snapshot(), tuple(self._handles[0])
        return sum(each["total_size"] for each in segments if each["segment_pool_id"] == own)

    def reserve(self, size: int) -> None:
        """Adds one free block, which the allocator splits for tensors of any size."""
        self.capture(lambda: torch.empty(size, dtype=torch.uint8, device=self.device)[:1].zero_())

    @staticmethod
    def why_not_on(device: torch.device) -> Outcome:
        if device.type != "cuda" or device.index != torch.cuda.current_device():
            return Reason.NOT_CUDA(device)
        # All graphs share cuBLAS's workspaces and the generator's state, so they must not overlap.
        if current_stream(device.index):
            is_capturing = torch.cuda.is_current_stream_capturing()
            return ReplayReason.ALREADY_CAPTURING if is_capturing else ReplayReason.OTHER_STREAM
        return None

    @staticmethod
    def release_closed() -> None:
        """No other allocation can use a closed pool's memory until it goes back to the driver."""
        torch.cuda.empty_cache()

    @staticmethod
    def slots(likes: Sequence[Tensor], strides: Sequence[tensors.Strides]) -> list[Tensor]:
        """In a capture, room for inputs, which are copied there before each replay."""
        return tensors.with_strides(likes, strides)

    @staticmethod
    def borrow(tensor: Tensor) -> Tensor:
        """A view that lets later captures reuse the memory. The graph keeps it mapped."""
        return unowned_view(tensor)

    @staticmethod
    @contextlib.contextmanager
    def forbidding_waits() -> Iterator[None]:
        """An operator may wait for the GPU inside, as the grouped matmul does on most cards."""
        before = torch.cuda.get_sync_debug_mode()
        with no_warnings():
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        except RuntimeError as error:
            if "synchronizing CUDA operation" not in str(error):
                raise
            raise Unsupported(ReplayReason.WAITS("one of its operators")) from None
        finally:
            torch.cuda.set_sync_debug_mode(before)

    @staticmethod
    def seconds(replay: Callable[[], object]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3

    def capture(
        self, function: Callable[[], T], is_apart: bool = False
    ) -> tuple[Callable[[], None], T]:
        """What repeats the kernels of `function`, and its result, which they will write.

        Graphs that are captured apart write to none of the memory that the others allocate.
        """
        handle = self._handles[is_apart]
        graph, origin, stream = torch.cuda.CUDAGraph(), self._origin, self._side.stream
        serving = origin.serving() if origin else contextlib.nullcontext()
        home = torch.cuda.current_stream()
        # Beginning a capture resets the generator's state on the GPU, which earlier replays read.
        stream.wait_stream(home)
        try:
            # `torch.cuda.graph` would wait for the GPU and empty the cache.
            with torch.cuda.stream(stream), serving:
                self._side.allocate_workspaces()
                try:
                    graph.capture_begin(handle, capture_error_mode="relaxed")
                    result = function()
                except BaseException:
                    with no_warnings(), contextlib.suppress(RuntimeError):
                        self._end(graph, handle)
                    raise
                with no_warnings():
                    self._end(graph, handle)
        finally:
            home.wait_stream(stream)
        if not (origin and origin.is_read):
            return graph.replay, result
        generator = self.generator

        def replay() -> None:
            origin.load(generator)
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

    def _end(self, graph: torch.cuda.CUDAGraph, handle: object) -> None:
        try:
            _end_capture(graph, handle)
            self._latest[handle] = graph
        except RuntimeError:
            self._is_usable = False
            # Only a capture that ends well takes the generator out of its capturing state.
            any(self._captures_nothing() for _ in range(_ATTEMPTS))
            raise

    def _captures_nothing(self) -> bool:
        graph, handle = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        with contextlib.suppress(RuntimeError):
            graph.capture_begin(handle, capture_error_mode="relaxed")
            self._side.square.zero_()
        with contextlib.suppress(RuntimeError):
            _end_capture(graph, handle)
            return True
        return False


def _end_capture(graph: torch.cuda.CUDAGraph, pool: object) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        _broken.append(graph)
        abandon_capture(torch.cuda.current_device(), pool)
        raise
