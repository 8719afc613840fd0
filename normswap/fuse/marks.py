"""What the rules have decided about one function's syntax tree."""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from normswap.fuse.flow import Flow, bound_by, loads, own_nodes, writes_in_place
from normswap.fuse.source import child_name

CASTS = ("to", "float", "type_as")


class Role(str, enum.Enum):
    """What a callee seemed to be when the model was patched. Each call checks that again."""

    NORM = "norm"
    GROUP_NORM = "group norm"
    INLINE_NORM = "inline norm"
    ACTIVATION = "activation"
    ROTATION = "rotation"
    ADDS = "adds"


class Kind(str, enum.Enum):
    """What a site computes, in the report's words."""

    NORM = "norm"
    INLINE_NORM = "inline norm"
    ROTARY = "rotary embedding"
    GATED = "gated activation"
    ACTIVATED = "activation after a norm"
    MODULATION = "modulation"


@dataclass
class Place:
    """A site in the source.

    Attributes:
        name: of the child or the function that it calls.
        takes_add: whether it is a norm that computes the add before it.
        waits: whether a later step may join it.
        is_rotated: whether it is a norm whose result goes to a rotation.
        refusal: why it is left as it is.
        arguments: the call's constants, and `...` for the others. `keywords` name the last.
    """

    kind: Kind
    name: str
    arguments: tuple[Any, ...] = ()
    keywords: tuple[str, ...] = ()
    takes_add: bool = False
    waits: bool = False
    is_rotated: bool = False
    refusal: str = ""


class Trail(NamedTuple):
    """From a value's producer to its reader: the variables and methods that it passes through."""

    producer: ast.expr
    statement: ast.stmt
    links: list[ast.expr]
    branches: list[tuple[ast.AST, str]]


class Marks:
    """The rules' findings, and the means to follow a value back to where it was made.

    Attributes:
        sites: the expressions that become calls of a site.
        operations: those that become a call of this function of `pending` or `sites`.
        lazy: those whose value may stay pending. All others' is forced.
        holders: the variables that may hold a pending value.
        settled: after these statements, these variables' values are due.
        refused_adds: by a norm's name, why it does not take over the add before it.
    """

    def __init__(self, function: ast.FunctionDef, roles: Mapping[str, Role]) -> None:
        self.function, self.roles, self.flow = function, roles, Flow(function)
        self.sites: dict[ast.expr, Place] = {}
        self.operations: dict[ast.expr, tuple[Any, ...]] = {}
        self.lazy: set[ast.AST] = set()
        self.holders: set[str] = set()
        self.settled: dict[ast.AST, set[str]] = {}
        self.refused_adds: dict[str, str] = {}

    def expressions(self) -> list[tuple[ast.expr, ast.stmt]]:
        """Those in simple statements, each with its statement."""
        simple = [s for s in self.flow.places if not hasattr(s, "body") and not hasattr(s, "cases")]
        pairs = [(n, s) for s in simple for n in own_nodes(s) if isinstance(n, ast.expr)]
        return sorted(pairs, key=lambda pair: (pair[0].lineno, pair[0].col_offset))

    def callee_name(self, call: ast.AST) -> str:
        """`self.name` for a child or a method, and else the last name of a function."""
        if not isinstance(call, ast.Call):
            return ""
        if name := child_name(call.func, self.function):
            return f"self.{name}"
        node = call.func
        while isinstance(node, ast.Attribute):
            node = node.value
        is_global = isinstance(node, ast.Name) and node.id not in self.flow.variables
        return ast.unparse(call.func).rpartition(".")[2] if is_global else ""

    def role(self, node: ast.AST) -> Role | None:
        """The callee's, if the call has a form that a site can take."""
        if not isinstance(node, ast.Call) or not node.args:
            return None
        role = self.roles.get(self.callee_name(node))
        if any(isinstance(a, ast.Starred) for a in node.args) or not all(
            k.arg for k in node.keywords
        ):
            return None
        is_unary = len(node.args) == 1 and not node.keywords
        return role if is_unary or role in (Role.INLINE_NORM, Role.ROTATION, Role.ADDS) else None

    def site(self, node: ast.expr, kind: Kind | None = None, name: str = "") -> Place:
        """The site at `node`. Without a `kind`, that is a norm's call."""
        if node not in self.sites:
            kind = kind or (Kind.INLINE_NORM if self.role(node) is Role.INLINE_NORM else Kind.NORM)
            name = name or self.callee_name(node).removeprefix("self.")
            keywords = getattr(node, "keywords", [])
            given = [*getattr(node, "args", []), *[keyword.value for keyword in keywords]]
            arguments = tuple(a.value if isinstance(a, ast.Constant) else ... for a in given)
            self.sites[node] = Place(kind, name, arguments, tuple(k.arg for k in keywords))
        return self.sites[node]

    def trails(
        self,
        node: ast.expr,
        statement: ast.stmt,
        methods: Collection[str],
        wanted: Callable[[ast.expr], bool],
    ) -> list[Trail]:
        """The `wanted` expressions whose value may get to `node` alone, through `methods` only."""
        if wanted(node):
            return [Trail(node, statement, [node], [])]
        inner: list[Trail] = []
        if (receiver := receiver_of(node, methods)) is not None:
            inner = self.trails(receiver, statement, methods, wanted)
        elif isinstance(node, ast.IfExp):
            inner = [
                t
                for arm in (node.body, node.orelse)
                for t in self.trails(arm, statement, methods, wanted)
            ]
        elif isinstance(node, ast.Name) and not self.flow.is_read_again(node, statement):
            for value, origin, passed in self.flow.definitions(node.id, statement):
                branches = [
                    a
                    for a in self.flow.ancestors(statement)
                    if a not in self.flow.ancestors(origin)
                ]
                for trail in self.trails(value, origin, methods, wanted):
                    if not _may_touch_input(trail, passed):
                        inner.append(
                            trail._replace(
                                branches=trail.branches + [(b, node.id) for b in branches[-1:]]
                            )
                        )
        if any(
            writes_in_place(n) for n in ast.walk(getattr(statement, "value", None) or statement)
        ):
            return []
        return [trail._replace(links=[*trail.links, node]) for trail in inner]

    def defer(self, trail: Trail) -> None:
        """Lets the value stay pending along `trail`."""
        self.lazy.update(trail.links)
        for link in trail.links:
            if isinstance(link, ast.Name):
                self.holders.add(link.id)
            elif receiver_of(link, CASTS) is not None:
                self.operations[link] = ("cast",)
        for branch, name in trail.branches:
            self.settled.setdefault(branch, set()).add(name)


def receiver_of(node: ast.AST, methods: Collection[str]) -> ast.expr | None:
    """`x`, if the expression is `x.method(...)` for one of these views or casts."""
    match node:
        case ast.Call(ast.Attribute(receiver, method), arguments, keywords) if method in methods:
            if method not in CASTS:
                return None if keywords else receiver
            is_plain = not any(isinstance(a, ast.Starred) for a in arguments) and all(
                k.arg == "dtype" for k in keywords
            )
            return (
                receiver
                if is_plain and len(arguments) + len(keywords) == (method != "float")
                else None
            )
    return None


def beneath(node: ast.expr, methods: Collection[str]) -> list[ast.expr]:
    """`node`, and each receiver of these methods down to the first that is none."""
    receiver = receiver_of(node, methods)
    return [node] if receiver is None else [node, *beneath(receiver, methods)]


def _may_touch_input(trail: Trail, passed: list[ast.AST]) -> bool:
    """Whether code that runs while the value waits is handed a variable that it is made from."""
    operands = getattr(trail.producer, "args", None) or list(ast.iter_child_nodes(trail.producer))
    names = {node.id for node in operands if isinstance(node, ast.Name)} - bound_by(trail.statement)
    return any(any(loads(statement, name)) for statement in passed for name in names)
