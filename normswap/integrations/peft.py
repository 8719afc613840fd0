"""PEFT's layers: a LoRA layer's active adapter and submodules, and `modules_to_save`'s copies."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import Any, NamedTuple

from torch import nn

from normswap.reasons import Fallback, Reason
from normswap.torch_internals import children_of


@functools.cache
def is_installed() -> bool:
    return "peft" in sys.modules or importlib.util.find_spec("peft") is not None


def sole_adapter(layer: Any) -> tuple[str, nn.Linear, nn.Linear, float] | Fallback:
    """The name, A, B and scale of the one active, unmerged adapter, or why there is none."""
    children = children_of(layer)
    downs = children_of(children["lora_A"])
    names = [name for name in layer.active_adapters if name in downs]
    if layer.merged:
        return Reason.ADAPTERS_MERGED
    if len(names) != 1:
        return Reason.ADAPTERS(len(names))
    (name,) = names
    a, b, scale = downs[name], children_of(children["lora_B"])[name], layer.scaling[name]
    if type(a) is not nn.Linear or type(b) is not nn.Linear or not isinstance(scale, int | float):
        return Reason.ADAPTER_NOT_LINEAR
    return name, a, b, scale


class Parts(NamedTuple):
    linears: list[nn.Module]
    dropouts: list[nn.Module]


def parts_of(module: nn.Module) -> Parts | None:
    """All that a LoRA layer calls, if it does nothing else but add their results."""
    state, children = vars(module), children_of(module)
    if "lora_A" not in children or state.get("lora_variant") or state.get("merged_adapters"):
        return None
    forward = getattr(type(module).forward, "_normswap_original", type(module).forward)
    if not getattr(forward, "__globals__", {}).get("__name__", "").startswith("peft.tuners.lora."):
        return None
    a, b, dropouts = [children_of(children[n]) for n in ("lora_A", "lora_B", "lora_dropout")]
    names = [name for name in module.active_adapters if name in a]  # type: ignore[union-attr]
    linears = [table[name] for name in names for table in (a, b)]
    return Parts([children["base_layer"], *linears], [dropouts[name] for name in names])


def saved_copies(module: nn.Module) -> list[nn.Module]:
    """The modules in a wrapper of `modules_to_save`. The one that runs comes first."""
    utilities = sys.modules.get("peft.utils.other")
    if utilities is None or not isinstance(module, utilities.ModulesToSaveWrapper):
        return []
    copies = module.modules_to_save
    names = [] if module.disable_adapters else module.active_adapters
    active = [copies[name] for name in names[:1] if name in copies]
    return list(dict.fromkeys([*active, module.original_module, *copies.values()]))


def tuned_by(module: nn.Module) -> nn.Module | None:
    """If it is a tuner, the model whose `forward` it calls, past the hooks."""
    tuners = sys.modules.get("peft.tuners.tuners_utils")
    return module.model if tuners and isinstance(module, tuners.BaseTuner) else None
