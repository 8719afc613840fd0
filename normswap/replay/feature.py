"""Putting a `Stack` on each module that calls checkpointed blocks, and their rows in the report."""

from __future__ import annotations

import copyreg
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from torch import nn

from normswap.patched.feature import Feature
from normswap.patched.options import Options
from normswap.patched.pickling import RESTORERS, restore
from normswap.patched.state import Row
from normswap.reasons import Reason
from normswap.replay.reasons import ReplayReason
from normswap.replay.stack import Stack, layers_of

_PATIENCE = 24
"""Steps to wait for a smaller batch, if the first are too large to gain by replay."""
_BEFORE_ANY_CALL = (Reason.NOT_RUN, ReplayReason.NOT_CHECKPOINTED, Reason.EXCLUDED)


class Replay(Feature):
    plurals: ClassVar[Mapping[str, str]] = {"replay": "blocks to replay"}

    def install(self, module: nn.Module, options: Options | None) -> None:
        """A module that already has a stack keeps it, with all that it has found out."""
        is_due, stack = options and options.replay and layers_of(module), Stack.of(module)
        if is_due and stack is None:
            Stack().attach(module)
        elif stack is not None and not is_due:
            stack.detach(module)

    def rows(self, module: nn.Module) -> Iterator[Row]:
        if (stack := Stack.of(module)) is None:
            return
        for name, block in layers_of(module):
            outcome = stack.outcome_of(block)
            has_run = getattr(outcome, "reason", outcome) not in _BEFORE_ANY_CALL
            yield Row(
                name, "replay", None if outcome is Reason.NOT_RUN else outcome, has_run, "graph"
            )

    def why_idle(self, models: Sequence[nn.Module], options: Options, steps: int) -> str | None:
        rows = [row for model in models for module in model.modules() for row in self.rows(module)]
        found = [row.outcome or (None if row.has_run else Reason.NOT_RUN) for row in rows]
        if not options.replay or None in found:
            return ""
        if ReplayReason.WARMING_UP in found or (
            ReplayReason.NO_GAIN in found and steps <= _PATIENCE
        ):
            return None
        reasons = Counter(map(str, found)).most_common(3)
        why = "; ".join(f"{reason} ({count} blocks)" for reason, count in reasons)
        return f"no block was replayed: {why or ReplayReason.NO_BLOCKS}"


FEATURE = Replay()
RESTORERS["replay"] = Stack
copyreg.pickle(Stack, lambda stack: (restore, ("replay",)))
