"""Checking a replay against the block's own code, before any result of it is used."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from normswap.reasons import Reason, Unsupported
from normswap.replay import effects, tensors
from normswap.replay.call import Call
from normswap.replay.graphs import Graphs, rewound, without_autocast

_NOISE = 0.01
"""Of a gradient's norm. Attention's backward adds with atomics, and does not repeat its bits."""


def audit(call: Call, generator: torch.Generator) -> None:
    """On copies, because an operator may write to a tensor without declaring it."""
    with torch.no_grad():
        copies = tensors.clone_all(call.tensors)
    with rewound(generator), call.on(copies) as run:
        cast_once = [run.leaves[i] for i in call.cached_casts()]
        effects.audit(lambda: run.forward(is_checkpointed=False), run.leaves, cast_once)


class Trial:
    """A forward and a backward without graphs, on copies of the call's tensors.

    It also lets kernels compile, tune and plan for a new shape, which they cannot in a capture.
    """

    def __init__(self, call: Call, generator: torch.Generator) -> None:
        self.call, self.generator, self.before = call, generator, generator.get_state()
        with torch.no_grad():
            copies = tensors.clone_all(call.tensors)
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
                raise Unsupported(Reason.RANDOM_BACKWARD)
        if not _all_true([_same_bits(a, b) for a, b in zip(copies, call.tensors, strict=True)]):
            raise Unsupported(Reason.WRITES_TENSOR)

    @torch.no_grad()
    def check(self, graphs: Graphs) -> None:
        inputs = self.call.tensors
        if (graphs.skeleton, graphs.sources) != (self.skeleton, [i for i, _ in self.gradients]):
            raise Unsupported(Reason.REPLAY_DIFFERS)
        with rewound(self.generator, self.before):
            outputs = graphs.forward(inputs)
            agree = [_same_bits(a, b) for a, b in zip(outputs, self.outputs, strict=True)]
            draws_alike = self.generator.get_state().equal(self.after)
            if self.upstream:
                # In training, siblings run both graphs between a block's forward and its backward.
                others = [_blank(t) if t.is_floating_point() else t for t in inputs]
                graphs.forward(others)
                graphs.backward(others, self.upstream, self.after)
                gradients = graphs.backward(inputs, self.upstream, self.before)
                agree += [_close(a, b) for a, (_, b) in zip(gradients, self.gradients, strict=True)]
        if not (draws_alike and _all_true(agree)):
            raise Unsupported(Reason.REPLAY_DIFFERS)


def _all_true(flags: Sequence[Tensor]) -> bool:
    """Waits for the GPU only once."""
    return bool(torch.stack(list(flags)).all())


def _same_bits(a: Tensor, b: Tensor) -> Tensor:
    if not tensors.lie_alike(a, b):
        raise Unsupported(Reason.REPLAY_DIFFERS)
    return ((a == b) | ((a != a) & (b != b))).all()


def _close(a: Tensor, b: Tensor) -> Tensor:
    """A gradient that has overflowed must do so in both."""
    wide = torch.promote_types(b.dtype, torch.float32)
    error, size = [torch.linalg.vector_norm(t, dtype=wide) for t in (a - b, b)]
    return (error <= _NOISE * size) | ~(size.isfinite() | a.isfinite().all())


def _blank(t: Tensor) -> Tensor:
    tensors.span(blank := tensors.empty_like(t)).zero_()
    return blank
