"""Copying what a container, a class or an object's slots hold, and putting that back."""

from __future__ import annotations

from collections.abc import Iterator
from operator import is_not
from types import MappingProxyType
from typing import Any

from normswap.blocks.dictionaries import base_of

_UNSET = object()


class Slots:
    """The values in an object's `__slots__`, as they are whenever it is read."""

    def __init__(self, owner: object, slots: tuple[Any, ...]) -> None:
        self.owner, self.slots = owner, slots

    def __len__(self) -> int:
        return len(self.slots)

    def __iter__(self) -> Iterator[object]:
        for slot in self.slots:
            try:
                yield slot.__get__(self.owner)
            except AttributeError:
                yield _UNSET

    def restore(self, saved: list[object]) -> None:
        for slot, now, value in zip(self.slots, list(self), saved, strict=True):
            if now is not value:
                slot.__delete__(self.owner) if value is _UNSET else slot.__set__(self.owner, value)


def contents_of(target: Any) -> Any:
    if isinstance(target, type):
        return dict(vars(target))
    return dict(base_of(target).items(target)) if isinstance(target, dict) else list(target)


def put_back(target: Any, saved: Any) -> None:
    if isinstance(target, type):
        _restore_class(target, vars(target), saved)
    elif isinstance(target, Slots):
        target.restore(saved)
    elif isinstance(target, dict):
        _restore_dict(target, saved)
    elif len(target) != len(saved) or any(map(is_not, target, saved)):
        target.clear()
        (target.update if isinstance(target, set) else target.extend)(saved)


def _restore_dict(target: dict[Any, Any], saved: dict[Any, Any]) -> None:
    base = base_of(target)
    now = dict(base.items(target))
    if list(now) != list(saved) or any(map(is_not, now.values(), saved.values())):
        base.clear(target)
        base.update(target, saved)


def _restore_class(cls: type, now: MappingProxyType[str, Any], saved: dict[str, Any]) -> None:
    for name in now.keys() - saved.keys():
        delattr(cls, name)
    for name, value in saved.items():
        if now.get(name) is not value:
            setattr(cls, name, value)
