"""A swapped norm at run time."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from normswap import backend, flops, ops, sharded
from normswap.dispatch import autocast_state
from normswap.layers import FusedLayerNorm, FusedRMSNorm, SwishLayerNorm
from normswap.layout import describe, matcher
from normswap.request import Kind
from normswap.spec import Kernel, Operands
from normswap.swap import classes, sharing
from normswap.swap.inplace import InputGuard
from normswap.swap.recognize import Form, recognize
from normswap.swap.routing import SwapRoute, make_route
from normswap.swap.standin import argument_names
from normswap.torch_internals import any_autocast, dispatch_mode_count, may_record, transformed

_LAYERS = {"layer": FusedLayerNorm, "rms": FusedRMSNorm, "swish": SwishLayerNorm}


class Binding:
    """The state of one swapped norm, kept in its `_normswap` attribute.

    Attributes:
        reason: why the latest call did not use Triton; "" if it did, `None` before the first.
        readers: the linear layers that may share a low-precision copy of the output.
        stock_below: inputs with fewer elements go straight to the original, which is one operator.
    """

    def __init__(self, kernel: Kernel, readers: sharing.Readers | None, guard: InputGuard) -> None:
        self.kernel, self.readers, self.guard = kernel, readers, guard
        self.form: Form | None = None
        self.reason: str | None = None
        self.unread_copies = 0
        self.stock_below = 0
        self._latest: tuple[SwapRoute, Any, Callable[..., bool]] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.kernel, self.readers, self.guard)

    def prefers_original(self, x: Any) -> bool:
        """The way out for small inputs. It needs no checks: the original is always right."""
        if self.stock_below and type(x) is Tensor and x.numel() < self.stock_below and x.is_cuda:
            self.reason = backend.TOO_SMALL
            return True
        return False

    def run(
        self, module: nn.Module, x: Any, gate: Any = None, residual: Any = None, shards: Any = None
    ) -> Any:
        """The call's `Results`, or `None` if the original `forward` must take it.

        `shards` are the local `Operands` of a call on DTensors.
        """
        form = self.form
        if form is None or not form.watch.holds(module):
            form = self.form = recognize(module)
            self._latest = None
        weight, bias, stored = form.weight, form.bias, module._parameters
        try:
            weight, bias = weight and stored[weight], bias and stored[bias]  # type: ignore[assignment]
        except KeyError:
            weight, bias = [name and getattr(module, name) for name in (form.weight, form.bias)]
        operands: Any = shards or (x, weight, bias, residual, gate, None, None)
        if transformed():
            self.reason = backend.TRANSFORMED
            return None
        latest = self._latest
        if (
            latest is None
            or not latest[2](operands)
            or latest[1] != (any_autocast() and self._autocast(operands[0]))
        ):
            views = describe(operands)
            if views is None or views[0] is None:
                return self._run_on_shards(module, form, Operands(*operands))
            latest = self._latest = self._find_route(module, form, operands, views)
        plan, self.reason, frees_input = latest[0]
        if plan is None:
            if self.reason is backend.TOO_SMALL:
                self.stock_below = backend.SMALL
            return None

        if dispatch_mode_count():
            flops.count(operands[0], plan.spec.width(operands[0].shape))
        if frees_input and not self.guard.trusted and operands[3] is None:
            results = self.guard.run(plan, operands)
        else:
            results = ops.run(plan, operands)
        if results[2] is not None:
            sharing.offer(self, results[0], results[2])
        return results

    def _autocast(self, x: Tensor) -> tuple[torch.dtype | None, bool]:
        """Autocast's dtype, and whether to write a copy of the output in it."""
        dtype = autocast_state(x.device)
        return dtype, dtype is not None and sharing.wants_copy(self, x)

    def _find_route(self, module: nn.Module, form: Form, operands: Any, views: Any) -> Any:
        autocast = any_autocast() and self._autocast(operands[0])
        key = (views, self.kernel, autocast)
        found = form.routes.get(key)
        if found is None:
            copy_dtype = autocast[0] if autocast and autocast[1] else None
            route = make_route(module, form, views, self.kernel, copy_dtype)
            found = backend.remember(form.routes, key, (route, autocast, matcher(operands)))
        return found

    def _run_on_shards(self, module: nn.Module, form: Form, operands: Operands) -> Any:
        x, self.reason = operands.x, form.reason or backend.NOT_PLAIN
        if form.solution is None or form.reads_sizes or not isinstance(x, Tensor):
            return None
        reason = backend.why_not_triton(self.kernel, x.device)
        local = None if reason else sharded.to_local(operands, form.whole_axes(x.ndim))
        if local is None:
            self.reason = reason or self.reason
            return None
        results = self.run(module, x, shards=local)
        return results and [r if r is None else sharded.from_local(r, x) for r in results[:2]]


def kind_of(form: Form) -> Kind:
    assert form.solution is not None
    spec = form.solution.spec
    return "swish" if spec.gate == "self" else "layer" if spec.centered else "rms"


@functools.cache
def norm_class(base: type[nn.Module], kind: Kind) -> type[nn.Module]:
    """The class of a swapped `base`. Pickles name this function."""
    signature, names = inspect.signature(base.forward), argument_names(base)

    def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any] | None:
        """The input and maybe the gate, unless the call passes anything else."""
        try:
            given = signature.bind(None, *args, **kwargs).arguments
        except TypeError:
            return None
        passed = [
            name
            for name, value in list(given.items())[1:]
            if value is not None or signature.parameters[name].default is not None
        ]
        if passed and passed == names[: len(passed)] and len(passed) <= 2:
            values = [given[name] for name in passed]
            return values if all(isinstance(value, Tensor) for value in values) else None
        return None

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if may_record() and hasattr(self, "_normswap"):
                self._normswap.reason = backend.COMPILED  # type: ignore[union-attr]
        elif binding := self.__dict__.get("_normswap"):
            inputs = args if len(args) == 1 and not kwargs else inputs_of(args, kwargs)
            if inputs is None:
                binding.reason = "this call passes more than an input and a gate"
            elif not (binding.stock_below and binding.prefers_original(inputs[0])):
                if results := binding.run(self, *inputs):
                    return results[0]
        return base.forward(self, *args, **kwargs)

    cls = classes.subclass(base, forward, (norm_class, (base, kind)))
    # Real inheritance would make a hand-written norm an nn.LayerNorm or an nn.RMSNorm, and so
    # move it to another weight-decay group.
    _LAYERS[kind].register(cls)
    return cls
