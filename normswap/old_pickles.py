"""Loading the patched models that earlier releases pickled: versions 1 and 2 of the format.

Those name classes and functions in modules that are gone. Each such module has a stand-in here,
whose members turn what they are given into today's settings.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType
from typing import Any

_ATTRIBUTES = ("sites", "block", "cast", "rules", "excluded", "scope", "places_left")
_KEYS = {f"_normswap_{name}": name for name in _ATTRIBUTES}


def _restore(*arguments: Any) -> Any:
    # `import normswap` loads this file, and must not load PyTorch.
    return importlib.import_module("normswap.swap.pickles").restore(*arguments)


class _Binding:
    def __init__(self, kernel: Any, readers: Any, guard: object, recompute: bool = False) -> None:
        self.kernel, self.readers, self.recompute = kernel, readers, recompute


class _Ignored:
    def __init__(self, *arguments: object) -> None:
        pass


class _Readers:
    """Version 1 holds the linear layers' tables of hooks here, and version 2 in a scope."""

    unhooked: Any = None

    def __init__(self, near: Any = ()) -> None:
        self.near = near

    def consumers(self) -> Any:
        if "made" not in vars(self):
            self.made = _restore("consumers", self.unhooked or self.near)
            self.made.find(self.unhooked or {})
        return self.made


def _revive(make: Any, arguments: tuple[Any, ...]) -> Any:
    module = _restore("module", arguments[0])
    if make == "norm":
        vars(module)["_normswap_formula"] = arguments[1]
    return module


def _scope(tables: Any, readers: list[_Readers]) -> Any:
    return _restore("scope", tables, [one.consumers() for one in readers])


def take_settings(attributes: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    """Removes what an old pickle left among a module's attributes, for `restore`."""
    is_norm = type(attributes.get("_normswap")) is _Binding
    if not is_norm and _KEYS.keys().isdisjoint(attributes):
        return None
    old = {name: attributes.pop(key) for key, name in _KEYS.items() if key in attributes}
    kind, (kernel, recompute) = "state", old.get("sites") or ("auto", False)
    settings = {"rules": old.get("rules", ()), "scope": old.get("scope")}
    settings["excluded"] = old.get("excluded", "").removeprefix("excluded by ")
    if is_norm:
        binding = attributes.pop("_normswap")
        kind, kernel, recompute = "norm", binding.kernel, binding.recompute
        settings["layer"] = attributes.pop("_normswap_formula")
        settings["consumers"] = binding.readers and binding.readers.consumers()
    elif "cast" in old:
        kind = "lora"
    elif {"sites", "block", "places_left"} & set(old):
        kind = "block"
        # In version 1, a block's adds ran wherever its norms did.
        children = [child for child in attributes["_modules"].values() if child is not None]
        states = [vars(child).get("_normswap") for child in children]
        kernel = kernel if "sites" in old else next((s.kernel for s in states if s), kernel)
    return kind, {"kernel": kernel, "recompute": recompute, **settings}


class _StandIn(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name in _HOOKS:
            return _restore("hook", _HOOKS[name])
        raise AttributeError(name)


_HOOKS = {"take_copy": "take_cast", "drop_input": "drop_input"}
_MODULES: dict[str, dict[str, Any]] = {
    "swap.classes": {"revive": _revive, "_stock": lambda cls: cls},
    "swap.norms": {"norm_class": "norm", "Binding": _Binding},
    "swap.blocks": {"fused_class": "block"},
    "swap.residual": {"block_class": "block"},
    "swap.adapters": {"adapter_class": "lora"},
    "swap.sharing": {"Readers": _Readers, "Scope": _scope},
    "swap.inplace": {"InputGuard": _Ignored},
    "fuse.state": {"Sites": lambda kernel, recompute: (kernel, recompute)},
    "runtime.inplace": {"InputGuard": _Ignored},
    "runtime.offers": {},
}
NAMES = {f"normswap.{name}": members for name, members in _MODULES.items()}


def register() -> None:
    for name, members in NAMES.items():
        module = sys.modules[name] = _StandIn(name)
        vars(module).update(members)
