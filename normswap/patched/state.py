"""What `patch` keeps on a module: one object, of a class for each way to swap it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from torch import nn

from normswap.fuse.method import Role
from normswap.fuse.normalizer import STATE
from normswap.patched.options import Rule
from normswap.patched.pickling import RESTORERS, restore
from normswap.reasons import Outcome
from normswap.spec import Kernel

Norms = Mapping[nn.Module, Role]
"""The modules that are norms on our kernels."""


class Row(NamedTuple):
    """An entry of `Report.sites`, or with `is_part_of_norm`, a note on the child `name`.

    Attributes:
        name: relative to the module; "" for the module itself.
        has_run: `outcome` is that of a call. Otherwise it says what stands in the way of one.
        backend: what a call runs on if we take it.
        dropped: the share of tokens that a block did not compute.
    """

    name: str
    computes: str
    outcome: Outcome
    has_run: bool
    backend: str = "triton"
    is_part_of_norm: bool = False
    dropped: float | None = None


class State:
    """On its own it swaps nothing. A subclass with a `kind` can be pickled, as its `settings`.

    Attributes:
        computes: the report's name for a module that a feature takes over.
        rules: the `exclude` that this module was patched with, to cover what is added to it later.
        excluded: the rule that covers this module.
        block: what was found in its methods, if they are rewritten.
    """

    kind: ClassVar[str] = "state"
    computes: ClassVar[str] = ""
    rules: tuple[Rule, ...] = ()
    excluded: str = ""
    block: object = None

    def __init__(self, kernel: Kernel, recompute: bool) -> None:
        self.kernel, self.recompute = kernel, recompute

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            RESTORERS[cls.kind] = cls.from_settings

    def attach(self, module: nn.Module, norms: Norms) -> type[nn.Module] | None:
        """The class that `module` is to have. This changes nothing but the state itself."""
        return None

    def receive(self, child: nn.Module) -> None:
        """Called when a module with a class of ours has been given a new child."""

    def rows(self, module: nn.Module) -> Iterator[Row]:
        return iter(())

    def keep_outcomes(self, undo: contextlib.ExitStack) -> None:
        """Has `undo` put back what the report now shows."""
        own = vars(self)
        undo.callback(own.update, {k: v for k, v in own.items() if k.endswith("outcome")})

    def settings(self) -> dict[str, Any]:
        own = {"rules": self.rules, "excluded": self.excluded}
        return {"kernel": self.kernel.value, "recompute": self.recompute, **own}

    @classmethod
    def from_settings(cls, settings: dict[str, Any]) -> State:
        state = cls(Kernel(settings["kernel"]), settings["recompute"])
        vars(state).update(settings, kernel=state.kernel)
        return state

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (self.kind, self.settings())


RESTORERS[State.kind] = State.from_settings


@contextlib.contextmanager
def unreported(block: nn.Module) -> Iterator[None]:
    """For a run that the user did not ask for, which the report is not to describe."""
    with contextlib.ExitStack() as undo:
        for state in filter(None, map(state_of, block.modules())):
            state.keep_outcomes(undo)
        yield


def state_of(module: nn.Module) -> State | None:
    return vars(module).get(STATE)
