"""Checking the operators of a block's forward, each before it runs."""

from __future__ import annotations

import functools
import gc
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from normswap.blocks.snapshot import CONSTANTS
from normswap.reasons import Outcome, Unsupported
from normswap.replay.reasons import ReplayReason
from normswap.torch_internals import TorchDispatchMode, is_conversion, written_arguments


class _Facts(NamedTuple):
    """What is true of an operator whatever its arguments.

    Attributes:
        announces: it only says that `torch.tensor` has just built a constant.
        written: the position and name of each argument that it declares that it writes to.
    """

    announces: bool
    converts: bool
    draws: bool
    indexes: bool
    reads_data: bool
    sizes_by_data: bool
    written: list[tuple[int, str]]


@functools.cache
def _facts_of(operator: Any) -> _Facts:
    return _Facts(
        announces=operator is torch.ops.aten.lift_fresh.default,
        converts=is_conversion(operator),
        draws=torch.Tag.nondeterministic_seeded in operator.tags,
        indexes=operator is torch.ops.aten.index.Tensor,
        reads_data=torch.Tag.data_dependent_output in operator.tags,
        sizes_by_data=torch.Tag.dynamic_output_shape in operator.tags,
        written=written_arguments(operator),
    )


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    found = []
    for value in values:
        if type(value) in CONSTANTS:
            continue
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (tuple, list)):
            found += _tensors_in(value)
    return found


class _Audit(TorchDispatchMode):
    """Stops a run before an operator that a graph could not repeat.

    Attributes:
        made: the storages that the run has allocated, by their ids.
        casts: how often each tensor was converted, by its id.
    """

    is_replay_audit = True

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.device, self.casts = inputs[0].device, Counter[int]()
        self.inputs = {id(storage): storage for storage in map(Tensor.untyped_storage, inputs)}
        self.made: dict[int, weakref.ref[Any]] = {}

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        facts, kwargs = _facts_of(operator), kwargs or {}
        if not facts.announces and (reason := self._why_not(operator, facts, args, kwargs)):
            raise Unsupported(reason)
        if facts.converts:
            self.casts[id(args[0])] += 1
        result = operator(*args, **kwargs)
        for storage in map(Tensor.untyped_storage, _tensors_in([result])):
            if id(storage) not in self.inputs:
                self.made[id(storage)] = weakref.ref(storage)
        return result

    def alive(self) -> set[int]:
        return {key for key, storage in self.made.items() if storage() is not None}

    def _why_not(self, operator: Any, facts: _Facts, args: Any, kwargs: dict[str, Any]) -> Outcome:
        read, waits = _tensors_in([*args, *kwargs.values()]), facts.reads_data
        if facts.indexes:
            waits = any(t.dtype in (torch.bool, torch.uint8) for t in read[1:])
        elif facts.sizes_by_data:
            waits = kwargs.get("output_size") is None
        if facts.draws and not read and self._is_elsewhere(kwargs.get("device") or "cpu"):
            return ReplayReason.HOST_GENERATOR
        if waits or (facts.converts and self._is_elsewhere(kwargs.get("device") or self.device)):
            return ReplayReason.WAITS(operator)
        for t in read:
            if t.device != self.device and not operator.is_view:
                return ReplayReason.OTHER_DEVICE(t.device)
            if (key := id(storage := t.untyped_storage())) not in self.inputs:
                if key not in self.made or self.made[key]() is not storage:
                    return ReplayReason.OUTSIDE_TENSOR
        for i, name in facts.written:
            written = _tensors_in([args[i] if i < len(args) else kwargs.get(name)])
            if any(id(t.untyped_storage()) in self.inputs for t in written):
                return ReplayReason.WRITES_TENSOR
        return None

    def _is_elsewhere(self, device: torch.device | str) -> bool:
        return torch.device(device).type != self.device.type


def audit(
    forward: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor], cast_once: Sequence[Tensor]
) -> Sequence[Tensor]:
    """Runs `forward`, and raises `Unsupported` unless it only turns `inputs` into its results."""
    dropping = torch.autograd.graph.saved_tensors_hooks(lambda t: None, lambda t: t)
    with dropping, _Audit(inputs) as seen:
        outputs = forward()
    if any(seen.casts[id(t)] > 1 for t in cast_once):
        raise Unsupported(ReplayReason.SHARED_CAST)
    # With nothing saved for the backward, whatever else still lives has been stored somewhere.
    expected = {id(t.untyped_storage()) for t in outputs}
    if seen.alive() - expected:
        follower = sys.getprofile()
        sys.setprofile(None)
        gc.collect()
        sys.setprofile(follower)
    if seen.alive() - expected:
        raise Unsupported(ReplayReason.KEEPS_TENSOR)
    return outputs
