"""What was swapped, what was not, and what ran."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from normswap.compiled.marks import MARKS, Mark
from normswap.fuse.marks import Kind, Place
from normswap.recognize import lookalike
from normswap.recognize.modules import original_class
from normswap.runtime.backend import COMPILED
from normswap.spec import Activate, Gate, Multiply, Spec
from normswap.swap import adapters, blocks, classes, forwards, targets
from normswap.swap.norms import kind_of
from normswap.swap.survey import is_layer, survey
from normswap.torch_internals import children_of


@dataclass(frozen=True)
class Entry:
    """One norm, or one site.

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
        out_of_scope: how many BatchNorm and InstanceNorm layers each class has.
        sites: the other places that were found, such as rotary embeddings and gated activations.
    """

    swapped: list[Entry]
    skipped: list[Entry]
    fused: list[Entry]
    unfused: list[Entry]
    out_of_scope: dict[str, int]
    sites: list[Entry] = field(default_factory=list)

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
        for entry in self.sites:
            backend = entry.backend or ("left alone" if entry.reason else "not run yet")
            rows[_pattern(entry.name), entry.type, entry.computes, backend, entry.reason] += 1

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


def report(model: object) -> Report:
    """The state of each norm and each site in `model`, as of its latest call."""
    root = targets.as_module(model)
    others = [m for m in root.modules() if lookalike.is_other_family(original_class(m))]
    result = Report([], [], [], [], dict(Counter(type(module).__name__ for module in others)))
    adds: dict[nn.Module | None, str] = {}
    inline = set()
    for name, module in root.named_modules():
        adds |= {children_of(module).get(norm): reason for norm, reason in _adds(module).items()}
        entries = list(_sites(name, module))
        result.sites.extend(entries)
        if classes.is_swapped(module) and any(e.computes == Kind.INLINE_NORM for e in entries):
            inline.add(module)

    for module, finding in survey(root).items():
        name, cls, binding = (
            finding.name,
            original_class(module).__name__,
            vars(module).get("_normswap"),
        )
        computes = describe_spec(finding.formula.spec) if finding.formula else ""
        hidden = forwards.why_hidden(module, is_norm=True)
        reason: Any
        if is_layer(module):
            computes, reason = _LAYER_FORMULAS[str(module._kind)], module._reason
        elif binding and not hidden:
            reason = mark.reason if (mark := MARKS.get(binding.reason)) else binding.reason
        else:
            reason = (
                vars(module).get("_normswap_excluded")
                or finding.reason
                or "it has not been patched"
            )
            if finding.is_grouped:
                result.sites.append(Entry(name, cls, "GroupNorm", None, reason))
            elif module not in inline:
                result.skipped.append(Entry(name, cls, computes, None, reason))
            continue
        entry = _entry(name, cls, computes, reason)
        result.swapped.append(entry)
        # An add that only shares its norm's reason for running in PyTorch is still that norm's.
        if adds.get(module) not in (None, "", reason):
            result.unfused.append(Entry(name, cls, computes, entry.backend, adds[module]))
        elif module in adds:
            result.fused.append(entry)
    return result


def _entry(name: str, cls: str, computes: str, reason: str | None) -> Entry:
    backend = None if reason is None else "pytorch" if reason else "triton"
    return Entry(name, cls, computes, backend, reason or "")


def _latest(module: nn.Module) -> list[tuple[Place, str | None]]:
    """Each place of a rewritten module, and how its latest call went."""
    if (sites := blocks.sites_of(module)) is None or not classes.is_swapped(module):
        return []
    places: Any = module._normswap_places
    hidden = forwards.why_hidden(module, is_norm=False)
    if not hidden and (mark := MARKS.get(sites.bypass)):
        return [(place, _compiled_reason(module, place, mark)) for place in places]
    instead = hidden or sites.bypass
    reasons = [site.reason for site in sites.at] or [None] * len(places)
    return [(place, instead or reason) for place, reason in zip(places, reasons, strict=True)]


def _compiled_reason(module: nn.Module, place: Place, block: Mark) -> str:
    if place.kind is Kind.ROTARY:
        return block.reason
    binding = getattr(children_of(module).get(place.name), "_normswap", None)
    mark = binding and MARKS.get(binding.reason)
    return mark.add_reason if mark else COMPILED


def _adds(module: nn.Module) -> dict[str, str]:
    """By the name of a child that follows an add, why it does not take it over, or ""."""
    stored = vars(module).get("_normswap_block", {})
    adds = {
        name: reason or "the block could not be rewritten after it was loaded"
        for name, reason in stored.items()
    }
    latest = [
        (p.name, reason) for p, reason in _latest(module) if p.kind is Kind.NORM and p.takes_add
    ]
    # A norm may be called in several branches, of which only one has run.
    for name, reason in sorted(latest, key=lambda pair: (pair[1] is not None, pair[1] == "")):
        adds[name] = reason or ""
    return adds


def _sites(name: str, module: nn.Module) -> Iterator[Entry]:
    cls, prefix = original_class(module).__name__, f"{name}." if name else ""
    for place, reason in _latest(module):
        if place.kind is not Kind.NORM:
            entry = _entry(
                prefix + place.name, cls, place.kind.value, None if place.refusal else reason
            )
            yield entry if entry.backend else replace(entry, reason=blocks.foresee(module, place))
    for kind, callee, refusal in vars(module).get("_normswap_places_left", ()):
        yield Entry(prefix + callee, cls, kind, None, refusal)
    if adapters.STATE in vars(module):
        reason = vars(module)[adapters.STATE]
        yield Entry(
            name, cls, "LoRA without its cast", None if reason is None else "pytorch", reason or ""
        )


_LAYER_FORMULAS = {
    "layer": "LayerNorm",
    "rms": "RMSNorm",
    "swish": "swish LayerNorm",
    "group": "GroupNorm",
}


def describe_spec(spec: Spec) -> str:
    norm = spec.normalize
    assert norm is not None
    is_unit = norm.clamps or norm.to_unit_length
    parts = ["unit length" if is_unit else _LAYER_FORMULAS[kind_of(spec)]]
    parts += [
        f"{s.offset:g} + weight" for s in spec.epilogue if isinstance(s, Multiply) and s.offset
    ]
    parts += ["grouped"] if norm.groups > 1 and not spec.per_channel else []
    for place, stages in (("before", spec.prologue), ("after", spec.epilogue)):
        parts += [f"{s.function} gate {place}" for s in stages if isinstance(s, Gate)]
    parts += [f"then {s.function}" for s in spec.epilogue if isinstance(s, Activate)]
    return ", ".join(parts + ["axis 1"] * (spec.axes == (1,)))


def _pattern(name: str) -> str:
    return re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)"
