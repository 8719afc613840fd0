"""Which marked norms and rotations of a graph run on our kernels.

Ours are faster than Inductor's in training, as the backward sums the parameters' gradients in the
same pass. But an operator is a wall to Inductor's fusion. So one is only put where the tensors on
both sides are written to memory anyway: between matmuls and residual adds.
"""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch.fx import Graph, Node

from normswap.compiled import regions
from normswap.compiled.regions import Region, meta_of, name_of, tensor_users
from normswap.compiled.registry import KEY, MARKS, Mark
from normswap.fuse.fusions.rotary import join
from normswap.reasons import Unsupported
from normswap.recognize.record import Refusal
from normswap.runtime import backend
from normswap.spec import Add, Kernel, Round, Spec
from normswap.torch_internals import traced_value

_MATMULS = {"linear", "addmm", "matmul", "mm"}
_PERMUTATIONS = {"transpose", "permute"}
_VIEWS = {"view", "reshape", "unflatten", "flatten"} | _PERMUTATIONS
_ROTATION_ENDS = {"add", "cat", "flatten", "to", "type_as"}
_ROTATION_WIDTH = 2**10
"""The width that gives a rotation its `smallest_input`."""

_FUSES = "Inductor fuses it with its neighbours"
_FROZEN = "Inductor's kernel is as fast where no parameter needs a gradient"
_UNSEEN = "no rotation in it passes a gradient to one tensor alone"
_SMALL = "Inductor's kernel costs the host less, and the input is small"


class Choice(NamedTuple):
    """A part of an operator's call.

    Attributes:
        views: to apply to the operand "x" first.
        replaced: all the nodes that it stands for.
        marks: those that it takes.
    """

    spec: Spec
    operands: dict[str, Node]
    results: dict[str, Node]
    replaced: Sequence[Node]
    marks: Sequence[Mark]
    views: Sequence[Node] = ()


def plain(reason: object) -> str:
    return f"torch.compile traces the plain formula: {reason}"


class Chooser:
    """`calls` holds the parts of each call. The graph is not changed."""

    def __init__(self, graph: Graph) -> None:
        self.positions = {node: i for i, node in enumerate(graph.nodes)}
        self.calls: list[list[Choice]] = []
        self.taken: set[Node] = set()
        self.norms: dict[str, list[Node]] = {}
        self.rotating: dict[str, list[Node]] = {}
        for node in graph.nodes:
            if mark := MARKS.get(token := node.meta.get(KEY, ("",))[0]):
                found = {"norm": self.norms, "rotating block": self.rotating}.get(mark.role, {})
                found.setdefault(token, []).append(node)

        for token, nodes in self.rotating.items():
            with _noting(mark := MARKS[token]):
                mark.reason = plain(_UNSEEN)
                for parts in self._rotations(mark, nodes):
                    self._take(parts, _ROTATION_WIDTH)
        for token, nodes in self.norms.items():
            if self.taken.isdisjoint(nodes):
                with _noting(mark := MARKS[token]):
                    choice = self._norm(mark, nodes)
                    self._take([choice], meta_of(choice.results["y"]).shape[-1])

    def _take(self, parts: list[Choice], width: int) -> None:
        size = sum(math.prod(meta_of(part.results["y"]).shape) for part in parts)
        if parts[0].marks[0].kernel is Kernel.AUTO and size < backend.smallest_input(width):
            raise Refusal(_SMALL)
        replaced = [node for part in parts for node in part.replaced]
        regions.require_undisturbed(replaced, self.positions)
        self.taken.update(replaced)
        self.calls.append(parts)

    def _norm_region(self, nodes: Sequence[Node]) -> Region:
        region = regions.marked_region(nodes)
        region.inputs.sort(key=lambda node: -len(meta_of(node).shape))
        x, *parameters = region.inputs
        width = meta_of(x).shape[-1:]
        if len(parameters) > 2 or any(
            meta_of(node).shape != width or node.op.startswith("call_") for node in parameters
        ):
            raise Refusal("it reads more than an input, a weight and a bias along the last axis")
        _require_alike(region.output, x)
        return region

    def _solve_norm(self, region: Region) -> regions.Solved:
        spec, operands = regions.solve_norm(region)
        y = meta_of(region.output)
        if spec.axes != (len(y.shape) - 1,) or spec.groups > 1 or spec.per_channel:
            raise Refusal("it does not normalise the last axis alone")
        spec = dataclasses.replace(spec, out_dtype=y.dtype, layout=y.order)
        return regions.Solved(spec, operands)

    def _norm(self, mark: Mark, nodes: Sequence[Node]) -> Choice:
        region = self._norm_region(nodes)
        (x, *parameters), y = region.inputs, region.output
        _require_triton(mark, y)
        if not regions.needs_gradient(y) or not any(map(regions.needs_gradient, parameters)):
            raise Refusal(_FROZEN)
        takes_add = len(y.meta[KEY]) > 1 and self._is_sum_of_stored(x)
        if not (takes_add or self._is_stored(x, nodes)) or not _is_read_as_stored(y):
            raise Refusal(_FUSES)
        spec, operands = self._solve_norm(region)
        if not takes_add:
            return Choice(spec, operands, {"y": y}, region.nodes, [mark])
        prologue = (Add("residual"), Round(spec.out_dtype), *spec.prologue)
        spec = dataclasses.replace(spec, prologue=prologue, residual_dtype=spec.out_dtype)
        operands |= dict(zip(("x", "residual"), x.all_input_nodes, strict=True))
        return Choice(spec, operands, {"y": y, "residual_out": x}, [x, *region.nodes], [mark])

    def _is_stored(self, node: Node, readers: Sequence[Node]) -> bool:
        """Whether its tensor would be in memory without us."""
        is_shared = not set(tensor_users(node)) <= set(readers)
        source = _viewed(node)
        return is_shared or source in self.taken or name_of(source) in {"placeholder", *_MATMULS}

    def _is_sum_of_stored(self, node: Node) -> bool:
        terms = node.all_input_nodes
        if name_of(node) != "add" or node.kwargs or len(terms) != 2 or node in self.taken:
            return False
        try:
            _require_alike(node, *terms)
        except Refusal:
            return False
        return all(self._is_stored(term, [node]) for term in terms)

    def _rotations(self, mark: Mark, nodes: Sequence[Node]) -> Iterator[list[Choice]]:
        """q and k go in one call, unless the first is read before the second is there."""
        parts: list[Choice] = []
        seen: set[Node] = set()
        for node in reversed(nodes):
            if node in seen or name_of(node) not in _ROTATION_ENDS:
                continue
            if region := regions.rotation_region(node, self.positions):
                with _noting(mark):
                    part = self._rotation(mark, region)
                    seen.update(part.replaced)
                    last = self.positions[parts[-1].results["y"]] if parts else -1
                    if any(self.positions[user] <= last for user in node.users):
                        yield parts
                        parts = []
                    parts.insert(0, part)
        if parts:
            yield parts

    def _rotation(self, mark: Mark, region: Region) -> Choice:
        x, y = region.inputs[0], region.output
        _require_triton(mark, y)
        _require_alike(y, x)
        source = x
        views: list[Node] = []
        while name_of(source) in _PERMUTATIONS and len(tensor_users(source.args[0])) == 1:  # type: ignore[arg-type]
            views.insert(0, source)
            source = source.all_input_nodes[0]
        token = source.meta.get(KEY, ("",))[0]
        norm = self._norm_region(self.norms[token]) if token in self.norms else None
        if name_of(_viewed(norm.inputs[0] if norm else x)) not in _MATMULS:
            raise Refusal(_FUSES)
        spec, operands = regions.solve_rotation(region)
        output = meta_of(y)
        spec = dataclasses.replace(spec, out_dtype=output.dtype, layout=output.order)
        if norm is None:
            return Choice(spec, operands, {"y": y}, region.nodes, [mark])
        own, parameters = self._solve_norm(norm)
        if norm.output is not source or not set(tensor_users(x)) <= set(region.nodes):
            raise Refusal("other code reads its norm's result")
        spec = join(own, output, spec, meta_of(operands["cos"]))
        replaced = [*norm.nodes, *views, *region.nodes]
        return Choice(spec, operands | parameters, {"y": y}, replaced, [mark, MARKS[token]], views)


@contextlib.contextmanager
def _noting(mark: Mark) -> Iterator[None]:
    try:
        yield
    except Unsupported as refusal:
        mark.reason = mark.add_reason = plain(refusal)
    except Exception as error:
        # The graph is still the stock one, and compiles as it did without us.
        mark.reason = mark.add_reason = plain(f"its graph could not be examined ({error!r})")


def _require_triton(mark: Mark, result: Node) -> None:
    if reason := backend.why_not_triton(mark.kernel, meta_of(result).device):
        raise Refusal(reason)


def _viewed(node: Node) -> Node:
    while name_of(node) in _VIEWS:
        node = node.all_input_nodes[0]
    return node


def _is_read_as_stored(node: Node) -> bool:
    """Under autocast, a matmul of another dtype hides a cast."""
    return all(
        name_of(user) in ("add", "output")
        or (name_of(user) in _MATMULS and traced_value(user).dtype == traced_value(node).dtype)
        or (name_of(user) in _VIEWS and _is_read_as_stored(user))
        for user in tensor_users(node)
    )


def _require_alike(result: Node, *others: Node) -> None:
    """At every size, they must have one shape, dtype and gapless layout, with adjacent columns."""
    from torch.fx.experimental.symbolic_shapes import is_concrete_int, statically_known_true, sym_eq

    y, shape = meta_of(result), traced_value(result).shape
    if len(shape) < 2 or not is_concrete_int(shape[-1]) or y.strides[-1] != 1 or shape[-1] == 1:
        raise Refusal("its rows are not adjacent elements of one fixed number")
    due = [
        stride for size, stride in zip(y.shape, y.dense(y.order).strides, strict=True) if size > 1
    ]
    for node in (result, *others):
        view = meta_of(node)
        if (view.dtype, view.device) != (y.dtype, y.device):
            raise Refusal("Inductor fuses it with the casts around it")
        strides = [
            stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1
        ]
        if strides != due or not statically_known_true(sym_eq(traced_value(node).shape, shape)):
            raise Refusal(_FUSES)
