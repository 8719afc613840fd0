"""Checking a replay against the block's own code, before any result of it is used."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from normswap.reasons import Unsupported
from normswap.replay import tensors
from normswap.replay.audit import audit
from normswap.replay.call import BlockCall, autograd_nodes
from normswap.replay.effects import Observer
from normswap.replay.graphs import Graphs, rewound, without_autocast
from normswap.replay.reasons import ReplayReason
from normswap.runtime.cache import remember

_NOISE = 0.01
"""Of a gradient's norm. Attention's backward adds with atomics, and does not repeat its bits."""


class Verification:
    """An audit, and then a forward and a backward without graphs.

    They run on copies, because an operator may write to a tensor without declaring it.
    It also lets kernels compile, tune and plan for a new shape, which they cannot in a capture.
    """

    def __init__(self, call: BlockCall, generator: torch.Generator, observer: Observer) -> None:
        self.call, self.generator, self.before = call, generator, generator.get_state()
        with torch.no_grad():
            copies = tensors.clone_all(call.tensors)
        known = len(observer.codes)
        with contextlib.ExitStack() as following:
            # The backward, or a new shape, may run code that the observer has not seen yet.
            following.enter_context(observer.following())
            backward = self._audit(copies)
            is_familiar = len(observer.codes) == known and backward in observer.backwards
            if is_familiar and not (call.is_reentrant or observer.has_own_backward):
                # All that is left of the block's Python repeats what the audit has just run.
                following.close()
            else:
                # Now as well, because a second write may undo the first.
                self._require_unchanged(copies)
            self._run(copies)
        remember(observer.backwards, backward, None)
        self._require_unchanged(copies)

    def _audit(self, copies: Sequence[Tensor]) -> tuple[type, ...]:
        """Returns the types of the nodes that the backward will run."""
        with rewound(self.generator), self.call.on(copies) as run:
            cast_once = [run.leaves[i] for i in self.call.cached_casts()]
            outputs = audit(lambda: run.forward(is_checkpointed=False), run.leaves, cast_once)
        return tuple([type(node) for node, _ in autograd_nodes(outputs)])

    @torch.no_grad()
    def _require_unchanged(self, copies: Sequence[Tensor]) -> None:
        if not _all_true(list(map(_same_bits, copies, self.call.tensors))):
            raise Unsupported(ReplayReason.WRITES_TENSOR)

    def _run(self, copies: Sequence[Tensor]) -> None:
        call, generator = self.call, self.generator
        with rewound(generator), call.on(copies) as run:
            outputs = run.forward()
            self.skeleton, self.after = run.skeleton, generator.get_state()
            self.outputs = [t.detach() for t in outputs]
            self.upstream = [t.new_empty(t.shape).normal_() for t in outputs if t.requires_grad]
            state = generator.get_state()
            with without_autocast(call.device):
                # Some kernels write over the gradient that they are given.
                self.gradients = run.backward([t.clone() for t in self.upstream])
            if not generator.get_state().equal(state):
                raise Unsupported(ReplayReason.RANDOM_BACKWARD)

    @torch.no_grad()
    def check(self, graphs: Graphs) -> float:
        """Returns the seconds that a replay takes on the GPU, with its backward."""
        inputs, forwards, backwards = self.call.tensors, graphs.pool.timer(), graphs.pool.timer()
        if (graphs.skeleton, graphs.sources) != (self.skeleton, [i for i, _ in self.gradients]):
            raise Unsupported(ReplayReason.REPLAY_DIFFERS)
        with rewound(self.generator, self.before):
            with forwards.timing():
                outputs = graphs.forward(inputs)
            agree = [_same_bits(a, b) for a, b in zip(outputs, self.outputs, strict=True)]
            draws_alike = self.generator.get_state().equal(self.after)
            if self.upstream:
                # In training, siblings run both graphs between a block's forward and its backward.
                others = [_blank(t) if t.is_floating_point() else t for t in inputs]
                with forwards.timing():
                    graphs.forward(others)
                with backwards.timing():
                    graphs.backward(others, self.upstream, self.after)
                with backwards.timing():
                    gradients = graphs.backward(inputs, self.upstream, self.before)
                agree += [_close(gradients, [g for _, g in self.gradients])] if gradients else []
        if not (draws_alike and _all_true(agree)):
            raise Unsupported(ReplayReason.REPLAY_DIFFERS)
        return forwards.least() + backwards.least()


def _all_true(flags: Sequence[Tensor]) -> bool:
    """Waits for the GPU only once."""
    return bool(torch.stack(list(flags)).all())


def _same_bits(a: Tensor, b: Tensor) -> Tensor:
    if not tensors.lie_alike(a, b):
        raise Unsupported(ReplayReason.REPLAY_DIFFERS)
    return ((a == b) | ((a != a) & (b != b))).all()


def _close(gradients: Sequence[Tensor], expected: Sequence[Tensor]) -> Tensor:
    """A gradient that has overflowed must do so in both."""
    errors = [a - b for a, b in zip(gradients, expected, strict=True)]
    error, found, size = map(_norms, (errors, gradients, expected))
    return torch.where(size.isfinite(), error <= _NOISE * size, ~found.isfinite()).all()


def _norms(values: Sequence[Tensor]) -> Tensor:
    wide = [torch.promote_types(t.dtype, torch.float32) for t in values]
    pairs = zip(values, wide, strict=True)
    return torch.stack([torch.linalg.vector_norm(t, dtype=dtype) for t, dtype in pairs])


def _blank(t: Tensor) -> Tensor:
    tensors.span(blank := tensors.empty_like(t)).zero_()
    return blank
