"""Putting a `Stack` on each module that calls blocks, and their rows in the report."""

from __future__ import annotations

import copyreg
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from torch import nn

from normswap.blocks.find import blocks_of, called_directly, why_left_alone
from normswap.patched.feature import Feature
from normswap.patched.options import Options
from normswap.patched.pickling import RESTORERS, restore
from normswap.patched.state import Row
from normswap.reasons import Reason, commonest
from normswap.replay.reasons import ReplayReason
from normswap.replay.stack import Stack

_PATIENCE = 24
"""Steps to wait for a shape that recurs."""
_MAY_PASS = {ReplayReason.WARMING_UP, ReplayReason.NEW_SHAPE}


class Replay(Feature):
    plurals: ClassVar[Mapping[str, str]] = {"replay": "blocks to replay"}

    def install(self, module: nn.Module, options: Options | None) -> None:
        """A module that already has a stack keeps it, with all that it has found out."""
        owner = called_directly(module)
        if options and options.turns_on(options.replay) and blocks_of(owner):
            stack = Stack.of(owner) or Stack()
            stack.is_forced, stack.kernel = bool(options.replay), options.kernel
            stack.attach(module)
        elif found := Stack.of(module):
            found.detach(module)

    def release(self, module: nn.Module) -> None:
        if stack := Stack.of(module):
            stack.pooling.release()

    def rows(self, module: nn.Module) -> Iterator[Row]:
        stack = Stack.of(module)
        for name, block in blocks_of(module) if stack and stack.is_on(module) else ():
            runner = stack and stack.runners.get(block)
            outcome = (stack and stack.outcome) or (runner.outcome if runner else Reason.NOT_RUN)
            if (reason := why_left_alone(block)) or outcome is Reason.NOT_RUN:
                yield Row(name, "replay", reason, has_run=False)
            else:
                yield Row(name, "replay", outcome, True, "graph")

    def why_idle(self, models: Sequence[nn.Module], options: Options, steps: int) -> str | None:
        if not options.replay:
            return ""
        rows = [row for model in models for module in model.modules() for row in self.rows(module)]
        found = [row.outcome or (None if row.has_run else Reason.NOT_RUN) for row in rows]
        if None in found:
            return ""
        if steps <= _PATIENCE and _MAY_PASS & {*found}:
            return None
        why = commonest(found, "blocks")
        return f"no block was replayed: {why or ReplayReason.NO_BLOCKS}"


FEATURE = Replay()
# Version 3 of the format has no argument: replay had been asked for.
RESTORERS["replay"] = lambda is_forced=True, kernel="auto": Stack(is_forced, kernel)
copyreg.pickle(Stack, lambda stack: (restore, ("replay", stack.is_forced, stack.kernel.value)))
