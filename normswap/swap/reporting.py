"""What was swapped, what was not, and what ran."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from torch import nn

from normswap.integrations import peft, trl
from normswap.layers import Layer
from normswap.patched import forwards
from normswap.patched.feature import Feature
from normswap.patched.state import Row, state_of
from normswap.patched.subclass import is_swapped
from normswap.reasons import Outcome, Reason
from normswap.recognize.modules import original_class
from normswap.spec import Activate, Gate, Multiply, Spec
from normswap.swap import large_work, targets
from normswap.swap.features import FEATURES, state_class
from normswap.swap.norm import NormState, kind_of
from normswap.swap.survey import Finding, is_layer, is_out_of_scope, survey
from normswap.torch_internals import children_of

_NORM, _ADD = "norm", "residual add"
_NORM_SITES = ("inline norm", "GroupNorm")
_PLURALS = {
    "activation after a norm": "activations after a norm",
    "recompute": "outputs to recompute",
    **{kind: plural for feature in FEATURES for kind, plural in feature.plurals.items()},
    **large_work.PLURALS,
}
_LEADING = [kind for f in FEATURES if type(f).rows is not Feature.rows for kind in f.plurals]
"""What is done to whole blocks gains a job the most, so it comes first."""


@dataclass(frozen=True)
class Entry:
    """One norm, or one site.

    Attributes:
        name: its dotted name in the model.
        type: the name of its class.
        computes: its formula in a few words, if it was recognised.
        backend: `"triton"` or `"pytorch"` for its latest call, or for a whole block `"graph"` or
            `"packed"`; `None` before the first.
        reason: why it was skipped, did not take over an add, or did not run on Triton.
        dropped: for an unpadded block, the share of its latest batch's tokens that were padding.
    """

    name: str
    type: str
    computes: str = ""
    backend: str | None = None
    reason: str = ""
    dropped: float | None = None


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
        left_alone: large work in the blocks that we have no kernel for, such as eager attention.
        in_eval_mode: the names of the outermost modules in eval mode that have weights to train.
    """

    swapped: list[Entry]
    skipped: list[Entry]
    fused: list[Entry]
    unfused: list[Entry]
    out_of_scope: dict[str, int]
    sites: list[Entry] = field(default_factory=list)
    left_alone: tuple[Entry, ...] = ()
    in_eval_mode: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, object]) -> None:
        """The first release had no `sites`."""
        vars(self).update({"sites": []}, **state)

    @property
    def summary(self) -> str:
        """For each kind of work, how much of it we take, and how much runs its original code."""
        kinds = [(_NORM, e) for e in (*self.swapped, *self.skipped)]
        kinds += [(_ADD, e) for e in (*self.fused, *self.unfused)]
        kinds += [(_NORM if e.computes in _NORM_SITES else e.computes, e) for e in self.sites]
        kinds += [(e.computes, e) for e in self.left_alone]
        # After a call, what has still not run lies in a branch that the model does not take.
        waiting = "not run" if any(entry.backend for _, entry in kinds) else "taken"
        counts = Counter(
            (kind, "left" if entry.reason else "taken" if entry.backend else waiting)
            for kind, entry in kinds
        )
        parts = []
        for kind in sorted(dict.fromkeys([_NORM, *[kind for kind, _ in kinds]]), key=_rank):
            states = ["taken", "left", *["not run"] * bool(counts[kind, "not run"])]
            numbers = ", ".join(f"{counts[kind, state]} {state}" for state in states)
            if shares := [e.dropped for k, e in kinds if k == kind and e.dropped is not None]:
                numbers += f", {sum(shares) / len(shares):.0%} of tokens dropped"
            parts.append(f"{_PLURALS.get(kind, kind + 's')}: {numbers}")
        return f"normswap: {'; '.join(parts)}"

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
        for entry in (*self.sites, *self.left_alone):
            backend = entry.backend or ("left alone" if entry.reason else "not run yet")
            share = entry.dropped
            note = entry.reason if share is None else f"{share:.0%} of tokens dropped"
            rows[_pattern(entry.name), entry.type, entry.computes, backend, note] += 1

        table: list[tuple[str, ...]] = (
            [("layers", "count", "class", "computes", "runs on", "note")] if rows else []
        )
        for row in sorted(rows, key=lambda row: _rank(row[2])):
            table.append((row[0], str(rows[row]), *row[1:]))
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        if self.out_of_scope:
            counts = ", ".join(f"{count} {name}" for name, count in self.out_of_scope.items())
            lines.append(f"out of scope: {counts}")
        if self.in_eval_mode:
            names = ", ".join(dict.fromkeys(map(_pattern, self.in_eval_mode)))
            lines.append(f"in eval mode: {names}; before training, call `model.train()`")
        return "\n".join([self.summary, *lines])

    __repr__ = __str__


def report(model: object) -> Report:
    """The state of each norm and each site in `model`, as of its latest call."""
    root = targets.as_module(model)
    others = Counter(type(module).__name__ for module in root.modules() if is_out_of_scope(module))
    left_alone = tuple(
        Entry(name, original_class(module).__name__, computes, None, str(reason))
        for name, module, computes, reason in large_work.large_work(root)
    )
    references = {*trl.reference_models(model), *trl.known_references}
    in_eval_mode = tuple(_in_eval_mode(root, "", references))
    result = Report([], [], [], [], dict(others), [], left_alone, in_eval_mode)
    idle = {m for w in root.modules() for copy in peft.saved_copies(w)[1:] for m in copy.modules()}
    adds: dict[nn.Module, Row] = {}
    for name, module in root.named_modules():
        state, cls = state_of(module), original_class(module).__name__
        if (due := state_class(module)) and not isinstance(state, due):
            why = Reason.EXCLUDED(state.excluded) if state and state.excluded else None
            reason = str(why or Reason.NOT_FUSED)
            result.sites.append(Entry(name, cls, due.computes, None, reason))
        for row in state.rows(module) if state and module not in idle else ():
            child = children_of(module).get(row.name)
            if row.is_part_of_norm and child is not None:
                norm = [*peft.saved_copies(child), child][0]
                # A norm may be called in several branches, of which only one runs.
                adds[norm] = max(adds.get(norm, row), row, key=lambda r: (r.has_run, not r.outcome))
            else:
                result.sites.append(_entry(_joined(name, row.name), cls, row))
    for feature, (name, module) in itertools.product(FEATURES, root.named_modules()):
        for row in feature.rows(module):
            cls = original_class(module.get_submodule(row.name)).__name__
            result.sites.append(_entry(_joined(name, row.name), cls, row))
    for module, finding in survey(root).items():
        if module not in idle:
            _add_norm(result, module, finding, adds.get(module))
    return result


def _in_eval_mode(module: nn.Module, name: str, references: set[nn.Module]) -> Iterator[str]:
    """`from_pretrained` returns a model in eval mode, and Lightning keeps it so."""
    if module.training:
        for inner, child in module.named_children():
            yield from _in_eval_mode(child, _joined(name, inner), references)
    elif module not in references and any(w.requires_grad for w in module.parameters()):
        yield name


def _rank(kind: str) -> int:
    return _LEADING.index(kind) if kind in _LEADING else len(_LEADING)


def _add_norm(result: Report, module: nn.Module, finding: Finding, add: Row | None) -> None:
    name, cls, state = finding.name, original_class(module).__name__, state_of(module)
    computes = describe_spec(finding.formula.spec) if finding.formula else ""
    outcome: Outcome
    if isinstance(module, Layer) and is_layer(module):
        computes, outcome = _LAYER_FORMULAS[module._kind], module._outcome
    elif isinstance(state, NormState) and not forwards.why_hidden(module, is_norm=True):
        outcome = state.outcome
    else:
        excluded = Reason.EXCLUDED(state.excluded) if state and state.excluded else None
        reason = str(excluded or finding.reason or Reason.NOT_PATCHED)
        if finding.is_grouped:
            result.sites.append(Entry(name, cls, "GroupNorm", None, reason))
        elif not (
            state
            and is_swapped(module)
            and any(r.computes in _NORM_SITES for r in state.rows(module))
        ):
            result.skipped.append(Entry(name, cls, computes, None, reason))
        return
    has_run = outcome is not Reason.NOT_RUN
    entry = _entry(name, cls, Row("", computes, outcome if has_run else None, has_run))
    result.swapped.append(entry)
    if add and has_run and not (add.has_run or add.outcome):
        add = add._replace(outcome=Reason.ADD_NOT_TAKEN)
    # An add that only shares its norm's reason for running in PyTorch is still that norm's.
    if add and (reason := str(add.outcome or "")) not in ("", entry.reason):
        result.unfused.append(Entry(name, cls, computes, entry.backend, reason))
    elif add:
        result.fused.append(entry)


def _entry(name: str, cls: str, row: Row) -> Entry:
    reason = str(row.outcome or "")
    backend = ("pytorch" if reason else row.backend) if row.has_run else None
    return Entry(name, cls, row.computes, backend, reason, row.dropped)


def _joined(*names: str) -> str:
    return ".".join(filter(None, names))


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
