"""Whether the GPU has room for graphs. Their pool is lost to the rest of the job."""

from __future__ import annotations

import torch
from torch import nn

_USABLE = 0.9
"""Of the memory. The rest goes to fragmentation and to the graphs themselves."""
_OPTIMIZER_BYTES = 12
"""For each trained weight: a gradient and two moments, which may not exist yet."""


class Budget:
    """It assumes the worst: a pool as large as all that a step allocates beyond its resting state.

    Attributes:
        largest: the most elements that the hidden states of a pass have had, with their padding.
    """

    def __init__(self) -> None:
        self.largest = self._transient = self._resting = 0
        self._growth = 1.0

    def begin_pass(self, device: torch.device, elements: int, has_pool: bool) -> bool:
        """Returns whether this batch is the largest so far."""
        self._growth = max(elements / (self.largest or elements or 1), 1)
        self.largest = max(self.largest, elements)
        if device.type == "cuda":
            stats = torch.cuda.memory_stats_as_nested_dict(device)
            allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
            # A job may reset the peak, but what it has needed stays cached.
            peak = max(allocated["peak"], 0 if has_pool else reserved["current"])
            self._resting = allocated["current"]
            self._transient = max(self._transient, peak - self._resting)
        return self._growth > 1

    def has_room(self, device: torch.device, owner: nn.Module) -> bool:
        if device.type != "cuda":
            return True
        free, total = torch.cuda.mem_get_info(device)
        cap = total * torch.cuda.get_per_process_memory_fraction(device)
        limit = min(cap, free + torch.cuda.memory_reserved(device))
        trained = sum(p.numel() for p in owner.parameters() if p.requires_grad)
        # Attention's memory may grow with the square of the length.
        step = self._transient * self._growth**2
        return self._resting + _OPTIMIZER_BYTES * trained + 2 * step <= _USABLE * limit
