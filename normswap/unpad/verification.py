"""Showing by experiment that a block keeps sequences apart, and gives the padded result.

The batch is made up, so that the verdict does not depend on the one at hand: it has left padding,
right padding and a full row. Packed, it lies between filler of NaNs, which must not spread.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy
import torch
from torch import Tensor

from normswap.blocks.arguments import ArgumentReason, tensors_in
from normswap.reasons import Fallback, Unsupported
from normswap.torch_internals import is_end_of_recomputation
from normswap.unpad import conventions
from normswap.unpad.call import Call, Forward, run
from normswap.unpad.masks import Sequences
from normswap.unpad.packing import Packing
from normswap.unpad.reasons import UnpadReason
from normswap.unpad.sandbox import Audit, sandbox

_LENGTH = 24
_SPANS = ((0, 17), (11, 24), (0, 24))
"""Of each row's real tokens."""
_MARGIN = 16
"""Filler after them. It also keeps the packed size from equalling a power of two, as widths do."""
_SMALL = 160
_ROUNDINGS = 4
_FINEST, _TF32 = 1e-5, 1e-3


def verify(forward: Forward, call: Call, size: int) -> conventions.Style | Fallback:
    """The style in which the block can run on up to `size` packed tokens, or why there is none."""
    reason: Fallback = UnpadReason.DIFFERS
    for style in conventions.styles(call.mask_rank, call.x):
        try:
            experiment = _Experiment(forward, call, style)
            # With gradients, a block may do more. At full size, it may scale by the length.
            with torch.enable_grad():
                expected, audit = experiment.run(None)
                results, packed = experiment.run(_SMALL)
                experiment.compare(results, expected, audit)
            with torch.no_grad():
                experiment.compare(experiment.run(max(size, _SMALL))[0], expected, audit)
        except Exception as error:
            reason = why_failed(error)
        else:
            return UnpadReason.SUMMARISES if packed.summarises else style
    return reason


def why_failed(error: Exception) -> Fallback:
    if is_end_of_recomputation(error):
        raise error
    if isinstance(error, Unsupported):
        return error.fallback
    if "PackedMask" in str(error):
        return UnpadReason.MASK_USE
    return UnpadReason.FAILED(type(error).__name__, str(error).partition("\n")[0])


class _Experiment:
    def __init__(self, forward: Forward, call: Call, style: conventions.Style) -> None:
        self.forward, self.call, self.style, self.device = forward, call, style, call.x.device
        spans = _SPANS if call.mask_rank else [(0, _LENGTH)] * len(_SPANS)
        kept = numpy.array([[a <= i < b for i in range(_LENGTH)] for a, b in spans])
        self.sequences = Sequences((len(spans), _LENGTH), numpy.flatnonzero(kept), kept.sum(1))
        self.kept = torch.from_numpy(kept).to(self.device)
        causal = self.kept[:, None, None].expand(-1, 1, _LENGTH, -1).tril()
        self.mask = {4: causal, 2: self.kept, 0: None}[call.mask_rank]
        # Real activations have outliers, beside which an error would look small.
        noise = numpy.random.default_rng(0).standard_normal((*kept.shape, *call.x.shape[2:]))
        self.x = torch.from_numpy(noise).to(call.x)

    def run(self, size: int | None) -> tuple[list[Tensor], Audit]:
        """On `size` tokens and the margin, with the real ones last; or padded."""
        total = (size or _SMALL) + _MARGIN
        offset = total - _MARGIN - len(self.sequences.tokens)
        packing = Packing(self.sequences, self.mask, self.device, total, offset)
        arguments, withheld = self.call.converted(self._converter(packing if size else None))
        before = _identities(arguments)
        style = self.style if size else None
        with sandbox(self.device, total if size else None) as audit:
            results = run(self.forward, arguments, self.call.place, withheld, packing, style)
        if _identities(arguments) != before:
            raise Unsupported(ArgumentReason.CHANGED)
        if size and audit.draws:
            raise Unsupported(UnpadReason.RANDOM)
        return [self._real_rows(t.detach()) for t in tensors_in(results)], audit

    def _converter(self, packing: Packing | None) -> Callable[[Tensor], Tensor]:
        def convert(tensor: Tensor) -> Tensor:
            rows, columns = [
                torch.arange(wanted, device=tensor.device) % size
                for wanted, size in zip(self.kept.shape, tensor.shape, strict=False)
            ]
            result = self.x.clone() if tensor is self.call.x else tensor[rows[:, None], columns]
            result = packing.tables.packed_rows(result.detach()) if packing else result.detach()
            if packing and result.is_floating_point():
                result[:, : packing.real.start] = result[:, packing.real.stop :] = torch.nan
            return result.requires_grad_().clone() if tensor is self.call.x else result

        return convert

    def _real_rows(self, tensor: Tensor) -> Tensor:
        if tensor.device != self.device:
            raise Unsupported(UnpadReason.DEVICE)
        if tensor.shape[:1] == (self.kept.numel(),):
            tensor = tensor.unflatten(0, self.kept.shape)
        if tensor.shape[:2] != self.kept.shape:
            raise Unsupported(UnpadReason.OUTPUT)
        return tensor[self.kept].reshape(len(self.sequences.tokens), -1)

    def compare(self, results: list[Tensor], expected: list[Tensor], audit: Audit) -> None:
        x, epsilon = self._real_rows(self.x), epsilon_of(audit, self.device)
        # A checkpoint takes the cache away, so a run with gradients may have fewer results.
        for ours, theirs in zip(results, expected, strict=False):
            if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
                raise Unsupported(UnpadReason.OUTPUT)
            if ours.isnan().any():
                raise Unsupported(UnpadReason.MIXES)
            agrees = agreement(ours, theirs, x, epsilon)
            # In low precision, a rounding sends some tokens to other experts.
            needed = 0.5 if audit.routes and epsilon > _FINEST else 1
            if any(s.double().mean() < needed for s in agrees.split([*self.sequences.lengths])):
                raise Unsupported(UnpadReason.DIFFERS)


def epsilon_of(audit: Audit, device: torch.device) -> float:
    is_tf32 = device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return max(audit.epsilon, _TF32 if is_tf32 else _FINEST)


def agreement(ours: Tensor, theirs: Tensor, x: Tensor, epsilon: float) -> Tensor:
    """Each token may be off by a few roundings of what the block adds, and one of the sum."""
    last = torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
    ours, theirs = ours.double(), theirs.double()
    size = added = theirs.norm(dim=1)
    if theirs.shape == x.shape:
        added = added.minimum((theirs - x.to(theirs)).norm(dim=1))
    return (ours - theirs).norm(dim=1) <= _ROUNDINGS * epsilon * added + last * size


def _identities(value: Any) -> object:
    if type(value) in (tuple, list, dict):
        return [*map(_identities, value.values() if type(value) is dict else value)]
    return id(value)
