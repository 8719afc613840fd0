"""Keeping the warnings of a run on stand-ins from the user."""

from __future__ import annotations

import contextlib
import threading
import warnings
from collections.abc import Iterator
from typing import Any


class _ThisThread:
    """Takes the place of a filter's pattern for the message."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()

    def match(self, message: str) -> bool:
        return threading.get_ident() == self.thread


@contextlib.contextmanager
def no_warnings() -> Iterator[None]:
    """`catch_warnings` would silence other threads, and repeat warnings that were shown once."""
    filters: Any = warnings.filters
    filters.insert(0, entry := ("ignore", _ThisThread(), Warning, None, 0))
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(entry)
