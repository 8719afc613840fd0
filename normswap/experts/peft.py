"""PEFT's `target_parameters`: a wrapper around the module for each parameter that is adapted."""

from __future__ import annotations

import copy
import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap.experts.audit import Audit, Tensors
from normswap.experts.reasons import ExpertsReason
from normswap.integrations.peft import sole_adapter
from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.recognize import formulas
from normswap.recognize.modules import is_parametrized, original_class
from normswap.recognize.trust import is_plain
from normswap.torch_internals import children_of


def is_wrapper(module: object) -> bool:
    lora = sys.modules.get("peft.tuners.lora.layer")
    return isinstance(module, getattr(lora, "ParamWrapper", ()))


def unwrap(module: Any) -> list[Any]:
    """The wrappers from this one inwards, and then the module that they adapt."""
    return [module, *(unwrap(children_of(module)["base_layer"]) if is_wrapper(module) else ())]


class Factors(NamedTuple):
    """Each expert's stored weight gains `b @ a * scale`, or with `is_transposed` its transpose."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool
    wrapper: nn.Module
    name: str


def active_factors(wrapper: Any) -> Factors | Fallback:
    """The one adapter that the wrapper would merge into the weights, or why there is none."""
    try:
        return _factors(wrapper)
    except (AttributeError, KeyError) as error:
        return ExpertsReason.LACKS(getattr(error, "name", None) or error.args[0])


def _factors(wrapper: Any) -> Factors | Fallback:
    if wrapper.disable_adapters:
        return Reason.ADAPTERS_DISABLED
    if isinstance(found := sole_adapter(wrapper), Fallback):
        return found
    (name, a, b, scale), count = found, wrapper.num_experts
    if not all(type(t) in (Tensor, nn.Parameter) and t.ndim == 2 for t in (a.weight, b.weight)):
        return Reason.ADAPTER_NOT_PLAIN
    # In `lora_A` the expert's index runs slowest, and in `lora_B` fastest.
    first, second = a.weight.unflatten(0, (count, -1)), b.weight.unflatten(1, (-1, count))
    # PEFT treats a single expert as a linear layer, however it is stored.
    is_linear = count == 1 or getattr(wrapper, "_did_swap_in_out_features", False)
    return Factors(first, second.permute(2, 0, 1), scale, not is_linear, wrapper, name)


def why_unverified(adapter: Factors) -> Outcome:
    """Why PEFT's code for this adapter is not known to compute what `Factors` describes."""
    root = adapter.wrapper, adapter.name
    return formulas.find(_audits, root, lambda: _WrapperAudit(*root)).outcome


class _WrapperAudit(Audit):
    """Runs PEFT's code on a new wrapper, which has only the settings that the guard covers."""

    library, dtype = "peft", torch.float64

    def examine(self, wrapper: Any, adapter: str) -> None:  # type: ignore[override]
        guard, cls = self.guard, original_class(wrapper)
        guard.require(f"type(m[0]) is {guard.name(type(wrapper))}")
        # A module's wrappers differ here, so the guards of the others fail early.
        guard.require(f"m[0].parameter_name == {wrapper.parameter_name!r}")
        self.follow(cls, "forward", cls)
        small = object.__new__(cls)
        nn.Module.__init__(small)
        names = self.names - {"scaling"} | {"parameter_name", "num_experts"}
        absent = frozenset(names - vars(wrapper).keys())
        guard.require(f"m[0].__dict__.keys().isdisjoint({guard.name(absent)})")
        for name in sorted(names - absent):
            source, value = f"m[0].__dict__[{name!r}]", vars(wrapper)[name]
            if type(value) is dict:
                # A setting by adapter. The inactive ones do not matter.
                source, value = f"{source}.get(m[1])", value.get(adapter)
                vars(small)[name] = {adapter: value}
            else:
                vars(small)[name] = copy.copy(value)
            guard.require(f"type({source}) is {guard.name(type(value))}")
            if is_plain(value):
                guard.require(f"{source} == {guard.name(value)}")
            elif callable(value):
                raise Unsupported(ExpertsReason.NOT_OWN(name, self.library))
        self._compare_on(small, adapter)

    def _compare_on(self, small: Any, adapter: str) -> None:
        count, small.scaling = small.num_experts, {adapter: 0.75}
        small.base_layer = base = _Matmul(small.parameter_name)
        a, b = [nn.Linear(1, 1, bias=False, device="meta") for _ in range(2)]
        small.lora_A, small.lora_B = nn.ModuleDict({adapter: a}), nn.ModuleDict({adapter: b})

        def original(tensors: Tensors) -> Tensor:
            a.weight, b.weight = tensors["a"], tensors["b"]
            setattr(base, base.name, tensors["weight"])
            return small.forward(tensors["x"])

        def formula(tensors: Tensors) -> Tensor:
            factors: Any = _factors(small)
            delta = factors.b @ factors.a * factors.scale
            delta = delta.mT if factors.is_transposed else delta
            return tensors["x"] @ (tensors["weight"] + delta)

        shapes = {"a": (count * 2, 3), "b": (3, 2 * count), "weight": (count, 3, 3), "x": (2, 3)}
        self.compare(original, formula, shapes)


_audits: list[_WrapperAudit] = []


class _Matmul(nn.Module):
    """Stands in for the experts. Its weight is the parameter called `name`."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> Tensor:
        # Reading the attribute would go through the cache of a caller's `parametrize.cached()`.
        if is_parametrized(self):
            return x @ self.get_submodule(f"parametrizations.{self.name}")()
        return x @ getattr(self, self.name)
