"""Whether unpadding a batch saves more GPU time than it adds in Python. No clock is read."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from normswap.runtime.modes import autocast_dtype, device_type
from normswap.unpad.attention import widest_flash_head
from normswap.unpad.masks import Sequences
from normswap.unpad.packing import bucket

_LEAST_SECONDS = 1e-3
"""To be saved in a block's forward and backward. Unpadding it takes a third of that in Python."""
_MASKED_SLOWDOWN = 3
"""Of SDPA with a dense mask, against flash attention on as many pairs of tokens."""


def weights_in(block: nn.Module) -> int:
    """Four-bit weights are stored two to a byte."""
    return sum(p.numel() * (2 if p.dtype is torch.uint8 else 1) for p in block.parameters())


def pays(weights: int, x: Tensor, sequences: Sequences | None = None) -> bool:
    """Without `sequences`, whether it could if the batch were all padding."""
    rows, length, width = x.shape[0], x.shape[1], x.shape[-1]
    dtype = autocast_dtype(device_type(x)) or x.dtype
    tokens, pairs = rows * length, float(_MASKED_SLOWDOWN * rows * length**2)
    if sequences is not None:
        tokens -= bucket(len(sequences.tokens))
        pairs -= float((sequences.lengths**2).sum())
    if not widest_flash_head(x.device, dtype):
        pairs = 0
    flops = 6 * weights * tokens + 12 * width * pairs
    return flops >= _LEAST_SECONDS * flops_per_second(x.device, dtype)


@functools.cache
def flops_per_second(device: torch.device, dtype: torch.dtype) -> float:
    """Roughly what large matmuls reach."""
    card = torch.cuda.get_device_properties(device)
    per_processor = 5e12 if card.major in (9, 10) else 2e12
    return card.multi_processor_count * per_processor / (1 if dtype.itemsize == 2 else 8)
