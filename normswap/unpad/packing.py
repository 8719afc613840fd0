"""Gathering a batch's real tokens into one row, and scattering them back."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from normswap.torch_internals import direct_apply, run_after_backward, version_of, with_batch_last
from normswap.unpad.masks import Sequences

_SIZES_PER_OCTAVE = (16, 8, 4)
_SMALLEST_STEP = 64
_LONGEST_AT_LEAST, _BOUNDS_STEP = 1024, 8
"""The longest sequence and the number of sequences are rounded up too, so that they recur."""
_ZERO_ON_PADDING = "_normswap_zero_on_padding"
"""Marks a gradient that a gather has made, which the block before need not check."""
_GRADIENT_ON_PADDING = (
    "normswap: a gradient reached a padded position that was not computed, so this step's "
    "gradients are wrong. The loss did not read padding when training began, and does now. "
    "Mask the loss, or pass `unpad=False` (`--no-unpad` to `normswap run`)."
)


def bucket(tokens: int, cheap: float = 0) -> int:
    """The size that a count of tokens is rounded up to, so that few shapes recur.

    Each size costs replay a capture. So they lie as far apart as filler is `cheap`, in tokens.
    """
    octave = 1 << (tokens.bit_length() - 1)
    steps = [octave // sizes for sizes in _SIZES_PER_OCTAVE]
    step = max(_SMALLEST_STEP, steps[0], *[step for step in steps if step <= cheap])
    return -(-tokens // step) * step


class Packing:
    """A row of `size` tokens: the real ones from `offset` on, and filler around them.

    The filler forms sequences of its own, since attention leaves rows outside its bounds
    unwritten. Filler and padding hold copies of a real token: zeros would make a later division
    by a vector's length NaN. No gradient flows through those copies.

    Attributes:
        mask: the padded batch's own, for the attention that flash attention cannot do.
        bounds: where each sequence starts, and where the last one ends.
        shared: the latest block's arguments that need no gradient, such as cos and sin, each with
            its packed form. The next block mostly has the same.
    """

    def __init__(
        self,
        sequences: Sequences,
        mask: Tensor | None,
        device: torch.device,
        size: int,
        offset: int = 0,
    ) -> None:
        tokens, (rows, length) = sequences.tokens, sequences.shape
        self.sequences, self.mask, self.size = sequences, mask, size
        self.real = slice(offset, offset + len(tokens))
        self.shared: dict[object, tuple[Tensor, Tensor]] = {}
        longest = int(sequences.lengths.max())
        self.longest = min(self.size, max(1 << (longest - 1).bit_length(), _LONGEST_AT_LEAST))

        index = numpy.full(self.size, tokens[0])
        index[self.real] = tokens
        inverse = numpy.full(rows * length, -1)
        inverse[tokens] = numpy.arange(self.size)[self.real]
        starts = [
            numpy.arange(0, offset, self.longest),
            offset + sequences.lengths.cumsum() - sequences.lengths,
            numpy.arange(self.real.stop, self.size, self.longest),
        ]
        # The last sequences are empty.
        count = max(sum(map(len, starts)), len(sequences.lengths) + 1)
        bounds = numpy.full(count + -count % _BOUNDS_STEP + 1, self.size)
        bounds[: sum(map(len, starts))] = numpy.concatenate(starts)
        tables = [index, inverse.clip(min=offset), numpy.flatnonzero(inverse < 0), bounds]
        joined = torch.from_numpy(numpy.concatenate(tables)).to(device, non_blocking=True)
        indices, inverses, dropped, wide = joined.split([len(t) for t in tables])
        identity = hash((rows, length, tokens.tobytes()))
        self.tables = Tables(sequences.shape, indices, inverses, dropped, self.real.stop, identity)
        self.bounds = wide.int()

    def gather(self, padded: Tensor) -> Tensor:
        """From `[rows, length, ...]` to `[1, size, ...]`."""
        return _gather(padded, self.tables)

    def scatter(self, packed: Tensor) -> Tensor:
        """The way back. The backward raises if a gradient reaches the padding."""
        return _scatter(packed, self.tables)


@dataclass(eq=False)
class Tables:
    """All that a backward needs of a `Packing`. They live for as long as the loss is kept.

    Attributes:
        index: for each packed token, its position in the flattened batch. `inverse` leads back.
        dropped: the padded positions.
        end: where the real tokens end in the packed row.
        identity: equal for batches with the same padding.
        checks_at_once: whether a weight may be updated before the backward ends.
    """

    shape: tuple[int, int]
    index: Tensor
    inverse: Tensor
    dropped: Tensor
    end: int
    identity: int
    checks_at_once: bool = False

    def packed_rows(self, padded: Tensor) -> Tensor:
        # `flatten` does not take the gradients of `is_grads_batched`.
        rows = padded.reshape(self.inverse.numel(), *padded.shape[2:])
        return rows.index_select(0, self.index).unsqueeze(0)

    def padded_rows(self, packed: Tensor) -> Tensor:
        return packed.squeeze(0).index_select(0, self.inverse).view(*self.shape, *packed.shape[2:])

    def peaks(self, gradient: Tensor) -> Tensor:
        """The largest magnitude at each position of the flattened batch."""
        rows = with_batch_last(gradient).detach().reshape(len(self.inverse), -1)
        return torch.linalg.vector_norm(rows, torch.inf, dim=1)

    def check(self, gradient: Tensor) -> None:
        """An overflow under loss scaling makes the padding's zeros NaN, so those do not count."""
        if getattr(gradient, _ZERO_ON_PADDING, None) == (self.identity, version_of(gradient)):
            return
        found = self.peaks(gradient)[self.dropped].nan_to_num(0, 0).any()
        if self.checks_at_once or not found.is_cuda:
            _raise_if(found)
            return
        # By the end of the backward the flag has long arrived, so the GPU never runs dry.
        flag, arrival = found.to("cpu", non_blocking=True), torch.cuda.Event()
        arrival.record(torch.cuda.current_stream(found.device))
        run_after_backward(functools.partial(_raise_if, flag, arrival))


def _raise_if(flag: Tensor, arrival: torch.cuda.Event | None = None) -> None:
    if arrival is not None:
        arrival.synchronize()
    if flag:
        raise RuntimeError(_GRADIENT_ON_PADDING)


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, padded: Tensor, tables: Tables) -> Tensor:
        ctx.tables = tables
        # Autograd forbids writing to a view that a custom function returns.
        return tables.packed_rows(padded).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        tables = ctx.tables
        gradient = tables.padded_rows(upstream)
        gradient.view(tables.inverse.numel(), -1).index_fill_(0, tables.dropped, 0)
        setattr(gradient, _ZERO_ON_PADDING, (tables.identity, version_of(gradient)))
        return gradient, None


class _Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: Tensor, tables: Tables) -> Tensor:
        ctx.tables = tables
        ctx.set_materialize_grads(False)
        return tables.padded_rows(packed).detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> tuple[Tensor | None, None]:
        if upstream is None:
            return None, None
        if ctx.tables.dropped.numel():
            ctx.tables.check(upstream)
        gradient = ctx.tables.packed_rows(upstream)
        gradient[:, ctx.tables.end :] = 0
        return gradient, None


_gather, _scatter = direct_apply(_Gather), direct_apply(_Scatter)
