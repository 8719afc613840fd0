"""The places in a rewritten `forward`, at run time. Each knows how its latest call went."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from normswap.fuse import chain, pending
from normswap.fuse.marks import Kind, Place
from normswap.fuse.normalizer import Neighbours, Normalizer
from normswap.fuse.pending import Norm, Step, force
from normswap.layers import FusedNorm
from normswap.layout import TensorMetas
from normswap.recognize import activation
from normswap.recognize.modules import is_plain_call
from normswap.recognize.probe import FunctionCall
from normswap.recognize.record import Refusal
from normswap.runtime import offers
from normswap.runtime.cache import LayoutCache
from normswap.runtime.call import Caller, Declined
from normswap.runtime.inplace import InputGuard
from normswap.runtime.modes import as_at_first
from normswap.spec import Kernel, Operands, Spec

HOOKED = "it has hooks or a `forward` of its own, which must see the call"
APART = "the norm before it had to run on its own"
_ADD = chain.Chain(before=(chain.RESIDUAL,))
_NO_SUM = "its input was not the sum of two tensors of one shape"


class Site:
    """`reason` is why the latest call did not use Triton: "" if it did, `None` before any."""

    reason: str | None = None

    def __init__(self, place: Place, kernel: Kernel, recompute: bool) -> None:
        self.place, self.kernel, self.recompute = place, kernel, recompute


class NormSite(Site):
    """A call of a child that is a norm. Its `reason` is about the add before it."""

    is_inline = False

    def note(self, reason: str, has_sum: bool) -> None:
        self.reason = reason if has_sum else _NO_SUM

    def call(self, norm: Any, x: Any) -> Any:
        """`norm(x)`, which is left pending if a later step may join it."""
        normalizer = getattr(norm, "_normswap", None)
        if normalizer is not None and isinstance(first := pending.like(x), Tensor):
            # A rotation is so many operators that it pays at any size.
            if not self.place.is_rotated and normalizer.leaves_to_aten(norm, first):
                self.reason = normalizer.reason
                if normalizer.admits(norm):
                    return normalizer.run_small(norm, force(x))
            elif as_at_first(self, "" if normalizer.admits(norm) else HOOKED):
                self.reason = HOOKED
            elif self.place.waits or not _is_plain_sum(x):
                self.reason = self.reason if type(x) is Step else _NO_SUM
                return Norm(x, normalizer, norm, norm, self)
            elif (y := self._add_and_normalize(normalizer, norm, x)) is not None:
                return y
        elif takes_add(norm) and type(x) is Step:
            if _is_plain_sum(x) and _are_alike(x.source, x.operand) and is_plain_call(norm):
                y, total = norm.forward(x.source, residual=x.operand)
                x.become(total)
                self.reason = ""
                return y
            self.reason = _NO_SUM if is_plain_call(norm) else HOOKED
        else:
            self.reason = _NO_SUM
        return norm(force(x))

    def _add_and_normalize(self, normalizer: Normalizer, norm: Any, total: Step) -> Tensor | None:
        """What a pending norm would do, in half the host time: nearly every block comes here."""
        a, b = offers.as_addend(total.source), offers.as_addend(total.operand)
        try:
            results = normalizer.run(norm, a, None, Neighbours(_ADD, {"residual": b}))
        finally:
            self.reason = normalizer.reason
        if results is None:
            return None
        total.become(results.residual_out)
        return results.y


def takes_add(layer: object) -> bool:
    """Whether one of our own layers computes `layer(a + b)` when given a residual."""
    return getattr(type(layer), "forward", None) is FusedNorm.forward and not layer.dropout  # type: ignore[attr-defined]


def _is_plain_sum(x: Any) -> bool:
    return pending.is_open(x, Step) and x.link is chain.RESIDUAL and type(x.source) is Tensor


def _are_alike(a: Tensor, b: Tensor) -> bool:
    is_float = a.is_floating_point() and b.is_floating_point()
    return type(b) is Tensor and (a.stride(), a.device) == (b.stride(), b.device) and is_float


class InlineSite(Site):
    """A call of a function that may be a norm."""

    is_inline = True

    def __init__(self, place: Place, kernel: Kernel, recompute: bool) -> None:
        super().__init__(place, kernel, recompute)
        self.normalizer = Normalizer(kernel, InputGuard(always_copy=False), recompute)

    def note(self, reason: str, has_sum: bool) -> None:
        self.reason = reason

    def call(self, callee: Any, x: Any, /, *arguments: object, **keywords: object) -> Any:
        def original(x: Any) -> Any:
            return callee(x, *arguments, **keywords)

        if not isinstance(pending.like(x), Tensor):
            self.reason = "its first argument is not a tensor"
            return original(force(x))
        subject = FunctionCall(callee, (*arguments, *keywords.values()), tuple(keywords))
        return Norm(x, self.normalizer, subject, original, self)


class ActivationSite(Site, Caller):
    """An activation that follows a norm, or whose result is multiplied by another tensor."""

    def __init__(self, place: Place, kernel: Kernel, recompute: bool) -> None:
        Site.__init__(self, place, kernel, recompute)
        Caller.__init__(self, kernel)
        self.formula: Any = None

    def call(self, callee: Any, x: Any) -> Any:
        self.reason = APART
        if self.place.kind is Kind.ACTIVATED and not isinstance(x, pending.Pending):
            return callee(x)
        is_plain = not isinstance(callee, nn.Module) or is_plain_call(callee)
        if as_at_first(self, "" if is_plain else HOOKED):
            self.reason = HOOKED
        elif type(x) is Tensor or isinstance(x, pending.Pending):
            if self.formula is None or self.formula.check((callee,)) is None:
                self.formula = activation.recognize(callee)
                self.routes = LayoutCache(self.formula.routes.setdefault(self.kernel, {}))
            return Step(x, self.formula, callee, lambda: callee(force(x)), self)
        else:
            self.reason = "its input is not a plain tensor"
        return callee(force(x))

    def fused(self, start: object, steps: Sequence[Step]) -> Tensor | None:
        """`activation(a) * b`, where `steps` end in these two."""
        *_, curve, product = steps
        curve.check()
        operands = Operands(force(curve.source), gate=product.operand)
        plan, self.reason, _ = self.route(curve.operand, operands, curve.link)
        if plan is None:
            return None
        results = plan.run(operands)
        if self.recompute and is_grad_enabled():
            offers.offer(plan.spec, self.kernel, operands, results, True)
        return results.y

    def specify(
        self, subject: object, operands: Sequence[TensorMetas], variant: Hashable
    ) -> list[Spec]:
        (views,) = operands
        if views["x"].shape != views["gate"].shape:
            raise Declined("its two factors differ in shape")
        try:
            stages, y = chain.lower([variant, chain.GATE], views["x"], views, subject)  # type: ignore[list-item]
        except Refusal as refusal:
            raise Declined(str(refusal)) from None
        return [Spec(y.order[-1:], y.dtype, epilogue=stages[:-1], layout=y.order)]


def multiply(left: object, right: Any) -> Any:
    """`left * right`, where one may be a pending activation."""
    curve, other = (left, right) if type(left) is Step else (right, left)
    if pending.is_open(curve, Step) and isinstance(curve.site, ActivationSite):
        if isinstance(other, Tensor):
            return Step(curve, chain.GATE, other, lambda: force(left) * force(right), curve.site)
        curve.site.reason = "its other factor is not a tensor"
    return force(left) * force(right)


class ModulationSite(Site):
    """`norm(x) * (offset + scale) + shift`."""

    def scale(self, normed: object, offset: float | None, scale: Any) -> Any:
        """Without an `offset`, `scale` has it already."""

        def original() -> Any:
            return force(normed) * (scale if offset is None else offset + scale)

        self.reason = APART
        if isinstance(normed, pending.Pending) and isinstance(scale, Tensor):
            return Step(normed, chain.scale(offset or 0), scale, original, self)
        return original()

    def shift(self, scaled: object, shift: Any) -> Any:
        if type(scaled) is Step and isinstance(shift, Tensor):
            return Step(scaled, chain.SHIFT, shift, lambda: force(scaled) + shift, self)
        return force(scaled) + shift
