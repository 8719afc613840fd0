"""`norm(x) * (1 + scale) + shift`, with the operands in any order, and the casts around it.

The factor may be any sum. PyTorch computes it as before, and saves it for the backward as we do.
"""

from __future__ import annotations

import ast
import functools

from normswap.fuse.method import Fusion, Method, is_operator, receiver_of
from normswap.fuse.ops import CASTS, AddOp, MultiplyOp


def match(method: Method, node: ast.expr) -> None:
    if not (isinstance(node, ast.BinOp) and is_operator(node, ast.Mult)) or node in method.marks:
        return
    for normed, factor in ((node.left, node.right), (node.right, node.left)):
        is_sum = is_operator(factor.value if isinstance(factor, ast.Subscript) else factor, ast.Add)
        if is_sum and (paths := method.norm_paths(normed, CASTS)):
            place = method.place(FUSION, paths[0].steps[0])
            scale = functools.partial(method.mark, node, MultiplyOp("scale"), normed, factor)
            if method.complete(place, paths, first=method.mark_norm_of_cast, last=scale):
                _take_shift_and_cast(method, node)
            return


def _take_shift_and_cast(method: Method, node: ast.expr) -> None:
    outer = method.flow.parents[node]
    if isinstance(outer, ast.BinOp) and is_operator(outer, ast.Add) and _waits(method, node, outer):
        method.mark(outer, AddOp("shift"), node, outer.right if outer.left is node else outer.left)
        node = outer
    cast = method.flow.parents.get(method.flow.parents[node])
    if (
        isinstance(cast, ast.Call)
        and receiver_of(cast, CASTS) is node
        and _waits(method, node, cast)
    ):
        method.mark_method_call(cast)


def _waits(method: Method, node: ast.expr, outer: ast.expr) -> bool:
    (path,) = method.paths(node, (), lambda _: True)
    if outer in method.marks or path.refusal:
        return False
    method.join(path, method.marks[node], starts=False)
    return True


FUSION = Fusion("modulation", match)
