"""Reading a batch's sequences from a block's attention mask."""

from __future__ import annotations

from typing import NamedTuple

import numpy
import torch
from torch import Tensor

from normswap.reasons import Unsupported
from normswap.unpad.reasons import UnpadReason


class Sequences(NamedTuple):
    """Where the real tokens of a padded batch lie, and which of them attend to each other.

    Attributes:
        shape: the batch's rows and its padded length.
        tokens: the index of each real token in the flattened batch, in order.
        lengths: those of the sequences. A row may hold several, or none.
        window: how far back and ahead a token attends, if a sequence is longer than that.
        has_bad_label: a label makes the loss read a padded position.
    """

    shape: tuple[int, int]
    tokens: numpy.ndarray
    lengths: numpy.ndarray
    is_causal: bool = True
    window: tuple[int, int] | None = None
    has_bad_label: bool = False

    @property
    def padding(self) -> int:
        return self.shape[0] * self.shape[1] - len(self.tokens)


def whole_row(length: int) -> Sequences:
    """A batch of one, which has no mask."""
    return Sequences((1, length), numpy.arange(length), numpy.array([length]))


def read(mask: Tensor, labelled: Tensor) -> Sequences:
    """Waits for the GPU once. `labelled` is true at each position whose output a label reads."""
    if mask.ndim == 2:
        kept, is_read = torch.stack([mask, labelled]).cpu().numpy()
        sequences = _from_rows(kept)
    else:
        summary = torch.stack([*_summarize(mask[:, 0]), labelled]).cpu().numpy()
        back, ahead = summary[:2]
        kept, is_interval, is_read = summary[2:].astype(bool)
        if not is_interval[kept].all():
            raise Unsupported(UnpadReason.MASK_PATTERN)
        sequences = _from_reach(kept, back[kept], ahead[kept])
    return sequences._replace(has_bad_label=bool(is_read[~kept].any()))


def _summarize(mask: Tensor) -> tuple[Tensor, ...]:
    """For each query: how far back and ahead it attends, whether to itself, whether without gap."""
    positions = torch.arange(mask.shape[-1], device=mask.device)
    first = mask.view(torch.uint8).argmax(-1)
    last = len(positions) - 1 - mask.view(torch.uint8).flip(-1).argmax(-1)
    between = positions >= first[..., None]
    between &= positions <= last[..., None]
    is_interval = between.eq_(mask).all(-1)
    return positions - first, last - positions, mask.diagonal(0, 1, 2), is_interval


def _from_reach(kept: numpy.ndarray, back: numpy.ndarray, ahead: numpy.ndarray) -> Sequences:
    """A sequence starts at each token that attends to no earlier one."""
    tokens, starts = numpy.flatnonzero(kept), numpy.flatnonzero(back == 0)
    if not len(starts) or starts[0]:
        raise Unsupported(UnpadReason.MASK_PATTERN)
    lengths = numpy.diff(starts, append=len(tokens))
    before = numpy.arange(len(tokens)) - starts.repeat(lengths)
    after = lengths.repeat(lengths) - 1 - before
    left, right, unlimited = int(back.max()), int(ahead.max()), lengths.max() - 1
    if (
        (tokens - tokens[starts].repeat(lengths) != before).any()
        or (back != before.clip(max=left)).any()
        or (ahead != after.clip(max=right)).any()
    ):
        raise Unsupported(UnpadReason.MASK_PATTERN)
    window = None if left == unlimited and right in (0, unlimited) else (left, right)
    return Sequences((len(kept), kept.shape[1]), tokens, lengths, right == 0, window)


def _from_rows(kept: numpy.ndarray) -> Sequences:
    """Flash attention's mask only marks the real tokens. The model knows the rest."""
    runs = numpy.diff(kept, prepend=False, append=False).sum(1) // 2
    if runs.max() != 1:
        raise Unsupported(UnpadReason.MASK_PATTERN)
    return Sequences((len(kept), kept.shape[1]), numpy.flatnonzero(kept), kept.sum(1)[runs > 0])
