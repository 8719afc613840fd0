"""The line of `normswap bench` on replay: which blocks it took, and what it gained."""

from __future__ import annotations

from collections import Counter

from torch import nn

from normswap.cli.advice import NOISE
from normswap.reasons import Reason
from normswap.swap.reporting import report


def taken(model: nn.Module) -> str:
    """Empty if replay is off, or finds no block."""
    found = _outcomes(model)
    line = f"{found.count(None)} of {len(found)} blocks were replayed"
    for reason, _ in Counter(filter(None, found)).most_common(1):
        line += f"; of the others, {reason}"
    return f"{line}." if found else ""


def measured(model: nn.Module, seconds: float, without: float) -> str:
    verdict = "pays" if None in _outcomes(model) and without / seconds >= NOISE else "does not pay"
    gain = f"Replay {verdict}: {without / seconds:.2f} times as fast as patched alone."
    return f"{gain} {taken(model)}".rstrip()


def _outcomes(model: nn.Module) -> list[object]:
    entries = [entry for entry in report(model).sites if entry.computes == "replay"]
    return [e.reason or (None if e.backend == "graph" else Reason.NOT_RUN) for e in entries]
