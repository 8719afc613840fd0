"""Deciding, for each call of a checkpointed block, between a replay and the usual run.

A pass is one forward of the module that calls the blocks. No graph outlives its pass and that
pass's backward, so none can go stale. A block runs as usual in its first pass, is observed in its
second, and from its third replays the graphs that the first block of its kind was captured in.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from normswap.blocks.find import blocks_of
from normswap.blocks.passes import PassHook
from normswap.blocks.snapshot import Snapshot
from normswap.fuse.normalizer import STATE
from normswap.integrations import checkpointing
from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.replay import capture, effects, signals, verification
from normswap.replay.call import BlockCall
from normswap.replay.graphs import Graphs
from normswap.replay.kinds import Guards, Kinds
from normswap.replay.reasons import ReplayReason
from normswap.replay.structure import Structure
from normswap.replay.values import flatten
from normswap.runtime.cache import remember
from normswap.runtime.modes import autocast_dtype, blocking_mode
from normswap.torch_internals import (
    dispatch_mode_count,
    dispatch_modes,
    has_global_hooks,
    is_in_backward,
    saved_tensor_hooks,
)

_LONGEST_WAIT = 64
"""Passes, before a block that keeps being refused is examined again."""


@dataclass(eq=False)
class BlockRunner:
    """Stands in for a block's checkpointing function during a pass.

    Attributes:
        outcome: that of its latest call in training.
        wait: how many more of its calls run as usual, unexamined.
        has_peer: whether another call in its latest pass could have shared its graphs.
    """

    stack: Stack
    module: nn.Module
    checkpoint: Any = None
    outcome: Outcome = Reason.NOT_RUN
    guards: Guards | None = None
    wait: int = 1
    failures: int = 0
    has_peer: bool = False
    shares_cast: bool = False

    def __call__(self, forward: Any, *args: object, **kwargs: object) -> object:
        usual = functools.partial(self.checkpoint, forward, *args, **kwargs)
        if kwargs or self.stack.thread != threading.get_ident():
            return usual()
        try:
            run = self.stack.choose(self, forward, args, usual)
        except Unsupported as error:
            self.outcome, run = error.fallback, usual
        except Exception as error:
            if signals.has_raised(error):
                raise
            # Nothing of the block's has run yet, so a fault in examining it need not end the job.
            run = usual
            self.refuse(_failure(error))
        return run()

    def __reduce__(self) -> Any:
        """A model that is copied in the middle of a pass gets the stock function."""
        return functools.partial, (self.checkpoint,)

    def tell(self, reason: Fallback) -> None:
        """A backward without its graph runs the forward once more, which is slower than usual."""
        self.outcome, self.wait, self.failures = reason, _LONGEST_WAIT, max(self.failures, 1)

    def refuse(self, reason: Fallback) -> Unsupported:
        """Examining a block takes longer than running it, so each refusal doubles the pause."""
        self.outcome, self.guards, self.has_peer = reason, None, False
        self.wait = min(2**self.failures // 2, _LONGEST_WAIT)
        self.failures = min(self.failures + 1, _LONGEST_WAIT.bit_length())
        return Unsupported(reason)


def layers_of(owner: nn.Module) -> list[tuple[str, nn.Module]]:
    """The blocks that can checkpoint."""
    return [(name, block) for name, block in blocks_of(owner) if checkpointing.is_layer(block)]


class Stack(PassHook):
    """The blocks that one module calls."""

    key = "normswap.replay"

    def __init__(self) -> None:
        self.blocks: dict[nn.Module, BlockRunner] = {}
        self._kinds = Kinds()
        self._pool: capture.Pool | None = None
        self._is_first_call = False
        self._graphs: dict[Hashable, Graphs] = {}
        self._busy_from: dict[int | None, int] = {}
        """For each kind, the least load at which a replay was no faster."""
        self._passes = 0
        self._calls: list[tuple[BlockRunner, Hashable, list[int]]] = []
        self._unnoted: Counter[BlockRunner] = Counter()
        """This pass's calls that are not in `_calls`. They share autocast's casts all the same."""
        self._probe: tuple[Tensor, object] | None = None
        self._shares_autocast = 0
        """For how many more passes autocast's cache is taken to outlive a pass."""

    def __del__(self) -> None:
        """A guards has seen its block on the module, and that cycle would keep the weights."""
        for block in self.blocks.values():
            block.guards = None

    def outcome_of(self, module: nn.Module) -> Outcome:
        outcome = self.blocks[module].outcome if module in self.blocks else Reason.NOT_RUN
        is_on = checkpointing.is_on(module)
        return _why_excluded(module) or (outcome if is_on else ReplayReason.NOT_CHECKPOINTED)

    def detach(self, owner: nn.Module) -> None:
        super().detach(owner)
        self.blocks, self._kinds, self._busy_from = {}, Kinds(), {}
        self._close_pool()

    def wants(self, owner: nn.Module) -> bool:
        return torch.is_grad_enabled()

    def begin(self, owner: nn.Module) -> None:
        # Without a cycle, deleting the model frees its weights at once.
        stack: Any = weakref.proxy(self)
        known = self.blocks
        modules = [module for _, module in layers_of(owner)]
        self.blocks = {
            module: known.get(module) or BlockRunner(stack, module) for module in modules
        }
        for module, block in self.blocks.items():
            if checkpointing.is_on(module) and not _why_excluded(module):
                block.checkpoint = checkpointing.exchange(module, block)
        self._kinds.update([block.guards for block in self.blocks.values() if block.guards])
        self._is_first_call, self._passes = True, self._passes + 1
        if self._passes >= _LONGEST_WAIT and self._passes.bit_count() == 1:
            # The GPU may have been busy with other work.
            self._busy_from = {}

    def end(self) -> None:
        for module, block in self.blocks.items():
            if checkpointing.function_of(module) is block:
                checkpointing.exchange(module, block.checkpoint)
        signatures = Counter(signature for _, signature, _ in self._calls)
        casts = Counter(cast for _, _, each in self._calls for cast in each)
        for block in self._unnoted.elements() if casts else ():
            casts.update(map(id, block.module.parameters()))
        for block, signature, each in self._calls:
            block.has_peer = signatures[signature] > 1
            block.shares_cast = any(casts[cast] > 1 for cast in each)
        self._graphs, self._calls, self._unnoted = {}, [], Counter()

    def choose(
        self,
        block: BlockRunner,
        forward: Any,
        args: tuple[object, ...],
        usual: Callable[[], object],
    ) -> Callable[[], object]:
        """What is to run. Raises `Unsupported` if that is `usual`."""
        if not torch.is_grad_enabled():
            return usual
        self._unnoted[block] += 1
        first = next((arg for arg in args if isinstance(arg, Tensor)), None)
        is_reentrant = checkpointing.is_reentrant(block.checkpoint, forward, block.module)
        if first is None or is_reentrant is None:
            raise Unsupported(ReplayReason.OTHER_CHECKPOINT)
        device = capture.Pool.device_for(first)
        if reason := _why_not_now():
            raise Unsupported(reason)
        if self._is_first_call:
            self._is_first_call = False
            self._probe_autocast(device)
        if block.wait:
            block.wait -= 1
            raise Unsupported((block.failures and block.outcome) or ReplayReason.WARMING_UP)

        def describe(structure: Structure) -> BlockCall:
            return BlockCall(forward, args, structure, is_reentrant, device)

        if guards := block.guards:
            is_same = guards.observer.snapshot.holds()
            if is_same and (call := describe(guards.structure)).settings == guards.settings:
                return self._replay(block, guards, call)
            # One change is the user's. Only a block that keeps changing is given a pause.
            refusal = block.refuse(Reason.UNSTABLE)
            if block.wait:
                raise refusal
        if sys.getprofile() is not None:
            raise Unsupported(ReplayReason.PROFILED)
        try:
            call = describe(Structure(block.module, checkpointing.covers_hooks(forward)))
        except Unsupported as error:
            raise block.refuse(error.fallback) from None
        observer, arguments = effects.Observer(block.module), (args, forward.keywords)
        return functools.partial(self._observe, block, observer, call, usual, arguments)

    def _observe(
        self,
        block: BlockRunner,
        observer: effects.Observer,
        call: BlockCall,
        usual: Callable[[], object],
        arguments: object,
    ) -> object:
        """The usual run. If it turns out to have no effects, the block gets a guards."""
        with observer.following():
            result = usual()
        try:
            if observer.effect or not observer.snapshot.holds():
                raise Unsupported(observer.effect or ReplayReason.CHANGES_STATE)
            if flatten(arguments, call.tensors[: call.count]) != call.skeleton:
                raise Unsupported(ReplayReason.CHANGES_ARGUMENT)
        except Unsupported as error:
            block.refuse(error.fallback)
            return result
        block.guards = Guards(call.structure, observer, call.settings)
        # One that keeps being refused keeps its reason.
        block.outcome = (block.failures > 1 and block.outcome) or ReplayReason.WARMING_UP
        self._note(block, call)
        return result

    def _note(self, block: BlockRunner, call: BlockCall) -> list[int]:
        casts = [] if call.is_reentrant else [id(call.tensors[i]) for i in call.cached_casts()]
        self._calls.append((block, hash(call.signature), casts))
        self._unnoted[block] -= 1
        return casts

    def _replay(self, block: BlockRunner, guards: Guards, call: BlockCall) -> Callable[[], object]:
        casts = self._note(block, call)
        if casts and (block.shares_cast or self._shares_autocast):
            raise Unsupported(ReplayReason.SHARED_CAST)
        if reason := self._kinds.why_alone(guards):
            raise Unsupported(reason)
        if not block.has_peer:
            raise Unsupported(ReplayReason.OTHER_CALLS)
        graphs = self._graphs.get((guards.kind, call.signature))
        if graphs is None and call.signature not in guards.tried:
            if call.input_bytes >= self._busy_from.get(guards.kind, math.inf):
                raise Unsupported(ReplayReason.NO_GAIN)
        if graphs is None or not guards.tried:
            try:
                with signals.deferred(), _without_effects(guards.observer.snapshot):
                    graphs = self._prepare(guards, call, graphs)
            except Unsupported as error:
                raise block.refuse(error.fallback) from None
            if graphs is None:
                if self._pool and self._pool.size == call.size:
                    self._close_pool()
                raise Unsupported(ReplayReason.NO_GAIN)
            self._graphs[guards.kind, call.signature] = graphs
        block.outcome, block.failures = None, max(block.failures - 1, 0)
        return functools.partial(graphs.replay, call, block.tell)

    def _prepare(self, guards: Guards, call: BlockCall, graphs: Graphs | None) -> Graphs | None:
        """Captures the block unless a sibling was, and checks what is new: the block or a shape.

        Returns `None` if the GPU takes longer for the block than Python does.
        """
        pool, is_first = graphs.pool if graphs else self._pool_for(call), graphs is None
        expected = None
        if call.signature not in guards.tried:
            expected = verification.Verification(call, pool.generator, guards.observer)
            if guards.observer.effect or not guards.observer.snapshot.holds():
                raise Unsupported(guards.observer.effect or ReplayReason.CHANGES_STATE)
        if graphs is None:
            graphs = Graphs(pool, call, self._kinds.hidden(guards))
            self._kinds.add_read(graphs.read)
        if expected:
            if expected.check(graphs) > graphs.host_seconds and is_first:
                self._busy_from[guards.kind] = call.input_bytes
                return None
            remember(guards.tried, call.signature, None)
        return graphs

    def _pool_for(self, call: BlockCall) -> capture.Pool:
        if self._pool is None or not self._pool.serves(call.device, call.size):
            self._close_pool()
            self._pool = capture.Pool(call.device, call.size)
        return self._pool

    def _close_pool(self) -> None:
        if self._pool is not None:
            self._pool = None
            capture.Pool.release_closed()

    def _probe_autocast(self, device: torch.device) -> None:
        """Finds out whether autocast's cache has lived since the pass before.

        Then both passes share their weights' casts, and add their gradients in half precision.
        """
        self._shares_autocast = max(self._shares_autocast - 1, 0)
        if autocast_dtype(device.type):
            leaf, before = self._probe or (None, None)
            if leaf is None or leaf.device != device:
                leaf = torch.empty(0, 0, dtype=torch.float32, device=device, requires_grad=True)
            product: Any = torch.mm(leaf, leaf)
            cast = product.grad_fn.next_functions[0][0]
            self._probe = leaf, cast
            self._shares_autocast = _LONGEST_WAIT if cast is before else self._shares_autocast


def _why_excluded(block: nn.Module) -> Outcome:
    rule = getattr(vars(block).get(STATE), "excluded", "")
    return Reason.EXCLUDED(rule) if rule else None


def _why_not_now() -> Outcome:
    """Why no block may be replayed on this thread now."""
    if dispatch_mode_count():
        return Reason.MODE(type(dispatch_modes()[0]).__name__)
    if saved_tensor_hooks(True) is not None or is_in_backward():
        return ReplayReason.NESTED
    if torch.is_anomaly_enabled():
        return Reason.MODE("of anomaly detection")
    return ReplayReason.BLOCK_HOOKED("every module") if has_global_hooks() else blocking_mode()


def _failure(error: BaseException) -> Fallback:
    """Names the first error. Those after it only say that the capture has been given up."""
    while error.__context__:
        error = error.__context__
    return ReplayReason.CAPTURE_FAILED(type(error).__name__, str(error).partition("\n")[0])


@contextlib.contextmanager
def _without_effects(snapshot: Snapshot) -> Iterator[None]:
    """For runs that the model did not ask for. Whatever goes wrong in them is `Unsupported`."""
    generators = effects.HostGenerators()
    reason: Outcome = None
    try:
        yield
    except Unsupported as error:
        reason = error.fallback
    except Exception as error:
        reason = _failure(error)
    if not snapshot.holds():
        snapshot.restore()
        reason = ReplayReason.CHANGES_STATE
    if snapshot.may_draw and generators.have_moved():
        generators.restore()
        reason = ReplayReason.HOST_GENERATOR
    if reason:
        raise Unsupported(reason)
