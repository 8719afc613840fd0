"""The `forward`s that other libraries put on an instance, in front of its class's."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

from normswap.integrations import accelerate, diffusers, hub_kernels, liger
from normswap.reasons import Outcome, Reason
from normswap.recognize.trust import home_of

_WRAPPERS = (accelerate, diffusers)
"""Their `forward` calls the one that it found."""
_NORM_KERNELS = (hub_kernels, liger)
"""Their `forward` for a norm computes what the class's does, so ours can take its place."""


class ForwardSlot(NamedTuple):
    """A place that may hold a `forward`."""

    table: dict[str, Any]
    key: str

    def function(self, module: nn.Module) -> Any:
        """What it holds, if that is bound to `module`."""
        method = self.table.get(self.key)
        return method.__func__ if type(method) is MethodType and method.__self__ is module else None

    def bind(self, module: nn.Module, function: Callable[..., Any]) -> None:
        self.table[self.key] = MethodType(function, module)


class Displaced(NamedTuple):
    """Another library's norm kernel, which ours has replaced on this instance.

    Like the bound `forward` that it was, it survives a copy but not a pickle.

    Attributes:
        is_recorded: the library keeps a record of it, which shows when it is switched off.
    """

    library: ModuleType
    function: Callable[..., Any]
    is_recorded: bool

    def __deepcopy__(self, memo: object) -> Displaced:
        return self

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return type(None), ()


def _slots(module: nn.Module) -> list[ForwardSlot]:
    wrapped = [
        ForwardSlot(*place) for library in _WRAPPERS for place in library.wrapped_forwards(module)
    ]
    return [ForwardSlot(vars(module), "forward"), *wrapped]


def holding_class_forward(module: nn.Module) -> list[ForwardSlot]:
    return [slot for slot in _slots(module) if slot.function(module) is type(module).forward]


def _holding_norm_kernel(module: nn.Module) -> list[tuple[ForwardSlot, Displaced]]:
    return [
        (slot, Displaced(library, function, library.still_wants(module)))
        for slot in _slots(module)
        for library in _NORM_KERNELS
        if (function := slot.function(module))
        and function is not type(module).forward
        and library.owns(function)
    ]


def why_hidden(module: nn.Module, is_norm: bool = False) -> Outcome:
    """Why a call of `module` would not reach a new class's `forward`."""
    own = vars(module).get("forward")
    if own is None or holding_class_forward(module) or (is_norm and _holding_norm_kernel(module)):
        return None
    own = next(
        (slot.table[slot.key] for slot in _slots(module)[::-1] if slot.function(module)), own
    )
    while isinstance(own, functools.partial):
        own = own.func
    function = getattr(own, "__func__", own)
    home = home_of(function) or type(function).__module__
    owner = next((library.NAME for library in _NORM_KERNELS if library.owns(function)), home)
    return Reason.OWN_FORWARD(owner)


def displace(module: nn.Module) -> Displaced | None:
    """Takes another library's kernel off a norm."""
    found = _holding_norm_kernel(module)
    for slot, _ in found:
        if slot.key == "forward" and slot.table is vars(module):
            del slot.table[slot.key]
        else:
            slot.bind(module, type(module).forward)
    return found[0][1] if found else None


def give_back(module: nn.Module, displaced: Displaced) -> None:
    """Undoes `displace`, unless the library has disabled its kernel or `forward` was rebound."""
    own = _slots(module)[0]
    if displaced.is_recorded:
        is_wanted = displaced.library.still_wants(module)
    else:
        is_wanted = own.function(module) is not type(module).forward
    if is_wanted:
        for slot in holding_class_forward(module) or ([] if own.key in own.table else [own]):
            slot.bind(module, displaced.function)
