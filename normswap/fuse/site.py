"""An expression at run time: it checks its guard, and then launches, defers or falls back."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, nn

from normswap.fuse.expression import Chain, Expression
from normswap.fuse.harmless import is_linear, why_not_harmless
from normswap.fuse.lowering import Lowering
from normswap.fuse.normalizer import Normalizer, NormCall, Producer, normalizer_of
from normswap.fuse.ops import Keep
from normswap.fuse.readers import Reader, are_linear
from normswap.layout import PLAIN_TYPES, TensorMetas
from normswap.reasons import Outcome, Reason
from normswap.runtime import dtensor
from normswap.runtime.cache import LayoutCache
from normswap.runtime.call import Route
from normswap.runtime.modes import autocast_dtype, blocking_mode, device_type, same_on_recompute
from normswap.spec import Kernel, Operands
from normswap.torch_internals import any_autocast, children_of

_new = tuple.__new__
_NO_PARAMETERS = (None, None)


class Deferred:
    """One call of an expression. It is no tensor, and never leaves the rewritten method.

    While it is open, it has passed its checks and has not been computed. Afterwards it holds
    `value`, unless the next step has absorbed it and nobody else reads it.

    Attributes:
        reason: why it was not deferred.
        inner, outer: the open call that it has absorbed, and the one that has absorbed it.
        x: the source tensor of its chain. `dtype` is its result's, up to a norm or an activation.
        values, settings: the leaves of its whole chain, and what their checks found.
        is_private: whether no other code can reach `x`.
        casts: whether the result's only readers are operators that autocast would cast it for.
    """

    __slots__ = ("__dict__", "is_open", "reason", "value")

    inner: Deferred | None = None
    outer: Deferred | None = None
    norm: NormCall | None = None
    settings: tuple[object, ...] = ()
    is_private = casts = False
    site: Site
    chain: Chain
    leaves: Sequence[Any]
    values: Sequence[Any]
    x: Tensor
    dtype: torch.dtype

    def __init__(self, value: Any = None, reason: Outcome = None) -> None:
        self.value, self.reason, self.is_open = value, reason, reason is None

    @property
    def device(self) -> torch.device:
        return self.x.device

    def close(self, value: Any = None) -> None:
        """Releases its input tensors."""
        self.value, self.is_open = value, False
        self.__dict__.clear()

    def close_inner(self, residual_out: Tensor | None = None) -> None:
        """A kernel has computed the calls that this one absorbed."""
        if inner := self.inner:
            inner.close_inner(residual_out)
            inner.close(residual_out if type(inner.chain.steps[-1].op) is Keep else None)


def force(value: Any) -> Any:
    """The tensor that a variable stands for, computed now if it is still deferred."""
    if type(value) is not Deferred:
        return value
    if value.outer:
        force(value.outer)
    if value.is_open:
        value.close(value.site.finish(value))
    return value.value


class Sites:
    """What a rewritten method calls. `outcomes` has one for each of its class's places."""

    force = staticmethod(force)

    def __init__(
        self, expressions: Sequence[Expression], places: int, kernel: Kernel, recompute: bool
    ) -> None:
        self.outcomes: list[Outcome] = [Reason.NOT_RUN] * places
        self.at = [
            (e.steps[-1].op.site or Site)(e, self.outcomes, kernel, recompute) for e in expressions
        ]


class Site(Producer):
    """One module's state for one expression. `inline` is that of an inline norm in it."""

    def __init__(
        self, expression: Expression, outcomes: list[Outcome], kernel: Kernel, recompute: bool
    ) -> None:
        super().__init__(kernel, recompute)
        self.expression, self.outcomes, self.alone = expression, outcomes, expression.after(None)
        self.routes = LayoutCache(expression.routes.setdefault(kernel, {}))
        self.inline: Normalizer | None = None
        # The first operand of a step that stands alone may be a small factor of a large tensor.
        is_sized = expression.leaves_small and not expression.steps[0].op.stands_alone
        self._may_be_small = bool(expression.norm) and is_sized

    def run(self, owner: nn.Module, *leaves: Any) -> Any:
        """The expression's value."""
        call = self._start(owner, leaves)
        return self.finish(call) if call.is_open else call.value

    def defer(self, owner: nn.Module, *leaves: Any) -> Deferred:
        """The expression, deferred for the next step to absorb, or else already computed."""
        call = self._start(owner, leaves)
        if call.is_open:
            crosses = self.expression.crosses
            if crosses and (reason := same_on_recompute(self, why_not_harmless(owner, crosses))):
                call.close(self.finish(call))
                call.reason = reason
            elif call.inner:
                call.inner.outer = call
        return call

    def _start(self, owner: nn.Module, leaves: Sequence[Any]) -> Deferred:
        expression, outcomes = self.expression, self.outcomes
        if expression.needed:
            leaves = [force(v) if i in expression.needed else v for i, v in enumerate(leaves)]
        x, chain, inner = leaves[expression.source], self.alone, None
        reason: Outcome = Reason.NOT_REACHED
        if type(x) is Deferred:
            if x.is_open and not x.outer:
                inner, chain, x = x, expression.after(x.chain), x.x
            else:
                reason, x = x.reason or reason, force(x)
        for place in chain.missed:
            outcomes[place] = reason

        may_cast = bool(expression.readers) and any_autocast() and _can_narrow(inner or x)
        if chain.places or may_cast or (chain.starts and expression.crosses is not None):
            if inner is None:
                reason = self._why_not_start(owner, x)
            if inner or reason is None:
                call = Deferred()
                if inner:
                    call.__dict__.update(inner.__dict__)
                    call.inner, call.values = inner, (*inner.values, *leaves)
                else:
                    call.x, call.dtype, call.values = x, x.dtype, [*leaves]
                    call.values[expression.source] = x
                    if expression.maker is not None and is_grad_enabled():
                        call.is_private = self._is_private(owner, expression.maker)
                call.site, call.chain, call.leaves = self, chain, leaves
                for check, operands in chain.checks:
                    if reason := check(call, operands):
                        break
                else:
                    call.casts = may_cast and call.norm is not None and self._feeds_linears(owner)
                    return call
            for place in chain.own:
                outcomes[place] = reason
        return Deferred(expression.original(*map(force, leaves)), reason)

    def _why_not_start(self, owner: nn.Module, x: Any) -> Outcome:
        if not (type(x) in PLAIN_TYPES or dtensor.is_dtensor(x)) or x.is_nested:
            return Reason.NOT_PLAIN
        if self._may_be_small and (
            norm := normalizer_of(children_of(owner).get(self.expression.norm))
        ):
            if norm.is_small(x):
                return Reason.TOO_SMALL
            self._may_be_small = norm.small_width > 0 or norm.formula is None
        # No mode changes while a step is deferred, so this check serves the whole chain.
        return (
            (self.why_not_on(x) or blocking_mode()) if x.is_floating_point() else Reason.NOT_FLOAT
        )

    def _is_private(self, owner: nn.Module, maker: str) -> bool:
        is_private = not maker or is_linear(children_of(owner).get(maker))
        return not same_on_recompute((self, maker), None if is_private else Reason.HOOKED)

    def _feeds_linears(self, owner: nn.Module) -> bool:
        is_private = are_linear(owner, self.expression.readers)
        return not same_on_recompute((self, Reader), None if is_private else Reason.HOOKED)

    def finish(self, call: Deferred) -> Any:
        """Computes an open call: in one kernel, or else by the original code."""
        if (call.chain.places or call.casts) and (y := self.launch(call)) is not None:
            return y
        if call.inner:
            call.inner.outer = None
        return self.expression.original(*map(force, call.leaves))

    def launch(self, call: Deferred) -> Tensor | None:
        chain, norm = call.chain, call.norm
        values = (*call.values, *(norm.parameters if norm else _NO_PARAMETERS), None)
        operands = _new(Operands, chain.operands(values))
        variant = (chain, call.settings, call.is_private, call.casts)
        plan, reason, _ = self.find_route(call, operands, variant)
        # A checkpoint ends its recomputation by raising, so the outcome is noted first.
        for place in chain.own if reason else chain.places:
            self.outcomes[place] = reason
        if plan is None:
            return None
        if norm:
            norm.normalizer.outcome = None
        results = plan.run(operands)
        if self.recompute:
            (norm.normalizer if norm else self).publish(plan, operands, results)
        call.close_inner(results.residual_out)
        return apply_views(call, results.y) if chain.views else results.y

    def whole_axes(self, subject: Deferred, operands: Operands) -> Sequence[int] | None:
        norm = subject.norm
        return norm.normalizer.whole_axes(None, operands) if norm else None

    def plan(self, call: Deferred, operands: Sequence[TensorMetas]) -> Route:
        lowering = Lowering(operands[0], call.settings, call.is_private)
        for step in call.chain.steps:
            step.op.lower(lowering, call, step.operands)
        dtype = autocast_dtype(lowering.value.device.type)
        if call.casts and dtype and lowering.value.dtype is torch.float32:
            lowering.cast(dtype)
        return Route(self.build(lowering.spec(), operands[0], lowering.exposed))


def _can_narrow(value: Any) -> bool:
    """The readers' gradients add up in the cast's dtype, and only bf16 has fp32's range."""
    if getattr(value, "dtype", None) is not torch.float32:
        return False
    x = value.x if type(value) is Deferred else value
    return autocast_dtype(device_type(x)) is torch.bfloat16


def apply_views(call: Deferred, tensor: Tensor) -> Tensor:
    for method, arguments in call.chain.views:
        tensor = getattr(tensor, method)(*call.values[arguments])
    return tensor
