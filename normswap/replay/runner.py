"""Deciding, for each call of one block, between a replay and the usual run.

A block runs as usual in its first pass, and is observed in its second. From then on each kind of
call that recurs gets graphs, which are kept for as long as the block's guards hold.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from normswap.blocks import tracing
from normswap.blocks.arguments import ArgumentReason, require_empty
from normswap.layout import describe
from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.replay import gain, interruptions
from normswap.replay.call import BlockCall
from normswap.replay.graphs import Graphs, Upstream
from normswap.replay.guards import Guards
from normswap.replay.node import OTHER_LAYOUT, Replay
from normswap.replay.reasons import ReplayReason
from normswap.replay.tensors import Strides
from normswap.replay.verification import Verification
from normswap.runtime.cache import remember
from normswap.torch_internals import has_gradient_hooks

if TYPE_CHECKING:
    from normswap.replay.pooling import Pooling
    from normswap.replay.stack import Stack

MOST_GRAPHS = 48
"""Pairs of them, for each block. A shape must make up this share of the calls to get one."""
_LONGEST_PAUSE = 1024
_REPLAYS_PER_CAPTURE, _CALLS_PER_CAPTURE, _REPLAYS_PER_FAILURE = 8, 64, 32
"""How many make up for one."""


class Runner:
    """One block's guards and graphs.

    Attributes:
        outcome: that of its latest call in training.
        calls: how often it has been called in this pass.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, self.calls = module, 0
        self.outcome: Outcome = Reason.NOT_RUN
        self.guards: Guards | None = None
        self.graphs: dict[Hashable, Graphs] = {}
        self._saved: dict[Hashable, list[int]] = {}
        """For each form of call that it was verified in, the tensors that it saves."""
        self._branches: set[int] = set()
        """The numbers of autograd nodes with which it was verified."""
        self._branches_by_shape = False
        self._findings: dict[Hashable, tuple[Fallback, int]] = {}
        """For each form in which it was found unfit: why, and until which call that stands."""
        self._expected: list[bool] | None = None
        self._strides: dict[Hashable, list[Strides]] = {}
        """For each key whose gradients came otherwise than contiguous, as after `torch.cat`."""
        self._counts: dict[Hashable, int] = {}
        self._total, self._failures = 0, 0.0
        self._pause = 1
        self._pause_reason: Fallback = ReplayReason.WARMING_UP
        self._captures_left: float = 4 * MOST_GRAPHS

    def choose(
        self, stack: Stack, call: BlockCall, usual: Callable[[], Any], runs_own_hooks: bool
    ) -> Callable[[], Any]:
        """What is to run. Raises `Unsupported` if that is `usual`."""
        # Each call of a block that runs twice in a pass needs activations of its own.
        key, self.calls, self._total = (call.key, self.calls), self.calls + 1, self._total + 1
        self._captures_left += 1 / _CALLS_PER_CAPTURE
        if (graphs := self.graphs.get(key)) is None:
            remember(self._counts, key, self._counts.get(key, 0) + 1)
        if self._pause:
            self._pause -= 1
            raise Unsupported(self._pause_reason)
        if self.guards and not self.guards.hold():
            # One change is the user's. Only a block that keeps changing is given a pause.
            refusal = self.refuse(ReplayReason.KEEPS_CHANGING)
            if self._pause:
                raise refusal
        if self.guards is None:
            return self._observe(stack, call, usual, runs_own_hooks)
        if graphs is None or not stack.pooling.admits(graphs):
            graphs = self._capture(stack, call, self.guards, key)
        if any(map(self.guards.snapshot.reaches, call.objects)):
            raise Unsupported(ArgumentReason.USES_OBJECT("value that its code also names"))
        if graphs.is_branched and any(map(has_gradient_hooks, self.guards.trained)):
            # Behind an output that gets no gradient, the hook would be called with `None`.
            raise Unsupported(ReplayReason.HOOKED("a weight"))
        for position, layer in graphs.caches:
            require_empty(call.objects[position], layer)
        self.outcome, self._failures = None, max(self._failures - 1 / _REPLAYS_PER_FAILURE, 0)
        self._captures_left += 1 / _REPLAYS_PER_CAPTURE
        saved, age = self._saved[call.form], stack.pooling.passes
        on_fallback = functools.partial(self._on_fallback, key)
        return Replay(graphs, call, self.guards, saved, age, stack.copies, on_fallback)

    def refuse(self, reason: Fallback) -> Unsupported:
        """Examining a block takes longer than running it, so each refusal doubles the pause."""
        self.forget()
        self.outcome = self._pause_reason = reason
        self._pause = self._next_pause()
        return Unsupported(reason)

    def _next_pause(self) -> int:
        """None for a first failure. Each of the next is forgiven after some replays."""
        pause = 2 ** math.ceil(self._failures) // 2
        self._failures = min(self._failures + 1, _LONGEST_PAUSE.bit_length())
        return pause

    def forget(self) -> None:
        self.guards, self.graphs, self._saved, self._findings = None, {}, {}, {}
        self._branches.clear()

    def _observe(
        self, stack: Stack, call: BlockCall, usual: Callable[[], Any], runs_own_hooks: bool
    ) -> Callable[[], Any]:
        """The usual run. If it turns out to have no effects, the block gets its guards."""
        if not tracing.is_available():
            raise Unsupported(ReplayReason.PROFILED)
        on_free = functools.partial(_on_free, weakref.ref(stack.pooling), weakref.ref(self))
        try:
            guards = Guards(self.module, runs_own_hooks, on_free)
        except Unsupported as error:
            raise self.refuse(error.fallback) from None

        def observed() -> Any:
            with guards.following():
                result = usual()
            if guards.effect or not guards.hold():
                self.refuse(guards.effect or ReplayReason.CHANGES_STATE)
            elif call.has_changed():
                self.refuse(ArgumentReason.CHANGED)
            else:
                # One that keeps being refused keeps its reason.
                is_failing = self._failures > 1
                self.outcome = self._pause_reason if is_failing else ReplayReason.WARMING_UP
                self.guards = guards
            return result

        return observed

    def _capture(self, stack: Stack, call: BlockCall, guards: Guards, key: Hashable) -> Graphs:
        """A block is verified once for each branch, and a shape on the first block of a class."""
        if (finding := self._findings.get(call.form)) and self._total < finding[1]:
            raise Unsupported(finding[0])
        count = self._counts.get(key, 0)
        recurs = count > 1 and count * MOST_GRAPHS >= self._total
        if not (recurs or call.bucket):
            raise Unsupported(ReplayReason.NEW_SHAPE)
        if self._captures_left < 1 or (key not in self.graphs and len(self.graphs) >= MOST_GRAPHS):
            raise Unsupported(ReplayReason.TOO_MANY_GRAPHS)
        pays = stack.gains.pays(self.module, call, stack.is_forced)
        if pays is False:
            raise Unsupported(ReplayReason.NO_GAIN)
        arena, tape = stack.pooling.room_for(call)
        if not tracing.is_available():
            raise self.refuse(ReplayReason.PROFILED)
        self._captures_left, handled = self._captures_left - 1, sys.exc_info()[1]
        seen = Upstream(self._expected, self._strides.get(key))
        is_audited_first = call.form not in self._saved or pays is None or bool(seen.strides)
        is_audited_first |= self._branches_by_shape
        try:
            with interruptions.deferred_signals(), guards.without_effects():
                verification = None
                if is_audited_first:
                    verification = _verification(seen, call, guards, arena.pool)
                host_state = torch.get_rng_state()
                with contextlib.nullcontext() if verification else guards.only_known_code():
                    graphs = Graphs(arena, tape, call, guards, seen, stack.kernel)
                if not (verification or graphs.nodes in self._branches):
                    # No audit has kept this branch from drawing on the CPU.
                    torch.set_rng_state(host_state)
                    verification = _verification(seen, call, guards, arena.pool, graphs)
            if verification:
                verification.check(graphs)
                self._saved[call.form] = verification.saved
                self._branches.add(graphs.nodes)
                if pays is None:
                    pays = stack.is_forced or gain.is_faster(graphs, verification)
                    stack.gains.note(self.module, call, pays)
        except Exception as error:
            if interruptions.comes_from_signal(error):
                raise
            reason = why_failed(error, handled)
            if reason is ReplayReason.OUTSIDE_TENSOR and not is_audited_first:
                # A capture may have cached it in the pool, where other graphs would overwrite it.
                arena.pool.retire()
            if reason is ReplayReason.NEW_BRANCH:
                self._branches_by_shape = True
                raise Unsupported(reason) from None
            may_pass = guards.effect or reason is ReplayReason.REPLAY_DIFFERS
            if may_pass or not isinstance(error, Unsupported):
                raise self.refuse(reason) from None
            # While the guards hold, another audit would find the same.
            self.graphs, self._saved = {}, {}
            self._findings[call.form] = reason, self._total + _LONGEST_PAUSE
            raise Unsupported(reason) from None
        if not pays:
            raise Unsupported(ReplayReason.NO_GAIN)
        self.graphs[key] = graphs
        return graphs

    def _on_fallback(self, key: Hashable, reason: str, upstream: Sequence[Tensor | None]) -> None:
        """A backward without its graph runs the forward once more, which is slower than usual."""
        self.outcome = ReplayReason.EAGER_BACKWARD(reason)
        had_gradient = [gradient is not None for gradient in upstream]
        is_other = any(had_gradient != graphs.expected for graphs in self.graphs.values())
        if is_other and self._expected is None:
            self._expected, self.graphs = had_gradient, {}
            return
        if reason == OTHER_LAYOUT and (metas := describe(upstream)):
            is_first = key not in self._strides
            remember(self._strides, key, [meta.strides for meta in metas if meta])
            self.graphs.pop(key, None)
            if is_first:
                return
        self._pause, self._pause_reason = self._next_pause(), self.outcome


def _verification(seen: Upstream, *arguments: Any) -> Verification:
    verification = Verification(*arguments)
    verification.differentiate(seen)
    return verification


def _on_free(pooling: weakref.ref[Pooling], runner: weakref.ref[Runner]) -> None:
    """A weight has moved or has been freed, maybe for good. The pool need not wait for a pass."""
    if (found := runner()) and found.graphs:
        found.graphs = {}
        if owner := pooling():
            owner.close_if_unused()


def why_failed(error: BaseException, handled: BaseException | None) -> Fallback:
    """Names the first error since `handled`, the caller's own. Later ones only follow from it."""
    first = error
    while first.__context__ and first.__context__ is not handled:
        first = first.__context__
        # Its frames are in a cycle, and would keep the pool until the next collection.
        first.__traceback__ = None
    error.__traceback__ = None
    if refusals := [each for each in (error, first) if isinstance(each, Unsupported)]:
        return refusals[0].fallback
    return ReplayReason.CAPTURE_FAILED(type(first).__name__, str(first).partition("\n")[0])
