"""Decorators of a `forward` that hand its tensors on, and do nothing else with them."""

from __future__ import annotations

from typing import Any

_HOMES = ("transformers.utils.deprecation", "kernels.")


def without_passive_decorators(function: Any) -> Any:
    while hasattr(function, "__wrapped__"):
        if not getattr(function, "__globals__", {}).get("__name__", "").startswith(_HOMES):
            break
        function = function.__wrapped__
    return function
