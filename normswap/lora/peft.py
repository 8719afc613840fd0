"""Reading PEFT's LoRA layers."""

from __future__ import annotations

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from normswap.lora.reasons import LoraReason
from normswap.reasons import Fallback, Reason
from normswap.torch_internals import children_of, weight_and_bias

_PLAIN, _BITSANDBYTES = "peft.tuners.lora.layer", "peft.tuners.lora.bnb"
_CASTS = "peft.tuners.tuners_utils"
_KNOWN_FORWARDS = {
    (_PLAIN, "Linear.forward"),
    (_BITSANDBYTES, "Linear4bit.forward"),
    (_BITSANDBYTES, "Linear8bitLt.forward"),
}
"""Those that `Adapter` describes."""


def is_lora_layer(module: nn.Module) -> bool:
    lora = sys.modules.get(_PLAIN)
    return lora is not None and isinstance(module, lora.LoraLayer)


def is_adaptable(module: object) -> bool:
    """Whether PEFT could put a linear LoRA layer around it."""
    conv1d = getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", nn.Linear)
    return isinstance(module, nn.Linear | conv1d)


def has_known_forward(cls: Any) -> bool:
    """A wrapper may copy a function's names, but not its globals."""
    home = getattr(cls.forward, "__globals__", {}).get("__name__")
    return (home, getattr(cls.forward, "__qualname__", "")) in _KNOWN_FORWARDS


class Adapter(NamedTuple):
    """What a layer computes now: `base(x) + dropout(x, p) @ a.T @ b.T * scale`.

    Attributes:
        parts: the modules of `a`, of `b` and of the dropout.
        casts_input: PEFT converts the input to the dtype of `a` before the dropout.
        casts_result: it converts the sum to the dtype of the base layer's result.
    """

    base: nn.Module
    a: Tensor
    b: Tensor
    scale: float
    p: float
    parts: tuple[nn.Module, nn.Module, nn.Module]
    is_disabled: bool
    casts_input: bool
    casts_result: bool

    def input_dtype(self, given: torch.dtype) -> torch.dtype:
        return self.a.dtype if self.casts_input else given

    def result_dtype(self, base: torch.dtype, own: torch.dtype) -> torch.dtype:
        return base if self.casts_result else torch.promote_types(base, own)


def active_adapter(layer: Any) -> Adapter | Fallback:
    """The one plain adapter of a layer with a known forward, or why there is none."""
    children = children_of(layer)
    downs = children_of(children["lora_A"])
    names = [name for name in layer.active_adapters if name in downs]
    if layer.merged:
        return Reason.ADAPTERS_MERGED
    if len(names) != 1:
        return Reason.ADAPTERS(len(names))
    if (name := names[0]) in layer.lora_variant:
        return LoraReason.LORA_VARIANT(type(layer.lora_variant[name]).__name__)
    a, b, scale = downs[name], children_of(children["lora_B"])[name], layer.scaling[name]
    if type(a) is not nn.Linear or type(b) is not nn.Linear or not isinstance(scale, int | float):
        return Reason.ADAPTER_NOT_LINEAR
    (down, down_bias), (up, up_bias) = weight_and_bias(a), weight_and_bias(b)
    if down_bias is not None or up_bias is not None:
        return LoraReason.ADAPTER_BIAS
    dropout, p = children_of(children["lora_dropout"])[name], 0.0
    if type(dropout) is nn.Dropout and not dropout.inplace and 0 <= dropout.p < 1:
        p = dropout.p if dropout.training else 0.0
    elif type(dropout) is not nn.Identity:
        return LoraReason.LORA_DROPOUT
    if getattr(layer._cast_input_dtype, "__module__", None) != _CASTS:
        return Reason.REPLACED("_cast_input_dtype")
    # The layers for bitsandbytes leave their casts to CUDA's autocast, if that is on.
    casts = type(layer).forward.__module__ != _BITSANDBYTES or not torch.is_autocast_enabled()
    casts_input = casts and getattr(layer, "cast_input_dtype_enabled", True)
    base, parts, is_disabled = children["base_layer"], (a, b, dropout), layer.disable_adapters
    return Adapter(base, down, up, scale, p, parts, is_disabled, casts_input, casts)


def add_adapter(adapter: Adapter, x: Tensor, result: Tensor) -> Tensor:
    """The rest of PEFT's forward, once the base layer has given its `result`."""
    a, b, dropout = adapter.parts
    total = result + b(a(dropout(x.to(adapter.input_dtype(x.dtype))))) * adapter.scale
    return total.to(result.dtype) if adapter.casts_result else total
