"""Telling in constant time that no watched dictionary has been written to.

From Python 3.12 on, PyTorch numbers the writes to all dictionaries whose version has been asked
for with one counter. If two writes of our own get consecutive numbers, none came between them.
Before that, every dictionary moves the counter, and an epoch seldom lasts.
"""

from __future__ import annotations

from typing import Any

from normswap.torch_internals import dict_version

_dial: dict[None, object] = {}
_latest = 0, object()
"""The number of our latest write, and its epoch. One tuple, so that threads need no lock."""


def discount_write(table: dict[Any, Any]) -> object:
    """Call it straight after one write that has changed `table`, and that no watcher minds."""
    global _latest
    (previous, epoch), number = _latest, dict_version(table)
    _latest = number, (epoch := epoch if number == previous + 1 else object())
    return epoch


def _counted() -> object:
    _dial[None] = object()
    return discount_write(_dial)


def _versions_follow_writes() -> bool:
    """In early releases of Python 3.13, setting an object's attribute goes unnoticed."""

    class Probe:
        value = 0

    probe = Probe()
    attributes = vars(probe)
    seen = []
    for value in range(100):
        probe.value = value
        seen.append((dict_version(attributes), _counted()))
    del probe.value
    seen.append((dict_version(attributes), _counted()))
    return all(len(set(column)) == 101 for column in zip(*seen, strict=True))


HAVE_VERSIONS = _versions_follow_writes()


def current() -> object:
    """Equal to an earlier result only if no watched dictionary has changed since.

    It misses an empty `dict` that is filled in bulk, and the order of an `OrderedDict`.
    """
    return _counted() if HAVE_VERSIONS else object()


def watch(*tables: dict[Any, Any]) -> None:
    for table in tables:
        dict_version(table)
