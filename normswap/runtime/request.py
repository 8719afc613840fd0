"""A norm call as its caller put it, and the checks that turn it into a `NormSpec`."""

from __future__ import annotations

import math
import numbers
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from normswap.layout import memory_order
from normswap.reference import default_rms_eps
from normswap.spec import FLOAT_DTYPES, QUANT_BOUNDS, NormSpec, Operands, Quant, Quantizer

Kind = Literal["layer", "rms", "swish"]
_REAL: Any = (int, float, numbers.Real)
_INTEGRAL: Any = (int, numbers.Integral)


class Request(NamedTuple):
    """The arguments that are not tensors, unchecked. `shape` is a layer's normalised shape."""

    kind: Kind
    eps: Any
    kernel: Any
    axis: Any = None
    quant: Quantizer | None = None
    dropout: Any = 0.0
    shape: tuple[int, ...] | None = None
    residual_scale: float = 1.0
    statistics: bool = False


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
    if tensor.dtype not in FLOAT_DTYPES:
        raise TypeError(
            f"{name} must be float16, bfloat16, float32 or float64, got {tensor.dtype}."
        )


def specify(request: Request, operands: Operands) -> NormSpec:
    """Checks a call, and says what it computes."""
    x, residual = operands.x, operands.residual
    check_float("x", x)
    for name, tensor in zip(Operands._fields, operands, strict=True):
        if tensor is not None:
            check_float(name, tensor)
            if tensor.device != x.device:
                raise ValueError(f"x is on device {x.device}, but {name} is on {tensor.device}.")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(f"x has shape {tuple(x.shape)}, but residual has {tuple(residual.shape)}.")
    check_number("dropout", request.dropout, 0, 1)

    axes = _axes(request, operands)
    dtype = x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)
    eps = default_rms_eps(dtype) if request.eps is None and request.kind == "rms" else request.eps
    check_number("eps", eps, 0)
    return NormSpec(
        centered=request.kind != "rms",
        axes=axes,
        eps=eps,
        out_dtype=_out_dtype(request.kind, x, dtype),
        gate="self" if request.kind == "swish" else "none",
        layout=None if request.axis is None else memory_order(x.shape, x.stride()),
        residual_scale=request.residual_scale,
        dropout=request.dropout,
        quant=request.quant,
        statistics=request.statistics,
    )


def _axes(request: Request, operands: Operands) -> tuple[int, ...]:
    x, axis = operands.x, request.axis
    parameters = {"weight": operands.weight, "bias": operands.bias}
    shapes = {name: tuple(p.shape) for name, p in parameters.items() if p is not None}
    if request.shape is not None and not shapes:
        shapes["normalized_shape"] = request.shape
    if axis is None:
        count = max([1, *[len(shape) for shape in shapes.values()]])
        if count > x.ndim:
            raise ValueError(f"x has shape {tuple(x.shape)}, too few axes to normalise {count}.")
        axis = tuple(range(-count, 0))
    given = tuple(axis) if isinstance(axis, (tuple, list)) else (axis,)
    for one in given:
        if isinstance(one, bool) or not isinstance(one, _INTEGRAL):
            raise TypeError(f"axis must be an integer or a tuple of them, got {axis!r}.")
        if not -x.ndim <= one < x.ndim:
            raise ValueError(f"axis {one} is out of range [{-x.ndim}, {x.ndim - 1}].")
    axes = tuple(sorted([int(one) % x.ndim for one in given]))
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


def _out_dtype(kind: Kind, x: Tensor, dtype: torch.dtype) -> torch.dtype:
    """What PyTorch's own norm returns. Autocast's rules vary by device and version, so ask it."""
    device = x.device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return dtype
    nothing = torch.empty((0, 1), dtype=dtype, device=x.device)
    return (F.rms_norm if kind == "rms" else F.layer_norm)(nothing, (1,)).dtype
