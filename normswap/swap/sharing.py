"""Hooking the linear layers that may take up what a kernel's output offers."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from normswap.recognize.modules import original_class
from normswap.runtime.offers import drop_input, take_copy
from normswap.torch_internals import (
    HOOK_KEY,
    checkpoint_of,
    hooks_of,
    inspects_hooks,
    pre_hooks_of,
    saved_tensor_hooks,
)

__all__ = ["Readers", "Scope", "take_copy"]
"""Pickles name these."""

Tables = dict[int, list[Any]]
"""Linear layers' tables of pre-hooks, by input width."""


class Readers:
    """The linear layers near a norm, which get their hook when a copy is first offered.

    A hook slows every call of its layer. They are held weakly, so that a pickle or a copy of one
    part of a model has no other in it; `Scope` finds them again.

    Attributes:
        near: the widths of those beside the norm. Inside a checkpoint only they get a copy,
            because one for the next block would outlive this one.
    """

    def __init__(self, near: Iterable[int] = ()) -> None:
        self.near = tuple(near)
        self.unhooked: Tables = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Readers, (self.near,)

    def __setstate__(self, state: dict[str, Tables]) -> None:
        """Version 1 of the pickles holds the tables here."""
        self.__init__(state["unhooked"])  # type: ignore[misc]
        self.find(state["unhooked"])

    def find(self, tables: Tables) -> None:
        self.unhooked = {width: list(map(weakref.ref, found)) for width, found in tables.items()}

    def want(self, x: Tensor) -> bool:
        if x.is_nested or not x.ndim or (width := x.shape[-1]) not in self.unhooked:
            return False
        hooks = saved_tensor_hooks(True)
        return hooks is None or width in self.near or checkpoint_of(hooks[0]) is None

    def hook(self, width: int) -> None:
        while waiting := self.unhooked[width]:
            if (table := waiting.pop()()) is not None:
                table[HOOK_KEY] = take_copy


class Scope:
    """Lies on the module that holds some norms and their readers, and joins them in each copy."""

    def __init__(self, tables: Tables, readers: list[Readers]) -> None:
        self.tables, self.readers = tables, readers
        for one in readers:
            one.find(tables)

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope, (self.tables, self.readers)


def linear_layers(module: nn.Module, excluded: set[nn.Module]) -> list[nn.Linear]:
    """Those beneath `module` whose hook would change nothing else."""
    if module in excluded or inspects_hooks(getattr(original_class(module), "forward", None)):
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
    hooks_of(linear)[HOOK_KEY] = drop_input


def unhook(module: nn.Module) -> None:
    for table in (pre_hooks_of(module), hooks_of(module)):
        if HOOK_KEY in table:
            del table[HOOK_KEY]
