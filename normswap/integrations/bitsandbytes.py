"""The quantised linear layers of bitsandbytes."""

from __future__ import annotations

import sys

from torch import nn


def is_linear(module: nn.Module) -> bool:
    """Such a layer writes to nothing but its own weights, and returns a fresh tensor."""
    layers = sys.modules.get("bitsandbytes.nn.modules")
    return layers is not None and type(module).forward in (
        layers.Linear4bit.forward,
        layers.Linear8bitLt.forward,
    )
