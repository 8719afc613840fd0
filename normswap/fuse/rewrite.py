"""Rewriting a method's syntax tree, so that the steps of each fusion run as one kernel.

No statement moves, and every leaf of an expression is evaluated where it was. `at[0]` is a `Site`:

    h = a + b                  h = at[0].defer(self, a, b)
    residual = h               residual = h
    h = self.norm(h)      →    h = at[1].run(self, self.norm, h)
                               residual = force(residual)
    return residual + f(h)     return residual + f(h)
"""

from __future__ import annotations

import ast
import copy
from collections.abc import Iterator, Sequence
from types import FunctionType
from typing import Any

from torch import nn

from normswap.fuse.attention import handover_of
from normswap.fuse.expression import Expression, Step
from normswap.fuse.flow import REFLECTION, mentions, opens_scope
from normswap.fuse.fusions import FUSIONS
from normswap.fuse.method import Mark, Method, Place, Role
from normswap.fuse.normalizer import STATE
from normswap.fuse.ops import AddOp, Cast, Keep, Norm, Op, View
from normswap.fuse.readers import readers_of
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.torch_internals import CHILDREN

_SITES, _CHILDREN, _OWN = "_normswap_sites", "_normswap_children", "_normswap_own"


def rewrite(method: Method, places: list[Place], expressions: list[Expression]) -> None:
    """Changes the method's tree in place, and appends to the class's `places` and `expressions`."""
    nodes = method.expressions()
    for fusion in FUSIONS:
        for node in nodes:
            fusion.match(method, node)
    places += method.places.values()
    if refusal := _unsupported_syntax(method):
        raise Unsupported(refusal)
    if method.marks:
        for node in nodes:
            if method.role(node) is Role.NORM and readers_of(method.flow, node):
                method.mark_norm(node)
        replace_marked(method, places, expressions)


def replace_marked(method: Method, places: Sequence[Place], expressions: list[Expression]) -> None:
    """Without marks, this only makes the look-ups of children quicker."""
    definition, rewriter = method.flow.function, _Rewriter(method, places, expressions)
    source = f"{_SITES}, {_CHILDREN}, {_OWN} = self.{STATE}.sites, self.{CHILDREN}, self.__dict__"
    start = _statement(source.replace("self.", f"{method.flow.owner}."), definition.body[0])
    definition.body = [start, *[n for s in definition.body for n in rewriter.statement(s)]]
    ast.fix_missing_locations(definition)


class _Rewriter(ast.NodeTransformer):
    def __init__(
        self, method: Method, places: Sequence[Place], expressions: list[Expression]
    ) -> None:
        self.method, self.marks, owner = method, method.marks, method.effects.owner
        self.places, self.expressions = places, expressions
        lookups = ("__getattr__", "__getattribute__")
        is_usual = all(getattr(owner, name) is getattr(nn.Module, name) for name in lookups)
        self.children = {n for n in method.effects.objects if is_usual and not hasattr(owner, n)}
        windows = [window for window in method.windows.values() if window.joined]
        self.closings = [closing for window in windows for closing in window.closings()]
        self.joined = {read for window in windows for read in window.joined}
        self.shared = {n for w in windows if w.is_shared for n in self._results(w.value)}
        # The other reads of a deferred value, in a statement that consumes it.
        self.others = {
            name
            for window in windows
            for read in window.joined
            for name in mentions(method.flow.statement_of(read), window.reads[read].held)
            if name not in self.joined and isinstance(name.ctx, ast.Load)
        }
        for name in filter(method.is_operand, self.others):
            arithmetic: Any = method.flow.parents[name]
            method.mark(arithmetic, Op(), arithmetic.left, arithmetic.right)
        # These are found before anything is replaced.
        self.handovers = {n: handover_of(method, n) for n, m in self.marks.items() if m.op.site}
        self.others |= {load for h in self.handovers.values() if h for load in h.earlier}
        self.makers = {node: method.maker_of(mark.source) for node, mark in self.marks.items()}
        self.links = [
            (result, node)
            for node, mark in self.marks.items()
            for source in (mark.source, *mark.operands)
            for result in self._sources(source)
        ]
        self.readers = {node: readers_of(method.flow, node) for node in self.marks}
        self.norms = {node: self._norm_of(node) for node in self.marks}

    def _results(self, node: ast.expr) -> Iterator[ast.expr]:
        if isinstance(node, ast.IfExp):
            yield from (*self._results(node.body), *self._results(node.orelse))
        else:
            yield node

    def _sources(self, node: ast.expr) -> Iterator[ast.expr]:
        """The deferred steps whose result `node` may be."""
        values = [w.value for w in self.method.windows.values() if node in w.joined] or [node]
        results = [result for value in values for result in self._results(value)]
        return (n for n in results if n in self.marks and self.marks[n].gap)

    def statement(self, node: ast.AST) -> list[Any]:
        before, after = self._forces(node, is_after=False), self._forces(node, is_after=True)
        return [*before, node if opens_scope(node) else self.generic_visit(node), *after]

    def _forces(self, node: ast.AST, is_after: bool) -> list[ast.stmt]:
        """Statements that compute the variables whose windows close here."""
        closings = [c for c in self.closings if c.statement is node and c.is_after == is_after]
        names = sorted({name for closing in closings for name in closing.names})
        # On a path without the assignment, the variable may have no value.
        template = "try: {0} = {1}.force({0})\nexcept NameError: pass"
        return [_statement(template.format(name, _SITES), node) for name in names]

    def visit(self, node: Any) -> Any:
        if isinstance(node, ast.stmt):
            return self.statement(node)
        if opens_scope(node):
            return node
        if node in self.marks:
            return self._site(node)
        if node in self.others:
            return _call(node, "force", node)
        flow = self.method.flow
        if (name := flow.attribute(node)) in self.children and type(node.ctx) is ast.Load:
            # `Module.__getattr__` takes a microsecond, which pays for much of a site's guard.
            is_hidden = f"{name!r} in {_OWN} or hasattr({flow.owner}.__class__, {name!r})"
            is_child = f"{name!r} in {_CHILDREN} and not ({is_hidden})"
            lookup = f"{_CHILDREN}[{name!r}] if {is_child} else {ast.unparse(node)}"
            return _statement(lookup, node).value
        return self.generic_visit(node)

    def _site(self, root: ast.expr) -> ast.expr:
        """The call that stands for `root` and the steps right before it."""
        nodes, last = [root], self.marks[root]
        while self._is_adjacent(self.marks[nodes[0]]):
            nodes.insert(0, self.marks[nodes[0]].source)
        marks = [self.marks[node] for node in nodes]
        for node, mark in zip(nodes, marks, strict=True):
            if isinstance(mark.op, View) and isinstance(node, ast.Call):
                # One leaf holds all of a view's arguments, however many a `*` gives.
                mark.operands = (ast.copy_location(ast.Tuple(node.args, ast.Load()), node),)
                node.args = [ast.Starred(mark.operands[0], ast.Load())]
        template = _Template({marks[0].source, *[n for mark in marks for n in mark.operands]})
        original = template.compile(root, self.method.code.co_filename, self.method.code.co_name)
        leaves = template.leaves

        steps = [self._step(mark, leaves) for mark in marks]
        steps += [Step(Keep(), ())] if root in self.shared else []
        dtypes = {n for mark in marks if mark.op == Cast("type_as") for n in mark.operands}
        needed = [i for i, leaf in enumerate(leaves) if leaf in self.others and leaf not in dtypes]
        source = leaves.index(marks[0].source)
        norm, leaves_small = self.norms[root]
        crosses = sorted(last.gap.callees, key=str) if last.gap else None
        # An add saves neither of its terms.
        maker = None if isinstance(marks[0].op, AddOp) else self.makers[nodes[0]]
        site = f"at[{len(self.expressions)}]"
        self.expressions.append(
            Expression(
                steps, len(leaves), source, original, crosses, needed, maker, norm, leaves_small
            )
        )
        if not (last.gap or last.op.site):
            self.expressions[-1].readers = self.readers[root]
        expression, owner = self.expressions[-1], ast.Name(self.method.flow.owner, ast.Load())
        arguments = [leaf if leaf in self.others else self.visit(leaf) for leaf in leaves]
        call = _call(root, f"{site}.{'defer' if last.gap else 'run'}", owner, *arguments)
        if handover := self.handovers.get(root):
            expression.methods = [method for _, method in handover.receivers]
            names: list[ast.expr] = [ast.Name(name, ast.Load()) for name, _ in handover.receivers]
            call.keywords = [ast.keyword("receivers", ast.Tuple(names, ast.Load()))]
            reader = handover.call
            reader.func = _call(reader, f"{site}.attention", reader.func, *handover.arguments)
        return call

    def _is_adjacent(self, mark: Mark) -> bool:
        """Whether the step before this one can be part of its expression."""
        before = self.marks.get(mark.source)
        if before is None or before.gap is None or before.op.stands_alone or mark.op.site:
            return False
        return before.gap.is_empty

    def _step(self, mark: Mark, leaves: list[ast.expr]) -> Step:
        places = tuple((self.places.index(place), op) for place, op in mark.places.items())
        return Step(mark.op, tuple(map(leaves.index, mark.operands)), places, mark.starts)

    def _norm_of(self, node: ast.expr) -> tuple[str, bool]:
        """The child that is the norm in this step's chain, and `Op.leaves_small` for the chain."""
        chain = [node]
        for step in chain:
            chain += [n for pair in self.links if step in pair for n in pair if n not in chain]
        marks = [self.marks[step] for step in chain]
        names = [self.method.flow.attribute(m.operands[0]) for m in marks if m.op == Norm()]
        return min(names, default=""), all(mark.op.leaves_small for mark in marks)


class _Template(ast.NodeTransformer):
    """Copies an expression with parameters in place of its leaves, which it lists in order."""

    def __init__(self, wanted: set[ast.expr]) -> None:
        self.wanted = wanted
        self.leaves: list[ast.expr] = []

    def visit(self, node: Any) -> Any:
        if node in self.wanted:
            self.leaves.append(node)
            return ast.copy_location(ast.Name(f"v{len(self.leaves) - 1}", ast.Load()), node)
        clone = copy.copy(node)
        vars(clone).update({name: [*v] for name, v in vars(node).items() if isinstance(v, list)})
        return self.generic_visit(clone)

    def compile(self, root: ast.expr, filename: str, name: str) -> FunctionType:
        """It keeps the source's positions, so that a traceback shows the line as it was written."""
        body = self.visit(root)
        parameters = ", ".join(f"v{i}" for i in range(len(self.leaves)))
        function = _statement(f"lambda {parameters}: 0", root).value
        function.body = body
        code = compile(ast.fix_missing_locations(ast.Expression(function)), filename, "eval")
        # An import from C looks for `__builtins__` in the running frame's globals.
        namespace = {"__builtins__": __builtins__}
        return FunctionType(eval(code).__code__.replace(co_name=name), namespace)


def _call(position: ast.AST, method: str, *arguments: ast.expr) -> ast.Call:
    callee = _statement(f"{_SITES}.{method}", position).value
    return ast.copy_location(ast.Call(callee, list(arguments), []), position)


def _statement(source: str, position: ast.AST) -> Any:
    statement = ast.parse(source).body[0]
    for node in ast.walk(statement):
        ast.copy_location(node, position)
    return statement


def _unsupported_syntax(method: Method) -> Outcome:
    """Why nothing in this function may change."""
    if method.flow.owner in method.flow.assigned or not method.flow.owner:
        return Reason.UNSUPPORTED_SYNTAX(f"{method.flow.owner or '*args'} = ...")
    for node in ast.walk(method.flow.function):
        if isinstance(node, (ast.Yield, ast.YieldFrom, ast.Global, ast.Nonlocal)):
            return Reason.UNSUPPORTED_SYNTAX(ast.unparse(node).lstrip("(").split()[0].rstrip(")"))
        if isinstance(node, ast.Name) and node.id in REFLECTION:
            return Reason.UNSUPPORTED_SYNTAX(node.id)
    return None
