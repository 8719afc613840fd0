"""Sorting blocks into kinds, whose members can share a graph."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from normswap.reasons import Outcome
from normswap.replay.effects import Observer
from normswap.replay.reasons import ReplayReason
from normswap.replay.structure import Key, Structure


@dataclass(eq=False)
class Guards:
    """A block as it was in a run that had no effects. It stands while the observer's watch holds.

    Attributes:
        family: equal for blocks of one structure that see the same globals.
        kind: equal for those of a family that agree on all that is known to be read.
        tried: the signatures at which a replay has been compared with the block's own code.
    """

    structure: Structure
    observer: Observer
    settings: Hashable
    family: int | None = None
    kind: int | None = None
    tried: dict[Hashable, None] = field(default_factory=dict)


class Kinds:
    def __init__(self) -> None:
        self._all_guards: list[Guards] = []
        self._read: set[Key] = set()
        self._differing: dict[int | None, set[Key]] = {}
        self._sizes: Counter[int | None] = Counter()
        self._numbers = itertools.count()

    def update(self, all_guards: list[Guards]) -> None:
        """Before a pass. A block that is proved during the pass has no kind until the next."""
        if all_guards == self._all_guards:
            return
        self._all_guards, self._differing = all_guards, {}
        firsts: dict[Hashable, list[Guards]] = {}
        for guards in all_guards:
            alike, snapshot = (
                firsts.setdefault(guards.structure.layout, []),
                guards.observer.snapshot,
            )
            first = next(
                (one for one in alike if snapshot.agrees_with(one.observer.snapshot)), guards
            )
            alike += [guards] if first is guards else []
            guards.family, theirs = id(first), first.structure.attributes
            differing = {
                key for key, own in guards.structure.attributes.items() if own != theirs[key]
            }
            self._differing.setdefault(guards.family, set()).update(differing)
        for guards in all_guards:
            keys, structure = self._differing[guards.family], guards.structure
            self._read |= {
                k for k in keys if k[1] in guards.observer.direct or not structure.can_hide(k)
            }
        self._sort()

    def hidden(self, guards: Guards) -> set[Key]:
        """The attributes in which the block differs from others, and that may go unread."""
        return self._differing[guards.family] - self._read

    def add_read(self, keys: Collection[Key]) -> None:
        if keys:
            self._read.update(keys)
            self._sort()

    def why_alone(self, guards: Guards) -> Outcome:
        if guards.kind is None:
            return ReplayReason.WARMING_UP
        if self._sizes[guards.kind] > 1:
            return None
        if keys := sorted(self._differing[guards.family] & self._read):
            return ReplayReason.DIFFERS(
                ", ".join(f"`{'.'.join(filter(None, key))}`" for key in keys)
            )
        return ReplayReason.NO_SIBLING

    def _sort(self) -> None:
        """The kinds get new numbers, so that no graph of an older, wider kind is found."""
        numbers: dict[Hashable, int] = {}
        for guards in self._all_guards:
            keys = sorted(self._differing[guards.family] & self._read)
            values = guards.family, tuple([guards.structure.attributes[key] for key in keys])
            guards.kind = numbers.setdefault(values, next(self._numbers))
        self._sizes = Counter(guards.kind for guards in self._all_guards)
