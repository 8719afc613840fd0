"""The autograd node of `addend + x @ weight + dropout(x) @ a.T @ b.T * scale`.

The low-rank product is written first, and the wide matmul accumulates onto it. So neither the
scale nor the add takes a pass over the result, in the forward or for the input's gradient. With a
bias the wide matmul comes first: a large bias that it cancels must not be rounded before that.

`weight` is the base layer's, transposed. It and `x`, which is contiguous, have the result's dtype,
and `addend` is the bias. Without a `weight`, `addend` is that layer's whole result.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from normswap.layout import describe
from normswap.torch_internals import direct_apply, dispatch_mode_count, dual_level, set_grad_enabled

if TYPE_CHECKING:
    from normswap.lora.plan import AdapterPlan, Down

SAVED_INPUTS = (0, 4)
"""Where `dropped` and `x` lie among the node's saved tensors."""


def run(
    plan: AdapterPlan,
    down: Down,
    x: Tensor,
    weight: Tensor | None,
    addend: Tensor | None,
    a: Tensor,
    b: Tensor,
) -> Tensor:
    y = plan.new_y()
    # A checkpoint's second run stops once all is saved. With the node made first, the last layer
    # in a checkpoint never gets to its wide matmul.
    if records := is_grad_enabled():
        y = _apply((plan, y, down), x, weight, addend, a, b)[0]
        set_grad_enabled(False)
    try:
        if weight is None:
            plan.up(y, down[0], addend)
        elif addend is None:
            plan.up(y, down[0], None)
            y.view(plan.rows, -1).addmm_(x.view(plan.rows, -1), weight)
        else:
            torch.addmm(addend, x.view(plan.rows, -1), weight, out=y.view(plan.rows, -1))
            plan.up(y, down[0], y)
    finally:
        set_grad_enabled(records)
    return y


def run_without_adapter(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """What `run` gives while `b` is zero. `F.linear` may pick a kernel that rounds otherwise."""
    shape = (*x.shape[:-1], weight.shape[1])
    rows = x.contiguous().view(-1, x.shape[-1])
    if bias is not None:
        return torch.addmm(bias, rows, weight).view(shape)
    y = x.new_zeros(shape)
    y.view(-1, shape[-1]).addmm_(rows, weight)
    return y


class _Node(torch.autograd.Function):
    """It returns `dropped` and the factors too, so that a double backward can pass through them."""

    @staticmethod
    def forward(ctx: Any, computed: tuple[AdapterPlan, Tensor, Down], *operands: Any) -> Any:
        ctx.plan, y, (factors, dropped, mask, _) = computed
        _, for_x, for_weight, _, for_a, for_b = ctx.needs_input_grad
        ctx.save_for_backward(
            dropped if for_a else None,
            factors if for_x or for_a or for_b else None,
            mask if for_x else None,
            operands[1] if for_x else None,
            operands[0] if for_weight else None,
        )
        ctx.set_materialize_grads(False)
        return y, dropped, factors

    @staticmethod
    def backward(ctx: Any, dy: Any, ddropped: Tensor | None, dfactors: Tensor | None) -> Any:
        plan, saved = ctx.plan, ctx.saved_tensors
        _, for_x, for_weight, for_addend, for_a, for_b = ctx.needs_input_grad
        (factors, _, weight, x), wanted = saved[1:], (for_x, for_a, for_b)
        is_watched = (
            is_compiling() or is_grad_enabled() or dispatch_mode_count() or dual_level() >= 0
        )
        is_usual = not is_watched and dy is not None and ddropped is None and dfactors is None
        given = (dy, saved[0], factors, saved[2])
        dx: Any
        if factors is None:
            dx = da = db = None
        elif is_usual and (kernels := plan.backward(given, wanted)):
            dx, da, db = kernels(*given)
        else:
            is_usual = is_usual and describe(given) is not None
            dx, da, db = _in_pytorch(plan, *given, ddropped, dfactors, wanted, is_usual)
        if dy is None:
            return None, dx, None, None, da, db
        rows, dweight = dy.reshape(plan.rows, -1), None
        if weight is not None and is_usual:
            dx = dx if dx.dtype is weight.dtype else dx.to(weight.dtype)
            dx.view(plan.rows, -1).addmm_(rows, weight.t())
        elif weight is not None:
            dx = dx + (rows @ weight.t()).view(dx.shape)
        if for_weight:
            dweight = (rows.t() @ x.reshape(plan.rows, -1)).t()
        daddend = dy.sum_to_size(plan.layer.addend.shape) if for_addend else None
        return None, dx, dweight, daddend, da, db


_apply = direct_apply(_Node)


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
        return left @ right * scale
    return left.new_empty((left.shape[0], right.shape[1])).addmm_(left, right, beta=0, alpha=scale)
