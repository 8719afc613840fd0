"""Running a `Request`: look up its route, or check it and make one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from normswap import reference
from normswap.layout import describe
from normswap.runtime import autograd as ops
from normswap.runtime import backend, flops
from normswap.runtime import dtensor as sharded
from normswap.runtime.backend import Route
from normswap.runtime.cache import LayoutCache, remember
from normswap.runtime.request import Request, specify, split_quant
from normswap.spec import Kernel, Operands, Quant, Quantized, as_kernel
from normswap.torch_internals import any_autocast, dispatch_mode_count, transformed

_routes: dict[Request, LayoutCache[Route]] = {}


def norm(
    request: Request,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    quant: Quant | None,
) -> tuple[Any, str]:
    """What the public functions and layers return, and why Triton did not compute it."""
    fixed_scale = None
    if quant is not None:
        quantizer, fixed_scale = split_quant(quant, x)
        request = Request(*request[:4], quantizer, *request[5:])
    results, reason = run(request, (x, weight, bias, residual, None, None, fixed_scale))
    y = results[0] if quant is None or quant.fake else Quantized(results[0], results[3])
    return (y if residual is None else (y, results[1])), reason


def run(request: Request, operands: tuple[Any, ...]) -> tuple[Sequence[Any], str]:
    """The `Results` of a call on `Operands`, and why Triton did not compute them."""
    if torch.compiler.is_compiling():
        return _plain(request, Operands(*operands)), backend.COMPILED
    if transformed():
        return _plain(request, Operands(*operands)), backend.TRANSFORMED
    try:
        routes = _routes[request]
    except (KeyError, TypeError):
        routes = LayoutCache()
    x = operands[0]
    autocast = any_autocast() and isinstance(x, Tensor) and autocast_state(device_type(x))
    route = routes.get(operands, autocast)
    if route is None:
        if (views := describe(operands)) is None:
            return _run_unusual(request, Operands(*operands))
        route = routes.put(operands, views, autocast, _route(request, Operands(*operands), views))
        if not isinstance(request.axis, list):
            remember(_routes, request, routes)
    spec, plan, reason = route
    assert spec is not None
    if dispatch_mode_count():
        flops.count(x, spec.width(x.shape))
    if plan is None:
        return reference.norm(spec, Operands(*operands)), reason
    return ops.run(plan, operands), reason


def device_type(x: Tensor) -> str:
    """`x.device.type`, which takes a microsecond to build."""
    return "cuda" if x.is_cuda else x.device.type


def autocast_state(device_type: str) -> torch.dtype | None:
    """The dtype that autocast computes in on this kind of device, if it is on."""
    if device_type != "meta" and torch.is_autocast_enabled(device_type):
        return torch.get_autocast_dtype(device_type)
    return None


def _route(request: Request, operands: Operands, views: Sequence[Any]) -> Route:
    kernel, spec = as_kernel(request.kernel), specify(request, operands)
    is_one_op = (
        reference.is_native(spec, *operands[:3]) and operands.residual is None and not spec.dropout
    )
    return backend.choose(spec, views, kernel, is_one_op)


def _plain(request: Request, operands: Operands) -> Sequence[Any]:
    as_kernel(request.kernel)
    return reference.norm(specify(request, operands), operands)


def _run_unusual(request: Request, operands: Operands) -> tuple[Sequence[Any], str]:
    """Tensor subclasses. DTensors that hold whole rows run on their shards."""
    kernel, spec = as_kernel(request.kernel), specify(request, operands)
    if kernel is not Kernel.PYTORCH and not (spec.quant or spec.dropout or spec.statistics):
        local = sharded.to_local(operands, spec.axes)
        if local is not None:
            results, reason = run(request, local)
            return [r if r is None else sharded.from_local(r, operands.x) for r in results], reason
    if dispatch_mode_count():
        flops.count(operands.x, spec.width(operands.x.shape))
    return reference.norm(spec, operands), backend.NOT_PLAIN
