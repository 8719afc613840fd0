"""Finding the plan for a call, faster than the call's tensors can be described."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from operator import itemgetter
from typing import Any, Generic, TypeVar

from normswap.layout import describe
from normswap.torch_internals import tensor_guards

T = TypeVar("T")

LIMIT = 1024
"""Entries per cache. Each shape has its own plan, and making one again compiles nothing."""


def remember(cache: dict[Any, T], key: Any, value: T) -> T:
    """Stores a value, in place of the oldest if the cache is full."""
    for oldest in list(cache)[: 1 - LIMIT] if len(cache) >= LIMIT else ():
        cache.pop(oldest, None)
    cache[key] = value
    return value


@functools.cache
def picker(*positions: int) -> Callable[[Sequence[Any]], Sequence[Any]]:
    """`itemgetter`, but it returns a sequence for any number of positions."""
    if len(positions) > 1:
        return itemgetter(*positions)
    return itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class LayoutCache(Generic[T]):
    """Values by the `View`s of some tensors, and by a context.

    A call usually repeats the one before it, which PyTorch's tensor guards can tell in C++.
    Callers that see different tensors each keep their own cache, over the same `entries`.
    """

    __slots__ = ("_latest", "entries")

    def __init__(self, entries: dict[Any, Any] | None = None) -> None:
        self.entries = {} if entries is None else entries
        self._latest: Any = None

    def get(self, tensors: tuple[Any, ...], context: Hashable) -> T | None:
        latest = self._latest
        if latest is not None:
            value, its_context, pick, check, pick_rest, nones = latest
            picked = pick(tensors)
            if context == its_context and check(*picked) and pick_rest(tensors) == nones:
                for tensor in picked:
                    address = tensor.data_ptr()
                    if address & 15 or not address:
                        break
                else:
                    return value
        views = describe(tensors)
        if (entry := self.entries.get((views, context))) is None:
            return None
        value, shortcut = entry
        # Guards also compare what no plan depends on, such as `requires_grad`.
        self._latest = _shortcut(value, context, tensors, views) if shortcut is latest else shortcut
        return value

    def put(self, tensors: tuple[Any, ...], views: Any, context: Hashable, value: T) -> T:
        """`views` is `describe(tensors)`."""
        self._latest = shortcut = _shortcut(value, context, tensors, views)
        remember(self.entries, (views, context), (value, shortcut))
        return value


def _shortcut(value: Any, context: Hashable, tensors: tuple[Any, ...], views: Any) -> Any:
    if tensor_guards is None or any(view and view[-1] for view in views):
        return None
    pick = picker(*[position for position, view in enumerate(views) if view])
    pick_rest = picker(*[position for position, view in enumerate(views) if not view])
    guards = tensor_guards(*pick(tensors), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return value, context, pick, guards.check, pick_rest, pick_rest(tensors)
