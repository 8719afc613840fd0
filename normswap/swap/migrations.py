"""Turning what pickles of versions 1 and 2 hold into today's settings."""

from __future__ import annotations

from typing import Any

from torch import nn

from normswap.fuse.normalizer import STATE
from normswap.patched.pickling import restore
from normswap.swap import consumers  # noqa: F401

_ATTRIBUTES = ("sites", "block", "cast", "rules", "excluded", "scope", "places_left")
_KEYS = {f"_normswap_{name}": name for name in _ATTRIBUTES}

NORM = "norm"


TAKE_CAST, DROP_INPUT = restore("hook", "take_cast"), restore("hook", "drop_input")


class Binding:
    def __init__(self, kernel: Any, readers: Any, guard: object, recompute: bool = False) -> None:
        self.kernel, self.readers, self.recompute = kernel, readers, recompute


class Ignored:
    def __init__(self, *arguments: object) -> None:
        pass


class Readers:
    unhooked: Any = None

    def __init__(self, near: Any = ()) -> None:
        self.near = near

    def consumers(self) -> Any:
        if "made" not in vars(self):
            self.made = restore("consumers", self.unhooked or self.near)
            self.made.find(self.unhooked or {})
        return self.made


def scope(tables: Any, readers: list[Readers]) -> Any:
    return restore("scope", tables, [one.consumers() for one in readers])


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
    is_norm = type(attributes.get(STATE)) is Binding
    if not is_norm and _KEYS.keys().isdisjoint(attributes):
        return
    old = {name: attributes.pop(key) for key, name in _KEYS.items() if key in attributes}
    kind, (kernel, recompute) = "state", old.get("sites") or ("auto", False)
    settings = {"rules": old.get("rules", ()), "scope": old.get("scope")}
    settings["excluded"] = old.get("excluded", "").removeprefix("excluded by ")
    if is_norm:
        binding = attributes[STATE]
        kind, kernel, recompute = "norm", binding.kernel, binding.recompute
        settings["layer"] = attributes.pop("_normswap_formula")
        settings["consumers"] = binding.readers and binding.readers.consumers()
    elif "cast" in old:
        kind = "lora"
    elif {"sites", "block", "places_left"} & set(old):
        kind = "block"
        # In version 1, a block's adds ran wherever its norms did.
        states = [vars(child).get(STATE) for child in module.children()]
        kernel = kernel if "sites" in old else next((s.kernel for s in states if s), kernel)
    attributes[STATE] = restore(kind, {"kernel": kernel, "recompute": recompute, **settings})
