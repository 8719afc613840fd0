"""The kinds of step that a chain can have.

`check` runs on each call, at the point where the step is written. It may add to the call's
`settings`: whatever a plan depends on besides its tensors. `lower` runs once for each plan, and
takes those settings in the same order.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn

from normswap import spec
from normswap.fuse.normalizer import Normalizer, NormCall, normalizer_of
from normswap.reasons import Outcome, Reason
from normswap.recognize import activation
from normswap.recognize.modules import is_parametrized, is_plain_call
from normswap.recognize.probe import FunctionCall
from normswap.runtime.modes import same_on_recompute
from normswap.torch_internals import tensor_hooks_of

if TYPE_CHECKING:
    from normswap.fuse.lowering import Lowering
    from normswap.fuse.site import Deferred, Site

CASTS = ("to", "float", "type_as")
VIEWS = ("view", "reshape", "transpose", "permute", "unflatten", "flatten", "unsqueeze", "squeeze")

Indices = tuple[int, ...]
"""Where a step's operands lie among a call's values."""


@dataclass(frozen=True)
class Op:
    site: ClassVar[type[Site] | None] = None
    """What runs an expression that ends in this op, if not a plain `Site`."""
    leaves_small: ClassVar[bool] = True
    """Whether a norm that it follows may leave a small input to ATen."""

    @property
    def stands_alone(self) -> bool:
        """Whether its check often fails, which must not cost the next step its kernel."""
        return False

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        return None

    def lower(self, lowering: Lowering, call: Deferred, operands: Indices) -> None:
        """Adds the step's stages, if the kernel has a part in it."""


@dataclass(frozen=True)
class View(Op):
    """`value.method(...)`. The kernel runs first, or is given the same view of its input."""

    method: str


@dataclass(frozen=True)
class Cast(Op):
    """`value.to(dtype)`, `value.float()` or `value.type_as(other)`."""

    method: str

    @property
    def stands_alone(self) -> bool:
        return self.method == "to"

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        dtype: Any = call.values[operands[0]] if operands else torch.float32
        if self.method == "type_as":
            dtype = dtype.value if type(dtype) is type(call) and not dtype.is_open else dtype
            is_alike = isinstance(dtype, (Tensor, type(call))) and dtype.device == call.x.device
            dtype = is_alike and dtype.dtype
        if type(dtype) is not torch.dtype:
            return Reason.NOT_FLOAT
        call.settings += (dtype,)
        call.dtype = dtype
        return None

    def lower(self, lowering: Lowering, call: Deferred, operands: Indices) -> None:
        lowering.cast(next(lowering.settings))


@dataclass(frozen=True)
class Binary(Op):
    """Arithmetic with another tensor, which becomes the field `slot` of `Operands`.

    Attributes:
        broadcasts: whether that tensor may be smaller than the value.
    """

    slot: str
    broadcasts: bool = True

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        other, x = call.values[operands[0]], call.x
        if not isinstance(other, Tensor) or other.is_nested or not other.is_floating_point():
            return Reason.NOT_FLOAT
        if other.shape != x.shape and not (self.broadcasts and other.shape[-1:] == x.shape[-1:]):
            return Reason.SHAPES(tuple(other.shape), tuple(x.shape))
        if other.dtype is not call.dtype:
            call.dtype = torch.promote_types(call.dtype, other.dtype)
        return None


@dataclass(frozen=True)
class AddOp(Binary):
    def lower(self, lowering: Lowering, call: Deferred, operands: Indices) -> None:
        lowering.combine(spec.Add(self.slot))


@dataclass(frozen=True)
class MultiplyOp(Binary):
    def lower(self, lowering: Lowering, call: Deferred, operands: Indices) -> None:
        lowering.combine(spec.Multiply(self.slot))


@dataclass(frozen=True)
class Keep(Op):
    """Other code reads the value as it is here, so the kernel writes it too."""

    def lower(self, lowering: Lowering, call: Deferred, operands: Indices) -> None:
        lowering.keep()


@dataclass(frozen=True)
class Activation(Op):
    """`callee(value)`."""

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        callee = call.values[operands[0]]
        is_plain = not isinstance(callee, nn.Module) or is_plain_call(callee)
        if reason := same_on_recompute(id(callee), None if is_plain else Reason.HOOKED):
            return reason
        formula = activation.recognize(callee)
        call.settings += (formula,)
        return formula.why_not(callee, call.dtype)

    def lower(self, lowering: Lowering, call: Deferred, operands: Indices) -> None:
        formula = next(lowering.settings)
        lowering.activate(formula.solve_call(call.values[operands[0]], lowering.value))


def why_no_activation(callee: object, place: object = None) -> Outcome:
    return activation.recognize(callee).why_not(callee)


@dataclass(frozen=True)
class Norm(Op):
    """`module(value)`, or `function(value, ...)` with `keywords` for its last arguments."""

    keywords: tuple[str, ...] | None = None

    def check(self, call: Deferred, operands: Indices) -> Outcome:
        callee, site = call.values[operands[0]], call.site
        if self.keywords is None:
            if (normalizer := normalizer_of(callee)) is None:
                return Reason.NOT_SWAPPED
            if reason := same_on_recompute(id(callee), normalizer.why_called(callee)):
                return reason
        elif _is_method_of_parametrized(callee):
            return Reason.PARAMETRIZED
        else:
            normalizer = site.inline = site.inline or Normalizer(site.kernel, site.recompute)
            values = tuple([call.values[i] for i in operands[1:]])
            callee = FunctionCall(callee, values, self.keywords)
        if (parameters := normalizer.parameters(callee)) is None:
            return normalizer.why_unknown(callee)
        if normalizer.small_width and site.expression.leaves_small and normalizer.is_small(call.x):
            return Reason.TOO_SMALL
        if call.inner:
            # If only the sum is used, autograd would call a hook on a parameter with `None`.
            is_hooked = any(p is not None and tensor_hooks_of(p) for p in parameters)
            hooked = Reason.HOOKED if is_hooked else None
            if reason := same_on_recompute((id(normalizer), "weight"), hooked):
                return reason
        call.norm = NormCall(normalizer, callee, parameters)
        call.settings += (normalizer.formula,)
        return None

    def lower(self, lowering: Lowering, call: Deferred, operands: Indices) -> None:
        assert call.norm is not None
        lowering.normalize(next(lowering.settings), call.norm.callee)


def _is_method_of_parametrized(callee: object) -> bool:
    owner = getattr(callee, "__self__", None)
    return isinstance(owner, nn.Module) and is_parametrized(owner)
