"""Rewriting a block's syntax tree so that an add can compute the norm that follows it.

    h = a + b                    h = fusion.add(a, b, self.norm)
    residual = h           →     residual = h
    h = self.norm(h)             h = fusion.norm(self.norm, h)

No statement moves. `add` may compute the norm early; `norm` hands that over if it is called with
that very norm and sum, and otherwise calls the norm as before. So a wrong guess costs time only.
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from normswap.swap.escape import Escapes, check_sum_stays_private
from normswap.swap.source import child_name

FUSION = "_normswap_fusion"
"""The block's method that starts a call's `Fusion`, and the local variable that holds it."""

_REFLECTION = {"locals", "vars", "eval", "exec"}
_SIMPLE_TEST = (ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp)


@dataclass
class Outcome:
    """The norms that take over an add, and why others that follow one do not."""

    fused: set[str] = field(default_factory=set)
    refused: dict[str, str] = field(default_factory=dict)


def rewrite(function: ast.FunctionDef, norms: Collection[str]) -> Outcome:
    """Changes `function` in place. `norms` are the names of the children that can take an add."""
    return _Rewriter(function, norms).run()


class _Rewriter:
    def __init__(self, function: ast.FunctionDef, norms: Collection[str]) -> None:
        self.function, self.norms, self.outcome = function, norms, Outcome()
        self.adds: list[tuple[ast.BinOp, ast.expr]] = []
        self.calls: list[ast.Call] = []
        self.obstacle = _obstacle(function)

    def run(self) -> Outcome:
        self.search(self.function.body, [], [], self.obstacle)
        if self.adds:
            _Replace(dict(self.adds), self.calls).visit(self.function)
            owner = [*self.function.args.posonlyargs, *self.function.args.args][0].arg
            start = ast.parse(f"{FUSION} = {owner}.{FUSION}()").body[0]
            for node in ast.walk(start):
                ast.copy_location(node, self.function.body[0])
            self.function.body.insert(0, start)
            ast.fix_missing_locations(self.function)
        return self.outcome

    def search(
        self, body: list[ast.stmt], then: list[ast.stmt], later: list[ast.stmt], obstacle: str
    ) -> None:
        """Finds the sites in `body`. `then` runs straight after it, and `later` after that."""
        for position, statement in enumerate(body):
            rest = body[position + 1 :] + then
            match statement:
                case ast.If():
                    self.search(statement.body, rest, later, obstacle)
                    self.search(statement.orelse, rest, later, obstacle)
                case ast.With():
                    self.search(statement.body, [], rest + later, obstacle)
                case ast.For() | ast.While():
                    self.search(statement.body, [], [statement, *rest, *later], obstacle)
                case ast.Try():
                    self.search(statement.body, [], [], "the add is inside `try`")
                case _:
                    self.inline_sites(statement, obstacle)
                    self.named_site(statement, rest, later, obstacle)

    def inline_sites(self, statement: ast.stmt, obstacle: str) -> None:
        """`self.norm(a + b)`: the sum has no name, so nothing else can see it."""
        for node in _walk_own_scope(statement):
            if self.is_norm_call(node) and _is_add(node.args[0]):  # type: ignore[attr-defined]
                self.accept(node.args[0], node.func, [node], obstacle)  # type: ignore[attr-defined]

    def named_site(
        self, statement: ast.stmt, rest: list[ast.stmt], later: list[ast.stmt], obstacle: str
    ) -> None:
        """`h = a + b`, with a norm of `h` as the next thing that computes."""
        match statement:
            case ast.Assign([ast.Name(name)], ast.BinOp(op=ast.Add()) as add):
                calls: list[ast.Call] = []
                norm = self.next_norm(rest, {name}, {name}, calls)
                if calls:
                    try:
                        check_sum_stays_private(self.function, name, rest + later, calls)
                    except Escapes as reason:
                        obstacle = obstacle or str(reason)
                    self.accept(add, norm, calls, obstacle)
            case ast.AugAssign(ast.Name(name), ast.Add()):
                calls = []
                self.next_norm(rest, {name}, {name}, calls)
                self.refuse(calls, "the add is in place")

    def next_norm(
        self,
        statements: Sequence[ast.stmt],
        held: set[str],
        changed: set[str],
        calls: list[ast.Call],
    ) -> ast.expr:
        """An expression for the norm that will be called on the sum, which the names `held` hold."""
        for position, statement in enumerate(statements):
            match statement:
                case ast.Assign([ast.Name(target)], ast.Name(source)):
                    held = held | {target} if source in held else held - {target}
                    changed = changed | {target}
                    continue
                case ast.If(test, body, orelse) if _is_simple(test, changed):
                    rest = statements[position + 1 :]
                    arms = [
                        self.next_norm([*arm, *rest], held, changed, calls)
                        for arm in (body, orelse)
                    ]
                    return ast.IfExp(copy.deepcopy(test), *arms)
                case ast.Assign() | ast.AnnAssign() | ast.Return() | ast.Expr() if statement.value:
                    call = _first_call(statement.value)
                    if call and self.is_norm_call(call) and getattr(call.args[0], "id", "") in held:
                        calls.append(call)
                        return copy.deepcopy(call.func)
            break
        return ast.Constant(None)

    def is_norm_call(self, node: ast.AST) -> bool:
        return (
            isinstance(node, ast.Call)
            and child_name(node.func, self.function) in self.norms
            and len(node.args) == 1
            and not node.keywords
        )

    def accept(self, add: ast.BinOp, norm: ast.expr, calls: list[ast.Call], obstacle: str) -> None:
        if obstacle:
            return self.refuse(calls, obstacle)
        self.adds.append((add, copy.deepcopy(norm)))
        self.calls += calls
        self.outcome.fused.update(child_name(call.func, self.function) or "" for call in calls)

    def refuse(self, calls: list[ast.Call], reason: str) -> None:
        for call in calls:
            self.outcome.refused.setdefault(child_name(call.func, self.function) or "", reason)


class _Replace(ast.NodeTransformer):
    def __init__(self, adds: dict[ast.BinOp, ast.expr], calls: list[ast.Call]) -> None:
        self.adds, self.calls = adds, calls

    def visit(self, node: ast.AST) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node, ast.BinOp) and node in self.adds:
            method, arguments = "add", [node.left, node.right, self.adds[node]]
        elif isinstance(node, ast.Call) and node in self.calls:
            method, arguments = "norm", [node.func, *node.args]
        else:
            return node
        callee = ast.Attribute(ast.Name(FUSION, ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(callee, arguments, []), node)


def _obstacle(function: ast.FunctionDef) -> str:
    """Why nothing in this function may change."""
    for node in ast.walk(function):
        if isinstance(node, (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)):
            return "the forward uses yield, global or nonlocal"
        if isinstance(node, ast.Name) and node.id in _REFLECTION:
            return f"the forward uses `{node.id}`"
    return ""


def _is_add(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add)


def _is_simple(test: ast.expr, changed: set[str]) -> bool:
    """Whether `test` has no side effect and the same value before the add as after it."""
    parts = [node for node in ast.walk(test) if isinstance(node, ast.expr)]
    return all(isinstance(p, _SIMPLE_TEST) and getattr(p, "id", "") not in changed for p in parts)


def _first_call(expression: ast.expr) -> ast.Call | None:
    """The call that certainly finishes first, if there is one."""
    if isinstance(expression, (ast.IfExp, ast.BoolOp, ast.NamedExpr)) or _opens_scope(expression):
        return None
    for child in ast.iter_child_nodes(expression):
        if any(isinstance(node, (ast.Call, ast.NamedExpr)) for node in ast.walk(child)):
            return _first_call(child.value if isinstance(child, ast.keyword) else child)  # type: ignore[arg-type]
    return expression if isinstance(expression, ast.Call) else None


def _opens_scope(node: ast.AST) -> bool:
    return isinstance(node, (ast.Lambda, ast.FunctionDef, ast.ClassDef)) or hasattr(
        node, "generators"
    )


def _walk_own_scope(node: ast.AST) -> list[ast.AST]:
    if _opens_scope(node):
        return []
    return [node, *[n for child in ast.iter_child_nodes(node) for n in _walk_own_scope(child)]]
