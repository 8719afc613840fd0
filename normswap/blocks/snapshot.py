"""A snapshot of the Python state that a block can reach, which is quick to check and to restore."""

from __future__ import annotations

import contextlib
import dis
import functools
import gc
import mmap
import os
import random
import sys
import threading
import weakref
from array import array as typed_array
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator
from contextvars import Context, ContextVar
from itertools import chain, compress
from operator import attrgetter, is_not
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy
import torch
from torch import Tensor, nn

from normswap import epoch
from normswap.blocks.contents import Slots, contents_of, put_back
from normswap.blocks.dictionaries import Dictionaries, Named, base_of
from normswap.blocks.passes import StandIn
from normswap.torch_internals import idle_tables

CONSTANTS = frozenset(
    {type(None), bool, int, float, str, bytes, torch.dtype, torch.device, torch.Size}
)
_OPAQUE = frozenset({"torch", "triton", "numpy", "normswap", "logging"})
"""Their objects and globals hold caches and locks, which decide nothing that a block computes."""
TRUSTED = _OPAQUE | (sys.stdlib_module_names - {"__main__"})
_LAYERS, _SCHEDULES = "torch.nn.modules.", "torch.optim."
_RANDOM = ("random", "numpy.random")
_PLAIN_CONTAINERS = frozenset({dict, OrderedDict, list, set, deque})
_UNWATCHABLE: Any = (*weakref.ProxyTypes, bytearray, memoryview, typed_array, mmap.mmap)
"""Like an iterator, these can change with no sign in any object that they refer to."""
_CACHE = type(functools.cache(id))
_IMPORT = dis.opmap["IMPORT_NAME"]
_LIMIT = 50_000
_UNSET = object()
_contents = attrgetter("cell_contents")
_definition = attrgetter("__code__", "__defaults__", "__kwdefaults__")
"""A notebook's reload replaces these in place."""


def package_of(module_name: object) -> str:
    return str(module_name).partition(".")[0]


@functools.lru_cache(maxsize=1024)
def _slots_of(cls: type) -> tuple[Any, ...]:
    own = [base for base in cls.__mro__ if package_of(base.__module__) not in TRUSTED]
    members = [m for base in own if "__slots__" in vars(base) for m in vars(base).values()]
    return tuple([member for member in members if type(member) is MemberDescriptorType])


class Snapshot:
    """Add what is to be watched, and then `seal` it.

    Attributes:
        tensors: those that it reaches.
        unwatched: what has kept it from being complete, if anything.
        has_generator: it reaches a random generator of its own.
        cached_codes: the ids of the foreign functions' code that an `lru_cache` stands before.
        may_draw: its code names Python's or NumPy's random module, or one of their functions.
    """

    def __init__(self) -> None:
        self._seen: dict[int, object] = {}
        self._copies: dict[int, tuple[Any, Any]] = {}
        self._empty: dict[int, Any] = {}
        self._dictionaries, self._reached = Dictionaries(_equal), set[int]()
        self._views: list[tuple[Any, list[object]]] = []
        self._globals: dict[tuple[int, str], tuple[dict[str, Any], str, object]] = {}
        self._cells: list[tuple[CellType, object]] = []
        self._attributes: list[tuple[object, dict[str, Any]]] = []
        self._functions: list[tuple[FunctionType, tuple[object, ...]]] = []
        self._objects: list[object] = []
        self._followed: set[tuple[CodeType, ModuleType]] = set()
        self._variables: list[tuple[ContextVar[Any], object]] = []
        self._locals: list[tuple[threading.local, dict[str, Any]]] = []
        self._arrays: list[tuple[numpy.ndarray[Any, Any], numpy.ndarray[Any, Any]]] = []
        self._modules: list[ModuleType] = []
        self._codes: list[CodeType] = []
        self.tensors: list[Tensor] = []
        self._size, self._obstacle = 0, "too many Python objects"
        self.has_generator = self.may_draw = False
        self.cached_codes: set[int] = set()

    def ignore(self, *values: object) -> None:
        """These may change, and are not followed."""
        self._seen.update(zip(map(id, values), values, strict=True))

    def add(self, root: object) -> None:
        waiting = [root]
        while waiting and self._size < _LIMIT:
            value = waiting.pop()
            if type(value) not in CONSTANTS and id(value) not in self._seen:
                self._seen[id(value)] = value
                waiting += self._enter(value)

    def add_code(self, code: CodeType, namespace: dict[str, Any]) -> None:
        """Watches the globals that `code` names, and those of the Python modules among them."""
        home = str(namespace.get("__name__"))
        is_foreign = package_of(home) not in TRUSTED
        self.may_draw |= is_foreign and "random" in code.co_names
        if is_foreign or home.startswith(_LAYERS):
            self._add_names(code, namespace, is_imported=False)
        if is_foreign:
            self._codes.append(code)
            self.add(vars(os.environ) if {"environ", "getenv"} & {*code.co_names} else None)
            for name in code.co_names if _IMPORT in code.co_code[::2] else ():
                self.add(sys.modules.get(name))
                self.add(sys.modules.get(f"{namespace.get('__package__')}.{name}"))

    def _add_names(
        self, code: CodeType, namespace: dict[str, Any], is_imported: bool = True
    ) -> None:
        """Of a trusted module, only the functions are watched, which a user may replace."""
        is_foreign = package_of(namespace.get("__name__")) not in TRUSTED
        new, names = [], namespace.keys() & code.co_names
        if is_foreign and is_imported and {"getattr", "hasattr"} & {*code.co_names}:
            names |= {name for name in code.co_consts if type(name) is str}
        for name in names:
            value = namespace.get(name, _UNSET)
            if (is_foreign or callable(value)) and (id(namespace), name) not in self._globals:
                self._globals[id(namespace), name] = namespace, name, value
                new.append(name)
                self.add(value if is_foreign or type(value) is FunctionType else None)
            if isinstance(value, ModuleType) and (code, value) not in self._followed:
                self._followed.add((code, value))
                self.may_draw |= value.__name__.startswith(_RANDOM)
                self._add_names(code, vars(value))
        if new:
            self._watch(namespace, new)

    def _enter(self, value: Any) -> Iterable[object]:
        """Starts to watch `value`, and returns what it refers to."""
        kind = type(value)
        # Most of what a block holds: each module has a dozen tables for its hooks.
        if kind in _PLAIN_CONTAINERS and not value:
            self._empty[id(value)] = value
            if kind is OrderedDict and epoch.HAVE_VERSIONS:
                self._dictionaries.add_empty(value)
            else:
                self._views.append((value, []))
            return ()
        is_numpys = str(kind.__module__).startswith("numpy.random")
        if is_numpys or issubclass(kind, (random.Random, torch.Generator)):
            self.has_generator = True
        if kind is BuiltinMethodType and str(type(value.__self__).__module__).startswith(_RANDOM):
            self.may_draw = True
        if kind is MappingProxyType:
            return gc.get_referents(value)
        if kind is BuiltinMethodType and type(value.__self__) in _PLAIN_CONTAINERS:
            return [value.__self__]
        if issubclass(kind, (tuple, frozenset, dict, list, set, deque)):
            is_own_class = package_of(kind.__module__) not in TRUSTED
            return [*self._enter_items(value), *(self._enter_object(value) if is_own_class else ())]
        if issubclass(kind, type):
            return self._enter_class(value)
        if kind is FunctionType:
            return self._enter_function(value)
        if kind is _CACHE and package_of(vars(value).get("__module__")) not in TRUSTED:
            self.cached_codes.add(id(getattr(value.__wrapped__, "__code__", None)))
        if kind is ContextVar:
            self._variables.append((value, now := value.get(_UNSET)))
            return [now]
        if issubclass(kind, weakref.ref):
            return [weakref.ref.__call__(value)]
        if kind is numpy.ndarray:
            self._size += value.nbytes // 64
            self._arrays += [(value, value.copy())] if self._size < _LIMIT else []
        if kind is ModuleType and package_of(value.__name__) not in TRUSTED:
            self._modules.append(value)
        if issubclass(kind, _UNWATCHABLE) or hasattr(kind, "__next__"):
            self._size, self._obstacle = _LIMIT, f"a `{kind.__name__}`"
        if kind is MethodType:
            return value.__self__, value.__func__
        if kind is functools.partial:
            return value.func, value.args, value.keywords
        if issubclass(kind, (staticmethod, classmethod, property)):
            return [getattr(value, name, None) for name in ("__func__", "fget")]
        home = str(kind.__module__)
        is_open = issubclass(kind, (nn.Module, Tensor)) or home.startswith(_SCHEDULES)
        is_open |= package_of(home) not in _OPAQUE
        return self._enter_object(value) if is_open and not issubclass(kind, ModuleType) else ()

    def _enter_items(self, value: Any) -> Iterable[object]:
        if issubclass(kind := type(value), (tuple, frozenset)):
            return value
        self._keep(value)
        if issubclass(kind, OrderedDict):
            # It keeps its order apart from its entries.
            self._view(OrderedDict.keys(value))
        return self._watch(value) if issubclass(kind, dict) else self._view(value)

    def _enter_object(self, value: Any) -> list[object]:
        kind: Any = type(value)
        found: list[object] = []
        self.tensors += [value] if issubclass(kind, Tensor) else []
        # Past any `__getattr__`, which may load or compute things.
        base: Any = threading.local if issubclass(kind, threading.local) else object
        with contextlib.suppress(AttributeError):
            if type(attributes := base.__getattribute__(value, "__dict__")) is dict:
                self._objects.append(value)
                if base is object and not issubclass(kind, (nn.Module, Tensor)):
                    # It may be given another, as pydantic does on each assignment.
                    self._attributes.append((value, attributes))
                self._locals += [(value, attributes)] if base is threading.local else []
                self.ignore(*(idle_tables(value) if issubclass(kind, nn.Module) else ()))
                self._keep(attributes)
                found += [kind, *self._watch(attributes)]
        if slots := _slots_of(kind):
            self._keep(view := Slots(value, slots))
            found += [kind, *self._view(view)]
        return found

    def _enter_class(self, cls: Any) -> Iterable[object]:
        package = package_of(cls.__module__)
        if package in TRUSTED and not issubclass(cls, nn.Module):
            return ()
        self._keep(cls)
        # The dictionary behind the read-only view.
        self._watch(*gc.get_referents(vars(cls)))
        named = vars(cls).items()
        own = [m for name, m in named if type(m) is FunctionType or not name.startswith("__")]
        return [*cls.__bases__, *(() if package in TRUSTED else own)]

    def _enter_function(self, function: FunctionType) -> Iterable[object]:
        found = [vars(function).get("__wrapped__")]
        if package_of(function.__globals__.get("__name__")) not in TRUSTED:
            self._functions.append((function, _definition(function)))
            found += [function.__defaults__, function.__kwdefaults__, vars(function)]
            for cell in function.__closure__ or ():
                with contextlib.suppress(ValueError):
                    self._cells.append((cell, cell.cell_contents))
                    found.append(cell.cell_contents)
        return found

    def _keep(self, target: object) -> None:
        self._copies.setdefault(id(target), (target, contents_of(target)))

    def _watch(self, table: dict[Any, Any], names: list[str] | None = None) -> list[object]:
        if type(table) is dict and not table and not names:
            return self._view(table)
        if not (epoch.HAVE_VERSIONS and dict.__len__(table)):
            base = base_of(table)
            views = [Named(table, names)] if names else [base.keys(table), base.values(table)]
            return [entry for view in views for entry in self._view(view)]
        entries = self._dictionaries.add(table, names)
        self._reached.update(map(id, entries))
        self._size += len(entries) // 2
        return entries

    def _view(self, view: Iterable[object]) -> list[object]:
        self._views.append((view, items := list(view)))
        self._size += len(items)
        return items

    def seal(self) -> None:
        """Lays the snapshot out in flat lists, so that `holds` runs no Python for each entry."""
        # A module that was found as a value may be read by any of the code. The list may grow.
        for module in self._modules:
            for code in self._codes:
                self._add_names(code, vars(module))
        self.unwatched = self._obstacle if self._size >= _LIMIT else ""
        self._bare = [view for view, items in self._views if not items]
        self._full = [view for view, items in self._views if items]
        self._lengths = [len(items) for _, items in self._views if items]
        ran = set(map(id, self._codes))
        functions = [pair for pair in self._functions if id(pair[1][0]) in ran]
        self._only_functions = [function for function, _ in functions]
        self._values = [
            *chain.from_iterable(items for _, items in self._views),
            *[value for _, value in self._cells],
            *map(type, self._objects),
            *[part for _, definition in functions for part in definition],
            *[value for _, value in (*self._attributes, *self._variables, *self._locals)],
        ]
        self._only_cells = [cell for cell, _ in self._cells]
        self._reached.update(map(id, self._values))

    def reaches(self, value: object) -> bool:
        return id(value) in self._reached

    def holds(self) -> bool:
        if any(array.tobytes() != saved.tobytes() for array, saved in self._arrays):
            return False
        if any(self._bare) or list(map(len, self._full)) != self._lengths:
            return False
        if not self._dictionaries.hold():
            return False
        now = [
            *chain.from_iterable(self._full),
            *map(_contents, self._only_cells),
            *map(type, self._objects),
            *chain.from_iterable(map(_definition, self._only_functions)),
            *[object.__getattribute__(owner, "__dict__") for owner, _ in self._attributes],
            *[variable.get(_UNSET) for variable, _ in self._variables],
            *[_on_this_thread(local) for local, _ in self._locals],
        ]
        replaced = list(map(is_not, now, self._values))
        return all(map(_equal, compress(now, replaced), compress(self._values, replaced)))

    @contextlib.contextmanager
    def reverted(self) -> Iterator[None]:
        """Puts back what the snapshot saw, for a while. Its context variables are in `context`."""
        if self.holds():
            yield
            return
        now = Snapshot()
        targets = [*[target for target, _ in self._copies.values()], *self._empty.values()]
        targets += [_on_this_thread(local) for local, _ in self._locals]
        now._copies = {id(target): (target, contents_of(target)) for target in targets}
        now._globals = {
            key: (ns, name, ns.get(name, _UNSET)) for key, (ns, name, _) in self._globals.items()
        }
        now._cells = [(cell, cell.cell_contents) for cell, _ in self._cells]
        now._arrays = [(array, array.copy()) for array, _ in self._arrays]
        self.restore()
        for local, attributes in self._locals:
            put_back(_on_this_thread(local), attributes)
        try:
            yield
        finally:
            now.restore()

    def context(self) -> Context:
        """One in which the context variables are as the snapshot saw them."""
        context = Context()
        for variable, value in self._variables:
            if value is not _UNSET:
                context.run(variable.set, value)
        return context

    def restore(self) -> None:
        """Takes back what a run that the user did not ask for has written."""
        filled: list[tuple[Any, Any]] = [(target, {}) for target in self._empty.values() if target]
        for target, saved in [*self._copies.values(), *filled]:
            put_back(target, saved)
        for namespace, name, value in self._globals.values():
            namespace.pop(name, None) if value is _UNSET else namespace.update({name: value})
        for cell, value in self._cells:
            cell.cell_contents = value
        for array, saved in self._arrays:
            if array.flags.writeable and array.tobytes() != saved.tobytes():
                array[...] = saved


def _on_this_thread(local: threading.local) -> dict[str, Any]:
    return threading.local.__getattribute__(local, "__dict__")


def _equal(a: Any, b: Any) -> bool:
    """Libraries set an attribute again to an equal list, number or checkpointing function."""
    if a is b:
        return True
    if StandIn in (type(a), type(b)):
        return _equal(*[each.displaced if type(each) is StandIn else each for each in (a, b)])
    if type(a) in (list, dict) and not a:
        # It is there to be filled, and `restore` would put the old one back.
        return False
    if type(a) is type(b) is dict:
        a, b = [*a.items()], [*b.items()]
    if type(a) is type(b) is functools.partial:
        a, b = [(each.func, each.args, *each.keywords.items()) for each in (a, b)]
    if type(a) is type(b) and type(a) in (list, tuple):
        return len(a) == len(b) and all(map(_equal, a, b))
    return type(a) is type(b) and type(a) in CONSTANTS and a == b
