"""The conditions under which a formula holds, compiled into one cheap function.

That function belongs to no package, so a block's snapshot watches all that it mentions.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

ROOT = "m"
"""What conditions call the object that they are checked on."""

_TEMPLATE = """
def check({root}):
    try:
        if {conditions}:
            return ({fetched})
    except Exception:
        pass
"""


class Guard:
    """Conditions in Python, such as `m.config.eps == 1e-6`.

    They name no object but functions, classes, Python modules and plain values, so a guard keeps
    no model alive.
    """

    def __init__(self) -> None:
        self._conditions: dict[str, None] = {}
        self._constants: dict[str, Any] = {}

    def __len__(self) -> int:
        return len(self._conditions)

    def name(self, constant: object) -> str:
        """What conditions can call this object."""
        if constant is None or type(constant) in (bool, int, str):
            return repr(constant)
        self._constants[name := f"k{id(constant)}"] = constant
        return name

    def in_globals(self, table: dict[str, Any], name: str | None = None) -> str:
        """What conditions can call a function's globals, or one of them.

        A block's snapshot watches all of a dictionary, but of a module only what is mentioned.
        """
        module = sys.modules.get(table.get("__name__", ""))
        if type(module) is ModuleType and vars(module) is table:
            return f"{self.name(module)}.{name or '__dict__'}"
        return self.name(table) + (f"[{name!r}]" if name else "")

    def require(self, condition: str) -> None:
        self._conditions[condition] = None

    def compile(
        self, fetch: Sequence[str | None] = (None,)
    ) -> Callable[[Any], tuple[Any, ...] | None]:
        """A function that returns these expressions' values, or `None` if a condition fails."""
        source = _TEMPLATE.format(
            root=ROOT,
            conditions=" and ".join([*self._conditions] or ["True"]),
            fetched="".join(f"{expression}, " for expression in fetch),
        )
        namespace = dict(self._constants)
        exec(compile(source, "<normswap guard>", "exec"), namespace)
        return namespace.pop("check")
