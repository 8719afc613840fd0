"""An activation that is spelled out in several operators, as GPT-2's GELU is."""

from __future__ import annotations

import ast

from normswap.fuse.method import Fusion, Method, Role


def match(method: Method, node: ast.expr) -> None:
    if method.role(node) is Role.LONG_ACTIVATION and node not in method.marks:
        method.mark_activation(node).places[method.place(FUSION, node)] = None


FUSION = Fusion("activation", match)
