"""Escape analysis for a residual sum: the block may only do arithmetic with it.

Once fused, the sum is an output of the norm. A gradient hook on it would miss the part of the
gradient that flows through the norm, and changing it in place would spoil the norm's backward.
So the sum must not be hooked, stored, returned, changed or handed to code that might do so.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence

from normswap.fuse.flow import Flow
from normswap.reasons import Outcome, Reason, Unsupported

_METADATA = {"shape", "dtype", "device", "ndim", "size", "dim"}
_MAY_RETURN_SELF = {"to", "float", "type_as", "contiguous"}


def how_sum_escapes(flow: Flow, held: set[str], norm: ast.Call) -> Outcome:
    """Follows the variables `held` from the statement of `norm` on."""
    try:
        _Follower(flow, norm).follow(flow.from_on(flow.statement_of(norm)), held)
    except Unsupported as error:
        return error.fallback
    return None


class _Follower:
    def __init__(self, flow: Flow, norm: ast.Call) -> None:
        self.norm, self.captured = norm, flow.captured
        # Where control can jump, a later assignment may not have replaced the sum.
        self.jumps = any(isinstance(node, (ast.Break, ast.Continue)) for node in flow.positions)

    def follow(self, statements: Sequence[ast.AST], held: set[str]) -> set[str]:
        """Returns the names that may hold the sum afterwards."""
        for statement in statements:
            if held & self.captured:
                raise Unsupported(Reason.SUM_CAPTURED)
            if held:
                held = self.step(statement, held)
        return held

    def step(self, statement: ast.AST, held: set[str]) -> set[str]:
        match statement:
            case ast.If(test, body, orelse):
                self.check(test, held)
                return self.follow(body, held) | self.follow(orelse, held)
            case ast.For(iter=head, body=body, orelse=orelse) | ast.While(head, body, orelse):
                while not (found := self.follow(body, held)) <= held:
                    held = held | found
                self.check(head, held)
                return held | self.follow(orelse, held)
            case ast.With(items, body):
                for item in items:
                    self.check(item, held)
                return held | self.follow(body, held)
            case ast.Assign(targets, value) if all(map(_is_names, targets)):
                names = {n.id for t in targets for n in ast.walk(t) if isinstance(n, ast.Name)}
                if self.is_sum(value, held):
                    if not all(isinstance(target, ast.Name) for target in targets):
                        raise Unsupported(Reason.SUM_ESCAPES)
                    return held | names
                self.check(value, held)
                return held if self.jumps else held - names
            case ast.AugAssign(ast.Name(name)) if name in held:
                raise Unsupported(Reason.SUM_CHANGED)
        self.check(statement, held)
        return set() if isinstance(statement, (ast.Return, ast.Raise)) else held

    def is_sum(self, node: ast.AST, held: set[str]) -> bool:
        """Whether an expression may be the sum itself. If so, its other parts are checked."""
        match node:
            case ast.Name(name, ast.Load()):
                return name in held
            case ast.IfExp(test) if self.is_sum(node.body, held) | self.is_sum(node.orelse, held):
                self.check(test, held)
                self.operands([node.body, node.orelse], held)
                return True
            case ast.Call(ast.Attribute(value, method)) if method in _MAY_RETURN_SELF:
                if self.is_sum(value, held):
                    self.operands([*node.args, *node.keywords], held)
                    return True
        return False

    def operands(self, nodes: Sequence[ast.AST], held: set[str]) -> None:
        for node in nodes:
            if not self.is_sum(node, held):
                self.check(node, held)

    def check(self, node: ast.AST, held: set[str]) -> None:
        """Raises unless every use of the sum inside `node` is harmless."""
        if self.is_sum(node, held):
            raise Unsupported(Reason.SUM_ESCAPES)
        if isinstance(node, ast.AugAssign) and getattr(node.target, "id", "") in held:
            raise Unsupported(Reason.SUM_CHANGED)
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "type_as":
            self.check(node.func, held)
            return self.operands(node.args, held)
        is_metadata = isinstance(node, ast.Attribute) and node.attr in _METADATA
        if is_metadata or node is self.norm or isinstance(node, (ast.BinOp, ast.Compare)):
            return self.operands(children, held)
        if isinstance(node, ast.AugAssign):
            self.check(node.target, held)
            return self.operands([node.value], held)
        for child in children:
            self.check(child, held)


def _is_names(target: ast.expr) -> bool:
    return isinstance(target, ast.Name) or (
        isinstance(target, ast.Tuple) and all(map(_is_names, target.elts))
    )
