"""The custom operators that launch our kernels from a compiled graph.

One string describes a call in full, so a graph from Inductor's cache needs no other state, and
serves every shape. Only `fused` has a gradient. It is traced away, which spares the two operators
that remain the host time of `torch.library`'s autograd.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor

from normswap import spec as specs
from normswap.layout import TensorMetas, describe
from normswap.runtime.cache import LayoutCache, Tensors
from normswap.spec import PER, Per, Spec

if TYPE_CHECKING:
    from normswap.launch.plan import Bound


class Part(NamedTuple):
    """A spec, and its tensors by name. All that have the input's shape lie like the output."""

    spec: Spec
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    saved: tuple[str, ...]
    trained: tuple[str, ...]

    @classmethod
    def of(cls, spec: Spec, operands: TensorMetas) -> Part:
        outputs = ("y", "residual_out") if spec.residual_dtype else ("y",)
        parameters = [name for name in operands if PER[name] is Per.COLUMN]
        saved = [name for name in (*operands, *outputs) if name in {*spec.saved, *parameters}]
        trained = ["x", *[name for name in parameters if operands[name].requires_grad]]
        return cls(spec, tuple(operands), outputs, tuple(saved), tuple(trained))


class _Launch(NamedTuple):
    bound: Bound
    results: Callable[[Sequence[Any]], Sequence[Tensor]]


class Call:
    """What a description stands for. A slot is a part's number and a tensor's name."""

    def __init__(self, parts: Sequence[Part]) -> None:
        self.parts = parts
        self.inputs, self.outputs, self.saved, self.trained = [
            [(i, name) for i, part in enumerate(parts) for name in getattr(part, field)]
            for field in ("inputs", "outputs", "saved", "trained")
        ]
        self.forwards: LayoutCache[_Launch] = LayoutCache()
        self.backwards: LayoutCache[_Launch] = LayoutCache()

    def plan(self, views: Sequence[Any], is_backward: bool) -> _Launch:
        """A backward gets the outputs' gradients, and then what was saved."""
        from normswap.launch.compile import device_properties
        from normswap.launch.links import GRADIENTS
        from normswap.launch.plan import Bound, Slot, describe_backward, describe_forward

        def gradients(slots: Sequence[tuple[int, str]]) -> list[tuple[int, str]]:
            return [(i, GRADIENTS[name]) for i, name in slots]

        reads = [*gradients(self.outputs), *self.saved] if is_backward else self.inputs
        writes = gradients(self.trained) if is_backward else self.outputs
        device, described = views[0].device, []
        for i, (spec, inputs, _, _, trained) in enumerate(self.parts):
            own = {name: v for (part, name), v in zip(reads, views, strict=True) if v and part == i}
            if is_backward:
                operands = {name: own.get(name) or own["dy"].dense(spec.layout) for name in inputs}
                described.append(
                    describe_backward(spec, operands, own, trained, device_properties(device))
                )
            else:
                described.append(describe_forward(spec, own, device_properties(device)))
        bound = Bound(described, [Slot(*slot) for slot in reads], device, device_properties(device))
        return _Launch(bound, bound.picker([Slot(*slot) for slot in writes]))

    def run(self, tensors: Tensors, is_backward: bool) -> Sequence[Tensor]:
        launches = self.backwards if is_backward else self.forwards
        if (launch := launches.get(tensors)) is None:
            views: Any = describe(tensors)
            launch = launches.put(tensors, views, None, self.plan(views, is_backward))
        return launch.results(launch.bound.run(tensors))

    def empty(self, part: int, like: Tensor) -> Tensor:
        order = self.parts[part].spec.layout or range(like.ndim)
        return torch.empty_permuted(like.shape, [*order], dtype=like.dtype, device=like.device)


@functools.cache
def call_of(description: str) -> Call:
    """`description` is the `repr` of a list of parts."""
    return Call(eval(description, {**vars(specs), "Part": Part}))


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, description: str, *inputs: Tensor) -> Any:
        call, outputs = call_of(description), _OPERATORS.forward(description, inputs)
        tensors = dict(zip([*call.inputs, *call.outputs], [*inputs, *outputs], strict=True))
        ctx.description, ctx.shapes = description, [output.shape for output in outputs]
        ctx.save_for_backward(*[tensors[slot] for slot in call.saved])
        ctx.set_materialize_grads(False)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        call, saved = call_of(ctx.description), ctx.saved_tensors
        given = [
            saved[0].new_zeros(shape, dtype=call.parts[i].spec.out_dtype)
            if gradient is None and name == "y"
            else gradient
            for (i, name), gradient, shape in zip(call.outputs, gradients, ctx.shapes, strict=True)
        ]
        results = _OPERATORS.backward(ctx.description, [*given, *saved])
        found = dict(zip(call.trained, results, strict=True))
        return None, *[found.get((i, "x" if n == "residual" else n)) for i, n in call.inputs]


def _fake_forward(description: str, inputs: Sequence[Tensor]) -> list[Tensor]:
    call = call_of(description)
    return [call.empty(i, inputs[call.inputs.index((i, "x"))]) for i, _ in call.outputs]


def _fake_backward(description: str, given: Sequence[Tensor]) -> list[Tensor]:
    call = call_of(description)
    slots = [*call.outputs, *call.saved]
    return [
        call.empty(i, given[slots.index((i, "y"))])
        if name == "x"
        else torch.empty_like(given[slots.index((i, name))], memory_format=torch.contiguous_format)
        for i, name in call.trained
    ]


def _run(is_backward: bool, description: str, tensors: Tensors) -> Sequence[Tensor]:
    return call_of(description).run(tensors, is_backward)


_LIBRARY = torch.library.Library("normswap", "DEF")
_OPERATORS = torch.ops.normswap

_LIBRARY.define("fused(str description, Tensor[] inputs) -> Tensor[]")
_LIBRARY.impl("fused", lambda text, inputs: _Node.apply(text, *inputs), "CompositeImplicitAutograd")
for _name, _type, _fake in (("forward", "", _fake_forward), ("backward", "?", _fake_backward)):
    _LIBRARY.define(
        f"{_name}(str description, Tensor{_type}[] tensors) -> Tensor[]",
        tags=[torch.Tag.needs_exact_strides],
    )
    _LIBRARY.impl(_name, functools.partial(_run, _name == "backward"), "CompositeExplicitAutograd")
    torch.library.register_fake(f"normswap::{_name}", _fake, lib=_LIBRARY)

fused = _OPERATORS.fused.default
