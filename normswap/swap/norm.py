"""A swapped norm."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from normswap.fuse.normalizer import STATE, Normalizer
from normswap.layers import FusedGroupNorm, FusedLayerNorm, FusedRMSNorm, SwishLayerNorm
from normswap.patched import forwards
from normswap.patched.method import generate_method
from normswap.patched.state import Norms, Row, State
from normswap.patched.subclass import Swapped, call_stock, subclass
from normswap.reasons import Outcome, Reason
from normswap.recognize.modules import (
    argument_names,
    is_parametrized,
    is_plain_call,
    original_class,
    signature_of,
)
from normswap.runtime import backend
from normswap.runtime.request import NormKind
from normswap.spec import GateInput, Kernel, Spec
from normswap.torch_internals import CALL, has_hooks

_LAYERS = {
    "layer": FusedLayerNorm,
    "rms": FusedRMSNorm,
    "swish": SwishLayerNorm,
    "group": FusedGroupNorm,
}
_TOO_SMALL = Reason.TOO_SMALL


class NormState(Normalizer, State):
    """The state of one swapped norm.

    Attributes:
        layer: which of our layers computes the same.
        displaced: the other library's kernel that `unpatch` gives the norm back to.
    """

    kind = "norm"
    layer: NormKind
    displaced: forwards.Displaced | None = None

    def __init__(self, kernel: Kernel, recompute: bool) -> None:
        Normalizer.__init__(self, kernel, recompute)

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"layer": self.layer, "displaced": self.displaced}

    def attach(self, module: nn.Module, norms: Norms) -> type[nn.Module]:
        return norm_class(original_class(module), self.layer)

    def rows(self, module: nn.Module) -> Iterator[Row]:
        if self.recompute:
            has_run = self.outcome is not Reason.NOT_RUN
            outcome = (self.outcome or self.recomputed) if has_run else Reason.NOT_RUN
            if outcome is Reason.NOT_RUN:
                outcome = Reason.NO_BACKWARD if has_run else None
            yield Row("", "recompute", outcome, has_run and not outcome)

    def reclaim(self, module: nn.Module) -> None:
        self.displaced = forwards.displace(module) or self.displaced

    def why_called(self, module: Any) -> Outcome:
        if "forward" in module.__dict__:
            self.reclaim(module)
            if not is_plain_call(module):
                return Reason.HOOKED
        cls = type(module)
        if cls.forward is not getattr(cls, "_normswap_forward", None) or has_hooks(module):
            return Reason.HOOKED
        return Reason.PARAMETRIZED if is_parametrized(module) else None


def kind_of(spec: Spec) -> NormKind:
    assert spec.normalize is not None
    if spec.per_channel:
        return "group"
    return (
        "swish" if GateInput() in spec.epilogue else "layer" if spec.normalize.centered else "rms"
    )


@functools.cache
def norm_class(base: Any, layer: NormKind) -> type[nn.Module]:
    """The class of a swapped `base`."""
    original = base.forward
    signature, names = signature_of(original), argument_names(base)

    def inputs_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Tensor]:
        """The input and maybe the gate; neither if the call passes anything else."""
        try:
            given = signature.bind(None, *args, **kwargs).arguments
        except TypeError:
            return []
        passed = [
            name
            for name, value in list(given.items())[1:]
            if value is not None or signature.parameters[name].default is not None
        ]
        values = [given[name] for name in passed]
        is_usual = passed == names[: min(len(passed), 2)]
        return values if is_usual and all(isinstance(value, Tensor) for value in values) else []

    def handle(state: NormState, module: nn.Module, args: Any, kwargs: Any) -> Any:
        is_usual = len(args) == 1 and not kwargs and isinstance(args[0], Tensor)
        if is_parametrized(module):
            state.outcome = Reason.PARAMETRIZED
        elif not (inputs := args if is_usual else inputs_of(args, kwargs)):
            state.outcome = Reason.OTHER_ARGUMENTS
        elif (y := state.run(module, *inputs)) is not None:
            return y
        return call_stock(module, "forward", original, *args, **kwargs)

    def call(self: Any, *args: Any, **kwargs: object) -> Any:
        """The fast path. It skips `Module._call_impl`, which offsets our guards' overhead."""
        if is_compiling() or type(state := self.__dict__.get(STATE)) is not NormState:
            pass
        elif "forward" in self.__dict__:
            state.reclaim(self)
        elif len(args) == 1 and not kwargs and type(x := args[0]) is Tensor and not has_hooks(self):
            cls = self.__class__
            if cls.forward is not cls._normswap_forward or is_parametrized(self):
                pass
            elif not (state.small_width and backend.is_small(x, state.small_width)):
                y = state.run(self, x)
                return call_stock(self, "forward", original, x) if y is None else y
            elif (operator := state.formula.operator) and (found := state.formula.check(self)):
                if not has_torch_function_variadic(x, *found):
                    state.outcome = _TOO_SMALL
                    return operator(self, x, *found)
        return getattr(super(Swapped, self), CALL)(*args, **kwargs)

    # Dynamo caches per code object and gives up after a few entries, so each gets its own.
    call.__code__ = call.__code__.replace()
    members = {"forward": generate_method(base, "forward", NormState, handle), CALL: call}
    return subclass(base, _normswap_layer=_LAYERS[layer], **members)
