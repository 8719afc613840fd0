"""Rewriting a method's syntax tree, so that its sites can run as one kernel each.

No statement moves. A site's expression becomes a call that may return a `Pending`, and every read
that no rule has picked forces it.
"""

from __future__ import annotations

import ast
from collections.abc import Mapping
from typing import Any, NamedTuple

from normswap.fuse.adds import mark_adds
from normswap.fuse.marks import Kind, Marks, Place, Role
from normswap.fuse.rules import RULES, offset_and_scale

STATE = "_normswap_sites"
"""The module's attribute that holds its `Sites`, and the local variable for it."""

_REFLECTION = {"locals", "vars", "eval", "exec"}


class Outcome(NamedTuple):
    """A method's sites, and why those norms that follow an add but do not take it over do not."""

    places: list[Place]
    refused_adds: dict[str, str]


def rewrite(function: ast.FunctionDef, roles: Mapping[str, Role], first_index: int = 0) -> Outcome:
    """Changes `function` in place, if a site is taken. They are numbered from `first_index` on."""
    marks, obstacle = Marks(function, roles), _obstacle(function)
    mark_adds(marks, obstacle)
    expressions = marks.expressions()
    for rule in RULES:
        for node, statement in expressions:
            rule(marks, node, statement)
    places = list(marks.sites.values())
    for place in places:
        place.refusal = obstacle or place.refusal
    if not all(place.refusal for place in places):
        owner = [*function.args.posonlyargs, *function.args.args][0].arg
        start = _statement(f"{STATE} = {owner}.{STATE}", function.body[0])
        _Replace(marks, first_index).generic_visit(function)
        function.body.insert(0, start)
        ast.fix_missing_locations(function)
    return Outcome(places, marks.refused_adds)


class _Replace(ast.NodeTransformer):
    def __init__(self, marks: Marks, first_index: int) -> None:
        self.marks = marks
        self.indices = {
            node: i
            for i, node in enumerate(marks.sites, first_index)
            if not marks.sites[node].refusal
        }

    def visit(self, node: ast.AST) -> Any:
        marks = self.marks
        if isinstance(node, ast.arguments) or node in marks.function.decorator_list:
            return node
        if marks.operations.get(node, ("",))[0] == "cast" and node.func.attr == "type_as":  # type: ignore[call-overload,attr-defined]
            marks.lazy.update(a for a in node.args if isinstance(a, ast.Name))  # type: ignore[attr-defined]
        self.generic_visit(node)

        if isinstance(node, ast.AugAssign) and getattr(node.target, "id", "") in marks.holders:
            name = ast.unparse(node.target)
            return [_statement(f"{name} = {STATE}.force({name})", node), node]
        if node in marks.settled:
            settle = "try: {0}.settle({1})\nexcept NameError: pass"
            return [
                node,
                *[
                    _statement(settle.format(STATE, name), node)
                    for name in sorted(marks.settled[node])
                ],
            ]
        if (
            isinstance(node, ast.Name)
            and isinstance(node.ctx, ast.Load)
            and node.id in marks.holders
        ):
            return node if node in marks.lazy else _call(node, "force", node)
        if not isinstance(node, ast.expr) or (call := self.replacement(node)) is None:
            return node
        if node in marks.lazy:
            return _call(node, "wait", call) if node in self.indices else call
        return _call(node, "force", call)

    def replacement(self, node: Any) -> ast.expr | None:
        if (index := self.indices.get(node)) is not None:
            if self.marks.sites[node].kind is not Kind.MODULATION:
                return _call(
                    node, f"at[{index}].call", node.func, *node.args, keywords=node.keywords
                )
            offset, scale = offset_and_scale(node.right) or (ast.Constant(None), node.right)
            return _call(node, f"at[{index}].scale", node.left, offset, scale)
        match self.marks.operations.get(node):
            case ("cast",):
                method = ast.Constant(node.func.attr)
                return _call(
                    node, "cast", node.func.value, method, *node.args, keywords=node.keywords
                )
            case ("shift", scaled):
                return _call(node, f"at[{self.indices[scaled]}].shift", node.left, node.right)
            case (operation, *others):
                return _call(node, operation, node.left, node.right, *others)
        return None


def _call(place: ast.AST, method: str, *arguments: ast.expr, keywords: Any = ()) -> ast.expr:
    callee = _statement(f"{STATE}.{method}", place).value
    return ast.copy_location(ast.Call(callee, list(arguments), list(keywords)), place)


def _statement(source: str, place: ast.AST) -> Any:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, place)
    return statement


def _obstacle(function: ast.FunctionDef) -> str:
    """Why nothing in this function may change."""
    for node in ast.walk(function):
        if isinstance(node, (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)):
            return "the forward uses yield, global or nonlocal"
        if isinstance(node, ast.Name) and node.id in _REFLECTION:
            return f"the forward uses `{node.id}`"
    return ""
