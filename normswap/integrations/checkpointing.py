"""transformers' gradient checkpointing, which each layer does through a function that it holds.

Older releases call that function in the layer's `__call__` and newer ones in its `forward`. Both
give it a partial with the keywords, and then the positional arguments.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from normswap.torch_internals import children_of

_FUNCTION = "_gradient_checkpointing_func"


def blocks_of(owner: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """The layers that can checkpoint, among the children of `owner` and in its lists."""
    layers = sys.modules.get("transformers.modeling_layers")
    for name, child in children_of(owner).items() if layers else ():
        if layers and isinstance(child, layers.GradientCheckpointingLayer):
            yield name, child
        elif is_container(child):
            yield from ((f"{name}.{inner}", block) for inner, block in blocks_of(child))


def is_container(module: object) -> bool:
    """Such a module is never called."""
    return isinstance(module, (nn.ModuleList, nn.ModuleDict))


def is_on(block: nn.Module) -> bool:
    return bool(block.gradient_checkpointing) and _FUNCTION in vars(block)


def function_of(block: nn.Module) -> object:
    return vars(block).get(_FUNCTION)


def exchange(block: nn.Module, function: object) -> object:
    """Gives the layer another checkpointing function, and returns the one that it had."""
    before, vars(block)[_FUNCTION] = vars(block)[_FUNCTION], function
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
