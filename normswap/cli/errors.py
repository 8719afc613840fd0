"""Failures that the user can fix, which a command shows as one line."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType


class UsageError(Exception):
    """Something that the user can fix, shown as one short message."""


def explain(what: str, error: Exception) -> UsageError:
    if "trust_remote_code" in str(error):
        return UsageError(f"{what}: it needs its own code. Pass --trust-remote-code to run that.")
    return UsageError(f"{what}: {first_lines(error)}")


@contextlib.contextmanager
def explaining(what: str) -> Iterator[None]:
    """Turns any exception into a `UsageError` that starts with `what`."""
    try:
        yield
    except Exception as error:
        raise explain(what, error) from None


def first_lines(error: Exception) -> str:
    lines = [line.strip() for line in str(error).splitlines() if line.strip()]
    return " ".join(lines[:2])[:300] or type(error).__name__


def require(name: str, purpose: str) -> ModuleType:
    """An optional package."""
    try:
        return importlib.import_module(name)
    except ImportError as error:
        package = name.partition(".")[0].replace("_", "-")
        message = f"{purpose} needs {package} (pip install {package}): {first_lines(error)}"
        raise UsageError(message) from None
