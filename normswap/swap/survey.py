"""Sorting a model's modules into norms that can be swapped, norms that cannot, and the rest."""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import nn

from normswap.fuse.fusions.residual import takes_residual
from normswap.fuse.method import Role
from normswap.integrations import peft
from normswap.layers import Layer
from normswap.patched import forwards
from normswap.patched.state import Norms, State, state_of
from normswap.reasons import Outcome, Reason, Unsupported
from normswap.recognize import lookalike
from normswap.recognize.modules import is_leaf_like, original_class, own_children
from normswap.recognize.probe import NormFormula, recognize
from normswap.swap.norm import NormState, kind_of, norm_class
from normswap.torch_internals import children_of


class Finding(NamedTuple):
    """A norm. `formula` is set if it can be swapped, `reason` if not, and neither if it is ours.

    Attributes:
        is_grouped: it is a GroupNorm, which `strict` does not insist on.
        is_inline: it is no norm itself, but normalises between layers of its own.
    """

    name: str
    formula: NormFormula | None = None
    reason: Outcome = None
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


def role_of(module: nn.Module, state: State | None) -> Role | None:
    """What kind of norm on our kernels a module with this state is, if any."""
    if isinstance(state, NormState):
        return Role.GROUP_NORM if state.layer == "group" else Role.NORM
    return Role.OWN_LAYER if takes_residual(module) and not (state and state.excluded) else None


def norms_among(module: nn.Module) -> Norms:
    children = [child for child in children_of(module).values() if child is not None]
    inner = [*children, *[copy for child in children for copy in peft.saved_copies(child)]]
    return {norm: role for norm in inner if (role := role_of(norm, state_of(norm)))}


def has_code(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return not is_scripted and original_class(module).forward is not nn.Module.forward


def is_out_of_scope(module: nn.Module) -> bool:
    return has_code(module) and lookalike.is_other_family(original_class(module))


def _examine(name: str, module: nn.Module) -> Finding | None:
    base = original_class(module)
    if not has_code(module) or any(map(is_out_of_scope, module.modules())):
        return None
    is_grouped = lookalike.names_group_norm(base)
    if not is_leaf_like(module):
        is_shallow = all(map(is_leaf_like, own_children(module)))
        if is_shallow and not is_grouped and lookalike.names_a_norm(base, is_leaf=False):
            return Finding(name, reason=Reason.INLINE, is_inline=True)
        return None
    formula = recognize(module)
    if not (formula.is_norm or is_grouped):
        return None
    unknown = Reason.UNRECOGNIZED(formula.reason) if formula.reason else None
    if reason := unknown or forwards.why_hidden(module, is_norm=True):
        return Finding(name, None, reason, is_grouped)
    try:
        norm_class(base, kind_of(formula.spec))  # type: ignore[arg-type]
    except Unsupported as error:
        return Finding(name, None, error.fallback, is_grouped)
    return Finding(name, formula, None, formula.spec.per_channel)
