"""transformers' mixtures of experts, whose `forward` hands the work to one of several back ends."""

from __future__ import annotations

from torch import nn


def backend_of(module: nn.Module) -> str:
    """The back end that runs in place of the code in `forward`, if there is one."""
    forward = getattr(module, "_normswap_base", type(module)).forward
    if "experts_interface" not in getattr(getattr(forward, "__code__", None), "co_freevars", ()):
        return ""
    name = getattr(vars(module).get("config"), "_experts_implementation", None)
    return "" if name in (None, "eager") else str(name)
