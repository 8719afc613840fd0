"""Each formula once, in plain PyTorch."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from normswap.layout import arrange
from normswap.spec import NormSpec, Operands, Quantizer, Results


def default_rms_eps(dtype: torch.dtype) -> float:
    """What `eps=None` means to `torch.nn.functional.rms_norm`."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def norm(spec: NormSpec, operands: Operands) -> Results:
    """What `spec` computes from `operands`."""
    x, weight, bias, residual, gate, input_bias, fixed_scale = operands
    h = add(spec, x, residual, input_bias)
    total = h if residual is not None or input_bias is not None else None
    # ATen's RMSNorm writes in place to a partial sum, which a DTensor split along a row refuses.
    if is_native(spec, h, weight, bias) and (spec.centered or not hasattr(h, "placements")):
        return Results(arrange(_native(spec, h, weight, bias), spec.layout), total)

    y, mean, spread = _normalize(spec, h, weight, bias, gate)
    scale = None
    if spec.quant is not None:
        y, scale = _quantize(spec.quant, y.float(), spec.axes, fixed_scale)
    if spec.quant is None or spec.quant.fake:
        y = y.to(spec.out_dtype)
    return Results(arrange(y, spec.layout), total, None, scale, mean, spread)


def add(spec: NormSpec, x: Tensor, residual: Tensor | None, input_bias: Tensor | None) -> Tensor:
    """The tensor that is normalised. Each step rounds, as it does in an unfused model."""
    if spec.dropout:
        x = F.dropout(x, spec.dropout)
    if residual is not None:
        x = x + (residual if spec.residual_scale == 1 else spec.residual_scale * residual)
    if input_bias is not None:
        x = (x + _along(spec, input_bias, x)).to(x.dtype)
    return x


def is_native(spec: NormSpec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> bool:
    """Whether one ATen operator computes this norm."""
    return (
        spec.axes[-1] == x.ndim - 1
        and spec.groups == 1
        and spec.gate == "none"
        and not (spec.weight_offset or spec.statistics)
        and spec.quant is None
        and spec.round_normed is None
        and spec.round_weight is None
        and (spec.centered or bias is None)
        and all(p is None or p.dtype in (x.dtype, spec.out_dtype) for p in (weight, bias))
    )


def _native(spec: NormSpec, x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    shape = x.shape[spec.axes[0] :]
    weight, bias = [
        p if p is None or p.shape == shape else p.reshape(shape) for p in (weight, bias)
    ]
    if spec.centered:
        return F.layer_norm(x, shape, weight, bias, spec.eps)
    return F.rms_norm(x, shape, weight, spec.eps)


def _normalize(
    spec: NormSpec, x: Tensor, weight: Tensor | None, bias: Tensor | None, gate: Tensor | None
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The output before its last rounding, and the statistics if `spec` wants them."""
    wide = torch.promote_types(x.dtype, torch.float32)
    h = x = x.to(wide)
    if gate is not None:
        gate = F.silu(gate.to(wide)) if spec.activation == "silu" else gate.to(wide).sigmoid()
        if spec.gate == "before":
            h = h * gate

    first, axes = spec.axes[0], spec.axes
    if spec.groups > 1:
        h, axes = h.flatten(first, axes[-1]).unflatten(first, (spec.groups, -1)), (first + 1,)
    mean = None
    if spec.centered:
        mean = h.mean(axes, keepdim=True)
        h = h - mean
        # The mean is rounded too coarsely for rows far from zero; this takes out what is left.
        h = h - h.mean(axes, keepdim=True)
    variance = (h * h).mean(axes, keepdim=True)
    inverse_rms = torch.rsqrt(variance + spec.eps)
    y = _round(h * inverse_rms, spec.round_normed)
    if spec.groups > 1:
        y = y.reshape(x.shape)

    if weight is not None:
        weight = weight.to(wide) + spec.weight_offset if spec.weight_offset else weight.to(wide)
        y = y * _along(spec, _round(weight, spec.round_weight), x)
    if bias is not None:
        y = y + _along(spec, bias.to(wide), x)
    if spec.gate == "self":
        y = x * y.sigmoid()
    elif gate is not None and spec.gate == "after":
        y = y * gate

    if not spec.statistics:
        return y, None, None
    if mean is None:
        return y, None, inverse_rms.detach()
    return y, mean.detach(), variance.detach()


def _quantize(
    quant: Quantizer, y: Tensor, axes: tuple[int, ...], fixed_scale: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    exact = y.detach()
    if quant.scaling == "row":
        # A tensor divisor, because CUDA divides by a Python number through its rounded inverse.
        scale = exact.abs().amax(axes, keepdim=True) / exact.new_full((), quant.high)
        scale = torch.where(scale == 0, 1.0, scale)
    elif fixed_scale is None:
        scale = exact.new_full((), quant.factor)
    else:
        scale = fixed_scale.detach().float().reshape(())
    scaled = exact * scale if quant.scaling == "multiply" else exact / scale

    values = scaled.clamp(quant.low, quant.high)
    if quant.dtype == torch.int8:
        nearest = values.round()
        if quant.rounding == "away":
            is_tie = (values - nearest).abs() == 0.5
            nearest = torch.where(is_tie, values + 0.5 * values.sign(), nearest)
        values = nearest if quant.fake else nearest.nan_to_num(0.0)
    if not (quant.fake and quant.dtype == torch.int8):
        values = values.to(quant.dtype)
    if not quant.fake:
        return values, scale

    straight_through = y - exact
    if quant.scaling != "row":
        straight_through = straight_through * ((scaled >= quant.low) & (scaled <= quant.high))
    return values.float() * scale + straight_through, None


def _along(spec: NormSpec, parameter: Tensor, x: Tensor) -> Tensor:
    """`parameter`, shaped to broadcast along the normalised axes of `x`."""
    first, last = spec.axes[0], spec.axes[-1]
    return parameter.reshape(*x.shape[first : last + 1], *[1] * (x.ndim - 1 - last))


def _round(value: Tensor, dtype: torch.dtype | None) -> Tensor:
    return value if dtype is None else value.to(dtype).to(value.dtype)
