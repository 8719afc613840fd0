"""Deciding, for each call of a block, between running it packed and running it padded.

The choice depends on the batch, on the block, and on what earlier optimizer steps have shown. So
a batch that runs twice in one step is treated alike, and so is a rerun with the same seed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from normswap.blocks.arguments import tensors_in
from normswap.blocks.passes import StandIn
from normswap.integrations import output_capturing
from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.runtime.cache import remember
from normswap.torch_internals import (
    checkpoint_of,
    foreign_hooks,
    is_in_backward,
    saved_tensor_hooks,
    version_of,
)
from normswap.unpad import conventions, gain, masks
from normswap.unpad.call import Call, Forward
from normswap.unpad.evidence import Evidence
from normswap.unpad.packing import Packing
from normswap.unpad.reasons import UnpadReason
from normswap.unpad.verdicts import Verdicts
from normswap.unpad.verification import why_failed

Plan = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
"""Runs a block, given its forward and its padded arguments."""


@dataclass(eq=False)
class Block:
    """`outcome` and the share of tokens `dropped` are those of its latest call in training."""

    module: nn.Module
    outcome: Outcome = Reason.NOT_RUN
    dropped: float = 0.0
    was_unpadded: bool = False
    is_checkpointed_outside: bool = False
    verdicts: Verdicts = field(init=False)

    def __post_init__(self) -> None:
        self.verdicts = Verdicts(self.module)


class Pass:
    """Its methods `forward` and `checkpoint` stand in for a block's own."""

    def __init__(
        self, evidence: Evidence, is_forced: bool, weights: int, badly_labelled: dict[int, bool]
    ) -> None:
        self.evidence, self.is_forced, self.weights = evidence, is_forced, weights
        self.badly_labelled = badly_labelled
        self.has_gradients, self.hooks = torch.is_grad_enabled(), saved_tensor_hooks(True)
        self._packings: dict[object, tuple[Tensor | None, Packing | Fallback]] = {}

    def forward(
        self, position: int, block: Block, forward: Forward, /, *args: Any, **kwargs: Any
    ) -> Any:
        self._look_for_checkpoint(block)
        return self._choose(position, block, forward, args, kwargs)(forward, args, kwargs)

    def checkpoint(
        self, position: int, block: Block, checkpoint: Forward, call: Any, /, *args: Any
    ) -> Any:
        """For a layer that checkpoints its whole call, hooks and all."""
        self._look_for_checkpoint(block)
        keys = [output_capturing.key_of(hook) for hook in foreign_hooks(block.module)]
        if all(key and not output_capturing.is_wanted(key) for key in keys):
            # With no hook to see it, the checkpoint can be given the packed input.
            def forward(*args: Any, **kwargs: Any) -> Any:
                return checkpoint(functools.partial(call.func, **kwargs), *args)

            plan = self._choose(position, block, block.module.forward, args, call.keywords)
            return plan(forward, args, call.keywords)

        try:
            Call(conventions.parameters(block.module), args, call.keywords)
        except Unsupported as error:
            block.outcome = error.fallback
            return checkpoint(call, *args)
        plans: list[Plan] = []

        def same_on_recompute(forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
            if not plans:
                plans.append(self._choose(position, block, forward, args, kwargs))
            return plans[0](forward, args, kwargs)

        def call_with_stand_in(*args: Any) -> Any:
            stand_in = StandIn(block.module, "forward", same_on_recompute)
            try:
                return call(*args)
            finally:
                stand_in.remove()

        return checkpoint(call_with_stand_in, *args)

    def _look_for_checkpoint(self, block: Block) -> None:
        """One that began inside this pass would call the block again after it."""
        hooks = saved_tensor_hooks(True)
        if hooks and hooks != self.hooks and checkpoint_of(hooks[0]):
            block.is_checkpointed_outside = True
        block.is_checkpointed_outside |= self.has_gradients and not torch.is_grad_enabled()

    def _choose(
        self, position: int, block: Block, forward: Forward, args: Any, kwargs: Any
    ) -> Plan:
        evidence = self.evidence
        try:
            if block.is_checkpointed_outside:
                raise Unsupported(UnpadReason.OUTER_CHECKPOINT)
            call = Call(conventions.parameters(block.module), args, kwargs)
            block.verdicts.raise_if_refused(call)
            packing = self._packing_for(call)
            if packing.sequences.padding and position not in evidence.cleared:
                block.outcome = UnpadReason.OBSERVING
                verify = functools.partial(block.verdicts.style_for, forward, call, packing.size)
                return functools.partial(self._observed, position, block, packing, [verify])
            if packing.sequences.padding and position < evidence.last_counter:
                raise Unsupported(UnpadReason.LATER_BLOCK)
            if not evidence.has_stepped:
                evidence.wait_for_step()
                raise Unsupported(UnpadReason.OBSERVING)
            if self.badly_labelled.get(packing.identity):
                raise Unsupported(UnpadReason.LABELS)
            style = block.verdicts.style_for(forward, call, packing.size)
        except Exception as error:
            block.outcome = why_failed(error)
            return _padded
        return functools.partial(_packed, block, packing, style)

    def _packing_for(self, call: Call) -> Packing:
        """Each mask is read once. It is kept, so that no other gets its id."""
        key = (id(call.mask), call.shape, call.mask is not None and version_of(call.mask))
        if key not in self._packings:
            try:
                self._packings[key] = call.mask, self._read(call)
            except Unsupported as error:
                self._packings[key] = call.mask, error.fallback
        if isinstance(found := self._packings[key][1], Packing):
            return found
        raise Unsupported(found)

    def _read(self, call: Call) -> Packing:
        x, mask = call.x, call.mask
        if mask is None:
            sequences = masks.whole_row(x.shape[1])
        else:
            sequences = masks.read(mask, conventions.labelled_positions(call.shape, x.device))
        if not (self.is_forced or gain.pays(self.weights, x, sequences)):
            raise Unsupported(UnpadReason.NO_GAIN)
        packing = Packing(sequences, mask, x.device)
        packing.checks_at_once = self.evidence.may_step_in_backward()
        if not is_in_backward():
            self.badly_labelled.pop(packing.identity, None)
        if sequences.has_bad_label:
            remember(self.badly_labelled, packing.identity, True)
        return packing

    def _observed(
        self,
        position: int,
        block: Block,
        packing: Packing,
        due: list[Callable[[], object]],
        forward: Forward,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """The padded run, with hooks for the gradients. The input's shows a loss inside it.

        The verification that is `due` follows it, since a block's first run may set things up.
        """
        for x in tensors_in([args, kwargs])[:1]:
            if x.grad_fn is not None:
                self.evidence.observe(None, x, packing)
        output = forward(*args, **kwargs)
        shape = packing.sequences.shape
        tracked = [t for t in tensors_in(output) if t.grad_fn and t.shape[:2] == shape]
        for tensor in tracked:
            self.evidence.observe(position, tensor, packing)
        if torch.is_grad_enabled() and not tracked:
            block.outcome = UnpadReason.NO_GRADIENT
        elif due:
            try:
                due.pop()()
            except Exception as error:
                block.outcome = why_failed(error)
                if block.outcome in (UnpadReason.COUNTS, UnpadReason.CHANGES_STATE):
                    self.evidence.last_counter = max(self.evidence.last_counter, position)
        return output


def _padded(forward: Forward, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _packed(
    block: Block,
    packing: Packing,
    style: conventions.Style,
    forward: Forward,
    args: Any,
    kwargs: Any,
) -> Any:
    """The block has no effects, so if it fails on this batch, it can still run padded."""
    sequences = packing.sequences
    block.outcome, block.dropped = None, sequences.padding / len(packing.inverse)
    try:
        call = Call(conventions.parameters(block.module), args, kwargs)
        output = call.run_packed(forward, packing, style)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        block.outcome = why_failed(error)
    else:
        block.was_unpadded = True
        return output
    return forward(*args, **kwargs)
