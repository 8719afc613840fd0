"""transformers' gradient checkpointing, which each layer does through a function that it holds.

Older releases call that function in the layer's `__call__` and newer ones in its `forward`. Both
give it a partial with the keywords, and then the positional arguments.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

FUNCTION = "_gradient_checkpointing_func"


def is_layer(module: object) -> bool:
    """Whether it is of transformers' class for layers that can checkpoint."""
    layers = sys.modules.get("transformers.modeling_layers")
    return layers is not None and isinstance(module, layers.GradientCheckpointingLayer)


def checkpoints_hooks(block: nn.Module) -> bool:
    """Whether it is about to checkpoint its whole call, as in older releases."""
    is_older = type(block).__call__ is not nn.Module.__call__ and is_layer(block)
    return is_older and is_active(block)


def is_active(block: nn.Module) -> bool:
    """Whether a call with gradients would go through its checkpointing function."""
    is_on = block.training and FUNCTION in vars(block) and is_layer(block)
    return is_on and bool(block.gradient_checkpointing)


def with_checkpoint(function: Any, replacement: Callable[..., Any]) -> Any:
    """`function` again, calling `replacement` where it would call PyTorch's `checkpoint`.

    That may lie in a partial, or in the closure of a wrapper such as LLaMA-Factory's.
    """
    if function is checkpoint:
        return replacement
    if type(function) is functools.partial:
        inner = with_checkpoint(function.func, replacement)
        return functools.partial(inner, *function.args, **function.keywords)
    if type(function) is not FunctionType or not function.__closure__:
        return function
    cells = [
        CellType(with_checkpoint(cell.cell_contents, replacement))
        if _holds_checkpoint(cell)
        else cell
        for cell in function.__closure__
    ]
    code, defaults = function.__code__, function.__defaults__
    rebuilt = FunctionType(code, function.__globals__, None, defaults, tuple(cells))
    rebuilt.__kwdefaults__ = function.__kwdefaults__
    return rebuilt


def _holds_checkpoint(cell: CellType) -> bool:
    try:
        held = cell.cell_contents
    except ValueError:
        return False
    return (held.func if type(held) is functools.partial else held) is checkpoint


def is_reentrant(forward: Any, options: dict[str, Any], block: nn.Module) -> bool | None:
    """`None` unless this is a checkpoint of the layer's own code, with no other option."""
    if type(forward) is not functools.partial:
        return None
    options = {"preserve_rng_state": True, **options}
    is_plain = options.pop("preserve_rng_state") and options.keys() == {"use_reentrant"}
    bound = forward.args or (getattr(forward.func, "__self__", None),)
    is_own = len(bound) == 1 and bound[0] is block
    return options["use_reentrant"] if is_plain and is_own else None


def covers_hooks(forward: functools.partial[Any]) -> bool:
    """Whether this is the layer's bound `__call__`, and not its `forward`."""
    return not forward.args
