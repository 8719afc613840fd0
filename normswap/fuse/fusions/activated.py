"""`activation(norm(x))`."""

from __future__ import annotations

import ast

from normswap.fuse.method import Fusion, Method, Role
from normswap.fuse.ops import CASTS, why_no_activation


def match(method: Method, node: ast.expr) -> None:
    if isinstance(node, ast.Call) and method.is_activation(node):
        if paths := method.norm_paths(node.args[0], CASTS, Role.GROUP_NORM):
            method.complete(
                method.place(FUSION, node),
                paths,
                first=method.mark_norm_of_cast,
                last=lambda: method.mark_activation(node),
            )


FUSION = Fusion("activation after a norm", match, foresee=why_no_activation)
