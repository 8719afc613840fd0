"""Putting a `Stack` on each module that calls checkpointed blocks, and finding it again."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from normswap.integrations import checkpointing
from normswap.reasons import Outcome
from normswap.replay.stack import Stack
from normswap.torch_internals import always_called_hooks_of, hooks_of, pre_hooks_of

_KEY = "normswap.replay"


def set_stack(module: nn.Module, replay: bool) -> None:
    """A module that already has a stack keeps it, with all that it has found out."""
    is_due = replay and not checkpointing.is_container(module)
    is_due = is_due and any(checkpointing.blocks_of(module))
    stack = pre_hooks_of(module).get(_KEY)
    if is_due and stack is None:
        pre_hooks_of(module)[_KEY] = hooks_of(module)[_KEY] = Stack()
        always_called_hooks_of(module)[_KEY] = True
    elif stack is not None and not is_due:
        for table in (pre_hooks_of(module), hooks_of(module), always_called_hooks_of(module)):
            table.pop(_KEY, None)
        stack.close()


def outcomes(model: nn.Module) -> Iterator[tuple[str, nn.Module, Outcome]]:
    """Each block's dotted name, the block, and how its latest call in training went."""
    for prefix, owner in model.named_modules():
        if (stack := pre_hooks_of(owner).get(_KEY)) is not None:
            for name, block in checkpointing.blocks_of(owner):
                yield f"{prefix}.{name}".lstrip("."), block, stack.outcome_of(block)
