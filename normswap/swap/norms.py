"""A swapped norm."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from normswap.compiled.marks import begin, end
from normswap.fuse.normalizer import Normalizer
from normswap.layers import FusedGroupNorm, FusedLayerNorm, FusedRMSNorm, SwishLayerNorm
from normswap.recognize.modules import argument_names, is_plain_call, signature_of
from normswap.runtime.autograd import Plan
from normswap.runtime.backend import TOO_SMALL
from normswap.runtime.dtensor import Sharded
from normswap.runtime.inplace import InputGuard
from normswap.runtime.request import NormKind
from normswap.spec import GateInput, Kernel, Operands, Results, Spec
from normswap.swap import classes, forwards
from normswap.swap.sharing import Readers
from normswap.torch_internals import compiler_allows_side_effects, with_call_prefix

_LAYERS = {
    "layer": FusedLayerNorm,
    "rms": FusedRMSNorm,
    "swish": SwishLayerNorm,
    "group": FusedGroupNorm,
}


class Binding(Normalizer):
    """The state of one swapped norm, kept in its `_normswap` attribute. Pickles name this class.

    Attributes:
        readers: the linear layers that may share a low-precision copy of the output.
        displaced: the other library's kernel that `unpatch` gives the norm back to.
    """

    def __init__(
        self, kernel: Kernel, readers: Readers | None, guard: InputGuard, recompute: bool = False
    ) -> None:
        super().__init__(kernel, guard, recompute)
        self.readers = readers
        self.displaced: forwards.Displaced | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return (
            Binding,
            (self.kernel, self.readers, self.guard, self.recompute),
            {"displaced": self.displaced},
        )

    def reclaim(self, module: nn.Module) -> None:
        self.displaced = forwards.displace(module) or self.displaced

    def admits(self, module: Any) -> bool:
        if "forward" in module.__dict__:
            self.reclaim(module)
        cls = type(module)
        return cls.forward is getattr(cls, "_normswap_forward", None) and is_plain_call(module)

    def run_small(self, module: Any, x: Tensor) -> Any:
        """What the original returns, by a shorter way if the formula has one."""
        if (operator := self.formula.operator) and (found := self.formula.check(module)):
            if not has_torch_function_variadic(x, *found):
                return operator(module, x, *found)
        return module._normswap_base.forward(module, x)

    def wants_copy(self, x: Tensor) -> bool:
        return self.readers is not None and self.readers.want(x)

    def offer(self, plan: Plan | Sharded, operands: Operands, results: Results) -> None:
        if results.copy is not None and self.readers is not None:
            self.readers.hook(results.y.shape[-1])
        super().offer(plan, operands, results)


def kind_of(spec: Spec) -> NormKind:
    assert spec.normalize is not None
    if spec.per_channel:
        return "group"
    return (
        "swish" if GateInput() in spec.epilogue else "layer" if spec.normalize.centered else "rms"
    )


def _reclaim(module: nn.Module) -> None:
    if not is_compiling() and (binding := module.__dict__.get("_normswap")):
        binding.reclaim(module)


@functools.cache
def norm_class(base: Any, kind: NormKind) -> type[nn.Module]:
    """The class of a swapped `base`. Pickles name this function."""
    signature, names = signature_of(base.forward), argument_names(base)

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

    @functools.wraps(base.forward)
    def forward(self: Any, *args: Any, **kwargs: object) -> Any:
        if is_compiling():
            # Each name that is read here becomes a guard, which every compiled call checks.
            if hasattr(self, "_normswap"):
                token = begin("norm", self._normswap.kernel)
                if compiler_allows_side_effects():
                    self._normswap.reason = token
                y = base.forward(self, *args, **kwargs)
                end(token)
                return y
        elif binding := self.__dict__.get("_normswap"):
            if len(args) == 1 and not kwargs and isinstance(args[0], Tensor):
                results = binding.run(self, args[0])
                if results is None and binding.reason is TOO_SMALL:
                    return binding.run_small(self, args[0])
            else:
                binding.reason = "this call passes something other than an input and a gate"
                results = (inputs := inputs_of(args, kwargs)) and binding.run(self, *inputs)
            if results:
                return results.y
        return base.forward(self, *args, **kwargs)

    forward._normswap_original = base.forward  # type: ignore[attr-defined]
    members = {
        "forward": forward,
        "_normswap_layer": _LAYERS[kind],
        **with_call_prefix(base, _reclaim),
    }
    cls = classes.subclass(base, classes.Recipe(norm_class, (base, kind)), **members)
    cls._normswap_forward = cls.forward
    return cls
