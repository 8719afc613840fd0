"""Each formula once, in plain PyTorch."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normswap import spec as stages
from normswap.layout import arrange
from normswap.spec import PER, Activation, Operands, Per, Quantizer, Results, Rotate, Spec, Stage

ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "sigmoid": torch.sigmoid,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": torch.relu,
}


def default_rms_eps(dtype: torch.dtype) -> float:
    """What `eps=None` means to `torch.nn.functional.rms_norm`."""
    return torch.finfo(torch.promote_types(dtype, torch.float32)).eps


def run(spec: Spec, operands: Operands) -> Results:
    """What `spec` computes from `operands`."""
    h = prologue(spec, operands)
    residual_out = h if spec.residual_dtype else None
    operands = Operands(h, *operands[1:])
    if is_one_operator(spec, operands):
        return Results(arrange(_one_operator(spec, operands), spec.layout), residual_out)

    y, mean, rstd = _normalize(spec, _widen(h))
    for stage in spec.epilogue:
        y = _widen(_apply(spec, stage, y, operands))
    scale = None
    if spec.quant is not None:
        y, scale = _quantize(spec.quant, y.float(), spec.axes, operands.fixed_scale)
    if spec.quant is None or spec.quant.fake:
        y = y.to(spec.out_dtype)
    return Results(arrange(y, spec.layout), residual_out, scale, mean, rstd)


def prologue(spec: Spec, operands: Operands) -> Tensor:
    """The tensor that is normalised. It stays in the dtypes of an unfused model."""
    value = operands.x
    for stage in spec.prologue:
        value = _apply(spec, stage, value, operands)
    return value


def _rotate(stage: Rotate, value: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half, is_zipped = stage.rotary_dim // 2, stage.pairing == "interleaved"

    def members(tensor: Tensor, are_neighbours: bool) -> tuple[Tensor, Tensor]:
        if are_neighbours:
            return tensor[..., 0 : 2 * half : 2], tensor[..., 1 : 2 * half : 2]
        return tensor[..., :half], tensor[..., half : 2 * half]

    def per_element(table: Tensor) -> tuple[Tensor, Tensor]:
        sizes = dict(zip(stage.table_axes, table.shape, strict=False))
        table = table.reshape(*[sizes.get(axis, 1) for axis in range(value.ndim - 1)], -1)
        return (table[..., :half],) * 2 if stage.per_pair else members(table, is_zipped)

    a, b = members(value, stage.pairing != "halves")
    (cos_a, cos_b), (sin_a, sin_b) = per_element(cos), per_element(-sin if stage.backwards else sin)
    pair = [a * cos_a - b * sin_a, b * cos_b + a * sin_b]
    rotated = torch.stack(pair, -1).flatten(-2) if is_zipped else torch.cat(pair, -1)
    return torch.cat([rotated, value[..., stage.rotary_dim :]], -1)


def _add(stage: stages.Add, value: Tensor, addend: Tensor) -> Tensor:
    return value + (addend if stage.factor == 1 else stage.factor * addend)


def _multiply(stage: stages.Multiply, value: Tensor, factor: Tensor) -> Tensor:
    factor = _widen(factor) + stage.offset if stage.offset else factor
    return value * (factor if stage.rounding is None else factor.to(stage.rounding))


_FORMULAS: dict[type[Stage], Callable[..., Tensor]] = {
    stages.Round: lambda stage, value: value.to(stage.dtype),
    stages.Add: _add,
    stages.Multiply: _multiply,
    stages.Times: lambda stage, value: value * stage.factor,
    stages.Activate: lambda stage, value: ACTIVATIONS[stage.function](value),
    stages.Gate: lambda stage, value, gate: value * ACTIVATIONS[stage.function](_widen(gate)),
    stages.GateInput: lambda stage, value, x: x * value.sigmoid(),
    stages.Dropout: lambda stage, value, seed: F.dropout(value, stage.probability),
    stages.Rotate: _rotate,
}


def _apply(spec: Spec, stage: Stage, value: Tensor, operands: Operands) -> Tensor:
    shape = [size if axis in spec.parameter_axes else 1 for axis, size in enumerate(value.shape)]
    given = [
        getattr(operands, name).reshape(shape)
        if PER[name] is Per.COLUMN
        else getattr(operands, name)
        for name in stage.operands
    ]
    return _FORMULAS[type(stage)](stage, value, *given)


def is_one_operator(spec: Spec, operands: Operands) -> bool:
    """Whether one ATen operator computes all that follows the prologue."""
    x, norm = operands.x, spec.normalize
    if norm is None or norm.clamps or norm.to_unit_length or spec.quant or spec.statistics:
        return False
    parameters = (operands.weight, operands.bias)
    affine = [stages.Multiply("weight")] if operands.weight is not None else []
    shifts = [stages.Add("bias")] if operands.bias is not None and norm.centered else []
    return (
        list(spec.epilogue) == [*affine, *shifts]
        and spec.axes == tuple(range(spec.axes[0], x.ndim))
        and (spec.per_channel or norm.groups == 1)
        and all(p is None or p.dtype in (x.dtype, spec.out_dtype) for p in parameters)
        and (x.dtype == spec.out_dtype or torch.is_autocast_enabled(x.device.type))
        # ATen's RMSNorm writes in place to a partial sum, which a DTensor with split rows refuses.
        and (norm.centered or not hasattr(x, "placements"))
    )


def _one_operator(spec: Spec, operands: Operands) -> Tensor:
    x, norm = operands.x, spec.normalize
    assert norm is not None
    shape = x.shape[1:2] if spec.per_channel else x.shape[spec.axes[0] :]
    weight, bias = [
        p if p is None or p.shape == shape else p.reshape(shape)
        for p in (operands.weight, operands.bias)
    ]
    if spec.per_channel:
        return F.group_norm(x, norm.groups, weight, bias, norm.eps)
    if norm.centered:
        return F.layer_norm(x, shape, weight, bias, norm.eps)
    return F.rms_norm(x, shape, weight, norm.eps)


class _Normalized(NamedTuple):
    """The value, and the statistics if the spec wants them."""

    y: Tensor
    mean: Tensor | None = None
    rstd: Tensor | None = None


def _normalize(spec: Spec, x: Tensor) -> _Normalized:
    norm, h, axes = spec.normalize, x, spec.axes
    if norm is None:
        return _Normalized(x)
    if norm.groups > 1:
        last = tuple(range(-len(axes), 0))
        moved = x.movedim(axes, last)
        h, axes = moved.flatten(last[0]).unflatten(-1, (norm.groups, -1)), (-1,)
    mean = None
    if norm.centered:
        mean = h.mean(axes, keepdim=True)
        h = h - mean
        # A second pass removes the mean's rounding error, which matters far from zero.
        h = h - h.mean(axes, keepdim=True)
    variance = (torch.sum if norm.to_unit_length else torch.mean)(h * h, axes, keepdim=True)
    inverse_rms = torch.rsqrt(
        variance.clamp_min(norm.eps**2) if norm.clamps else variance + norm.eps
    )
    y = h * inverse_rms
    if norm.groups > 1:
        y = y.reshape(moved.shape).movedim(last, spec.axes)

    if not spec.statistics:
        return _Normalized(y)
    if mean is None:
        return _Normalized(y, rstd=inverse_rms.detach())
    return _Normalized(y, mean.detach(), variance.detach())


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


def _widen(value: Tensor) -> Tensor:
    return value.to(torch.promote_types(value.dtype, torch.float32))
