"""Checking the operators of a block's forward and backward, each before it runs."""

from __future__ import annotations

import contextlib
import gc
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from normswap.blocks import tracing
from normswap.blocks.arguments import tensors_in
from normswap.reasons import Outcome, Unsupported
from normswap.replay.call import BlockCall, Checkpointing, Run
from normswap.replay.guards import Guards
from normswap.replay.reasons import ReplayReason
from normswap.replay.tensors import has_memory
from normswap.torch_internals import (
    TorchDispatchMode,
    is_conversion,
    sets_to_itself,
    tags_of,
    without_modes,
    without_subclasses,
    written_tensors,
)

aten = torch.ops.aten


class _Audit(TorchDispatchMode):
    """Stops a run before an operator that a graph could not repeat, or that has an effect.

    Attributes:
        originals: the ids of the tensors whose aliases must be used, or a gradient would be lost.
        known: the storages that the run may read, by their ids.
        made: those that it has allocated.
    """

    is_replay_audit = True

    def __init__(self, known: Sequence[Tensor]) -> None:
        super().__init__()
        self.originals = {id(t) for t in known if t.requires_grad}
        self.device = known[0].device
        self.known = {id(storage): storage for storage in map(_storage, known)}
        self.made: dict[int, weakref.ref[Any]] = {}

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        if not _does_nothing(operator, args):
            if reason := self._why_not(operator, args, kwargs):
                raise Unsupported(reason)
        result = operator(*args, **kwargs)
        for storage in map(_storage, tensors_in(result)):
            if id(storage) not in self.known:
                self.made[id(storage)] = weakref.ref(storage)
        return result

    def alive(self) -> set[int]:
        """In torch 2.11 a checkpoint itself keeps empty tensors."""
        found = {key: reference() for key, reference in self.made.items()}
        return {key for key, storage in found.items() if storage is not None and storage.nbytes()}

    def _why_not(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Outcome:
        if "c10d" in operator.namespace:
            return ReplayReason.COLLECTIVE
        if operator.__name__.startswith("_fft_"):
            return ReplayReason.FFT
        read, tags = tensors_in([args, kwargs]), tags_of(operator)
        waits = "data_dependent_output" in tags
        if operator is aten.index.Tensor:
            waits = any(t.dtype in (torch.bool, torch.uint8) for t in read[1:])
        elif "dynamic_output_shape" in tags:
            waits = kwargs.get("output_size") is None
        is_elsewhere = torch.device(kwargs.get("device") or "cpu").type != self.device.type
        if "nondeterministic_seeded" in tags:
            if kwargs.get("generator") or (is_elsewhere and not read):
                return ReplayReason.HOST_GENERATOR
        if waits or (is_conversion(operator) and kwargs.get("device") and is_elsewhere):
            return ReplayReason.WAITS(operator)
        is_upload = is_conversion(operator) and not is_elsewhere
        is_upload |= operator is aten.copy_.default and args[0].device == self.device
        for t in read:
            if not has_memory(t):
                return ReplayReason.TENSOR_KIND(type(t).__name__)
            if id(t) in self.originals and operator is not aten.detach.default:
                return ReplayReason.OUTSIDE_TENSOR
            is_made = self._is_made(t)
            # Attention hands its seed to its backward on the CPU, unless it is being captured.
            if t.device != self.device and (is_upload or not (operator.is_view or is_made)):
                return ReplayReason.OTHER_DEVICE(t.device)
            if not is_made and id(_storage(t)) not in self.known:
                return ReplayReason.OUTSIDE_TENSOR
        written = written_tensors(operator, args, kwargs)
        return None if all(map(self._is_made, tensors_in(written))) else ReplayReason.WRITES_TENSOR

    def _is_made(self, tensor: Tensor) -> bool:
        reference = self.made.get(id(storage := _storage(tensor)))
        return reference is not None and reference() is storage


def _does_nothing(operator: Any, args: Any) -> bool:
    # `lift_fresh` only says that `torch.tensor` has just built a constant.
    return operator is aten.lift_fresh.default or sets_to_itself(operator, args)


def _storage(tensor: Tensor) -> Any:
    with without_subclasses():
        return tensor.untyped_storage()


def audit(
    call: BlockCall, guards: Guards, inputs: Sequence[Tensor], after_forward: Callable[[], None]
) -> list[int]:
    """Raises `Unsupported` unless the block only turns its tensors into results and gradients.

    Returns the positions, among the inputs and the guards' tensors, of those that it saves.
    """
    known, saved = [*inputs, *guards.tensors], set[int]()
    run, is_checkpointed = Run(call, guards, inputs), call.checkpointing is not Checkpointing.NONE

    def note(tensor: Tensor) -> Tensor:
        saved.add(id(_storage(tensor)))
        return tensor.detach()

    noting: Any = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with _Audit(known) as seen:
        with contextlib.nullcontext() if is_checkpointed else noting:
            outputs = run.forward(preserves_rng=False)
        with without_modes():
            after_forward()
        run.edges()
        if is_checkpointed:
            _require_freed(seen, {id(_storage(t)) for t in outputs})
        run.backward([torch.ones_like(t) if t.requires_grad else None for t in outputs])
    run.require_unmarked()
    del run, outputs
    _require_freed(seen, set())
    if is_checkpointed:
        return call.positional
    return [i for i, tensor in enumerate(known) if id(_storage(tensor)) in saved]


def _require_freed(seen: _Audit, results: set[int]) -> None:
    """Autograd holds no other storage now, so one that still lives has been stored somewhere."""
    if seen.alive() - results:
        with tracing.paused():
            gc.collect()
    if seen.alive() - results:
        raise Unsupported(ReplayReason.KEEPS_TENSOR)
