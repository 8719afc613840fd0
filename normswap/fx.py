"""Finding RMS norms that are spelled out in a traced or exported graph."""

from __future__ import annotations

import operator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from normswap import functional
from normswap.spec import FLOAT_DTYPES, Kernel, as_kernel

__all__ = ["fuse_norms"]

_SYNONYMS = {"truediv": "div", "true_divide": "div", "divide": "div", "multiply": "mul"}
_CASTS = {"to", "_to_copy", "type_as"}
_CAST_METHODS = {
    "float": torch.float32,
    "double": torch.float64,
    "half": torch.float16,
    "bfloat16": torch.bfloat16,
}


def fuse_norms(graph_module: GraphModule, *, kernel: Kernel | str = "auto") -> GraphModule:
    """Replaces each `x * rsqrt(mean(x², axis) + eps)` by one node, in place; returns the module.

    Casts around the pattern and a weight after it join that node. The pattern is left alone if
    an intermediate value has another reader, or if eps is not a constant.
    """
    if not isinstance(graph_module, GraphModule):
        raise TypeError(
            f"fuse_norms takes a GraphModule, got {type(graph_module).__name__}; use "
            "torch.fx.symbolic_trace(model) or torch.export.export(model, args).module()."
        )
    kernel, graph = as_kernel(kernel), graph_module.graph
    for node in list(graph.nodes):
        if match := _match(node):
            with graph.inserting_before(match.last):
                arguments = (match.x, match.weight, match.eps, match.axis, match.result_like)
                fused = graph.call_function(fused_rms_norm, (*arguments, match.widen, kernel.value))
            fused.meta = match.last.meta
            match.last.replace_all_uses_with(fused)
            for old in reversed(list(graph.nodes)):
                if old in match.nodes or (_is_assertion(old) and old.args[0] in match.nodes):
                    graph.erase_node(old)
    graph.lint()
    graph_module.recompile()
    return graph_module


def fused_rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    axis: int | tuple[int, ...],
    result_like: Tensor | torch.dtype | None,
    widen: torch.dtype | None,
    kernel: str,
) -> Tensor:
    """The node that replaces a pattern. A graph need not know shapes, so they are checked here."""
    dtype = result_like.dtype if isinstance(result_like, Tensor) else result_like
    if dtype is None:
        dtype = x.dtype if widen is None else torch.promote_types(x.dtype, widen)
    fits = weight is None or (axis in (-1, x.ndim - 1) and weight.shape == x.shape[-1:])
    inner = weight if fits and weight is not None and weight.dtype in FLOAT_DTYPES else None
    out_dtype = dtype if inner is None else torch.promote_types(dtype, inner.dtype)
    # A norm returns its input's dtype, and autocast must not change what the pattern returned.
    with torch.autocast(x.device.type, enabled=False):
        h = x.to(torch.promote_types(x.dtype, out_dtype) if x.is_floating_point() else dtype)
        y = functional.rms_norm(h, inner, None, eps, kernel, axis=axis).to(out_dtype)
    return y if weight is inner else y * weight


@dataclass
class _Match:
    """`nodes` go. `widen` is the dtype that `x` was cast to, and `result_like` a cast after."""

    last: Node
    nodes: set[Node] = field(default_factory=set)
    x: Any = None
    eps: float = 0.0
    axis: Any = None
    weight: Any = None
    widen: Any = None
    result_like: Any = None

    def take(self, value: Any, *names: str) -> tuple[Any, ...] | None:
        """The arguments of `value`, if it is one of these operations without extra options."""
        if _operation(value) not in names or (value.kwargs and names != ("mean",)):
            return None
        self.nodes.add(value)
        return value.args


def _match(node: Node) -> _Match | None:
    for order in (1, -1):
        match = _Match(node)
        if _match_product(match, node, order) and _is_closed(match):
            _extend(match)
            return match
    return None


def _match_product(match: _Match, node: Node, order: int) -> bool:
    operands = match.take(node, "mul", "div")
    if not operands or len(operands) != 2:
        return False
    x, factor = operands[::order]
    if _operation(node) == "div":
        shifted = order == 1 and _root(match, factor, 0.5)
    elif quotient := match.take(factor, "div", "reciprocal"):
        shifted = quotient[:-1] in ((), (1,)) and _root(match, quotient[-1], 0.5)
    else:
        shifted = _root(match, factor, -0.5)
    terms = shifted and match.take(shifted, "add")
    if not terms or len(terms) != 2:
        return False
    mean, match.eps = terms if isinstance(terms[0], Node) else terms[::-1]
    if type(match.eps) not in (int, float) or match.eps < 0 or not match.take(mean, "mean"):
        return False

    options = {**dict(zip(("input", "dim", "keepdim"), mean.args, strict=False)), **mean.kwargs}
    axis = options.pop("dim", options.pop("axis", None))
    axes = sorted(axis) if isinstance(axis, (list, tuple)) else [axis]
    if not axes or any(type(a) is not int for a in axes) or axes[0] < 0 <= axes[-1]:
        return False
    if axes != list(range(axes[0], axes[-1] + 1)) or len(mean.args) > 3:
        return False
    match.axis = axes[0] if len(axes) == 1 else tuple(axes)
    squared = _base_of_square(match, options.pop("input"))
    return list(options.values()) == [True] and _match_input(match, x, squared)


def _root(match: _Match, value: object, power: float) -> Any:
    """What `value` is the square root, or the reciprocal square root, of."""
    arguments = match.take(value, "sqrt" if power > 0 else "rsqrt", "pow")
    return arguments[0] if arguments and arguments[1:] in ((), (power,)) else None


def _base_of_square(match: _Match, value: object) -> Any:
    arguments = match.take(value, "square", "pow", "mul")
    if not arguments:
        return None
    expected = {"square": (), "pow": (2,), "mul": arguments[:1]}[_operation(value)]
    return arguments[0] if arguments[1:] == expected else None


def _match_input(match: _Match, x: object, squared: object) -> bool:
    """Both factors must come from one tensor, each maybe through a cast to fp32."""
    match.x = x
    if not isinstance(x, Node) or not isinstance(squared, Node):
        return False
    if x is not squared:
        if _cast_target(squared) != torch.float32:
            return False
        match.nodes.add(squared)
        if squared.args[0] is x:
            match.widen = torch.float32
            return True
        if _cast_target(x) != torch.float32 or x.args[0] is not squared.args[0]:
            return False
    # The kernel widens half types itself. Narrowing fp64 is not something that it repeats.
    if _cast_target(x) == torch.float32 and _readers(x) <= match.nodes:
        match.nodes.add(x)
        match.x, match.result_like = x.args[0], torch.float32
    return True


def _is_closed(match: _Match) -> bool:
    """Whether nothing else reads an intermediate value or writes in place in between."""
    if not all(_readers(node) <= match.nodes for node in match.nodes - {match.last}):
        return False
    return not _is_interrupted(match.nodes, match.last)


def _is_interrupted(nodes: set[Node], last: Node) -> bool:
    between, pending = last, set(nodes) - {last}
    while pending:
        between = between.prev
        pending.discard(between)
        name = _operation(between)
        is_write = name.endswith("_") or name in ("iadd", "isub", "imul", "itruediv", "setitem")
        if is_write or between.op == "call_module":
            return True
    return False


def _extend(match: _Match) -> None:
    """Takes in a cast and then a weight, as long as each is the result's only reader."""
    for step in ("cast", "weight"):
        if len(readers := _readers(match.last)) != 1:
            return
        (reader,) = readers
        others = [argument for argument in reader.args if argument is not match.last]
        if _is_interrupted(match.nodes, reader):
            return
        if step == "cast" and reader.args[:1] == (match.last,) and _cast_target(reader):
            if _cast_target(reader) in match.nodes:
                return
            match.result_like = _cast_target(reader)
        elif step == "weight" and _operation(reader) == "mul" and not reader.kwargs:
            if len(others) != 1 or getattr(others[0], "op", "") not in ("get_attr", "placeholder"):
                return
            match.weight = others[0]
        else:
            continue
        match.nodes.add(reader)
        match.last = reader


def _cast_target(node: Any) -> Any:
    """The float dtype that a cast gives, or the node that stands for it; else `None`."""
    name = _operation(node)
    if name in _CAST_METHODS:
        return _CAST_METHODS[name]
    targets = [*node.args[1:], *node.kwargs.values()] if name in _CASTS else []
    if len(targets) != 1:
        return None
    (target,) = targets
    is_dtype_of = getattr(target, "target", None) is getattr and target.args[1] == "dtype"
    return target if name == "type_as" or is_dtype_of or target in FLOAT_DTYPES else None


def _operation(node: object) -> str:
    """The name of a PyTorch or Python operation, however the graph spells it."""
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return ""
    target: Any = getattr(node.target, "overloadpacket", node.target)
    name = target if isinstance(target, str) else getattr(target, "__name__", "")
    homes = (torch, operator, torch.ops.aten)
    if node.op == "call_function" and not any(getattr(h, name, None) is target for h in homes):
        return ""
    return _SYNONYMS.get(name, name)


def _is_assertion(node: Node) -> bool:
    """Export puts one before each cast."""
    return _operation(node) == "_assert_tensor_metadata"


def _readers(node: Node) -> set[Node]:
    return {user for user in node.users if not _is_assertion(user)}
