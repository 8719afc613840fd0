"""The rules for what follows a norm or stands alone. Each looks at one expression."""

from __future__ import annotations

import ast
from collections.abc import Callable, Collection

from normswap.fuse.flow import changed_in_place, own_nodes
from normswap.fuse.marks import CASTS, Kind, Marks, Role, Trail, beneath, receiver_of
from normswap.fuse.pending import VIEWS


def inline_norm(marks: Marks, node: ast.expr, statement: ast.stmt) -> None:
    """`F.layer_norm(x, ...)`, or a helper around it."""
    if marks.role(node) is Role.INLINE_NORM:
        marks.site(node)


def rotary(marks: Marks, node: ast.expr, statement: ast.stmt) -> None:
    """`q, k = rotate(q, k, cos, sin)`."""
    if (
        isinstance(node, ast.Call)
        and marks.role(node) is Role.ROTATION
        and len(node.args) + len(node.keywords) > 2
    ):
        marks.site(node, Kind.ROTARY)
        for argument in node.args:
            for trail in _defer_norms(marks, argument, statement, VIEWS):
                marks.sites[trail.producer].is_rotated = True


def gated_activation(marks: Marks, node: ast.expr, statement: ast.stmt) -> None:
    """`activation(a) * b`."""
    if not _is(node, ast.Mult) or node in marks.operations:
        return
    assert isinstance(node, ast.BinOp)
    for factor, other in ((node.left, node.right), (node.right, node.left)):
        trails = marks.trails(factor, statement, (), lambda n: marks.role(n) is Role.ACTIVATION)
        if isinstance(other, ast.Constant) or not trails:
            continue
        for trail in trails:
            argument = trail.producer.args[0]  # type: ignore[attr-defined]
            # In `x * sigmoid(1.702 * x)`, the product is itself one activation.
            if (
                isinstance(other, ast.Name)
                and isinstance(argument, ast.BinOp)
                and _mentions(argument, other.id)
            ):
                return
            place = marks.site(trail.producer, Kind.GATED)
            place.kind = Kind.GATED
            if any(isinstance(a, (ast.For, ast.While)) for a in marks.flow.ancestors(statement)):
                place.refusal = "it is in a loop, whose shapes would each need a plan of their own"
            elif getattr(argument, "id", "") in changed_in_place(marks.function):
                place.refusal = "the block changes the activation's input in place"
            else:
                marks.operations[node] = ("multiply",)
                marks.defer(trail)
        return


def activation_after_norm(marks: Marks, node: ast.expr, statement: ast.stmt) -> None:
    """`activation(norm(x))`."""
    if marks.role(node) is Role.ACTIVATION and not (
        node in marks.sites and marks.sites[node].refusal
    ):
        if _defer_norms(marks, node.args[0], statement, CASTS):  # type: ignore[attr-defined]
            marks.site(node, Kind.ACTIVATED)


def modulation(marks: Marks, node: ast.expr, statement: ast.stmt) -> None:
    """`norm(x) * (1 + scale) + shift`, and the casts around it."""
    if not (isinstance(node, ast.BinOp) and _is(node, ast.Mult)) or node in marks.operations:
        return
    factor = node.right.value if isinstance(node.right, ast.Subscript) else node.right
    if not offset_and_scale(factor):
        return
    if not (trails := _defer_norms(marks, node.left, statement, CASTS, takes_groups=False)):
        return
    marks.site(node, Kind.MODULATION, marks.sites[trails[0].producer].name)
    parents = {
        child: parent for parent in own_nodes(statement) for child in ast.iter_child_nodes(parent)
    }
    last, outer = node, parents[node]
    if _is(outer, ast.Add) and outer.left is node and outer not in marks.operations:  # type: ignore[attr-defined]
        marks.lazy.add(node)
        marks.operations[last := outer] = ("shift", node)  # type: ignore[assignment,index]
    cast = parents.get(parents[last])
    if cast is not None and receiver_of(cast, CASTS) is last:
        marks.lazy.add(last)
        marks.operations[cast] = ("cast",)  # type: ignore[index]


def offset_and_scale(node: ast.expr) -> tuple[ast.expr, ast.expr] | None:
    """The terms of `1 + scale`."""
    if isinstance(node, ast.BinOp) and _is(node, ast.Add):
        for offset, scale in ((node.left, node.right), (node.right, node.left)):
            if isinstance(offset, ast.Constant) and type(offset.value) in (int, float):
                return offset, scale
    return None


RULES: list[Callable[[Marks, ast.expr, ast.stmt], None]] = [
    inline_norm,
    rotary,
    gated_activation,
    activation_after_norm,
    modulation,
]


def _defer_norms(
    marks: Marks,
    node: ast.expr,
    statement: ast.stmt,
    methods: Collection[str],
    takes_groups: bool = True,
) -> list[Trail]:
    roles = [Role.NORM, Role.INLINE_NORM, *[Role.GROUP_NORM] * takes_groups]
    trails = marks.trails(node, statement, methods, lambda call: marks.role(call) in roles)
    for trail in trails:
        marks.site(trail.producer).waits = True
        marks.defer(trail)
        *casts, source = beneath(trail.producer.args[0], CASTS)  # type: ignore[attr-defined]
        if methods is CASTS:
            marks.defer(Trail(source, trail.statement, casts, []))
    return trails


def _is(node: ast.AST, operator: type[ast.operator]) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operator)


def _mentions(node: ast.AST, name: str) -> bool:
    return any(getattr(inner, "id", "") == name for inner in ast.walk(node))
