"""What a block's graphs depend on besides its arguments, and what else its code does."""

from __future__ import annotations

import contextlib
import functools
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from types import BuiltinFunctionType, CodeType, FrameType, MethodDescriptorType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from normswap.blocks import tracing
from normswap.blocks.find import hooked_part
from normswap.blocks.following import Follower
from normswap.blocks.snapshot import TRUSTED, package_of
from normswap.reasons import Outcome, Unsupported
from normswap.replay import flags
from normswap.replay.reasons import ReplayReason
from normswap.replay.tensors import has_memory
from normswap.torch_internals import (
    PARAMETERS,
    hook_tables,
    is_in_backward,
    parameters_of,
    without_subclasses,
)

_HOOKING = (Tensor.register_hook.__code__, Tensor.register_post_accumulate_grad_hook.__code__)
_BACKWARDS = {
    id(f.__code__) for f in (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
}
_EFFECTS = {
    name: ReplayReason.CALLS(name)
    for name in ("print", "write", "retain_grad", "register_hook", "register_prehook")
} | {name: ReplayReason.WAITS(f"`{name}`") for name in ("tolist", "numpy")}
"""Functions in C that a replay would not call, and that neither a snapshot nor the audit sees."""
_IN_C = (BuiltinFunctionType, MethodDescriptorType)
_COLLECTIVES = ("torch.distributed.distributed_c10d", "torch.distributed._functional_collectives")
_metadata = attrgetter("requires_grad", "dtype", "shape")


class _Stop(BaseException):
    """A block's `except Exception` must not take it for a reason to try something else."""


class _Thread(threading.local):
    substitutions = 0


_thread = _Thread()


def is_inside_examined_block() -> bool:
    """Whether this thread is following a block, or running one on aliases."""
    return _thread.substitutions > 0 or tracing.is_active()


class Guards(Follower):
    """They hold while the block is as it was when they were made. Raises `Unsupported` for hooks.

    `runs_own_hooks` says whether the hooks on the block itself lie inside its checkpoint.

    Attributes:
        tensors: those that the snapshot reaches. A graph reads them where they lie.
        trained: the block's parameters that need a gradient, each once.
        effect: something that its code did, and a replay would leave out.
        has_own_backward: the backward runs Python that is not ours, and may read any state.
    """

    def __init__(self, block: nn.Module, runs_own_hooks: bool, on_free: Callable[[], None]) -> None:
        if part := hooked_part(block, runs_own_hooks):
            raise Unsupported(ReplayReason.HOOKED(part))
        super().__init__()
        self.snapshot.ignore(*([] if runs_own_hooks else hook_tables(block)))
        self.snapshot.add(block)
        self.trained = [p for p in block.parameters() if p.requires_grad]
        positions = {id(p): i for i, p in enumerate(self.trained)}
        self._places = [
            (module, {name: positions[id(p)] for name, p in own.items() if id(p) in positions})
            for module in block.modules()
            if (own := parameters_of(module))
        ]
        self.tensors: list[Tensor] = []
        self.effect: Outcome = None
        self.has_own_backward = self._stops_new_code = False
        # A new storage may come to lie at a freed one's address.
        self._freed, self._storages = list[object](), list[weakref.ref[Any]]()
        self._on_free = functools.partial(_note_freed, self._freed, on_free)
        self._layouts: list[object] = []
        self._counted = 0

    def hold(self) -> bool:
        return not self._freed and self.snapshot.holds() and _layouts(self.tensors) == self._layouts

    def has_weights_of(self, block: nn.Module) -> bool:
        return all(map(self.snapshot.reaches, block.parameters()))

    def storages(self) -> list[Any]:
        """Whoever keeps these keeps the weights' memory, which the guards themselves do not."""
        return [reference() for reference in self._storages]

    def _seal(self) -> None:
        super()._seal()
        with without_subclasses():
            new = [t for t in self.snapshot.tensors[self._counted :] if has_memory(t)]
            self._storages += [weakref.ref(t.untyped_storage(), self._on_free) for t in new]
        self._counted = len(self.snapshot.tensors)
        self.tensors += new
        self._layouts += _layouts(new)

    @contextlib.contextmanager
    def following(self, rewinds: bool = False) -> Iterator[None]:
        with super().following(rewinds):
            yield
        if self.snapshot.has_generator or self.has_drawn:
            self.effect = ReplayReason.HOST_GENERATOR
        if self.snapshot.unwatched:
            self.effect = ReplayReason.TOO_MUCH_STATE(self.snapshot.unwatched)

    @contextlib.contextmanager
    def without_effects(self) -> Iterator[None]:
        """For a run that the user did not ask for. Raises `Unsupported` if it had any."""
        try:
            with flags.kept(), self.following(rewinds=True):
                yield
        finally:
            if not self.snapshot.holds():
                self.snapshot.restore()
                self.effect = ReplayReason.CHANGES_STATE
            if self.effect:
                raise Unsupported(self.effect)

    @contextlib.contextmanager
    def only_known_code(self) -> Iterator[None]:
        """For a capture with no audit before it, in which no cache may get an unwritten tensor.

        Stops at code that is new, or that an `lru_cache` calls, and raises `Unsupported`.
        """
        self._stops_new_code = True
        try:
            yield
        except _Stop as stop:
            # In torch 2.11 a checkpoint's saved-tensor hooks stay on while its frame lives.
            traceback.clear_frames(stop.__traceback__)
        finally:
            has_stopped, self._stops_new_code = not self._stops_new_code, False
        if has_stopped:
            raise Unsupported(ReplayReason.NEW_BRANCH)

    def _stop(self) -> None:
        if self._stops_new_code:
            self._stops_new_code = False
            raise _Stop

    def _on_event(self, frame: FrameType, event: str, function: Any) -> bool:
        if event == "call":
            if (key := id(frame.f_code)) not in self._codes:
                self._meet(frame.f_code, frame.f_globals)
            if key in self.snapshot.cached_codes:
                self._stop()
            if key in _BACKWARDS and frame.f_back and _is_foreign(frame.f_back):
                self.effect = ReplayReason.INNER_BACKWARD
            return key in _BACKWARDS
        if event == "c_call" and _may_have_effects(frame.f_globals.get("__name__")):
            function = function.__func__ if type(function) is MethodType else function
            if issubclass(type(function), _IN_C):
                self.effect = self.effect or _EFFECTS.get(function.__name__)
            return True
        return False

    def _meet(self, code: CodeType, namespace: dict[str, Any]) -> None:
        super()._meet(code, namespace)
        home = str(namespace.get("__name__"))
        # A named tuple's constructor has a module name of its own.
        if package_of(home) not in TRUSTED and not home.startswith("namedtuple_"):
            self.has_own_backward |= is_in_backward()
            self._stop()
        if code in _HOOKING or code.co_name == "manual_seed":
            self.effect = ReplayReason.CALLS(code.co_name)
        if home in _COLLECTIVES and "tensor" in " ".join(code.co_varnames):
            self.effect = ReplayReason.COLLECTIVE

    def current_weights(self) -> list[Tensor]:
        """What now lies where `trained` lay."""
        found: list[Tensor] = list(self.trained)
        for module, positions in self._places:
            for name, position in positions.items():
                found[position] = parameters_of(module).get(name, found[position])
        return found

    @contextlib.contextmanager
    def substituting(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """This thread alone finds `weights` in the places of `trained`."""
        tables = [
            (
                vars(module),
                _Substitutes(parameters_of(module), {n: weights[i] for n, i in at.items()}),
            )
            for module, at in self._places
            if at
        ]
        for attributes, table in tables:
            attributes[PARAMETERS] = table
        _thread.substitutions += 1
        try:
            yield
        finally:
            _thread.substitutions -= 1
            for attributes, table in tables:
                attributes[PARAMETERS] = table.original
                table.original.update(dict.items(table))


class _Substitutes(dict[str, Any]):
    """A module's table of parameters. Iterating over it gives the model's own, to every thread."""

    def __init__(self, original: dict[str, Any], substitutes: dict[str, Tensor]) -> None:
        super().__init__(original)
        self.original, self.substitutes, self.thread = original, substitutes, threading.get_ident()

    def __getitem__(self, name: str) -> Any:
        is_ours = name in self.substitutes and threading.get_ident() == self.thread
        return self.substitutes[name] if is_ours else super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self.substitutes else super().get(name, default)


def _note_freed(freed: list[object], on_free: Callable[[], None], storage: object) -> None:
    freed.append(storage)
    on_free()


def _layouts(tensors: Sequence[Tensor]) -> list[object]:
    with without_subclasses():
        return [
            *zip(
                map(Tensor.data_ptr, tensors),
                map(Tensor.stride, tensors),
                map(_metadata, tensors),
                strict=True,
            )
        ]


@functools.cache
def _may_have_effects(module_name: object) -> bool:
    """Triton writes files when it compiles, and a capture hooks its own nodes."""
    return module_name == "logging" or package_of(module_name) not in TRUSTED


def _is_foreign(frame: FrameType) -> bool:
    return package_of(frame.f_globals.get("__name__")) not in TRUSTED
