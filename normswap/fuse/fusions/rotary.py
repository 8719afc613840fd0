"""`q, k = rotate(q, k, cos, sin)`: a kernel for each rotated tensor, with the norm before it."""

from __future__ import annotations

import ast
import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import FunctionType
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn

from normswap.fuse.attention import is_passive
from normswap.fuse.expression import Expression, Step
from normswap.fuse.method import Fusion, Method, Place
from normswap.fuse.ops import VIEWS, Norm, Op
from normswap.fuse.site import Deferred, Site, apply_views, force
from normswap.integrations import hub_kernels, liger
from normswap.layout import TensorMeta, TensorMetas, dense_strides
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.recognize import lookalike, rotation
from normswap.recognize.attention import Shaped, only_cast
from normswap.recognize.guard import ROOT
from normswap.recognize.probe import FunctionCall
from normswap.runtime import backend
from normswap.runtime.autograd import Plan
from normswap.runtime.call import Route
from normswap.runtime.modes import autocast_dtype, same_on_recompute
from normswap.spec import Kernel, Operands, Round, Spec
from normswap.torch_internals import unobserved

_WIDEST_NORM = 8192
"""A rotated row must fit in registers."""

_new = tuple.__new__
_COS = Operands._fields.index("cos")
_BEFORE_COS, _AFTER_SIN = (None,) * (_COS - 3), (None,) * (len(Operands._fields) - _COS - 2)


class _Input(NamedTuple):
    """A tensor to rotate. With a `norm`, `operands.x` is the same view of that norm's input.

    `variant` holds all that the plan depends on, besides the operands.
    """

    operands: Operands
    norm: Deferred | None = None
    variant: object = None


class _RotarySite(Site):
    formula: rotation.RotationFormula | None = None

    def run(self, owner: nn.Module, *leaves: Any, receivers: Sequence[object] = ()) -> Any:
        (step,), values = self.expression.steps, leaves[1:]
        places = [i for i, value in enumerate(values) if isinstance(value, (Tensor, Deferred))]
        reason: Outcome = Reason.NOT_ROTATION_CALL
        if len(places) > 2:
            *rotated, cos, sin = [values[place] for place in places]
            cos, sin = force(cos), force(sin)
            reason = self.why_not_on(cos)
        if not reason:
            assert isinstance(step.op, RotateOp)
            call, formula = FunctionCall(leaves[0], values, step.op.keywords), self.formula
            if formula is None or formula.places != places or formula.check(call) is None:
                with backend.PLANNING:
                    self.formula = rotation.recognize(call, places)
            inputs = [_with_norm(value, cos, sin) for value in rotated]
            plans, reason = self._route(call, inputs)
            if reason and any(one.norm for one in inputs):
                inputs = [_with_norm(force(value), cos, sin) for value in rotated]
                plans, reason = self._route(call, inputs)
        is_ligers = reason and liger.is_rotation(leaves[0])
        self.outcomes[self.alone.own[0]] = Reason.OTHER_LIBRARY(liger.NAME) if is_ligers else reason
        if reason:
            return self.expression.original(*map(force, leaves))
        for one in inputs:
            if one.norm:
                _note_taken(one.norm)
        plans, narrow = plans
        if narrow and self._may_cross(receivers):
            return tuple(map(self._defer, inputs, plans, narrow))
        outputs = [plan.run(one.operands).y for plan, one in zip(plans, inputs, strict=True)]
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _may_cross(self, receivers: Sequence[object]) -> bool:
        is_harmless = all(map(is_passive, receivers, self.expression.methods or ()))
        return not same_on_recompute(self, None if is_harmless else Reason.HOOKED)

    def _defer(self, given: _Input, plan: Plan, narrow: Plan) -> Deferred:
        call = Deferred()
        call.site, call.x, call.values = self, given.operands.x, (given.operands, plan, narrow)
        return call

    def finish(self, call: Deferred) -> Any:
        operands, plan, narrow = call.values
        return (narrow if call.casts else plan).run(operands).y

    def attention(self, callee: Any, query: object, key: object) -> Any:
        """What to call in place of `callee`, whose arguments may be deferred."""
        is_deferred = type(query) is Deferred or type(key) is Deferred
        return functools.partial(self._attend, callee) if is_deferred else callee

    def _attend(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        waiting = {i: a for i, a in enumerate(args) if type(a) is Deferred and a.is_open}
        shapes = {i: Shaped(call.x.shape, torch.float32) for i, call in waiting.items()}
        cast = only_cast(callee, [shapes.get(i) or force(a) for i, a in enumerate(args)], kwargs)
        for i, call in waiting.items():
            call.casts = not same_on_recompute((self, i), None if i in cast else Reason.HOOKED)
        return callee(*map(force, args), **kwargs)

    def _route(self, call: FunctionCall, inputs: Sequence[_Input]) -> tuple[Any, Outcome]:
        operands = sum([one.operands for one in inputs], ())
        variant = (self.formula, *[one.variant for one in inputs])
        route = self.find_route if inputs[0].norm else self.route
        return route((call, inputs), operands, variant)[:2]

    def plan(self, subject: Any, operands: Sequence[TensorMetas]) -> Route:
        (call, inputs), formula, plans, narrow = subject, self.formula, [], []
        assert formula is not None
        cos, sin = operands[0]["cos"], operands[0]["sin"]
        norms = [one.norm and _viewed(one.norm, m) for one, m in zip(inputs, operands, strict=True)]
        given = [norm.output if norm else m["x"] for norm, m in zip(norms, operands, strict=True)]
        specs, saved = formula.solve_call(call, [*given, cos, sin])
        if cos.requires_grad or sin.requires_grad:
            raise Unsupported(Reason.TRAINED_TABLES)
        tables = zip(("cos", "sin"), formula.places[-2:], strict=True)
        safe = {name for name, place in tables if f"{ROOT}[1][{place}]" in saved}
        dtype = autocast_dtype(cos.device.type) if self.expression.methods is not None else None
        # With fp32 tables both kernels load four elements at a time, and sum a row in one order.
        is_wide = [cos.dtype, *[spec.out_dtype for spec in specs]] == [torch.float32] * 3
        for spec, norm, metas in zip(specs, norms, operands, strict=True):
            exposed = set(metas) - safe - (norm.safe if norm else set())
            whole = _joined(norm.spec, norm.output, spec, cos) if norm else spec
            plans.append(self.build(whole, metas, exposed))
            if dtype and is_wide:
                cast = dataclasses.replace(whole, out_dtype=dtype)
                narrow.append(self.build(cast, metas, exposed))
        return Route((plans, narrow))


@dataclass(frozen=True)
class RotateOp(Op):
    """`keywords` name the call's last arguments."""

    site: ClassVar[type[Site]] = _RotarySite
    # The original launches so many kernels that ours is faster at any size.
    leaves_small: ClassVar[bool] = False
    keywords: tuple[str, ...]


def match(method: Method, node: ast.expr) -> None:
    if not isinstance(node, ast.Call) or method.role(node) is not FUSION:
        return
    if len(node.args) + len(node.keywords) > 2:
        op = RotateOp(arguments_of(node).keywords)
        others = [*node.args[1:], *[keyword.value for keyword in node.keywords]]
        mark = method.mark(node, op, node.args[0], node.func, *others)
        mark.places[method.place(FUSION, node)] = None
        for path in [path for argument in node.args for path in method.norm_paths(argument, VIEWS)]:
            if not path.refusal:
                method.join(path, method.mark_norm(path.steps[0]))


def _with_norm(value: Any, cos: Tensor, sin: Tensor) -> _Input:
    """Absorbs a deferred norm, if nothing but views has come before or after it."""
    if type(value) is Deferred and value.is_open and (norm := value.norm):
        chain, x = value.chain, value.x
        if type(chain.steps[0].op) is Norm and type(x) is Tensor:
            views = [value.values[arguments] for _, arguments in chain.views]
            variant = (chain, value.settings, value.is_private, x.shape, x.stride(), *views)
            try:
                hash(variant)
                operands = (apply_views(value, x), *norm.parameters, *_BEFORE_COS, cos, sin)
                return _Input(_new(Operands, operands + _AFTER_SIN), value, variant)
            except (RuntimeError, TypeError):
                # The input's strides do not allow a view that the output's do, or a size is a list.
                pass
    return _Input(_new(Operands, (force(value), None, None, *_BEFORE_COS, cos, sin, *_AFTER_SIN)))


def _note_taken(call: Deferred) -> None:
    assert call.norm is not None
    call.norm.normalizer.outcome, call.norm.normalizer.recomputed = None, Reason.NOT_SAVED
    for place in call.chain.places:
        call.site.outcomes[place] = None
    call.close_inner()
    call.close()


class _ViewedNorm(NamedTuple):
    """A norm with its axes as they lie after the views, and its output as the rotation gets it."""

    spec: Spec
    output: TensorMeta
    safe: set[str]


def _viewed(call: Deferred, operands: TensorMetas) -> _ViewedNorm:
    assert call.norm is not None
    x = operands["x"]._replace(shape=tuple(call.x.shape), strides=call.x.stride())
    given = {"x": x} | {name: operands[name] for name in ("weight", "bias") if name in operands}
    spec, saved = call.norm.normalizer.formula.solve_call(call.norm.callee, given)
    normed = x.dense(spec.layout, spec.out_dtype)
    with unobserved():
        whole = normed._replace(device=torch.device("meta")).empty()
        viewed = apply_views(call, whole)
    span = math.prod(x.shape[axis] for axis in spec.axes)
    axes = tuple(a for a, step in enumerate(viewed.stride()) if viewed.shape[a] > 1 and step < span)
    is_row = dense_strides([viewed.shape[a] for a in axes]) == tuple(viewed.stride(a) for a in axes)
    if (
        viewed.untyped_storage() is not whole.untyped_storage()
        or spec.per_channel
        or normed.strides[spec.axes[0] :] != dense_strides(x.shape[spec.axes[0] :])
        or spec.axes[-1] != len(x.shape) - 1
        or not is_row
        or axes[-1:] != (viewed.ndim - 1,)
        or math.prod(viewed.shape[axis] for axis in axes) != span
    ):
        raise Unsupported(Reason.NOT_HEADS)
    is_trained = any(meta.requires_grad for meta in given.values())
    output = normed._replace(
        shape=tuple(viewed.shape), strides=viewed.stride(), requires_grad=is_trained
    )
    safe = {*saved, "x"} if call.is_private else set(saved)
    return _ViewedNorm(dataclasses.replace(spec, axes=axes), output, safe)


def _joined(spec: Spec, normed: TensorMeta, rotated: Spec, table: TensorMeta) -> Spec:
    """One spec for a norm's and a rotation's. Raises `Unsupported` if they cannot be one."""
    stage, width = rotated.rotation, spec.width(normed.shape)
    assert stage is not None
    varying = {axis for axis, size in zip(stage.table_axes, table.shape, strict=False) if size > 1}
    if (
        width % stage.head
        or width > _WIDEST_NORM
        or varying & set(spec.axes)
        or stage.pairing == "unzipped"
    ):
        raise Unsupported(Reason.NOT_HEADS)
    epilogue = (*spec.epilogue, Round(spec.out_dtype), stage)
    return dataclasses.replace(
        spec, epilogue=epilogue, out_dtype=rotated.out_dtype, layout=rotated.layout
    )


class Arguments(NamedTuple):
    """A call's literal arguments, and `...` for the others. `keywords` name the last of them."""

    values: tuple[object, ...]
    keywords: tuple[str, ...] = ()

    def tensor_places(self) -> list[list[int]]:
        """Where its tensors may be, before a call shows: its first four variables, or three."""
        variables = [i for i, value in enumerate(self.values) if value is Ellipsis]
        return [variables[:count] for count in (4, 3) if len(variables) >= count]

    def filled(self, places: Sequence[int], tensors: Sequence[Tensor]) -> tuple[object, ...]:
        """The values with these tensors, and `None` for the other variables."""
        given = dict(zip(places, tensors, strict=True))
        return tuple(given.get(i) if v is Ellipsis else v for i, v in enumerate(self.values))


def arguments_of(call: ast.Call) -> Arguments:
    given = [*call.args, *[keyword.value for keyword in call.keywords]]
    values = tuple(node.value if isinstance(node, ast.Constant) else ... for node in given)
    return Arguments(values, tuple(str(keyword.arg) for keyword in call.keywords))


def site_for(arguments: Arguments, kernel: Kernel) -> Site:
    """A site outside any method, to check a function on its own."""

    def original(callee: Any, *values: object) -> object:
        split = len(values) - len(arguments.keywords)
        return callee(*values[:split], **dict(zip(arguments.keywords, values[split:], strict=True)))

    steps = [Step(RotateOp(arguments.keywords), (), ((0, None),))]
    expression = Expression(steps, 1 + len(arguments.values), 1, original)
    return _RotarySite(expression, [Reason.NOT_RUN], kernel, recompute=False)


def _foresee(callee: object, place: Place) -> Outcome:
    if liger.is_rotation(callee):
        return Reason.OTHER_LIBRARY(liger.NAME)
    arguments, tensor, reasons = arguments_of(place.call), torch.empty(0, device="meta"), []
    for places in arguments.tensor_places():
        values = arguments.filled(places, [tensor] * len(places))
        call = FunctionCall(callee, values, arguments.keywords)
        for metas in rotation.examples(len(places) - 2):
            try:
                rotation.recognize(call, places).solve_call(call, metas)
            except Unsupported as error:
                reasons.append(error.fallback)
            else:
                return None
    return next((r for r in reasons if "Error: " not in str(r)), Reason.NOT_ROTATION_CALL)


def _finds(function: FunctionType, owner: type | None) -> bool:
    return liger.is_rotation(function) or lookalike.may_rotate(function, owner)


def _resembles(callee: object) -> bool:
    function = hub_kernels.plain_version(callee) or callee
    return lookalike.takes_tables(function) or lookalike.shows_a_rotation(function)


FUSION = Fusion("rotary embedding", match, _finds, _foresee, _resembles)
