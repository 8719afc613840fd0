"""What was swapped, what was not, and what ran."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from torch import nn

from normswap.recognize import lookalike
from normswap.spec import NormSpec
from normswap.swap import classes
from normswap.swap.survey import is_layer, survey


@dataclass(frozen=True)
class Entry:
    """One norm.

    Attributes:
        name: its dotted name in the model.
        type: the name of its class.
        computes: its formula in a few words, if it was recognised.
        backend: `"triton"` or `"pytorch"` for its latest call; `None` before the first.
        reason: why it was skipped, did not take over an add, or did not run on Triton.
    """

    name: str
    type: str
    computes: str = ""
    backend: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class Report:
    """The norms of a model. Prints as a table, with like layers on one row.

    Attributes:
        swapped: those that can run on our kernels.
        skipped: those left as they are.
        fused: those that take over a residual add.
        unfused: those that follow an add, or may, but do not take it over.
        out_of_scope: how many BatchNorm, GroupNorm and InstanceNorm layers each class has.
    """

    swapped: list[Entry]
    skipped: list[Entry]
    fused: list[Entry]
    unfused: list[Entry]
    out_of_scope: dict[str, int]

    @property
    def summary(self) -> str:
        return (
            f"normswap: {len(self.swapped)} norms swapped, {len(self.skipped)} skipped, "
            f"{len(self.fused)} take over a residual add"
        )

    def __str__(self) -> str:
        fused = {entry.name for entry in self.fused}
        unfused = {entry.name: entry.reason for entry in self.unfused}
        rows: Counter[tuple[str, ...]] = Counter()
        for entry in self.swapped:
            notes = [entry.reason] if entry.reason else []
            notes += [f"add not fused: {unfused[entry.name]}"] if entry.name in unfused else []
            computes = f"add + {entry.computes}" if entry.name in fused else entry.computes
            backend = entry.backend or "not run yet"
            rows[_pattern(entry.name), entry.type, computes, backend, "; ".join(notes)] += 1
        for entry in self.skipped:
            rows[_pattern(entry.name), entry.type, entry.computes, "skipped", entry.reason] += 1

        table: list[Any] = (
            [("layers", "count", "class", "computes", "runs on", "note")] if rows else []
        )
        table += [(row[0], str(count), *row[1:]) for row, count in rows.items()]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        if self.out_of_scope:
            counts = ", ".join(f"{count} {name}" for name, count in self.out_of_scope.items())
            lines.append(f"out of scope: {counts}")
        return "\n".join([self.summary, *lines])

    __repr__ = __str__


def report(model: nn.Module) -> Report:
    """The state of each norm in `model`, as of now."""
    findings = survey(model)
    adds: dict[nn.Module | None, str] = {}
    others: Counter[str] = Counter()
    for module in model.modules():
        for name, reason in vars(module).get("_normswap_block", {}).items():
            if not reason and not classes.is_swapped(module):
                reason = "the block could not be rewritten after it was loaded"
            adds[module._modules.get(name)] = reason
        if lookalike.is_other_family(classes.original_class(module)):
            others[type(module).__name__] += 1

    result = Report([], [], [], [], dict(others))
    for module, (name, form, refusal) in findings.items():
        cls, binding = classes.original_class(module).__name__, vars(module).get("_normswap")
        computes = describe_spec(form.solution.spec) if form and form.solution else ""
        if is_layer(module):
            computes, reason = _LAYER_FORMULAS[str(module._kind)], module._reason
        elif binding and not classes.is_shadowed(module):
            reason = binding.reason
        else:
            reason = vars(module).get("_normswap_excluded") or refusal or "it has not been patched"
            result.skipped.append(Entry(name, cls, computes, None, reason))
            continue
        backend = None if reason is None else "pytorch" if reason else "triton"
        entry = Entry(name, cls, computes, backend, reason or "")
        result.swapped.append(entry)
        if adds.get(module):
            result.unfused.append(Entry(name, cls, computes, backend, adds[module]))
        elif module in adds:
            result.fused.append(entry)
    return result


_LAYER_FORMULAS = {"layer": "LayerNorm", "rms": "RMSNorm", "swish": "swish LayerNorm"}


def describe_spec(spec: NormSpec) -> str:
    parts = [
        ("swish " if spec.gate == "self" else "") + ("LayerNorm" if spec.centered else "RMSNorm")
    ]
    if spec.weight_offset:
        parts.append(f"{spec.weight_offset:g} + weight")
    if spec.groups > 1:
        parts.append("grouped")
    if spec.gate in ("before", "after"):
        parts.append(f"{spec.activation} gate {spec.gate}")
    if spec.axes == (1,):
        parts.append("axis 1")
    return ", ".join(parts)


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)"
