"""transformers' gradient checkpointing: turning it on and off, and compiling inside it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from normswap.cli.errors import explain
from normswap.integrations.checkpointing import is_active


def turn_on(model: Any) -> None:
    # The first is the newer name.
    enable = getattr(model, "activation_checkpointing_enable", None)
    try:
        (enable or model.gradient_checkpointing_enable)({"use_reentrant": False})
    except ValueError as error:
        raise explain("cannot use --checkpointing", error) from None


def turn_off(model: Any) -> None:
    disable = getattr(model, "activation_checkpointing_disable", None)
    (disable or model.gradient_checkpointing_disable)()


def layers(block: nn.Module) -> list[nn.Module]:
    """The modules in `block`, itself included, that checkpoint their own forward."""
    return [module for module in block.modules() if is_active(module)]


def compile_inside(layer: Any) -> None:
    """Makes the layer's checkpoint run compiled code, until checkpointing is turned on anew.

    `layer.compile()` would not do: transformers 5.27 checkpoints within `forward`, and Dynamo
    then leaves the whole checkpoint to eager PyTorch, without a warning.
    """
    checkpoint = layer._gradient_checkpointing_func
    layer._gradient_checkpointing_func = functools.partial(checkpoint, torch.compile(_call))


def _call(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The layer makes a new `forward` for each call, so that comes in as an argument."""
    return forward(*args, **kwargs)
