"""Running a module's `forward` on a stand-in: no real weight is read and no hook fires."""

from __future__ import annotations

import contextlib
import copy
import inspect
import operator
import random
from collections.abc import Callable, Iterable
from typing import Any

from torch import Tensor, nn

from normswap.recognize.record import Refusal
from normswap.swap.classes import derive, original_class
from normswap.torch_internals import has_hooks

_MACHINERY = frozenset(vars(nn.Module())) - {"training"}
_CONTAINERS = (list, dict, set)


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    """The module's parameters, buffers and tensor attributes, as stored."""
    stored = {**module._parameters, **module._buffers, **vars(module)}
    for name, chain in getattr(module._modules.get("parametrizations"), "_modules", {}).items():
        stored[name] = next(chain.parameters(recurse=False), None)
    return {name: value for name, value in stored.items() if isinstance(value, Tensor)}


def own_children(module: nn.Module) -> list[nn.Module]:
    return [child for name, child in module.named_children() if name != "parametrizations"]


class _Quiet:
    """A first base that keeps a throwaway class out of its other base's subclass registry."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        pass


class StandIn:
    """Calls the original class's `forward` on copies of a module, and notes what it reads."""

    def __init__(self, module: nn.Module) -> None:
        self.module, self.base = module, original_class(module)
        self.reads: set[str] = set()
        reads, base = self.reads, self.base

        def note(instance: nn.Module, name: str) -> Any:
            reads.add(name)
            return base.__getattribute__(instance, name)

        self._class = derive(base, _Quiet, {"__getattribute__": note})

    def forward(self, training: bool) -> Callable[[dict[str, Tensor]], Any]:
        """A function of `x`, maybe `gate`, and stand-ins for the module's tensors by ".name"."""

        def call(tensors: dict[str, Tensor]) -> Any:
            twin = _twin(self.module, self._class, training)
            vars(twin).update({name[1:]: t for name, t in tensors.items() if name[0] == "."})
            gate = {argument_names(self.base)[1]: tensors["gate"]} if "gate" in tensors else {}
            before, python_rng = _state(twin), random.getstate()
            try:
                output = self.base.forward(twin, tensors["x"], **gate)
            finally:
                drew = random.getstate() != python_rng
                random.setstate(python_rng)
            if drew or _state(twin) != before:
                raise Refusal("it draws a random number" if drew else "it changes its own state")
            return output

        return call


def argument_names(cls: type[nn.Module]) -> list[str]:
    """The names of the arguments of `forward`, after `self`."""
    named = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)
    return [
        p.name
        for p in list(inspect.signature(cls.forward).parameters.values())[1:]
        if p.kind in named
    ]


def _twin(module: nn.Module, cls: type, training: bool) -> nn.Module:
    """A copy without hooks, whose containers are its own."""
    twin: nn.Module = object.__new__(cls)
    nn.Module.__init__(twin)
    for name, value in vars(module).items():
        if name not in _MACHINERY and name != "forward":
            vars(twin)[name] = copy.copy(value) if type(value) in _CONTAINERS else value
    for name, value in (*module._parameters.items(), *module._buffers.items()):
        vars(twin)[name] = value
    for name, child in module.named_children():
        if name != "parametrizations":
            if has_hooks(child):
                raise Refusal(f"its child `{name}` has hooks")
            twin._modules[name] = _twin(child, type(child), training)
    vars(twin)["training"] = training
    return twin


def _state(twin: nn.Module) -> list[Any]:
    """Identities, because comparing tensors would run operators."""
    values = [*vars(twin).values(), *[v for c in twin.children() for v in vars(c).values()]]
    values += [item for v in values if type(v) in (list, set) for item in v]
    values += [item for v in values if type(v) is dict for item in v.values()]
    return [v if type(v) in (int, float) else id(v) for v in values]


class Watch:
    """Tells whether a module still has the attribute values that its `forward` was seen to read."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        self._base = original_class(module)
        self._forward = self._base.forward
        self._absent: list[str] = []
        paths = []
        tensors = own_tensors(module)
        for name in sorted(set(names) - _MACHINERY - set(tensors) - {"forward"}):
            if not name.startswith("__"):
                with contextlib.suppress(Exception):
                    if hasattr(module, name):
                        paths += _paths(name, getattr(module, name))
                    else:
                        self._absent.append(name)
        # With two paths or more, `attrgetter` always returns a tuple.
        self._read = operator.attrgetter(*paths, *["_version"] * (2 - len(paths)))
        self._seen = tuple(map(_snapshot, self._read(module)))

    def holds(self, module: nn.Module) -> bool:
        try:
            return (
                self._read(module) == self._seen
                and self._base.forward is self._forward
                and not (self._absent and any(hasattr(module, name) for name in self._absent))
            )
        except Exception:
            return False


def _paths(name: str, value: Any) -> list[str]:
    if inspect.ismethod(value):
        return [f"{name}.__func__"]
    if hasattr(value, "__dict__") and not (inspect.isroutine(value) or inspect.isclass(value)):
        return [f"{name}.__class__", f"{name}.__dict__"]
    return [name]


def _snapshot(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _snapshot(item) for key, item in value.items()}
    return copy.copy(value) if type(value) in _CONTAINERS else value
