"""PaddlePaddle's `fused_rms_norm` and `fused_layer_norm`, for PyTorch tensors.

Unlike Paddle's, they apply `bias` without a `residual` too, and have a backward with one.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from normswap.runtime import direct
from normswap.runtime.request import NormKind, Request, check_float, check_number
from normswap.spec import QUANT_BOUNDS, Kernel, Operands, Quantizer, Results

__all__ = ["fused_layer_norm", "fused_rms_norm"]


def fused_rms_norm(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    epsilon: float,
    begin_norm_axis: int = 1,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    quant_scale: float = -1,
    quant_round_type: int = 0,
    quant_max_bound: float = 0,
    quant_min_bound: float = 0,
    *,
    kernel: Kernel | str = "auto",
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Returns `(out, residual_out, inv_var)`, where `residual_out = (x + residual) + bias`."""
    tensors = (x, norm_weight, norm_bias, bias, residual)
    quant = (quant_scale, quant_round_type, quant_max_bound, quant_min_bound)
    if has_torch_function(tensors):
        arguments = (*tensors[:3], epsilon, begin_norm_axis, bias, residual, *quant)
        return handle_torch_function(fused_rms_norm, tensors, *arguments, kernel=kernel)
    results = _run("rms", tensors, epsilon, 1.0, begin_norm_axis, _quantizer(*quant), kernel)
    assert results.rstd is not None
    return results.y, results.residual_out, results.rstd.reshape(x.shape[:begin_norm_axis])


def fused_layer_norm(
    x: Tensor,
    norm_weight: Tensor | None,
    norm_bias: Tensor | None,
    epsilon: float,
    residual_alpha: float = 1.0,
    begin_norm_axis: int = 1,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    quant_scale: float = -1,
    quant_round_type: int = 0,
    quant_max_bound: float = 0,
    quant_min_bound: float = 0,
    *,
    kernel: Kernel | str = "auto",
) -> tuple[Tensor, Tensor | None, Tensor, Tensor]:
    """Returns `(out, residual_out, mean, variance)`, with one mean and variance per row, flat.

    `residual_out = (x + residual_alpha * residual) + bias`. With neither `norm_weight` nor
    `norm_bias`, `out` is that sum too, neither normalised nor quantised.
    """
    tensors = (x, norm_weight, norm_bias, bias, residual)
    quant = (quant_scale, quant_round_type, quant_max_bound, quant_min_bound)
    if has_torch_function(tensors):
        arguments = (*tensors[:3], epsilon, residual_alpha, begin_norm_axis, bias, residual, *quant)
        return handle_torch_function(fused_layer_norm, tensors, *arguments, kernel=kernel)
    check_number("residual_alpha", residual_alpha)
    out, residual_out, _, mean, variance = _run(
        "layer", tensors, epsilon, residual_alpha, begin_norm_axis, _quantizer(*quant), kernel
    )
    if norm_weight is None and norm_bias is None:
        out = x.clone() if residual_out is None else residual_out
    assert mean is not None and variance is not None
    return out, residual_out, mean.flatten(), variance.flatten()


def _run(
    kind: NormKind,
    tensors: Sequence[Any],
    epsilon: float,
    residual_alpha: float,
    begin_norm_axis: int,
    quant: Quantizer | None,
    kernel: Kernel | str,
) -> Results:
    x, *flat, residual = tensors
    check_float("x", x)
    check_number("epsilon", epsilon, 0)
    if not -x.ndim <= begin_norm_axis < x.ndim:
        raise ValueError(
            f"begin_norm_axis {begin_norm_axis} is out of range [{-x.ndim}, {x.ndim - 1}]."
        )
    shape = tuple(x.shape[begin_norm_axis:])
    weight, norm_bias, bias = [
        _unflatten(name, parameter, shape)
        for name, parameter in zip(("norm_weight", "norm_bias", "bias"), flat, strict=True)
    ]
    if residual is not None:
        check_float("residual", residual)
        residual = residual.to(x.dtype)
    request = Request(kind, epsilon, kernel, None, quant, 0.0, shape, residual_alpha, True)
    return direct.run(request, Operands(x, weight, norm_bias, residual, input_bias=bias))


def _unflatten(name: str, parameter: Tensor | None, shape: tuple[int, ...]) -> Tensor | None:
    if parameter is None:
        return None
    check_float(name, parameter)
    if parameter.numel() != math.prod(shape):
        raise ValueError(
            f"x is {math.prod(shape)} wide from begin_norm_axis on, "
            f"but {name} has {parameter.numel()} elements."
        )
    return parameter if parameter.shape == shape else parameter.reshape(shape)


def _quantizer(scale: float, round_type: int, high: float, low: float) -> Quantizer | None:
    check_number("quant_scale", scale, -math.inf, torch.finfo(torch.float32).max)
    if scale <= 0:
        return None
    dtypes = [dtype for dtype, bound in QUANT_BOUNDS.items() if bound == high]
    if not dtypes:
        raise ValueError(f"quant_max_bound must be 127 (int8) or 448 (float8_e4m3fn), got {high}.")
    check_number("quant_min_bound", low, -128 if dtypes[0] == torch.int8 else -high, high)
    if round_type not in (0, 1):
        raise ValueError(f"quant_round_type must be 0 or 1, got {round_type!r}.")
    rounding: Any = "away" if round_type else "even"
    return Quantizer(dtypes[0], "multiply", high * scale, low, high, rounding)
