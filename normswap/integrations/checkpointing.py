"""transformers' gradient checkpointing, which each layer does through a function that it holds.

Older releases call that function in the layer's `__call__` and newer ones in its `forward`. Both
give it a partial with the keywords, and then the positional arguments.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from torch import nn

FUNCTION = "_gradient_checkpointing_func"


def is_layer(module: object) -> bool:
    """Whether it is of transformers' class for layers that can checkpoint."""
    layers = sys.modules.get("transformers.modeling_layers")
    return layers is not None and isinstance(module, layers.GradientCheckpointingLayer)


def checkpoints_hooks(block: nn.Module) -> bool:
    """Whether it is about to checkpoint its whole call, as in older releases."""
    is_older = type(block).__call__ is not nn.Module.__call__ and is_layer(block)
    return is_older and block.training and is_on(block)


def is_on(block: nn.Module) -> bool:
    return bool(block.gradient_checkpointing) and FUNCTION in vars(block)


def function_of(block: nn.Module) -> object:
    return vars(block).get(FUNCTION)


def exchange(block: nn.Module, function: object) -> object:
    """Gives the layer another checkpointing function, and returns the one that it had."""
    before, vars(block)[FUNCTION] = vars(block)[FUNCTION], function
    return before


def is_reentrant(function: Any, forward: Any, block: nn.Module) -> bool | None:
    """`None` unless this is PyTorch's checkpoint, with no other option, of the layer's own code."""
    if type(function) is not functools.partial or type(forward) is not functools.partial:
        return None
    checkpoint, options = function.func, {"preserve_rng_state": True, **function.keywords}
    name = getattr(checkpoint, "__module__", ""), getattr(checkpoint, "__name__", "")
    bound = forward.args or (getattr(forward.func, "__self__", None),)
    is_stock = name == ("torch.utils.checkpoint", "checkpoint") and not function.args
    is_plain = options.pop("preserve_rng_state") and options.keys() == {"use_reentrant"}
    is_own = len(bound) == 1 and bound[0] is block
    return options["use_reentrant"] if is_stock and is_plain and is_own else None


def covers_hooks(forward: functools.partial[Any]) -> bool:
    """Whether this is the layer's bound `__call__`, and not its `forward`."""
    return not forward.args
