"""A step as an autograd node."""

from __future__ import annotations

import contextlib
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch.compiler import is_compiling

from normswap.experts.launcher import sum_per_expert
from normswap.experts.routing import Routing, SavedRouting
from normswap.experts.steps import Gradients, Operands, Step
from normswap.layout import describe
from normswap.reasons import Unsupported
from normswap.runtime.modes import blocking_mode_now
from normswap.torch_internals import direct_apply


def run(
    step: Step,
    routing: Routing | None,
    given: Operands,
    consumers: int = 1,
    saved: SavedRouting | None = None,
) -> tuple[Tensor, ...]:
    """One alias of the result for each consumer, so that our kernel adds up their gradients."""
    if not (is_grad_enabled() and any(t is not None and t.requires_grad for t in given)):
        return (step.forward(routing, given),) * consumers
    # The original saves no bias, so the user may change it before the backward.
    bias = None if given.bias is None else given.bias.clone()
    call = step, routing, saved or SavedRouting(routing), consumers
    return _apply(call, given.x, given.more, bias, given.weights)


class _StepNode(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *tensors: Any) -> tuple[Tensor, ...]:
        (ctx.step, routing, ctx.routing, consumers), given = call, Operands(*tensors)
        ctx.like = Operands(*[t if t is None else (t.shape, t.dtype) for t in given])
        ctx.save_for_backward(*ctx.step.kept(given, Operands(*ctx.needs_input_grad[1:])))
        ctx.set_materialize_grads(False)
        y = ctx.step.forward(routing, given)
        return (y, y.detach()) if consumers > 1 else (y,)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        if not (present := [dy for dy in gradients if dy is not None]):
            return (None,) * 5
        kept, routing, dy = Operands(*ctx.saved_tensors), ctx.routing.saved(), Gradients(*present)
        is_watched = is_compiling() or is_grad_enabled() or blocking_mode_now()
        if not is_watched and describe(present) is not None:
            with contextlib.suppress(Unsupported):
                return None, *_backward(ctx, routing, kept, dy)
        return None, *_backward_in_pytorch(ctx, routing, kept, dy)


_apply = direct_apply(_StepNode)


def _backward(ctx: Any, routing: Any, kept: Operands, dy: Gradients) -> Operands:
    step, like, wanted = ctx.step, ctx.like, Operands(*ctx.needs_input_grad[1:])
    dx = dy.y.new_empty(like.x[0], dtype=like.x[1])
    shares = step.backward(routing, kept, dy, dx, wanted.weights)
    dbias = sum_per_expert(step.kernel, dx, routing.ends).to(like.bias[1]) if wanted.bias else None
    dweights = shares.sum(0).to(like.weights[1]) if wanted.weights else None
    return Operands(dx if wanted.x else None, dx if wanted.more else None, dbias, dweights)


def _backward_in_pytorch(ctx: Any, routing: Any, kept: Operands, dy: Gradients) -> Operands:
    """For `create_graph`, and for gradients that are not plain dense tensors."""
    wanted, keeps_graph = ctx.needs_input_grad[1:], is_grad_enabled()

    def operand(tensor: Tensor | None, like: Any, is_wanted: bool) -> Tensor | None:
        if tensor is not None:
            return tensor.view_as(tensor)
        # No requested gradient depends on an operand that was not saved, so zeros will do.
        device = dy.y.device
        return like and torch.zeros(like[0], dtype=like[1], device=device, requires_grad=is_wanted)

    with torch.enable_grad():
        given = Operands(*map(operand, kept, ctx.like, wanted))
        y = ctx.step.formula(routing, given)
    total = dy.y.float() if dy.more is None else dy.y.float() + dy.more
    leaves = [tensor for tensor, is_wanted in zip(given, wanted, strict=True) if is_wanted]
    found = iter(torch.autograd.grad(y, leaves, total, create_graph=keeps_graph))
    return Operands(*[next(found) if is_wanted else None for is_wanted in wanted])
