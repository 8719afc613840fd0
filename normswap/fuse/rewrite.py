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
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import NamedTuple

from normswap.fuse.escape import how_sum_escapes
from normswap.fuse.source import child_name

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
        self.adds: dict[ast.expr, ast.expr] = {}
        self.calls: list[ast.Call] = []

    def run(self) -> Outcome:
        self.search(self.function.body, [], _Context([], _obstacle(self.function)))
        if self.adds:
            _Replace(self.adds, self.calls).visit(self.function)
            owner = [*self.function.args.posonlyargs, *self.function.args.args][0].arg
            start = ast.parse(f"{FUSION} = {owner}.{FUSION}()").body[0]
            for node in ast.walk(start):
                ast.copy_location(node, self.function.body[0])
            self.function.body.insert(0, start)
            ast.fix_missing_locations(self.function)
        return self.outcome

    def search(self, body: list[ast.stmt], then: list[ast.stmt], context: _Context) -> None:
        """Finds the sites in `body`. `then` runs straight after it."""
        for position, statement in enumerate(body):
            rest = body[position + 1 :] + then
            match statement:
                case ast.If():
                    self.search(statement.body, rest, context)
                    self.search(statement.orelse, rest, context)
                case ast.With():
                    self.search(statement.body, [], context.before(rest))
                case ast.For() | ast.While():
                    self.search(statement.body, [], context.before([statement, *rest]))
                case ast.Try():
                    self.search(statement.body, [], _Context([], "the add is inside `try`"))
                case ast.Assign([ast.Name(name)], ast.BinOp(op=ast.Add()) as add):
                    known = len(self.calls)
                    norm = self.next_norm(rest, {name}, {name}, context)
                    if len(self.calls) > known:
                        self.adds[add] = norm
                case ast.AugAssign(ast.Name(name), ast.Add()):
                    self.next_norm(rest, {name}, {name}, _Context([], "the add is in place"))
            if not hasattr(statement, "body"):
                # In `self.norm(a + b)` the sum has no name, so nothing else can see it.
                for call in filter(self.is_norm_call, _own_calls(statement)):
                    if _is_add(call.args[0]) and self.accept(call, context.obstacle):
                        self.adds[call.args[0]] = copy.deepcopy(call.func)

    def next_norm(
        self, statements: list[ast.stmt], held: set[str], changed: set[str], context: _Context
    ) -> ast.expr:
        """An expression for the norm that next reads the sum, which the variables `held` hold.

        It is `None` on the paths where something else computes first, or the sum escapes.
        """
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            match statement:
                case ast.Assign([ast.Name(target)], ast.Name(source)):
                    held = held | {target} if source in held else held - {target}
                    changed = changed | {target}
                    continue
                case ast.If(test, [ast.Raise()], []) if _is_simple(test, changed):
                    continue
                case ast.If(test, body, orelse) if _is_simple(test, changed):
                    return ast.IfExp(
                        copy.deepcopy(test),
                        self.next_norm(body + rest, held, changed, context),
                        self.next_norm(orelse + rest, held, changed, context),
                    )
                case ast.Assign() | ast.AnnAssign() | ast.Return() | ast.Expr() if statement.value:
                    call = _first_call(statement.value)
                    if call and self.is_norm_call(call) and getattr(call.args[0], "id", "") in held:
                        after = [statement, *rest, *context.later]
                        escape = how_sum_escapes(self.function, held, after, call)
                        if self.accept(call, context.obstacle or escape):
                            return copy.deepcopy(call.func)
            break
        return ast.Constant(None)

    def is_norm_call(self, call: ast.Call) -> bool:
        is_ours = child_name(call.func, self.function) in self.norms
        return is_ours and len(call.args) == 1 and not call.keywords

    def accept(self, call: ast.Call, obstacle: str) -> bool:
        name = child_name(call.func, self.function) or ""
        if obstacle:
            self.outcome.refused.setdefault(name, obstacle)
        else:
            self.outcome.fused.add(name)
            self.calls.append(call)
        return not obstacle


class _Context(NamedTuple):
    """What may run after the enclosing loops and `with` blocks, and why not to fuse here."""

    later: list[ast.stmt]
    obstacle: str

    def before(self, statements: list[ast.stmt]) -> _Context:
        return _Context(statements + self.later, self.obstacle)


class _Replace(ast.NodeTransformer):
    def __init__(self, adds: dict[ast.expr, ast.expr], calls: list[ast.Call]) -> None:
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
    return all(
        getattr(node.func, "id", "") in ("hasattr", "isinstance")
        if isinstance(node, ast.Call)
        else isinstance(node, _SIMPLE_TEST) and getattr(node, "id", "") not in changed
        for node in ast.walk(test)
        if isinstance(node, ast.expr)
    )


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


def _own_calls(node: ast.AST) -> list[ast.Call]:
    inner = [] if _opens_scope(node) else list(ast.iter_child_nodes(node))
    own = [node] if isinstance(node, ast.Call) else []
    return own + [call for child in inner for call in _own_calls(child)]
