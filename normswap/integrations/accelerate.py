"""Accelerate's hooks, which move inputs and weights between devices around a `forward`."""

from __future__ import annotations

from typing import Any

from torch import nn


def wrapped_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where the hook keeps the `forward` that it calls."""
    return [(vars(module), "_old_forward")] if "_old_forward" in vars(module) else []
