"""Data-flow analysis of one function: reaching definitions and liveness."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

REFLECTION = frozenset({"locals", "vars", "eval", "exec"})
"""Functions that reach variables without naming them."""


class Position(NamedTuple):
    block: list[ast.AST]
    parent: ast.AST


class Flow:
    """One function's syntax tree, with links from each node to its parent.

    Attributes:
        owner: the name of its first argument, which is `self` in a method.
        variables: the names that it binds.
        captured: the names that its inner functions and comprehensions use.
    """

    def __init__(self, function: ast.FunctionDef) -> None:
        self.function, nodes = function, list(ast.walk(function))
        self.parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
        self.positions: dict[ast.AST, Position] = {}
        for node in own_nodes(function):
            for field in ("body", "orelse", "finalbody"):
                if isinstance(block := getattr(node, field, None), list):
                    self.positions |= dict.fromkeys(block, Position(block, node))
        arguments = [*function.args.posonlyargs, *function.args.args]
        self.owner = arguments[0].arg if arguments else ""
        self.parameters = {argument.arg for argument in (*arguments, *function.args.kwonlyargs)}
        self.assigned = {
            n.id for n in nodes if isinstance(n, ast.Name) and type(n.ctx) is ast.Store
        }
        self.variables = self.assigned | {n.arg for n in nodes if isinstance(n, ast.arg)}
        self.variables |= {getattr(n, "asname", None) or getattr(n, "name", "") for n in nodes[1:]}
        pairs = [pair for statement in self.positions for pair in assignments(statement)]
        self._copies = [(name, value.id) for name, value in pairs if isinstance(value, ast.Name)]
        scopes = [node for node in nodes[1:] if opens_scope(node)]
        self.captured = {n.id for s in scopes for n in ast.walk(s) if isinstance(n, ast.Name)}

    def attribute(self, node: ast.AST) -> str:
        """`name`, if the expression is `self.name`."""
        match node:
            case ast.Attribute(ast.Name(self.owner), name):
                return name
        return ""

    def statement_of(self, node: ast.AST) -> ast.stmt:
        return node if isinstance(node, ast.stmt) else self.statement_of(self.parents[node])

    def is_inside(self, node: ast.AST, *kinds: type[ast.AST]) -> bool:
        parent = self.parents.get(node)
        return parent is not None and (isinstance(parent, kinds) or self.is_inside(parent, *kinds))

    def from_on(self, statement: ast.AST) -> list[ast.AST]:
        """It and the statements that may run after it, with the whole of each loop around it."""
        found = [statement]
        while statement in self.parents:
            block = self.positions[statement].block if statement in self.positions else [statement]
            found += block[block.index(statement) + 1 :]
            statement = self.parents[statement]
            found += [statement] if isinstance(statement, (ast.For, ast.While, ast.Try)) else []
        return found

    def sources_of(self, name: str) -> set[str]:
        """The variable, and those that it is a copy of somewhere."""
        found = [name]
        for target in found:
            found += {source for copy, source in self._copies if copy == target} - set(found)
        return set(found)

    def sole_value(self, load: ast.Name) -> ast.expr | None:
        """The expression whose value `load` gets, if nothing else ever gets it."""
        statement: ast.AST = self.statement_of(load)
        if self.is_read_again(load) or self.is_inside(load, ast.Try):
            return None
        while True:
            block, parent = self.positions[statement]
            for earlier in reversed(block[: block.index(statement)]):
                if mentions(earlier, [load.id]):
                    return dict(assignments(earlier)).get(load.id)
            if not isinstance(parent, ast.If) or mentions(parent.test, [load.id]):
                return None
            statement = parent

    def is_read_again(self, load: ast.Name) -> bool:
        """Whether anything but `load` may get the value that it reads, from its statement on."""
        name, reader = load.id, self.statement_of(load)
        statement: ast.AST = reader
        if name in self.captured or any(other is not load for other in loads(reader, name)):
            return True
        if name in bound_by(reader) or isinstance(reader, ast.Return):
            return False
        while statement in self.positions:
            block, parent = self.positions[statement]
            is_loop = isinstance(parent, (ast.For, ast.While))
            if is_loop and any(mentions(other, [name]) for other in getattr(parent, "orelse", ())):
                return True
            for later in (block[block.index(statement) + 1 :], block if is_loop else []):
                if (verdict := _is_read(name, later)) or (verdict is False and later is not block):
                    return verdict
            if isinstance(parent, (ast.Try, ast.ExceptHandler, ast.While, ast.match_case)):
                return True
            statement = parent
        return False


def _is_read(name: str, block: Sequence[ast.AST]) -> bool | None:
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


def assignments(statement: ast.AST) -> list[tuple[str, ast.expr]]:
    """Each name and its value, in `a = x` and in `a, b = x, y`."""
    match statement:
        case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(ast.Name(name), _, value) if value:
            return [(name, value)]
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            names = [target.id for target in targets if isinstance(target, ast.Name)]
            if len(set(names)) == len(targets) and ast.Starred not in map(type, values):
                return list(zip(names, values, strict=True))
    return []


def bound_by(statement: ast.AST) -> set[str]:
    """The names that an assignment certainly binds."""
    targets = statement.targets if isinstance(statement, ast.Assign) else []
    names = [node for target in targets for node in ast.walk(target) if isinstance(node, ast.Name)]
    stored = {n.id for n in names if isinstance(n.ctx, ast.Store)}
    return stored | {name for name, _ in assignments(statement)}


def mentions(node: ast.AST, names: Collection[str]) -> list[ast.Name]:
    return [n for n in ast.walk(node) if isinstance(n, ast.Name) and n.id in names]


def loads(node: ast.AST, name: str) -> Iterator[ast.Name]:
    """The reads of a variable's value."""
    if isinstance(node, ast.AugAssign):
        yield from mentions(node.target, [name])
    if isinstance(node, ast.Name) and node.id == name and isinstance(node.ctx, ast.Load):
        yield node
    for child in ast.iter_child_nodes(node):
        yield from loads(child, name)


def opens_scope(node: ast.AST) -> bool:
    is_comprehension = hasattr(node, "generators")
    return is_comprehension or isinstance(node, (ast.Lambda, ast.FunctionDef, ast.ClassDef))


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """`node` and all beneath it, but for inner functions and comprehensions."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not opens_scope(child):
            yield from own_nodes(child)
