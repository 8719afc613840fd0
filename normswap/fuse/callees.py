"""Resolving the names in a module's methods to the roles that fusions match on."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import FunctionType
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from normswap.fuse.fusions import FUSIONS
from normswap.fuse.harmless import is_property
from normswap.fuse.method import Fusion, Place, Role
from normswap.fuse.ops import why_no_activation
from normswap.integrations import hub_kernels, peft
from normswap.recognize import activation, lookalike
from normswap.recognize.modules import is_leaf_like, original_class, own_tensors
from normswap.recognize.trust import is_plain
from normswap.torch_internals import children_of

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


def overridden(
    base: type[nn.Module], methods: Mapping[str, FunctionType]
) -> dict[str, FunctionType]:
    """What those of `methods` that use `super` hide, under names of the form `super.name`."""
    found = {}
    for name, method in methods.items():
        hidden = [
            vars(cls)[name] for cls in base.__mro__ if name in vars(cls) and cls is not nn.Module
        ]
        others = [m for m in hidden if inspect.unwrap(m) is not inspect.unwrap(method)]
        if others and type(others[0]) is FunctionType and {"super", name} <= {*names_in(method)}:
            found[f"super.{name}"] = others[0]
    return found


def names_in(method: Any) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(method), "__code__", None)
    return code.co_names if code else ()


def roles_of(
    module: nn.Module, methods: Mapping[str, FunctionType], norms: Mapping[nn.Module, Role]
) -> dict[str, Role | Fusion]:
    """The `Roles` of what `methods` name. `norms` are the modules that run on our kernels."""
    base, roles = original_class(module), {}
    attributes = vars(module) | children_of(module)
    names = {name for method in methods.values() for name in names_in(method)}
    for method in methods.values():
        for name in names_in(method):
            if name in methods and name != "forward":
                roles[f"self.{name}"] = _function_role(methods[name], base)
            elif name in lookalike.INLINE_NORMS:
                roles[name] = Role.INLINE_NORM
            elif name in _ACTIVATIONS:
                roles[name] = Role.ACTIVATION
            elif role := _function_role(inspect.unwrap(method).__globals__.get(name), None):
                roles[name] = role
    for name in names & set(attributes):
        value = attributes[name]
        roles[f"self.{name}"] = _attribute_role(value, norms)
        if type(value).__module__ != "builtins":
            roles |= {n: Role.PROPERTY for n in names - {*roles} if is_property(type(value), n)}
    return {name: roles[name] for name in sorted(roles) if roles[name]}  # type: ignore[misc]


def _function_role(callee: object, owner: type | None) -> Role | Fusion | None:
    function = hub_kernels.plain_version(callee) or callee
    if type(function) is not FunctionType:
        return None
    function = inspect.unwrap(function)
    if lookalike.is_norm_helper(function, owner):
        return Role.INLINE_NORM
    return next((fusion for fusion in FUSIONS if fusion.finds(function, owner)), None)


def _attribute_role(value: object, norms: Mapping[nn.Module, Role]) -> Role | None:
    if isinstance(value, Tensor) or is_plain(value):
        return None
    if isinstance(value, nn.Module):
        if value in norms:
            return norms[value]
        if any(copy in norms for copy in peft.saved_copies(value)):
            return Role.WRAPPED_NORM
        if not is_leaf_like(value) or own_tensors(value):
            return Role.OBJECT
    if callable(value) and not why_no_activation(value):
        is_long = activation.recognize(value).operators > 1
        return Role.LONG_ACTIVATION if is_long else Role.ACTIVATION
    # An activation that no kernel has counts too, so that the report can say so.
    is_named = isinstance(value, nn.Module) and lookalike.names_an_activation(original_class(value))
    return Role.ACTIVATION if is_named else Role.OBJECT


def callee_of(module: nn.Module, place: Place) -> Any:
    if place.callee.startswith("self."):
        return getattr(module, place.name, None)
    method = inspect.unwrap(getattr(original_class(module), place.method, module.forward))
    return method.__globals__.get(place.name, getattr(F, place.name, None))
