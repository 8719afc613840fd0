"""Every model type of transformers, built from its default config on the meta device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy
from torch import nn
from transformers.models.auto import configuration_auto

import normswap
from benchmarks.census.sources import is_named_like_a_norm
from benchmarks.census.workers import judge_all, time_limit
from normswap.cli.models import build_on_meta
from normswap.recognize.modules import is_leaf_like
from normswap.recognize.probe import recognize
from normswap.swap.survey import survey


def model_types(only: Sequence[str]) -> list[str]:
    names = configuration_auto.CONFIG_MAPPING_NAMES
    return sorted(name for name in names if not only or name in only)


def count(only: Sequence[str], workers: int) -> dict[str, Any]:
    return judge_all(judge, model_types(only), workers)


def judge(model_type: str) -> dict[str, Any]:
    try:
        with time_limit():
            model = build_on_meta(configuration_auto.CONFIG_MAPPING[model_type]())
    except Exception as error:
        return {"error": type(error).__name__}
    units = fsdp_units(model)
    report = normswap.report(normswap.patch(model))
    swapped = {entry.name for entry in report.swapped}
    # A module named like a norm that the report does not mention counts against us too.
    silent = {
        type(module).__name__: recognize(module).reason
        for name, module in model.named_modules()
        if is_named_like_a_norm(type(module))
        and name not in swapped
        and is_leaf_like(module)
        and not survey(module)
    }
    grouped = {name: module for name, module in model.named_modules() if _is_group_norm(module)}
    verdict = {
        "swapped": len(swapped - set(grouped)),
        "fused": len(report.fused),
        "skipped": {**silent, **{entry.type: entry.reason for entry in report.skipped}},
        "fsdp_units": len(units[0]),
        "fsdp_same": fsdp_units(model) == units,
    }
    if grouped:
        reasons = {entry.name: entry.reason for entry in (*report.skipped, *report.sites)}
        verdict["group_norms"] = len(grouped)
        verdict["group_norms_swapped"] = len(swapped & set(grouped))
        verdict["group_norms_left"] = {
            type(module).__name__: reasons.get(name) or recognize(module).reason
            for name, module in grouped.items()
            if name not in swapped
        }
    return verdict


def fsdp_units(model: nn.Module) -> list[list[str]]:
    """The modules that accelerate's `transformer_based_wrap` selects, for FSDP 1 and for FSDP 2."""
    plugin = FullyShardedDataParallelPlugin(
        auto_wrap_policy="transformer_based_wrap", sync_module_states=False
    )
    second = fsdp2_prepare_auto_wrap_policy(plugin, model)
    plugin.set_auto_wrap_policy(model)
    modules = list(model.named_modules())
    return [
        [name for name, module in modules if plugin.auto_wrap_policy(module, False, 0)],
        [name for name, module in modules if second(module)],
    ]


def _is_group_norm(module: nn.Module) -> bool:
    is_named = "GroupNorm" in type(module).__name__ and is_leaf_like(module)
    return is_named or isinstance(module, nn.GroupNorm)
