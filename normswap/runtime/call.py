"""The one path by which layers, functions, swapped norms and fused sites reach a kernel."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch import is_inference_mode_enabled

from normswap.layout import TensorMetas, describe
from normswap.runtime import backend, dtensor
from normswap.runtime.autograd import Part, Plan
from normswap.runtime.cache import LayoutCache, Tensors
from normswap.runtime.modes import autocast_dtype, device_type, obstacle
from normswap.spec import Kernel, Operands, Spec
from normswap.torch_internals import any_autocast


class Declined(Exception):
    """Why a call must stay with PyTorch, and what it computes if that is known."""

    def __init__(self, reason: str, spec: Spec | None = None) -> None:
        super().__init__(reason)
        self.spec = spec


class Route(NamedTuple):
    """How one kind of call runs: by `plan`, or in PyTorch because of `reason`."""

    plan: Plan | dtensor.Sharded | None
    reason: str = ""
    spec: Spec | None = None


class Caller:
    """Something that knows what its calls compute. A subclass says that in `specify`."""

    def __init__(self, kernel: Kernel, routes: LayoutCache[Route] | None = None) -> None:
        self.kernel, self.routes = kernel, routes or LayoutCache()

    def specify(
        self, subject: object, operands: Sequence[TensorMetas], variant: Hashable
    ) -> Sequence[Spec]:
        """A spec for each part of a new kind of call. May raise `Declined`."""
        raise NotImplementedError

    def whole_axes(self, subject: object, operands: Operands) -> Sequence[int] | None:
        """The axes that a shard must hold whole, if this call can run on shards."""
        return None

    def route(self, subject: object, operands: Tensors, variant: Hashable = None) -> Route:
        """`operands` holds each part's `Operands`, and `variant` all else that decides the spec."""
        if reason := obstacle():
            return Route(None, reason)
        x = operands[0]
        autocast = autocast_dtype(device_type(x)) if any_autocast() else None  # type: ignore[arg-type]
        context = (autocast, is_inference_mode_enabled(), variant)
        if (route := self.routes.get(operands, context)) is None:
            if (views := describe(operands)) is None:
                return self._route_shards(subject, operands, variant)
            count = len(Operands._fields)
            named = [
                {
                    name: view
                    for name, view in zip(Operands._fields, views[i:], strict=False)
                    if view
                }
                for i in range(0, len(views), count)
            ]
            route = self.routes.put(operands, views, context, self._plan(subject, named, variant))
        return route

    def _plan(self, subject: object, operands: Sequence[TensorMetas], variant: Hashable) -> Route:
        device = operands[0]["x"].device
        views = [view for part in operands for view in part.values()]
        if reason := backend.why_not_triton(self.kernel, device):
            return Route(None, reason)
        if not all(view.has_data for view in views):
            return Route(None, "a tensor holds no data")
        if any(view.is_inference for view in views) and not is_inference_mode_enabled():
            return Route(None, "a tensor was made in inference mode, and cannot be saved")
        try:
            parts = list(map(Part, self.specify(subject, operands, variant), operands))
        except Declined as declined:
            return Route(None, str(declined), declined.spec)
        plan = backend.build(self.kernel, device, lambda card: Plan(parts, self.kernel, card))
        return Route(None, plan) if isinstance(plan, str) else Route(plan)

    def _route_shards(self, subject: object, operands: Tensors, variant: Hashable) -> Route:
        """Tensor subclasses. DTensors that hold whole rows run on their shards."""
        local = None
        if isinstance(operands, Operands) and dtensor.is_dtensor(operands.x):
            if reason := backend.why_not_triton(self.kernel, operands.x.device):
                return Route(None, reason)
            axes = self.whole_axes(subject, operands)
            local = None if axes is None else dtensor.to_local(operands, axes)
        if local is None:
            return Route(None, backend.NOT_PLAIN)
        plan, reason, _ = self.route(subject, local, variant)
        if not isinstance(plan, Plan):
            return Route(None, reason)
        return Route(dtensor.Sharded(plan, local, operands[0]), reason)


class _Fixed(Caller):
    def specify(
        self, subject: object, operands: Sequence[TensorMetas], variant: Hashable
    ) -> list[Spec]:
        assert isinstance(variant, Spec)
        return [variant]


@functools.lru_cache(maxsize=256)
def _fixed(spec: Spec, kernel: Kernel) -> Caller:
    return _Fixed(kernel)


def route_spec(spec: Spec, kernel: Kernel, operands: Operands) -> Route:
    """For normswap's own calls, whose spec is known."""
    return _fixed(spec, kernel).route(None, operands, spec)
