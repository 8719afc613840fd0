"""Finding blocks by structure: transformers' layers, and the repeated modules of a list."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from torch import nn

from normswap.integrations import output_capturing, peft, sentence_transformers
from normswap.integrations.checkpointing import is_layer
from normswap.patched.state import state_of
from normswap.reasons import Outcome, Reason
from normswap.torch_internals import children_of, foreign_hooks, is_compiled, is_opaque_wrapper

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)
"""They are never called, so their members belong to the module that holds them."""


def blocks_of(owner: nn.Module) -> list[tuple[str, nn.Module]]:
    """The blocks that `owner` calls, with their names beneath it."""
    return [] if isinstance(owner, _CONTAINERS) else list(_blocks_in(owner))


def _blocks_in(holder: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    children = {name: child for name, child in children_of(holder).items() if child is not None}
    # By name, since a sharded or patched block has a class of its own.
    counts = Counter(type(child).__name__ for child in children.values())
    for name, child in children.items():
        is_repeated = isinstance(holder, _CONTAINERS) and counts[type(child).__name__] > 1
        if isinstance(child, _CONTAINERS):
            yield from ((f"{name}.{inner}", block) for inner, block in _blocks_in(child))
        elif is_layer(child) or (is_repeated and _is_one_block(child)):
            yield name, child


def _is_one_block(module: nn.Module) -> bool:
    """Neither a single layer, nor a whole tower."""
    return bool(children_of(module)) and sum(map(is_layer, module.modules())) <= 1


def called_directly(module: nn.Module) -> nn.Module:
    """The model whose `forward` this one calls without its hooks; or else `module` itself."""
    for found in (peft.tuned_by(module), sentence_transformers.backbone_of(module)):
        if found is not None:
            return found
    return module


def why_left_alone(block: nn.Module) -> Outcome:
    if (state := state_of(block)) and state.excluded:
        return Reason.EXCLUDED(state.excluded)
    return Reason.COMPILED if is_compiled(block) else None


def hooked_part(block: nn.Module, with_own_hooks: bool = False) -> str | None:
    """How a reason names the first module in `block` that is hooked, compiled or wrapped."""
    for name, module in block.named_modules():
        hooks = foreign_hooks(module) if name or with_own_hooks else []
        is_hooked = not all(map(output_capturing.key_of, hooks))
        if is_hooked or is_compiled(module) or is_opaque_wrapper(module):
            return f"`{name}`" if name else "it"
    return None
