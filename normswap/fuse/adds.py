"""The rule for a residual add before a norm.

    h = a + b                    h = add(a, b, self.norm)  # waits
    residual = h           →     residual = h
    h = self.norm(h)             h = site.call(self.norm, h)

The add waits only on those paths where the norm is the next thing to compute.
"""

from __future__ import annotations

import ast
import copy
from typing import Any, NamedTuple

from normswap.fuse.escape import how_sum_escapes
from normswap.fuse.flow import assignments, bound_by, opens_scope, own_nodes
from normswap.fuse.marks import CASTS, Marks, Role, Trail, beneath, receiver_of

_SIMPLE_TEST = (ast.Name, ast.Attribute, ast.Constant, ast.Compare, ast.BoolOp, ast.UnaryOp)


class _Context(NamedTuple):
    """What may run after the enclosing loops and `with` blocks, and why not to fuse here."""

    later: list[ast.stmt]
    obstacle: str

    def before(self, statements: list[ast.stmt]) -> _Context:
        return _Context(statements + self.later, self.obstacle)


def mark_adds(marks: Marks, obstacle: str) -> None:
    _Search(marks).search(marks.function.body, [], _Context([], obstacle))
    for call, statement in marks.expressions():
        if marks.role(call) is Role.NORM and not (
            call in marks.sites and marks.sites[call].takes_add
        ):
            if reason := _distant_add(marks, call.args[0], statement.lineno):  # type: ignore[attr-defined]
                marks.refused_adds.setdefault(call.func.attr, reason)  # type: ignore[attr-defined]


class _Search:
    def __init__(self, marks: Marks) -> None:
        self.marks, self.accepted = marks, 0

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
                case ast.Assign([ast.Name(name)], value) if _is_add(beneath(value, CASTS)[-1]):
                    known = self.accepted
                    follows = self.norm_follows(rest, {name}, {name}, [], context)
                    if self.accepted > known:
                        self.marks.holders.add(name)
                        self.defer_add(value, statement, follows)
                case ast.AugAssign(ast.Name(name), ast.Add()):
                    self.norm_follows(rest, {name}, {name}, [], _Context([], "the add is in place"))
            if not hasattr(statement, "body"):
                # In `self.norm(a + b)` the sum has no name, so nothing else can see it.
                for call in filter(self.takes_add, own_nodes(statement)):
                    argument = call.args[0]  # type: ignore[attr-defined]
                    if _is_add(beneath(argument, CASTS)[-1]) and self.accept(
                        call, context.obstacle
                    ):
                        self.defer_add(argument, statement, self.callee(call))

    def defer_add(self, value: ast.expr, statement: ast.stmt, follows: ast.expr) -> None:
        marks, (*casts, add) = self.marks, beneath(value, CASTS)
        assert isinstance(add, ast.BinOp)
        marks.operations[add] = ("add", follows)
        marks.defer(Trail(add, statement, [add, *casts], []))
        for operand in (add.right, add.left):
            if products := marks.trails(operand, statement, CASTS, self.is_plain_product):
                for trail in products:
                    marks.operations[trail.producer] = ("product",)
                    marks.defer(trail)
                break
        for operand in (add.left, add.right):
            if isinstance(receiver_of(operand, ["float"]), ast.Name):
                marks.defer(Trail(operand, statement, [operand], []))

    def is_plain_product(self, node: ast.expr) -> bool:
        """One that no other rule would want, and whose factors may both be tensors."""
        if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult)):
            return False
        factors = (node.left, node.right)
        return not any(
            isinstance(f, (ast.Constant, ast.BinOp)) or self.marks.role(f) is Role.ACTIVATION
            for f in factors
        )

    def norm_follows(
        self,
        statements: list[ast.stmt],
        held: set[str],
        changed: set[str],
        copies: list[ast.Assign],
        context: _Context,
    ) -> ast.expr:
        """An expression for the norm that next reads the sum, which the variables `held` hold."""
        for position, statement in enumerate(statements):
            rest = statements[position + 1 :]
            match statement:
                case ast.Assign([ast.Name(target)], ast.Name(source)):
                    copies = [*copies, statement] if source in held else copies
                    held = held | {target} if source in held else held - {target}
                    changed = changed | {target}
                    continue
                case ast.If(test, [ast.Raise()], []) if _is_simple(test, changed):
                    continue
                case ast.If(test, body, orelse) if _is_simple(test, changed):
                    arms = [
                        self.norm_follows(arm + rest, held, changed, copies, context)
                        for arm in (body, orelse)
                    ]
                    return ast.IfExp(copy.deepcopy(test), *arms)
                case ast.Assign() | ast.AnnAssign() | ast.Return() | ast.Expr() if statement.value:
                    call = _first_call(statement.value)
                    links = beneath(call.args[0], CASTS) if call and self.takes_add(call) else []
                    if call and links and getattr(links[-1], "id", "") in held:
                        after = [statement, *rest, *context.later]
                        escape = how_sum_escapes(self.marks.function, held, after, call)
                        if self.accept(call, context.obstacle or escape):
                            self.marks.defer(
                                Trail(call, statement, links + [c.value for c in copies], [])
                            )
                            self.marks.holders.update(n for c in copies for n, _ in assignments(c))
                            return self.callee(call)
            break
        return ast.Constant(None)

    def callee(self, call: Any) -> ast.expr:
        """What tells an add which norm follows. An inline one is only looked up when it is due."""
        is_child = self.marks.role(call) is Role.NORM
        return copy.deepcopy(call.func) if is_child else ast.Constant(True)

    def takes_add(self, node: ast.AST) -> bool:
        return self.marks.role(node) in (Role.NORM, Role.INLINE_NORM)

    def accept(self, call: Any, obstacle: str) -> bool:
        if not obstacle:
            self.marks.site(call).takes_add = True
            self.accepted += 1
        elif self.marks.role(call) is Role.NORM:
            self.marks.refused_adds.setdefault(call.func.attr, obstacle)
        return not obstacle


def _distant_add(marks: Marks, node: ast.expr, line: int, viewed: bool = False) -> str:
    """Why an add that a norm's input seems to come from is no site, going by the order of lines."""
    match node:
        case ast.BinOp(op=ast.Add()):
            return (
                f"{'a view' if viewed else 'other computation'} stands between the add and the norm"
            )
        case ast.Call() if marks.role(node) is Role.ADDS:
            return "the add is in another method"
        case ast.Call(ast.Attribute(receiver)) | ast.Subscript(receiver) if not marks.callee_name(
            node
        ):
            return _distant_add(marks, receiver, line, True)
        case ast.Name(name):
            earlier = [s for s in marks.flow.places if s.lineno < line and name in bound_by(s)]
            last = max(earlier, key=lambda statement: statement.lineno, default=None)
            for target, value in assignments(last) if last else ():
                if target == name:
                    return _distant_add(marks, value, last.lineno, viewed)  # type: ignore[union-attr]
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
    """The call that certainly finishes first, if there is one. A variable's cast is none."""
    if isinstance(expression, (ast.IfExp, ast.BoolOp, ast.NamedExpr)) or opens_scope(expression):
        return None
    for child in ast.iter_child_nodes(expression):
        inner: Any = child.value if isinstance(child, ast.keyword) else child
        is_cast = isinstance(beneath(inner, CASTS)[-1], ast.Name) and not _has_calls(
            getattr(inner, "args", [])
        )
        if _has_calls([inner]) and not is_cast:
            return _first_call(inner)
    return expression if isinstance(expression, ast.Call) else None


def _has_calls(nodes: list[ast.AST]) -> bool:
    return any(isinstance(n, (ast.Call, ast.NamedExpr)) for node in nodes for n in ast.walk(node))
