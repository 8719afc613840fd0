"""Recognising the gate between the two matmuls of a mixture's experts by what it computes.

Samples may miss a clamp that is rarely reached. So each clamp and ReLU must read one of
the formula's own intermediate values, and the samples reach past every bound.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from normswap import reference
from normswap.experts import interface
from normswap.experts.gate import ExpertGate, GateNumbers, expert_gate
from normswap.layout import TensorMeta
from normswap.reasons import Fallback
from normswap.recognize import fit, formulas
from normswap.recognize.guard import ROOT
from normswap.recognize.record import GATE, Operation, Output, Program, Refusal
from normswap.recognize.sandbox import Sandbox
from normswap.runtime.backend import PLANNING
from normswap.runtime.modes import autocast_dtype

_PRIMES = (7, 11, 13, 17, 19, 23, 29, 31)
_KINKS = ("clamp", "clamp_max", "relu")
_BOUNDED = 3
"""Where `expert_gate` returns the input of the activation."""
_UNKNOWN = "it is no known activation of one half times the other, with clamps and an offset"


class GateFormula(formulas.Formula):
    def solve_call(self, module: Any, row: TensorMeta) -> ExpertGate | Fallback:
        def solve() -> ExpertGate:
            with PLANNING, torch.enable_grad():
                program = self._record(module, row)
            with fit.replaying():
                return _fit(program)

        try:
            return self.solved((row, autocast_dtype(row.device.type)), solve)
        except Refusal as refusal:
            return refusal.fallback

    def _record(self, module: Any, row: TensorMeta) -> Program:
        def code(box: Sandbox, tensors: dict[str, Tensor]) -> Any:
            return interface.apply_gate(box.admit(module, ROOT), tensors["x"])

        (width,) = row.shape
        # The number of rows is a prime that tells their axis from the other.
        rows = next(prime for prime in _PRIMES if width % prime)
        shapes = {"result": (rows, width // (1 + module.has_gate)), "x": (rows, width)}
        inputs = {name: row._replace(shape=shape).dense() for name, shape in shapes.items()}
        grammar = GATE._replace(row_sizes=(rows,))
        program = self.record(module, code, formulas.all_trained(inputs), grammar)
        if program.reads_sizes:
            raise Refusal("it looks at the number of its rows")
        return program


_formulas: list[GateFormula] = []


def solve(module: nn.Module, row: TensorMeta) -> ExpertGate | Fallback:
    """The gate that `module` applies to rows like this one, or why it is not known."""
    formula = formulas.find(
        _formulas, module, GateFormula, probe=lambda f: f.solve_call(module, row)
    )
    return formula.solve_call(module, row)


def _fit(program: Program) -> ExpertGate:
    kinks = [step for step in program.steps if step.name in _KINKS]
    bounds = [abs(n) for step in kinks for n in _bounds(step) if n is not None and math.isfinite(n)]
    reads = [Output(step.values[0], torch.float64, None) for step in kinks]
    watched = dataclasses.replace(program, outputs=[*program.outputs, *reads])
    inputs, samples = fit.random_inputs(program), []
    for scale in (1, 0.01, 8, 1e6, *[2 * bound for bound in bounds]):
        x = inputs["x"] * scale
        samples.append((x, *watched.replay(inputs | {"x": x})))

    def fits(gate: ExpertGate, places: list[int]) -> bool:
        for x, *found in samples:
            values = expert_gate(gate, x)
            if not all(fit.is_close(v, values[i]) for v, i in zip(found, places, strict=True)):
                return False
        return True

    for gate, places in _candidates(program, kinks):
        if fits(gate, [-1, *places]):
            return gate
    raise Refusal(_UNKNOWN)


def _bounds(step: Operation) -> tuple[float | None, float | None]:
    given = [None] * (step.name == "clamp_max") + [*step.args[1:], None, None]
    low, high = step.kwargs.get("min", given[0]), step.kwargs.get("max", given[1])
    if not all(n is None or isinstance(n, int | float) for n in (low, high)):
        raise Refusal("it clamps to a tensor")
    if not (-math.inf if low is None else low) <= (math.inf if high is None else high):
        raise Refusal(_UNKNOWN)
    return None if low is None else float(low), None if high is None else float(high)


def _constants(program: Program, *names: str) -> list[float]:
    steps = [step for step in program.steps if step.name in names]
    return [float(n) for step in steps for n in step.args if isinstance(n, int | float)]


def _candidates(program: Program, kinks: list[Operation]) -> Iterator[tuple[ExpertGate, list[int]]]:
    """Each with the place that each kink reads, among the values of `expert_gate`."""
    is_whole = program.inputs["x"].shape == program.inputs["result"].shape
    layouts = list(itertools.product(("halves", "interleaved"), (False, True)))
    clamps = [step for step in kinks if step.name != "relu"]
    functions: list[tuple[str, float | None]] = [("relu", None), ("relu2", None)]
    if len(clamps) == len(kinks):
        functions = [(name, None) for name in reference.ACTIVATIONS if name != "relu"]
        functions += [("silu", alpha) for alpha in _constants(program, "mul")]
    offsets = [None, *_constants(program, "add"), *[-n for n in _constants(program, "sub")]]
    names = ("gate", "result") if is_whole else ("gate", "result", "up")
    for (layout, is_up_first), (function, alpha), offset, clamped in itertools.product(
        [("whole", False)] if is_whole else layouts,
        functions,
        [None] if is_whole else offsets,
        itertools.permutations(range(len(names)), len(clamps)),
    ):
        numbers, due = {"alpha": alpha, "offset": offset}, iter(clamped)
        for step, place in zip(clamps, clamped, strict=True):
            numbers[f"{names[place]}_low"], numbers[f"{names[place]}_high"] = _bounds(step)
        places = [_BOUNDED if s.name == "relu" else next(due) for s in kinks]
        yield ExpertGate(layout, function, is_up_first, GateNumbers(**numbers)), places
