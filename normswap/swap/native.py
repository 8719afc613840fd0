"""PyTorch's own two norms without their Python, which pays for our checks on small inputs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


def _layer_norm(norm: Any, x: Tensor) -> Tensor:
    try:
        weight, bias = norm._parameters["weight"], norm._parameters["bias"]
    except KeyError:
        weight, bias = norm.weight, norm.bias
    return torch.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    try:
        weight = norm._parameters["weight"]
    except KeyError:
        weight = norm.weight
    return torch.rms_norm(x, norm.normalized_shape, weight, norm.eps)


def _is_pytorchs(function: Any) -> bool:
    """Unlike `__module__`, a function's globals are not copied to a wrapper."""
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("torch.nn.")


SHORTCUTS: dict[Any, Callable[[Any, Tensor], Tensor]] = {
    forward: shortcut
    for forward, function, shortcut in (
        (nn.LayerNorm.forward, F.layer_norm, _layer_norm),
        (nn.RMSNorm.forward, F.rms_norm, _rms_norm),
    )
    if _is_pytorchs(forward) and _is_pytorchs(function)
}
"""By the `forward` that each stands in for, unless another library has replaced that."""
