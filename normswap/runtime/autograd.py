"""Autograd for the Triton path. Eager calls skip `torch.library`, which doubles the host time."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from normswap import reference
from normswap.layout import describe
from normswap.runtime import backend
from normswap.spec import Operands
from normswap.torch_internals import direct_apply

if TYPE_CHECKING:
    from normswap.launch.plan import ForwardPlan

COPY_SLOTS = 4
_NO_COPIES = (None,) * COPY_SLOTS


def draw_seed(device: torch.device, generator: torch.Generator | None = None) -> Tensor:
    """A Philox key. Drawn on the device, it obeys seeding, checkpointing and CUDA graph replay."""
    return torch.empty((), dtype=torch.int64, device=device).random_(generator=generator)


class _Norm(torch.autograd.Function):
    """Takes a plan and the `Operands`, and returns the `Results`.

    Both are cut after their last tensor, because autograd spends a microsecond on each `None`.
    If the plan writes a low-precision copy, its readers may leave their gradients in the node's
    `copy_gradients`, for the kernel to add.
    """

    @staticmethod
    def forward(
        ctx: Any,
        plan: ForwardPlan,
        x: Tensor,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        gate: Tensor | None = None,
        input_bias: Tensor | None = None,
        fixed_scale: Tensor | None = None,
    ) -> Any:
        ctx.plan = plan
        if plan.is_plain:
            ctx.save_for_backward(x, weight)
            return plan((x, weight, bias, None, None, None, None, None))[0]

        spec = plan.spec
        seed = draw_seed(x.device) if spec.dropout else None
        results = plan((x, weight, bias, residual, gate, input_bias, fixed_scale, seed))
        h = x if results[1] is None else results[1]
        reads_bias = spec.gate in ("after", "self") or spec.quant
        ctx.save_for_backward(h, weight, bias if reads_bias else None, gate, fixed_scale, seed)
        ctx.copy_gradients = []
        ctx.set_materialize_grads(False)
        if plan.result_count > 2:
            constant = results[2:] + (results[:1] if spec.quant and not spec.quant.fake else ())
            ctx.mark_non_differentiable(*[t for t in constant if t is not None])
        return results[: plan.result_count]

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dtotal: Tensor | None = None, *_: Any) -> Any:
        forward, needs = ctx.plan, ctx.needs_input_grad
        if forward.is_plain:
            h, weight = ctx.saved_tensors
            inputs: Any = (dy, None, None, None, None, None, h, weight, None, None, None, None)
        else:
            copies = _take(ctx.copy_gradients) if ctx.copy_gradients else _NO_COPIES
            inputs = (dy, *copies, dtotal, *ctx.saved_tensors)
        # Saved-tensor hooks may have moved the saved tensors, so they are looked at again.
        if (plan := forward.backward_plans.get(inputs, needs)) is None:
            plan = _plan_backward(forward, inputs, needs)
        if not plan or torch.is_grad_enabled():
            return None, *_differentiable_backward(forward, inputs, _padded(needs)), None
        return plan(inputs)


_apply = direct_apply(_Norm)


def run(plan: ForwardPlan, operands: Sequence[Tensor | None]) -> Sequence[Any]:
    """The `Results` of a planned call on `Operands`."""
    if not torch.is_grad_enabled():
        return plan((*operands, draw_seed(plan.inputs[0].device) if plan.spec.dropout else None))
    results = _apply(plan, *operands[: plan.operand_count])
    if plan.is_plain:
        return results, None, None, None, None, None
    return results + (None,) * (6 - plan.result_count)


def _padded(needs_input_grad: Sequence[bool]) -> list[bool]:
    """Whether each of the six differentiable `Operands` needs a gradient."""
    return [*needs_input_grad[1:], *[False] * 6][:6]


def _take(gradients: list[Tensor]) -> Sequence[Tensor | None]:
    while len(gradients) > COPY_SLOTS:
        gradients.append(gradients.pop().float() + gradients.pop())
    taken = (*gradients, *_NO_COPIES)[:COPY_SLOTS]
    gradients.clear()
    return taken


def _plan_backward(forward: ForwardPlan, inputs: Any, needs: Any) -> Any:
    """A `BackwardPlan`, or `False` if PyTorch must compute the gradients."""
    views = describe(inputs)
    if views is None or backend.lacks_data(views) or not any(views[: COPY_SLOTS + 2]):
        return False
    from normswap.launch.plan import BackwardPlan

    kernel, device, wanted = forward.kernel, forward.inputs[0].device, _padded(needs)
    plan = backend.build(kernel, device, lambda _: BackwardPlan(forward, views, wanted).bind())[0]
    return forward.backward_plans.put(inputs, views, needs, plan or False)


def _differentiable_backward(
    plan: ForwardPlan, inputs: Sequence[Any], needs: Sequence[bool]
) -> list[Tensor | None]:
    """The backward in PyTorch, for `create_graph` and for gradients that no kernel can read."""
    *upstream, dtotal, h, weight, bias, gate, fixed_scale, seed = inputs
    spec, views = plan.spec, Operands(*plan.inputs[:-1])
    dh = dweight = dbias = dgate = None
    if upstream := [gradient for gradient in upstream if gradient is not None]:
        create_graph = torch.is_grad_enabled()
        with torch.enable_grad(), torch.autocast(h.device.type, enabled=False):
            if bias is None and views.bias is not None:
                bias = h.new_zeros(views.bias.shape, dtype=views.bias.dtype)
            sources = [t if t is None else _alias(t) for t in (h, weight, bias, gate)]
            operands = Operands._make([*sources[:3], None, sources[3], None, fixed_scale])
            y = reference.norm(dataclasses.replace(spec, dropout=0.0), operands).y
        dy: Any = sum(gradient.to(y.dtype) for gradient in upstream)
        present = [t for t in sources if t is not None]
        found = iter(torch.autograd.grad(y, present, dy, create_graph=create_graph))
        dh, dweight, dbias, dgate = [t if t is None else next(found) for t in sources]

    if dtotal is not None:
        dh = dtotal if dh is None else dh + dtotal
    if dh is None:
        return [None] * 6
    dx = dh if seed is None else dh * _dropout_mask(plan, seed).to(dh.dtype) * spec.keep_scale
    dinput_bias = None
    if views.input_bias is not None:
        rows_last = dh.movedim(spec.axes, tuple(range(len(spec.axes))))
        dinput_bias = rows_last.reshape(*views.input_bias.shape, -1).sum(-1)
    gradients = (dx, dweight, dbias, dh * spec.residual_scale, dgate, dinput_bias)
    return [g if needed else None for g, needed in zip(gradients, needs, strict=False)]


def _alias(tensor: Tensor) -> Tensor:
    """Differentiating up to a new alias keeps autograd from re-entering this norm's own node."""
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _dropout_mask(plan: ForwardPlan, seed: Tensor) -> Tensor:
    """Which elements a seed keeps, found by dropping ones and adding zeros."""
    inputs = [
        view and torch.zeros(1 + view.extent, dtype=view.dtype, device=view.device)
        for view in plan.inputs[:-1]
    ]
    inputs[0].fill_(1)
    strided = [
        view and flat.as_strided(view.shape, view.strides)
        for flat, view in zip(inputs, plan.inputs, strict=False)
    ]
    return plan((*strided, seed))[1] != 0
