"""Sorting a model's modules into norms that can be swapped, norms that cannot, and the rest."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from normswap.layers import FusedNorm
from normswap.recognize import lookalike
from normswap.recognize.probe import Form, is_leaf_like, recognize
from normswap.recognize.standin import own_children
from normswap.swap import classes

SHADOWED = "the instance has a `forward` of its own, which would hide ours"


class Finding(NamedTuple):
    """A norm. `form` is set if it can be swapped, `reason` if not, and neither if it is ours."""

    name: str
    form: Form | None = None
    reason: str = ""


def is_layer(module: nn.Module) -> bool:
    """Whether the model was built with this layer of ours, which needs no swapping."""
    return FusedNorm in type(module).__mro__


def survey(model: nn.Module) -> dict[nn.Module, Finding]:
    """The model's LayerNorm- and RMSNorm-like modules, in order. Changes nothing."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}.")
    # A parametrisation, such as weight norm, transforms a weight and never sees an activation.
    modules = [(n, m) for n, m in model.named_modules() if "parametrizations" not in n.split(".")]
    found: dict[nn.Module, Finding] = {}
    # Children first: a module that contains a norm is not itself reported.
    for name, module in reversed(modules):
        if is_layer(module):
            found[module] = Finding(name)
        elif not any(inner in found for inner in module.modules()):
            if finding := _examine(name, module):
                found[module] = finding
    return {module: found[module] for _, module in modules if module in found}


def _examine(name: str, module: nn.Module) -> Finding | None:
    base = classes.original_class(module)
    if isinstance(module, torch.jit.ScriptModule) or base.forward is nn.Module.forward:
        return None
    if any(lookalike.is_other_family(classes.original_class(m)) for m in module.modules()):
        return None
    if not is_leaf_like(module):
        is_shallow = all(map(is_leaf_like, own_children(module)))
        if is_shallow and lookalike.names_a_norm(base, is_leaf=False):
            return Finding(name, reason="it normalises inline, between layers of its own")
        return None
    form = recognize(module)
    if not form.is_norm:
        return None
    if form.reason or classes.is_shadowed(module):
        return Finding(name, reason=form.reason or SHADOWED)
    return Finding(name, form)
