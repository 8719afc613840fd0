"""Fitting a `Spec` to a recorded program, by comparing the two in float64."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from normswap import reference
from normswap.recognize.record import ACTIVATIONS, NATIVE, Program, Refusal
from normswap.spec import (
    Activate,
    Add,
    Gate,
    GateInput,
    Multiply,
    Normalize,
    Operands,
    Round,
    Spec,
    Stage,
    Times,
)
from normswap.torch_internals import unobserved

TOLERANCE = 1e-9
"""Far above float64's noise, and far below the 1 / width by which an unbiased variance differs."""
_HUGE = 1e12
"""An input scale at which no eps matters."""


class Solution(NamedTuple):
    """A spec, and which of the program's inputs are its weight and its bias."""

    spec: Spec
    weight: str | None
    bias: str | None


class Sample(NamedTuple):
    inputs: dict[str, Tensor]
    output: Tensor


class Rows(NamedTuple):
    axes: tuple[int, ...]
    groups: int
    per_channel: bool = False


@contextlib.contextmanager
def replaying() -> Iterator[None]:
    """The state in which programs are compared with formulas."""
    with unobserved(), torch.no_grad(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        try:
            yield
        except RuntimeError as error:
            raise Refusal(f"its operators could not be replayed ({error})") from None


def random_inputs(program: Program, generator: torch.Generator | None = None) -> dict[str, Tensor]:
    generator = generator or torch.Generator().manual_seed(0)
    return {
        name: torch.randn(view.shape, generator=generator, dtype=torch.float64)
        for name, view in program.inputs.items()
    }


def is_close(output: Tensor, expected: Tensor) -> bool:
    slack = TOLERANCE * float(expected.nan_to_num(0.0).abs().max())
    return torch.allclose(output, expected, rtol=0, atol=slack, equal_nan=True)


def activations(program: Program) -> list[Activate]:
    """The activations that a program may end in. A ReLU elsewhere is a kink that samples miss."""
    if program.count("relu"):
        is_last = program.count("relu") == 1 and program.computing_steps[-1].name == "relu"
        return [Activate("relu")] if is_last else []
    return [
        Activate(name)
        for name in reference.ACTIVATIONS
        if name != "relu" and program.count(*ACTIVATIONS)
    ]


def solve(program: Program) -> Solution:
    """Raises `Refusal` unless a spec matches on tiny, large, shifted and all-zero inputs."""
    with replaying():
        solution = _Fit(program).solve()
    return solution._replace(spec=_with_rounding(solution, program))


class _Fit:
    def __init__(self, program: Program) -> None:
        self.program, self.clamps = program, bool(program.count("clamp_min"))
        self.shape = tuple(program.inputs["x"].shape)
        self.parameters = [name for name in program.inputs if name not in ("x", "gate")]
        self.generator = torch.Generator().manual_seed(0)

    def solve(self) -> Solution:
        huge = self.sample(_HUGE, mean=0.5)
        shapes = [solution for solution in self.structures() if self.agrees(solution, huge)]
        if not shapes:
            other = {**huge.inputs, "x": self.sample(_HUGE).inputs["x"]}
            if torch.equal(self.program.replay(other)[0], huge.output):
                raise Refusal("its output does not depend on its input, as in a LayerNorm(1)")
            raise Refusal(
                "its formula is neither LayerNorm's nor RMSNorm's "
                "(an unbiased variance or an extra factor does this)"
            )
        samples = [self.sample(scale) for scale in (1e-3, 1e-6, 1e-9, 0.0, 1.0)]
        samples += [self.sample(1.0, mean=30), self.sample(1e4, parameter_scale=1e3)]
        for shape in shapes:
            assert shape.spec.normalize is not None
            width, numbers = shape.spec.width(self.shape), self.constants("x")
            # An eps may apply to the sum of squares, or to the length, instead of their mean.
            scaled = [n / (math.sqrt(width) if self.clamps else width) for n in numbers]
            for eps in dict.fromkeys([*numbers, *scaled]):
                normalize = dataclasses.replace(shape.spec.normalize, eps=eps)
                solution = shape._replace(spec=dataclasses.replace(shape.spec, normalize=normalize))
                size = abs(eps) if self.clamps else math.sqrt(abs(eps))
                telling = self.sample(size / math.sqrt(width) if normalize.to_unit_length else size)
                if all(self.agrees(solution, sample) for sample in (*samples, telling)):
                    return solution
        raise Refusal("it differs from a norm on small inputs, as with eps outside the root")

    def sample(self, scale: float, mean: float = 0.0, parameter_scale: float = 1.0) -> Sample:
        inputs = random_inputs(self.program, self.generator)
        inputs = {
            name: (t + mean) * scale if name == "x" else t * parameter_scale
            for name, t in inputs.items()
        }
        return Sample(inputs, self.program.replay(inputs)[0])

    def agrees(self, solution: Solution, sample: Sample) -> bool:
        weight, bias = [sample.inputs.get(name or "") for name in (solution.weight, solution.bias)]
        operands = Operands(sample.inputs["x"], weight, bias, gate=sample.inputs.get("gate"))
        # With statistics the formula is spelled out, and calls no norm that somebody has replaced.
        spec = dataclasses.replace(solution.spec, statistics=True)
        return is_close(sample.output, reference.run(spec, operands).y)

    def constants(self, source: str) -> list[float]:
        """The numbers that the program combines with values made from `source`, and zero."""
        numbers = [
            float(operand)
            for step in self.program.computing_steps
            if any(source in value.sources for value in step.values)
            for operand in step.operands
            if type(operand) in (int, float)
        ]
        return list(dict.fromkeys([*sorted(numbers), 0.0]))

    def structures(self) -> Iterator[Solution]:
        """Every spec that fits the program's shapes and operators, with eps left at zero."""
        rows = self.rows()
        # What a row of unit length may be multiplied by. `None` stands for a row of unit RMS.
        lengths: list[float | None] = [None]
        if self.clamps or self.program.count("sum"):
            lengths += filter(None, dict.fromkeys([1.0, *self.constants("x")]))
        centerings = [True] if rows.per_channel else [False] if self.clamps else [False, True]
        roles = itertools.permutations([*self.parameters, None, None][:2])
        for weight, bias in dict.fromkeys(roles):
            offsets = [0.0]
            if weight and not rows.per_channel:
                offsets = sorted(self.constants(weight), key=abs)
            for (before, after), centered, offset, length in itertools.product(
                self.gates(rows), centerings, offsets, lengths
            ):
                if centered and length:
                    continue
                factor = [Times(length)] if length and length != 1 else []
                affine: list[Stage] = [Multiply("weight", offset)] if weight else []
                affine += [Add("bias")] if bias else []
                normalize = Normalize(centered, 0.0, rows.groups, self.clamps, bool(length))
                epilogue = (*factor, *affine, *after)
                spec = Spec(rows.axes, torch.float64, before, normalize, epilogue, rows.per_channel)
                yield Solution(spec, weight, bias)

    def gates(self, rows: Rows) -> list[tuple[tuple[Stage, ...], tuple[Stage, ...]]]:
        """What may stand before the norm, and after its weight and bias."""
        smooth = not self.program.count("relu")
        if "gate" in self.program.inputs:
            gates = [
                (Gate(activation.function),)
                for activation in activations(self.program)
                if smooth and not rows.per_channel
            ]
            return [*[((), gate) for gate in gates], *[(gate, ()) for gate in gates]]
        endings: list[tuple[Stage, ...]] = [
            (activation,) for activation in activations(self.program)
        ]
        swish = [(GateInput(),)] if endings and smooth and not rows.per_channel else []
        return [((), ending) for ending in ([()] * smooth + swish + endings)]

    def rows(self) -> Rows:
        """Finds the axes and groups by perturbing one input element, to see which outputs move."""
        sizes = {math.prod(self.program.inputs[name].shape) for name in self.parameters}
        for step in self.program.steps:
            if step.name == "native_group_norm":
                if sizes - {self.shape[1]}:
                    break
                return Rows(tuple(range(1, len(self.shape))), step.args[6], per_channel=True)
        # A ReLU would hide the elements that stay negative.
        steps = [s._replace(op=Tensor.clone) if s.name == "relu" else s for s in self.program.steps]
        program, inputs = dataclasses.replace(self.program, steps=steps), self.sample(1.0).inputs
        before = program.replay(inputs)[0].clone()
        inputs["x"][(0,) * len(self.shape)] += 100
        moved = ((program.replay(inputs)[0] - before).abs() > 0).nonzero()
        spanned = [axis for axis in range(len(self.shape)) if moved[:, axis].any()]
        first, last = (spanned[0], spanned[-1]) if spanned else (len(self.shape) - 1,) * 2

        # A weight per head also spans the axes before the normalised one.
        while first > 0 and any(size > math.prod(self.shape[first : last + 1]) for size in sizes):
            first -= 1
        span, width = math.prod(self.shape[first : last + 1]), max(len(moved), 1)
        if width == 1 < span:
            raise Refusal("it takes no statistic of its input")
        if span % width or sizes - {span}:
            raise Refusal("its parameters do not have one element per normalised position")
        return Rows(tuple(range(first, last + 1)), span // width)


def _with_rounding(solution: Solution, program: Program) -> Spec:
    """Adds the output's dtype and layout, and the roundings on the way to the weight."""
    normed = weight = None
    for step in program.computing_steps:
        scales = [value for value in step.values if value.sources == {solution.weight}]
        others = [value for value in step.values if "x" in value.sources]
        if scales and others:
            weight = scales[0].precision
            # Value 0 is the input itself, and 1 its origin: that product is not yet normalised.
            if step.name not in NATIVE and others[0].origin != 1:
                normed = others[0].precision
            break
    epilogue: list[Stage] = []
    for stage in solution.spec.epilogue:
        if isinstance(stage, Multiply):
            is_exact = not stage.offset and weight == program.inputs[solution.weight or ""].dtype
            if weight and weight.itemsize < 4 and not is_exact and not solution.spec.per_channel:
                stage = dataclasses.replace(stage, rounding=weight)
            if normed and normed.itemsize < 4 and not solution.spec.per_channel:
                epilogue.append(Round(normed))
        epilogue.append(stage)
    (output,) = program.outputs
    return dataclasses.replace(
        solution.spec, epilogue=tuple(epilogue), out_dtype=output.dtype, layout=output.layout
    )
