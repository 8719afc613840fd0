"""Checking a library's code before a fused call takes its place.

All that it can call must be the library's own, and it must agree with our formula on small CPU
tensors. A guard then notes what that verdict depends on.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Collection, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from normswap.experts.reasons import ExpertsReason
from normswap.reasons import Outcome, Unsupported
from normswap.recognize import fit, formulas
from normswap.recognize.modules import code_objects
from normswap.recognize.trust import home_of, is_plain
from normswap.runtime.backend import PLANNING

Tensors = Mapping[str, Tensor]
_OPERATORS = (torch, nn, nn.functional)
_CACHE = type(functools.cache(id))
_SCALES = (1, 1e-3, 1e3)
"""The small and large ones trigger a clamp or a rounding that ordinary values would miss."""


class Audit(formulas.Formula):
    """The verdict on `library`'s code, shared by all modules for which the guard holds.

    Attributes:
        names: the attributes and globals that the code mentions.
    """

    library: str
    dtype: torch.dtype
    """Of the samples. `set_float32_matmul_precision` lets a CPU round large fp32 matmuls."""
    delegated: Collection[str] = ()
    """Functions that a fused call also calls, so that anyone may replace them."""

    def __init__(self, *root: Any) -> None:
        super().__init__()
        self.outcome: Outcome = None
        self.names: set[str] = set()
        self._seen: set[tuple[int, int]] = set()
        try:
            with PLANNING, fit.replaying(), torch.random.fork_rng(devices=[]):
                self.examine(*root)
        except Unsupported as error:
            self.outcome = error.fallback
        except Exception as error:
            self.outcome = ExpertsReason.UNCHECKED(repr(error))
        self.check = self.holds = self.guard.compile()

    def examine(self, *root: Any) -> None:
        raise NotImplementedError

    def follow(self, holder: Any, name: str, cls: type | None = None) -> None:
        """Guards `holder.name` and all that it can call. `cls` is the class of its `self`."""
        source, value = f"{self.guard.name(holder)}.{name}", getattr(holder, name)
        if type(value) is MethodType:
            source, value = f"{source}.__func__", value.__func__
        is_code = callable(value) or type(value) is property
        if is_code:
            self.guard.require(f"{source} is {self.guard.name(value)}")
        elif is_plain(value) and holder not in _OPERATORS:
            self.guard.require(f"{source} == {self.guard.name(value)}")
        if is_code and name not in self.delegated:
            self.require_own(name, value, cls)

    def require_own(self, name: str, value: Any, cls: type | None = None) -> None:
        value = _undecorated(value)
        if inspect.isbuiltin(value) or (id(value), id(cls)) in self._seen:
            return
        self._seen.add((id(value), id(cls)))
        if not _belongs_to(value, (self.library, "torch")):
            raise Unsupported(ExpertsReason.NOT_OWN(name, self.library))
        if (home := home_of(value)).startswith(self.library) and ".utils" not in home:
            code = value.__code__
            self.guard.require(f"{self.guard.name(value)}.__code__ is {self.guard.name(code)}")
            self._follow_names(sys.modules[home], _names_in(code), cls)

    def _follow_names(self, module: Any, names: list[str], cls: type | None) -> None:
        self.names.update(names)
        self._follow_methods(cls, names)
        for name in filter(vars(module).__contains__, names):
            self.follow(module, name)
            value = getattr(module, name)
            if isinstance(value, type) and value.__module__.startswith(self.library):
                # The code either takes a method from this class, or makes a module of it.
                is_made = vars(value).keys().isdisjoint(names)
                self._follow_methods(value, ["__init__", "forward"] if is_made else names)
        for namespace in _OPERATORS:
            for name in filter(vars(namespace).__contains__, names):
                self.follow(namespace, name)

    def _follow_methods(self, cls: type | None, names: list[str]) -> None:
        for base in getattr(cls, "__mro__", ()):
            if base.__module__.partition(".")[0] not in ("torch", *sys.stdlib_module_names):
                for name in filter(vars(base).__contains__, names):
                    self.follow(cls, name, cls)
                    self.follow(base, name, cls)

    def compare(
        self,
        original: Callable[[Tensors], Tensor],
        formula: Callable[[Tensors], Tensor],
        shapes: Mapping[str, tuple[int, ...]],
    ) -> None:
        """Results and gradients must agree, on random tensors of these shapes."""
        generator = torch.Generator().manual_seed(0)

        def noise(shape: tuple[int, ...]) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=self.dtype)

        for scale in _SCALES:
            tensors = {name: nn.Parameter(noise(shape) * scale) for name, shape in shapes.items()}
            with torch.enable_grad():
                found, due = original(tensors), formula(tensors)
            dy, leaves = noise(due.shape), [*tensors.values()]
            gradients = [torch.autograd.grad(y, leaves, dy) for y in (found, due)]
            for a, b in [(found, due), (original(tensors), due), *zip(*gradients, strict=True)]:
                if a.shape != b.shape or not (a - b).abs().max() <= 1e-5 * b.abs().max():
                    raise Unsupported(ExpertsReason.OTHER_FORMULA(self.library))


def _undecorated(value: Any) -> Any:
    """The function behind a `property`, an `lru_cache` or a `contextmanager`."""
    if type(value) is property:
        return value.fget
    is_manager = home_of(value) == "contextlib" and value.__code__.co_name == "helper"
    return value.__wrapped__ if is_manager or type(value) is _CACHE else value


def _belongs_to(value: Any, packages: tuple[str, ...]) -> bool:
    """`functools.wraps` copies a function's names, but neither its globals nor its code."""
    if type(value) is not FunctionType:
        return isinstance(value, type) and value.__module__.partition(".")[0] in packages
    package = home_of(value).partition(".")[0]
    # PyTorch's decorators, such as `autocast`, could wrap anybody's function.
    if package not in packages or (package == "torch" and not value.__module__.startswith("torch")):
        return False
    return value.__code__.co_filename == value.__globals__.get("__file__")


def _names_in(code: CodeType) -> list[str]:
    """With the strings that `getattr` might be given."""
    return [
        name
        for inner in code_objects(code)
        for name in (*inner.co_names, *inner.co_consts)
        if isinstance(name, str) and name.isidentifier()
    ]
