"""Accelerate's hooks, which move inputs and weights between devices around a `forward`."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn


def wrapped_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the hook keeps the `forward` that it calls."""
    return [(vars(module), "_old_forward")] if "_old_forward" in vars(module) else []


def only_moves_tensors(module: nn.Module) -> bool:
    """Whether the instance's own `forward` is the class's, inside the hook that aligns devices."""
    state, hooks = vars(module), sys.modules.get("accelerate.hooks")
    if hooks is None or type(state.get("_hf_hook")) is not hooks.AlignDevicesHook:
        return False
    wrapper, wrapped = getattr(state["forward"], "func", None), state.get("_old_forward")
    is_accelerates = getattr(wrapper, "__module__", None) == hooks.__name__
    return is_accelerates and getattr(wrapped, "__func__", None) is type(module).forward
