"""Values that a rewritten `forward` has not computed yet, so that a later step can join them.

A `Pending` is no tensor, and never leaves the rewritten frame: every use but those that the
rewriter has picked goes through `force`. Each knows the original expression, which runs whenever
no kernel can. So a wrong guess of the rewriter's costs time only.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normswap.fuse import chain
from normswap.fuse.chain import Chain, Link
from normswap.fuse.normalizer import Neighbours
from normswap.runtime import offers
from normswap.spec import Round
from normswap.torch_internals import version_of

VIEWS = ("view", "reshape", "transpose", "permute", "unflatten", "flatten", "unsqueeze", "squeeze")

_UNKNOWN: Any = object()
_CONSUMED: Any = object()


class Pending:
    """`source` is the tensor or the `Pending` that this value is made from."""

    __slots__ = ("source", "stamps", "value")

    source: Any
    value: Any
    stamps: Sequence[tuple[Tensor, int]]

    def compute(self) -> Any:
        raise NotImplementedError

    @property
    def is_open(self) -> bool:
        return self.value is _UNKNOWN or self.value is _CONSUMED

    def consume(self) -> None:
        """Notes that a later step has taken this one in, so that nobody needs it computed."""
        self.check()
        self.value = _CONSUMED

    def watch(self) -> Pending:
        """For a value that waits while other code runs: notes the state of what it is made from."""
        stamps, node = [], self
        while isinstance(node, Pending):
            stamps += [getattr(node, "operand", None), node := node.source]
        self.stamps = [
            (t, version_of(t)) for t in stamps if type(t) is Tensor and not t.is_inference()
        ]
        return self

    def check(self) -> None:
        for tensor, version in self.stamps:
            if version_of(tensor) != version:
                raise RuntimeError(
                    "a tensor was changed in place before a fused step could read it; patch with "
                    "fuse=False, or exclude this module."
                )


def force(value: object) -> Any:
    if not isinstance(value, Pending):
        return value
    if value.is_open:
        value.check()
        value.value = value.compute()
        value.stamps = ()
    return value.value


def settle(value: object) -> None:
    """Computes a value that the branch with its consumer did not take."""
    if isinstance(value, Pending) and value.value is _UNKNOWN:
        force(value)


def like(value: object) -> Any:
    """The tensor that a value is made from, which has its device and, but for views, its shape."""
    while isinstance(value, Pending):
        value = value.source
    return value


def is_open(value: object, kind: type) -> bool:
    return type(value) is kind and value.is_open  # type: ignore[attr-defined]


class Step(Pending):
    """An element-wise step: `link`, with `operand`. `original` computes it the way the code did."""

    __slots__ = ("link", "operand", "original", "site")

    def __init__(
        self,
        source: object,
        link: Link,
        operand: Any,
        original: Callable[[], Any],
        site: Any = None,
    ) -> None:
        self.source, self.link, self.operand, self.original, self.site = (
            source,
            link,
            operand,
            original,
            site,
        )
        self.value, self.stamps = _UNKNOWN, ()

    def become(self, total: Tensor | None) -> None:
        """Takes the value that a kernel has computed, and lets go of what it was made from."""
        self.value = self.source = total
        self.operand = self.original = None  # type: ignore[assignment]

    def compute(self) -> Any:
        start, steps = unwind(self)
        if is_open(start, Norm):
            y = start.fused(steps)
        else:
            y = self.site.fused(start, steps) if self.link is chain.GATE else None
        if y is None:
            return self.original()
        for step in steps[:-1]:
            step.consume()
        return y


def unwind(value: object) -> tuple[Any, list[Step]]:
    """What some open steps start from, and those steps in order."""
    steps = []
    while type(value) is Step and value.is_open:
        steps.append(value)
        value = value.source
    return value, steps[::-1]


def dtype_of(value: Any) -> torch.dtype:
    if is_open(value, Step) and isinstance(value.link, Round):
        return value.link.dtype
    if is_open(value, Step) and value.link in (chain.RESIDUAL, chain.BRANCH_GATE):
        return torch.promote_types(dtype_of(value.source), value.operand.dtype)
    return force(value).dtype


class Norm(Pending):
    """A norm of `source`. `normalizer` can run `subject`; `original` takes the input."""

    __slots__ = ("normalizer", "original", "site", "subject")

    def __init__(
        self,
        source: object,
        normalizer: Any,
        subject: Any,
        original: Callable[[Any], Any],
        site: Any,
    ) -> None:
        self.source, self.normalizer, self.subject, self.original, self.site = (
            source,
            normalizer,
            subject,
            original,
            site,
        )
        self.value, self.stamps = _UNKNOWN, ()

    def compute(self) -> Any:
        y = self.fused(()) if type(self.source) is Step or self.site.is_inline else None
        return self.original(force(self.source)) if y is None else y

    def fused(self, after: Sequence[Step]) -> Tensor | None:
        """The norm in one kernel with the open steps before it, and with those in `after`."""
        self.check()
        x, before = unwind(self.source)
        count = len(before)
        while count and _widens(before[count - 1]):
            count -= 1
        tensors, activation = {}, None
        for step in (*before, *after):
            if not isinstance(step.link, chain.Stage):
                activation = step.operand
            elif step.operand is not None:
                tensors[step.link.operands[0]] = step.operand
        x = force(x)
        if has_sum := "residual" in tensors:
            x, tensors["residual"] = offers.as_addend(x), offers.as_addend(tensors["residual"])
        links = [
            tuple([step.link for step in steps])
            for steps in (before[:count], before[count:], after)
        ]
        neighbours = Neighbours(Chain(*links), tensors, activation)
        try:
            results = self.normalizer.run(self.subject, x, None, neighbours)
        finally:
            # A checkpoint ends its recomputation by raising, once it has the last saved tensor.
            self.site.note(self.normalizer.reason, has_sum)
            for step in after:
                if step.site is not None:
                    step.site.reason = self.normalizer.reason
        if results is None:
            return None
        if has_sum:
            before[count - 1].become(results.residual_out)
        self.value, self.stamps = _CONSUMED, ()
        return results.y


def _widens(step: Step) -> bool:
    return isinstance(step.link, Round) and step.link.dtype in (
        dtype_of(step.source),
        torch.float32,
    )


class Viewed(Pending):
    """`source.method(*arguments)`, on the way from a norm to a rotation."""

    __slots__ = ("arguments", "method")

    def __init__(self, source: Pending, method: str, arguments: tuple[Any, ...]) -> None:
        self.source, self.method, self.arguments = source, method, arguments
        self.value, self.stamps = _UNKNOWN, ()

    def compute(self) -> Any:
        return getattr(force(self.source), self.method)(*self.arguments)


def _deferred_view(method: str) -> Callable[..., Viewed]:
    return lambda self, *arguments: Viewed(self, method, arguments)


for _method in VIEWS:
    setattr(Pending, _method, _deferred_view(_method))


def cast(value: object, method: str, *arguments: Any, **keywords: Any) -> Any:
    """`value.to(dtype)`, `value.float()` or `value.type_as(other)`."""
    dtype, given = None, (*arguments, *keywords.values())
    if method == "float":
        dtype = torch.float32
    elif method == "to":
        (dtype,) = given
    elif isinstance(other := given[0], (Tensor, Pending)) and isinstance(value, (Tensor, Pending)):
        dtype = dtype_of(other) if like(other).device == like(value).device else None
    if type(dtype) is not torch.dtype or not (type(value) is Tensor or isinstance(value, Pending)):
        return getattr(force(value), method)(
            *map(force, arguments), **{k: force(v) for k, v in keywords.items()}
        )
    return Step(value, chain.cast(dtype), None, lambda: force(value).to(dtype))


def product(left: object, right: Any) -> Any:
    """`left * right`, which may be the gated branch of a residual add."""
    if isinstance(left, Tensor) and isinstance(right, Tensor) and left.ndim and right.ndim:
        branch, gate = (left, right) if left.numel() >= right.numel() else (right, left)
        fits = gate.ndim <= branch.ndim and all(
            a in (1, b) for a, b in zip(gate.shape[::-1], branch.shape[::-1], strict=False)
        )
        if fits and gate.shape[-1] == branch.shape[-1] and gate.is_floating_point():
            return Step(branch, chain.BRANCH_GATE, gate, lambda: left * right).watch()
    return left * right


def add(left: object, right: Any, norm: Any) -> Any:
    """`left + right`. It waits for `norm`, if that is the next thing to run."""
    if norm is None:
        return force(left) + force(right)
    if type(left) is type(right) is Tensor:
        normalizer = getattr(norm, "_normswap", None)
        if (
            left.is_nested
            or right.is_nested
            or (normalizer and normalizer.leaves_to_aten(norm, left))
        ):
            return left + right
    running, other, widened = left, right, None
    if type(left) is Step or type(right) is Step:
        if any(step.link is chain.BRANCH_GATE for step in unwind(right)[1]):
            running, other = right, left
        if is_open(other, Step) and type(other.source) is Tensor and _widens(other):
            widened, other = torch.promote_types(dtype_of(running), other.link.dtype), other.source
        other = force(other)
    first = like(running)
    if (
        not (isinstance(first, Tensor) and isinstance(other, Tensor))
        or first.is_nested
        or other.is_nested
    ):
        return force(left) + force(right)
    if first.shape != other.shape:
        return force(left) + force(right)
    if widened is not None:
        running = Step(running, chain.cast(widened), None, lambda: None)
    return Step(running, chain.RESIDUAL, other, lambda: force(left) + force(right))
