"""The features, one line each. Nothing else outside a feature's folder names it."""

from __future__ import annotations

import importlib

from torch import nn

from normswap.patched.feature import Feature
from normswap.patched.state import State

_FOLDERS = (
    "experts",
    "lora",
    "replay",
    "unpad",
)
"""Where two claim a module, the earlier gets it."""

FEATURES: list[Feature] = [
    importlib.import_module(f"normswap.{folder}.feature").FEATURE for folder in _FOLDERS
]


def state_class(module: nn.Module) -> type[State] | None:
    """The state that takes over `module`, if a feature claims it."""
    return next(filter(None, (feature.state_class(module) for feature in FEATURES)), None)
