"""Large work in a block for which normswap has no kernel. It only gets a row in the report."""

from __future__ import annotations

from collections.abc import Iterator

from torch import nn

from normswap.blocks.find import blocks_of
from normswap.reasons import Reason
from normswap.recognize import lookalike
from normswap.recognize.modules import original_class
from normswap.swap.features import state_class
from normswap.swap.survey import has_code

PLURALS = {"eager attention": "eager attention layers", "experts": "modules of experts"}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def large_work(model: nn.Module) -> Iterator[tuple[str, nn.Module, str, Reason]]:
    """Each such module's name, the module, what it computes, and a note."""
    blocks = [block for owner in model.modules() for _, block in blocks_of(owner)]
    inside = {module for block in blocks for module in block.modules()}
    for name, module in model.named_modules():
        if module in inside and has_code(module) and (found := _work_of(module)):
            yield name, module, *found


def _work_of(module: nn.Module) -> tuple[str, Reason] | None:
    cls = original_class(module)
    if isinstance(module, _CONVOLUTIONS):
        return "convolution", Reason.NO_KERNEL
    has_convolution = any(isinstance(child, nn.Conv1d) for child in module.children())
    if lookalike.names_a_recurrence(cls, has_convolution):
        return "recurrence", Reason.RECURRENCE
    implementation = getattr(getattr(module, "config", None), "_attn_implementation", None)
    if lookalike.names_eager_attention(cls, implementation):
        return "eager attention", Reason.EAGER_ATTENTION
    is_stacked = any(w.ndim == 3 and min(w.shape) > 1 for w in module.parameters(recurse=False))
    if lookalike.names_experts(cls, is_stacked) and not state_class(module):
        return "experts", Reason.OTHER_EXPERTS
    return None
