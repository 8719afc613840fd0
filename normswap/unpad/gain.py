"""Whether unpadding a batch makes the job faster, and to what size. No clock is read."""

from __future__ import annotations

from torch import Tensor, nn

from normswap.blocks.cost import flops_per_second, matmul_dtype
from normswap.unpad.attention import widest_flash_head
from normswap.unpad.masks import Sequences
from normswap.unpad.packing import bucket

_BUSY_SECONDS = 4e-3
"""A block's forward and backward take about this long in Python."""
_SAVED_SECONDS = 1e-3
"""Unpadding a block adds up to half of this in Python."""
_FILLER_SECONDS = 2.5e-4
"""Of a block's matmuls. In a few thousand batches, finer buckets would save less than they cost."""
_MOST_FILLER = 512
"""Tokens. A narrow block's time lies less in its matmuls."""
_MASKED_SLOWDOWN = 3
"""Of SDPA with a dense mask, against flash attention on as many pairs of tokens."""


def weights_in(block: nn.Module) -> int:
    """Two 4-bit weights count as one, which allows for the Python that their layers add."""
    return sum(weight.numel() for weight in block.parameters() if not nn.parameter.is_lazy(weight))


def size_for(weights: int, x: Tensor, sequences: Sequences) -> int:
    """The batch's bucket. Off a GPU, nothing is captured."""
    per_token, tokens = _seconds(weights, x, 1, 0), len(sequences.tokens)
    spare = per_token and min(_FILLER_SECONDS / per_token, _MOST_FILLER)
    return bucket(tokens, spare, most=tokens + sequences.padding)


def pays(weights: int, x: Tensor, sequences: Sequences) -> bool:
    """A batch that leaves the GPU waiting gains by its bucket, for which replay keeps graphs.

    That holds with `replay=False` too, so that a seed gives the same run either way.
    """
    rows, length = sequences.shape
    if _seconds(weights, x, rows * length, _MASKED_SLOWDOWN * rows * length**2) < _BUSY_SECONDS:
        return True
    tokens = rows * length - size_for(weights, x, sequences)
    pairs = _MASKED_SLOWDOWN * rows * length**2 - int((sequences.lengths**2).sum())
    has_flash = widest_flash_head(x.device, matmul_dtype(x)) > 0
    return _seconds(weights, x, tokens, pairs if has_flash else 0) >= _SAVED_SECONDS


def _seconds(weights: int, x: Tensor, tokens: int, pairs: int) -> float:
    flops = 6 * weights * tokens + 12 * x.shape[-1] * pairs
    return flops / flops_per_second(x.device, matmul_dtype(x))
