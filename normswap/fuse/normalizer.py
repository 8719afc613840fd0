"""Running a recognised norm, alone or with the steps beside it."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn

from normswap.fuse.chain import RESIDUAL, Chain, lower
from normswap.layout import TensorMetas
from normswap.recognize.probe import NormCallee, NormFormula, recognize
from normswap.recognize.record import Refusal
from normswap.runtime import backend, offers
from normswap.runtime.autograd import Plan
from normswap.runtime.cache import LayoutCache
from normswap.runtime.call import Caller, Declined
from normswap.runtime.dtensor import Sharded
from normswap.runtime.inplace import InputGuard
from normswap.runtime.modes import autocast_dtype
from normswap.spec import Kernel, Operands, Results, Round, Spec
from normswap.torch_internals import any_autocast

_ALONE = Chain()
_new = tuple.__new__
_REST = (None,) * (len(Operands._fields) - Operands._fields.index("gate") - 1)


class Neighbours(NamedTuple):
    """A chain, its tensors by their names in `Operands`, and the activation that it calls."""

    chain: Chain
    tensors: dict[str, Tensor]
    activation: Any = None


class Normalizer(Caller):
    """One norm's state. A subject is the module or the call that it stands for.

    Attributes:
        reason: why the latest call did not use Triton; "" if it did, `None` before the first.
        small_width: if not zero, `auto` leaves inputs that are small for this width to ATen.
    """

    def __init__(self, kernel: Kernel, guard: InputGuard, recompute: bool = False) -> None:
        super().__init__(kernel)
        self.guard, self.recompute, self.small_width = guard, recompute, 0
        self.reason: str | None = None
        self.formula: Any = None

    def adopt(self, formula: NormFormula) -> None:
        self.routes = LayoutCache(formula.routes.setdefault(self.kernel, {}))
        self.formula, self.small_width = formula, 0
        if self.kernel is Kernel.AUTO and formula.is_one_operator:
            self.small_width = (
                backend.GROUP_WIDTH
                if formula.spec.per_channel
                else formula.spec.width(formula.example)
            )

    def parameters(self, subject: NormCallee) -> tuple[Any, ...]:
        """The weight and the bias, once `formula` is known to hold."""
        found = self.formula and self.formula.check(subject)
        if found is None:
            self.adopt(recognize(subject))
            # A value that differs from itself, or from read to read, fails even a new guard.
            found = self.formula.check(subject)
        return found or ()

    def admits(self, module: nn.Module) -> bool:
        """Whether calling `module` would do nothing but what `run` does."""
        return True

    def wants_copy(self, x: Tensor) -> bool:
        """Whether linear layers may read a low-precision copy of the output."""
        return False

    def leaves_to_aten(self, subject: NormCallee, x: Tensor) -> bool:
        """The way out for small inputs. It needs no other check: the original is always right."""
        if self.formula is None:
            self.parameters(subject)
        if self.small_width and backend.is_small(x, self.small_width):
            self.reason = backend.TOO_SMALL
            return True
        return False

    def offer(self, plan: Plan | Sharded, operands: Operands, results: Results) -> None:
        if (
            (self.recompute or results.copy is not None)
            and type(results.y) is Tensor
            and is_grad_enabled()
        ):
            offers.offer(plan.spec, self.kernel, operands, results, self.recompute)

    def run(
        self,
        subject: NormCallee,
        x: Tensor,
        gate: Tensor | None = None,
        neighbours: Neighbours | None = None,
    ) -> Results | None:
        """`None` if the original code must take the call."""
        if (self.small_width or self.formula is None) and self.leaves_to_aten(subject, x):
            return None
        if not (found := self.formula.check(subject) or self.parameters(subject)):
            self.reason = "what its forward reads changes from call to call"
            return None
        weight, bias = found
        if neighbours is None:
            operands, chain = _new(Operands, (x, weight, bias, None, gate) + _REST), _ALONE
        else:
            operands, chain = Operands(x, weight, bias, **neighbours.tensors), neighbours.chain
        copies = any_autocast() and is_grad_enabled() and self.wants_copy(x)
        plan, self.reason, _ = self.route((subject, neighbours), operands, (chain, copies))
        if plan is None:
            return None
        if self.guard.trusted or not self.formula.frees_input or operands.residual is not None:
            results = plan.run(operands)
        else:
            operands, results = self.guard.run(plan, operands)
        if copies or self.recompute:
            self.offer(plan, operands, results)
        return results

    def whole_axes(self, subject: object, operands: Operands) -> Sequence[int] | None:
        formula = self.formula
        if formula.solution is None or formula.reads_sizes or formula.spec.per_channel:
            return None
        return formula.whole_axes(operands.x.ndim)

    def specify(self, subject: Any, operands: Sequence[TensorMetas], variant: Any) -> list[Spec]:
        (views,), (norm, neighbours) = operands, subject
        chain, copies = variant
        try:
            prologue, total = lower(chain.before, views["x"], views)
            casts, h = lower(chain.casts, total, views)
            own = ("weight", "bias") if neighbours else ("weight", "bias", "gate")
            spec, program = self.formula.solve_call(
                norm, {"x": h, **{n: views[n] for n in own if n in views}}
            )
            normed = h.dense(spec.layout, spec.out_dtype)
            after, y = lower(chain.after, normed, views, neighbours and neighbours.activation)
        except Refusal as refusal:
            raise Declined(f"this call is not covered: {refusal}") from None
        if spec.per_channel and (prologue or any(stage.operands for stage in after)):
            raise Declined("a GroupNorm takes only an activation along")
        is_broadcast = any(views[name].shape != h.shape for name in views if name not in own)
        if is_broadcast and (spec.axes != (len(h.shape) - 1,) or spec.groups > 1):
            raise Declined("an operand is broadcast, and the norm is not over the last axis")
        self.formula.frees_input |= bool(casts) or not program.saves_input

        is_small = self.kernel is Kernel.AUTO and math.prod(h.shape) < backend.smallest_input(
            spec.width(h.shape)
        )
        has_copy = copies and y.dtype is torch.float32 and spec.layout is None and not is_small
        has_total = RESIDUAL in chain.before
        epilogue = spec.epilogue + ((Round(spec.out_dtype), *after[:-1]) if after else ())
        return [
            dataclasses.replace(
                spec,
                prologue=prologue + spec.prologue,
                epilogue=epilogue,
                out_dtype=y.dtype,
                residual_dtype=total.dtype if has_total else None,
                copy_dtype=autocast_dtype(h.device.type)
                if has_copy and not spec.per_channel
                else None,
            )
        ]
