"""Being told of the Python and the C functions that this thread calls.

A profile hook doubles the time of a capture, and triples that of an audit. From Python 3.12 on,
`sys.monitoring` lets each place in the code fall silent once it has nothing more to tell.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Hook = Callable[[FrameType, str, Any], bool]
"""A profile function, which returns whether it must hear from this place in the code again.

With "c_call" it may be given any callable.
"""

_TOOL = 4
"""Python keeps 0, 1, 2 and 5 for debuggers, coverage, profilers and optimisers."""
_monitoring: Any = getattr(sys, "monitoring", None)


class _Thread(threading.local):
    is_traced = is_paused = is_profiled = False


_thread = _Thread()


def is_active() -> bool:
    return _thread.is_traced


def is_available() -> bool:
    """Not inside other tracing, nor at a debugger's prompt, nor beside a profiler's own hook."""
    heard = set()

    def hook(frame: FrameType, *_: object) -> bool:
        heard.add(frame.f_code)
        return False

    with calls_to(hook):
        is_active()
    return is_active.__code__ in heard


@contextlib.contextmanager
def calls_to(hook: Hook) -> Iterator[None]:
    """The hook hears nothing unless tracing `is_available`."""
    listening: contextlib.AbstractContextManager[None]
    if not _thread.is_traced and _takes_tool():
        listening, _thread.is_profiled = _monitored(hook), False
    elif not _thread.is_traced and sys.getprofile() is None:
        listening, _thread.is_profiled = _profiled(hook), True
    else:
        yield
        return
    _thread.is_traced = True
    try:
        with listening:
            yield
    finally:
        _thread.is_traced = _thread.is_profiled = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    _thread.is_paused = True
    try:
        with _profiled(None) if _thread.is_profiled else contextlib.nullcontext():
            yield
    finally:
        _thread.is_paused = False


@contextlib.contextmanager
def _profiled(hook: Hook | None) -> Iterator[None]:
    before = sys.getprofile()
    sys.setprofile(hook)
    try:
        yield
    finally:
        sys.setprofile(before)


def _takes_tool() -> bool:
    """Another thread, or another library, may have it."""
    if _monitoring is None:
        return False
    try:
        _monitoring.use_tool_id(_TOOL, "normswap")
    except ValueError:
        return False
    return True


@contextlib.contextmanager
def _monitored(hook: Hook) -> Iterator[None]:
    """Frees the tool afterwards. Its events come from all threads."""
    thread, process, events = threading.get_ident(), os.getpid(), _monitoring.events

    def listener(event: str) -> Callable[..., object]:
        def listen(code: object, offset: int, function: object = None, *_: object) -> object:
            if threading.get_ident() != thread or _thread.is_paused:
                # A worker that was forked meanwhile has nobody to turn the events off.
                return None if os.getpid() == process else _monitoring.DISABLE
            return None if hook(sys._getframe(1), event, function) else _monitoring.DISABLE

        return listen

    names = {events.PY_START: "call", events.PY_RESUME: "call", events.CALL: "c_call"}
    try:
        for event, name in names.items():
            _monitoring.register_callback(_TOOL, event, listener(name))
        _monitoring.set_events(_TOOL, sum(names))
        _monitoring.restart_events()
        yield
    finally:
        _monitoring.set_events(_TOOL, 0)
        for event in names:
            _monitoring.register_callback(_TOOL, event, None)
        _monitoring.free_tool_id(_TOOL)
