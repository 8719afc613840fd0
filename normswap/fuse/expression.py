"""An expression of a rewritten method, lowered once for all calls and all instances."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from normswap.fuse.harmless import Callee
from normswap.fuse.ops import Binary, Indices, Op, View
from normswap.fuse.readers import Reader
from normswap.layout import picker
from normswap.spec import Kernel, Operands


class Step(NamedTuple):
    """`places` are the report's entries that it completes, each with the op due before it."""

    op: Op
    operands: Indices
    places: tuple[tuple[int, type[Op] | None], ...] = ()
    starts: bool = False


class Chain:
    """The steps from a source tensor to a result: the deferred ones, then an expression's own.

    A call's values are the leaves of all these expressions, in the same order.

    Attributes:
        places: the report's entries that one kernel for the whole chain would take.
        own, missed: those of the last expression that it takes, and those that it does not.
        views: for each step at its end that makes a view, the method and its arguments.
        operands: picks the `Operands` from the values, a weight, a bias and a `None`.
    """

    def __init__(self, expression: Expression, before: Chain | None) -> None:
        start = before.size if before else 0
        steps = [
            s._replace(operands=tuple(start + i for i in s.operands)) for s in expression.steps
        ]
        self.steps: list[Step] = [*(before.steps if before else ()), *steps]
        self.size: int = start + expression.size
        self.source: int = before.source if before else expression.source
        self.checks = [(s.op.check, s.operands) for s in steps if type(s.op).check is not Op.check]
        self.views = [(s.op.method, s.operands[0]) for s in self.steps if isinstance(s.op, View)]
        self.starts = any(step.starts for step in self.steps)

        ops = [None, *[type(step.op) for step in self.steps]]
        due = [(place, op in ops) for step in steps for place, op in step.places]
        self.own = [place for place, is_met in due if is_met]
        self.missed = [place for place, is_met in due if not is_met]
        self.places: list[int] = [*(before.places if before else ()), *self.own]

        slots = {s.op.slot: s.operands[0] for s in self.steps if isinstance(s.op, Binary)}
        slots |= {"x": self.source, "weight": -3, "bias": -2}
        self.operands = picker(*[slots.get(name, -1) for name in Operands._fields])


@dataclass(eq=False)
class Expression:
    """Adjacent steps in one statement. Its leaves are evaluated as they were, and passed in.

    Attributes:
        size: how many leaves it has.
        source: the leaf that its first step applies to. That may be a deferred step.
        original: computes it from its leaves, as the method did.
        crosses: the callees that it is deferred past; `None` if it is never deferred.
        needed: the other leaves that may be deferred, and must be computed first.
        maker: the child that makes the source, or "" for arithmetic, if no other code can reach it.
        norm: the child that is the norm in its chain.
        leaves_small: whether a small input to that norm stays with ATen.
        readers: the calls that get its value, if no other code does.
        methods: those called between a rotation and attention; `None` if it is never deferred.
        routes: shared by all instances, as are `chains`.
    """

    steps: Sequence[Step]
    size: int
    source: int
    original: Callable[..., Any]
    crosses: Sequence[Callee] | None = None
    needed: Sequence[int] = ()
    maker: str | None = None
    norm: str = ""
    leaves_small: bool = True
    readers: tuple[Reader, ...] = ()
    methods: Sequence[str] | None = None
    routes: dict[Kernel, dict[Any, Any]] = field(default_factory=dict)
    chains: dict[Chain | None, Chain] = field(default_factory=dict)

    def after(self, before: Chain | None) -> Chain:
        """Branches can bring different steps to one expression, so it has a chain for each."""
        return self.chains.get(before) or self.chains.setdefault(before, Chain(self, before))
