"""A module that may get a child for one of the features after `patch`, as from `get_peft_model`."""

from __future__ import annotations

import contextlib
import functools
from typing import Any

from torch import nn

from normswap.fuse.normalizer import STATE
from normswap.patched.state import Norms, State, state_of
from normswap.patched.subclass import set_class, subclass
from normswap.reasons import Unsupported
from normswap.recognize.modules import original_class
from normswap.swap.features import FEATURES, state_class
from normswap.torch_internals import children_of


class ParentState(State):
    """The module's class changes only so that `receive` is called."""

    kind = "parent"

    def attach(self, module: nn.Module, norms: Norms) -> type[nn.Module] | None:
        return _parent_class(original_class(module))

    def receive(self, child: nn.Module) -> None:
        """Swaps a wrapper that has taken a child's place, unless that child is excluded."""
        if state_of(child) or not (kind := state_class(child)):
            return
        inner = filter(None, map(state_of, child.children()))
        if excluded := next((state.excluded for state in inner if state.excluded), ""):
            vars(child)[STATE] = state = State(self.kernel, self.recompute)
            state.excluded = excluded
            return
        state = kind(self.kernel, self.recompute)
        with contextlib.suppress(Unsupported):
            set_class(child, state.attach(child, {}) or original_class(child))
            vars(child)[STATE] = state


@functools.cache
def _parent_class(base: Any) -> type[nn.Module]:
    return subclass(base)


def may_get_wrapper(module: nn.Module) -> bool:
    """A whole model keeps its class, by which its library finds its source and saves it."""
    if hasattr(type(module), "save_pretrained") or isinstance(module, nn.ModuleDict):
        return False
    children = [child for child in children_of(module).values() if child is not None]
    return any(feature.may_be_wrapped(child) for feature in FEATURES for child in children)
