"""Telling whether any of many dictionaries has changed, without reading their entries."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, compress, count, repeat
from operator import is_, ne
from typing import Any

from normswap.torch_internals import dict_version

_MISSING = object()


def _versions_follow_writes() -> bool:
    """In early releases of Python 3.13, setting an object's attribute goes unnoticed."""

    class Probe:
        value = 0

    probe = Probe()
    attributes = vars(probe)
    versions = set()
    for value in range(100):
        probe.value = value
        versions.add(dict_version(attributes))
    del probe.value
    return len(versions | {dict_version(attributes)}) == 101


HAVE_VERSIONS = _versions_follow_writes()


class Dictionaries:
    """Only a dictionary whose version has moved is compared with its saved entries.

    `equal` decides on an entry that is no longer the same object. No dictionary may be empty,
    since filling an empty one in bulk leaves its version.
    """

    def __init__(self, equal: Callable[[Any, Any], bool]) -> None:
        self._equal = equal
        self._tables: list[dict[Any, Any]] = []
        self._saved: list[tuple[list[Any] | None, list[object]]] = []
        self._versions: list[object] = []

    def add(self, table: dict[Any, Any], names: Iterable[Any] | None = None) -> list[object]:
        """Watches these entries, or else all. Returns their keys and values."""
        chosen = None if names is None else list(names)
        self._tables.append(table)
        self._saved.append((chosen, entries := _entries(table, chosen)))
        self._versions.append(None)
        return entries

    def hold(self) -> bool:
        versions = list(map(dict_version, self._tables))
        if versions == self._versions:
            return True
        for i in compress(count(), map(ne, versions, self._versions)):
            names, saved = self._saved[i]
            if len(entries := _entries(self._tables[i], names)) != len(saved):
                return False
            if all(map(is_, entries, saved)):
                self._versions[i] = versions[i]
            elif not all(map(self._equal, entries, saved)):
                return False
        return True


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
