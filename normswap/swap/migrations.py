"""Turning what pickles of earlier releases hold into today's settings."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from normswap.fuse.normalizer import STATE
from normswap.patched.pickling import RESTORERS, restore
from normswap.swap import consumers
from normswap.torch_internals import HOOK_KEY, pre_hooks_of

_ATTRIBUTES = ("sites", "block", "cast", "rules", "excluded", "scope", "places_left")
_KEYS = {f"_normswap_{name}": name for name in _ATTRIBUTES}

NORM = "norm"


class Binding:
    def __init__(self, kernel: Any, readers: Any, guard: object, recompute: bool = False) -> None:
        self.kernel, self.recompute = kernel, recompute


class Ignored:
    def __init__(self, *arguments: object) -> None:
        pass


def scope(tables: dict[int, list[Any]], consumers: object) -> None:
    """It held the pre-hook tables of the linear layers that were given our hook, by width."""
    for table in itertools.chain.from_iterable(tables.values()):
        table.pop(HOOK_KEY, None)


def stale_hook(self: Any, args: tuple[Tensor]) -> None:
    """Version 1 has no scope, so its pre-hooks last until their first eager call."""
    # TorchScript skips a branch only if this is its whole condition.
    if not torch.jit.is_scripting():
        if not torch.compiler.is_compiling():
            migrate(self)


stale_hook.__module__ = restore.__module__
TAKE_CAST, DROP_INPUT = stale_hook, consumers.drop_input
RESTORERS["hook"] = {"take_cast": TAKE_CAST, "drop_input": DROP_INPUT}.__getitem__
RESTORERS.update(consumers=lambda near: None, scope=scope)


def stock_class(cls: type) -> type:
    return cls


def sites(kernel: object, recompute: bool) -> tuple[object, bool]:
    return kernel, recompute


def revive(make: object, arguments: tuple[Any, ...]) -> nn.Module:
    module = restore("module", arguments[0])
    if make == NORM:
        vars(module)["_normswap_formula"] = arguments[1]
    return module


def migrate(module: nn.Module) -> None:
    """Replaces the attributes that an old pickle has left on the module by a state."""
    attributes = vars(module)
    if HOOK_KEY in pre_hooks_of(module):
        del pre_hooks_of(module)[HOOK_KEY]
    is_norm = type(attributes.get(STATE)) is Binding
    if not is_norm and _KEYS.keys().isdisjoint(attributes):
        return
    old = {name: attributes.pop(key) for key, name in _KEYS.items() if key in attributes}
    kind, (kernel, recompute) = "state", old.get("sites") or ("auto", False)
    settings = {"rules": old.get("rules", ())}
    settings["excluded"] = old.get("excluded", "").removeprefix("excluded by ")
    if is_norm:
        binding = attributes[STATE]
        kind, kernel, recompute = "norm", binding.kernel, binding.recompute
        settings["layer"] = attributes.pop("_normswap_formula")
    elif "cast" in old:
        kind = "lora"
    elif {"sites", "block", "places_left"} & set(old):
        kind = "block"
        # In version 1, a block's adds ran wherever its norms did.
        states = [vars(child).get(STATE) for child in module.children()]
        kernel = kernel if "sites" in old else next((s.kernel for s in states if s), kernel)
    attributes[STATE] = restore(kind, {"kernel": kernel, "recompute": recompute, **settings})
