"""A pass is one forward of the module that calls the blocks, on one thread."""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from torch import nn
from torch.compiler import is_compiling

from normswap import epoch
from normswap.blocks.find import called_directly
from normswap.patched.pickling import RESTORERS, restore
from normswap.reasons import Outcome, Reason
from normswap.spec import Kernel
from normswap.torch_internals import (
    always_called_hooks_of,
    compiler_allows_side_effects,
    hooks_of,
    is_replica,
    pre_hooks_of,
)

_BEFORE_SCRIPTING = "__prepare_scriptable__"
Self = TypeVar("Self", bound="PassHook")


class PassHook:
    """The pre-hook and the forward hook of a module that calls blocks.

    Attributes:
        key: in that module's tables of hooks.
        is_forced: the feature was asked for, so it works off a GPU too, and whether or not it pays.
        kernel: what moves the blocks' inputs and results.
        outcome: why its latest pass in training left all blocks alone.
        stand_ins: those of the running pass.
        thread: the one whose pass is running. Meanwhile, other threads' passes are left alone.
    """

    key: ClassVar[str]
    outcome: Outcome = Reason.NOT_RUN
    thread: int | None = None

    def __init__(self, is_forced: bool = False, kernel: str = "auto") -> None:
        self.is_forced, self.kernel, self.stand_ins = is_forced, Kernel(kernel), list[StandIn]()

    def is_on(self, owner: nn.Module) -> bool:
        return self.is_forced or getattr(next(owner.parameters(), None), "is_cuda", False)

    def wants(self, owner: nn.Module) -> bool:
        """Whether to take part in the pass that is about to begin."""
        raise NotImplementedError

    def begin(self, owner: nn.Module) -> None:
        raise NotImplementedError

    def end(self) -> None:
        """Called once the stand-ins are gone."""

    def __call__(self, owner: nn.Module, args: object, *output: object) -> None:
        if is_compiling():
            if compiler_allows_side_effects():
                self.outcome = Reason.COMPILED
            return
        owner, thread = called_directly(owner), threading.get_ident()
        # Also before a pass, because no hook runs after a `KeyboardInterrupt`.
        if self.thread == thread:
            self._finish()
        if not output and not is_replica(owner) and self.wants(owner) and self.thread is None:
            self.thread = thread
            self.begin(owner)

    def _finish(self) -> None:
        while self.stand_ins:
            self.stand_ins.pop().remove()
        self.end()
        self.thread = None

    @classmethod
    def of(cls: type[Self], owner: nn.Module) -> Self | None:
        return pre_hooks_of(owner).get(cls.key)

    def attach(self, module: nn.Module) -> None:
        """Behind the hooks that are there, so that passes begin in the order of the features."""
        for each in {module, called_directly(module)}:
            _remove(each, self.key)
            pre_hooks_of(each)[self.key] = hooks_of(each)[self.key] = self
            always_called_hooks_of(each)[self.key] = True
            vars(each).setdefault(_BEFORE_SCRIPTING, _Unhook(each))

    def detach(self, owner: nn.Module) -> None:
        _remove(owner, self.key)
        if self.thread is not None:
            self._finish()


def _hooks_on(owner: nn.Module) -> list[PassHook]:
    return [hook for hook in pre_hooks_of(owner).values() if isinstance(hook, PassHook)]


def _remove(owner: nn.Module, key: str) -> None:
    for table in (pre_hooks_of(owner), hooks_of(owner), always_called_hooks_of(owner)):
        table.pop(key, None)
    if not _hooks_on(owner) and type(vars(owner).get(_BEFORE_SCRIPTING)) is _Unhook:
        del vars(owner)[_BEFORE_SCRIPTING]


class _Unhook:
    """`torch.jit.script` calls this first. It would have to compile our hooks, so they go."""

    def __init__(self, owner: nn.Module) -> None:
        self.owner: Callable[[], Any] = weakref.ref(owner)

    def __call__(self) -> Any:
        for hook in _hooks_on(owner := self.owner()):
            hook.detach(owner)
        own = getattr(owner, _BEFORE_SCRIPTING, None)
        return own() if own and own is not self else owner

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("before scripting", self.owner())


RESTORERS["before scripting"] = _Unhook


class StandIn:
    """Takes the place of a block's method or function until it is removed.

    This thread's calls go to `handler`, with the original first. While that runs, the block is as
    it was. Other threads, and code that is being compiled, get the original.
    """

    def __init__(self, block: nn.Module, name: str, handler: Callable[..., Any]) -> None:
        self.table, self.name, self.handler = vars(block), name, handler
        self.thread: int | None = threading.get_ident()
        self.displaced, self.original = self.table.get(name), getattr(block, name)
        self._put(self)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        if is_compiling() or self.thread != threading.get_ident():
            return self.original(*args, **kwargs)
        self._step_aside()
        try:
            return self.handler(self.original, *args, **kwargs)
        finally:
            if self.thread is not None:
                self._put(self)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For a caller that inspects the block's signature."""
        return self.original

    def __reduce__(self) -> Any:
        """A model that is copied in the middle of a pass gets the original."""
        return functools.partial, (self.original,)

    def remove(self) -> None:
        self.thread = None
        self._step_aside()

    def _step_aside(self) -> None:
        # Two threads may remove theirs in either order.
        while isinstance(self.displaced, StandIn) and self.displaced.thread is None:
            self.displaced = self.displaced.displaced
        if self.table.get(self.name) is self:
            self._put(self.displaced)

    def _put(self, value: object) -> None:
        """A snapshot takes a stand-in for what it has displaced, but must see anything else go."""
        found = self.table.get(self.name)
        if value is None:
            del self.table[self.name]
        else:
            self.table[self.name] = value
        if found is not value and (found is self or found is self.displaced):
            epoch.discount_write(self.table)
