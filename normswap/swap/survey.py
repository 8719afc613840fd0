"""Sorting a model's modules into norms that can be swapped, norms that cannot, and the rest."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from normswap.layers import Layer
from normswap.recognize import lookalike
from normswap.recognize.modules import is_leaf_like, original_class, own_children
from normswap.recognize.probe import NormFormula, recognize
from normswap.swap import classes, forwards
from normswap.swap.norms import kind_of, norm_class


class Finding(NamedTuple):
    """A norm. `formula` is set if it can be swapped, `reason` if not, and neither if it is ours.

    Attributes:
        is_grouped: it is a GroupNorm, which `strict` does not insist on.
        is_inline: it is no norm itself, but normalises between layers of its own.
    """

    name: str
    formula: NormFormula | None = None
    reason: str = ""
    is_grouped: bool = False
    is_inline: bool = False


def is_layer(module: nn.Module) -> bool:
    """Whether the model was built with this layer of ours, which needs no swapping."""
    return Layer in type(module).__mro__


def survey(model: nn.Module) -> dict[nn.Module, Finding]:
    """The model's norms, in order. Changes nothing."""
    # A parametrisation, such as weight norm, transforms a weight and never sees an activation.
    modules = [(n, m) for n, m in model.named_modules() if "parametrizations" not in n.split(".")]
    found: dict[nn.Module, Finding] = {}
    # Children first: a module that contains a norm is not itself reported.
    for name, module in reversed(modules):
        if is_layer(module):
            found[module] = Finding(name, is_grouped=isinstance(module, nn.GroupNorm))
        elif not any(inner in found for inner in module.modules()):
            if finding := _examine(name, module):
                found[module] = finding
    return {module: found[module] for _, module in modules if module in found}


def has_code(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return not is_scripted and original_class(module).forward is not nn.Module.forward


def _examine(name: str, module: nn.Module) -> Finding | None:
    base = original_class(module)
    if not has_code(module) or any(
        lookalike.is_other_family(original_class(m)) for m in module.modules()
    ):
        return None
    is_grouped = lookalike.names_group_norm(base)
    if not is_leaf_like(module):
        is_shallow = all(map(is_leaf_like, own_children(module)))
        if is_shallow and not is_grouped and lookalike.names_a_norm(base, is_leaf=False):
            return Finding(
                name, reason="it normalises inline, between layers of its own", is_inline=True
            )
        return None
    formula = recognize(module)
    if not (formula.is_norm or is_grouped):
        return None
    if reason := formula.reason or forwards.why_hidden(module, is_norm=True):
        return Finding(name, None, reason, is_grouped)
    try:
        norm_class(base, kind_of(formula.spec))  # type: ignore[arg-type]
    except classes.Unswappable as error:
        return Finding(name, None, str(error), is_grouped)
    return Finding(name, formula, "", formula.spec.per_channel)
