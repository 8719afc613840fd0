"""A norm's cost, for `torch.utils.flop_counter`.

The counter sees operators, and neither a raw launch nor element-wise arithmetic has a cost there.
So while one is active, each norm also calls an operator that does nothing but carry its cost.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from normswap.spec import Spec
from normswap.torch_internals import dispatch_modes


def count(spec: Spec, shape: tuple[int, ...]) -> None:
    """Tells the active counters, if any, of a call on an input of this shape."""
    width = spec.width(shape) if spec.normalize else 0
    counters = [getattr(mode, "counter", None) for mode in dispatch_modes()]
    registries = [c.flop_registry for c in counters if c and hasattr(c, "flop_registry")]
    if registries and width:
        # A counter copies the global table when it is made, so each gets the formula directly.
        for registry in registries:
            registry.setdefault(_operator()[0], _formula)
        _operator()[0](list(shape), width)


def _formula(shape: list[int], width: int, **_: object) -> int:
    """Three multiply-adds per element, at two operations each, and one division per group."""
    return 6 * math.prod(shape) + math.prod(shape) // width


@functools.cache
def _operator() -> tuple[Any, torch.library.Library]:
    library = torch.library.Library("normswap", "FRAGMENT")
    library.define("norm(int[] shape, int width) -> ()")
    library.impl("norm", lambda shape, width: None, "CompositeExplicitAutograd")
    return torch.ops.normswap.norm, library
