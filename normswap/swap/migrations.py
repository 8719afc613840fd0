"""Turning what pickles of earlier releases hold into today's settings."""

from __future__ import annotations

from typing import Any

from torch import nn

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


class _StaleHook:
    """Earlier releases put a pre-hook on linear layers. It removes itself on its first call."""

    def __call__(self, linear: nn.Module, args: object) -> None:
        migrate(linear)

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, ("hook", "take_cast")


TAKE_CAST, DROP_INPUT = _StaleHook(), consumers.drop_input
RESTORERS["hook"] = {"take_cast": TAKE_CAST, "drop_input": DROP_INPUT}.__getitem__
RESTORERS["consumers"] = RESTORERS["scope"] = lambda *arguments: None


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
