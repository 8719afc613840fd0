"""Recognising an activation, be it a module or a function, by what it computes."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap import reference
from normswap.layout import TensorMeta, TensorMetas
from normswap.reasons import Outcome
from normswap.recognize import fit, formulas
from normswap.recognize.guard import ROOT
from normswap.recognize.record import ACTIVATION, Program, Refusal
from normswap.recognize.sandbox import Sandbox
from normswap.runtime.backend import PLANNING
from normswap.runtime.modes import autocast_dtype
from normswap.spec import FLOAT_DTYPES, Activate

_EXAMPLE = TensorMeta((2, 3, 64), (), torch.float32, torch.device("cpu"))


class SolvedActivation(NamedTuple):
    """An activation, the dtype that it returns, and whether it keeps its input for the backward."""

    stage: Activate
    dtype: torch.dtype
    saves_input: bool


class ActivationFormula(formulas.Formula):
    """Its root is the callee in a tuple. A module's own hooks are for the caller to look at."""

    operators = 0
    """How many the original runs."""

    def __init__(self) -> None:
        super().__init__()
        self._outcomes: dict[torch.dtype, Outcome] = {}

    def why_not(self, callee: object, dtype: torch.dtype = torch.float32) -> Outcome:
        """Why no kernel computes it for an input of this dtype."""
        if dtype not in self._outcomes:
            try:
                with PLANNING:
                    self.solve_call(callee, _EXAMPLE._replace(dtype=dtype))
                self._outcomes[dtype] = None
            except Refusal as refusal:
                self._outcomes[dtype] = refusal.fallback
        return self._outcomes[dtype]

    def solve_call(self, callee: object, x: TensorMeta) -> SolvedActivation:
        if x.dtype not in FLOAT_DTYPES:
            raise Refusal("its input is not a floating-point tensor")
        small = x._replace(shape=(*[2] * (len(x.shape) - 1), 64)).dense()
        trained = formulas.all_trained({"x": small})

        def code(box: Sandbox, tensors: dict[str, Tensor]) -> Any:
            if isinstance(callee, nn.Module):
                return box.forward(callee, f"{ROOT}[0]", tensors["x"])
            return box.admit(callee, f"{ROOT}[0]")(tensors["x"])

        def record(inputs: TensorMetas) -> Program:
            return self.record((callee,), code, inputs, ACTIVATION)

        def solve() -> tuple[Activate, torch.dtype]:
            with torch.enable_grad():
                program = record(trained)
            self.operators = len(program.computing_steps)
            if program.reads_sizes:
                raise Refusal("it looks at its input's size")
            with fit.replaying():
                base = fit.random_inputs(program)["x"]
                samples = [
                    (x, program.replay({"x": x})[0]) for x in (base * s for s in (0.01, 1, 8, 1e6))
                ]
                for stage in fit.activations(program):
                    formula = reference.ACTIVATIONS[stage.function]
                    if all(fit.is_close(y, formula(x)) for x, y in samples):
                        return stage, program.outputs[0].dtype
            raise Refusal("it is none of SiLU, GELU, sigmoid and ReLU")

        stage, dtype = self.solved((trained["x"], autocast_dtype(x.device.type)), solve)
        return SolvedActivation(stage, dtype, bool(self.saved({"x": small}, record)))


_formulas: list[ActivationFormula] = []


def recognize(callee: object) -> ActivationFormula:
    return formulas.find(_formulas, (callee,), ActivationFormula, probe=lambda f: f.why_not(callee))
