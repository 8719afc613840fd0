"""Escape analysis: if only linear layers read a value, it can be written in autocast's dtype.

Under autocast a norm returns fp32, and each linear layer makes and saves its own cast of that. If
no other code can reach the output, the kernel writes the cast in its place.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Iterable
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from normswap.fuse.flow import REFLECTION, Flow, assignments, bound_by, loads
from normswap.fuse.source import read_definition
from normswap.integrations.decorators import without_passive_decorators
from normswap.layout import PLAIN_TYPES
from normswap.reasons import Unsupported
from normswap.recognize.modules import original_class
from normswap.recognize.trust import replaced_linear
from normswap.torch_internals import children_of, is_called_plainly, weight_and_bias

_SAME_IN_A_CAST = {"shape", "size", "ndim", "dim", "device"}
_MAY_JUMP = (ast.For, ast.While, ast.Try, ast.With)


class Reader(NamedTuple):
    """A call of a child, and the position or the keyword by which it gets the value."""

    child: str
    argument: int | str


def readers_of(flow: Flow, node: ast.expr) -> tuple[Reader, ...]:
    """The calls that get this expression's value. There are none if other code may get it too."""
    if flow.is_inside(node, *_MAY_JUMP) or _may_change_autocast(flow):
        return ()
    statement = flow.statement_of(node)
    for name, value in assignments(statement):
        if value is node:
            return _readers_of_variable(flow, name, flow.from_on(statement)[1:])
    return _readers_among(flow, [node])


def _may_change_autocast(flow: Flow) -> bool:
    return any("autocast" in getattr(node, "attr", "") for node in ast.walk(flow.function))


def _readers_of_variable(flow: Flow, name: str, block: Iterable[ast.AST]) -> tuple[Reader, ...]:
    uses: list[ast.expr] = []
    for statement in block:
        uses += loads(statement, name)
        if name in bound_by(statement):
            break
    return () if name in flow.captured else _readers_among(flow, uses)


def _readers_among(flow: Flow, uses: list[ast.expr]) -> tuple[Reader, ...]:
    found = []
    for use in uses:
        parent: Any = flow.parents[use]
        if isinstance(parent, ast.Attribute) and parent.attr in _SAME_IN_A_CAST:
            continue
        call = flow.parents[parent] if isinstance(parent, ast.keyword) else parent
        if not isinstance(call, ast.Call) or not (child := flow.attribute(call.func)):
            return ()
        if flow.is_inside(call, ast.With) or ast.Starred in map(type, call.args):
            return ()
        if flow.is_inside(call, ast.For, ast.While):
            # The gradients of all its turns would be summed in the lower precision.
            return ()
        found.append(Reader(child, call.args.index(use) if call is parent else parent.arg))
    return tuple(found)


@functools.lru_cache(maxsize=1024)
def _readers_of_argument(forward: Any, code: object, argument: int | str) -> tuple[Reader, ...]:
    """`code` is in the key because a notebook's reload gives a function another."""
    try:
        flow = Flow(read_definition(forward).node)
    except Unsupported:
        return ()
    parameters, is_position = flow.function.args, isinstance(argument, int)
    names = [parameter.arg for parameter in (*parameters.posonlyargs, *parameters.args)][1:]
    name = dict(enumerate(names)).get(argument) if is_position else argument  # type: ignore[arg-type]
    is_reflective = not REFLECTION.isdisjoint(forward.__code__.co_names)
    if name not in names or is_reflective or flow.owner in flow.assigned:
        return ()
    if _may_change_autocast(flow):
        return ()
    return _readers_of_variable(flow, str(name), flow.function.body)


def are_linear(owner: nn.Module, readers: tuple[Reader, ...]) -> bool:
    """Whether each reader is PyTorch's own linear layer, or passes the value only to such."""
    children = children_of(owner)
    for name, argument in readers:
        child = children.get(name)
        if child is None or name in owner.__dict__ or not is_called_plainly(child):
            return False
        if type(child) is nn.Linear:
            if replaced_linear() or type(weight_and_bias(child)[0]) not in PLAIN_TYPES:
                return False
            continue
        forward = without_passive_decorators(original_class(child).forward)
        if type(forward) is not FunctionType or hasattr(forward, "__wrapped__"):
            return False
        if not are_linear(child, _readers_of_argument(forward, forward.__code__, argument)):
            return False
    return bool(readers)
