"""Keeping a model training that changes a norm's input in place after the norm has run.

Our backward reads the input, where many eager norms saved a widened copy of their own. Such a
model gets a private copy from us too. It is found in two ways: in the source of the norm's
parent, which shows branches not yet taken, and by watching the first step, which shows the rest.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Sequence
from typing import Any

import torch

from normswap.fuse.source import Unreadable, child_name, read_definition
from normswap.runtime import autograd as ops


class InputGuard:
    """Gives a norm a copy of its input until a whole step has left the original unchanged."""

    def __init__(self, always_copy: bool) -> None:
        self.always_copy, self.trusted = always_copy, False

    def run(self, plan: Any, operands: Sequence[Any]) -> Sequence[Any]:
        x, *rest = operands
        if not torch.is_grad_enabled() or x.is_inference():
            return ops.run(plan, operands)
        view = plan.inputs[0]
        # The plan is for the input's own strides and alignment, so the copy has them too.
        start = view.misalignment // x.element_size()
        copy = x.new_empty(start + view.extent + 1).as_strided(x.shape, x.stride(), start)
        results = ops.run(plan, (_Copy.apply(x, copy), *rest))
        if results[0].grad_fn is not None and not self.always_copy:
            # This alias shares the input's version counter, but lets go of its memory.
            witness = x.detach()
            witness.data = x.new_empty(0)
            results[0].grad_fn.register_hook(functools.partial(self._judge, witness, x._version))
        return results

    def _judge(self, witness: torch.Tensor, version: int, *_: Any) -> None:
        self.always_copy |= witness._version != version
        self.trusted = not self.always_copy


class _Copy(torch.autograd.Function):
    """Copies the memory that `x` spans, which also works where its elements overlap."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, copy: torch.Tensor) -> torch.Tensor:
        span = (copy.untyped_storage().nbytes() // copy.element_size() - copy.storage_offset(),)
        copy.as_strided(span, (1,)).copy_(x.as_strided(span, (1,)))
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradients[0], None


def children_with_changed_input(forward: Any) -> set[str]:
    """The children whose argument, under any of its names, `forward` may change in place."""
    try:
        function = read_definition(forward).node
    except Unreadable:
        return set()
    changed: set[str] = set()
    copies: list[set[str]] = []
    calls: list[tuple[str, str]] = []
    for node in ast.walk(function):
        match node:
            case ast.AugAssign(target=ast.Name(name)):
                changed.add(name)
            case ast.Subscript(value=ast.Name(name), ctx=ast.Store()):
                changed.add(name)
            case ast.Call(func=ast.Attribute(ast.Name(name), method)) if method.endswith("_"):
                changed.add(name)
            case ast.Assign(targets=[ast.Name(target)], value=ast.Name(name)):
                copies.append({target, name})
            case ast.Call(args=[ast.Name(name), *_]) if child := child_name(node.func, function):
                calls.append((child, name))
    for _ in copies:
        changed.update(*[pair for pair in copies if pair & changed])
    return {child for child, name in calls if name in changed}
