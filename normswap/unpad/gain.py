"""Whether unpadding a batch saves more GPU time than it adds in Python. No clock is read."""

from __future__ import annotations

import functools
import math

import torch
from torch import Tensor, nn

from normswap.runtime.modes import autocast_dtype, device_type
from normswap.unpad.attention import widest_flash_head
from normswap.unpad.masks import Sequences
from normswap.unpad.packing import bucket

_BUSY_SECONDS = 4e-3
"""A block's forward and backward take about this long in Python."""
_SAVED_SECONDS = 1e-3
"""Unpadding a block adds up to half of this in Python."""
_MASKED_SLOWDOWN = 3
"""Of SDPA with a dense mask, against flash attention on as many pairs of tokens."""


def weights_in(block: nn.Module) -> int:
    """Two 4-bit weights count as one, which allows for the Python that their layers add."""
    return sum(weight.numel() for weight in block.parameters())


def keeps_gpu_busy(weights: int, x: Tensor) -> bool:
    """Whether a padded block takes the GPU longer than it takes Python."""
    rows, length = x.shape[:2]
    return _seconds(weights, x, rows * length, _MASKED_SLOWDOWN * rows * length**2) >= _BUSY_SECONDS


def saves_enough(weights: int, x: Tensor, sequences: Sequences) -> bool:
    rows, length = sequences.shape
    tokens = rows * length - bucket(len(sequences.tokens))
    pairs = _MASKED_SLOWDOWN * rows * length**2 - int((sequences.lengths**2).sum())
    has_flash = widest_flash_head(x.device, _dtype(x)) > 0
    return _seconds(weights, x, tokens, pairs if has_flash else 0) >= _SAVED_SECONDS


def _seconds(weights: int, x: Tensor, tokens: int, pairs: int) -> float:
    flops = 6 * weights * tokens + 12 * x.shape[-1] * pairs
    return flops / flops_per_second(x.device, _dtype(x))


def _dtype(x: Tensor) -> torch.dtype:
    return autocast_dtype(device_type(x)) or x.dtype


@functools.cache
def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Roughly what large matmuls reach. Work on another device counts for nothing."""
    if device.type != "cuda":
        return math.inf
    card = torch.cuda.get_device_properties(device)
    per_processor = 5e12 if card.major in (9, 10) else 2e12
    return card.multi_processor_count * per_processor / (1 if dtype.itemsize == 2 else 8)
