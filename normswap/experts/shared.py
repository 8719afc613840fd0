"""The gate of a shared expert, which is one factor for each token."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from normswap.experts import node
from normswap.experts.layer import why_unreadable
from normswap.experts.steps import CollectStep, Operands
from normswap.reasons import Reason, Unsupported
from normswap.runtime import backend
from normswap.spec import Kernel


def scale_rows(
    kernel: Kernel, activation: Callable[[Tensor], Tensor], x: Tensor, rows: Tensor
) -> Tensor:
    """`activation(x) * rows`, as the weighted sum of one expert's rows. May raise `Unsupported`."""
    if kernel is Kernel.AUTO and backend.is_small(rows, rows.shape[-1]):
        raise Unsupported(Reason.TOO_SMALL)
    if reason := why_unreadable([x, rows]):
        raise Unsupported(reason)
    if not rows.is_contiguous():
        raise Unsupported(Reason.ORDERS)
    factors = activation(x)
    step = CollectStep(kernel, torch.promote_types(factors.dtype, rows.dtype), factors.numel())
    given = Operands(rows.view(step.tokens, -1), weights=factors.reshape(-1))
    return node.run(step, None, given)[0].view(rows.shape)
