"""The allowlist of code that is assumed to be pure: Python's and PyTorch's own functions."""

from __future__ import annotations

import builtins
import contextlib
import enum
import math
import operator
import sys
from types import BuiltinFunctionType, FunctionType, MethodDescriptorType
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from normswap.reasons import Outcome, Reason
from normswap.torch_internals import is_operator, linear_operator

_ATOMS = (bool, int, float, complex, str, bytes, range, slice, torch.dtype, torch.device)
_ATOMS += (torch.memory_format, torch.layout, enum.Enum, type(None), type(Ellipsis))  # type: ignore[assignment]
READ_ONLY_BUILTINS = (abs, bool, float, int, len, list, max, min, range, tuple)
_BUILTINS = (
    "all any dict divmod enumerate filter frozenset iter map next object pow repr reversed round "
    "set slice sorted str sum zip"
)
"""These may advance an iterator or call a function, which only the sandbox can follow."""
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
    *READ_ONLY_BUILTINS,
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


def is_torch_function(value: object) -> bool:
    """Whether this is an operator, or one of PyTorch's Python wrappers around operators."""
    if type(value) is FunctionType:
        return home_of(value) in _WRAPPERS_OF_OPERATORS
    return type(value) is BuiltinFunctionType and is_operator(value)


def is_error(value: object) -> bool:
    return isinstance(value, type) and issubclass(value, BaseException)


def is_pure(value: object) -> bool:
    """Whether calling this has no effect but operators, which the recorder sees."""
    if any(value is known for known in _KNOWN) or is_torch_function(value) or is_error(value):
        return True
    if type(value) is MethodDescriptorType:
        return value.__objclass__ is torch.Tensor.__base__
    return type(value).__name__ == "ufunc"


def has_own_forward(cls: Any) -> bool:
    """Whether a class of PyTorch's has the `forward` that its file defines."""
    forward = cls.forward
    return type(forward) is FunctionType and forward.__globals__.get("__name__") == cls.__module__


def replaced_linear() -> Outcome:
    """What stands in for PyTorch's own linear layer, however early it was replaced."""
    if not has_own_forward(nn.Linear):
        return Reason.REPLACED("Linear.forward")
    return None if F.linear is linear_operator else Reason.REPLACED("linear")


def replaced_dropout() -> Outcome:
    if not (has_own_forward(nn.Dropout) and has_own_forward(nn.Identity)):
        return Reason.REPLACED("Dropout.forward")
    is_own = is_torch_function(F.dropout) and F.dropout.__name__ == "dropout"
    return None if is_own else Reason.REPLACED("dropout")
