"""A LoRA layer that does not widen its input when autocast would narrow it again."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from normswap.integrations import peft
from normswap.runtime.modes import as_at_first, autocast_dtype, device_type
from normswap.swap import classes

STATE = "_normswap_cast"
"""The layer's attribute that says why its latest call made the cast; `None` before the first."""


@functools.cache
def adapter_class(base: type[nn.Module]) -> type[nn.Module]:
    """Pickles name this function."""

    def cast(self: nn.Module, x: Any, dtype: torch.dtype) -> Tensor:
        if not is_compiling() and x is not None and STATE in self.__dict__:
            reason = peft.why_cast_matters(self, x, dtype, autocast_dtype(device_type(x)))
            self.__dict__[STATE] = reason = as_at_first(id(self), reason)
            if not reason:
                return x
        return getattr(base, peft.CAST)(self, x, dtype)

    return classes.subclass(base, classes.Recipe(adapter_class, (base,)), **{peft.CAST: cast})
