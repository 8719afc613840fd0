"""The weights that an adapted matmul reads, and saves for its backward."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from normswap.experts.interface import Projection
from normswap.experts.peft import Factors
from normswap.runtime.modes import keeps_saved_tensors
from normswap.torch_internals import (
    backward_keeps_graph,
    direct_apply,
    is_in_backward,
    without_modes,
)


def snapshot(weight: Tensor) -> Tensor:
    """PEFT saves a merged copy, so the base weight may change before the backward, as in a merge.

    A checkpoint needs no copy: its forward saves nothing, and its recomputation is used at once.
    """
    if not keeps_saved_tensors() or (is_in_backward() and not backward_keeps_graph()):
        return weight
    # A selective checkpoint must see the same operators in both of its runs.
    with without_modes():
        return weight.clone()


def packed(adapter: Factors, projection: Projection) -> tuple[Tensor, Tensor]:
    """The weights of the two low-rank grouped matmuls."""
    a, b = _pack(adapter.a, adapter.b, adapter.scale, projection.weight.dtype)
    return (a.mT, b.mT) if adapter.is_transposed == projection.is_transposed else (b, a)


class _Pack(torch.autograd.Function):
    """Contiguous copies, with the rank padded to the 16 bytes that a grouped matmul needs."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, scale: float, dtype: torch.dtype) -> Any:
        ctx.rank, ctx.scale, ctx.dtype = a.shape[1], scale, a.dtype
        a_trains, b_trains = ctx.needs_input_grad[:2]
        # Unless it casts them, PEFT saves each factor for the other's gradient.
        if a.dtype == dtype:
            ctx.save_for_backward(a if b_trains else None, b if a_trains else None)
        a = a * scale
        if padding := -ctx.rank % (16 // dtype.itemsize):
            a, b = F.pad(a, (0, 0, 0, padding)), F.pad(b, (0, padding))
        a = a.to(dtype).contiguous()
        b = b.to(dtype, copy=True, memory_format=torch.contiguous_format)
        ctx.mark_non_differentiable(*[a] * (not a_trains), *[b] * (not b_trains))
        return a, b

    @staticmethod
    def backward(ctx: Any, da: Tensor, db: Tensor) -> Any:
        # Like PEFT's backward, this raises if a factor has since been changed in place.
        _ = ctx.saved_tensors
        for gradient in (da, db):
            if gradient.requires_grad:
                # In a double backward, its own gradient is an operand of a grouped matmul.
                gradient.register_hook(lambda g: g if g is None else g.contiguous())
        # A slice of everything is an `alias`, which `is_grads_batched` has no rule for.
        da, db = da.narrow(1, 0, ctx.rank), db.narrow(2, 0, ctx.rank)
        return da.to(ctx.dtype) * ctx.scale, db, None, None


_pack = direct_apply(_Pack)
