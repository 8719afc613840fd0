"""The hook on a module that calls blocks. It picks the passes in which they may be unpadded."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import nn

from normswap.blocks.find import blocks_of, why_left_alone
from normswap.blocks.passes import PassHook, StandIn
from normswap.integrations import checkpointing
from normswap.reasons import Outcome
from normswap.runtime.modes import blocking_mode_now
from normswap.torch_internals import (
    has_global_hooks,
    is_in_backward,
)
from normswap.unpad import conventions, gain
from normswap.unpad.evidence import Evidence
from normswap.unpad.passes import Block, Pass
from normswap.unpad.reasons import UnpadReason


def maskable_blocks(owner: nn.Module) -> list[tuple[str, nn.Module]]:
    return [(name, block) for name, block in blocks_of(owner) if conventions.may_take_mask(block)]


class Stack(PassHook):
    """The blocks that one module calls.

    Attributes:
        leader: for a trainer's reference model, the trained model's module in the same place.
        weights: how many a block has, on average.
        badly_labelled: whether recent batches failed the check of their labels. A checkpoint around
            the module repeats its pass in the backward, where the labels are out of sight.
    """

    key = "normswap.unpad"

    def __init__(self, is_forced: bool = False, kernel: str = "auto") -> None:
        super().__init__(is_forced, kernel)
        self.evidence, self.weights = Evidence(), 0
        self.leader: weakref.ref[nn.Module] | None = None
        self.blocks: dict[nn.Module, Block] = {}
        self.badly_labelled: dict[object, bool] = {}

    def wants(self, owner: nn.Module) -> bool:
        if not (is_training := self._is_training(owner)):
            for block in self.blocks.values():
                block.verdicts.drop_outdated()
        return is_training

    def _is_training(self, owner: nn.Module) -> bool:
        """A pass without gradients counts in training mode: its twin with gradients may follow."""
        if torch.is_inference_mode_enabled() or not self.is_on(owner):
            return False
        if torch.is_grad_enabled():
            return True
        return self._trained(owner).training and not conventions.is_generating()

    def _trained(self, owner: nn.Module) -> nn.Module:
        leader = self.leader() if self.leader else None
        return owner if leader is None else leader

    def begin(self, owner: nn.Module) -> None:
        self._find_blocks(owner)
        trained = self._trained(owner)
        leading, reason = Stack.of(trained) or self, _why_not_now(trained)
        if not reason and not is_in_backward():
            leading.evidence.update(trained)
        reason = UnpadReason.READS_PADDING if leading.evidence.reads_padding else reason
        self.outcome = reason
        current = Pass(self, leading.evidence, leading.weights)
        for position, (module, block) in enumerate(() if reason else self.blocks.items()):
            block.outcome = UnpadReason.NOT_CALLED
            if why_left_alone(module):
                continue
            if checkpointing.checkpoints_hooks(module):
                handler = functools.partial(current.checkpoint, position, block)
                self.stand_ins.append(StandIn(module, checkpointing.FUNCTION, handler))
            else:
                handler = functools.partial(current.forward, position, block)
                self.stand_ins.append(StandIn(module, "forward", handler))

    def end(self) -> None:
        """A block that was unpadded has just checked its own state."""
        for block in self.blocks.values():
            if self.outcome or block.outcome:
                block.verdicts.drop_outdated()

    def _find_blocks(self, owner: nn.Module) -> None:
        modules = list(dict.fromkeys(module for _, module in maskable_blocks(owner)))
        if modules != list(self.blocks):
            self.blocks = {module: self.blocks.get(module) or Block(module) for module in modules}
            # The evidence is about the blocks that were in these positions.
            self.evidence = Evidence() if self.weights else self.evidence
            self.weights = sum(map(gain.weights_in, modules)) // max(len(modules), 1)


def _why_not_now(trained: nn.Module) -> Outcome:
    if not trained.training:
        return UnpadReason.EVAL_MODE
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return UnpadReason.CAPTURING
    return UnpadReason.HOOKED("every module") if has_global_hooks() else blocking_mode_now()
