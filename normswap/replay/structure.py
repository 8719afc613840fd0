"""What a block is made of, and running it on other weights.

Two blocks compute the same function of their tensors if they have the same classes and agree on
every attribute that the code reads. Most differ in some attribute, such as their index, so a
capture hides those attributes to find out whether they are read.
"""

from __future__ import annotations

import contextlib
import functools
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from types import MethodType
from typing import Any

from torch import Tensor, nn

from normswap.blocks.snapshot import CONSTANTS, package_of
from normswap.integrations import output_capturing
from normswap.reasons import Unsupported
from normswap.replay.reasons import ReplayReason
from normswap.replay.values import position
from normswap.torch_internals import BUFFERS, buffers_of, foreign_hooks, parameters_of

Key = tuple[str, str]
"""A module's dotted name in the block, and the name of one of its attributes."""

_DEEPEST = 10
_BUILT_IN = frozenset(vars(nn.Module())) - {"training"}


class Structure:
    """Raises `Unsupported` for a block with hooks.

    `runs_own_hooks` says whether the hooks on the block itself lie inside its checkpoint.

    Attributes:
        weights: its parameters, buffers and tensor attributes, each once.
        layout: what siblings must share in any case.
        attributes: what they must share if it is read.
        collected: the outputs that transformers has put hooks in the block for.
    """

    def __init__(self, block: nn.Module, runs_own_hooks: bool) -> None:
        self.modules = dict(block.named_modules())
        self.weights: list[Tensor] = []
        self.attributes: dict[Key, object] = {}
        self.collected: set[str] = set()
        self._paths = {id(module): path for path, module in self.modules.items()}
        self._places: list[tuple[dict[str, Any], str, int]] = []
        structure: list[object] = []
        for path, module in self.modules.items():
            for hook in foreign_hooks(module):
                if (output := output_capturing.key_of(hook)) is None:
                    raise Unsupported(ReplayReason.BLOCK_HOOKED(f"`{path}`" if path else "it"))
                if path or runs_own_hooks:
                    self.collected.add(output)
            # A generated class equals its base, so only its identity tells them apart.
            structure.append((path, id(type(module)), frozenset(vars(module))))
            for table in (parameters_of(module), buffers_of(module), vars(module)):
                for name, value in table.items():
                    if isinstance(value, Tensor):
                        self._places.append((table, name, position(value, self.weights)))
                        structure.append((name, self._places[-1][2], self._freeze(vars(value))))
                    elif table is not vars(module):
                        structure.append(name)
                    elif name not in _BUILT_IN:
                        self.attributes[path, name] = self._freeze(value)
            structure.append(self._freeze(dict(module.named_children())))
        self.layout = tuple(structure)

    def _freeze(self, value: Any, depth: int = 0) -> object:
        """Equal for two values only if the code cannot tell them apart, but by identity."""
        kind = type(value)
        if kind in CONSTANTS:
            return kind, value
        if id(value) in self._paths:
            return nn.Module, self._paths[id(value)]
        if package_of(kind.__module__) == "normswap":
            return kind
        if depth > _DEEPEST:
            return id(value)
        if kind is MethodType:
            parts = [value.__func__, value.__self__]
        elif kind is functools.partial:
            parts = [value.func, value.args, value.keywords]
        elif kind in (tuple, list, set, frozenset, dict, OrderedDict):
            parts = list(value.items() if isinstance(value, dict) else value)
        elif isinstance(value, nn.Module):
            # One that is not registered as a child, as the wrappers of Hub kernels are not.
            parts = [vars(value)]
        else:
            return id(value)
        return kind, tuple([self._freeze(part, depth + 1) for part in parts])

    def can_hide(self, key: Key) -> bool:
        """A class's attribute of the same name would be found in place of the hidden one."""
        return not hasattr(type(self.modules[key[0]]), key[1])

    @contextlib.contextmanager
    def using(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Puts `weights` in the places of the block's own."""
        before = [table[name] for table, name, _ in self._places]
        for table, name, index in self._places:
            table[name] = weights[index]
        try:
            yield
        finally:
            for (table, name, index), old in zip(self._places, before, strict=True):
                # Anything else was put there by the block, and the watch has to see it.
                if table.get(name) is weights[index]:
                    table[name] = old

    @contextlib.contextmanager
    def spying(self, keys: Collection[Key], read: set[Key]) -> Iterator[None]:
        """Adds those of `keys` that are read meanwhile to `read`."""
        spies = [
            _Spy(path, self.modules[path], [name for where, name in keys if where == path], read)
            for path in {path for path, _ in keys}
        ]
        try:
            yield
        finally:
            for spy in spies:
                spy.leave()


class _Spy(dict[str, Any]):
    """Stands for a module's buffers, where `Module.__getattr__` looks for a missing attribute."""

    def __init__(self, path: str, module: nn.Module, names: list[str], read: set[Key]) -> None:
        super().__init__(buffers_of(module))
        self.path, self.read, self.attributes = path, read, vars(module)
        self.order, self.buffers = list(self.attributes), buffers_of(module)
        self.hidden = {name: self.attributes.pop(name) for name in names}
        self.attributes[BUFFERS], self.given = self, dict(self)

    def __contains__(self, name: object) -> bool:
        return name in self.hidden or super().__contains__(name)

    def __missing__(self, name: str) -> object:
        value = self.hidden[name]
        self.read.add((self.path, name))
        return value

    def leave(self) -> None:
        self.buffers.update({n: v for n, v in self.items() if v is not self.given.get(n, self)})
        now = self.hidden | self.attributes | {BUFFERS: self.buffers}
        self.attributes.clear()
        self.attributes.update({name: now[name] for name in self.order if name in now} | now)
