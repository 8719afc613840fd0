"""Changing an instance's class in place, to a cached subclass of its own.

A new instance would lose hooks and break sharding and offloading, and a rebound `forward` would
silently come undone when pickled.
"""

from __future__ import annotations

import copyreg
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

from torch import nn


class Swapped:
    """The mixin of every generated class. `_normswap_recipe` is the call that made it.

    The base's `__init_subclass__` must run: transformers wraps each subclass's `forward` there,
    and without that wrapper a block silently stops checkpointing.
    """

    _normswap_base: ClassVar[type[nn.Module]]
    _normswap_recipe: ClassVar[tuple[Callable[..., type], tuple[Any, ...]]]

    def __reduce_ex__(self, protocol: Any) -> Any:
        reduced = super().__reduce_ex__(max(protocol, 2))
        if reduced[0] is not copyreg.__newobj__ or "_normswap_recipe" not in vars(type(self)):  # type: ignore[attr-defined]
            return reduced
        return (revive, self._normswap_recipe, *reduced[2:])


def revive(make: Callable[..., type], arguments: tuple[Any, ...]) -> Any:
    """An empty instance of a generated class. Pickles name this function."""
    return object.__new__(make(*arguments))


def subclass(base: type[nn.Module], forward: Any, recipe: Any, **members: Any) -> type[nn.Module]:
    """`base` with another `forward`. It keeps its name, which libraries match on."""
    # Dynamo caches per code object and gives up after a few entries, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    names = {name: getattr(base, name) for name in ("__module__", "__qualname__", "__doc__")}
    members.update(names, forward=forward, _normswap_base=base, _normswap_recipe=recipe)
    return derive(base, Swapped, members)


def derive(base: type, mixin: type, members: dict[str, Any]) -> Any:
    return type(base)(base.__name__, (mixin, base), members)


def core_class(module: nn.Module) -> type[nn.Module]:
    """The class beneath those that parametrisations and FSDP put on top."""
    cls = type(module)
    while not _is_generated(cls) and _is_wrapper(cls):
        cls = cls.__bases__[-1]
    return cls


def original_class(module: nn.Module) -> type[nn.Module]:
    cls = core_class(module)
    return vars(cls).get("_normswap_base", cls)


def is_swapped(module: nn.Module) -> bool:
    return _is_generated(core_class(module))


def is_shadowed(module: nn.Module) -> bool:
    """Whether an instance's own `forward` would keep a new class's from running."""
    return "forward" in vars(module) and not _bound_forwards(module)


def set_class(module: nn.Module, new: type[nn.Module]) -> None:
    """Makes `new` the module's core class."""
    old = core_class(module)
    if old is not new:
        bound = _bound_forwards(module)
        module.__class__ = _rebase(type(module), old, new)
        for name in bound:
            vars(module)[name] = type(module).forward.__get__(module)


def _bound_forwards(module: nn.Module) -> list[str]:
    """Attributes that hold the class's `forward`. Accelerate's hooks call it by `_old_forward`."""
    return [
        name
        for name in ("forward", "_old_forward")
        if inspect.ismethod(method := vars(module).get(name))
        and method.__self__ is module
        and method.__func__ is type(module).forward
    ]


def _is_generated(cls: type) -> bool:
    return "_normswap_base" in vars(cls)


def _is_wrapper(cls: type) -> bool:
    made_by = getattr(vars(cls).get("__getstate__"), "__module__", None)
    if made_by == "torch.nn.utils.parametrize":
        return True
    mixin = cls.__bases__[0]
    return (
        len(cls.__bases__) == 2
        and mixin.__module__.startswith("torch.distributed.")
        and not issubclass(mixin, nn.Module)
        and cls.__name__.endswith(cls.__bases__[1].__name__)
    )


def _rebase(cls: type, old: type, new: type) -> Any:
    """A wrapper class made again on another core. Changing it would affect other instances."""
    if cls is old:
        return new
    bases = (*cls.__bases__[:-1], _rebase(cls.__bases__[-1], old, new))
    # A `forward` here came from the old core's `__init_subclass__`, and the new one makes its own.
    stale = ("__dict__", "__weakref__", "forward")
    members = {name: value for name, value in vars(cls).items() if name not in stale}
    before = members.pop("_normswap_before", None)
    if before and before.__bases__ == bases and set(members) <= set(vars(before)):
        return before
    return type(cls)(cls.__name__, bases, {**members, "_normswap_before": before or cls})
