"""Turning normswap on in every trainer of this process, for `normswap run`."""

from __future__ import annotations

from types import ModuleType

from torch import nn

import normswap
from normswap.cli import settings
from normswap.integrations import accelerator, hf_trainer, lightning
from normswap.patcher import Patcher
from normswap.swap.patching import rank
from normswap.swap.reporting import Report


class _Callback(Patcher, hf_trainer.Hooks, lightning.Hooks):
    """`NormSwap` without Lightning's base class, which the program may never import."""


class _LoopCallback(_Callback):
    """A loop also prepares losses and small heads. `run` says at the end if nothing was patched."""

    expects_norm = False


def _record(model: nn.Module, report: Report) -> None:
    """Leaves the model's report for the first process to print."""
    # A model with inline norms only has no swapped norm, but has sites that are not left alone.
    if not report.swapped and all(site.reason and not site.backend for site in report.sites):
        return
    line = report.summary
    if any(entry.backend for entry in report.swapped):
        line += f"; {sum(entry.backend == 'triton' for entry in report.swapped)} ran on Triton"
    if not (has_run := any(entry.backend for entry in (*report.swapped, *report.sites))):
        line += "; as patched, since no call was seen"
    table = str(report).partition("\n")[2]
    record = {"rank": rank(), "line": line, "table": table, "has_run": has_run}
    settings.ending().leave(str(id(model)), record)


def attach(module: ModuleType) -> None:
    """`module` is one of `watch.TRAINERS`, and has just been imported."""
    Patcher.listener = _record
    options = settings.options()
    if module.__name__.startswith("transformers."):
        hf_trainer.attach(module.Trainer, lambda: _Callback(**options))
    elif module.__name__.startswith("accelerate."):
        accelerator.attach(module.Accelerator, lambda: _LoopCallback(**options))
    elif module.__name__.endswith(".fabric"):
        lightning.attach_to_fabric(module.Fabric, lambda: _LoopCallback(**options))
    else:
        lightning.attach_to_trainer(module.Trainer, lambda: normswap.NormSwap(**options))
