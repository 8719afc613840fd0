"""The function that a pickle of a patched model names.

Such a pickle holds the stock classes and plain settings. Loading it, like copying the model,
swaps each module again.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

RESTORERS: dict[str, Callable[..., Any]] = {"class": lambda base: base}
"""By the names that pickles hold. The file that pickles something adds how to restore it."""


def restore(kind: str, *arguments: Any) -> Any:
    return RESTORERS[kind](*arguments)


# Unpickling imports this module, and so all the restorers.
restore.__module__ = "normswap.swap.pickles"
