"""A rotary embedding at run time: one node for q and k, with their norms if those wait."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normswap.fuse.marks import Place
from normswap.fuse.pending import Norm, Pending, Viewed, force, is_open
from normswap.fuse.sites import Site
from normswap.layout import TensorMeta, TensorMetas, dense_strides
from normswap.recognize import rotation
from normswap.recognize.probe import FunctionCall, NormFormula
from normswap.recognize.record import Refusal
from normswap.runtime.cache import LayoutCache
from normswap.runtime.call import Caller, Declined
from normswap.spec import Kernel, Operands, Round, Spec
from normswap.torch_internals import unobserved

_WIDEST_NORM = 8192
"""A rotated row must fit in registers."""


class Approach(NamedTuple):
    """How a norm's result reaches the rotation: the norm's input's layout, and the views since."""

    formula: NormFormula
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    views: tuple[tuple[str, tuple[Any, ...]], ...]


class _Input(NamedTuple):
    operands: Operands
    approach: Approach | None = None
    norm: Norm | None = None


class RotarySite(Site, Caller):
    def __init__(self, place: Place, kernel: Kernel, recompute: bool) -> None:
        Site.__init__(self, place, kernel, recompute)
        Caller.__init__(self, kernel)
        self.formula: Any = None

    def call(self, callee: Any, /, *arguments: Any, **keywords: Any) -> Any:
        values = (*arguments, *keywords.values())
        places = [i for i, value in enumerate(values) if isinstance(value, (Tensor, Pending))]
        self.reason = "it does not take tensors and then two tables"
        if len(places) > 2:
            call, formula = FunctionCall(callee, values, tuple(keywords)), self.formula
            if formula is None or formula.places != places or formula.check(call) is None:
                self.formula = formula = rotation.recognize(call, places)
                self.routes = LayoutCache(formula.routes.setdefault(self.kernel, {}))
            *rotated, cos, sin = [values[place] for place in places]
            cos, sin = force(cos), force(sin)
            inputs = [_with_norm(value, cos, sin) for value in rotated]
            outputs = self._run(call, formula, inputs)
            if outputs is None and any(one.approach for one in inputs):
                outputs = self._run(
                    call, formula, [_Input(Operands(force(v), cos=cos, sin=sin)) for v in rotated]
                )
            if outputs is not None:
                for value in rotated:
                    if isinstance(value, Pending) and value.is_open:
                        value.consume()
                return outputs if len(outputs) > 1 else outputs[0]
        return callee(*map(force, arguments), **{name: force(v) for name, v in keywords.items()})

    def _run(
        self, call: FunctionCall, formula: rotation.RotationFormula, inputs: Sequence[_Input]
    ) -> Sequence[Tensor] | None:
        operands = sum([one.operands for one in inputs], ())
        variant = (formula, *[one.approach for one in inputs])
        plan, self.reason, _ = self.route((call, inputs), operands, variant)
        if plan is None:
            return None
        for one in inputs:
            if one.norm is not None:
                one.norm.consume()
                one.norm.normalizer.reason = ""
                one.norm.site.note("", False)
        results: Any = plan.run(operands)
        return results if len(inputs) > 1 else (results.y,)

    def specify(
        self, subject: Any, operands: Sequence[TensorMetas], variant: Hashable
    ) -> list[Spec]:
        (call, inputs), formula = subject, variant[0]  # type: ignore[index]
        cos, sin = operands[0]["cos"], operands[0]["sin"]
        try:
            norms = [
                one.approach and _norm_of(one, views)
                for one, views in zip(inputs, operands, strict=True)
            ]
            given = [
                norm.output if norm else views["x"]
                for norm, views in zip(norms, operands, strict=True)
            ]
            specs = formula.solve_call(call, [*given, cos, sin]).specs
        except Refusal as refusal:
            raise Declined(str(refusal)) from None
        if cos.requires_grad or sin.requires_grad:
            raise Declined("its angles need a gradient")
        return [
            join(norm.spec, norm.output, spec, cos) if norm else spec
            for norm, spec in zip(norms, specs, strict=True)
        ]


def _with_norm(value: Any, cos: Tensor, sin: Tensor) -> _Input:
    """If `value` is a view of a norm that waits, the same view of that norm's input."""
    norm = value
    views: list[tuple[str, tuple[Any, ...]]] = []
    while is_open(norm, Viewed):
        views.insert(0, (norm.method, norm.arguments))
        norm = norm.source
    if is_open(norm, Norm) and type(x := force(norm.source)) is Tensor and not x.is_nested:
        normalizer = norm.normalizer
        if not normalizer.guard.always_copy and (parameters := normalizer.parameters(norm.subject)):
            weight, bias = parameters
            try:
                approach = Approach(normalizer.formula, x.shape, x.stride(), tuple(views))
                hash(approach)
                return _Input(
                    Operands(_apply(views, x), weight, bias, cos=cos, sin=sin), approach, norm
                )
            except (RuntimeError, TypeError):
                # The input's strides do not allow a view that the output's do, or a size is a list.
                pass
    return _Input(Operands(force(value), cos=cos, sin=sin))


def _apply(views: Sequence[tuple[str, tuple[Any, ...]]], tensor: Tensor) -> Tensor:
    for method, arguments in views:
        tensor = getattr(tensor, method)(*arguments)
    return tensor


class _ViewedNorm(NamedTuple):
    """A norm with its axes as they lie after the views, and its output as the rotation gets it."""

    spec: Spec
    output: TensorMeta


def _norm_of(one: _Input, views: TensorMetas) -> _ViewedNorm:
    assert one.approach is not None and one.norm is not None
    formula, shape, strides, steps = one.approach
    x = views["x"]._replace(shape=tuple(shape), strides=strides)
    parameters: TensorMetas = {name: views[name] for name in ("weight", "bias") if name in views}
    spec = formula.solve_call(one.norm.subject, {"x": x, **parameters}).spec
    normed = x.dense(spec.layout, spec.out_dtype)
    with unobserved():
        whole = normed._replace(device=torch.device("meta")).empty()
        viewed = _apply(steps, whole)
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
        raise Declined("the norm's rows are not made of heads")
    output = normed._replace(shape=tuple(viewed.shape), strides=viewed.stride())
    return _ViewedNorm(dataclasses.replace(spec, axes=axes), output)


def join(spec: Spec, normed: TensorMeta, rotated: Spec, table: TensorMeta) -> Spec:
    """One spec for a norm's and a rotation's. Raises `Declined` if they cannot be one."""
    stage, width = rotated.rotation, spec.width(normed.shape)
    assert stage is not None
    varying = {axis for axis, size in zip(stage.table_axes, table.shape, strict=False) if size > 1}
    if (
        width % stage.head
        or width > _WIDEST_NORM
        or varying & set(spec.axes)
        or stage.pairing == "unzipped"
    ):
        raise Declined("the norm's rows do not line up with the rotation")
    epilogue = (*spec.epilogue, Round(spec.out_dtype), stage)
    return dataclasses.replace(
        spec, epilogue=epilogue, out_dtype=rotated.out_dtype, layout=rotated.layout
    )
