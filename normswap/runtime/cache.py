"""Finding the plan for a call, faster than the call's tensors can be described."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from normswap.layout import PLAIN_TYPES, View, describe, picker
from normswap.torch_internals import tensor_guards

T = TypeVar("T")
Tensors = Sequence[Tensor | None]

LIMIT = 1024
"""Entries per cache. Each shape has its own plan, and making one again compiles nothing."""


def remember(cache: dict[Any, T], key: Any, value: T) -> T:
    """Stores a value, in place of the oldest if the cache is full."""
    for oldest in list(cache)[: 1 - LIMIT] if len(cache) >= LIMIT else ():
        cache.pop(oldest, None)
    cache[key] = value
    return value


class _Entry(Generic[T]):
    """A value, and a quick test for the calls that it serves."""

    __slots__ = ("check", "context", "nones", "pick", "pick_absent", "value")

    def __init__(
        self, value: T, context: Hashable, tensors: Tensors, views: Sequence[View | None]
    ) -> None:
        self.value, self.context = value, context
        self.pick = picker(*[place for place, view in enumerate(views) if view])
        self.pick_absent = picker(*[place for place, view in enumerate(views) if not view])
        self.nones = self.pick_absent(tensors)
        self.check: Any = None
        if tensor_guards is not None and not any(view and view.misalignment for view in views):
            guards = tensor_guards(
                *self.pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None
            )
            self.check = guards.check


class LayoutCache(Generic[T]):
    """Values by the `View`s of a fixed number of tensors, and by a context.

    A call usually repeats the one before it, which PyTorch's tensor guards can tell in C++.
    Callers that see different tensors each keep their own cache, over the same `entries`.
    """

    __slots__ = ("_latest", "entries")

    def __init__(self, entries: dict[Any, _Entry[T]] | None = None) -> None:
        self.entries = {} if entries is None else entries
        self._latest: _Entry[T] | None = None

    def get(self, tensors: Tensors, context: Hashable = None) -> T | None:
        latest = self._latest
        if latest is not None and context == latest.context:
            present = latest.pick(tensors)
            try:
                for tensor in present:
                    # The guards abort the process on a tensor without strides. Of those, a nested
                    # one has an address; the others raise here.
                    if type(tensor) not in PLAIN_TYPES or tensor.is_nested:
                        break
                    if (address := tensor.data_ptr()) & 15 or not address:
                        break
                else:
                    if latest.check(*present) and latest.pick_absent(tensors) == latest.nones:
                        return latest.value
            except RuntimeError:
                return None
        views = describe(tensors)
        if views is None or (entry := self.entries.get((views, context))) is None:
            return None
        if entry is latest:
            # The guards also compare what no plan depends on, such as a tensor's class.
            entry = _Entry(entry.value, context, tensors, views)
        self._latest = entry if entry.check else None
        return entry.value

    def put(self, tensors: Tensors, views: Sequence[View | None], context: Hashable, value: T) -> T:
        """`views` is `describe(tensors)`."""
        entry = remember(self.entries, (views, context), _Entry(value, context, tensors, views))
        self._latest = entry if entry.check else None
        return value
