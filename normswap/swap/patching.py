"""`patch` and `unpatch`.

Everything that can fail happens while the changes are planned; only then is the model touched.
"""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from normswap.fuse.method import Role
from normswap.fuse.normalizer import STATE
from normswap.patched import forwards
from normswap.patched.options import Options, Rule
from normswap.patched.state import Norms, State, state_of
from normswap.patched.subclass import children_asked_for_type, set_class
from normswap.reasons import Unsupported
from normswap.recognize import lookalike
from normswap.recognize.modules import is_parametrized, original_class
from normswap.spec import Kernel
from normswap.swap import (
    consumers,
    pickles,  # noqa: F401  (copying a patched model needs its restorers)
    targets,
)
from normswap.swap import exclude as exclusions
from normswap.swap.block import BlockState
from normswap.swap.features import FEATURES, state_class
from normswap.swap.norm import NormState, kind_of
from normswap.swap.parent import ParentState, may_get_wrapper
from normswap.swap.reporting import report
from normswap.swap.survey import Finding, has_code, role_of, survey

Target = TypeVar("Target")

logger = logging.getLogger("normswap")


@dataclass
class _Change:
    cls: type[nn.Module] | None = None
    state: State | None = None
    drops_input: bool = False


def patch(
    model: Target,
    *,
    kernel: Kernel | str = "auto",
    fuse: bool = True,
    exclude: Rule | Iterable[Rule] = (),
    strict: bool = False,
    recompute: bool = False,
    replay: bool | None = None,
    unpad: bool | None = None,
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
        replay: run blocks from CUDA graphs, to the same bits. `None` does where that pays.
        unpad: in training, run blocks on their real tokens alone. `None` does so on a GPU where
            it pays, unless `fuse=False` or `kernel="pytorch"`; `True` wherever it is safe.
    """
    flags = {"fuse": fuse, "strict": strict, "recompute": recompute, "replay": replay}
    for complaint in apply(model, Options.parse(kernel, exclude, unpad=unpad, **flags)):
        warnings.warn(complaint, stacklevel=2)
    if rank() == 0 and logger.isEnabledFor(logging.INFO):
        logger.info(report(model).summary)
    return model


def unpatch(model: Target) -> Target:
    """Undoes `patch` exactly, in place, and returns `model`."""
    for module in targets.as_module(model).modules():
        _commit(module, _Change(), None)
    return model


def rank() -> int:
    """This process's among the distributed ones, or else 0."""
    is_ranked = torch.distributed.is_available() and torch.distributed.is_initialized()
    return torch.distributed.get_rank() if is_ranked else 0


def apply(target: object, options: Options, expects_norm: bool = True) -> list[str]:
    """Patches `target`, and returns what to warn about."""
    model, new_rules, strict = targets.as_module(target), options.exclude, options.strict
    plan = _Changes(model, options.kernel, options.recompute)
    plan.exclusions(new_rules)
    findings = {module: f for module, f in survey(model).items() if module not in plan.excluded}
    plan.norms(findings)
    inline = plan.fusions(findings) if options.fuse else set()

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
    if expects_norm and not inline and all(finding.reason for finding in findings.values()):
        nothing = f"no norm was swapped in {type(target).__name__}"
        if strict:
            raise ValueError(f"strict=True, but {nothing}.")
        complaints.append(f"normswap: {nothing}; print normswap.report(model) to see why.")
    plan.finish()
    for module, change in plan.changes.items():
        _commit(module, change, options)
    return complaints


class _Changes:
    """What is to change on each module."""

    def __init__(self, model: nn.Module, kernel: Kernel, recompute: bool) -> None:
        self.model, self.kernel, self.recompute = model, kernel, recompute
        self.changes = {module: _Change() for module in model.modules()}
        self.rules: dict[nn.Module, tuple[Rule, ...]] = {}
        self.excluded: dict[nn.Module, str] = {}

    def exclusions(self, new_rules: tuple[Rule, ...]) -> None:
        roots = {self.model, *targets.roots_of(self.model)}
        for module in self.changes:
            before = state_of(module) or State
            if rules := before.rules + (new_rules if module in roots else ()):
                self.rules[module] = rules = tuple(dict.fromkeys(rules))
                for inner, rule in exclusions.match(module, rules).excluded.items():
                    self.excluded[inner] = rule.__name__ if isinstance(rule, type) else repr(rule)
            for name, child in module.named_children():
                if name in children_asked_for_type(original_class(module)):
                    self.excluded[child] = "a `type(...) is` in its parent's code"
            if before.excluded:
                self.excluded[module] = before.excluded

    def norms(self, findings: dict[nn.Module, Finding]) -> None:
        for module, finding in findings.items():
            if finding.formula is not None:
                state, before = NormState(self.kernel, self.recompute), state_of(module)
                state.layer = kind_of(finding.formula.spec)
                if not is_parametrized(module):
                    state.adopt(finding.formula)
                if isinstance(before, NormState) and before.kernel is self.kernel:
                    state.outcome, state.recomputed = before.outcome, before.recomputed
                self.changes[module] = _Change(state.attach(module, {}), state)

    def fusions(self, findings: dict[nn.Module, Finding]) -> set[nn.Module]:
        """Returns the modules with an inline norm that is taken."""
        norms = {m: role for m in findings if (role := role_of(m, self.changes[m].state))}
        inline = set()
        for module in self.changes:
            is_norm = module in findings and not findings[module].is_inline
            if has_code(module) and not is_norm and module not in self.excluded:
                with contextlib.suppress(Unsupported):
                    self.changes[module] = change = self._swap(module, norms)
                    if change.cls and isinstance(change.state, BlockState):
                        places = change.state.block.places if change.state.block else []
                        if any(
                            p.fusion.calls is Role.INLINE_NORM and not p.refusal for p in places
                        ):
                            inline.add(module)
        self._parents()
        self._consumers()
        return inline

    def _swap(self, module: nn.Module, norms: Norms) -> _Change:
        """A module that is patched again in the same way keeps what its latest call found."""
        claimed = state_class(module)
        kind = claimed or BlockState
        before = state_of(module)
        is_same = type(before) is kind and (before.kernel, before.recompute) == (
            self.kernel,
            self.recompute,
        )
        state = kind(self.kernel, self.recompute)
        vars(state).update(vars(before) if is_same else {})
        cls = state.attach(module, norms)
        has_rows = isinstance(state, BlockState) and state.has_rows(module)
        return _Change(cls, state if cls or has_rows or claimed else None)

    def _parents(self) -> None:
        """A module whose class is ours already is told of a new child anyway."""
        for module, change in self.changes.items():
            if not change.state and module not in self.excluded and may_get_wrapper(module):
                with contextlib.suppress(Unsupported):
                    state = ParentState(self.kernel, self.recompute)
                    self.changes[module] = _Change(state.attach(module, {}), state)

    def _consumers(self) -> None:
        classes = {original_class(module) for module in self.changes if has_code(module)}
        if self.recompute and not any(map(lookalike.evades_write_watch, classes)):
            for linear in consumers.linear_layers(self.model, set(self.excluded)):
                self.changes[linear].drops_input = True

    def finish(self) -> None:
        for module, change in self.changes.items():
            kept = self.rules.get(module, ()), self.excluded.get(module, "")
            if change.state or any(kept):
                change.state = state = change.state or State(self.kernel, self.recompute)
                state.rules, state.excluded = kept


def _commit(module: nn.Module, change: _Change, options: Options | None) -> None:
    displaced = getattr(state_of(module), "displaced", None)
    set_class(module, change.cls or original_class(module))
    consumers.set_hook(module, change.drops_input)
    vars(module).pop(STATE, None)
    vars(module).update({STATE: change.state} if change.state else {})
    if isinstance(change.state, NormState):
        change.state.displaced = displaced
        change.state.reclaim(module)
    elif displaced:
        forwards.give_back(module, displaced)
    for feature in FEATURES:
        feature.install(module, options)
