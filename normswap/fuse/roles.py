"""Which of the things that a module's methods call are worth a site."""

from __future__ import annotations

import ast
import inspect
from collections.abc import Iterator, Mapping
from types import FunctionType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from normswap.fuse.marks import Kind, Place, Role
from normswap.fuse.source import Unreadable, read_definition
from normswap.integrations import hub_kernels
from normswap.recognize import activation, lookalike, rotation
from normswap.recognize.modules import is_leaf_like, original_class, own_tensors
from normswap.recognize.probe import FunctionCall
from normswap.recognize.record import Refusal
from normswap.torch_internals import children_of

Roles = tuple[tuple[str, str], ...]
"""Each callee's name and `Role`, in a form that a pickle can hold."""

_ACTIVATIONS = ("silu", "gelu", "relu", "sigmoid")


def methods_of(base: type[nn.Module]) -> dict[str, FunctionType]:
    """`forward`, and the methods that it names, and so on."""
    found: dict[str, FunctionType] = {}
    waiting = ["forward"]
    while waiting:
        name = waiting.pop()
        owner = next((cls for cls in base.__mro__ if name in vars(cls)), nn.Module)
        if name not in found and owner is not nn.Module and name[:2] != "__":
            if type(method := vars(owner)[name]) is FunctionType:
                found[name] = method
                waiting += names_in(method)
    return found


def names_in(method: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code.co_names if code else ()


def class_roles(base: type[nn.Module], methods: Mapping[str, FunctionType]) -> dict[str, Role]:
    """Those of the functions and the methods that `methods` name."""
    roles: dict[str, Role] = {}
    for method in methods.values():
        for name in names_in(method):
            if name in methods and name != "forward":
                role = _function_role(methods[name], base) or (
                    Role.ADDS if _returns_sum(methods[name]) else None
                )
                roles |= {f"self.{name}": role} if role else {}
            elif name in lookalike.INLINE_NORMS:
                roles[name] = Role.INLINE_NORM
            elif name in _ACTIVATIONS:
                roles[name] = Role.ACTIVATION
            elif role := _function_role(inspect.unwrap(method).__globals__.get(name), None):
                roles[name] = role
    return roles


def _function_role(callee: object, owner: type | None) -> Role | None:
    function = hub_kernels.plain_version(callee) or callee
    if type(function) is not FunctionType:
        return None
    function = inspect.unwrap(function)
    if lookalike.is_norm_helper(function, owner):
        return Role.INLINE_NORM
    if lookalike.may_rotate(function, owner):
        return Role.ROTATION
    return None


def _returns_sum(method: FunctionType) -> bool:
    if not lookalike.uses_operator(method, "+"):
        return False
    try:
        last = read_definition(method).node.body[-1]
    except Unreadable:
        return False
    return isinstance(last, ast.Return) and isinstance(getattr(last.value, "op", None), ast.Add)


def instance_roles(
    module: nn.Module, names: set[str], norms: Mapping[nn.Module, Role]
) -> dict[str, Role]:
    """Those of the module's children and attributes among `names`."""
    roles = {}
    for name, value in (*children_of(module).items(), *vars(module).items()):
        if name in names and callable(value):
            if isinstance(value, nn.Module) and value in norms:
                roles[f"self.{name}"] = norms[value]
            elif _is_curve(value):
                roles[f"self.{name}"] = Role.ACTIVATION
    return roles


def _is_curve(callee: object) -> bool:
    """Whether it is an activation, be it one that no kernel has."""
    if isinstance(callee, nn.Module):
        if not is_leaf_like(callee) or own_tensors(callee):
            return False
        if lookalike.names_an_activation(original_class(callee)):
            return True
    return not _why_not_activation(callee)


def _why_not_activation(callee: object) -> str:
    try:
        activation.recognize(callee).solve_call(callee)
    except Refusal as refusal:
        return str(refusal)
    return ""


def foresee(module: nn.Module, place: Place, namespace: Mapping[str, Any]) -> str:
    """Why a site's callee will not be taken, as far as that shows before any call."""
    is_own = hasattr(module, place.name) and place.name not in namespace
    callee = (
        getattr(module, place.name)
        if is_own
        else namespace.get(place.name, getattr(F, place.name, None))
    )
    if place.kind in (Kind.GATED, Kind.ACTIVATED):
        return _why_not_activation(callee)
    if place.kind is not Kind.ROTARY:
        return ""
    reasons = []
    for call, places in _example_calls(callee, place):
        for views in rotation.examples(len(places) - 2):
            try:
                rotation.recognize(call, places).solve_call(call, views)
            except Refusal as refusal:
                reasons.append(str(refusal))
            else:
                return ""
    telling = [reason for reason in reasons if "Error: " not in reason]
    return [*telling, "it does not run on tensors and two tables alone"][0]


def _example_calls(callee: object, place: Place) -> Iterator[tuple[FunctionCall, list[int]]]:
    """The site's call with its constants, and tensors for its first three or four variables."""
    keywords, nodes = place.keywords, place.arguments
    variables = [i for i, value in enumerate(nodes) if value is Ellipsis]
    for count in (4, 3):
        if len(variables) >= count:
            given = dict.fromkeys(variables) | dict.fromkeys(
                variables[:count], torch.empty(0, device="meta")
            )
            values = tuple(given.get(i, value) for i, value in enumerate(nodes))
            yield FunctionCall(callee, values, keywords), variables[:count]
