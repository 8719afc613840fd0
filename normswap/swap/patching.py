"""`patch` and `unpatch`.

Everything that can fail happens while the changes are planned; only then is the model touched.
All state lives on the modules, in the attributes named in `STATE`.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from normswap.spec import Kernel, as_kernel
from normswap.swap import classes, residual, sharing
from normswap.swap import exclude as exclusions
from normswap.swap.exclude import Rule
from normswap.swap.inplace import InputGuard, children_with_changed_input
from normswap.swap.norms import Binding, kind_of, norm_class
from normswap.swap.reporting import report
from normswap.swap.survey import SHADOWED, Finding, survey

Model = TypeVar("Model", bound=nn.Module)

STATE = ("_normswap", "_normswap_excluded", "_normswap_rules", "_normswap_block")

logger = logging.getLogger("normswap")


@dataclass
class _Change:
    cls: type[nn.Module] | None = None
    state: dict[str, Any] = field(default_factory=dict)


def patch(
    model: Model,
    *,
    kernel: Kernel | str = "auto",
    fuse: bool = True,
    exclude: Rule | Iterable[Rule] = (),
    strict: bool = False,
) -> Model:
    """Swaps the norms of `model` for fused kernels, in place, and returns it.

    Args:
        kernel: `"auto"` for the fastest correct path, `"triton"` or `"pytorch"`.
        fuse: also fuse residual adds and autocast's copies into the norms.
        exclude: classes, or glob patterns for any tail of a module's dotted name. They cover
            all beneath a match, and add up over calls until `unpatch`.
        strict: raise, before anything changes, if a norm is skipped or there is none.
    """
    for complaint in apply(model, kernel, fuse, exclude, strict):
        warnings.warn(complaint, stacklevel=2)
    if is_rank_zero() and logger.isEnabledFor(logging.INFO):
        logger.info(report(model).summary)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch` exactly, in place, and returns `model`."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    for module in model.modules():
        _commit(module, _Change())
    return model


def is_rank_zero() -> bool:
    distributed = torch.distributed
    return not (
        distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
    )


def apply(
    model: nn.Module, kernel: Kernel | str, fuse: bool, exclude: Rule | Iterable[Rule], strict: bool
) -> list[str]:
    """Patches `model`, and returns what to warn about."""
    kernel, new_rules = as_kernel(kernel), exclusions.as_rules(exclude)
    findings = survey(model)
    changes = {module: _Change() for module in model.modules()}
    excluded = _plan_exclusions(model, new_rules, changes)
    findings = {module: f for module, f in findings.items() if module not in excluded}
    skipped = [finding for finding in findings.values() if finding.reason]
    norms = {module: f for module, f in findings.items() if not f.reason}

    used = exclusions.match(model, new_rules)[1]
    complaints = [f"normswap: exclude {r!r} matches no module." for r in new_rules if r not in used]
    if strict and skipped:
        lines = [f"  {finding.name}: {finding.reason}" for finding in skipped[:10]]
        raise ValueError("\n".join([f"strict=True, but {len(skipped)} norms are skipped:", *lines]))
    if not norms:
        nothing = f"no norm was swapped in {type(model).__name__}"
        if strict:
            raise ValueError(f"strict=True, but {nothing}.")
        complaints.append(f"normswap: {nothing}; print normswap.report(model) to see why.")

    _plan_norms(model, norms, kernel, sharing.Readers(model) if fuse else None, changes)
    if fuse:
        for module in model.modules():
            if module not in excluded:
                _plan_block(module, norms, changes[module])
    for module, change in changes.items():
        _commit(module, change)
    return complaints


def _plan_exclusions(
    model: nn.Module, new_rules: tuple[Rule, ...], changes: dict[nn.Module, _Change]
) -> set[nn.Module]:
    """Rules stay with the module that was patched, to cover what is added beneath it later."""
    for module, change in changes.items():
        rules = vars(module).get("_normswap_rules", ()) + (new_rules if module is model else ())
        if rules:
            change.state["_normswap_rules"] = rules = tuple(dict.fromkeys(rules))
            for inner, rule in exclusions.match(module, rules)[0].items():
                label = rule.__name__ if isinstance(rule, type) else repr(rule)
                changes[inner].state["_normswap_excluded"] = f"excluded by {label}"
        if "_normswap_excluded" in vars(module):
            change.state["_normswap_excluded"] = module._normswap_excluded
    return {module for module, change in changes.items() if "_normswap_excluded" in change.state}


def _plan_norms(
    model: nn.Module,
    norms: dict[nn.Module, Finding],
    kernel: Kernel,
    readers: sharing.Readers | None,
    changes: dict[nn.Module, _Change],
) -> None:
    spoiled: dict[type, set[str]] = {}
    needs_copy: set[nn.Module | None] = set()
    for parent in model.modules():
        if any(child in norms for child in parent.children()):
            base = classes.original_class(parent)
            if base not in spoiled:
                spoiled[base] = children_with_changed_input(base.forward)
            needs_copy.update(parent._modules.get(name) for name in spoiled[base])
    for module, finding in norms.items():
        if finding.form is not None:
            before = vars(module).get("_normswap")
            guard = before.guard if before else InputGuard(module in needs_copy)
            binding = Binding(kernel, readers, guard)
            binding.adopt(finding.form)
            if before and before.kernel is kernel:
                binding.reason = before.reason
            original: Any = classes.original_class(module)
            changes[module].cls = norm_class(original, kind_of(finding.form))
            changes[module].state["_normswap"] = binding


def _plan_block(module: nn.Module, norms: dict[nn.Module, Finding], change: _Change) -> None:
    names = tuple(
        name
        for name, child in module._modules.items()
        if child is not None and child in norms and (norms[child].form or residual.takes_add(child))
    )
    if not names:
        return
    cls, outcome = residual.analyze(classes.original_class(module), names)
    reasons = {**outcome.refused, **dict.fromkeys(outcome.fused, "")}
    if classes.is_shadowed(module):
        cls, reasons = None, {name: reason or SHADOWED for name, reason in reasons.items()}
    change.cls = cls
    if reasons:
        change.state["_normswap_block"] = reasons


def _commit(module: nn.Module, change: _Change) -> None:
    classes.set_class(module, change.cls or classes.original_class(module))
    sharing.unhook(module)
    for name in STATE:
        vars(module).pop(name, None)
    vars(module).update(change.state)
