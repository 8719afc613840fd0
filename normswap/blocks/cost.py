"""How fast a card is likely to multiply and to copy, without reading a clock."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor

from normswap.launch.memory import bandwidth
from normswap.runtime.modes import autocast_dtype, device_type


def matmul_dtype(x: Tensor) -> torch.dtype:
    return autocast_dtype(device_type(x)) or x.dtype


def bytes_per_second(device: torch.device) -> float:
    return bandwidth(device.index) if device.type == "cuda" else math.inf


@functools.cache
def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Roughly what large matmuls reach. Work on another device counts for nothing."""
    if device.type != "cuda":
        return math.inf
    card = torch.cuda.get_device_properties(device)
    per_processor = 5e12 if card.major in (9, 10) else 2e12
    return card.multi_processor_count * per_processor / (1 if dtype.itemsize == 2 else 8)
