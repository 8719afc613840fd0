"""Launching a compiled kernel through NVIDIA's driver, with its arguments packed in advance.

Triton's own launcher parses every argument on every call, and Triton 3.6 spends a quarter of a
second in a C compiler for each new signature.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import threading
import warnings
from collections.abc import Callable, Sequence
from ctypes import byref, c_void_p
from typing import Any, NamedTuple

from torch import Tensor

from normswap.layout import picker
from normswap.torch_internals import current_stream

Run = Callable[..., None]
Scalar = tuple[str, Any]
"""A `struct` format character, and a value."""

MAX_SHARED_MEMORY = 228 * 1024
"""A launch with more needs an attribute, which only Triton's own launcher passes."""

_WORD = 8
_CONFIG = struct.Struct("7I4x")
"""`CUlaunchConfig` up to its stream: the grid, the block and the shared memory."""
_STREAM = "Q16x"
"""The rest of it: the stream, and no attributes."""
_START = _CONFIG.size + struct.calcsize(_STREAM)
_INVALID_CONTEXT = 201


@functools.cache
def library() -> Any:
    """The library that PyTorch has already loaded, or `None` if it cannot launch this way."""
    try:
        loaded = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None
    return loaded if hasattr(loaded, "cuLaunchKernelEx") else None


class Function(NamedTuple):
    """A kernel that is loaded on a device, and what each of its programs needs."""

    handle: int
    device: int
    threads: int
    shared_memory: int


class _PackedLaunch(threading.local):
    """A launch in memory: its configuration, its arguments and a table of their addresses.

    The driver reads it without the GIL, so each thread has its own.
    """

    def __init__(self, handle: int, contents: bytes, pointers: int) -> None:
        table = len(contents)
        memory = ctypes.create_string_buffer(contents, 2 * table - _START)
        first = ctypes.addressof(memory)
        addresses = range(first + _START, first + table, _WORD)
        struct.pack_into(f"{len(addresses)}Q", memory, table, *addresses)
        self.write_and_arguments = (
            functools.partial(_writer(pointers), memory, _CONFIG.size),
            (byref(memory), c_void_p.from_param(handle), byref(memory, table), None),
        )


@functools.cache
def _writer(pointers: int) -> Callable[..., None]:
    return struct.Struct(f"{_STREAM}{pointers}Q").pack_into


def bind(
    function: Function,
    grid: tuple[int, int],
    slots: Sequence[int],
    scalars: Sequence[Scalar],
    make_fallback: Callable[[], Run],
    per_call: int = 0,
) -> Run:
    """Launches `function` on the addresses of the tensors in these `slots`, and on `scalars`.

    A call passes the first `per_call` scalars anew, after the tensors.

    A newer card or driver may want more than we pack. If it refuses a launch, the result of
    `make_fallback` takes that one and all later ones.
    """
    handle, device, threads, shared_memory = function
    config = _CONFIG.pack(*grid, 1, threads, 1, 1, shared_memory)
    words = [struct.pack(*scalar).ljust(_WORD, b"\0") for scalar in scalars]
    contents = b"".join([config.ljust(_START + _WORD * len(slots), b"\0"), *words])
    block = _PackedLaunch(handle, contents, len(slots) + per_call)
    launch, address, pick = library().cuLaunchKernelEx, Tensor.data_ptr, picker(*slots)
    fallback: Run | None = None

    def run(tensors: Sequence[Any], *numbers: int) -> None:
        nonlocal fallback
        if fallback:
            return fallback(tensors, *numbers)
        write, arguments = block.write_and_arguments
        write(current_stream(device), *map(address, pick(tensors)), *numbers)
        if (error := launch(*arguments)) and (error := _retry(error, device, arguments)):
            fallback = _fall_back(error, make_fallback, tensors, *numbers)

    return run


def _retry(error: int, device: int, arguments: tuple[Any, ...]) -> int:
    """The error that remains. A thread that has only been given cached memory has no context."""
    if error != _INVALID_CONTEXT:
        return error
    cuda, context = library(), c_void_p()
    return (
        cuda.cuDevicePrimaryCtxRetain(byref(context), device)
        or cuda.cuCtxSetCurrent(context)
        or cuda.cuLaunchKernelEx(*arguments)
    )


def _fall_back(error: int, make_fallback: Callable[[], Run], *given: Any) -> Run:
    """Repeats a refused launch, which has written nothing, and returns the launcher that did it."""
    text = ctypes.c_char_p()
    library().cuGetErrorString(error, byref(text))
    problem = f"CUDA error {error} in a launch: {(text.value or b'').decode()}."
    try:
        fallback = make_fallback()
        fallback(*given)
    except Exception as second:
        raise RuntimeError(f"{problem} Triton's own launcher failed too.") from second
    message = f"normswap uses Triton's slower launcher for a kernel, after {problem}"
    warnings.warn(message, RuntimeWarning, stacklevel=1)
    return fallback
