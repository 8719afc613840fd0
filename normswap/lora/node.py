"""The autograd node of `addend + x @ weight.T + dropout(x) @ a.T @ b.T * scale`.

The low-rank product is written first, and the wide matmul accumulates onto it. So neither the
scale nor the add takes a pass over the result, in the forward or for the input's gradient.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from normswap.layout import describe
from normswap.lora.down import Down
from normswap.lora.mask import Mask
from normswap.torch_internals import direct_apply, dispatch_mode_count, set_grad_enabled


class Operands(NamedTuple):
    """`x` and `weight` have the result's dtype; `a` and `b` have the adapter's.

    `addend` is the base layer's bias. Without a `weight`, it is that layer's whole result.
    """

    x: Tensor
    weight: Tensor | None
    addend: Tensor | None
    a: Tensor
    b: Tensor


SAVED_INPUTS = (0, 1)
"""Where `dropped` and `x` lie among the node's saved tensors."""


def run(operands: Operands, down: Down, scale: float, dtype: torch.dtype) -> Tensor:
    """The result, in `dtype`."""
    y = down.low.new_empty((*operands.x.shape[:-1], operands.b.shape[0]), dtype=dtype)
    if not is_grad_enabled():
        _fill(y, operands, down.low, scale)
        return y
    # A checkpoint's second run stops once all is saved. With the node made first, the last layer
    # in a checkpoint never gets to its wide matmul.
    y = _apply((y, down, scale), *operands)[0]
    set_grad_enabled(False)
    try:
        _fill(y, operands, down.low, scale)
    finally:
        set_grad_enabled(True)
    return y


def _fill(y: Tensor, operands: Operands, low: Tensor, scale: float) -> None:
    x, weight, addend, _, b = operands
    out = y.view(low.shape[0], -1)
    if addend is not None and weight is None:
        addend = addend.reshape(out.shape)
    if y.dtype is not low.dtype:
        product = torch.mm(low, b.t()).mul_(scale)
        out.copy_(product if addend is None else product + addend)
    elif addend is None:
        out.addmm_(low, b.t(), beta=0, alpha=scale)
    else:
        torch.addmm(addend, low, b.t(), alpha=scale, out=out)
    if weight is not None:
        out.addmm_(x.reshape(low.shape[0], -1), weight.t())


def run_without_adapter(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `run` gives while `b` is zero. `F.linear` may pick a kernel that rounds otherwise."""
    shape = (*x.shape[:-1], weight.shape[0])
    y = x.new_zeros(shape) if bias is None else x.new_empty(shape).copy_(bias)
    y.view(-1, shape[-1]).addmm_(x.reshape(-1, x.shape[-1]), weight.t())
    return y


class _Node(torch.autograd.Function):
    """It returns `dropped` and `low` too, so that a double backward can pass through them."""

    @staticmethod
    def forward(
        ctx: Any, computed: tuple[Tensor, Down, float], *operands: Any
    ) -> tuple[Tensor, ...]:
        y, (dropped, mask, low, _), ctx.scale = computed
        x, weight, addend, a, b = operands
        for_x, for_weight, _, for_a, for_b = ctx.needs_input_grad[1:]
        ctx.shape, ctx.addend_shape = x.shape, None if addend is None else addend.shape
        ctx.mask = mask and (mask.scale, mask.kernel)
        ctx.save_for_backward(
            dropped if for_a else None,
            x if for_weight else None,
            low if for_b else None,
            mask.data if mask and for_x else None,
            weight if for_x else None,
            a if for_x else None,
            b if for_x or for_a else None,
        )
        ctx.set_materialize_grads(False)
        return y, dropped, low

    @staticmethod
    def backward(
        ctx: Any, dy: Tensor | None, ddropped: Tensor | None, dlow: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        is_watched = is_compiling() or is_grad_enabled() or dispatch_mode_count()
        has_others = ddropped is not None or dlow is not None
        if is_watched or dy is None or has_others or describe((dy,)) is None:
            return None, *_backward_in_pytorch(ctx, dy, ddropped, dlow)
        return None, *_backward(ctx, dy)


_apply = direct_apply(_Node)


def _scaled_product(left: Tensor, right: Tensor, scale: float) -> Tensor:
    out = left.new_empty((left.shape[0], right.shape[1]))
    return out.addmm_(left, right, beta=0, alpha=scale)


def _backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    dropped, x, low, mask, weight, a, b = ctx.saved_tensors
    rows = dy.reshape(-1, dy.shape[-1])
    dx = da = db = None
    if low is not None or b is not None:
        narrow = rows.to((low if b is None else b).dtype)
    if low is not None:
        db = _scaled_product(narrow.t(), low, ctx.scale)
    if b is not None:
        dlow = _scaled_product(narrow, b, ctx.scale)
    if dropped is not None:
        da = torch.mm(dlow.t(), dropped)
    if a is not None:
        dx = torch.mm(dlow, a) if mask is None else Mask(mask, *ctx.mask).masked_product(dlow, a)
        dx = dx if weight is None else dx.to(weight.dtype).addmm_(rows, weight)
        dx = dx.view(ctx.shape)
    return dx, *_base_gradients(ctx, dy, x), da, db


def _base_gradients(ctx: Any, dy: Tensor, x: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    dweight = None
    if x is not None:
        dweight = dy.reshape(-1, dy.shape[-1]).t() @ x.reshape(-1, x.shape[-1])
    return dweight, dy.sum_to_size(ctx.addend_shape) if ctx.needs_input_grad[3] else None


def _plus(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second


def _backward_in_pytorch(
    ctx: Any, dy: Tensor | None, ddropped: Tensor | None, dlow: Tensor | None
) -> tuple[Tensor | None, ...]:
    """For `create_graph`, the backward after it, and gradients that no kernel can read."""
    dropped, x, low, mask, weight, a, b = ctx.saved_tensors
    dx = da = db = None
    if dy is not None:
        rows = dy.reshape(-1, dy.shape[-1])
        db = None if low is None else rows.t().to(low.dtype) @ low * ctx.scale
        dlow = dlow if b is None else _plus(dlow, rows.to(b.dtype) @ b * ctx.scale)
    if dlow is not None:
        da = None if dropped is None else dlow.t() @ dropped
        ddropped = ddropped if a is None else _plus(ddropped, dlow @ a)
    if ddropped is not None and ctx.needs_input_grad[1]:
        dx = ddropped if mask is None else Mask(mask, *ctx.mask).apply_in_pytorch(ddropped)
        dx = dx if dy is None or weight is None else dx + rows @ weight
        dx = dx.reshape(ctx.shape)
    return dx, *((None, None) if dy is None else _base_gradients(ctx, dy, x)), da, db
