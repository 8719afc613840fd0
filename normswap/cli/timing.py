"""Timing variants of one model against each other, for `normswap bench` and the benchmarks."""

from __future__ import annotations

import contextlib
import copy
import gc
import random
import statistics
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import torch
from torch import nn

from normswap.cli import checkpointing
from normswap.patched import subclass
from normswap.recognize.modules import original_class
from normswap.swap.survey import survey

Step = Callable[[], Any]


def environment() -> dict[str, str]:
    """The card and the versions that a figure was measured with."""
    found = {"card": torch.cuda.get_device_name() if torch.cuda.is_available() else "cpu"}
    for name in ("torch", "triton", "transformers"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            found[name] = metadata.version(name)
    return found


def seconds(step: Step, repeats: int = 1) -> float:
    """Wall time per call, from an idle device to an idle device."""
    synchronize = torch.cuda.synchronize if torch.cuda.is_available() else lambda: None
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    synchronize()
    return (time.perf_counter() - start) / repeats


def interleaved(
    steps: Mapping[str, Step], rounds: int, repeats: int = 1, tick: Step = lambda: None
) -> dict[str, float]:
    """Each step's median time. The steps are interleaved, so drift affects all equally."""
    times: dict[str, list[float]] = {name: [] for name in steps}
    order = random.Random(0)
    for _ in range(rounds):
        # The card's clocks and the CPU's caches depend on what ran just before.
        for name in order.sample(list(steps), len(steps)):
            times[name].append(seconds(steps[name], repeats))
            tick()
    return {name: statistics.median(values) for name, values in times.items()}


def peak_bytes(step: Step) -> int:
    """The most GPU memory that is allocated during `step`."""
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def pool_bytes(key: str = "total_size") -> int:
    """The memory that CUDA graphs keep for themselves, or with "allocated_size" its tensors'."""
    segments = torch.cuda.memory_snapshot() if torch.cuda.is_available() else []
    return sum(segment[key] for segment in segments if any(segment["segment_pool_id"]))


def with_pools(allocated: int) -> int:
    """A replay also uses memory that the allocator counts as free."""
    return allocated + pool_bytes() - pool_bytes("allocated_size")


def warm_up(step: Step) -> int:
    """Returns what replay's pool adds to the memory.

    A block is captured in its third pass; by its sixth if it is nested and has strided gradients.
    """
    gc.collect()
    torch.cuda.empty_cache()
    before = with_pools(0)
    seconds(step, repeats=6)
    return with_pools(0) - before


def twin(model: nn.Module) -> nn.Module:
    """A copy of the modules that shares the parameters, so that a variant costs no memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def without_norms(model: nn.Module) -> nn.Module:
    """Makes each norm the identity, in place. A step of this model is the ceiling."""
    for norm, finding in survey(model).items():
        if not finding.reason:
            subclass.set_class(norm, original_class(norm))
            norm.forward = lambda *args, **kwargs: [*args, *kwargs.values()][0]
    return model


def blocks(model: nn.Module) -> list[nn.Module]:
    """The repeated layers: the outermost members of lists that hold norms and linear maps."""
    members = [m for owner in model.modules() if isinstance(owner, nn.ModuleList) for m in owner]
    found = [m for m in members if any(p.ndim > 1 for p in m.parameters()) and survey(m)]
    inner = {m for outer in found for m in outer.modules() if m is not outer}
    return [m for m in found if m not in inner]


def compile_blocks(model: nn.Module) -> nn.Module:
    """Compiles each block, in place. Turn checkpointing on first, if it is wanted."""
    for block in blocks(model):
        if checkpointed := checkpointing.layers(block):
            for layer in checkpointed:
                checkpointing.compile_inside(layer)
        else:
            block.compile()
    return model
