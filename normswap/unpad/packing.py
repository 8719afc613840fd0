"""Gathering a batch's real tokens into one row, and scattering them back."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy
import torch
from torch import Tensor

from normswap.spec import Kernel
from normswap.torch_internals import direct_apply, run_after_backward, version_of, with_batch_last
from normswap.unpad.masks import Sequences
from normswap.unpad.rows import take_rows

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


def bucket(tokens: int, spare: float = 0, most: float = math.inf) -> int:
    """The size that a count of tokens is rounded up to, so that few shapes recur.

    Each size costs replay a capture. So they may lie `spare` tokens apart, up to a size of `most`.
    """
    octave = 1 << (tokens.bit_length() - 1)
    steps = [max(octave // sizes, _SMALLEST_STEP) for sizes in _SIZES_PER_OCTAVE]
    sizes = {step: -(-tokens // step) * step for step in steps}
    return max(
        size for step, size in sizes.items() if step == steps[0] or (step <= spare and size <= most)
    )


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

        index = numpy.full(self.size, -1)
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
        filled = [numpy.where(index < 0, tokens[0], index), inverse.clip(min=offset)]
        tables = [*filled, index, inverse, numpy.flatnonzero(inverse < 0), bounds]
        joined = torch.from_numpy(numpy.concatenate(tables)).to(device, non_blocking=True)
        *parts, wide = joined.split([len(t) for t in tables])
        self.tables = Tables(sequences.shape, hash((rows, length, tokens.tobytes())), *parts)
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
        identity: equal for batches with the same padding.
        index: for each packed token, its position in the flattened batch. `inverse` leads back.
        real_index, real_inverse: the same for gradients, with -1 for filler and padding.
        dropped: the padded positions.
        checks_at_once: whether a weight may be updated before the backward ends.
    """

    shape: tuple[int, int]
    identity: int
    index: Tensor
    inverse: Tensor
    real_index: Tensor
    real_inverse: Tensor
    dropped: Tensor
    checks_at_once: bool = False
    kernel: Kernel = Kernel.PYTORCH

    def packed_rows(self, padded: Tensor, only_real: bool = False) -> Tensor:
        index = self.real_index if only_real else self.index
        return take_rows(padded, index, (1, index.numel()), self.kernel)

    def padded_rows(self, packed: Tensor, only_real: bool = False) -> Tensor:
        index = self.real_inverse if only_real else self.inverse
        return take_rows(packed, index, self.shape, self.kernel)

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
        gradient = tables.padded_rows(upstream, only_real=True)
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
        return ctx.tables.packed_rows(upstream, only_real=True), None


_gather, _scatter = direct_apply(_Gather), direct_apply(_Scatter)
