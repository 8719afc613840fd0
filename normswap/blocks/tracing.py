"""Being told of the Python and the C functions that this thread calls.

A profile hook doubles the time of a capture, and triples that of an audit. From Python 3.12 on,
`sys.monitoring` lets each place in the code fall silent once it has nothing more to tell.
"""

from __future__ import annotations

import contextlib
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
    is_traced = is_paused = False


_thread = _Thread()


def is_active() -> bool:
    return _thread.is_traced


def is_available() -> bool:
    return not _thread.is_traced and sys.getprofile() is None


@contextlib.contextmanager
def calls_to(hook: Hook) -> Iterator[None]:
    """It does nothing unless tracing `is_available`."""
    if not is_available():
        yield
        return
    _thread.is_traced = True
    try:
        with _monitored(hook) if _takes_tool() else _profiled(hook):
            yield
    finally:
        _thread.is_traced = False


@contextlib.contextmanager
def paused() -> Iterator[None]:
    _thread.is_paused = True
    try:
        with _profiled(None):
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
    thread, events = threading.get_ident(), _monitoring.events

    def listener(event: str) -> Callable[..., object]:
        def listen(code: object, offset: int, function: object = None, *_: object) -> object:
            if threading.get_ident() != thread or _thread.is_paused:
                return None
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
