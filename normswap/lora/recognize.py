"""Checking that a LoRA layer's own `forward` computes `base(x) + B(A(dropout(x))) * scale`.

It runs in the sandbox. What `peft.active_adapter` reads on each call is given, and each of the four
parts is a stand-in that notes its input. All else that the code reads becomes the formula's guard.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from normswap.layout import TensorMeta
from normswap.lora import peft
from normswap.recognize import fit, formulas
from normswap.recognize.guard import ROOT
from normswap.recognize.modules import original_class
from normswap.recognize.record import ARITHMETIC, Program, Refusal
from normswap.recognize.sandbox import Sandbox
from normswap.runtime.backend import PLANNING
from normswap.runtime.modes import autocast_dtype

_OTHER_FORMULA = "its forward does not compute `base(x) + B(A(dropout(x))) * scale`"
_PARTS = ("base", "dropout", "a", "b")
"""In the order of their calls. Each also names the input that stands for its result."""
_SCALE = math.e / 2
"""No constant in real code equals it, so a formula that holds for it holds for every scale."""


class _Scale:
    """Stands in for the scale, whose value the code must not find out."""

    __class__ = float  # type: ignore[assignment]

    def __init__(self, box: Sandbox) -> None:
        self._box = box

    def __mul__(self, other: object) -> Tensor:
        return other * _SCALE if isinstance(other, Tensor) else self._refuse()

    def _refuse(self, *others: object) -> NoReturn:
        self._box.refuse("its forward does more with the scale than multiply a tensor by it")

    __rmul__ = __mul__
    __eq__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __bool__ = __float__ = __hash__ = __repr__ = _refuse


class _Part(peft.StandIn):
    """Layers with parts of any class share a formula, so the code must not find out which."""

    @property  # type: ignore[misc]
    def __class__(self) -> NoReturn:  # type: ignore[override]
        box: Sandbox = self._box
        box.refuse("its forward looks at the class of one of its parts")


class AdapterCall(NamedTuple):
    """What the code may branch on. The dtypes are those of A's weight and of two parts' results."""

    name: str
    x: TensorMeta
    weight: torch.dtype
    base: torch.dtype
    product: torch.dtype


class Dtypes(NamedTuple):
    dropout: torch.dtype
    result: torch.dtype


class AdapterFormula(formulas.Formula):
    def solve_call(self, layer: nn.Module, call: AdapterCall) -> Dtypes:
        """Raises `Refusal` for any other formula, also if it is only that of disabled adapters."""
        x = call.x._replace(shape=(2,) * len(call.x.shape), requires_grad=True).dense()
        call = call._replace(x=x)

        def solve() -> Dtypes:
            with PLANNING, torch.enable_grad():
                enabled, disabled = [self._record(layer, call, flag) for flag in (False, True)]
            _require(disabled, ("x",), scale=0)
            _require(enabled, ("x", "x", "dropout", "a"), _SCALE)
            return Dtypes(enabled.outputs[2].dtype, enabled.outputs[0].dtype)

        autocast = autocast_dtype(x.device.type), torch.is_autocast_enabled()
        return self.solved((call, autocast), solve)

    def _record(self, layer: nn.Module, call: AdapterCall, is_disabled: bool) -> Program:
        """The outputs are the result, and then what each part was given."""
        due = _PARTS[:1] if is_disabled else _PARTS

        def modes() -> object:
            return autocast_dtype(call.x.device.type), torch.is_grad_enabled()

        def code(box: Sandbox, tensors: dict[str, Tensor]) -> Any:
            calls: list[tuple[str, Tensor]] = []
            at_entry = modes()

            def stand_in(part: str, module: nn.Module, source: str) -> peft.StandIn:
                def run(x: Tensor) -> Tensor:
                    if modes() != at_entry:
                        box.refuse("its forward changes autocast or the grad mode for a part")
                    calls.append((part, x))
                    return tensors[part].to(x.dtype if part == "dropout" else None, copy=True)

                own = {"weight": tensors["weight"]} if part == "a" else {}
                return _Part(run, lambda: box.admit(module, source), _box=box, **own)

            parts: dict[str, Callable[..., Any]] = {p: partial(stand_in, p) for p in _PARTS}
            state = call.name, _Scale(box), is_disabled
            box.given |= peft.sandbox_values(layer, *state, parts, box.refuse)
            result = box.forward(layer, ROOT, tensors["x"])
            if tuple(part for part, _ in calls) != due:
                raise Refusal(_OTHER_FORMULA)
            return result, *[x for _, x in calls]

        dtypes = {"x": call.x.dtype, "base": call.base, "dropout": call.x.dtype}
        dtypes |= {"a": call.product, "b": call.product, "weight": call.weight}
        inputs = {name: call.x.dense(dtype=dtype) for name, dtype in dtypes.items()}
        grammar = ARITHMETIC._replace(kind="LoRA layer", row_sizes=(2,))
        return self.record(layer, code, inputs, grammar, count=1 + len(due))


def _require(program: Program, sources: tuple[str, ...], scale: float) -> None:
    """Each part gets the input of this name, and the result is `base + b * scale`."""
    if program.reads_sizes:
        raise Refusal("its forward looks at a tensor's size")
    for part, output, name in zip(_PARTS, program.outputs[1:], sources, strict=False):
        dtype = program.inputs[name].dtype
        is_rounded = output.value.precision not in (dtype, output.dtype)
        is_cast = part in ("base", "b") and output.dtype is not dtype
        if is_cast or (is_rounded and part != "a"):
            raise Refusal(_OTHER_FORMULA)
    with fit.replaying():
        inputs = fit.random_inputs(program)
        expected = [inputs["base"] + inputs["b"] * scale, *[inputs[name] for name in sources]]
        if not all(map(fit.is_close, program.replay(inputs), expected)):
            raise Refusal(_OTHER_FORMULA)


_formulas: weakref.WeakKeyDictionary[type, list[AdapterFormula]] = weakref.WeakKeyDictionary()


def example(name: str) -> AdapterCall:
    x = TensorMeta((2, 2), (), torch.float32, torch.device("cpu"))
    return AdapterCall(name, x, x.dtype, x.dtype, x.dtype)


def recognize(layer: nn.Module, name: str) -> AdapterFormula:
    """The formula whose guard holds for `layer`, of which `name` is an adapter."""
    with PLANNING:
        known = _formulas.setdefault(original_class(layer), [])
        return formulas.find(
            known, layer, AdapterFormula, probe=lambda f: f.solve_call(layer, example(name))
        )
