"""A replayed call as one autograd node. If its graph cannot serve the backward, its code does."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from normswap.layout import describe
from normswap.replay import flags, tensors
from normswap.replay.call import BlockCall, Checkpointing, Gradients, Run
from normswap.replay.graphs import Activations, Graphs, rewound
from normswap.replay.guards import Guards
from normswap.runtime.modes import autocast_dtype, blocking_mode_now
from normswap.torch_internals import (
    backward_keeps_graph,
    direct_apply,
    dispatch_mode_count,
    is_plain_backward,
    version_of,
)

OTHER_LAYOUT = "a gradient has another layout"
_WEIGHTS_CHANGED = (
    "normswap: this backward has to recompute a replayed block, whose weights were modified in "
    "place after its forward. Run it before the update, or pass `replay=False`."
)


@dataclass(eq=False)
class Replay:
    """One call.

    Attributes:
        saved: the positions of the tensors that the block's own code would save for its backward.
        age: the number of its pass.
        copies: those of its pass.
        on_fallback: is told why the backward's graph did not run, and the outputs' gradients.
    """

    graphs: Graphs
    call: BlockCall
    guards: Guards
    saved: Sequence[int]
    age: int
    copies: tensors.Copies
    on_fallback: Callable[[str, Sequence[Tensor | None]], None]
    activations: Activations | None = None

    def __call__(self) -> Any:
        call, leaves = self.call, [*self.call.tensors, *self.guards.trained]
        outputs = _apply(self, *[leaves[i] for i in self.graphs.edges])
        result = call.hand_over(self.graphs.skeleton, outputs)
        if self.activations:
            # The caller may overwrite an input that the block's own code would not save.
            call.tensors = [
                t if i in self.saved else self.copies.of(t) for i, t in enumerate(call.tensors)
            ]
        return result

    def forward(self) -> list[Tensor]:
        graphs = self.graphs
        self.state = graphs.arena.pool.generator.get_state()
        outputs = graphs.forward(self.call.tensors)
        if graphs.keeps and graphs.upstream:
            self.activations = graphs.keep_activations(self.age)
            # As autograd would, keep the weights' memory.
            self.storages = self.guards.storages()
            self.addresses = [storage.data_ptr() for storage in self.storages]
            self.versions = list(map(version_of, self.guards.trained))
        return outputs

    def backward(self, upstream: Sequence[Tensor | None]) -> Gradients:
        present = [gradient for gradient in upstream if gradient is not None]
        if self.activations:
            self.activations.is_awaited = backward_keeps_graph()
        if not present:
            return []
        if reason := self._why_not_backward(upstream, present) or self._what_changed():
            self.on_fallback(reason, upstream)
            return self._run_own_code(upstream)
        with torch.no_grad():
            gradients = self.graphs.backward(self.call.tensors, present, self.state)
        return list(zip(self.graphs.sources, gradients, strict=True))

    def _creates_graph(self) -> bool:
        return torch.is_grad_enabled() and self.call.checkpointing is not Checkpointing.REENTRANT

    def _why_not_backward(self, upstream: Sequence[Tensor | None], present: list[Tensor]) -> str:
        graphs, device = self.graphs, self.call.device
        if self._creates_graph():
            return "it creates a graph"
        if autocast_dtype(device.type) or dispatch_mode_count() or blocking_mode_now():
            return "it runs under autocast or a mode"
        if [gradient is not None for gradient in upstream] != graphs.expected:
            return "other outputs had a gradient"
        if describe(present) is None or not all(map(tensors.lie_alike, graphs.upstream, present)):
            return OTHER_LAYOUT
        return "" if tensors.are_aligned(present) else "a gradient is not aligned to 16 bytes"

    def _what_changed(self) -> str:
        if self.activations is None:
            is_same = self.guards.hold() and self.graphs.takes(self.call.tensors)
            is_same = (
                is_same and flags.current() == self.call.flags and self.call.keeps_attributes()
            )
            is_same = is_same and self.graphs.arena.pool.serves(self.call.device)
        elif not self.activations.is_intact:
            return "its activations had been overwritten"
        else:
            is_same = [storage.data_ptr() for storage in self.storages] == self.addresses
            is_same = is_same and flags.same_for_backward(self.call.flags)
            is_same = is_same and (not self.guards.has_own_backward or self.guards.hold())
        return "" if is_same else "the block or a global setting had changed"

    def _run_own_code(self, upstream: Sequence[Tensor | None]) -> Gradients:
        """The forward runs as it was. A checkpoint then recomputes the block as it is now."""
        call, guards, creates_graph = self.call, self.guards, self._creates_graph()
        if self.activations and list(map(version_of, guards.trained)) != self.versions:
            raise RuntimeError(_WEIGHTS_CHANGED)
        with guards.snapshot.reverted() if self.graphs.keeps else contextlib.nullcontext():
            run = Run(call, guards, call.tensors, stays_connected=creates_graph)
        with (
            rewound(self.graphs.arena.pool.generator, self.state),
            guards.snapshot.reverted(),
            flags.set_to(call.flags),
            call.attributes_put_back(run.leaves),
        ):
            guards.snapshot.context().run(run.forward)
        return run.backward(upstream, autocast_dtype(call.device.type), create_graph=creates_graph)


class _Node(torch.autograd.Function):
    """It takes a tensor once for each edge that leads to it."""

    @staticmethod
    def forward(ctx: Any, replay: Replay, *inputs: Tensor) -> Any:
        ctx.replay, graphs = replay, replay.graphs
        # Only so that the backward raises, as the block's own would, if one is changed in place.
        everything = [*replay.call.tensors, *replay.guards.tensors]
        ctx.save_for_backward(*[everything[i] for i in replay.saved])
        ctx.set_materialize_grads(False)
        outputs = replay.forward()
        if not all(graphs.differentiable):
            marks = zip(outputs, graphs.differentiable, strict=True)
            ctx.mark_non_differentiable(
                *[t for t, is_differentiable in marks if not is_differentiable]
            )
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Any:
        _ = ctx.saved_tensors
        replay = ctx.replay
        edges, is_reentrant = (
            replay.graphs.edges,
            replay.call.checkpointing is Checkpointing.REENTRANT,
        )
        if is_reentrant and not is_plain_backward():
            raise RuntimeError(
                "When use_reentrant=True, torch.utils.checkpoint is incompatible with .grad() or "
                "passing an `inputs` parameter to .backward()."
            )
        if not backward_keeps_graph():
            # A loss that the user keeps must not keep the graphs or the inputs.
            del ctx.replay
        found = replay.backward(upstream)
        if is_reentrant:
            # Such a checkpoint gives all but its inputs their gradients in a backward of its own.
            leaves = [*replay.call.tensors, *replay.guards.current_weights()]
            others = [(leaves[i], g) for i, g in found if i not in edges]
            if inner := [(t, g) for t, g in others if t.requires_grad]:
                torch.autograd.backward([t for t, _ in inner], [g for _, g in inner])
        return None, *_by_edge(found, edges)


_apply = direct_apply(_Node)


def _by_edge(found: Gradients, edges: list[int]) -> list[Tensor | None]:
    """A tensor's gradients go along its edges in their order. The last takes any that are left."""
    queues: dict[int, list[Tensor]] = {}
    for position, gradient in found:
        queues.setdefault(position, []).append(gradient)
    result: list[Any] = [
        queues[position].pop(0) if queues.get(position) else None for position in edges
    ]
    for position, rest in queues.items():
        if rest and position in edges:
            last = len(edges) - 1 - edges[::-1].index(position)
            result[last] = sum(rest, result[last])
    return result
