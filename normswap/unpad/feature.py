"""Putting a `Stack` on each module that calls blocks with a mask, and their rows in the report."""

from __future__ import annotations

import copyreg
import weakref
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar

from torch import nn

from normswap.blocks.find import called_directly, why_left_alone
from normswap.patched.feature import Feature
from normswap.patched.options import Options
from normswap.patched.pickling import RESTORERS, restore
from normswap.patched.state import Row
from normswap.reasons import Reason, commonest
from normswap.unpad.evidence import Evidence
from normswap.unpad.passes import Block
from normswap.unpad.reasons import UnpadReason
from normswap.unpad.stack import Stack, maskable_blocks

_PATIENCE = 8
"""Steps to wait for a padded batch, and for a learning rate above zero."""


class Unpad(Feature):
    plurals: ClassVar[Mapping[str, str]] = {"unpad": "blocks to unpad"}
    needs_gpu: ClassVar[bool] = False

    def install(self, module: nn.Module, options: Options | None) -> None:
        """Patching again keeps the verdicts. It may begin another job, whose loss is unknown."""
        owner = called_directly(module)
        if options is None or not options.turns_on(options.unpad) or not maskable_blocks(owner):
            if stack := Stack.of(module):
                stack.detach(module)
            return
        stack = Stack.of(owner) or Stack()
        stack.is_forced, stack.kernel = bool(options.unpad), options.kernel
        stack.evidence, stack.leader = Evidence(), None
        stack.attach(module)

    def pair(self, model: nn.Module, reference: nn.Module) -> None:
        """A reference with as many blocks is unpadded whenever the trained model is."""
        for (leader, _), (owner, stack) in zip(_stacks(model), _stacks(reference), strict=False):
            if leader is not owner and len(maskable_blocks(leader)) == len(maskable_blocks(owner)):
                stack.leader = weakref.ref(leader)

    def rows(self, module: nn.Module) -> Iterator[Row]:
        stack = Stack.of(module)
        if stack is None or not stack.is_on(module):
            return
        for name, each in maskable_blocks(module):
            block = stack.blocks.get(each) or Block(each)
            outcome = stack.outcome or block.outcome
            if reason := why_left_alone(each):
                yield Row(name, "unpad", reason, has_run=False)
            elif outcome is Reason.NOT_RUN:
                yield Row(name, "unpad", None, has_run=False)
            else:
                dropped = None if outcome else block.dropped
                yield Row(name, "unpad", outcome, True, "packed", dropped=dropped)

    def why_idle(self, models: Sequence[nn.Module], options: Options, steps: int) -> str | None:
        stacks = [pair for model in models for pair in _stacks(model)]
        blocks = [block for _, stack in stacks for block in stack.blocks.values()]
        if not options.unpad or any(block.was_unpadded for block in blocks):
            return ""
        found = [row.outcome or Reason.NOT_RUN for owner, _ in stacks for row in self.rows(owner)]
        if steps < _PATIENCE and {UnpadReason.OBSERVING, UnpadReason.NO_PADDING} & {*found}:
            return None
        why = commonest(found, "blocks")
        return f"no block was unpadded: {why or UnpadReason.NO_BLOCKS}"


def _stacks(model: nn.Module) -> list[tuple[nn.Module, Stack]]:
    found = [(module, Stack.of(module)) for module in model.modules()]
    return [(owner, stack) for owner, stack in found if stack and called_directly(owner) is owner]


FEATURE = Unpad()
RESTORERS["unpad"] = Stack
copyreg.pickle(Stack, lambda stack: (restore, ("unpad", stack.is_forced, stack.kernel.value)))
