"""Whether replay makes a call faster. If the GPU is busy anyway, captures and copies are a loss."""

from __future__ import annotations

from typing import Any

from torch import nn

from normswap.blocks.cost import bytes_per_second, flops_per_second, matmul_dtype
from normswap.replay.call import BlockCall
from normswap.replay.graphs import Graphs
from normswap.replay.verification import Verification
from normswap.runtime.cache import remember

_BUSY_SECONDS = 8e-3
"""Of matmuls at full speed. Such a block takes the GPU longer than a slow host takes to run it."""
_CHEAP_COPIES, _DOUBT = 0.01, 3
"""An unpadded block whose copies take the GPU so small a share gets the benefit of the doubt. The
timing leaves out unpadding's own Python, and the cold caches of a job."""
_TIMINGS = 8
"""Another process may have the GPU for a moment."""


def is_faster(graphs: Graphs, verification: Verification) -> bool:
    """Whether a replay takes the GPU less time than the block's own code takes the host."""
    host = verification.host_seconds()
    copying = 2 * graphs.copied / bytes_per_second(verification.call.device)
    doubt = _DOUBT if verification.call.bucket else 1
    timings = (verification.replay_seconds(graphs) for _ in range(_TIMINGS))
    return any(gpu < host * (doubt if copying < _CHEAP_COPIES * gpu else 1) for gpu in timings)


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
        timed = self._timed.get((cls, call.key))
        return timed if timed is None else timed or is_forced

    def note(self, block: nn.Module, call: BlockCall, pays: bool) -> None:
        shape: Any = type(block), call.key
        remember(self._timed, shape, pays)
