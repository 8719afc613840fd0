"""The operations as functions.

`layer_norm`, `rms_norm` and `swish_layer_norm` share their arguments:

- `axis`: one axis or a tuple of adjacent ones; the output then has the layout of `x`. `None`
  means the last `weight.ndim` axes, or the last one, and a contiguous output, as in PyTorch.
- `residual`: normalise `residual_out = x + residual`, and return `(y, residual_out)`.
- `quant`: return `y` as `(values, scale)`; see `normswap.Quant`.
- `dropout`: drop and rescale `x` first.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function_variadic

from normswap.elementwise import logit_, normal, normal_
from normswap.runtime import direct
from normswap.runtime.request import NormKind, Request
from normswap.spec import Kernel, Operands, Quant

__all__ = [
    "group_norm",
    "layer_norm",
    "logit_",
    "normal",
    "normal_",
    "rms_norm",
    "swish_layer_norm",
]


def layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    kernel: Kernel | str = "auto",
    *,
    axis: int | tuple[int, ...] | None = None,
    residual: Tensor | None = None,
    quant: Quant | None = None,
    dropout: float = 0.0,
) -> Any:
    """`(x - mean(x)) * rsqrt(var(x) + eps) * weight + bias`."""
    return _norm("layer", x, weight, bias, eps, kernel, axis, residual, quant, dropout)


def rms_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float | None = 1e-5,
    kernel: Kernel | str = "auto",
    *,
    axis: int | tuple[int, ...] | None = None,
    residual: Tensor | None = None,
    quant: Quant | None = None,
    dropout: float = 0.0,
) -> Any:
    """`x * rsqrt(mean(x²) + eps) * weight + bias`. `eps=None` means what it does in PyTorch."""
    return _norm("rms", x, weight, bias, eps, kernel, axis, residual, quant, dropout)


def swish_layer_norm(
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    kernel: Kernel | str = "auto",
    *,
    axis: int | tuple[int, ...] | None = None,
    residual: Tensor | None = None,
    quant: Quant | None = None,
    dropout: float = 0.0,
) -> Any:
    """`x * sigmoid(layer_norm(x))`, with one rounding at the end."""
    return _norm("swish", x, weight, bias, eps, kernel, axis, residual, quant, dropout)


def group_norm(
    x: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    kernel: Kernel | str = "auto",
) -> Tensor:
    """`torch.nn.functional.group_norm`. A channels-last input is read in place."""
    if has_torch_function_variadic(x, weight, bias):
        return handle_torch_function(
            group_norm, (x, weight, bias), x, num_groups, weight, bias, eps, kernel
        )
    return direct.run(Request("group", eps, kernel, groups=num_groups), Operands(x, weight, bias)).y


BY_KIND: dict[NormKind, Callable[..., Any]] = {
    "layer": layer_norm,
    "rms": rms_norm,
    "swish": swish_layer_norm,
}


def _norm(
    kind: NormKind,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    eps: float | None,
    kernel: Kernel | str,
    axis: int | tuple[int, ...] | None,
    residual: Tensor | None,
    quant: Quant | None,
    dropout: float,
) -> Any:
    if has_torch_function_variadic(x, weight, bias, residual):
        # This is how `torch.fx` records the call as one node.
        options = {"axis": axis, "residual": residual, "quant": quant, "dropout": dropout}
        tensors = (x, weight, bias, residual)
        return handle_torch_function(BY_KIND[kind], tensors, *tensors[:3], eps, kernel, **options)
    request = Request(kind, eps, kernel, axis, None, dropout)
    return direct.norm(request, Operands(x, weight, bias, residual), quant)
