"""Where a pickle of a patched model finds `restore`, and how its modules are swapped again."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch import nn

from normswap.patched.pickling import RESTORERS, restore
from normswap.patched.state import state_of
from normswap.patched.subclass import set_class, subclass
from normswap.swap import block, migrations
from normswap.swap.consumers import drop_input
from normswap.swap.migrations import stale_hook
from normswap.swap.survey import norms_among
from normswap.torch_internals import CALL

# Importing `block` and `migrations` registers every other restorer.
__all__ = ["block", "drop_input", "migrations", "restore", "stale_hook"]


@functools.cache
def _unpickled_class(base: Any) -> type[nn.Module]:
    """The class of a module that is swapped again as soon as it has its attributes."""

    def swap(self: nn.Module) -> None:
        for module in (*self.children(), self):
            migrations.migrate(module)
        state = state_of(self)
        set_class(self, (state and state.attach(self, norms_among(self))) or base)

    def set_state(self: nn.Module, attributes: object) -> None:
        base.__setstate__(self, attributes)
        # In a cycle of references, a child may still be empty. Then the first call swaps.
        with contextlib.suppress(AttributeError):
            swap(self)

    def call(self: nn.Module, *args: object, **kwargs: object) -> Any:
        swap(self)
        return getattr(self, CALL)(*args, **kwargs)

    return subclass(base, __setstate__=set_state, **{CALL: call})


RESTORERS["module"] = lambda base: object.__new__(_unpickled_class(base))
