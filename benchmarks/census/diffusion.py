"""Every model class of diffusers, built from its default arguments on the meta device."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

import diffusers
import torch
from torch import nn

import normswap
from benchmarks.census.sites import outcome
from benchmarks.census.workers import judge_all, time_limit
from normswap.cli import checklist
from normswap.fuse.fusions import FUSIONS, gated, rotary
from normswap.recognize.modules import is_leaf_like, original_class
from normswap.recognize.probe import recognize

_NORM_NAME = re.compile(r"Norm(?!al|ed)|_norm")
_OTHER_FAMILY = re.compile(r"BatchNorm|InstanceNorm|WeightNorm")


def count(only: Sequence[str], workers: int) -> dict[str, Any]:
    diffusers.logging.set_verbosity(diffusers.logging.CRITICAL)
    names = [name for name in dir(diffusers.models) if not only or name in only]
    return judge_all(judge, sorted(filter(_is_model_class, names)), workers)


def _is_model_class(name: str) -> bool:
    cls, base = getattr(diffusers.models, name), diffusers.ModelMixin
    return isinstance(cls, type) and issubclass(cls, base) and cls is not base


def judge(class_name: str) -> dict[str, Any]:
    try:
        with time_limit(), torch.device("meta"):
            model = getattr(diffusers.models, class_name)()
    except Exception as error:
        return {"error": type(error).__name__}
    report = normswap.report(normswap.patch(model))
    swapped = {entry.name for entry in report.swapped}
    listed = [*report.skipped, *[entry for entry in report.sites if entry.computes == "GroupNorm"]]
    reasons = {entry.name: entry.reason for entry in listed}
    modules = dict(model.named_modules())
    wrappers = {name.rpartition(".")[0] for name in swapped}
    # A module named like a norm that the report does not mention counts against us too.
    left = {
        name: reasons.get(name) or recognize(module).reason
        for name, module in modules.items()
        if name not in swapped
        and (name in reasons or (_is_named_like_a_norm(module) and name not in wrappers))
    }
    sites = [entry for entry in report.sites if entry.computes != "GroupNorm"]
    return {
        "norms": len(swapped) + len(left),
        "swapped": len(swapped),
        "fused": len(report.fused),
        "skipped": {type(modules[name]).__name__: reason for name, reason in left.items()},
        "sites": Counter(entry.computes for entry in sites if not entry.reason),
        "sites_left": Counter(f"{e.computes}: {e.reason}" for e in sites if e.reason),
        "failed_checks": _failed_checks(model, swapped),
    }


def _failed_checks(model: nn.Module, swapped: set[str]) -> dict[str, str]:
    """A worker checks one norm of each class and formula, and each function of a site."""
    failed = {}
    for item in checklist.distinct_items(model):
        if item.computes in (rotary.FUSION.name, gated.FUSION.name):
            key = item.key
        elif item.name in swapped and item.computes not in [f.name for f in FUSIONS]:
            key = (original_class(model.get_submodule(item.name)), item.computes)
        else:
            continue
        if reason := outcome(item, key):
            failed[item.name] = reason
    return failed


def _is_named_like_a_norm(module: nn.Module) -> bool:
    name = type(module).__name__
    return bool(_NORM_NAME.search(name) and not _OTHER_FAMILY.search(name) and is_leaf_like(module))
