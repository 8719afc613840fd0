"""Hooking the linear layers that may drop a kernel's output, under `recompute=True`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from normswap.patched.pickling import restore
from normswap.recognize.modules import original_class
from normswap.runtime import recompute
from normswap.swap.survey import has_code
from normswap.torch_internals import HOOK_KEY, hooks_of, inspects_hooks


def drop_input(self: Any, args: tuple[Tensor], result: Tensor) -> None:
    """The hook. `torch.jit.script` compiles a module's hooks, and needs this very signature."""
    if not torch.jit.is_scripting():
        recompute.drop_input(args, result)


drop_input.__module__ = restore.__module__


def linear_layers(module: nn.Module, excluded: set[nn.Module]) -> list[nn.Linear]:
    """Those beneath `module` whose hook would change nothing else."""
    if module in excluded or (has_code(module) and inspects_hooks(original_class(module).forward)):
        return []
    if isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward:
        return [module]
    return [linear for child in module.children() for linear in linear_layers(child, excluded)]


def set_hook(module: nn.Module, drops_input: bool) -> None:
    hooks = hooks_of(module)
    if HOOK_KEY in hooks:
        del hooks[HOOK_KEY]
    if drops_input:
        hooks[HOOK_KEY] = drop_input
