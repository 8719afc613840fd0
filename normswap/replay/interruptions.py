"""Keeping signal handlers and other threads apart from what a block does."""

from __future__ import annotations

import contextlib
import functools
import signal
import sys
import threading
import traceback
from collections.abc import Iterator
from types import FunctionType, ModuleType
from typing import Any

from normswap.blocks.snapshot import package_of

_SIGNALS = tuple(signal.valid_signals())


def _handlers() -> dict[int, Any]:
    """Those in Python, but for the one that raises `KeyboardInterrupt`."""
    found = {number: signal.getsignal(number) for number in _SIGNALS}
    return {n: h for n, h in found.items() if callable(h) and h is not signal.default_int_handler}


@contextlib.contextmanager
def deferred_signals() -> Iterator[None]:
    """The handlers run afterwards, so that nothing of theirs is undone or taken for a failure."""
    handlers = _handlers() if threading.current_thread() is threading.main_thread() else {}
    arrived: dict[int, Any] = {}
    for number in handlers:
        signal.signal(number, arrived.__setitem__)
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in arrived.items():
            handlers[number](number, frame)


def comes_from_signal(error: BaseException) -> bool:
    codes = set(map(_code_of, _handlers().values()))
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def _code_of(handler: Any) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else type(handler).__call__
    return getattr(function, "__code__", None)


def thread_using_torch() -> str | None:
    """The name of another thread whose code has imported torch, and which waits for no thread.

    During a capture, CUDA would fail its `synchronize`, and PyTorch its random draws. PyTorch's
    own threads, such as the one that pins memory, do neither.
    """
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    tops = sys._current_frames()
    # A frame that refers to itself would keep its callers' tensors until the next collection.
    del tops[threading.get_ident()]
    for ident, top in tops.items():
        frames = [frame for frame, _ in traceback.walk_stack(top)]
        is_joining = any(frame.f_code is threading.Thread.join.__code__ for frame in frames)
        if not is_joining and any(_imports_torch(frame.f_globals) for frame in frames):
            return names.get(ident, str(ident))
    return None


def _imports_torch(namespace: dict[str, Any]) -> bool:
    values = list(namespace.values())
    homes = [value.__name__ for value in values if type(value) is ModuleType]
    homes += [value.__module__ for value in values if type(value) is FunctionType]
    return "torch" in map(package_of, homes) and package_of(namespace.get("__name__")) != "torch"
