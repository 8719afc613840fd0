"""The line of `normswap bench` on `replay=True`: what it gained, or that it is worth trying."""

from __future__ import annotations

from collections import Counter

import torch
from torch import nn

from normswap.cli.advice import NOISE
from normswap.cli.timing import Step
from normswap.reasons import Reason
from normswap.swap.reporting import report

_BUSY = 0.7
"""If the GPU works for a larger share of a step, copying the weights costs most of the gain."""


def measured(model: nn.Module, seconds: float, without: float) -> str:
    entries = [entry for entry in report(model).sites if entry.computes == "replay"]
    found = [None if e.backend == "graph" else e.reason or Reason.NOT_RUN for e in entries]
    line = f"{found.count(None)} of {len(found)} blocks were replayed"
    for reason, _ in Counter(filter(None, found)).most_common(1):
        line += f"; of the others, {reason}"
    verdict = "pays" if None in found and without / seconds >= NOISE else "does not pay"
    return f"Replay {verdict}: {without / seconds:.2f} times as fast as patched alone. {line}."


def foreseen(step: Step, seconds: float, device: str) -> str:
    """`seconds` is the wall time of `step`. The line is empty if the GPU is busy enough."""
    return suggestion(_gpu_seconds(step) / seconds) if device == "cuda" else ""


def suggestion(busy: float) -> str:
    # A profiler that cannot trace the card reports no kernel at all.
    if not 0 < busy < _BUSY:
        return ""
    return (
        f"The GPU works for {busy:.0%} of the patched step and waits for Python in the rest, "
        "so replay may pay; measure it with --checkpointing --replay."
    )


def _gpu_seconds(step: Step) -> float:
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        step()
        torch.cuda.synchronize()
    return 1e-6 * sum(event.self_device_time_total for event in profile.key_averages())
