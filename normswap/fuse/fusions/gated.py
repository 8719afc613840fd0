"""`activation(a) * b`, in either order."""

from __future__ import annotations

import ast
import functools

from normswap.fuse.flow import mentions
from normswap.fuse.method import Fusion, Method, Role, is_operator
from normswap.fuse.ops import Multiply, why_no_activation
from normswap.reasons import Reason

_GATE = Multiply("gate", broadcasts=False)


def match(method: Method, node: ast.expr) -> None:
    if not (isinstance(node, ast.BinOp) and is_operator(node, ast.Mult)) or node in method.marks:
        return
    for factor, other in ((node.left, node.right), (node.right, node.left)):
        paths = method.paths(factor, (), method.is_activation)
        if not paths or isinstance(other, ast.Constant):
            continue
        call = paths[0].steps[0]
        # In `x * sigmoid(1.702 * x)`, the product is itself one activation.
        argument = call.args[0] if isinstance(call, ast.Call) else call
        if isinstance(argument, ast.BinOp) and mentions(argument, [getattr(other, "id", "")]):
            return
        place = method.place(FUSION, call)
        if method.flow.is_inside(node, ast.For, ast.While):
            place.refusal = Reason.IN_LOOP
        else:
            method.complete(
                place,
                method.unshared(paths),
                first=method.mark_activation,
                last=functools.partial(method.mark, node, _GATE, factor, other),
            )
        return


FUSION = Fusion("gated activation", match, foresee=why_no_activation, calls=Role.ACTIVATION)
