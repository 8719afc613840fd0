"""Picking a library's object out of a hook's arguments, without importing the library.

Fabric calls any method of a callback with whatever the user's loop passes, so a hook's name does
not say who is calling it. The types of its arguments do.
"""

from __future__ import annotations

import sys
from collections.abc import Iterable
from typing import Any


def first_instance(values: Iterable[object], class_name: str, *homes: str) -> Any:
    """The first instance of the class of this name in one of the modules `homes`, or `None`."""
    found = [getattr(sys.modules.get(home), class_name, None) for home in homes]
    classes = tuple(cls for cls in found if isinstance(cls, type))
    return next((value for value in values if isinstance(value, classes)), None)


def ignore(*args: object, **kwargs: object) -> None:
    """A hook that we have no use for."""
