"""Where a function's variables get their values, and who reads them afterwards."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_QUIET = (ast.Assign, ast.AnnAssign, ast.If, ast.Raise, ast.Return, ast.Assert, ast.Pass)


class Definition(NamedTuple):
    """A value that a variable is given, and the statements that run before it is read."""

    value: ast.expr
    statement: ast.stmt
    passed: list[ast.AST]


class _Place(NamedTuple):
    block: list[ast.stmt]
    parent: ast.AST


class Flow:
    def __init__(self, function: ast.FunctionDef) -> None:
        self.function = function
        self.places: dict[ast.stmt, _Place] = {}
        for node in own_nodes(function):
            for field in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, field, None), list):
                    self.places |= dict.fromkeys(block, _Place(block, node))
        scopes = [n for n in ast.walk(function) if opens_scope(n) and n is not function]
        stored = [n for n in ast.walk(function) if isinstance(getattr(n, "ctx", None), ast.Store)]
        self.variables = {getattr(node, "id", "") for node in stored}
        self.variables |= {node.arg for node in ast.walk(function) if isinstance(node, ast.arg)}
        self.captured = {
            n.id for scope in scopes for n in ast.walk(scope) if isinstance(n, ast.Name)
        }

    def ancestors(self, statement: ast.AST) -> Iterator[ast.AST]:
        while statement in self.places:
            yield (statement := self.places[statement].parent)

    def definitions(self, name: str, reader: ast.stmt) -> Iterator[Definition]:
        """Those that reach `reader` past nothing that writes in place or changes a mode."""
        statement: ast.AST = reader
        passed: list[ast.AST] = []
        while True:
            block, parent = self.places[statement]  # type: ignore[index]
            found, goes_on = _search(name, block[: block.index(statement)], passed)  # type: ignore[arg-type]
            yield from found
            if not goes_on or not isinstance(parent, ast.If) or not is_quiet(parent):
                return
            statement = parent
            passed.append(parent.test)

    def is_read_again(self, load: ast.Name, reader: ast.stmt) -> bool:
        """Whether anything but `load` may get the value that it reads, from `reader` on."""
        name, statement = load.id, reader
        if name in self.captured or any(other is not load for other in loads(reader, name)):
            return True
        if name in bound_by(reader) or isinstance(reader, ast.Return):
            return False
        while statement in self.places:
            block, parent = self.places[statement]
            is_loop = isinstance(parent, (ast.For, ast.While))
            for later in (block[block.index(statement) + 1 :], block if is_loop else []):
                if (verdict := _is_read(name, later)) or (verdict is False and later is not block):
                    return verdict
            if isinstance(parent, (ast.Try, ast.ExceptHandler, ast.While, ast.match_case)):
                return True
            statement = parent  # type: ignore[assignment]
        return False


def _is_read(name: str, block: Sequence[ast.stmt]) -> bool | None:
    """False if the name gets another value first, and `None` if neither happens for certain."""
    for statement in block:
        if isinstance(statement, ast.If) and not any(loads(statement.test, name)):
            verdicts = [_is_read(name, arm) for arm in (statement.body, statement.orelse)]
            if any(verdicts) or verdicts == [False, False]:
                return any(verdicts)
        elif any(loads(statement, name)):
            return True
        elif name in bound_by(statement) or isinstance(statement, (ast.Return, ast.Raise)):
            return False
        elif any(isinstance(node, (ast.Break, ast.Continue)) for node in ast.walk(statement)):
            return True
    return None


class _Found(NamedTuple):
    """The definitions at the end of a block, and whether earlier ones may get through it."""

    definitions: list[Definition]
    goes_on: bool = False


def _search(name: str, block: Sequence[ast.stmt], passed: list[ast.AST]) -> _Found:
    found: list[Definition] = []
    for statement in reversed(block):
        if not is_quiet(statement) or isinstance(statement, (ast.Raise, ast.Return)):
            return _Found(found)
        if isinstance(statement, ast.If):
            arms = [_search(name, arm, [*passed]) for arm in (statement.body, statement.orelse)]
            found += [definition for arm in arms for definition in arm.definitions]
            if not any(arm.goes_on for arm in arms):
                return _Found(found)
        elif name in bound_by(statement):
            values = [value for target, value in assignments(statement) if target == name]
            return _Found(found + [Definition(value, statement, [*passed]) for value in values])
        passed.append(statement)
    return _Found(found, goes_on=True)


def assignments(statement: ast.stmt) -> list[tuple[str, ast.expr]]:
    """Each name and its value, in `a = x` and in `a, b = x, y`."""
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
            return [(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            if not any(isinstance(node, ast.Starred) for node in (*targets, *values)):
                return [
                    (t.id, v)
                    for t, v in zip(targets, values, strict=True)
                    if isinstance(t, ast.Name)
                ]
    return []


def bound_by(statement: ast.stmt) -> set[str]:
    """The names that an assignment certainly binds."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    names = [node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    return {n.id for n in names if isinstance(n.ctx, ast.Store)} | {
        n for n, _ in assignments(statement)
    }


def loads(node: ast.AST, name: str) -> Iterator[ast.Name]:
    """The reads of a variable's value."""
    if isinstance(node, ast.AugAssign) and getattr(node.target, "id", "") == name:
        yield node.target  # type: ignore[misc]
    if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from loads(child, name)


def is_quiet(statement: ast.AST) -> bool:
    """Whether it visibly writes to nothing but variables."""
    return not any(
        (isinstance(node, ast.stmt) and not isinstance(node, _QUIET)) or writes_in_place(node)
        for node in ast.walk(statement)
    )


def writes_in_place(node: ast.AST) -> bool:
    match node:
        case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()) | ast.NamedExpr():
            return True
        case ast.Call(callee, _, keywords):
            return getattr(callee, "attr", "").endswith("_") or any(
                k.arg in ("out", "inplace") for k in keywords
            )
    return False


def changed_in_place(function: ast.FunctionDef) -> set[str]:
    """The variables whose value, under any of its names, the function may change in place."""
    changed: set[str] = set()
    copies: list[set[str]] = []
    for node in ast.walk(function):
        match node:
            case ast.AugAssign(target=ast.Name(name)):
                changed.add(name)
            case ast.Subscript(value=ast.Name(name), ctx=ast.Store()):
                changed.add(name)
            case ast.Call(func=ast.Attribute(ast.Name(name), method)) if method.endswith("_"):
                changed.add(name)
            case ast.Assign(targets=[ast.Name(target)], value=ast.Name(name)):
                copies.append({target, name})
    for _ in copies:
        changed.update(*[pair for pair in copies if pair & changed])
    return changed


def opens_scope(node: ast.AST) -> bool:
    return isinstance(node, (ast.Lambda, ast.FunctionDef, ast.ClassDef)) or hasattr(
        node, "generators"
    )


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and all beneath it, but for inner functions and comprehensions."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not opens_scope(child):
            yield from own_nodes(child)
