"""A planned call's backward in PyTorch, from the reference formulas."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from normswap import reference
from normswap.layout import TensorMetas
from normswap.spec import DIFFERENTIABLE, Dropout, Multiply, Operands, Spec
from normswap.torch_internals import functorch_active

Named = dict[str, Tensor]


def gradients(
    spec: Spec, views: TensorMetas, saved: Named, upstream: Named, keep: Tensor | None
) -> Named:
    """By operand. `upstream` holds the results' gradients, and `keep` is dropout's mask."""
    # What was not saved enters linearly, so any value gives the right gradients.
    operands = {
        name: saved[name] if name in saved else torch.zeros(v.shape, dtype=v.dtype, device=v.device)
        for name, v in views.items()
    }
    prologue = spec.prologue
    if keep is not None:
        (dropout,) = [stage for stage in prologue if isinstance(stage, Dropout)]
        wide = torch.promote_types(views["x"].dtype, torch.float32)
        operands["branch_gate"] = keep.to(wide) * dropout.keep_scale
        masking = Multiply("branch_gate")
        prologue = tuple(masking if stage is dropout else stage for stage in prologue)

    found: Named = {}
    first, rest = dataclasses.replace(spec, prologue=prologue), spec
    if spec.residual_dtype:
        rest = dataclasses.replace(spec, prologue=(), residual_dtype=None)
    if "y" in upstream:
        later = {**operands, "x": saved["residual_out"]} if spec.residual_dtype else operands
        found = _pull(lambda given: reference.run(rest, given).y, rest, later, upstream["y"])
    if spec.residual_dtype and (
        totals := [t for t in (found.pop("x", None), upstream.get("residual_out")) if t is not None]
    ):
        only_prologue = dataclasses.replace(first, epilogue=())
        dresidual_out = sum(totals[1:], totals[0])
        found |= _pull(
            lambda given: reference.prologue(first, given), only_prologue, operands, dresidual_out
        )
    return {name: found[name] for name in views if name in found and views[name].requires_grad}


def _pull(
    function: Callable[[Operands], Tensor],
    spec: Spec,
    operands: Mapping[str, Tensor],
    gradient: Tensor,
) -> Named:
    """The gradients of the operands that `spec` names."""
    used = {"x", *[name for stage in spec.stages for name in stage.operands]}
    names = [name for name in DIFFERENTIABLE if name in used]

    def of(*tensors: Tensor) -> Tensor:
        with torch.autocast(gradient.device.type, enabled=False):
            return function(Operands(**{**operands, **dict(zip(names, tensors, strict=True))}))

    sources = [operands[name] for name in names]
    if functorch_active():
        output, pullback = torch.func.vjp(of, *sources)[:2]
        return dict(zip(names, pullback(gradient.to(output.dtype)), strict=True))
    create_graph = torch.is_grad_enabled()
    with torch.enable_grad():
        # Differentiating up to new aliases keeps autograd from entering this call's node again.
        sources = [
            t.view_as(t) if t.requires_grad else t.detach().requires_grad_() for t in sources
        ]
        output = of(*sources)
    found = torch.autograd.grad(
        output, sources, gradient.to(output.dtype), create_graph=create_graph
    )
    return dict(zip(names, found, strict=True))
