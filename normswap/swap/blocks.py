"""A module whose methods are rewritten, so that their sites can run as one kernel each."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn
from torch.compiler import is_compiling

from normswap.compiled.marks import begin, end
from normswap.fuse import roles as callees
from normswap.fuse.marks import Kind, Place, Role
from normswap.fuse.rewrite import STATE, rewrite
from normswap.fuse.roles import Roles
from normswap.fuse.source import Unreadable, read_definition, with_code
from normswap.fuse.state import Sites
from normswap.recognize import lookalike
from normswap.recognize.modules import original_class
from normswap.spec import Kernel
from normswap.swap import classes
from normswap.torch_internals import compiler_allows_side_effects

_UNREADABLE_KINDS = {
    Role.ROTATION: Kind.ROTARY,
    Role.INLINE_NORM: Kind.INLINE_NORM,
    Role.ACTIVATION: Kind.GATED,
}


class Block(NamedTuple):
    """The class with the rewritten methods, if a site is taken, and all that was found."""

    cls: type[nn.Module] | None
    places: list[Place]
    refused_adds: dict[str, str]


def analyze(module: nn.Module, norms: Mapping[nn.Module, Role]) -> Block:
    """How `module` can be fused, given which modules are norms of ours."""
    base: Any = original_class(module)
    # Read anew each time: other libraries replace methods and global functions, and put them back.
    methods = callees.methods_of(base)
    names = {name for method in methods.values() for name in callees.names_in(method)}
    roles = callees.class_roles(base, methods) | callees.instance_roles(module, names, norms)
    return analyze_class(base, tuple(sorted((name, role.value) for name, role in roles.items())))


def analyze_class(base: Any, roles: Roles) -> Block:
    if not roles:
        return Block(None, [], {})
    return _analyze(base, tuple(callees.methods_of(base).items()), roles)


def fused_class(base: type[nn.Module], roles: Roles) -> type[nn.Module]:
    """The class of an unpickled module: stock, if it can no longer be fused. Pickles name this."""
    return analyze_class(base, roles).cls or base


@functools.cache
def _analyze(base: Any, methods: tuple[tuple[str, FunctionType], ...], given: Roles) -> Block:
    places: list[Place] = []
    refused: dict[str, str] = {}
    members: dict[str, Any] = {}
    for name, method in methods:
        used = callees.names_in(method)
        roles = {
            callee: Role(role) for callee, role in given if callee.removeprefix("self.") in used
        }
        if not set(roles.values()) - {Role.ADDS, Role.ACTIVATION}:
            if Role.ACTIVATION not in roles.values() or not lookalike.uses_operator(method, "*"):
                continue
        try:
            definition = read_definition(method).editable()
            found = rewrite(definition.node, roles, len(places))
            if not all(place.refusal for place in found.places):
                fused = with_code(method, definition.compile())
                members[name] = _switch(base, name, fused, places, found.places)
        except Unreadable as reason:
            places += _unreadable(roles, str(reason), refused)
        else:
            places += found.places
            refused = found.refused_adds | refused
    cls = None
    try:
        recipe = classes.Recipe(fused_class, (base, given))
        cls = (
            classes.subclass(base, recipe, _normswap_places=places, **members) if members else None
        )
    except classes.Unswappable as reason:
        for place in places:
            place.refusal = str(reason)
    refused |= {
        place.name: place.refusal
        for place in places
        if place.kind is Kind.NORM and place.takes_add and place.refusal
    }
    return Block(cls, places, refused)


def _unreadable(roles: Mapping[str, Role], reason: str, refused: dict[str, str]) -> list[Place]:
    """Without the source, whatever a method calls may be a site."""
    named = {name.removeprefix("self."): role for name, role in roles.items()}
    refused |= {name: reason for name, role in named.items() if role is Role.NORM}
    return [
        Place(_UNREADABLE_KINDS[role], name, refusal=reason)
        for name, role in named.items()
        if role in _UNREADABLE_KINDS
    ]


def _switch(
    base: type[nn.Module], name: str, fused: FunctionType, places: list[Place], own: list[Place]
) -> Callable[..., Any]:
    """The method that runs `fused`, or the original where that is due. `own` are its places."""
    original = getattr(base, name)
    rotates = any(place.kind is Kind.ROTARY and not place.refusal for place in own)
    role: Any = "rotating block" if rotates else "block"

    @functools.wraps(original)
    def method(self: nn.Module, *args: object, **kwargs: object) -> Any:
        if is_compiling():
            token = begin(role, getattr(self, STATE).kernel) if hasattr(self, STATE) else ""
            if token and compiler_allows_side_effects():
                getattr(self, STATE).bypass = token
            # Dynamo cannot look into a class that a library has marked, but follows `super`.
            result = getattr(super(classes.Swapped, self), name)(*args, **kwargs)
            end(token)
            return result
        if sites := self.__dict__.get(STATE) or sites_of(self):
            if (
                getattr(base, name) is original
                and getattr(type(self), "_normswap_places", None) is places
            ):
                if not sites.at:
                    sites.start(places)
                sites.bypass = ""
                return fused(self, *args, **kwargs)
            sites.bypass = f"its `{name}` has been replaced since it was patched"
        return getattr(base, name)(self, *args, **kwargs)

    method._normswap_original = original  # type: ignore[attr-defined]
    return method


def sites_of(module: nn.Module) -> Sites | None:
    """Version 1 of the pickles has none, but gives each norm that takes an add no reason."""
    state = vars(module)
    if (
        STATE not in state
        and classes.is_swapped(module)
        and "" in state.get("_normswap_block", {}).values()
    ):
        state[STATE] = Sites(Kernel.AUTO, recompute=False)
    return state.get(STATE)


def foresee(module: nn.Module, place: Place) -> str:
    """Why a site will not be taken, as far as that shows before any call."""
    namespace = getattr(inspect.unwrap(original_class(module).forward), "__globals__", {})
    return place.refusal or callees.foresee(module, place, namespace)
