"""Running user code without side effects, while recording all that it reads.

The code gets none of the real objects. It gets plain values, copies of small containers, and
proxies, also for its globals and its closure. Each read through a proxy adds a condition to a
`Guard`; a write, or a call whose effects are unknown, is a `Refusal`.
"""

from __future__ import annotations

import builtins
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from normswap.integrations import availability, hub_kernels, liger
from normswap.recognize.guard import ROOT, Guard
from normswap.recognize.modules import core_class, is_plain_call, original_class
from normswap.recognize.record import FOREIGN_TENSOR, Refusal
from normswap.recognize.trust import is_plain, is_pure
from normswap.torch_internals import is_call_replaced, stored_as

_LARGEST_COPY = 64
_CHANGES_STATE = "it changes its own state"


class Sandbox:
    """One run. `given` replaces what the code would find at expressions such as `m.weight`."""

    def __init__(self, root: object, guard: Guard, given: Mapping[str, object]) -> None:
        self.root, self.guard, self.given = root, guard, dict(given)
        self._refusal: Refusal | None = None
        self._admitted: dict[int, _Proxy] = {}
        self._unchanged: list[Callable[[], bool]] = []

    def run(self, code: Callable[[Sandbox], Any]) -> Any:
        """Refuses also if the code caught a refusal, or changed one of its copies."""
        try:
            result = code(self)
        except Exception as error:
            raise self._refusal or error from None
        if self._refusal or not all(check() for check in self._unchanged):
            self.refuse(_CHANGES_STATE)
        return result

    def refuse(self, reason: str) -> NoReturn:
        self._refusal = self._refusal or Refusal(reason)
        raise self._refusal

    def admit(self, value: Any, source: str) -> Any:
        """What the code gets in place of `value`, which the expression `source` gave."""
        guard = self.guard
        if source in self.given:
            return self.given[source]
        if is_plain(value):
            if value is None or type(value) in (bool, torch.dtype):
                guard.require(f"{source} is {guard.name(value)}")
            else:
                kind = guard.name(type(value))
                guard.require(f"type(v := {source}) is {kind} and v == {guard.name(value)}")
            return value
        if (
            type(value) is FunctionType
            and (value.__closure__ or value.__defaults__)
            and not is_pure(value)
        ):
            # Its closure or its defaults may hold a model, which a constant would keep alive.
            guard.require(f"{source}.__globals__ is {guard.in_globals(value.__globals__)}")
        elif is_pure(value) or isinstance(value, (type, ModuleType, FunctionType)):
            guard.require(f"{source} is {guard.name(value)}")
            return value if is_pure(value) else self._proxy(value, guard.name(value))
        elif source != ROOT:
            # Each parametrisation makes a new class, and PEFT registers one in every call.
            is_wrapped = issubclass(type(value), nn.Module) and core_class(value) is not type(value)
            class_of: Any = core_class if is_wrapped else type
            guard.require(f"{guard.name(class_of)}({source}) is {guard.name(class_of(value))}")
        if type(value) in (list, tuple, dict) and len(value) <= _LARGEST_COPY:
            return self._copy(value, source)
        return self._proxy(value, source)

    def _proxy(self, value: object, source: str) -> Any:
        """One proxy for each object, so that `is` works, and so that its tensors are found."""
        proxy = self._admitted.setdefault(id(value), _Proxy(self, value, source))
        if (first := _state(proxy).source) != source:
            self.guard.require(f"{source} is {first}")
        return proxy

    def _copy(self, container: Any, source: str) -> Any:
        if type(container) is dict:
            self.admit(tuple(container), f"tuple({source})")
            copy: Any = {
                key: self.admit(v, f"{source}[{self.guard.name(key)}]")
                for key, v in container.items()
            }
        else:
            self.guard.require(f"len({source}) == {len(container)}")
            copy = type(container)(self.admit(v, f"{source}[{i}]") for i, v in enumerate(container))
        self._watch(lambda: [*copy, *getattr(copy, "values", tuple)()])
        return copy

    def _watch(self, contents: Callable[[], list[Any]]) -> None:
        before = contents()
        self._unchanged.append(lambda: list(map(id, contents())) == list(map(id, before)))

    def attribute(self, value: Any, source: str, name: str) -> Any:
        is_module = issubclass(type(value), nn.Module)
        path = source + (stored_as(value, name) if is_module else f".{name}")
        if path != f"{source}.{name}":
            # FSDP puts a gathered weight there, in front of the table.
            self.guard.require(f"{name!r} not in {source}.__dict__")
        if path in self.given:
            return self.given[path]
        if issubclass(type(value), Tensor):
            self.refuse(FOREIGN_TENSOR)
        member = (
            None if isinstance(value, type) else inspect.getattr_static(type(value), name, None)
        )
        if type(member) is property:
            getter = self.admit(member.fget, f"type({source}).{name}.fget")
            return getter(self._proxy(value, source))
        if type(member) is functools.cached_property and name not in vars(value):
            self.refuse(_CHANGES_STATE)
        try:
            found = getattr(value, name)
        except AttributeError:
            self.guard.require(f"not hasattr({source}, {name!r})")
            raise
        return self.admit(found, path)

    def call(self, value: Any, source: str, *args: object, **kwargs: object) -> Any:
        guard = self.guard
        if issubclass(type(value), nn.Module):
            guard.require(f"{guard.name(is_call_replaced)}() is {is_call_replaced()}")
            if is_call_replaced():
                self.refuse("it calls a module, and `nn.Module`'s call has been replaced")
        if plain := hub_kernels.plain_version(value) or liger.plain_version(value):
            if type(value) is MethodType:
                guard.require(f"{source}.__self__ is {guard.name(value.__self__)}")
            return self.admit(plain, guard.name(plain))(*args, **kwargs)
        if type(value) is FunctionType:
            if availability.is_query(value):
                return value()
            return self._rebuild(value, source)(*args, **kwargs)
        if type(value) is MethodType:
            owner = value.__self__
            if isinstance(owner, type) and issubclass(owner, torch.autograd.Function):
                guard.require(f"{source}.__self__ is {guard.name(owner)}")
                self.refuse(f"it has a hand-written backward, in {owner.__module__}")
            function, owner = [self.attribute(value, source, n) for n in ("__func__", "__self__")]
            return function(owner, *args, **kwargs)
        if type(value) is functools.partial:
            function, first, named = [
                self.attribute(value, source, n) for n in ("func", "args", "keywords")
            ]
            return function(*first, *args, **{**named, **kwargs})
        if issubclass(type(value), nn.Module):
            guard.require(f"{guard.name(is_plain_call)}({source}) is {is_plain_call(value)}")
            if not is_plain_call(value):
                self.refuse("a module that it calls has hooks")
            return self.forward(value, source, *args, **kwargs)
        if hasattr(value, "cache_info") and not (args or kwargs):
            return self.admit(value(), f"{source}()")
        name = getattr(value, "__name__", type(value).__name__)
        self.refuse(f"it calls `{name}`, whose effects cannot be followed")

    def forward(self, module: nn.Module, source: str, *args: object, **kwargs: object) -> Any:
        """Runs the `forward` of the module's stock class."""
        base, proxy = original_class(module), self.admit(module, source)
        return self.admit(base.forward, f"{self.guard.name(base)}.forward")(proxy, *args, **kwargs)

    def _rebuild(self, function: FunctionType, source: str) -> Callable[..., Any]:
        """The same code, on globals, a closure and defaults that have been admitted."""
        # `functools.wraps` copies that attribute to third-party wrappers too.
        original = vars(function).get("_normswap_original")
        if original and original is vars(function)["__wrapped__"]:
            return self.admit(original, f"{source}._normswap_original")
        code = function.__code__
        self.guard.require(f"{source}.__code__ is {self.guard.name(code)}")
        cells = []
        for i, cell in enumerate(function.__closure__ or ()):
            path = f"{source}.__closure__[{i}].cell_contents"
            cells.append(CellType(self.admit(cell.cell_contents, path)))
        namespace = _Globals(self, function.__globals__)
        self._watch(lambda: [*namespace.values(), *[cell.cell_contents for cell in cells]])
        rebuilt = FunctionType(code, namespace, None, None, tuple(cells))
        for name in ("__defaults__", "__kwdefaults__"):
            if getattr(function, name):
                setattr(rebuilt, name, self.admit(getattr(function, name), f"{source}.{name}"))
        return rebuilt

    def builtin(self, name: str) -> Any:
        """The builtins that inspect an object's class see through a proxy."""

        def type_of(value: object) -> Any:
            if type(value) is not _Proxy:
                return value.__class__
            return self.admit(type(_real(value)), f"type({_state(value).source})")

        def is_instance(value: object, classes: object) -> bool:
            return isinstance(_real(value), _real(classes))

        def parent(*arguments: object) -> Any:
            frame = sys._getframe(1)
            cls, value = arguments or [
                frame.f_locals[n] for n in ("__class__", frame.f_code.co_varnames[0])
            ]
            source = f"super({self.guard.name(_real(cls))}, {_state(value).source})"
            return _Proxy(self, super(_real(cls), _real(value)), source)

        own = {
            "type": type_of,
            "isinstance": is_instance,
            "super": parent,
            "getattr": getattr,
            "hasattr": hasattr,
        }
        own["callable"] = lambda value: callable(_real(value))
        value = getattr(builtins, name)
        return own.get(name) or (
            value if is_pure(value) else _Proxy(self, value, self.guard.name(value))
        )


class _Globals(dict[str, Any]):
    def __init__(self, sandbox: Sandbox, real: dict[str, Any]) -> None:
        super().__init__(__builtins__={"__import__": self._import}, __name__=real.get("__name__"))
        self.sandbox, self.real = sandbox, real

    def __missing__(self, name: str) -> Any:
        if name in self.real:
            source = self.sandbox.guard.in_globals(self.real, name)
            return self.sandbox.admit(self.real[name], source)
        if not hasattr(builtins, name):
            raise KeyError(name)
        return self.sandbox.builtin(name)

    def _import(self, name: str, globals: object, locals: object, names: object, level: int) -> Any:
        if level or name not in sys.modules:
            self.sandbox.refuse(f"it imports `{name}`")
        module = sys.modules[name if names else name.partition(".")[0]]
        return self.sandbox.admit(module, self.sandbox.guard.name(module))


class _State(NamedTuple):
    sandbox: Sandbox
    value: Any
    source: str


class _Proxy:
    __slots__ = ("state",)

    def __init__(self, sandbox: Sandbox, value: object, source: str) -> None:
        object.__setattr__(self, "state", _State(sandbox, value, source))

    def __getattribute__(self, name: str) -> Any:
        sandbox, value, source = _state(self)
        if name == "__torch_function__":
            _Proxy._incomparable(self)
        return sandbox.attribute(value, source, name)

    def __call__(self, *args: object, **kwargs: object) -> Any:
        sandbox, value, source = _state(self)
        return sandbox.call(value, source, *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        sandbox, value, source = _state(self)
        if (
            issubclass(type(value), nn.Module)
            or not is_plain(key)
            or not isinstance(value, (dict, list, tuple))
        ):
            _Proxy._incomparable(self)
        if isinstance(value, dict) and key not in value:
            sandbox.guard.require(f"{sandbox.guard.name(key)} not in {source}")
            raise KeyError(key)
        return sandbox.admit(value[key], f"{source}[{sandbox.guard.name(key)}]")

    def __bool__(self) -> bool:
        value = _state(self).value
        if hasattr(type(value), "__bool__") or hasattr(type(value), "__len__"):
            _Proxy._incomparable(self)
        return True

    def _changes(self, *_: object) -> NoReturn:
        _state(self).sandbox.refuse(_CHANGES_STATE)

    def _incomparable(self, *others: object) -> NoReturn:
        sandbox, value, _ = _state(self)
        unknown = f"it uses a {type(value).__name__}, which cannot be compared from call to call"
        sandbox.refuse(FOREIGN_TENSOR if issubclass(type(value), Tensor) else unknown)

    __setattr__ = __delattr__ = __setitem__ = __delitem__ = _changes
    __eq__ = __ne__ = __hash__ = __len__ = __iter__ = __contains__ = _incomparable
    __repr__ = __float__ = __index__ = __add__ = __radd__ = __mul__ = __rmul__ = _incomparable


def _state(proxy: object) -> _State:
    return object.__getattribute__(proxy, "state")


def _real(value: object) -> Any:
    if type(value) is tuple:
        return tuple(map(_real, value))
    return _state(value).value if type(value) is _Proxy else value
