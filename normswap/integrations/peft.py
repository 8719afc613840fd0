"""PEFT's LoRA layers, which widen their input for an fp32 adapter that autocast narrows again."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor, nn

from normswap.torch_internals import children_of, has_foreign_hooks

CAST = "_cast_input_dtype"
"""The layer's method that widens the input."""


def is_lora_layer(module: nn.Module) -> bool:
    lora = sys.modules.get("peft.tuners.lora.layer")
    if lora is None or not isinstance(module, lora.LoraLayer):
        return False
    return any(isinstance(adapter, nn.Linear) for adapter in module.lora_A.values())


def why_cast_matters(
    layer: Any, x: Tensor, dtype: torch.dtype, autocast: torch.dtype | None
) -> str:
    """Empty if nothing but one linear layer would read `x.to(dtype)`, and would cast it back."""
    active, children = layer.active_adapters, children_of(layer)
    if len(active) != 1 or layer.lora_variant:
        return "several adapters, or a variant of LoRA, read the wider input"
    if dtype is not torch.float32 or x.dtype is dtype:
        return "the adapter needs no wider input"
    if autocast is not x.dtype:
        return "autocast is off, or computes in another dtype"
    dropout, adapter = [
        children_of(children[name]).get(active[0]) for name in ("lora_dropout", "lora_A")
    ]
    is_off = type(dropout) is nn.Dropout and not (dropout.training and dropout.p)
    if not is_off and type(dropout) is not nn.Identity:
        return "dropout would draw another mask in half precision"
    if type(adapter) is not nn.Linear:
        return "the adapter is not a plain linear layer"
    is_watched = any("forward" in vars(m) or has_foreign_hooks(m) for m in (dropout, adapter))
    return "a hook sees the adapter's input" if is_watched else ""
