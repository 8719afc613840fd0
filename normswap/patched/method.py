"""The method that a generated class has in place of its base's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling

from normswap.fuse.normalizer import STATE
from normswap.patched.state import Norms, Row, State
from normswap.patched.subclass import Method, Swapped, call_stock, override, subclass
from normswap.reasons import Outcome, Reason
from normswap.recognize.modules import original_class
from normswap.torch_internals import compiler_allows_side_effects

Handler = Callable[[Any, Any, tuple[Any, ...], dict[str, Any]], Any]
"""Takes a call: the module's state, the module, and the positional and keyword arguments."""


def generate_method(base: Any, name: str, kind: type[State], handle: Handler) -> Method:
    """Hands each eager call to `handle` if the module has a state of this kind.

    `torch.compile` traces the base's own method.
    """
    original, compiling, key = getattr(base, name), is_compiling, STATE

    def traced(self: Any, *args: object, **kwargs: object) -> Any:
        # Each name that is read here becomes a guard, which every compiled call checks.
        if hasattr(self, STATE) and compiler_allows_side_effects():
            self._normswap.outcome = Reason.COMPILED
        # Dynamo cannot look into a class that a library has marked, but follows `super`.
        return getattr(super(Swapped, self), name)(*args, **kwargs)

    def method(self: Any, *args: object, **kwargs: object) -> Any:
        if compiling():
            return traced(self, *args, **kwargs)
        if isinstance(state := self.__dict__.get(key), kind):
            return handle(state, self, args, kwargs)
        return original(self, *args, **kwargs)

    # Dynamo caches per code object and gives up after a few entries, so each gets its own.
    traced.__code__ = traced.__code__.replace()
    return override(original, method)


class Interceptor(State):
    """The state of a module whose whole call is either ours or its original's.

    `outcome` is that of the latest call.
    """

    outcome: Outcome = Reason.NOT_RUN

    def attach(self, module: nn.Module, norms: Norms) -> type[nn.Module] | None:
        base = original_class(module)
        return _intercepted_class(base, base.forward)

    def intercept(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tensor | None:
        """The result, or `None` if the original is to run."""
        raise NotImplementedError

    def row(self, obstacle: Outcome = None, backend: str = "triton") -> Row:
        """The module's row in the report. An `obstacle` rules out any fused call."""
        has_run = self.outcome is not Reason.NOT_RUN
        outcome = obstacle or (self.outcome if has_run else None)
        return Row("", self.computes, outcome, has_run, backend)


@functools.cache
def _intercepted_class(base: Any, original: Method) -> type[nn.Module]:
    def handle(state: Interceptor, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if base.forward is not original:
            state.outcome = Reason.REPLACED("forward")
        elif (result := state.intercept(module, args, kwargs)) is not None:
            return result
        return call_stock(module, "forward", original, *args, **kwargs)

    return subclass(base, forward=generate_method(base, "forward", Interceptor, handle))
