"""A block's two graphs, and the autograd node that replays them for one of its siblings."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from normswap.layout import describe
from normswap.reasons import Fallback, Outcome, Unsupported
from normswap.replay import tensors
from normswap.replay.call import BlockCall, Gradients
from normswap.replay.capture import Pool
from normswap.replay.reasons import ReplayReason
from normswap.replay.structure import Key
from normswap.replay.values import unflatten
from normswap.runtime.modes import autocast_dtype, blocking_mode
from normswap.torch_internals import backward_keeps_graph, dispatch_mode_count


@contextlib.contextmanager
def rewound(generator: torch.Generator, state: Tensor | None = None) -> Iterator[None]:
    """Draws from `state`, if there is one, and leaves the generator where it was."""
    before = generator.get_state()
    if state is not None:
        generator.set_state(state)
    try:
        yield
    finally:
        generator.set_state(before)


def without_autocast(device: torch.device) -> torch.autocast:
    """A backward is captured during the forward, but usually runs after autocast has ended."""
    return torch.autocast(device.type, enabled=False)


class Graphs:
    """The forward, and the recomputation with the backward, on slots for one call's tensors.

    Attributes:
        host_seconds: how long capturing took, which is about what the block's Python takes.
        read: those of the `hidden` attributes that the block has read.
        sources: the position of the tensor that each gradient belongs to.
    """

    def __init__(self, pool: Pool, call: BlockCall, hidden: Collection[Key]) -> None:
        self.pool, self.read = pool, set[Key]()
        with torch.no_grad():
            self.slots = tensors.clone_all(call.tensors)
        with pool.lock, call.on(self.slots) as run, call.structure.spying(hidden, self.read):
            start = time.perf_counter()
            # The generator's state cannot be read in a capture, so `backward` sets it back.
            self._forward, outputs = pool.capture(lambda: run.forward(preserves_rng=False))
            _check_outputs(outputs, self.slots)
            self.skeleton, self.outputs = run.skeleton, [t.detach() for t in outputs]
            self.differentiable = [t.requires_grad for t in outputs]
            # Gradients usually come contiguous, also for an output that is not.
            self.upstream = [t.new_zeros(t.shape) for t in outputs if t.requires_grad]
            found: Gradients = []
            if self.upstream:
                with without_autocast(call.device):
                    self._backward, found = pool.capture(lambda: run.backward(self.upstream))
        self.host_seconds = time.perf_counter() - start
        self.sources, self.gradients = [i for i, _ in found], [g.detach() for _, g in found]

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with self.pool.lock:
            tensors.copy_all(self.slots, inputs)
            self._forward()
            return tensors.clone_all(self.outputs)

    def backward(
        self, inputs: Sequence[Tensor], upstream: Sequence[Tensor], state: Tensor
    ) -> list[Tensor]:
        """`state` is the generator's from before the forward."""
        with self.pool.lock, rewound(self.pool.generator, state):
            tensors.copy_all([*self.slots, *self.upstream], [*inputs, *upstream])
            self._backward()
            return tensors.clone_all(self.gradients)

    def replay(self, call: BlockCall, tell: Callable[[Fallback], None]) -> object:
        """What the block would return. `tell` hears of a backward that cannot be replayed."""
        edges = call.positional if call.is_reentrant else self.sources
        outputs = _Replay.apply((self, call, tell), *[call.tensors[i] for i in edges])
        return unflatten(self.skeleton, outputs)

    def why_not_backward(self, call: BlockCall, upstream: Sequence[Tensor | None]) -> Outcome:
        if torch.is_grad_enabled() and not call.is_reentrant:
            return ReplayReason.EAGER_BACKWARD("it creates a graph")
        if autocast_dtype(call.device.type) or dispatch_mode_count() or blocking_mode():
            return ReplayReason.EAGER_BACKWARD("it runs under autocast or a mode")
        if describe(upstream) is None:
            return ReplayReason.EAGER_BACKWARD("a gradient is not a plain tensor")
        for slot, gradient in zip(self.upstream, upstream, strict=True):
            if gradient is None or not tensors.lie_alike(slot, gradient):
                return ReplayReason.EAGER_BACKWARD("a gradient is missing or has another layout")
        if not all(map(tensors.lie_alike, self.slots, call.tensors)):
            return ReplayReason.EAGER_BACKWARD("a tensor has changed its layout since the forward")
        return None


def _check_outputs(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Copies of the outputs would share no memory with an input or with each other."""
    given = {t.untyped_storage().data_ptr() for t in inputs}
    made = {t.untyped_storage().data_ptr() for t in outputs}
    if given & made or len(made) < len(outputs):
        raise Unsupported(ReplayReason.RETURNS_ALIAS)
    tensors.layouts(outputs, inputs[0].device)


class _Replay(torch.autograd.Function):
    """It takes a tensor once for each of its gradients."""

    @staticmethod
    def forward(ctx: Any, job: tuple[Graphs, BlockCall, object], *inputs: Tensor) -> Any:
        graphs, call, _ = ctx.job = job
        ctx.state = graphs.pool.generator.get_state()
        # As under a checkpoint, the backward raises if one of these is changed in place.
        ctx.save_for_backward(*[call.tensors[i] for i in call.positional])
        ctx.set_materialize_grads(False)
        outputs = graphs.forward(call.tensors)
        marks = zip(outputs, graphs.differentiable, strict=True)
        ctx.mark_non_differentiable(*[t for t, is_differentiable in marks if not is_differentiable])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        graphs, call, tell = ctx.job
        if not backward_keeps_graph():
            # A loss that the user keeps must not keep the slots.
            del ctx.job
        upstream = [g for g, is_due in zip(given, graphs.differentiable, strict=True) if is_due]
        if reason := graphs.why_not_backward(call, upstream):
            tell(reason)
            found = _recompute(graphs, call, upstream, ctx.state)
        else:
            with torch.no_grad():
                gradients = graphs.backward(call.tensors, upstream, ctx.state)
            found = list(zip(graphs.sources, gradients, strict=True))
        if not call.is_reentrant:
            return None, *_in_order(found, graphs.sources)
        # A reentrant checkpoint gives all but its inputs their gradients in a backward of its own.
        others = [(call.tensors[i], g) for i, g in found if i not in call.positional]
        if inner := [(t, g) for t, g in others if t.requires_grad]:
            torch.autograd.backward([t for t, _ in inner], [g for _, g in inner])
        return None, *map(dict(found).get, call.positional)


def _recompute(
    graphs: Graphs, call: BlockCall, upstream: Sequence[Tensor | None], state: Tensor
) -> Gradients:
    create_graph = torch.is_grad_enabled() and not call.is_reentrant
    with call.on(call.tensors, stays_connected=create_graph) as run:
        with rewound(graphs.pool.generator, state):
            run.forward()
        return run.backward(upstream, create_graph)


def _in_order(found: Gradients, sources: list[int]) -> list[Tensor | None]:
    """One gradient for each source. A recomputation may have found fewer than the graph."""
    queues: dict[int, list[Tensor]] = {}
    for i, gradient in reversed(found):
        queues.setdefault(i, []).append(gradient)
    result = [queues[i].pop() if queues.get(i) else None for i in sources]
    if any(queues.values()):
        raise RuntimeError("a replayed block was changed between its forward and its backward.")
    return result
