"""Finding the plan for a call, faster than the call's tensors can be described."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Generic, TypeVar

from torch import Tensor

from normswap.layout import PLAIN_TYPES, TensorMeta, describe
from normswap.torch_internals import tensor_guards

T = TypeVar("T")
Tensors = Sequence[Tensor | None]

LIMIT = 1024
"""Entries per cache. Each shape has its own plan, and making one again compiles nothing."""


def remember(cache: dict[Any, T], key: Hashable, value: T) -> T:
    """Stores a value, in place of the oldest if the cache is full."""
    for oldest in list(cache)[: 1 - LIMIT] if len(cache) >= LIMIT else ():
        cache.pop(oldest, None)
    cache[key] = value
    return value


class _Entry(Generic[T]):
    """A cached value, and a fast guard for the calls that it serves, where one is possible."""

    __slots__ = ("context", "matches", "value")

    def __init__(
        self, value: T, context: Hashable, tensors: Tensors, views: Sequence[TensorMeta | None]
    ) -> None:
        self.value, self.context = value, context
        self.matches: Any = None
        if tensor_guards is not None and not any(view and view.misalignment for view in views):
            ids = list(map(id, tensors))
            firsts = tuple(None if t is None else ids.index(id(t)) for t in tensors)
            distinct = [t for place, t in enumerate(tensors) if firsts[place] == place]
            guards = tensor_guards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None)
            self.matches = _matcher(firsts)(guards.check)


_MATCHER = """
def make(check):
    def matches(tensors):
        {names}, = tensors
        return {conditions} and check({distinct})
    return matches
"""
# PyTorch's guards abort the process on a tensor without strides. Of those, a nested one has an
# address, and the others raise when asked for theirs.
_IS_ALIGNED = "type({0}) in PLAIN and not {0}.is_nested and (a := {0}.data_ptr()) and not a & 15"


@functools.cache
def _matcher(firsts: tuple[int | None, ...]) -> Any:
    """Straight-line code, a third faster than a loop. The guards take each tensor only once.

    `firsts` has, for each place, the first that holds the same tensor, or `None` if it holds none.
    """
    names = [f"t{place}" for place in range(len(firsts))]
    distinct = [name for place, name in enumerate(names) if firsts[place] == place]
    conditions = [
        _IS_ALIGNED.format(name)
        if name in distinct
        else f"{name} is {first if first is None else names[first]}"
        for name, first in zip(names, firsts, strict=True)
    ]
    source = _MATCHER.format(
        names=", ".join(names), conditions=" and ".join(conditions), distinct=", ".join(distinct)
    )
    exec(source, namespace := {"PLAIN": PLAIN_TYPES, "__name__": __name__})
    return namespace["make"]


class LayoutCache(Generic[T]):
    """Values by the `TensorMeta`s of a fixed number of tensors, and by a context.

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
            try:
                if latest.matches(tensors):
                    return latest.value
            except RuntimeError:
                return None
        views = describe(tensors)
        if views is None or (entry := self.entries.get((views, context))) is None:
            return None
        if entry is latest:
            # The guards also compare what no plan depends on, such as a tensor's class.
            entry = _Entry(entry.value, context, tensors, views)
        self._latest = entry if entry.matches else None
        return entry.value

    def put(
        self, tensors: Tensors, views: Sequence[TensorMeta | None], context: Hashable, value: T
    ) -> T:
        """`views` is `describe(tensors)`."""
        entry = remember(self.entries, (views, context), _Entry(value, context, tensors, views))
        self._latest = entry if entry.matches else None
        return value
