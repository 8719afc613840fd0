"""What the fusions must know of PEFT: what a LoRA layer calls, and `modules_to_save`'s copies."""

from __future__ import annotations

import functools
import importlib.util
import sys
from typing import NamedTuple

from torch import nn

from normswap.torch_internals import children_of


@functools.cache
def is_installed() -> bool:
    return "peft" in sys.modules or importlib.util.find_spec("peft") is not None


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
    copies, names = (
        module.modules_to_save,
        [] if module.disable_adapters else module.active_adapters,
    )
    active = [copies[name] for name in names[:1] if name in copies]
    return list(dict.fromkeys([*active, module.original_module, *copies.values()]))
