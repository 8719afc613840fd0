"""Finding what a block does besides computing its result, since a replay would leave that out."""

from __future__ import annotations

import contextlib
import gc
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor

from normswap.reasons import Fallback, Outcome, Reason, Unsupported
from normswap.replay.watch import Watch
from normswap.torch_internals import TorchDispatchMode, written_arguments

_HOOKING = (Tensor.register_hook.__code__, Tensor.register_post_accumulate_grad_hook.__code__)
_EFFECTS = {"print", "write", "retain_grad", "register_hook", "register_prehook"}
"""Functions in C that a replay would not call, and that change nothing which a `Watch` sees."""


class HostGenerators:
    """The states of the generators that a graph cannot advance."""

    def __init__(self, device: torch.device) -> None:
        self._numpy = sys.modules.get("numpy.random")
        self._python, self._torch = random.getstate(), torch.get_rng_state()
        self._state = self._numpy and self._numpy.get_state(legacy=False)
        self._has_own = device.type != "cpu"

    def have_moved(self) -> bool:
        state = self._numpy and self._numpy.get_state(legacy=False)
        return (
            random.getstate() != self._python
            or pickle.dumps(state) != pickle.dumps(self._state)
            or (self._has_own and not torch.get_rng_state().equal(self._torch))
        )

    def restore(self) -> None:
        random.setstate(self._python)
        torch.set_rng_state(self._torch)
        if self._numpy:
            self._numpy.set_state(self._state)


class Observer:
    """Follows the Python of a run that the model asked for, and changes nothing in it.

    Attributes:
        direct: the strings in code that looks into an object's `__dict__`, where no spy can follow.
    """

    def __init__(self, watch: Watch) -> None:
        self.watch, self.direct = watch, set[str]()
        self.effect: Outcome = None
        self._codes: set[CodeType] = set()

    @contextlib.contextmanager
    def following(self, device: torch.device) -> Iterator[None]:
        generators = HostGenerators(device)
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
        if generators.have_moved() or self.watch.has_generator:
            self.effect = Reason.HOST_GENERATOR

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and getattr(function, "__name__", "") in _EFFECTS:
            self.effect = Reason.CALLS(function.__name__)
        elif event == "call" and (code := frame.f_code) not in self._codes:
            self._codes.add(code)
            self.watch.add_code(code, frame.f_globals)
            if code in _HOOKING:
                self.effect = Reason.CALLS(code.co_name)
            if "__dict__" in code.co_names or "vars" in code.co_names:
                self.direct.update(c for c in code.co_consts if isinstance(c, str))


def _tensors_in(value: object) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, (tuple, list)):
        for item in value:
            yield from _tensors_in(item)


class _Audit(TorchDispatchMode):
    """Stops a run before an operator that a graph could not repeat."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.device = inputs[0].device
        self.inputs = {id(storage): storage for storage in map(Tensor.untyped_storage, inputs)}
        self.storages: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.made: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def __torch_dispatch__(
        self, operator: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> object:
        kwargs = kwargs or {}
        read = list(_tensors_in([args, *kwargs.values()]))
        if reason := self._why_not(operator, args, kwargs, read):
            raise Unsupported(reason)
        result = operator(*args, **kwargs)
        known = {id(t.untyped_storage()) for t in read}
        for t in (*read, *_tensors_in(result)):
            if t.device == self.device:
                storage = t.untyped_storage()
                self.storages[id(storage)] = storage
                if id(storage) not in known:
                    self.made[id(storage)] = storage
        return result

    def _why_not(
        self, operator: Any, args: Any, kwargs: dict[str, Any], read: list[Tensor]
    ) -> Fallback | None:
        waits = torch.Tag.data_dependent_output in operator.tags
        if operator is torch.ops.aten.index.Tensor:
            waits = any(t.dtype in (torch.bool, torch.uint8) for t in read[1:])
        elif torch.Tag.dynamic_output_shape in operator.tags:
            waits = kwargs.get("output_size") is None
        leaves = read and torch.device(kwargs.get("device") or self.device).type != self.device.type
        if waits or leaves:
            return Reason.WAITS(operator)
        if not operator.is_view and (other := [t for t in read if t.device != self.device]):
            return Reason.OTHER_DEVICE(other[0].device)
        for t in _tensors_in(written_arguments(operator, args, kwargs)):
            storage = id(t.untyped_storage())
            if storage in self.inputs or storage not in self.made:
                return Reason.WRITES_TENSOR
        return None


def audit(forward: Callable[[], Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
    """Runs `forward`, and raises `Unsupported` unless it only turns `inputs` into its results."""
    with torch.autograd.graph.saved_tensors_hooks(lambda t: None, lambda t: t):
        with _Audit(inputs) as seen:
            outputs = forward()
    expected = seen.inputs.keys() | {id(t.untyped_storage()) for t in outputs}
    # With nothing saved for the backward, what still lives was either stored or there before.
    if set(seen.storages) - expected:
        gc.collect()
    if others := set(seen.storages) - expected:
        raise Unsupported(Reason.KEEPS_TENSOR if others & {*seen.made} else Reason.OUTSIDE_TENSOR)
