"""Sorting blocks into kinds, whose members can share a graph."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from normswap.reasons import Outcome, Reason
from normswap.replay.effects import Observer
from normswap.replay.traits import Key, Traits


@dataclass(eq=False)
class Proof:
    """A block as it was in a run that had no effects. It stands while the observer's watch holds.

    Attributes:
        family: equal for blocks of one structure that see the same globals.
        kind: equal for those of a family that agree on all that is known to be read.
        tried: the signatures at which a replay has been compared with the block's own code.
    """

    traits: Traits
    observer: Observer
    settings: Hashable
    family: int | None = None
    kind: int | None = None
    tried: dict[Hashable, None] = field(default_factory=dict)


class Kinds:
    def __init__(self) -> None:
        self._proofs: list[Proof] = []
        self._read: set[Key] = set()
        self._differing: dict[int | None, set[Key]] = {}
        self._sizes: Counter[int | None] = Counter()
        self._numbers = itertools.count()

    def update(self, proofs: list[Proof]) -> None:
        """Before a pass. A block that is proved during the pass has no kind until the next."""
        if proofs == self._proofs:
            return
        self._proofs, self._differing = proofs, {}
        firsts: dict[Hashable, list[Proof]] = {}
        for proof in proofs:
            alike, watch = firsts.setdefault(proof.traits.structure, []), proof.observer.watch
            first = next((one for one in alike if watch.agrees_with(one.observer.watch)), proof)
            alike += [proof] if first is proof else []
            proof.family, theirs = id(first), first.traits.attributes
            differing = {key for key, own in proof.traits.attributes.items() if own != theirs[key]}
            self._differing.setdefault(proof.family, set()).update(differing)
        for proof in proofs:
            keys, traits = self._differing[proof.family], proof.traits
            self._read |= {
                k for k in keys if k[1] in proof.observer.direct or not traits.can_hide(k)
            }
        self._sort()

    def hidden(self, proof: Proof) -> set[Key]:
        """The attributes in which the block differs from others, and that may go unread."""
        return self._differing[proof.family] - self._read

    def add_read(self, keys: Collection[Key]) -> None:
        if keys:
            self._read.update(keys)
            self._sort()

    def why_alone(self, proof: Proof) -> Outcome:
        if proof.kind is None:
            return Reason.PROVING
        if self._sizes[proof.kind] > 1:
            return None
        if keys := sorted(self._differing[proof.family] & self._read):
            return Reason.DIFFERS(", ".join(f"`{'.'.join(filter(None, key))}`" for key in keys))
        return Reason.NO_SIBLING

    def _sort(self) -> None:
        """The kinds get new numbers, so that no graph of an older, wider kind is found."""
        numbers: dict[Hashable, int] = {}
        for proof in self._proofs:
            keys = sorted(self._differing[proof.family] & self._read)
            values = proof.family, tuple([proof.traits.attributes[key] for key in keys])
            proof.kind = numbers.setdefault(values, next(self._numbers))
        self._sizes = Counter(proof.kind for proof in self._proofs)
