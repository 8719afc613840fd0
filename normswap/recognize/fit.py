"""Solving a recorded program for the `NormSpec` that computes the same."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normswap import reference
from normswap.recognize.record import NATIVE, Program, Refusal
from normswap.spec import NormSpec, Operands
from normswap.torch_internals import unobserved

TOLERANCE = 1e-9
"""Far above float64's noise, and far below the 1 / width by which an unbiased variance differs."""
_HUGE = 1e12
"""An input scale at which no eps matters."""


class Solution(NamedTuple):
    """A spec, and which of the module's tensors are its weight and its bias."""

    spec: NormSpec
    weight: str | None
    bias: str | None


def solve(program: Program) -> Solution:
    """Raises `Refusal` unless a spec matches on tiny, large, shifted and all-zero inputs."""
    with unobserved(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        try:
            solution = _Fit(program).solve()
        except RuntimeError as error:
            raise Refusal(f"its operators could not be replayed ({error})") from None
    return solution._replace(spec=_with_rounding(solution, program))


class _Fit:
    def __init__(self, program: Program) -> None:
        self.program = program
        self.shape = tuple(program.inputs["x"].shape)
        self.parameters = [name for name in program.inputs if name not in ("x", "gate")]
        self.generator = torch.Generator().manual_seed(0)

    def solve(self) -> Solution:
        huge = self.sample(_HUGE, mean=0.5)
        shapes = [s for s in self.structures() if self.agrees(s, *huge)]
        if not shapes:
            other = {**huge[0], "x": self.sample(_HUGE)[0]["x"]}
            if torch.equal(self.program.replay(other), huge[1]):
                raise Refusal("its output does not depend on its input, as in a LayerNorm(1)")
            raise Refusal(
                "its formula is neither LayerNorm's nor RMSNorm's "
                "(an unbiased variance, a sum for the mean or an extra factor does this)"
            )
        samples = [self.sample(scale) for scale in (1e-3, 1e-6, 1e-9, 0.0, 1.0)]
        samples += [self.sample(1.0, mean=30), self.sample(1e4, parameter_scale=1e3)]
        for shape in shapes:
            for eps in self.constants({"x"}, shape.spec.width(self.shape)):
                solution = shape._replace(spec=dataclasses.replace(shape.spec, eps=eps))
                if eps >= 0 and all(self.agrees(solution, *sample) for sample in samples):
                    if self.agrees(solution, *self.sample(math.sqrt(eps))):
                        return solution
        raise Refusal("it differs from a norm on small inputs, as with eps outside the root")

    def sample(
        self, scale: float, mean: float = 0.0, parameter_scale: float = 1.0
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Random inputs, and the program's output for them."""
        inputs = {
            name: torch.randn(v.shape, generator=self.generator, dtype=torch.float64, device="cpu")
            * (1.0 if name == "x" else parameter_scale)
            for name, v in self.program.inputs.items()
        }
        inputs["x"] = (inputs["x"] + mean) * scale
        return inputs, self.program.replay(inputs)

    def agrees(self, solution: Solution, inputs: dict[str, Tensor], output: Tensor) -> bool:
        weight, bias = [inputs.get(name or "") for name in solution[1:]]
        operands = Operands(inputs["x"], weight, bias, gate=inputs.get("gate"))
        expected = reference.norm(solution.spec, operands).y
        slack = TOLERANCE * float(expected.nan_to_num(0.0).abs().max())
        return torch.allclose(output, expected, rtol=0, atol=slack, equal_nan=True)

    def constants(self, sources: set[str], width: int = 1) -> list[float]:
        """Zero, and the numbers that the program combines with values made from `sources`."""
        numbers = [
            float(operand)
            for step in self.program.computing_steps
            if any(value.sources & sources for value in step.values)
            for operand in step.operands
            if type(operand) in (int, float)
        ]
        # An eps may be added to the sum of squares instead of their mean.
        return list(dict.fromkeys([*sorted(numbers), *[n / width for n in numbers], 0.0]))

    def structures(self) -> Iterator[Solution]:
        """Every spec that fits the program's shapes, with eps left at zero."""
        axes, groups = self.rows()
        gates: list[Any] = [("none", "silu"), ("self", "silu")]
        if "gate" in self.program.inputs:
            gates = list(itertools.product(("after", "before"), ("silu", "sigmoid")))
        names = [*self.parameters, None, None][:2]
        for weight, bias in dict.fromkeys(itertools.permutations(names)):
            offsets = sorted({0.0, *self.constants({weight})}, key=abs) if weight else [0.0]
            for (gate, activation), centered, offset in itertools.product(
                gates, (False, True), offsets
            ):
                spec = NormSpec(
                    centered, axes, 0.0, torch.float64, groups, offset, gate, activation
                )
                yield Solution(spec, weight, bias)

    def rows(self) -> tuple[tuple[int, ...], int]:
        """The axes and groups, from which outputs move when the first input element does."""
        inputs, before = self.sample(1.0)
        inputs["x"][(0,) * len(self.shape)] += 100
        moved = ((self.program.replay(inputs) - before).abs() > 0).nonzero()
        spanned = [axis for axis in range(len(self.shape)) if moved[:, axis].any()]
        first, last = (spanned[0], spanned[-1]) if spanned else (len(self.shape) - 1,) * 2

        sizes = {math.prod(self.program.inputs[name].shape) for name in self.parameters}
        # A weight per head also spans the axes before the normalised one.
        while first > 0 and any(size > math.prod(self.shape[first : last + 1]) for size in sizes):
            first -= 1
        span, width = math.prod(self.shape[first : last + 1]), max(len(moved), 1)
        if width == 1 < span:
            raise Refusal("it takes no statistic of its input")
        if span % width or sizes - {span}:
            raise Refusal("its parameters do not have one element per normalised position")
        return tuple(range(first, last + 1)), span // width


def _with_rounding(solution: Solution, program: Program) -> NormSpec:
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
    weight_dtype = program.inputs[solution.weight].dtype if solution.weight else None
    if weight == weight_dtype and not solution.spec.weight_offset:
        weight = None
    return dataclasses.replace(
        solution.spec,
        out_dtype=program.out_dtype,
        layout=program.layout,
        round_normed=normed if normed and normed.itemsize < 4 else None,
        round_weight=weight if weight and weight.itemsize < 4 else None,
    )
