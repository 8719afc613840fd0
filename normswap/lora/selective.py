"""Showing a fused layer to a selective checkpoint as the matmul that its policy knows.

The layer must be bitwise equal to a pass without gradients, which has no checkpoint. So it
stays fused, and the policy decides on its whole result where it would on the base layer's.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from normswap.torch_internals import without_modes


class _Weight(Tensor):
    """A matmul with this operand returns `compute()`, once the modes have let it through."""

    compute: Callable[[], Tensor]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        return args[-1].compute()


def as_matmul(
    compute: Callable[[], Tensor], rows: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    """`compute()`, or in the recomputation what the policy has kept of it. Needs `no_grad`."""
    with without_modes():
        operand = weight.detach().as_subclass(_Weight)
    operand.compute = compute
    with torch.autocast(rows.device.type, enabled=False):
        return torch.mm(rows, operand) if bias is None else torch.addmm(bias, rows, operand)
