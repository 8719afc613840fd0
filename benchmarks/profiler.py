"""GPU time: the sum of a step's kernel times."""

from __future__ import annotations

import statistics
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

Steps = Mapping[str, Callable[[], Any]]


def mark() -> None:
    """Launches a kernel that marks the end of a step in the trace."""
    torch.cuda._sleep(1)


def between_marks(profile: torch.profiler.profile) -> list[Counter[str]]:
    """Microseconds by kernel: up to the first mark, up to each further one, and after the last."""
    sums: list[Counter[str]] = [Counter()]
    for event in sorted(profile.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        if event.device_type() == torch.autograd.DeviceType.CUDA and not event.is_user_annotation():
            if "spin_kernel" in event.name():
                sums.append(Counter())
            else:
                sums[-1][event.name()] += event.duration_ns() / 1e3
    return sums


def kernel_microseconds(steps: Steps, rounds: int) -> dict[str, list[Counter[str]]]:
    """For each step and each of some interleaved rounds, its time by kernel."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        # The profiler may miss its first kernels.
        for step in [next(iter(steps.values())), *[*steps.values()] * rounds]:
            step()
            mark()
        torch.cuda.synchronize()
    timed = between_marks(profile)[-1 - rounds * len(steps) : -1]
    return {name: timed[i :: len(steps)] for i, name in enumerate(steps)}


def gpu_microseconds(steps: Steps, rounds: int = 5) -> dict[str, float]:
    """Each step's median."""
    kernels = kernel_microseconds(steps, rounds)
    return {name: statistics.median(one.total() for one in runs) for name, runs in kernels.items()}


def beside_floor(case: dict[str, Any], steps: Steps, calls: int) -> dict[str, Any]:
    """The result row of `case`, whose steps each make `calls` calls. Prints their scores."""
    times = {name: round(us / calls, 2) for name, us in gpu_microseconds(steps).items()}
    scores = {n: round(100 * times["floor"] / us) for n, us in times.items() if n != "floor"}
    print(*case.values(), times["floor"], scores, flush=True)
    return {**case, "microseconds": times}
