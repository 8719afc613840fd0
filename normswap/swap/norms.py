"""A swapped norm at run time."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from normswap.layers import FusedLayerNorm, FusedRMSNorm, SwishLayerNorm
from normswap.layout import describe
from normswap.recognize.probe import Form, recognize
from normswap.recognize.standin import argument_names
from normswap.runtime import autograd as ops
from normswap.runtime import backend, flops
from normswap.runtime import dtensor as sharded
from normswap.runtime.backend import COMPILED
from normswap.runtime.cache import LayoutCache
from normswap.runtime.call import autocast_state, device_type
from normswap.runtime.request import Kind
from normswap.spec import Kernel, Operands
from normswap.swap import classes, sharing
from normswap.swap.inplace import InputGuard
from normswap.swap.native import SHORTCUTS
from normswap.swap.routing import SwapRoute, make_route
from normswap.torch_internals import (
    any_autocast,
    compiler_allows_side_effects,
    dispatch_mode_count,
    transformed,
)

_LAYERS = {"layer": FusedLayerNorm, "rms": FusedRMSNorm, "swish": SwishLayerNorm}


class Binding:
    """The state of one swapped norm, kept in its `_normswap` attribute.

    Attributes:
        reason: why the latest call did not use Triton; "" if it did, `None` before the first.
        readers: the linear layers that may share a low-precision copy of the output.
        original_below: inputs with fewer elements go straight to the original, one operator.
    """

    def __init__(self, kernel: Kernel, readers: sharing.Readers | None, guard: InputGuard) -> None:
        self.kernel, self.readers, self.guard = kernel, readers, guard
        self.reason: str | None = None
        self.unread_copies = self.original_below = 0
        self.adopt(None)

    def __reduce__(self) -> tuple[Any, ...]:
        return Binding, (self.kernel, self.readers, self.guard)

    def adopt(self, form: Form | None) -> None:
        self.form = form
        entries = form.routes.setdefault(self.kernel, {}) if form else None
        self._routes: LayoutCache[SwapRoute] = LayoutCache(entries)

    def prefers_original(self, x: Any) -> bool:
        """The way out for small inputs. It needs no checks: the original is always right."""
        if type(x) is Tensor and x.numel() < self.original_below and x.is_cuda:
            self.reason = backend.TOO_SMALL
            return True
        return False

    def run(
        self, module: nn.Module, x: Any, gate: Any = None, residual: Any = None, shards: Any = None
    ) -> Any:
        """The call's `Results`, or `None` if the original `forward` must take it.

        `shards` are the local `Operands` of a call on DTensors.
        """
        if transformed():
            self.reason = backend.TRANSFORMED
            return None
        form = self.form
        if form is None or not form.watch.holds(module):
            self.adopt(form := recognize(module))
        weight, bias, stored = form.weight, form.bias, module._parameters
        try:
            weight, bias = weight and stored[weight], bias and stored[bias]  # type: ignore[assignment]
        except KeyError:
            weight, bias = [name and getattr(module, name) for name in (form.weight, form.bias)]
        operands: Any = shards or (x, weight, bias, residual, gate, None, None)

        autocast: Any = None
        if any_autocast() and (dtype := autocast_state(device_type(x))):
            autocast = (dtype, dtype if sharing.wants_copy(self, x) else None)
        route = self._routes.get(operands, autocast)
        if route is None:
            if (views := describe(operands)) is None:
                return self._run_on_shards(module, form, Operands(*operands))
            route = make_route(module, form, views, self.kernel, autocast and autocast[1])
            self._routes.put(operands, views, autocast, route)
        plan, self.reason, frees_input, original_below = route
        if plan is None:
            self.original_below = original_below or self.original_below
            return None

        if dispatch_mode_count():
            flops.count(x, plan.spec.width(x.shape))
        if frees_input and not self.guard.trusted and operands[3] is None:
            results = self.guard.run(plan, operands)
        else:
            results = ops.run(plan, operands)
        if results[2] is not None:
            sharing.offer(self, results[0], results[2])
        return results

    def _run_on_shards(self, module: nn.Module, form: Form, operands: Operands) -> Any:
        x, self.reason = operands.x, form.reason or backend.NOT_PLAIN
        if form.solution is None or form.reads_sizes:
            return None
        reason = backend.why_not_triton(self.kernel, x.device)
        local = None if reason else sharded.to_local(operands, form.whole_axes(x.ndim))
        if local is None:
            self.reason = reason or self.reason
            return None
        results = self.run(module, local.x, shards=local)
        return results and [r if r is None else sharded.from_local(r, x) for r in results[:2]]


def kind_of(form: Form) -> Kind:
    assert form.solution is not None
    spec = form.solution.spec
    return "swish" if spec.gate == "self" else "layer" if spec.centered else "rms"


@functools.cache
def norm_class(base: type[nn.Module], kind: Kind) -> type[nn.Module]:
    """The class of a swapped `base`. Pickles name this function."""
    signature, names = inspect.signature(base.forward), argument_names(base)

    def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The input and maybe the gate; neither if the call passes anything else."""
        try:
            given = signature.bind(None, *args, **kwargs).arguments
        except TypeError:
            return [None, None]
        passed = [
            name
            for name, value in list(given.items())[1:]
            if value is not None or signature.parameters[name].default is not None
        ]
        if passed and passed == names[: len(passed)] and len(passed) <= 2:
            values = [given[name] for name in passed]
            if all(isinstance(value, Tensor) for value in values):
                return [*values, None][:2]
        return [None, None]

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            # Each name that is read here becomes a guard, which every compiled call checks.
            if compiler_allows_side_effects() and hasattr(self, "_normswap"):
                self._normswap.reason = COMPILED  # type: ignore[union-attr]
        elif binding := self.__dict__.get("_normswap"):
            is_usual = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
            x, gate = (args[0], None) if is_usual else inputs_of(args, kwargs)
            if x is None:
                binding.reason = "this call passes something other than an input and a gate"
            elif binding.original_below and binding.prefers_original(x):
                if shortcut := SHORTCUTS.get(base.forward):
                    return shortcut(self, x)
            elif results := binding.run(self, x, gate):
                return results[0]
        return base.forward(self, *args, **kwargs)

    cls = classes.subclass(base, forward, (norm_class, (base, kind)))
    # Real inheritance would make a hand-written norm an nn.LayerNorm or an nn.RMSNorm, and so
    # move it to another weight-decay group.
    _LAYERS[kind].register(cls)
    return cls
