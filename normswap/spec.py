"""Plain data: what a call computes, what it takes and returns, and which back end runs it."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal, NamedTuple, get_type_hints

import torch
from torch import Tensor

FLOAT_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
QUANT_BOUNDS = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}

Activation = Literal["silu", "sigmoid", "gelu", "gelu_tanh", "relu"]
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


class Per(enum.Enum):
    """How an operand lines up with the input."""

    ELEMENT = "it has the input's shape, or broadcasts to it"
    COLUMN = "it spans `Spec.parameter_axes`"
    TABLE = "it is a rotation's table, laid out as `Rotate` says; it gets no gradient"
    CALL = "it is one number"


class Operands(NamedTuple):
    """The tensors that a call reads. Plans, kernels and autograd take their slots from here."""

    x: Annotated[Tensor, Per.ELEMENT]
    weight: Annotated[Tensor | None, Per.COLUMN] = None
    bias: Annotated[Tensor | None, Per.COLUMN] = None
    residual: Annotated[Tensor | None, Per.ELEMENT] = None
    gate: Annotated[Tensor | None, Per.ELEMENT] = None
    cos: Annotated[Tensor | None, Per.TABLE] = None
    sin: Annotated[Tensor | None, Per.TABLE] = None
    scale: Annotated[Tensor | None, Per.ELEMENT] = None
    shift: Annotated[Tensor | None, Per.ELEMENT] = None
    branch_gate: Annotated[Tensor | None, Per.ELEMENT] = None
    input_bias: Annotated[Tensor | None, Per.COLUMN] = None
    fixed_scale: Annotated[Tensor | None, Per.CALL] = None
    seed: Annotated[Tensor | None, Per.CALL] = None


PER: dict[str, Per] = {
    name: hint.__metadata__[0]
    for name, hint in get_type_hints(Operands, include_extras=True).items()
}
DIFFERENTIABLE = tuple(name for name, per in PER.items() if per in (Per.ELEMENT, Per.COLUMN))


class Results(NamedTuple):
    """The tensors that a call writes. Only `y` and `residual_out` carry a gradient.

    Attributes:
        residual_out: what the prologue made of the input.
        rstd: each row's reciprocal RMS. A LayerNorm writes its variance here, as Paddle's does.
    """

    y: Tensor
    residual_out: Tensor | None = None
    quant_scale: Tensor | None = None
    mean: Tensor | None = None
    rstd: Tensor | None = None


@dataclass(frozen=True)
class Stage:
    """One element-wise step. `reference.py` has its formula, `kernels/stages.py` its kernel code.

    A float field that differs from its default is a run-time argument, so a new value needs no
    recompilation. The kernel is specialised on all other fields.
    """

    reads_value: ClassVar[bool] = False
    """Whether its backward needs the value that came in."""
    reads_operand: ClassVar[bool] = True
    """Whether its backward needs its operands."""
    keeps_zero: ClassVar[bool] = True
    """Whether it gives zero where the value and its operands are zero."""
    registers: ClassVar[int] = 1
    """Values per element that it keeps in registers, which the choice of a tile depends on."""

    @property
    def operands(self) -> tuple[str, ...]:
        return (self.operand,) if hasattr(self, "operand") else ()


@dataclass(frozen=True)
class Round(Stage):
    """Keeps only the precision of `dtype`, where the replaced code did."""

    dtype: torch.dtype
    registers = 0


@dataclass(frozen=True)
class Add(Stage):
    """`value + factor * operand`, with the product rounded to `rounding`."""

    operand: str
    factor: float = 1.0
    rounding: torch.dtype | None = None
    reads_operand = False
    registers = 0


@dataclass(frozen=True)
class Multiply(Stage):
    """`value * (offset + operand)`, with the sum rounded to `rounding`."""

    operand: str
    offset: float = 0.0
    rounding: torch.dtype | None = None
    reads_value = True


@dataclass(frozen=True)
class Times(Stage):
    """`value * factor`."""

    factor: float
    registers = 0


@dataclass(frozen=True)
class Activate(Stage):
    """`function(value)`."""

    function: Activation
    reads_value = True
    keeps_zero = False


@dataclass(frozen=True)
class Gate(Stage):
    """`value * function(gate)`."""

    function: Activation
    operand = "gate"
    reads_value = True


@dataclass(frozen=True)
class GateInput(Stage):
    """`input * sigmoid(value)`, where `input` is what the norm was given."""

    operand = "x"
    reads_value = True


@dataclass(frozen=True)
class Dropout(Stage):
    """Zeroes elements with this probability, and multiplies the others by `keep_scale`."""

    probability: float
    keep_scale: float
    operand = "seed"


@dataclass(frozen=True)
class Rotate(Stage):
    """A rotary embedding: `value * cos + rotate_half(value) * sin`.

    `rotate_half` turns each pair (a, b) to (-b, a).

    Attributes:
        head: the size of the last axis.
        rotary_dim: how many of its elements are rotated, from the first on.
        pairing: a pair has one element in each of those elements' "halves", or is "interleaved":
            two neighbours. "unzipped" reads neighbours and writes halves.
        per_pair: the tables have one column for each pair, rather than for each element.
        backwards: the pair turns to (b, -a).
        table_axes: the input's axis for each axis of the tables but their last.
    """

    head: int
    rotary_dim: int
    pairing: Literal["halves", "interleaved", "unzipped"]
    per_pair: bool
    backwards: bool
    table_axes: tuple[int, ...]

    @property
    def operands(self) -> tuple[str, ...]:
        return ("cos", "sin")

    @property
    def run(self) -> int:
        """The longest power-of-two run of columns whose partners form such a run too."""
        span = self.rotary_dim if self.pairing == "interleaved" else self.rotary_dim // 2
        return math.gcd(self.head, span, 256)


@dataclass(frozen=True)
class Normalize:
    """Divides each row by its RMS.

    Attributes:
        centered: subtract the mean first (LayerNorm) or not (RMSNorm).
        groups: the axes, flattened, are cut into this many rows.
        clamps: divide by `max(RMS, eps)`, instead of adding `eps` under the root.
        to_unit_length: the squares are summed, not averaged. Only without `centered`.
    """

    centered: bool
    eps: float
    groups: int = 1
    clamps: bool = False
    to_unit_length: bool = False


@dataclass(frozen=True)
class Spec:
    """What one call computes: `prologue → normalize → epilogue`. `reference.run` spells it out.

    Attributes:
        axes: the non-negative axes that form a row, outermost first.
        per_channel: parameters span only the first of `axes`, as GroupNorm's do.
        layout: the output's axes from the outermost in memory; `None` is contiguous.
        residual_dtype: also return the prologue's result, in this dtype.
        statistics: also return each row's mean and variance, or its reciprocal RMS.
    """

    axes: tuple[int, ...]
    out_dtype: torch.dtype
    prologue: tuple[Stage, ...] = ()
    normalize: Normalize | None = None
    epilogue: tuple[Stage, ...] = ()
    per_channel: bool = False
    layout: tuple[int, ...] | None = None
    residual_dtype: torch.dtype | None = None
    quant: Quantizer | None = None
    statistics: bool = False

    @property
    def stages(self) -> tuple[Stage, ...]:
        return self.prologue + self.epilogue

    @property
    def groups(self) -> int:
        return self.normalize.groups if self.normalize else 1

    @property
    def parameter_axes(self) -> tuple[int, ...]:
        return self.axes[:1] if self.per_channel else self.axes

    @property
    def rotation(self) -> Rotate | None:
        return next((stage for stage in self.epilogue if isinstance(stage, Rotate)), None)

    @property
    def saved(self) -> set[str]:
        """The operands that the backward reads, and "residual_out" if it starts from that."""
        saturates = self.quant is not None and self.quant.fake and self.quant.scaling != "row"
        names, needs_input = _read_in_backward(self.epilogue, saturates)
        names.discard("x")
        needs_input |= self.normalize is not None
        earlier, needs_x = _read_in_backward(self.prologue, needs_input and not self.residual_dtype)
        flags = {
            "x": needs_x,
            "residual_out": needs_input and self.residual_dtype,
            "fixed_scale": saturates,
        }
        return names | earlier | {name for name, is_read in flags.items() if is_read}

    def width(self, shape: Sequence[int]) -> int:
        """How many elements a row has."""
        return math.prod([shape[axis] for axis in self.axes]) // self.groups

    def compute_dtype(self, input_dtype: torch.dtype) -> torch.dtype:
        """The dtype of a kernel's arithmetic and accumulators."""
        is_double = torch.float64 in (self.residual_dtype or input_dtype, self.out_dtype)
        return torch.float64 if is_double else torch.float32

    def row_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of one value per row, ready to broadcast."""
        return tuple([1 if axis in self.axes else size for axis, size in enumerate(shape)])


def _read_in_backward(stages: Sequence[Stage], needs_value: bool) -> tuple[set[str], bool]:
    """The operands that these stages' backward reads, and whether it needs their input."""
    names: set[str] = set()
    for stage in reversed(stages):
        # A value that a later stage needs is computed again, from every operand before it.
        if stage.reads_operand or needs_value:
            names.update(stage.operands)
        needs_value |= stage.reads_value
    return names, needs_value
