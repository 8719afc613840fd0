"""transformers' mixtures of experts, whose `forward` hands the work to one of several back ends."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap.experts.reasons import ExpertsReason
from normswap.reasons import Outcome, Reason

_HOME = "transformers.integrations.moe"
_GROUPED, _AUTO = "grouped_mm_experts_forward", "auto_experts_forward"
_INTERFACE = "experts_interface"
ARGUMENTS = ("hidden_states", "top_k_index", "top_k_weights")

Matmul = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Takes sorted rows, the experts' weights, and where each expert's rows end."""


def _forward_of(module: object) -> Any:
    return getattr(getattr(type(module), "_normswap_base", type(module)), "forward", None)


def _home_of(function: object) -> str:
    return getattr(function, "__globals__", {}).get("__name__", "")


def uses_interface(module: object) -> bool:
    forward = _forward_of(module)
    return _home_of(forward) == _HOME and _INTERFACE in forward.__code__.co_freevars


def _backend(module: Any) -> tuple[str, str]:
    """The name in the config, and that of its function if that is transformers' own."""
    forward, name = _forward_of(module), module.config._experts_implementation
    interface = forward.__closure__[forward.__code__.co_freevars.index(_INTERFACE)].cell_contents
    function = interface.get(name)
    return name or "eager", function.__code__.co_name if _home_of(function) == _HOME else ""


def why_not(module: Any) -> Outcome:
    """Why no call of it runs the grouped back end on all of its experts."""
    if not uses_interface(module):
        return Reason.REPLACED("forward")
    name, function = _backend(module)
    if function not in (_GROUPED, _AUTO) or not hasattr(sys.modules[_HOME], "_grouped_mm"):
        return ExpertsReason.EXPERTS_BACKEND(name)
    return ExpertsReason.EXPERT_PARALLEL if getattr(module, "_is_expert_parallel", False) else None


def why_not_grouped(module: Any, x: Tensor, choices: Tensor, has_adapters: bool) -> Outcome:
    """`auto` picks for each call. Merging adapters costs more than either of its back ends."""
    if _backend(module)[1] == _GROUPED:
        return None
    if has_adapters and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    picked = sys.modules[_HOME].get_best_experts_implementation(module, x, choices)
    return None if picked == "grouped_mm" else ExpertsReason.EXPERTS_PICKED(picked)


def grouped_matmul() -> Matmul:
    """PyTorch's grouped matmul, or transformers' loop on a card that lacks it."""
    return sys.modules[_HOME]._grouped_mm


class Projection(NamedTuple):
    """`weight` is viewed as `(experts, inputs, outputs)`; `is_transposed` if it is stored so."""

    name: str
    weight: Tensor
    bias: Tensor | None
    experts: int
    is_transposed: bool


def parameter_names(module: Any) -> tuple[str, str]:
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def projections(module: Any) -> list[Projection]:
    found = []
    for name in parameter_names(module):
        weight, is_transposed = getattr(module, name), module.is_transposed
        weight = weight if is_transposed or weight.ndim < 2 else weight.mT
        bias = getattr(module, f"{name}_bias") if module.has_bias else None
        found.append(Projection(name, weight, bias, module.num_experts, is_transposed))
    return found


def gate_name(module: Any) -> str:
    return "_apply_gate" if module.has_gate else "act_fn"


def apply_gate(module: Any, rows: Tensor) -> Tensor:
    return getattr(module, gate_name(module))(rows)


def post_norm_of(module: Any) -> Callable[[Tensor, Tensor], Tensor] | None:
    """It takes the experts' results and each row's expert."""
    has_one = getattr(module, "has_post_expert_norm", False)
    return module._apply_post_expert_norm if has_one else None


def set_backend(module: Any, name: str) -> None:
    """For a copy that has a config of its own."""
    module.config._experts_implementation = name


def resize(module: Any, count: int, width: int, inner: int) -> None:
    """Gives a copy `count` empty experts, from `width` to `inner` features and back."""
    module.num_experts, sizes = count, [(width, inner * (1 + module.has_gate)), (inner, width)]
    for name, (inputs, outputs) in zip(parameter_names(module), sizes, strict=True):
        shape = (inputs, outputs) if module.is_transposed else (outputs, inputs)
        setattr(module, name, nn.Parameter(torch.empty(count, *shape)))
        if module.has_bias:
            setattr(module, f"{name}_bias", nn.Parameter(torch.empty(count, outputs)))
