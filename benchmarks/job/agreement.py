"""Whether a peer trained the job that stock did.

All start from the same weights and see the same tokens. What may differ is their rounding and, for
compiled blocks and Unsloth, dropout's masks. With random weights a wrong forward moves the loss
but little, and a wrong backward not at once, so the first step is held to more than the rest.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

TOLERANCES = {"first loss": 1e-3, "first gradient norm": 0.05, "any loss": 0.01}
"""As fractions of stock's figure."""


def gaps(row: dict[str, Any], stock: dict[str, Any]) -> dict[str, float]:
    """For each key of `TOLERANCES`, how far `row` lies from `stock`."""
    losses = _relative(row["losses"], stock["losses"])
    norms = _relative(row["gradient_norms"], stock["gradient_norms"])
    return {"first loss": losses[0], "first gradient norm": norms[0], "any loss": max(losses)}


def faults(row: dict[str, Any], stock: dict[str, Any]) -> list[str]:
    return [
        f"{name} is off by {gap:.2%}, where {TOLERANCES[name]:.2%} is allowed"
        for name, gap in gaps(row, stock).items()
        if gap > TOLERANCES[name]
    ]


def _relative(values: Sequence[float], references: Sequence[float]) -> list[float]:
    """A NaN counts as infinitely far, because `max` and `>` would pass over it."""
    pairs = zip(values, references, strict=True)
    found = [abs(value / reference - 1) if reference else math.inf for value, reference in pairs]
    return [math.inf if math.isnan(gap) else gap for gap in found]
