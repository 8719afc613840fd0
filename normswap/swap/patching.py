"""`patch` and `unpatch`.

Everything that can fail happens while the changes are planned; only then is the model touched.
All state lives on the modules, in the attributes named in `STATE`.
"""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn

from normswap.fuse import rewrite
from normswap.fuse.marks import Kind, Role
from normswap.fuse.sites import takes_add
from normswap.fuse.state import Sites
from normswap.integrations import peft
from normswap.recognize.modules import core_class, original_class
from normswap.spec import Kernel, as_kernel
from normswap.swap import adapters, blocks, classes, forwards, sharing, targets
from normswap.swap import exclude as exclusions
from normswap.swap.exclude import Rule
from normswap.swap.inplace import InputGuard, children_with_changed_input
from normswap.swap.norms import Binding, kind_of, norm_class
from normswap.swap.reporting import report
from normswap.swap.survey import Finding, has_code, survey
from normswap.torch_internals import children_of

Target = TypeVar("Target")

STATE = (
    "_normswap",
    "_normswap_excluded",
    "_normswap_rules",
    "_normswap_block",
    "_normswap_places_left",
    "_normswap_scope",
    rewrite.STATE,
    adapters.STATE,
)

logger = logging.getLogger("normswap")


@dataclass
class _Change:
    cls: type[nn.Module] | None = None
    state: dict[str, Any] = field(default_factory=dict)
    drops_input: bool = False


def patch(
    model: Target,
    *,
    kernel: Kernel | str = "auto",
    fuse: bool = True,
    exclude: Rule | Iterable[Rule] = (),
    strict: bool = False,
    recompute: bool = False,
) -> Target:
    """Swaps the norms of `model` for fused kernels, in place, and returns it.

    Args:
        model: a module, or an object that holds some in its attributes: a trainer, a pipeline.
        kernel: `"auto"` for the fastest correct path, `"triton"` or `"pytorch"`.
        fuse: also take the element-wise work beside the norms.
        exclude: classes, or glob patterns for any tail of a module's dotted name. They cover
            all beneath a match, and add up over calls until `unpatch`.
        strict: raise, before anything changes, if a norm is skipped or there is none.
        recompute: linear layers do not keep a fused kernel's output for their backward.
    """
    for complaint in apply(model, kernel, fuse, exclude, strict, recompute):
        warnings.warn(complaint, stacklevel=2)
    if is_rank_zero() and logger.isEnabledFor(logging.INFO):
        logger.info(report(model).summary)
    return model


def unpatch(model: Target) -> Target:
    """Undoes `patch` exactly, in place, and returns `model`."""
    for module in targets.as_module(model).modules():
        _commit(module, _Change())
    return model


def is_rank_zero() -> bool:
    distributed = torch.distributed
    return not (
        distributed.is_available() and distributed.is_initialized() and distributed.get_rank()
    )


def apply(
    target: object,
    kernel: Kernel | str,
    fuse: bool,
    exclude: Rule | Iterable[Rule],
    strict: bool,
    recompute: bool = False,
) -> list[str]:
    """Patches `target`, and returns what to warn about."""
    model, new_rules = targets.as_module(target), exclusions.as_rules(exclude)
    if recompute and not fuse:
        raise ValueError("recompute=True needs fuse=True.")
    plan = _Plan(model, as_kernel(kernel), recompute)
    plan.exclusions(new_rules)
    findings = {module: f for module, f in survey(model).items() if module not in plan.excluded}
    plan.norms(findings)
    inline = plan.fusions(findings) if fuse else set()

    used = exclusions.match(model, new_rules).used
    complaints = [f"normswap: exclude {r!r} matches no module." for r in new_rules if r not in used]
    skipped = [
        f
        for module, f in findings.items()
        if f.reason and not f.is_grouped and module not in inline
    ]
    if strict and skipped:
        lines = [f"  {finding.name}: {finding.reason}" for finding in skipped[:10]]
        raise ValueError("\n".join([f"strict=True, but {len(skipped)} norms are skipped:", *lines]))
    if not inline and all(finding.reason for finding in findings.values()):
        nothing = f"no norm was swapped in {type(target).__name__}"
        if strict:
            raise ValueError(f"strict=True, but {nothing}.")
        complaints.append(f"normswap: {nothing}; print normswap.report(model) to see why.")
    for module, change in plan.changes.items():
        _commit(module, change)
    return complaints


class _Plan:
    """What is to change on each module."""

    def __init__(self, model: nn.Module, kernel: Kernel, recompute: bool) -> None:
        self.model, self.kernel, self.recompute = model, kernel, recompute
        self.changes = {module: _Change() for module in model.modules()}
        self.excluded: set[nn.Module] = set()
        self.parents = {child: parent for parent in self.changes for child in parent.children()}

    def exclusions(self, new_rules: tuple[Rule, ...]) -> None:
        """Rules stay with the module that was patched, to cover what is added beneath it later."""
        roots = {self.model, *targets.roots_of(self.model)}
        for module, change in self.changes.items():
            rules = vars(module).get("_normswap_rules", ()) + (new_rules if module in roots else ())
            if rules:
                change.state["_normswap_rules"] = rules = tuple(dict.fromkeys(rules))
                for inner, rule in exclusions.match(module, rules).excluded.items():
                    label = rule.__name__ if isinstance(rule, type) else repr(rule)
                    self.changes[inner].state["_normswap_excluded"] = f"excluded by {label}"
            if "_normswap_excluded" in vars(module):
                change.state["_normswap_excluded"] = vars(module)["_normswap_excluded"]
        self.excluded = {
            m for m, change in self.changes.items() if "_normswap_excluded" in change.state
        }

    def norms(self, findings: dict[nn.Module, Finding]) -> None:
        spoiled = functools.cache(children_with_changed_input)
        needs_copy = {
            children_of(parent).get(name)
            for parent in self.changes
            if has_code(parent) and any(child in findings for child in parent.children())
            for name in spoiled(original_class(parent).forward)
        }
        for module, finding in findings.items():
            if finding.formula is not None:
                before = vars(module).get("_normswap")
                guard = before.guard if before else InputGuard(module in needs_copy)
                binding = Binding(self.kernel, None, guard, self.recompute)
                binding.adopt(finding.formula)
                if before and before.kernel is self.kernel:
                    binding.reason = before.reason
                base: Any = original_class(module)
                self.changes[module].cls = norm_class(base, kind_of(finding.formula.spec))
                self.changes[module].state["_normswap"] = binding

    def fusions(self, findings: dict[nn.Module, Finding]) -> set[nn.Module]:
        """Returns the modules with an inline norm that is taken."""
        norms = {
            m: Role.GROUP_NORM if f.is_grouped else Role.NORM
            for m, f in findings.items()
            if f.formula or takes_add(m)
        }
        inline = set()
        for module, change in self.changes.items():
            if module in self.excluded or not has_code(module):
                continue
            if peft.is_lora_layer(module):
                with contextlib.suppress(classes.Unswappable):
                    change.cls = adapters.adapter_class(original_class(module))  # type: ignore[arg-type]
                    change.state[adapters.STATE] = None
            elif module not in findings or findings[module].is_inline:
                if self._block(module, blocks.analyze(module, norms), change):
                    inline.add(module)
        self._readers()
        return inline

    def _block(self, module: nn.Module, block: blocks.Block, change: _Change) -> bool:
        refused, hidden = dict(block.refused_adds), forwards.why_hidden(module, is_norm=False)
        if block.cls is None or hidden:
            refused |= {
                p.name: p.refusal or hidden
                for p in block.places
                if p.kind is Kind.NORM and p.takes_add
            }
            left = [
                (p.kind.value, p.name, p.refusal or hidden)
                for p in block.places
                if p.kind is not Kind.NORM
            ]
            change.state |= {"_normswap_places_left": left} if left else {}
        else:
            before = vars(module).get(rewrite.STATE)
            is_same = before and (before.kernel, before.recompute) == (self.kernel, self.recompute)
            keeps = is_same and core_class(module) is block.cls
            change.cls, change.state[rewrite.STATE] = (
                block.cls,
                before if keeps else Sites(self.kernel, self.recompute),
            )
        change.state |= {"_normswap_block": refused} if refused else {}
        return change.cls is not None and any(
            p.kind is Kind.INLINE_NORM and not p.refusal for p in block.places
        )

    def _readers(self) -> None:
        """A norm's readers are the linear layers beneath its parent's parent."""
        readable = set(sharing.linear_layers(self.model, self.excluded))
        scopes: dict[nn.Module, list[sharing.Readers]] = {}
        for module, change in self.changes.items():
            change.drops_input = self.recompute and module in readable
            if (binding := change.state.get("_normswap")) and (parent := self.parents.get(module)):
                near = {m.in_features for m in parent.modules() if m in readable}
                binding.readers = sharing.Readers(sorted(near))
                above = self.parents.get(parent, parent)
                scopes.setdefault(
                    parent if isinstance(above, targets.Holder) else above, []
                ).append(binding.readers)
        for module, readers in scopes.items():
            if tables := sharing.tables_of(m for m in module.modules() if m in readable):
                self.changes[module].state["_normswap_scope"] = sharing.Scope(tables, readers)


def _commit(module: nn.Module, change: _Change) -> None:
    before, binding = vars(module).get("_normswap"), change.state.get("_normswap")
    classes.set_class(module, change.cls or original_class(module))
    sharing.unhook(module)
    for name in STATE:
        vars(module).pop(name, None)
    vars(module).update(change.state)
    if change.drops_input:
        sharing.drop_inputs_of(module)
    displaced = before and before.displaced
    if binding:
        binding.displaced = displaced
        binding.reclaim(module)
    elif displaced:
        forwards.give_back(module, displaced)
