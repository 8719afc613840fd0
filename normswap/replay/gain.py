"""Whether replay makes a call faster. If the GPU is busy anyway, captures and copies are a loss."""

from __future__ import annotations

from typing import Any

from torch import nn

from normswap.blocks.cost import flops_per_second, matmul_dtype
from normswap.replay.call import BlockCall
from normswap.runtime.cache import remember

_BUSY_SECONDS = 8e-3
"""Of matmuls at full speed. Such a block takes the GPU longer than a slow host takes to run it."""


class Gains:
    """A class of block is timed once for each kind of call that an estimate does not rule out."""

    def __init__(self) -> None:
        self._timed: dict[object, bool] = {}
        self._weights: dict[type, int] = {}

    def pays(self, block: nn.Module, call: BlockCall, is_forced: bool) -> bool | None:
        """`None` until it has been timed."""
        x, cls = call.tensors[0], type(block)
        if cls not in self._weights:
            # A token meets only a few of the experts, whose weights have three dimensions.
            self._weights[cls] = sum(p.numel() for p in block.parameters() if p.ndim == 2)
        flops = 6 * self._weights[cls] * x.shape[0] * x.shape[1] if x.ndim == 3 else 0
        if not is_forced and flops > _BUSY_SECONDS * flops_per_second(x.device, matmul_dtype(x)):
            return False
        return self._timed.get((cls, call.key))

    def note(self, block: nn.Module, call: BlockCall, is_faster: bool) -> None:
        shape: Any = type(block), call.key
        remember(self._timed, shape, is_faster)
