"""Liger-Kernel. It binds its norms' `forward` to instances, or builds models from its classes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

NAME = "Liger-Kernel"


def owns(forward: object) -> bool:
    return (getattr(forward, "__module__", None) or "").startswith("liger_kernel.")


def is_rotation(function: object) -> bool:
    return owns(function) and getattr(function, "__module__", "").endswith("rope")


def still_wants(module: nn.Module) -> bool:
    return True


def plain_version(value: object) -> Callable[..., Any] | None:
    """The formula of a norm that Liger computes with a kernel and a backward of its own."""
    owner = getattr(value, "__self__", value)
    formulas = {"LigerRMSNormFunction": _rms_norm, "layer_norm": _layer_norm}
    is_call = owner is not value or not isinstance(value, type)
    return formulas.get(getattr(owner, "__name__", "")) if owns(owner) and is_call else None  # type: ignore[return-value]


def _rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    offset: float = 0.0,
    casting_mode: str = "llama",
    *tuning: object,
) -> Tensor:
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    if weight is None:
        return normed.to(x.dtype)
    if casting_mode == "llama":
        normed = normed.to(x.dtype)
    return (normed * (weight.float() + offset)).to(x.dtype)


def _layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, eps: float = 1e-6, **tuning: object
) -> Tensor:
    shift = None if bias is None else bias.float()
    return F.layer_norm(x.float(), weight.shape, weight.float(), shift, eps).to(x.dtype)
