"""The statements across which a variable may hold a step that has not been computed.

A window opens where the variable is assigned. On each path it closes at the first statement that
names the variable or is not harmless, and the step is computed there at the latest.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from normswap.fuse.flow import Flow, assignments, bound_by, mentions, own_nodes
from normswap.fuse.harmless import SOME_CODE, Effects, Gap

_EXITS = (ast.Return, ast.Raise, ast.Break, ast.Continue)
_SIMPLE = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Expr)
State = TypeVar("State")


class Reach(NamedTuple):
    """How a value gets to a statement: under which names, and past which statements."""

    held: frozenset[str]
    passed: frozenset[ast.AST]
    gap: Gap


class Closing(NamedTuple):
    """These variables are computed before the statement, or after it if it ends its block."""

    statement: ast.AST
    names: frozenset[str]
    is_after: bool = False


class _Open(NamedTuple):
    held: frozenset[str]
    is_taken: bool


class Window:
    """`value` is what `statement` assigns to `name`.

    Attributes:
        reads: the reads of the value in the first statement on each path that names it.
        joined: those of them that take the step as it is.
        is_shared: other code reads the value after them, so the kernel must write it too.
    """

    def __init__(self, flow: Flow, effects: Effects, name: str, value: ast.expr) -> None:
        self.flow, self.effects, self.name, self.value = flow, effects, name, value
        self.reads: dict[ast.Name, Reach] = {}
        self.joined: set[ast.Name] = set()
        self.is_shared = False
        self._follow(self._search, Reach(frozenset([name]), frozenset(), SOME_CODE))

    def _follow(
        self, walk: Callable[[Sequence[ast.AST], State], State | None], start: State
    ) -> tuple[State | None, ast.AST]:
        """Walks on, and out of the `if`s around the assignment. Also returns where that ended."""
        statement: ast.AST = self.flow.statement_of(self.value)
        state: State | None = start
        while True:
            block, parent = self.flow.positions[statement]
            state = state and walk(block[block.index(statement) + 1 :], state)
            if not isinstance(parent, ast.If):
                return state, block[-1]
            statement = parent

    def _search(self, block: Sequence[ast.AST], reach: Reach) -> Reach | None:
        for statement in block:
            held, passed = reach.held, reach.passed | {statement}
            head = statement.test if isinstance(statement, ast.If) else statement
            if copy := self._copy(statement, held):
                reach = Reach(held | {copy}, passed, reach.gap)
            elif mentions(head, held) or _may_leave(head):
                if isinstance(statement, _SIMPLE):
                    own = set(own_nodes(statement))
                    self.reads |= {n: reach for n in mentions(statement, held) if n in own}
                return None
            elif not reach.gap.harm:
                reach = Reach(held, passed, reach.gap.then(self.effects.of(head)))
            if isinstance(statement, ast.If):
                arms = [
                    a for b in (statement.body, statement.orelse) if (a := self._search(b, reach))
                ]
                if not arms:
                    return None
                # An arm with harmful code closes the window there, and the other goes on.
                first, *others = [arm for arm in arms if not arm.gap.harm] or arms
                if any(arm.held != first.held for arm in others):
                    # A name that holds the value on one path only cannot be relied on to take it.
                    return None
                for arm in others:
                    first = Reach(first.held, first.passed | arm.passed, first.gap.then(arm.gap))
                reach = first
        return reach

    def _copy(self, statement: ast.AST, held: frozenset[str]) -> str:
        """`other`, if the statement is `other = variable`."""
        match assignments(statement), bound_by(statement):
            case [(target, ast.Name(source))], bound if source in held and bound == {target}:
                return target if isinstance(getattr(statement, "value", None), ast.Name) else ""
        return ""

    def closings(self) -> list[Closing]:
        found: list[Closing] = []
        passed = {statement for read in self.joined for statement in self.reads[read].passed}
        takers = set(map(self.flow.statement_of, self.joined))

        def walk(block: Sequence[ast.AST], state: _Open) -> _Open | None:
            for statement in block:
                held = state.held
                if statement in takers:
                    if not self.is_shared or isinstance(statement, ast.Return):
                        return None
                    state = _Open(held - bound_by(statement), is_taken=True)
                elif state.is_taken and not (mentions(statement, held) or _may_leave(statement)):
                    # From here on, the step that consumed the value is responsible for it.
                    continue
                elif state.is_taken or statement not in passed:
                    found.append(Closing(statement, held))
                    return None
                elif isinstance(statement, ast.If):
                    arms = [a for b in (statement.body, statement.orelse) if (a := walk(b, state))]
                    if not arms:
                        return None
                    state = _Open(arms[0].held | arms[-1].held, all(a.is_taken for a in arms))
                elif copy := self._copy(statement, held):
                    state = _Open(held | {copy}, is_taken=False)
            return state

        state, last = self._follow(walk, _Open(frozenset([self.name]), is_taken=False))
        return [*found, Closing(last, state.held, is_after=True)] if state else found


def _may_leave(node: ast.AST) -> bool:
    return any(isinstance(inner, _EXITS) for inner in own_nodes(node))
