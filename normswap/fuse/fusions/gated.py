"""`activation(a) * b`, in either order."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from normswap.fuse.flow import mentions
from normswap.fuse.method import Fusion, Method, Role, is_operator
from normswap.fuse.ops import Activation, Indices, MultiplyOp, why_no_activation
from normswap.fuse.site import Deferred, Site
from normswap.layout import PLAIN_TYPES
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.spec import Kernel

ROW_SCALERS: list[Callable[[Kernel, Any, Tensor, Tensor], Tensor]] = []
"""A feature's kernel for `activation(x) * rows` with one `x` a row, which no `Spec` describes."""


class _GatedSite(Site):
    def launch(self, call: Deferred) -> Tensor | None:
        if not _scales_rows(call):
            return super().launch(call)
        callee, rows = [call.values[step.operands[0]] for step in call.chain.steps]
        # A checkpoint ends its recomputation by raising, so the outcome is noted first.
        self._note(call, None)
        try:
            result = ROW_SCALERS[0](self.kernel, callee, call.x, rows)
        except Unsupported as error:
            self._note(call, error.fallback)
            return None
        call.close_inner()
        return result

    def _note(self, call: Deferred, outcome: Outcome) -> None:
        for place in call.chain.places:
            self.outcomes[place] = outcome


@dataclass(frozen=True)
class _Product(MultiplyOp):
    site = _GatedSite

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        reason = super().check(call, operands)
        return None if reason and ROW_SCALERS and _scales_rows(call) else reason


def _scales_rows(call: Deferred) -> bool:
    """Whether the activation gives one factor for each row, as a shared expert's gate does."""
    x, steps = call.x, call.chain.steps
    if x.shape[-1:] != (1,) or [type(step.op) for step in steps] != [Activation, _Product]:
        return False
    rows, is_last = call.values[steps[1].operands[0]], call.site.expression.crosses is None
    is_plain = type(rows) in PLAIN_TYPES and not rows.is_nested
    return is_last and is_plain and rows.shape[:-1] == x.shape[:-1] and rows.numel() > x.numel()


_PRODUCT = _Product("gate", broadcasts=False)


def match(method: Method, node: ast.expr) -> None:
    if not (isinstance(node, ast.BinOp) and is_operator(node, ast.Mult)) or node in method.marks:
        return
    for factor, other in ((node.left, node.right), (node.right, node.left)):
        paths = method.paths(factor, (), method.is_activation)
        if not paths or isinstance(other, ast.Constant):
            continue
        call = paths[0].steps[0]
        # In `x * sigmoid(1.702 * x)`, the product is itself one activation.
        argument = call.args[0] if isinstance(call, ast.Call) else call
        if isinstance(argument, ast.BinOp) and mentions(argument, [getattr(other, "id", "")]):
            return
        place = method.place(FUSION, call)
        if method.flow.is_inside(node, ast.For, ast.While):
            place.refusal = Reason.IN_LOOP
        else:
            method.complete(
                place,
                method.unshared(paths),
                first=method.mark_activation,
                last=functools.partial(method.mark, node, _PRODUCT, factor, other),
            )
        return


FUSION = Fusion("gated activation", match, foresee=why_no_activation, calls=Role.ACTIVATION)
