"""A spec's stages and numbers, in the form that kernels take."""

from __future__ import annotations

import dataclasses
import functools
from collections import namedtuple
from collections.abc import Iterable, Mapping
from typing import Any, Literal, NamedTuple

import torch

from normswap.kernels import stages as kernel_stages
from normswap.kernels.jit import static
from normswap.launch.compile import TRITON_DTYPES
from normswap.spec import (
    DIFFERENTIABLE,
    PER,
    Activate,
    Operands,
    Per,
    Quantizer,
    Results,
    Round,
    Spec,
    Stage,
)

GRADIENTS = {name: f"d{name}" for name in (*DIFFERENTIABLE, "y", "residual_out")}
SCRATCH = ("partials", "shares", "statistics", "coefficients")
IO = namedtuple("IO", [*Operands._fields, *Results._fields, *GRADIENTS.values(), *SCRATCH])  # type: ignore[misc]
"""A place for each tensor that any kernel may take."""

NO_QUANT = Quantizer(torch.int8, "none", 1.0, 0.0, 0.0)  # type: ignore[arg-type]

Gradient = Literal["none", "stored", "summed"]


@dataclasses.dataclass(frozen=True)
class Link:
    """A stage in a kernel.

    Attributes:
        stage: the spec's, without its floats and with Triton's dtypes.
        number: its place in `Numbers.stages`.
        source: how its operand is read. "shared" is the same for all rows of a group.
        slot: the operand's place in `IO`.
        gradient: what becomes of the operand's gradient.
        gradient_slot: that gradient's place in `IO` if it is stored, else among the sums.
        code: changes with the stage's source, which Triton's cache on disk would not see.
    """

    forward: Any
    backward: Any
    stage: Stage
    number: int
    source: Literal["none", "rows", "shared", "cos_sin", "random", "input"]
    slot: int
    gradient: Gradient
    gradient_slot: int
    code: str


class Numbers(NamedTuple):
    """What can change without a new compilation."""

    eps: float
    factor: float
    low: float
    high: float
    stages: tuple[Any, ...]


class Links(NamedTuple):
    prologue: Any
    epilogue: Any


def link(
    spec: Spec, present: Iterable[str], shared: Iterable[str], gradients: Mapping[str, Gradient]
) -> Links:
    """`present` and `shared` name operands. The sums are in the order of `gradients`."""
    return _link(
        spec.prologue,
        spec.epilogue,
        frozenset(present),
        frozenset(shared),
        tuple(gradients.items()),
    )


@functools.lru_cache(maxsize=1024)
def _link(
    prologue: tuple[Stage, ...],
    epilogue: tuple[Stage, ...],
    present: frozenset[str],
    shared: frozenset[str],
    gradients: tuple[tuple[str, Gradient], ...],
) -> Links:
    summed, links = [name for name, gradient in gradients if gradient == "summed"], []
    for number, stage in enumerate(prologue + epilogue):
        name = stage.operands[0] if stage.operands else ""
        source: Any = "none"
        if name == "x":
            source = "input"
        elif name in present:
            special = {Per.TABLE: "cos_sin", Per.CALL: "random"}.get(PER[name])
            source = special or ("shared" if name in shared else "rows")
        gradient = dict(gradients).get(name, "none")
        slot = IO._fields.index(name or "x")
        gradient_slot = IO._fields.index(GRADIENTS[name]) if gradient == "stored" else 0
        if gradient == "summed":
            gradient_slot = summed.index(name)
        kernel = getattr(kernel_stages, type(stage).__name__)
        if isinstance(stage, Round) and Activate("relu") in (prologue + epilogue)[number:]:
            kernel = kernel_stages.RoundBeforeRelu
        functions = kernel.forward, kernel.backward
        code = "".join(getattr(function, "cache_key", "")[:8] for function in functions)
        places: list[Any] = [
            static(number),
            source,
            static(slot),
            gradient,
            static(gradient_slot),
            code,
        ]
        links.append(static(Link(*functions, static(_settings(stage)), *places)))
    return Links(static(tuple(links[: len(prologue)])), static(tuple(links[len(prologue) :])))


def numbers(spec: Spec) -> Numbers:
    quant, eps = spec.quant or NO_QUANT, spec.normalize.eps if spec.normalize else 0
    eps, factor, low, high = map(float, (eps, quant.factor, quant.low, quant.high))
    # Triton cannot pass an empty tuple.
    return Numbers(eps, factor, low, high, (*map(_floats, spec.stages), None))


def _float_fields(stage: Stage) -> list[dataclasses.Field[Any]]:
    return [field for field in dataclasses.fields(stage) if field.type == "float"]


def _floats(stage: Stage) -> tuple[Any, ...] | None:
    values = {
        field.name: None if value == field.default else float(value)
        for field in _float_fields(stage)
        for value in [getattr(stage, field.name)]
    }
    return record(tuple(values))(**values) if values else None


@functools.cache
def record(names: tuple[str, ...]) -> Any:
    return namedtuple("Record", names)


def _settings(stage: Stage) -> Stage:
    changes: dict[str, Any] = {field.name: None for field in _float_fields(stage)}
    changes |= {n: TRITON_DTYPES[v] for n, v in vars(stage).items() if isinstance(v, torch.dtype)}
    changes |= {name: static(value) for name, value in vars(stage).items() if type(value) is str}
    return dataclasses.replace(stage, **changes)
