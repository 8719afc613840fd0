"""Telling, from the operators that its code names, whether a module is worth reporting as a norm.

This never decides a swap. It separates the norms that were refused from the modules that are
no norm at all, also where the module cannot be run without knowing its other arguments.
"""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
from types import CodeType, FunctionType
from typing import Any

from torch import nn

_CALLS = {"layer_norm", "rms_norm"}
_MOMENTS = {"mean", "var", "var_mean"}
_OTHER_FAMILIES = {"batch_norm", "group_norm", "instance_norm"}


def is_other_family(cls: Any) -> bool:
    """BatchNorm, GroupNorm and InstanceNorm, which are out of scope."""
    return bool(_vocabulary(cls) & _OTHER_FAMILIES)


def names_a_norm(cls: Any, is_leaf: bool) -> bool:
    words = _vocabulary(cls)
    if words & _CALLS or ("rsqrt" in words and words & _MOMENTS):
        return True
    if not is_leaf or len(inspect.signature(cls.forward).parameters) > 3:
        return False
    roots, spreads = words & {"sqrt", "rsqrt"}, words & {"std", "std_mean"}
    return bool(spreads or (roots and words & _MOMENTS) or ("rsqrt" in words and "sum" in words))


@functools.lru_cache(maxsize=1024)
def _vocabulary(cls: Any) -> frozenset[str]:
    """The names used by `forward` and by the methods and functions that it calls by name."""
    words: set[str] = set()
    seen: set[CodeType] = set()
    # The class of a scripted module has no `forward` to read.
    pending: list[Any] = [getattr(cls, "forward", None)]
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, FunctionType) or function.__code__ in seen:
            continue
        seen.add(function.__code__)
        names = _names(function.__code__)
        words |= names - _own_attributes(function.__code__)
        for name in names:
            pending += [vars(owner).get(name) for owner in cls.__mro__ if owner is not nn.Module]
            target = function.__globals__.get(name)
            is_function = isinstance(target, type) and "apply" in names
            pending.append(getattr(target, "forward", None) if is_function else target)
        pending = [item for item in pending if isinstance(item, (FunctionType, staticmethod))]
    return frozenset(words)


def _names(code: CodeType) -> set[str]:
    nested = [_names(constant) for constant in code.co_consts if isinstance(constant, CodeType)]
    return set(code.co_names).union(*nested)


def _own_attributes(code: CodeType) -> set[str]:
    """The names in `self.layer_norm` and the like, which are no operators."""
    if not _CALLS.union(_OTHER_FAMILIES).intersection(code.co_names):
        return set()
    pairs = itertools.pairwise(dis.get_instructions(code))
    reads = [(a.argval == "self", b.argval) for a, b in pairs if b.opcode in dis.hasname]
    return {name for own, name in reads if own} - {name for own, name in reads if not own}
