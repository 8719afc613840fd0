"""Changing an instance's class in place, to a generated subclass that mimics its base.

A new instance would lose hooks and break sharding and offloading. A rebound `forward` would come
undone when pickled, and stay bound to the original in `DataParallel`'s replicas.
"""

from __future__ import annotations

import abc
import copyreg
import dis
import functools
import inspect
import itertools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, ClassVar

from torch import nn

from normswap.patched import forwards
from normswap.patched.pickling import restore
from normswap.patched.state import state_of
from normswap.reasons import Reason, Unsupported
from normswap.recognize.modules import core_class, core_of, is_generated
from normswap.torch_internals import DYNAMO_SUPER_MODULE

Method = Callable[..., Any]


class Swapped:
    """The mixin of every generated class."""

    _normswap_base: ClassVar[type[nn.Module]]

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # The base's hook may register the class, or demand arguments, so it does not see ours.
        if not is_generated(cls) or _wraps_forward_of_subclasses(cls._normswap_base):
            super().__init_subclass__(**kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        # FSDP caches its wrapper classes by class, so it may offer one that it made for our base.
        if (
            name == "__class__"
            and core_of(value) is not value
            and core_of(value) == core_of(type(self))
        ):
            value = _rebase(value, core_of(value), core_of(type(self)))
        super().__setattr__(name, value)
        if isinstance(value, nn.Module) and (state := state_of(self)):  # type: ignore[arg-type]
            state.receive(value)

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(max(protocol, 2))
        if reduced[0] is not copyreg.__newobj__ or not is_generated(type(self)):  # type: ignore[attr-defined]
            return reduced
        return (restore, ("module", self._normswap_base), *reduced[2:])


def _wraps_forward_of_subclasses(base: type[nn.Module]) -> bool:
    """transformers does, and only the outermost of its wrappers checkpoints."""
    hooks = [getattr(vars(cls).get("__init_subclass__"), "__func__", None) for cls in base.__mro__]
    code = getattr(base.forward, "__code__", None)
    return any(constant is code for hook in hooks if hook for constant in hook.__code__.co_consts)


def _stock(cls: Any) -> Any:
    """The base of a generated class."""
    return vars(cls).get("_normswap_base", cls) if isinstance(cls, type) else cls


class _Ancestors(tuple[type, ...]):
    """Dynamo's `super()` goes on from a class's index, which must not be that of its equal."""

    def index(self, cls: Any, *bounds: Any) -> int:
        return [*map(id, self)].index(id(cls), *bounds)


@functools.cache
def _transparent(metaclass: Any) -> type:
    """A metaclass under which a generated class compares and hashes equal to its base.

    Other libraries find modules by class: in tables, or by the first instance's class of a name.
    Those that wrap a module may derive from its class and from an abstract one.
    """
    is_abstract = issubclass(metaclass, abc.ABCMeta)
    bases: Any = [metaclass] if is_abstract else dict.fromkeys([abc.ABCMeta, metaclass])

    class Transparent(*bases):  # type: ignore[misc]
        def __eq__(cls, other: object) -> bool:
            return _stock(cls) is _stock(other)

        @property
        def __mro__(cls) -> tuple[type, ...]:
            # All others get a plain tuple, which is what torch 2.11's guards expect.
            is_super = sys._getframe(1).f_globals.get("__name__") == DYNAMO_SUPER_MODULE
            ancestors = vars(type)["__mro__"].__get__(cls)
            return _Ancestors(ancestors) if is_super else ancestors

        def __hash__(cls) -> int:
            return type.__hash__(_stock(cls))

        def __instancecheck__(cls, instance: object) -> bool:
            return type.__instancecheck__(_stock(cls), instance)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return type.__subclasscheck__(_stock(cls), subclass)

        def __setattr__(cls, name: str, value: Any) -> None:
            # `type(self).count += 1` is meant for the base, once this class is complete.
            if "_normswap_forward" not in vars(cls) or name.startswith("__"):
                super().__setattr__(name, value)
            elif value is vars(cls).get(name, cls):
                setattr(_stock(cls), name, getattr(value, "_normswap_original", value))
            else:
                setattr(_stock(cls), name, value)

        def __delattr__(cls, name: str) -> None:
            if is_generated(cls):
                delattr(_stock(cls), name)
            else:
                super().__delattr__(name)

    copyreg.pickle(
        Transparent,
        lambda cls: (restore, ("class", _stock(cls))) if is_generated(cls) else cls.__qualname__,
    )
    return Transparent


def subclass(base: Any, **members: Any) -> Any:
    """`base` with other methods. It keeps its name, which libraries match on."""
    if method := _asks_own_class_for_parent(base):
        raise Unsupported(Reason.SUPER(method))
    members |= {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    try:
        metaclass: Any = type(base)
        cls = _transparent(metaclass)(
            base.__name__, (Swapped, base), members | {"_normswap_base": base}
        )
    except Exception as error:
        raise Unsupported(Reason.NO_SUBCLASS(error)) from None
    if cls.__base__ is not base and (root := _layout_root(base)) is not object:
        raise Unsupported(Reason.NO_SUBCLASS(f"its first base is `{root.__name__}`"))
    cls.__abstractmethods__ = getattr(base, "__abstractmethods__", frozenset())
    cls._normswap_forward = cls.forward
    return cls


def _layout_root(cls: Any) -> type:
    """Python lets an instance change only between classes that agree on this one."""
    while cls.__dictoffset__:
        cls = cls.__base__
    return cls


def override(original: Any, method: Method) -> Method:
    """`method` with the signature and the globals of `original`, where FX looks for `math`.

    So `method` must reach all that it needs through its closure.
    """
    # Dynamo caches per code object and gives up after a few entries, so each gets its own.
    code, namespace = method.__code__.replace(), getattr(original, "__globals__", {})
    result = FunctionType(code, namespace, closure=method.__closure__)
    vars(functools.update_wrapper(result, original))["_normswap_original"] = original
    return result


def without_subclass_wrapper(base: type[nn.Module], method: Any) -> Any:
    """A generated class gets that wrapper anew, around its own `forward`."""
    is_wrapped = method is base.forward and _wraps_forward_of_subclasses(base)
    return method.__wrapped__ if is_wrapped else method


class _Replacements(threading.local):
    running: frozenset[tuple[int, str]] = frozenset()


_replacements = _Replacements()


def call_stock(module: Any, name: str, original: Method, /, *args: object, **kwargs: object) -> Any:
    """Runs the stock class's method. If that replaced `original`, it may well call ours in turn."""
    current, key = getattr(module._normswap_base, name), (id(module), name)
    if current is original or key in (outer := _replacements.running):
        return original(module, *args, **kwargs)
    _replacements.running = outer | {key}
    try:
        return current(module, *args, **kwargs)
    finally:
        _replacements.running = outer


def _loads(base: type, needed: str) -> Iterator[tuple[str, list[Any]]]:
    """For each method but `__init__` that uses this name: what it loads, and its `is` tests."""
    for name, method in itertools.chain.from_iterable(vars(cls).items() for cls in base.__mro__):
        function = inspect.unwrap(method) if type(method) is FunctionType else None
        code = getattr(function, "__code__", None)
        if code and name != "__init__" and needed in code.co_names:
            steps = [i for i in dis.get_instructions(code) if i.opname[:4] in ("LOAD", "IS_O")]
            yield name, ["is" if i.opname == "IS_OP" else i.argval for i in steps]


def _asks_own_class_for_parent(base: type) -> str:
    """A method with `super(self.__class__, self)` or `super(type(self), self)`."""
    for name, loads in _loads(base, "super"):
        for first, second, third in zip(loads, loads[1:], loads[2:], strict=False):
            # The bare `super()` of Python 3.12 loads `__class__` too, but as its second.
            if first == "super" and (second == "type" or (second, third) == ("self", "__class__")):
                return name
    return ""


@functools.cache
def children_asked_for_type(base: type) -> set[str]:
    """Each `name` in `type(self.name) is Class`, the one test that a generated class fails."""
    return {
        loads[i + 2]
        for _, loads in _loads(base, "type")
        for i in range(len(loads) - 2)
        if loads[i : i + 2] == ["type", "self"] and "is" in loads[i + 4 : i + 7]
    }


def is_swapped(module: nn.Module) -> bool:
    return is_generated(core_class(module))


def set_class(module: nn.Module, new: type[nn.Module]) -> None:
    """Makes `new` the module's core class."""
    old = core_class(module)
    if old is not new:
        slots = forwards.holding_class_forward(module)
        object.__setattr__(module, "__class__", _rebase(type(module), old, new))
        for slot in slots:
            slot.bind(module, type(module).forward)


def _rebase(cls: type, old: type, new: type) -> Any:
    """A wrapper class made again on another core. Changing it would affect other instances."""
    if old is new:
        return cls
    if cls is old:
        return new
    bases = (*cls.__bases__[:-1], _rebase(cls.__bases__[-1], old, new))
    # A `forward` here came from the old core's `__init_subclass__`, and the new one makes its own.
    stale = ("__dict__", "__weakref__", "__abstractmethods__", "_abc_impl", "forward")
    members = {name: value for name, value in vars(cls).items() if name not in stale}
    before = members.pop("_normswap_before", None)
    if (
        before
        and [*map(id, before.__bases__)] == [*map(id, bases)]
        and set(members) <= set(vars(before))
    ):
        return before
    return type(bases[-1])(cls.__name__, bases, {**members, "_normswap_before": before or cls})
