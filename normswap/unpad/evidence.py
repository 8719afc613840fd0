"""Finding out, from a padded step's gradients, whether a job's loss reads its padding."""

from __future__ import annotations

import functools

import torch
from torch import Tensor, nn

from normswap.torch_internals import has_gradient_hooks, local_shard, parameters_of
from normswap.unpad import conventions
from normswap.unpad.packing import Packing

_SAMPLED_WEIGHTS, _SAMPLED_VALUES = 8, 2**14


class Evidence:
    """What the finished optimizer steps have shown. It changes only between two steps.

    A step is over when trained weights have other values. That needs no hook, and sees any
    optimizer. It also keeps a job with a learning rate of zero padded, whose results must equal
    those that were computed before, or by a model that we do not know of.

    Attributes:
        cleared: the positions of the blocks whose outputs had a gradient, and none on padding.
        has_stepped: enough for a batch that has no padding to drop.
        last_counter: the position of the last block that reads padding without a gradient.
    """

    def __init__(self) -> None:
        self.cleared: set[int] = set()
        self.reads_padding = self.has_stepped = False
        self.last_counter, self._is_waiting = 0, True
        self._peaks: dict[int | None, Tensor] = {}
        """For each block, the largest gradient on padding and anywhere. `None` is for inputs."""
        self._weights: list[tuple[nn.Module, str]] = []
        self._sample: list[Tensor] | None = None

    def observe(self, position: int | None, tensor: Tensor, packing: Packing) -> None:
        tensor.register_hook(functools.partial(self._note, position, packing))

    def _note(self, position: int | None, packing: Packing, gradient: Tensor | None) -> None:
        if gradient is not None:
            rows = packing.peaks(gradient).double()
            peaks = torch.stack([rows[packing.dropped].amax(), rows.amax()])
            # An overflow under loss scaling shows nothing.
            peaks = peaks.where(peaks.isfinite().all(), 0)
            self._peaks[position] = peaks.maximum(self._peaks.get(position, peaks).to(peaks))
            self._is_waiting = True

    def wait_for_step(self) -> None:
        self._is_waiting = True

    def update(self, owner: nn.Module) -> None:
        """At the start of a pass. It waits for the GPU only while there is something to settle."""
        before, self._sample = self._sample, None
        if not self._is_waiting:
            return
        if before is None:
            self._weights = _trained_weights(owner)
        self._sample = [_values(parameters_of(module).get(name)) for module, name in self._weights]
        if before is not None and any(map(_differ, before, self._sample)):
            for position, peaks in self._peaks.items():
                on_padding, anywhere = peaks.tolist()
                self.reads_padding |= on_padding > 0
                self.cleared |= {position} if anywhere and position is not None else set()
            self.has_stepped, self._peaks = True, {}
        self._is_waiting = bool(self._peaks)

    def may_step_in_backward(self) -> bool:
        """An optimizer that is fused into the backward hooks each weight."""
        return any(has_gradient_hooks(parameters_of(m).get(name)) for m, name in self._weights)


def _trained_weights(owner: nn.Module) -> list[tuple[nn.Module, str]]:
    """A few from either end. In prompt tuning, they all lie outside the module with the blocks."""
    for holder in (owner, *conventions.calling_modules()[-1:]):
        places = [
            (module, name)
            for module in holder.modules()
            for name, weight in parameters_of(module).items()
            if weight is not None and weight.requires_grad
        ]
        if places:
            # The owner holds us, and a cycle would delay freeing its weights.
            places = [place for place in places if place[0] is not holder] or places
            return places[:_SAMPLED_WEIGHTS] + places[_SAMPLED_WEIGHTS:][-_SAMPLED_WEIGHTS:]
    return []


def _values(weight: Tensor | None) -> Tensor:
    shard = torch.empty(0) if weight is None else local_shard(weight).detach()
    if shard.is_meta or not shard.untyped_storage().size():
        return torch.empty(0)
    flat = shard.flatten()
    return flat[:: 1 + len(flat) // _SAMPLED_VALUES].clone()


def _differ(before: Tensor, now: Tensor) -> bool:
    """A weight that has moved, or has been gathered from its shards, has not been trained."""
    is_alike = (before.shape, before.dtype, before.device) == (now.shape, now.dtype, now.device)
    return is_alike and not torch.equal(before, now)
