"""Modules that use transformers' experts interface, and PEFT's wrappers for LoRA on them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from normswap.experts import interface, peft, recognize, shared
from normswap.experts.example import shrink
from normswap.experts.gate import ExpertGate
from normswap.experts.layer import FusedExperts
from normswap.experts.peft import Factors
from normswap.experts.reasons import ExpertsReason
from normswap.fuse.fusions import gated
from normswap.integrations.peft import is_installed
from normswap.layout import TensorMeta
from normswap.patched import forwards
from normswap.patched.feature import Example, Feature
from normswap.patched.method import Interceptor
from normswap.patched.state import Row, State, state_of
from normswap.reasons import Fallback, Outcome, Reason
from normswap.recognize.modules import original_class, own_tensors
from normswap.runtime.modes import same_on_recompute
from normswap.torch_internals import has_foreign_hooks


class _RoutedState(Interceptor):
    def intercept(
        self, module: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> Tensor | None:
        named = interface.ARGUMENTS[len(args) :]
        if len(args) > len(interface.ARGUMENTS) or kwargs.keys() != set(named):
            self.outcome = ExpertsReason.EXPERTS_ARGUMENTS
            return None
        return self.call(module, *args, *[kwargs[name] for name in named])

    def call(self, module: nn.Module, *arguments: object) -> Tensor | None:
        """The result, or `None` if the original is to run."""
        raise NotImplementedError


class ExpertsState(_RoutedState, FusedExperts):
    kind = computes = "experts"

    def call(self, module: nn.Module, *arguments: object) -> Tensor | None:
        # Tensor and expert parallelism put a `forward` on the instance, which may call ours.
        self.outcome = forwards.why_hidden(module)
        return None if self.outcome else self.run(module, *arguments)  # type: ignore[arg-type]

    def rows(self, module: nn.Module) -> Iterator[Row]:
        yield (row := self.row(forwards.why_hidden(module) or interface.why_not(module)))
        if row.outcome:
            return
        reason = self.gate_outcome if row.has_run else foresee_gate(module)
        if isinstance(reason, Fallback):
            computes = "gated activation" if module.has_gate else "activation"
            yield Row(interface.gate_name(module), computes, reason, row.has_run)


def foresee_gate(module: nn.Module) -> ExpertGate | Outcome:
    """`None` if sharding has flattened the weights, so that the gate's width is unknown."""
    weight = own_tensors(module).get(interface.parameter_names(module)[0])
    if weight is None or weight.ndim != 3:
        return None
    width = weight.shape[2 if module.is_transposed else 1]
    return recognize.solve(module, TensorMeta((width,), (), torch.float32, torch.device("cpu")))


class AdapterState(_RoutedState):
    """The outermost wrapper runs the experts with the adapters of all."""

    kind, computes = "experts' adapter", "LoRA on experts"

    def call(self, module: nn.Module, *arguments: object) -> Tensor | None:
        *wrappers, inner = layers = peft.unwrap(module)
        adapters = [peft.active_factors(wrapper) for wrapper in wrappers]
        names = [getattr(wrapper, "parameter_name", "?") for wrapper in wrappers]
        has_hooks = any("forward" in vars(m) or has_foreign_hooks(m) for m in layers[1:])
        hooked = ExpertsReason.WRAPPED_HOOKED if has_hooks else None
        reasons: list[Any] = [found for found in adapters if not isinstance(found, Factors)]
        reasons.append(same_on_recompute(id(module), hooked))
        reasons += [Reason.ADAPTERS(len(names))] * (len(set(names)) < len(names))
        states: list[Any] = [state_of(layer) for layer in layers]
        if not all(isinstance(state, _RoutedState) for state in states):
            reasons.append(ExpertsReason.EXPERTS_NOT_SWAPPED)
        if reason := next(filter(None, reasons), None):
            self.outcome = reason
            return None
        try:
            return states[-1].run(inner, *arguments, dict(zip(names, adapters, strict=True)))
        finally:
            for state in states[:-1]:
                state.outcome = states[-1].outcome

    def rows(self, module: nn.Module) -> Iterator[Row]:
        inner = peft.unwrap(module)[-1]
        yield self.row(forwards.why_hidden(module) or interface.why_not(inner))


class Experts(Feature):
    plurals: ClassVar[Mapping[str, str]] = {
        ExpertsState.computes: "modules of experts",
        AdapterState.computes: "LoRA layers on experts",
    }

    def state_class(self, module: nn.Module) -> type[State] | None:
        *wrappers, inner = peft.unwrap(module)
        if not interface.uses_interface(inner):
            return None
        return AdapterState if wrappers else ExpertsState

    def may_be_wrapped(self, module: nn.Module) -> bool:
        return is_installed() and self.state_class(module) is not None

    def example(self, module: nn.Module) -> Example | None:
        if not interface.uses_interface(module) or interface.why_lacking(module):
            return None
        return Example((original_class(module), foresee_gate(module)), shrink)


FEATURE = Experts()
gated.ROW_SCALERS.append(shared.scale_rows)
