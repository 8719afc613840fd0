"""The three steps around the grouped matmuls, each as kernels and as a formula in PyTorch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normswap.experts.gate import ExpertGate, expert_gate
from normswap.experts.launcher import launch, shares
from normswap.spec import Kernel


class Operands(NamedTuple):
    """A step reads `x + more + bias`, with a bias for each expert and a weight for each choice."""

    x: Any
    more: Any = None
    bias: Any = None
    weights: Any = None

    def total(self, routing: Any) -> Tensor:
        value = self.x.float()
        if self.more is not None:
            value = value + self.more.masked_fill(value.isinf(), 0)
        return value if self.bias is None else value + self.bias.float()[routing.experts.long()]


class Gradients(NamedTuple):
    """The gradient of a step's result, and `more` from its second consumer if there is one."""

    y: Tensor
    more: Tensor | None = None


@dataclass
class Step:
    """`dtype` is the result's. `routing` is a `Routing`, or `None` for one row a token."""

    kernel: Kernel
    dtype: torch.dtype

    def kept(self, given: Operands, wanted: Operands) -> Operands:
        """The operands to save for the `wanted` gradients."""
        return Operands(None)

    def forward(self, routing: Any, given: Operands) -> Tensor:
        raise NotImplementedError

    def backward(
        self, routing: Any, kept: Operands, dy: Gradients, dx: Tensor, for_weights: bool
    ) -> Tensor | None:
        """Writes `dx`, and returns partial sums of the routing weights' gradient."""
        raise NotImplementedError

    def formula(self, routing: Any, given: Operands) -> Tensor:
        raise NotImplementedError


@dataclass
class SpreadStep(Step):
    """Gathers the tokens into rows that are sorted by expert."""

    def forward(self, routing: Any, given: Operands) -> Tensor:
        (tokens, width), rows = given.x.shape, len(routing.place)
        out = given.x.new_empty((rows, width), dtype=self.dtype)
        sizes = (tokens, width, rows // tokens)
        launch("spread", self.kernel, sizes, out=out, y=given.x, place=routing.place)
        return out

    def backward(
        self, routing: Any, kept: Operands, dy: Gradients, dx: Tensor, for_weights: bool
    ) -> None:
        sizes = (*dx.shape, len(dy.y) // len(dx))
        launch("collect", self.kernel, sizes, out=dx, x=dy.y, more=dy.more, place=routing.place)

    def formula(self, routing: Any, given: Operands) -> Tensor:
        choices = len(routing.order) // len(given.x)
        return given.x.float().repeat_interleave(choices, 0)[routing.order]


@dataclass
class GateStep(Step):
    gate: ExpertGate

    def kept(self, given: Operands, wanted: Operands) -> Operands:
        return given

    def _launch(self, routing: Any, given: Operands, out: Tensor, **others: Any) -> None:
        sizes = (len(out), given.x.shape[1] // self.gate.parts, self.gate)
        tensors = {"out": out, "order": routing.order, "experts": routing.experts}
        launch("gate", self.kernel, sizes, **tensors, **given._asdict(), **others)

    def forward(self, routing: Any, given: Operands) -> Tensor:
        rows, width = given.x.shape
        out = given.x.new_empty((rows, width // self.gate.parts), dtype=self.dtype)
        self._launch(routing, given, out)
        return out

    def backward(
        self, routing: Any, kept: Operands, dy: Gradients, dx: Tensor, for_weights: bool
    ) -> Tensor | None:
        dweights = shares(kept.weights, dy.y.shape[1]) if for_weights else None
        self._launch(routing, kept, dx, y=dy.y, more_y=dy.more, dweights=dweights)
        return dweights

    def formula(self, routing: Any, given: Operands) -> Tensor:
        value = given.total(routing)
        if self.gate.has_kink and given.more is None:
            value = value.to(given.x.dtype).float()
        value = expert_gate(self.gate, value)[-1]
        return value if given.weights is None else value * given.weights[routing.order, None]


@dataclass
class CollectStep(Step):
    """Sums each token's rows, times their routing weights."""

    tokens: int

    def kept(self, given: Operands, wanted: Operands) -> Operands:
        return given if wanted.weights else Operands(None, weights=given.weights)

    def _launch(
        self, name: str, routing: Any, given: Operands, rows: Tensor, **others: Any
    ) -> None:
        sizes = (self.tokens, rows.shape[1], len(rows) // self.tokens)
        others |= {"place": routing.place, "experts": routing.experts} if routing else {}
        launch(name, self.kernel, sizes, **given._asdict(), **others)

    def forward(self, routing: Any, given: Operands) -> Tensor:
        out = given.x.new_empty((self.tokens, given.x.shape[1]), dtype=self.dtype)
        self._launch("collect", routing, given, given.x, out=out)
        return out

    def backward(
        self, routing: Any, kept: Operands, dy: Gradients, dx: Tensor, for_weights: bool
    ) -> Tensor | None:
        dweights = shares(kept.weights, dx.shape[1]) if for_weights else None
        self._launch("spread", routing, kept, dx, out=dx, y=dy.y, dweights=dweights)
        return dweights

    def formula(self, routing: Any, given: Operands) -> Tensor:
        value = given.total(routing)[routing.place if routing else ...]
        value = value if given.weights is None else value * given.weights[:, None]
        return value.unflatten(0, (self.tokens, -1)).sum(1)
