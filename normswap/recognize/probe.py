"""Recognising a norm, be it a module or a function call, by what it computes."""

from __future__ import annotations

import dataclasses
import inspect
import itertools
import math
import weakref
from collections.abc import Iterable, Iterator
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap.layout import TensorMeta, TensorMetas
from normswap.recognize import formulas, lookalike, native
from normswap.recognize.fit import Solution, solve
from normswap.recognize.guard import ROOT
from normswap.recognize.modules import argument_names, original_class, own_tensors, signature_of
from normswap.recognize.record import NORM, Program, Refusal, Unrunnable
from normswap.recognize.sandbox import Sandbox
from normswap.runtime.modes import autocast_dtype
from normswap.spec import FLOAT_DTYPES, Spec
from normswap.torch_internals import stored_as

_MAX_PARAMETER = 2**22
_ANY_WIDTH = 24
_CPU = torch.device("cpu")

Shapes = dict[str, tuple[int, ...]]


class FunctionCall(NamedTuple):
    """A call of a function on an input, without that input. `keywords` name the last `values`."""

    callee: Any
    values: tuple[Any, ...]
    keywords: tuple[str, ...]

    def run(self, box: Sandbox, *first: Tensor) -> Any:
        callee, values, keywords = [box.admit(v, f"{ROOT}[{i}]") for i, v in enumerate(self)]
        split = len(values) - len(keywords)
        return callee(*first, *values[:split], **dict(zip(keywords, values[split:], strict=True)))


NormCallee = nn.Module | FunctionCall


class Solved(NamedTuple):
    """`saved` names the operands that the original keeps for its backward."""

    spec: Spec
    saved: frozenset[str]


class NormFormula(formulas.Formula):
    """What a norm computes, or why it cannot be swapped. `check` returns its weight and its bias.

    Attributes:
        is_norm: whether it is a norm at all, and so belongs in the report.
        solution: the spec of one example call, whose input had `example` as its shape.
        has_gate: whether that call had a second tensor.
        reads_sizes: whether the code looks at its input's shape.
        is_one_operator: whether ATen computes all of it at once.
        operator: what can stand in for the `forward` of one of PyTorch's own norms.
    """

    def __init__(self, subject: NormCallee, tensors: Shapes) -> None:
        super().__init__()
        self.tensors, self.reason, self.example = tensors, "", ()
        self.solution: Solution | None = None
        self.has_gate = self.reads_sizes = self.is_one_operator = False
        cls = None if isinstance(subject, FunctionCall) else original_class(subject)
        self.is_norm = cls is None or lookalike.names_a_norm(cls, is_leaf=True)
        self.operator = cls and native.operator_of(cls.forward)
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            self._probe(subject)
        self.fetch = (self.solution.weight, self.solution.bias) if self.solution else (None, None)
        self.check = self.guard.compile(self.fetch)

    @property
    def spec(self) -> Spec:
        assert self.solution is not None
        return self.solution.spec

    def whole_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes of an input of this rank whose size the parameters fix."""
        axes = self.spec.parameter_axes
        is_trailing = axes[-1] == len(self.example) - 1 and not self.spec.per_channel
        return tuple(axis + (ndim - len(self.example)) * is_trailing for axis in axes)

    def solve_call(self, subject: NormCallee, operands: TensorMetas) -> Solved:
        """What one kind of call computes. `operands` holds "x", and maybe "gate", "weight", "bias".

        Recognition saw one fp32 call on a CPU. A real call may have another rank, dtypes, layout,
        device or autocast state, and the original may branch on any of them. So it is recorded
        again under those very conditions, on a few rows, and solved again.
        """
        if self.solution is None:
            raise Refusal(self.reason)
        x, roles = operands["x"], self.fetch
        if any(
            view.device != x.device or view.dtype not in FLOAT_DTYPES for view in operands.values()
        ):
            raise Refusal("its tensors are not floating-point tensors on one device")
        if operands.get("gate", x).shape != x.shape:
            raise Refusal("its inputs differ in shape")
        whole = self.whole_axes(len(x.shape))
        if whole[0] < 0 or whole[-1] >= len(x.shape):
            raise Refusal("its input has too few axes")
        names = {"x": "x", "gate": "gate", "weight": roles[0], "bias": roles[1]}
        inputs = {names[name] or name: view for name, view in operands.items()}
        few_rows = tuple(n if axis in whole else 2 + axis % 2 for axis, n in enumerate(x.shape))
        small = {
            name: view._replace(shape=few_rows).dense(view.order)
            if name in ("x", "gate")
            else view.dense()
            for name, view in inputs.items()
        }

        trained = formulas.all_trained(small)

        def solve_small() -> tuple[Spec, Program]:
            program = self._record(subject, trained)
            spec, *found = solve(program)
            if tuple(found) != roles or not set(spec.parameter_axes) <= set(whole):
                raise Refusal("it normalises other axes at this rank")
            return spec, program

        with torch.enable_grad():
            key = (*trained.items(), autocast_dtype(x.device.type))
            spec, program = self.solved(key, solve_small)
        if spec.per_channel and spec.width(x.shape) == 1:
            raise Refusal("each group has one element")
        # GroupNorm's layout can depend on the stride of an axis of size one.
        if program.reads_sizes or (spec.per_channel and x.strides != x.dense().strides):
            # Only a run at this size shows what the original does with it.
            with torch.no_grad():
                full = self._record(subject, inputs)
            if full.outline() != program.outline():
                raise Refusal("it computes something else at this size")
            spec = dataclasses.replace(spec, layout=full.outputs[0].layout)
        saved = self.saved(small, lambda given: self._record(subject, given))
        return Solved(spec, frozenset(name for name in operands if names[name] in saved))

    def _record(
        self, subject: NormCallee, inputs: TensorMetas, training: bool | None = None
    ) -> Program:
        def code(box: Sandbox, tensors: dict[str, Tensor]) -> Any:
            if isinstance(subject, FunctionCall):
                return subject.run(box, tensors["x"])
            gate = {}
            if "gate" in tensors:
                gate[argument_names(original_class(subject))[1]] = tensors["gate"]
            return box.forward(subject, ROOT, tensors["x"], **gate)

        given = {} if training is None else {f"{ROOT}.training": training}
        return self.record(subject, code, inputs, NORM, given)

    def _probe(self, subject: NormCallee) -> None:
        refusals: list[str] = []
        errors: list[str] = []
        for inputs in _examples(subject, self.tensors):
            try:
                with torch.enable_grad():
                    program = self._record(subject, inputs, training=False)
                self.is_norm |= program.is_norm_like
                self.solution = self._solve_in_every_mode(subject, program)
            except Refusal as refusal:
                (errors if isinstance(refusal, Unrunnable) else refusals).append(str(refusal))
                self.is_norm |= refusal.is_norm_like
                if self.is_norm or isinstance(refusal, Unrunnable):
                    continue
                break
            self.is_norm, self.example, self.has_gate = True, inputs["x"].shape, "gate" in inputs  # type: ignore[assignment]
            self.reads_sizes = program.reads_sizes
            self.is_one_operator = program.is_one_operator
            return

        if refusals:
            self.reason = refusals[0]
        elif errors:
            self.reason = f"it does not run on an input alone ({errors[0].splitlines()[0]})"
        else:
            self.reason = "its parameters are too large for a norm's"

    def _solve_in_every_mode(self, subject: NormCallee, program: Program) -> Solution:
        used = {name for step in program.steps for value in step.values for name in value.sources}
        inputs = {
            name: view for name, view in program.inputs.items() if name in used | {"x", "gate"}
        }
        if len(set(inputs) - {"x", "gate"}) > 2:
            raise Refusal("it has more tensors than a weight and a bias")
        if inputs != program.inputs:
            with torch.enable_grad():
                program = self._record(subject, inputs, training=False)
        solution = solve(program)
        for training, grad in ((True, True), (True, False), (False, False)):
            with torch.set_grad_enabled(grad):
                if self._record(subject, inputs, training).outline() != program.outline():
                    raise Refusal("it computes something else in training or without gradients")
        return solution


_module_formulas: weakref.WeakKeyDictionary[type, list[NormFormula]] = weakref.WeakKeyDictionary()
_call_formulas: list[NormFormula] = []


def recognize(subject: NormCallee) -> NormFormula:
    """Probes `subject`, unless a cached formula's guard holds for it."""
    if isinstance(subject, FunctionCall):
        known = _call_formulas
        found = {
            f"{ROOT}[1][{i}]": v for i, v in enumerate(subject.values) if isinstance(v, Tensor)
        }
        if type(subject.callee) is MethodType and isinstance(subject.callee.__self__, nn.Module):
            found |= _tensors_of(subject.callee.__self__, f"{ROOT}[0].__self__")
    else:
        known = _module_formulas.setdefault(original_class(subject), [])
        found = _tensors_of(subject, ROOT)
    tensors = {path: () if nn.parameter.is_lazy(t) else tuple(t.shape) for path, t in found.items()}
    return formulas.find(
        known, subject, lambda: NormFormula(subject, tensors), lambda f: f.tensors == tensors
    )


def _tensors_of(module: nn.Module, source: str) -> dict[str, Tensor]:
    return {
        source + stored_as(module, name): tensor for name, tensor in own_tensors(module).items()
    }


def _examples(subject: NormCallee, tensors: Shapes) -> Iterator[TensorMetas]:
    """Inputs to try. One that fits is enough: each real call is solved again for its own shape."""
    if any(math.prod(shape) > _MAX_PARAMETER for shape in tensors.values()):
        return
    settings: Iterable[Any]
    if isinstance(subject, FunctionCall):
        settings, gate_options = subject.values, [False]
    else:
        settings = [value for name, value in vars(subject).items() if name[0] != "_"]
        gate_options = _gate_options(original_class(subject))
    hints = [
        tuple(shape)
        for shape in [(value,) if type(value) is int else value for value in settings]
        if isinstance(shape, (tuple, list)) and all(type(n) is int and n > 1 for n in shape)
    ]
    hints += [(4 * shape[0],) for shape in hints if len(shape) == 1]
    stored = [shape for shape in tensors.values() if shape and 0 not in shape]
    # A sharded parameter is empty or a fragment, so other shapes are tried in its place.
    guesses = [*stored[:1], *([] if tensors else [(_ANY_WIDTH,)]), *hints, (_ANY_WIDTH,)]
    shapes = [s for s in dict.fromkeys(guesses) if s and math.prod(s) <= _MAX_PARAMETER]

    for shape, has_gate in itertools.product(shapes, gate_options):
        as_stored = [shape] == stored[:1] == stored[-1:]
        parameters = {
            path: _view(own if as_stored and own else shape) for path, own in tensors.items()
        }
        width = math.prod(shape)
        xs = [(2, 3, *shape), (2, width, 3, 5), (2, width, 3), (2, 3, 5, *shape), (3, *shape)]
        if len(shape) > 1 and shape[0] == width:
            # A gain of shape (channels, 1, 1) would broadcast against a norm along any axis.
            xs.insert(0, (2, width, 3, 5, 2)[: len(shape) + 1])
        for x in dict.fromkeys([*xs, (2, width, 3, 5, 2)]):
            yield {"x": _view(x), **({"gate": _view(x)} if has_gate else {}), **parameters}


def _gate_options(cls: type[nn.Module]) -> list[bool]:
    names = argument_names(cls)
    if len(names) < 2:
        return [False]
    default = signature_of(cls.forward).parameters[names[1]].default
    if default is inspect.Parameter.empty:
        return [True]
    return [True, False] if default is None else [False]


def _view(shape: tuple[int, ...]) -> TensorMeta:
    return TensorMeta(shape, (), torch.float32, _CPU, requires_grad=True).dense()
