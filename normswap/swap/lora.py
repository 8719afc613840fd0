"""A LoRA layer that does not widen its input when autocast would narrow it again."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling

from normswap.fuse.normalizer import STATE
from normswap.integrations import peft
from normswap.reasons import Outcome, Reason
from normswap.recognize.modules import original_class
from normswap.runtime.modes import as_at_first, autocast_dtype, device_type
from normswap.swap.state import Norms, Row, State
from normswap.swap.subclass import subclass


class LoraState(State):
    kind = "lora"
    outcome: Outcome = Reason.NOT_RUN

    def attach(self, module: nn.Module, norms: Norms) -> type[nn.Module] | None:
        return _lora_class(original_class(module)) if peft.is_lora_layer(module) else None

    def rows(self, module: nn.Module) -> Iterator[Row]:
        has_run = self.outcome is not Reason.NOT_RUN
        yield Row(
            "", "LoRA without its cast", self.outcome if has_run else None, has_run, "pytorch"
        )


@functools.cache
def _lora_class(base: Any) -> type[nn.Module]:
    def cast(self: nn.Module, x: Any, dtype: torch.dtype) -> Tensor:
        if not is_compiling() and x is not None and (state := self.__dict__.get(STATE)):
            reason = peft.why_cast_matters(self, x, dtype, autocast_dtype(device_type(x)))
            state.outcome = reason = as_at_first(id(self), reason)
            if not reason:
                return x
        return getattr(base, peft.CAST)(self, x, dtype)

    return subclass(base, **{peft.CAST: cast})
