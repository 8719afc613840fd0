"""Hooking the linear layers that may take a norm's cached cast, or drop a kernel's output."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from normswap.patched.pickling import RESTORERS, restore
from normswap.recognize.modules import original_class
from normswap.runtime.cached_cast import take_cast
from normswap.runtime.recompute import drop_input
from normswap.swap.survey import has_code
from normswap.torch_internals import (
    HOOK_KEY,
    checkpoint_of,
    hooks_of,
    inspects_hooks,
    pre_hooks_of,
    saved_tensor_hooks,
)

Tables = dict[int, list[Any]]
"""Linear layers' tables of pre-hooks, by input width."""


class _Hook(functools.partial[Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("hook", self.func.__name__)


_HOOKS = {function.__name__: _Hook(function) for function in (take_cast, drop_input)}


class Consumers:
    """The linear layers near a norm, which get their hook when it first writes a cast.

    A hook slows every call of its layer. They are held weakly, so that a pickle or a copy of one
    part of a model has no other in it; `Scope` finds them again.

    Attributes:
        near: the widths of those beside the norm. Inside a checkpoint only they get a cast,
            because one for the next block would outlive this one.
    """

    def __init__(self, near: Iterable[int]) -> None:
        self.near = tuple(near)
        self.unhooked: Tables = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("consumers", self.near)

    def find(self, tables: Tables) -> None:
        self.unhooked = {width: list(map(weakref.ref, found)) for width, found in tables.items()}

    def want(self, x: Tensor) -> bool:
        if x.is_nested or not x.ndim or (width := x.shape[-1]) not in self.unhooked:
            return False
        # Other saved-tensor hooks may offload on a stream of their own: see `runtime/latest.py`.
        hooks = saved_tensor_hooks(True)
        return hooks is None or (width in self.near and checkpoint_of(hooks[0]) is not None)

    def hook(self, width: int) -> None:
        if waiting := self.unhooked[width]:
            for reference in waiting:
                if (table := reference()) is not None:
                    table[HOOK_KEY] = _HOOKS["take_cast"]
            self.unhooked[width] = []


class Scope:
    """Lies on the module that holds some norms and their consumers, and joins them in each copy."""

    def __init__(self, tables: Tables, consumers: list[Consumers]) -> None:
        self.tables, self.consumers = tables, consumers
        for one in consumers:
            one.find(tables)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("scope", self.tables, self.consumers)


RESTORERS.update(hook=_HOOKS.__getitem__, consumers=Consumers, scope=Scope)


def linear_layers(module: nn.Module, excluded: set[nn.Module]) -> list[nn.Linear]:
    """Those beneath `module` whose hook would change nothing else."""
    if module in excluded or (has_code(module) and inspects_hooks(original_class(module).forward)):
        return []
    if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
        return [module]
    return [linear for child in module.children() for linear in linear_layers(child, excluded)]


def tables_of(linears: Iterable[nn.Linear]) -> Tables:
    tables: Tables = {}
    for linear in linears:
        tables.setdefault(linear.in_features, []).append(pre_hooks_of(linear))
    return tables


def drop_inputs_of(linear: nn.Module) -> None:
    hooks_of(linear)[HOOK_KEY] = _HOOKS["drop_input"]


def unhook(module: nn.Module) -> None:
    for table in (pre_hooks_of(module), hooks_of(module)):
        if HOOK_KEY in table:
            del table[HOOK_KEY]
