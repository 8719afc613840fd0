"""One method while the fusions look for their patterns in it."""

from __future__ import annotations

import ast
import enum
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import NamedTuple

from normswap.fuse.flow import Flow, assignments, mentions, own_nodes
from normswap.fuse.harmless import SOME_CODE, Callee, Effects, Gap
from normswap.fuse.ops import CASTS, VIEWS, Activation, Cast, Norm, Op, View
from normswap.fuse.window import Window
from normswap.reasons import Outcome, Reason

_RETURN_THEIR_INPUT = (*VIEWS, *CASTS, "contiguous")


class Role(enum.Enum):
    """What a name seemed to be when the model was patched. Each call checks its callees again."""

    NORM = enum.auto()
    GROUP_NORM = enum.auto()
    INLINE_NORM = enum.auto()
    OWN_LAYER = enum.auto()
    WRAPPED_NORM = enum.auto()
    ACTIVATION = enum.auto()
    LONG_ACTIVATION = enum.auto()
    OBJECT = enum.auto()
    PROPERTY = enum.auto()


@dataclass(frozen=True, eq=False)
class Fusion:
    """One kind of work that we take over.

    Attributes:
        name: in the report.
        match: looks at one expression, and marks its steps if it ends this fusion's pattern.
        finds: whether a function, or a method of this class, is one that the pattern calls.
            `Method.role` then gives this fusion for its calls.
        foresee: why a site's callee will not be taken, as far as that shows before any call.
        resembles: whether a callee that is not taken is this kind of work at all, and gets a row.
        calls: the role of its callee, unless `finds` finds that. Where the source cannot be read,
            each such callee is reported as left.
        is_part_of_norm: the report lists it with its norm, in `fused` or `unfused`.
    """

    name: str
    match: Callable[[Method, ast.expr], None]
    finds: Callable[[FunctionType, type | None], bool] = lambda function, owner: False
    foresee: Callable[[object, Place], Outcome] = lambda callee, place: None
    resembles: Callable[[object], bool] = lambda callee: True
    calls: Role | None = None
    is_part_of_norm: bool = False


Roles = Mapping[str, Role | Fusion]
"""By `self.name` for an attribute, and else by the last part of a dotted name."""


@dataclass(eq=False)
class Place:
    """A fusion at one place in the source, and so one entry of the report.

    Attributes:
        callee: the key in `Roles` of what `call` calls.
        method: the name of the method that it is in.
        refusal: why it is left as it is.
        crosses: the callees that its steps are deferred past.
        conditions: for each source of its input, the flags of `self` that select that source.
    """

    fusion: Fusion
    callee: str
    call: ast.Call
    method: str
    refusal: Outcome = None
    crosses: set[Callee] = field(default_factory=set)
    conditions: list[dict[str, bool]] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.callee.removeprefix("self.")


@dataclass
class Mark:
    """An expression that is a step: `op` on the value of `source`, with these other operands.

    Attributes:
        places: those that this step completes, each with the kind of op due before it.
        gap: the code between it and the next step, if it is deferred.
        starts: whether it is worth deferring even if it follows no other step.
    """

    op: Op
    source: ast.expr
    operands: tuple[ast.expr, ...]
    places: dict[Place, type[Op] | None] = field(default_factory=dict)
    gap: Gap | None = None
    starts: bool = False


class Path(NamedTuple):
    """From the expression `steps[0]` through casts and views, each with the gap after it."""

    steps: tuple[ast.expr, ...]
    gaps: tuple[Gap, ...]
    reads: tuple[tuple[Window, ast.Name], ...] = ()
    refusal: Outcome = None

    def across(self, gap: Gap) -> Path:
        refusal = self.refusal or (Reason.CROSSES(gap.harm) if gap.harm else None)
        return self._replace(gaps=(*self.gaps[:-1], self.gaps[-1].then(gap)), refusal=refusal)


class Method:
    def __init__(
        self, definition: ast.FunctionDef, function: FunctionType, owner: type, roles: Roles
    ) -> None:
        self.flow, self.roles, self.code = Flow(definition), roles, function.__code__
        properties = [name for name, role in roles.items() if role is Role.PROPERTY]
        objects = [name[5:] for name in roles if name[:5] == "self."]
        self.effects = Effects(function, self.flow, owner, properties, objects)
        self.marks: dict[ast.expr, Mark] = {}
        self.places: dict[tuple[Fusion, ast.Call], Place] = {}
        self.windows: dict[ast.expr, Window] = {}
        self._assignments = [
            (name, value)
            for statement in self.flow.positions
            for name, value in assignments(statement)
            if not isinstance(value, ast.Name)
        ]

    def expressions(self) -> list[ast.expr]:
        """Those in simple statements, in the order of the source."""
        simple = [s for s in self.flow.positions if not {"body", "cases"} & {*s._fields}]
        nodes = [n for s in simple for n in own_nodes(s) if isinstance(n, ast.expr)]
        return sorted(nodes, key=lambda node: (node.lineno, node.col_offset))

    def callee_name(self, call: ast.Call) -> str:
        """Its key in `Roles`."""
        if name := self.flow.attribute(call.func):
            return f"self.{name}"
        root = call.func
        while isinstance(root, ast.Attribute):
            root = root.value
        is_global = isinstance(root, ast.Name) and root.id not in self.flow.variables
        return ast.unparse(call.func).rpartition(".")[2] if is_global else ""

    def role(self, node: ast.AST) -> Role | Fusion | None:
        """The callee's, if `node` is a call in a form that a step can take."""
        if not isinstance(node, ast.Call) or not node.args:
            return None
        if any(type(a) is ast.Starred for a in node.args) or not all(k.arg for k in node.keywords):
            return None
        role = self.roles.get(self.callee_name(node))
        is_unary = len(node.args) == 1 and not node.keywords
        return role if is_unary or role is Role.INLINE_NORM or isinstance(role, Fusion) else None

    def place(self, fusion: Fusion, call: ast.expr) -> Place:
        """The fusion's entry in the report, which is named after `call`."""
        assert isinstance(call, ast.Call)
        name = self.callee_name(call)
        place = Place(fusion, name, call, self.flow.function.name)
        return self.places.setdefault((fusion, call), place)

    def mark(self, node: ast.expr, op: Op, source: ast.expr, *operands: ast.expr) -> Mark:
        return self.marks.setdefault(node, Mark(op, source, operands))

    def mark_norm(self, call: ast.expr) -> Mark:
        assert isinstance(call, ast.Call)
        is_inline = self.role(call) is Role.INLINE_NORM
        op = Norm(tuple(str(k.arg) for k in call.keywords) if is_inline else None)
        others = [*call.args[1:], *[keyword.value for keyword in call.keywords]]
        return self.mark(call, op, call.args[0], call.func, *others)

    def is_activation(self, node: ast.AST) -> bool:
        return self.role(node) in (Role.ACTIVATION, Role.LONG_ACTIVATION)

    def mark_activation(self, call: ast.expr) -> Mark:
        assert isinstance(call, ast.Call)
        return self.mark(call, Activation(), call.args[0], call.func)

    def mark_method_call(self, call: ast.expr) -> Mark:
        """`call` is one that `receiver_of` accepts."""
        assert isinstance(call, ast.Call) and isinstance(call.func, ast.Attribute)
        name, arguments = call.func.attr, [*call.args, *[k.value for k in call.keywords]]
        op = Cast(name) if name in CASTS else View(name)
        return self.mark(call, op, call.func.value, *arguments)

    def paths(
        self, node: ast.expr, through: Collection[str], wanted: Callable[[ast.expr], bool]
    ) -> list[Path]:
        """The ways in which the value of a `wanted` expression gets to `node`'s parent."""
        found: list[Path] = []
        if wanted(node):
            found = [Path((node,), (Gap(),))]
        elif (receiver := receiver_of(node, through)) is not None:
            inner = self.paths(receiver, through, wanted)
            found = [p._replace(steps=(*p.steps, node), gaps=(*p.gaps, Gap())) for p in inner]
        elif isinstance(node, ast.IfExp):
            arms = (node.body, node.orelse)
            found = [p.across(SOME_CODE) for arm in arms for p in self.paths(arm, through, wanted)]
        elif isinstance(node, ast.Name):
            for name, value in self._assignments:
                end = value.end_lineno, value.end_col_offset
                is_earlier = end < (node.lineno, node.col_offset)
                if is_earlier and name in self.flow.sources_of(node.id):
                    inner = self.paths(value, through, wanted)
                    if inner and node in (window := self._window(name, value)).reads:
                        found += [self._read(path, window, node) for path in inner]
        return [path.across(self._gap_after(node)) for path in found]

    def _window(self, name: str, value: ast.expr) -> Window:
        """Its side-effect analysis is slow, so a window is built lazily."""
        if value not in self.windows:
            self.windows[value] = Window(self.flow, self.effects, name, value)
        return self.windows[value]

    def _gap_after(self, node: ast.expr) -> Gap:
        """The rest of its parent's operands, which are evaluated before the parent."""
        parent = self.flow.parents[node]
        if isinstance(parent, (ast.Attribute, ast.keyword)):
            node, parent = parent, self.flow.parents[parent]  # type: ignore[assignment]
        if not isinstance(parent, (ast.Call, ast.BinOp, ast.Tuple)):
            return Gap()
        operands = [n for n in ast.iter_child_nodes(parent) if hasattr(n, "lineno")]
        return self.effects.of(*operands[operands.index(node) + 1 :])

    def evaluated_before(self, load: ast.Name) -> list[ast.AST] | None:
        """The parts of its statement that run first, or `None` if it may not run at all."""
        node: ast.AST = load
        found: list[ast.AST] = []
        while not isinstance(node, ast.stmt):
            parent = self.flow.parents[node]
            parts = [n for n in ast.iter_child_nodes(parent) if hasattr(n, "lineno")]
            if isinstance(parent, (ast.IfExp, ast.BoolOp, ast.Compare, ast.Dict)):
                return None
            if isinstance(parent, (ast.Assign, ast.AnnAssign)):
                return found if node is parent.value else None
            found += parts[: parts.index(node)]
            node = parent
        return found

    def _read(self, path: Path, window: Window, load: ast.Name) -> Path:
        before = self.evaluated_before(load)
        path = path.across(window.reads[load].gap.then(self.effects.of(*before or ())))
        refusal: Outcome = None
        if self.flow.is_inside(load, ast.Try, ast.With):
            refusal = Reason.IN_HANDLER
        elif before is None or any(
            # `x + f(norm(x))` adds afterwards. Any other early reader needs the value at once.
            mentions(part, window.reads[load].held) and not self.is_operand(part)
            for part in before
        ):
            refusal = Reason.READ_TWICE
        return path._replace(reads=(*path.reads, (window, load)), refusal=path.refusal or refusal)

    def is_operand(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and isinstance(self.flow.parents[node], ast.BinOp)

    def is_shared(self, window: Window, load: ast.Name) -> bool:
        """Whether other code gets the value that `load` reads."""
        return len(window.reads[load].held) > 1 or self.flow.is_read_again(load)

    def unshared(self, paths: Iterable[Path]) -> list[Path]:
        """Refuses those on which other code reads a value that no kernel would write."""
        return [
            path._replace(refusal=path.refusal or Reason.READ_TWICE)
            if any(self.is_shared(*read) for read in path.reads)
            else path
            for path in paths
        ]

    def join(self, path: Path, first: Mark, starts: bool = True) -> None:
        """Defers the steps of a path. `first` is the mark of its first one."""
        first.starts |= starts
        for step, gap in zip(path.steps, path.gaps, strict=True):
            mark = first if step is path.steps[0] else self.mark_method_call(step)
            mark.gap = gap.then(mark.gap or gap)
        for window, load in path.reads:
            window.joined.add(load)
            window.is_shared |= self.is_shared(window, load)

    def complete(
        self,
        place: Place,
        paths: list[Path],
        first: Callable[[ast.expr], Mark],
        last: Callable[[], Mark],
    ) -> bool:
        """Joins a fusion's `first` step to its `last`, on the paths that allow it, if any."""
        taken = [path for path in paths if not path.refusal]
        for path in taken:
            self.join(path, mark := first(path.steps[0]))
            last().places[place] = type(mark.op)
            place.crosses.update(*[gap.callees for gap in path.gaps])
        place.refusal = None if taken else paths[0].refusal
        return bool(taken)

    def norm_paths(self, node: ast.expr, through: Collection[str], *roles: Role) -> list[Path]:
        roles = (Role.NORM, Role.INLINE_NORM, *roles)
        return self.unshared(self.paths(node, through, lambda call: self.role(call) in roles))

    def mark_norm_of_cast(self, call: ast.expr) -> Mark:
        """In `norm(x.float())`, the kernel reads `x` itself."""
        mark = self.mark_norm(call)
        if receiver_of(mark.source, CASTS) is not None and mark.source not in self.marks:
            (path,) = self.paths(mark.source, (), lambda node: True)
            if not path.refusal:
                self.join(path, self.mark_method_call(mark.source))
        return mark

    def maker_of(self, node: ast.expr) -> str | None:
        """Who makes a value that no other code can reach: this child, or arithmetic for ""."""
        if isinstance(node, ast.Name):
            value = self.flow.sole_value(node)
            return None if value is None else self.maker_of(value)
        if (receiver := receiver_of(node, _RETURN_THEIR_INPUT)) is not None:
            return self.maker_of(receiver)
        if isinstance(node, ast.Call):
            return self.flow.attribute(node.func) or None
        return "" if isinstance(node, ast.BinOp) else None


def receiver_of(node: ast.AST, methods: Collection[str]) -> ast.expr | None:
    """`x`, if the expression is `x.method(...)` for one of these views or casts."""
    match node:
        case ast.Call(ast.Attribute(receiver, method), arguments, keywords) if method in methods:
            if method not in CASTS:
                return None if keywords else receiver
            is_plain = not any(isinstance(a, ast.Starred) for a in arguments)
            is_plain &= all(keyword.arg == "dtype" for keyword in keywords)
            if is_plain and len(arguments) + len(keywords) == (method != "float"):
                return receiver
    return None


def is_operator(node: ast.AST, operator: type[ast.operator]) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, operator)
