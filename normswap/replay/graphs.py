"""A block's two graphs for one kind of call, and whose activations lie in their pool."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import NamedTuple

import torch
from torch import Tensor

from normswap.layout import dense_strides
from normswap.reasons import Unsupported
from normswap.replay import capture, tensors
from normswap.replay.call import BlockCall, Checkpointing, Gradients, Run
from normswap.replay.guards import Guards
from normswap.replay.reasons import ReplayReason
from normswap.replay.tensors import Buffers, Strides
from normswap.spec import Kernel

_lock = threading.RLock()
"""Held from loading a graph's inputs until its results are copied out."""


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


@dataclass(eq=False)
class Tape:
    """The graphs that one pass has captured, in their order.

    Without checkpointing, each one's activations are `held` until that pass ends. So a graph
    overwrites the activations of any other, except those of the earlier ones on its own tape.
    """

    length: int = 0
    held: list[Run] = field(default_factory=list)


@dataclass(eq=False)
class Activations:
    """Those of one replayed forward. They are `is_awaited` until its last backward."""

    tape: Tape
    position: int
    age: int
    is_intact: bool = True
    is_awaited: bool = True


class Arena:
    """A pool, and the activations that lie in it now.

    Attributes:
        birth: the number of the pass in which it was made.
        size: the bytes of the largest input that it is laid out for.
        misses: how many passes have had a larger one.
    """

    def __init__(self, device: torch.device, birth: int, size: int = 0) -> None:
        self.pool, self.birth, self.size, self.misses = capture.Pool(device), birth, size, 0
        self.activations: list[weakref.ref[Activations]] = []

    def in_the_way_of(self, tape: Tape, position: int) -> list[Activations]:
        """Those that the graph at this position would overwrite."""
        alive = [found for reference in self.activations if (found := reference())]
        return [each for each in alive if each.tape is not tape or each.position >= position]

    def make_room(self, tape: Tape, position: int) -> None:
        """They are in their tape's order, so those in the way are the last."""
        while self.activations:
            if last := self.activations[-1]():
                if last.tape is tape and last.position < position:
                    return
                last.is_intact = False
            self.activations.pop()

    def is_free_for(self, tape: Tape, position: int) -> bool:
        """A quick test of the usual case, in which nothing is in the way."""
        if not self.activations:
            return True
        last = self.activations[-1]()
        return last is not None and last.tape is tape and last.position < position


class Upstream(NamedTuple):
    """What earlier backwards have shown, if anything, of the gradients of a block's outputs."""

    are_present: list[bool] | None
    strides: list[Strides] | None

    def expected_of(self, run: Run) -> tuple[list[bool], list[Strides]]:
        """Which outputs get one, and its strides. Usually all but a cache's do, contiguous."""
        seen = self.are_present
        if seen is None or len(seen) != len(run.outputs):
            seen = [not is_cached for is_cached in run.is_cached]
        expected = [is_due and t.requires_grad for t, is_due in zip(run.outputs, seen, strict=True)]
        dense = [dense_strides(t.shape) for t in compress(run.outputs, expected)]
        if self.strides and [*map(len, self.strides)] == [*map(len, dense)]:
            return expected, self.strides
        return expected, dense


class Graphs:
    """The forward and the backward. With checkpointing, the backward's graph recomputes.

    Attributes:
        expected: which outputs the backward takes a gradient for.
        copied: the bytes that a forward and a backward copy into the pool and out of it.
        is_branched: each of its outputs leaves out some weight or input.
        edges: the position of a tensor for each way by which a gradient may reach it.
        sources: the position of the tensor that each of the backward's gradients belongs to.
    """

    def __init__(
        self,
        arena: Arena,
        tape: Tape,
        call: BlockCall,
        guards: Guards,
        seen: Upstream,
        kernel: Kernel,
    ) -> None:
        self.arena, self.tape, self.position, pool = arena, tape, tape.length, arena.pool
        self.keeps = call.checkpointing is Checkpointing.NONE

        def forward() -> Run:
            run = Run(call, guards, pool.slots(call.tensors, [t.stride() for t in call.tensors]))
            # The backward is replayed from the forward's generator state instead.
            run.forward(preserves_rng=False, is_captured=True)
            return run

        def backward() -> tuple[list[Tensor], Gradients]:
            slots = pool.slots(due, strides)
            given = iter(slots)
            upstream = [next(given) if is_due else None for is_due in self.expected]
            return slots, run.backward(upstream, retain_graph=self.keeps)

        with _lock:
            self._forward, run = pool.capture(forward)
            inputs = run.leaves[: len(call.tensors)]
            _check_outputs(run.outputs, [*inputs, *guards.tensors])
            self.skeleton, self.edges, self.caches = run.skeleton, run.edges(), run.caches
            self.is_branched = run.is_branched()
            self.differentiable = [t.requires_grad for t in run.outputs]
            self.expected, strides = seen.expected_of(run)
            due = list(compress(run.outputs, self.expected))
            upstream, found = list[Tensor](), Gradients()
            if due:
                # A second backward needs the later blocks' activations as they were.
                self._backward, (upstream, found) = pool.capture(backward, is_apart=self.keeps)
        run.require_unmarked()
        self.sources, self.nodes = [i for i, _ in found], run.nodes[0]
        inputs, outputs, self.upstream, gradients = [
            [*map(pool.borrow, each)]
            for each in (inputs, run.outputs, upstream, [g for _, g in found])
        ]
        self._inputs, self._outputs, self._backward_inputs, self._gradients = [
            Buffers(each, kernel)
            for each in (
                inputs,
                outputs,
                self.upstream if self.keeps else inputs + self.upstream,
                gradients,
            )
        ]
        moved = [*inputs, *outputs, *self._backward_inputs.tensors, *gradients]
        self.copied = sum(tensors.span(t).nbytes for t in moved)
        tape.length, arena.size = tape.length + 1, max(arena.size, call.tensors[0].nbytes)
        tape.held += [run] if self.keeps and due else []

    def forward(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with _lock:
            self.arena.make_room(self.tape, self.position)
            self._inputs.load(inputs)
            self._forward()
            return self._outputs.clone()

    def keep_activations(self, age: int) -> Activations:
        """Those that `forward` has just left in the pool."""
        activations = Activations(self.tape, self.position, age)
        self.arena.activations.append(weakref.ref(activations))
        return activations

    def backward(
        self, inputs: Sequence[Tensor], upstream: Sequence[Tensor], state: Tensor
    ) -> list[Tensor]:
        """`state` is the generator's from before the forward."""
        with _lock:
            if self.keeps:
                self._backward_inputs.load(upstream)
                self._backward()
            else:
                self.arena.make_room(self.tape, self.position)
                self._backward_inputs.load([*inputs, *upstream])
                with rewound(self.arena.pool.generator, state):
                    self._backward()
            return self._gradients.clone()

    def run_both(self, inputs: Sequence[Tensor], upstream: Sequence[Tensor], state: Tensor) -> None:
        """For a check, which does not use the results."""
        self.forward(inputs)
        if upstream:
            self.backward(inputs, upstream, state)

    def takes(self, inputs: Sequence[Tensor]) -> bool:
        return all(map(tensors.lie_alike, self._inputs.tensors, inputs))


def _check_outputs(outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """Copies of the outputs would share no memory with an input or with each other."""
    given = {t.untyped_storage().data_ptr() for t in inputs}
    made = {t.untyped_storage().data_ptr() for t in outputs}
    if given & made or len(made) < len(outputs):
        raise Unsupported(ReplayReason.RETURNS_ALIAS)
    tensors.layouts(outputs, inputs[0].device)
