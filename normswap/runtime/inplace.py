"""Keeping a model training that changes a norm's input in place after the norm has run.

Our backward reads the input, where many eager norms saved a widened copy of their own. Such a
model gets a private copy from us too. It is found in two ways: in the source of the norm's
parent, which shows branches not yet taken, and by watching the first step, which shows the rest.
"""

from __future__ import annotations

import functools
from typing import Any

import torch

from normswap.layout import PLAIN_TYPES, meta_of
from normswap.runtime.autograd import Plan
from normswap.runtime.dtensor import Sharded
from normswap.spec import Operands, Results
from normswap.torch_internals import version_of, without_modes


class InputGuard:
    """Gives a norm a copy of its input until a whole step has left the original unchanged.

    Pickles name this class.
    """

    def __init__(self, always_copy: bool) -> None:
        self.always_copy, self.trusted = always_copy, False

    def run(self, plan: Plan | Sharded, operands: Operands) -> tuple[Operands, Results]:
        """Also returns the operands that the plan got."""
        x = operands.x
        if not torch.is_grad_enabled() or type(x) not in PLAIN_TYPES:
            return operands, plan.run(operands)
        # A checkpoint's two runs may fall on either side of the verdict, so no mode sees the copy.
        with without_modes():
            operands = operands._replace(x=_Copy.apply(x))
            # This alias shares the input's version counter, but lets go of its memory.
            witness = x.detach()
            witness.data = x.new_empty(0)
        results = plan.run(operands)
        if results.y.grad_fn is not None and not self.always_copy:
            results.y.grad_fn.register_hook(functools.partial(self._judge, witness, version_of(x)))
        return operands, results

    def _judge(self, witness: torch.Tensor, version: int, *_: object) -> None:
        self.always_copy |= version_of(witness) != version
        self.trusted = not self.always_copy


class _Copy(torch.autograd.Function):
    """Copies the memory that `x` spans, which also works where its elements overlap."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
        # The plan is for the input's own strides and alignment, so the copy has them too.
        view = meta_of(x)
        start, span = view.misalignment // x.element_size(), view.extent + 1
        memory = x.new_empty(start + span)
        memory[start:].copy_(x.as_strided((span,), (1,)))
        return memory.as_strided(view.shape, view.strides, start).detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> torch.Tensor:
        return gradients[0]
