"""The autograd node of `addend + x @ weight + dropout(x) @ a.T @ b.T * scale`.

The low-rank product is written first, and the wide matmul accumulates onto it. So neither the
scale nor the add takes a pass over the result, in the forward or for the input's gradient. With a
bias the wide matmul comes first: a large bias that it cancels must not be rounded before that.

`weight` is the base layer's, transposed. It and `x`, which is contiguous, have the result's dtype,
and `addend` is the bias. Without a `weight`, `addend` is that layer's whole result.
A `QuantisedWeight` is dequantised just before each wide matmul, and freed after it.
If `uncast` is given, it is the input before its cast to `x`, and takes the adapter's part of the
gradient, so that autograd adds the two parts in fp32.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled

from normswap.layout import describe
from normswap.lora.host import is_backward_watched
from normswap.lora.quantised.weight import QuantisedWeight
from normswap.lora.selective import as_matmul
from normswap.torch_internals import (
    direct_apply,
    dispatch_mode_count,
    set_grad_enabled,
    without_modes,
)

if TYPE_CHECKING:
    from normswap.lora.calls import PendingCalls
    from normswap.lora.plan import AdapterPlan, Down

SAVED_INPUTS = (0, 3)
"""Where `dropped` and `x` lie among the node's saved tensors."""


def record(
    plan: AdapterPlan,
    down: Down,
    shared: Sequence[Tensor] | None,
    pending: PendingCalls,
    x: Tensor,
    weight: Tensor | QuantisedWeight | None,
    *others: Tensor | None,
) -> Tensor:
    """The uninitialised result, with its `grad_fn` set. `others` are `addend, a, b, uncast`.

    A checkpoint's recomputation stops once all is saved, so its last layer never gets to `fill`.
    With `shared`, the node keeps those values of `a` and `b` instead of its own copies.
    """
    y = plan.new_y()
    return (
        _apply((plan, y, down, shared, pending), x, weight, *others)[0] if is_grad_enabled() else y
    )


def fill(
    y: Tensor,
    plan: AdapterPlan,
    factors: Tensor,
    x: Tensor,
    weight: Tensor | QuantisedWeight | None,
    addend: Tensor | None,
    is_selective: bool = False,
) -> None:
    records = is_grad_enabled()
    set_grad_enabled(False)
    try:
        if is_selective:
            _fill_selectively(y, plan, factors, x, weight, addend)
        elif weight is None:
            plan.up(y, factors, addend)
        elif addend is None:
            plan.up(y, factors, None)
            y.view(plan.rows, -1).addmm_(x.view(plan.rows, -1), _dense(weight))
        else:
            torch.addmm(addend, x.view(plan.rows, -1), _dense(weight), out=y.view(plan.rows, -1))
            plan.up(y, factors, y)
    finally:
        set_grad_enabled(records)


def _dense(weight: Tensor | QuantisedWeight) -> Tensor:
    return weight.for_forward().t() if isinstance(weight, QuantisedWeight) else weight


def _fill_selectively(
    y: Tensor, plan: AdapterPlan, factors: Tensor, x: Tensor, weight: Any, addend: Tensor | None
) -> None:
    """The policy gets a tensor of its own, because the caller is free to write to `y`."""

    def compute() -> Tensor:
        fill(result := plan.new_y(), plan, factors, x, weight, addend)
        return result.view(plan.rows, -1)

    with without_modes():
        if weight is None:
            return fill(y, plan, factors, x, None, addend)
        rows, shown = x.view(plan.rows, -1), weight
        if isinstance(weight, QuantisedWeight):
            shown = x.new_empty(()).expand(plan.width, plan.out)
    result = as_matmul(compute, rows, shown, addend)
    with without_modes():
        y.view(plan.rows, -1).copy_(result)


def run_without_adapter(
    plan: AdapterPlan, x: Tensor, weight: Tensor | QuantisedWeight, bias: Tensor | None
) -> Tensor:
    """Bitwise equal to the fused layer with `b` at zero. `F.linear` may round differently."""
    if isinstance(weight, QuantisedWeight):
        return weight.linear(x, functools.partial(run_without_adapter, plan))
    dtype, shape = plan.layer.dtype, (*x.shape[:-1], plan.out)
    rows, weight = x.to(dtype).contiguous().view(plan.rows, -1), weight.to(dtype).t()
    if bias is not None:
        return torch.addmm(bias.to(dtype), rows, weight).view(shape)
    if dispatch_mode_count():
        # A selective checkpoint may keep the zeros, which must then stay zeros.
        return torch.addmm(rows.new_zeros((plan.rows, plan.out)), rows, weight).view(shape)
    y = rows.new_zeros(shape)
    y.view(plan.rows, -1).addmm_(rows, weight)
    return y


class _LoraNode(torch.autograd.Function):
    """It returns `dropped` and the factors too, so that a double backward can pass through them.

    The factors are one tensor, or three pieces if those of `a` and `b` are shared.
    """

    @staticmethod
    def forward(ctx: Any, computed: tuple[Any, ...], *operands: Any) -> Any:
        plan, y, (factors, dropped, mask, _), shared, pending = computed
        x, weight = operands[:2]
        _, for_x, for_weight, _, for_a, for_b, _ = ctx.needs_input_grad
        ctx.quantised = None
        if isinstance(weight, QuantisedWeight):
            ctx.quantised, weight = weight, None
        pieces: tuple[Tensor, ...] = (factors,)
        if shared:
            # A weight that no gradient needs is not saved, so it may be updated in place.
            needs = zip(shared, (for_x, for_x or for_a), strict=True)
            a, b = [t if is_needed else t.new_zeros(()).expand_as(t) for t, is_needed in needs]
            pieces = a, b.t(), plan.split(factors)[2].clone()
        saved = [dropped if for_a else None, mask if for_x else None, weight if for_x else None]
        saved += [x if for_weight else None, *(pieces if for_x or for_a or for_b else ())]
        ctx.plan, ctx.pending = plan, pending
        pending.add(ctx)
        ctx.save_for_backward(*saved)
        ctx.set_materialize_grads(False)
        return y, dropped, *pieces

    @staticmethod
    def backward(ctx: Any, dy: Any, ddropped: Tensor | None, *dpieces: Tensor | None) -> Any:
        plan, (dropped, mask, weight, x, *rest) = ctx.plan, ctx.saved_tensors
        _, for_x, for_weight, for_addend, for_a, for_b, for_uncast = ctx.needs_input_grad
        wanted = for_x, for_a, for_b
        factors, dfactors = rest[0] if rest else None, dpieces[0]
        if len(rest) > 1:
            factors, dfactors = _joined(rest, rest), _joined(dpieces, rest)
        ctx.pending.finish(ctx)
        is_watched = is_backward_watched()
        is_usual = not is_watched and dy is not None and ddropped is None and dfactors is None
        given: tuple[Any, Any, Any, Any] = (dy, dropped, factors, mask)
        dx: Any
        if factors is None:
            dx = da = db = None
        elif is_usual and (kernels := plan.backward(given, wanted)):
            dx, da, db = kernels(*given)
        else:
            is_usual = is_usual and describe(given) is not None
            dx, da, db = _in_pytorch(plan, *given, ddropped, dfactors, wanted, is_usual)
        if dy is None:
            return None, dx, None, None, da, db, None
        rows, dweight, duncast = dy.reshape(plan.rows, -1), None, None
        if ctx.quantised and for_x:
            weight = ctx.quantised.for_backward().t()
        if weight is not None and for_uncast:
            dx, duncast = (rows @ weight.t()).view(dx.shape), dx
        elif weight is not None and is_usual:
            dx = dx if dx.dtype is weight.dtype else dx.to(weight.dtype)
            dx.view(plan.rows, -1).addmm_(rows, weight.t())
        elif weight is not None:
            dx = dx + (rows @ weight.t()).view(dx.shape)
        if for_weight:
            dweight = (rows.t() @ x.reshape(plan.rows, -1)).t()
        daddend = dy.sum_to_size(plan.layer.addend.shape) if for_addend else None
        return None, dx, dweight, daddend, da, db, duncast


_apply = direct_apply(_LoraNode)


def _joined(pieces: Sequence[Tensor | None], like: Sequence[Tensor]) -> Tensor | None:
    """The factors or their gradient, with zeros for a missing piece."""
    if all(piece is None for piece in pieces):
        return None
    pairs = zip(pieces, like, strict=True)
    return torch.cat([(torch.zeros_like(t) if p is None else p).reshape(-1) for p, t in pairs])


def _plus(first: Tensor | None, second: Tensor) -> Tensor:
    return second if first is None else first + second


def _in_pytorch(
    plan: AdapterPlan,
    dy: Tensor | None,
    dropped: Any,
    factors: Tensor,
    mask: Tensor | None,
    ddropped: Tensor | None,
    dfactors: Tensor | None,
    wanted: tuple[bool, bool, bool],
    may_launch: bool,
) -> tuple[Any, Tensor | None, Tensor | None]:
    """The adapter's `dx`, `da` and `db`. Without `may_launch`, they can be differentiated."""
    (for_x, for_a, for_b), (a, b, low), scale = wanted, plan.split(factors), plan.layer.scale
    da, db, dlow = (None,) * 3 if dfactors is None else plan.split(dfactors.contiguous())
    db = None if db is None else db.t()
    if dy is not None:
        rows = dy.reshape(plan.rows, -1).to(low.dtype)
        if for_b:
            db = _plus(db, _scaled_product(rows.t(), low, scale, may_launch))
        if for_x or for_a:
            dlow = _plus(dlow, _scaled_product(rows, b.t(), scale, may_launch))
    if for_a and dlow is not None:
        da = _plus(da, dlow.t() @ dropped.reshape(plan.rows, -1))
    dx = None if ddropped is None else ddropped.reshape(plan.rows, -1)
    if for_x and dlow is not None and may_launch and mask is not None:
        dx = plan.mask(mask).masked_product(dlow, a)
    elif for_x:
        dx = dx if dlow is None else _plus(dx, dlow @ a)
        dx = dx if dx is None or mask is None else plan.mask(mask).apply_in_pytorch(dx)
    dx = dx.reshape(plan.layer.x.shape) if for_x and dx is not None else None
    return dx, da if for_a else None, db if for_b else None


def _scaled_product(left: Tensor, right: Tensor, scale: float, in_place: bool) -> Tensor:
    if not in_place:
        # Scaling first, as PEFT does, keeps in range what the product would overflow in fp16.
        return (left * scale) @ right
    return left.new_empty((left.shape[0], right.shape[1])).addmm_(left, right, beta=0, alpha=scale)
