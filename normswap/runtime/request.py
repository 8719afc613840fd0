"""The arguments of a public norm call, and the checks that turn it into a `Spec`."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normswap.layout import TensorMeta, memory_order
from normswap.reference import default_rms_eps
from normswap.runtime.modes import autocast_dtype
from normswap.spec import (
    FLOAT_DTYPES,
    QUANT_BOUNDS,
    Add,
    Dropout,
    GateInput,
    Multiply,
    Normalize,
    Quant,
    Quantizer,
    Round,
    Spec,
    Stage,
)

NormKind = Literal["layer", "rms", "swish", "group"]
Shapes = Mapping[str, Tensor | TensorMeta]
_REAL: Any = (int, float, numbers.Real)
_INTEGRAL: Any = (int, numbers.Integral)


class Request(NamedTuple):
    """The arguments that are not tensors, unchecked. `shape` is a layer's normalised shape."""

    kind: NormKind
    eps: Any
    kernel: Any
    axis: Any = None
    quant: Quantizer | None = None
    dropout: Any = 0.0
    shape: tuple[int, ...] | None = None
    residual_scale: float = 1.0
    statistics: bool = False
    groups: Any = 1


def split_quant(quant: Quant, x: Tensor) -> tuple[Quantizer, Tensor | None]:
    """The plain part of a `Quant`, and its scale if that is a tensor."""
    check_quant(quant)
    bound, scale = QUANT_BOUNDS[quant.dtype], quant.scale
    quantizer = Quantizer(
        quant.dtype,
        "row" if scale is None else "divide",
        1.0 if scale is None or isinstance(scale, Tensor) else scale,
        -bound,
        bound,
        quant.rounding,
        quant.fake,
    )
    if not isinstance(scale, Tensor):
        return quantizer, None
    return quantizer, scale.detach().to(x.device, torch.float32)


def check_quant(quant: object) -> None:
    if quant is not None and not isinstance(quant, Quant):
        raise TypeError(f"quant must be a normswap.Quant or None, got {quant!r}.")


def check_number(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, _REAL):
        raise TypeError(f"{name} must be a number, got {type(value).__name__}.")
    if not low <= value <= high:
        allowed = f"at least {low:g}" if high == math.inf else f"in [{low:g}, {high:g}]"
        raise ValueError(f"{name} must be {allowed}, got {value}.")


def check_float(name: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}.")
    _check_dtype(name, tensor.dtype)


def _check_dtype(name: str, dtype: torch.dtype) -> None:
    if dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} must be float16, bfloat16, float32 or float64, got {dtype}.")


def specify(request: Request, operands: Shapes) -> Spec:
    """Checks a call, and says what it computes."""
    x, residual = operands["x"], operands.get("residual")
    for name, tensor in operands.items():
        _check_dtype(name, tensor.dtype)
        if tensor.device != x.device:
            raise ValueError(f"x is on device {x.device}, but {name} is on {tensor.device}.")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"x has shape {tuple(x.shape)}, but residual has {tuple(residual.shape)}.")
    check_number("dropout", request.dropout, 0, 1)

    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    eps = default_rms_eps(dtype) if request.eps is None and request.kind == "rms" else request.eps
    check_number("eps", eps)
    prologue = _prologue(request, operands, dtype)
    epilogue: list[Stage] = [Multiply("weight")] if "weight" in operands else []
    epilogue += [Add("bias")] if "bias" in operands else []
    epilogue += [GateInput()] if request.kind == "swish" else []
    is_grouped = request.kind == "group"
    axes = _channel_axes(request, operands) if is_grouped else _axes(request, operands)
    order = memory_order(x.shape, x.strides if isinstance(x, TensorMeta) else x.stride())
    keeps_order = _keeps_channels_last(order, x.device) if is_grouped else request.axis is not None
    return Spec(
        axes,
        _out_dtype(request.kind, x.device, dtype),
        prologue,
        Normalize(request.kind != "rms", eps, request.groups),
        tuple(epilogue),
        per_channel=is_grouped,
        layout=order if keeps_order else None,
        residual_dtype=dtype if prologue else None,
        quant=request.quant,
        statistics=request.statistics,
    )


def _prologue(request: Request, operands: Shapes, dtype: torch.dtype) -> tuple[Stage, ...]:
    """`dropout(x) + residual + input_bias`, rounded after each step as PyTorch would."""
    stages: list[Stage] = []
    if request.dropout:
        keep_scale = 0.0 if request.dropout == 1 else 1 / (1 - request.dropout)
        stages += [Dropout(request.dropout, keep_scale), Round(operands["x"].dtype)]
    if "residual" in operands:
        rounding = None if request.residual_scale == 1 else operands["residual"].dtype
        stages += [Add("residual", request.residual_scale, rounding), Round(dtype)]
    if "input_bias" in operands:
        stages += [Add("input_bias"), Round(dtype)]
    return tuple(stages)


def _axes(request: Request, operands: Shapes) -> tuple[int, ...]:
    x, axis, rank = operands["x"], request.axis, len(operands["x"].shape)
    shapes = {name: tuple(operands[name].shape) for name in ("weight", "bias") if name in operands}
    if request.shape is not None and not shapes:
        shapes["normalized_shape"] = request.shape
    if axis is None:
        count = max([1, *[len(shape) for shape in shapes.values()]])
        if count > rank:
            raise ValueError(f"x has shape {tuple(x.shape)}, too few axes to normalise {count}.")
        axis = tuple(range(-count, 0))
    given = tuple(axis) if isinstance(axis, (tuple, list)) else (axis,)
    for one in given:
        if isinstance(one, bool) or not isinstance(one, _INTEGRAL):
            raise TypeError(f"axis must be an integer or a tuple of them, got {axis!r}.")
        if not -rank <= one < rank:
            raise ValueError(f"axis {one} is out of range [{-rank}, {rank - 1}].")
    axes = tuple(sorted([int(one) % rank for one in given]))
    if not axes or axes != tuple(range(axes[0], axes[-1] + 1)):
        raise ValueError(f"axis must name distinct, adjacent axes, got {axis!r}.")

    sizes = tuple([x.shape[one] for one in axes])
    for name, shape in shapes.items():
        if shape == sizes:
            continue
        if len(shape) == len(sizes) == 1:
            raise ValueError(f"x is {sizes[0]} wide, but {name} has {shape[0]} elements.")
        raise ValueError(f"x has shape {sizes} on the normalised axes, but {name} has {shape}.")
    return axes


def _channel_axes(request: Request, operands: Shapes) -> tuple[int, ...]:
    shape, groups = tuple(operands["x"].shape), request.groups
    if len(shape) < 2:
        raise ValueError(f"x must have axes for samples and channels, got shape {shape}.")
    if isinstance(groups, bool) or not isinstance(groups, _INTEGRAL):
        raise TypeError(f"num_groups must be an integer, got {groups!r}.")
    if groups < 1 or shape[1] % groups:
        raise ValueError(f"x has {shape[1]} channels, which {groups} groups do not divide.")
    for name in ("weight", "bias"):
        if name in operands and tuple(operands[name].shape) != shape[1:2]:
            given = tuple(operands[name].shape)
            raise ValueError(f"x has {shape[1]} channels, but {name} has shape {given}.")
    return tuple(range(1, len(shape)))


def _keeps_channels_last(order: tuple[int, ...], device: torch.device) -> bool:
    """Whether PyTorch's GroupNorm does. That varies by device and version, so ask it."""
    rank = len(order)
    if rank < 3 or order != (0, *range(2, rank), 1):
        return False
    example = torch.zeros([2] * rank, device=device).movedim(-1, 1)
    return not F.group_norm(example, 1).is_contiguous()


def _out_dtype(kind: NormKind, device: torch.device, dtype: torch.dtype) -> torch.dtype:
    """What PyTorch's own norm returns. Autocast's rules vary by device and version, so ask it."""
    if autocast_dtype(device.type) is None:
        return dtype
    example = torch.empty((0, 1), dtype=dtype, device=device)
    if kind == "group":
        return F.group_norm(example, 1).dtype
    return (F.rms_norm if kind == "rms" else F.layer_norm)(example, (1,)).dtype
