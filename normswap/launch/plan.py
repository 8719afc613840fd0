"""From specs and layouts to a function that only allocates and launches."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from itertools import starmap
from typing import Any

import torch
from torch import Tensor

from normswap.launch import groups, rows
from normswap.launch.compile import DeviceProperties
from normswap.launch.description import Description
from normswap.layout import TensorMetas, arrange, picker
from normswap.spec import Spec
from normswap.torch_internals import current_device, empty_strided_cuda


def describe_forward(spec: Spec, operands: TensorMetas, card: DeviceProperties) -> Description:
    return (groups if spec.per_channel else rows).forward(spec, operands, card)


def describe_backward(
    spec: Spec,
    operands: TensorMetas,
    given: TensorMetas,
    wanted: Collection[str],
    card: DeviceProperties,
) -> Description:
    """`given` holds what was saved and the results' gradients. `wanted` names operands."""
    return (groups if spec.per_channel else rows).backward(spec, operands, given, wanted, card)


class Bound:
    """A compiled description. `run` returns all its tensors: the inputs, the new ones, a `None`."""

    def __init__(
        self, work: Description, inputs: Iterable[str], device: torch.device, card: DeviceProperties
    ) -> None:
        self.places = places = {name: place for place, name in enumerate([*inputs, *work.writes])}
        places |= {name: places[same] for name, same in work.aliases.items()}
        self._writes = [(view.shape, view.strides, view.dtype) for view in work.writes.values()]
        self._copies = {places[name]: order for name, order in work.copies.items()}
        self._rearranged = [(places[name], order) for name, order in work.rearranged.items()]
        self.runs = [launch.bind(card, places) for launch in work.launches]

        self._empty = empty_strided_cuda
        if card.target is None:
            self._empty = lambda *view: torch.empty_strided(*view[:2], dtype=view[2], device=device)
        may_switch = card.target is not None and torch.cuda.device_count() > 1
        self._device = card.index if may_switch else None
        self._is_usual = not (self._copies or self._rearranged)

    def picker(self, names: Sequence[str | None]) -> Any:
        """Picks these from a call's tensors, with `None` for those that it does not have."""
        return picker(*[self.places.get(name, -1) if name else -1 for name in names])

    def run(self, inputs: Sequence[Tensor | None]) -> Sequence[Any]:
        if self._device is not None and current_device() != self._device:
            with torch.cuda.device(self._device):
                return self.run(inputs)
        tensors = (*inputs, *starmap(self._empty, self._writes), None)
        if not self._is_usual:
            return self._with_copies(tensors)
        for run in self.runs:
            run(tensors)
        return tensors

    def _with_copies(self, tensors: Sequence[Any]) -> Sequence[Any]:
        readable = [
            arrange(t, self._copies[i]) if i in self._copies else t for i, t in enumerate(tensors)
        ]
        for run in self.runs:
            run(readable)
        results = list(tensors)
        for place, order in self._rearranged:
            results[place] = arrange(results[place], order).clone()
        return tuple(results)
