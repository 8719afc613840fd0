"""The calls of normswap's own layers and functions, which fall back to the reference formulas."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_compiling

from normswap import reference
from normswap.layout import TensorMetas
from normswap.reasons import Reason
from normswap.runtime import backend, flops
from normswap.runtime.cache import remember
from normswap.runtime.call import Caller, Route
from normswap.runtime.modes import blocking_mode
from normswap.runtime.request import Request, check_float, specify, split_quant
from normswap.spec import Kernel, Operands, Quant, Quantized, Results, Spec, as_kernel
from normswap.torch_internals import dispatch_mode_count, unobserved


class _Direct(Caller):
    """Runs the calls of one `Request`."""

    def __init__(self, request: Request) -> None:
        super().__init__(as_kernel(request.kernel))
        self.request = request

    def plan(self, subject: Any, operands: Sequence[TensorMetas]) -> Route:
        with unobserved():
            spec = specify(self.request, operands[0])
        is_one_operator = not spec.prologue and reference.is_one_operator(spec, subject)
        if self.kernel is Kernel.AUTO and is_one_operator:
            if backend.is_small(subject.x, backend.width_of(spec, subject.x.shape)):
                return Route(None, Reason.TOO_SMALL, spec)
        return Route(self.build(spec, operands[0]))

    def whole_axes(self, subject: object, operands: Operands) -> Sequence[int] | None:
        spec = _specify(self.request, operands)
        return None if spec.quant or spec.statistics or self.request.dropout else spec.axes


_callers: dict[Request, _Direct] = {}


def norm(request: Request, operands: Operands, quant: Quant | None, layer: Any = None) -> Any:
    """What the public functions and layers return."""
    if quant is not None:
        check_float("x", operands.x)
        quantizer, fixed_scale = split_quant(quant, operands.x)
        settings: Any = dict(zip(Request._fields, request, strict=True), quant=quantizer)
        request = Request(**settings)
        operands = Operands(
            operands.x, operands.weight, operands.bias, operands.residual, fixed_scale=fixed_scale
        )
    results = run(request, operands, layer)
    y = results.y if quant is None or quant.fake else Quantized(results.y, results.quant_scale)  # type: ignore[arg-type]
    return y if operands.residual is None else (y, results.residual_out)


def run(request: Request, operands: Operands, layer: Any = None) -> Results:
    """Stores the reason for a fallback on `layer`, if one is given, for the report."""
    if is_compiling():
        as_kernel(request.kernel)
        return reference.run(_specify(request, operands), operands)
    try:
        caller = _callers[request]
    except KeyError:
        caller = remember(_callers, request, _Direct(request))
    except TypeError:
        caller = _Direct(request)
    if not isinstance(operands.x, Tensor):
        check_float("x", operands.x)
    plan, reason, spec = caller.route(operands, operands)
    if layer is not None:
        layer.__dict__["_outcome"] = reason
    if plan is not None:
        return plan.run(operands)
    spec = spec or _specify(request, operands)
    if dispatch_mode_count() and not blocking_mode():
        flops.count(spec, operands.x.shape)
    return reference.run(spec, operands)


def _specify(request: Request, operands: Operands) -> Spec:
    given = {name: t for name, t in zip(Operands._fields, operands, strict=True) if t is not None}
    for name, tensor in given.items():
        check_float(name, tensor)
    return specify(request, given)
