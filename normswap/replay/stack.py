"""The hook on a module that calls blocks. It stands in for them during a pass."""

from __future__ import annotations

import functools
import sys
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
from normswap.replay.guards import is_inside_examined_block
from normswap.replay.node import Replay
from normswap.replay.pooling import Pooling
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

_PASSES_PER_LOOK = 16
"""Without gradients, between two looks for replaced weights, which the guards would keep alive."""


class Stack(PassHook):
    """The blocks that one module calls. `copies` are of this pass's inputs, to recompute from."""

    key = "normswap.replay"

    def __init__(self, is_forced: bool = False, kernel: str = "auto") -> None:
        super().__init__(is_forced, kernel)
        self.runners: dict[nn.Module, Runner] = {}
        self.copies, self.gains, self.pooling = Copies(), Gains(), Pooling()
        self._untrained = 0

    def wants(self, owner: nn.Module) -> bool:
        """A pass without gradients is not replayed, but may need the pool's memory."""
        if not torch.is_grad_enabled() and not self._untrained % _PASSES_PER_LOOK:
            for module, runner in self.runners.items():
                if runner.guards and not runner.guards.has_weights_of(module):
                    runner.forget()
        self._untrained = 0 if torch.is_grad_enabled() else self._untrained + 1
        return self.is_on(owner) and (torch.is_grad_enabled() or self.pooling.is_open)

    def begin(self, owner: nn.Module) -> None:
        modules, known = [module for _, module in blocks_of(owner)], self.runners
        self.runners = {module: known.get(module) or Runner(module) for module in modules}
        is_training = torch.is_grad_enabled()
        self.outcome = None if is_training else self.outcome
        self.pooling.begin_pass(owner, list(self.runners.values()), is_training)
        for module, runner in self.runners.items():
            runner.calls = 0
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
        self.pooling.end_pass()

    def detach(self, owner: nn.Module) -> None:
        super().detach(owner)
        self.pooling.close()

    def _forward(self, runner: Runner, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        usual = functools.partial(forward, *args, **kwargs)
        if not _is_all_of_a_checkpoint(runner.module):
            return self.choose(runner, usual, False, forward, args, kwargs, Checkpointing.NONE)()
        # The replay recomputes by itself, so the caller's checkpoint is left with nothing to do.
        with outside_checkpoint():
            run = self.choose(runner, usual, False, forward, args, kwargs, Checkpointing.PLAIN)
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
            return self.choose(runner, usual, runs_hooks, bare, args, forward.keywords, kind)()

        runner.outcome = ReplayReason.OTHER_CHECKPOINT
        return checkpointing.with_checkpoint(function, checkpoint)(*args, **kwargs)

    def choose(
        self, runner: Runner, usual: Callable[[], Any], runs_hooks: bool, *given: Any
    ) -> Callable[[], Any]:
        """What is to run. `given` are the arguments of a `BlockCall`."""
        handled = sys.exc_info()[1]
        try:
            x = next((t for t in (*given[1], *given[2].values()) if isinstance(t, Tensor)), None)
            if x is not None and self.pooling.is_unchecked and not dispatch_mode_count():
                self.pooling.check_memory(x, bucket_among(*given[1:3]))
            if not torch.is_grad_enabled():
                if runner.outcome is ReplayReason.NOT_CALLED:
                    runner.outcome = ReplayReason.NESTED
                run = usual
            elif reason := why_not_now() or (x is not None and capture.Pool.why_not_on(x.device)):
                raise Unsupported(reason)
            else:
                run = runner.choose(self, BlockCall(*given), usual, runs_hooks)
                self.pooling.idle = self.pooling.idle if runner.outcome else 0
        except Unsupported as error:
            runner.outcome, run = error.fallback, usual
        except Exception as error:
            if interruptions.comes_from_signal(error):
                raise
            # Nothing of the block's has run yet, so a fault in examining it need not end the job.
            runner.refuse(why_failed(error, handled))
            run = usual
        return run


def _is_all_of_a_checkpoint(block: nn.Module) -> bool:
    """As after `checkpoint(block, x)`. Any other code in it would have it recompute the block."""
    function = checkpointed_function()
    is_own = function is block or (type(function) is MethodType and function == block.__call__)
    return is_own and not has_foreign_hooks(block)


def why_not_now() -> Outcome:
    """Why no block may be replayed on this thread now."""
    if is_inside_examined_block():
        return ReplayReason.INSIDE
    if dispatch_mode_count():
        return Reason.MODE(type(dispatch_modes()[0]).__name__)
    if saved_tensor_hooks(True) is not None or is_in_backward():
        return ReplayReason.NESTED
    if caches_parametrizations():
        return Reason.MODE("of `parametrize.cached`")
    if torch.is_anomaly_enabled():
        return Reason.MODE("of anomaly detection")
    return ReplayReason.HOOKED("every module") if has_global_hooks() else blocking_mode_now()
