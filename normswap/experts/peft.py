"""PEFT's `target_parameters`: a wrapper around the module for each parameter that is adapted."""

from __future__ import annotations

from typing import Any, NamedTuple

from torch import Tensor, nn

from normswap.reasons import Fallback, Reason
from normswap.torch_internals import children_of

_FORWARD = ("peft.tuners.lora.layer", "ParamWrapper.forward")


def is_wrapper(module: object) -> bool:
    """Whether it runs the `forward` that `Factors` describes."""
    forward = getattr(getattr(type(module), "_normswap_base", type(module)), "forward", None)
    home = getattr(forward, "__globals__", {}).get("__name__")
    return (home, getattr(forward, "__qualname__", "")) == _FORWARD


def unwrap(module: Any) -> list[Any]:
    """The wrappers from this one inwards, and then the module that they adapt."""
    return [module, *(unwrap(children_of(module)["base_layer"]) if is_wrapper(module) else ())]


class Factors(NamedTuple):
    """Each expert's stored weight gains `b @ a * scale`, or with `is_transposed` its transpose."""

    a: Tensor
    b: Tensor
    scale: float
    is_transposed: bool


def active_factors(wrapper: Any) -> Factors | Fallback:
    """The one adapter that the wrapper would merge into the weights, or why there is none."""
    children, count = children_of(wrapper), wrapper.num_experts
    downs = children_of(children["lora_A"])
    names = [name for name in wrapper.active_adapters if name in downs]
    if wrapper.disable_adapters:
        return Reason.ADAPTERS_DISABLED
    if wrapper.merged:
        return Reason.ADAPTERS_MERGED
    if len(names) != 1:
        return Reason.ADAPTERS(len(names))
    a, b = downs[names[0]], children_of(children["lora_B"])[names[0]]
    scale = wrapper.scaling[names[0]]
    if not (type(a) is type(b) is nn.Linear and isinstance(scale, int | float)):
        return Reason.ADAPTER_NOT_LINEAR
    if not all(type(t) in (Tensor, nn.Parameter) and t.ndim == 2 for t in (a.weight, b.weight)):
        return Reason.ADAPTER_NOT_PLAIN
    # In `lora_A` the expert's index runs slowest, and in `lora_B` fastest.
    first, second = a.weight.unflatten(0, (count, -1)), b.weight.unflatten(1, (-1, count))
    # PEFT treats a single expert as a linear layer, however it is stored.
    is_linear = count == 1 or getattr(wrapper, "_did_swap_in_out_features", False)
    return Factors(first, second.permute(2, 0, 1), scale, not is_linear)
