"""transformers' hooks for `output_hidden_states` and the like, which stay on a model for good."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

_HOME = "transformers.utils.output_capturing"
State = tuple[tuple[str, int | frozenset[int]], ...]


def key_of(hook: Any) -> str | None:
    """The output that `hook` collects, if it is one of these hooks."""
    code = getattr(hook, "__code__", None)
    if code is None or hook.__module__ != _HOME or "key" not in code.co_freevars:
        return None
    return hook.__closure__[code.co_freevars.index("key")].cell_contents


def is_wanted(key: str) -> bool:
    """Whether the running forward collects this output. If not, its hooks do nothing."""
    return collector() is None or key in _contents()


def collector() -> Any:
    """The context variable that holds what the running forward collects."""
    return getattr(sys.modules.get(_HOME), "_active_collector", None)


def _contents() -> dict[str, Any]:
    return ((variable := collector()) and variable.get()) or {}


def collected() -> dict[str, list[Any]]:
    """The lists that the running forward collects its outputs in."""
    return {key: values for key, values in _contents().items() if type(values) is list}


def state() -> State:
    """All that the hooks can tell: each list's length, and which layers are selected."""
    items = _contents().items()
    return tuple([(key, len(v) if type(v) is list else frozenset(v)) for key, v in items])


@contextlib.contextmanager
def diverted(to: State) -> Iterator[dict[str, list[Any]]]:
    """The hooks collect in new lists. Afterwards, the result holds what they have added."""
    contents = {key: [None] * v if isinstance(v, int) else v for key, v in to}
    variable, added = collector(), dict[str, list[Any]]()
    token = variable and variable.set(contents)
    try:
        yield added
    finally:
        if variable:
            variable.reset(token)
    added |= {key: contents[key][v:] for key, v in to if isinstance(v, int)}  # type: ignore[index]
