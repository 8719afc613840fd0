"""Deciding, for each call of a block, between running it packed and running it padded.

The choice depends on the batch, on the block, and on what earlier optimizer steps have shown. So
a batch that runs twice in one step is treated alike, and so is a rerun with the same seed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain
from typing import TYPE_CHECKING, Any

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
from normswap.unpad.packing import Packing, Tables
from normswap.unpad.reasons import UnpadReason
from normswap.unpad.trial import Trial
from normswap.unpad.verdicts import Verdicts, why_hooked
from normswap.unpad.verification import why_failed

if TYPE_CHECKING:
    from normswap.unpad.stack import Stack

Plan = Callable[[Forward, tuple[Any, ...], dict[str, Any]], Any]
"""Runs a block, given its forward and its padded arguments."""
_NO_REFUSALS = (None, UnpadReason.OBSERVING, UnpadReason.LABELS, UnpadReason.NO_GRADIENT)
"""Outcomes that say nothing against a block."""
_UNSEEN_IN_RESULTS = (UnpadReason.COUNTS, UnpadReason.SUMMARISES, UnpadReason.CHANGES_STATE)
"""Ways of reading padding that a trial may miss. A count may bind only on another batch."""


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

    def ignores_padding(self, trial: Trial) -> bool:
        """Whether it is shown to."""
        if why_hooked(self.module):
            return self.was_unpadded
        return self.outcome not in _UNSEEN_IN_RESULTS and self.verdicts.ignores_padding(trial)


class Pass:
    """Its methods `forward` and `checkpoint` stand in for a block's own."""

    def __init__(self, stack: Stack, evidence: Evidence, weights: int) -> None:
        self.evidence, self.weights, self.badly_labelled = evidence, weights, stack.badly_labelled
        self.is_forced, self.kernel = stack.is_forced, stack.kernel
        self.has_gradients, self.hooks = torch.is_grad_enabled(), saved_tensor_hooks(True)
        self._packings: dict[object, tuple[Tensor | None, Packing | Fallback]] = {}
        self._padding: Tables | None = None
        """Of the latest mask with padding, which the blocks so far may have dropped."""
        self._called: set[int] = set()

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
            if not self._is_trial_due(position):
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
        plan: Plan = _padded
        self._called.add(position)
        try:
            if block.is_checkpointed_outside:
                raise Unsupported(UnpadReason.OUTER_CHECKPOINT)
            call = Call(conventions.parameters(block.module), args, kwargs)
            block.verdicts.raise_if_refused(call)
            packing = self._packing_for(call)
            if packing.sequences.padding:
                if self._is_frozen(position, block, call):
                    raise Unsupported(UnpadReason.NO_GRADIENT)
                if position not in evidence.cleared:
                    due = [functools.partial(block.verdicts.style_for, forward, call, packing.size)]
                    plan = functools.partial(self._observed, position, block, packing.tables, due)
                    raise Unsupported(UnpadReason.OBSERVING)
                if position in evidence.before_reader:
                    raise Unsupported(UnpadReason.LATER_BLOCK)
            if not evidence.has_stepped:
                evidence.wait_for_step()
                raise Unsupported(UnpadReason.OBSERVING)
            if packing.sequences.has_bad_label:
                raise Unsupported(UnpadReason.LABELS)
            style = block.verdicts.style_for(forward, call, packing.size)
        except Exception as error:
            block.outcome = why_failed(error)
            is_in_doubt = plan is not _padded and not block.verdicts.has_passed
            if is_in_doubt or block.outcome not in _NO_REFUSALS:
                return self._with_trial(position, block, plan, forward, args, kwargs)
            return plan
        return functools.partial(_packed, block, packing, style)

    def _is_frozen(self, position: int, block: Block, call: Call) -> bool:
        """No backward would then notice a loss that has begun to read the block's padding."""
        frozen = self.evidence.frozen
        if not self.has_gradients:
            return position in frozen
        if call.x.requires_grad or any(
            t.requires_grad for t in chain(tensors_in(call.arguments), block.module.parameters())
        ):
            frozen.discard(position)
            return False
        frozen.add(position)
        return True

    def _is_trial_due(self, position: int) -> bool:
        """A batch with little padding shows little, so one with much more is tried again."""
        evidence, padding = self.evidence, self._padding
        if padding is None or padding.dropped.numel() <= 2 * evidence.tried.get(position, 0):
            return False
        return not self._called - {position} <= evidence.before_reader

    def _with_trial(
        self, position: int, block: Block, plan: Plan, forward: Forward, args: Any, kwargs: Any
    ) -> Plan:
        """If the padded run leaves the block refused, a trial decides on the blocks before it."""
        if position in self.evidence.readers:
            self._note_reader(position)
        if block.verdicts.has_new_state:
            block.verdicts.has_new_state = False
            self.evidence.tried.pop(position, None)
        tables = self._padding
        if tables is None or not self._is_trial_due(position):
            return plan
        if type(x := _hidden_states(args, kwargs)) is not Tensor:
            return plan
        if x.ndim < 3 or x.shape[:2] != tables.shape:
            if x.shape[:-1].numel() == tables.inverse.numel():
                # These may be the batch's tokens in another layout, where we cannot find padding.
                self._note_reader(position)
            return plan
        due = [Trial(forward, args, kwargs, tables)]

        def run_and_try(forward: Forward, args: Any, kwargs: Any) -> Any:
            output = plan(forward, args, kwargs)
            if (trial := due and due.pop()) and block.outcome not in _NO_REFUSALS:
                self.evidence.tried[position] = tables.dropped.numel()
                if not block.ignores_padding(trial):
                    self._note_reader(position)
            return output

        return run_and_try

    def _note_reader(self, position: int) -> None:
        """A block may be called again after later ones, or be skipped in this pass."""
        self.evidence.readers.add(position)
        self.evidence.before_reader |= {*range(position), *self._called} - {position}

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
            sequences = masks.read(mask, conventions.labelled_positions(mask))
        if not (self.is_forced or gain.pays(self.weights, x, sequences)):
            raise Unsupported(UnpadReason.NO_GAIN)
        packing = Packing(sequences, mask, x.device, gain.size_for(self.weights, x, sequences))
        packing.tables.kernel = self.kernel
        packing.tables.checks_at_once = self.evidence.may_step_in_backward()
        if sequences.padding:
            self._padding = packing.tables
            if self._had_bad_label(packing):
                packing.sequences = sequences._replace(has_bad_label=True)
        return packing

    def _had_bad_label(self, packing: Packing) -> bool:
        """In the pass that a checkpoint repeats; or else in the latest one with this padding."""
        identity, known = packing.tables.identity, self.badly_labelled
        checkpoint = checkpoint_of(self.hooks[0]) if self.hooks else None
        exact = identity, id(checkpoint.frame if checkpoint else conventions.calling_context())
        if is_in_backward():
            return known.get(exact, known.get(identity, False))
        for key in (exact, identity):
            known.pop(key, None)
            remember(known, key, packing.sequences.has_bad_label)
        return False

    def _observed(
        self,
        position: int,
        block: Block,
        tables: Tables,
        due: list[functools.partial[conventions.Style]],
        forward: Forward,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """The padded run, with hooks for the gradients. The input's shows a loss inside it.

        The verification that is `due` follows it, since a block's first run may set things up.
        """
        x = _hidden_states(args, kwargs)
        if x is not None and x.grad_fn is not None:
            self.evidence.observe(None, x, tables)
        output = forward(*args, **kwargs)
        tracked = [t for t in tensors_in(output) if t.grad_fn and t.shape[:2] == tables.shape]
        for tensor in tracked:
            self.evidence.observe(position, tensor, tables)
        if torch.is_grad_enabled() and not tracked:
            block.outcome = UnpadReason.NO_GRADIENT
        elif due:
            try:
                due.pop()()
            except Exception as error:
                block.outcome = why_failed(error)
        return output


def _hidden_states(args: Any, kwargs: Any) -> Tensor | None:
    return next((value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)), None)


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
    block.outcome, block.dropped = None, sequences.padding / packing.tables.inverse.numel()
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
