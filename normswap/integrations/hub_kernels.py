"""Hugging Face's `kernels`, which `from_pretrained` turns on by default.

It binds a Hub layer's `forward` to an instance, again on each change between `train` and `eval`.
Such a layer computes what the class's own `forward` does.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from torch import nn

NAME = "Hub kernels"


def owns(forward: object) -> bool:
    """Whether this function is the `forward` of a layer that was loaded from the Hub."""
    decorator = getattr(sys.modules.get("kernels"), "use_kernel_forward_from_hub", None)
    loaded = getattr(decorator, "__globals__", {}).get("_CACHED_LAYER", {})
    return any(layer.forward is forward for layer in list(loaded.values()))


def still_wants(module: nn.Module) -> bool:
    """Whether the library records a kernel for this module. kernels 0.16 keeps no such record."""
    return "_kernel_repo" in vars(module)


def plain_version(value: object) -> Callable[..., Any] | None:
    """The function beneath the module that the library makes of a replaceable function."""
    forward = getattr(type(value), "forward", None)
    if not (getattr(forward, "__module__", None) or "").startswith("kernels."):
        return None
    # kernels 0.16 binds a Hub function to this very module, which all models share.
    own = vars(value).get("forward", forward)
    if (function := getattr(own, "__func__", own)) is not forward and not owns(function):
        return None
    cells = dict(zip(forward.__code__.co_freevars, forward.__closure__ or (), strict=True))  # type: ignore[union-attr]
    return cells["func"].cell_contents if "func" in cells else None
