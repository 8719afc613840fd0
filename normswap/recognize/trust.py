"""Which values probed code may be handed as they are."""

from __future__ import annotations

import builtins
import contextlib
import enum
import math
import operator
import sys
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType

import torch

from normswap.torch_internals import is_operator

_ATOMS = (bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device)
_ATOMS += (torch.memory_format, torch.layout, enum.Enum, type(None), type(Ellipsis))  # type: ignore[assignment]
_BUILTINS = (
    "abs all any bool dict divmod enumerate filter float frozenset int iter len list map max min "
    "next object pow range repr reversed round set slice sorted str sum tuple zip"
)
_WRAPPERS_OF_OPERATORS = ("torch.nn.functional", "torch.functional", "torch._tensor")
# What these return is part of a call's route, or the same on every call that reaches a kernel.
_QUERIES = (
    "Tensor Size dtype device finfo is_tensor autocast amp.autocast no_grad enable_grad "
    "set_grad_enabled is_autocast_enabled get_autocast_dtype "
    "compiler.is_compiling compiler.is_exporting jit.is_scripting jit.is_tracing"
)
# Older models call these, which PyTorch has deprecated and may remove.
_DEPRECATED_QUERIES = ("get_autocast_gpu_dtype",)
_KNOWN = [
    contextlib.nullcontext,
    *[getattr(builtins, name) for name in _BUILTINS.split()],
    *operator.attrgetter(*_QUERIES.split())(torch),
    *[vars(torch)[name] for name in _DEPRECATED_QUERIES if name in vars(torch)],
    *[function for function in vars(math).values() if callable(function)],
    *operator.attrgetter("add", "sub", "mul", "truediv", "neg", "pow")(operator),
]


def is_plain(value: object) -> bool:
    """Whether a value is immutable, and equal only to values that behave as it does."""
    if type(value) in (tuple, frozenset, torch.Size):
        return all(map(is_plain, value))  # type: ignore[call-overload]
    numpy = sys.modules.get("numpy")
    return issubclass(type(value), _ATOMS) or (
        numpy is not None and issubclass(type(value), numpy.number)
    )


def home_of(function: object) -> str:
    """The module that defines a Python function, or "" for any other callable.

    A wrapper's `__module__` is copied from what it wraps, but its globals are its own.
    """
    return getattr(function, "__globals__", {}).get("__name__", "")


def is_pure(value: object) -> bool:
    """Whether calling this has no effect but operators, which the recorder sees."""
    if any(value is known for known in _KNOWN):
        return True
    if type(value) is FunctionType:
        return home_of(value) in _WRAPPERS_OF_OPERATORS
    if type(value) is BuiltinFunctionType:
        return is_operator(value)
    if isinstance(value, type):
        return issubclass(value, BaseException)
    if type(value) is MethodDescriptorType:
        return value.__objclass__ is torch.Tensor.__base__
    return type(value).__name__ == "ufunc"
