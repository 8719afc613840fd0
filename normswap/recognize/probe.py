"""Recognising a norm by what its `forward` computes."""

from __future__ import annotations

import inspect
import itertools
import math
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from normswap.layout import View
from normswap.recognize import lookalike
from normswap.recognize.fit import Solution, solve
from normswap.recognize.record import Program, Refusal, Unrunnable, record
from normswap.recognize.standin import StandIn, Watch, argument_names, own_children, own_tensors
from normswap.swap.classes import original_class

_MAX_PARAMETER = 2**22
_ANY_WIDTH = 24
_FORMS_PER_CLASS = 256
_CPU = torch.device("cpu")


@dataclass(eq=False)
class Form:
    """What modules of one class and configuration compute, or why they cannot be swapped.

    Attributes:
        is_norm: whether the module is a norm at all, and so belongs in the report.
        solution: the spec of one example call, whose input had `example` as its shape.
        has_gate: whether that call had a second tensor.
        reads_sizes: whether the `forward` looks at its input's shape.
        routes, solved: the caches of `swap.routing`, shared by all such modules.
    """

    watch: Watch
    tensors: tuple[tuple[str, tuple[int, ...]], ...]
    is_norm: bool
    reason: str = ""
    solution: Solution | None = None
    example: tuple[int, ...] = ()
    has_gate: bool = False
    reads_sizes: bool = False
    weight: str | None = None
    bias: str | None = None
    routes: dict[Any, Any] = field(default_factory=dict)
    solved: dict[Any, Any] = field(default_factory=dict)

    def whole_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes of an input of this rank that do not count rows."""
        assert self.solution is not None
        axes = self.solution.spec.axes
        shift = ndim - len(self.example) if axes[-1] == len(self.example) - 1 else 0
        return tuple(axis + shift for axis in axes)


_forms: weakref.WeakKeyDictionary[type, list[Form]] = weakref.WeakKeyDictionary()


def recognize(module: nn.Module) -> Form:
    """Probes `module`, unless one like it was probed before."""
    tensors = tuple((name, _shape(tensor)) for name, tensor in own_tensors(module).items())
    known = _forms.setdefault(original_class(module), [])
    for form in known:
        if form.tensors == tensors and form.watch.holds(module):
            return form
    with warnings.catch_warnings(), torch.device("cpu"), torch.autocast("cpu", enabled=False):
        warnings.simplefilter("ignore")
        form = _probe(module, tensors)
    known[:] = [form, *known[: _FORMS_PER_CLASS - 1]]
    return form


def is_leaf_like(module: nn.Module) -> bool:
    """Whether the module has no children but activations and the like."""
    children = own_children(module)
    return not isinstance(module, torch.jit.ScriptModule) and not any(
        own_tensors(child) or own_children(child) for child in children
    )


def _shape(tensor: torch.Tensor) -> tuple[int, ...]:
    return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _probe(module: nn.Module, tensors: tuple[tuple[str, tuple[int, ...]], ...]) -> Form:
    stand_in = StandIn(module)
    is_norm, refusals = lookalike.names_a_norm(stand_in.base, is_leaf=True), []
    for inputs in _examples(module, dict(tensors)):
        try:
            program = _record(stand_in, inputs, training=False, grad=True)
            is_norm |= program.is_norm_like
            solution = _solve_in_every_mode(stand_in, program)
        except Refusal as refusal:
            refusals.append(refusal)
            is_norm |= refusal.is_norm_like
            if is_norm or isinstance(refusal, Unrunnable):
                continue
            break
        weight, bias = [name and name[1:] for name in solution[1:]]
        watch, shape = Watch(module, stand_in.reads), inputs["x"].shape
        traits = ("gate" in inputs, program.reads_sizes)
        return Form(watch, tensors, True, "", solution, shape, *traits, weight, bias)

    telling = [str(refusal) for refusal in refusals if not isinstance(refusal, Unrunnable)]
    if telling:
        reason = telling[0]
    elif refusals:
        reason = f"it does not run on an input alone ({str(refusals[0]).splitlines()[0]})"
    else:
        reason = "its parameters are too large for a norm's"
    return Form(Watch(module, stand_in.reads), tensors, is_norm, reason)


def _record(stand_in: StandIn, inputs: dict[str, View], training: bool, grad: bool) -> Program:
    with torch.set_grad_enabled(grad):
        return record(stand_in.forward(training), inputs)


def _solve_in_every_mode(stand_in: StandIn, program: Program) -> Solution:
    used = {name for step in program.steps for value in step.values for name in value.sources}
    inputs = {name: view for name, view in program.inputs.items() if name in used | {"x"}}
    if "gate" in program.inputs:
        inputs["gate"] = program.inputs["gate"]
    if len([name for name in inputs if name[0] == "."]) > 2:
        raise Refusal("it has more tensors than a weight and a bias")
    if inputs != program.inputs:
        program = _record(stand_in, inputs, training=False, grad=True)
    solution = solve(program)
    for training, grad in ((True, True), (True, False), (False, False)):
        if _record(stand_in, inputs, training, grad).outline() != program.outline():
            raise Refusal("it computes something else in training or without gradients")
    return solution


def _examples(module: nn.Module, tensors: dict[str, tuple[int, ...]]) -> Iterator[dict[str, View]]:
    """Inputs to try. One that fits is enough: each real call is solved again for its own shape."""
    if any(math.prod(shape) > _MAX_PARAMETER for shape in tensors.values()):
        return
    numbers = [(v,) if type(v) is int else v for k, v in vars(module).items() if k[0] != "_"]
    hints = [
        tuple(shape)
        for shape in numbers
        if isinstance(shape, (tuple, list)) and all(type(n) is int and n > 1 for n in shape)
    ]
    hints += [(4 * shape[0],) for shape in hints if len(shape) == 1]
    stored = [shape for shape in tensors.values() if shape and 0 not in shape]
    # A sharded parameter is empty or a fragment, so other shapes are tried in its place.
    guesses = [*stored[:1], *([] if tensors else [(_ANY_WIDTH,)]), *hints, (_ANY_WIDTH,)]
    shapes = [s for s in dict.fromkeys(guesses) if s and math.prod(s) <= _MAX_PARAMETER]

    for shape, has_gate in itertools.product(shapes, _gate_options(original_class(module))):
        as_stored = [shape] == stored[:1] == stored[-1:]
        parameters = {
            f".{name}": _view(own if as_stored and own else shape) for name, own in tensors.items()
        }
        width = math.prod(shape)
        xs = [(2, 3, *shape), (2, width, 3, 5), (2, width, 3), (2, 3, 5, *shape), (3, *shape)]
        for x in dict.fromkeys([*xs, (2, width, 3, 5, 2)]):
            yield {"x": _view(x), **({"gate": _view(x)} if has_gate else {}), **parameters}


def _gate_options(cls: type[nn.Module]) -> list[bool]:
    names = argument_names(cls)
    if len(names) < 2:
        return [False]
    default = inspect.signature(cls.forward).parameters[names[1]].default
    if default is inspect.Parameter.empty:
        return [True]
    return [True, False] if default is None else [False]


def _view(shape: tuple[int, ...]) -> View:
    return View(shape, (), torch.float32, _CPU).dense()
