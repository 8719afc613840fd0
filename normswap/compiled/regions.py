"""Pieces of a traced graph, and what they compute.

A piece is recorded and solved like any other code. It needs no guard of ours: Dynamo's hold for all
that the trace depends on.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node, map_arg

from normswap.layout import TensorMeta, TensorMetas
from normswap.recognize import fit, record
from normswap.recognize.formulas import Formula
from normswap.recognize.record import NORM, Grammar, Program, Refusal
from normswap.recognize.rotation import RotationFormula
from normswap.runtime.modes import autocast_dtype
from normswap.spec import Spec
from normswap.torch_internals import is_plain_traced, size_now, traced_value, version_of

_LONGEST_ROTATION = 16
_WRITERS = {"setitem", "iadd", "isub", "imul", "itruediv"}


def name_of(node: Node) -> str:
    """Of the function or the method that it calls; else "placeholder", "output" or the like."""
    if node.op == "call_function":
        return getattr(node.target, "__name__", "")
    return str(node.target) if node.op == "call_method" else node.op


def tensors_of(node: Node) -> list[Tensor]:
    value = traced_value(node)
    return [
        t for t in (value if isinstance(value, tuple | list) else [value]) if torch.is_tensor(t)
    ]


def needs_gradient(node: Node) -> bool:
    return any(tensor.requires_grad for tensor in tensors_of(node))


def tensor_inputs(node: Node) -> list[Node]:
    return [given for given in node.all_input_nodes if tensors_of(given)]


def tensor_users(node: Node) -> list[Node]:
    """Its users, but for those that only ask for its sizes."""
    return [user for user in node.users if name_of(user) != "size"]


def meta_of(node: Node) -> TensorMeta:
    """Its tensor in the call being traced."""
    if is_plain_traced(tensor := traced_value(node)):
        shape, strides = [tuple(map(size_now, sizes)) for sizes in (tensor.shape, tensor.stride())]
        if None not in (*shape, *strides) and 0 not in shape:
            return TensorMeta(shape, strides, tensor.dtype, tensor.device, 0, tensor.requires_grad)  # type: ignore[arg-type]
    raise Refusal("a tensor is not a plain dense one")


def require_undisturbed(nodes: Collection[Node], positions: dict[Node, int]) -> None:
    """One operator may only stand for these nodes if nothing happens to, or between, them."""
    touched = [*nodes, *[given for node in nodes for given in node.all_input_nodes]]
    node, last = min(nodes, key=positions.__getitem__), max(nodes, key=positions.__getitem__)
    between = [node]
    while node is not last:
        between.append(node := node.next)
    if any(version_of(tensor) for node in touched for tensor in tensors_of(node)) or any(
        name_of(node) in _WRITERS or name_of(node).endswith("_") or "out" in node.kwargs
        for node in between
    ):
        raise Refusal("a tensor is changed in place")
    if any(node.op != "get_attr" and traced_value(node) is None for node in between):
        raise Refusal("a mode changes, or a call has other effects, in the middle of it")


class Region:
    """`nodes` in order, the last of which is the result. It is called with `inputs`' tensors."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self.nodes, self.output = nodes, nodes[-1]
        given = [given for node in nodes for given in tensor_inputs(node) if given not in nodes]
        self.inputs = list(dict.fromkeys(given))

    def _arguments(self, node: Node, known: dict[Node, Any]) -> Any:
        return map_arg((node.args, node.kwargs), lambda n: known[n] if n in known else _number(n))

    def __call__(self, *tensors: Tensor) -> Tensor:
        known = dict(zip(self.inputs, tensors, strict=True))
        for node in self.nodes:
            args, kwargs = self._arguments(node, known)
            target: Any = node.target
            function = getattr(Tensor, target) if node.op == "call_method" else target
            known[node] = function(*args, **kwargs)
        return known[self.output]

    def outline(self) -> Hashable:
        """The same for all regions that do the same."""
        names = {node: f"%{i}" for i, node in enumerate([*self.inputs, *self.nodes])}
        return tuple((node.target, repr(self._arguments(node, names))) for node in self.nodes)


def _number(node: Node) -> Any:
    """A number that the graph computes, as a constant. Reading a float makes Dynamo guard on it."""
    from torch.fx.experimental.symbolic_shapes import guard_float, is_concrete_int

    value = traced_value(node)
    if isinstance(value, float | torch.SymFloat) and name_of(node) == "item":
        return guard_float(value)
    if isinstance(value, int | torch.SymInt) and is_concrete_int(value):
        return int(value)
    raise Refusal("it depends on a size that may change")


def marked_region(nodes: Sequence[Node]) -> Region:
    """What the one tensor that leaves these nodes is made from."""
    results = [n for n in nodes if tensors_of(n) and not set(tensor_users(n)) <= set(nodes)]
    if len(results) != 1:
        raise Refusal("it does not give one tensor")
    needed = set(results)
    for node in reversed(nodes):
        needed.update(tensor_inputs(node) if node in needed else ())
    return Region([node for node in nodes if node in needed])


def rotation_region(output: Node, positions: dict[Node, int]) -> Region | None:
    """Back to where the gradient's paths meet again, if only two tables come in on the way.

    Its inputs are that tensor and then the tables.
    """
    nodes: list[Node] = []
    ends, has_forked = {output}, False
    while ends and len(nodes) < _LONGEST_ROTATION and not (has_forked and len(ends) == 1):
        nodes.append(node := max(ends, key=positions.__getitem__))
        ends = ends - {node} | set(filter(needs_gradient, tensor_inputs(node)))
        has_forked |= len(ends) > 1
    region = Region(nodes[::-1])
    region.inputs.sort(key=lambda node: node not in ends)
    is_whole = has_forked and len(ends) == 1 and all(n.op.startswith("call_") for n in nodes)
    return region if is_whole and len(region.inputs) == 3 else None


class _Rotation(RotationFormula):
    def record(
        self,
        root: Any,
        code: object,
        inputs: TensorMetas,
        grammar: Grammar,
        *_: object,
        **__: object,
    ) -> Program:
        return _record(root, inputs, grammar)


def _record(region: Callable[..., Tensor], inputs: TensorMetas, grammar: Grammar) -> Program:
    program = record.record(lambda tensors: region(*tensors.values()), inputs, grammar)
    if program.reads_sizes:
        raise Refusal("it depends on a size that may change")
    return program


_known = Formula()


def _solved(region: Region, solve: Callable[[list[TensorMeta]], Any]) -> Any:
    views = list(map(meta_of, region.inputs))
    with torch.enable_grad():
        key = (region.outline(), *views, autocast_dtype(views[0].device.type))
        return _known.solved(key, lambda: solve(views))


class Solved(NamedTuple):
    spec: Spec
    operands: dict[str, Node]


def solve_rotation(region: Region) -> Solved:
    x, *tables = region.inputs

    def solve(views: list[TensorMeta]) -> Spec:
        return _Rotation(range(3)).solve_call(region, views).specs[0]  # type: ignore[arg-type]

    try:
        spec = _solved(region, solve)
    except Refusal:
        region.inputs = [x, *tables[::-1]]
        spec = _solved(region, solve)
    return Solved(spec, dict(zip(("x", "cos", "sin"), region.inputs, strict=True)))


def solve_norm(region: Region) -> Solved:
    """The region's first input must be the norm's."""

    def solve(views: list[TensorMeta]) -> fit.Solution:
        x, *parameters = views
        few_rows = (*[2 + axis % 2 for axis in range(len(x.shape) - 1)], x.shape[-1])
        inputs = {"x": x._replace(shape=few_rows).dense(x.order)}
        inputs |= {str(i): view.dense() for i, view in enumerate(parameters, 1)}
        return fit.solve(_record(region, inputs, NORM))

    spec, weight, bias = _solved(region, solve)
    found = {"x": "0", "weight": weight, "bias": bias}
    return Solved(spec, {name: region.inputs[int(i)] for name, i in found.items() if i})
