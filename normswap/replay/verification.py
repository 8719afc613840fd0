"""Checking a replay against the block's own code, before any result of it is used."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import compress

import torch
from torch import Tensor

from normswap.reasons import Unsupported
from normswap.replay import tensors
from normswap.replay.audit import audit
from normswap.replay.call import BlockCall, Run
from normswap.replay.capture import Pool
from normswap.replay.graphs import Graphs, Upstream, rewound
from normswap.replay.guards import Guards
from normswap.replay.reasons import ReplayReason
from normswap.torch_internals import without_subclasses

_NOISE = 0.01
"""Of a gradient's norm. Attention's backward adds with atomics, and does not repeat its bits."""


class Verification:
    """An audit, and then a forward without graphs, for `check` to compare with.

    It also lets kernels compile, tune and plan for a new shape, which they cannot in a capture.

    Attributes:
        saved: what `audit` returns.
    """

    def __init__(
        self, call: BlockCall, guards: Guards, pool: Pool, captured: Graphs | None = None
    ) -> None:
        self.call, self.pool, generator = call, pool, pool.generator
        self.before, inputs = generator.get_state(), [t.detach() for t in call.tensors]
        reachable = [t for t in (*inputs, *guards.tensors) if t.device == call.device]
        with _unchanged(reachable) as check, rewound(generator):
            if captured:
                # Its capture may have put a tensor in a cache, and left that unwritten.
                with torch.no_grad():
                    captured.forward(inputs)
            self.saved = audit(call, guards, inputs, check)
        # Its code may tell an alias from the tensor itself.
        with rewound(generator):
            self._real = [t.detach() for t in Run(call, guards, inputs).on_originals().forward()]
        self.run = Run(call, guards, inputs)
        with rewound(generator), pool.forbidding_waits():
            self.run.forward()
            self.after = generator.get_state()

    def differentiate(self, seen: Upstream) -> None:
        """Runs the backward, with made-up gradients."""
        generator, (self._expected, strides) = self.pool.generator, seen.expected_of(self.run)
        self.upstream = tensors.with_strides([*compress(self.run.outputs, self._expected)], strides)
        with rewound(generator), self.pool.forbidding_waits():
            for gradient in self.upstream:
                tensors.span(gradient).normal_()
            state = generator.get_state()
            self.gradients = self.run.backward(self._fresh_upstream())
            if not generator.get_state().equal(state):
                raise Unsupported(ReplayReason.RANDOM_BACKWARD)

    def _fresh_upstream(self) -> list[Tensor | None]:
        """Some kernels write over the gradient that they are given."""
        clones = map(tensors.clone, self.upstream)
        return [next(clones) if is_due else None for is_due in self._expected]

    @torch.no_grad()
    def check(self, graphs: Graphs) -> None:
        inputs, generator = self.call.tensors, self.pool.generator
        found = graphs.skeleton, graphs.sources
        if found != (self.run.skeleton, [i for i, _ in self.gradients]):
            raise Unsupported(ReplayReason.REPLAY_DIFFERS)

        with rewound(generator, self.before):
            agree = list(map(_same_bits, graphs.forward(inputs), self.run.outputs))
            agree += map(_same_bits, self._real, self.run.outputs)
            draws_alike = generator.get_state().equal(self.after)
            if not graphs.keeps:
                # In training, other graphs run between a block's forward and its backward.
                blanks = [_blank(t) if t.is_floating_point() else t for t in inputs]
                graphs.run_both(blanks, self.upstream, self.after)
            if self.gradients:
                gradients = graphs.backward(inputs, self.upstream, self.before)
                agree.append(_close(gradients, [g for _, g in self.gradients]))
            if not (draws_alike and _all_true(agree)):
                raise Unsupported(ReplayReason.REPLAY_DIFFERS)

    def host_seconds(self) -> float:
        """What the block's own Python takes. Its first run after a profile hook is slow."""
        call, timings = self.call, []
        for _ in range(2):
            run = Run(call, self.run.guards, [t.detach() for t in call.tensors])
            upstream = self._fresh_upstream()
            with rewound(self.pool.generator):
                start = time.perf_counter()
                run.forward()
                run.backward(upstream)
                timings.append(time.perf_counter() - start)
        return min(timings)

    @torch.no_grad()
    def replay_seconds(self, graphs: Graphs) -> float:
        with rewound(self.pool.generator):
            return self.pool.seconds(
                lambda: graphs.run_both(self.call.tensors, self.upstream, self.after)
            )


@contextlib.contextmanager
def _unchanged(watched: Sequence[Tensor]) -> Iterator[Callable[[], None]]:
    """Takes back a write by a kernel that the audit cannot see, and raises `Unsupported`.

    It yields its check, because a recomputation's write may undo the forward's.
    """
    with without_subclasses():
        watched = [tensors.span(t.data) for t in watched]
    copies = [t.clone() for t in watched]

    def check() -> None:
        if not _all_true(list(map(_same_bits, watched, copies))):
            tensors.Buffers(watched).load(copies)
            raise Unsupported(ReplayReason.WRITES_TENSOR)

    try:
        yield check
    finally:
        check()


def _all_true(flags: Sequence[Tensor]) -> bool:
    """Waits for the GPU only once."""
    return not flags or bool(torch.stack(list(flags)).all())


def _same_bits(a: Tensor, b: Tensor) -> Tensor:
    if not tensors.lie_alike(a, b):
        raise Unsupported(ReplayReason.REPLAY_DIFFERS)
    first, second = [t.detach().reshape(-1).contiguous().view(torch.uint8) for t in (a, b)]
    return first.eq(second).all()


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
    tensors.span(blank := t.new_empty_strided(t.shape, t.stride())).zero_()
    return blank
