"""Finding, in a block's source, the norms whose input it changes in place."""

from __future__ import annotations

import ast

from normswap.fuse.flow import changed_in_place
from normswap.fuse.source import Unreadable, child_name, read_definition
from normswap.runtime.inplace import InputGuard

__all__ = ["InputGuard", "children_with_changed_input"]
"""Version 1 of the pickles looks for the first one here."""


def children_with_changed_input(forward: object) -> set[str]:
    """The children whose argument, under any of its names, `forward` may change in place."""
    try:
        function = read_definition(forward).node
    except Unreadable:
        return set()
    changed = changed_in_place(function)
    calls = [node for node in ast.walk(function) if isinstance(node, ast.Call) and node.args]
    return {
        child_name(c.func, function) or "" for c in calls if getattr(c.args[0], "id", "") in changed
    }
