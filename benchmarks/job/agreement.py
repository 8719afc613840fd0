"""Whether a peer trained the job that stock did.

All start from the same weights and see the same tokens. What may differ is their rounding and, for
compiled blocks, Unsloth and unpadded blocks, dropout's masks. With random weights a wrong forward
moves the loss but little, and a wrong backward not at once, so the first step is held to more than
the rest. Unpadding starts later, and its backward shows in the gradients' mean norm.
"""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import Any

from benchmarks.job.jobs import JOBS

TOLERANCES = {
    "first loss": 1e-3,
    "any loss": 0.01,
    "mean loss": 0.02,
    "first gradient norm": 0.05,
    "mean gradient norm": 0.05,
}
"""As fractions of stock's figure."""

_NOISY = {job.label for job in JOBS if job.noisy}


def gaps(row: dict[str, Any], stock: dict[str, Any]) -> dict[str, float]:
    """How far `row` lies from `stock`. Of a noisy job's losses, only the mean tells anything."""
    losses, norms = (_relative(row[key], stock[key]) for key in ("losses", "gradient_norms"))
    if row["job"] in _NOISY:
        found = {"mean loss": _of_means(row["losses"], stock["losses"])}
    else:
        found = {"first loss": losses[0], "any loss": max(losses)}
    return found | {
        "first gradient norm": norms[0],
        "mean gradient norm": _of_means(row["gradient_norms"], stock["gradient_norms"]),
    }


def faults(row: dict[str, Any], stock: dict[str, Any]) -> list[str]:
    return [
        f"{name} is off by {gap:.2%}, where {TOLERANCES[name]:.2%} is allowed"
        for name, gap in gaps(row, stock).items()
        if gap > TOLERANCES[name]
    ]


def _of_means(values: Sequence[float], references: Sequence[float]) -> float:
    return _relative([statistics.fmean(values)], [statistics.fmean(references)])[0]


def _relative(values: Sequence[float], references: Sequence[float]) -> list[float]:
    """A NaN counts as infinitely far, because `max` and `>` would pass over it."""
    pairs = zip(values, references, strict=True)
    found = [abs(value / reference - 1) if reference else math.inf for value, reference in pairs]
    return [math.inf if math.isnan(gap) else gap for gap in found]
