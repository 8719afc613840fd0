"""Launching a compiled kernel through NVIDIA's driver, with its arguments packed in advance.

Triton's own launcher parses every argument on every call, and Triton 3.6 spends a quarter of a
second in a C compiler for each new signature.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from normswap.cache import picker
from normswap.torch_internals import current_stream

Scalar = tuple[str, Any]
"""A `struct` format character, and a value."""

_WORD = 8
_CONFIG = struct.Struct("7I4x")
"""`CUlaunchConfig` up to its stream: the grid, the block and the shared memory."""
_STREAM = "Q16x"
"""The rest of it: the stream, and no attributes."""
_INVALID_CONTEXT = 201


@functools.cache
def driver() -> Any:
    """The library that PyTorch has already loaded, or `None` if it cannot launch this way."""
    try:
        library = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return library if hasattr(library, "cuLaunchKernelEx") else None


class Function(NamedTuple):
    """A kernel that is loaded on a device, and what each of its programs needs."""

    handle: int
    device: int
    threads: int
    shared_memory: int


def bind(
    function: Function, grid: tuple[int, int], slots: Sequence[int], scalars: Sequence[Scalar]
) -> Callable[[Sequence[Any]], None]:
    """Launches `function` on the addresses of the tensors in these `slots`, and on `scalars`."""
    handle, device, threads, shared_memory = function
    offset, start = _CONFIG.size, _CONFIG.size + struct.calcsize(_STREAM)
    config = _CONFIG.pack(*grid, 1, threads, 1, 1, shared_memory).ljust(start, b"\0")
    words = [bytes(_WORD)] * len(slots) + [struct.pack(*s).ljust(_WORD, b"\0") for s in scalars]
    block = ctypes.create_string_buffer(b"".join([config, *words]))
    first = ctypes.addressof(block) + start
    table = (ctypes.c_void_p * len(words))(*range(first, first + _WORD * len(words), _WORD))
    arguments = (block, ctypes.c_void_p(handle), table, None)

    write = struct.Struct(f"{_STREAM}{len(slots)}Q").pack_into
    launch, address, pick = driver().cuLaunchKernelEx, Tensor.data_ptr, picker(slots)
    # Threads share the block, and the driver reads it without the GIL.
    lock = threading.Lock()

    def run(tensors: Sequence[Any]) -> None:
        with lock:
            write(block, offset, current_stream(device), *map(address, pick(tensors)))
            if error := launch(*arguments):
                _recover(error, device, arguments)

    return run


def _recover(error: int, device: int, arguments: tuple[Any, ...]) -> None:
    """A thread that has only been given cached memory has no context yet."""
    library = driver()
    if error == _INVALID_CONTEXT:
        context = ctypes.c_void_p()
        error = (
            library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)
            or library.cuCtxSetCurrent(context)
            or library.cuLaunchKernelEx(*arguments)
        )
    if error:
        message = ctypes.c_char_p()
        library.cuGetErrorString(error, ctypes.byref(message))
        raise RuntimeError(f"CUDA error {error} in a launch: {(message.value or b'').decode()}.")
