"""Telling whether any of many dictionaries has changed, without reading their entries."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, count, repeat
from operator import is_, is_not, ne
from typing import Any

from normswap import epoch
from normswap.torch_internals import dict_version

_MISSING = object()


class Dictionaries:
    """Only a dictionary whose version has moved is compared with its saved entries.

    `equal` decides on an entry that is no longer the same object. No plain `dict` may be empty,
    since filling an empty one in bulk leaves its version.
    """

    def __init__(self, equal: Callable[[Any, Any], bool]) -> None:
        self._equal = equal
        self._tables: list[dict[Any, Any]] = []
        self._saved: list[tuple[list[Any] | None, list[object]]] = []
        self._versions: list[object] = []
        self._empty: list[OrderedDict[Any, Any]] = []
        self._scan: tuple[object, list[int]] = None, []
        """The epoch in which the versions were last read, and the tables that differed then."""

    def add(self, table: dict[Any, Any], names: Iterable[Any] | None = None) -> list[object]:
        """Watches these entries, or else all. Returns their keys and values."""
        chosen = None if names is None else list(names)
        self._tables.append(table)
        self._saved.append((chosen, entries := _entries(table, chosen)))
        self._versions.append(None)
        self._scan = None, []
        return entries

    def add_empty(self, table: OrderedDict[Any, Any]) -> None:
        epoch.watch(table)
        self._empty.append(table)
        self._scan = None, []

    def hold(self) -> bool:
        now, (then, differing) = epoch.current(), self._scan
        if now != then:
            if any(self._empty):
                return False
            versions = list(map(dict_version, self._tables))
            differing = []
            for i in compress(count(), map(ne, versions, self._versions)):
                if self._matches(i, is_):
                    self._versions[i] = versions[i]
                else:
                    differing.append(i)
            self._scan = now, differing
        return all(self._matches(i, self._equal) for i in differing)

    def _matches(self, i: int, equal: Callable[[Any, Any], bool]) -> bool:
        names, saved = self._saved[i]
        if len(entries := _entries(self._tables[i], names)) != len(saved):
            return False
        replaced = list(map(is_not, entries, saved))
        return all(map(equal, compress(entries, replaced), compress(saved, replaced)))


def base_of(mapping: dict[Any, Any]) -> Any:
    """A subclass's own methods may build or import what they return."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


class Named:
    """The values under some keys, as they are whenever it is read."""

    def __init__(self, table: dict[Any, Any], names: list[Any]) -> None:
        self.table, self.names = table, names

    def __len__(self) -> int:
        return len(self.names)

    def __iter__(self) -> Iterator[object]:
        return map(self.table.get, self.names, repeat(_MISSING))


def _entries(table: dict[Any, Any], names: list[Any] | None) -> list[object]:
    if names is None:
        return list(chain.from_iterable(base_of(table).items(table)))
    return list(Named(table, names))
