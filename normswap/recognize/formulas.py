"""What some code computes, for as long as all that it was seen to read stays the same."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

from torch import Tensor

from normswap.layout import TensorMetas
from normswap.recognize.guard import Guard
from normswap.recognize.record import Grammar, Program, Refusal, record
from normswap.recognize.sandbox import Sandbox
from normswap.runtime.autograd import needs_backward
from normswap.runtime.cache import remember
from normswap.runtime.modes import autocast_dtype

T = TypeVar("T")
Code = Callable[[Sandbox, dict[str, Tensor]], Any]

_FORMULAS_PER_KIND = 64


class Formula:
    """It is shared by all code for which its guard holds, such as the same norm in each layer.

    A call of another rank or dtype may take another branch and read more. The guard then grows,
    and a module that fails the new conditions gets a formula of its own.

    Attributes:
        check: takes the code's root object. It returns what `fetch` names, or `None`.
        holds: the same without reading those, which may run a parametrisation.
        routes: the callers' cached routes.
    """

    fetch: tuple[str | None, ...] = (None,)

    def __init__(self) -> None:
        self.guard = Guard()
        self.check = self.holds = self.guard.compile()
        self.routes: dict[Hashable, Any] = {}
        self._solved: dict[Hashable, Any] = {}

    def record(
        self,
        root: object,
        code: Code,
        inputs: TensorMetas,
        grammar: Grammar,
        given: Mapping[str, object] = {},
        count: int = 1,
    ) -> Program:
        """An input whose name is an expression, such as `m.weight`, stands in for that tensor."""

        def forward(tensors: dict[str, Tensor]) -> Any:
            return Sandbox(root, self.guard, {**tensors, **given}).run(
                lambda box: code(box, tensors)
            )

        before = len(self.guard)
        try:
            return record(forward, inputs, grammar, count)
        finally:
            if len(self.guard) > before:
                self.check, self.holds = self.guard.compile(self.fetch), self.guard.compile()

    def solved(self, key: Hashable, solve: Callable[[], T]) -> T:
        """`solve()`, remembered along with its refusal."""
        if (found := self._solved.get(key)) is None:
            try:
                found = solve()
            except Refusal as refusal:
                found = str(refusal)
            remember(self._solved, key, found)
        if isinstance(found, str):
            raise Refusal(found)
        return found

    def saved(
        self, inputs: TensorMetas, record: Callable[[TensorMetas], Program]
    ) -> frozenset[str]:
        """The inputs that the code saves for its backward, which depends on `requires_grad`."""
        if not needs_backward(inputs):
            return frozenset()
        key = ("saved", *inputs.items(), autocast_dtype(next(iter(inputs.values())).device.type))
        return self.solved(key, lambda: record(inputs).saved)


def all_trained(inputs: TensorMetas) -> TensorMetas:
    """A formula is solved once, whichever of its inputs need a gradient."""
    return {name: meta._replace(requires_grad=True) for name, meta in inputs.items()}


F = TypeVar("F", bound=Formula)


def find(
    known: list[F],
    root: object,
    make: Callable[[], F],
    fits: Callable[[F], bool] = bool,
    probe: Callable[[F], object] = bool,
) -> F:
    """The formula among `known` that holds for `root`, or a new one.

    An empty guard holds for any root, so `probe` runs a new formula before it is shared.
    """
    for formula in known:
        if fits(formula) and formula.holds(root) is not None:
            return formula
    formula = make()
    with contextlib.suppress(Refusal):
        probe(formula)
    known[:] = [formula, *known[: _FORMULAS_PER_KIND - 1]]
    return formula
