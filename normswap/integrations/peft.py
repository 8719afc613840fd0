"""PEFT's LoRA layers, and the wrappers that `modules_to_save` puts around a trained copy."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap.reasons import Outcome, Reason
from normswap.torch_internals import children_of, has_foreign_hooks

CAST = "_cast_input_dtype"
"""The layer's method that widens the input."""


def is_lora_layer(module: nn.Module) -> bool:
    lora = sys.modules.get("peft.tuners.lora.layer")
    if lora is None or not isinstance(module, lora.LoraLayer):
        return False
    return any(isinstance(adapter, nn.Linear) for adapter in module.lora_A.values())


class Parts(NamedTuple):
    linears: list[nn.Module]
    dropouts: list[nn.Module]


def parts_of(module: nn.Module) -> Parts | None:
    """All that a LoRA layer calls, if it does nothing else but add their results."""
    state, children = vars(module), children_of(module)
    if "lora_A" not in children or state.get("lora_variant") or state.get("merged_adapters"):
        return None
    if not getattr(type(module).forward, "__module__", "").startswith("peft.tuners.lora."):
        return None
    a, b, dropouts = [
        children_of(children[n]).values() for n in ("lora_A", "lora_B", "lora_dropout")
    ]
    return Parts([children["base_layer"], *a, *b], [*dropouts])


def saved_copies(module: nn.Module) -> list[nn.Module]:
    """The modules in a wrapper of `modules_to_save`. The one that runs comes first."""
    utilities = sys.modules.get("peft.utils.other")
    if utilities is None or not isinstance(module, utilities.ModulesToSaveWrapper):
        return []
    copies, names = (
        module.modules_to_save,
        [] if module.disable_adapters else module.active_adapters,
    )
    active = [copies[name] for name in names[:1] if name in copies]
    return list(dict.fromkeys([*active, module.original_module, *copies.values()]))


def why_cast_matters(
    layer: Any, x: Tensor, dtype: torch.dtype, autocast: torch.dtype | None
) -> Outcome:
    """`None` if nothing but one linear layer would read `x.to(dtype)`, and would cast it back."""
    active, children = layer.active_adapters, children_of(layer)
    if len(active) != 1 or layer.lora_variant:
        return Reason.ADAPTERS
    if dtype is not torch.float32 or x.dtype is dtype:
        return Reason.NOT_WIDENED
    if autocast is not x.dtype:
        return Reason.NO_AUTOCAST
    dropout, adapter = [
        children_of(children[name]).get(active[0]) for name in ("lora_dropout", "lora_A")
    ]
    is_off = type(dropout) is nn.Dropout and not (dropout.training and dropout.p)
    if not is_off and type(dropout) is not nn.Identity:
        return Reason.LORA_DROPOUT
    if type(adapter) is not nn.Linear:
        return Reason.ADAPTER_NOT_LINEAR
    is_watched = any("forward" in vars(m) or has_foreign_hooks(m) for m in (dropout, adapter))
    return Reason.ADAPTER_HOOKED if is_watched else None
