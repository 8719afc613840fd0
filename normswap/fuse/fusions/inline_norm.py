"""`F.layer_norm(x, ...)`, or a helper around it: a norm without a module of its own."""

from __future__ import annotations

import ast

from normswap.fuse.method import Fusion, Method, Role


def match(method: Method, node: ast.expr) -> None:
    if method.role(node) is Role.INLINE_NORM:
        method.mark_norm(node).places[method.place(FUSION, node)] = None


FUSION = Fusion("inline norm", match, calls=Role.INLINE_NORM)
