"""A module's sites, and the operations that its rewritten methods call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from normswap.fuse import pending, sites
from normswap.fuse.marks import Kind, Place
from normswap.fuse.rotary import RotarySite
from normswap.spec import Kernel

_SITES: dict[Kind, type[sites.Site]] = {
    Kind.NORM: sites.NormSite,
    Kind.INLINE_NORM: sites.InlineSite,
    Kind.ROTARY: RotarySite,
    Kind.GATED: sites.ActivationSite,
    Kind.ACTIVATED: sites.ActivationSite,
    Kind.MODULATION: sites.ModulationSite,
}


class Sites:
    """Pickles name this class, and hold its two options.

    Attributes:
        at: a site for each of its class's places, from the first call on.
        bypass: why the latest call ran the original method, or "".
    """

    force = staticmethod(pending.force)
    settle = staticmethod(pending.settle)
    cast = staticmethod(pending.cast)
    add = staticmethod(pending.add)
    product = staticmethod(pending.product)
    multiply = staticmethod(sites.multiply)

    def __init__(self, kernel: Kernel, recompute: bool) -> None:
        self.kernel, self.recompute, self.bypass = kernel, recompute, ""
        self.at: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Sites, (self.kernel, self.recompute)

    def start(self, places: Sequence[Place]) -> None:
        self.at = [_SITES[place.kind](place, self.kernel, self.recompute) for place in places]

    @staticmethod
    def wait(value: object) -> Any:
        return value.watch() if isinstance(value, pending.Pending) else value
