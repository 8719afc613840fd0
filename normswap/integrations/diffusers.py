"""diffusers' hooks for offloading and caching, which wrap an instance's `forward`."""

from __future__ import annotations

from typing import Any

from torch import nn


def wrapped_forwards(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Where each hook keeps the `forward` that it calls."""
    references = getattr(vars(module).get("_diffusers_hook"), "_fn_refs", ())
    return [(vars(one), name) for one in references for name in ("forward", "original_forward")]
