"""Plain data: what a norm computes, what it takes and returns, and which back end runs it."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
QUANT_BOUNDS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}

Gate = Literal["none", "before", "after", "self"]
Activation = Literal["silu", "sigmoid"]
Rounding = Literal["even", "away"]


class Kernel(str, enum.Enum):
    """Which back end runs an operation. Its name as a string, in any case, works too."""

    AUTO = "auto"
    TRITON = "triton"
    PYTORCH = "pytorch"

    def __str__(self) -> str:
        return self.value

    @classmethod
    def _missing_(cls, value: object) -> Kernel:
        return as_kernel(value)


def as_kernel(value: object) -> Kernel:
    """`Kernel(value)`, in a form that `torch.compile` can trace."""
    if isinstance(value, Kernel):
        return value
    for kernel in (Kernel.AUTO, Kernel.TRITON, Kernel.PYTORCH):
        if isinstance(value, str) and value.lower() == kernel.value:
            return kernel
    raise ValueError(f'kernel must be "auto", "triton" or "pytorch", got {value!r}.')


@dataclass(frozen=True)
class Quant:
    """Asks a norm for quantised output.

    Args:
        dtype: `torch.int8` or `torch.float8_e4m3fn`.
        scale: `None` for a scale per row; a float or a one-element tensor for a fixed one.
        rounding: where int8 ties go: to the `"even"` value or `"away"` from zero.
        fake: return the dequantised tensor, with a straight-through gradient.
    """

    dtype: torch.dtype
    scale: float | Tensor | None = None
    rounding: Rounding = "even"
    fake: bool = False

    def __post_init__(self) -> None:
        if self.dtype not in QUANT_BOUNDS:
            raise ValueError(f"dtype must be torch.int8 or torch.float8_e4m3fn, got {self.dtype}.")
        if self.rounding not in ("even", "away"):
            raise ValueError(f'rounding must be "even" or "away", got {self.rounding!r}.')
        if self.scale is not None:
            _check_scale(self.scale)


def _check_scale(scale: object) -> None:
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"scale must have one element, got shape {tuple(scale.shape)}.")
        if scale.is_meta or torch.compiler.is_compiling():
            return
        scale = scale.item()
    if isinstance(scale, bool) or not isinstance(scale, (int, float)):
        raise TypeError(f"scale must be a float, a one-element tensor or None, got {scale!r}.")
    if not 2.0**-149 <= scale <= torch.finfo(torch.float32).max:
        raise ValueError(f"scale must be positive and finite in float32, got {scale}.")


class Quantized(NamedTuple):
    """A quantised tensor: `y ≈ values * scale`."""

    values: Tensor
    scale: Tensor

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        return (self.values.float() * self.scale).to(dtype)


class Quantizer(NamedTuple):
    """How `y` becomes `clip(round(scaled y), low, high)`.

    Dividing by a scale and multiplying by its inverse differ on exact ties, so both exist.
    A fixed scale is `factor`, unless it comes as the tensor `Operands.fixed_scale`.
    """

    dtype: torch.dtype
    scaling: Literal["row", "divide", "multiply"]
    factor: float
    low: float
    high: float
    rounding: Rounding = "even"
    fake: bool = False


@dataclass(frozen=True)
class NormSpec:
    """What one norm call computes. `reference.norm` spells it out.

    Attributes:
        centered: subtract the mean (LayerNorm) or not (RMSNorm).
        axes: the adjacent, non-negative axes that the weight spans.
        groups: those axes, flattened, are cut into this many parts, each normalised alone.
        weight_offset: the norm multiplies by `weight_offset + weight`.
        gate: `activation(gate)` multiplies the input ("before") or the output ("after");
            "self" is the swish norm, `x * sigmoid(norm(x))`.
        round_normed: the normalised value is rounded to this before it meets the weight.
        round_weight: `weight_offset + weight` is rounded to this.
        layout: the output's axes from the outermost in memory; `None` is contiguous.
        copy_dtype: also write the output in this dtype, for the linear layers that read it.
        statistics: also return each row's mean and variance, or its reciprocal RMS.
    """

    centered: bool
    axes: tuple[int, ...]
    eps: float
    out_dtype: torch.dtype
    groups: int = 1
    weight_offset: float = 0.0
    gate: Gate = "none"
    activation: Activation = "silu"
    round_normed: torch.dtype | None = None
    round_weight: torch.dtype | None = None
    layout: tuple[int, ...] | None = None
    residual_scale: float = 1.0
    dropout: float = 0.0
    quant: Quantizer | None = None
    copy_dtype: torch.dtype | None = None
    statistics: bool = False

    @property
    def keep_scale(self) -> float:
        """What dropout multiplies the kept elements by."""
        return 0.0 if self.dropout == 1 else 1 / (1 - self.dropout)

    def width(self, shape: tuple[int, ...]) -> int:
        """How many elements are normalised together."""
        return math.prod([shape[axis] for axis in self.axes]) // self.groups

    def row_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """The shape of one value per row, ready to broadcast."""
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(shape)])


class Operands(NamedTuple):
    """The tensors that a norm reads."""

    x: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    residual: Tensor | None = None
    gate: Tensor | None = None
    input_bias: Tensor | None = None
    fixed_scale: Tensor | None = None


class Results(NamedTuple):
    """The tensors that a norm writes. `spread` is the variance, or the reciprocal RMS."""

    y: Tensor
    total: Tensor | None = None
    copy: Tensor | None = None
    scale: Tensor | None = None
    mean: Tensor | None = None
    spread: Tensor | None = None
