"""Finding out, from a padded step's gradients, whether a job's loss reads its padding."""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor, nn

from normswap.torch_internals import has_gradient_hooks, local_shard, parameters_of
from normswap.unpad import conventions
from normswap.unpad.packing import Tables

_SAMPLED_WEIGHTS, _SAMPLED_VALUES = 8, 2**14

Place = tuple[weakref.ref[nn.Module], str]
"""Of a weight. It keeps neither the model nor a deleted adapter alive."""


class Evidence:
    """What the finished optimizer steps have shown. It changes only between two steps.

    A step is over when trained weights have other values. That needs no hook, and sees any
    optimizer. It also keeps a job with a learning rate of zero padded, whose results must equal
    those that were computed before, or by a model that we do not know of.

    Attributes:
        cleared: the positions of the blocks whose outputs had a gradient, and none on padding.
        has_stepped: enough for a batch that has no padding to drop.
        frozen: the positions of the blocks that no gradient could reach in the latest pass with
            gradients. A pass without them cannot tell, since PEFT freezes an adapter to disable it.
        readers: those of the blocks that may read padding without a gradient.
        before_reader: those of the blocks that run before one of them.
        tried: for each block that runs padded, the most padding on which that has been tried.
    """

    def __init__(self) -> None:
        self.cleared: set[int] = set()
        self.reads_padding = self.has_stepped = False
        self.frozen: set[int] = set()
        self.tried: dict[int, int] = {}
        self.readers: set[int] = set()
        self.before_reader: set[int] = set()
        self._picks, self._is_waiting = 0, True
        self._peaks: dict[int | None, Tensor] = {}
        """For each block, the largest gradient on padding and anywhere. `None` is for inputs."""
        self._weights: list[Place] = []
        self._sample: list[Tensor] | None = None

    def observe(self, position: int | None, tensor: Tensor, tables: Tables) -> None:
        tensor.register_hook(functools.partial(self._note, position, tables))

    def _note(self, position: int | None, tables: Tables, gradient: Tensor | None) -> None:
        if gradient is not None:
            rows = tables.peaks(gradient).double()
            peaks = torch.stack([rows[tables.dropped.to(rows.device)].amax(), rows.amax()])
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
        self._sample = list(map(_values, self._weights))
        if before is not None and any(map(_differ, before, self._sample)):
            for position, peaks in self._peaks.items():
                on_padding, anywhere = peaks.tolist()
                self.reads_padding |= on_padding > 0
                self.cleared |= {position} if anywhere and position is not None else set()
            self.has_stepped, self._peaks = True, {}
        elif torch.is_grad_enabled() or not self._weights:
            # These may not be the weights that the optimizer holds now.
            self._weights = _some(_trained_weights(owner), self._picks) or self._weights
            self._sample, self._picks = list(map(_values, self._weights)), self._picks + 1
        self._is_waiting = bool(self._peaks)

    def may_step_in_backward(self) -> bool:
        """An optimizer that is fused into the backward hooks each weight."""
        return any(has_gradient_hooks(_weight_at(place)) for place in self._weights)


def _trained_weights(owner: nn.Module) -> list[Place]:
    """In prompt tuning, they all lie outside the module with the blocks."""
    for holder in (owner, *conventions.calling_modules()[-1:]):
        places = [
            (weakref.ref(module), name)
            for module in holder.modules()
            for name, weight in parameters_of(module).items()
            if weight is not None and weight.requires_grad
        ]
        if places:
            return places
    return []


def _some(places: list[Place], turn: int) -> list[Place]:
    """A few from either end, and on each turn some others from between them."""
    first, rest = places[:_SAMPLED_WEIGHTS], places[_SAMPLED_WEIGHTS:]
    between, last = rest[:-_SAMPLED_WEIGHTS], rest[-_SAMPLED_WEIGHTS:]
    stride = 1 + len(between) // _SAMPLED_WEIGHTS
    return first + between[turn % stride :: stride] + last


def _weight_at(place: Place) -> Tensor | None:
    module, name = place[0](), place[1]
    return None if module is None else parameters_of(module).get(name)


def _values(place: Place) -> Tensor:
    weight = _weight_at(place)
    if weight is None or nn.parameter.is_lazy(weight) or weight.layout is not torch.strided:
        return torch.empty(0)
    shard = local_shard(weight).detach()
    if shard.is_meta or not shard.untyped_storage().size():
        return torch.empty(0)
    flat = shard.flatten()
    return flat[:: 1 + len(flat) // _SAMPLED_VALUES].clone()


def _differ(before: Tensor, now: Tensor) -> bool:
    """A weight that has moved, or has been gathered from its shards, has not been trained."""
    is_alike = (before.shape, before.dtype, before.device) == (now.shape, now.dtype, now.device)
    return is_alike and not torch.equal(before, now)
