"""transformers' hooks for `output_hidden_states` and the like, which stay on a model for good."""

from __future__ import annotations

import sys
from typing import Any

_HOME = "transformers.utils.output_capturing"


def key_of(hook: Any) -> str | None:
    """The output that `hook` collects, if it is one of these hooks."""
    code = getattr(hook, "__code__", None)
    if code is None or hook.__module__ != _HOME or "key" not in code.co_freevars:
        return None
    return hook.__closure__[code.co_freevars.index("key")].cell_contents


def is_wanted(key: str) -> bool:
    """Whether the running forward collects this output. If not, its hooks do nothing."""
    collector = getattr(sys.modules[_HOME], "_active_collector", None)
    return collector is None or key in (collector.get() or ())


def collected() -> dict[str, list[Any]]:
    """The lists that the running forward collects its outputs in."""
    collector = getattr(sys.modules.get(_HOME), "_active_collector", None)
    found = (collector and collector.get()) or {}
    return {key: values for key, values in found.items() if type(values) is list}
