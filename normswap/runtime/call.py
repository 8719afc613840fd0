"""The one path by which layers, functions, swapped norms and fused sites reach a kernel."""

from __future__ import annotations

import functools
from collections.abc import Collection, Hashable, Sequence
from typing import Any, NamedTuple

from torch import is_grad_enabled, is_inference_mode_enabled

from normswap.layout import TensorMetas, describe
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.runtime import backend, dtensor
from normswap.runtime.autograd import Plan
from normswap.runtime.cache import LayoutCache, Tensors
from normswap.runtime.modes import autocast_dtype, blocking_mode, device_type
from normswap.spec import Kernel, Operands, Spec
from normswap.torch_internals import any_autocast


class Route(NamedTuple):
    """How one kind of call runs: by `plan`, or in PyTorch because of `reason`.

    `plan` is what `Caller.plan` put there: a `Plan`, or one for each tensor of a rotation. On
    DTensors it is a `Sharded`.
    """

    plan: Any
    reason: Outcome = None
    spec: Spec | None = None


class Caller:
    """Dispatches calls to cached routes. A subclass says in `plan` what they compute."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.routes: LayoutCache[Route] = LayoutCache()

    def plan(self, subject: Any, operands: Sequence[TensorMetas], /) -> Route:
        """The route for a new kind of call. May raise `Unsupported`."""
        raise NotImplementedError

    def build(self, spec: Spec, operands: TensorMetas, exposed: Collection[str] = ()) -> Plan:
        """Compiles a plan, whose backward reads snapshots of the `exposed` operands."""
        make = functools.partial(Plan, spec, operands, exposed, self.kernel)
        return backend.build(self.kernel, operands["x"].device, make)

    def whole_axes(self, subject: Any, operands: Operands) -> Sequence[int] | None:
        """The axes that a shard must hold whole, if this call can run on shards."""
        return None

    def route(self, subject: object, operands: Tensors, variant: Hashable = None) -> Route:
        """`operands` holds one `Operands` or several, and `variant` all else that a plan needs."""
        reason = blocking_mode()
        return Route(None, reason) if reason else self.find_route(subject, operands, variant)

    def find_route(self, subject: object, operands: Tensors, variant: Hashable) -> Route:
        """`route`, for a caller that has checked `blocking_mode`."""
        x = operands[0]
        autocast = autocast_dtype(device_type(x)) if any_autocast() and x is not None else None
        context = (autocast, is_grad_enabled(), is_inference_mode_enabled(), variant)
        if (route := self.routes.get(operands, context)) is None:
            if (metas := describe(operands)) is None:
                return self._route_shards(subject, operands, variant)
            names = Operands._fields
            named = [
                {name: meta for name, meta in zip(names, metas[i:], strict=False) if meta}
                for i in range(0, len(metas), len(names))
            ]
            route = self.routes.put(operands, metas, context, self._new_route(subject, named))
        return route

    def _new_route(self, subject: object, operands: Sequence[TensorMetas]) -> Route:
        metas = [meta for part in operands for meta in part.values()]
        if reason := backend.why_not_triton(self.kernel, operands[0]["x"].device):
            return Route(None, reason)
        if not all(meta.has_data for meta in metas):
            return Route(None, Reason.NO_DATA)
        if any(meta.is_inference for meta in metas) and not is_inference_mode_enabled():
            return Route(None, Reason.INFERENCE_TENSOR)
        try:
            with backend.PLANNING:
                return self.plan(subject, operands)
        except Unsupported as error:
            return Route(None, error.fallback)

    def _route_shards(self, subject: object, operands: Tensors, variant: Hashable) -> Route:
        """Tensor subclasses. DTensors that hold whole rows run on their shards."""
        local = None
        if isinstance(operands, Operands) and dtensor.is_dtensor(operands.x):
            if reason := backend.why_not_triton(self.kernel, operands.x.device):
                return Route(None, reason)
            axes = self.whole_axes(subject, operands)
            local = None if axes is None else dtensor.to_local(operands, axes)
        if local is None:
            return Route(None, Reason.NOT_PLAIN)
        plan, reason, _ = self.route(subject, local, variant)
        return Route(plan and dtensor.Sharded(plan, local, operands[0]), reason)
