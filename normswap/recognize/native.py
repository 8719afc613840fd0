"""Calling ATen's norms directly. Skipping their Python wrappers offsets our guards' overhead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from normswap.recognize.trust import home_of

Operator = Callable[[Any, Tensor, Tensor | None, Tensor | None], Tensor]
"""Takes the module, the input, the weight and the bias."""


def _layer_norm(
    norm: nn.LayerNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    return torch.layer_norm(x, norm.normalized_shape, weight, bias, norm.eps)


def _rms_norm(norm: nn.RMSNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    return torch.rms_norm(x, norm.normalized_shape, weight, norm.eps)


def _group_norm(
    norm: nn.GroupNorm, x: Tensor, weight: Tensor | None, bias: Tensor | None
) -> Tensor:
    # Only the Python refuses an input that has too few axes, or one value for each group.
    is_usual = x.ndim > 1 and x.numel() >= 2 * norm.num_groups
    function: Any = torch.group_norm if is_usual else F.group_norm
    return function(x, norm.num_groups, weight, bias, norm.eps)


def operator_of(forward: Any) -> Operator | None:
    """What `forward` comes down to, if no library has replaced it or the function that it calls."""
    for cls, function, operator in (
        (nn.LayerNorm, F.layer_norm, _layer_norm),
        (nn.RMSNorm, F.rms_norm, _rms_norm),
        (nn.GroupNorm, F.group_norm, _group_norm),
    ):
        if forward is cls.forward and _is_pytorchs(forward) and _is_pytorchs(function):
            return operator
    return None


def _is_pytorchs(function: Any) -> bool:
    return home_of(function).startswith("torch.nn.")
