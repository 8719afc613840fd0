"""The hook on a module that calls blocks. It stands in for them in a pass, and owns their pool."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from normswap.blocks.arguments import bucket_among
from normswap.blocks.find import blocks_of, why_left_alone
from normswap.blocks.passes import PassHook, StandIn
from normswap.integrations import checkpointing
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.replay import capture, interruptions
from normswap.replay.call import BlockCall, Checkpointing
from normswap.replay.gain import Gains
from normswap.replay.graphs import Arena, Graphs, Tape
from normswap.replay.memory import Budget
from normswap.replay.node import Replay
from normswap.replay.reasons import ReplayReason
from normswap.replay.runner import Runner, why_failed
from normswap.replay.tensors import Copies
from normswap.runtime.modes import blocking_mode_now
from normswap.torch_internals import (
    caches_parametrizations,
    checkpointed_function,
    dispatch_mode_count,
    dispatch_modes,
    has_foreign_hooks,
    has_global_hooks,
    is_in_backward,
    outside_checkpoint,
    saved_tensor_hooks,
)

_IDLE_PASSES = 64
"""In training without a replay, after which the pool is freed."""
_WITHOUT_GRADIENTS = 1 / 16
"""What such a pass counts for. Some jobs generate hundreds of tokens before each step."""
_HEADROOM = 1.5
"""How many times the batch that has outgrown one pool the next is made for."""
_CAPTURES_PER_MISS, _PASSES_PER_MISS = 4, 32
"""A larger batch runs as usual, until such misses are frequent and cost as much as a new pool."""


class Stack(PassHook):
    """The blocks that one module calls.

    Attributes:
        passes: how many there have been in training.
        copies: of this pass's inputs, for a backward that has to recompute.
    """

    key = "normswap.replay"

    def __init__(self, is_forced: bool = False) -> None:
        super().__init__(is_forced)
        self.passes, self._idle = 0, 0.0
        self.runners: dict[nn.Module, Runner] = {}
        self.copies = Copies()
        self.gains = Gains()
        self._arena: Arena | None = None
        self._tape: Tape | None = None
        self._owner: Callable[[], Any] = lambda: None
        self._budget, self._is_first_call = Budget(), False
        self._refusal: Outcome = None

    def wants(self, owner: nn.Module) -> bool:
        """A pass without gradients is not replayed, but may need the pool's memory."""
        return self.is_on(owner) and (torch.is_grad_enabled() or self._arena is not None)

    def begin(self, owner: nn.Module) -> None:
        modules, known = [module for _, module in blocks_of(owner)], self.runners
        self.runners = {module: known.get(module) or Runner(module) for module in modules}
        self._owner, self._is_first_call, self._refusal = weakref.ref(owner), True, None
        self.passes += (is_training := torch.is_grad_enabled())
        self.outcome = None if is_training else self.outcome
        has_left_training = not (is_training or self._idle)
        self._idle += 1 if is_training else _WITHOUT_GRADIENTS
        for module, runner in self.runners.items():
            runner.calls = 0
            if has_left_training and runner.guards and not runner.guards.has_weights_of(module):
                runner.forget()
            reason = why_left_alone(module)
            if is_training:
                runner.outcome = reason or ReplayReason.NOT_CALLED
            if reason:
                continue
            if is_training and checkpointing.is_active(module):
                handler = functools.partial(self._checkpoint, runner)
                self.stand_ins.append(StandIn(module, checkpointing.FUNCTION, handler))
            else:
                handler = functools.partial(self._forward, runner)
                self.stand_ins.append(StandIn(module, "forward", handler))

    def end(self) -> None:
        self.copies.clear()
        if self._tape:
            self._tape.held.clear()
        self._tape = None
        if self._arena and self._idle > _IDLE_PASSES:
            self.release()
        self.close_if_unused()

    def close_if_unused(self) -> None:
        if self._tape is None and not any(runner.graphs for runner in self.runners.values()):
            self.close()

    def close(self) -> None:
        """Frees the pool, once no backward needs it."""
        if self._arena is not None:
            for runner in self.runners.values():
                runner.graphs = {}
            self._arena = self._tape = None
            capture.Pool.release_closed()

    def release(self) -> None:
        """Also lets go of the weights, which may be replaced or freed next."""
        for runner in self.runners.values():
            runner.forget()
        self.close()

    def detach(self, owner: nn.Module) -> None:
        super().detach(owner)
        self.close()

    def _forward(self, runner: Runner, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        usual = functools.partial(forward, *args, **kwargs)
        if not _is_all_of_a_checkpoint(runner.module):
            return self._choose(runner, usual, False, forward, args, kwargs, Checkpointing.NONE)()
        # The replay recomputes by itself, so the caller's checkpoint is left with nothing to do.
        with outside_checkpoint():
            run = self._choose(runner, usual, False, forward, args, kwargs, Checkpointing.PLAIN)
            if isinstance(run, Replay):
                return run()
        return run()

    def _checkpoint(self, runner: Runner, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For a layer's checkpointing function, which may be a wrapper around PyTorch's."""

        def checkpoint(forward: Any, *args: Any, **options: Any) -> Any:
            usual = functools.partial(torch.utils.checkpoint.checkpoint, forward, *args, **options)
            is_reentrant = checkpointing.is_reentrant(forward, options, runner.module)
            if is_reentrant is None:
                runner.outcome = ReplayReason.OTHER_CHECKPOINT
                return usual()
            kind = Checkpointing.REENTRANT if is_reentrant else Checkpointing.PLAIN
            bare = functools.partial(forward.func, *forward.args)
            runs_hooks = checkpointing.covers_hooks(forward)
            return self._choose(runner, usual, runs_hooks, bare, args, forward.keywords, kind)()

        runner.outcome = ReplayReason.OTHER_CHECKPOINT
        return checkpointing.with_checkpoint(function, checkpoint)(*args, **kwargs)

    def _choose(
        self, runner: Runner, usual: Callable[[], Any], runs_hooks: bool, *given: Any
    ) -> Callable[[], Any]:
        """What is to run. `given` are the arguments of a `BlockCall`."""
        handled = sys.exc_info()[1]
        try:
            x = next((t for t in (*given[1], *given[2].values()) if isinstance(t, Tensor)), None)
            if x is not None and self._is_first_call and not dispatch_mode_count():
                self._is_first_call = False
                bucket = bucket_among(*given[1:3])
                self._check_memory(x, int(x.numel() * (bucket.padded_ratio if bucket else 1)))
            if not torch.is_grad_enabled():
                if runner.outcome is ReplayReason.NOT_CALLED:
                    runner.outcome = ReplayReason.NESTED
                run = usual
            elif reason := _why_not_now() or (x is not None and capture.Pool.why_not_on(x.device)):
                raise Unsupported(reason)
            else:
                run = runner.choose(self, BlockCall(*given), usual, runs_hooks)
                self._idle = self._idle if runner.outcome else 0
        except Unsupported as error:
            runner.outcome, run = error.fallback, usual
        except Exception as error:
            if interruptions.comes_from_signal(error):
                raise
            # Nothing of the block's has run yet, so a fault in examining it need not end the job.
            runner.refuse(why_failed(error, handled))
            run = usual
        return run

    def _check_memory(self, x: Tensor, elements: int) -> None:
        """The largest batch so far may need the pool's memory."""
        if self._budget.begin_pass(x.device, elements, bool(self._arena)) and self._arena:
            if not self._budget.has_room(x.device, self._owner()):
                self.close()

    def admits(self, graphs: Graphs) -> bool:
        """Whether replaying these would overwrite no activations that a backward waits for."""
        pool = graphs.arena.pool
        is_current = graphs.arena is self._arena and pool.serves(pool.device)
        return is_current and not self._in_the_way(graphs.tape, graphs.position)

    def _in_the_way(self, tape: Tape, position: int) -> list[Any]:
        if self._arena is None or self._arena.is_free_for(tape, position):
            return []
        return [each for each in self._arena.in_the_way_of(tape, position) if each.is_awaited]

    def room_for(self, call: BlockCall) -> tuple[Arena, Tape]:
        """Where the call can be captured now. Raises `Unsupported` if it cannot."""
        tape = self._tape or Tape()
        if in_the_way := self._in_the_way(tape, tape.length):
            if in_the_way[0].age == self.passes:
                # This block is missing from their tape. The next pass captures all of them anew.
                for runner in self.runners.values():
                    kept = runner.graphs.items()
                    runner.graphs = {k: g for k, g in kept if g.tape is not in_the_way[0].tape}
            raise Unsupported(ReplayReason.PENDING)
        if self._tape is None and self._refusal is None:
            if thread := interruptions.thread_using_torch():
                self._refusal = ReplayReason.OTHER_THREAD(thread)
            elif not self._budget.has_room(call.device, self._owner()):
                self._refusal = ReplayReason.MEMORY
        if self._refusal:
            raise Unsupported(self._refusal)
        if self._arena and not self._arena.pool.serves(call.device):
            self.close()
        if self._arena and self._tape is None and call.tensors[0].nbytes > self._arena.size:
            self._arena = self._enlarged(call)
        self._arena = self._arena or Arena(call.device, self.passes)
        self._tape = self._tape or Tape()
        self._idle = 0
        return self._arena, self._tape

    def _enlarged(self, call: BlockCall) -> Arena:
        """A larger call would fit none of the pool's free blocks, which would stay for nothing."""
        assert self._arena
        self._arena.misses += 1
        misses, age = self._arena.misses, self.passes - self._arena.birth
        shapes = max(len(runner.graphs) for runner in self.runners.values())
        if misses * _CAPTURES_PER_MISS < shapes or misses * _PASSES_PER_MISS < age:
            self._refusal = ReplayReason.NEW_SHAPE
            raise Unsupported(self._refusal)
        # Up to the padded batch, for which the budget has found room.
        ratio = call.bucket.padded_ratio if call.bucket else 1
        size = int(call.tensors[0].nbytes * min(max(ratio, 1), _HEADROOM))
        reserve = self._arena.pool.reserved() * size // (self._arena.size or size)
        self.close()
        arena = Arena(call.device, self.passes, size)
        if size > call.tensors[0].nbytes:
            arena.pool.reserve(reserve)
        return arena


def _is_all_of_a_checkpoint(block: nn.Module) -> bool:
    """As after `checkpoint(block, x)`. Any other code in it would have it recompute the block."""
    function = checkpointed_function()
    is_own = function is block or (type(function) is MethodType and function == block.__call__)
    return is_own and not has_foreign_hooks(block)


def _why_not_now() -> Outcome:
    """Why no block may be replayed on this thread now."""
    if dispatch_mode_count():
        return Reason.MODE(type(dispatch_modes()[0]).__name__)
    if saved_tensor_hooks(True) is not None or is_in_backward():
        return ReplayReason.NESTED
    if caches_parametrizations():
        return Reason.MODE("of `parametrize.cached`")
    if torch.is_anomaly_enabled():
        return Reason.MODE("of anomaly detection")
    return ReplayReason.HOOKED("every module") if has_global_hooks() else blocking_mode_now()
