"""The gate between the two matmuls of experts: its description, and its formula in PyTorch."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from normswap.reference import ACTIVATIONS


class GateNumbers(NamedTuple):
    """`None` leaves a number out. With `alpha`, SiLU is `x * sigmoid(alpha * x)`."""

    alpha: float | None = None
    offset: float | None = None
    gate_low: float | None = None
    gate_high: float | None = None
    result_low: float | None = None
    result_high: float | None = None
    up_low: float | None = None
    up_high: float | None = None


class ExpertGate(NamedTuple):
    """`clamp(function(clamp(gate))) * (clamp(up) + offset)`, between the matmuls of experts.

    Attributes:
        layout: how a row holds `gate` and `up`: "halves", "interleaved", or "whole" with no `up`.
        function: an `Activation`, "relu2" for a squared ReLU, or "identity".
    """

    layout: str
    function: str
    is_up_first: bool = False
    numbers: GateNumbers = GateNumbers()

    @property
    def parts(self) -> int:
        return 1 if self.layout == "whole" else 2

    @property
    def has_kink(self) -> bool:
        return self.function == "relu" or any(bound is not None for bound in self.numbers[2:])


def expert_gate(formula: ExpertGate, x: Tensor) -> tuple[Any, ...]:
    """What its clamps read (the gate, the activated gate, `up`), the clamped gate, the result."""

    def clamp(value: Tensor, low: float | None, high: float | None) -> Tensor:
        return value if low is None and high is None else value.clamp(low, high)

    n, gate, up = formula.numbers, x, None
    if formula.parts > 1:
        pair = x.chunk(2, -1) if formula.layout == "halves" else (x[..., ::2], x[..., 1::2])
        gate, up = pair[::-1] if formula.is_up_first else pair
    activated = bounded = clamp(gate, n.gate_low, n.gate_high)
    if n.alpha is not None:
        activated = bounded * torch.sigmoid(bounded * n.alpha)
    elif formula.function == "relu2":
        activated = bounded.relu().square()
    elif formula.function != "identity":
        activated = ACTIVATIONS[formula.function](bounded)  # type: ignore[index]
    result = clamp(activated, n.result_low, n.result_high)
    if up is not None:
        result = result * (clamp(up, n.up_low, n.up_high) + (n.offset or 0))
    return gate, activated, up, bounded, result
