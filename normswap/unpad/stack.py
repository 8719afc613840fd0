"""The hook on a module that calls blocks. It picks the passes in which they may be unpadded."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from normswap.blocks.find import blocks_of
from normswap.blocks.passes import PassHook, StandIn
from normswap.integrations import checkpointing
from normswap.patched.state import state_of
from normswap.reasons import Outcome, Reason
from normswap.runtime.modes import blocking_mode_now
from normswap.torch_internals import (
    compiler_allows_side_effects,
    has_global_hooks,
    is_compiled,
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
        is_forced: `unpad=True`, which works off a GPU too, and whether or not it pays.
        outcome: why its latest pass in training left all blocks alone.
        leader: for a trainer's reference model, the trained model's module in the same place.
        weights: how many a block has, on average.
        badly_labelled: the batches that failed the check of their labels. A checkpoint around the
            module repeats its pass in the backward, where the labels are out of sight.
    """

    key = "normswap.unpad"
    outcome: Outcome = Reason.NOT_RUN

    def __init__(self, is_forced: bool = False, is_replayed: bool = False) -> None:
        self.is_forced, self.is_replayed = is_forced, is_replayed
        self.evidence, self.weights = Evidence(), 0
        self.leader: weakref.ref[nn.Module] | None = None
        self.blocks: dict[nn.Module, Block] = {}
        self.badly_labelled: dict[int, bool] = {}
        self._stand_ins: list[StandIn] = []

    def __call__(self, owner: nn.Module, args: object, *output: object) -> None:
        if not is_compiling():
            super().__call__(conventions.called_directly(owner), args, *output)
        elif compiler_allows_side_effects():
            self.outcome = UnpadReason.COMPILED

    def is_on(self, owner: nn.Module) -> bool:
        return self.is_forced or getattr(next(owner.parameters(), None), "is_cuda", False)

    def wants(self, owner: nn.Module) -> bool:
        """A pass without gradients counts in training mode: its twin with gradients may follow."""
        if self.is_replayed or torch.is_inference_mode_enabled() or not self.is_on(owner):
            return False
        if torch.is_grad_enabled():
            return True
        return self._trained(owner).training and not conventions.is_generating()

    def _trained(self, owner: nn.Module) -> nn.Module:
        leader = self.leader() if self.leader else None
        return owner if leader is None else leader

    def begin(self, owner: nn.Module) -> None:
        """It starts with the first block alone, so a batch that is too small costs little."""
        if self.outcome is not UnpadReason.TOO_SMALL:
            self._find_blocks(owner)
        trained = self._trained(owner)
        leading, reason = Stack.of(trained) or self, _why_not_now(trained)
        if not reason and not is_in_backward():
            leading.evidence.update(trained)
        reason = UnpadReason.READS_PADDING if leading.evidence.reads_padding else reason
        self.outcome = reason or UnpadReason.NOT_CALLED
        if reason:
            return
        current = Pass(leading.evidence, self.is_forced, leading.weights, self.badly_labelled)
        if self.is_forced:
            self._intercept_all(current)
        elif first := next((block for block in self.blocks if not why_left_alone(block)), None):
            name = _intercepted_name(first)
            handler = functools.partial(self._measure, current, first, name)
            self._stand_ins.append(StandIn(first, name, handler))

    def _find_blocks(self, owner: nn.Module) -> None:
        modules = [module for _, module in maskable_blocks(owner)]
        if modules != list(self.blocks):
            self.blocks = {module: self.blocks.get(module) or Block(module) for module in modules}
            # The evidence is about the blocks that were in these positions.
            self.evidence = Evidence() if self.weights else self.evidence
            self.weights = sum(map(gain.weights_in, modules)) // max(len(modules), 1)

    def _measure(
        self, current: Pass, first: nn.Module, name: str, _: object, /, *args: Any, **kwargs: Any
    ) -> Any:
        self.end()
        x = next((t for t in (*args, *kwargs.values()) if isinstance(t, Tensor)), None)
        if type(x) is not Tensor or x.ndim < 3 or x.is_nested:
            self.outcome = UnpadReason.NO_PADDING
        elif gain.keeps_gpu_busy(current.weights, x):
            self._intercept_all(current)
        else:
            self.outcome = UnpadReason.TOO_SMALL
        return getattr(first, name)(*args, **kwargs)

    def _intercept_all(self, current: Pass) -> None:
        self.outcome = None
        for position, (module, block) in enumerate(self.blocks.items()):
            block.outcome, name = UnpadReason.NOT_CALLED, _intercepted_name(module)
            if not why_left_alone(module):
                method = current.forward if name == "forward" else current.checkpoint
                handler = functools.partial(method, position, block)
                self._stand_ins.append(StandIn(module, name, handler))

    def end(self) -> None:
        while self._stand_ins:
            self._stand_ins.pop().remove()


def _intercepted_name(block: nn.Module) -> str:
    return checkpointing.FUNCTION if checkpointing.checkpoints_hooks(block) else "forward"


def why_left_alone(block: nn.Module) -> Outcome:
    if (state := state_of(block)) and state.excluded:
        return Reason.EXCLUDED(state.excluded)
    return UnpadReason.COMPILED if is_compiled(block) else None


def _why_not_now(trained: nn.Module) -> Outcome:
    if not trained.training:
        return UnpadReason.EVAL_MODE
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        return UnpadReason.CAPTURING
    return UnpadReason.HOOKED("every module") if has_global_hooks() else blocking_mode_now()
